"""Cuts of one tensor axis: who owns what, and how cuts follow merges, splits and joins."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from fuser_dist.mesh.device_mesh import AXES, MAX_RANKS


class Cut(NamedTuple):
    """Divides an axis over the `size` ranks of a mesh axis.

    The global axis is `runs`, `repeat` times over. What a rank still owns of each run is dealt
    out in equal chunks of whole `units`, so trailing ranks may get less or nothing.
    """

    axis: str
    size: int
    repeat: int
    runs: tuple[int, ...]
    units: tuple[int, ...]
    stored: bool = False


Cuts = tuple[Cut, ...]


def plain_cut(axis: str, size: int, extent: int) -> Cut:
    return Cut(axis, size, 1, (extent,), (1,))


def with_runs(cut: Cut, runs: Sequence[int], units: Sequence[int], repeat: int = 1) -> Cut:
    """`cut` over other runs, spelt with the shortest repeating pattern and no empty run."""
    return _with_runs(cut, tuple(runs), tuple(units), repeat)


@lru_cache(maxsize=1024)
def _with_runs(cut: Cut, runs: tuple[int, ...], units: tuple[int, ...], repeat: int) -> Cut:
    pairs = [pair for pair in zip(runs, units, strict=True) if pair[0] and repeat]
    if not pairs:
        return cut._replace(repeat=1, runs=(0,), units=(1,))
    count = len(pairs)
    period = next(
        n for n in range(1, count + 1) if count % n == 0 and pairs == pairs[:n] * (count // n)
    )
    runs, units = zip(*pairs[:period], strict=True)
    return cut._replace(repeat=repeat * (count // period), runs=tuple(runs), units=tuple(units))


def _owner_code(coordinates: Mapping[str, int], cuts: Cuts) -> int:
    return sum(coordinates[cut.axis] * MAX_RANKS ** AXES.index(cut.axis) for cut in cuts)


@lru_cache(maxsize=1024)
def _pieces(extent: int, cuts: Cuts) -> tuple[np.ndarray, np.ndarray]:
    """The axis as maximal pieces with one owner: their edges, and each piece's owner code."""
    starts = np.zeros(min(extent, 1), np.int64)
    owners = starts.copy()
    for cut in cuts if extent else ():
        runs = np.tile(np.array(cut.runs, np.int64), cut.repeat)
        run_starts = np.cumsum(runs) - runs
        edges = np.union1d(starts, run_starts)
        owners = owners[np.searchsorted(starts, edges, "right") - 1]
        run = np.searchsorted(run_starts, edges, "right") - 1
        lengths = np.diff(edges, append=extent)

        # Line up the pieces that one owner has of one run: that line is what gets dealt out.
        order = np.lexsort((run, owners))
        opens = np.r_[True, (np.diff(run[order]) != 0) | (np.diff(owners[order]) != 0)]
        line = np.cumsum(opens) - 1
        passed = np.cumsum(lengths[order]) - lengths[order]
        before, total = np.empty_like(edges), np.empty_like(edges)
        before[order] = passed - passed[opens][line]
        total[order] = np.add.reduceat(lengths[order], np.flatnonzero(opens))[line]
        unit = np.array(cut.units, np.int64)[run % len(cut.units)]
        chunk = -(-total // (unit * cut.size)) * unit

        first = before // chunk
        counts = (before + lengths - 1) // chunk - first + 1
        piece = np.repeat(np.arange(len(edges)), counts)
        taker = first[piece] + np.arange(len(piece)) - (np.cumsum(counts) - counts)[piece]
        starts = edges[piece] + np.maximum(0, taker * chunk[piece] - before[piece])
        owners = owners[piece] + taker * MAX_RANKS ** AXES.index(cut.axis)
    changes = np.diff(owners, prepend=-1) != 0
    return np.append(starts[changes], extent), owners[changes]


def owners_along(extent: int, cuts: Cuts) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The edges of the pieces with one owner, and for each mesh axis the owners' coordinates."""
    edges, owners = _pieces(extent, cuts)
    return edges, {c.axis: owners // MAX_RANKS ** AXES.index(c.axis) % MAX_RANKS for c in cuts}


def owned_blocks(extent: int, cuts: Cuts, coordinates: Mapping[str, int]) -> np.ndarray:
    """The (start, stop) rows, in global order, that the rank at `coordinates` owns."""
    edges, owners = _pieces(extent, cuts)
    mine = np.flatnonzero(owners == _owner_code(coordinates, cuts))
    return np.stack([edges[mine], edges[mine + 1]], axis=1)


def owned_extent(extent: int, cuts: Cuts, coordinates: Mapping[str, int]) -> int:
    return _extents(extent, cuts).get(_owner_code(coordinates, cuts), 0) if cuts else extent


def largest_extent(extent: int, cuts: Cuts) -> int:
    return _largest(extent, cuts) if cuts else extent


@lru_cache(maxsize=1024)
def _largest(extent: int, cuts: Cuts) -> int:
    return max(_extents(extent, cuts).values(), default=0)


@lru_cache(maxsize=1024)
def _extents(extent: int, cuts: Cuts) -> dict[int, int]:
    edges, owners = _pieces(extent, cuts)
    codes, which = np.unique(owners, return_inverse=True)
    totals = np.zeros(len(codes), np.int64)
    np.add.at(totals, which, np.diff(edges))
    return dict(zip(codes.tolist(), totals.tolist(), strict=True))


def positions(blocks: np.ndarray) -> np.ndarray:
    """Every position inside the (start, stop) rows of `blocks`."""
    lengths = blocks[:, 1] - blocks[:, 0]
    shifts = np.repeat(blocks[:, 0] - (np.cumsum(lengths) - lengths), lengths)
    return np.asarray(np.arange(lengths.sum()) + shifts)


def count_before(blocks: np.ndarray, places: Any) -> np.ndarray:
    """How many positions of `blocks` lie below each of `places`: where they are once packed."""
    starts, stops = np.r_[0, blocks[:, 0]], np.r_[0, blocks[:, 1]]
    last = np.searchsorted(starts, places, "right") - 1
    return np.asarray(np.cumsum(stops - starts)[last] - np.maximum(stops[last] - places, 0))


def overlap(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The blocks that lie in both."""
    edges = np.union1d(a, b)
    inside = [np.searchsorted(x.ravel(), edges[:-1], "right") % 2 == 1 for x in (a, b)]
    both = np.flatnonzero(inside[0] & inside[1])
    return np.stack([edges[both], edges[both + 1]], axis=1)


def same_owners(extent: int, left: Cuts, right: Cuts) -> bool:
    """Whether two spellings give every element to the same ranks."""
    if left == right:
        return True
    if {cut.axis for cut in left} != {cut.axis for cut in right}:
        return False
    return all(map(np.array_equal, _pieces(extent, left), _pieces(extent, right)))


def merge_cuts(extents: Sequence[int], parts: Sequence[Cuts]) -> Cuts:
    """The cuts of the axis that merges axes of `extents`, which have the cuts `parts`."""
    if len(parts) == 1:
        return parts[0]
    merged = []
    for i, cuts in enumerate(parts):
        outer, inner = math.prod(extents[:i]), math.prod(extents[i + 1 :])
        for cut in cuts:
            runs, units = [n * inner for n in cut.runs], [n * inner for n in cut.units]
            merged.append(with_runs(cut, runs, units, cut.repeat * outer))
    return tuple(merged)


@lru_cache(maxsize=4096)
def split_cuts(extents: tuple[int, ...], cuts: Cuts) -> tuple[Cuts, ...]:
    """Undoes `merge_cuts`, for as many leading cuts as the split can follow."""
    if len(extents) == 1:
        return (cuts,)
    total = math.prod(extents)
    parts: list[Cuts] = [()] * len(extents)
    for count, cut in enumerate(cuts if total else (), 1):
        for i in range(len(extents)):
            outer, inner = math.prod(extents[:i]), math.prod(extents[i + 1 :])
            if extents[i] == 1 or cut.repeat % outer or any(n % inner for n in cut.runs):
                continue
            if cut.size == 1 and max(cut.runs) == inner:
                continue  # one rank owns all on any axis, but these runs lie further in
            runs = [n // inner for n in cut.runs]
            units = [math.lcm(n, inner) // inner for n in cut.units]
            trial = parts.copy()
            trial[i] += (with_runs(cut, runs, units, cut.repeat // outer),)
            if same_owners(total, merge_cuts(extents, trial), cuts[:count]):
                parts = trial
                break
        else:
            break
    return tuple(parts)


@lru_cache(maxsize=4096)
def block_cuts(extent: int, cuts: Cuts, block: int) -> Cuts | None:
    """The same cuts on an axis with one entry for each `block` positions, the last maybe fewer.

    None if they part a block: for blocks of 128, 512 over 2 ranks is aligned, and 384 is not.
    """
    count, coarse = -(-extent // block), []
    for cut in cuts:
        runs, units = [-(-n // block) for n in cut.runs], [math.lcm(n, block) for n in cut.units]
        if sum(runs) * cut.repeat != count:
            return None
        coarse.append(with_runs(cut, runs, [n // block for n in units], cut.repeat))
    (edges, owners), fine = _pieces(count, tuple(coarse)), _pieces(extent, cuts)
    same = all(map(np.array_equal, (np.minimum(edges * block, extent), owners), fine))
    return tuple(coarse) if same else None


def join_cuts(parts: Sequence[Cuts]) -> Cuts:
    """The cuts of axes laid end to end. All `parts` name the same mesh axes in the same order."""
    return tuple(
        with_runs(
            level[0],
            [n for cut in level for n in cut.runs * cut.repeat],
            [n for cut in level for n in cut.units * cut.repeat],
        )
        for level in zip(*parts, strict=True)
    )


@lru_cache(maxsize=4096)
def part_cuts(extents: tuple[int, ...], cuts: Cuts) -> tuple[Cuts, ...]:
    """Undoes `join_cuts`, for as many leading cuts as have a run boundary between all parts."""
    parts: list[Cuts] = [()] * len(extents)
    for cut in cuts:
        runs, units = cut.runs * cut.repeat, cut.units * cut.repeat
        edges = np.cumsum((0, *runs))
        wanted = np.cumsum((0, *extents))
        if not np.isin(wanted, edges).all():
            break
        at = np.searchsorted(edges, wanted).tolist()
        for i in range(len(extents)):
            parts[i] += (with_runs(cut, runs[at[i] : at[i + 1]], units[at[i] : at[i + 1]]),)
    return tuple(parts)
