"""Slices, pads, concatenations, rolls and scans of a cut axis: their values, and what travels."""

import math
import random

import numpy as np
import pytest
import torch

import fuser_dist as fuser
from fuser_dist import ArraySpec, ops
from fuser_dist.ir.target import Rates
from fuser_dist.testing import run_ranks
from tests.placing import place, random_mesh, random_spec
from tests.support import assert_matches, mesh_of


def draw_step(rng, n):
    """A function of an axis 0 of extent `n`, for us and for PyTorch."""
    low, high = sorted(rng.randint(0, n) for _ in range(2))
    low, high = rng.choice([(low, high), (min(n, 1), n), (0, max(n - 2, 0)), (low, n)])
    step, k = rng.choice([2, 3, -1, -2]), rng.randint(0, 4)
    picks = list(range(n)[::step])
    return rng.choice(
        [
            [lambda x: x[low:high]] * 2,
            (lambda x: x[::step], lambda x: x[picks]),
            (lambda x: ops.roll(x, low, 0), lambda x: x.roll(low, 0)),
            (lambda x: ops.roll(x, 1, 0) * x, lambda x: x.roll(1, 0) * x),
            [lambda x: x[2:] - x[1:-1] * x[:-2] if n > 2 else x] * 2,
            [lambda x: x - x[n // 2] if n else x] * 2,
            (
                lambda x: ops.pad(x, ((k, 1), (0, 0)), 0.5),
                lambda x: torch.nn.functional.pad(x, (0, 0, k, 1), value=0.5),
            ),
            (lambda x: ops.concat([x[low:], -x]), lambda x: torch.cat([x[low:], -x])),
            (
                lambda x: ops.dynamic_update_slice(x, 2 * x[low:], (low // 2, 0)),
                lambda x: torch.cat([x[: low // 2], 2 * x[low:], x[low // 2 + n - low :]]),
            ),
            (lambda x: ops.cumulative_sum(x, 0), lambda x: x.cumsum(0)),
            (ops.tanh, torch.tanh),
        ]
    )


def check_chain(seed, world):
    rng = random.Random(seed)
    shapes = {3: [(3,), (2,)], 4: [(4,), (2, 2)], 6: [(2, 3), (3, 2), (5,)]}[world]
    mesh = random_mesh(rng, rng.choice(shapes), world)
    data = np.random.default_rng(seed).normal(size=(rng.choice([2, 5, 12, 23, 72]), 3))
    theirs = leaf = torch.tensor(data, requires_grad=True)
    steps = []
    for _ in range(rng.randint(1, 3)):
        ours, step = draw_step(rng, len(theirs))
        theirs = step(theirs)
        steps.append(ours)
    theirs.square().sum().backward()
    spec, out = (random_spec(rng, mesh, own, 0) for own in (data.shape, theirs.shape))
    spec = rng.choice([spec, (mesh.axes, None), ("x", None)])

    def loss(x):
        for step in steps:
            x = step(x)
        return ops.sum(ops.square(x)), ops.reshard(x, out)

    grad, value = fuser.jit(fuser.grad(loss, has_aux=True))(place(data, mesh, spec))
    assert_matches(value, theirs.detach().numpy(), 1e-9)
    assert_matches(grad, leaf.grad.numpy(), 1e-9)


@pytest.mark.parametrize("world", [3, 4, 6])
def test_values_and_gradients_on_any_shards(world, tmp_path, monkeypatch):
    """With no latency to speak of, even these small tensors are worth sparing."""
    Rates(link_seconds=1e-12 if world > 3 else 1e-5).save(tmp_path / "target.json")
    monkeypatch.setenv("FUSER_DIST_TARGET", str(tmp_path / "target.json"))
    for seed in range(100 * world, 100 * world + 15):
        run_ranks(world, lambda seed=seed: check_chain(seed, world))


REARRANGEMENTS = {
    "slice": lambda np, x: x[3:-200],
    "half": lambda np, x: x[500:],
    "step": lambda np, x: x[1::3],
    "flip": lambda np, x: x[::-1],
    "roll": lambda np, x: np.roll(x, 1, 0),
    "far roll": lambda np, x: np.roll(x, -70, 0),
    "pad": lambda np, x: np.pad(x, ((300, 5), (0, 0))),
    "concat": lambda np, x: np.concat([x[:10], x[30:]]),
    "slice of a roll": lambda np, x: np.roll(x, 5, 0)[5:],
}


@pytest.mark.parametrize("name", REARRANGEMENTS)
@pytest.mark.parametrize("ranks", [2, 7])
def test_exactly_what_changes_owner_travels(name, ranks):
    f, rows, columns = REARRANGEMENTS[name], 1000, 4096
    came_from = f(np, np.arange(1, rows + 1)[:, None])[:, 0] - 1  # -1 for padding
    sender = came_from // math.ceil(rows / ranks)
    receiver = np.arange(len(came_from)) // math.ceil(len(came_from) / ranks)
    x = ArraySpec((rows, columns), np.float32, mesh_of(ranks), ("x", None))
    jitted = fuser.jit(lambda x: f(ops, x), out_specs=("x", None))
    for rank in range(ranks):
        leaving = np.sum((sender == rank) & (receiver != rank))
        assert jitted.plan(x, rank=rank, backend="cpu").sent_bytes == leaving * columns * 4


@pytest.mark.parametrize("rows", [5, 9])
def test_the_totals_of_a_wide_scan_are_shared_out(rows):
    mesh, data = mesh_of(4), np.random.default_rng(0).integers(-9, 9, (rows, 30001))
    f = fuser.jit(lambda x: ops.cumulative_sum(x, 0), out_specs=("x", None))

    def run():
        x = fuser.shard(data, mesh, ("x", None))
        assert_matches(f(x), data.cumsum(0))
        assert f.plan(x).sent_bytes <= 2 * data[0].nbytes

    run_ranks(4, run)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.bool_, np.int8])
def test_a_picked_row_keeps_its_bits(dtype):
    mesh, data = mesh_of(3), np.zeros((40, 4096))
    data[17, :4] = -0.0, np.inf if dtype in (np.float32, np.float16) else 1, -3, 1
    data = data.astype(dtype)

    def run():
        x, f = fuser.shard(data, mesh, ("x", None)), fuser.jit(lambda x: x[17])
        assert f(x).gather().tobytes() == data[17].tobytes()
        assert f.plan(x).sent_bytes < 2 * data[17].nbytes

    run_ranks(3, run)
