"""A definition as it is recorded: values whose sizes are not known yet, and how to trace each."""

import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fuser_dist.errors import ShapeError, TraceError, user_line
from fuser_dist.ir import trees
from fuser_dist.mesh.device_mesh import DeviceMesh
from fuser_dist.nvfuser.enums import DataType, is_floating, stored_as
from fuser_dist.nvfuser.pytorch_utils import torch_dtype_to_nvfuser_dtype

defining: ContextVar["Fusion | None"] = ContextVar("defining", default=None)


class Output(NamedTuple):
    value: Any
    overwrites: Any  # an input, or None


class Twin(NamedTuple):
    """An equal definition, whose plans serve for as long as neither is edited again."""

    fusion: "Fusion"
    its_edits: int
    own_edits: int


class Fusion:
    """All values of a definition, each after its operands."""

    def __init__(self) -> None:
        self.values: list[Val] = []
        self.arguments: list[Val] = []
        self.results: list[Output] = []
        self.meshes: list[DeviceMesh] = []
        self.edits = 0  # so that an executor can tell that its plans are out of date
        self.executor: Any = None
        self.twin: Twin | None = None
        self.statements: list[Any] = []  # the transcript
        self.transcribed = 0  # how many of the values it accounts for
        # An input of the executor's own, which is new on each call.
        self.seed = Val(self, DataType.Int)

    def inputs(self) -> list[Any]:
        return list(self.arguments)

    def outputs(self) -> list[Any]:
        return [output.value for output in self.results]

    def final_results(self) -> list[Output]:
        """The results, where an input that is overwritten is returned with its new values."""
        new = {target: value for value, target in self.results if target is not None}
        return [
            Output(new[value], value) if target is None and value in new else Output(value, target)
            for value, target in self.results
        ]

    def vals(self) -> list[Any]:
        return [value for value in self.values if value is not self.seed]

    @property
    def default_mesh(self) -> DeviceMesh | None:
        return max(self.meshes, key=lambda mesh: mesh.size, default=None)

    def add_input(self, value: "Val") -> None:
        stored_as(value.type)
        self.arguments.append(value)
        self.edits += 1

    def needed(self) -> list["Val"]:
        """The inputs, and the values that the outputs derive from."""
        found = {*self.arguments, *self.outputs()}
        for value in reversed(self.values):
            if value in found:
                found.update(vals_in(value.operands))
        return [value for value in self.values if value in found]


class Val:
    """A scalar. `compute` gets its operands as traced values or numbers, and gives one of these.

    An input has no `compute`. `constant` is the value, if the definition already tells it.
    """

    def __init__(
        self,
        fusion: Fusion,
        dtype: DataType,
        compute: Callable[..., Any] | None = None,
        operands: Sequence[Any] = (),
    ) -> None:
        self.fusion, self.type, self.compute, self.operands = fusion, dtype, compute, operands
        self.line = user_line()
        self.is_static = False  # whether a plan depends on its value
        self.constant: Any = None
        fusion.values.append(self)

    def is_tensor(self) -> bool:
        return False

    def dtype(self) -> DataType:
        return self.type

    def __repr__(self) -> str:
        return f"Val({self.type.name}{'' if self.constant is None else f' {self.constant}'})"


def vals_in(operands: Any) -> list[Val]:
    return [leaf for leaf in trees.leaves(operands) if isinstance(leaf, Val)]


def fusion_of(operands: Any) -> Fusion:
    """The definition that an op on these operands belongs to."""
    found = {value.fusion for value in vals_in(operands)} | {defining.get()}
    fusions = [fusion for fusion in found if fusion is not None]
    if not fusions:
        raise TraceError("ops go inside `with FusionDefinition() as fd:`")
    if len(fusions) > 1:
        raise TraceError("an operand belongs to another FusionDefinition")
    return fusions[0]


def scalar(compute: Callable[..., Any], operands: Sequence[Any], dtype: DataType) -> Val:
    """A scalar op. Given only numbers, `compute` must give a number."""
    result = Val(fusion_of(operands), dtype, compute, operands)
    if all(value.constant is not None for value in vals_in(operands)):
        result.constant = compute(*trees.tree_map(known, operands))
    return result


def known(value: Any) -> Any:
    """A number as it is, and of a `Val` its constant or None."""
    return value.constant if isinstance(value, Val) else value


def type_of(value: Any, what: str) -> DataType:
    if isinstance(value, Val):
        return value.type
    if not isinstance(value, bool | int | float | complex | np.generic):
        raise ShapeError(f"{what} takes values of the definition and numbers, got {value!r}")
    return torch_dtype_to_nvfuser_dtype(type(np.asarray(value).item()))


def whole(values: Any, what: str) -> Any:
    """As `static`, for sizes and positions. One computed from floating scalars is truncated."""

    def truncated(value: Any) -> Any:
        if not isinstance(value, Val) or value.is_tensor() or not is_floating(value.type):
            return value
        return scalar(partial(_truncated, what), [value], DataType.Index)

    return static(trees.tree_map(truncated, values), what)


def _truncated(what: str, number: float) -> int:
    if not math.isfinite(number):
        raise ShapeError(f"{what} is {number}")
    return int(number)


def static(values: Any, what: str) -> Any:
    """`values`, which will be Python numbers when traced: each new value gets a plan of its own."""
    if isinstance(values, list | tuple | range):
        return [static(value, what) for value in values]
    if not isinstance(values, Val):
        return values if values is None else np.asarray(values).item()
    if values.is_tensor():
        raise ShapeError(f"{what} must be a scalar, got {values}")
    pending = [values]
    while pending:
        value = pending.pop()
        if not value.is_static and not value.is_tensor():
            value.is_static = True
            pending += vals_in(value.operands)
    return values
