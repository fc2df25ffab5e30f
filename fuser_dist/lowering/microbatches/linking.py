"""Joins one rank's plans of the sections into one list of steps over shared buffers.

A tensor that one section of a pipeline leaves for another exists several times, once for each
microbatch that may be in flight. Its buffer is a ring, whose address turns with the microbatch.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fuser_dist.ir.domains import Domains
from fuser_dist.ir.fusion import Fusion
from fuser_dist.ir.layout import Layout
from fuser_dist.ir.nodes import Tensor
from fuser_dist.lowering.memory.addresses import padded, plan_memory
from fuser_dist.lowering.memory.overwriting import with_buffers
from fuser_dist.lowering.microbatches.marks import MicrobatchNumber, Update
from fuser_dist.lowering.microbatches.sections import Round, Section, Sectioned
from fuser_dist.plan.buffers import Buffer, Memory, Place, Ring, Role
from fuser_dist.plan.loops import Loop, Steps
from fuser_dist.plan.steps import Start, Step, Wait
from fuser_dist.plan.turns import leads

_NUMBER_BYTES = 16  # each microbatch's number lies on a vector boundary, like any input


class Draft(NamedTuple):
    """A rank's steps for one program, before its buffers have addresses."""

    steps: Sequence[Step]
    inputs: Sequence[Place]
    results: Sequence[Place]


# From a program, its inputs' layouts, its donations, and the domains of the outputs that have any.
Drafter = Callable[[Fusion, Sequence[Layout], Mapping[int, int], Mapping[int, Domains]], Draft]


class Linker:
    def __init__(
        self, program: Sectioned, rank: int, layouts: Sequence[Layout], draft: Drafter
    ) -> None:
        self.program, self.rank, self.draft = program, rank, draft
        self.inputs = [
            Place(Buffer(Role.INPUT, math.prod(own.shape) * t.dtype.itemsize, slot=i), own, t.dtype)
            for i, (t, own) in enumerate(zip(program.inputs, layouts, strict=True))
        ]
        self.places = dict(zip(program.inputs, self.inputs, strict=True))
        self.steps: list[Step] = []
        self.loops: list[Loop] = []
        self._held: dict[Buffer, tuple[int, int]] = {}  # the steps that a buffer must outlive
        self._rings: dict[Buffer, tuple[int, int]] = {}  # the bytes and the number of its copies

    def link(self, donations: Mapping[int, int], domains: Mapping[int, Domains]) -> Draft:
        *earlier, final = self.program.rounds
        for own in earlier:
            self._add_round(own)

        # An accumulator that is a result of the program needs no copy.
        (last,), kept = final.sections, dict[Tensor, int]()
        for i, tensor in enumerate(last.gives):
            if isinstance(tensor.op, Update) and i not in donations:
                layout = self.places[tensor].layout
                if i not in domains or domains[i].layout(layout.shape).walks_like(layout):
                    kept.setdefault(tensor, i)
        made = [i for i, tensor in enumerate(last.gives) if kept.get(tensor) != i]
        outputs = tuple(last.fusion.outputs[i] for i in made)
        steps, results = self._add(
            last._replace(fusion=replace(last.fusion, outputs=outputs)),
            {new: donations[old] for new, old in enumerate(made) if old in donations},
            {new: domains[old] for new, old in enumerate(made) if old in domains},
        )
        self._add_loop(final, [steps])
        places = {i: self.places[t] for t, i in kept.items()} | dict(
            zip(made, results, strict=True)
        )
        return Draft(self.steps, self.inputs, [places[i] for i in sorted(places)])

    def _add_round(self, own: Round) -> None:
        first, readers = len(self.steps), leads([section.job for section in own.sections])
        self._add_numbers(own)
        steps: list[Steps] = []
        writers: dict[Buffer, int] = {}
        copies: dict[Buffer, int] = {}  # of each buffer that outlives a section
        for i, section in enumerate(own.sections):
            for buffer in (self.places[tensor].buffer for tensor in section.reads):
                ahead = section.job.needs[writers[buffer]] if buffer in writers else 1
                copies[buffer] = max(ahead, copies.get(buffer, 1))
            added, results = self._add(section, section.updates, {})
            steps.append(added)
            self.places.update(zip(section.gives, results, strict=True))
            written = {p.buffer for step in added for p in step.places} - copies.keys()
            writers.update(dict.fromkeys(written, i))
            if section.job.is_handover:  # other sections run while it uses its temporaries
                copies.update(dict.fromkeys(written, max(readers[i].values())))
        for buffer, depth in copies.items() if own.count > 1 or own.stages else ():
            if buffer.role is Role.TEMPORARY:
                self._held[buffer] = self._held.get(buffer, (first,))[0], len(self.steps) - 1
                if depth > 1:
                    self._rings[buffer] = padded(buffer.nbytes), min(depth, own.count)
                    buffer.nbytes = math.prod(self._rings[buffer])
        self._add_loop(own, steps)

    def _add_numbers(self, own: Round) -> None:
        """The number of the microbatch comes from a constant ring of 0, 1, 2 and so on."""
        numbers = np.zeros((own.count, _NUMBER_BYTES // 8), np.int64)
        numbers[:, 0] = np.arange(own.count)
        table = Buffer(Role.CONSTANT, numbers.nbytes, numbers.tobytes())
        self._rings[table] = _NUMBER_BYTES, own.count
        for tensor in (t for section in own.sections for t in section.reads):
            if isinstance(tensor.op, MicrobatchNumber):
                self.places[tensor] = Place(table, Layout.dense(()), tensor.dtype)

    def _add_loop(self, own: Round, steps: Sequence[Steps]) -> None:
        jobs = tuple(section.job for section in own.sections)
        self.loops.append(Loop(own.count, own.stages, jobs, tuple(steps)))

    def _add(
        self, section: Section, donations: Mapping[int, int], domains: Mapping[int, Domains]
    ) -> tuple[Steps, Sequence[Place]]:
        """Plans a section, on the buffers that it reads. Its results are temporaries for now."""
        read = [self.places[tensor] for tensor in section.reads]
        draft = self.draft(section.fusion, [place.layout for place in read], donations, domains)
        moved = {own.buffer: place.buffer for own, place in zip(draft.inputs, read, strict=True)}
        for place in draft.results:
            if place.buffer not in moved:
                place.buffer.role = Role.TEMPORARY
        work = [step for step in draft.steps if not isinstance(step, Wait)]
        new: dict[Step, Any] = dict(zip(work, with_buffers(work, moved), strict=True))
        if section.job.is_handover:
            new |= {s: replace(new[s], is_handover=True) for s in work if isinstance(s, Start)}
        steps = tuple(Wait(new[s.start]) if isinstance(s, Wait) else new[s] for s in draft.steps)
        self.steps += steps
        return steps, [p._replace(buffer=moved.get(p.buffer, p.buffer)) for p in draft.results]

    def memory(self, results: Sequence[Place], keep_received: bool) -> Memory:
        for place in results:
            if place.buffer.role is Role.TEMPORARY:
                place.buffer.role = Role.RESULT
        inputs = len(self.inputs)
        memory = plan_memory(self.steps, inputs, results, self.rank, keep_received, self._held)
        slots: dict[Ring, int] = {}
        first = inputs + len(memory.result_bytes) + 2  # after the arena and the constants
        for buffer, (stride, depth) in self._rings.items():
            if buffer.slot >= 0:  # else no step of this rank uses it
                buffer.slot = slots.setdefault(Ring(buffer.slot, stride, depth), first + len(slots))
        return memory._replace(rings=tuple(slots))
