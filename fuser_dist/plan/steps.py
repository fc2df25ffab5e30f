"""The steps that an executor replays."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

from fuser_dist.codegen.launch import Launch
from fuser_dist.codegen.meeting import LONGEST_ROW, RUN_BYTES, Errand
from fuser_dist.codegen.segment import Segment
from fuser_dist.ir.layout import VECTOR_BYTES
from fuser_dist.ir.library import LibraryOp
from fuser_dist.ir.nodes import Kind, Node, Scope, Tensor
from fuser_dist.plan.buffers import Place
from fuser_dist.plan.transfer import Transfer


class Meeting(NamedTuple):
    """A transfer that a kernel makes itself, by reading the other members' windows.

    They read this rank's `window` only while the kernel runs. If the `source` lies elsewhere, the
    kernel first copies it there.
    """

    transfer: Transfer
    source: Place
    result: Place
    window: Place
    order: str = "beside"  # the transfer comes "before" the kernel's work, "beside" or "after" it

    @property
    def places(self) -> tuple[Place, ...]:
        return self.source, self.result, self.window

    @property
    def errand(self) -> Errand:
        """Pieces follow the last axis if any member's product may need that, and else the bytes."""
        transfer, size = self.transfer, self.transfer.dtype.itemsize
        row = math.prod(transfer.shapes[0][-1:]) * size
        if transfer.meeting == "beside" or row % VECTOR_BYTES or row > LONGEST_ROW:
            row = RUN_BYTES
        offsets = self.source.layout.offset * size, self.result.layout.offset * size
        sizes = len(transfer.group), transfer.whole_bytes, row
        return Errand(transfer.routine, transfer.dtype, *sizes, self.order, offsets)


@dataclass(frozen=True, eq=False)
class Kernel:
    """A generated kernel, or a call of a library.

    It reads the inputs of its `work` and writes the outputs. A generated one has a `launch`, which
    numbers these and then the `scratch`, in that order. On the `cpu` backend there is no launch.
    """

    scheduler: str
    work: Segment | Node
    reads: tuple[Place, ...]
    writes: tuple[Place, ...]
    launch: Launch | None = None
    scratch: tuple[Place, ...] = ()
    spare_multiprocessors: int = 0  # that it should leave to a transfer which runs beside it
    reasons: tuple[str, ...] = ()  # why a product is generated, or why not
    meeting: Meeting | None = None  # its places come last, and the launch counts them from the end
    prefetched: tuple[Place, ...] = ()  # into the L2 cache, for later kernels, while it waits

    @property
    def nodes(self) -> tuple[Node, ...]:
        return self.work.nodes if isinstance(self.work, Segment) else (self.work,)

    @property
    def line(self) -> str:
        return self.nodes[-1].line

    @property
    def call(self) -> LibraryOp | None:
        """Its library op. A `matmul` segment starts with one, and other segments have none."""
        op = self.nodes[0].op
        return op if isinstance(op, LibraryOp) else None

    @property
    def is_library(self) -> bool:
        """Whether it is a call that has no source of ours."""
        return self.call is not None and self.launch is None

    @property
    def notes(self) -> tuple[str, ...]:
        """Why it took in no more of its neighbours, or why this call was chosen."""
        refusals = self.work.refusals if isinstance(self.work, Segment) else ()
        return (self.call.notes if self.call else ()) + self.reasons + refusals

    @cached_property
    def label(self) -> str:
        """What it computes, in a few words."""
        if self.launch and self.launch.share is not None:
            return self.launch.name.removesuffix("_kernel")
        if isinstance(self.work, Node):
            return str(self.work.op).partition("<")[0]
        names = [
            str(node.op) if node.op is self.call else node.op.name
            for node in self.nodes
            if node.inputs and node.op.kind is not Kind.VIEW
        ]
        return " ".join(dict.fromkeys(names or [self.nodes[-1].op.name]))

    @property
    def source(self) -> str | None:
        return self.launch.source if self.launch else None

    @property
    def vector_width(self) -> int | None:
        return self.launch.vector_width if self.launch else None

    @property
    def places(self) -> tuple[Place, ...]:
        own = self.reads + self.writes + self.scratch + self.prefetched
        return own + (self.meeting.places if self.meeting else ())


@dataclass(frozen=True, eq=False)
class Start:
    """Starts a transfer on the communication stream, after all compute steps before it.

    A handover between the stages of a pipeline has a stream of its own, where it can wait for the
    other stage without holding up this one's collectives.

    On a GPU, a transfer with a `meeting` is made by the kernel next to it. Its `Start` and its
    `Wait` then only mark its place.
    """

    transfer: Transfer
    reads: tuple[Place, ...]
    writes: tuple[Place, ...]
    line: str
    is_handover: bool = False

    def as_node(self) -> Node:
        """For a kernel that does nothing but make the transfer."""
        operand = Tensor(self.reads[0].layout.shape, self.reads[0].dtype)
        return Node(self.transfer, (operand,), self.line, Scope(), self.transfer.infer(operand))

    @property
    def places(self) -> tuple[Place, ...]:
        return self.reads + self.writes


@dataclass(frozen=True, eq=False)
class Wait:
    """Holds up the compute steps after it until a transfer is done."""

    start: Start

    @property
    def places(self) -> tuple[Place, ...]:
        return self.start.places

    @property
    def line(self) -> str:
        return self.start.line


Step: TypeAlias = Kernel | Start | Wait


def step_name(step: Step) -> str:
    if isinstance(step, Kernel):
        return f"{step.scheduler} kernel"
    return step.transfer.routine if isinstance(step, Start) else f"wait for {step_name(step.start)}"
