"""A mixture of experts with its router. Tokens and experts are both cut over the ranks.

Each group of tokens has a fixed number of seats at each expert. A token that finds no seat passes
that expert by.

mpiexec -n 4 python examples/expert_layer.py
"""

import numpy as np
from scipy.special import softmax

import fuser_dist as fuser
from fuser_dist import ops

GROUPS, TOKENS, WIDTH, INNER = 4, 16, 8, 32
EXPERTS, PICKS, SEATS = 8, 2, 6
BY_GROUP, BY_EXPERT = ("x", None, None, None), (None, "x", None, None)


@fuser.jit
def layer(x, router, up, down):
    scores, experts = ops.topk(ops.linear(x, router), PICKS)  # [group, token, pick]
    experts = ops.reshape(experts, (GROUPS, -1, 1))
    wants = experts == ops.arange(EXPERTS)
    place = ops.sum(ops.cumulative_sum(wants, axis=1) * wants, axis=2, keepdims=True) - 1
    seated = place < SEATS
    seat = ops.where(seated, experts * SEATS + place, 0)

    copies = ops.broadcast_to(x[:, :, None], (GROUPS, TOKENS, PICKS, WIDTH))
    copies = ops.reshape(copies, (GROUPS, -1, WIDTH)) * seated
    empty = ops.zeros((GROUPS, EXPERTS * SEATS, WIDTH), x.dtype)
    seats = ops.scatter_add(empty, ops.broadcast_to(seat, copies.shape), copies, axis=1)
    seats = ops.reshard(ops.reshape(seats, (GROUPS, EXPERTS, SEATS, WIDTH)), BY_GROUP)

    served = ops.relu(ops.reshard(seats, BY_EXPERT) @ up) @ down  # an all-to-all to the experts
    served = ops.reshape(ops.reshard(served, BY_GROUP), empty.shape)  # and one back

    answers = ops.take_along_axis(served, seat, axis=1) * seated
    answers = ops.reshape(answers, (GROUPS, TOKENS, PICKS, WIDTH))
    return x + ops.sum(answers * ops.softmax(scores)[..., None], axis=2)


def token_by_token(x, router, up, down):
    result, taken = x.copy(), np.zeros((GROUPS, EXPERTS), int)
    for group, token in np.ndindex(GROUPS, TOKENS):
        scores = router @ x[group, token]
        best = np.argsort(-scores)[:PICKS]
        for expert, share in zip(best, softmax(scores[best]), strict=True):
            taken[group, expert] += 1
            if taken[group, expert] <= SEATS:
                hidden = np.maximum(x[group, token] @ up[expert], 0)
                result[group, token] += share * hidden @ down[expert]
    return result


world = fuser.world()
mesh = fuser.DeviceMesh(range(world.size))
rng = np.random.default_rng(0)
shapes = (GROUPS, TOKENS, WIDTH), (EXPERTS, WIDTH), (EXPERTS, WIDTH, INNER), (EXPERTS, INNER, WIDTH)
arrays = [rng.normal(size=shape).astype(np.float32) for shape in shapes]
specs = ("x", None, None), None, ("x", None, None), ("x", None, None)
inputs = [fuser.shard(array, mesh, spec) for array, spec in zip(arrays, specs, strict=True)]

np.testing.assert_allclose(layer(*inputs).gather(), token_by_token(*arrays), atol=1e-3)
if world.rank == 0:
    print(layer.plan(*inputs))
    print("collectives:", [collective.kind for collective in layer.plan(*inputs).collectives])
