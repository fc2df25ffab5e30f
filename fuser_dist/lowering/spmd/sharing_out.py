"""Chooses how ranks share an attention whose sequence is cut, by the time of the slowest."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from fuser_dist.ir.dtypes import HALVES, DType
from fuser_dist.ir.factors import Shape
from fuser_dist.ir.nodes import Tensor
from fuser_dist.ir.target import Rates
from fuser_dist.lowering.spmd.propagate import Placement, extended, place
from fuser_dist.lowering.spmd.routes import route_price
from fuser_dist.lowering.spmd.sequences import on_the_wire
from fuser_dist.lowering.spmd.shares import Shares, Side, Travel
from fuser_dist.mesh.cuts import Cuts, plain_cut
from fuser_dist.mesh.sharding import Sharding
from fuser_dist.ops.attention_op import Attention

_CHUNKS = (1, 2, 4)
_MOST_CHUNKS = 8  # that a user can ask for; the calls are the square of it
_LOSS = 0.02  # of the compute, each time that the chunks double: calls end raggedly
_LOSS_BACKWARD = 0.15  # of cuDNN's time for backward, if generated kernels take its place
_LAUNCHES = 4  # for each call: it finds its tiles, and its results are merged


def choose_shares(
    op: Attention, planned: Placement, inputs: Sequence[Tensor], rates: Rates, chunks: int | None
) -> Shares | None:
    """None if it runs as any other op does. Backward gets the answer of forward."""
    given = [tensor.placed for tensor in inputs]
    if given[1].shape[2] < 2 or not any(own.cuts[2] for own in (*given[:2], planned.operands[0])):
        return None
    if any(own.mesh not in (None, planned.mesh) or own.has_stored for own in given):
        return None
    count = len(inputs) - 3 * op.is_backward
    operands = tuple(
        (own.placed.with_pending(()), own.dtype, bool(own.node and not own.node.inputs))
        for own in inputs[:count]
    )
    forward = replace(op.related(Attention), salt=())
    return Choice(forward, planned.operands[:count], operands, rates).best(chunks)


@dataclass(frozen=True)
class Choice:
    op: Attention
    needs: tuple[Sharding, ...]  # of the operands, if it runs as any other op
    # How each lies, its dtype, and whether any rank can make it.
    operands: tuple[tuple[Sharding, DType, bool], ...]
    rates: Rates

    @lru_cache(maxsize=256)  # noqa: B019
    def best(self, chunks: int | None) -> Shares | None:
        counts = _CHUNKS if chunks is None else (min(max(chunks, 1), _MOST_CHUNKS),)
        q, keys = self.needs[:2]
        stays = self._moving(self.needs) + self._compute(q.largest_shape(), keys.largest_shape(), q)
        prices = {None: stays} | {own: self._price(own) for own in self.candidates(counts)}
        best = min(prices, key=prices.__getitem__)
        if best is None or chunks or best.queries.chunks == 1 or not self._suits_cudnn(best):
            return best
        # Backward sends about twice as much as forward, and computes 2.5 times as much.
        saved = 2 * (self._price(best.unchunked()) - prices[best])
        lost = 2.5 * _LOSS_BACKWARD * self._compute_of(best)
        return best._replace(chunks_backward=saved > lost)

    def _suits_cudnn(self, shares: Shares) -> bool:
        """Whether only its chunks make it compare positions, which cuDNN cannot."""
        whole = shares.unchunked()
        is_plain = self.op.is_plain and self.op.causal and not self.op.dropout_p
        in_order = whole.queries.is_in_order and whole.keys.is_in_order
        return is_plain and in_order and self.operands[0][1] in HALVES

    def _sources(self, first: int, cuts: Cuts) -> tuple[Sharding, Sharding]:
        """Of queries and keys, with those cuts of batch and heads that `cuts` leave room for."""
        rule = self.op.rule(*(own.shape for own in self.needs))
        lying = [(i, self.operands[i][0]) for i in (first, 1 - first)] + [(0, self.needs[0])]
        offers = [rule.read(rule.operands[i], own) for i, own in lying]
        offers = [{f: c for f, c in offer.items() if f != "s"} for offer in offers]
        cutting = tuple(own for own in extended(rule, (("s", cuts),), offers) if own[0] != "s")
        queries, keys = place(rule, self.needs[0].mesh, cutting).operands[:2]
        return queries, keys

    def _cut(self, i: int, uncut: Sharding, cuts: Cuts) -> Sharding:
        """Over the mesh axes of `cuts`, and as the operand is if it has those."""
        own = self.operands[i][0].cuts[2]
        if [cut.axis for cut in own] != [cut.axis for cut in cuts]:
            own = tuple(plain_cut(cut.axis, cut.size, uncut.shape[2]) for cut in cuts)
        return uncut.with_cuts(2, own)

    def candidates(self, counts: Sequence[int]) -> Iterator[Shares]:
        of_queries, of_keys = (own.cuts[2] for own, _, _ in self.operands[:2])
        if of_keys:
            (q, k), ranks = self._sources(1, of_keys), math.prod(cut.size for cut in of_keys)
            k, axes = k.with_cuts(2, of_keys), tuple(cut.axis for cut in of_keys)
            yield Shares(Side(q, k, Travel.WHOLE, ranks), Side(k, k, Travel.STAY, ranks), axes)
        cuts = of_queries or self.needs[0].cuts[2] or of_keys
        q, whole = self._sources(0, cuts)
        q, k = self._cut(0, q, cuts), self._cut(1, whole, cuts)
        axes, ranks = tuple(cut.axis for cut in cuts), math.prod(cut.size for cut in cuts)
        heads, key_heads = q.largest_shape()[1], k.largest_shape()[1]
        for count in counts:
            gathered = Side(k, k, Travel.GATHER, ranks, chunks=count)
            gathered = gathered if of_keys else Side(whole, k, Travel.WHOLE, ranks)
            yield Shares(Side(q, k, Travel.STAY, ranks), gathered, axes)
            for groups in range(math.gcd(heads, ranks), 0, -1):
                # A group has whole key heads, or lies within one.
                kinds = min(groups, key_heads)
                if not (ranks % groups or heads % groups or key_heads % kinds or groups % kinds):
                    queries = Side(q, k, Travel.DEAL, ranks, groups, ranks // groups, count)
                    keys = Side(k, k, Travel.DEAL, ranks, kinds, chunks=count)
                    yield Shares(queries, keys if kinds > 1 else gathered, axes)

    def _moving(self, needs: Sequence[Sharding]) -> float:
        """Of bringing the operands to lie as `needs`. A whole mask must not travel."""
        total = 0.0
        for i, ((own, dtype, is_made), need) in enumerate(zip(self.operands, needs, strict=True)):
            price = 0.0 if is_made else route_price(own, need, dtype, self.rates)
            total += math.inf if price and i > 2 and _is_dense(own.shape) else price
        return total

    def _compute(self, q: Shape, k: Shape, staying: Sharding | None) -> float:
        """Rows that are `staying` where they lie are uneven under a mask: one rank may see all."""
        shapes = q, k, (*k[:3], self.needs[2].shape[3])
        seconds = self.op.arithmetic_seconds(shapes, self.operands[0][1], self.rates)
        is_masked = self.op.causal or self.op.formula.keep is not None
        return seconds * (2 if is_masked and staying and staying.cuts[2] else 1)

    def _compute_of(self, shares: Shares) -> float:
        sides, size = (shares.queries, shares.keys), self.needs[0].shape[3]
        staying = next((own.source for own in sides if own.travel is Travel.STAY), None)
        calls = shares.queries.chunks * shares.keys.chunks
        q, k = (shares.shape_of(own, size) for own in sides)
        seconds = calls * self._compute(q, k, staying) * (1 + _LOSS * math.log2(calls) / 2)
        return seconds + (calls - 1) * _LAUNCHES * self.rates.kernel_seconds

    def _price(self, shares: Shares) -> float:
        queries, keys = shares.queries, shares.keys
        (q, dtype, _), e = self.operands[0], self.needs[2].shape[3]
        leaves = [own.shape for own in self.needs[3:]]
        if any(map(_is_dense, leaves)) and queries.stripes * keys.chunks * queries.chunks > 1:
            return math.inf  # it would copy the mask
        needs = [queries.source, keys.source, keys.like(self.needs[2].shape)]
        price = self._moving([*needs, *map(shares.leaf_source, leaves)])
        result = queries.like((*q.shape[:3], e))
        wanted = self.needs[0]._replace(shape=result.shape)
        if queries.travel is Travel.WHOLE:
            sums = result.with_pending(tuple(sorted(shares.axes)))
            price += 2 * route_price(sums, result, dtype, self.rates)
        price += route_price(result, wanted, dtype, self.rates)

        def sending(side: Side, *lasts: int) -> float:
            wires = [on_the_wire(shares, side, last) for last in lasts if side.moves]
            return sum(route_price(*wire, dtype, self.rates) for wire in wires)

        first = sending(queries, q.shape[3], e), sending(keys, q.shape[3] + e)
        hidden = first[0] * (queries.chunks - 1) + first[1] * (keys.chunks - 1)
        return price + sum(first) + max(self._compute_of(shares), hidden)


def _is_dense(shape: Shape) -> bool:
    return len(shape) == 4 and min(shape[2:]) > 1
