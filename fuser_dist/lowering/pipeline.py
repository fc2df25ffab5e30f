"""The order of the passes. Planning is pure: it needs no MPI, no GPU and no data.

`FUSER_DIST_DUMP` names passes, separated by commas, or "all"; the program is printed after each.
"""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from fuser_dist.codegen.segment import Segment
from fuser_dist.errors import BackendError, TraceError
from fuser_dist.ir.domains import Domains
from fuser_dist.ir.fusion import Fusion
from fuser_dist.ir.garbage import collecting_seldom, drop_dead_programs
from fuser_dist.ir.layout import Layout
from fuser_dist.ir.nodes import Node
from fuser_dist.ir.target import Rates, Target, current_rates
from fuser_dist.lowering.local.aligning import align_products
from fuser_dist.lowering.local.emit import (
    insert_waits,
    leave_room_for_transfers,
    make_steps,
    schedule_kernels,
)
from fuser_dist.lowering.local.finalize import Schedule, finalize
from fuser_dist.lowering.local.layouts import Arrangement
from fuser_dist.lowering.local.libraries import choose_libraries
from fuser_dist.lowering.local.localize import local_shape, localize
from fuser_dist.lowering.local.meetings import hold_meetings
from fuser_dist.lowering.local.moments import take_moments_at_once
from fuser_dist.lowering.local.one_shots import place_one_shots
from fuser_dist.lowering.local.products import generate_products
from fuser_dist.lowering.local.segmenter import segment
from fuser_dist.lowering.local.summaries import summarize_collectives
from fuser_dist.lowering.local.turning import end_look_ups, turn_operands
from fuser_dist.lowering.memory.accumulation import accumulate
from fuser_dist.lowering.memory.addresses import plan_memory
from fuser_dist.lowering.memory.donation import has_own_addresses, overwrite_donated
from fuser_dist.lowering.memory.reuse import save_memory
from fuser_dist.lowering.microbatches.estimates import priced, with_estimates
from fuser_dist.lowering.microbatches.linking import Draft, Linker
from fuser_dist.lowering.microbatches.marks import has_loops
from fuser_dist.lowering.microbatches.means import take_means_early
from fuser_dist.lowering.microbatches.sections import Sectioned, cut_into_sections
from fuser_dist.lowering.overlap import choices
from fuser_dist.lowering.overlap.chunks import unchunked
from fuser_dist.lowering.overlap.one_shots import choose_one_shots
from fuser_dist.lowering.overlap.routed import find_routed, keep_routed_that_gain
from fuser_dist.lowering.spmd.merged_sums import merge_sums
from fuser_dist.lowering.spmd.partition import partition
from fuser_dist.lowering.spmd.reshard import reshard
from fuser_dist.lowering.spmd.simplify import simplify
from fuser_dist.lowering.spmd.wide_sums import widen_sums
from fuser_dist.ops.attention_op import MaskedBy
from fuser_dist.plan.buffers import Place
from fuser_dist.plan.loops import Loop
from fuser_dist.plan.plan import RankPlan

_STAGES = (
    "trace",
    "simplify",
    "reshard",
    "sums",
    "means",
    "partition",
    "accumulate",
    "overlap",
    "localize",
    "libraries",
    "layouts",
    "plan",
)
# On a GPU, each looks at the segments, and may give a program that falls into better ones.
_REVISIONS = (align_products, end_look_ups, turn_operands, take_moments_at_once)


@dataclass(frozen=True, eq=False)
class Program:
    """The outcome of the global stage, which is the same on all ranks.

    Outputs past the end of `schedules` are only handed to another program, and may lie in any way.
    """

    fusion: Fusion
    schedules: tuple[Schedule, ...]
    donations: Mapping[int, int] = field(default_factory=dict)  # from outputs to inputs
    overlap: bool | int = True


def dump(name: str, program: object) -> None:
    """Prints the outcome of the pass `name`, if FUSER_DIST_DUMP asks for it."""
    wanted = os.environ.get("FUSER_DIST_DUMP", "").replace(",", " ").split()
    for unknown in sorted(set(wanted) - {*_STAGES, "all"}):
        raise BackendError(
            f"FUSER_DIST_DUMP names {unknown!r}; the passes are {', '.join(_STAGES)}"
        )
    if name in wanted or "all" in wanted:
        print(f"# after {name}\n{program}", file=sys.stderr)


def _run(fusion: Fusion, passes: Mapping[str, Callable[[Fusion], Fusion]]) -> Fusion:
    for name, run in passes.items():
        fusion = run(fusion)
        dump(name, fusion)
    return fusion


def lower(fusion: Fusion, overlap: bool | int = True) -> Fusion:
    """The global stage. It fixes every collective and never sees the rank.

    `overlap` may be a number of chunks, which then replaces the cost model's choice.
    """
    if not isinstance(overlap, int) or overlap < 0:
        raise TraceError(f"overlap must be True, False or a number of chunks, got {overlap!r}")
    dump("trace", fusion)
    cotangents = {i for i, tensor in enumerate(fusion.inputs) if tensor.sharding is None}
    rates = current_rates()
    return _run(
        fusion,
        {
            "simplify": partial(simplify, kept=(MaskedBy,)),
            "reshard": partial(reshard, rates=rates, chunks=None if overlap is True else overlap),
            "sums": lambda own: find_routed(widen_sums(merge_sums(own)), rates),
            "means": take_means_early,
            "partition": partition,
            "accumulate": partial(accumulate, late=cotangents),
            "overlap": partial(_by_section, rates=rates, overlap=overlap),
        },
    )


def _by_section(fusion: Fusion, rates: Rates, overlap: bool | int) -> Fusion:
    """A program with microbatches is cut into sections first, and the pass runs on each."""

    def run(own: Fusion, rates: Rates) -> Fusion:
        chunks = None if overlap is True else overlap
        return choices.overlap(own, rates, chunks) if overlap else choices.without_streams(own)

    if not has_loops(fusion):
        return choose_one_shots(
            run(keep_routed_that_gain(fusion, rates), rates), rates, bool(overlap)
        )
    rates = replace(rates, peer=False)  # a handover may be in flight at any time
    program = cut_into_sections(fusion)
    program = program.with_sections(lambda s: s._replace(fusion=run(s.fusion, rates)))
    return with_estimates(program, rates, bool(overlap))


@collecting_seldom()
def plan_rank(
    program: Program,
    rank: int,
    layouts: Sequence[Layout],
    target: Target,
    alone: bool = False,
    names: Sequence[str] = (),
) -> RankPlan:
    """The stage of one rank, whose inputs have `layouts`. It chooses kernels and addresses.

    `alone` plans for a run that leaves the collectives out.
    """
    fusion = program.fusion
    drop_dead_programs(len(fusion.nodes))  # those that the global stage tried out
    outputs = fusion.outputs
    schedules = [*program.schedules, *[Schedule()] * (len(outputs) - len(program.schedules))]
    domains = tuple(
        finalize(unchunked(t), s, rank) for t, s in zip(outputs, schedules, strict=True)
    )
    ordered = dict(enumerate(domains[: len(program.schedules)]))
    draft = partial(_draft, rank=rank, target=target, overlap=bool(program.overlap))
    if isinstance(fusion, Sectioned):
        linker = Linker(fusion, rank, layouts, draft)
        steps, inputs, results = linker.link(program.donations, ordered)
        loops = priced(linker.loops, partial(_loops_of_rank, program, target), target.rates)
        memory = linker.memory(results, keep_received=alone)
    else:
        (steps, inputs, results), loops = draft(fusion, layouts, program.donations, ordered), []
        memory = plan_memory(steps, len(inputs), results, rank, keep_received=alone)
    return RankPlan(
        fusion,
        rank,
        target,
        tuple(steps),
        tuple(inputs),
        tuple(results),
        domains,
        memory,
        summarize_collectives(fusion, rank),
        tuple(names),
        tuple(loops),
    )


@collecting_seldom()
def _loops_of_rank(program: Program, target: Target, rank: int) -> Sequence[Loop]:
    """For dense inputs, so that all ranks get the same."""
    layouts = [Layout.dense(local_shape(t.placed, rank)) for t in program.fusion.inputs]
    return plan_rank(program, rank, layouts, target).loops


def _draft(
    fusion: Fusion,
    layouts: Sequence[Layout],
    offered: Mapping[int, int],
    domains: Mapping[int, Domains],
    rank: int,
    target: Target,
    overlap: bool,
) -> Draft:
    """Outputs lie as their `domains` say. One that has none may lie in any way."""
    local = _run(
        fusion,
        {
            "localize": partial(localize, rank=rank),
            "libraries": partial(choose_libraries, target=target),
        },
    )
    outputs = fusion.outputs
    donations = {
        o: i
        for o, i in offered.items()
        if has_own_addresses(layouts[i]) and outputs[o].placed.holds(rank)
    }

    def result_layout(i: int) -> Layout | None:
        shape = local.outputs[i].shape
        if i in donations or 0 in shape:
            return layouts[donations[i]] if i in donations else Layout.dense(shape)
        return domains[i].layout(shape) if i in domains else None

    def arranged(own: Fusion) -> tuple[Arrangement, list[Place], list[Segment | Node]]:
        made = Arrangement(own, layouts, [result_layout(i) for i in range(len(outputs))])
        results = [made.place_of(t) or made.ensure_place(t) for t in made.fusion.outputs]
        return made, results, segment(made, target)

    arrangement, results, segments = arranged(local)
    for revise in _REVISIONS if target.backend != "cpu" else ():
        if revised := revise(arrangement, segments, target):
            arrangement, results, segments = arranged(revised)
    dump("layouts", arrangement.fusion)
    inputs = tuple(arrangement.places[tensor] for tensor in local.inputs)

    pairs = {results[o]: inputs[i] for o, i in donations.items()}
    work = make_steps(segments, arrangement)
    work = overwrite_donated(generate_products(work, pairs, target), pairs)
    results = [inputs[donations[i]] if i in donations else p for i, p in enumerate(results)]
    work = hold_meetings(save_memory(work), target)
    steps = insert_waits(place_one_shots(schedule_kernels(work, target), target), overlap)
    return Draft(leave_room_for_transfers(steps, target), inputs, results)
