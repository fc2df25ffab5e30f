"""The `quantize` scheduler: its kernels' results, and what they take in."""

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import ops
from fuser_dist.runtime.nvrtc import compile_source
from tests.codegen.kernel_checks import on_device, schedulers
from tests.ops.test_precision import CLOSE, linear, linear_oracle, uneven, with_gradients
from tests.support import BF16, assert_close, mesh_of


@pytest.mark.parametrize(
    ("extents", "dtype", "order"),
    [((256, 128, 384), BF16, "C"), ((144, 272, 160), np.float32, "F"), ((3, 130, 127), BF16, "C")],
)
def test_both_roundings_of_each_operand(extents, dtype, order):
    m, n, k = extents
    shapes = (m, k), (n, k), (m, n)
    arrays = [uneven(*shape).astype(dtype, order=order) for shape in shapes]
    f = with_gradients(linear)
    for got, wanted in zip(f(*map(on_device, arrays)), linear_oracle(*arrays), strict=True):
        assert_close(got.gather(), wanted, 3e-3 if dtype == BF16 else CLOSE)
    if m % 16 == 0:
        kernels = f.plan(*arrays, backend="cuda").kernels
        rounding = [kernel for kernel in kernels if kernel.scheduler == "quantize"]
        assert len(rounding) == 3
        assert all("load<1" not in kernel.source.split("__global__")[1] for kernel in rounding)
        assert compile_source(rounding[0].source, 90)


def test_a_pointwise_result_is_stored_on_the_way():
    x, y, w = uneven(136, 128), uneven(136, 128, seed=1), uneven(16, 128)
    f = fuser.jit(lambda x, y, w: (x + y, linear(x + y, w)))
    total, product = f(*map(on_device, (x, y, w)))
    assert_close(total.gather(), x + y, 0)
    assert_close(product.gather(), linear_oracle(x + y, w, np.ones((136, 16)))[0], CLOSE)
    assert ["add" in k.label for k in f.plan(x, y, w, backend="cuda").kernels].count(True) == 1


def test_a_gated_mlp_reads_each_tensor_once():
    def mlp(x, weights):
        both = linear(x, weights[0])
        return linear(ops.silu(both[:, :1024]) * both[:, 1024:], weights[1])

    x, up, down = (
        fuser.ArraySpec(shape, BF16, mesh_of(1)) for shape in [(512, 512), (2048, 512), (512, 1024)]
    )
    kernels = with_gradients(mlp).plan(x, (up, down), x, backend="cuda").kernels
    # The two weights, and each product's input and cotangent. The gate has no kernel of its own.
    assert sorted(schedulers(kernels)) == ["matmul"] * 6 + ["quantize"] * 6
