"""Launchers that we cannot join, forked children, MPI's own CUDA context, and the scripts."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fuser_dist as fuser
from fuser_dist.collectives import cuda_context
from fuser_dist.collectives.launcher import foreign_launcher
from fuser_dist.testing import run_ranks
from tests.collectives.launchers import DEFAULT, ENVIRONMENT
from tests.support import ROOT, mpiexec

TORCHRUN = {"RANK": "0", "WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "none"}


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (TORCHRUN, "one of 2, as under torchrun"),
        (TORCHRUN | {"SLURM_STEP_NUM_TASKS": "4"}, "as under torchrun"),
        ({"PMIX_RANK": "0"}, "PMIX_RANK says"),
        ({"PALS_RANKID": "1"}, "PALS_RANKID says"),
        (TORCHRUN | {"WORLD_SIZE": "1"}, None),
        (TORCHRUN | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1", "PMIX_RANK": "0"}, None),
        ({"RANK": "0", "WORLD_SIZE": "2", "PMI_SIZE": "2"}, None),
        ({"PMIX_RANK": "0", "SLURM_STEP_NUM_TASKS": "1"}, None),
    ],
)
def test_which_launchers_are_foreign(variables, message, monkeypatch):
    monkeypatch.setattr(os, "environ", variables)
    error = foreign_launcher()
    assert message in str(error) if message else error is None


def test_a_foreign_launcher_is_an_error_at_the_first_use():
    command = [sys.executable, "-c", "import fuser_dist; print('imported'); fuser_dist.world()"]
    variables = os.environ | ENVIRONMENT | {"PMIX_RANK": "1", "PMIX_NAMESPACE": "job"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.stdout == "imported\n" and "BackendError: PMIX_RANK says" in done.stderr


_FORKING = """
import multiprocessing, numpy as np, fuser_dist as fuser
total, mesh = fuser.jit(fuser.ops.sum), fuser.DeviceMesh(range(2))
x = fuser.shard(np.arange(4.0), mesh, ("x",))
assert total(x).item() == 6 == total(np.arange(4.0)).item()

def work(_):
    try:
        x.gather()
    except RuntimeError:
        return fuser.world().size, total(np.arange(5.0)).item()

if fuser.world().rank == 1:
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.map(work, [0]) == [(1, 10)]
assert total(x).item() == 6
"""


def test_a_forked_child_is_a_job_of_one_rank():
    job = mpiexec(2, "-c", _FORKING, env={"FUSER_DIST_TIMEOUT": "40"})
    assert job.returncode == 0, job.stderr


@pytest.mark.parametrize(
    ("before", "mpi_was_running", "after"),
    [
        ([None, None], False, [None, None]),
        ([0, 0], False, [0, 0]),
        ([0, 0], True, [None, None]),
        ([1, 0], True, [1, 0]),
    ],
)
def test_only_the_programs_own_context_counts(before, mpi_was_running, after, monkeypatch):
    current = [own or 0 for own in before]  # MPI has made one on GPU 0 where there was none

    class Driver:
        def cuCtxGetDevice(self, pointer):
            pointer.contents.value = current[fuser.world().rank] or 0
            return current[fuser.world().rank] is None

        def cuCtxSetCurrent(self, context):
            current[fuser.world().rank] = context

    def rank():
        world = fuser.world()
        cuda_context.forget_context_of_mpi(world.network, before[world.rank], mpi_was_running)

    monkeypatch.setattr(cuda_context, "_driver", Driver)
    run_ranks(2, rank)
    assert current == after


def programs(folder, **scripts):
    """A folder for the PATH, with these scripts and the few tools that ours need. No mpiexec."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("bash", "dirname", "grep", "sed", "sort", "touch", "tr"):
        (folder / name).symlink_to(shutil.which(name))
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    return str(folder)


def test_the_slurm_script(tmp_path):
    srun = f"""echo srun "$@"
while [ "${{1#--}}" != "$1" ]; do shift; done
PATH='{os.environ["PATH"]}' exec '{DEFAULT}' -n 2 "$@" """
    script = ROOT / "launch" / "transformer.sbatch"
    variables = {
        "PATH": programs(tmp_path, srun=srun, python=f"exec '{sys.executable}' \"$@\""),
        "FUSER_DIST_PYTHON": "python",
        "SLURM_SUBMIT_DIR": str(ROOT),
        "SLURM_JOB_NUM_NODES": "2",
        "SLURM_NTASKS_PER_NODE": "1",
        "SLURM_CPUS_PER_TASK": "6",
    }
    command = [shutil.which("bash"), script, "--size", "tiny", "--runs", "1"]
    done = subprocess.run(
        command, env=os.environ | ENVIRONMENT | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "--cpus-per-task=6" in done.stdout and "--mesh 2x1" in done.stdout
    assert "forward" in done.stdout and "\n#SBATCH --cpus-per-task=8\n" in script.read_text()


@pytest.mark.parametrize(
    ("driver", "capabilities", "extra"),
    [("580.65", "9.0 10.0", "cu13"), ("580.65", "9.0 7.0", "cu12"), ("570.1", "9.0", "cu12")],
)
def test_which_cuda_the_scripts_install(tmp_path, driver, capabilities, extra):
    smi = f"""case "$1" in --list-gpus) echo GPU 0;; *driver_version) echo {driver};;
*) printf '%s\\n' {capabilities};; esac"""
    path = programs(tmp_path / ".venv" / "bin", **{"nvidia-smi": smi}, pip="", python='echo "$@"')
    (tmp_path / "scripts").mkdir()
    script = Path(shutil.copy(ROOT / "scripts" / "environment.sh", tmp_path / "scripts"))
    command = [shutil.which("bash"), "-euc", f"source '{script}'; uses_srun=1 prepare"]
    done = subprocess.run(command, env={"PATH": path}, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.endswith(f"[{extra}]\n"), done.stderr


def test_a_pipe_that_closes_early_ends_the_command_quietly():
    command = [sys.executable, "-m", "fuser_dist", "explain", "--size", "tiny"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | ENVIRONMENT, **pipes) as job:
        job.stdout.close()
        assert (job.stderr.read(), job.wait()) == (b"", 0)


@pytest.mark.gpu
def test_gpus_are_told_apart_by_their_whole_uuid(monkeypatch):
    from fuser_dist.frontend.session import current_session
    from fuser_dist.runtime.cuda import gpu

    def call(name, *arguments, real=gpu.call):
        if name != "cuDeviceGetUuid":
            return real(name, *arguments)
        assert len(real(name, *arguments).bytes) == 16
        return type("Uuid", (), {"bytes": bytes(15) + bytes([fuser.world().rank])})

    assert run_ranks(2, lambda: current_session().backend.is_shared) == [True] * 2
    monkeypatch.setattr(gpu, "call", call)
    assert run_ranks(2, lambda: current_session().backend.is_shared) == [False] * 2
