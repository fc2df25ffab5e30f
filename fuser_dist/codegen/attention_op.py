"""`GeneratedAttention`: an attention op, forward or backward, for the `attention` scheduler."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from fuser_dist.codegen.generated_op import GeneratedOp
from fuser_dist.codegen.launch import Code
from fuser_dist.codegen.schedulers import attention
from fuser_dist.codegen.schedulers.attention_kernel import Task
from fuser_dist.codegen.schedulers.attention_tiles import Form, Tiling
from fuser_dist.codegen.segment import Frame, Segment
from fuser_dist.codegen.tile_instructions import can_map
from fuser_dist.ir.dtypes import FLOAT32, FLOATS, DType
from fuser_dist.ir.factors import Rule, Shape
from fuser_dist.ir.fusion import Builder, emit
from fuser_dist.ir.layout import Layout
from fuser_dist.ir.nodes import Node, Op, Tensor, Type
from fuser_dist.ir.target import Rates, Target
from fuser_dist.ops.attention_op import Attention
from fuser_dist.ops.creation import Full, Iota
from fuser_dist.ops.tensor_view import TensorView


@dataclass(frozen=True)
class GeneratedAttention(GeneratedOp):
    """It takes the operands of `op`, but for the positions and constants that it makes itself."""

    op: Attention
    types: tuple[Type, ...] = field(repr=False)  # of all operands of `op`
    makers: tuple[Op | None, ...] = field(repr=False)  # of those that it does not take
    form: Form = field(repr=False)
    tilings: tuple[Tiling, ...] = field(repr=False)

    @property
    def name(self) -> str:
        return self.op.name

    @property
    def scheduler(self) -> str:
        return self.op.scheduler

    @property
    def can_spare(self) -> bool:  # type: ignore[override]
        """Under a mask, blocks take their work from a counter, and need not all start at once."""
        return not self.form.has_mask

    def __str__(self) -> str:
        return str(self.op)

    def taken(self, every: Sequence[Any]) -> tuple[Any, ...]:
        """Of things that go with the operands of `op`, those that go with its own."""
        return tuple(own for own, maker in zip(every, self.makers, strict=True) if maker is None)

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        return self.op.infer(*(Tensor(*own) for own in self.types))

    def rule(self, *shapes: Shape) -> Rule:
        rule = self.op.rule(*(shape for shape, _ in self.types))
        return replace(rule, operands=self.taken(rule.operands), priority=None)

    def arithmetic_seconds(self, shapes: Sequence[Shape], dtype: DType, rates: Rates) -> float:
        return self.op.arithmetic_seconds([shape for shape, _ in self.types], dtype, rates)

    def accepts(self, layout: Layout, dtype: DType, result: int | None) -> bool:
        """The formula's operands may lie in any way, unless they look like one of the others."""
        (q, element), (k, _), (v, _) = self.types[:3]
        if dtype == element and layout.shape in (q, k, v, (*q[:3], v[3])):
            return can_map(layout, dtype)
        is_log_total = dtype == FLOAT32 and layout.shape == (*q[:3], 2)
        return not is_log_total or layout.strides[3] == 1

    def code(self, node: Node, layouts: Sequence[Layout], target: Target) -> Code:
        return _code(self, tuple(layouts), target)


def is_stored_mask(op: Attention, operands: Sequence[Tensor]) -> bool:
    """Whether the bias is worth a search for tiles of -inf: it is data that all heads share."""
    reached, leaves = op.formula.sources_of_bias(), op.parts(operands).leaves
    given = [leaf for i, leaf in enumerate(leaves) if i in reached and leaf.dtype in FLOATS]
    return any(leaf.shape[3] > 1 for leaf in given) and all(leaf.shape[1] == 1 for leaf in given)


@lru_cache(maxsize=256)
def _code(call: GeneratedAttention, layouts: tuple[Layout, ...], target: Target) -> Code:
    op, form = call.op, call.form
    with Builder() as builder:
        given = zip(call.types, call.makers, strict=True)
        operands = [emit(maker) if maker else Tensor(*own) for own, maker in given]
        parts = op.parts(operands)
        mask, bias = op.formula.apply([TensorView(leaf) for leaf in parts.leaves])
        if op.causal:
            keys = TensorView(emit(Iota((1, 1, 1, form.keys), (0, 0, 0, 1))))
            seen = keys <= TensorView(emit(Iota((1, 1, form.queries, 1), (0, 0, 1, 0))))
            mask = seen if mask is None else mask & seen
        if is_stored_mask(op, operands):
            never = TensorView(emit(Full((), bias.dtype, -math.inf)))
            mask = bias != never if mask is None else mask & (bias != never)
        noise = list(parts.noise[:2])
        if noise:
            noise.append((TensorView(parts.noise[2]) + TensorView(parts.noise[3])).tensor)
    ends = call.taken(operands), tuple(Tensor(*own) for own in call.infer())
    segment = Segment(op.scheduler, Frame((), ()), (), tuple(builder.nodes), *ends, frozenset(), ())
    task = Task(
        form,
        segment,
        layouts,
        target,
        operands[:3] + operands[-3:] * op.is_backward,
        parts.scale,
        parts.softcap,
        parts.dropout_p,
        noise,
        *(None if view is None else view.tensor for view in (mask, bias)),
    )
    return attention.lower(task, call.tilings)
