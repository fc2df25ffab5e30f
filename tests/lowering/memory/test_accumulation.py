"""Terms that are added up as they appear give the same values, in less memory."""

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import ArraySpec, Stored, ops
from fuser_dist.frontend.compiled import plan_of
from fuser_dist.frontend.signature import Arguments
from fuser_dist.frontend.tracing import trace
from fuser_dist.ir.target import Target
from fuser_dist.testing import run_ranks
from tests.support import BF16, assert_matches, mesh_of

SIDE = 192  # large enough to be worth freeing


def test_a_long_sum_in_half_precision_does_not_stall():
    """A bfloat16 total of 512 or more no longer notices a term of 1."""
    mesh, count = mesh_of(1), 24
    eye = fuser.shard(np.eye(SIDE).astype(BF16), mesh)
    start = fuser.shard(np.full((SIDE, SIDE), 0, BF16), mesh)
    terms = [np.full((SIDE, SIDE), 1024 if i == 12 else 1, BF16) for i in range(count)]
    f = fuser.jit(lambda start, eye, terms: sum((eye @ term for term in terms), start))
    assert_matches(f(start, eye, terms), np.full((SIDE, SIDE), 1048), 0)
    inputs = (count + 2) * SIDE**2 * 2
    assert f.plan(start, eye, terms).peak_bytes - inputs < 9 * SIDE**2 * 2


@pytest.mark.parametrize("outside", [False, True])
def test_gradients_of_a_weight_with_many_uses(outside):
    mesh, rng = mesh_of(3), np.random.default_rng(0)
    w, xs = rng.normal(size=(SIDE, SIDE)), [rng.normal(size=(4, SIDE)) for _ in range(7)]
    seed = rng.normal(size=w.shape)

    @fuser.jit
    def f(w, xs):
        return sum([fuser.grad(lambda w, x=x: ops.sum(ops.square(x @ w)))(w) for x in xs], w)

    def both_ways(w, xs, seed):
        value, pullback = fuser.vjp(f, w, xs, argnums=0)
        return value, pullback(seed)[0]

    def run():
        arguments = fuser.shard(w, mesh), [fuser.shard(x, mesh, ("x", None)) for x in xs]
        got = (both_ways if outside else fuser.jit(both_ways))(*arguments, fuser.shard(seed, mesh))
        for result, point in zip(got, (w, seed), strict=True):
            assert_matches(result, point + sum(2 * x.T @ x @ point for x in xs))

    run_ranks(3, run)


def test_reductions_do_not_wait_for_each_other():
    mesh = mesh_of(8)
    x, w = ArraySpec((1 << 18, 512), np.float32, mesh, ("x", None)), np.zeros((512, 512), "f")
    f = fuser.jit(lambda x, ws: sum(ops.sum(ops.square(y - x)) for y in [x @ w for w in ws]))
    assert f.plan(x, [w] * 32, backend="cpu").peak_bytes < 5 * (1 << 26)


def test_a_rank_alone_needs_little_more_than_with_the_others():
    mesh = mesh_of(8)

    def loss(weights, x):
        for weight in weights:
            x = ops.tanh(x @ weight)
        return ops.sum(x)

    step = fuser.jit(fuser.grad(loss))
    weights = [ArraySpec((4096, 4096), np.float32, mesh, (Stored("x"), None))] * 32
    given = weights, ArraySpec((4096, 4096), np.float32, mesh, ("x", None))
    traced = trace(step.inline, Arguments(step.parameters, given, {}, None), True)
    together, alone = (plan_of(traced, 0, Target("cpu"), own).peak_bytes for own in (False, True))
    assert alone - together <= 4 * (1 << 26)  # of the 63 gathered weights
