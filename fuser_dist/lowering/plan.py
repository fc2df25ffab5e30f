"""`Plan`: all that one rank needs to run a program."""

from dataclasses import dataclass
from functools import cached_property

from fuser_dist.codegen.segment import Segment
from fuser_dist.codegen.target import Target
from fuser_dist.ir.domains import Domains
from fuser_dist.ir.fusion import Fusion
from fuser_dist.ir.nodes import Kind, Node
from fuser_dist.lowering.buffers import Place
from fuser_dist.lowering.memory import Memory
from fuser_dist.lowering.moves import Communicating
from fuser_dist.lowering.overlap.chunks import Chunk
from fuser_dist.lowering.steps import Kernel, Start, Step
from fuser_dist.lowering.timeline import Span, timeline
from fuser_dist.mesh.spec import describe
from fuser_dist.ops.tensor_view import TensorView


@dataclass(frozen=True)
class Collective:
    """One collective of the program. Every rank lists the same ones."""

    kind: str
    mesh_axes: tuple[str, ...]
    nbytes: int
    chunks: int
    cause: str
    line: str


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
                own = Collective(op.routine, op.mesh_axes, nbytes, chunks, op.cause, node.site.line)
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

    def __str__(self) -> str:
        names = {place.buffer: f"in{i}" for i, place in enumerate(self.inputs)}

        def show(places: tuple[Place, ...], typed: bool = False) -> str:
            for place in places:
                names.setdefault(place.buffer, f"t{len(names) - len(self.inputs)}")
            return ", ".join(
                names[p.buffer] + (f": {p.dtype.name}{list(p.layout.shape)}" if typed else "")
                for p in places
            )

        lines = [f"plan of rank {self.rank} on {self.target.backend}, peak {self.peak_bytes} bytes"]
        lines += [f"in{i}: {t} {describe(t.placed)}" for i, t in enumerate(self.program.inputs)]
        for step in self.steps:
            if isinstance(step, Start):
                lines.append(
                    f"{show(step.writes, True)} = start {step.transfer.routine}({show(step.reads)})"
                )
            elif not isinstance(step, Kernel):
                lines.append(f"wait {show(step.start.writes)}")
            else:
                work = step.work
                shown = [n.op.name for n in step.nodes if n.inputs and n.op.kind is not Kind.VIEW]
                what = " ".join(dict.fromkeys(shown)) if isinstance(work, Segment) else work.op
                lines.append(
                    f"{show(step.writes, True)} = {step.scheduler}({show(step.reads)})  # {what}"
                )
        return "\n".join([*lines, f"return {show(self.results)}"])

    __repr__ = __str__
