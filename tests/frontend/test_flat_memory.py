import gc
import sys

import numpy as np

import fuser_dist as fuser
from fuser_dist import jit
from fuser_dist.frontend.compiled import Compiled
from tests.support import BACKEND, assert_matches, mesh_of


def held():
    """Python's blocks, and bytes of the GPU."""
    gc.collect()
    pool = sys.modules["cupy"].get_default_memory_pool() if BACKEND == "cuda" else None
    return np.array([sys.getallocatedblocks(), pool.used_bytes() if pool else 0])


def test_memory_is_flat_over_many_calls():
    f, x = jit(lambda x, scale: x * scale), fuser.shard(np.ones(12), mesh_of(1))

    def after(calls):
        for i in range(calls):
            f(x, float(i))
        return held()

    start = after(100)
    blocks, nbytes = after(10_000) - start
    assert blocks < 500
    assert nbytes <= 0


def test_a_function_keeps_a_bounded_number_of_plans(monkeypatch):
    def plans():
        gc.collect()
        return sum(type(one) is Compiled for one in gc.get_objects())

    monkeypatch.setattr(sys.modules[jit.__module__], "MOST_SIGNATURES", 4)
    f, before = jit(lambda x: x + 1), plans()
    for n in [*range(1, 20), 1]:
        assert_matches(f(np.zeros(n)), np.ones(n))
    assert plans() - before == 4
    del f
    assert plans() == before
