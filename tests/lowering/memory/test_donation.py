"""Results share memory with donated arguments, and with nothing else."""

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import DeviceMesh, Stored, ops
from fuser_dist.testing import run_ranks
from tests.placing import on_device, place
from tests.support import assert_matches, mesh_of

A, B = np.random.default_rng(0).normal(size=(2, 6, 6))


def address(array):
    return array.block.base


UPDATES = {
    "pointwise": lambda m, a, b: (a - 0.1 * b, 0.9 * b + a),
    "swapped": lambda m, a, b: (b, a),
    "unchanged": lambda m, a, b: (a, b),
    "transposed": lambda m, a, b: (a.T + 1, b + b.T),
    "reversed": lambda m, a, b: (a[::-1] + a, b[:, ::-1]),
    "shifted": lambda m, a, b: (m.concat([a[1:], b[:1]]), m.concat([a[-1:], b[:-1]])),
    "broadcast": lambda m, a, b: (a - a[2], b / m.sum(b * b)),
    "products": lambda m, a, b: (a @ b, b @ a),
    "read late": lambda m, a, b: (a + 1, ((a + 1) @ b) * a),
    "normalized": lambda m, a, b: (a / m.sum(a * a, 1)[:, None], b - m.max(b, 0)),
    "one result twice": lambda m, a, b: (a + b,) * 2,
    "looked up": lambda m, a, b: (m.take(a, np.array([5, 0, 0, 1, 2, 3]), 0), m.sort(b, 0)),
}


@pytest.mark.parametrize("name", UPDATES)
def test_donated_arguments_are_updated_in_place(name):
    f = fuser.jit(lambda a, b: UPDATES[name](ops, a, b), donate_argnames=("a", "b"))

    def on_rank(spec, strides):
        state, wanted = [place(x, mesh_of(2), spec, strides) for x in (A, B)], (A, B)
        addresses = set(map(address, state))
        for _ in range(2):
            state, wanted = f(*state), UPDATES[name](np, *wanted)
            assert set(map(address, state)) == addresses
            assert [x.spec for x in state] == [spec] * 2
            fuser.tree_map(assert_matches, state, wanted)

    for case in [
        ((None, None), "dense"),
        (("x", None), "transposed"),
        ((None, Stored("x")), "step"),
    ]:
        run_ranks(2, lambda case=case: on_rank(*case))


@pytest.mark.parametrize(
    ("update", "in_place"),
    [
        (lambda x: x + 1, True),
        (lambda x: ops.softmax(x, -1), True),
        (lambda x: x + x.T, False),
        (lambda x: x[::-1] + 1, False),
    ],
)
def test_donated_arguments_and_dead_temporaries_are_overwritten_alike(update, in_place):
    x = fuser.ArraySpec((64, 64), np.float32, DeviceMesh([0]))
    donating = fuser.jit(lambda x: update(x), donate_argnames="x").plan(x, backend="cuda")
    reusing = fuser.jit(lambda x: update(x @ x)).plan(x, backend="cuda")
    for kernel in donating.kernels[0], reusing.kernels[-1]:
        assert (kernel.reads[0].buffer is kernel.writes[0].buffer) == in_place


def test_a_donated_argument_cannot_be_used_again():
    f, x = fuser.jit(lambda x: x + 1, donate_argnames="x"), fuser.shard(A, mesh_of(1))
    y = f(x)
    for use in (x.gather, lambda: x.local, lambda: f(x)):
        with pytest.raises(fuser.FuserError, match="was donated at"):
            use()
    assert_matches(y, A + 1)


def test_memory_that_another_argument_shares_cannot_be_donated():
    f, local = fuser.jit(lambda a, b: a + b, donate_argnames="a"), on_device(A)
    a, b = (fuser.from_local(part, mesh_of(1), None) for part in (local[1:], local[:-1]))
    for other in (a, b):
        with pytest.raises(fuser.FuserError, match="share memory"):
            f(a, other)
    assert_matches(a, A[1:], 0)


def test_donation_leaves_a_given_spec_alone():
    f = fuser.jit(lambda x: x + 1, donate_argnames="x", out_specs=(None, "x"))

    def on_rank():
        y = f(fuser.shard(A, mesh_of(2), ("x", None)))
        assert y.spec == (None, "x") and y.local.shape == (6, 3)
        assert_matches(y, A + 1)

    run_ranks(2, on_rank)


def test_a_plain_array_donated_to_a_result_on_some_ranks():
    f = fuser.jit(lambda a, b: a + b, donate_argnames="a")
    run_ranks(3, lambda: assert_matches(f(A.copy(), fuser.shard(B, DeviceMesh([2, 0]))), A + B))


def test_results_share_no_memory_with_arguments_or_each_other():
    f = fuser.jit(
        lambda x: (x, x, x.T, x[1:], ops.reshard(x, None), x + 1, x + 1, ops.astype(x, x.dtype))
    )
    x = fuser.shard(A, mesh_of(1))
    arrays = [x, *f(x), *f(x)]
    for i, array in enumerate(arrays):
        array.local[...] = i
    assert all((array.gather() == i).all() for i, array in enumerate(arrays))
