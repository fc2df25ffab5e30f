"""`RankPlan`: all that one rank needs to run a program."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from fuser_dist.ir.domains import Domains
from fuser_dist.ir.dtypes import DType
from fuser_dist.ir.fusion import Fusion
from fuser_dist.ir.nodes import Node
from fuser_dist.ir.target import Target
from fuser_dist.ops.tensor_view import TensorView
from fuser_dist.plan.buffers import Memory, Place
from fuser_dist.plan.loops import Loop
from fuser_dist.plan.steps import Kernel, Start, Step
from fuser_dist.plan.timeline import Span, sent_bytes, timeline


@dataclass(frozen=True)
class CollectiveSummary:
    """One collective of the program. Every rank lists the same ones."""

    kind: str
    mesh_axes: tuple[str, ...]
    nbytes: int
    dtype: DType  # of the elements that it moves or combines
    chunks: int
    cause: str
    line: str
    group: tuple[int, ...] = field(compare=False, repr=False)  # this rank's; empty outside it


@dataclass(frozen=True, eq=False, repr=False)
class RankPlan:
    """What an executor replays. Users get it as a `Plan`, which can also describe itself."""

    program: Fusion  # global, and the same on all ranks
    rank: int
    target: Target
    steps: tuple[Step, ...]  # each once, also if a loop repeats it
    inputs: tuple[Place, ...]
    results: tuple[Place, ...]
    domains: tuple[Domains, ...]  # of the results
    memory: Memory
    # For each collective node of `program`. The chunks of one collective share their summary.
    summaries: Mapping[Node | None, CollectiveSummary]
    names: tuple[str, ...] = ()  # of the inputs
    loops: tuple[Loop, ...] = ()  # with microbatches, they hold all the steps

    def replay(
        self, slots: Sequence[int], peer_base: int = 0
    ) -> Iterator[tuple[Step, Sequence[int]]]:
        """The steps as they run, each with the addresses of all slots.

        `slots` lacks the rings, and this rank's peer memory.
        """
        for steps, microbatch in self._order:
            turned = [slots[r.slot] + microbatch % r.depth * r.stride for r in self.memory.rings]
            own = (*slots, *turned, peer_base)
            for step in steps:
                yield step, own

    @cached_property
    def _order(self) -> list[tuple[Sequence[Step], int]]:
        return [turn for loop in self.loops for turn in loop.order()] or [(self.steps, 0)]

    @cached_property
    def collectives(self) -> list[CollectiveSummary]:
        return list({id(own): own for own in self.summaries.values()}.values())

    @cached_property
    def can_fail(self) -> bool:
        """Whether any rank checks indices or values. All ranks give the same answer."""
        return any(node.op.can_fail for node in self.program.nodes)

    @cached_property
    def meets(self) -> bool:
        """Whether any rank may use peer memory. All ranks give the same answer."""
        return any(getattr(node.op, "meeting", "") for node in self.program.nodes)

    def collective_of(self, start: Start) -> CollectiveSummary:
        """The entry of `collectives`, by identity, to which a transfer belongs."""
        return self.summaries[start.transfer.origin]

    @cached_property
    def timeline(self) -> list[Span]:
        """When each step runs, by the cost model. Of a loop, it shows one microbatch."""
        return timeline(self.steps, self.target.rates)

    @property
    def estimated_seconds(self) -> float:
        if self.loops:
            return sum(loop.seconds for loop in self.loops)
        return max((span.end for span in self.timeline), default=0.0)

    @property
    def kernels(self) -> list[Kernel]:
        return [step for step in self.steps if isinstance(step, Kernel)]

    @property
    def outputs(self) -> list[TensorView]:
        pairs = zip(self.program.outputs, self.domains, strict=True)
        return [TensorView(tensor, tensor.placed.mesh, domains=own) for tensor, own in pairs]

    @property
    def sent_bytes(self) -> int:
        """What this rank sends in one call, padding included."""
        starts = (step for steps, _ in self._order for step in steps if isinstance(step, Start))
        return sum(sent_bytes(start, self.rank) for start in starts)

    @property
    def peak_bytes(self) -> int:
        """This rank's arguments, results, temporaries and constants."""
        arguments = sum(place.buffer.nbytes for place in self.inputs)
        memory = self.memory
        return arguments + sum(memory.result_bytes) + memory.arena_bytes + len(memory.constants)
