"""Programs that read memory in another order than they write it, or than they reduce it."""

import math

import numpy as np
import pytest

from fuser_dist import grad, ops
from fuser_dist.ir.target import Target
from tests.codegen.kernel_checks import check, normal, planned, schedulers, softmax
from tests.support import BF16


@pytest.fixture
def small_is_large(monkeypatch):
    monkeypatch.setattr("fuser_dist.lowering.local.turning._LEAST_SIZE", 1)
    monkeypatch.setattr("fuser_dist.lowering.local.turning._CACHED", 1)


@pytest.mark.parametrize(
    ("f", "oracle", "wanted"),
    [
        (lambda x: ops.softmax(x.T), lambda x: softmax(x.T), ["normalization", "transpose"]),
        (lambda x: ops.softmax(x.T).T, lambda x: softmax(x, 0), ["normalization"]),
        (
            lambda x: ops.softmax(ops.tanh(ops.tanh(x))).T,
            lambda x: softmax(np.tanh(np.tanh(x))).T,
            ["transpose", "normalization"],
        ),
        (lambda x: (x.T + 1, (x.T + 1).sum(1)), None, ["transpose", "reduction"]),
        (
            lambda x: ops.sort(x.cumsum(0).T),
            lambda x: np.sort(x.cumsum(0).T),
            ["greedy", "transpose", "greedy"],
        ),
    ],
)
def test_rows_are_read_in_the_order_in_which_they_are_written(f, oracle, wanted, small_is_large):
    assert schedulers(check(f, oracle or f, normal(72, 80))) == wanted


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        *[((72, 264), BF16), ((136, 40), np.float32), ((67, 131), BF16), ((24, 300), np.float32)],
        *[((8, 9000), BF16), ((9001, 5), np.float32), ((40, 3), np.float64)],
    ],
)
def test_a_scan_turns_its_own_tiles(shape, dtype, axis, small_is_large):
    def f(x, g):
        return x.T.cumsum(axis), grad(lambda x: ops.sum(x.T.cumsum(axis) * g))(x)

    def oracle(x, g):
        return x.T.cumsum(axis), np.flip(np.flip(g, axis).cumsum(axis), axis).T

    kernels = check(f, oracle, normal(*shape, dtype=dtype), normal(*shape[::-1], dtype=dtype))
    assert set(schedulers(kernels)) == {"greedy"}
    assert kernels[0].vector_width > 1 or shape[0] % 2 or (axis == 0 and shape[1] <= 16)


@pytest.mark.parametrize("shape", [(8, 700), (24, 301), (7, 200), (300, 16)])
def test_short_rows_are_normalized_and_turned_in_one_kernel(shape):
    axis, x = int(np.argmin(shape)), normal(*shape, dtype=BF16)
    (kernel,) = check(lambda x: ops.softmax(x, axis).T, lambda x: softmax(x, axis).T, x)
    assert kernel.vector_width == (8 if shape[0] % 8 == 0 else 1)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(("shape", "dtype"), [((72, 136), BF16), ((67, 5), np.float32)])
def test_look_ups_and_concatenations_are_transposed_in_tiles(shape, dtype, axis):
    def taken(xp):
        return lambda x, ids, y: xp.take(x, ids, axis).T * y

    def rolled(xp):
        return lambda x: xp.roll(x, 1, axis).T

    x, ids = normal(*shape, dtype=dtype), np.arange(shape[axis]) ** 2 % shape[axis]
    assert schedulers(check(taken(ops), taken(np), x, ids, x.T.copy())) == ["transpose"]
    assert schedulers(check(rolled(ops), rolled(np), x)) == ["transpose"]


@pytest.mark.parametrize(
    ("axis", "line", "wanted"),
    [
        (0, 1100, ["pointwise", "reduction"]),
        (1, 1100, ["reduction"]),
        (1, 1300, ["pointwise", "reduction"]),
    ],
)
@pytest.mark.usefixtures("small_is_large")
def test_a_look_up_is_not_fused_with_a_walk_that_loses_its_lines(axis, line, wanted, monkeypatch):
    monkeypatch.setattr("fuser_dist.lowering.local.turning._CACHED", 4800)

    def f(xp):
        return lambda x, ids: xp.sum(xp.take(x, ids, 1), axis)

    kernels = check(f(ops), f(np), normal(160, line), np.arange(line) ** 2 % line)
    assert schedulers(kernels) == wanted


@pytest.mark.parametrize("shape", [(400_000, 8), (8, 400_000), (100_000, 5), (5, 100_000)])
@pytest.mark.parametrize("turns_first", [False, True])
def test_few_long_rows_are_shared_out_however_they_lie(shape, turns_first):
    def f(x):
        axis = int(np.argmax(shape))
        return ops.softmax(x.T, 1 - axis) if turns_first else ops.softmax(x, axis).T

    for kernel in planned(f, shape):
        if math.prod(axis.extent for axis in kernel.launch.loop_domain) >= math.prod(shape):
            assert math.prod(kernel.launch.grid) >= Target().multiprocessors // 4
