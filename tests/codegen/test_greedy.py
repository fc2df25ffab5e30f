import numpy as np
import pytest

from fuser_dist import ArraySpec, ParallelType, jit, ops
from fuser_dist.ir.target import Target
from tests.codegen.kernel_checks import check, normal, planned, schedulers, softmax
from tests.emulation import emulate
from tests.support import BACKEND, BF16, mesh_of


@pytest.mark.parametrize("length", [2, 33, 256, 257, 5000])
def test_argsort_is_stable_at_any_length(length):
    x = np.round(normal(5 if length < 1000 else 1, length) * 20)
    x[0, 1] = np.nan
    kernels = check(lambda x: ops.argsort(x * 2) + 1, lambda x: np.argsort(x, stable=True) + 1, x)
    assert len(kernels) == 1


@pytest.mark.parametrize(
    ("length", "k"), [(9, 1), (64, 8), (200, 3), (100, 70), (3000, 64), (3000, 700)]
)
def test_top_k(length, k):
    def oracle(x):
        order = np.argsort(-x, stable=True)[:, :k]
        return np.take_along_axis(x, order, 1), order

    assert len(check(lambda x: ops.topk(x, k), oracle, normal(6, length, dtype=BF16))) == 1


@pytest.mark.parametrize(("shape", "axis"), [((1001, 5), 1), ((20, 999), 0), ((333, 64), 1)])
def test_many_short_rows_share_a_warp(shape, axis, monkeypatch):
    def f(xp):
        def ranked(x):
            sums = xp.cumulative_sum(
                xp.sort(x, axis=axis) - xp.max(x, axis, keepdims=True), axis=axis
            )
            return sums, xp.argsort(x, axis=axis, stable=True)

        return ranked

    small = Target("cuda", multiprocessors=1)
    monkeypatch.setattr("fuser_dist.frontend.jit.planned_for", lambda rank, _: (0, small))
    if BACKEND == "cpu":
        emulate(monkeypatch, small)
    else:
        shape = tuple(n if i == axis else n * 133 for i, n in enumerate(shape))
    assert check(f(ops), f(np), np.round(normal(*shape) * 3))[0].launch.block[0] <= 8


def test_a_router_is_one_kernel():
    def route(logits):
        weights, experts = ops.topk(ops.softmax(logits), 4)
        return weights / ops.sum(weights, -1, keepdims=True), experts

    def oracle(logits):
        experts = np.argsort(-logits)[:, :4]
        return softmax(np.take_along_axis(logits, experts, 1)), experts

    assert schedulers(check(route, oracle, normal(37, 64))) == ["greedy"]


@pytest.mark.parametrize(("shape", "axis"), [((5, 33), 1), ((3, 700, 2), 1), ((9000,), 0)])
def test_scan(shape, axis):
    def f(xp):
        return lambda x: xp.cumulative_sum(x * x, axis=axis) + x

    assert schedulers(check(f(ops), f(np), normal(*shape))) == ["greedy"]


@pytest.mark.parametrize(
    ("shape", "index_shape"),
    [((50,), (100,)), ((40, 200), (70, 1)), ((9, 5), (33, 5)), ((5000,), (10,))],
)
def test_scatter_add(shape, index_shape):
    index = np.random.default_rng(0).integers(shape[0], size=index_shape)
    values = normal(index_shape[0], *shape[1:])

    def oracle(x, index, values):
        places = np.indices(values.shape)
        places[0] = index
        np.add.at(x, tuple(places), values)
        return x

    def f(x, index, values):
        return ops.scatter_add(x, ops.broadcast_to(index, values.shape), values, 0)

    assert schedulers(check(f, oracle, normal(*shape), index, values)) == ["greedy"]


@pytest.mark.parametrize(("length", "k", "width"), [(16, 3, 4), (24, 8, 4), (26, 4, 2), (21, 4, 1)])
def test_a_sort_moves_vectors_in_the_rows_that_they_divide(length, k, width):
    def oracle(x):
        top = -np.sort(-x)[:, :k]
        return top - top.sum(1, keepdims=True)

    def f(x):
        top = ops.topk(x, k)[0]
        return top - ops.sum(top, 1, keepdims=True)

    (kernel,) = check(f, oracle, normal(20_001, length))
    assert kernel.vector_width == width


def kinds(kernel):
    return [axis.parallel_type.value for axis in kernel.launch.loop_domain]


@pytest.mark.parametrize(
    ("op", "columns"),
    [
        (ops.argsort, [("Group", 2), ("TIDx", 256), ("Vectorize", 4)]),
        (
            ops.cumulative_sum,
            [("Serial", 1), ("TIDx", 4), ("Group", 4), ("TIDx", 32), ("Vectorize", 4)],
        ),
    ],
)
def test_the_constrained_axis_is_uninlinable_and_on_the_threads(op, columns):
    x = ArraySpec((64, 2048), np.float32, mesh_of(2), ("x", None))
    (kernel,) = jit(lambda x: op(x * 2, axis=1)).plan(x, backend="cuda").kernels
    extents = [axis.extent for axis in kernel.launch.loop_domain]
    assert list(zip(kinds(kernel), extents, strict=True)) == [("DIDx", 2), ("BIDx", 32), *columns]
    assert kernel.launch.inline_position == 2


def test_a_scatter_is_uninlinable_too():
    def f(x, values):
        return ops.scatter_add(x, ops.astype(values, np.int64), values, 1)

    (kernel,) = planned(f, (4096, 64), (4096, 8))
    assert kinds(kernel) == ["BIDx", "TIDy", "Group", "TIDx"]
    assert (
        kernel.launch.loop_domain[kernel.launch.inline_position].parallel_type is ParallelType.Group
    )
