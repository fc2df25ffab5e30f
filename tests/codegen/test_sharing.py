"""A load serves several uses only where it is right for each of them."""

import numpy as np

from fuser_dist import ops
from tests.codegen.kernel_checks import check, normal, schedulers
from tests.support import BF16


def test_branches_share_no_load_between_elements_and_rows():
    def f(xp):
        def scaled_sums(x, y, z, a, b):
            return xp.sum(xp.concat([x, y * z]), axis=1) * xp.concat([a, b])

        return scaled_sums

    arrays = normal(3, 37), normal(5, 37), normal(5, 37, seed=1), normal(3), normal(5)
    assert schedulers(check(f(ops), f(np), *arrays)) == ["reduction"]


def test_branches_share_no_load_between_rows_of_different_lengths():
    def f(xp):
        def sorted_and_summed(x, y, z, a, b):
            short = xp.sort(xp.concat([x, y * z]), axis=1)
            long = xp.concat([a, b]) + xp.sum(short, axis=1, keepdims=True)
            return xp.cumulative_sum(long, axis=1)

        return sorted_and_summed

    arrays = normal(3, 7), normal(5, 7), normal(5, 7, seed=1), normal(3, 301), normal(5, 301)
    assert schedulers(check(f(ops), f(np), *arrays)) == ["greedy"]


def test_vectors_straddle_no_end_of_a_padded_part():
    def f(xp):
        return lambda x: xp.sum(xp.pad(x, [(0, 5), (0, 0)]), axis=1)

    check(f(ops), f(np), normal(3, 2049, dtype=BF16))
