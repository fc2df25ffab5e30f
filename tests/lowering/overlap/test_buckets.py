"""Small collectives of any kind share a call, and each still gets its own result."""

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import DeviceMesh, Stored, ops
from fuser_dist.testing import run_ranks
from tests.support import assert_matches, kinds, mesh_of

GRID, PAIR, ONE = mesh_of(2, 2), DeviceMesh([3, 1]), DeviceMesh([2])
SHAPES = [(5, 3), (2, 2), (4, 6), (7, 2), (2, 0), (9, 5)]


def moved(spec, mesh=None):
    return lambda np, x: ops.reshard(x, spec, mesh) if np is ops else x


def summed(spec, mesh=None):
    return lambda np, x: moved(spec, mesh)(np, np.sum(x, 0))


CASES = {
    "allreduce": (GRID, ("x", "y"), summed(("y",))),
    "allreduce of maxima": (GRID, ("x", "y"), lambda np, x: np.max(x, 0)),
    "reduce_scatter": (GRID, ("x", "y"), summed((("y", "x"),))),
    "allgather": (GRID, ("y", "x"), moved(("y", None))),
    "alltoall": (mesh_of(3), ("x", None), moved((None, "x"))),
    "sendrecv": (GRID, ("x", "y"), moved((None, "x"), PAIR)),
    "gather": (GRID, ("x", "y"), moved(None, ONE)),
    "broadcast": (ONE, None, moved(None, PAIR)),
    "reduce": (mesh_of(3), ("x", None), summed(None, ONE)),
}


@pytest.mark.parametrize("name", CASES)
def test_each_kind_on_uneven_and_empty_shards(name):
    mesh, spec, f = CASES[name]
    arrays = [np.random.default_rng(0).normal(size=shape) for shape in SHAPES]
    jitted = fuser.jit(lambda xs: [f(ops, x) for x in xs])

    def run():
        xs = [fuser.shard(array, mesh, spec) for array in arrays]
        for got, array in zip(jitted(xs), arrays, strict=True):
            assert_matches(got, f(np, array))
        assert kinds(jitted.plan(xs)) == [name.split()[0]]

    run_ranks(4, run)


def arrays(count, shape, spec):
    return [fuser.ArraySpec(shape, np.float32, mesh_of(8), spec)] * count


def test_collectives_that_follow_each_other_share_round_by_round():
    f = fuser.jit(lambda xs: [ops.softmax(x) for x in xs])
    assert kinds(f.plan(arrays(20, (16, 64), (None, "x")))) == ["allreduce"] * 2


def test_halos_share_a_bucket():
    f = fuser.jit(lambda xs: [x - ops.roll(x, 1, 0) for x in xs])
    assert kinds(f.plan(arrays(20, (4096, 64), ("x", None)))) == ["sendrecv"]


def test_small_stored_weights_are_gathered_together():
    def network(x, weights):
        for weight in weights:
            x = ops.tanh(x @ weight)
        return x

    (x,), weights = arrays(1, (64, 64), ("x", None)), arrays(20, (64, 64), (Stored("x"), None))
    assert kinds(fuser.jit(network).plan(x, weights)) == ["allgather"]


def test_a_bucket_keeps_no_large_temporaries_waiting():
    def f(x, weights):
        return sum(ops.max(ops.softmax(x @ weight, 0)) for weight in weights)

    (x,), weights = arrays(1, (1 << 18, 512), ("x", None)), arrays(16, (512, 512), None)
    assert fuser.jit(f).plan(x, weights, backend="cpu").peak_bytes < 6 * (1 << 26)
