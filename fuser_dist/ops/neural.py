"""Activations, norms and losses. All are compositions of primitives."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fuser_dist.errors import ShapeError
from fuser_dist.ir.nodes import Tensor
from fuser_dist.ops import reduction as reduce
from fuser_dist.ops.arguments import as_axis
from fuser_dist.ops.creation import iota
from fuser_dist.ops.elementwise import (
    erf,
    exp,
    log,
    multiply,
    reciprocal,
    rsqrt,
    sigmoid,
    square,
    where,
)
from fuser_dist.ops.indexing import as_index, checked, gather
from fuser_dist.ops.pointwise import (
    Broadcasting,
    astype,
    float_dtype,
    stop_gradient,
    widened,
    with_gradient,
)
from fuser_dist.ops.ranges import within
from fuser_dist.ops.shape import expand_dims, reshape
from fuser_dist.ops.tensor_view import Operand, TensorView, apply, as_view, is_number

# The tanh form of GELU is x * sigmoid(x * (_LINEAR + _CUBIC * x * x)).
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = _LINEAR * 0.044715


@dataclass(frozen=True)
class TanhGelu(Broadcasting):
    """Stays one node until a GEMM has had the chance to take it as its epilogue."""

    CUDA = f"{{0}} * logistic({{0}} * ({_LINEAR}f + {_CUBIC}f * ({{0}} * {{0}})))"

    @property
    def cost(self) -> int:
        return 16

    def numpy(self, *arrays: np.ndarray) -> Any:
        (x,) = arrays
        return x / (1 + np.exp(-x * (_LINEAR + _CUBIC * x * x)))

    def composite(self, *inputs: Tensor) -> Sequence[Tensor]:
        x = widened(TensorView(inputs[0]))
        return [astype(x * sigmoid(x * (_LINEAR + _CUBIC * square(x))), inputs[0].dtype).tensor]

    def gradient(self, cotangents: Sequence[Any], inputs: Any, outputs: Any) -> Sequence[Any]:
        x = widened(inputs[0])
        squared = square(x)
        gate = sigmoid(x * (_LINEAR + _CUBIC * squared))
        slope = gate * (1 - gate) * x * (_LINEAR + 3 * _CUBIC * squared)
        return [widened(cotangents[0]) * (gate + slope)]


def gelu(x: Operand, approximate: str = "none") -> TensorView:
    x = as_view(x)
    if approximate == "tanh":
        return apply(TanhGelu(), astype(x, float_dtype(x)))
    if approximate != "none":
        raise ShapeError(f"gelu: approximate must be 'none' or 'tanh', got {approximate!r}")
    wide = widened(x)
    return astype(0.5 * wide * (1 + erf(wide * math.sqrt(0.5))), float_dtype(x))


def silu(x: Operand) -> TensorView:
    x = as_view(x)
    wide = widened(x)
    return astype(wide * sigmoid(wide), float_dtype(x))


def below_maximum(x: TensorView, axis: int) -> TensorView:
    """`x` less its maximum along `axis`, which a softmax ignores."""
    return x - stop_gradient(reduce.max(x, axis, keepdims=True)) if x.shape[axis] else x


def softmax(x: Operand, axis: int = -1) -> TensorView:
    x = as_view(x)
    axis = as_axis(axis, x.ndim, "softmax")
    powers = exp(below_maximum(widened(x), axis))
    result = astype(powers * reciprocal(reduce.sum(powers, axis, keepdims=True)), float_dtype(x))

    def gradient(g: TensorView) -> list[TensorView]:
        g, y = widened(g), widened(result)
        return [y * (g - reduce.sum(g * y, axis, keepdims=True))]

    return with_gradient(result, [x], gradient)


def log_softmax(x: Operand, axis: int = -1) -> TensorView:
    x = as_view(x)
    axis = as_axis(axis, x.ndim, "log_softmax")
    shifted = below_maximum(widened(x), axis)
    result = shifted - log(reduce.sum(exp(shifted), axis, keepdims=True))

    def gradient(g: TensorView) -> list[TensorView]:
        return [widened(g) - exp(result) * reduce.sum(widened(g), axis, keepdims=True)]

    return with_gradient(astype(result, float_dtype(x)), [x], gradient)


def _normalize(
    x: Operand, centered: bool, eps: Operand, what: str, **affine: Operand
) -> TensorView:
    x = as_view(x)
    as_axis(-1, x.ndim, what)
    wide = widened(x)
    spread = wide - reduce.mean(wide, -1, keepdims=True) if centered else wide
    eps = as_view(eps)
    scale = rsqrt(reduce.mean(square(spread), -1, keepdims=True) + eps)
    unit = spread * scale

    def gradient(g: TensorView) -> list[TensorView]:
        projection = reduce.mean(g * unit, -1, keepdims=True)
        along = g - unit * projection
        return [
            scale * (along - reduce.mean(g, -1, keepdims=True) if centered else along),
            -0.5 * x.shape[-1] * square(scale) * projection,
        ]

    result = with_gradient(unit, [wide, eps], gradient)
    for name, value in affine.items():
        if value is not None:
            value = astype(value, wide.dtype)
            if value.shape != x.shape[-1:]:
                raise ShapeError(
                    f"{what}: {name} of shape {value.shape} does not fit x of shape {x.shape}"
                )
            result = result * value if name == "weight" else result + value
    return astype(result, float_dtype(x))


def layer_norm(
    x: Operand, weight: Operand = None, bias: Operand = None, eps: Operand = 1e-5
) -> TensorView:
    return _normalize(x, True, eps, "layer_norm", weight=weight, bias=bias)


def rms_norm(x: Operand, weight: Operand = None, eps: Operand = 1e-6) -> TensorView:
    return _normalize(x, False, eps, "rms_norm", weight=weight)


def _weighed(x: TensorView, weight: Operand) -> TensorView:
    """With the weight 0, even an infinite term drops out."""
    return multiply(where(weight == 0, 0, x), weight)


def cross_entropy(
    logits: Operand,
    labels: Operand,
    ignore_index: Operand = -100,
    label_smoothing: Operand = 0.0,
    reduction: str = "mean",
) -> TensorView:
    logits, labels = as_view(logits), as_index(labels, "cross_entropy")
    if not logits.ndim or labels.shape != logits.shape[:-1] or not logits.shape[-1]:
        raise ShapeError(
            f"cross_entropy: labels of shape {labels.shape} do not fit "
            f"logits of shape {logits.shape}, whose last axis holds the classes"
        )
    if reduction not in ("mean", "sum", "none"):
        raise ShapeError(
            f"cross_entropy: reduction must be 'mean', 'sum' or 'none', got {reduction!r}"
        )
    label_smoothing = within(label_smoothing, 0, 1, "cross_entropy: label_smoothing")
    smooths = not is_number(label_smoothing) or label_smoothing != 0
    x, classes = widened(logits), logits.shape[-1]
    labels = expand_dims(labels, -1)
    counts = labels != ignore_index
    labels = checked(where(counts, labels, 0), classes, "cross_entropy")

    top = stop_gradient(reduce.max(x, -1, keepdims=True))
    log_total = log(reduce.sum(exp(x - top), -1, keepdims=True))
    gap = top - gather(x, labels, x.ndim - 1)
    mean_gap = reduce.mean(top - x, -1, keepdims=True)
    mixed = (
        _weighed(gap, 1 - label_smoothing) + _weighed(mean_gap, label_smoothing) if smooths else gap
    )

    def gradient(g: TensorView) -> list[TensorView]:
        target = astype(iota(x.shape, -1) == labels, x.dtype)
        if smooths:
            target = (1 - label_smoothing) * target + label_smoothing / classes
        return [
            where(counts, g * (exp(x - top - log_total) - target), 0),
            where(counts, g * (mean_gap - gap), 0),
        ]

    losses = with_gradient(
        where(counts, mixed + log_total, 0), [x, as_view(label_smoothing)], gradient
    )
    losses = reshape(losses, logits.shape[:-1])
    if reduction != "none":
        losses = reduce.sum(losses)
    if reduction == "mean":
        losses = losses / reduce.sum(counts, dtype=x.dtype)
    return astype(losses, float_dtype(logits))
