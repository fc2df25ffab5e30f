"""Products whose lines are no whole vectors, and the zeros that pad them."""

import random

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import ArraySpec, ops
from fuser_dist.lowering.local import aligning
from fuser_dist.lowering.local.gemm import Gemm, leading_dimension
from tests.codegen.kernel_checks import check, normal, planned, schedulers, softmax
from tests.support import BF16, mesh_of


@pytest.fixture
def always_pads(monkeypatch):
    monkeypatch.setattr(aligning, "_LEAST_GAIN", 0)


def has_aligned_lines(kernel):
    return all(
        leading_dimension(place.layout)[1] % 8 == place.layout.offset % 8 == 0
        for place in (*kernel.reads[:2], *kernel.writes)
    )


def gemms(kernels):
    return [kernel for kernel in kernels if isinstance(kernel.call, Gemm)]


def head(x, w, labels):
    return fuser.grad(lambda x, w: ops.cross_entropy(x @ w.T, labels), argnums=(0, 1))(x, w)


@pytest.mark.parametrize("seed", range(24))
def test_padding_changes_no_value(seed, always_pads, monkeypatch):
    monkeypatch.setenv("FUSER_DIST_PRODUCTS", "library")
    rng = random.Random(seed)
    batch = rng.choice([(), (), (3,)])
    m, n, k = (8 * rng.randint(1, 5) + rng.choice([0, 1, 2, 4, 7]) for _ in range(3))
    turns = [rng.random() < 0.5 for _ in range(3)]
    is_bare, start = rng.random() < 0.5, rng.choice([0, 0, 1])

    def f(a, b):
        a, b = (x.mT if turned else x for x, turned in zip((a, b), turns, strict=False))
        a = a[..., start:]
        product = a @ b if is_bare else abs(abs(a) @ b)
        return product.mT if turns[2] else product

    shapes = (m, k + start), (k, n)
    a, b = (
        normal(*batch, *(shape[::-1] if turned else shape), dtype=BF16)
        for shape, turned in zip(shapes, turns, strict=False)
    )
    (gemm,) = gemms(check(f, f, a, b))
    assert has_aligned_lines(gemm)


def test_an_odd_vocabulary_gives_the_right_gradients(always_pads):
    def oracle(x, w, labels):
        slopes = (softmax(x @ w.T) - (np.arange(len(w)) == labels[:, None])) / len(x)
        return slopes @ w, slopes.T @ x

    x, w = normal(5, 16, dtype=BF16) / 4, normal(2051, 16, dtype=BF16)
    kernels = check(head, oracle, x, w, np.array([0, 7, 2047, 2048, 2050]))
    assert all(map(has_aligned_lines, gemms(kernels)))


@pytest.mark.parametrize("shape", [(37, 16), (16, 37)])
def test_a_gradient_still_accumulates_in_its_product(shape, always_pads):
    def loss(w, x):
        return ops.sum(ops.square(ops.linear(x, w)))

    w, x = normal(*shape, dtype=BF16), normal(24, shape[1], dtype=BF16)
    gradient = fuser.grad(loss, microbatches=2, batch_argnums=1)
    kernels = check(gradient, lambda w, x: (x @ w.T).T @ x, w, x)
    (accumulating,) = (kernel for kernel in gemms(kernels) if kernel.call.adds is not None)
    assert has_aligned_lines(accumulating) == (shape[1] == 16)


def test_an_odd_vocabulary_costs_one_copy_of_the_weight_and_none_of_the_logits():
    tokens, mesh = 8191, mesh_of(1)
    x, w = (ArraySpec((n, 768), BF16, mesh) for n in (tokens, 50257))
    plan = fuser.jit(head).plan(x, w, ArraySpec((tokens,), np.int64, mesh), backend="cuda")
    assert [has_aligned_lines(kernel) for kernel in gemms(plan.kernels)] == [True] * 3
    copy, loss = (k for k in plan.kernels if k.source and k.writes[0].nbytes > 1 << 20)
    assert copy.writes[0].layout.shape == (1, 50257, 768)
    assert loss.scheduler == "normalization" and loss.launch.vector_width == 8


@pytest.mark.parametrize(
    ("shapes", "dtype"),
    [
        ([(16, 9187), (9187, 18416)], BF16),  # the copy would take longer than the product
        ([(64, 91), (91, 128)], BF16),
        ([(4096, 4099), (4099, 4096)], np.float32),
    ],
)
def test_a_product_that_would_not_gain_stays_as_it_is(shapes, dtype):
    assert schedulers(planned(ops.matmul, *shapes, dtype=dtype)) == ["matmul"]
