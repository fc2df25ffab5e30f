"""Gives a segment to its scheduler. Segments of the same structure share the outcome."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from fuser_dist.codegen.job import Job
from fuser_dist.codegen.launch import Code
from fuser_dist.codegen.loop_nest import device_axes
from fuser_dist.codegen.schedulers import greedy, pointwise, rows, scatter, transpose
from fuser_dist.codegen.segment import Segment
from fuser_dist.ir.layout import Layout
from fuser_dist.ir.target import Target
from fuser_dist.ops.creation import Full
from fuser_dist.ops.indexing import Scatter

_SHARED_STEP = 8192  # bytes


@dataclass(frozen=True)
class _Keyed:
    key: Hashable
    job: Job = field(compare=False)


def _keyed(job: Job) -> _Keyed:
    """The values of constants are arguments, so they are no part of the structure."""
    segment = job.segment
    number = {tensor: i for i, tensor in enumerate(segment.inputs)}
    nodes = []
    for node in segment.nodes:
        op = (node.op.shape, node.op.dtype) if isinstance(node.op, Full) else node.op
        nodes.append((op, node in segment.roots, *[number[tensor] for tensor in node.inputs]))
        for tensor in node.outputs:
            number[tensor] = len(number)
    ends = tuple([t.dtype for t in segment.inputs]), tuple([number[t] for t in segment.outputs])
    kind = segment.scheduler, segment.frame, device_axes(segment)
    return _Keyed((kind, tuple(nodes), ends, tuple(job.layouts), *job[2:]), job)


def scheduler_name(segment: Segment, layouts: Sequence[Layout]) -> str:
    if segment.scheduler != "pointwise":
        return segment.scheduler
    return "transpose" if _tiling(_keyed(Job(segment, layouts, Target()))) else "pointwise"


@lru_cache(maxsize=2048)
def _tiling(keyed: _Keyed) -> transpose.Tiling | None:
    return transpose.find_tiling(keyed.job)


def generate(job: Job) -> Code:
    return _generate(_keyed(job))


@lru_cache(maxsize=2048)
def _generate(keyed: _Keyed) -> Code:
    """Schedulers estimate their small arrays. Where that falls short, they are promised less."""
    job, limit = keyed.job, keyed.job.target.shared_bytes
    if job.segment.scheduler == "pointwise":
        tiling = _tiling(keyed)
        return transpose.schedule(job, tiling) if tiling else pointwise.schedule(job)
    for promised in range(limit, 0, -_SHARED_STEP):
        code = _by_rows(job._replace(target=replace(job.target, shared_bytes=promised)))
        if all(launch.shared_bytes <= limit for launch in code.launches):
            break
    return code


def _by_rows(job: Job) -> Code:
    if job.segment.scheduler != "greedy":
        return rows.schedule(job)
    scatters = any(isinstance(node.op, Scatter) for node in job.segment.roots)
    return scatter.schedule(job) if scatters else greedy.schedule(job)
