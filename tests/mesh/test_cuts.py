"""Who owns what, against a list of owners that is dealt out element by element."""

import itertools
import math
import random

import numpy as np
import pytest

from fuser_dist import Strided
from fuser_dist.mesh import cuts as arithmetic
from fuser_dist.mesh.spec import parse_spec, spell
from tests.placing import random_cut
from tests.support import mesh_of

MESH = mesh_of(2, 3, 2)


def owners(extent, cuts):
    """For each element, its owner's position on each mesh axis."""
    found = [() for _ in range(extent)]
    for cut in cuts:
        start = 0
        for run, unit in zip(cut.runs * cut.repeat, cut.units * cut.repeat, strict=True):
            for owner in set(found[start : start + run]):
                line = [i for i in range(start, start + run) if found[i] == owner]
                chunk = math.ceil(len(line) / unit / cut.size) * unit
                for place, i in enumerate(line):
                    found[i] = (*owner, (cut.axis, place // chunk))
            start += run
    return [dict(owner) for owner in found]


def parsed(extent, *cuts):
    return parse_spec(MESH, (cuts,), (extent,)).cuts[0]


def random_cuts(rng, extent, axes=None):
    axes = rng.sample("xyz", rng.randint(0, 3)) if axes is None else axes
    return parsed(extent, *(random_cut(rng, axis, extent, 0.6) for axis in axes))


@pytest.mark.parametrize(
    ("extent", "sizes"), [(10, [3, 2, 3, 2]), (5, [2, 1, 1, 1]), (1, [1, 0, 0, 0])]
)
def test_a_later_cut_divides_what_is_owned(extent, sizes):
    sharding = parse_spec(mesh_of(2, 2), (("y", "x"),), (extent,))
    assert [sharding.local_shape(rank)[0] for rank in range(4)] == sizes


def test_blocks_and_extents():
    rng = random.Random(0)
    for _ in range(150):
        extent = rng.choice([0, 1, 2, 5, 12, 13, 24, 36])
        cuts = random_cuts(rng, extent)
        listed, sizes = owners(extent, cuts), []
        for at in map(MESH.coordinates, range(MESH.size)):
            mine = [i for i, owner in enumerate(listed) if owner.items() <= at.items()]
            blocks = arithmetic.owned_blocks(extent, cuts, at)
            assert arithmetic.positions(blocks).tolist() == mine
            assert arithmetic.owned_extent(extent, cuts, at) == len(mine)
            places = np.arange(extent + 1)
            assert (arithmetic.count_before(blocks, places) == np.searchsorted(mine, places)).all()
            sizes.append(len(mine))
        assert arithmetic.largest_extent(extent, cuts) == max(sizes)


def test_shardings_compare_by_owners_and_their_specs_read_back():
    four = mesh_of(4)
    assert parse_spec(four, ("x",), (9,)).same_owners(parse_spec(four, (Strided("x", 1, 3),), (9,)))
    rng = random.Random(1)
    for _ in range(300):
        extent, axes = rng.choice([2, 4, 6, 12]), rng.sample("xyz", rng.randint(1, 2))
        a, b = (random_cuts(rng, extent, axes) for _ in range(2))
        assert arithmetic.same_owners(extent, a, b) == (owners(extent, a) == owners(extent, b))
        sharding = parse_spec(MESH, None, (extent,)).with_cuts(0, a)
        assert parse_spec(MESH, spell(sharding), (extent,)).same_owners(sharding)


def test_merging_axes_moves_nothing_and_splitting_follows_where_it_can():
    rng = random.Random(2)
    for _ in range(200):
        extents = tuple(rng.choice([1, 2, 3, 4, 6]) for _ in range(rng.randint(2, 3)))
        homes = {axis: rng.randrange(len(extents)) for axis in rng.sample("xyz", 3)}
        parts = [
            random_cuts(rng, n, [a for a in homes if homes[a] == i]) for i, n in enumerate(extents)
        ]

        def combined(parts, extents=extents):
            cells = itertools.product(*map(owners, extents, parts))
            return [{axis: i for owner in cell for axis, i in owner.items()} for cell in cells]

        total = math.prod(extents)
        assert owners(total, arithmetic.merge_cuts(extents, parts)) == combined(parts)
        cuts = random_cuts(rng, total)
        followed = arithmetic.split_cuts(extents, cuts)
        assert combined(followed) == owners(total, cuts[: sum(map(len, followed))])


def test_joined_axes_part_again():
    rng = random.Random(3)
    for _ in range(200):
        extents, axes = tuple(rng.choice([0, 1, 4, 6, 7]) for _ in range(3)), rng.sample("xyz", 2)
        parts = [random_cuts(rng, extent, axes) for extent in extents]
        joined, apart = arithmetic.join_cuts(parts), list(map(owners, extents, parts))
        assert owners(sum(extents), joined) == list(itertools.chain(*apart))
        assert list(map(owners, extents, arithmetic.part_cuts(extents, joined))) == apart


def test_overlap():
    a, b = np.array([[0, 3], [5, 9]]), np.array([[2, 6], [8, 12]])
    assert arithmetic.overlap(a, b).tolist() == [[2, 3], [5, 6], [8, 9]]
    assert not len(arithmetic.overlap(a, a[:0]))
