import numpy as np
import pytest

from fuser_dist import ops
from fuser_dist.codegen import generate
from fuser_dist.codegen.schedulers.matmul_tiles import candidates
from tests.codegen.kernel_checks import check, normal, schedulers
from tests.support import BF16


@pytest.fixture(autouse=True)
def generated_products(monkeypatch):
    monkeypatch.setenv("FUSER_DIST_PRODUCTS", "generated")


@pytest.fixture
def use_tile(monkeypatch):
    def forget():
        generate._matmul_choice.cache_clear()
        generate._generate.cache_clear()

    def use(*tile):
        def choose(form, target):
            return next(own for own in candidates(form, target) if own[:4] == tile)

        monkeypatch.setattr(generate, "choose_tiling", choose)
        forget()

    yield use
    forget()


def halves(*shape, order="C", dtype=BF16, seed=0):
    """Each matrix is in that order, and its rows or columns are padded to 16 bytes."""
    stored = shape if order == "C" else (*shape[:-2], shape[-1], shape[-2])
    x = normal(*stored[:-1], -(-stored[-1] // 8) * 8, dtype=dtype, seed=seed)[..., : stored[-1]]
    return x if order == "C" else x.swapaxes(-1, -2)


def silu(x):
    return x / (1 + np.exp(-x))


def is_generated(kernels, *others):
    return schedulers(kernels) == ["matmul", *others] and "multiply_tile" in kernels[0].source


@pytest.mark.parametrize(
    ("orders", "tile"),
    [
        ("CF", (128, 256, 2, 1)),
        ("CF", (256, 96, 1, 2)),
        ("CC", (128, 192, 2, 1)),
        ("FC", (256, 128, 1, 2)),
        ("FF", (128, 224, 1, 1)),
    ],
)
def test_operand_orders_on_ragged_tiles(orders, tile, use_tile):
    use_tile(*tile)
    a, b = halves(301, 203, order=orders[0]), halves(203, 328, order=orders[1])
    assert is_generated(check(ops.matmul, np.matmul, a, b))


def test_a_batch_in_float16_with_a_float32_result():
    a, b = halves(5, 70, 72, dtype=np.float16), halves(5, 72, 136, dtype=np.float16)
    f = lambda a, b: ops.matmul(a, b, out_dtype=np.float32)  # noqa: E731
    assert is_generated(check(f, np.matmul, a, b, tolerance=1e-5))


def test_a_gated_activation_pairs_two_columns():
    def f(x, w):
        both = ops.linear(x, w)
        return ops.silu(both[..., :200]) * both[..., 200:], both

    def oracle(x, w):
        both = x @ w.T
        return silu(both[..., :200]) * both[..., 200:], both

    assert is_generated(check(f, oracle, halves(3, 50, 64), halves(400, 64)))


def test_column_sums_of_the_epilogue():
    def f(x, w, y):
        scaled = (x @ w) * y * 0.5
        return scaled, ops.sum(scaled, 0)

    def oracle(x, w, y):
        return (x @ w) * y * 0.5, ((x @ w) * y * 0.5).sum(0)

    kernels = check(f, oracle, halves(300, 40), halves(40, 136), halves(300, 136))
    assert is_generated(kernels, "reduction")
