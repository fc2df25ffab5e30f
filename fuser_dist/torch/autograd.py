"""A jitted function as a layer under PyTorch's autograd."""

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad
from torch.distributed.tensor import DTensor, Replicate

from fuser_dist.collectives.communicator import world
from fuser_dist.errors import TraceError
from fuser_dist.frontend import trees
from fuser_dist.frontend.array import ShardedArray
from fuser_dist.frontend.jit import Jitted
from fuser_dist.frontend.signature import Static
from fuser_dist.frontend.vjp import vjp
from fuser_dist.torch.dtensors import (
    layout_of,
    local_of,
    mesh_of,
    placed_as,
    placements_of,
    reshard,
)
from fuser_dist.torch.tensors import (
    as_tensor,
    backend_device,
    borrowed,
    local_tensor,
    on_torch_stream,
)


def _ours(value: Any) -> Any:
    if isinstance(value, Static):
        return Static(value)  # so that a static tuple is still one leaf when it is traced
    if isinstance(value, DTensor):
        return borrowed(local_of(value), *layout_of(value))
    return borrowed(local_of(value)) if torch.is_tensor(value) else value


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
        return as_tensor(array.gather()).to(device)
    return local_tensor(reshard(array, None) if array.type.sharding.cut_axes else array).to(device)


def _theirs(value: Any, arguments: Sequence[Any]) -> Any:
    """A result: a DTensor if it lies on the mesh of one of these tensors, else the whole."""
    if not isinstance(value, ShardedArray):
        return value
    meshes = [x.device_mesh for x in arguments if isinstance(x, DTensor)]
    own = [mesh for mesh in meshes if mesh_of(mesh)[0] == value.type.sharding.mesh]
    if not own:
        return _whole(value, next((x.device for x in arguments if x.ndim), backend_device()))
    mesh = max(own, key=lambda mesh: mesh.ndim)
    placements = placements_of(value, mesh) or placements_of(value, mesh, plain=True)
    return placed_as(value, mesh, placements or ())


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
        read = {x.storage for x in self.pullback.reads if isinstance(x, ShardedArray)}
        pairs = zip([*tensors.values(), *outputs], given + made, strict=True)
        return outputs, [tensor for tensor, array in pairs if array.storage in read]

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
        link = torch.empty(0)  # a last result, from which autograd's graph leads to every argument
        # So autograd notices a change in place, through a DTensor or through its local tensor.
        ctx.save_for_backward(link, *read, *(local_of(x) for x in read if isinstance(x, DTensor)))
        return *outputs, link

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        link = ctx.saved_tensors[0]  # raises if one has changed
        _refuse_tangents(cotangents)
        with torch.no_grad():
            grads = ctx.call.context.run(ctx.call.backward, cotangents[:-1])
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.call.pullback = None
        if torch.is_grad_enabled():  # create_graph=True
            grads = _Final.apply(lambda: grads, link, *cotangents)
        return None, None, *grads


class _Final(torch.autograd.Function):  # type: ignore[misc]
    """Gives gradients that raise if they are differentiated with respect to what they came from."""

    @staticmethod
    def forward(ctx: Any, grads: Callable[[], list[Any]], *sources: Any) -> tuple[Any, ...]:
        return tuple(grads())

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> NoReturn:
        raise TraceError(
            "fuser_dist.torch.function has no second derivative, so autograd cannot differentiate "
            "twice: take the first with fuser_dist.grad inside the function"
        )


def _refuse_tangents(tensors: Sequence[Any]) -> None:
    if forward_ad._current_level >= 0:
        if any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
            raise TraceError("fuser_dist.torch.function has no forward mode: use backward")


def function(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f`, callable on tensors and DTensors under PyTorch's autograd. No argument is donated."""
    jitted = f if isinstance(f, Jitted) else Jitted(f)
    parameters = jitted.parameters

    def of_parts(given: Any, fixed: Any) -> Any:
        """`fixed` has the arguments that need no gradient, where `given` has None."""
        whole = trees.tree_map(lambda a, b: b if a is None else a, given, fixed or given)
        whole = trees.tree_map(lambda x: x.value if isinstance(x, Static) else x, whole)
        return jitted.inline(*whole["args"], **whole["kwargs"])

    of_parts.__name__ = getattr(f, "__name__", "function")
    merged = Jitted(of_parts, overlap=jitted.overlap)

    @functools.wraps(f, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = parameters.with_statics(args, kwargs)
        arguments = trees.tree_map(_summed, {"args": args, "kwargs": kwargs})
        tensors = [x for x in trees.leaves(arguments) if torch.is_tensor(x)]
        if torch._C._are_functorch_transforms_active():
            raise TraceError("fuser_dist.torch.function does not work under torch.func")
        _refuse_tangents(tensors)
        with on_torch_stream():
            if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
                this = _Call(merged)
                return this.as_results(_Layer.apply(this, arguments, *tensors))
            arrays = trees.tree_map(_ours, arguments)
            return trees.tree_map(lambda x: _theirs(x, tensors), merged(arrays, None))

    return call
