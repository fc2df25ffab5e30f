"""Reads the shardings and the stream chunks that a tensor's schedule stands for."""

import copy
from collections.abc import Sequence

from fuser_dist.errors import ShardingError
from fuser_dist.ir.domains import Domains, IterDomain
from fuser_dist.mesh.cuts import plain_cut
from fuser_dist.mesh.device_mesh import DeviceMesh
from fuser_dist.mesh.parallel_type import ParallelType
from fuser_dist.mesh.sharding import Sharding
from fuser_dist.nvfuser.tensor_view import TensorView, resize
from fuser_dist.ops.hand_schedule import sharding_of
from fuser_dist.ops.streamed import Streamed, streamed


def mesh_for(tensor: TensorView) -> DeviceMesh | None:
    """Its own mesh. A tensor that is parallelized but has none takes the definition's."""
    if tensor.mesh is not None or not any(axis.is_device for axis in tensor.domains.loop):
        return tensor.mesh
    if not tensor.fusion.meshes:
        raise ShardingError("a mesh-parallel tensor needs set_device_mesh", tensor.scheduled_at)
    return tensor.fusion.default_mesh


def mesh_axes(axis: IterDomain) -> list[str]:
    return [name for piece in axis.pieces() if (name := piece.parallel_type.mesh_axis)]


def annotated(tensor: TensorView, shape: Sequence[int]) -> Sharding:
    """How the schedule lays out a tensor of this global shape.

    Unlike other shardings it keeps cuts over one rank, which inference has to report too.
    """
    mesh = mesh_for(tensor)
    if mesh is None:
        return Sharding.replicated(None, tuple(shape))
    sizes = iter(shape)
    own = tensor.sized_domains(
        [1 if a.is_reduction else next(sizes) for a in tensor.domains.logical]
    )
    kept = [axis for axis in own.logical if not axis.is_reduction]
    loop = [axis for axis in own.loop if not axis.is_reduction]
    try:
        for axis, given in zip(kept, tensor.axes, strict=True):
            _check_length(axis, mesh, axis.extent == 1 and given.stretches(1))
        return _with_single_ranks(Domains(kept, loop), mesh)
    except ShardingError as error:
        raise ShardingError(error.message, tensor.scheduled_at) from None


def _check_length(axis: IterDomain, mesh: DeviceMesh, is_broadcast: bool) -> None:
    for piece in axis.pieces():
        name = piece.parallel_type.mesh_axis
        if name is None or mesh.extent(name) == 1:
            continue
        if is_broadcast:
            piece.parallelize(ParallelType.Serial)  # every rank needs its one element
        elif piece.extent != mesh.extent(name):
            raise ShardingError(
                f"an axis on mesh_{name} must be as long as that dimension of {mesh}, but it has "
                f"the extent {piece.extent}: use outer_split(axis, {mesh.extent(name)})"
            )


def _with_single_ranks(domains: Domains, mesh: DeviceMesh) -> Sharding:
    sharding = sharding_of(domains, mesh)
    for i, axis in enumerate(domains.logical):
        cuts = [
            plain_cut(name, 1, axis.extent) for name in mesh_axes(axis) if mesh.extent(name) == 1
        ]
        sharding = sharding.with_cuts(i, (*sharding.cuts[i], *cuts))
    return sharding


def in_effect(sharding: Sharding) -> Sharding:
    """Without the cuts over one rank."""
    return sharding._replace(cuts=tuple(tuple(c for c in cs if c.size > 1) for cs in sharding.cuts))


def spread(tensor: TensorView, shape: Sequence[int]) -> Sharding | None:
    """The cuts that mesh-parallel reduction axes ask of the reduced operand, of this shape."""
    reduction, mesh = tensor.reduction, mesh_for(tensor) or tensor.fusion.default_mesh
    if reduction is None or mesh is None:
        return None
    places = range(len(tensor.domains.logical))
    own = tensor.sized_domains(
        [shape[reduction.axes[i]] if i in reduction.axes else 1 for i in places]
    )
    axes = [IterDomain(extent) for extent in shape]
    for position, i in reduction.axes.items():
        axes[i] = own.logical[position]
    pieces = [piece for axis in axes for piece in axis.pieces()]
    for axis in axes + pieces:
        axis.is_reduction = False
    sharding = sharding_of(Domains(axes, pieces), mesh)
    return sharding if any(sharding.cuts) else None


def stream_chunks(tensor: TensorView, shape: Sequence[int]) -> Streamed | None:
    """The chunks that a `stream` axis asks for, on the tensor or on what `rfactor` made of it."""
    for source in filter(None, (tensor, tensor.first_stage)):
        logical = source.domains.logical
        shared = [a for a in logical if not a.is_reduction and a not in tensor.twins.values()]
        loop = [axis for axis in source.domains.loop if axis.roots()[0] in shared]
        if any(axis.parallel_type is ParallelType.Stream for axis in loop):
            own = copy.deepcopy(Domains(shared, loop))
            for axis, extent in zip(own.logical, shape, strict=True):
                resize(axis, extent)
            return streamed(own)
    return None
