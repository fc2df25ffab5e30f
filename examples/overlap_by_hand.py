"""Hides an all-gather and a reduce-scatter behind two GEMMs, with a schedule written by hand.

A Stream axis cuts the tokens into chunks, and one chunk travels while another is multiplied.
Without the Stream axes, the compiler picks the number of chunks itself.

mpiexec -n 4 python examples/overlap_by_hand.py
"""

import numpy as np

import fuser_dist as fuser
from fuser_dist import ParallelType, ops

CHUNKS = 2

world = fuser.world()
mesh = fuser.DeviceMesh(range(world.size))
rng = np.random.default_rng(0)
x, up, down = (rng.normal(size=s).astype(np.float32) for s in [(64, 16), (48, 16), (16, 48)])
inputs = (
    fuser.shard(x, mesh, ("x", None)),  # by token
    fuser.shard(up, mesh, ("x", None)),
    fuser.shard(down, mesh, (None, "x")),
)


@fuser.jit
def mlp(x, up, down):
    hidden = ops.linear(x, up)  # needs all tokens
    hidden.split(0, CHUNKS, inner=False)
    hidden.axis(0).parallelize(ParallelType.Stream)

    y = ops.linear(ops.relu(hidden), down)  # a sum over the ranks, of which each keeps its tokens
    y.set_device_mesh(mesh)
    y.split(0, mesh.size, inner=False)
    y.axis(0).parallelize(ParallelType.DIDx)
    y.split(1, CHUNKS, inner=False)
    y.axis(1).parallelize(ParallelType.Stream)
    return y


np.testing.assert_allclose(mlp(*inputs).gather(), np.maximum(x @ up.T, 0) @ down.T, atol=1e-3)
if world.rank == 0:
    plan = mlp.plan(*inputs)
    print(plan)
    print("collectives:", [(c.kind, c.chunks) for c in plan.collectives])
