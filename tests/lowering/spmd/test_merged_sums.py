"""Partial sums are added up before they travel, and give the values that they would have."""

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import Stored, ops
from fuser_dist.testing import run_ranks
from tests.support import BF16, assert_matches, kinds, mesh_of


def complete(x, spec=None):
    """A product whose sum over the ranks is asked for at once, as that of a gradient is."""
    return lambda w: fuser.grad(lambda like: ops.sum(x @ like * w))(
        ops.reshard(ops.zeros((x.shape[1], w.shape[1]), x.dtype), spec)
    )


MIXES = {
    "sum": (lambda np, a, b, c, e: sum([a, b, c]), 1),
    "signs and factors": (lambda np, a, b, c, e: (e - a / 4) - (b * 3 - -c), 1),
    "complete terms between": (lambda np, a, b, c, e: e[0] + a + np.exp(e) + b + 2 + c, 1),
    "views": (lambda np, a, b, c, e: a.T + b.T + (e + c).T, 1),
    "a term that is used twice": (lambda np, a, b, c, e: (a + b + c) * c, 2),
    "a product": (lambda np, a, b, c, e: a * b + c, 3),
}


@pytest.mark.parametrize("name", MIXES)
@pytest.mark.parametrize(
    ("shape", "rows", "spec", "each"),
    [((3,), "x", None, 1), ((3,), "x", (None, "x"), 1), ((2, 2), ("y", "x"), ("x", None), 2)],
    ids=str,
)
def test_values_and_collectives(name, shape, rows, spec, each):
    (mix, count), mesh, rng = MIXES[name], mesh_of(*shape), np.random.default_rng(0)
    x, e = rng.normal(size=(4, 5)), rng.normal(size=(5, 2))
    ws = [rng.normal(size=(4, 2)) for _ in range(3)]
    f = fuser.jit(lambda x, ws, e: mix(ops, *map(complete(x, spec), ws), e), overlap=False)

    def run():
        cut = [fuser.shard(array, mesh, (rows, None)) for array in (x, *ws)]
        arguments = cut[0], cut[1:], fuser.shard(e, mesh)
        assert_matches(f(*arguments), mix(np, *(x.T @ w for w in ws), e))
        return kinds(f.plan(*arguments))

    assert len(run_ranks(mesh.size, run)[0]) == count * each


@pytest.mark.parametrize("dtype", [np.float16, BF16], ids=["float16", "bfloat16"])
def test_merged_parts_are_not_rounded_to_half_precision(dtype):
    """Each rank's part overflows float16, and the two differ by less than bfloat16 can tell."""
    mesh = mesh_of(2)
    x = np.array([[60000, 1], [60000, 1], [-60000, 1], [-59000, 1]]).astype(dtype)
    f = fuser.jit(lambda x, y: ops.sum(x, 0) / 2 + ops.sum(y, 0))

    def run():
        cut = fuser.shard(x, mesh, ("x", None))
        assert kinds(f.plan(cut, cut)) == ["allreduce"]
        assert_matches(f(cut, cut), 1.5 * x.astype(np.float64).sum(0))

    run_ranks(2, run)


def test_a_stored_gradient_is_still_scattered_at_once():
    x = fuser.ArraySpec((8, 8), np.float32, mesh_of(4), ("x", None))
    f = fuser.jit(lambda x, ws: sum(map(complete(x, (Stored("x"), None)), ws)), overlap=False)
    assert kinds(f.plan(x, [x] * 3)) == ["reduce_scatter"] * 3
