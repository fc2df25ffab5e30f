"""Reads the sharding that a loop domain scheduled by hand stands for."""

from collections.abc import Sequence

from fuser_dist.errors import ShardingError
from fuser_dist.ir.domains import Domains, IterDomain, Split
from fuser_dist.ir.fusion import Fusion, Rewriter
from fuser_dist.ir.nodes import Op, Tensor
from fuser_dist.mesh.cuts import Cut, plain_cut, with_runs
from fuser_dist.mesh.device_mesh import DeviceMesh
from fuser_dist.mesh.sharding import Sharding
from fuser_dist.ops.placement import Reshard
from fuser_dist.ops.scheduled import scheduled_kernel
from fuser_dist.ops.streamed import streamed
from fuser_dist.ops.trace import Trace


def with_hand_schedules(trace: Trace, fusion: Fusion) -> Fusion:
    """`fusion` with ops after each scheduled tensor: for its kernel, its ranks and its chunks."""
    marks: dict[Tensor, list[Op]] = {}
    for tensor, domains in trace.domains.items():
        sharding, is_result = scheduled(trace, tensor), tensor in fusion.outputs
        kernel = scheduled_kernel(tensor, domains, is_result, trace.lines[tensor])
        own = (kernel, sharding and Reshard(sharding), streamed(domains))
        marks[tensor] = [op for op in own if op]
    if not any(marks.values()):
        return fusion

    with Rewriter(fusion) as rewriter:

        def mark(tensors: Sequence[Tensor]) -> None:
            for tensor in tensors:
                for op in marks.get(tensor, ()):
                    rewriter.line = trace.lines[tensor]
                    rewriter.define([tensor], rewriter.emit(op, rewriter.new[tensor]))

        mark(fusion.inputs)
        for node in fusion.nodes:
            rewriter.visit(node)
            mark(node.outputs)
    return rewriter.result()


def scheduled(trace: Trace, tensor: Tensor) -> Sharding | None:
    """How `tensor` was told to lie, if it was given a mesh or a device axis."""
    domains = trace.domains.get(tensor)
    if not domains or not (tensor in trace.device_meshes or any(a.is_device for a in domains.loop)):
        return None
    mesh = trace.device_meshes.get(tensor) or trace.guessed_meshes.get(tensor)
    try:
        if mesh is None:
            raise ShardingError("a tensor with a device axis needs set_device_mesh")
        return sharding_of(domains, mesh)
    except ShardingError as error:
        raise ShardingError(error.message, trace.lines[tensor]) from None


def sharding_of(domains: Domains, mesh: DeviceMesh) -> Sharding:
    """A reduction axis on a device type is checked, and left to follow from the operands."""
    used: set[tuple[str, bool]] = set()
    for axis in domains.loop:
        name = axis.parallel_type.mesh_axis
        if name is None:
            continue
        domains.logical_origin(axis)
        if (name, axis.is_reduction) in used:
            raise ShardingError(f"the loop domain {domains.loop} has two axes on DID{name}")
        used.add((name, axis.is_reduction))
        if axis.extent != mesh.extent(name) and axis.origin is not None:
            raise ShardingError(
                f"the device axis {axis} has extent {axis.extent}, "
                f"but axis {name!r} of {mesh} has extent {mesh.extent(name)}"
            )
    kept = [axis for axis in domains.logical if not axis.is_reduction]
    cuts = [_cuts(axis, mesh, axis.extent, 1, None) for axis in kept]
    return Sharding(
        mesh,
        tuple(axis.extent for axis in kept),
        tuple(tuple(cut for cut in own if cut.size > 1) for own in cuts),
    )


def _cuts(axis: IterDomain, mesh: DeviceMesh, total: int, step: int, run: int | None) -> list[Cut]:
    """The cuts in a piece whose elements lie `step` apart, and which recurs every `run`."""
    name = axis.parallel_type.mesh_axis
    if name is not None:
        length = min(run or total, total) or 1
        count, rest = divmod(total, length)
        runs = [length] * count + [rest] if rest else [length]
        if any(n % step for n in runs):
            raise ShardingError(
                f"the device axis {axis} deals out units of {step}, "
                f"but a run of {runs[-1]} is not whole units"
            )
        cut = plain_cut(name, mesh.extent(name), total)
        return [with_runs(cut, runs, [step] * len(runs), 1 if rest else count)]
    split = axis.use
    if not isinstance(split, Split):
        return []
    span = step * split.inner.extent
    # An outer piece that is all ranks deals out single steps, as a plain cut does.
    shared_out = all(piece.is_device for piece in split.outer.pieces())
    outer = _cuts(split.outer, mesh, total, step if shared_out else span, run)
    return outer + _cuts(split.inner, mesh, total, step, run if shared_out else span)
