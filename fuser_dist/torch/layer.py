"""One call of a jitted function as a node of PyTorch's autograd graph."""

import contextvars
import functools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch.autograd import forward_ad
from torch.distributed.tensor import DTensor, Replicate
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from fuser_dist.collectives.communicator import world
from fuser_dist.errors import TraceError
from fuser_dist.frontend.array import ShardedArray, Storage, stored
from fuser_dist.frontend.array_type import ArrayType, array_type
from fuser_dist.frontend.jit import Jitted
from fuser_dist.frontend.session import Session, current_session
from fuser_dist.frontend.signature import Static
from fuser_dist.frontend.vjp import vjp
from fuser_dist.ir import trees
from fuser_dist.ir.layout import Layout
from fuser_dist.torch.dtensors import layout_of, local_of, placed_as, reshard
from fuser_dist.torch.tensors import (
    Borrower,
    as_tensor,
    follow_tensors,
    in_torch_memory,
    local_tensor,
)

Convert = Callable[[int, ShardedArray], Any]  # a tensor from the result at that position
# From the results that have a cotangent: the arguments that they depend on, and the other results
# whose part in backward may be left out.
Reached = Callable[[tuple[int, ...]], tuple[Container[Any], frozenset[int]]]


def as_ours(value: Any, borrowed: Borrower) -> Any:
    if isinstance(value, DTensor):
        return borrowed(local_of(value), *layout_of(value))
    if isinstance(value, torch.Tensor):
        return borrowed(value)
    # Wrapped again, a static tuple is still one leaf when it is traced.
    return Static(value) if isinstance(value, Static) else value


def _all_as_ours(*groups: Mapping[Any, Any]) -> list[dict[Any, Any]]:
    borrowed = Borrower()
    return [{key: as_ours(x, borrowed) for key, x in own.items()} for own in groups]


def summed(value: Any) -> Any:
    """A DTensor without Partial placements."""
    if not isinstance(value, DTensor) or not any(p.is_partial() for p in value.placements):
        return value
    return value.redistribute(
        placements=[Replicate() if p.is_partial() else p for p in value.placements]
    )


def whole(array: ShardedArray, device: Any, waits: bool = True) -> Any:
    """A plain tensor with all of the array, on every rank."""
    sharding = array.type.sharding
    if sharding.mesh is not None:
        if sharding.mesh.size < world().size:
            return as_tensor(array.gather()).to(device)
        array = reshard(array, None) if sharding.cut_axes else array
    tensor = local_tensor(array, waits)
    return tensor if tensor.device == device else tensor.to(device)


def call_with_autograd(
    jitted: Jitted,
    varied: Mapping[Any, Any],
    fixed: Mapping[Any, Any],
    convert: Convert,
    reached: Reached | None = None,
) -> Any:
    """`jitted(varied, fixed)` on tensors. It gives two trees, of which the second has no gradient.

    `varied` has the tensors that need a gradient. Those that `reached` leaves out get None.
    """
    if torch._C._are_functorch_transforms_active():
        raise TraceError("fuser_dist.torch does not work under torch.func")
    if torch.jit.is_tracing() or get_proxy_mode():
        raise TraceError(
            "torch.jit.trace, make_fx and torch.export would record the results of "
            "fuser_dist.torch as constants"
        )
    _refuse_tangents([*varied.values(), *fixed.values()])
    call = _Call(jitted, convert, reached)
    with in_torch_memory():
        if varied:
            return call.as_results(_Layer.apply(call, varied, fixed, *varied.values()))
        results = jitted(*_all_as_ours(varied, fixed))
        return call.as_results(call.converted(results)[1])


class _Call:
    """One call under autograd. It keeps no tensor, and so no part of autograd's graph."""

    def __init__(self, jitted: Jitted, convert: Convert, reached: Reached | None) -> None:
        self.jitted, self.convert, self.reached = jitted, convert, reached
        self.context = contextvars.copy_context()  # autograd may run backward on another thread

    def converted(self, results: Any) -> tuple[list[ShardedArray], list[Any]]:
        self.results = trees.tree_map(lambda x: ... if type(x) is ShardedArray else x, results)
        made = [x for x in trees.leaves(results) if type(x) is ShardedArray]
        convert, self.convert = self.convert, None  # type: ignore[assignment]
        return made, [convert(i, array) for i, array in enumerate(made)]

    def as_results(self, values: Sequence[Any], part: slice | int = slice(None)) -> Any:
        each = iter(values)
        return trees.tree_map(lambda x: next(each) if x is ... else x, self.results[part])

    def forward(self, varied: Any, fixed: Any) -> tuple[list[Any], list[Any]]:
        """The results' tensors, and those of them and of the arguments that backward reads."""
        self.likes = {
            key: (x.device_mesh, x.placements, x.device) if isinstance(x, DTensor) else x.device
            for key, x in varied.items()
        }
        ours = _all_as_ours(varied, fixed)
        result, self.pullback, others = vjp(self.jitted, *ours, has_aux=True, argnums=0)
        made, outputs = self.converted((result, others))
        self.types = [x.type for x in trees.leaves(result) if type(x) is ShardedArray]

        read = {x.storage for x in self.pullback.reads if type(x) is ShardedArray}
        tensors = [*varied.values(), *fixed.values(), *outputs]
        pairs = zip(tensors, [*ours[0].values(), *ours[1].values(), *made], strict=True)
        return outputs, [t for t, x in pairs if type(x) is ShardedArray and x.storage in read]

    def backward(self, cotangents: Sequence[Any]) -> list[Any]:
        """The gradient of each varied tensor, lying as the tensor does."""
        if self.pullback is None:
            raise TraceError("backward has already freed what forward saved: use retain_graph=True")
        cotangents = cotangents[: len(self.types)]
        present = tuple([i for i, g in enumerate(cotangents) if g is not None])
        reached, unused = self.reached(present) if self.reached else (self.likes, frozenset())
        follow_tensors([x.storage for x in self.pullback.reads if type(x) is ShardedArray])
        with in_torch_memory():
            pairs, borrowed = zip(cotangents, self.types, strict=True), Borrower()
            given = [_zeros(own) if g is None else as_ours(summed(g), borrowed) for g, own in pairs]
            grads = self.pullback.without(unused, self.as_results(given, 0))[0]
            return [
                _gradient(grads[key], like) if key in reached else None
                for key, like in self.likes.items()
            ]


def _zeros(like: ArrayType) -> ShardedArray:
    """The cotangent of a result that was not used: one zero, read for every element."""
    session = current_session()
    shape = like.layout_on(session.world.rank).shape
    layout = None if 0 in shape else Layout(shape, (0,) * len(shape), 0)
    return ShardedArray(array_type(like.sharding, like.dtype, like.spec, layout), _zero(session))


@functools.lru_cache(maxsize=64)
def _zero(session: Session) -> Storage:
    block = session.backend.upload(np.zeros(2))
    session.backend.synchronize()  # it may be read on any stream
    return stored(session, block)


def _gradient(array: ShardedArray | None, like: Any) -> Any:
    if array is None:
        return None
    if not isinstance(like, tuple):
        return whole(array, like, waits=False)
    device_mesh, placements, device = like
    grad = placed_as(array, device_mesh, placements, waits=False)
    # On a rank outside its mesh, any op moves a DTensor to the host. Autograd needs both alike.
    return grad if grad.device == device else grad.detach()


class _Layer(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, call: _Call, varied: Any, fixed: Any, *tensors: Any) -> tuple[Any, ...]:
        outputs, read = call.forward(varied, fixed)
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(x for i, x in enumerate(outputs) if i >= len(call.types) or not x.is_floating_point())
        )
        link = torch.empty(0)  # a last result, from which autograd's graph leads to every argument
        # So autograd notices a change in place, through a DTensor or through its local tensor.
        read += [local_of(x) for x in read if isinstance(x, DTensor)]
        ctx.save_for_backward(link, *read)
        # It does not look once hooks have packed them, but backward still reads the originals.
        is_hooked = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
        ctx.versions = [(x.detach(), x._version) for x in read] if is_hooked else []
        return *outputs, link

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        link = ctx.saved_tensors[0]  # raises if one has changed
        if any(x._version != version for x, version in ctx.versions):
            raise TraceError("a tensor that backward reads was modified by an inplace operation")
        _refuse_tangents(cotangents)
        with torch.no_grad():
            grads = ctx.call.context.run(ctx.call.backward, cotangents[:-1])
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.call.pullback, ctx.versions = None, []
        if torch.is_grad_enabled():  # create_graph=True
            grads = _Final.apply(lambda: grads, link, *cotangents)
        return None, None, None, *grads


class _Final(torch.autograd.Function):  # type: ignore[misc]
    """Gives gradients that raise if they are differentiated with respect to what they came from."""

    @staticmethod
    def forward(ctx: Any, grads: Callable[[], list[Any]], *sources: Any) -> tuple[Any, ...]:
        return tuple(grads())

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> NoReturn:
        raise TraceError(
            "fuser_dist.torch has no second derivative, so autograd cannot differentiate twice: "
            "take the first with fuser_dist.grad, inside fuser_dist.torch.function"
        )


def _refuse_tangents(values: Sequence[Any]) -> None:
    if forward_ad._current_level >= 0:
        tensors = filter(torch.is_tensor, values)
        if any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
            raise TraceError("fuser_dist.torch has no forward mode: use backward")
