"""Local ops that bring a shard into the shape in which it travels, and back."""

import itertools
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fuser_dist import ops
from fuser_dist.mesh.cuts import Cuts, count_before, owned_blocks, positions
from fuser_dist.ops.arguments import replaced
from fuser_dist.ops.creation import table
from fuser_dist.ops.indexing import gather
from fuser_dist.ops.slicing import narrow, pad_axis, pick_range
from fuser_dist.ops.tensor_view import TensorView

_MOST_SLICED = 16  # runs. More go through a table of positions.


def select(x: TensorView, axis: int, blocks: np.ndarray) -> TensorView:
    """The (start, stop) stretches of an axis, one after the other."""
    if not len(blocks):
        return ops.zeros(replaced(x.shape, axis, 0), x.dtype)
    if np.array_equal(blocks[1:, 0], blocks[:-1, 1]):
        return narrow(x, axis, int(blocks[0, 0]), int(blocks[-1, 1]))
    return take(x, axis, positions(blocks))


def take(x: TensorView, axis: int, picks: np.ndarray) -> TensorView:
    """The given positions of an axis, and zeros for -1."""
    return gather(x, table(picks, axis, x.ndim), axis)


def pick(tensors: Sequence[TensorView], axis: int, runs: np.ndarray) -> TensorView:
    """Runs of positions, end to end. A row is a tensor's number, a start, a count and a step."""
    if len(runs) <= _MOST_SLICED:
        parts = [
            pick_range(tensors[i], axis, range(first, first + count * step, step))
            for i, first, count, step in runs.tolist()
        ]
        return ops.concat(parts, axis)
    used, which = np.unique(runs[:, 0], return_inverse=True)
    starts = np.cumsum([0, *(tensors[i].shape[axis] for i in used)])
    _, firsts, counts, steps = runs.T
    within = positions(np.stack([0 * counts, counts], axis=1))
    picks = np.repeat(starts[which] + firsts, counts) + within * np.repeat(steps, counts)
    return take(ops.concat([tensors[i] for i in used], axis), axis, picks)


class Deal(NamedTuple):
    """How one axis of a shard is shared out among a group, each part padded to `width`.

    `slots` has each slot's position in the shard, or -1. It is None if the parts lie in order
    and only the end is padding.
    """

    extent: int
    ranks: int
    width: int
    slots: np.ndarray | None

    def pack(self, x: TensorView, axis: int) -> TensorView:
        if self.slots is None:
            return pad_axis(x, axis, 0, self.ranks * self.width - self.extent)
        return take(x, axis, self.slots)

    def unpack(self, x: TensorView, axis: int) -> TensorView:
        if self.slots is None:
            return narrow(x, axis, 0, self.extent)
        return take(x, axis, np.argsort(self.slots)[len(self.slots) - self.extent :])


def deal(extent: int, coarse: Cuts, fine: Cuts, coordinates: Mapping[str, int]) -> Deal:
    """From a rank's shard under `coarse` to the shards under `fine`, which continues it."""
    return _deal(extent, coarse, fine, tuple((cut.axis, coordinates[cut.axis]) for cut in coarse))


@lru_cache(maxsize=256)
def _deal(extent: int, coarse: Cuts, fine: Cuts, fixed: tuple[tuple[str, int], ...]) -> Deal:
    whole, added = owned_blocks(extent, coarse, dict(fixed)), fine[len(coarse) :]
    parts = []
    for place in itertools.product(*(range(cut.size) for cut in added)):
        at = dict(fixed) | {cut.axis: i for cut, i in zip(added, place, strict=True)}
        parts.append(count_before(whole, owned_blocks(extent, fine, at)))
    sizes = [int(np.diff(part).sum()) for part in parts]
    width = max(sizes)
    in_order = all(
        not size or (part[0, 0], part[-1, 1]) == (i * width, i * width + size)
        for i, (part, size) in enumerate(zip(parts, sizes, strict=True))
    )
    if in_order:
        return Deal(sum(sizes), len(parts), width, None)
    slots = np.full((len(parts), width), -1)
    for row, part, size in zip(slots, parts, sizes, strict=True):
        row[:size] = positions(part)
    return Deal(sum(sizes), len(parts), width, slots.ravel())
