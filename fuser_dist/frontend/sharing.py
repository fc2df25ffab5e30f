"""The ways to make a `ShardedArray` from data. None communicates."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from fuser_dist.errors import ShapeError, ShardingError, TraceError, public
from fuser_dist.frontend.array import ShardedArray, owned_index, owned_slices, stored
from fuser_dist.frontend.array_type import array_type, plain_type
from fuser_dist.frontend.session import Session, current_session
from fuser_dist.ir.dtypes import FLOAT8S, UINT8, as_dtype
from fuser_dist.ir.factors import Shape
from fuser_dist.ir.layout import VECTOR_BYTES
from fuser_dist.lowering.local.localize import local_shape
from fuser_dist.mesh.device_mesh import DeviceMesh
from fuser_dist.mesh.sharding import Sharding
from fuser_dist.mesh.spec import SpecLike, normalize_spec, parse_spec
from fuser_dist.ops.arguments import as_shape
from fuser_dist.ops.tensor_view import TensorView
from fuser_dist.runtime.backend import Block
from fuser_dist.runtime.foreign import is_array, is_tensor, on_host


def _checked(mesh: DeviceMesh, spec: SpecLike, shape: Shape) -> tuple[Session, Sharding]:
    sharding, session = parse_spec(mesh, spec, shape), current_session()
    session.check_mesh(mesh, "the array")
    return session, sharding


def _wrapped(session: Session, block: Block, sharding: Sharding, spec: SpecLike) -> ShardedArray:
    own = array_type(sharding, block.dtype, normalize_spec(spec, sharding.shape), block.layout)
    return ShardedArray(own, stored(session, block))


def replicated(session: Session, block: Block) -> ShardedArray:
    """An array that every rank has whole."""
    return ShardedArray(plain_type(block.layout, block.dtype), stored(session, block))


@public
def shard(array: Any, mesh: DeviceMesh, spec: SpecLike = None) -> ShardedArray:
    """Keeps a copy of this rank's part of a global array."""
    if isinstance(array, ShardedArray | TensorView):
        raise TraceError(
            f"shard takes plain data, got {array}: use ops.reshard in a jitted function"
        )
    whole = on_host(array)
    session, sharding = _checked(mesh, spec, whole.shape)
    rank = session.world.rank
    part = whole[owned_index(sharding, rank)] if rank in mesh else np.empty(0, whole.dtype)
    return _wrapped(session, session.backend.upload(part), sharding, spec)


@public
def from_local(
    local: Any, mesh: DeviceMesh, spec: SpecLike, shape: Any = None, dtype: Any = None
) -> ShardedArray:
    """Wraps this rank's part. Without the global `shape`, the split is taken as even."""
    if local is None and (shape is None or dtype is None):
        raise ShardingError("from_local: where local is None, both shape= and dtype= are needed")
    backend = current_session().backend
    given = np.empty(0, as_dtype(dtype)) if local is None else local
    block = backend.adopt(given if is_array(given) else on_host(given, "local"))
    have = block.layout.shape
    if dtype is not None and block.dtype == UINT8 and as_dtype(dtype) in FLOAT8S:
        block = block._replace(dtype=as_dtype(dtype))  # as `.local` gives them on a GPU
    if dtype is not None and as_dtype(dtype) != block.dtype:
        raise ShapeError(f"from_local: local is {block.dtype}, but dtype is {as_dtype(dtype)}")
    shape = _even_shape(have, mesh, spec) if shape is None else as_shape(shape)
    session, sharding = _checked(mesh, spec, shape)
    rank = session.world.rank
    if rank not in mesh:
        block = backend.upload(np.empty(0, block.dtype))
    elif local is None or have != sharding.local_shape(rank):
        raise ShardingError(
            f"from_local: the part of rank {rank} of the shape {shape} with spec {spec} has the "
            f"shape {sharding.local_shape(rank)}, but local has {None if local is None else have}"
        )
    array = _wrapped(session, block, sharding, spec)
    array.storage.is_wrapped = True
    if is_tensor(local) and block.base <= local.data_ptr() < block.base + VECTOR_BYTES:
        array.storage.share_with(local, is_source=True)
    return array


def _even_shape(local: Shape, mesh: DeviceMesh, spec: SpecLike) -> Shape:
    def axes(entry: Any) -> Any:
        return (
            tuple(map(axes, entry)) if isinstance(entry, tuple) else getattr(entry, "axis", entry)
        )

    cuts = parse_spec(mesh, axes(normalize_spec(spec, local)), local).cuts
    return tuple(
        n * int(np.prod([c.size for c in own])) for n, own in zip(local, cuts, strict=True)
    )


@public
def from_callback(
    shape: Any,
    dtype: Any,
    mesh: DeviceMesh,
    spec: SpecLike,
    read: Callable[[tuple[slice, ...]], Any],
) -> ShardedArray:
    """Builds this rank's part from `read(slices)`, called for each block that it owns."""
    if not callable(read):
        raise TraceError(f"from_callback: read must be a function, got {read!r}")
    session, sharding = _checked(mesh, spec, as_shape(shape))
    rank = session.world.rank
    part = np.empty(local_shape(sharding, rank), as_dtype(dtype))
    lengths = [np.diff(sharding.blocks(a, rank)).ravel() for a in range(part.ndim) if rank in mesh]
    packed = [itertools.starmap(slice, itertools.pairwise(np.r_[0, n.cumsum()])) for n in lengths]
    for slices, inside in zip(
        owned_slices(sharding, rank), itertools.product(*packed), strict=False
    ):
        block, wanted = on_host(read(slices), "what read gave"), part[inside].shape
        if block.shape != wanted:
            raise ShapeError(
                f"from_callback: read({slices}) gave the shape {block.shape}, not {wanted}"
            )
        part[inside] = block
    return _wrapped(session, session.backend.adopt(part), sharding, spec)
