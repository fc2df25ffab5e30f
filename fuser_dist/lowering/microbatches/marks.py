"""The ops that stand for a loop over microbatches in a flat program.

The program is written for one microbatch. Whatever depends on a `MicrobatchNumber` is inside that
loop, until a `Mean` or a `Stacked` takes it out. So shardings are inferred as for any program.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fuser_dist import ops
from fuser_dist.errors import TraceError
from fuser_dist.ir.dtypes import INT64, compute_dtype
from fuser_dist.ir.factors import Factor, Rule, Shape, dims
from fuser_dist.ir.fusion import Fusion
from fuser_dist.ir.index import Index
from fuser_dist.ir.nodes import Kind, Node, Op, Reader, Shard, Tensor, Type
from fuser_dist.ops.creation import iota
from fuser_dist.ops.pointwise import Broadcasting
from fuser_dist.ops.tensor_view import TensorView


@dataclass(frozen=True, order=True)
class MicrobatchNumber(Op):
    """The int64 number of the current microbatch, out of `count`."""

    loop: int  # tells a program's loops apart, and orders them
    count: int

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        return [((), INT64)]

    def rule(self, *shapes: Shape) -> Rule:
        return Rule((), ((),), {}, rigid=True)  # every rank has it


@dataclass(frozen=True)
class Pick(Op):
    """`x[:, number]`: one microbatch of a batch whose rows have been dealt along a second axis."""

    looks_up = True

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        rows, _, *rest = inputs[0].shape
        return [((rows, *rest), inputs[0].dtype)]

    def rule(self, *shapes: Shape) -> Rule:
        axes = range(len(shapes[0]))
        extents: dict[Factor, int] = dict(enumerate(shapes[0]))
        return Rule((dims(*axes), ()), (dims(0, *axes[2:]),), extents, frozenset([1]))

    def numpy(self, *arrays: np.ndarray) -> Any:
        return arrays[0][:, int(arrays[1])]

    def element(self, reader: Reader, node: Node, index: Sequence[Index]) -> Any:
        batch, number = node.inputs
        at = reader.as_index(reader.read(number, ()), batch.shape[1])
        return reader.read(batch, (index[0], at, *index[1:]))


@dataclass(frozen=True)
class LoopResult(Op):
    """What becomes of the first operand over all microbatches. The second is their number."""

    kind = Kind.REDUCTION
    count: int

    def update(self) -> Op:
        """The op that takes one microbatch in, from (result so far, operand, number)."""
        raise NotImplementedError


@dataclass(frozen=True)
class Mean(LoopResult):
    """Half precision gives float32."""

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        return [(inputs[0].shape, compute_dtype(inputs[0].dtype))]

    def rule(self, *shapes: Shape) -> Rule:
        axes = dims(*range(len(shapes[0])))
        return Rule((axes, ()), (axes,), dict(enumerate(shapes[0])))

    def update(self) -> Op:
        return Accumulate(1 / self.count)


@dataclass(frozen=True)
class Stacked(LoopResult):
    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        return [((self.count, *inputs[0].shape), inputs[0].dtype)]

    def rule(self, *shapes: Shape) -> Rule:
        axes = range(len(shapes[0]))
        extents: dict[Factor, int] = {"stack": self.count, **dict(enumerate(shapes[0]))}
        return Rule((dims(*axes), ()), (dims("stack", *axes),), extents, frozenset(["stack"]))

    def update(self) -> Op:
        return Insert()


@dataclass(frozen=True)
class Update(Broadcasting):
    """Its result overwrites its first operand, which starts as zeros before the loop."""

    def on_chunk(self, shape: Shape) -> None:
        return None


@dataclass(frozen=True)
class Accumulate(Update):
    """It stays whole until libraries are chosen, so that a GEMM can absorb it."""

    scale: float

    def composite(self, *inputs: Tensor) -> Sequence[Tensor]:
        total, term, _ = map(TensorView, inputs)
        return [(total + ops.astype(term, total.dtype) * self.scale).tensor]


@dataclass(frozen=True)
class Insert(Update):
    def local(self, shard: Shard, *inputs: Tensor) -> Sequence[Tensor]:
        stack, row, number = map(TensorView, inputs)
        return [ops.where(iota(stack.shape, 0) == number, row, stack).tensor]


Inside = Mapping[Node | None, MicrobatchNumber]


def has_loops(fusion: Fusion) -> bool:
    return any(isinstance(node.op, MicrobatchNumber) for node in fusion.nodes)


def loops_of(fusion: Fusion) -> Inside:
    """The loop of each node that differs from one microbatch to the next."""
    inside: dict[Node | None, MicrobatchNumber] = {}
    after: dict[Node | None, int] = {}  # the last loop whose results a node needs
    for node in fusion.nodes:
        found = {inside[t.node] for t in node.inputs if varies(t, inside)}
        found.update([node.op] if isinstance(node.op, MicrobatchNumber) else [])
        after[node] = max((after.get(t.node, -1) for t in node.inputs), default=-1)
        if found:
            inside[node] = min(found)
            if len(found) > 1 or after[node] >= inside[node].loop:
                raise _escaped(node)
            after[node] = inside[node].loop if leaves_loop(node) else after[node]
    for tensor in fusion.outputs:
        if tensor.node and varies(tensor, inside):
            raise _escaped(tensor.node)
    return inside


def leaves_loop(node: Node) -> bool:
    return isinstance(node.op, LoopResult | Update)


def varies(tensor: Tensor, inside: Inside) -> bool:
    return tensor.node is not None and tensor.node in inside and not leaves_loop(tensor.node)


def _escaped(node: Node) -> TraceError:
    return TraceError(
        "a value of one microbatch is used outside the function given to grad: "
        "return it as an auxiliary result, with has_aux",
        node.line,
    )
