"""A rank's share of an attention over a cut sequence, and how it packs and unpacks that.

Every rank's share has the same shape, with padding where the cuts are uneven.
"""

import math
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from fuser_dist import ops
from fuser_dist.ir.dtypes import DType
from fuser_dist.ir.factors import Shape
from fuser_dist.lowering.spmd.packing import Deal, deal
from fuser_dist.mesh.sharding import Sharding
from fuser_dist.ops.arguments import replaced
from fuser_dist.ops.pointwise import widened
from fuser_dist.ops.slicing import narrow, pad_axis
from fuser_dist.ops.tensor_view import TensorView

TILE = 128  # rows. Kernels skip whole tiles, so a stripe keeps this many neighbours together.
TILES_TO_PAD = 8  # with this many in a stripe, padding it to whole tiles costs little


class Travel(Enum):
    STAY = "stay"  # a rank works on the rows that it owns
    WHOLE = "whole"  # every rank has all rows already
    GATHER = "gather"  # every rank gets all rows
    DEAL = "deal"  # a rank gets a group of the heads, and a stripe of each rank's rows


def _padded(x: TensorView, shape: Sequence[int], value: float = 0) -> TensorView:
    for axis, extent in enumerate(shape):
        x = pad_axis(x, axis, 0, extent - x.shape[axis], value)
    return x


def _trimmed(x: TensorView, shape: Sequence[int]) -> TensorView:
    for axis, extent in enumerate(shape):
        x = narrow(x, axis, 0, extent)
    return x


class Side(NamedTuple):
    """The queries or the keys: [batch, heads, rows, any], which start and end lying as `source`.

    The `ranks` that share the sequence are numbered as [groups, stripes, copies]. Each rank's rows
    are [chunks, rounds, stripes, block], so a chunk and a stripe hold some of every part of the
    sequence. That makes them even under any mask, and has all ranks send at once.
    """

    source: Sharding
    keys: Sharding  # the keys' source, which says how the heads are grouped
    travel: Travel
    ranks: int
    groups: int = 1
    stripes: int = 1
    chunks: int = 1

    def like(self, shape: Shape) -> Sharding:
        """Of another tensor with these rows."""
        return self.source._replace(shape=shape)

    @property
    def batch(self) -> int:
        return self.source.largest_shape()[0]

    @property
    def heads(self) -> int:
        return self.source.largest_shape()[1] // self.groups

    @property
    def moves(self) -> bool:
        return self.travel in (Travel.GATHER, Travel.DEAL)

    @property
    def is_dealt_once(self) -> bool:
        """Whether a share is no larger than the shard that it is traded for."""
        return self.travel is Travel.DEAL and self.groups * self.stripes == self.ranks

    @property
    def senders(self) -> int:
        """How many ranks' rows a share has."""
        return self.ranks if self.moves else 1

    @property
    def piece(self) -> int:
        """The rows of one rank that are in one chunk and stripe."""
        rows = -(-self.source.largest_shape()[2] // (self.chunks * self.stripes))
        pads = self.stripes * self.chunks > 1 and rows >= TILES_TO_PAD * TILE
        return rows + -rows % TILE * pads

    @property
    def rows(self) -> int:
        return self.senders * self.piece

    @property
    def _grid(self) -> Shape:
        block = TILE if self.stripes > 1 and not self.piece % TILE else self.piece
        return self.chunks, self.piece // block, self.stripes, block

    @property
    def is_padded(self) -> bool:
        owners = 1 if self.travel is Travel.WHOLE else self.ranks
        return owners * math.prod(self._grid) != self.source.shape[2]

    @property
    def is_in_order(self) -> bool:
        """Whether a share has all rows in order, and any padding after them."""
        if self.travel is Travel.STAY or self.chunks * self.stripes > 1:
            return False
        return not self.moves or self._deal.slots is None

    @property
    def _deal(self) -> Deal:
        return deal(self.source.shape[2], (), self.source.cuts[2], {})

    def _place(self, rank: int) -> tuple[int, int]:
        """The rank's group and stripe."""
        at, number = self.source.coordinates(rank), 0
        for cut in self.source.cuts[2]:
            number = number * cut.size + at[cut.axis]
        return number * self.groups // self.ranks, number % self.stripes

    def _head_grids(self, rank: int) -> tuple[Shape, Shape]:
        """[key heads, heads of each], as the rank has them and at most."""
        own, most = self.keys.local_shape(rank)[1], self.keys.largest_shape()[1]
        heads = self.source.local_shape(rank)[1]
        return (own, heads // max(own, 1)), (most, self.source.largest_shape()[1] // most)

    def _with_all_heads(self, x: TensorView, rank: int, value: float = 0) -> TensorView:
        own, most = self._head_grids(rank)
        if own == most:
            return x
        batch, rest = x.shape[0], x.shape[2:]
        x = _padded(ops.reshape(x, (batch, *own, *rest)), (batch, *most), value)
        return ops.reshape(x, (batch, math.prod(most), *rest))

    def _chunk(self, x: TensorView, axis: int, chunk: int, value: float = 0) -> TensorView:
        """Of one rank's rows, with all its stripes."""
        length = self.piece * self.stripes
        x = pad_axis(x, axis, 0, self.chunks * length - x.shape[axis], value)
        return narrow(x, axis, chunk * length, (chunk + 1) * length)

    def pack(self, chunk: int, value: float, rank: int, *tensors: TensorView) -> TensorView:
        """A chunk, padded with `value`. What moves is [receivers, rows, batch, heads, any]."""
        x = ops.concat(tensors, 3)
        x = self._with_all_heads(_padded(x, [self.batch], value), rank, value)
        x, last = self._chunk(x, 2, chunk, value), x.shape[3]
        if not self.moves:
            return x
        x = ops.reshape(x, (self.batch, self.groups, self.heads, *self._grid[1:], last))
        x = ops.permute_dims(x, (1, 4, 3, 5, 0, 2, 6))
        each = (self.piece, self.batch, self.heads, last)
        receivers = self.ranks if self.travel is Travel.DEAL else 1
        kinds = self.groups * self.stripes
        x = ops.broadcast_to(ops.reshape(x, (kinds, 1, *each)), (kinds, receivers // kinds, *each))
        return ops.reshape(x, (receivers, *each))

    def unpack(self, rank: int, *chunks: TensorView) -> TensorView:
        """Undoes `pack`. What comes back from the copies of a head is summed."""
        x = ops.concat([self._returned(own) if self.moves else own for own in chunks], 2)
        (own, most), rest = self._head_grids(rank), x.shape[2:]
        if own != most:
            x = _trimmed(ops.reshape(x, (self.batch, *most, *rest)), (self.batch, *own))
            x = ops.reshape(x, (self.batch, math.prod(own), *rest))
        return _trimmed(x, self.source.local_shape(rank)[:3])

    def _returned(self, x: TensorView) -> TensorView:
        kinds, last = self.groups * self.stripes, x.shape[4]
        if x.shape[0] > kinds:
            x = ops.astype(ops.sum(widened(ops.reshape(x, (kinds, -1, *x.shape[1:]))), 1), x.dtype)
        _, rounds, stripes, block = self._grid
        x = ops.reshape(x, (self.groups, stripes, rounds, block, self.batch, self.heads, last))
        x = ops.permute_dims(x, (4, 0, 5, 2, 1, 3, 6))
        return ops.reshape(x, (self.batch, self.groups * self.heads, -1, last))

    def joined(self, rank: int, *chunks: TensorView) -> TensorView:
        """What a side without chunks and stripes gets, from the chunks that another one got."""
        shape = (self.batch, self.heads, self.senders, -1, chunks[0].shape[3])
        x = ops.concat([ops.reshape(own, shape) for own in chunks], 3)
        return ops.reshape(narrow(x, 3, 0, self.piece), (*shape[:2], self.rows, shape[4]))

    def pick_rows(self, x: TensorView, axis: int, chunk: int, rank: int) -> TensorView:
        """Those of a share, from all rows of `x` if they move, and else from the rank's own."""
        if not self.moves:
            return self._chunk(x, axis, chunk)
        x, before, after = self._deal.pack(x, axis), x.shape[:axis], x.shape[axis + 1 :]
        if self.chunks * self.stripes == 1:
            return x
        x = self._chunk(ops.reshape(x, (*before, self.ranks, -1, *after)), axis + 1, chunk)
        x, stripe = ops.reshape(x, (*before, -1, *self._grid[2:], *after)), self._place(rank)[1]
        return ops.reshape(narrow(x, axis + 1, stripe, stripe + 1), (*before, self.rows, *after))

    def pick_heads(self, x: TensorView, rank: int) -> TensorView:
        group = self._place(rank)[0]
        return narrow(
            self._with_all_heads(x, rank), 1, group * self.heads, (group + 1) * self.heads
        )


class Shares(NamedTuple):
    """How the ranks along the mesh `axes` share one attention."""

    queries: Side
    keys: Side
    axes: tuple[str, ...]
    chunks_backward: bool = True  # if not, backward is a single call

    def unchunked(self) -> "Shares":
        return Shares(self.queries._replace(chunks=1), self.keys._replace(chunks=1), self.axes)

    def shape_of(self, side: Side, last: int) -> Shape:
        return side.batch, side.heads, side.rows, last

    def leaf_source(self, shape: Shape) -> Sharding:
        """How an operand that broadcasts to the scores must lie. A rank picks from all rows of it
        those that come to it."""
        sides = self.queries, self.keys
        rows = [own.source.cuts[2] if own.travel is Travel.STAY else () for own in sides]
        cuts = zip(shape, (*self.queries.source.cuts[:2], *rows, ()), strict=False)
        return Sharding(self.queries.source.mesh, shape, tuple(own * (n > 1) for n, own in cuts))

    def leaf_shape(self, shape: Shape) -> Shape:
        scores = self.shape_of(self.queries, self.keys.rows)
        return (*(own if n > 1 else 1 for n, own in zip(shape, scores, strict=False)), *shape[4:])

    def pick(self, shape: Shape, chunks: tuple[int, int], rank: int, x: TensorView) -> TensorView:
        """What one call reads of a leaf of that global `shape`."""
        if not x.size:
            return ops.zeros(self.leaf_shape(shape), x.dtype)
        x = _padded(x, [self.queries.batch]) if shape[0] > 1 else x
        x = self.queries.pick_heads(x, rank) if shape[1] > 1 else x
        for axis, side, chunk in zip((2, 3), (self.queries, self.keys), chunks, strict=True):
            x = side.pick_rows(x, axis, chunk, rank) if shape[axis] > 1 else x
        return x


def arrived(start: int, stop: int, rank: int, x: TensorView) -> TensorView:
    """Some columns of [1, rows, batch, heads, any], as attention takes them."""
    return ops.permute_dims(ops.reshape(x, x.shape[1:]), (1, 2, 0, 3))[..., start:stop]


def leaving(rank: int, x: TensorView) -> TensorView:
    return ops.permute_dims(x, (2, 0, 1, 3))[None]


def summed(rank: int, *terms: TensorView) -> TensorView:
    return ops.astype(sum(map(widened, terms[1:]), widened(terms[0])), terms[0].dtype)


def highest(rank: int, *log_totals: TensorView) -> TensorView:
    """The number that partial softmaxes are brought to."""
    top = log_totals[0][..., :1]
    for own in log_totals[1:]:
        top = ops.maximum(top, own[..., :1])
    return top


def weighed(rank: int, top: TensorView, *partials: TensorView) -> TensorView:
    """Of pairs of a result and its log: their sum at `top`, with the total as a last column."""
    top, sums = ops.where(top == -math.inf, 0, top), []
    for result, log in zip(partials[::2], partials[1::2], strict=True):
        weight = ops.exp(log[..., :1] - top + (log[..., 1:] if log.shape[3] > 1 else 0))
        sums.append((widened(result) * weight, weight))
    return ops.concat([sum(own[1:], own[0]) for own in zip(*sums, strict=True)], 3)


def normalized(dtype: DType, rank: int, sums: TensorView) -> TensorView:
    total = sums[..., -1:]
    return ops.astype(sums[..., :-1] * (1 / ops.where(total == 0, 1, total)), dtype)


def logarithm(terms: int, rank: int, top: TensorView, sums: TensorView) -> TensorView:
    total = sums[..., -1:]
    rest = ops.log(ops.where(total == 0, 1, total))
    return ops.concat([top, rest], 3) if terms > 1 else top + rest


def with_last(shape: Shape, last: int) -> Shape:
    return replaced(shape, 3, last)
