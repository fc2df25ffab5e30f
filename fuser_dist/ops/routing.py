"""`Routing`: which rows each rank's experts get, and the ways there and back.

Tokens are cut into *blocks*, one for each group of ranks that has all experts between them. The
experts are cut into *homes*, one for each rank of such a group. Routed rows lie as
[blocks, homes, rows, ...], sorted by expert, so each rank sorts only its own block's ids. There is
room for the worst case, and nothing waits for a count.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from fuser_dist.ir.dtypes import INT32, INT64, UINT8, DType
from fuser_dist.ir.factors import Rule, Shape, dims
from fuser_dist.ir.library import LibraryOp
from fuser_dist.ir.nodes import Node, Op, Shard, Tensor, Type
from fuser_dist.ir.target import Rates, current_rates
from fuser_dist.mesh.device_mesh import DeviceMesh
from fuser_dist.ops import reduction
from fuser_dist.ops.creation import iota
from fuser_dist.ops.elementwise import where
from fuser_dist.ops.grouped import GroupedContract
from fuser_dist.ops.indexing import gather
from fuser_dist.ops.placement import reshard
from fuser_dist.ops.pointwise import Copy, astype, stop_gradient, with_gradient
from fuser_dist.ops.shape import reshape
from fuser_dist.ops.slicing import pad, stack
from fuser_dist.ops.sorting import argsort, cumulative_sum
from fuser_dist.ops.tensor_view import TensorView, apply


@dataclass(frozen=True)
class RoutedContract(LibraryOp):
    """A grouped product for each block "b" and home "h". The blocks share their home's weights."""

    each: GroupedContract

    @property
    def _labels(self) -> list[str]:
        own = self.each.a, self.each.b, "e", self.each.result
        return [("h" if labels == "ekn" else "bh") + labels for labels in own]

    def _extents(self, shapes: Sequence[Shape]) -> dict[Any, int]:
        return dict(zip("".join(self._labels[:3]), sum(shapes, ()), strict=True))

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        extents = self._extents([tensor.shape for tensor in inputs])
        dtype = np.dtype(np.float32) if self.each.wide else inputs[0].dtype
        return [(tuple(extents[label] for label in self._labels[3]), dtype)]

    def rule(self, *shapes: Shape) -> Rule:
        *operands, result = self._labels
        return Rule(
            tuple(dims(*labels) for labels in operands),
            (dims(*result),),
            self._extents(shapes),
            whole=frozenset("te"),
            combined=frozenset("bkn") - frozenset(result),
            priority=(2, 1, 0),
        )

    def in_float32(self) -> Op:
        return RoutedContract(replace(self.each, wide=True))

    @property
    def is_weight_gradient(self) -> bool:
        return self.each.is_weight_gradient

    def arithmetic_seconds(self, shapes: Sequence[Shape], dtype: DType, rates: Rates) -> float:
        """As if every row were routed, which bounds it."""
        own = [
            shape[len(labels) - len(labels.lstrip("bh")) :]
            for shape, labels in zip(shapes, self._labels, strict=False)
        ]
        return math.prod(shapes[2][:2]) * self.each.arithmetic_seconds(own, dtype, rates)

    def _each(self, operands: Sequence[Any], multiply: Any, join: Any) -> Any:
        blocks, homes = operands[2].shape[:2]

        def product(block: int, home: int) -> Any:
            pairs = zip(operands, self._labels, strict=False)
            return multiply(*(x[block, home] if own[0] == "b" else x[home] for x, own in pairs))

        parts = [join([product(b, h) for h in range(homes)]) for b in range(blocks)]
        return sum(parts[1:], parts[0]) if self.is_weight_gradient else join(parts)

    def numpy(self, *arrays: np.ndarray) -> Any:
        return self._each(arrays, self.each.numpy, np.stack)

    def local(self, shard: Shard, *inputs: Tensor) -> Sequence[Tensor]:
        """A rank usually has one block and one home, so this is one grouped product."""
        operands = [TensorView(tensor) for tensor in inputs]
        return [self._each(operands, lambda *own: apply(self.each, *own), stack).tensor]

    def gradient(self, cotangents: Sequence[Any], inputs: Any, outputs: Any) -> Sequence[Any]:
        (a, b, ends), each = inputs, self.each

        def towards(labels: str, other: TensorView, own: str) -> TensorView:
            op = RoutedContract(GroupedContract(each.result, own, labels, tf32=each.tf32))
            return apply(op, cotangents[0], other, ends)

        return [towards(each.a, b, each.b), towards(each.b, a, each.a), None]


@dataclass(frozen=True)
class RoutedRows(Copy):
    """Its first operand, of [blocks, homes or 1, length, ...].

    The second is a mask of [blocks, homes, length], which marks the tokens of each home. What a
    home has of the other tokens is zero, or is never used.
    """

    axis: str  # of the mesh, along which the homes lie
    share: float  # of the tokens, that a home expects

    def rule(self, *shapes: Shape) -> Rule:
        own, extents = dims(*range(len(shapes[0]))), dict[Any, int](enumerate(shapes[0]))
        operands, whole = (own, dims(0, "homes", 2)), frozenset(["homes", 2])
        return Rule(operands, (own,), extents | {"homes": shapes[1][1]}, whole=whole)

    def linear_in(self, node: Node) -> tuple[int, ...]:
        return ()

    def gradient(self, cotangents: Sequence[Any], inputs: Any, outputs: Any) -> Sequence[Any]:
        return [cotangents[0], None]


@dataclass(frozen=True)
class Placement:
    """The mesh axes that cut the tokens into blocks, and those that cut the experts into homes."""

    mesh: DeviceMesh | None = None
    of_blocks: tuple[str, ...] = ()
    of_homes: tuple[str, ...] = ()

    def count(self, axes: Sequence[str]) -> int:
        return math.prod(self.mesh.extent(axis) for axis in axes) if self.mesh else 1

    def pinned(self, x: TensorView, by_home: bool) -> TensorView:
        """`x` is [blocks, homes or 1, ...]."""
        spec = self.of_blocks or None, (self.of_homes if by_home else ()) or None
        return reshard(x, (*spec, *[None] * (x.ndim - 2)), self.mesh) if self.mesh else x


class Routing:
    def __init__(self, ids: TensorView, experts: int, placement: Placement) -> None:
        """`ids` is [tokens, k], with -1 for none. A token must not name an expert twice."""
        self.placement, (self.tokens, self.k) = placement, ids.shape
        self.blocks, self.homes = map(placement.count, (placement.of_blocks, placement.of_homes))
        self.own = -(-experts // self.homes)  # experts in each home
        self.length = -(-self.tokens // self.blocks)  # of a block
        self.rows = self.length * min(self.k, self.own)
        pairs = reshape(self.in_blocks(astype(ids, INT32) + 1) - 1, (self.blocks, 1, -1))
        at_home = pairs - astype(iota((1, self.homes, 1), 1), INT32) * self.own
        is_here = (at_home >= 0) & (at_home < self.own)
        self._mask: TensorView | None = None
        if current_rates().peer and len(placement.of_homes) == 1 and self.homes > 1:
            homes = reshape(pairs, (self.blocks, 1, self.length, self.k)) // self.own
            mask = reduction.any(homes == astype(iota((1, self.homes, 1, 1), 1), INT32), -1)
            self._mask = placement.pinned(mask, by_home=False)
        keys = placement.pinned(where(is_here, at_home, self.own), by_home=True)
        order = argsort(astype(keys, UINT8) if self.own < 256 else keys)  # a byte takes one pass
        self.expert_of_row = gather(keys, order[..., : self.rows], 2)
        self.pair_of_row = where(self.expert_of_row < self.own, order[..., : self.rows], -1)
        # Counting the tokens that chose each expert, expert by expert, numbers the sorted rows.
        lead = self.blocks, self.homes
        choices = reshape(keys, (*lead, 1, self.length, self.k))
        chosen = reduction.any(choices == astype(iota((1, 1, self.own, 1, 1), 2), INT32), -1)
        counts = cumulative_sum(reshape(chosen, (*lead, -1)), -1, dtype=INT32)
        ends = reshape(counts, (*lead, self.own, self.length))[..., -1]
        self.ends = placement.pinned(ends, by_home=True)
        # A pair is a token and one of its choices. -1 looks up a zero.
        token = iota((1, 1, pairs.shape[2]), 2) // self.k
        self.row_of_pair = (
            astype(gather(counts, astype(keys, INT64) * self.length + token, 2), INT64) - 1
        )

    def in_blocks(self, x: TensorView) -> TensorView:
        """[tokens, n] as [blocks, 1, length, n], which every home of a block gets whole."""
        x = pad(x, [(0, self.blocks * self.length - self.tokens), (0, 0)])
        x = reshape(x, (self.blocks, 1, self.length, x.shape[1]))
        # The gradient is not pinned, so it is summed straight into the tokens' own cuts.
        return with_gradient(self.placement.pinned(stop_gradient(x), False), [x], lambda g: [g])

    def _routed(self, x: TensorView) -> TensorView:
        """Says which of its tokens need to travel, if peer memory could make use of that."""
        if self._mask is None:
            return x
        op = RoutedRows(self.placement.of_homes[0], 1 - (1 - 1 / self.homes) ** self.k)
        return apply(op, x, self._mask)

    def _by_pair(self, rows: TensorView) -> TensorView:
        """[blocks, homes, length, k, n], with zeros for the pairs of other homes."""
        pairs = gather(rows, self.row_of_pair[..., None], 2)
        return reshape(pairs, (self.blocks, self.homes, self.length, self.k, rows.shape[-1]))

    def dispatch(self, x: TensorView) -> TensorView:
        """[tokens, n] to [all rows, n]. A row has one pair, so no gradient here needs a scatter."""
        blocked = self.in_blocks(x)
        rows = gather(
            self._routed(stop_gradient(blocked)), self.pair_of_row[..., None] // self.k, 2
        )
        rows = with_gradient(rows, [blocked], lambda g: [_summed(self._routed(self._by_pair(g)))])
        return reshape(self.placement.pinned(rows, by_home=True), (-1, x.shape[1]))

    def combine(self, results: TensorView, gates: TensorView) -> TensorView:
        """[all rows, n] to [tokens, n]: each token's results, weighed by its [tokens, k] gates."""
        width, lead = results.shape[1], (self.blocks, self.homes)
        rows = reshape(results, (*lead, self.rows, width))

        def to_rows(g: TensorView) -> list[TensorView]:
            return [gather(reshape(g, (*lead, -1, width)), self.pair_of_row[..., None], 2)]

        pairs = with_gradient(self._by_pair(stop_gradient(rows)), [rows], to_rows)
        is_here = reshape(self.row_of_pair >= 0, (*lead, self.length, self.k))
        weighed = pairs * where(is_here, self.in_blocks(gates), 0)[..., None]
        total = _summed(self._routed(weighed))
        if self._mask is not None:
            pinned = partial(self.placement.pinned, by_home=False)
            total = with_gradient(
                stop_gradient(total), [total], lambda g: [self._routed(pinned(g))]
            )
        return reshape(total, (-1, width))[: self.tokens]

    def _by_home(self, stacked: TensorView) -> TensorView:
        """[experts, ...] as [homes, own, ...]."""
        extra = [(0, self.homes * self.own - stacked.shape[0]), *[(0, 0)] * (stacked.ndim - 1)]
        return reshape(pad(stacked, extra), (self.homes, self.own, *stacked.shape[1:]))

    def for_rows(self, stacked: TensorView) -> TensorView:
        """[all rows, ...]: each row's own of [experts, ...]."""
        rest = stacked.shape[1:]
        index = reshape(self.expert_of_row, (*self.expert_of_row.shape, *[1] * len(rest)))
        return reshape(gather(self._by_home(stacked)[None], index, 2), (-1, *rest))

    def multiply(self, rows: TensorView, stacked: TensorView, tf32: bool = False) -> TensorView:
        """[all rows * m, k] by [experts, k, n]. Rows that nothing was routed to are skipped."""
        x = reshape(rows, (self.blocks, self.homes, -1, rows.shape[1]))
        op = RoutedContract(GroupedContract("tk", "ekn", "tn", tf32=tf32))
        product = apply(op, x, self._by_home(stacked), self.ends * (x.shape[2] // self.rows))
        return reshape(product, (rows.shape[0], stacked.shape[2]))


def _summed(pairs: TensorView) -> TensorView:
    """Over a token's homes and choices. It widens nothing, so the sum travels as activations do."""
    blocks, _, length, _, width = pairs.shape
    return reshape(apply(reduction.Reduce("sum", (1, 3)), pairs), (blocks, 1, length, width))
