"""Which products the planner generates. tests/codegen runs them."""

import sys
from functools import partial

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import ArraySpec, ops
from fuser_dist.errors import BackendError
from fuser_dist.ir.target import Target
from fuser_dist.runtime.nvrtc import compile_source
from tests.codegen.kernel_checks import planned, schedulers
from tests.support import BF16, mesh_of

X = (2, 4096, 4096)


@pytest.fixture(autouse=True)
def by_the_cost_model(monkeypatch):
    monkeypatch.setenv("FUSER_DIST_PRODUCTS", "auto")


def swiglu(x, up, down):
    gate, value = ops.split(ops.linear(x, up), 2, axis=-1)
    return ops.linear(ops.silu(gate) * value, down)


def separate_swiglu(x, gate, up, down):
    return (ops.silu(x @ gate) * (x @ up)) @ down


def gelu(x, up, down, bias):
    return ops.linear(ops.gelu(ops.linear(x, up, bias), "tanh"), down)


def exact_gelu(x, up, down, bias):
    return ops.linear(ops.gelu(ops.linear(x, up, bias)), down)


def residual(x, w, y):
    return ops.linear(x, w) + y


@pytest.mark.parametrize(
    ("mlp", "weights", "sums"),
    [
        (swiglu, [(28672, 4096), (4096, 14336)], 0),
        (separate_swiglu, [(4096, 14336), (4096, 14336), (14336, 4096)], 0),
        (gelu, [(16384, 4096), (4096, 16384), (16384,)], 1),
        (exact_gelu, [(16384, 4096), (4096, 16384), (16384,)], 1),
    ],
)
def test_an_activation_and_its_gradient_have_no_kernel_of_their_own(mlp, weights, sums):
    def both_ways(g, *arrays):
        y, pullback = fuser.vjp(mlp, *arrays)
        return y, *pullback(g)

    kernels = planned(both_ways, X, X, *weights, dtype=BF16)
    others = [kernel for kernel in kernels if kernel.scheduler != "matmul"]
    assert len(others) == sums  # the second step of the bias's gradient
    assert not any("exp" in k.source.rpartition("__global__")[2] for k in others)
    assert compile_source(next(k.source for k in kernels[::-1] if k.launch and k not in others), 90)


@pytest.mark.parametrize(
    ("f", "shapes", "dtype", "why"),
    [
        (ops.linear, [X, (4096, 4096)], BF16, "no kernel follows"),
        (residual, [X, (4096, 4096), X], np.float32, "half precision only"),
        (residual, [(16, 4099), (4096, 4099), (16, 4096)], BF16, "16-byte boundaries"),
        (residual, [(16, 4096), (4096, 4096), (16, 4096)], BF16, "too thin"),
        (residual, [(1536, 65536), (1536, 65536), (1536, 1536)], BF16, "that would take about"),
        (lambda x, w: ops.softmax(x @ w), [X, (4096, 4096)], BF16, "more than a tile"),
        (lambda x, w: (y := x @ w) * y[:, ::-1], [X, (4096, 4096)], BF16, "other positions"),
        (lambda x, w: (y := x @ w).sum((0, 1)) + y[0, 0], [X, (4096, 4096)], BF16, "again once"),
    ],
)
def test_explain_says_why_cublaslt_stays(f, shapes, dtype, why):
    plan = fuser.jit(f).plan(*(ArraySpec(s, dtype, mesh_of(1)) for s in shapes), backend="cuda")
    assert plan.kernels[0].is_library and why in plan.explain()


def test_other_gpus_keep_cublaslt(monkeypatch):
    monkeypatch.setattr(sys.modules[fuser.jit.__module__], "Target", partial(Target, arch=100))
    specs = [ArraySpec(shape, BF16, mesh_of(1)) for shape in (X, (4096, 4096), X)]
    first = fuser.jit(residual).plan(*specs, backend="cuda").kernels[0]
    assert first.is_library and "this GPU is sm_100" in first.notes[-1]


def test_an_accumulated_gradient_overwrites_its_total():
    f = fuser.jit(lambda total, g, x: total + g.T @ x, donate_argnames="total")
    total = ArraySpec((4096, 4096), np.float32, mesh_of(1))
    rows = ArraySpec((8192, 4096), BF16, mesh_of(1))
    (kernel,) = f.plan(total, rows, rows, backend="cuda").kernels
    assert [place.buffer for place in kernel.writes] == [kernel.reads[2].buffer]


def test_fusing_never_costs_a_donated_argument_a_copy():
    f = fuser.jit(lambda x, w: x + x @ w, donate_argnames="x")
    specs = ArraySpec(X, BF16, mesh_of(1)), ArraySpec((4096, 4096), BF16, mesh_of(1))
    kernels = f.plan(*specs, backend="cuda").kernels
    assert schedulers(kernels) == ["matmul", "pointwise"] and kernels[1].label == "add"


def test_a_product_does_not_wait_for_a_transfer_that_it_hides():
    def f(x, w, y):
        return ops.reshard(y, None) + x @ w

    mesh = mesh_of(8)
    specs = ArraySpec(X, BF16, mesh), ArraySpec((4096, 4096), BF16, mesh)
    plan = fuser.jit(f).plan(*specs, ArraySpec(X, BF16, mesh, (None, None, "x")), backend="cuda")
    product = next(kernel for kernel in plan.kernels if kernel.call)
    assert product.is_library and "wait for a transfer" in product.notes[-1]


def test_another_number_of_rows_compiles_nothing():
    def source(rows):
        (kernel,) = planned(residual, (rows, 4096), (8192, 4096), (rows, 8192), dtype=BF16)
        return kernel.source

    assert source(8192) == source(16380)


def test_a_result_of_more_than_two_billion_elements_has_wide_indices():
    (kernel,) = planned(residual, (70000, 2048), (32768, 2048), (70000, 32768), dtype=BF16)
    assert "typedef int64 index_t" in kernel.source and compile_source(kernel.source, 90)


def test_a_wrong_setting_is_an_error(monkeypatch):
    monkeypatch.setenv("FUSER_DIST_PRODUCTS", "fast")
    with pytest.raises(BackendError, match="FUSER_DIST_PRODUCTS is 'fast'"):
        planned(ops.linear, X, (4096, 4096), dtype=BF16)
