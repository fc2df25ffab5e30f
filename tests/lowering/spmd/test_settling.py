"""Results keep the specs that version 0.1.0 gave them, whichever way their ops run."""

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import Stored, ops
from fuser_dist.ir.target import changed_rates
from fuser_dist.testing import run_ranks
from tests.support import assert_matches, mesh_of

HEADS, ROWS, WHOLE = (None, "x", None, None), (None, None, "x", None), (None,) * 4


def biased(q, k, v, bias):
    return [ops.attention(q, k, v, mask=bias)]


def with_gradients(q, k, v):
    result, pullback = fuser.vjp(lambda *qkv: ops.attention(*qkv, mask=ops.arange(4) > 0), q, k, v)
    return [result, *pullback(ops.reshard(ops.ones_like(q), q.spec))]


def doubled_operands(*operands):
    q, k, v, bias = (x * 2 for x in operands)
    return [ops.attention(q, k, v, mask=bias), q, k, bias]


def masked_then_causal(q, k, bias):
    first = ops.attention(q, k, k, mask=bias > 0)
    return [first, ops.attention(first, first, first, causal=True)]


def learned_slopes(q, slopes, bias):
    def f(q, slopes):
        slopes = slopes * 2
        return ops.attention(q, q, q, mask=slopes[:, None, None] * bias), slopes

    result, pullback, doubled = fuser.vjp(f, q, slopes, has_aux=True)
    return [doubled, *pullback(result)]


def doubled_bias_with_gradients(q, k, v, bias):
    def f(q, bias):
        bias = bias * 2
        return ops.attention(q, k, v, mask=bias), bias

    result, pullback, doubled = fuser.vjp(f, q, bias, has_aux=True)
    return [doubled, *pullback(result)]


def returned_and_used(table, rows, weight):
    found = ops.take(table, ops.astype(abs(rows), np.int32), 1)
    return [found, found @ weight]


def returned_and_stored(a, b):
    product = a @ b
    return [product, ops.reshard(product, (Stored("y"), "x"))]


def top_and_joined(x, other):
    top = ops.topk(x, 1, 0)[0]
    return [top, ops.concat([top, other])]


def top(x):
    return [ops.topk(x, 1)[0]]


CASES = {
    "one key head that is cut": (
        biased,
        [((1, 4, 4, 2), None), ((1, 1, 4, 2), HEADS), ((1, 1, 4, 2), None), ((4, 1, 4), HEADS[1:])],
        [WHOLE],
    ),
    "beside gradients": (
        with_gradients,
        [((1, 2, 4, 2), HEADS), ((1, 2, 4, 2), ROWS), ((1, 2, 4, 2), ROWS)],
        [WHOLE, HEADS, ROWS, ROWS],
    ),
    "a mask cut along an axis of extent 1": (
        doubled_operands,
        [((2, 2, 1, 2), None), *[((2, 2, 4, 2), None)] * 2, ((2, 2, 1, 4), ROWS)],
        [ROWS, ROWS, WHOLE, ROWS],
    ),
    "one key that is cut": (
        doubled_operands,
        [((2, 2, 4, 2), None), ((2, 2, 1, 2), None), ((2, 2, 1, 2), ROWS), ((2, 2, 4, 1), None)],
        [WHOLE] * 4,
    ),
    "causal after masked": (
        masked_then_causal,
        [((1, 4, 4, 2), HEADS), ((1, 1, 4, 2), None), ((4, 4), ("x", None))],
        [ROWS, WHOLE],
    ),
    "a mask's operand with a gradient": (
        learned_slopes,
        [((1, 2, 4, 2), None), ((2,), None), ((2, 4, 4), HEADS[1:])],
        [("x",), WHOLE, (None,)],
    ),
    "a mask with a gradient": (
        doubled_bias_with_gradients,
        [((1, 2, 4, 2), None), ((1, 2, 4, 2), None), ((1, 2, 4, 2), HEADS), ((1, 2, 4, 4), None)],
        [HEADS, WHOLE, WHOLE],
    ),
    "a pending sum": (
        returned_and_used,
        [((3, 8), (None, "x")), ((64,), ("x",)), ((64,), ("x",))],
        [(None, "x"), (None,)],
    ),
    "a pending sum that is wanted stored": (
        returned_and_stored,
        [((8, 4), ("y", "x")), ((4, 4), None)],
        [("y", "x"), (Stored("y"), "x")],
    ),
    "a top-k that is wanted cut": (
        top_and_joined,
        [((8, 4), ("x", None)), ((3, 4), (None, "x"))],
        [(None, None), (None, "x")],
    ),
    "a top-k of stored rows": (top, [((4, 8), (Stored("y"), "x"))], [(Stored("y"), None)]),
}


@pytest.mark.parametrize("name", CASES)
def test_results_lie_as_they_always_did(name, on_the_host):
    f, operands, specs = CASES[name]
    rng, mesh = np.random.default_rng(0), mesh_of(2, 2)
    arrays = [rng.normal(size=shape) for shape, _ in operands]
    wanted = [x.gather() for x in fuser.jit(f)(*(fuser.shard(x, mesh_of(1, 1)) for x in arrays))]

    def rank():
        placed = [fuser.shard(x, mesh, own) for x, (_, own) in zip(arrays, operands, strict=True)]
        with changed_rates(link_seconds=1e-13, kernel_seconds=1e-13):  # so that bytes decide
            results = fuser.jit(f)(*placed)
        assert [x.spec for x in results] == specs
        for got, own in zip(results, wanted, strict=True):
            assert_matches(got, own)

    run_ranks(4, rank)
