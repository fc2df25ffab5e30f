"""Gives a segment to its scheduler. Segments of the same structure share the outcome."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from fuser_dist.codegen.acceptance import Refusal, is_long
from fuser_dist.codegen.launch import Code
from fuser_dist.codegen.loop_nest import device_axes
from fuser_dist.codegen.problem import Problem
from fuser_dist.codegen.schedulers import (
    by_hand,
    greedy,
    matmul,
    pointwise,
    quantize,
    radix,
    rows,
    scan,
    scatter,
    transpose,
)
from fuser_dist.codegen.schedulers.matmul_form import Form, find_form
from fuser_dist.codegen.schedulers.matmul_meeting import MeetingKernel
from fuser_dist.codegen.schedulers.matmul_tiles import Tiling, choose_tiling
from fuser_dist.codegen.segment import Segment
from fuser_dist.errors import warn
from fuser_dist.ir.layout import Layout
from fuser_dist.ir.target import Target
from fuser_dist.ops.scheduled import IGNORED

_SHARED_STEP = 8192  # bytes


@dataclass(frozen=True)
class _Keyed:
    key: Hashable
    problem: Problem = field(compare=False)


def _keyed(problem: Problem) -> _Keyed:
    """The values of constants are arguments, so they are no part of the structure."""
    segment = problem.segment
    number = {tensor: i for i, tensor in enumerate(segment.inputs)}
    nodes = []
    for node in segment.nodes:
        operands = [number[tensor] for tensor in node.inputs]
        nodes.append((node.op.structure, node in segment.roots, *operands))
        for tensor in node.outputs:
            number[tensor] = len(number)
    ends = tuple([t.dtype for t in segment.inputs]), tuple([number[t] for t in segment.outputs])
    kind = segment.scheduler, segment.frame, device_axes(segment)
    return _Keyed((kind, tuple(nodes), ends, tuple(problem.layouts), *problem[2:]), problem)


def scheduler_name(segment: Segment, layouts: Sequence[Layout]) -> str:
    if segment.scheduler != "pointwise" or any(node.op.hand_schedule for node in segment.roots):
        return segment.scheduler
    return "transpose" if _tiling(_keyed(Problem(segment, layouts, Target()))) else "pointwise"


@lru_cache(maxsize=2048)
def _tiling(keyed: _Keyed) -> transpose.Tiling | None:
    return transpose.find_tiling(keyed.problem)


def matmul_choice(problem: Problem) -> tuple[Form, Tiling]:
    """For a segment that starts with a product. Raises `Refusal` if it cannot be one kernel."""
    choice = _matmul_choice(_keyed(problem))
    if isinstance(choice, str):
        raise Refusal(choice)
    return choice


@lru_cache(maxsize=2048)
def _matmul_choice(keyed: _Keyed) -> tuple[Form, Tiling] | str:
    try:
        form = find_form(keyed.problem)
        return form, choose_tiling(form, keyed.problem.target)
    except Refusal as refusal:
        return str(refusal)


def generate(problem: Problem) -> Code:
    for node in problem.segment.roots:
        if node.op.hand_schedule:
            try:
                return by_hand.generate(problem, node)
            except Refusal as refusal:
                warn(f"{IGNORED}: {refusal}", node.line)
    return _generate(_keyed(problem))


@lru_cache(maxsize=2048)
def _generate(keyed: _Keyed) -> Code:
    """Schedulers estimate their small arrays. Where that falls short, they are promised less."""
    problem, limit = keyed.problem, keyed.problem.target.shared_bytes
    if problem.segment.scheduler == "matmul":
        choice = matmul_choice(problem)
        kind = MeetingKernel if problem.errand else matmul.MatmulKernel
        return matmul.lower(kind(problem, *choice, matmul.schedule(problem, *choice)))
    if problem.segment.scheduler == "pointwise":
        if tiling := _tiling(keyed):
            return transpose.lower(problem, tiling, transpose.schedule(problem, tiling))
        return pointwise.lower(problem, pointwise.schedule(problem))
    if problem.segment.scheduler == "quantize":
        return quantize.lower(problem, quantize.schedule(problem))
    for promised in range(limit, 0, -_SHARED_STEP):
        code = _by_rows(problem._replace(target=replace(problem.target, shared_bytes=promised)))
        if all(launch.shared_bytes <= limit for launch in code.launches):
            break
    return code


def _by_rows(problem: Problem) -> Code:
    if problem.segment.scheduler != "greedy":
        return rows.lower(problem, rows.schedule(problem))
    if any(node.op.scatters for node in problem.segment.roots):
        return scatter.lower(problem, scatter.schedule(problem))
    if scan.takes(problem.segment):
        return scan.lower(problem, scan.schedule(problem))
    if any(map(is_long, problem.segment.roots)):
        return radix.lower(problem, radix.schedule(problem))
    return greedy.lower(problem, greedy.schedule(problem))
