import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import DeviceMesh, ParallelType, Strided, ops
from fuser_dist.testing import run_ranks
from tests.support import assert_matches, kinds, mesh_of

X, Y = ParallelType.DIDx, ParallelType.DIDy


def on_devices(view, mesh, types):
    view.set_device_mesh(mesh)
    for axis, parallel_type in types.items():
        view.axis(axis).parallelize(parallel_type)
    return view


@pytest.mark.parametrize(
    ("extent", "splits", "types", "spec"),
    [
        (2, [], {0: X}, "x"),
        (7, [], {0: X}, "x"),
        (7, [(0, 2, False)], {0: X}, "x"),
        (8, [(0, 4, True)], {0: X}, "x"),
        (5, [(0, 4, True)], {0: X}, "x"),
        (6, [(0, 2, True)], {1: X}, Strided("x", 3)),
        (12, [(0, 3, False), (1, 2, False)], {1: X}, Strided("x", 3)),
        (12, [(0, 4, True), (0, 2, False)], {0: X}, Strided("x", 1, 4)),
        (10, [(0, 2, False), (1, 2, False)], {0: Y, 1: X}, ("y", "x")),
        (5, [(0, 2, False), (1, 2, False)], {0: X, 1: Y}, ("x", "y")),
        (8, [(0, 4, False), (0, 2, False)], {0: Y, 1: X}, ("y", "x")),
        (10, [(0, 4, False), (0, 2, False)], {0: Y, 1: X}, ("y", "x")),
    ],
)
def test_a_spec_is_shorthand_for_splits(extent, splits, types, spec):
    mesh, x = mesh_of(2, 2), np.arange(extent)

    def f(x):
        y = x + 1
        for split in splits:
            y.split(*split)
        return on_devices(y, mesh, types)

    def on_rank():
        y = fuser.jit(f)(fuser.shard(x, mesh))
        assert_matches(y, x + 1)
        for spelling in (y.spec, (spec,)):
            assert y.local_slices == fuser.shard(x, mesh, spelling).local_slices

    run_ranks(4, on_rank)


def test_a_row_linear_scheduled_by_hand_with_its_gradients():
    rng, mesh = np.random.default_rng(0), mesh_of(2)
    x, w, g = rng.normal(size=(6, 8)), rng.normal(size=(5, 8)), rng.normal(size=(6, 5))

    @fuser.jit
    def f(x, w):
        for operand in (x, w):
            on_devices(operand.split(1, 2, inner=False), mesh, {1: X})
        y = ops.linear(x, w)
        assert [axis.is_reduction for axis in y.logical_domain] == [False, False, True]
        return on_devices(y.split(2, 2, inner=False).split(0, 2, inner=False), mesh, {0: X, 3: X})

    def on_rank():
        assert kinds(f.plan(x, w)) == ["reduce_scatter"]
        y, pullback = fuser.vjp(f, x, w)
        assert y.spec == ("x", None)
        fuser.tree_map(assert_matches, (y, *pullback(g)), (x @ w.T, g @ w, g.T @ x))

    run_ranks(2, on_rank)


def test_a_mesh_alone_moves_a_tensor_there():
    def on_rank():
        x = fuser.shard(np.arange(5), DeviceMesh([0, 1]), ("x",))
        y = fuser.jit(lambda x: (x * 2).set_device_mesh(DeviceMesh([2])) + 1)(x)
        assert_matches(y, np.arange(5) * 2 + 1)
        return y.local is not None

    assert run_ranks(3, on_rank) == [False, False, True]


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (lambda y: y.split(0, 0), "positive integer"),
        (lambda y: y.split(2, 2), "out of range"),
        (lambda y: y.merge(0, 0), "cannot merge"),
        (lambda y: y.reorder({0: 1, 1: 1}), "twice"),
        (lambda y: y.set_allocation_domain([y.axis(0)]), "must hold each"),
        (lambda y: y.set_device_mesh([0, 1]), "must be a DeviceMesh"),
        (lambda y: y.axis(0).parallelize(X), "needs set_device_mesh"),
        (lambda y: on_devices(y, mesh_of(2), {0: X, 1: X}), "two axes on DIDx"),
        (lambda y: on_devices(y, mesh_of(2), {0: Y}), "unknown mesh axis 'y'"),
        (lambda y: on_devices(y.split(1, 3, False), mesh_of(2), {1: X}), "extent 3.*extent 2"),
        (lambda y: on_devices(y.split(1, 4).split(1, 2, False), mesh_of(2), {1: X}), "whole units"),
        (lambda y: on_devices(y, mesh_of(2), {0: X}).split(0, 2), "parallelized axis"),
    ],
)
def test_a_bad_schedule_is_an_error(schedule, message):
    def f(x):
        y = x + 1
        schedule(y)
        return y

    with pytest.raises(fuser.FuserError, match=message):
        fuser.jit(f).plan(np.ones((4, 6)))


def test_a_gradient_lies_as_its_argument_and_not_as_a_schedule_inside():
    def loss(x):
        on_devices(x, x.mesh, {1: X})
        assert x.spec == (None, "x")
        return ops.sum(x * x)

    def on_rank():
        data = np.arange(12.0).reshape(2, 6)
        grad = fuser.grad(loss)(fuser.shard(data, mesh_of(2), ("x", None)))
        assert (grad.spec, grad.local.shape) == (("x", None), (1, 6))
        assert_matches(grad, 2 * data)

    run_ranks(2, on_rank)
