"""Programs whose collectives go through peer memory, on whole numbers that make all sums exact."""

import numpy as np

import fuser_dist as fuser
from fuser_dist import ops
from fuser_dist.ir.target import changed_rates
from fuser_dist.plan.steps import Start
from tests.support import BF16, host


def through_peers():
    return changed_rates(peer=True, forces_peer=True)


def meetings(plan):
    return [s.transfer.meeting for s in plan.steps if isinstance(s, Start)]


def signs(shape, seed, density=2 / 3):
    rng = np.random.default_rng(seed)
    return rng.choice([-1.0, 1.0], shape) * (rng.random(shape) < density)


def layer(x, up, down, step, spec, xp=ops):
    """A gather or none, two products, and a sum. `step` changes all the data."""
    place = ops.reshard if xp is ops else lambda x, _: x
    x = xp.where(x + step % 3 > 1, x - 2, x + step % 3)
    x = place(xp.clip(x, -1, 1), None) @ up
    return place(xp.clip(x, -1, 1) @ down, spec) + step % 5


def layer_inputs(mesh, rows, hidden, inner, spec):
    """As NumPy arrays, and sharded."""
    whole = signs((rows, hidden), 0), signs((hidden, inner), 1, 0.1), signs((inner, hidden), 2, 0.1)
    specs = spec, (None, "x"), ("x", None)
    return whole, [fuser.shard(a.astype(BF16), mesh, s) for a, s in zip(whole, specs, strict=True)]


def experts_and_gradients(x, gates, weights, ids):
    def loss(x, gates, weights):
        y = ops.experts(lambda rows, w: rows * w, x, ids, gates, weights)
        return ops.sum(y * x), y

    grads, y = fuser.grad(loss, (0, 1, 2), has_aux=True)(x, gates, weights)
    return y, *grads


def check_experts(mesh, tokens, width, calls):
    """On new routes in each call. Gives the plan."""
    step, count = fuser.jit(experts_and_gradients), 2 * mesh.extent("x")
    for seed in range(calls):
        x, gates, weights = (signs(s, seed) for s in [(tokens, width), (tokens, 2), (count, width)])
        ids = np.random.default_rng(seed).integers(-1, count, (tokens, 2))
        specs = *[(mesh.axes, None)] * 2, ("x", None), (mesh.axes, None)
        given = *(a.astype(np.float32) for a in (x, gates, weights)), ids
        placed = [fuser.shard(a, mesh, spec) for a, spec in zip(given, specs, strict=True)]
        with through_peers():
            results, plan = step(*placed), step.plan(*placed)
        own, of_weights = weights[ids] * (ids >= 0)[..., None], np.zeros((count + 1, width))
        y = x * (own * gates[..., None]).sum(1)
        np.add.at(of_weights, ids, gates[..., None] * (x * x)[:, None])
        wanted = y, 2 * y, (own * (x * x)[:, None]).sum(-1), of_weights[:-1]
        for got, right in zip(results, wanted, strict=True):
            np.testing.assert_array_equal(got.gather(), right)
    return plan


def assert_own_part(array, wanted):
    """Bit for bit, and without asking the other ranks."""
    parts = [wanted[slices].ravel() for slices in array.local_slices] or [[]]
    np.testing.assert_array_equal(host(array.local).astype(wanted.dtype).ravel(), *parts)
