"""Finds attention in a recorded graph, and gives it the plainest arguments with the same result.

A model may write attention out as two products and a softmax. To suit PyTorch's kernels it may
also spell out a mask that is only causal, and repeat its key heads. Any other mask stays the
expression that made it.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import fx

from fuser_dist import TensorView, ops
from fuser_dist.ir.dtypes import BOOL, FLOATS
from fuser_dist.torch.aten.layers import attention
from fuser_dist.torch.aten.table import Like, aten
from fuser_dist.torch.translation import ancestors, evaluate
from fuser_dist.torch.values import Tape

_FEWEST_KEYS = 128  # with fewer, the scores that a model stores are no larger than its queries
_KEEPS_ALL, _CAUSAL = 1, 2
_PRODUCTS = (aten.matmul.default, aten.bmm.default)
_SAME_VALUES = (aten.clone.default, aten.alias.default)
_RESHAPES = (aten.view.default, aten._unsafe_view.default)
_MOVES = (*_SAME_VALUES, *_RESHAPES, aten.transpose.int, aten.permute.default)


class _Call(NamedTuple):
    """The arguments of the entry `attention`."""

    q: Any
    k: Any
    v: Any
    mask: Any = None
    dropout_p: float = 0.0
    causal: bool = False
    scale: float | None = None
    softcap: float | None = None


def simplify_attention(tape: Tape, outputs: Sequence[fx.Node]) -> None:
    """Changes the graph in place. The `outputs` keep their values."""
    graph = _Graph(tape, outputs)
    for node in ancestors(outputs):
        if node.target is aten.scaled_dot_product_attention.default:
            graph.replace(node, _Call(*node.args)._replace(scale=node.kwargs.get("scale")))
        elif node.target in _PRODUCTS and (call := graph.written_out(node)):
            graph.replace(node, call)


def _like(node: fx.Node) -> Like:
    like: Like = node.meta["like"]
    return like


def _factor(node: fx.Node) -> float | None:
    """The finite number above 0 by which the node multiplies its first operand, if that is all."""
    power = {aten.mul: 1, aten.div: -1}.get(getattr(node.target, "overloadpacket", None))
    if power is None or node.kwargs or _like(node).dtype not in FLOATS:
        return None
    x, number = node.args
    fits = isinstance(number, int | float) and 0 < number < math.inf and _like(x) == _like(node)
    return float(number) ** power if fits else None


class _Graph:
    def __init__(self, tape: Tape, outputs: Sequence[fx.Node]) -> None:
        self.tape, self.outputs, self.live = tape, set(outputs), set(ancestors(outputs))
        self.verdict = functools.cache(_verdict)

    def _serves_only(self, node: Any, user: fx.Node) -> bool:
        return (
            isinstance(node, fx.Node)
            and node.op != "placeholder"
            and node not in self.outputs
            and node.meta["region"] == user.meta["region"]
            and self.live.intersection(node.users) == {user}
            and sum(own is node for own in user.args) == 1
        )

    def _chain(self, node: fx.Node) -> Iterator[fx.Node]:
        """First operands, from `node` backwards, while nothing else reads them. It skips casts."""
        while node.args and self._serves_only(node.args[0], node):
            node = node.args[0]
            is_cast = node.target is aten._to_copy.default and _like(node.args[0]).dtype in FLOATS
            if not (is_cast and _like(node).dtype in FLOATS) and node.target not in _SAME_VALUES:
                yield node

    def written_out(self, last: fx.Node) -> _Call | None:
        """The attention whose second product is `last`, if that is what it is."""
        before, shape = self._chain(last), _like(last.args[0]).shape
        node, dropout_p = next(before, last), 0.0
        if node.target is aten.dropout.default:
            dropout_p, node = node.args[1] * node.args[2], next(before, last)
        if node.target is not aten._softmax.default or node.args[1] not in (-1, len(shape) - 1):
            return None
        masks, factors = [], [1.0]  # a tanh begins a second factor
        for node in before:
            is_added = node.target is aten.add.Tensor and not node.kwargs
            is_filled = node.target is aten.masked_fill.Scalar and node.args[2] == -math.inf
            if factor := _factor(node):
                factors[-1] *= factor
            elif node.target is aten.tanh.default and len(factors) == 1:
                factors.append(1.0)
            elif (is_added or is_filled) and factors == [1.0] and isinstance(node.args[1], fx.Node):
                masks.append(node)
            else:
                break
        if node.target not in _PRODUCTS or _like(node).shape != shape:
            return None
        (q, keys), v = node.args, last.args[1]
        batches = {(_like(x).shape[:-2], _like(x).dtype) for x in (q, keys, v)}
        if len(batches) > 1 or len(shape) < 3 or shape[-1] < _FEWEST_KEYS:
            return None

        with self._before(last) as emit:
            *batch, size, count = _like(keys).shape
            k = emit(aten.transpose.int, [keys, -2, -1], (*batch, count, size), _like(keys).dtype)
            if keys.target is aten.transpose.int and _are_last_two(keys.args[1:], len(shape)):
                k = keys.args[0]
            mask = None
            for step in reversed(masks):
                own = step.args[1]
                if step.target is aten.add.Tensor and _like(own).dtype in FLOATS and not mask:
                    mask = own
                    continue
                so_far = mask or emit(aten.zeros.default, [()], (), _like(step).dtype)
                both = np.broadcast_shapes(_like(so_far).shape, _like(own).shape)
                mask = emit(step.target, [so_far, *step.args[1:]], both, _like(step).dtype)
        softcap = factors[0] if factors[1:] else None
        return _Call(q, k, v, mask, dropout_p, False, math.prod(factors), softcap)

    @contextlib.contextmanager
    def _before(self, node: fx.Node) -> Iterator[Callable[..., fx.Node]]:
        self.tape.line, self.tape.region = node.meta["line"], node.meta["region"]
        with self.tape.graph.inserting_before(node):
            yield lambda op, args, *like: self.tape.emit(op, args, Like(*like))

    def replace(self, node: fx.Node, call: _Call) -> None:
        lengths = tuple(_like(x).shape[-2] for x in (call.q, call.k))
        if call.mask and not call.causal and _like(call.mask).shape[-2:] == lengths:
            if verdict := self.verdict(_source(call.mask)):
                call = call._replace(mask=None, causal=verdict == _CAUSAL)
        k, v = (self._with_fewer_heads(x) for x in (call.k, call.v))
        same_heads = _like(call.q).shape[:2] == _like(call.k).shape[:2]
        if k and v and _like(k).shape[1] == _like(v).shape[1] and same_heads:
            call = call._replace(k=k, v=v)
        if node.target not in _PRODUCTS:
            call = self._with_scale_of_queries(node, call)
        node.target, node.args = attention, call[:-2]
        node.kwargs = {"scale": call.scale, "softcap": call.softcap}
        node.meta["draws"] = bool(call.dropout_p)

    def _with_fewer_heads(self, node: fx.Node) -> fx.Node | None:
        if node.target is not aten._to_copy.default:
            return _unrepeated(node)
        source = _unrepeated(node.args[0])  # autocast's cast comes after the repetition
        with self._before(node) as emit:
            return source and emit(node.target, [source], _like(source).shape, _like(node).dtype)

    def _with_scale_of_queries(self, node: fx.Node, call: _Call) -> _Call:
        """Scaling the queries beforehand would take a kernel of its own, each way."""
        own = next((own for own in self._chain(node) if own.target not in _MOVES), None)
        factor = own and _factor(own)
        if not own or not factor or factor > 1 or call.scale is None:
            return call
        own.target, own.args = aten.alias.default, own.args[:1]
        return call._replace(scale=call.scale * factor)


def _are_last_two(axes: Sequence[Any], ndim: int) -> bool:
    return {axis % ndim for axis in axes} == {ndim - 2, ndim - 1}


def _source(node: fx.Node) -> fx.Node:
    while node.target in _SAME_VALUES:
        node = node.args[0]
    return node


def _verdict(mask: fx.Node) -> int:
    """Whether a mask that is the same in every call keeps all, or is causal."""

    def tests(own: TensorView) -> TensorView:
        keeps = own if own.dtype == BOOL else own == 0
        drops = ~own if own.dtype == BOOL else own <= ops.finfo(own.dtype).min
        below = ops.arange(own.shape[-2])[:, None] >= ops.arange(own.shape[-1])
        return ops.stack([ops.all(keeps), ops.all(ops.where(below, keeps, drops))])

    if not mask.meta["known"]:
        return 0
    (keeps_all, is_causal), (queries, keys) = evaluate(mask, tests), _like(mask).shape[-2:]
    return _KEEPS_ALL if keeps_all else _CAUSAL if is_causal and queries == keys else 0


def _unrepeated(node: fx.Node) -> fx.Node | None:
    """`x`, if the node is `x[:, :, None].expand(b, h, g, t, d).reshape(b, h * g, t, d)`."""
    merged = node.meta["like"].shape
    if node.target not in _RESHAPES or len(merged) != 4:
        return None
    while node.target in (*_RESHAPES, *_SAME_VALUES):
        node = node.args[0]
    if node.target is not aten.expand.default or len(node.meta["like"].shape) != 5:
        return None
    b, h, g, t, d = node.meta["like"].shape
    node = node.args[0]
    while node.target in (aten.slice.Tensor, *_SAME_VALUES) and (
        node.args[0].meta["like"] == node.meta["like"]
    ):
        node = node.args[0]
    fits = merged == (b, h * g, t, d) and node.meta["like"].shape == (b, h, 1, t, d)
    if fits and node.target is aten.unsqueeze.default:
        source: fx.Node = node.args[0]
        return source if source.meta["like"].shape == (b, h, t, d) else None
    return None
