"""When plans use peer memory: the setting, the fall back to NCCL, and the trial's verdict."""

import argparse

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import ops
from fuser_dist.cli import transformer
from fuser_dist.frontend.peer_trial import Case, Trial, try_peer_memory
from fuser_dist.ir.target import current_rates
from fuser_dist.runtime import cpu
from fuser_dist.testing import run_ranks
from tests.support import mesh_of

pytestmark = pytest.mark.usefixtures("on_the_host")


@pytest.fixture
def transfers(monkeypatch):
    """The `meeting` of each transfer that runs."""
    seen, start = [], cpu.start_on_host

    def noted(network, transfer, *buffers):
        seen.append(transfer.meeting)
        return start(network, transfer, *buffers)

    monkeypatch.setattr(cpu, "start_on_host", noted)
    return seen


def total():
    return fuser.jit(ops.sum)(fuser.shard(np.arange(4.0), mesh_of(2), ("x",))).item()


@pytest.mark.parametrize(
    ("settings", "meets"),
    [({}, False), ({"PEER": "1"}, True), ({"PEER": "1", "CHECK": "nan"}, False)],
)
def test_the_settings_choose(monkeypatch, transfers, settings, meets):
    for name, value in settings.items():
        monkeypatch.setenv(f"FUSER_DIST_{name}", value)
    assert run_ranks(2, total) == [6, 6]
    assert any(transfers) == meets


def test_without_access_all_ranks_fall_back_and_one_warns_once(monkeypatch, transfers):
    monkeypatch.setenv("FUSER_DIST_PEER", "1")
    monkeypatch.setattr(cpu.CpuBackend, "open_peers", lambda *_: "no link")
    with pytest.warns(Warning, match="without peer memory: no link") as warned:
        assert run_ranks(2, lambda: total() + total()) == [12, 12]
    assert len(warned) == 1 and transfers and not any(transfers)
    assert run_ranks(2, lambda: try_peer_memory(2).objection) == ["no link"] * 2


def test_the_trial_notices_one_wrong_rank(monkeypatch):
    start = cpu.start_on_host

    def spoilt(network, transfer, sources, results):
        finish = start(network, transfer, sources, results)

        def and_spoil():
            finish()
            if transfer.meeting and network.rank == 1:
                results[0][0] += 1

        return and_spoil

    monkeypatch.setattr(cpu, "start_on_host", spoilt)
    first, second = run_ranks(2, lambda: try_peer_memory(2))
    assert first == second and all(case.wrong for case in first.cases)
    assert "differ from NCCL's" in str(first)


@pytest.mark.parametrize(
    ("peer_ms", "has_links", "verdict"),
    [(1.0, True, "passes"), (3.0, True, "no faster than NCCL"), (1.0, False, "a GPU each")],
)
def test_only_a_gain_on_real_links_passes(peer_ms, has_links, verdict):
    trial = Trial(None, (Case("a case", 9, 0, 2.0, peer_ms),), has_links)
    assert verdict in str(trial) and (trial.objection is None) == (verdict == "passes")


@pytest.mark.parametrize("is_right", [True, False])
def test_the_block_is_timed_with_peer_memory_only_if_that_is_right(monkeypatch, capsys, is_right):
    def measured(*_):
        times = {"max_of_min_ms": 1.0 if current_rates().peer else 2.0}
        return {"peer": False, "forward": times, "backward": times}, None

    trial = Trial(None, (Case("a case", 9, 1 - is_right, 2.0, 1.0),), True)
    monkeypatch.setattr(transformer, "_measure", measured)
    monkeypatch.setattr(transformer, "try_peer_memory", lambda _: trial)
    both = transformer._both_transports(argparse.Namespace(), None, measured()[0], True)
    printed = capsys.readouterr().out
    assert both["nccl"]["forward"] == 2 and "with NCCL: forward 2.000" in printed
    assert ("peer" in both) == ("with peer memory: forward 1.000" in printed) == is_right
