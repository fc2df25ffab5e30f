import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import ops
from fuser_dist.codegen import generate
from fuser_dist.codegen.schedulers.matmul_tiles import candidates
from tests.codegen.kernel_checks import check, normal, schedulers
from tests.support import BF16, assert_close, mesh_of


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


def test_fusing_changes_no_bit(monkeypatch):
    """Small integers make the product itself exact, in whatever order it is summed."""

    def f(x, w, bias, y, seed):
        return y + ops.dropout(ops.tanh(ops.linear(x, w) * 0.01 + bias), 0.25, seed)

    x, w = (np.rint(4 * halves(n, 72).astype(np.float32)).astype(BF16) for n in (150, 200))
    arrays, results = (x, w, halves(200), halves(150, 200), 7), {}
    for setting, count in (("generated", 1), ("library", 2)):
        monkeypatch.setenv("FUSER_DIST_PRODUCTS", setting)
        jitted = fuser.jit(lambda *own: f(*own))
        results[setting] = jitted(*arrays).gather().astype(np.float32)
        assert len(jitted.plan(*arrays, backend="cuda").kernels) == count
    np.testing.assert_array_equal(*results.values())


def test_a_bias_and_a_gelu_that_cublaslt_would_absorb():
    def f(x, w, bias):
        before = ops.linear(x, w, bias)
        return ops.gelu(before, "tanh"), before

    def oracle(x, w, bias):
        y = x @ w.T + bias
        return y / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (y + 0.044715 * y**3))), y

    assert is_generated(check(f, oracle, halves(90, 16), halves(72, 16), halves(72)))


def test_a_weight_gradient_is_added_in_place_and_transposed():
    def f(total, x, g):
        return total + fuser.vjp(lambda w: x @ w, ops.astype(total, x.dtype))[1](g)[0]

    total, x, g = normal(136, 72), halves(100, 136), halves(100, 72)
    jitted, wanted = fuser.jit(f, donate_argnames="total"), total + x.T.astype(float) @ g
    assert is_generated(jitted.plan(total, x, g, backend="cuda").kernels)
    assert_close(jitted(fuser.shard(total, mesh_of(1)), x, g).gather(), wanted, 5e-3)


def test_an_epilogue_reports_a_bad_index():
    jitted = fuser.jit(lambda x, w, table, ids: x @ w + ops.take(table, ids, axis=0))
    arrays = halves(20, 16), halves(16, 24), halves(5, 24), np.arange(20) % 6
    assert is_generated(jitted.plan(*arrays, backend="cuda").kernels)
    with pytest.raises(fuser.FuserError, match="5"):
        jitted(*arrays).gather()


def test_each_run_multiplies_its_own_arguments():
    """A tensor map holds an address, also when a graph replays it."""
    jitted = fuser.jit(lambda x, w: x @ w @ w)
    w = halves(40, 40)
    inputs = [fuser.shard(halves(24, 40, seed=seed), mesh_of(1)) for seed in range(2)]
    for x in inputs * 3:
        assert_close(jitted(x, w).gather(), x.gather().astype(float) @ w @ w, 1e-2)
