"""Any sharding to any other, on one mesh and between two."""

import math
import random

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import ops
from fuser_dist.testing import run_ranks
from tests.placing import MESH_SHAPES, STRIDES, place, random_mesh, random_spec
from tests.support import assert_matches


def check_reshard(seed, world):
    """Also of a pending sum and a pending maximum."""
    rng = random.Random(seed)
    shapes = [shape for shape in MESH_SHAPES if world // 2 <= math.prod(shape) <= world]
    source = random_mesh(rng, rng.choice(shapes), world)
    target = rng.choice([source, random_mesh(rng, rng.choice([*shapes, (1,)]), world)])
    shape = tuple(rng.choice([1, 2, 3, 6, 7, 12]) for _ in range(rng.randint(1, 3)))
    data = np.random.default_rng(seed).permutation(math.prod(shape)).reshape(shape) - 9.0
    specs = [random_spec(rng, target, own) for own in (shape, shape[1:], shape[:-1])]

    def f(x):
        values = [x, ops.sum(x, 0), ops.max(x, -1)]
        return [ops.reshard(y, spec, target) for y, spec in zip(values, specs, strict=True)]

    results = fuser.jit(f)(
        place(data, source, random_spec(rng, source, shape), rng.choice(STRIDES))
    )
    for got, spec, wanted in zip(results, specs, [data, data.sum(0), data.max(-1)], strict=True):
        assert (got.mesh, got.spec) == (target, spec)
        assert_matches(got, wanted, 0)


@pytest.mark.parametrize("world", [3, 4, 6, 8])
def test_any_reshard(world):
    run_ranks(world, lambda: [check_reshard(100 * world + i, world) for i in range(20)])


@pytest.mark.mpi
def test_any_reshard_on_real_ranks():
    for seed in range(20):
        check_reshard(seed, fuser.world().size)
