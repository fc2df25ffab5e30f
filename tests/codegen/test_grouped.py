import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import ops
from fuser_dist.testing import run_ranks
from tests.codegen.kernel_checks import check, schedulers
from tests.codegen.test_matmul import generated_products, halves, silu  # noqa: F401
from tests.support import assert_close, mesh_of

ROWS = 333


def groups(ends):
    ends = np.maximum.accumulate(np.clip(ends, 0, ROWS))
    return list(enumerate(map(slice, [0, *ends], ends)))


def grouped(x, w, ends):
    result = np.zeros((len(x), w.shape[2]))
    for e, rows in groups(ends):
        result[rows] = x[rows] @ w[e]
    return result


def with_gradients(x, w, g, ends):
    y, pullback = fuser.vjp(lambda x, w: ops.grouped_mm(x, w, ends), x, w)
    return y, *pullback(g)


def wanted_gradients(x, w, g, ends):
    dw = np.stack([x[rows].T @ g[rows] for _, rows in groups(ends)])
    return grouped(x, w, ends), grouped(g, w.swapaxes(1, 2), ends), dw


@pytest.mark.parametrize(
    "ends",
    [[64, 128, 192, 333], [0, 1, 1, 300], [0, 0, 0, 0], [-5, 200, 70, 2**31 - 1]],
    ids=["even", "lopsided", "empty", "out of order"],
)
def test_three_kernels_give_the_product_and_both_gradients(ends):
    x, w, g = halves(ROWS, 72), halves(4, 72, 136), halves(ROWS, 136)
    x[max(ends) :] = g[max(ends) :] = np.nan  # no group may see a row of another
    kernels = check(with_gradients, wanted_gradients, x, w, g, np.array(ends, np.int32))
    assert schedulers(kernels) == ["matmul"] * 3
    assert all("groups.of_" in kernel.source for kernel in kernels)


def test_the_weights_of_a_single_group_may_lie_column_major():
    def transposed(f):
        def call(x, w, g, ends):
            y, dx, dw = f(x, w.swapaxes(1, 2), g, ends)
            return y, dx, dw.swapaxes(1, 2)

        return call

    x, w, g, ends = halves(ROWS, 72), halves(1, 136, 72), halves(ROWS, 136), np.int32([300])
    kernels = check(transposed(with_gradients), transposed(wanted_gradients), x, w, g, ends)
    assert [kernel.label for kernel in kernels] == ["grouped gemm"] * 3


def test_a_gated_activation_joins_a_grouped_product():
    def f(x, w, ends):
        both = ops.grouped_mm(x, w, ends)
        return ops.silu(both[:, :72]) * both[:, 72:]

    def oracle(x, w, ends):
        both = grouped(x, w, ends)
        return silu(both[:, :72]) * both[:, 72:]

    arrays = halves(ROWS, 64), halves(3, 64, 144, order="F"), np.array([7, 150, 290])
    assert schedulers(check(f, oracle, *arrays)) == ["matmul"]


@pytest.mark.parametrize(
    ("of_rows", "of_groups", "k"),
    [("x", None, 72), (None, fuser.Strided("x", 2), 72), (None, "x", 5)],
    ids=["rows", "groups", "groups, padded to a batch"],
)
def test_ranks_that_have_some_rows_or_some_groups(of_rows, of_groups, k):
    x, w, g = halves(ROWS, k), halves(4, k, 136), halves(ROWS, 136)
    ends, mesh = np.array([30, 170, 100, 320]), mesh_of(2)
    wanted = wanted_gradients(*(a.astype(np.float64) for a in (x, w, g)), ends)

    def run():
        specs = (of_rows, None), (of_groups, None, None), (of_rows, None)
        cut = [fuser.shard(a, mesh, spec) for a, spec in zip((x, w, g), specs, strict=True)]
        for got, own in zip(fuser.jit(with_gradients)(*cut, ends), wanted, strict=True):
            assert_close(got.gather(), own)

    run_ranks(2, run)


def test_rows_that_lie_column_major_are_copied_first():
    """A group may start at any row, and a box only on a 16-byte boundary."""
    arrays = halves(ROWS, 16, order="F"), halves(2, 16, 24), np.array([3, 301])
    assert schedulers(check(ops.grouped_mm, grouped, *arrays))[1:] == ["matmul"]
