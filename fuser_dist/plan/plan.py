"""`Plan`: all that one rank needs to run a program."""

from dataclasses import dataclass, field
from functools import cached_property

from fuser_dist.ir.domains import Domains
from fuser_dist.ir.fusion import Fusion
from fuser_dist.ir.nodes import Node
from fuser_dist.ir.target import Target
from fuser_dist.lowering.memory.addresses import Memory
from fuser_dist.lowering.overlap.chunks import Chunk
from fuser_dist.lowering.spmd.moves import Communicating
from fuser_dist.ops.tensor_view import TensorView
from fuser_dist.plan.buffers import Place
from fuser_dist.plan.cost import group_of
from fuser_dist.plan.steps import Kernel, Start, Step
from fuser_dist.plan.timeline import Span, timeline
from fuser_dist.report.page import Page, page
from fuser_dist.report.text import as_text


@dataclass(frozen=True)
class Collective:
    """One collective of the program. Every rank lists the same ones."""

    kind: str
    mesh_axes: tuple[str, ...]
    nbytes: int
    chunks: int
    cause: str
    line: str
    group: tuple[int, ...] = field(compare=False, repr=False)  # this rank's; empty outside it


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    program: Fusion  # global, and the same on all ranks
    rank: int
    target: Target
    steps: tuple[Step, ...]
    inputs: tuple[Place, ...]
    results: tuple[Place, ...]
    domains: tuple[Domains, ...]  # of the results
    memory: Memory
    names: tuple[str, ...] = ()  # of the inputs

    @cached_property
    def _collective_of(self) -> dict[Node | None, Collective]:
        """The chunks of one collective share their entry."""
        found: dict[Node | None, Collective] = {}
        shared: dict[Node, Collective] = {}
        for node in self.program.nodes:
            op, chunks, whole = node.op, 1, node
            if isinstance(node.op, Chunk):
                op, chunks, whole = node.op.whole.op, node.op.chunks, node.op.whole
            if isinstance(op, Communicating):
                nbytes = op.nbytes(node.inputs[0].dtype)
                where = op.cause, node.line, group_of(op, self.rank)
                own = Collective(op.routine, op.mesh_axes, nbytes, chunks, *where)
                found[node] = shared.setdefault(whole, own)
        return found

    @cached_property
    def collectives(self) -> list[Collective]:
        return list({id(own): own for own in self._collective_of.values()}.values())

    def collective_of(self, start: Start) -> Collective:
        """The entry of `collectives`, by identity, to which a transfer belongs."""
        return self._collective_of[start.transfer.origin]

    @cached_property
    def timeline(self) -> list[Span]:
        """When each step runs, by the cost model."""
        return timeline(self.steps, self.target.rates)

    @property
    def estimated_seconds(self) -> float:
        return max((span.end for span in self.timeline), default=0.0)

    @property
    def kernels(self) -> list[Kernel]:
        return [step for step in self.steps if isinstance(step, Kernel)]

    @property
    def outputs(self) -> list[TensorView]:
        pairs = zip(self.program.outputs, self.domains, strict=True)
        return [TensorView(tensor, tensor.placed.mesh, domains=own) for tensor, own in pairs]

    @property
    def peak_bytes(self) -> int:
        """This rank's arguments, results, temporaries and constants."""
        arguments = sum(place.buffer.nbytes for place in self.inputs)
        memory = self.memory
        return arguments + sum(memory.result_bytes) + memory.arena_bytes + len(memory.constants)

    def explain(self, all_tensors: bool = False) -> str:
        """The text that `print` shows. `all_tensors` adds the intermediate ones."""
        return as_text(self, all_tensors)

    def to_html(self) -> Page:
        """One self-contained page, with pictures of the timeline and of the shards."""
        return page(f"Plan of rank {self.rank}", {"program": self})

    def _repr_html_(self) -> str:
        return self.to_html()._repr_html_()

    def __repr__(self) -> str:
        return self.explain()
