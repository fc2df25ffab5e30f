"""Numbers that must lie in a range: checked while tracing, or else when the program runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fuser_dist.errors import ShapeError
from fuser_dist.ir.dtypes import FLOAT64, FLOATS, INT64, DType
from fuser_dist.ir.index import Index
from fuser_dist.ir.nodes import Node, Reader
from fuser_dist.ops.arguments import shown
from fuser_dist.ops.creation import Full
from fuser_dist.ops.pointwise import Broadcasting
from fuser_dist.ops.tensor_view import Operand, TensorView, apply, as_view, is_number


@dataclass(frozen=True)
class CheckRange(Broadcasting):
    """Its operand, which is reported unless `low <= value <= high`. The range includes 0."""

    can_fail = True
    what: str
    low: int
    high: int

    def refusal(self, value: Any, line: str | None = None) -> ShapeError:
        message = f"{self.what} must lie between {self.low} and {self.high}, got {shown(value)}"
        return ShapeError(message, line)

    def error(self, bits: int, line: str | None = None) -> ShapeError:
        """From a kernel's report, which has the bits of a float64."""
        value = float(np.int64(bits).view(np.float64))
        return self.refusal(int(value) if value.is_integer() else value, line)

    def numpy(self, *arrays: np.ndarray) -> Any:
        (x,) = arrays
        bad = ~((x >= self.low) & (x <= self.high))
        if bad.any():
            raise self.error(int(x[bad].astype(np.float64).view(np.int64)[0]))
        return x

    def element(self, reader: Reader, node: Node, index: Sequence[Index]) -> Any:
        (value,) = self.operands(reader, node, index)
        wide = reader.compute("{0}", FLOAT64, value)
        form = f"{{0}} >= {self.low}.0 && {{0}} <= {self.high}.0 ? 0 : same_bits<int64>({{0}})"
        report = reader.checked(reader.compute(form, INT64, wide), 0, 1, node)
        return reader.compute("{0} ? 0 : {1}", node.outputs[0].dtype, report, value)

    def gradient(self, cotangents: Sequence[Any], inputs: Any, outputs: Any) -> Sequence[Any]:
        return cotangents


def within(x: Operand, low: int, high: int, what: str) -> Operand:
    """A number stays a number."""
    check = CheckRange(what, low, high)
    view = None if is_number(x) else as_view(x)
    known = view.tensor.op if view is not None and isinstance(view.tensor.op, Full) else None
    if view is not None and known is None:
        result = apply(check, view)
        result.weak = view.weak
        return result
    value = x if known is None else known.value
    if not low <= value <= high:
        raise check.refusal(value)
    return x


def fitting(x: Operand, dtype: DType) -> Operand:
    """`x`, after a check that a Python number, also a run-time one, fits an integer `dtype`."""
    is_weak = is_number(x) or (isinstance(x, TensorView) and x.weak)
    if not is_weak or dtype.kind not in "iu":
        return x
    if dtype == INT64 and not (isinstance(x, float) or getattr(x, "dtype", None) in FLOATS):
        return x
    limits = np.iinfo(dtype)
    return within(x, int(limits.min), int(limits.max), f"a number that becomes {dtype.name}")
