"""What the commands say of peer memory, on two real ranks with GPUs."""

import json

import pytest

import fuser_dist as fuser
from fuser_dist.cli import calibrate, doctor, main
from fuser_dist.frontend.session import current_session
from fuser_dist.ir.target import Rates

pytestmark = [pytest.mark.gpu, pytest.mark.mpi(min_size=2)]


def test_the_commands_try_peer_memory(tmp_path, monkeypatch, capsys):
    if fuser.world().size > 2:
        pytest.skip("more ranks would show nothing new")
    monkeypatch.setattr(calibrate, "calibrate", Rates)
    target, report = tmp_path / "target.json", tmp_path / "report.json"
    assert not main(["calibrate", "--output", str(target)])
    assert not main(["transformer", "--size", "tiny", "--runs", "1", "--json", str(report)])
    assert "can write to each other's GPUs" in doctor.peer_memory()[0].detail
    is_shared = current_session().backend.is_shared
    if fuser.world().rank == 0:
        printed, both = capsys.readouterr().out, json.loads(report.read_text())["transports"]
        assert printed.count("small all-reduce") == 2 and "differ" not in printed
        assert both["nccl"]["forward"] > 0 and both["peer"]["backward"] > 0
        if is_shared:
            assert "a GPU each" in both["objection"] and not json.loads(target.read_text())["peer"]
