"""Ranks that differ get an error that names the difference, and see no result."""

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import ops
from fuser_dist.collectives import mpi
from fuser_dist.testing import run_ranks
from tests.support import assert_matches, mesh_of


def double(x, times=2):
    return x * times


def triple(x):
    return x * 3


def calls():
    """For each kind of difference: what most ranks call, and what the last rank calls."""
    size = fuser.world().size
    f, g = fuser.jit(double, static_argnames="times"), fuser.jit(triple)
    one, other = fuser.jit(lambda x: x + 1), fuser.jit(lambda x: x + 2)
    mesh, backwards = mesh_of(size), fuser.DeviceMesh(range(size)[::-1])

    def array(columns=1024, dtype=np.float32, mesh=mesh, spec=(None, "x")):
        return fuser.shard(np.ones((1, columns), dtype), mesh, spec)

    def usual():
        return f(array())

    return {
        "shape": (usual, lambda: f(array(1000))),
        "dtype": (usual, lambda: f(array(dtype=np.int32))),
        "spec": (usual, lambda: f(array(spec=("x", None)))),
        "mesh": (usual, lambda: f(array(mesh=backwards))),
        "function": (usual, lambda: g(array())),
        "static": (lambda: f(array(), 4), lambda: f(array(), 5)),
        "body": (lambda: one(array()), lambda: other(array())),
        "gather": (usual, lambda: array().gather()),
    }


NAMED = {
    "shape": r"the argument x: rank 0 has .*\(1, 1024\).* LAST has .*\(1, 1000\)",
    "dtype": "the argument x: rank 0 has float32.* LAST has int32",
    "spec": r"the argument x: rank 0 has .*\(None, 'x'\).* LAST has .*\('x', None\)",
    "mesh": r"the argument x: rank 0 has .*DeviceMesh\(\[0, .* LAST has .*, 0\]\)",
    "function": "the call: rank 0 has double.* LAST has triple",
    "static": "the argument times: rank 0 has 4.* LAST has 5",
    "body": "what the function computes: rank 0 has .* LAST has",
    "gather": "the call: rank 0 has double.* LAST has gather",
}


def check_difference(kind):
    world, (usual, odd) = fuser.world(), calls()[kind]
    last = world.size - 1
    for _ in ("first without plans", "then with both cached"):
        with pytest.raises(fuser.RankError, match=NAMED[kind].replace("LAST", f"rank {last}")):
            odd() if world.rank == last else usual()
        usual(), odd()


@pytest.mark.parametrize("kind", NAMED)
def test_threads_differ(kind):
    run_ranks(3, lambda: check_difference(kind))


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("kind", NAMED)
def test_processes_differ(kind):
    check_difference(kind)


def test_a_thread_that_ends_early_is_named():
    with pytest.raises(fuser.RankError, match="rank 2, which has ended"):
        run_ranks(3, lambda: fuser.world().rank == 2 or fuser.world().barrier())


@pytest.mark.mpi(min_size=2)
def test_a_message_longer_than_a_count_goes_in_pieces(monkeypatch):
    monkeypatch.setattr(mpi, "LONGEST_MESSAGE", 1000)
    data = np.arange(5003.0)
    assert_matches(fuser.shard(data, mesh_of(fuser.world().size), ("x",)), data)


@pytest.mark.mpi(min_size=2)
def test_nan_survives_a_maximum_over_ranks():
    size = fuser.world().size
    data = np.arange(2.0 * size).reshape(2, size)
    data[0, -1] = np.nan
    x = fuser.shard(data, mesh_of(size), (None, "x"))
    largest, least = fuser.jit(lambda x: (ops.max(x, axis=1), ops.min(x, axis=1)))(x)
    assert_matches(largest, data.max(1))
    assert_matches(least, data.min(1))
