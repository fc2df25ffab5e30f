"""`attention`: checks its arguments, and gives them to the op on four axes."""

import math
from dataclasses import replace

import numpy as np

from fuser_dist.errors import ShapeError
from fuser_dist.ir.dtypes import BOOL, FLOATS, DType, compute_dtype
from fuser_dist.ir.factors import Shape
from fuser_dist.ir.layout import Layout
from fuser_dist.ops import random, reduction
from fuser_dist.ops.arguments import as_float, broadcast_shapes
from fuser_dist.ops.attention_blocks import Parts, Views
from fuser_dist.ops.attention_op import Attention, AttentionBackward, MaskedBy
from fuser_dist.ops.creation import Iota, iota, zeros
from fuser_dist.ops.elementwise import tanh, where
from fuser_dist.ops.inlining import inlined
from fuser_dist.ops.pointwise import astype, marked, promoted
from fuser_dist.ops.shape import broadcast_to, reshape
from fuser_dist.ops.tensor_view import Operand, TensorView, apply, apply_all, as_view


def attention(
    q: Operand,
    k: Operand,
    v: Operand,
    causal: bool = False,
    scale: Operand = None,
    mask: Operand = None,
    dropout_p: Operand = 0.0,
    seed: Operand = None,
    softcap: Operand = None,
) -> TensorView:
    options = causal, scale, mask, dropout_p, seed, softcap
    return attention_forward(q, k, v, *options, equal_lengths=causal)[0]


def attention_forward(
    q: Operand,
    k: Operand,
    v: Operand,
    causal: bool = False,
    scale: Operand = None,
    mask: Operand = None,
    dropout_p: Operand = 0.0,
    seed: Operand = None,
    softcap: Operand = None,
    equal_lengths: bool = False,
) -> tuple[TensorView, TensorView]:
    """The result, and the log of each row's total. Under `causal`, query i sees keys 0 to i.

    Both are 0 for a row that sees no key.
    """
    batch, (q, k, v) = _operands(q, k, v, equal_lengths=equal_lengths)
    rows, wide = (*batch, *q.shape[1:3]), compute_dtype(q.dtype)
    scores = (*rows, k.shape[2])
    mask = None if mask is None else _checked_mask(mask, scores)
    if any(extent != 1 for extent in getattr(scale, "shape", ())):
        mask = _as_bias(q, k, _checked_scale(scale, scores, k.shape[1]), softcap, mask, scores)
        scale, softcap = 0.0, None
    op, parts = _call(q, k, v, causal, scale, softcap, dropout_p, seed)
    if not k.shape[2]:
        return zeros((*rows, v.shape[3]), q.dtype), zeros(rows, wide)
    if mask is not None and 0 not in rows:
        formula, leaves = inlined(mask, scores, wide)
        queries = marked(q, MaskedBy(), _four_axes(mask, batch, scores[-3:]))
        op, parts = replace(op, formula=formula), parts._replace(q=queries, leaves=tuple(leaves))
    if q.size and v.size:
        result, log_total = apply_all(op, *parts.operands())
    else:
        made = op.composite(*(own.tensor for own in parts.operands()))
        result, log_total = (TensorView(tensor, q.mesh or k.mesh or v.mesh) for tensor in made)
    if op.formula:
        log_total = reduction.sum(where(log_total == -math.inf, 0, log_total), -1)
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
    op, parts = _call(q, k, v, causal, scale, None, dropout_p, seed)
    if not op.is_plain:
        raise ShapeError("attention_backward: scale and dropout_p must be Python numbers")
    rows = q.shape[1:3]
    result, g = (_four_axes(astype(x, q.dtype), batch, (*rows, v.shape[3])) for x in (result, g))
    log_total = _four_axes(astype(log_total, compute_dtype(q.dtype))[..., None], batch, (*rows, 1))
    grads = apply_all(op.related(AttentionBackward), *parts.operands(), result, log_total, g)
    return tuple(reshape(grad, (*batch, *grad.shape[1:])) for grad in grads)


def _four_axes(x: TensorView, batch: Shape, last: Shape) -> TensorView:
    return reshape(broadcast_to(x, (*batch, *last)), (math.prod(batch), *last))


def _operands(*operands: Operand, equal_lengths: bool = False) -> tuple[Shape, list[TensorView]]:
    """The batch shape, and q, k and v with their batch axes as one."""
    q, k, v = promoted(*operands)
    _check(q, k, v, equal_lengths)
    batch = broadcast_shapes([x.shape[:-3] for x in (q, k, v)], "attention")
    return batch, [_four_axes(x, batch, x.shape[-3:]) for x in (q, k, v)]


def _call(
    q: TensorView,
    k: TensorView,
    v: TensorView,
    causal: bool,
    scale: Operand,
    softcap: Operand,
    dropout_p: Operand,
    seed: Operand,
) -> tuple[Attention, Parts]:
    """The op and its operands, without a mask."""
    wide = compute_dtype(q.dtype)
    scale = _number(max(q.shape[3], 1) ** -0.5 if scale is None else scale, wide, "scale")
    cap = 0.0 if softcap is None else _checked_cap(softcap, wide)
    p, stream = random.as_probability(dropout_p, "attention: dropout_p"), random.new_stream()
    p = _number(p, wide, "dropout_p")
    noise: tuple[TensorView, ...] = ()
    if isinstance(p, TensorView) or p:
        rows, keys = (*q.shape[:3], 1), k.shape[2]
        starts = apply(Iota(rows, tuple(n * keys for n in Layout.dense(rows).strides)))
        noise = random.as_seed(seed, "attention"), stream, starts, iota((1, 1, 1, keys), 3)
    salt = (stream.tensor.op.value,) if noise else ()  # type: ignore[union-attr]
    fixed = [own if isinstance(own, float) else None for own in (scale, p, cap)]
    op = Attention(bool(causal), fixed[0], fixed[1], salt, softcap=fixed[2])
    return op, Parts(q, k, v, scale, cap, p, noise, ())


def _number(x: Operand, dtype: DType, name: str) -> TensorView | float:
    if not isinstance(x, TensorView):
        return as_float(x, f"attention: {name}")
    if x.size != 1:
        raise ShapeError(f"attention: {name} must be one number, got the shape {x.shape}")
    return astype(reshape(x, ()), dtype)


def _checked_cap(softcap: Operand, dtype: DType) -> TensorView | float:
    cap = _number(softcap, dtype, "softcap")
    if isinstance(cap, float) and not 0 < cap < math.inf:
        raise ShapeError(f"attention: softcap must be a finite number above 0, got {softcap!r}")
    return cap


def _as_bias(
    q: TensorView,
    k: TensorView,
    scale: TensorView,
    softcap: Operand,
    mask: TensorView | None,
    scores: Shape,
) -> TensorView:
    """The finished scores. The op takes one scale, so with several it gets them as its bias."""
    bias: TensorView = reshape(Views().scores(q, k), scores) * scale
    if softcap is not None:
        cap = _checked_cap(softcap, compute_dtype(q.dtype))
        bias = cap * tanh(bias / cap)
    if mask is not None:
        bias = where(mask, bias, -math.inf) if mask.dtype == BOOL else bias + mask
    return bias


def _fitting(x: Operand, name: str, scores: Shape) -> TensorView:
    view = as_view(x)
    if broadcast_shapes([view.shape, scores], f"attention: {name} and scores") != scores:
        raise ShapeError(f"attention: {name} of shape {view.shape} does not fit scores {scores}")
    return view


def _checked_scale(scale: Operand, scores: Shape, key_heads: int) -> TensorView:
    """Refuses a shape that version 0.1.0 took too, and spread over the heads in another way."""
    view = _fitting(scale, "scale", scores)
    own, heads = view.shape[:-2], scores[:-2]
    grouped = (math.prod(heads[:-1]), key_heads, heads[-1] // max(key_heads, 1))
    if len(own) <= 3 and all(n in (1, m) for n, m in zip(own[::-1], grouped[::-1], strict=False)):
        numbers = np.arange(math.prod(own)).reshape(own)
        ours, released = (np.broadcast_to(numbers, n).ravel() for n in (heads, grouped))
        if (ours != released).any():
            raise ShapeError(
                f"attention: scale of shape {view.shape} is ambiguous: its axes before the last "
                f"two fit both [..., heads] = {heads} and [batch, key heads, heads of each] = "
                f"{grouped}; give it the shape {(*heads, *view.shape[-2:])}"
            )
    return view


def _checked_mask(mask: Operand, scores: Shape) -> TensorView:
    view = _fitting(mask, "mask", scores)
    if view.dtype.kind in "iu":
        raise ShapeError(
            f"attention: mask is {view.dtype.name}; a bool mask keeps, a float one is added"
        )
    return view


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
