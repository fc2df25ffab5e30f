"""The reduction and normalization schedulers."""

import functools
import math

import numpy as np
import pytest
from scipy import special

import fuser_dist as fuser
from fuser_dist import ops
from fuser_dist.ir.target import Target
from fuser_dist.ops.boundary import end_kernel
from tests.codegen.kernel_checks import body, check, normal, on_device, planned, schedulers, softmax
from tests.emulation import emulate
from tests.support import BACKEND, BF16


def norm_backward(x, w, g):
    return fuser.vjp(ops.layer_norm, x, w, w)[1](g)


def norm_backward_oracle(x, w, g):
    deviation = np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    unit, h = (x - x.mean(-1, keepdims=True)) / deviation, g * w
    dx = h - h.mean(-1, keepdims=True) - unit * (h * unit).mean(-1, keepdims=True)
    return dx / deviation, (g * unit).sum(0), g.sum(0)


def regime(kernels):
    """How a row is held: what must be right on both sides of where it changes."""
    launch, text = kernels[0].launch, body(kernels[0])
    held = "fetch(" in text, "turn ^ 1" in text, "first +=" in text
    return len(kernels), launch.cluster, launch.block[0] > 32, launch.block[1] > 1, *held


def thresholds(plan_of, step, last):
    """The lengths, in whole steps, on both sides of each change of regime."""
    at = functools.cache(lambda n: regime(plan_of(n * step)))

    def between(low, high):
        if at(low) == at(high):
            return []
        middle = (low + high) // 2
        return [low, high] if middle == low else between(low, middle) + between(middle, high)

    return [n * step for n in between(2, last // step)]


@pytest.mark.parametrize("columns", [1, 2, 3, 31, 33, 64, 257, 1000, 4099, 20011])
def test_softmax_of_any_length(columns):
    check(ops.softmax, softmax, normal(5, columns) * 5)


@pytest.mark.parametrize("columns", [2047, 2049, 5003, 50257])
def test_odd_rows_of_half_precision_still_move_as_vectors(columns):
    def oracle(x, labels):
        weights = softmax(x)
        return -np.log(weights[range(8), labels]).mean(), (
            weights - (np.arange(columns) == labels[:, None])
        ) / 8

    labels = np.array([0, 1, 7, 8, 9, 500, columns - 2, columns - 1])
    kernels = check(
        fuser.value_and_grad(ops.cross_entropy), oracle, normal(8, columns, dtype=BF16), labels
    )
    if columns > 50_000:  # the count of labels runs first, so that the logits are read once
        assert schedulers(kernels).count("normalization") == 1 and "pointwise" not in schedulers(
            kernels
        )
    for rows in (8, 3):
        (kernel,) = check(ops.softmax, softmax, normal(rows, columns, dtype=BF16))
        assert kernel.vector_width == (8 if rows == 8 and columns > 2048 else 1)


def test_softmax_on_both_sides_of_each_threshold():
    lengths = thresholds(lambda n: planned(ops.softmax, (3, n)), 4, 300_000)
    assert len(lengths) >= 10
    for columns in lengths:
        check(ops.softmax, softmax, normal(3, columns) * 5)


def test_a_row_moves_from_registers_to_shared_memory_to_a_cluster():
    short, long, longer, longest = (
        regime(planned(ops.softmax, (4096, n), dtype=BF16)) for n in (4096, 24576, 131072, 2**21)
    )
    assert [r[0] for r in (short, long, longer, longest)] == [1] * 4
    assert not short[4] and long[4] and long[1] == 1 and longer[1] > 1 and longest[6]


@pytest.mark.skipif(BACKEND == "cuda", reason="emulates an older GPU")
def test_long_rows_without_clusters_take_several_passes(monkeypatch):
    emulate(monkeypatch, Target("cuda", 80, 108, 163 * 1024))
    check(ops.softmax, softmax, normal(2, 50_000))
    check(
        norm_backward,
        norm_backward_oracle,
        normal(5, 16384),
        normal(16384),
        normal(5, 16384, seed=1),
    )


@pytest.mark.parametrize("shape", [(37, 8), (50, 768), (9, 1001), (7, 12288)])
@pytest.mark.parametrize("dtype", [np.float32, BF16])
def test_layer_norm_backward_is_one_pass(shape, dtype):
    arrays = normal(*shape), normal(shape[1]), normal(*shape, seed=1)
    kernels = check(norm_backward, norm_backward_oracle, *(a.astype(dtype) for a in arrays))
    assert schedulers(kernels) == ["normalization", "reduction"]
    assert kernels[1].work is kernels[0].work  # the second only adds up the first one's sums


def test_layer_norm_backward_on_both_sides_of_each_threshold():
    for n in thresholds(lambda n: planned(norm_backward, (7, n), (n,), (7, n)), 4, 180_000):
        check(norm_backward, norm_backward_oracle, normal(7, n), normal(n), normal(7, n, seed=1))


def test_a_stored_value_is_kept_for_later_sweeps():
    def f(xp, softmax):
        return lambda x, y, b: (x + y + b, softmax(x + y + b))

    for columns in (520, 40_000):
        arrays = normal(5, columns), normal(5, columns, seed=1), normal(columns)
        assert len(check(f(ops, ops.softmax), f(np, softmax), *arrays)) == 1


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        *[((70, 520), 0), ((5000, 24), 0), ((3, 1001), 0), ((2001, 3), 0)],
        *[((70, 520), 1), ((2, 100_000), 1), ((1000, 3), 1)],
        *[((5, 90, 16), 1), ((40, 6, 24), (0, 2)), ((300, 401), None), ((7,), None)],
    ],
)
def test_reductions(shape, axis):
    def f(xp):
        return lambda x: (xp.sum(x * x, axis=axis) + 1, xp.max(x, axis=axis))

    assert set(schedulers(check(f(ops), f(np), normal(*shape, dtype=BF16)))) == {"reduction"}


@pytest.mark.parametrize("axis", [0, 1])
def test_reductions_split_across_blocks_on_both_sides_of_the_threshold(axis):
    def shape(n):
        return (8, n) if axis else (n, 8)

    lengths = thresholds(lambda n: planned(lambda x: ops.sum(x * x, axis), shape(n)), 4, 200_000)
    assert len(planned(lambda x: ops.sum(x, axis), shape(lengths[-1]))) == 2
    for n in lengths:
        check(lambda x: ops.sum(x * x, axis), lambda x: np.sum(x * x, axis), normal(*shape(n)))


def test_sums_repeat_bit_for_bit():
    f, x = fuser.jit(lambda x: (ops.sum(x), ops.sum(x * x, 0))), normal(3000, 64)
    runs = [[a.gather().tobytes() for a in f(x)] for _ in range(4)]
    assert runs == runs[:1] * 4


def test_threads_follow_memory_and_not_the_axis_order():
    x = np.asfortranarray(normal(64, 200))
    (kernel,) = check(lambda x: ops.sum(x, 1), lambda x: x.sum(1), x)
    assert kernel.vector_width == 4


@pytest.mark.parametrize("shape", [(100, 48), (3, 20, 7)])
def test_softmax_along_an_outer_axis(shape):
    kernels = check(lambda x: ops.softmax(x, -2), lambda x: softmax(x, -2), normal(*shape))
    assert schedulers(kernels) == ["normalization"]


@pytest.mark.parametrize("dtype", [bool, np.int8, np.int64, np.float64])
def test_other_types(dtype):
    def f(xp):
        return lambda x: (xp.sum(x, axis=1), xp.min(x, axis=1), xp.argmax(x, axis=0))

    check(f(ops), f(np), (normal(40, 160) * 3).astype(np.int8).astype(dtype))


@pytest.mark.parametrize(("rows", "scheduler"), [(1, "reduction"), (2, "matmul")])
def test_a_matrix_by_one_vector_is_a_reduction(rows, scheduler):
    arrays = (normal(*shape, dtype=BF16) for shape in [(rows, 1, 4096), (257, 4096), (257,)])
    assert schedulers(check(ops.linear, lambda x, w, b: x @ w.T + b, *arrays))[0] == scheduler


@pytest.mark.parametrize("shape", [(7, 24), (8, 2051), (3, 70_000), (1, 1_000_000)])
def test_a_row_kernel_may_overwrite_its_dead_input(shape):
    def f(x):
        y = end_kernel(x * 2) + 1
        return y, ops.softmax(y)

    kernels = check(f, lambda x: (x * 2 + 1, softmax(x * 2)), normal(*shape, dtype=BF16))
    assert any(p.buffer is q.buffer for k in kernels for p in k.reads for q in k.writes)


def test_nan_survives_a_maximum():
    x = normal(4, 3000)
    x[1, 1234] = np.nan
    check(lambda x: (ops.max(x, 1), ops.min(x, 1)), lambda x: (x.max(1), x.min(1)), x)


@pytest.mark.parametrize(
    ("shape", "dtype", "cluster"),
    [((5, 2048), BF16, 1), ((100, 37), np.float32, 1), ((3000, 16), BF16, 2)],
)
def test_a_normalization_across_rows_keeps_them_on_chip(shape, dtype, cluster):
    x = normal(*shape, dtype=dtype)
    (kernel,) = check(lambda x: ops.softmax(x, 0), lambda x: softmax(x, 0), x)
    assert body(kernel).count("fetch(") == 1 and "load<" not in body(kernel)
    assert kernel.launch.cluster >= cluster


@pytest.mark.parametrize(
    ("dtype", "length"), [(BF16, 20_000), (np.float32, 20_000), (BF16, 20_001)]
)
def test_dear_arithmetic_is_done_once_and_takes_its_operands_place(dtype, length):
    def capped(x):
        return ops.softmax(30 * ops.tanh(x / 30))

    x = normal(8, length, dtype=dtype)
    (kernel,) = check(capped, lambda x: softmax(30 * np.tanh(x / 30)), x)
    skewed = length % 2
    assert body(kernel).count("hyperbolic_tangent") == 1 + skewed
    assert kernel.launch.shared_bytes * kernel.launch.cluster < 1.5 * x[0].nbytes


def test_cheaper_arithmetic_that_three_sweeps_need_takes_its_operands_place_too():
    def oracle(x):
        return softmax(x * special.ndtr(x))

    x = normal(8, 20_000, dtype=BF16)
    (kernel,) = check(lambda x: ops.softmax(ops.gelu(x)), oracle, x)
    assert body(kernel).count("erf(") == 1
    assert kernel.launch.shared_bytes * kernel.launch.cluster < 1.5 * x[0].nbytes


def test_a_small_reduction_across_rows_takes_narrow_blocks():
    (kernel,) = check(lambda x: x.max(0), lambda x: x.max(0), normal(900, 521))
    assert math.prod(kernel.launch.grid) > 60


def test_a_single_row_is_held_and_loaded_ahead_like_any_other():
    (kernel,) = check(ops.softmax, softmax, normal(1, 4096))
    assert body(kernel).count("load<") == 1
    assert "held" in body(planned(ops.sum, (2**24,))[0])


def test_long_float32_sums_do_not_drift(monkeypatch):
    """On the host, a device of one multiprocessor gives a thread as many terms with less data."""
    size = 2**25
    if BACKEND == "cpu":
        size = 2**21
        emulate(monkeypatch, Target("cuda", multiprocessors=1))

    def sums(x):
        columns = [ops.sum(x.reshape(-1, n), 0) for n in (4, 1024)]
        return ops.cumulative_sum(x)[-1:], ops.sum(x, keepdims=True), *columns

    for got in fuser.jit(sums)(on_device(np.full(size, 0.1, np.float32))):
        np.testing.assert_allclose(got.gather(), 0.1 * size / got.shape[0], rtol=3e-6)


@pytest.mark.parametrize(("shape", "axis"), [((20_000, 6), 0), ((1, 1_000_000), 1)])
@pytest.mark.parametrize("mean", [0, 3000])
def test_the_variance_of_few_long_rows_reads_them_once(shape, axis, mean):
    x = normal(*shape) + mean
    kernels = check(lambda x: ops.var(x, axis), lambda x: x.var(axis), x)
    assert schedulers(kernels) == ["reduction"] * 2 and kernels[0].work is kernels[1].work


def test_a_variance_in_one_pass_survives_outliers_constants_and_infinities():
    x = normal(20_000, 6)
    x[0, 0], x[:, 1], x[:, 2], x[7, 3], x[9, 4] = 1e9, 0.1, 1e25, np.inf, np.nan
    got = fuser.jit(lambda x: ops.std(x, 0))(on_device(x)).gather()
    np.testing.assert_allclose(got[[0, 5]], x[:, [0, 5]].astype(np.float64).std(0), rtol=1e-6)
    assert 0 <= got[1] < 1e-7 and 0 <= got[2] < 1e19 and np.isnan(got[3:5]).all()


def test_a_norm_of_few_long_rows_reads_them_twice():
    def oracle(x):
        return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)

    kernels = check(ops.layer_norm, oracle, normal(2, 900_000, dtype=BF16) + 3)
    assert schedulers(kernels) == ["reduction", "reduction", "pointwise"]


@pytest.mark.parametrize("norm", [ops.rms_norm, ops.layer_norm])
def test_a_norm_is_stored_once_for_a_matrix_times_its_vector(norm):
    def oracle(x, w, matrix):
        x = x - x.mean() * (norm is ops.layer_norm)
        return (x / np.sqrt((x * x).mean()) * w) @ matrix.T

    arrays = normal(1, 256, dtype=BF16), normal(256, dtype=BF16), normal(40, 256, dtype=BF16)
    kernels = check(lambda x, w, matrix: ops.linear(norm(x, w), matrix), oracle, *arrays)
    assert schedulers(kernels) == ["normalization", "reduction"]
    assert sorted(place.nbytes for place in kernels[1].reads) == [256 * 2, 40 * 256 * 2]


def test_rows_stay_in_shared_memory_beside_many_sums_over_them():
    def each(backward):
        return lambda x, w, *cotangents: tuple(backward(x, w, g) for g in cotangents)

    x, *cotangents = (normal(9, 3072, seed=i, dtype=BF16) for i in range(4))
    arrays = x, normal(3072, dtype=BF16), *cotangents
    kernels = check(each(norm_backward), each(norm_backward_oracle), *arrays)
    assert schedulers(kernels) == ["normalization", "reduction"] and "fetch" in body(kernels[0])
