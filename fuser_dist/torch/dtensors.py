"""DTensors as arrays and back: meshes, and placements as specs."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import _mesh_resources
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from fuser_dist import ops
from fuser_dist.collectives.communicator import world
from fuser_dist.errors import ShardingError, TraceError
from fuser_dist.frontend.array import ShardedArray
from fuser_dist.frontend.jit import Jitted
from fuser_dist.frontend.sharing import from_local
from fuser_dist.ir.factors import Shape
from fuser_dist.ir.layout import Layout
from fuser_dist.mesh.device_mesh import AXES, DeviceMesh
from fuser_dist.mesh.spec import Spec, Strided, parse_spec
from fuser_dist.torch.tensors import local_tensor

Placements = tuple[Any, ...]


def mesh_of(device_mesh: Any) -> tuple[DeviceMesh, tuple[str, ...]]:
    """Our mesh, and its axis for each dimension of PyTorch's.

    A slice such as `mesh["tp"]` has other ranks in each process, but all must plan alike. So it
    stands for the whole mesh, of which the other axes stay unused.
    """
    if device_mesh.get_rank() != world().rank:
        raise ShardingError(
            f"this process has the rank {device_mesh.get_rank()} in torch.distributed, but is "
            f"{world()} here: start it with mpiexec, and pass the rank of fuser_dist.world() "
            "to init_process_group"
        )
    if hasattr(device_mesh, "_get_root_mesh"):
        return _within(device_mesh, device_mesh._get_root_mesh())
    return _within(device_mesh, _mesh_resources.get_root_mesh(device_mesh))  # PyTorch 2.9


@functools.lru_cache(maxsize=256)
def _within(part: Any, root: Any) -> tuple[DeviceMesh, tuple[str, ...]]:
    own = part.mesh_dim_names
    whole = root if own and set(own) <= set(root.mesh_dim_names or ()) else part
    names = whole.mesh_dim_names
    # Names that would rename our own axes are left out.
    mesh = DeviceMesh(whole.mesh.tolist(), None if set(names or ()) & set(AXES) else names)
    return mesh, tuple(mesh.axes[names.index(name)] for name in own) if own else mesh.axes


@functools.lru_cache(maxsize=4096)
def _spec_of(mesh: DeviceMesh, axes: tuple[str, ...], placements: Placements, shape: Shape) -> Spec:
    """Like a spec, DTensor cuts what earlier mesh dimensions left, in chunks that round up."""
    entries: list[list[Any]] = [[] for _ in shape]
    for axis, placement in zip(axes, placements, strict=True):
        if type(placement) is Shard:
            entries[placement.dim].append(axis)
        elif isinstance(placement, _StridedShard) and not entries[placement.dim]:
            own = _strided(axis, mesh.extent(axis), shape[placement.dim], placement.split_factor)
            entries[placement.dim].append(own)
        elif not placement.is_replicate():
            raise ShardingError(
                f"a DTensor with the placements {placements} cannot be taken as it lies: "
                f"redistribute {placement!r} to Shard or Replicate first"
            )
    for entry, extent in zip(entries, shape, strict=True):
        # FSDP over tensor parallelism spells "x, then y" as strided, and plans better as that.
        names = [getattr(item, "axis", item) for item in entry]
        given = parse_spec(mesh, [entry], (extent,))
        orders = itertools.permutations(names)
        entry[:] = next(
            (o for o in orders if parse_spec(mesh, [o], (extent,)).same_owners(given)), entry
        )
    return tuple(None if not e else e[0] if len(e) == 1 else tuple(e) for e in entries)


def _strided(axis: str, ranks: int, extent: int, factor: int) -> Strided:
    """`_StridedShard` makes `factor` runs, and cuts each. Versions differ where that is uneven."""
    piece = max(-(-extent // (ranks * factor)), 1)
    step = ranks * piece if _cuts_equal_pieces() else max(-(-extent // factor), 1)
    runs = [min(step, extent - start) for start in range(0, extent, step)]
    if not runs or not _cuts_equal_pieces() or -(-runs[-1] // ranks) == piece:
        return Strided(axis, runs or 1)
    unit = min(piece, runs[-1])
    if runs[-1] % unit:
        raise ShardingError(
            f"no spec says how PyTorch {torch.__version__} cuts {extent} elements into {factor} "
            f"strides on {ranks} ranks: redistribute to Shard or Replicate first"
        )
    return Strided(axis, runs, [1] * (len(runs) - 1) + [unit])


@functools.cache
def _cuts_equal_pieces() -> bool:
    """PyTorch 2.9 deals out pieces of one size. Later ones cut each run by itself."""
    probe = torch.empty(8, device="cpu")
    parts, _ = _StridedShard(0, split_factor=3)._split_tensor(probe, 2, with_padding=False)
    return len(parts[0]) == len(parts[1])


def plain_placements(array: ShardedArray, device_mesh: Any) -> Placements:
    """`Shard` of the dimension that each mesh axis cuts, however it cuts it."""
    dims = {
        array.mesh.axis(getattr(item, "axis", item)): dim
        for dim, entry in enumerate(array.spec)
        for item in filter(None, entry if isinstance(entry, tuple) else [entry])
    }
    return tuple(Shard(dims[a]) if a in dims else Replicate() for a in mesh_of(device_mesh)[1])


def placements_of(array: ShardedArray, device_mesh: Any) -> Placements | None:
    """The placements that say how `array` lies, if there are any."""
    mesh, axes = mesh_of(device_mesh)
    pairs = zip(axes, plain_placements(array, device_mesh), strict=True)
    options = {axis: [plain] for axis, plain in pairs}
    for dim, cuts in enumerate(array.type.sharding.cuts):
        for i, cut in enumerate(cuts):
            factors = {cut.repeat * len(cut.runs), math.prod(outer.size for outer in cuts[:i])}
            strided = [_StridedShard(dim, split_factor=n) for n in sorted(factors - {1})]
            options.setdefault(cut.axis, []).extend(strided)
    for placements in itertools.product(*(options[axis] for axis in axes)):
        if _lies_as(array, mesh, axes, placements):
            return placements
    return None


def _lies_as(
    array: ShardedArray, mesh: DeviceMesh, axes: tuple[str, ...], placements: Placements
) -> bool:
    try:
        spec = _spec_of(mesh, axes, placements, array.shape)
    except ShardingError:
        return False
    own = array.type.sharding
    return parse_spec(mesh, spec, array.shape).same_owners(own._replace(mesh=own.mesh or mesh))


def from_dtensor(t: Any) -> ShardedArray:
    """A DTensor as a `ShardedArray` on the same memory, outside autograd."""
    if not isinstance(t, DTensor):
        raise TraceError(f"from_dtensor takes a DTensor, got a {type(t).__name__}")
    array = from_local(local_of(t), *layout_of(t))
    array.storage.share_with(t, is_source=True)
    return array


def layout_of(t: Any) -> tuple[DeviceMesh, Spec, Shape]:
    (mesh, axes), shape = mesh_of(t.device_mesh), tuple(t.shape)
    return mesh, _spec_of(mesh, axes, t.placements, shape), shape


def local_of(t: Any) -> Any:
    """The tensor that holds the data, once a collective that may still write it is done."""
    if isinstance(t, DTensor):
        with torch.no_grad():
            t = t.to_local()
    return t.wait() if hasattr(t, "wait") else t


def to_dtensor(array: ShardedArray, device_mesh: Any) -> Any:
    """A `ShardedArray` as a DTensor on the same memory. `device_mesh` must have its ranks."""
    if not isinstance(array, ShardedArray):
        raise TraceError(f"to_dtensor takes a ShardedArray, got a {type(array).__name__}")
    if array.type.sharding.mesh not in (None, mesh_of(device_mesh)[0]):
        raise ShardingError(f"to_dtensor: the array lies on {array.mesh}, not on {device_mesh}")
    placements = placements_of(array, device_mesh)
    if placements is None:
        raise ShardingError(
            f"to_dtensor: no placements on {device_mesh} give each rank its part of {array.type}: "
            "reshard it to plain cuts, with the mesh's dimensions in their order"
        )
    result = placed_as(array, device_mesh, placements)
    for tensor in (result, local_of(result)):
        array.storage.share_with(tensor, is_source=False)
    return result


reshard = Jitted(ops.reshard, ("spec",))


def nearest_placements(array: Any, device_mesh: Any) -> Placements:
    return placements_of(array, device_mesh) or plain_placements(array, device_mesh)


def spec_on(device_mesh: Any, placements: Placements, shape: Shape) -> Spec:
    return _spec_of(*mesh_of(device_mesh), placements, shape)


def nearest_dtensor(array: ShardedArray, device_mesh: Any) -> Any:
    """The array as a DTensor, resharded if placements cannot say how it lies."""
    return placed_as(array, device_mesh, nearest_placements(array, device_mesh))


def placed_as(
    array: ShardedArray, device_mesh: Any, placements: Sequence[Any], waits: bool = True
) -> Any:
    """A DTensor with these placements. Data moves only if the array lies otherwise."""
    (mesh, axes), placements = mesh_of(device_mesh), tuple(placements)
    if not _lies_as(array, mesh, axes, placements):
        array = reshard(array, _spec_of(mesh, axes, placements, array.shape), mesh)
    local = local_tensor(array, waits)
    order = sorted(range(local.ndim), key=lambda i: -local.stride(i))
    is_dense = local.is_contiguous() or local.ndim != array.ndim
    strides = Layout.dense(array.shape, None if is_dense else order).strides
    return DTensor.from_local(
        local, device_mesh, placements, shape=torch.Size(array.shape), stride=strides
    )
