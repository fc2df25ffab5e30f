"""Small all-reduces inside the kernels that use them. On the host, the ranks really meet."""

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import ops
from fuser_dist.codegen.peers import ONE_SHOT
from fuser_dist.ir.target import changed_rates
from fuser_dist.runtime.nvrtc import compile_source
from fuser_dist.testing import run_ranks
from tests.codegen.kernel_checks import normal
from tests.peer_programs import meetings, through_peers
from tests.support import BACKEND, BF16, assert_matches, mesh_of


def normalized(x, xp):
    total = xp.sum(x, axis=0)
    return total / xp.sqrt(xp.mean(total * total, axis=-1, keepdims=True))


def largest(x, xp):
    return xp.max(x, axis=0)


@pytest.mark.skipif(BACKEND != "cpu", reason="threads cannot share a GPU's arenas")
@pytest.mark.parametrize(
    ("f", "shape", "dtype", "kernel"),
    [
        (normalized, (3, 2, 1001), BF16, ("normalization", 2)),
        (largest, (2, 5), np.int8, ("one_shot", 1)),
    ],
)
def test_ranks_meet_again_and_again(f, shape, dtype, kernel):
    def run():
        step = fuser.jit(lambda x: f(x, ops))
        for seed in range(3):
            x = (normal(*shape, seed=seed) * 9).astype(dtype)
            placed = fuser.shard(x, mesh_of(shape[0]), ("x", *[None] * (x.ndim - 1)))
            with through_peers():
                got, plan = step(placed), step.plan(placed, backend="cuda")
            assert_matches(got, f(x.astype(np.float64), np).astype(dtype))
        return [own.launch for own in plan.kernels if own.meeting]

    (launch,) = run_ranks(shape[0], run)[0]
    assert (launch.scheduler, launch.grid[0]) == kernel
    assert compile_source(launch.source, 90)


@pytest.mark.skipif(BACKEND != "cpu", reason="threads cannot share a GPU's arenas")
def test_spare_blocks_prefetch_the_next_kernels_weight():
    x, w = normal(2, 1, 600), normal(600, 600)

    def run():
        step = fuser.jit(lambda x, w: normalized(x, ops) @ w)
        given = fuser.shard(x, mesh_of(2), ("x", None, None)), fuser.shard(w, mesh_of(2))
        with through_peers():
            assert_matches(step(*given), normalized(x.astype(np.float64), np) @ w)
            return step.plan(*given, backend="cuda")

    plan = run_ranks(2, run)[0]
    (kernel,) = [own for own in plan.kernels if own.meeting]
    assert [place.buffer for place in kernel.prefetched] == [plan.inputs[1].buffer]
    assert kernel.launch.grid[0] > 1 and compile_source(kernel.source, 90)


def planned(f, *shapes, **rates):
    terms = [fuser.ArraySpec((8, *shape), BF16, mesh_of(8), ("x", None, None)) for shape in shapes]
    with changed_rates(**{"peer": True} | rates):
        return fuser.jit(f).plan(*terms, backend="cuda")


def test_only_small_sums_within_a_node_take_one_shot():
    def taken(rows, **rates):
        plan = planned(lambda x: ops.exp(ops.max(x, axis=0)), (rows, 2048), **rates)
        return meetings(plan) == [ONE_SHOT]

    assert taken(1) and taken(2)
    assert not (taken(4) or taken(1, node_ranks=4) or taken(1, peer=False))


def test_a_sum_that_other_work_hides_is_left_to_nccl():
    def f(small, large):
        return ops.exp(ops.max(small, axis=0)), ops.exp(large)

    assert meetings(planned(f, (1, 64), (8192, 8192))) == [""]
    assert meetings(planned(f, (1, 64), (1, 64))) == [ONE_SHOT]


def test_a_user_with_many_blocks_gets_the_sum_from_a_kernel_before_it():
    plan = planned(lambda x, large: large * ops.max(x, axis=0), (1, 64), (1 << 16, 64))
    assert [own.scheduler for own in plan.kernels if own.meeting] == ["one_shot"]
