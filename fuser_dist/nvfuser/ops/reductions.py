"""Reductions, scans and sorts."""

import builtins
import math
from collections.abc import Callable, Sequence
from typing import Any

from fuser_dist import ops
from fuser_dist.errors import ShapeError
from fuser_dist.ir import dtypes
from fuser_dist.nvfuser.axes import ONE, Axis, sized, unexpanded
from fuser_dist.nvfuser.enums import DataType, is_floating, stored_as
from fuser_dist.nvfuser.inference import lying_as
from fuser_dist.nvfuser.ops.pointwise import cast, check_signed
from fuser_dist.nvfuser.tensor_view import Reduction, TensorView, as_tensor, record, record_several
from fuser_dist.nvfuser.values import static
from fuser_dist.ops.arguments import as_axes, as_axis, as_ints, replaced
from fuser_dist.ops.pointwise import convert
from fuser_dist.ops.slicing import narrow
from fuser_dist.ops.sorting import Scan
from fuser_dist.ops.tensor_view import apply


def _dims(arg: TensorView, dims: Any, what: str) -> tuple[int, ...]:
    """As in PyTorch, no dims stand for all, and a 0-d tensor has the dim 0."""
    listed = () if dims is None else as_ints(dims, f"{what}: dims")
    if not listed or (not arg.ndim and listed in ((0,), (-1,))):
        return tuple(range(arg.ndim))
    return as_axes(listed, arg.ndim, what)


def _reduced(
    compute: Callable[..., Any],
    operands: Sequence[Any],
    dtype: DataType,
    dims: Sequence[int],
    keepdim: bool,
    combine: str | None = None,
    has_r: bool = True,
) -> TensorView:
    axes: list[Axis] = operands[0].axes
    if keepdim:
        return record(
            compute, operands, dtype, [ONE if i in dims else a for i, a in enumerate(axes)]
        )
    logical = [i for i, axis in enumerate(axes) if i not in dims or not axis.is_broadcast]
    places = {position: i for position, i in enumerate(logical) if i in dims}
    reduction = Reduction(0, places, combine) if has_r and places else None
    return record(
        compute, operands, dtype, [a for i, a in enumerate(axes) if i not in dims], reduction
    )


def _reduction(name: str) -> Callable[..., TensorView]:
    def op(
        arg: TensorView,
        dims: Any = None,
        keepdim: bool = False,
        dtype: DataType = DataType.Null,
        *,
        dim: int | None = None,
    ) -> TensorView:
        if isinstance(dims, DataType):
            dims, dtype = None, dims
        axes = _dims(as_tensor(arg, name), dim if dims is None else dims, name)
        if dtype is not DataType.Null:
            arg = arg if dtype is arg.type else cast(arg, dtype)
        elif name in ("sum", "prod") and arg.type in (DataType.Bool, DataType.Int32):
            dtype = DataType.Int
        else:
            dtype = arg.type
        if name in ("max", "min"):
            check_signed(dtype, name)

        def compute(x: Any) -> Any:
            return getattr(ops, name)(x, axes, keepdims=bool(keepdim))

        return _reduced(compute, [arg], dtype, axes, keepdim, name)

    op.__name__ = op.__qualname__ = name
    return op


sum, prod, max, min = map(_reduction, ("sum", "prod", "max", "min"))


def _floating(arg: TensorView, what: str) -> TensorView:
    if not is_floating(as_tensor(arg, what).type):
        raise ShapeError(f"{what} is not defined for {arg.type}")
    return arg


def var(arg: TensorView, dims: Any, correction: Any = 1, keepdim: bool = False) -> TensorView:
    axes = _dims(_floating(arg, "var"), dims, "var")
    operands = [arg, static(correction, "var: correction")]
    return _reduced(
        lambda x, n: ops.var(x, axes, n, bool(keepdim)),
        operands,
        arg.type,
        axes,
        keepdim,
        None,
        False,
    )


def _mean(arg: TensorView, axes: Sequence[int], keepdim: bool) -> TensorView:
    return _reduced(lambda x: ops.mean(x, axes, bool(keepdim)), [arg], arg.type, axes, keepdim)


def var_mean(
    arg: TensorView, dims: Any, correction: Any = 1, keepdim: bool = False
) -> tuple[TensorView, TensorView]:
    if stored_as(_floating(arg, "var_mean").type) in dtypes.HALVES:
        raise ShapeError(f"var_mean does not take {arg.type}: cast to Float first")
    return var(arg, dims, correction, keepdim), _mean(arg, _dims(arg, dims, "var_mean"), keepdim)


def welford(arg: TensorView, dims: Any) -> tuple[TensorView, TensorView, TensorView]:
    axes = _dims(_floating(arg, "welford"), dims, "welford")

    def squares(x: Any) -> Any:
        wide = ops.pointwise.widened(x)
        return ops.sum(ops.square(wide - ops.mean(wide, axes, keepdims=True)), axes)

    def count(x: Any) -> Any:
        return ops.full_like(ops.sum(x, axes), math.prod(x.shape[i] for i in axes), dtypes.INT64)

    return (
        _mean(arg, axes, False),
        _reduced(squares, [arg], arg.type, axes, False),
        _reduced(count, [arg], DataType.Index, axes, False),
    )


def _scan(combine: str, join: Callable[..., Any]) -> Callable[..., TensorView]:
    name = "cum" + combine

    def op(arg: TensorView, dim: int, init: Any = None) -> TensorView:
        axis = as_axis(dim, builtins.max(as_tensor(arg, name).ndim, 1), name)
        if combine in ("max", "min"):
            check_signed(arg.type, name)

        def compute(x: Any, start: Any) -> Any:
            x = ops.astype(
                x, dtypes.INT64 if x.dtype == dtypes.BOOL else dtypes.compute_dtype(x.dtype)
            )
            result = lying_as(apply(Scan(axis, combine), x), x) if x.ndim else x
            return result if start is None else join(convert(start, x.dtype), result)

        return record(compute, [arg, init], arg.type, unexpanded(arg.axes))

    op.__name__ = op.__qualname__ = name
    return op


cumsum, cumprod = _scan("sum", ops.add), _scan("prod", ops.multiply)
cummax, cummin = _scan("max", ops.maximum), _scan("min", ops.minimum)


def argsort(
    arg: TensorView, dim: int, descending: bool = False, stable: bool = False
) -> TensorView:
    """It is always stable."""
    axis = as_axis(dim, builtins.max(as_tensor(arg, "argsort").ndim, 1), "argsort")
    check_signed(arg.type, "argsort")
    return record(
        lambda x: lying_as(ops.argsort(x, axis, descending), x) if x.ndim else ops.zeros_like(x),
        [arg],
        DataType.Int,
        unexpanded(arg.axes),
    )


def topk(
    arg: TensorView, k: Any, dim: int = -1, largest: bool = True, sorted: bool = False
) -> tuple[TensorView, ...]:
    """The results are always sorted."""
    axis = as_axis(dim, as_tensor(arg, "topk").ndim, "topk")
    check_signed(arg.type, "topk")

    def compute(x: Any, count: int) -> Sequence[Any]:
        if largest or not 0 <= count <= x.shape[axis]:
            return ops.topk(x, count, axis)
        return [narrow(order(x, axis), axis, 0, count) for order in (ops.sort, ops.argsort)]

    axes = replaced(arg.axes, axis, sized(k))
    types = [(arg.type, axes), (DataType.Int, axes)]
    return record_several(compute, [arg, static(k, "topk: k")], types)
