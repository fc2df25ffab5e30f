"""`function`: a jitted function as a layer under PyTorch's autograd."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from fuser_dist.frontend.array import ShardedArray
from fuser_dist.frontend.jit import Jitted
from fuser_dist.frontend.signature import Static
from fuser_dist.ir import trees
from fuser_dist.ops.trace import current_trace
from fuser_dist.torch.dtensors import mesh_of, nearest_dtensor
from fuser_dist.torch.layer import call_with_autograd, summed, whole
from fuser_dist.torch.tensors import backend_device

_STRUCTURE, _RECORDS = "structure", "autograd records"


def _theirs(array: ShardedArray, arguments: Sequence[Any]) -> Any:
    """A result: a DTensor if it lies on the mesh of one of these tensors, else the whole."""
    meshes = [x.device_mesh for x in arguments if isinstance(x, DTensor)]
    own = [mesh for mesh in meshes if mesh_of(mesh)[0] == array.type.sharding.mesh]
    if not own:
        return whole(array, next((x.device for x in arguments if x.ndim), backend_device()))
    return nearest_dtensor(array, max(own, key=lambda mesh: mesh.ndim))


def function(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f`, callable on tensors and DTensors under PyTorch's autograd. No argument is donated."""
    jitted = f if isinstance(f, Jitted) else Jitted(f)

    def of_leaves(varied: dict[Any, Any], fixed: dict[Any, Any]) -> Any:
        """Between them, the two have the arguments' leaves by their positions."""
        leaves = {k: x.value if isinstance(x, Static) else x for k, x in (varied | fixed).items()}
        positions = itertools.count()
        given = trees.unflatten(leaves[_STRUCTURE], lambda _: leaves[next(positions)])
        current_trace().warns_of_parameters = leaves[_RECORDS]
        return jitted.inline(*given["args"], **given["kwargs"]), None

    of_leaves.__name__ = getattr(f, "__name__", "function")
    merged = Jitted(of_leaves, overlap=jitted.overlap)
    merged.objects = jitted.objects  # so that a bound method sees its object change

    @functools.wraps(f, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = jitted.parameters.with_statics(args, kwargs)
        leaves: list[Any] = []
        structure = trees.flatten({"args": args, "kwargs": kwargs}, leaves.append)
        varied: dict[Any, Any] = {}
        fixed: dict[Any, Any] = {_STRUCTURE: Static(structure), _RECORDS: torch.is_grad_enabled()}
        for i, leaf in enumerate(map(summed, leaves)):
            varies = torch.is_grad_enabled() and torch.is_tensor(leaf) and leaf.requires_grad
            (varied if varies else fixed)[i] = leaf
        tensors = [leaf for leaf in leaves if torch.is_tensor(leaf)]
        return call_with_autograd(merged, varied, fixed, lambda _, x: _theirs(x, tensors))[0]

    return torch.compiler.disable(call)  # type: ignore[no-any-return]
