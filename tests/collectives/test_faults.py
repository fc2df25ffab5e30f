"""Every fault ends a real job, with a message that says which rank, where and why."""

import re
import signal
from pathlib import Path

import pytest

from tests.collectives.launchers import LAUNCHERS, ON_ANY_GPU, assert_gone, each_launcher, finish

GPU = pytest.mark.gpu
JOB = Path(__file__).with_name("faulty_job.py")
# Ranks on a busy machine must not seem stuck before the planted fault.
SHORT = {"FUSER_DIST_TIMEOUT": "4"}


def line_of(text):
    (number,) = [n for n, line in enumerate(JOB.read_text().splitlines(), 1) if text in line]
    return f"{JOB}:{number}"


def failed(launcher, *arguments, **env):
    status, output = launcher.run(3, JOB, *arguments, **env)
    assert status != 0, output
    assert not re.search("^result", output, re.MULTILINE)
    assert_gone(re.findall(r"pid (\d+)", output))
    return output


@each_launcher
@pytest.mark.parametrize(
    "when",
    ["first", "while compiling", "between calls", pytest.param("while NCCL starts", marks=GPU)],
)
def test_a_rank_raises(launcher, when):
    output = failed(launcher, f"raise {when}", **ON_ANY_GPU if "NCCL" in when else {})
    assert output.count("Traceback") == 1
    assert "rank 2 failed" in output
    assert f'may_raise("{when}")' in output
    assert "ValueError: planted" in output


@each_launcher
@pytest.mark.parametrize("how", [["exit first"], ["exit", "3"]], ids=" ".join)
def test_a_rank_exits(launcher, how):
    assert "rank 2 has exited, but rank 0 needs it for total" in failed(launcher, *how)


@each_launcher
def test_a_rank_dies_without_a_word(launcher):
    failed(launcher, "killed")


@each_launcher
def test_a_rank_skips_its_exit_hooks(launcher):
    assert "rank 2 has exited, but rank 0 needs it" in failed(launcher, "vanish", "0")
    assert "rank 2 called os._exit(3)" in failed(launcher, "vanish", "3")
    status, output = launcher.run(3, JOB, "all vanish")
    assert status == 0, output


@each_launcher
def test_a_rank_exits_in_the_middle_of_a_call(launcher):
    output = failed(launcher, "caught in a call")
    assert "rank 2 left a call in which it is needed by rank 0, rank 1" in output
    assert "SystemExit: planted" in output


@each_launcher
def test_ranks_with_cached_plans_disagree(launcher):
    output = failed(launcher, "disagree", **ON_ANY_GPU)
    assert re.search(r"the argument x: rank 0 has .*\(6,\).* rank 2 has .*\(9,\)", output)


@each_launcher
@pytest.mark.parametrize("how", ["stuck", "frozen"])
def test_a_rank_is_stuck(launcher, how):
    output = failed(launcher, how, **SHORT)
    assert output.count("has waited 4 s (FUSER_DIST_TIMEOUT); missing: rank 2\n") == 1
    waiting = f"rank 0, rank 1: waiting for the other ranks in total, at {line_of('wait here')}"
    assert waiting in output
    assert (
        f"rank 2: {'no answer' if how == 'frozen' else 'busy at ' + line_of('stuck here')}"
        in output
    )


def test_a_rank_is_stuck_before_its_first_call():
    assert "missing: rank 2\n" in failed(LAUNCHERS[0], "stuck first", **SHORT)


@each_launcher
def test_a_rank_never_imports_the_package(launcher):
    program = """
import os, time
if "2" in (os.environ.get("PMI_RANK"), os.environ.get("OMPI_COMM_WORLD_RANK")):
    time.sleep(1000)
import fuser_dist
"""
    status, output = launcher.run(3, "-c", program, FUSER_DIST_TIMEOUT="1")
    assert status != 0
    assert "_wait_for_every_rank_to_import_fuser_dist" in output


@GPU
def test_a_rank_is_stuck_while_nccl_starts():
    output = failed(LAUNCHERS[0], "stuck while NCCL starts", FUSER_DIST_TIMEOUT="15", **ON_ANY_GPU)
    assert "missing: rank 2\n" in output
    assert "rank 0, rank 1: waiting for NCCL to start in total" in output


@GPU
def test_nccl_fails():
    output = failed(LAUNCHERS[0], "none", NCCL_NET="nonesuch", **ON_ANY_GPU)
    assert re.search(f"NCCL.*{re.escape(line_of('== 15'))}", output)


def test_a_wait_in_a_library_times_out():
    assert "waiting for a library" in failed(LAUNCHERS[0], "stuck in a library", **SHORT)


def test_an_error_found_by_polling_ends_the_job():
    assert re.search("rank 2 failed.*planted", failed(LAUNCHERS[0], "raise in a poll"))


@each_launcher
@pytest.mark.parametrize("how", ["late", "finalize"])
def test_late_ranks_and_plain_exits_are_no_error(launcher, how):
    status, output = launcher.run(3, JOB, how)
    assert status == 0, output
    assert output.count("15.0") == 3
    assert "fuser_dist:" not in output


def test_a_rank_that_nobody_needs_may_outlast_the_timeout():
    status, output = LAUNCHERS[0].run(3, JOB, "outlast", **SHORT)
    assert status == 0, output
    assert "saved" in output
    assert output.count("missing: rank 2") == 1


@each_launcher
def test_control_c_ends_all_ranks(launcher):
    job, seen = launcher.start(3, JOB, "interrupted"), ""
    while "asleep" not in seen and job.poll() is None:
        seen += job.stdout.readline()
    job.send_signal(signal.SIGINT)
    status, output = finish(job)
    assert status != 0
    assert_gone(re.findall(r"pid (\d+)", seen + output))


@each_launcher
@pytest.mark.parametrize("plugin", [["-p", "fuser_dist.pytest_plugin"], []], ids=["plugin", "bare"])
def test_an_assertion_fails_on_one_rank_under_pytest(launcher, plugin, tmp_path):
    pytest.importorskip("pytest_mpi")
    (tmp_path / "test_it.py").write_text("""
import pytest
import fuser_dist as fuser

@pytest.mark.mpi
def test_first():
    assert fuser.world().rank != 2, "plan" + "ted"
    fuser.world().barrier()

@pytest.mark.mpi
def test_second():
    fuser.world().barrier()
""")
    arguments = ["-m", "pytest", "-p", "pytest_mpi", "--with-mpi", *plugin]
    status, output = launcher.run(3, *arguments, cwd=tmp_path, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert status != 0
    assert "AssertionError: planted" in output
    assert ("rank 2 failed in test_it.py::test_first" in output) == bool(plugin)


@pytest.mark.skipif(len(LAUNCHERS) < 2, reason="needs two MPIs")
@pytest.mark.parametrize("which", [0, 1])
def test_a_launcher_of_another_mpi_is_an_error(which):
    library = LAUNCHERS[1 - which].env.get(
        "MPI4PY_LIBMPI", str(Path(LAUNCHERS[0].program).parents[1] / "lib")
    )
    program = "import fuser_dist; fuser_dist.world()"
    status, output = LAUNCHERS[which].run(2, "-c", program, MPI4PY_LIBMPI=library)
    assert status != 0
    assert re.search("started 2 ranks.* launch with the mpiexec of", output)
