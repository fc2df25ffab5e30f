import json
import time

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import ops
from fuser_dist.frontend.profiling import MeasuredStep
from fuser_dist.frontend.timing import emulate_links
from fuser_dist.runtime.cpu import CpuExecutable
from fuser_dist.testing import as_rank, run_ranks
from tests.support import BACKEND, mesh_of


def product_on(ranks):
    x = fuser.shard(np.ones((8, 8), np.float32), mesh_of(ranks), (None, "x"))
    step = fuser.jit(lambda x: ops.tanh(x @ x.T))
    return lambda: step(x)


def test_a_trace_has_every_ranks_steps_in_order(tmp_path):
    profiles = run_ranks(2, lambda: fuser.profile(product_on(2)))
    assert profiles[0] == profiles[1]
    profiles[0].write_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    for rank in range(2):
        own = [event for event in events if event["pid"] == rank and event["ph"] == "X"]
        assert [(e["name"], e["tid"]) for e in own] == [
            ("matmul", 1),
            ("allreduce", 2),
            ("pointwise", 1),
        ]
        assert own[0]["ts"] < own[1]["ts"] < own[2]["ts"] and min(e["dur"] for e in own) > 0
        assert own[0]["args"]["line"].startswith(__file__)


@pytest.mark.skipif(BACKEND != "cpu", reason="slows down NumPy")
def test_a_slow_rank_is_named_though_all_wait_for_it(monkeypatch):
    run_kernel = CpuExecutable.run_kernel

    def slow(self, kernel, arrays):
        time.sleep(0.05 * (fuser.world().rank == 2))
        run_kernel(self, kernel, arrays)

    monkeypatch.setattr(CpuExecutable, "run_kernel", slow)
    assert run_ranks(3, lambda: fuser.profile(product_on(3), 2, 0).lagging_rank) == [2] * 3


@pytest.mark.parametrize(
    ("times", "lagging"),
    [
        ([1.0, 1.1, 0.95], None),
        ([1.0, 1.5], 1),
        ([0.001, 0.004], None),
        ([0, 0, 1.0, 1.0], None),
        ([3.0], None),
    ],
)
def test_noise_and_idle_ranks_make_no_rank_lag(times, lagging):
    steps = [[MeasuredStep("compute", "matmul", "gemm", "", 0, ms)] for ms in times]
    assert fuser.Profile(dict(enumerate(steps))).lagging_rank == lagging


def test_an_emulated_link_takes_the_targets_time(tmp_path, monkeypatch):
    (tmp_path / "slow.json").write_text('{"version": 1, "link_seconds": 0.02}')
    monkeypatch.setenv("FUSER_DIST_TARGET", str(tmp_path / "slow.json"))
    with as_rank(1, 4):
        emulate_links()
        _, transfer, _ = fuser.profile(product_on(4), 1).steps_by_rank[1]
    assert transfer.end_ms - transfer.start_ms > 19.9


def test_real_links_are_not_emulated():
    with pytest.raises(fuser.FuserError, match="runs alone"):
        run_ranks(2, emulate_links)
