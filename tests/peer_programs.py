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


def assert_own_part(array, wanted):
    """Bit for bit, and without asking the other ranks."""
    parts = [wanted[slices].ravel() for slices in array.local_slices] or [[]]
    np.testing.assert_array_equal(host(array.local).astype(wanted.dtype).ravel(), *parts)
