"""Seeded programs with annotations anywhere, on several meshes at once."""

import random

import pytest
import torch

import fuser_dist as fuser
from fuser_dist.nvfuser import DataType, FusionDefinition, ParallelType, multidevice
from tests.nvfuser.programs import DEVICE, X, Y, assert_close, randn

MESHES = [[[0, 1], [2, 3]], [[3, 1, 0, 2]], [[2], [0]], [[1, 2, 3]]]
# On square matrices: (the op, its reference).
STEPS = [
    (lambda ops, a, b: ops.sub(a, b), torch.sub),
    (lambda ops, a, b: ops.matmul(a, b), torch.matmul),
    (lambda ops, a, b: ops.linear(a, b, ops.max(a, 0)), lambda a, b: a @ b.T + a.amax(0)),
    (lambda ops, a, b: ops.permute(a, [1, 0]), lambda a, b: a.T),
    (lambda ops, a, b: ops.mul(a, ops.sum(b, [1])), lambda a, b: a * b.sum(1)),
    (lambda ops, a, b: ops.cumsum(ops.tanh(a), 0), lambda a, b: a.tanh().cumsum(0)),
    (lambda ops, a, b: ops.reshape(ops.reshape(a, [-1]), b.shape()), lambda a, b: a),
    (
        lambda ops, a, b: ops.expand(ops.min(a, [0], True), b.shape()),
        lambda a, b: a.amin(0).expand_as(b),
    ),
    (
        lambda ops, a, b: ops.slice(ops.cat([a, b]), [2, 0], [ops.add(a.size(0), 2), 99]),
        lambda a, b: torch.cat([a, b])[2 : len(a) + 2],
    ),
]


def schedule(rng, tv, mesh):
    """Each mesh dimension on an axis of its own, a reduction too, or on none."""
    tv.set_device_mesh(mesh)
    count = len(tv.get_loop_domain())
    chosen = zip(rng.sample(range(count + 1), 2), (Y, X), mesh.shape, strict=True)
    for axis, parallel_type, size in sorted(chosen, key=lambda own: -own[0]):
        if axis < count:
            tv.outer_split(axis, size).axis(axis).parallelize(parallel_type)
    if rng.random() < 0.3 and repr(tv.axis(0)).startswith("iS"):
        tv.outer_split(0, 2).axis(0).parallelize(ParallelType.stream)


def run(seed):
    rng, rank = random.Random(seed), fuser.world().rank
    meshes = [multidevice.DeviceMesh(ranks) for ranks in rng.sample(MESHES, rng.choice([1, 1, 2]))]
    size = rng.choice([3, 6, 8])
    wholes = [randn(size, size, seed=i, dtype=torch.float64) for i in range(3)]
    with FusionDefinition() as fd:
        tvs = [
            fd.define_tensor([rng.choice([-1, size])] * 2, dtype=DataType.Double) for _ in wholes
        ]
        for _ in range(5):
            (op, reference), pair = rng.choice(STEPS), rng.choices(range(len(tvs)), k=2)
            tvs.append(op(fd.ops, *(tvs[i] for i in pair)))
            wholes.append(reference(*(wholes[i] for i in pair)))
        for tv in tvs[3:]:
            fd.add_output(tv)
        for tv in tvs:
            if tv is tvs[0] or rng.random() < 0.4:
                schedule(rng, tv, rng.choice(meshes))
    pairs = zip(wholes[:3], tvs, strict=False)
    outputs = fd.execute(
        [x if tv.mesh is None else multidevice.shard_tensor(x, tv) for x, tv in pairs]
    )
    for got, whole, sharding in zip(
        outputs, wholes[3:], fd.fec.get_output_shardings(), strict=True
    ):
        if rank in sharding.mesh:
            for parallel_type, name in ((Y, "y"), (X, "x")):
                axis, ranks = sharding.axis_sharded_on(parallel_type), sharding.mesh.extent(name)
                step = -(-whole.shape[axis] // ranks)
                own = torch.arange(whole.shape[axis]) // step == sharding.mesh.index(name)
                whole = whole if axis < 0 else whole.movedim(axis, 0)[own].movedim(0, axis)
            assert_close(got, whole)


@pytest.mark.parametrize("seed", [*range(20 if DEVICE == "cpu" else 0), 22, 67, 122, 209])
def test_random_program(seed):
    fuser.testing.run_ranks(4, lambda: run(seed))
