"""Attention on a sequence that is cut over the ranks: each trades its tokens for whole heads.

mpiexec -n 4 python examples/all_to_all_attention.py
"""

import numpy as np
from scipy.special import softmax

import fuser_dist as fuser
from fuser_dist import ops

world = fuser.world()
mesh = fuser.DeviceMesh(range(world.size))
heads, tokens, size = 8, 64, 16
qkv = np.random.default_rng(0).normal(size=(3, heads, tokens, size)).astype(np.float32)
by_token = fuser.shard(qkv, mesh, (None, None, "x", None))


@fuser.jit
def attend(qkv):
    q, k, v = ops.reshard(qkv, (None, "x", None, None))  # one all-to-all for the three
    return ops.reshard(ops.attention(q, k, v, causal=True), (None, "x", None))  # and one back


q, k, v = qkv
scores = np.where(np.tri(tokens, dtype=bool), q @ k.mT / size**0.5, -np.inf)
np.testing.assert_allclose(attend(by_token).gather(), softmax(scores, axis=-1) @ v, atol=1e-4)
if world.rank == 0:
    print(attend.plan(by_token))
    print("collectives:", [collective.kind for collective in attend.plan(by_token).collectives])
