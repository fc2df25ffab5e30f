"""The supported dtypes, and PyTorch's promotion among them."""

from collections.abc import Iterable
from functools import reduce
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from fuser_dist.errors import ShapeError

DType: TypeAlias = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
UINT8: DType = np.dtype(np.uint8)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
E4M3: DType = np.dtype(ml_dtypes.float8_e4m3fn)
E5M2: DType = np.dtype(ml_dtypes.float8_e5m2)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

HALVES = frozenset((FLOAT16, BFLOAT16))
FLOAT8S = frozenset((E4M3, E5M2))
NARROW_FLOATS = HALVES | FLOAT8S  # only for storage: arithmetic on them runs in float32
FLOATS = NARROW_FLOATS | {FLOAT32, FLOAT64}
ALL = (BOOL, INT8, UINT8, INT32, INT64, E4M3, E5M2, FLOAT16, BFLOAT16, FLOAT32, FLOAT64)
LARGEST_E4M3 = 448.0  # it has no infinity


def as_dtype(value: Any, what: str = "dtype") -> DType:
    try:
        dtype: DType = np.dtype(value).newbyteorder("=")
        if value is not None and dtype in ALL:
            return ALL[ALL.index(dtype)]
        value = dtype if value is not None else value
    except TypeError:
        pass
    raise ShapeError(f"{what} is {value}; supported are {', '.join(d.name for d in ALL)}")


def compute_dtype(dtype: DType) -> DType:
    """What arithmetic on `dtype` runs in."""
    return FLOAT32 if dtype in NARROW_FLOATS else dtype


def in_tf32(array: np.ndarray) -> np.ndarray:
    """float32, rounded to the 10 bits of fraction that tensor cores keep of it."""
    rounded = ((array.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)
    return np.where(np.isnan(array), array, rounded)


def _category(dtype: DType) -> int:
    return 2 if dtype in FLOATS else int(dtype != BOOL)


def _wider(a: DType, b: DType) -> DType:
    if a != b and (_category(a), a.itemsize) == (_category(b), b.itemsize):
        # PyTorch takes int8 with uint8 to int16, for which int32 stands in.
        return FLOAT32 if a in FLOATS else INT32
    return max(a, b, key=lambda d: (_category(d), d.itemsize))


def promote(arrays: Iterable[DType], zero_d: Iterable[DType], weak: Iterable[DType]) -> DType:
    """The result dtype: a later kind of operand only counts if its category is higher."""
    kinds = [list(arrays), list(zero_d), list(weak)]
    if kinds[0] or kinds[1]:
        kinds[2] = [FLOAT32 if dtype in FLOATS else dtype for dtype in kinds[2]]
    widest: list[DType] = [reduce(_wider, kind) for kind in kinds if kind]
    return max(widest, key=_category)


def identity(combine: str, dtype: DType) -> bool | int | float:
    """The value that leaves a "sum", "prod", "max" or "min" unchanged."""
    if combine in ("sum", "prod"):
        return int(combine == "prod")
    if dtype in FLOATS:
        most = LARGEST_E4M3 if dtype == E4M3 else np.inf
        return -most if combine == "max" else most
    if dtype == BOOL:
        return combine == "min"
    return int(np.iinfo(dtype).min if combine == "max" else np.iinfo(dtype).max)
