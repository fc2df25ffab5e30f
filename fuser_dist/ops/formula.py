"""`Formula`: the mask and the bias of an attention, as elementwise steps over small operands."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fuser_dist.ir.dtypes import BOOL, FLOATS, DType, compute_dtype
from fuser_dist.ir.nodes import Op
from fuser_dist.ops.elementwise import bitwise_and, less_equal
from fuser_dist.ops.indexing import Gather, gather
from fuser_dist.ops.pointwise import Elementwise
from fuser_dist.ops.shape import reshape
from fuser_dist.ops.tensor_view import TensorView, apply


@dataclass(frozen=True)
class LookUp(Op):
    """A step that picks along the fifth axis of a leaf. An index out of range gives zero."""


class Step(NamedTuple):
    op: Op
    operands: tuple[int, ...]
    dtype: DType


@dataclass(frozen=True)
class Formula:
    """Its values are numbered: the `leaves` operands first, then the result of each step.

    A leaf broadcasts to the scores, [batch, heads, queries, keys], and positions are leaves too.
    No step knows a shape, so one formula serves any shard and any block of the scores.
    """

    leaves: int = 0
    steps: tuple[Step, ...] = ()
    keep: int | None = None  # the value that is false where a key is hidden
    bias: int | None = None  # the value that is added to the scores

    def __bool__(self) -> bool:
        return self.keep is not None or self.bias is not None

    def __str__(self) -> str:
        return " ".join(step.op.name for step in self.steps) or ("given" if self else "none")

    def _run(self, leaves: Sequence[Any], run: Callable[..., Any]) -> tuple[Any, Any]:
        values = list(leaves)
        for step in self.steps:
            values.append(run(step, *(values[i] for i in step.operands)))
        keep, bias = (None if i is None else values[i] for i in (self.keep, self.bias))
        return keep, bias

    def apply(self, leaves: Sequence[TensorView]) -> tuple[Any, Any]:
        """`keep` and `bias` by ordinary ops, or None for one that it lacks."""

        def run(step: Step, *operands: TensorView) -> TensorView:
            if not isinstance(step.op, LookUp):
                return apply(step.op, *operands)
            table, index = operands
            picked = gather(table, reshape(index, (*(index.shape or (1,) * 4), 1)), 4)
            return reshape(picked, picked.shape[:4])

        return self._run(leaves, run)

    def numpy(self, leaves: Sequence[np.ndarray]) -> tuple[Any, Any]:
        """As in a kernel, half precision is rounded only where an op needs it."""

        def run(step: Step, *operands: tuple[np.ndarray, DType]) -> tuple[np.ndarray, DType]:
            exact = step.op.exact
            arrays = [x.astype(own).astype(x.dtype) if exact else x for x, own in operands]
            if isinstance(step.op, LookUp):
                table, index = arrays
                value = Gather(4).numpy(table, index.reshape(*(index.shape or (1,) * 4), 1))[..., 0]
            else:
                value = step.op.numpy(*arrays)
            return np.asarray(value).astype(compute_dtype(step.dtype), copy=False), step.dtype

        keep, bias = self._run([(leaf, leaf.dtype) for leaf in leaves], run)
        return keep and keep[0], bias and bias[0]

    def sources_of_bias(self) -> set[int]:
        """The values that a gradient of the bias can reach, if they are floats."""
        reached = set() if self.bias is None else {self.bias}
        for number, step in reversed(list(enumerate(self.steps, self.leaves))):
            if number in reached and step.dtype in FLOATS:
                reached.update(step.operands)
        return reached

    def causal(self) -> "Formula":
        """With two more leaves, the queries' and the keys' positions, it hides later keys too."""

        def moved(number: int) -> int:
            return number + 2 * (number >= self.leaves)

        steps = [step._replace(operands=tuple(map(moved, step.operands))) for step in self.steps]
        steps.append(Step(Elementwise(less_equal, BOOL), (self.leaves + 1, self.leaves), BOOL))
        last = self.leaves + 1 + len(steps)
        if self.keep is not None:
            steps.append(Step(Elementwise(bitwise_and, BOOL), (moved(self.keep), last), BOOL))
        bias = None if self.bias is None else moved(self.bias)
        return Formula(self.leaves + 2, tuple(steps), self.leaves + 1 + len(steps), bias)
