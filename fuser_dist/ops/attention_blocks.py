"""The arithmetic of attention, a block of queries at a time, so that its memory is linear.

It is written once for NumPy arrays, which is the ops' meaning, and for views, which is their
composite.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fuser_dist import ops
from fuser_dist.ir.dtypes import compute_dtype
from fuser_dist.ops import random
from fuser_dist.ops.boundary import end_kernel
from fuser_dist.ops.contraction import Contract
from fuser_dist.ops.creation import Iota, iota
from fuser_dist.ops.formula import Formula
from fuser_dist.ops.pointwise import astype, stop_gradient, widened
from fuser_dist.ops.slicing import pad_axis
from fuser_dist.ops.tensor_view import TensorView, apply
from fuser_dist.ops.trace import is_tracing

# The scores of one block, and its least number of queries.
SCORES_OF_ARRAYS, SCORES_OF_VIEWS, FEWEST_QUERIES = 1 << 21, 1 << 27, 32
_LENGTHS = 4  # causal blocks read one of this many numbers of keys, so that they share kernels


class Parts(NamedTuple):
    """The operands of an attention by name, as tensors, arrays or anything else that lists them.

    `scale`, `softcap` and `dropout_p` are Python numbers unless they are traced.
    """

    q: Any
    k: Any
    v: Any
    scale: Any
    softcap: Any
    dropout_p: Any
    noise: tuple[Any, ...]  # seed and stream, and each row's and column's share of a position
    leaves: tuple[Any, ...]
    result: Any = None
    log_total: Any = None
    cotangent: Any = None

    def operands(self) -> list[Any]:
        """Undoes `Attention.parts`."""
        traced = (own for own in self[3:6] if not isinstance(own, float))
        late = (own for own in self[8:] if own is not None)
        return [*self[:3], *traced, *self.noise, *self.leaves, *late]

    def map(
        self,
        by_query: Callable[[Any], Any],
        by_key: Callable[[Any], Any],
        by_score: Callable[[Any], Any],
    ) -> "Parts":
        """Changes the operands that have a row for each query, those that have one for each key,
        and those that broadcast to the scores."""
        late = (None if own is None else by_query(own) for own in self[8:])
        noise = (*self.noise[:2], *map(by_score, self.noise[2:]))
        first = by_query(self.q), by_key(self.k), by_key(self.v)
        return Parts(*first, *self[3:6], noise, tuple(map(by_score, self.leaves)), *late)


class Arrays:
    """What differs between arrays and views. Heads are [b, h * g], for `h` key heads."""

    xp: Any = np

    def limit(self) -> float:
        return SCORES_OF_ARRAYS

    def grouped(self, x: Any, key: Any) -> Any:
        heads = key.shape[1]
        return x.reshape((x.shape[0], heads, x.shape[1] // max(heads, 1), *x.shape[2:]))

    def scores(self, rows: Any, keys: Any) -> Any:
        """[s, d] by [t, d], not rounded."""
        return (self.grouped(rows, keys) @ keys[:, :, None].mT).reshape(*rows.shape[:3], -1)

    def by_query(self, scores: Any, keys: Any) -> Any:
        """[s, t] by [t, d]."""
        return (self.grouped(scores, keys) @ keys[:, :, None]).reshape(*scores.shape[:3], -1)

    def by_key(self, scores: Any, rows: Any, like: Any) -> Any:
        """[s, t] by [s, d], summed over the queries of each key head, and not rounded."""
        scores, rows = (x.reshape(*like.shape[:2], -1, x.shape[3]) for x in (scores, rows))
        return scores.mT @ rows

    def positions(self, shape: Sequence[int], first: int) -> tuple[Any, Any]:
        return np.arange(first, first + shape[2])[:, None], np.arange(shape[3])

    def formula(self, formula: Formula, leaves: Sequence[Any]) -> tuple[Any, Any]:
        return formula.numpy(leaves)

    def dropped(self, x: Any, p: Any, seed: Any, stream: Any, position: Any) -> Any:
        bits = random.numpy_bits(random.DROPOUT_BITS, seed, stream, position)
        keep = bits >= np.rint(p * 2**random.DROPOUT_BITS)  # a traced `p` may be a reported NaN
        return np.where(keep, x * random.drop_scale(float(p)), 0)

    def constant(self, x: Any) -> Any:
        return x

    def wide(self, x: Any) -> Any:
        return x

    def added(self, total: Any, term: Any, shape: Sequence[int]) -> Any:
        """`total`, of `shape`, plus a `term` that may end earlier. None is a total of zero."""
        total = np.zeros(shape, term.dtype) if total is None else total
        total[tuple(map(slice, term.shape))] += term
        return total


class Views(Arrays):
    @property
    def xp(self) -> Any:
        return ops

    def limit(self) -> float:
        """While tracing, shapes are global and a block would cross shards."""
        return math.inf if is_tracing() else SCORES_OF_VIEWS

    def _product(self, labels: str, a: TensorView, b: TensorView, wide: bool) -> TensorView:
        left, right, result = labels.split()
        dtype = compute_dtype(b.dtype) if wide else b.dtype
        return apply(Contract(left, right, result, dtype), astype(a, b.dtype), b)

    def scores(self, rows: Any, keys: Any) -> Any:
        product = self._product("bhgsd bhtd bhgst", self.grouped(rows, keys), keys, True)
        return product.reshape((*rows.shape[:3], keys.shape[2]))

    def by_query(self, scores: Any, keys: Any) -> Any:
        product = self._product("bhgst bhtd bhgsd", self.grouped(scores, keys), keys, False)
        return product.reshape((*scores.shape[:3], keys.shape[3]))

    def by_key(self, scores: Any, rows: Any, like: Any) -> Any:
        scores, rows = (self.grouped(x, like) for x in (scores, rows))
        return self._product("bhgst bhgsd bhtd", scores, rows, True)

    def positions(self, shape: Sequence[int], first: int) -> tuple[Any, Any]:
        return apply(Iota((1, 1, shape[2], 1), (0, 0, 1, 0), first)), iota(tuple(shape), 3)

    def formula(self, formula: Formula, leaves: Sequence[Any]) -> tuple[Any, Any]:
        return formula.apply(leaves)

    def dropped(self, x: Any, p: Any, seed: Any, stream: Any, position: Any) -> Any:
        return random.drop(x, p, seed, stream, position)

    def constant(self, x: Any) -> Any:
        return stop_gradient(x)

    def wide(self, x: Any) -> Any:
        return widened(x)

    def added(self, total: Any, term: Any, shape: Sequence[int]) -> Any:
        """Each sum is stored at once, or a single kernel would keep all terms alive."""
        for axis, extent in enumerate(shape):
            term = pad_axis(term, axis, 0, extent - term.shape[axis])
        return term if total is None else end_kernel(total + term)


class Block(NamedTuple):
    """Some queries, from the `first` on, with the keys that they may see."""

    on: Arrays
    parts: Parts
    formula: Formula
    causal: bool
    first: int

    def scores(self, products: Any = None) -> Any:
        """What the softmax takes, from the `products` of queries and keys."""
        on, p, xp = self.on, self.parts, self.on.xp
        x = (on.scores(p.q, p.k) if products is None else products) * p.scale
        if not isinstance(p.softcap, float) or p.softcap:
            x = xp.tanh(x * (1 / p.softcap)) * p.softcap
        keep, bias = on.formula(self.formula, p.leaves)
        x = x if bias is None else x + bias
        if self.causal:
            query, key = on.positions(x.shape, self.first)
            keep = key <= query if keep is None else keep & (key <= query)
        return x if keep is None else xp.where(keep, x, -math.inf)

    def _dropped(self, x: Any) -> Any:
        if not self.parts.noise:
            return x
        seed, stream, rows, columns = self.parts.noise
        return self.on.dropped(x, self.parts.dropout_p, seed, stream, rows + columns)

    def forward(self) -> tuple[Any, Any]:
        on, xp, scores = self.on, self.on.xp, self.scores()
        top = on.constant(xp.max(scores, axis=-1, keepdims=True))
        powers = xp.exp(scores - xp.where(top == -math.inf, 0, top))
        total = xp.sum(powers, axis=-1, keepdims=True)
        total = xp.where(total == 0, 1, total)
        result = on.by_query(self._dropped(powers * (1 / total)), self.parts.v)
        if self.formula.bias is None:
            return result, top + xp.log(total)
        return result, xp.concat([top, xp.log(total)], axis=-1)

    def weights(self, scores: Any) -> Any:
        xp, log_total = self.on.xp, self.parts.log_total
        top = log_total[..., :1]
        scores = scores - xp.where(top == -math.inf, 0, top)
        return xp.exp(scores if self.formula.bias is None else scores - log_total[..., 1:])

    def scores_gradient(self, weights: Any) -> Any:
        on, p = self.on, self.parts
        centre = on.xp.sum(on.wide(p.cotangent) * on.wide(p.result), axis=-1, keepdims=True)
        return weights * (self._dropped(on.scores(p.cotangent, p.v)) - centre)

    def backward(self) -> tuple[Any, Any, Any]:
        on, p = self.on, self.parts
        products = on.scores(p.q, p.k)
        weights = self.weights(self.scores(products))
        dv = on.by_key(self._dropped(weights), p.cotangent, p.v)
        ds = self.scores_gradient(weights) * p.scale
        if not isinstance(p.softcap, float) or p.softcap:
            capped = on.xp.tanh(products * p.scale * (1 / p.softcap))
            ds = ds * (1 - capped * capped)
        return on.by_query(ds, p.k), on.by_key(ds, p.q, p.k), dv


def blocks(on: Arrays, parts: Parts, formula: Formula, causal: bool) -> Iterator[Block]:
    (b, heads, s, _), t = parts.q.shape, parts.k.shape[2]
    if b * heads * s * t <= on.limit():
        yield Block(on, parts, formula, causal, 0)
        return
    most = max(int(on.limit()) // (b * heads * t), FEWEST_QUERIES)
    size = 1 << most.bit_length() - 1
    step = -(-t // (_LENGTHS * size)) * size
    for first in range(0, s, size):
        keys = -(-(first + size) // step) * step if causal else t
        yield Block(on, _part(parts, slice(first, first + size), keys), formula, causal, first)


def _part(parts: Parts, queries: slice, keys: int) -> Parts:
    return parts.map(
        lambda x: x[:, :, queries],
        lambda x: x[:, :, :keys],
        lambda x: (x[:, :, queries] if x.shape[2] > 1 else x)[:, :, :, :keys],
    )


def forward(on: Arrays, parts: Parts, formula: Formula, causal: bool) -> tuple[Any, ...]:
    made = [block.forward() for block in blocks(on, parts, formula, causal)]
    return tuple(on.xp.concat(list(pieces), axis=2) for pieces in zip(*made, strict=True))


def backward(on: Arrays, parts: Parts, formula: Formula, causal: bool) -> tuple[Any, ...]:
    """The gradients of the keys and the values are not rounded."""
    rows, dk, dv = [], None, None
    for block in blocks(on, parts, formula, causal):
        dq, of_keys, of_values = block.backward()
        dk, dv = on.added(dk, of_keys, parts.k.shape), on.added(dv, of_values, parts.v.shape)
        rows.append(dq)
    return on.xp.concat(rows, axis=2), dk, dv
