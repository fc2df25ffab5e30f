"""Simplified indices and layouts, against plain integers and NumPy."""

import itertools
import math
import random

import numpy as np
import pytest

from fuser_dist.ir.index import Index, Var, flatten, reindex, unflatten
from fuser_dist.ir.layout import Layout

SHAPES = [(24,), (2, 12), (4, 6), (6, 4), (3, 1, 8), (2, 3, 4), (4, 3, 2), (1, 2, 2, 6, 1)]


def variables(shape):
    """An index for each axis, and the values that each takes."""
    names = [f"i{axis}" for axis in range(len(shape))]
    index = [Index.of(Var(name, extent)) for name, extent in zip(names, shape, strict=True)]
    return index, dict(zip(names, np.indices(shape), strict=True))


def value(index, known):
    total = index.constant + 0 * known["i0"]
    for atom, coefficient in index.terms.items():
        own = known[atom.key] if isinstance(atom, Var) else value(atom.base, known) // atom.divisor
        total = total + coefficient * (own % atom.modulus if getattr(atom, "modulus", 0) else own)
    return total


def test_simplifying_keeps_the_value_and_the_bounds_hold():
    rng = random.Random(0)
    for _ in range(400):
        index, known = variables([rng.choice([1, 2, 3, 4, 8, 12]) for _ in range(3)])
        pool = list(zip(index, known.values(), strict=True))
        for _ in range(8):
            (a, x), (b, y), n = (
                rng.choice(pool[-2:]),
                rng.choice(pool),
                rng.choice([1, 2, 3, 4, 6, 8]),
            )
            top = int(x.max())
            choices = [
                (a * n + b, x * n + y),
                (a + n, x + n),
                (a * -1 + top, top - x),
                (a // n, x // n),
                (a % n, x % n),
                (a // n * n + a % n, x),
            ]
            got, wanted = rng.choice(choices)
            assert (value(got, known) == wanted).all()
            assert got.low <= wanted.min() and wanted.max() <= got.high
            pool.append((got, wanted))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_digits_of_a_number_join_up_again(shape):
    flat = Index.of(Var("i", 24))
    assert flatten(unflatten(flat, shape), shape) == flat


def test_a_vector_lane_stays_contiguous_through_a_division():
    (vector, lane), _ = variables((30, 4))
    row, column = unflatten(vector * 4 + lane, (10, 12))
    assert (row, column) == (vector // 3, vector % 3 * 4 + lane)


def test_reindex_finds_the_same_element():
    for shape, other in itertools.product(SHAPES, repeat=2):
        index, known = variables(shape)
        got = [value(i, known) for i in reindex(index, shape, other)]
        assert (np.ravel_multi_index(got, other).ravel() == np.arange(24)).all()


def offsets(layout):
    steps = zip(np.indices(layout.shape), layout.strides, strict=True)
    return layout.offset + sum(index * stride for index, stride in steps)


def test_a_layout_reshapes_exactly_where_numpy_needs_no_copy():
    for shape, other, step in itertools.product(SHAPES, SHAPES, [1, 2]):
        for order in itertools.islice(itertools.permutations(range(len(shape))), 6):
            padded = (shape[0] * step, *shape[1:])
            layout = Layout.dense(padded).narrow(0, 0, shape[0], step).permute(order)
            array = np.arange(math.prod(padded)).reshape(padded)[::step].transpose(order)
            assert layout.span == (array.min(), array.max() + 1)
            reshaped = layout.reshape(other)
            assert (reshaped is not None) == np.shares_memory(array.reshape(other), array)
            assert reshaped is None or (offsets(reshaped) == array.reshape(other)).all()
