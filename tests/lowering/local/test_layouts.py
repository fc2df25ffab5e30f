"""Concatenations are made in place where libraries write their parts."""

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import ops
from tests.support import assert_matches

A, B = np.random.default_rng(0).normal(size=(2, 8, 8))


def part_read_earlier(m, a, b):
    product = a @ b
    return m.concat([product, product @ b])


def part_also_in_an_inner_concatenation(m, a, b):
    shared = a + 1
    return m.concat([m.concat([shared, b * 2]), shared, a @ b])


# Each with the number of its kernels, if no part is copied.
CASES = {
    "rows": (lambda m, a, b: m.concat([a @ b, b @ a]), 2),
    "columns": (lambda m, a, b: m.concat([a @ b, b @ a], 1), 2),
    "nested": (lambda m, a, b: m.concat([m.concat([a @ b, b @ a]), a @ a]), 3),
    "part read earlier": (part_read_earlier, 2),
    "part twice": (lambda m, a, b: m.concat([a @ b] * 2), None),
    "part is an argument": (lambda m, a, b: m.concat([a @ b, a]), None),
    "part in two concatenations": (part_also_in_an_inner_concatenation, None),
}


@pytest.mark.parametrize("name", CASES)
def test_concatenations(name):
    program, kernels = CASES[name]
    f = fuser.jit(lambda a, b: program(ops, a, b))
    assert_matches(f(A, B), program(np, A, B))
    if kernels:
        assert [kernel.scheduler for kernel in f.plan(A, B).kernels] == ["matmul"] * kernels


@pytest.mark.parametrize(("width", "is_turned"), [(8, True), (7, False)])
def test_the_copy_of_a_products_operand_transposes_only_to_align_its_rows(width, is_turned):
    def program(m, g, x):
        return m.einsum("bto,bti->oi", g[:, 1:], x)

    rng = np.random.default_rng(0)
    g, x = rng.normal(size=(4, 5, width)), rng.normal(size=(4, 4, 6))
    f = fuser.jit(lambda g, x: program(ops, g, x))
    assert_matches(f(g, x), program(np, g, x))
    copy, _ = f.plan(g, x, backend="cuda").kernels
    assert copy.writes[0].layout.strides[1:] == ((1, width) if is_turned else (16, 1))


def test_slices_of_a_reordered_value_need_no_copy():
    def program(m, x, w):
        merged = m.reshape(m.permute_dims(x * 2, (1, 0, 2)), (8, 24))
        return merged[:4] @ w, merged[4:] @ w

    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(3, 8, 8)), rng.normal(size=(24, 8))
    f = fuser.jit(lambda x, w: program(ops, x, w))
    fuser.tree_map(assert_matches, f(x, w), program(np, x, w))
    doubling, *products = f.plan(x, w, backend="cuda").kernels
    (merged,) = doubling.writes
    assert [product.reads[0].buffer for product in products] == [merged.buffer] * 2
