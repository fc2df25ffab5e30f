"""Through peer memory, only the rows that `ops.experts` has routed travel."""

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import ops
from fuser_dist.codegen.peers import ROUTED
from fuser_dist.ir.target import choosing_peer
from fuser_dist.plan.steps import Start
from fuser_dist.runtime.nvrtc import compile_source
from fuser_dist.testing import run_ranks
from tests.emulation import EmulatedExecutable
from tests.peer_programs import check_experts, meetings
from tests.support import BACKEND, BF16, mesh_of


@pytest.mark.skipif(BACKEND != "cpu", reason="threads cannot share a GPU's arenas")
def test_the_kernels_skip_the_other_rows(monkeypatch):
    run, checked = EmulatedExecutable.run_kernel, []

    def watched(self, kernel, arrays):
        """Rows that must not travel hold NaN, where they come from or where they would go."""
        if not (kernel.meeting and kernel.meeting.transfer.meeting == ROUTED):
            return run(self, kernel, arrays)
        (source, mask, result), transfer = arrays[:3], kernel.meeting.transfer
        skipped = ~mask[0, transfer.group.index(self.backend.world.rank)]
        rows = (result if transfer.routine == "allgather" else source).reshape(len(skipped), -1)
        rows[skipped] = np.nan
        run(self, kernel, arrays)
        checked.append(skipped.any() and np.isnan(rows[skipped]).all())

    monkeypatch.setattr(EmulatedExecutable, "run_kernel", watched)
    run_ranks(4, lambda: check_experts(mesh_of(2, 2), 24, 268, calls=1))
    assert checked == [True] * 16


def test_a_sum_that_a_weights_gradient_hides_stays_dense():
    def loss(x, weights, ids, gates):
        y = ops.experts(lambda rows, w: ops.silu(rows @ w[0]) @ w[1], x, ids, gates, weights)
        return ops.sum(ops.astype(y, np.float32) ** 2)

    def cut(*shape, dtype=BF16):
        return fuser.ArraySpec(shape, dtype, mesh_of(8), ("x", *[None] * (len(shape) - 1)))

    weights, ids = (cut(8, 4096, 14336), cut(8, 14336, 4096)), cut(32768, 2, dtype=np.int32)
    plans = []
    for peer in (False, True):
        with choosing_peer(peer):
            step = fuser.jit(fuser.grad(loss, (0, 1)))
            plans.append(step.plan(cut(32768, 4096), weights, ids, cut(32768, 2), backend="cuda"))
    dense, routed = plans
    large = [s.transfer for s in routed.steps if isinstance(s, Start) and s.writes[0].nbytes > 1e7]
    assert [own.meeting == ROUTED for own in large] == [True, True, True, False]
    assert not any(meetings(dense)) and routed.sent_bytes < 0.5 * dense.sent_bytes
    for kernel in [own for own in routed.kernels if own.scheduler == "meeting"][:2]:
        assert compile_source(kernel.source, 90)
