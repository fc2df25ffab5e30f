"""A plan as a readable program."""

from collections.abc import Sequence

from fuser_dist.plan.plan import RankPlan
from fuser_dist.report import facts
from fuser_dist.report.growth import warning
from fuser_dist.report.loops import headings, loop_lines
from fuser_dist.report.peak import peak_lines


def as_text(plan: RankPlan, all_tensors: bool) -> str:
    lines = [f"plan of rank {plan.rank} on {plan.target.backend}: {facts.summary(plan)}"]
    lines += [f"warning: {text}"] if (text := warning(plan.program)) else []
    lines += ["", *loop_lines(plan)] if plan.loops else []
    lines += _tensors("arguments and results", facts.interface_rows(plan))
    if all_tensors:
        lines += _tensors("intermediate tensors", facts.intermediate_rows(plan))

    lines += ["", "collectives"] if plan.collectives else []
    for row in facts.collective_rows(plan):
        chunks = "" if row.chunks == "1" else f" in {row.chunks} chunks"
        lines.append(f"  {row.number}: {row.kind} of {row.size}{chunks} over {row.group}")
        lines.append(f"      {row.cause} (at {row.line})")

    if peak := peak_lines(plan, facts.buffer_names(plan)):
        lines += ["", f"alive at the peak, {peak[0]}", *(f"  {line}" for line in peak[1:])]

    lines += ["", "steps"]
    rows, results = facts.step_rows(plan)
    above = headings(plan)
    for step in rows:
        lines += [f" {above[step.span.step]}:"] if step.span.step in above else []
        lines.append(f"  {step.code}  # {step.what}")
        lines += [f"      {note}" for note in step.notes]
    return "\n".join([*lines, f"  return {results}"])


def _tensors(title: str, rows: Sequence[facts.TensorRow]) -> list[str]:
    """Domains are left out where they only repeat the shape."""
    lines = ["", title]
    for row in rows:
        lines.append(f"  {row.name}: {row.type} {row.sharding}")
        if not row.logical == row.loop == row.allocation or "DID" in row.loop:
            lines.append(f"      logical {row.logical} loop {row.loop} allocation {row.allocation}")
    return lines
