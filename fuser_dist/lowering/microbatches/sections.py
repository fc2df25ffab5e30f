"""Cuts a program with loops into sections, each of which is planned like a program of its own.

What is the same for all microbatches moves before the loop, unless it is `remade`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fuser_dist.ir.fusion import Builder, Fusion, current_builder, rewrite
from fuser_dist.ir.nodes import Kind, Node, Tensor
from fuser_dist.lowering.microbatches.marks import LoopResult, MicrobatchNumber, Update, loops_of
from fuser_dist.lowering.microbatches.remade import remade_nodes
from fuser_dist.lowering.microbatches.stages import Slot, deal, find_stages, lead
from fuser_dist.ops.creation import Full
from fuser_dist.plan.turns import Job


class Section(NamedTuple):
    """`reads` and `gives` are the tensors of the whole program behind its inputs and outputs."""

    fusion: Fusion
    reads: tuple[Tensor, ...]
    gives: tuple[Tensor, ...]
    job: Job

    @property
    def updates(self) -> dict[int, int]:
        """From the outputs that overwrite an input, to that input."""
        place = {tensor: i for i, tensor in enumerate(self.reads)}
        made = ((o, t.node) for o, t in enumerate(self.gives) if t.node and t not in place)
        return {o: place[node.inputs[0]] for o, node in made if isinstance(node.op, Update)}


@dataclass(frozen=True)
class Round:
    """Sections that run `count` times. What comes before or after a loop runs once."""

    count: int
    stages: tuple[tuple[int, ...], ...]
    sections: tuple[Section, ...]


@dataclass(frozen=True, eq=False)
class Sectioned(Fusion):
    """Its nodes are those of all sections, and its outputs those of the last."""

    rounds: tuple[Round, ...]

    @staticmethod
    def of(inputs: tuple[Tensor, ...], rounds: Sequence[Round]) -> "Sectioned":
        fusions = [section.fusion for own in rounds for section in own.sections]
        nodes = tuple(node for fusion in fusions for node in fusion.nodes)
        return Sectioned(inputs, nodes, fusions[-1].outputs, tuple(rounds))

    def with_sections(self, change: Callable[[Section], Section]) -> "Sectioned":
        rounds = [replace(own, sections=tuple(map(change, own.sections))) for own in self.rounds]
        return Sectioned.of(self.inputs, rounds)

    def __str__(self) -> str:
        names = {tensor: f"argument{i}" for i, tensor in enumerate(self.inputs)}

        def listed(tensors: Sequence[Tensor]) -> str:
            return ", ".join(names.setdefault(t, f"s{len(names)}") for t in tensors)

        return "\n".join(
            f"# {own.count} times: {section.job} from ({listed(section.reads)}) "
            f"to ({listed(section.gives)})\n{section.fusion}"
            for own in self.rounds
            for section in own.sections
        )


def cut_into_sections(fusion: Fusion) -> Sectioned:
    fusion = _with_updates(fusion)
    return _Cutter(fusion).sectioned()


def _with_updates(fusion: Fusion) -> Fusion:
    """Writes each result of a loop as zeros and an update of them.

    Backward's copies of nodes that never vary are merged with their originals, since both would
    now be made before the loop.
    """
    inside = loops_of(fusion)
    remade, seen = remade_nodes(fusion, inside), dict[object, Sequence[Tensor]]()

    def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        builder, result = current_builder(), node.outputs[0]
        if isinstance(node.op, LoopResult):
            zeros = Full(result.shape, result.dtype, 0)
            (start,) = builder.emit(zeros, shardings=[result.sharding])
            return builder.emit(node.op.update(), start, *inputs, shardings=[result.sharding])
        if node in inside or node in remade:
            return None
        key = (id(node.op), *inputs)
        return seen.get(key) or seen.setdefault(key, builder.copy(node, inputs))

    return rewrite(fusion, visit)


class _Cutter:
    def __init__(self, fusion: Fusion) -> None:
        self.fusion = fusion
        self.inside = loops_of(fusion)
        zeros = {node.inputs[0].node for node in fusion.nodes if isinstance(node.op, Update)}
        self.remade = remade_nodes(fusion, self.inside) - zeros
        self.position = {node: i for i, node in enumerate(fusion.nodes)}
        self.loops = sorted(set(self.inside.values()))

    def sectioned(self) -> Sectioned:
        """It works from the end, so that each section knows what the later ones read."""
        wanted, between = dict[Tensor, None](), self._between_loops()
        # The last section takes all arguments, since its results may overwrite donated ones.
        results, after = self.fusion.outputs, Job("after", (0,), {})
        last = self._section(between[-1], results, wanted, after, self.fusion.inputs)
        rounds = [Round(1, (), (last,))]
        for loop, nodes in zip(reversed(self.loops), reversed(between[:-1]), strict=True):
            rounds.append(self._loop(loop, wanted))
            gives = [t for node in nodes for t in node.outputs if t in wanted]
            before = self._section(nodes, gives, wanted, Job("before", (0,), {}))
            rounds.append(Round(1, (), (before,)))
        return Sectioned.of(self.fusion.inputs, rounds[::-1])

    def _between_loops(self) -> list[list[Node]]:
        """The nodes before each loop, and those after the last. Each runs as late as it can."""
        latest: dict[Node | None, int] = {}
        found: list[list[Node]] = [[] for _ in range(len(self.loops) + 1)]
        for node in reversed(self.fusion.nodes):
            if node in self.inside:
                latest[node] = self.loops.index(self.inside[node])
            own = latest.get(node, len(self.loops))
            for tensor in node.inputs:
                latest[tensor.node] = min(own, latest.get(tensor.node, own))
            if node not in self.inside and node not in self.remade:
                found[own].append(node)
        return [nodes[::-1] for nodes in found]

    def _copied(self, tensors: Sequence[Tensor]) -> set[Node]:
        """The remade nodes that these tensors need."""
        found: set[Node] = set()
        stack = list(tensors)
        while stack:
            node = stack.pop().node
            if node in self.remade and node not in found:
                found.add(node)
                stack += node.inputs
        return found

    def _loop(self, loop: MicrobatchNumber, wanted: dict[Tensor, None]) -> Round:
        nodes = [
            n for n in self.fusion.nodes if self.inside.get(n) == loop and n not in self.remade
        ]
        own, sources, copied = set(nodes), dict[Node, set[Node]](), set[Node]()
        for node in nodes:
            copies = self._copied(node.inputs)
            read = (t.node for reader in (node, *copies) for t in reader.inputs)
            sources[node] = {source for source in read if source in own}
            copied |= copies
        # A result that is made from the batch alone does not tie the stages together.
        working = [n for n in nodes if sources[n] or not isinstance(n.op, Update)]
        talking = [node for node in copied if node.op.kind is Kind.COLLECTIVE]
        stages = find_stages([*working, *sorted(talking, key=self.position.__getitem__)])
        slots = deal(nodes, stages, sources)

        members: dict[Slot, list[Node]] = {slot: [] for slot in sorted(set(slots.values()))}
        for node, slot in slots.items():
            members[slot].append(node)
        number = {slot: i for i, slot in enumerate(members)}
        sections = []
        for slot, inner in reversed(members.items()):
            earlier = sorted({slots[source] for node in inner for source in sources[node]} - {slot})
            first = min((s.level + bool(s.handover) for s in earlier), default=0)
            needs = {number[s]: lead(s, slot, len(stages), first) for s in earlier}
            job = Job(_name(slot, inner, nodes), slot.stages, needs, slot.level, slot.can_wait)
            gives = [t for node in inner for t in node.outputs if t in wanted]
            sections.append(self._section(inner, gives, wanted, job))
        return Round(loop.count, tuple(stages) if len(stages) > 1 else (), tuple(sections[::-1]))

    def _section(
        self,
        nodes: Sequence[Node],
        gives: Sequence[Tensor],
        wanted: dict[Tensor, None],
        job: Job,
        first: Sequence[Tensor] = (),
    ) -> Section:
        """Adds what the section reads to `wanted`. Its inputs start with `first`."""
        copied = self._copied([*(t for node in nodes for t in node.inputs), *gives])
        everything = sorted([*nodes, *copied], key=self.position.__getitem__)
        everything = [node for node in everything if not isinstance(node.op, MicrobatchNumber)]
        made = {t for node in everything for t in node.outputs}
        read = [*first, *(t for node in everything for t in node.inputs), *gives]
        reads = tuple(t for t in dict.fromkeys(read) if t not in made)
        wanted.update(dict.fromkeys(reads))
        new = {t: Tensor(t.shape, t.dtype, t.sharding) for t in reads}
        inputs, phase = tuple(new.values()), min((n.scope.phase for n in nodes), default=0)
        with Builder() as builder:
            for node in everything:
                builder.stand_at(node)
                builder.scope = node.scope._replace(phase=max(node.scope.phase, phase))
                copies = builder.copy(node, [new[tensor] for tensor in node.inputs])
                new.update(zip(node.outputs, copies, strict=True))
        return Section(builder.finish(inputs, [new[t] for t in gives]), reads, tuple(gives), job)


def _name(slot: Slot, nodes: Sequence[Node], loop: Sequence[Node]) -> str:
    if slot.handover or slot.can_wait:
        return "handover" if slot.handover else "weight gradients"
    phases = {node.scope.phase == loop[0].scope.phase for node in nodes}
    return " and ".join("forward" if own else "backward" for own in sorted(phases, reverse=True))
