"""NumPy's usual methods, which `TensorView` inherits. Each one calls the op of that meaning."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from fuser_dist import ops
from fuser_dist.errors import ShapeError, TraceError, public
from fuser_dist.ir.dtypes import FLOATS
from fuser_dist.ops.arguments import as_int

if TYPE_CHECKING:
    from fuser_dist.ops.subscripts import At
    from fuser_dist.ops.tensor_view import TensorView


def _method(name: str, **renamed: str) -> Callable[..., "TensorView"]:
    """The op as a method. `renamed` maps NumPy's keywords to the standard's.

    It also takes `dtype` and `out`, which NumPy passes on from `np.mean(x)` and the like.
    """

    def method(x: Any, *args: Any, dtype: Any = None, out: None = None, **kwargs: Any) -> Any:
        if out is not None:
            raise TraceError(f"{name}: traced values are immutable, so there is no out=")
        if dtype is not None and name in ("sum", "prod"):
            kwargs["dtype"] = dtype
        elif dtype is not None:
            x = ops.astype(x, dtype)
        return getattr(ops, name)(x, *args, **{renamed.get(k, k): v for k, v in kwargs.items()})

    return method


class NumPyMethods:
    sum, prod, mean = _method("sum"), _method("prod"), _method("mean")
    var, std = _method("var", ddof="correction"), _method("std", ddof="correction")
    max, min = _method("max"), _method("min")
    argmax, argmin = _method("argmax"), _method("argmin")
    any, all = _method("any"), _method("all")
    sort, argsort = _method("sort"), _method("argsort")
    squeeze, swapaxes, diagonal = _method("squeeze"), _method("swapaxes"), _method("diagonal")
    take, repeat, clip, dot = _method("take"), _method("repeat"), _method("clip"), _method("dot")
    searchsorted, nonzero = _method("searchsorted"), _method("nonzero")
    conj, copy = _method("conj"), _method("real")
    real, imag = property(_method("real")), property(_method("imag"))

    @property
    def at(self: Any) -> "At":
        return ops.subscripts.At(self)

    @property
    def itemsize(self: Any) -> int:
        return int(self.dtype.itemsize)

    @property
    def nbytes(self: Any) -> int:
        return int(self.size * self.itemsize)

    def transpose(self: Any, *axes: Any) -> "TensorView":
        order = axes[0] if len(axes) == 1 else axes or None
        return ops.permute_dims(self, range(self.ndim)[::-1] if order is None else order)

    @public
    def flatten(self: Any) -> "TensorView":
        return ops.reshape(self, self.size)

    ravel = flatten

    @public
    def cumsum(self: Any, axis: int | None = None, dtype: Any = None) -> "TensorView":
        return ops.cumulative_sum(self.ravel() if axis is None else self, axis, dtype)

    @public
    def cumprod(self: Any, axis: int | None = None, dtype: Any = None) -> "TensorView":
        return ops.cumulative_prod(self.ravel() if axis is None else self, axis, dtype)

    @public
    def trace(self: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> "TensorView":
        return ops.sum(ops.diagonal(self, offset, axis1, axis2), -1)

    @public
    def round(self: Any, decimals: int = 0) -> "TensorView":
        decimals = as_int(decimals, "round: decimals")
        if abs(decimals) > sys.float_info.max_10_exp:
            raise ShapeError(f"round: decimals must lie between -308 and 308, got {decimals}")
        if decimals == 0 or (decimals > 0 and self.dtype not in FLOATS):
            return ops.round(self)
        x = ops.pointwise.widened(self) if self.dtype in FLOATS else ops.astype(self, "float64")
        scale = 10.0 ** abs(decimals)
        rounded = ops.round(x * scale) / scale if decimals > 0 else ops.round(x / scale) * scale
        return ops.astype(rounded, self.dtype)

    def __array_namespace__(self, *, api_version: str | None = None) -> ModuleType:
        return ops
