"""Attention: a library op with its backward, and the composition that both stand for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from fuser_dist.errors import ShapeError
from fuser_dist.ir.digest import digest
from fuser_dist.ir.dtypes import BOOL, FLOAT32, FLOATS, HALVES, DType, compute_dtype
from fuser_dist.ir.factors import Dim, Dims, Factor, Rule, Shape, dims
from fuser_dist.ir.fusion import Fusion, current_builder, emit, rewrite
from fuser_dist.ir.layout import Layout
from fuser_dist.ir.library import LibraryOp
from fuser_dist.ir.nodes import Node, Op, Shard, Tensor, Type
from fuser_dist.ir.target import Rates, Target
from fuser_dist.ops import random, reduction
from fuser_dist.ops.arguments import as_float, broadcast_shapes
from fuser_dist.ops.contraction import Contract
from fuser_dist.ops.creation import Iota, Table, constant, iota, zeros
from fuser_dist.ops.elementwise import exp, log, multiply, where
from fuser_dist.ops.pointwise import astype, promoted, stop_gradient, widened
from fuser_dist.ops.shape import broadcast_to, reshape
from fuser_dist.ops.tensor_view import Operand, TensorView, apply, apply_all, as_view
from fuser_dist.ops.trace import Trace, current_trace

# Axes: batch, key head, query heads of one key head, query, key, and the two head sizes.
_QUERY, _KEY, _VALUE, _RESULT, _SCORES = "bhgsd", "bhtd", "bhte", "bhgse", "bhgst"

_FLOPS_OF_A_DRAW = 300  # what dropout costs for each score
# One block of threads walks all keys, so a few heads are no quicker than a full device.
_QUERIES_OF_A_BLOCK, _BLOCKS_AT_ONCE = 64, 128
_LARGEST_GRID, _LARGEST_SCALE = 65535, 16


def _product(labels: str, a: TensorView, b: TensorView, wide: bool = False) -> TensorView:
    left, right, result = labels.split()
    dtype = compute_dtype(b.dtype) if wide else b.dtype
    return apply(Contract(left, right, result, dtype), astype(a, b.dtype), b)


def _by_key_head(x: Any, key: Any) -> Any:
    """[b, h * g, ...] as [b, h, g, ...], for a view or an array."""
    heads = key.shape[1]
    return x.reshape((x.shape[0], heads, x.shape[1] // max(heads, 1), *x.shape[2:]))


def _scores(q: TensorView, k: TensorView, causal: bool, scale: Operand) -> TensorView:
    scores = multiply(_product(f"{_QUERY} {_KEY} {_SCORES}", _by_key_head(q, k), k, True), scale)
    if causal:
        return where(iota(scores.shape, -1) <= iota(scores.shape, -2), scores, -math.inf)
    return scores


def _dropped(x: TensorView, p: Operand, noise: Sequence[TensorView]) -> TensorView:
    if not noise:
        return x
    seed, stream, rows = noise
    return random.drop(x, p, seed, stream, reshape(rows, (*x.shape[:-1], 1)) + iota(x.shape, -1))


def _attend(
    scores: TensorView, v: TensorView, p: Operand, noise: Sequence[TensorView]
) -> tuple[TensorView, TensorView]:
    """The result and the log of the softmax's total. A row of only -inf gives zeros."""
    top = stop_gradient(reduction.max(scores, -1, keepdims=True))
    top = where(top == -math.inf, 0, top)
    powers = exp(scores - top)
    total = reduction.sum(powers, -1, keepdims=True)
    total = where(total == 0, 1, total)
    result = _product(f"{_SCORES} {_VALUE} {_RESULT}", _dropped(powers * (1 / total), p, noise), v)
    rows = (scores.shape[0], scores.shape[1] * scores.shape[2], scores.shape[3])
    return reshape(result, (*rows, v.shape[-1])), reshape(top + log(total), (*rows, 1))


@dataclass(frozen=True)
class Attention(LibraryOp):
    """(q, k, v) -> (result, log-sum-exp), on four axes each.

    With dropout three more operands follow: seed, stream, and each row's first random position.
    """

    library = "cudnn"
    is_backward: ClassVar[bool] = False
    causal: bool
    scale: float
    dropout_p: float
    # Tells apart the streams and the shards of a library that numbers its own random draws.
    salt: tuple[int, ...] = field(default=(), repr=False)
    portable: bool = False  # whether its dropout must draw the numbers that its composite does

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        q, _, v = inputs[:3]
        rows = q.shape[:3]
        return [((*rows, v.shape[3]), q.dtype), ((*rows, 1), compute_dtype(q.dtype))]

    def rule(self, *shapes: Shape) -> Rule:
        (b, heads, s, d), (_, h, t, _), (*_, e) = shapes[:3]
        extents: dict[Factor, int] = {"b": b, "h": h, "g": heads // max(h, 1)}
        extents |= {"s": s, "t": t, "d": d, "e": e}

        def by_query(last: str | None) -> Dims:
            return (*dims("b"), Dim(("h", "g")), *dims("s", last))

        noise = ((), (), by_query(None)) if self.dropout_p else ()
        return Rule(
            (by_query("d"), dims(*_KEY), dims(*_VALUE), *noise),
            (by_query("e"), by_query(None)),
            extents,
            whole=frozenset("tde" + "s" * self.causal),
        )

    def _numpy_scores(self, q: np.ndarray, k: np.ndarray, noise: Sequence[np.ndarray]) -> Any:
        """The scores, and the factor that dropout puts on each weight."""
        scores = _by_key_head(q, k) @ k[:, :, None].mT * self.scale
        if self.causal:
            scores = np.where(np.tri(*scores.shape[-2:], dtype=np.bool_), scores, -np.inf)
        if not noise:
            return scores, 1
        position = _by_key_head(noise[2], k) + np.arange(k.shape[2])
        bits = random.numpy_bits(random.DROPOUT_BITS, noise[0], noise[1], position)
        keep = bits >= random.drop_threshold(self.dropout_p)
        return scores, keep.astype(scores.dtype) * random.drop_scale(self.dropout_p)

    def numpy(self, *arrays: np.ndarray) -> Any:
        q, k, v, *noise = arrays
        scores, factor = self._numpy_scores(q, k, noise)
        top = scores.max(-1, keepdims=True)
        log_total = top + np.log(np.exp(scores - top).sum(-1, keepdims=True))
        result = (np.exp(scores - log_total) * factor) @ v[:, :, None]
        return result.reshape(*q.shape[:3], -1), log_total.reshape(*q.shape[:3], 1)

    def composite(self, *inputs: Tensor) -> Sequence[Tensor]:
        q, k, v, *noise = map(TensorView, inputs)
        results = _attend(_scores(q, k, self.causal, self.scale), v, self.dropout_p, noise)
        return [result.tensor for result in results]

    def gradient(
        self, cotangents: Sequence[Any], inputs: Any, outputs: Any
    ) -> Sequence[Any] | None:
        if cotangents[1] is not None:  # no library takes a cotangent of the log-sum-exp
            current_trace().portable_masks.add(self.salt)
            return None
        backward = AttentionBackward(self.causal, self.scale, self.dropout_p, self.salt)
        grads = apply_all(backward, *inputs, *outputs, cotangents[0])
        return [*grads, *[None] * (len(inputs) - 3)]

    def local(self, shard: Shard, *inputs: Tensor) -> Op:
        first = (int(shard.operand_blocks(0, axis)[0, 0]) for axis in range(3))
        return replace(self, salt=(*self.salt, *first)) if self.dropout_p else self

    @property
    def scheduler(self) -> str:
        return "attention"

    def refusal(self, target: Target, *inputs: Tensor) -> str | None:
        """The limits of cuDNN. Forward and backward must get the same answer."""
        q, k, v = inputs[:3]
        if target.arch < 80 or q.dtype not in HALVES:
            return "cuDNN needs half precision, and sm_80 or later"
        if any(size % 8 or size > 128 for size in (q.shape[3], v.shape[3])):
            return "cuDNN needs head sizes that are multiples of 8, up to 128"
        if min(q.shape[2], k.shape[2]) < 2:
            return "cuDNN needs several queries and several keys"
        if max(q.shape[:2]) > _LARGEST_GRID:
            return f"cuDNN takes at most {_LARGEST_GRID} sequences, and as many heads"
        if not 1e-30 < self.scale <= _LARGEST_SCALE:  # it scales after the mask and the maximum
            return f"cuDNN needs a scale above 0 and up to {_LARGEST_SCALE}"
        if random.drop_threshold(self.dropout_p) >> random.DROPOUT_BITS:
            return "cuDNN needs a dropout_p below 1"
        if self.portable:
            return "a higher derivative must draw this dropout's mask, which cuDNN keeps to itself"
        return None

    def for_gpu(self, *inputs: Tensor) -> tuple[LibraryOp, Sequence[Tensor]]:
        """cuDNN numbers its random draws itself, from an offset that follows the seed.

        That offset tells streams and shards apart, so it replaces the stream and the positions.
        """
        if not self.dropout_p:
            return self, inputs
        offset = emit(Table((), np.int64(digest(repr(self.salt)) * 4).tobytes()))
        return replace(self, salt=()), (*inputs[:4], offset, *inputs[6:])

    def arithmetic_seconds(self, shapes: Sequence[Shape], dtype: DType, rates: Rates) -> float:
        q, k, v = shapes[:3]
        scores = math.prod(q[:3]) * k[2] / (2 if self.causal else 1)
        scores = max(scores, min(q[2], _QUERIES_OF_A_BLOCK) * k[2] * _BLOCKS_AT_ONCE)
        flops = (5 if self.is_backward else 2) * (q[3] + v[3])
        flops += _FLOPS_OF_A_DRAW * bool(self.dropout_p)
        return scores * flops / (rates.attention_flops if dtype in HALVES else rates.float_flops)

    def accepts(self, layout: Layout, dtype: Any, result: int | None) -> bool:
        if len(layout.shape) < 4 or layout.shape[3] == 1:
            return layout.is_dense
        steps = [s for n, s in zip(layout.shape[:3], layout.strides, strict=False) if n > 1]
        aligned = all(n * dtype.itemsize % 16 == 0 for n in (*steps, layout.offset))
        if layout.is_dense:
            return not layout.offset * dtype.itemsize % 16
        return layout.strides[3] == 1 and aligned and min(steps, default=1) > 0


@dataclass(frozen=True)
class AttentionBackward(Attention):
    """The forward's operands, its two results and a cotangent -> (dq, dk, dv)."""

    is_backward = True

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        return [(tensor.shape, tensor.dtype) for tensor in inputs[:3]]

    def rule(self, *shapes: Shape) -> Rule:
        forward = super().rule(*shapes)
        operands = (*forward.operands, *forward.results, forward.results[0])
        # It is cut exactly as the forward was, whose dropout mask may depend on the shard.
        return Rule(
            operands,
            operands[:3],
            forward.extents,
            forward.whole,
            combined=frozenset("gs"),
            priority=(len(operands) - 2,),
            rigid=True,
        )

    def numpy(self, *arrays: np.ndarray) -> Any:
        q, k, v, *noise = arrays[:-3]
        result, log_total, g = (_by_key_head(x, k) for x in arrays[-3:])
        scores, factor = self._numpy_scores(q, k, noise)
        weights = np.exp(scores - log_total)
        dv = ((weights * factor).mT @ g).sum(2)
        centre = (g * result).sum(-1, keepdims=True)
        ds = weights * (g @ v[:, :, None].mT * factor - centre) * self.scale
        return (ds @ k[:, :, None]).reshape(q.shape), (ds.mT @ _by_key_head(q, k)).sum(2), dv

    def composite(self, *inputs: Tensor) -> Sequence[Tensor]:
        q, k, v, *noise = map(TensorView, inputs[:-3])
        result, log_total, g = (_by_key_head(TensorView(x), k) for x in inputs[-3:])
        weights = exp(_scores(q, k, self.causal, self.scale) - log_total)
        dv = _product(f"{_SCORES} {_RESULT} {_VALUE}", _dropped(weights, self.dropout_p, noise), g)
        dw = _dropped(_product(f"{_RESULT} {_VALUE} {_SCORES}", g, v, True), self.dropout_p, noise)
        centre = reduction.sum(widened(g) * widened(result), -1, keepdims=True)
        ds = weights * (dw - centre) * self.scale
        dq = reshape(_product(f"{_SCORES} {_KEY} {_QUERY}", ds, k), q.shape)
        dk = _product(f"{_SCORES} {_QUERY} {_KEY}", ds, _by_key_head(q, k))
        return [dq.tensor, dk.tensor, dv.tensor]

    def gradient(self, cotangents: Sequence[Any], inputs: Any, outputs: Any) -> None:
        current_trace().portable_masks.add(self.salt)

    def workspace(self, *inputs: Tensor) -> Sequence[Type]:
        """cuDNN sums the queries' gradient in float32, and keeps two numbers for each row.

        If it asks for more than this, it uses the executor's workspace.
        """
        *rows, size = inputs[0].shape
        return [((*rows, size + 4), FLOAT32)]


def with_portable_masks(trace: Trace, fusion: Fusion) -> Fusion:
    """Marks the attentions, forward and backward, whose dropout a composite repeats."""
    salts = trace.portable_masks - {()}

    def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        if isinstance(node.op, Attention) and node.op.salt in salts:
            return current_builder().emit(replace(node.op, portable=True), *inputs)
        return None

    return rewrite(fusion, visit) if salts else fusion


def attention(
    q: Operand,
    k: Operand,
    v: Operand,
    causal: bool = False,
    scale: Operand = None,
    mask: Operand = None,
    dropout_p: Operand = 0.0,
    seed: Operand = None,
) -> TensorView:
    return attention_forward(q, k, v, causal, scale, mask, dropout_p, seed, equal_lengths=causal)[0]


def attention_forward(
    q: Operand,
    k: Operand,
    v: Operand,
    causal: bool = False,
    scale: Operand = None,
    mask: Operand = None,
    dropout_p: Operand = 0.0,
    seed: Operand = None,
    equal_lengths: bool = False,
) -> tuple[TensorView, TensorView]:
    """The result, and the log of each row's total. Under `causal`, query i sees keys 0 to i."""
    batch, (q, k, v) = _operands(q, k, v, equal_lengths=equal_lengths)
    rows = (*batch, *q.shape[1:3])
    scale, p, noise = _options(q, k, scale, dropout_p, seed)
    if not k.shape[2]:
        return zeros((*rows, v.shape[3]), q.dtype), zeros(rows, compute_dtype(q.dtype))
    static = not isinstance(p, TensorView) and not isinstance(scale, TensorView)
    if mask is None and static and q.size and v.size:
        result, log_total = apply_all(_library(Attention, causal, scale, p, noise), q, k, v, *noise)
    else:
        scores = _scores(q, k, bool(causal), scale)
        if mask is not None:
            mask, full = as_view(mask), (*rows, k.shape[2])
            if broadcast_shapes([mask.shape, full], "attention: mask and scores") != full:
                raise ShapeError(
                    f"attention: mask of shape {mask.shape} does not fit scores {full}"
                )
            if mask.dtype.kind in "iu":
                raise ShapeError(
                    f"attention: mask is {mask.dtype.name}; a bool mask keeps, a float one is added"
                )
            mask = _by_key_head(_four_axes(mask, batch, full[-3:]), k)
            if mask.dtype == BOOL:
                scores = where(mask, scores, constant(-math.inf, scores.dtype))
            else:
                scores = scores + astype(mask, scores.dtype)
        result, log_total = _attend(scores, v, p, noise)
    return reshape(result, (*rows, v.shape[3])), reshape(log_total, rows)


def attention_backward(
    g: Operand,
    q: Operand,
    k: Operand,
    v: Operand,
    result: Operand,
    log_total: Operand,
    causal: bool = False,
    scale: float | None = None,
    dropout_p: float = 0.0,
    seed: Operand = None,
) -> tuple[TensorView, ...]:
    """(dq, dk, dv), each with all batch axes, for callers that differentiate by hand.

    With dropout, it must take the same random stream as `attention_forward` did.
    """
    batch, (q, k, v) = _operands(q, k, v)
    scale, p, noise = _options(q, k, scale, dropout_p, seed)
    if isinstance(p, TensorView) or isinstance(scale, TensorView):
        raise ShapeError("attention_backward: scale and dropout_p must be Python numbers")
    rows = q.shape[1:3]
    result, g = (_four_axes(astype(x, q.dtype), batch, (*rows, v.shape[3])) for x in (result, g))
    log_total = _four_axes(astype(log_total, compute_dtype(q.dtype))[..., None], batch, (*rows, 1))
    op = _library(AttentionBackward, causal, scale, p, noise)
    grads = apply_all(op, q, k, v, *noise, result, log_total, g)
    return tuple(reshape(grad, (*batch, *grad.shape[1:])) for grad in grads)


def _four_axes(x: TensorView, batch: Shape, last: Shape) -> TensorView:
    return reshape(broadcast_to(x, (*batch, *last)), (math.prod(batch), *last))


def _operands(*operands: Operand, equal_lengths: bool = False) -> tuple[Shape, list[TensorView]]:
    """The batch shape, and q, k and v with their batch axes as one."""
    q, k, v = promoted(*operands)
    _check(q, k, v, equal_lengths)
    batch = broadcast_shapes([x.shape[:-3] for x in (q, k, v)], "attention")
    return batch, [_four_axes(x, batch, x.shape[-3:]) for x in (q, k, v)]


def _options(
    q: TensorView, k: TensorView, scale: Operand, dropout_p: Operand, seed: Operand
) -> tuple[Operand, Operand, list[TensorView]]:
    """The scale, the probability of dropout, and the operands that dropout needs."""
    scale = max(q.shape[3], 1) ** -0.5 if scale is None else scale
    p, stream = random.as_probability(dropout_p, "attention: dropout_p"), random.new_stream()
    if not isinstance(p, TensorView) and not p:
        return scale, p, []
    rows = (*q.shape[:3], 1)
    starts = apply(Iota(rows, tuple(n * k.shape[2] for n in Layout.dense(rows).strides)))
    return scale, p, [random.as_seed(seed, "attention"), stream, starts]


def _library(
    op: type[Attention], causal: bool, scale: float, p: float, noise: Sequence[TensorView]
) -> Attention:
    salt = (noise[1].tensor.op.value,) if noise else ()  # type: ignore[union-attr]
    return op(bool(causal), as_float(scale, "attention: scale"), p, salt)


def _check(q: TensorView, k: TensorView, v: TensorView, equal_lengths: bool) -> None:
    shapes = f"q of shape {q.shape}, k of shape {k.shape} and v of shape {v.shape}"
    if q.dtype not in FLOATS:
        raise ShapeError(f"attention is not defined for {q.dtype.name}")
    if min(q.ndim, k.ndim, v.ndim) < 3:
        raise ShapeError(f"attention takes [..., heads, sequence, head size], got {shapes}")
    if q.shape[-1] != k.shape[-1] or k.shape[-3:-1] != v.shape[-3:-1]:
        raise ShapeError(f"attention: {shapes} do not match")
    if q.shape[-3] % k.shape[-3] if k.shape[-3] else q.shape[-3]:
        raise ShapeError(f"attention: the heads of k must divide those of q, got {shapes}")
    if equal_lengths and q.shape[-2] != k.shape[-2]:
        raise ShapeError(f"attention: causal needs equal lengths, so pass a mask for {shapes}")
