"""`fuser-dist doctor`: what is installed, whether it works together, and how to mend it."""

import argparse
import ctypes
import importlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import fuser_dist as fuser
from fuser_dist.collectives.communicator import by_itself, world
from fuser_dist.collectives.launcher import (
    OPEN_MPI_LEEWAY,
    foreign_launcher,
    launched_size,
    load_mpi,
)
from fuser_dist.collectives.network import timeout_seconds
from fuser_dist.frontend.session import current_session
from fuser_dist.ir.target import Rates, current_rates, peer_setting
from fuser_dist.runtime import kernel_cache
from fuser_dist.runtime.choice import backend_name
from fuser_dist.runtime.nans import check_setting

_GPU_FIX = "install the extra cu13 (driver 580 or later) or cu12"
_PEER = "peer memory"
_TRIAL_SECONDS = 120
# Two ranks that last a moment harm nothing, as root or on one core.
_TRIAL_SETTINGS = OPEN_MPI_LEEWAY | {"FUSER_DIST_TIMEOUT": str(_TRIAL_SECONDS / 2)}


class Finding(NamedTuple):
    verdict: str  # "ok", "note" or "FAIL"
    subject: str
    detail: str


def register(commands: Any) -> None:
    commands.add_parser("doctor", help="check the installation").set_defaults(run=run)


def run(_: argparse.Namespace) -> int:
    findings = list(_installation())
    if launched_size() == 1 and not foreign_launcher():
        findings += _launchers()
    else:
        joined = _check("launcher", lambda: f"{world().size} ranks joined")
        findings.append(joined)
        if joined.verdict == "ok":
            findings = _of_all_ranks(findings)
            if not _failed(findings):
                findings.append(Finding("ok", "collective", collective()))
                findings += peer_memory()
            if world().rank > 0:
                return _failed(findings)
    print("".join(f"{v:5} {subject:13} {detail}\n" for v, subject, detail in findings), end="")
    return _failed(findings)


def _failed(findings: list[Finding]) -> bool:
    return any(finding.verdict == "FAIL" for finding in findings)


def _check(subject: str, probe: Callable[[], str], fix: str = "", needed: bool = True) -> Finding:
    try:
        return Finding("ok", subject, probe())
    except Exception as error:  # a broken library may raise anything
        cause = str(getattr(error, "message", error)).strip().partition("\n")[0]
        return Finding("FAIL" if needed else "note", subject, "; ".join(filter(None, [cause, fix])))


def _of_all_ranks(own: list[Finding]) -> list[Finding]:
    """Hosts may differ, so a finding that not all ranks share names the first that has it."""
    told, first = world().allgather(own), dict[Finding, int]()
    for rank, findings in enumerate(told):
        first |= {finding: rank for finding in findings if finding not in first}
    counts = Counter(finding for findings in told for finding in findings)
    return [
        f if counts[f] == len(told) else f._replace(detail=f"rank {rank}: {f.detail}")
        for f, rank in first.items()
    ]


def _installation() -> Iterator[Finding]:
    yield Finding("ok", "Python", f"{platform.python_version()} at {sys.executable}")
    settings = _check("settings", _settings)
    yield settings
    yield _check("MPI", _mpi)
    on_gpu = settings.verdict == "ok" and _backend() == "cuda"
    fix = _GPU_FIX if on_gpu else f"to use GPUs, {_GPU_FIX}"
    driver = "they need NVIDIA's driver and a place in CUDA_VISIBLE_DEVICES"
    yield _check("GPUs", _gpus, driver, on_gpu)
    for subject, probe in _LIBRARIES.items():
        yield _check(subject, probe, fix, on_gpu)
    if on_gpu:
        yield _check("GEMM", _gemm)
        yield _check("attention", _attention)
    yield _check("kernel cache", _cache, "each run compiles anew: set FUSER_DIST_CACHE", False)


def _backend() -> str:
    return backend_name(os.environ.get("FUSER_DIST_BACKEND"))


def _settings() -> str:
    rates = "default" if replace(current_rates(), peer=False) == Rates() else "calibrated"
    checks = {"1": ", replicas checked", "nan": ", NaNs traced"}.get(check_setting(), "")
    return f"backend {_backend()}, timeout {timeout_seconds():g} s, {rates} rates{checks}"


def _mpi() -> str:
    vendor, version = load_mpi().get_vendor()
    wrapper = importlib.import_module("mpi4py").__version__
    return f"{vendor} {'.'.join(map(str, version))} through mpi4py {wrapper}"


def _gpus() -> str:
    if backend_name(None) != "cuda":
        raise fuser.BackendError("none is visible")
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    if not shutil.which(query[0]):
        return "visible, but there is no nvidia-smi to name them"
    listed = subprocess.run(query, capture_output=True, text=True, timeout=60).stdout.splitlines()
    return "; ".join(
        f"{n} x {gpu.replace(', ', ', driver ')}" for gpu, n in Counter(listed).items()
    )


def _cupy() -> str:
    import cupy

    version = cupy.cuda.runtime.runtimeGetVersion()
    return f"{cupy.__version__} for CUDA {version // 1000}.{version % 1000 // 10}"


def _nvrtc() -> str:
    from cuda.bindings import nvrtc

    return "{1}.{2}".format(*nvrtc.nvrtcVersion())


def _dotted(code: int) -> str:
    return f"{code // 10000}.{code // 100 % 100}.{code % 100}"


def _nccl() -> str:
    from fuser_dist.runtime.cuda_libraries import load_nccl

    return _dotted(load_nccl().get_version())


def _cublaslt() -> str:
    from cuda import pathfinder

    importlib.import_module("nvmath.bindings.cublasLt")  # its own functions need a driver
    path = pathfinder.load_nvidia_dynamic_lib("cublasLt").abs_path
    return _dotted(ctypes.CDLL(path).cublasLtGetVersion())


def _cudnn() -> str:
    from fuser_dist.runtime.cuda_libraries import load_cudnn

    cudnn = load_cudnn()
    return f"{_dotted(cudnn.backend_version())} with frontend {cudnn.__version__}"


_LIBRARIES = {"CuPy": _cupy, "NVRTC": _nvrtc, "NCCL": _nccl, "cuBLASLt": _cublaslt, "cuDNN": _cudnn}


def _tried(f: Callable[..., Any], *arrays: np.ndarray, wanted: np.ndarray) -> str:
    """Runs `f` in float16 on this rank alone. A library that falls back warns, and so fails."""
    with by_itself(), warnings.catch_warnings():
        warnings.filterwarnings("error", ".* cannot start")
        got = fuser.jit(f)(*(array.astype(np.float16) for array in arrays)).gather()
    if not np.allclose(got, wanted, atol=0.02):
        raise fuser.BackendError(f"a result is off by {np.abs(got - wanted).max():.3g}")
    return "a result in float16 is right"


def _gemm() -> str:
    a, b = np.random.default_rng(0).uniform(-1, 1, (2, 64, 64))
    return _tried(fuser.ops.matmul, a, b, wanted=a @ b)


def _attention() -> str:
    q, k, v = np.random.default_rng(0).uniform(-1, 1, (3, 2, 64, 64))
    powers = np.exp(q @ k.mT / 8)
    return _tried(fuser.ops.attention, q, k, v, wanted=powers / powers.sum(-1, keepdims=True) @ v)


def _cache() -> str:
    folder = kernel_cache.folder()
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if not kernel_cache.is_private(folder):
        raise fuser.BackendError(f"others can write to {folder}")
    with tempfile.TemporaryFile(dir=folder):
        return str(folder)


def _launchers() -> Iterator[Finding]:
    """Tries those on the PATH, or else the one beside this interpreter."""
    found = {os.path.dirname(p): p for p in map(shutil.which, ("mpirun", "mpiexec")) if p}
    beside = shutil.which("mpiexec", path=os.path.dirname(sys.executable))
    for launcher in list(found.values()) or ([beside] if beside else []):
        more: list[Finding] = []
        yield _check("collective", partial(_trial, launcher, more))
        yield from more
    if not found:
        fix = f"use {beside}" if beside else "install Open MPI, MPICH or the extra mpich"
        yield Finding("note" if beside else "FAIL", "launcher", f"no mpiexec on the PATH; {fix}")


def _trial(launcher: str, more: list[Finding]) -> str:
    """Adds what the ranks found of peer memory to `more`."""
    with subprocess.Popen(
        [launcher, "-n", "2", sys.executable, "-m", __name__],
        env=os.environ | _TRIAL_SETTINGS,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as job:
        try:
            output = job.communicate(timeout=_TRIAL_SECONDS)[0]
        except subprocess.TimeoutExpired:
            job.terminate()  # unlike a kill, this lets the launcher end its ranks
            raise fuser.BackendError(f"{launcher} gave no result in {_TRIAL_SECONDS} s") from None
    if not job.returncode and (result := re.search(r"a sum over 2 ranks .*", output)):
        if peers := re.search(f"(ok|note) {_PEER} (.*)", output):
            more.append(Finding(peers[1], _PEER, peers[2]))
        return f"{result[0]}, started by {launcher}"
    cause = re.search(r"Error: (.*?)(?: \(at .*\))?$", output, re.MULTILINE)
    said = cause[1] if cause else " ".join(output.split())[:300] or "it joined no 2 ranks"
    raise fuser.BackendError(f"{launcher}: {said}")


def collective() -> str:
    size = fuser.world().size
    x = fuser.shard(np.arange(1.0, size + 1), fuser.DeviceMesh(range(size)), ("x",))
    total, wanted = fuser.jit(fuser.ops.sum)(x).item(), size * (size + 1) / 2
    if total != wanted:
        raise fuser.BackendError(f"an all-reduce gave {total}, not {wanted}")
    return f"a sum over {size} ranks is right on {_backend()}"


def peer_memory() -> list[Finding]:
    """All ranks ask together. Without GPUs there is nothing to find."""
    if _backend() != "cuda":
        return []
    if obstacle := current_session().peer_obstacle():
        return [Finding("note", _PEER, f"{obstacle}; so collectives use NCCL")]
    cause = "the target" if peer_setting() is None else "FUSER_DIST_PEER"
    state = f"{cause} turns it {'on' if current_rates().peer else 'off'}"
    return [Finding("ok", _PEER, f"ranks can write to each other's GPUs, and {state}")]


if __name__ == "__main__":
    lines = [collective(), *map(" ".join, peer_memory())]
    os.write(1, "".join(f"{line}\n" for line in lines).encode())
