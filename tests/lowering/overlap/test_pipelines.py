"""Chunked programs give NumPy's answer, and the serial plan's."""

import time
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax

import fuser_dist as fuser
from fuser_dist import ParallelType, ops
from fuser_dist.models.block import activation_spec, block, parameter_table
from fuser_dist.plan.steps import Start
from fuser_dist.testing import run_ranks
from tests.models.block_oracle import PLAIN, SEED, block_data, residual_masks, torch_block
from tests.support import BF16, assert_close, assert_matches, mesh_of


def streamed(x, axis, chunks):
    x.split(axis, chunks, inner=False).axis(axis).parallelize(ParallelType.Stream)
    return x


def chunks_of(plan):
    return [(collective.kind, collective.chunks) for collective in plan.collectives]


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def wide(arrays):
    return [array.astype(np.float64) for array in arrays]


def check_block(mesh, parallel, dtype, config, overlap, batch):
    """Returns the forward plan."""
    x, parameters, cotangent = data = block_data(config, dtype, batch)
    wanted = torch_block(*data, config, residual_masks(x.shape, config))
    spec, table = activation_spec(mesh, parallel), parameter_table(config)
    shards = {name: fuser.shard(array, mesh, table[name][1]) for name, array in parameters.items()}
    arguments = fuser.shard(x, mesh, spec), shards, SEED, config
    results = []
    for own in (overlap, False):
        y, pullback = fuser.vjp(fuser.jit(block, "config", overlap=own), *arguments)
        results.append((y, *pullback(fuser.shard(cotangent, mesh, spec))[:2]))
    fuser.tree_map(assert_matches, results[0], wanted)
    fuser.tree_map(lambda a, b: assert_close(a.gather(), b.gather()), *results)
    return fuser.vjp_plans(fuser.jit(block, "config", overlap=overlap), *arguments)[0]


@pytest.mark.parametrize(
    ("shape", "parallel", "dtype", "tokens", "batch", "chunks"),
    [
        ((2,), "sp", BF16, 24, 1, 4),
        ((4,), "sp", np.float32, 24, 2, 2),
        ((4,), "sp", np.float32, 13, 1, 3),  # the last rank has no part in two chunks
        ((3,), "sp", BF16, 20, 3, 2),  # one rank has no heads
        ((2, 2), "sp", np.float32, 20, 2, 4),
        ((2,), "tp", BF16, 24, 1, 4),
        ((2, 2), "tp", np.float32, 9, 5, 2),
    ],
    ids=str,
)
def test_chunked_block_matches_pytorch(shape, parallel, dtype, tokens, batch, chunks):
    mesh, config = mesh_of(*shape), replace(PLAIN, tokens=tokens, residual_dropout=0.3)
    plans = run_ranks(mesh.size, lambda: check_block(mesh, parallel, dtype, config, chunks, batch))
    assert {collective.chunks for collective in plans[0].collectives} == {chunks}


@pytest.mark.mpi
@pytest.mark.parametrize(("parallel", "odd"), [("sp", 0), ("sp", 3), ("tp", 3)])
def test_chunked_block_on_real_ranks(parallel, odd):
    size = fuser.world().size
    config = replace(PLAIN, hidden=128, heads=8, tokens=8 * size - odd, residual_dropout=0.3)
    plan = check_block(mesh_of(size), parallel, BF16, config, 4, 1)
    assert all(collective.chunks == 4 for collective in plan.collectives)


def mlp(x, up, down):
    y = ops.reshard(ops.tanh(x @ up) @ down, x.spec)
    return streamed(y, 0, 3)


def check_delayed_rank(rounds):
    """Each round has other data, so a buffer that is reused too early shows."""
    world = fuser.world()
    mesh, step = mesh_of(world.size), fuser.jit(mlp)
    x, up, down = normal((5 * world.size - 1, 8), (8, 19), (19, 8))
    weights = fuser.shard(up, mesh, (None, "x")), fuser.shard(down, mesh, ("x", None))
    results = []
    for i in range(rounds):
        given = fuser.shard(x + i / rounds, mesh, ("x", None))
        if world.rank == i % world.size:
            time.sleep(0.003)
        results.append(step(given, *weights))
    for i, result in enumerate(results):
        assert_matches(result, np.tanh((x.astype(np.float64) + i / rounds) @ up) @ down)
    return step.plan(given, *weights)


def test_a_delayed_rank_changes_nothing():
    plan = run_ranks(4, lambda: check_delayed_rank(20))[0]
    assert chunks_of(plan) == [("allgather", 3), ("reduce_scatter", 3)]


@pytest.mark.mpi
def test_a_delayed_real_rank_changes_nothing():
    check_delayed_rank(24)


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("rows", [18, 11])
@pytest.mark.parametrize(
    ("specs", "kind"),
    [
        ((("x", None), (None, "x"), (None, "x")), "allgather"),
        (((None, "x"), ("x", None), ("x", None)), "reduce_scatter"),
        (((None, "x"), ("x", None), (None, "x")), "reduce_scatter"),
        (((None, "x"), ("x", None), None), "allreduce"),
        ((("x", None), None, (None, "x")), "alltoall"),
    ],
    ids=str,
)
def test_a_stream_axis_set_by_hand_chunks_gemm_and_collective(ranks, rows, specs, kind):
    mesh, arrays = mesh_of(ranks), normal((rows, 7), (7, 10))

    def product(a, b):
        return streamed(ops.reshard(a @ b, specs[2]), 0, 3)

    def run():
        a, b = (fuser.shard(array, mesh, spec) for array, spec in zip(arrays, specs, strict=False))
        assert_matches(fuser.jit(product)(a, b), np.matmul(*wide(arrays)))
        assert chunks_of(fuser.jit(product, overlap=False).plan(a, b)) == [(kind, 1)]
        return fuser.jit(product).plan(a, b, backend="cpu")  # on cuda, one row is no GEMM

    plan = run_ranks(ranks, run)[0]
    assert chunks_of(plan) == [(kind, 3)]
    assert [kernel.scheduler for kernel in plan.kernels].count("matmul") == 3
    starts = [step for step in plan.steps if isinstance(step, Start)]
    assert [plan.collective_of(start) for start in starts] == plan.collectives * 3


def test_a_pipeline_between_sharded_tensors_copies_nothing():
    mesh = mesh_of(4)
    x, up, down = (
        fuser.ArraySpec(shape, np.float32, mesh, spec)
        for shape, spec in [((48, 8), ("x", None)), ((8, 16), (None, "x")), ((16, 8), ("x", None))]
    )
    plan = fuser.jit(mlp).plan(x, up, down, rank=1, backend="cpu")
    assert sorted(kernel.label for kernel in plan.kernels) == ["gemm"] * 6 + ["tanh"] * 3


def awkward(x, w):
    """The axis appears twice in one tensor, is summed, sorted, sliced and merged."""
    y = streamed(x @ w, 0, 2)
    scores = ops.softmax(y @ y.T)
    centred = y - ops.mean(y, axis=0)
    return scores @ centred, ops.sort(y, axis=0)[1:4], ops.reshape(y, -1), ops.max(y, axis=0), y


@pytest.mark.parametrize("rows", [12, 7])
def test_ops_that_need_the_whole_axis_get_it_in_order(rows):
    mesh, arrays = mesh_of(3), normal((rows, 5), (5, 6))
    y = np.matmul(*wide(arrays))
    wanted = softmax(y @ y.T, 1) @ (y - y.mean(0)), np.sort(y, 0)[1:4], y.ravel(), y.max(0), y

    def run():
        x, w = fuser.shard(arrays[0], mesh, ("x", None)), fuser.shard(arrays[1], mesh, (None, "x"))
        fuser.tree_map(assert_matches, fuser.jit(awkward)(x, w), wanted)
        return fuser.jit(awkward).plan(x, w)

    assert ("allgather", 2) in chunks_of(run_ranks(3, run)[0])


def test_chunks_can_overwrite_a_donated_argument():
    mesh, (x, up, down) = mesh_of(2), normal((12, 8), (8, 16), (16, 8))

    def run():
        weights = fuser.shard(up, mesh, (None, "x")), fuser.shard(down, mesh, ("x", None))
        result = fuser.jit(mlp, donate_argnames="x")(fuser.shard(x, mesh, ("x", None)), *weights)
        assert_matches(result, np.tanh(x.astype(np.float64) @ up) @ down)

    run_ranks(2, run)


@pytest.mark.parametrize("overlap", [-1, 2.5, "yes"])
def test_overlap_must_be_a_flag_or_a_count(overlap):
    with pytest.raises(fuser.FuserError, match="overlap must be"):
        fuser.jit(ops.exp, overlap=overlap)(np.ones(2))
