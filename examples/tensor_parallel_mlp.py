"""A tensor-parallel MLP and its gradients. Only the weights' specs mention the ranks.

mpiexec -n 4 python examples/tensor_parallel_mlp.py
"""

import numpy as np

import fuser_dist as fuser
from fuser_dist import ops

world = fuser.world()
mesh = fuser.DeviceMesh(range(world.size))
rng = np.random.default_rng(0)  # the same data on every rank
x, up, down = (rng.normal(size=s).astype(np.float32) for s in [(8, 16), (50, 16), (16, 50)])
weights = {"up": fuser.shard(up, mesh, ("x", None)), "down": fuser.shard(down, mesh, (None, "x"))}


@fuser.jit
def loss(weights, x):
    y = ops.linear(ops.relu(ops.linear(x, weights["up"])), weights["down"])
    return ops.mean(y * y)


step = fuser.value_and_grad(loss)
value, grads = step(weights, x)

hidden = np.maximum(x @ up.T, 0)
y = hidden @ down.T
np.testing.assert_allclose(value.item(), np.mean(y * y), rtol=1e-4)
np.testing.assert_allclose(grads["down"].gather(), 2 * y.T @ hidden / y.size, atol=1e-3)
if world.rank == 0:
    print(step.plan(weights, x))
    print("collectives:", [collective.kind for collective in step.plan(weights, x).collectives])
