"""Long chains of views and concatenations plan in bounded depth, and give source of modest size."""

import numpy as np
import pytest

from fuser_dist import grad, ops
from fuser_dist.runtime.nvrtc import compile_source
from tests.codegen.kernel_checks import body, check, normal, planned
from tests.support import BF16


def shuffled(xp, x, i):
    return xp.permute_dims(x.reshape([(6, 4, 10), (5, 12, 4), (3, 8, 10)][i % 3]), (2, 0, 1))


def rolled(xp, x, i):
    return xp.concat([x, x], axis=1)[:, i % 7 + 9 : i % 7 + 33]


def extended(xp, x, i):
    return xp.concat([x, *(xp.full((1, 24), j + i / 64, dtype=x.dtype) for j in range(15))])


@pytest.mark.parametrize(("step", "count"), [(shuffled, 24), (rolled, 20), (extended, 24)])
def test_indices_do_not_multiply(step, count):
    def chain(xp, x):
        for i in range(count):
            x = step(xp, x, i)
        return x

    kernels = check(lambda x: chain(ops, x), lambda x: chain(np, x), normal(10, 24))
    assert max(len(body(kernel)) for kernel in kernels) < 100_000


def test_a_tensor_that_grows_row_by_row():
    def grown(x, row):
        for _ in range(520):
            x = ops.concat([x, row])
        return x

    assert planned(grown, (8, 8), (1, 8))[-1].writes[0].layout.shape == (528, 8)


def test_many_views_of_a_product():
    def viewed(x, w):
        y = ops.linear(x, w)
        for _ in range(600):
            y = y.T[::-1]
        return y

    assert planned(viewed, (8, 16), (24, 16), dtype=BF16)[0].scheduler == "matmul"


def sines(xp, x, count):
    for _ in range(count):
        x = xp.sin(x)
    return x


def test_the_gradient_of_250_sines_has_small_kernels():
    """Compile time follows the size of the machine code. With each sine inline it was megabytes."""
    kernels = planned(grad(lambda x: ops.sum(sines(ops, x, 250))), (2**24,))
    for source in {kernel.source for kernel in kernels}:
        assert len(compile_source(source, 90)) < 150_000


def test_operations_that_became_calls_give_the_same_values():
    (kernel,) = check(lambda x: sines(ops, x, 30), lambda x: sines(np, x, 30), normal(4096))
    assert "sin(" not in body(kernel)
