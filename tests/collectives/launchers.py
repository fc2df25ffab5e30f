"""Jobs under each MPI of this machine: the default one, and Open MPI where that is another."""

import os
import shutil
import subprocess
import sys
import time
from ctypes.util import find_library
from pathlib import Path

import pytest

from fuser_dist.collectives.launcher import OPEN_MPI_LEEWAY
from tests.support import BACKEND, ROOT

DEFAULT = shutil.which(
    "mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
)
OPEN_MPI = shutil.which("mpiexec.openmpi")
ENVIRONMENT = OPEN_MPI_LEEWAY | {
    "OMPI_MCA_odls_base_sigkill_timeout": "0",
    "FUSER_DIST_BACKEND": "cpu",  # a GPU takes seconds to start, and most faults need none
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
}
ON_ANY_GPU = {"FUSER_DIST_BACKEND": BACKEND}


class Launcher:
    def __init__(self, program, **env):
        self.program, self.env = program, env
        version = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
        self.name = "mpich" if "HYDRA" in version else "openmpi"

    def command(self, ranks, options):
        return [self.program, *options, "-n", ranks, sys.executable]

    def start(self, ranks, *arguments, options=(), prefix=(), cwd=None, **env):
        command = [*prefix, *self.command(ranks, options), *arguments]
        return subprocess.Popen(
            list(map(str, command)),
            env=os.environ | ENVIRONMENT | self.env | env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            cwd=cwd,
        )

    def run(self, *arguments, **options):
        return finish(self.start(*arguments, **options))


class Torchrun(Launcher):
    def __init__(self):
        self.name, self.env = "torchrun", {}

    def command(self, ranks, options):
        meeting = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
        return [sys.executable, "-m", "torch.distributed.run", *meeting, "--nproc-per-node", ranks]


def finish(job):
    """The status and the output. The limit is far below FUSER_DIST_TIMEOUT's default."""
    try:
        output, _ = job.communicate(timeout=90)
    except subprocess.TimeoutExpired:
        job.terminate()
        pytest.fail(f"the job hangs:\n{job.communicate(timeout=30)[0]}")
    return job.returncode, output


def assert_gone(pids):
    def lives(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
        except OSError:
            return False

    deadline = time.monotonic() + 10
    while any(map(lives, pids)):
        assert time.monotonic() < deadline, "a process stays behind"
        time.sleep(0.05)


LAUNCHERS = [Launcher(DEFAULT)]
if OPEN_MPI and not os.path.samefile(OPEN_MPI, DEFAULT):
    LAUNCHERS.append(Launcher(OPEN_MPI, MPI4PY_LIBMPI=find_library("mpi")))
each_launcher = pytest.mark.parametrize("launcher", LAUNCHERS, ids=lambda one: one.name)
