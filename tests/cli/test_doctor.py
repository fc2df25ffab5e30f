import os
import re

import pytest

from fuser_dist.cli import main
from tests.collectives.launchers import DEFAULT, LAUNCHERS, OPEN_MPI


def examined(capsys, monkeypatch, tmp_path, launcher):
    """With `launcher` as the only mpiexec on the PATH."""
    (tmp_path / "mpiexec").write_text(f'#!/bin/sh\nexec "{launcher}" "$@"\n')
    (tmp_path / "mpiexec").chmod(0o755)
    (tmp_path / "mpirun").symlink_to("mpiexec")
    monkeypatch.setenv("PATH", os.pathsep.join([str(tmp_path), os.environ["PATH"]]))
    return main(["doctor"]), capsys.readouterr().out


def test_a_sound_installation(capsys, monkeypatch, tmp_path):
    status, report = examined(capsys, monkeypatch, tmp_path, DEFAULT)
    assert status == 0, report
    assert re.search(r"^ok +MPI +(MPICH|Open MPI) \d", report, re.MULTILINE)
    assert re.search("^ok +collective +a sum over 2 ranks is right", report, re.MULTILINE)
    for library in ("NCCL", "cuBLASLt", "cuDNN"):
        assert re.search(rf"^(ok +{library} +\d|note +{library} .*cu13)", report, re.MULTILINE)


@pytest.mark.skipif(len(LAUNCHERS) < 2, reason="needs two MPIs")
def test_a_launcher_of_another_mpi(capsys, monkeypatch, tmp_path):
    status, report = examined(capsys, monkeypatch, tmp_path, OPEN_MPI)
    assert status == 1
    assert re.search(f"^FAIL .*launch with the mpiexec of MPICH.*{DEFAULT}", report, re.MULTILINE)


def test_under_a_launcher_there_is_one_report():
    status, report = LAUNCHERS[0].run(3, "-m", "fuser_dist", "doctor")
    assert status == 0, report
    assert report.count("a sum over 3 ranks is right") == 1


@pytest.mark.parametrize(
    ("option", "cause"),
    [("--sise=tiny", "unrecognized arguments"), ("--mesh=2X4", "needs 8 ranks")],
)
def test_a_mistake_on_all_ranks_is_told_once(option, cause):
    status, output = LAUNCHERS[0].run(2, "-m", "fuser_dist", "transformer", option)
    assert status != 0
    assert output.count(cause) == 1
    assert "Traceback" not in output
