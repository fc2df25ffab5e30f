"""Sorts, top-k, scans and scatters whose axis is more than one block should take."""

import math
import re

import numpy as np
import pytest

from fuser_dist import grad, jit, ops
from fuser_dist.errors import ShapeError
from fuser_dist.ir.target import Target
from tests.codegen.kernel_checks import body, check, normal, on_device, planned
from tests.support import BF16


def integers(low, high, *shape, dtype=np.int64):
    return np.random.default_rng([high, *shape]).integers(low, high, shape).astype(dtype)


def with_special_values(x):
    x.reshape(-1)[5:11] = [np.nan, np.inf, -np.inf, 0.0, -0.0, -np.nan]
    return x


SORTED = {
    "floats": with_special_values(np.round(normal(2, 9001) * 50) / 8),
    "halves": with_special_values(normal(20_000, dtype=BF16)),
    "close integers": integers(-3, 300, 8500, dtype=np.int32),
    "one byte of integers": integers(1024, 1100, 8500, dtype=np.int32),
    "any integers": integers(-(2**63), 2**63 - 1, 8500),
    "bytes": integers(-128, 128, 8500, dtype=np.int8),
}


@pytest.mark.parametrize("name", SORTED)
def test_a_long_argsort_is_stable(name):
    check(ops.argsort, lambda x: np.argsort(x, stable=True), SORTED[name])


def test_a_long_sort_across_rows_keeps_the_bits_of_its_values():
    x = with_special_values(normal(8300, 2, dtype=np.float16))
    x[:, 1][np.isnan(x[:, 1])] = x[:, 0][np.isnan(x[:, 0])] = 7
    got = jit(lambda x: ops.sort(x, 0, descending=True))(on_device(x)).gather()
    assert got.tobytes() == (-np.sort(-x, 0, stable=True)).tobytes()


@pytest.mark.parametrize(("length", "k"), [(9001, 50), (8300, 1100)])
def test_a_long_top_k_gives_ties_to_the_lower_index(length, k):
    def oracle(x):
        order = np.argsort(-x, stable=True)[:, :k]
        return np.take_along_axis(x, order, 1), order

    x = np.round(normal(2, length) * 4).astype(BF16)
    x[1, 20:] = -np.inf
    check(lambda x: ops.topk(x, k), oracle, x)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((2, 40_000), 1), ((33_001,), 0), ((70, 6), 1), ((3000, 24), 0), ((2, 5000, 3), 1)],
)
def test_scans_in_both_directions(shape, axis):
    def f(x, g):
        return ops.cumulative_sum(x, axis), grad(
            lambda x: ops.sum(ops.cumulative_sum(x, axis) * g)
        )(x)

    def oracle(x, g):
        return np.cumsum(x, axis), np.flip(np.cumsum(np.flip(g, axis), axis), axis)

    check(f, oracle, normal(*shape), normal(*shape, seed=1))


def test_a_scan_of_integers_is_exact():
    check(ops.cumulative_sum, np.cumsum, integers(0, 2**31, 20_000, dtype=np.int32))


def add_at(x, index, values, axis):
    places = np.indices(values.shape)
    places[axis] = index
    np.add.at(x, tuple(places), values)
    return x


@pytest.mark.parametrize(
    ("shape", "index_shape", "axis", "most"),
    [
        ((3000,), (20_000,), 0, 3000),
        ((3000,), (20_000,), 0, 2),
        ((40, 24), (2500, 1), 0, 3),
        ((2, 9, 3), (1, 200, 3), 1, 9),
    ],
)
def test_a_scatter_of_many_values(shape, index_shape, axis, most):
    index = integers(0, most, *index_shape)
    values = normal(*shape[:axis], index_shape[axis], *shape[axis + 1 :])

    def f(x, index, values):
        return ops.scatter_add(x, ops.broadcast_to(index, values.shape), values, axis)

    check(f, lambda *arrays: add_at(*arrays, axis), normal(*shape), index, values)


@pytest.mark.parametrize(("shape", "axis"), [((9000, 3), 1), ((9, 9000), 0), ((4500, 20, 2), 1)])
def test_a_scatter_into_short_lines_is_one_pointwise_kernel(shape, axis):
    given = (*shape[:axis], 8, *shape[axis + 1 :])
    arrays = normal(*shape), integers(0, shape[axis], *given), normal(*given)
    kernels = check(lambda *a: ops.scatter_add(*a, axis), lambda *a: add_at(*a, axis), *arrays)
    assert [kernel.scheduler for kernel in kernels] == ["pointwise"]


def test_the_last_of_equal_indices_wins_in_short_lines():
    def oracle(x, index, values):
        np.put_along_axis(x, index, values, 1)
        return x

    arrays = normal(9000, 7), integers(0, 7, 9000, 5), normal(9000, 5)
    check(lambda *arrays: ops.scatter(*arrays, 1), oracle, *arrays)


def test_the_last_of_equal_indices_wins_a_long_scatter():
    def oracle(x, index, values):
        x[index] = values
        return x

    arrays = normal(300), integers(0, 300, 400), normal(400)
    check(lambda *arrays: ops.scatter(*arrays, 0), oracle, *arrays)


def embedding_gradient(table, ids, g):
    return grad(lambda t: ops.sum(ops.embedding(ops.astype(ids, np.int64), t) * g))(table)


def scatter_add(x, index, values):
    return ops.scatter_add(x, ops.astype(index, np.int64), values, 0)


@pytest.mark.parametrize(
    ("f", "shapes"),
    [
        (ops.sort, [(8, 128256)]),
        (lambda x: ops.topk(x, 50), [(8, 128256)]),
        (ops.cumulative_sum, [(2**24,)]),
        (lambda x: ops.cumulative_sum(x, 0), [(2**20, 16)]),
        (lambda x: ops.cumulative_sum(x, 0), [(8192, 8192)]),
        (scatter_add, [(8,), (2**22,), (2**22,)]),
        (embedding_gradient, [(128256, 4096), (16384,), (16384, 4096)]),
    ],
)
def test_kernels_over_large_tensors_have_blocks_for_the_device(f, shapes):
    for kernel in planned(f, *shapes):
        if math.prod(axis.extent for axis in kernel.launch.loop_domain) >= 2**19:
            assert math.prod(kernel.launch.grid) >= Target().multiprocessors * 3 // 4


def test_a_bad_index_among_many_is_reported():
    index = integers(0, 300, 9000)
    index[8000] = 300
    arrays = map(on_device, (normal(300), index, normal(9000)))
    with pytest.raises(ShapeError, match="index 300 is out of range"):
        jit(lambda *given: ops.scatter_add(*given, 0))(*arrays).gather()


def test_a_scatter_repeats_bit_for_bit_and_keeps_an_infinity_in_its_place():
    index, values = integers(0, 2, 20_000), normal(20_000)
    values[np.flatnonzero(index == 0)[0]] = np.inf
    f, arrays = jit(lambda *given: ops.scatter_add(*given, 0)), (normal(3000), index, values)
    first, second = (f(*map(on_device, arrays)).gather() for _ in range(2))
    assert first.tobytes() == second.tobytes()
    assert np.flatnonzero(~np.isfinite(first)).tolist() == [0]


def test_shared_indices_are_checked_once(monkeypatch):
    monkeypatch.setattr("fuser_dist.ops.indexing._MANY_LOOK_UPS", 1000)
    x, index = normal(40, 50), integers(-50, 50, 70)
    kernels = check(lambda x, i: ops.take(x, i, 1), lambda x, i: x[:, i], x, index)
    assert ["checked(" in body(kernel) for kernel in kernels] == [True, False]
    with pytest.raises(ShapeError, match="out of range"):
        jit(lambda x, i: ops.take(x, i, 1))(on_device(x), on_device(index + 1 << 32)).gather()


@pytest.mark.parametrize(("columns", "checks"), [(50, [True, False]), (48, [True])])
def test_indices_of_rows_without_whole_vectors_are_checked_once(monkeypatch, columns, checks):
    monkeypatch.setattr("fuser_dist.ops.indexing._MANY_LOOK_UPS", 1000)
    x, index = normal(40, columns), integers(-40, 40, 70)
    kernels = check(lambda x, i: ops.take(x, i, 0), lambda x, i: x[i], x, index)
    assert ["checked(" in body(kernel) for kernel in kernels] == checks


def test_a_scan_of_looked_up_rows_holds_few_of_them_at_once():
    x, index = normal(308, 4099), integers(-308, 308, 308)
    (kernel,) = check(lambda x, i: x[i].cumsum(0), lambda x, i: x[i].cumsum(0), x, index)
    assert 2 <= int(re.search(r"Item items\[1\]\[(\d+)\]", body(kernel))[1]) <= 8


def test_a_scan_in_half_precision_stores_half_precision():
    x = normal(40, 72, dtype=BF16)
    scan, _ = check(lambda x: x.cumsum(1).sum(0), lambda x: x.cumsum(1).sum(0), x)
    assert [place.dtype for place in scan.writes] == [BF16]
