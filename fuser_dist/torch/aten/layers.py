"""Products, convolutions, pooling, norms, losses and attention, each kept whole."""

import math
from collections.abc import Sequence
from typing import Any

from fuser_dist import TensorView, ops
from fuser_dist.ir.dtypes import HALVES
from fuser_dist.ops.convolution import windows
from fuser_dist.ops.pointwise import widened
from fuser_dist.torch.aten.reductions import extreme
from fuser_dist.torch.aten.table import TABLE, Lacking, Like, aten, entry, own_entry

_WORTH_PADDING = 512  # rows and columns, from which a product outweighs a copy of its weight


@entry("matmul.default", "mm.default", "bmm.default", "mv", "dot", "vdot")
def _matmul(a: TensorView, b: TensorView) -> TensorView:
    return ops.matmul(a, b)


@entry("linear.default")
def _linear(x: TensorView, weight: TensorView, bias: TensorView | None = None) -> TensorView:
    """Tensor cores need rows of whole vectors, which a vocabulary such as 50257 does not give.

    The planner would pad the product alone. Padding the whole layer, with its bias, is faster.
    """
    count = weight.shape[0]
    is_large = weight.ndim == 2 and min(count, math.prod(x.shape[:-1])) >= _WORTH_PADDING
    is_whole = weight.mesh is None or weight.mesh.size == 1  # padding would undo a cut
    if count % 8 and is_large and is_whole and weight.dtype in HALVES:
        extra = (0, -count % 64)
        bias = bias if bias is None else ops.pad(ops.broadcast_to(bias, count), [extra])
        padded: TensorView = ops.linear(x, ops.pad(weight, [extra, (0, 0)]), bias)[..., :count]
        return padded
    return ops.linear(x, weight, bias)


@entry("addmm.default", "baddbmm.default", "addmv")
def _addmm(bias: TensorView, a: TensorView, b: TensorView, *, beta: Any = 1, alpha: Any = 1) -> Any:
    if a.dtype.kind in "iu":
        alpha, beta = int(alpha), int(beta)
    product = a @ b if alpha == 1 else (a @ b) * alpha
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


@entry("_grouped_mm")
def grouped_mm(x: TensorView, weights: TensorView, offs: Any = None, bias: Any = None) -> Any:
    if offs is None or bias is not None:
        raise Lacking("groups without offsets, or with a bias")
    return ops.grouped_mm(x, weights, offs)


# transformers' stand-in for the same op. It is named, since it exists only once that is imported.
TABLE["transformers::grouped_mm_fallback"] = TABLE[aten._grouped_mm.default]


@entry("convolution")
def _convolution(x: TensorView, weight: TensorView, bias: Any, *options: Any) -> TensorView:
    stride, padding, dilation, transposed, output_padding, groups = options
    if transposed:
        return ops.conv_transpose(
            x, weight, bias, stride, padding, output_padding, dilation, groups
        )
    return ops.conv(x, weight, bias, stride, padding, dilation, groups)


def _with_defaults(given: Sequence[Any], *defaults: Any) -> list[Any]:
    return [*given, *defaults[len(given) :]]


def _each(values: Any, count: int) -> Sequence[int]:
    values = [values] if isinstance(values, int) else values
    return [*values] * (count // len(values))


def _pooled(x: TensorView, fill: Any, shape: Sequence[int], *options: Sequence[int]) -> TensorView:
    """The windows of the last axes, as many as `shape` says, with their taps on a new last axis."""
    first = x.ndim - len(shape)
    for i, (count, size, stride, padding, dilation) in enumerate(zip(shape, *options, strict=True)):
        axis = first + i
        needed = (count - 1) * stride + (size - 1) * dilation + 1
        widths = [(0, 0)] * x.ndim
        widths[axis] = padding, max(needed - padding - x.shape[axis], 0)
        x = ops.pad(x, widths, fill)[(*[slice(None)] * axis, slice(needed))]
        x = ops.moveaxis(windows(x, axis, size, stride, dilation), axis, -1)
    return ops.reshape(x, (*x.shape[: first + len(shape)], math.prod(options[0])))


def _enter_pools(count: int) -> None:
    @entry(f"max_pool{count}d_with_indices")
    def max_pool(x: TensorView, size: Any, *given: Any, out: list[Like]) -> Any:
        stride, padding, dilation = _with_defaults(given, (), 0, 1)[:3]
        options = [_each(n, count) for n in (size, stride or size, padding, dilation)]
        shape, area = out[0].shape[-count:], x.shape[-count:]
        lowest = -math.inf if x.dtype.kind not in "iu" else ops.iinfo(x.dtype).min
        values, tap = extreme(ops.argmax, _pooled(x, lowest, shape, *options), -1)
        places = _pooled(ops.reshape(ops.arange(math.prod(area)), area), -1, shape, *options)
        index = ops.take_along_axis(ops.expand_dims(places, range(x.ndim - count)), tap)
        return values[..., 0], index[..., 0]

    @entry(f"avg_pool{count}d")
    def avg_pool(x: TensorView, size: Any, *given: Any, out: Like) -> Any:
        stride, padding, _, counts_padding, divisor = _with_defaults(given, (), 0, 0, True, None)
        if x.dtype.kind in "iu":
            raise Lacking("averages of integers")
        size, stride, padding, one, zero = (
            _each(n, count) for n in (size, stride or size, padding, 1, 0)
        )
        shape, area = out.shape[-count:], x.shape[-count:]
        total = ops.sum(_pooled(widened(x), 0, shape, size, stride, padding, one), -1)
        if counts_padding:
            area, padding = tuple(n + 2 * p for n, p in zip(area, padding, strict=True)), zero
        counted = _pooled(ops.ones(area, total.dtype), 0, shape, size, stride, padding, one)
        return total / (divisor or ops.sum(counted, -1))


_enter_pools(2)
_enter_pools(3)


def _normalized(op: Any, x: TensorView, shape: Sequence[int], *affine: Any, eps: float) -> Any:
    """`op` over the last axes, which have `shape`."""
    rows = ops.reshape(x, (*x.shape[: x.ndim - len(shape)], math.prod(shape)))
    return ops.reshape(
        op(rows, *(w if w is None else ops.reshape(w, -1) for w in affine), eps), x.shape
    )


@entry("layer_norm.default")
def _layer_norm(
    x: TensorView, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Any:
    return _normalized(ops.layer_norm, x, shape, weight, bias, eps=eps)


@entry("rms_norm.default")
def _rms_norm(x: TensorView, shape: Any, weight: Any = None, eps: float | None = None) -> Any:
    eps = float(ops.finfo(widened(x).dtype).eps) if eps is None else eps
    return _normalized(ops.rms_norm, x, shape, weight, eps=eps)


@entry("group_norm.default")
def _group_norm(
    x: TensorView, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Any:
    rows = ops.reshape(widened(x), (x.shape[0], groups, math.prod(x.shape[1:]) // groups))
    result, by_channel = (
        ops.reshape(ops.layer_norm(rows, eps=eps), x.shape),
        (-1, *[1] * (x.ndim - 2)),
    )
    result = result if weight is None else result * ops.reshape(weight, by_channel)
    return result if bias is None else result + ops.reshape(bias, by_channel)


@entry("cross_entropy_loss.default")
def _cross_entropy(
    logits: TensorView,
    labels: TensorView,
    weight: Any = None,
    reduction: int = 1,
    ignore_index: int = -100,
    smoothing: float = 0.0,
    *,
    out: Like,
) -> TensorView:
    if weight is not None or labels.shape == logits.shape:
        raise Lacking("weights of classes, and probabilities as labels")
    logits = ops.moveaxis(ops.astype(logits, out.dtype), min(logits.ndim - 1, 1), -1)
    how = ("none", "mean", "sum")[reduction]
    return ops.cross_entropy(logits, labels, ignore_index, smoothing, how)


@entry("dropout.default")
def _dropout(x: TensorView, p: float, train: bool, *, seed: TensorView) -> TensorView:
    return ops.dropout(x, p if train else 0.0, seed)


@entry("native_dropout")
def _native_dropout(x: TensorView, p: float, train: bool | None, *, seed: TensorView) -> Any:
    factors = _dropout(ops.ones(x.shape, widened(x).dtype), p, train is not False, seed=seed)
    return x * factors, factors != 0


@own_entry
@entry("scaled_dot_product_attention.default")
def attention(
    q: TensorView,
    k: TensorView,
    v: TensorView,
    mask: TensorView | None = None,
    dropout_p: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    softcap: float | None = None,
    seed: TensorView,
) -> TensorView:
    if causal and q.shape[-2] != k.shape[-2]:
        if mask is not None:
            raise Lacking("a mask beside is_causal")
        mask, causal = ops.arange(q.shape[-2])[:, None] >= ops.arange(k.shape[-2]), False
    options = causal, scale, mask, dropout_p, seed, softcap
    if q.ndim == 2:
        return ops.squeeze(ops.attention(q[None], k[None], v[None], *options), 0)
    return ops.attention(q, k, v, *options)
