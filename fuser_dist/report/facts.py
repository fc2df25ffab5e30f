"""What the text and the page both say about a plan."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

from fuser_dist.ir.domains import Domains
from fuser_dist.ir.nodes import Tensor
from fuser_dist.lowering.local.finalize import Schedule, finalize
from fuser_dist.lowering.overlap.chunks import Chunk
from fuser_dist.mesh.spec import describe
from fuser_dist.plan.buffers import Buffer, Place
from fuser_dist.plan.plan import RankPlan
from fuser_dist.plan.steps import Kernel, Start, Wait
from fuser_dist.plan.timeline import Span, timeline


def size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:,.1f} TB"


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.0f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def summary(plan: RankPlan) -> str:
    text = f"peak memory {size(plan.peak_bytes)}, estimated time {duration(plan.estimated_seconds)}"
    transfers = sum(end - start for step, start, end in plan.timeline if isinstance(step, Start))
    if not transfers:
        return text
    if not plan.loops:
        alone = max(span.end for span in timeline(plan.steps, plan.target.rates, links=False))
        exposed = duration(plan.estimated_seconds - alone)
        text += f" (transfers take {duration(transfers)} and add {exposed})"
    return f"{text}, {size(plan.sent_bytes)} sent"


class TensorRow(NamedTuple):
    name: str
    type: str
    sharding: str
    logical: str
    loop: str
    allocation: str


def _tensor_row(name: str, tensor: Tensor, domains: Domains) -> TensorRow:
    axes = domains.logical, domains.loop, domains.allocation
    return TensorRow(name, str(tensor), describe(tensor.placed), *map(str, axes))


def argument_names(plan: RankPlan) -> list[str]:
    return list(plan.names) or [f"in{i}" for i in range(len(plan.inputs))]


def interface_rows(plan: RankPlan) -> list[TensorRow]:
    """The arguments, then the results."""
    arguments = zip(argument_names(plan), plan.program.inputs, strict=True)
    results = enumerate(zip(plan.program.outputs, plan.domains, strict=True))
    return [
        *(_tensor_row(name, t, finalize(t, Schedule(), plan.rank)) for name, t in arguments),
        *(_tensor_row(f"result {i}", tensor, own) for i, (tensor, own) in results),
    ]


def intermediate_rows(plan: RankPlan) -> list[TensorRow]:
    """Every tensor of the global program, whether or not it ever lies in memory."""
    return [
        _tensor_row(f"{node.op.name} at {short(node.line)}", t, finalize(t, Schedule(), plan.rank))
        for node in plan.program.nodes
        for t in node.outputs
        if t.shape
    ]


class CollectiveRow(NamedTuple):
    number: str
    kind: str
    size: str
    chunks: str
    group: str
    cause: str
    line: str


def collective_rows(plan: RankPlan) -> list[CollectiveRow]:
    return [
        CollectiveRow(
            *(f"c{i}", own.kind, size(own.nbytes), str(own.chunks)),
            f"{','.join(own.mesh_axes)}: ranks {listed(own.group)}" if own.group else "other ranks",
            *(own.cause, own.line),
        )
        for i, own in enumerate(plan.collectives)
    ]


def listed(group: Sequence[int]) -> str:
    shown = group if len(group) <= 4 else (*group[:2], "...", group[-1])
    return ", ".join(map(str, shown))


def short(line: str) -> str:
    return PurePath(line).name


class StepRow(NamedTuple):
    span: Span
    code: str
    what: str
    notes: tuple[str, ...] = ()


def buffer_names(plan: RankPlan) -> dict[Buffer, str]:
    """The arguments' own names, then numbers in the order of first use."""
    names = {p.buffer: name for p, name in zip(plan.inputs, argument_names(plan), strict=True)}
    arguments = len(names)
    used = (
        p for step in plan.steps if not isinstance(step, Wait) for p in step.reads + step.writes
    )
    for place in (*used, *plan.results):
        names.setdefault(place.buffer, f"t{len(names) - arguments}")
    return names


def step_rows(plan: RankPlan) -> tuple[list[StepRow], str]:
    """The steps and the results, which name buffers. `t1@64` starts at that element of `t1`."""
    names = buffer_names(plan)
    numbers = {id(own): i for i, own in enumerate(plan.collectives)}

    def show(places: Sequence[Place], typed: bool = False) -> str:
        return ", ".join(
            names[p.buffer]
            + (f"@{p.layout.offset}" if p.layout.offset else "")
            + (f": {p.dtype.name}{list(p.layout.shape)}" if typed else "")
            for p in places
        )

    def transfer_name(start: Start) -> str:
        op = start.transfer.origin and start.transfer.origin.op
        chunk = f" chunk {op.index + 1} of {op.chunks}" if isinstance(op, Chunk) else ""
        return f"c{numbers[id(plan.collective_of(start))]}{chunk}"

    rows, explained = [], set[object]()
    for span in plan.timeline:
        step = span.step
        if isinstance(step, Wait):
            rows.append(StepRow(span, f"wait {show(step.start.writes)}", transfer_name(step.start)))
            continue
        verb = f"start {step.transfer.routine}" if isinstance(step, Start) else step.scheduler
        operands = show(step.reads)
        code = f"{show(step.writes, True)} = " * bool(step.writes) + f"{verb}({operands})"
        if isinstance(step, Start):
            rows.append(StepRow(span, code, transfer_name(step)))
        elif step.launch and step.launch.share == 0:  # it serves another launch of its call
            rows.append(StepRow(span, code, step.label))
        else:
            notes = () if step.work in explained else _notes(step)
            rows.append(StepRow(span, code, step.label, notes))
            explained.add(step.work)
    return rows, show(plan.results)


def _notes(kernel: Kernel) -> tuple[str, ...]:
    loop = (f"loop domain {list(kernel.launch.loop_domain)}",) if kernel.launch else ()
    return loop + kernel.notes
