"""What many tests share. The oracle is always NumPy or PyTorch in float64."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist.collectives.launcher import OPEN_MPI_LEEWAY
from fuser_dist.runtime.choice import backend_name
from tests.emulation import emulate

ROOT = Path(__file__).parent.parent
BACKEND = backend_name(os.environ.get("FUSER_DIST_BACKEND"))
BF16 = np.dtype(ml_dtypes.bfloat16)
TOLERANCE = {"float64": 1e-10, "float32": 1e-4, "float16": 3e-3, "bfloat16": 2e-2}

if os.environ.get("FUSER_DIST_EMULATE"):
    emulate(pytest.MonkeyPatch())


def host(local):
    """A NumPy or CuPy array, as NumPy."""
    return local.get() if hasattr(local, "get") else np.asarray(local)


def assert_close(got, wanted, tolerance=None):
    """Floats by the 2-norm of the difference over that of the reference; others exactly."""
    got, wanted = np.asarray(got), np.asarray(wanted)
    assert got.shape == wanted.shape
    if got.dtype.name not in TOLERANCE:
        np.testing.assert_array_equal(got, wanted)
        return
    tolerance = TOLERANCE[got.dtype.name] if tolerance is None else tolerance
    got, wanted = got.astype(np.float64), wanted.astype(np.float64)
    finite = np.isfinite(wanted)
    np.testing.assert_array_equal(got[~finite], wanted[~finite])
    error, size = np.linalg.norm(got[finite] - wanted[finite]), np.linalg.norm(wanted[finite])
    assert error <= tolerance * size, f"off by {error:.3g} in {size:.3g}"


def assert_matches(array, wanted, tolerance=None):
    """The gathered array is right, and this rank's part is exactly its share of that."""
    whole = array.gather()
    assert_close(whole, wanted, tolerance)
    if array.local is not None and array.local.size:
        owned = np.zeros(array.shape, bool)
        for slices in array.local_slices:
            owned[slices] = True
        assert host(array.local).tobytes() == whole[owned].tobytes()


def mesh_of(*shape):
    return fuser.DeviceMesh(np.arange(np.prod(shape)).reshape(shape))


def kinds(plan):
    return [collective.kind for collective in plan.collectives]


def mpiexec(ranks, *arguments, env=None, timeout=120):
    """Runs this Python with `arguments` on real ranks."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    imports = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return subprocess.run(
        [
            shutil.which("mpiexec", path=path),
            "-n",
            str(ranks),
            sys.executable,
            *map(str, arguments),
        ],
        env=os.environ
        | OPEN_MPI_LEEWAY
        | {"PYTHONPATH": imports, "OMP_NUM_THREADS": "1"}
        | (env or {}),
        capture_output=True,
        text=True,
        timeout=timeout,
    )
