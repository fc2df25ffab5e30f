"""`Splice`: stretches of cut tensors, laid end to end and cut anew.

A slice, a pad, a concatenation, a roll and a change of one axis's cuts are all splices. Only the
positions that change owner travel. This file works out which those are; `halos.py` moves them.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fuser_dist.ir.dtypes import DType
from fuser_dist.ir.nodes import Stretches, Tensor, Type
from fuser_dist.lowering.spmd.moves import Communicating
from fuser_dist.mesh.cuts import Cuts, owners_along
from fuser_dist.mesh.sharding import Sharding

# The columns of a table of segments. Ranks are numbered within their group.
START, STOP, SENDER, RECEIVER = range(4)


class Window(NamedTuple):
    """Says that `grid[start:stop]`, positions of an operand, are the result's from `at` on.

    The grid is the whole axis, so that windows can overlap, unless the stretch has a step.
    """

    grid: range
    start: int
    stop: int
    at: int
    extent: int  # of the result's axis
    cuts: Cuts  # of the result's axis


def group_axes(cuts: Cuts) -> tuple[tuple[str, int], ...]:
    """The mesh axes of these cuts with their sizes, in the order that numbers a group's ranks."""
    return tuple(sorted((cut.axis, cut.size) for cut in cuts))


@lru_cache(maxsize=1024)
def segments(extent: int, cuts: Cuts, window: Window) -> np.ndarray:
    """A window of an axis with `cuts`, in rows of grid positions with one sender and receiver.

    Along mesh axes that cut only the result, a rank asks the owner that has its own coordinate.
    """
    grid, shift = window.grid, window.start - window.at
    edges, senders = owners_along(extent, cuts)
    if grid.step < 0:
        edges, senders = edges[::-1] - 1, {axis: own[::-1] for axis, own in senders.items()}
    edges = -((grid.start - edges) // grid.step)
    wanted, receivers = owners_along(window.extent, window.cuts)
    both = np.unique(np.clip(np.r_[edges, wanted + shift], window.start, window.stop))
    starts = both[:-1]
    source = np.searchsorted(edges, starts, "right") - 1
    target = np.searchsorted(wanted + shift, starts, "right") - 1
    sender = receiver = np.zeros_like(starts)
    for axis, size in group_axes(window.cuts):
        place = receivers[axis][target]
        receiver = receiver * size + place
        sender = sender * size + (senders[axis][source] if axis in senders else place)
    return np.stack([starts, both[1:], sender, receiver], axis=1)


def travelling(extent: int, cuts: Cuts, windows: Sequence[Window]) -> np.ndarray:
    """The segments that change owner, by receiver, sender and position. Overlaps go once."""
    rows = np.concatenate([segments(extent, cuts, window) for window in windows])
    rows = rows[rows[:, SENDER] != rows[:, RECEIVER]]
    rows = rows[np.lexsort((rows[:, START], rows[:, SENDER], rows[:, RECEIVER]))]
    if len(windows) == 1 or len(rows) < 2:
        return np.asarray(rows)
    pair = np.cumsum(np.r_[0, np.diff(rows[:, SENDER:], axis=0).any(1)]) * (extent + 1)
    reach = np.maximum.accumulate(rows[:, STOP] + pair) - pair
    opens = np.r_[True, rows[1:, START] + pair[1:] >= reach[:-1] + pair[:-1]]
    merged: np.ndarray = rows[opens]
    merged[:, STOP] = reach[np.r_[opens[1:], True]]
    return merged


def most(rows: np.ndarray, column: int) -> int:
    """The most positions that one rank has in these segments, as `SENDER` or as `RECEIVER`."""
    return int(np.bincount(rows[:, column], rows[:, STOP] - rows[:, START]).max(initial=0))


@lru_cache(maxsize=1024)
def traffic(extent: int, cuts: Cuts, windows: tuple[Window, ...]) -> int:
    """The most positions that one rank sends or receives."""
    rows = travelling(extent, cuts, windows)
    return max(most(rows, SENDER), most(rows, RECEIVER))


def row_size(sharding: Sharding, axis: int) -> int:
    """The most elements that a rank has at one position of an axis."""
    return math.prod(n for i, n in enumerate(sharding.largest_shape()) if i != axis)


def windows(
    stretches: Stretches, sources: Sequence[Sharding], target: Sharding
) -> Iterator[tuple[int, Window]]:
    """Each stretch that is not empty, with the number of its operand."""
    axis, at = stretches.axis, 0
    for i, picked in stretches.parts:
        place = at, target.shape[axis], target.cuts[axis]
        if len(picked) > 1 and picked.step != 1:
            yield i, Window(picked, 0, len(picked), *place)
        elif picked:
            whole = range(sources[i].shape[axis])
            yield i, Window(whole, picked.start, picked.start + len(picked), *place)
        at += len(picked)


@dataclass(frozen=True)
class Splice(Communicating):
    """Its operands lie as `sources`, each of which must be `fitted` to the target."""

    sources: tuple[Sharding, ...] = field(repr=False)
    picks: Stretches

    @staticmethod
    def of(sources: Sequence[Sharding], stretches: Stretches, target: Sharding) -> "Splice":
        axes = tuple(axis for axis, _ in group_axes(target.cuts[stretches.axis]))
        source = sources[0]._replace(mesh=target.mesh)
        return Splice(source, target, "sendrecv", axes, tuple(sources), stretches)

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        return [(self.target.shape, inputs[0].dtype)]

    @property
    def size(self) -> int:
        """The elements that one rank sends or receives, at most."""
        axis = self.picks.axis
        return row_size(self.target, axis) * sum(
            traffic(self.sources[i].shape[axis], self.sources[i].cuts[axis], (window,))
            for i, window in windows(self.picks, self.sources, self.target)
        )

    def nbytes(self, dtype: DType) -> int:
        return self.size * dtype.itemsize


def fitted(source: Sharding, target: Sharding, axis: int) -> Sharding:
    """How an operand must lie for a splice along `axis`: as the target does on the other axes,
    and along it cut over no mesh axis that the target is not."""
    cuts, allowed = source.cuts[axis], {cut.axis for cut in target.cuts[axis]}
    kept = next((i for i, cut in enumerate(cuts) if cut.axis not in allowed), len(cuts))
    return target._replace(shape=source.shape).with_cuts(axis, cuts[:kept])
