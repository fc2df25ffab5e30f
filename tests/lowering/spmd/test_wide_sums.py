"""Sums across ranks lose nothing that one device would keep."""

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import Stored, ops
from fuser_dist.plan.steps import Start
from fuser_dist.testing import run_ranks
from tests.support import BF16, mesh_of

F16, F32 = np.dtype(np.float16), np.dtype(np.float32)


def dtypes(plan):
    return [collective.dtype for collective in plan.collectives]


@pytest.mark.parametrize("overlap", [False, 2])
@pytest.mark.parametrize(
    ("size", "f", "wanted"),
    [
        (300, ops.matmul, 300),
        (30, lambda a, b: (a @ b) * 100, 3000),
        (30, lambda a, b: -(a @ b).T / 0.01, -3000),
        (200, lambda a, b: a @ b + a @ (b * 1), 400),
        (300, lambda a, b: ops.concat([a[:1] @ b, a[1:] @ b]), 300),
        (300, lambda a, b: ops.reshard(a @ b, ("x", None)), 300),
        (300, lambda a, b: ops.linear(a, b.T, ops.ones(1, F16)), 301),
        (300, lambda a, b: ops.grouped_mm(a, b[None], np.array([2])), 300),
        (300, lambda a, b: fuser.vjp(lambda w: w @ b.T, b[:1] * a[:, :1] * 0)[1](a)[0], 300),
    ],
)
def test_float16_parts_do_not_overflow(size, f, wanted, overlap):
    def rank():
        a = fuser.shard(np.full((2, 2), size, F16), mesh_of(2), (None, "x"))
        b = fuser.shard(np.array([[size], [1 - size]], F16), mesh_of(2), ("x", None))
        got = fuser.jit(f, overlap=overlap)(a, b).gather()
        assert got.dtype == F16 and got.ravel().tolist() == [wanted] * 2

    run_ranks(2, rank)


@pytest.mark.parametrize(
    ("dtype", "narrow_sums", "wanted"), [(F16, False, F32), (F16, True, F16), (BF16, False, BF16)]
)
def test_what_an_activation_travels_in(dtype, narrow_sums, wanted):
    a, b = (fuser.ArraySpec((8, 8), dtype, mesh_of(4), s) for s in [(None, "x"), ("x", None)])
    assert dtypes(fuser.jit(ops.matmul, narrow_sums=narrow_sums).plan(a, b)) == [wanted]
    assert dtypes(fuser.jit(ops.embedding).plan(np.arange(3), b)) == [dtype]


USES = {
    "on the right": lambda x, w: x @ ops.astype(w, BF16),
    "on the left": lambda x, w: ops.astype(w, BF16) @ x.T,
    "transposed": lambda x, w: ops.linear(x, ops.astype(w, BF16).T),
    "masked before": lambda x, w: x @ ops.astype(ops.tril(w), BF16),
    "squared after": lambda x, w: x @ ops.square(ops.astype(w, BF16)),
    "twice": lambda x, w: ops.relu(x @ (own := ops.astype(w, BF16))) @ own,
    "recomputed": fuser.checkpoint(lambda x, w: ops.relu(x @ ops.astype(w, BF16))),
}


@pytest.mark.parametrize("spec", [None, (Stored("x"), None)], ids=str)
@pytest.mark.parametrize("use", USES)
def test_the_gradient_of_a_float32_weight_is_summed_in_float32(use, spec):
    def loss(w, x):
        return ops.sum(USES[use](x, w), dtype=F32)

    def summed(f):
        w = fuser.ArraySpec((8, 8), F32, mesh_of(512), spec)
        plan = f.plan(w, fuser.ArraySpec((1024, 8), BF16, mesh_of(512), ("x", None)))
        return {c.dtype for c in plan.collectives if c.kind != "allgather"}

    assert summed(fuser.jit(fuser.grad(loss))) == {F32}
    assert summed(fuser.jit(fuser.grad(loss), narrow_sums=True)) == {BF16}
    assert summed(fuser.grad(fuser.jit(loss, narrow_sums=True))) == {BF16}


def test_that_gradient_is_never_rounded():
    def rank():
        x = fuser.shard(np.array([[256], [1], [0.5]], BF16), mesh_of(3), ("x", None))
        loss = fuser.grad(lambda w, x: ops.sum(USES["on the right"](x, w)))
        assert loss(np.ones((1, 1), F32), x).item() == 257.5

    run_ranks(3, rank)


def test_the_gradient_of_an_activation_stays_narrow_beside_float32_weights():
    def loss(weights, x):
        scale, up = (ops.astype(weight, BF16) for weight in weights)
        return ops.sum(ops.linear(ops.layer_norm(x, scale), up))

    mesh = mesh_of(4)
    weights = fuser.ArraySpec((8,), F32, mesh), fuser.ArraySpec((8, 8), F32, mesh, ("x", None))
    assert dtypes(fuser.grad(loss).plan(weights, fuser.ArraySpec((6, 8), BF16, mesh))) == [BF16]


@pytest.mark.parametrize("dtype", [F16, BF16, F32, np.float64])
def test_a_look_up_keeps_the_sign_of_zero(dtype):
    def rank():
        x = fuser.shard(np.array([-0.0, 0.0], dtype), mesh_of(3), ("x",))
        got = fuser.jit(ops.take)(x, np.array([0, 1, 0])).gather()
        assert np.signbit(got.astype(F32)).tolist() == [True, False, True]

    run_ranks(3, rank)


def test_a_bucket_lies_alike_in_every_group():
    mesh, specs = mesh_of(2, 3), [("x",), None, ("x",), None]
    sizes = [2, 5, 7, 3]

    def loss(weights, x):
        return sum(ops.sum(ops.square(x * weight)) for weight in weights)

    def rank():
        weights = [
            fuser.shard(np.arange(n, dtype=F32), mesh, s) for n, s in zip(sizes, specs, strict=True)
        ]
        x, grad = fuser.shard(np.ones((4, 1), F32), mesh, ("y", None)), fuser.jit(fuser.grad(loss))
        for got, n in zip(grad(weights, x), sizes, strict=True):
            assert got.gather().tolist() == [8 * i for i in range(n)]
        return [s.transfer.shapes for s in grad.plan(weights, x).steps if isinstance(s, Start)]

    assert run_ranks(6, rank) == [[((1, 1 + 5 + 3 + 3),)]] * 6
