"""Plans that use peer memory, on real ranks. On a GPU they meet through CUDA IPC."""

import os
import random

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import ops
from fuser_dist.codegen.peers import ONE_SHOT, ROUTED
from fuser_dist.frontend.peer_trial import try_peer_memory
from fuser_dist.frontend.session import current_session
from fuser_dist.ir.target import changed_rates
from tests.peer_programs import (
    assert_own_part,
    check_experts,
    layer,
    layer_inputs,
    meetings,
    through_peers,
)
from tests.support import BACKEND, BF16, assert_close, host, mesh_of

pytestmark = pytest.mark.mpi(min_size=2)
# Processes take turns on one GPU, so each meeting lasts milliseconds.
REPLAYS = 200 if os.environ.get("FUSER_DIST_TEST_ALL") else 24 if BACKEND == "cuda" else 3
CUT = ("x", None)


def plan_and_result(function, *arguments):
    with through_peers():
        compiled = fuser.jit(function)
        return compiled.plan(*arguments), compiled(*arguments)


def assert_replicas_agree(array):
    assert len(set(fuser.world().allgather(host(array.local).tobytes()))) == 1


@pytest.mark.parametrize(("rows", "spec"), [(1, None), (256, CUT), (264, None)])
def test_replays_on_changing_data_with_ranks_that_are_late(rows, spec):
    world, backend = fuser.world(), current_session().backend
    whole, inputs = layer_inputs(mesh_of(world.size), rows, 256, 128 * world.size, spec)
    step = fuser.jit(lambda x, up, down, number: layer(x, up, down, number, spec))
    wanted = [layer(*whole, number, spec, np) for number in range(min(REPLAYS, 15))]
    delays, results = random.Random(world.rank), []
    with through_peers():
        assert all(meetings(step.plan(*inputs, 0)))
        for number in range(REPLAYS):
            backend.stall(delays.choice([0, 0, 3e-3 * delays.random()]))
            results.append((number, step(*inputs, number)))
            if len(results) == 4 or number == REPLAYS - 1:  # until then, calls queue up
                for earlier, result in results:
                    assert_own_part(result, wanted[earlier % 15])
                results = result = []


@pytest.mark.parametrize("spec", [CUT, None])
@pytest.mark.parametrize(("rows", "inner"), [(1, 8), (131, 200), (300, 1)])
def test_uneven_and_empty_shards_match_nccl(rows, inner, spec):
    whole, inputs = layer_inputs(mesh_of(fuser.world().size), rows, 256, inner, spec)
    plan, got = plan_and_result(lambda *given: layer(*given, 1, spec), *inputs)
    assert plan.meets
    with changed_rates(peer=False):
        by_nccl = fuser.jit(lambda *given: layer(*given, 1, spec))(*inputs)
    assert_own_part(got, layer(*whole, 1, spec, np))
    np.testing.assert_array_equal(host(got.local), host(by_nccl.local))


@pytest.mark.parametrize(
    ("dtype", "shape", "name"),
    [
        (BF16, (4096,), "sum"),
        (BF16, (7, 1003), "sum"),
        (np.float32, (16, 1024), "sum"),
        (np.float16, (5,), "max"),
        (np.float64, (3, 33), "prod"),
        (np.int64, (), "min"),
        (np.int8, (37,), "max"),
    ],
)
def test_one_shot_gives_all_replicas_the_same_bits(dtype, shape, name):
    size = fuser.world().size
    x = (np.random.default_rng(0).normal(size=(size, *shape)) * 20).astype(dtype)

    def reduced(x):
        return getattr(ops, name)(x, axis=0), getattr(ops, name)(x + x, axis=0) * 2

    placed = fuser.shard(x, mesh_of(size), ("x", *[None] * len(shape)))
    with through_peers():
        compiled = fuser.jit(reduced, overlap=False)
        assert meetings(compiled.plan(placed)) == [ONE_SHOT] * 2
        results = compiled(placed)
    for got, terms, factor in zip(results, (x, x + x), (1, 2), strict=True):
        wanted = getattr(np, name)(terms.astype(np.float64), axis=0) * factor
        assert_close(host(got.local), wanted.astype(got.dtype) if got.dtype.kind == "i" else wanted)
        assert_replicas_agree(got)


def test_sums_of_any_data_agree_bit_for_bit():
    size, rng = fuser.world().size, np.random.default_rng(0)
    x, w = (rng.normal(size=shape).astype(BF16) for shape in [(264, 128 * size), (128 * size, 256)])
    placed = fuser.shard(x, mesh_of(size), (None, "x")), fuser.shard(w, mesh_of(size), CUT)
    plan, got = plan_and_result(lambda x, w: ops.reshard(x @ w, None), *placed)
    assert all(meetings(plan))
    assert_close(host(got.local), x.astype(np.float64) @ w.astype(np.float64))
    assert_replicas_agree(got)


@pytest.mark.mpi(min_size=4)
def test_groups_of_two_mesh_axes_take_turns():
    size = fuser.world().size // 2 * 2
    x = np.arange(size * 40.0).reshape(size // 2, 2, 40)
    placed = fuser.shard(x, mesh_of(size // 2, 2), ("y", "x", None))

    def centred(x, xp):
        for axis in (0, 1, 1, 0, 1):
            x = x - xp.sum(x, axis=axis, keepdims=True)
        return x

    with through_peers():
        compiled = fuser.jit(lambda x: centred(x, ops))
        for _ in range(3):
            got = compiled(placed)
    np.testing.assert_array_equal(got.gather(), centred(x, np))


@pytest.mark.parametrize(("tokens", "routed"), [(40, 4), (0, 0)], ids=["even", "uneven"])
def test_experts_send_only_their_routed_rows(tokens, routed):
    size = fuser.world().size
    plan = check_experts(mesh_of(size), tokens * size or size + 1, 1100, calls=3)
    assert meetings(plan).count(ROUTED) == routed


@pytest.mark.gpu
def test_calls_on_two_streams_take_turns():
    import cupy

    world = fuser.world()
    total, streams = (
        fuser.jit(lambda x: ops.sum(x, axis=0)),
        [cupy.cuda.Stream(non_blocking=True) for _ in "ab"],
    )
    terms = [np.full((world.size, 512), 1.0 + i, np.float32) for i in range(6)]
    placed, results = [fuser.shard(x, mesh_of(world.size), CUT) for x in terms], []
    fuser.synchronize()
    for i, x in enumerate(placed):
        with through_peers(), streams[i % 2]:
            current_session().backend.stall(5e-3 * (i % 2 == world.rank % 2))
            results.append(total(x))
    for got, x in zip(results, terms, strict=True):
        np.testing.assert_array_equal(got.gather(), x.sum(0))


def test_the_trial_finds_no_fault():
    trial = try_peer_memory(fuser.world().size)
    assert trial.is_right and len(trial.cases) == 3, str(trial)
