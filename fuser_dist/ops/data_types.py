"""The standard's questions about dtypes. They need no traced function."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from fuser_dist.errors import ShapeError
from fuser_dist.ir import dtypes
from fuser_dist.ir.dtypes import BOOL, FLOAT32, FLOATS, INT64, DType, as_dtype
from fuser_dist.ops.arguments import MOST_AXES
from fuser_dist.ops.creation import number_dtype
from fuser_dist.ops.tensor_view import TensorView, is_number

_SIGNED = {dtype for dtype in dtypes.ALL if dtype.kind == "i"}
_UNSIGNED = {dtype for dtype in dtypes.ALL if dtype.kind == "u"}
_KINDS = {
    "bool": {BOOL},
    "signed integer": _SIGNED,
    "unsigned integer": _UNSIGNED,
    "integral": _SIGNED | _UNSIGNED,
    "real floating": set(FLOATS),
    "complex floating": set(),
    "numeric": _SIGNED | _UNSIGNED | FLOATS,
}


def _is_array(value: Any) -> bool:
    return isinstance(getattr(value, "dtype", None), np.dtype)


def _dtype_of(value: Any) -> DType:
    return as_dtype(value.dtype if _is_array(value) else value)


def result_type(*arrays_and_dtypes: Any) -> DType:
    """A dtype counts as a tensor with axes."""
    if not arrays_and_dtypes:
        raise ShapeError("result_type needs a tensor, a dtype or a number")
    arrays: list[DType] = []
    zero_d: list[DType] = []
    weak: list[DType] = []
    for x in arrays_and_dtypes:
        if is_number(x) or (isinstance(x, TensorView) and x.weak):
            dtype = number_dtype(x) if is_number(x) else x.dtype
            weak.append(FLOAT32 if dtype in FLOATS else dtype)
        else:
            (zero_d if _is_array(x) and not x.shape else arrays).append(_dtype_of(x))
    return dtypes.promote(arrays, zero_d, weak)


def can_cast(from_: Any, to: Any) -> bool:
    """Whether promotion with `to` gives `to`."""
    return result_type(_dtype_of(from_), as_dtype(to)) == as_dtype(to)


def isdtype(dtype: Any, kind: Any) -> bool:
    if isinstance(kind, tuple):
        return any(isdtype(dtype, one) for one in kind)
    if isinstance(kind, str) and kind not in _KINDS:
        raise ShapeError(f"isdtype: kind must be a dtype or one of {list(_KINDS)}, got {kind!r}")
    return as_dtype(dtype) in (_KINDS[kind] if isinstance(kind, str) else {as_dtype(kind)})


@dataclass(frozen=True)
class FloatInfo:
    """Python numbers, so that they never widen a tensor."""

    dtype: DType
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float


def finfo(type: Any) -> FloatInfo:
    dtype = _dtype_of(type)
    if dtype not in FLOATS:
        raise ShapeError(f"finfo is not defined for {dtype.name}")
    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    limits = (info.eps, info.max, info.min, info.smallest_normal)
    return FloatInfo(dtype, info.bits, *map(float, limits))


def iinfo(type: Any) -> "np.iinfo[Any]":
    dtype = _dtype_of(type)
    if dtype not in _KINDS["integral"]:
        raise ShapeError(f"iinfo is not defined for {dtype.name}")
    return np.iinfo(dtype)


class NamespaceInfo:
    """The standard's `__array_namespace_info__`. Meshes take the place of devices."""

    def capabilities(self) -> dict[str, Any]:
        return {
            "boolean indexing": False,
            "data-dependent shapes": False,
            "max dimensions": MOST_AXES,
        }

    def default_device(self) -> None:
        return None

    def devices(self) -> list[None]:
        return [None]

    def default_dtypes(self, *, device: None = None) -> dict[str, DType]:
        return {"real floating": FLOAT32, "integral": INT64, "indexing": INT64}

    def dtypes(self, *, device: None = None, kind: Any = None) -> dict[str, DType]:
        return {d.name: d for d in dtypes.ALL if kind is None or isdtype(d, kind)}
