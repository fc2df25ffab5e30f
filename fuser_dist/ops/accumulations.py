"""Compositions of reductions and scans."""

import math
from typing import Any

from fuser_dist.errors import ShapeError
from fuser_dist.ir.dtypes import BOOL, FLOATS, INT64, compute_dtype
from fuser_dist.ops import reduction as reduce
from fuser_dist.ops.arguments import Axes, as_axes, as_axis, as_int, replaced
from fuser_dist.ops.arranging import broadcast_arrays
from fuser_dist.ops.creation import full
from fuser_dist.ops.elementwise import exp, isinf, isnan, log, sign, where
from fuser_dist.ops.pointwise import (
    astype,
    float_dtype,
    promoted,
    stop_gradient,
    widened,
    with_gradient,
)
from fuser_dist.ops.shape import broadcast_to, squeeze
from fuser_dist.ops.slicing import concat, narrow, pad_axis, pick_range
from fuser_dist.ops.sorting import Scan
from fuser_dist.ops.tensor_view import Operand, TensorView, apply, as_view


def _times(a: TensorView, b: TensorView) -> TensorView:
    """A product in which zero beats infinity: what does not count has no gradient."""
    product = a * b
    return where(isnan(product) & ((a == 0) | (b == 0)), 0, product)


def logsumexp(
    a: Operand,
    axis: Axes = None,
    b: Operand = None,
    keepdims: bool = False,
    return_sign: bool = False,
) -> Any:
    """`log(sum(b * exp(a)))`, without overflow."""
    operands = broadcast_arrays(*promoted(a, b)) if b is not None else [as_view(a)]
    x, *scale = map(widened, operands)
    axes = as_axes(axis, x.ndim, "logsumexp")
    counted = where(scale[0] == 0, -math.inf, x) if scale else x
    if x.size:
        top = stop_gradient(reduce.max(counted, axes, keepdims=True))
    else:
        top = full((), -math.inf, x.dtype)
    # Infinity less itself would be NaN.
    powers = exp(where(isinf(top) & (x == top), 0, x - top))
    terms = _times(powers, scale[0]) if scale else powers
    total = reduce.sum(terms, axes, keepdims=True)

    def gradient(g: TensorView) -> list[TensorView]:
        share = where(top == -math.inf, 0, g / total)
        return [share * terms, share * powers][: 1 + len(scale)]

    result = with_gradient(log(abs(total) if return_sign else total) + top, [x, *scale], gradient)

    def finished(value: TensorView) -> TensorView:
        return astype(value if keepdims else squeeze(value, axes), float_dtype(operands[0]))

    if return_sign:
        return finished(result), finished(where(top == -math.inf, 0, sign(total)))
    return finished(result)


def count_nonzero(x: Operand, axis: Axes = None, keepdims: bool = False) -> TensorView:
    return reduce.sum(astype(x, BOOL), axis, keepdims=keepdims)


def _running_product(x: TensorView, axis: int) -> TensorView:
    extent = x.shape[axis]
    if extent < 2:
        return x

    def ahead(value: TensorView, by: int) -> TensorView:
        return pad_axis(narrow(value, axis, by, extent), axis, 0, by)

    def gradient(g: TensorView) -> list[TensorView]:
        """The product before each element, times `later[i] = g[i] + x[i+1] * later[i+1]`.

        Dividing the results by `x` would fail at zeros, so the recurrence is solved by doubling.
        """
        later, factors, reach = g, ahead(x, 1), 1
        while reach < extent:
            later = later + _times(factors, ahead(later, reach))
            factors, reach = _times(factors, ahead(factors, reach)), 2 * reach
        return [_times(pad_axis(narrow(result, axis, 0, extent - 1), axis, 1, 0, 1), later)]

    result = with_gradient(apply(Scan(axis, "prod"), x), [x], gradient)
    return result


def cumulative_prod(
    x: Operand, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> TensorView:
    x = as_view(x)
    if axis is None and x.ndim != 1:
        raise ShapeError(f"cumulative_prod: x of shape {x.shape} needs an axis")
    axis = as_axis(0 if axis is None else axis, x.ndim, "cumulative_prod")
    result = reduce.accumulated_dtype(x, dtype)
    wide = astype(astype(x, result), compute_dtype(result) if result in FLOATS else INT64)
    return pad_axis(astype(_running_product(wide, axis), result), axis, int(include_initial), 0, 1)


def diff(
    x: Operand, n: int = 1, axis: int = -1, prepend: Operand = None, append: Operand = None
) -> TensorView:
    result = as_view(x)
    axis, n = as_axis(axis, result.ndim, "diff"), as_int(n, "diff: n")
    if n < 0:
        raise ShapeError(f"diff: n must be 0 or more, got {n}")
    if n:
        parts = promoted(*(part for part in (prepend, result, append) if part is not None))
        edge = replaced(result.shape, axis, 1)
        result = concat([part if part.ndim else broadcast_to(part, edge) for part in parts], axis)
    for _ in range(min(n, result.shape[axis])):
        all_of = range(result.shape[axis])
        later, earlier = (pick_range(result, axis, own) for own in (all_of[1:], all_of[:-1]))
        result = later != earlier if result.dtype == BOOL else later - earlier
    return result
