"""Lets a module's own `generate` loop, which knows neither DTensors nor ranks, run on a mesh."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.utils._pytree import tree_map_only

from fuser_dist import world


@contextlib.contextmanager
def generating(engine: Any) -> Iterator[None]:
    """Results are whole, plain indices may reorder a cut cache, and all draw as rank 0 does."""
    device, before = engine.device, engine.is_generating
    generator = torch.default_generator
    if device.type == "cuda":
        generator = torch.cuda.default_generators[device.index]
    own = generator.get_state()
    first = torch.tensor(world().allgather(own.numpy())[0])
    generator.set_state(first)
    engine.is_generating = True
    try:
        with implicit_replication():
            yield
    finally:
        engine.is_generating = before
        if not torch.equal(own, first):
            generator.set_state(own)


def with_whole_tensors(result: Any) -> Any:
    """The fields of a result, but not the tensors inside an object such as a cache."""
    return tree_map_only(
        DTensor,
        DTensor.full_tensor,
        result,
        is_leaf=lambda x: not isinstance(x, tuple | list | dict),
    )
