"""`specs="auto"`: a recorded module as the training step whose specs `choose_specs` searches."""

from collections.abc import Container, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

import fuser_dist as fuser
from fuser_dist import DeviceMesh, ops
from fuser_dist.torch.captured import Captured
from fuser_dist.torch.dtensors import layout_of
from fuser_dist.torch.tensors import backend_device
from fuser_dist.torch.weights import described


def for_planning(name: str, value: Any, mesh: DeviceMesh) -> Any:
    """A tensor as an `ArraySpec`, on `mesh` unless it has its own."""
    if isinstance(value, DTensor):
        return described(name, value, *layout_of(value)[:2])
    return described(name, value, mesh, None) if torch.is_tensor(value) else value


def chosen_specs(
    captured: Captured,
    tensors: Sequence[Any],
    free: Container[str],
    mesh: DeviceMesh,
    memory_bytes: int | None,
) -> dict[str, Any]:
    """A spec for each of the `free` tensors that the module reads."""
    varied, fixed = captured.arguments(captured.inputs(tensors))
    every = {
        name: for_planning(name, x, mesh) if name in free or isinstance(x, DTensor) else x
        for name, x in (varied | fixed).items()
    }

    def step(chosen: dict[str, Any], others: dict[str, Any]) -> Any:
        given = chosen | others

        def loss(trained: dict[str, Any]) -> Any:
            results, rest = captured.jitted(trained, {name: given[name] for name in fixed})
            return ops.sum(min(results, key=lambda x: x.size)), (results, rest)

        if not varied:
            return captured.jitted({}, given)
        return fuser.grad(loss, has_aux=True)({name: given[name] for name in varied})

    if memory_bytes is None and (device := backend_device()).type == "cuda":
        # The other half is for the optimizer's state, which the search does not see.
        memory_bytes = torch.cuda.get_device_properties(device).total_memory // 2
    chosen = {name: x for name, x in every.items() if name in free}
    others = {name: x for name, x in every.items() if name not in free}
    specs: dict[str, Any] = fuser.choose_specs(step, chosen, others, memory_bytes=memory_bytes)
    return specs
