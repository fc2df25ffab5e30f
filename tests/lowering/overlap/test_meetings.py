"""Which collectives go through peer memory, and in which kernels."""

from dataclasses import replace

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import ops
from fuser_dist.ir.target import changed_rates
from fuser_dist.models.block import SIZES, abstract_inputs, block
from fuser_dist.plan.buffers import Role
from fuser_dist.plan.steps import Kernel, Start, Wait
from fuser_dist.runtime.nvrtc import compile_source
from tests.support import BF16, mesh_of


def block_plans(config, mesh, parallel="sp", rank=0, batch=1, **rates):
    x, parameters = abstract_inputs(config, mesh, parallel, batch, BF16)
    step = fuser.jit(block, static_argnames="config")
    with changed_rates(**{"peer": True} | rates):
        return fuser.vjp_plans(step, x, parameters, 0, config, rank=rank, backend="cuda")


def meetings(plan):
    return [kernel.meeting for kernel in plan.kernels if kernel.meeting]


def transfers(plan):
    return [step.transfer for step in plan.steps if isinstance(step, Start)]


def test_the_blocks_large_collectives_are_all_inside_products():
    forward, _ = plans = block_plans(SIZES["gpt3"], mesh_of(8))
    pair = [("allgather", "before"), ("reduce_scatter", "after")]
    assert [(own.transfer.routine, own.order) for own in meetings(forward)] == pair * 2
    for plan, apart in zip(plans, block_plans(SIZES["gpt3"], mesh_of(8), peer=False), strict=True):
        large = [k for k in plan.kernels if k.meeting and k.meeting.result.nbytes > 1 << 20]
        assert [kernel.scheduler for kernel in large] == ["matmul"] * 4
        assert all(kernel.meeting.source.buffer.role is Role.PEER for kernel in large)
        assert plan.estimated_seconds < apart.estimated_seconds and not apart.meets
    for kernel in [kernel for kernel in forward.kernels if kernel.meeting][:2]:
        assert compile_source(kernel.source, 90).startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("size", "ranks", "rates"), [("tiny", 8, {}), ("gpt3", 8, {"node_ranks": 4})], ids=str
)
def test_thin_products_and_groups_across_nodes_are_left_alone(size, ranks, rates):
    for plan in block_plans(SIZES[size], mesh_of(ranks), **rates):
        assert not any(kernel.meeting for kernel in plan.kernels if kernel.call)


def test_uneven_ranks_meet_in_one_order_and_never_beside_a_transfer():
    config = replace(SIZES["tiny"], tokens=5, heads=2)  # some ranks have no tokens or no heads
    orders = []
    for rank in (0, 2, 3):
        plans = block_plans(config, mesh_of(2, 4), rank=rank, batch=2, forces_peer=True)
        orders.append([(t.routine, t.meeting) for plan in plans for t in transfers(plan)])
        for plan in plans:
            assert [own.transfer for own in meetings(plan)] == [
                transfer for transfer in transfers(plan) if transfer.meeting
            ]
            flying = set()
            for step in plan.steps:
                assert not (isinstance(step, Kernel) and step.meeting and flying)
                if isinstance(step, Start) and not step.transfer.meeting:
                    flying.add(step)
                flying -= {step.start} if isinstance(step, Wait) else set()
    assert orders[0] == orders[1] == orders[2] and any(meeting for _, meeting in orders[0])


def test_a_source_that_outlives_its_meeting_stays_out_of_the_window():
    def f(x, w):
        doubled = x * 2
        y = ops.reshard(ops.reshard(doubled, (None, None)) @ w @ w.T, ("x", None))
        return y + doubled

    x = fuser.ArraySpec((256, 64), BF16, mesh_of(2), ("x", None))
    w = fuser.ArraySpec((64, 128), BF16, mesh_of(2), (None, "x"))
    with changed_rates(peer=True, forces_peer=True):
        gather, total = meetings(fuser.jit(f).plan(x, w, rank=0, backend="cuda"))
    assert gather.source.buffer.role is Role.TEMPORARY and total.source is total.window


def test_what_the_window_or_the_sums_cannot_take_stays_with_nccl():
    gather = fuser.jit(lambda x: ops.reshard(x, (None, None)))
    largest = fuser.jit(lambda x: ops.max(x, axis=0))
    with changed_rates(peer=True, forces_peer=True):
        for f, shape in (gather, (1 << 14, 1 << 13)), (gather, (2, 3)), (largest, (4, 1 << 20)):
            x = fuser.ArraySpec(shape, np.float32, mesh_of(2), ("x", None))
            assert not meetings(f.plan(x, rank=0, backend="cuda"))
