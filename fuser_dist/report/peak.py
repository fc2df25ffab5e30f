"""What is alive when a plan needs most memory."""

import itertools
from collections.abc import Mapping

from fuser_dist.lowering.memory.addresses import lifetimes
from fuser_dist.plan.buffers import Buffer, Role
from fuser_dist.plan.plan import RankPlan
from fuser_dist.plan.steps import Kernel, Start, Wait, step_name
from fuser_dist.report.facts import short, size

_MOST_LISTED = 8


def peak_lines(plan: RankPlan, names: Mapping[Buffer, str]) -> list[str]:
    """The step at the peak, the arguments' total, then the largest buffers with their origins."""
    if not plan.steps:
        return []
    lives, _ = lifetimes(plan.steps, plan.results, plan.rank)
    lives = {b: life for b, life in lives.items() if b.role in (Role.TEMPORARY, Role.RESULT)}
    changes = [0] * (len(plan.steps) + 2)
    for buffer, (birth, death) in lives.items():
        changes[birth] += buffer.nbytes
        changes[death + 1] -= buffer.nbytes
    totals = list(itertools.accumulate(changes[: len(plan.steps)]))
    time = totals.index(max(totals))
    alive = [buffer for buffer, (birth, death) in lives.items() if birth <= time <= death]
    alive.sort(key=lambda buffer: -buffer.nbytes)

    writers: dict[Buffer, Kernel | Start] = {}
    for step in plan.steps[: time + 1]:
        if not isinstance(step, Wait):
            writers.update(dict.fromkeys((place.buffer for place in step.writes), step))
    at, arguments = plan.steps[time], sum(place.buffer.nbytes for place in plan.inputs)
    lines = [f"during the {step_name(at)} at {short(at.line)}", f"arguments: {size(arguments)}"]
    for buffer in alive[:_MOST_LISTED]:
        writer = writers.get(buffer, at)
        what = writer.label if isinstance(writer, Kernel) else step_name(writer)
        name = names.get(buffer, "scratch") + ", a result" * (buffer.role is Role.RESULT)
        lines.append(f"{name}: {size(buffer.nbytes)} from {what} at {short(writer.line)}")
    if rest := alive[_MOST_LISTED:]:
        lines.append(f"{len(rest)} more: {size(sum(buffer.nbytes for buffer in rest))}")
    return lines
