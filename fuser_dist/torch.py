"""PyTorch's tensors and DTensors as arguments and results, and jitted functions under autograd."""

import contextlib
import contextvars
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from fuser_dist import ops
from fuser_dist.collectives.communicator import world
from fuser_dist.errors import ShardingError, TraceError
from fuser_dist.frontend import trees
from fuser_dist.frontend.array import ShardedArray
from fuser_dist.frontend.jit import Jitted
from fuser_dist.frontend.session import current_session
from fuser_dist.frontend.sharing import from_local
from fuser_dist.frontend.vjp import vjp
from fuser_dist.ir.dtypes import BFLOAT16
from fuser_dist.ir.factors import Shape
from fuser_dist.ir.layout import Layout
from fuser_dist.mesh.device_mesh import AXES, DeviceMesh
from fuser_dist.mesh.spec import Spec, Strided, parse_spec
from fuser_dist.runtime.backend import VECTOR_BYTES

__all__ = ["from_dtensor", "function", "to_dtensor"]

Placements = tuple[Any, ...]


def backend_device() -> Any:
    if current_session().backend.target.backend == "cpu":
        return torch.device("cpu")
    import cupy

    return torch.device("cuda", cupy.cuda.get_device_id())


def on_torch_stream() -> contextlib.AbstractContextManager[Any]:
    """Within the block, work goes on PyTorch's current stream."""
    device = backend_device()
    if device.type == "cpu":
        return contextlib.nullcontext()
    import cupy

    stream = torch.cuda.current_stream(device)
    if stream.cuda_stream == cupy.cuda.get_current_stream().ptr:
        return contextlib.nullcontext()
    ours: contextlib.AbstractContextManager[Any] = cupy.cuda.Stream.from_external(stream)
    return ours


def local_tensor(array: ShardedArray) -> Any:
    """This rank's part, on the same memory. Outside the mesh it is empty."""
    local = array.local
    return _as_tensor(np.empty(0, array.dtype) if local is None else local)


def _as_tensor(data: Any) -> Any:
    if not isinstance(data, np.ndarray):
        return torch.from_dlpack(data)
    if data.dtype == BFLOAT16:  # NumPy's DLPack lacks it
        return torch.from_numpy(data.view(np.int16)).view(torch.bfloat16).detach()
    return torch.from_numpy(data)


def _mesh_of(device_mesh: Any) -> tuple[DeviceMesh, tuple[str, ...]]:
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
    return _within(device_mesh, device_mesh._get_root_mesh())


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
            extent = shape[placement.dim]
            step = max(-(-extent // placement.split_factor), 1)
            runs = [min(step, extent - start) for start in range(0, extent, step)]
            entries[placement.dim].append(Strided(axis, runs or 1))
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


def _placements_of(array: ShardedArray, device_mesh: Any, plain: bool = False) -> Placements | None:
    """The placements that say how `array` lies. With `plain`, the nearest without strides."""
    (mesh, axes), sharding = _mesh_of(device_mesh), array.type.sharding
    options: dict[str, list[Any]] = {axis: [Replicate()] for axis in axes}
    for dim, (entry, cuts) in enumerate(zip(array.spec, sharding.cuts, strict=True)):
        for item in filter(None, entry if isinstance(entry, tuple) else [entry]):
            options[array.mesh.axis(getattr(item, "axis", item))] = [Shard(dim)]
        for i, cut in enumerate(cuts):
            factors = {cut.repeat * len(cut.runs), math.prod(outer.size for outer in cuts[:i])}
            options[cut.axis] += [_StridedShard(dim, split_factor=n) for n in sorted(factors - {1})]
    for placements in itertools.product(*(options[axis] for axis in axes)):
        if plain or _lies_as(array, mesh, axes, placements):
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
    (mesh, axes), shape = _mesh_of(t.device_mesh), tuple(t.shape)
    return from_local(_local(t), mesh, _spec_of(mesh, axes, t.placements, shape), shape)


def _local(t: Any) -> Any:
    """The tensor that holds the data, once a collective that may still write it is done."""
    with torch.no_grad():
        local = t.to_local() if isinstance(t, DTensor) else t
    return local.wait() if hasattr(local, "wait") else local


def to_dtensor(array: ShardedArray, device_mesh: Any) -> Any:
    """A `ShardedArray` as a DTensor on the same memory. `device_mesh` must have its ranks."""
    if not isinstance(array, ShardedArray):
        raise TraceError(f"to_dtensor takes a ShardedArray, got a {type(array).__name__}")
    if array.type.sharding.mesh not in (None, _mesh_of(device_mesh)[0]):
        raise ShardingError(f"to_dtensor: the array lies on {array.mesh}, not on {device_mesh}")
    placements = _placements_of(array, device_mesh)
    if placements is None:
        raise ShardingError(
            f"to_dtensor: no placements on {device_mesh} give each rank its part of {array.type}: "
            "reshard it to plain cuts, with the mesh's dimensions in their order"
        )
    return placed_as(array, device_mesh, placements)


_reshard = Jitted(ops.reshard, ("spec",))


def placed_as(array: ShardedArray, device_mesh: Any, placements: Sequence[Any]) -> Any:
    """A DTensor with these placements. Data moves only if the array lies otherwise."""
    (mesh, axes), placements = _mesh_of(device_mesh), tuple(placements)
    if not _lies_as(array, mesh, axes, placements):
        array = _reshard(array, _spec_of(mesh, axes, placements, array.shape), mesh)
    local = local_tensor(array)
    order = sorted(range(local.ndim), key=lambda i: -local.stride(i))
    is_dense = local.is_contiguous() or local.ndim != array.ndim
    strides = Layout.dense(array.shape, None if is_dense else order).strides
    return DTensor.from_local(
        local, device_mesh, placements, shape=torch.Size(array.shape), stride=strides
    )


def _ours(value: Any) -> Any:
    return (
        from_dtensor(value)
        if isinstance(value, DTensor)
        else _local(value)
        if torch.is_tensor(value)
        else value
    )


def _summed(value: Any) -> Any:
    """A DTensor without Partial placements."""
    if not isinstance(value, DTensor) or not any(p.is_partial() for p in value.placements):
        return value
    return value.redistribute(
        placements=[Replicate() if p.is_partial() else p for p in value.placements]
    )


def _whole(array: ShardedArray, device: Any) -> Any:
    mesh = array.type.sharding.mesh
    if mesh is not None and mesh.size < world().size:
        return _as_tensor(array.gather()).to(device)
    return local_tensor(_reshard(array, None) if array.type.sharding.cut_axes else array).to(device)


def _theirs(value: Any, arguments: Sequence[Any]) -> Any:
    """A result: a DTensor if it lies on the mesh of one of these tensors, else the whole."""
    if not isinstance(value, ShardedArray):
        return value
    meshes = [x.device_mesh for x in arguments if isinstance(x, DTensor)]
    own = [mesh for mesh in meshes if _mesh_of(mesh)[0] == value.type.sharding.mesh]
    if not own:
        return _whole(value, next((x.device for x in arguments if x.ndim), backend_device()))
    mesh = max(own, key=lambda mesh: mesh.ndim)
    placements = _placements_of(value, mesh) or _placements_of(value, mesh, plain=True)
    return placed_as(value, mesh, placements or ())


def _address(array: Any) -> int:
    """Where the memory of a tensor or an array starts, as its `Storage` counts."""
    if isinstance(array, ShardedArray):
        return array.storage.base
    return int(array.data_ptr() - array.data_ptr() % VECTOR_BYTES)


class _Call:
    """One call under autograd. It keeps no tensor, and so no part of autograd's graph."""

    def __init__(self, merged: Jitted) -> None:
        self.merged = merged
        self.context = contextvars.copy_context()  # autograd may run backward on another thread

    def forward(self, arguments: Any) -> tuple[list[Any], list[Any]]:
        """The results' tensors, and those of them and of the arguments that backward reads."""
        leaves = trees.leaves(arguments)
        tensors = {i: x for i, x in enumerate(leaves) if torch.is_tensor(x)}
        self.likes = {
            i: (x.device_mesh, x.placements) if isinstance(x, DTensor) else x.device
            for i, x in tensors.items()
        }
        arrays = trees.tree_map(_ours, arguments)
        varies = trees.tree_map(lambda x: torch.is_tensor(x) and x.requires_grad, arguments)
        varied = trees.tree_map(lambda x, on: x if on else None, arrays, varies)
        fixed = trees.tree_map(lambda x, on: None if on else x, arrays, varies)
        result, self.pullback = vjp(self.merged, varied, fixed, argnums=0)
        self.results = trees.tree_map(lambda x: ... if isinstance(x, ShardedArray) else x, result)

        made = [x for x in trees.leaves(result) if isinstance(x, ShardedArray)]
        outputs = [_theirs(x, list(tensors.values())) for x in made]
        given = [x for i, x in enumerate(trees.leaves(arrays)) if i in tensors]
        read = {_address(x) for x in self.pullback.reads if isinstance(x, ShardedArray)}
        pairs = zip([*tensors.values(), *outputs], given + made, strict=True)
        return outputs, [tensor for tensor, array in pairs if _address(array) in read]

    def as_results(self, values: Sequence[Any]) -> Any:
        each = iter(values)
        return trees.tree_map(lambda x: next(each) if x is ... else x, self.results)

    def backward(self, cotangents: Sequence[Any]) -> list[Any]:
        """The gradient of each tensor, lying as the tensor does."""
        if self.pullback is None:
            raise TraceError("backward has already freed what forward saved: use retain_graph=True")
        with on_torch_stream():
            given = self.as_results([_ours(_summed(g)) for g in cotangents])
            grads = trees.leaves(self.pullback(given)[0])
            return [_gradient(grads[i], like) for i, like in self.likes.items()]


def _gradient(array: ShardedArray | None, like: Any) -> Any:
    if array is None:
        return None
    return placed_as(array, *like) if isinstance(like, tuple) else _whole(array, like)


class _Layer(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, call: _Call, arguments: Any, *tensors: Any) -> tuple[Any, ...]:
        outputs, read = call.forward(arguments)
        ctx.call = call
        ctx.mark_non_differentiable(*(x for x in outputs if not x.is_floating_point()))
        # So autograd notices a change in place, through a DTensor or through its local tensor.
        ctx.save_for_backward(*read, *(_local(x) for x in read if isinstance(x, DTensor)))
        return tuple(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        _ = ctx.saved_tensors  # raises if one has changed
        grads = ctx.call.context.run(ctx.call.backward, cotangents)
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.call.pullback = None
        return None, None, *grads


def function(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f`, callable on tensors and DTensors under PyTorch's autograd. No argument is donated."""
    jitted = f if isinstance(f, Jitted) else Jitted(f)
    parameters = jitted.parameters

    def of_parts(given: Any, fixed: Any) -> Any:
        """`fixed` has the arguments that need no gradient, where `given` has None."""
        whole = trees.tree_map(lambda a, b: b if a is None else a, given, fixed or given)
        return jitted.inline(*whole["args"], **whole["kwargs"])

    of_parts.__name__ = getattr(f, "__name__", "function")
    merged = Jitted(of_parts, overlap=jitted.overlap)

    @functools.wraps(f, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = parameters.with_statics(args, kwargs)
        arguments = trees.tree_map(_summed, {"args": args, "kwargs": kwargs})
        tensors = [x for x in trees.leaves(arguments) if torch.is_tensor(x)]
        with on_torch_stream():
            if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
                this = _Call(merged)
                return this.as_results(_Layer.apply(this, arguments, *tensors))
            arrays = trees.tree_map(_ours, arguments)
            return trees.tree_map(lambda x: _theirs(x, tensors), merged(arrays, None))

    return call
