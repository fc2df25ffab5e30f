"""Reductions and scans."""

from collections.abc import Callable
from typing import Any

from fuser_dist import TensorView, ops
from fuser_dist.ir.dtypes import FLOAT64, INT64, compute_dtype
from fuser_dist.ops.pointwise import widened
from fuser_dist.torch.aten.table import Lacking, Like, entry


def _over(op: Callable[..., Any], x: TensorView, dim: Any, out: Like, **options: Any) -> TensorView:
    """`op` over `dim`, where an empty list means all axes. `out` knows whether they are kept."""
    axis = None if dim in (None, [], ()) or not x.ndim else dim
    return ops.reshape(op(x, axis, **options), out.shape)


def _enter(op: Callable[..., Any], *names: str, casts: bool = True) -> None:
    def reduce(x: TensorView, dim: Any = None, keepdim: bool = False, *, out: Like) -> TensorView:
        return _over(op, ops.astype(x, out.dtype) if casts else x, dim, out)

    entry(*names)(reduce)


_enter(ops.sum, "sum")
_enter(ops.prod, "prod")
_enter(ops.mean, "mean")
_enter(ops.logsumexp, "logsumexp")
_enter(ops.max, "amax", "max.default")
_enter(ops.min, "amin", "min.default")
_enter(ops.any, "any.default", "any.dim")
_enter(ops.all, "all.default", "all.dim")
_enter(ops.argmax, "argmax", casts=False)
_enter(ops.argmin, "argmin", casts=False)


@entry("any.dims")
def _any(x: TensorView, dim: Any = None, keepdim: bool = False, *, out: Like) -> TensorView:
    return x != 0 if dim == [] else _over(ops.any, x, dim, out)


@entry("all.dims")
def _all(x: TensorView, dim: Any = None, keepdim: bool = False, *, out: Like) -> TensorView:
    return x != 0 if dim == [] else _over(ops.all, x, dim, out)


def extreme(find: Callable[..., TensorView], x: TensorView, dim: int) -> list[TensorView]:
    """The values that `find` points to, and their indices. Only those get a gradient."""
    x = x if x.ndim else ops.reshape(x, 1)
    index = find(x, dim, keepdims=True)
    value = ops.stop_gradient((ops.max if find is ops.argmax else ops.min)(x, dim, keepdims=True))
    chosen = ops.creation.iota(x.shape, dim) == index
    return [ops.pointwise.with_gradient(value, [x], lambda g: [ops.where(chosen, g, 0)]), index]


@entry("max.dim")
def _max(x: TensorView, dim: int, keepdim: bool = False, *, out: list[Like]) -> Any:
    return [ops.reshape(part, out[0].shape) for part in extreme(ops.argmax, x, dim)]


@entry("min.dim")
def _min(x: TensorView, dim: int, keepdim: bool = False, *, out: list[Like]) -> Any:
    return [ops.reshape(part, out[0].shape) for part in extreme(ops.argmin, x, dim)]


@entry("var.correction")
def _var(
    x: TensorView, dim: Any = None, *, correction: Any = 1, keepdim: Any = 0, out: Like
) -> Any:
    return _over(ops.var, x, dim, out, correction=correction)


@entry("std.correction")
def _std(
    x: TensorView, dim: Any = None, *, correction: Any = 1, keepdim: Any = 0, out: Like
) -> Any:
    return _over(ops.std, x, dim, out, correction=correction)


@entry("var_mean.correction")
def _var_mean(x: TensorView, dim: Any = None, *, out: list[Like], **options: Any) -> Any:
    return _var(x, dim, out=out[0], **options), _over(ops.mean, x, dim, out[1])


@entry("std_mean.correction")
def _std_mean(x: TensorView, dim: Any = None, *, out: list[Like], **options: Any) -> Any:
    return _std(x, dim, out=out[0], **options), _over(ops.mean, x, dim, out[1])


@entry("linalg_vector_norm")
def _norm(x: TensorView, p: float = 2, dim: Any = None, keepdim: Any = 0, *, out: Like) -> Any:
    """Its gradient at zero is zero."""
    x = ops.astype(x, compute_dtype(out.dtype))
    if p in (0, 1):
        return _over(ops.sum, ops.abs(x) if p else x != 0, dim, out)
    if abs(p) == float("inf"):
        return _over(ops.max if p > 0 else ops.min, ops.abs(x), dim, out)
    powers = ops.square(x) if p == 2 else ops.abs(ops.where(x == 0, 0, x)) ** p
    total = _over(ops.sum, powers, dim, out)
    total = ops.where(total == 0, 0, total)
    return ops.sqrt(total) if p == 2 else total ** (1 / p)


def _along(op: Callable[..., TensorView], x: TensorView, dim: int, out: Like) -> TensorView:
    return ops.reshape(op(ops.reshape(ops.astype(x, out.dtype), x.shape or 1), dim), x.shape)


@entry("cumsum.default")
def _cumsum(x: TensorView, dim: int, *, out: Like) -> TensorView:
    return _along(ops.cumulative_sum, x, dim, out)


@entry("cumprod.default")
def _cumprod(x: TensorView, dim: int, *, out: Like) -> TensorView:
    return _along(ops.cumulative_prod, x, dim, out)


@entry("_softmax")
def _softmax(x: TensorView, dim: int, half_to_float: bool, *, out: Like) -> TensorView:
    return _along(ops.softmax, x, dim, out)


@entry("_safe_softmax")
def _safe_softmax(x: TensorView, dim: int, dtype: Any = None, *, out: Like) -> TensorView:
    is_empty = ops.all(x == -float("inf"), dim if x.ndim else None, keepdims=True)
    return ops.where(is_empty, 0, _along(ops.softmax, ops.where(is_empty, 0, x), dim, out))


@entry("_log_softmax")
def _log_softmax(x: TensorView, dim: int, half_to_float: bool, *, out: Like) -> TensorView:
    return _along(ops.log_softmax, x, dim, out)


@entry("histc")
def _histc(x: TensorView, bins: int = 100, low: float = 0, high: float = 0) -> TensorView:
    if low == high:
        raise Lacking("a range that the data decides")
    x = ops.reshape(x, -1)
    wide = ops.astype(x, FLOAT64) if x.dtype.kind in "iu" else widened(x)
    inside = (wide >= low) & (wide <= high)
    place = ops.astype(ops.where(inside, (wide - low) * bins / (high - low), 0), INT64)
    return ops.scatter_add(ops.zeros(bins, INT64), ops.minimum(place, bins - 1), inside, 0)
