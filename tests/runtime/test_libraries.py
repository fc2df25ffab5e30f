"""GEMMs and attention in the forms that go to cuBLASLt and cuDNN on a GPU."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fuser_dist as fuser
from fuser_dist import ops
from tests.codegen.kernel_checks import check, normal, planned, schedulers
from tests.support import BF16, assert_close


@pytest.mark.parametrize("dtype", [BF16, np.float32, np.float64])
@pytest.mark.parametrize("flips", range(8))
def test_gemm_takes_any_order_without_a_copy(dtype, flips):
    def stored(x, bit):
        return x.mT.copy().mT if flips >> bit & 1 else x

    def f(a, b):
        return (a @ b).mT if flips >> 2 else a @ b

    a, b = stored(normal(3, 24, 41, dtype=dtype), 0), stored(normal(3, 41, 16, dtype=dtype), 1)
    assert schedulers(check(f, f, a[:, 1:], b)) == ["matmul"]


@pytest.mark.gpu
def test_a_weight_gradient_of_many_waves():
    g, x = normal(2048, 6144, dtype=BF16), normal(2048, 12288, dtype=BF16)
    rows = [0, 127, 128, 255, 256, 3000, 6143]
    got = fuser.jit(lambda g, x: g.T @ x)(g, x).gather()
    assert_close(got[rows], g.T[rows].astype(np.float64) @ x.astype(np.float64))


@pytest.mark.parametrize("keeps_input", [False, True])
def test_bias_and_gelu_are_an_epilogue(keeps_input):
    def f(x, w, b):
        y = ops.linear(x, w, b)
        return [ops.gelu(y, "tanh"), y][: 1 + keeps_input]

    def oracle(x, w, b):
        y = x @ w.T + b
        return [F.gelu(torch.tensor(y), approximate="tanh").numpy(), y][: 1 + keeps_input]

    arrays = (normal(*shape, dtype=BF16) for shape in [(37, 64), (48, 64), (48,)])
    assert schedulers(check(f, oracle, *arrays)) == ["matmul"]


@pytest.mark.parametrize(("heads", "queries", "causal"), [(4, 77, True), (2, 5, False)])
def test_attention_and_its_gradients(heads, queries, causal):
    def f(q, k, v):
        result, pullback = fuser.vjp(lambda *x: ops.attention(*x, causal=causal), q, k, v)
        return result, *pullback(q)

    def oracle(*arrays):
        tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
        result = F.scaled_dot_product_attention(*tensors, is_causal=causal, enable_gqa=True)
        return tuple(
            x.detach().numpy() for x in (result, *torch.autograd.grad(result, tensors, tensors[0]))
        )

    shapes = (2, 4, queries, 40), (2, heads, 77, 40), (2, heads, 77, 40)
    arrays = [normal(*shape, dtype=BF16, seed=i) for i, shape in enumerate(shapes)]
    assert schedulers(check(f, oracle, *arrays)).count("attention") == 2


def test_float32_attention_is_composed():
    assert "attention" not in schedulers(planned(ops.attention, *[(1, 2, 64, 64)] * 3))


def test_attention_dropout_has_its_rate_and_backward_uses_its_mask():
    """With the identity as values, the result is the dropped weights themselves."""
    zeros = np.zeros((1, 4, 64, 64), BF16)
    eye, g = zeros + np.eye(64, dtype=BF16), normal(1, 4, 64, 64, dtype=BF16)

    @fuser.jit
    def f(q, v, g, seed):
        def attend(v):
            return ops.attention(q, q, v, dropout_p=0.25, seed=seed)

        weights, pullback = fuser.vjp(attend, v)
        return weights, pullback(g)[0], attend(v)

    weights, dv, again = (x.gather() for x in f(zeros, eye, g, 1))
    kept = weights.astype(np.float64) > 0
    assert abs(kept.mean() - 0.75) < 0.02
    assert_close(weights, kept / 0.75 / 64)
    assert_close(dv, (kept / 0.75 / 64).mT @ g.astype(np.float64))
    for other in (again, f(zeros, eye, g, 2)[0].gather()):
        assert abs((kept == (other.astype(np.float64) > 0)).mean() - 0.625) < 0.03
