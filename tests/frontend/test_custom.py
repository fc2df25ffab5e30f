"""`custom_op`, `custom_vjp`, and the checks of both."""

from functools import partial

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import ArraySpec, Stored, Strided, ops
from fuser_dist.testing import check_gradient, check_rule, run_ranks
from tests.support import assert_matches, kinds, mesh_of

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(4, 3, 6)), RNG.normal(size=6)


def both(rule, function, **options):
    """CuPy arrays have NumPy's methods, so one function serves both backends."""

    def launch(*arrays):
        arrays[-1][...] = function(*arrays[:-1])

    return fuser.custom_op(rule, function, launch, **options)


def centre(x, w):
    return (x - x.mean(-1, keepdims=True)) * w


CENTRE = both("btd,d->btd", centre, whole="d")
DOT = both("btd, btd -> d", lambda x, g: (x * g).sum((0, 1)))


@fuser.custom_vjp
def centred(x, w):
    return CENTRE(x, w)


centred.defvjp(
    lambda x, w: (centred(x, w), (x, w)),
    lambda saved, g: (
        CENTRE(g * saved[1], np.ones(6)),
        DOT(CENTRE(saved[0], np.ones(6)), g),
    ),
)


@pytest.mark.parametrize(
    "shape, spec, of_w",
    [
        ((5,), ("x", None, None), (Stored("x"),)),  # the last rank has no rows
        ((2, 2), (None, "y", "x"), ("x",)),
        ((2,), (Strided("x", 2), None, None), None),
    ],
)
@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_custom_op_with_its_gradient(shape, spec, of_w, microbatches):
    def loss(w, x):
        return ops.sum(ops.sin(fuser.checkpoint(centred)(x, w))) * microbatches

    g = np.cos(centre(X, W))
    step = fuser.jit(fuser.value_and_grad(loss, (0, 1), False, microbatches, 1))

    def on_rank():
        mesh = mesh_of(*shape)
        value, (dw, dx) = step(fuser.shard(W, mesh, of_w), fuser.shard(X, mesh, spec))
        assert_matches(value, np.sin(centre(X, W)).sum())
        assert_matches(dw, (centre(X, 1) * g).sum((0, 1)))
        assert_matches(dx, centre(g * W, 1))

    run_ranks(int(np.prod(shape)), on_rank)


def test_the_rule_decides_the_collectives():
    def plan(op, *specs):
        arrays = (ArraySpec(s, np.float32, mesh_of(2), spec) for s, spec in specs)
        return fuser.jit(op).plan(*arrays, backend="cuda")

    rows, columns = (X.shape, ("x", None, None)), (X.shape, (None, None, "x"))
    assert kinds(plan(CENTRE, rows, (W.shape, None))) == []
    assert kinds(plan(CENTRE, columns, (W.shape, None))) == ["allgather"]
    assert kinds(plan(DOT, rows, rows)) == ["allreduce"]
    assert kinds(plan(DOT, columns, columns)) == []
    with pytest.raises(fuser.BackendError, match=r"centre cannot run on 'cuda'.*no cuda function"):
        plan(fuser.custom_op("btd,d->btd", centre), rows, (W.shape, None))


def test_the_result_has_the_given_dtype():
    positive = both("bd->", lambda x: (x > 0).sum(), dtype=np.int32)
    count = fuser.jit(positive)(X[0])
    assert (count.dtype, count.item()) == (np.int32, (X[0] > 0).sum())


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: both("b...,d->b", centre), "rule must be letters"),
        (lambda: both("b->bd", centre), "gives the extent of 'd'"),
        (lambda: both("bb->b", centre), "a letter twice"),
        (lambda: both("b->b", centre, whole="d"), "whole is 'd'"),
        (lambda: fuser.jit(CENTRE)(X), "does not fit the shapes"),
        (lambda: fuser.jit(CENTRE)(X, W[:5]), "is both 6 and 5"),
        (lambda: check_rule(both("btd,d->bt", centre), X, W), r"gave float64\[4, 3, 6\]"),
        (lambda: fuser.grad(lambda w: ops.sum(CENTRE(X, w)))(W), "give it one with custom_vjp"),
    ],
)
def test_mistakes_with_an_op(make, message):
    with pytest.raises(fuser.FuserError, match=message):
        make()


def test_check_rule():
    check_rule(CENTRE, X, W)
    check_rule(DOT, X, X)
    for letter, wrong in (
        ("d", both("btd,d->btd", centre)),
        ("b", both("btd,d->d", lambda x, w: x.sum((0, 1)) + w)),  # each rank would add w
        ("t", both("btd,d->btd", lambda x, w: x.cumsum(1))),
    ):
        with pytest.raises(AssertionError, match=f"with '{letter}' cut into"):
            check_rule(wrong, X, W)


@pytest.mark.gpu
def test_check_rule_compares_the_launcher():
    with pytest.raises(AssertionError, match="cuda and numpy differ"):
        check_rule(fuser.custom_op("d->d", np.sin, lambda x, out: out.fill(0)), W)


def with_rule(backward, f=lambda x: x * x, **options):
    custom = fuser.custom_vjp(f, **options)
    custom.defvjp(lambda *args: (custom(*args), args), backward)
    return custom


def test_check_gradient():
    check_gradient(centred, X[:1, :2], W)
    with pytest.raises(AssertionError, match=r"argument 0 is off by 0\.5"):
        check_gradient(with_rule(lambda x, g: (g * x[0],)), W)


def test_trees_defaults_and_nondiff_arguments():
    @partial(fuser.custom_vjp, nondiff_argnums=(0,))
    def f(bound, tree, scale=2):
        return {"a": tree["a"] * scale, "b": tree["b"], "top": ops.argmax(tree["a"])}

    def backward(bound, scale, g):
        assert g["top"] is None
        return {"a": ops.clip(g["a"] * scale, -bound, bound) + g["b"], "b": None}, None

    f.defvjp(lambda bound, tree, scale: (f(bound, tree, scale), scale), backward)
    tree = {"a": W, "b": W}
    assert_matches(f(0.5, tree, scale=3)["a"], 3 * W)
    grads = fuser.grad(lambda tree: ops.sum(f(0.5, tree)["a"] * W))(tree)
    assert_matches(grads["a"], np.clip(2 * W, -0.5, 0.5))
    assert_matches(grads["b"], 0 * W)


def test_no_gradient_is_needed_past_stop_gradient():
    def loss(w):
        fixed = ops.stop_gradient(w)
        scaled = with_rule(lambda x, g: (g * fixed,), lambda x: x * fixed)
        return ops.sum(scaled(w) * CENTRE(X, fixed)[0, 0])

    assert_matches(fuser.grad(loss)(W), W * centre(X, W)[0, 0])


def test_second_derivative_and_vjp():
    exp = fuser.custom_vjp(lambda x: ops.stop_gradient(ops.exp(x)))
    exp.defvjp(lambda x: (exp(x),) * 2, lambda y, g: (g * y,))
    first = fuser.grad(lambda x: ops.sum(exp(2 * x)))
    assert_matches(fuser.grad(lambda x: ops.sum(first(x)))(W), 4 * np.exp(2 * W))
    assert_matches(fuser.vjp(exp, W)[1](W)[0], W * np.exp(W))


@pytest.mark.parametrize(
    "f, message",
    [
        (fuser.custom_vjp(ops.sin), "call its defvjp"),
        (with_rule(lambda x, g: g), "must return a tuple of 1"),
        (with_rule(lambda x, g: (g[:1],)), r"gave the shape \(1,\) for argument 0"),
        (lambda w: with_rule(lambda x, g: (g,), lambda x: x * w)(w), "leaves that out"),
        (with_rule(lambda *_: (), nondiff_argnums=0), "leaves that out"),
    ],
)
def test_mistakes_with_a_gradient(f, message):
    with pytest.raises(fuser.FuserError, match=message):
        fuser.grad(lambda w: ops.sum(f(w)))(W)
