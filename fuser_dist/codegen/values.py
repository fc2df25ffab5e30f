"""`Value`: a pure CUDA expression, shared by all who ask for the same one."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from fuser_dist.ir import dtypes
from fuser_dist.ir.dtypes import DType, compute_dtype
from fuser_dist.ir.index import Index

_C_TYPES = {
    dtypes.INT8: "signed char",
    dtypes.UINT8: "unsigned char",
    dtypes.INT32: "int",
    dtypes.FLOAT32: "float",
    dtypes.FLOAT64: "double",
}
LANE = "lane"  # the variable of the innermost loop, over the elements of one vector


@cache
def stored_type(dtype: DType) -> str:
    return _C_TYPES.get(dtype) or dtype.name


def value_type(dtype: DType) -> str:
    return stored_type(compute_dtype(dtype))


def identity_literal(combine: str, dtype: DType) -> str:
    value = dtypes.identity(combine, dtype)
    if math.isinf(value):
        text = f"same_bits<float>({'0x7f800000u' if value > 0 else '0xff800000u'})"
    else:
        text = f"{int(value) + 1}LL - 1" if value < 0 else f"{int(value)}LL"
    return f"({value_type(dtype)})({text})"


class Packed(NamedTuple):
    """The type of `width` neighbours in memory."""

    dtype: DType
    width: int

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * self.width

    def __str__(self) -> str:
        return f"Pack<{stored_type(self.dtype)}, {self.width}>"


@dataclass(eq=False, slots=True)
class Value:
    form: str  # with {0}, {1}, ... for the operands
    ctype: str  # empty if `form` is a name that needs no statement
    operands: tuple["Value", ...]
    loops: frozenset[str]  # the loop variables that it changes with
    stage: int  # how many rounds of reductions must be over before it can be computed
    exact_in: DType | None = None  # a half-precision type that holds it without rounding
    unrounded: "Value | None" = None
    index: Index | None = None  # of an int64 that is an index
    cost: int = 0  # of the op that made it, without its operands
    packed: Packed | None = None  # of a load: its operands are an address, and a guard or a stride


class Values:
    def __init__(self) -> None:
        self._known: dict[object, Value] = {}

    def make(self, form: str, ctype: str, *operands: Value, loops: Iterable[str] = ()) -> Value:
        key = (form, ctype, operands)
        if key not in self._known:
            changes = frozenset(loops).union(*(operand.loops for operand in operands))
            stage = max((operand.stage for operand in operands), default=0)
            self._known[key] = Value(form, ctype, operands, changes, stage)
        return self._known[key]

    def named(self, name: str, loops: Iterable[str] = (), stage: int = 0) -> Value:
        """A variable that a scheduler declares itself."""
        value = self.make(name, "", loops=loops)
        value.stage = stage
        return value


def reachable(values: Iterable[Value], stops_at: Callable[[Value], bool]) -> Iterator[Value]:
    """Each value that these need, once. The operands of one that it `stops_at` are left out."""
    seen: set[Value] = set()
    stack = list(values)[::-1]
    while stack:
        value = stack.pop()
        if value not in seen:
            seen.add(value)
            if not stops_at(value):
                stack += value.operands[::-1]
            yield value
