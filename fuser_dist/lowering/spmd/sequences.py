"""Attention over a cut sequence: each rank does its share, and neither scores nor masks travel.

Mostly the ranks trade the cut of the sequence for whole heads, and for stripes of the queries if
the heads do not go round. That is even under any mask. Queries and keys come in chunks, so all but
the first travel behind the compute. A few queries go to the keys instead.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from fuser_dist import ops
from fuser_dist.ir.dtypes import INT32, DType
from fuser_dist.ir.factors import Factor, Rule, Shape, dims
from fuser_dist.ir.nodes import Kind, Node, Op, Shard, Tensor, Type
from fuser_dist.lowering.spmd import shares as local
from fuser_dist.lowering.spmd.mover import Mover
from fuser_dist.lowering.spmd.shares import Shares, Side, Travel, with_last
from fuser_dist.mesh.cuts import Cuts, plain_cut
from fuser_dist.mesh.sharding import Sharding
from fuser_dist.ops.arguments import replaced
from fuser_dist.ops.attention_blocks import Parts
from fuser_dist.ops.attention_op import Attention
from fuser_dist.ops.creation import Iota
from fuser_dist.ops.tensor_view import TensorView

_NO_WEIGHT = 1e30  # as the log of a padded query's total, it makes all its weights 0
_LAST = 2**31 - 1  # as the position of a padded key, it hides it


@dataclass(frozen=True)
class OnEachRank(Op):
    """Each rank applies `function(rank, *its parts)`, and so makes its part of `target`."""

    fills_empty = True
    function: Callable[..., TensorView] = field(repr=False)
    target: Sharding = field(repr=False)
    dtype: DType = field(repr=False)

    @property
    def name(self) -> str:
        return str(getattr(self.function, "func", self.function).__name__).strip("_")

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        return [(self.target.shape, self.dtype)]

    def rule(self, *shapes: Shape) -> Rule:
        """No axis follows another."""
        every = (*shapes, self.target.shape)
        extents: dict[Factor, int] = {
            (i, axis): extent for i, shape in enumerate(every) for axis, extent in enumerate(shape)
        }
        axes = [dims(*((i, axis) for axis in range(len(own)))) for i, own in enumerate(every)]
        return Rule(tuple(axes[:-1]), (axes[-1],), extents, frozenset(extents))

    def local(self, shard: Shard, *inputs: Tensor) -> Sequence[Tensor]:
        if 0 in shard.shape:
            return [ops.zeros(shard.shape, self.dtype).tensor]
        return [self.function(shard.rank, *map(TensorView, inputs)).tensor]


@dataclass(frozen=True)
class Relabel(OnEachRank):
    kind = Kind.VIEW


def _chain(cuts: Cuts, extent: int) -> Cuts:
    """Plain cuts over the same mesh axes."""
    return tuple(plain_cut(cut.axis, cut.size, extent) for cut in cuts)


def _stacked(sharding: Sharding, shape: Shape, axis: int, cuts: Cuts) -> Sharding:
    """With `shape[axis]` for each rank along the mesh axes of `cuts`."""
    shape = replaced(shape, axis, shape[axis] * math.prod(cut.size for cut in cuts))
    return sharding._replace(shape=shape).with_cuts(axis, _chain(cuts, shape[axis]))


def at_work(shares: Shares, shape: Shape) -> Sharding:
    """The ranks' shares, each of `shape`, stacked along the batch."""
    queries, keys = shares.queries.source, shares.keys.source
    cuts = (*(queries.cuts[2] or keys.cuts[2]), *queries.cuts[0], *queries.cuts[1])
    return _stacked(Sharding.replicated(queries.mesh, shape), shape, 0, cuts)


def on_the_wire(shares: Shares, side: Side, last: int) -> tuple[Sharding, Sharding]:
    """One chunk of a side that moves, before and after."""
    queries, cuts = shares.queries.source, side.source.cuts[2]
    shape = (
        side.ranks if side.travel is Travel.DEAL else 1,
        side.rows,
        side.batch,
        side.heads,
        last,
    )
    whole = Sharding.replicated(queries.mesh, shape)
    whole = _stacked(whole, shape, 2, (*queries.cuts[0], *queries.cuts[1]))
    after = whole.with_cuts(0, _chain(cuts, side.ranks)) if side.travel is Travel.DEAL else whole
    return whole.with_cuts(1, _chain(cuts, side.rows)), after


def _positions(hides_padding: bool, ordered: bool, rank: int, counts: TensorView) -> TensorView:
    """From counts that start at 1, and are 0 for padding."""
    positions = counts - 1 if ordered else counts * 0
    return ops.astype(ops.where(counts > 0, positions, _LAST * hides_padding), INT32)


class Sent(NamedTuple):
    """What backward takes over from forward."""

    shares: Shares
    chunks: dict[tuple[str, int], Tensor]  # of q, k and v, where it is as cheap to save those


class SharedAttention:
    """Emits one attention, forward or backward, as a call for each pair of chunks."""

    def __init__(self, mover: Mover, sent: Sent, node: Node, inputs: Sequence[Tensor]) -> None:
        assert isinstance(node.op, Attention)
        shares, self.kept = sent
        if node.op.is_backward and not shares.chunks_backward:
            shares = shares.unchunked()
        self.mover, self.shares, self.node = mover, shares, node
        self.queries, self.keys = shares.queries, shares.keys
        self.op, self.parts = node.op, node.op.parts(inputs)
        self.picks: dict[object, Tensor] = {}

    def _apply(
        self,
        function: Callable[..., TensorView],
        target: Sharding,
        *inputs: Tensor,
        dtype: DType | None = None,
        kind: type[OnEachRank] = OnEachRank,
    ) -> Tensor:
        return self.mover.apply(kind(function, target, dtype or inputs[0].dtype), target, *inputs)

    def _move(self, tensor: Tensor, target: Sharding) -> Tensor:
        return self.mover.move(tensor, target, "attention")

    def _at_work(self, side: Side, last: int) -> Sharding:
        return at_work(self.shares, self.shares.shape_of(side, last))

    def _sent(self, side: Side, chunk: int, *tensors: Tensor, padding: float = 0) -> list[Tensor]:
        """A chunk of some operands, as a call takes them. They travel side by side."""
        if len(distinct := list(dict.fromkeys(tensors))) < len(tensors):
            sent = self._sent(side, chunk, *distinct, padding=padding)
            return [sent[distinct.index(own)] for own in tensors]
        moved = [self._move(own, side.like(own.shape)) for own in tensors]
        pack, lasts = partial(side.pack, chunk, padding), [own.shape[3] for own in tensors]
        if not side.moves:
            return [self._apply(pack, self._at_work(side, own.shape[3]), own) for own in moved]
        before, after = on_the_wire(self.shares, side, sum(lasts))
        wire = self._move(self._apply(pack, before, *moved), after)
        edges = itertools.pairwise(itertools.accumulate(lasts, initial=0))
        return [
            self._apply(
                partial(local.arrived, a, b), self._at_work(side, b - a), wire, kind=Relabel
            )
            for a, b in edges
        ]

    def _sent_back(self, side: Side, made: Tensor) -> Tensor:
        if not side.moves:
            return made
        before, after = on_the_wire(self.shares, side, made.shape[3])
        if side.travel is Travel.GATHER:
            after = after.with_pending(tuple(sorted(self.shares.axes)))
        return self._move(self._apply(local.leaving, after, made), before)

    def _unpacked(self, side: Side, chunks: Sequence[Tensor], combine: str = "sum") -> Tensor:
        """Ranks that worked on the same rows and kept their results leave these pending."""
        source = side.like(with_last(side.source.shape, chunks[0].shape[-1]))
        pending = {*self.shares.axes, *self.queries.source.cut_axes} - set(source.cut_axes)
        target = source._replace(combine=combine).with_pending(tuple(sorted(pending)))
        return self._apply(side.unpack, target, *chunks)

    def _leaf(self, leaf: Tensor, i: int, j: int) -> Tensor:
        chunks = (i * (leaf.shape[2] > 1), j * (leaf.shape[3] > 1))
        if (leaf, chunks) not in self.picks:
            source, shape = self.shares.leaf_source(leaf.shape), self.shares.leaf_shape(leaf.shape)
            # One that the whole batch shares counts as replicated, though each rank has its own.
            target = Sharding.replicated(source.mesh, shape)
            target = at_work(self.shares, shape) if leaf.shape[0] > 1 else target
            pick = partial(self.shares.pick, leaf.shape, chunks)
            whole = self.mover.obtain(leaf, source, "attention")
            self.picks[leaf, chunks] = self._apply(pick, target, whole)
        return self.picks[leaf, chunks]

    def _position(self, axis: int, i: int, j: int) -> Tensor:
        side, key = (self.queries, (axis, i)) if axis == 2 else (self.keys, (axis, j))
        if key not in self.picks:
            shape = replaced((1,) * 4, axis, max(side.source.shape[2], 1))
            whole = Sharding.replicated(side.source.mesh, shape)
            counts = self.mover.apply(Iota(shape, replaced((0,) * 4, axis, 1), 1), whole)
            counts = self._leaf(counts, i, j)
            function = partial(_positions, axis == 3, self.op.causal)
            self.picks[key] = self._apply(function, counts.placed, counts, dtype=INT32)
        return self.picks[key]

    def _call(self, i: int, j: int, rows: Sequence[Tensor], kv: Sequence[Tensor]) -> list[Tensor]:
        """`rows` are the queries, and what backward takes of forward."""
        p, op, queries, keys = self.parts, self.op, self.queries, self.keys
        scalars = [
            own if isinstance(own, float) else self._move(own, own.placed.with_pending(()))
            for own in (p.scale, p.softcap, p.dropout_p, *p.noise[:2])
        ]
        noise = (*scalars[3:], *(self._leaf(own, i, j) for own in p.noise[2:]))
        leaves = tuple(self._leaf(own, i, j) for own in p.leaves)
        parts = Parts(
            rows[0], kv[0], kv[1], scalars[0], scalars[1], scalars[2], noise, leaves, *rows[1:]
        )
        is_simple = queries.is_in_order and keys.is_in_order and p.q.shape[2] <= p.k.shape[2]
        if not is_simple if op.causal else keys.is_padded:
            op, parts = op.at_positions(parts, self._position(2, i, j), self._position(3, i, j))
        op = replace(op, portable=True) if p.noise else op
        types = op.infer(*parts.operands())
        shardings = [rows[0].placed._replace(shape=shape) for shape, _ in types]
        return list(self.mover.emit(op, *parts.operands(), shardings=shardings))

    def _operands(self, side: Side, chunk: int, names: str) -> list[Tensor]:
        """A chunk of q, or of k and v. Backward does not send again what forward has kept."""
        if not self.op.is_backward or (names[0], 0) not in self.kept:
            sent = self._sent(side, chunk, *(getattr(self.parts, name) for name in names))
            if side.is_dealt_once and not self.op.is_backward:
                self.kept.update(
                    {(name, chunk): own for name, own in zip(names, sent, strict=True)}
                )
            return sent
        found = []
        for name in names:
            chunks = [tensor for (own, _), tensor in self.kept.items() if own == name]
            if len(chunks) > side.chunks:
                target = self._at_work(side, chunks[0].shape[3])
                chunks = [self._apply(side.joined, target, *chunks)]
            found.append(chunks[chunk])
        return found

    def _rows(self, i: int) -> list[Tensor]:
        """A chunk of the queries, and of what backward takes beside them.

        Those travel apart, so that the others need not wait for the cotangent.
        """
        p, rows = self.parts, self._operands(self.queries, i, "q")
        late = [(p.result, 0), (p.log_total, _NO_WEIGHT), (p.cotangent, 0)]
        for tensor, padding in late if self.op.is_backward else ():
            rows += self._sent(self.queries, i, tensor, padding=padding)
        return rows

    def _calls(self) -> Iterator[tuple[int, int, list[Tensor]]]:
        """Row by row. The operands of each start to travel before the call ahead of it."""
        pairs = list(itertools.product(range(self.queries.chunks), range(self.keys.chunks)))
        rows, kv = dict[int, list[Tensor]](), dict[int, list[Tensor]]()
        for number, (i, j) in enumerate(pairs):
            for row, column in pairs[number : number + 2]:
                if row not in rows:
                    rows[row] = self._rows(row)
                if column not in kv:
                    kv[column] = self._operands(self.keys, column, "kv")
            yield i, j, self._call(i, j, rows[i], kv[j])

    def results(self) -> Sequence[Tensor]:
        return self._backward() if self.op.is_backward else self._forward()

    def _forward(self) -> Sequence[Tensor]:
        chunks, calls = [], []
        for _, j, call in self._calls():
            if self.queries.travel is Travel.WHOLE:
                return self._combined(call)
            calls.append(call)
            if j == self.keys.chunks - 1:
                made, calls = self._merged(calls) if j else call, []
                chunks.append([self._sent_back(self.queries, tensor) for tensor in made])
        return [self._unpacked(self.queries, own) for own in zip(*chunks, strict=True)]

    def _sums(self, top: Tensor, calls: Sequence[Sequence[Tensor]]) -> Tensor:
        target = top.placed._replace(shape=with_last(top.shape, self.parts.v.shape[3] + 1))
        return self._apply(local.weighed, target, top, *(own for call in calls for own in call))

    def _finished(self, top: Tensor, sums: Tensor) -> list[Tensor]:
        (result, log_total), lying = self.node.outputs, sums.placed
        normalized = partial(local.normalized, result.dtype)
        logarithm = partial(local.logarithm, log_total.shape[3])
        targets = [
            lying._replace(shape=with_last(lying.shape, t.shape[3])) for t in (result, log_total)
        ]
        return [
            self._apply(normalized, targets[0], sums, dtype=result.dtype),
            self._apply(logarithm, targets[1], top, sums),
        ]

    def _merged(self, calls: Sequence[Sequence[Tensor]]) -> list[Tensor]:
        """The softmax over all chunks of keys."""
        top = self._apply(local.highest, self._at_work(self.queries, 1), *(own[1] for own in calls))
        return self._finished(top, self._sums(top, calls))

    def _combined(self, call: Sequence[Tensor]) -> list[Tensor]:
        """The softmax over all ranks' keys."""
        top = self._apply(local.highest, self._at_work(self.queries, 1), call[1])
        top = self._unpacked(self.queries, [top], "max")
        top = self._move(top, top.placed.with_pending(()))
        sums = self._unpacked(
            self.queries, [self._sums(self._sent(self.queries, 0, top)[0], [call])]
        )
        return self._finished(top, self._move(sums, sums.placed.with_pending(())))

    def _backward(self) -> Sequence[Tensor]:
        """Each chunk of a gradient leaves once it has its last term."""
        sides = self.queries, self.keys, self.keys
        terms: dict[tuple[int, int], list[Tensor]] = defaultdict(list)
        chunks: list[list[Tensor]] = [[], [], []]
        for i, j, call in self._calls():
            for which, (side, term) in enumerate(zip(sides, call, strict=True)):
                (own := terms[which, j if which else i]).append(term)
                if len(own) == (self.queries if which else self.keys).chunks:
                    total = self._apply(local.summed, term.placed, *own) if own[1:] else term
                    chunks[which].append(self._sent_back(side, total))
        return list(map(self._unpacked, sides, chunks))
