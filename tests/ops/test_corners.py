"""What random programs do not reach: NaN, infinities, run-time options and rare arguments."""

import math

import numpy as np
import pytest
import torch
from scipy import special, stats

import fuser_dist as fuser
from fuser_dist import ops
from fuser_dist.ops.random import philox
from fuser_dist.testing import run_ranks
from tests.support import BF16, assert_close, assert_matches, mesh_of

RNG = np.random.default_rng(0)
X = RNG.normal(size=(3, 4, 5))
INF, NAN = math.inf, math.nan


def check(f, wanted, x, *others, axis=-1, tolerance=None):
    """With one axis of `x` on three ranks."""
    spec = tuple("x" if i == axis % x.ndim else None for i in range(x.ndim))

    def on_rank():
        results = fuser.jit(f)(fuser.shard(x, mesh_of(3), spec), *others)
        fuser.tree_map(lambda got, right: assert_matches(got, right, tolerance), results, wanted)

    run_ranks(3, on_rank)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, BF16])
def test_nan_is_largest_and_ties_go_to_the_lower_index(dtype):
    x = np.full((6, 10), -INF)
    x[1, [4, 9]], x[2], x[3, [5, 8]], x[3, 0], x[4, 9] = 2, INF, NAN, INF, -NAN
    x[5] = [-0.0, 0, -1, 0, -0.0, 0, 0, -1, 0, 0]
    values, order = torch.tensor(x).sort(descending=True, stable=True)

    def f(x):
        found = [op(x, 1) for op in (ops.max, ops.min, ops.argmax, ops.argmin)]
        return [*found, *ops.topk(x, 2), ops.argsort(x, descending=True), ops.argsort(x)]

    wanted = [op(x, 1) for op in (np.max, np.min, np.argmax, np.argmin)]
    check(f, [*wanted, values[:, :2], order[:, :2], order, x.argsort(stable=True)], x.astype(dtype))


def test_topk_of_the_lowest_integers_ignores_padding():
    x = np.full(7, -128, np.int8)
    check(lambda x: ops.topk(x, 2), (x[:2], np.arange(2)), x)


def test_a_shard_of_only_minus_infinity():
    x = np.where(np.arange(5) < 2, -INF, X)
    wanted = special.log_softmax(x, -1)

    def f(x):
        return ops.softmax(x), ops.log_softmax(x), ops.cross_entropy(x, np.full((3, 4), 3))

    check(f, (np.exp(wanted), wanted, -wanted[..., 3].mean()), x)


def test_an_unread_nan_does_not_leak_into_a_look_up():
    table = np.where(np.arange(4)[:, None] % 2, X[0], NAN)
    check(lambda table: ops.embedding(np.array([3, 1]), table), table[[3, 1]], table, axis=0)


def test_variance_survives_a_large_mean():
    x = (X + 1e4).astype(np.float32)
    wide = x.astype(np.float64)
    wanted = wide.var(-1), wide.std(-1, ddof=1)
    check(lambda x: (ops.var(x, -1), ops.std(x, -1, 1)), wanted, x, tolerance=1e-3)


def test_half_precision_sums_in_float32():
    x = np.ones(3000, BF16)
    check(
        lambda x: [ops.sum(x), ops.mean(x), ops.cumulative_sum(x)[-1]],
        [3008, 1, 3008],
        x,
        tolerance=0,
    )


def test_out_dtype_keeps_what_the_operands_cannot():
    x, w = np.full((2, 6), 100, np.int8), np.full((3, 6), 100, np.int8)
    check(lambda x: ops.linear(x, w, out_dtype=np.int32), np.full((2, 3), 60000), x)
    x = np.array([[256, 1, 1, 256, 1, 0]], BF16)
    check(
        lambda x: ops.matmul(x, np.ones((6, 1), BF16), out_dtype=np.float32),
        np.array([[515]]),
        x,
        tolerance=0,
    )


def test_large_integers_stay_exact():
    x = np.array([2**62 + 1, -(2**62), 2**53 + 1, 5])

    def f(x, n):
        return [ops.sum(x), ops.max(x), x // 3, x % n, x + n, x == 2**53, ops.round(x), ops.sort(x)]

    n = 2**40 + 1
    check(f, [x.sum(), x.max(), x // 3, x % n, x + n, x == 2**53, x, np.sort(x)], x, n)


def test_traced_integers_and_tensors_as_indices():
    def f(x, i, picks):
        return [x[i], x[i, 1], x[:, i, None, -i], x[1, picks], x[..., i, picks], x[None, picks, 2]]

    picks = np.array([[0, -1], [2, 2]])
    check(f, f(X, 2, picks), X, 2, picks)
    check(lambda x: x[0, :, picks], X[0, :, picks], X)


def test_windows_are_moved_inside_and_count_from_the_end():
    def f(x, i):
        return [ops.dynamic_slice(x, (0, -3, start), (1, 2, 2)) for start in (i, -i, 9 * i)]

    check(f, [X[:1, 1:3, 1:3], X[:1, 1:3, 3:], X[:1, 1:3, 3:]], X, 1)


def test_replicas_agree_on_equal_scatter_indices():
    def on_rank():
        src = fuser.shard(np.arange(1.0, 7), mesh_of(3), ("x",))
        y = fuser.jit(
            lambda src: ops.scatter(ops.zeros(3, src.dtype), np.array([0, 2] * 3), src, 0)
        )(src)
        return y.gather().tolist()

    assert run_ranks(3, on_rank) == [[5, 0, 6]] * 3


def test_creation():
    def f(x, fill):
        like = ops.zeros_like(x)
        assert ops.full(2, fill).dtype == ops.ones(2).dtype == np.float32
        return [
            like,
            ops.full_like(x, fill),
            ops.full((2, 7), 3, mesh=x.mesh, spec=(None, "x")),
            ops.arange(1, 2, 0.3, np.float64, spec=("x",)),
            ops.arange(4, 4),
            ops.cumulative_sum(x[0, 0], include_initial=True),
        ]

    wanted = [0 * X, 0 * X + 0.1, np.full((2, 7), 3), np.arange(1, 2, 0.3), np.arange(0)]
    check(f, [*wanted, np.r_[0, X[0, 0].cumsum()]], X, 0.1)


def test_arithmetic_on_python_numbers_stays_weak():
    def f(x, step):
        rate = ops.where(step < 10, ops.clip(step / 30, 0.0, 1.0), 1.0) * 0.9**step
        assert (rate * ops.ones((), np.float16)).dtype == np.float16
        return x * rate

    check(f, X * 0.1 * 0.9**3, X, 3)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_grouped_mm_with_empty_groups_and_rows_left_over(axis):
    x, weights, ends = (
        RNG.normal(size=(23, 4)),
        RNG.normal(size=(5, 4, 3)),
        np.array([0, 14, 14, 15, 21]),
    )
    weights[0] = NAN
    wanted = np.concatenate([x[:14] @ weights[1], x[14:15] @ weights[3], x[15:21] @ weights[4]])
    check(
        lambda w: ops.grouped_mm(x, w, ends), np.pad(wanted, [(0, 2), (0, 0)]), weights, axis=axis
    )


def test_grouped_mm_does_not_multiply_every_row_by_every_group():
    x, weights = np.ones((640, 8), np.float32), np.ones((64, 8, 8), np.float32)
    plan = fuser.jit(ops.grouped_mm).plan(x, weights, np.arange(64), backend="cuda")
    (product,) = (kernel for kernel in plan.kernels if kernel.scheduler == "matmul")
    assert math.prod(product.writes[0].layout.shape) < 2 * x.size


def test_attention_dropout_is_the_same_with_run_time_options_and_has_its_gradient():
    def loss(x, p, scale):
        return ops.sum(ops.sin(ops.attention(x, x, x, True, scale, dropout_p=p, seed=4)))

    fixed = fuser.jit(fuser.value_and_grad(lambda x: loss(x, 0.25, 0.3)))
    value, grad = (result.gather() for result in fixed(X))
    direction = RNG.normal(size=X.shape)
    slope = (fixed(X + 1e-6 * direction)[0].item() - fixed(X - 1e-6 * direction)[0].item()) / 2e-6
    assert_close((grad * direction).sum(), slope, 1e-6)
    check(fuser.value_and_grad(loss), (value, grad), X, 0.25, 0.3, axis=0)


def test_philox_gives_the_published_answer():
    words = philox(np.zeros(1, np.int64), 0, 0)[0].tolist()
    assert words == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


def test_draws_have_their_distribution_and_each_its_own_stream():
    def f(seed, p):
        ones = ops.ones(20000)
        draws = [ops.normal(20000, seed), ops.uniform(20000, seed), ops.uniform(20000, seed)]
        return ops.stack([*draws, ops.dropout(ones, p, seed), ops.dropout(ones, 0.3, seed)])

    draws = np.concatenate([fuser.jit(f)(seed, 0.3).gather() for seed in (1, 1 + 2**32)])
    assert stats.kstest(draws[0], "norm").pvalue > 0.01 < stats.kstest(draws[1], "uniform").pvalue
    assert np.abs(np.corrcoef(draws) - np.eye(10)).max() < 0.03
    assert np.abs((draws[3:5] == 0).mean(1) - 0.3).max() < 0.015
    assert_close(draws[3:5].max(1), [1 / 0.7] * 2)
    assert not fuser.jit(f)(1, 1.0).gather()[3].any()
