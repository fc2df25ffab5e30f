"""Tensors from Python values, and regular grids. All are compositions."""

from typing import Any

import numpy as np

from fuser_dist.errors import ShapeError
from fuser_dist.ir.dtypes import FLOAT32, FLOAT64, FLOATS, as_dtype
from fuser_dist.mesh.device_mesh import DeviceMesh
from fuser_dist.mesh.spec import SpecLike
from fuser_dist.ops.arguments import as_int, as_shape
from fuser_dist.ops.creation import Iota, full, iota, placed, zeros, zeros_like
from fuser_dist.ops.elementwise import floor, where
from fuser_dist.ops.pointwise import astype
from fuser_dist.ops.ranges import fitting
from fuser_dist.ops.shape import broadcast_to, reshape
from fuser_dist.ops.slicing import stack
from fuser_dist.ops.tensor_view import Operand, TensorView, apply, as_view, is_number

# Every rank must hold the same values, so even these are filled.
empty, empty_like = zeros, zeros_like


def _only_numbers(values: Any) -> bool:
    if isinstance(values, list | tuple | range):
        return all(map(_only_numbers, values))
    return is_number(values)


def asarray(
    obj: Any,
    dtype: Any = None,
    *,
    copy: bool | None = None,
    mesh: DeviceMesh | None = None,
    spec: SpecLike = None,
) -> TensorView:
    if not isinstance(obj, list | tuple | range):
        view = as_view(obj)
        result = full(view.shape, view, dtype)
    elif _only_numbers(obj):
        try:
            array = np.array(obj)
        except ValueError:
            raise ShapeError("asarray: the nested lists differ in length") from None
        default = FLOAT32 if array.dtype == FLOAT64 else array.dtype
        dtype = as_dtype(default if dtype is None else dtype)
        if array.size and array.dtype.kind in "if":
            for extreme in (array.min(), array.max()):
                fitting(extreme.item(), dtype)
        result = as_view(array.astype(dtype))
    else:
        result = stack([asarray(item, dtype) for item in obj])
    return placed(result, mesh, spec)


def from_dlpack(x: Any, *, copy: bool | None = None) -> TensorView:
    return as_view(x)


def eye(
    n_rows: int,
    n_cols: int | None = None,
    k: int = 0,
    dtype: Any = None,
    *,
    mesh: DeviceMesh | None = None,
    spec: SpecLike = None,
) -> TensorView:
    shape = as_shape((n_rows, n_rows if n_cols is None else n_cols), "eye: shape")
    on_diagonal = apply(Iota(shape, (-1, 1))) == as_int(k, "eye: k")
    return placed(astype(on_diagonal, FLOAT32 if dtype is None else dtype), mesh, spec)


def linspace(
    start: Operand,
    stop: Operand,
    num: int = 50,
    endpoint: bool = True,
    dtype: Any = None,
    *,
    mesh: DeviceMesh | None = None,
    spec: SpecLike = None,
) -> TensorView:
    dtype = FLOAT32 if dtype is None else as_dtype(dtype)
    first = astype(fitting(start, dtype), FLOAT64)
    last = astype(fitting(stop, dtype) if endpoint else stop, FLOAT64)
    if first.ndim or last.ndim:
        raise ShapeError("linspace: start and stop must be scalars")
    at = iota(as_shape(num, "linspace: num"), 0)
    steps = max(at.size - bool(endpoint), 1)
    result = where(at == steps, last, astype(at, FLOAT64) * ((last - first) / steps) + first)
    if not endpoint and is_number(start) and is_number(stop):
        fitting(start + (stop - start) * (steps - 1) // steps, dtype)
    return placed(astype(result if dtype in FLOATS else floor(result), dtype), mesh, spec)


def meshgrid(*arrays: Operand, indexing: str = "xy") -> tuple[TensorView, ...]:
    if indexing not in ("xy", "ij"):
        raise ShapeError(f"meshgrid: indexing must be 'xy' or 'ij', got {indexing!r}")
    lines, axes = [as_view(array) for array in arrays], list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    shape = [lines[axis].size for axis in axes]
    return tuple(
        broadcast_to(reshape(line, [n if i == axis else 1 for i, n in enumerate(shape)]), shape)
        for line, axis in zip(lines, axes, strict=True)
    )
