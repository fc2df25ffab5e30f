"""Cuts a module's parameters into DTensors, from their own values or from a checkpoint."""

import fnmatch
import functools
import json
import os
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import fuser_dist as fuser
from fuser_dist import ArraySpec, DeviceMesh, ShardingError
from fuser_dist.models.checkpoints import WEIGHTS
from fuser_dist.models.decoder import CheckpointError
from fuser_dist.models.files import Folder, Repository, library
from fuser_dist.runtime.foreign import on_host
from fuser_dist.torch.aten.table import DTYPES
from fuser_dist.torch.dtensors import nearest_placements, placed_as, spec_on
from fuser_dist.torch.tensors import backend_device

_OLD_NAMES = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
_SAMPLE = 4096  # elements of a tensor, from which ranks see whether theirs are equal


def names_of(named: Any) -> list[tuple[Any, list[str]]]:
    """Each tensor once, with all its names. A tied one has several."""
    found: dict[int, tuple[Any, list[str]]] = {}
    for name, tensor in named:
        found.setdefault(id(tensor), (tensor, []))[1].append(name)
    return list(found.values())


def described(name: str, tensor: Any, mesh: DeviceMesh, spec: Any) -> ArraySpec:
    try:
        return ArraySpec(tensor.shape, DTYPES.get(tensor.dtype, tensor.dtype), mesh, spec)
    except fuser.FuserError as error:
        raise type(error)(f"{name}: {error.message}") from None


def match_specs(
    parameters: list[tuple[Any, list[str]]], mesh: DeviceMesh, patterns: Mapping[str, Any]
) -> list[ArraySpec]:
    """The first pattern that fits any name of a parameter decides."""
    every = [name for _, names in parameters for name in names]
    for pattern in patterns:
        if not isinstance(pattern, str) or not fnmatch.filter(every, pattern):
            raise ShardingError(
                f"the pattern {pattern!r} matches no parameter; they have names such as "
                + ", ".join(every[:: max(len(every) // 6, 1)][:6])
            )
    return [
        described(
            names[0],
            tensor,
            mesh,
            next((s for p, s in patterns.items() if fnmatch.filter(names, p)), None),
        )
        for tensor, names in parameters
    ]


def distributed(like: ArraySpec, device_mesh: Any, source: Any) -> Any:
    """A DTensor of this rank's blocks of `source`, with the placements nearest to the spec."""
    placements = nearest_placements(like, device_mesh)
    spec = spec_on(device_mesh, placements, like.shape)

    def read(block: tuple[slice, ...]) -> Any:
        shape = [own.stop - own.start for own in block]
        if 0 in shape:
            return np.broadcast_to(np.zeros((), like.dtype), shape)
        return source[block or ...]

    if getattr(source, "is_meta", False):
        local = ArraySpec(like.shape, like.dtype, like.mesh, spec).type.layout_on(
            fuser.world().rank
        )
        empty = source.new_empty(local.shape)
        strides = source.contiguous().stride()
        return DTensor.from_local(
            empty, device_mesh, placements, shape=source.shape, stride=strides
        )
    array = fuser.from_callback(like.shape, like.dtype, like.mesh, spec, read)
    return placed_as(array, device_mesh, placements)


def as_on_rank_0(tensors: Mapping[str, Any]) -> Callable[[str], Any]:
    """Gives rank 0's value of each. Only those that differ between the ranks are sent."""

    def digest(tensor: Any) -> Any:
        if tensor.is_meta:
            return None
        flat = tensor.detach().reshape(-1)
        sample = flat[:: len(flat) // _SAMPLE + 1].contiguous().view(torch.uint8)
        return zlib.crc32(on_host(sample).tobytes()), repr(flat.sum().item())

    job = fuser.world()
    mine = {name: digest(tensor) for name, tensor in tensors.items()} if job.size > 1 else {}
    everyone = job.allgather(mine)

    def value(name: str) -> Any:
        tensor = tensors[name].detach()
        if any(own.get(name) != everyone[0].get(name) for own in everyone):
            tensor = tensor.to(backend_device(), copy=True).contiguous()
            with job.waiting(f"rank 0's {name}"):
                dist.broadcast(tensor.view(-1).view(torch.uint8), 0)
        return tensor

    return value


class Saved:
    """The tensors of a safetensors checkpoint: a file, a folder, or a model on the hub."""

    def __init__(self, name: str | os.PathLike[str], prefix: str) -> None:
        """`prefix` names the base model, and either the file or the module may leave it out."""
        self.name, self.prefix = os.path.expanduser(name), prefix + "."
        self._open = functools.cache(lambda path: library("safetensors").safe_open(path, "pt"))

    @functools.cached_property
    def _homes(self) -> dict[str, Callable[[], Any]]:
        """For each tensor, what finds its file."""
        path: Any = self.name
        if not os.path.isfile(path):
            source = Folder(path) if os.path.isdir(path) else Repository(path)
            path = source.find(WEIGHTS, WEIGHTS + ".index.json")
            if path is None:
                raise CheckpointError(f"{self.name} has neither {WEIGHTS} nor an index of parts")
            if path.suffix == ".json":
                homes = json.loads(path.read_bytes())["weight_map"]
                return {name: functools.partial(source.find, part) for name, part in homes.items()}
        return dict.fromkeys(self._open(path).keys(), lambda: path)

    def find(self, names: list[str], shape: Any) -> Any:
        """What reads slices of the tensor that has one of these names, or None."""
        names = [*names, *(n.replace(*pair) for n in names for pair in _OLD_NAMES.items())]
        names += [own for n in names for own in (n.removeprefix(self.prefix), self.prefix + n)]
        try:
            name = next((name for name in names if name in self._homes), None)
            found = name and self._open(self._homes[name]()).get_slice(name)
        except fuser.FuserError:
            raise
        except Exception as error:  # safetensors raises nothing narrower
            raise CheckpointError(f"cannot read {self.name}: {error!r}") from None
        if found and (tuple(found.get_shape()) != tuple(shape) or "F8" in found.get_dtype()):
            raise CheckpointError(
                f"{name} of {self.name} is {found.get_dtype()} of shape {found.get_shape()}, "
                f"but the module has unquantized values of shape {list(shape)}"
            )
        return found


def fill_buffers(module: torch.nn.Module, saved: Saved | None) -> None:
    """Gives values to the buffers on the meta device: saved ones, or as transformers makes them."""
    initialize = getattr(module, "_init_weights", None)
    for path, own in module.named_modules():
        empty = {k: x for k, x in own._buffers.items() if x is not None and x.is_meta}
        computed = []
        for name, buffer in empty.items():
            found = saved and saved.find([(path and f"{path}.{name}") or name], buffer.shape)
            marker = torch.nan if buffer.is_floating_point() else -1
            own._buffers[name] = torch.full(buffer.shape, marker, device="cpu").to(buffer.dtype)
            if not found:
                computed.append(name)
            empty[name] = found
        before = {name: own._buffers[name].clone() for name in computed}
        if computed and initialize:
            initialize(own)
        for name, found in empty.items():
            if found:
                own._buffers[name].copy_(found[...])
            elif before[name].numel() and own._buffers[name].allclose(before[name], equal_nan=True):
                raise CheckpointError(
                    f"the buffer {path}.{name} is on the meta device, and no checkpoint has it: "
                    "give it its values before parallelize"
                )
