"""Runs a definition on this rank's shards."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from fuser_dist.collectives.communicator import CALL, Intent, by_itself, world
from fuser_dist.errors import ShapeError, ShardingError
from fuser_dist.frontend.array import ShardedArray
from fuser_dist.frontend.jit import MOST_SIGNATURES
from fuser_dist.ir.factors import Shape
from fuser_dist.mesh.device_mesh import DeviceMesh
from fuser_dist.mesh.spec import Spec, spell
from fuser_dist.nvfuser.annotations import annotated, in_effect, mesh_axes, mesh_for
from fuser_dist.nvfuser.enums import DataType, stored_as
from fuser_dist.nvfuser.profiler import ProfiledJitted
from fuser_dist.nvfuser.pytorch_utils import nvfuser_dtype_to_torch_dtype
from fuser_dist.nvfuser.replay import placed_outputs
from fuser_dist.nvfuser.tensor_view import TensorView
from fuser_dist.nvfuser.values import Fusion, Val
from fuser_dist.ops.pointwise import convert
from fuser_dist.torch.tensors import Borrower, as_tensor, backend_device, on_torch_stream

Shapes = tuple[Shape, ...]
_SHAPES = Intent({CALL: "FusionDefinition.execute"})


class Result(NamedTuple):
    """An output, and the mesh axes on each of its axes, as in "" or "yx"."""

    array: ShardedArray
    mesh: DeviceMesh | None
    cut_on: tuple[str, ...]


class Executor:
    """Of a definition as it is now. It keeps a plan for each signature."""

    def __init__(self, fusion: Fusion) -> None:
        if not fusion.results:
            raise NotImplementedError("the definition has no outputs: call add_output")
        self.fusion, self.edits = fusion, fusion.edits
        self.is_random = fusion.seed in fusion.needed()
        self.inputs = fusion.arguments + [fusion.seed] * self.is_random
        self.tensors = {i: x for i, x in enumerate(self.inputs) if isinstance(x, TensorView)}
        self.shapes_vary = any(
            axis.size is None and mesh_axes(logical)
            for x in self.tensors.values()
            for axis, logical in zip(x.axes, x.domains.logical, strict=True)
        )
        self.jitted = ProfiledJitted(self.definition, "fixed")
        self.layouts = functools.lru_cache(MOST_SIGNATURES)(self._layouts)

    def definition(self, inputs: Sequence[Any], fixed: Sequence[Any]) -> list[Any]:
        """The traced function. Each input is in one of the two lists, and None in the other."""
        given = {
            val: number if view is None else convert(view, stored_as(val.type))
            for val, view, number in zip(self.inputs, inputs, fixed, strict=True)
        }
        results = []
        for view, sharding in placed_outputs(self.fusion, given):
            cut_on = tuple("".join(cut.axis for cut in cuts) for cuts in sharding.cuts)
            results.append((view, sharding.mesh, cut_on))
        return results

    def context(self) -> Any:
        """A definition without a mesh concerns this rank alone."""
        return contextlib.nullcontext() if self.fusion.meshes else by_itself()

    def checked(self, inputs: Sequence[Any]) -> list[Any]:
        """One tensor or Python number for each input, and the seed of this call."""
        flat = [x for one in inputs for x in (one if isinstance(one, list | tuple) else [one])]
        if len(flat) != len(self.fusion.arguments):
            raise ShapeError(
                f"the definition has {len(self.fusion.arguments)} inputs, got {len(flat)}"
            )
        if self.is_random:
            # Every rank draws, so that generators that were in step stay so.
            flat.append(world().allgather(int(torch.randint(1 << 62, (), device="cpu")))[0])
        device = backend_device()
        return [_checked(val, flat[i], f"input {i}", device) for i, val in enumerate(self.inputs)]

    def arrays(self, values: Sequence[Any]) -> list[Any]:
        """`values` with a `ShardedArray` for each tensor."""
        result, shapes = list(values), tuple([values[i].shape for i in self.tensors])
        by_rank, borrowed = None, Borrower()
        if self.shapes_vary and not world().agree(_SHAPES, hash(shapes) % (1 << 56))():
            by_rank = tuple(world().allgather(shapes))
        for (i, tensor), layout in zip(
            self.tensors.items(), self.layouts(shapes, by_rank), strict=True
        ):
            local = values[i].view(torch.int64) if tensor.type is DataType.UInt64 else values[i]
            try:
                result[i] = borrowed(local, *layout)
            except ShardingError as error:
                raise ShardingError(f"input {i}: {error.message}") from None
        return result

    def _layouts(self, shapes: Shapes, by_rank: Any) -> list[tuple[DeviceMesh | None, Spec, Shape]]:
        """The mesh, the spec and the global shape of each input tensor."""
        layouts = []
        for k, (i, tensor) in enumerate(self.tensors.items()):
            local = tuple(shapes[k])
            shape = _global_shape(tensor, local, by_rank and [own[k] for own in by_rank])
            sharding = in_effect(annotated(tensor, shape))
            if sharding.mesh is None and shape != local:
                raise ShapeError(f"input {i} is defined with the shape {shape}, but has {local}")
            layouts.append((sharding.mesh, spell(sharding), shape))
        return layouts

    def run(self, values: Sequence[Any]) -> list[Result]:
        """The outputs that are returned, after overwriting the inputs that others alias."""
        pairs = list(zip(self.inputs, self.arrays(values), strict=True))
        # To jit a bool is static, so it travels as an integer.
        traced = [None if val.is_static else int(x) if type(x) is bool else x for val, x in pairs]
        fixed = tuple(x if val.is_static else None for val, x in pairs)
        results = [Result(*result) for result in self.jitted(traced, fixed)]
        returned = []
        for result, (_, overwritten) in zip(results, self.fusion.results, strict=True):
            if overwritten is None:
                returned.append(result)
            elif result.array.local is not None:
                target = values[self.inputs.index(overwritten)].detach()
                target.copy_(_tensor(result.array, overwritten.type))
        return returned

    def tensors_of(
        self, results: Sequence[Result], values: Sequence[Any], device: Any
    ) -> list[Any]:
        """The results on `device`, by default that of the inputs."""
        own = backend_device()
        if device is None:
            device = next((values[i].device for i in self.tensors if values[i].ndim), own)
        plain = (output.value for output in self.fusion.results if output.overwrites is None)
        tensors = [_tensor(r.array, val.type) for r, val in zip(results, plain, strict=True)]
        stays = isinstance(device, int) or torch.device(device).type == own.type
        return tensors if stays else [tensor.to(device) for tensor in tensors]

    def __call__(self, inputs: Sequence[Any], device: Any = None) -> tuple[list[Any], list[Result]]:
        with self.context(), on_torch_stream():
            values = self.checked(inputs)
            results = self.run(values)
            return self.tensors_of(results, values, device), results


def _tensor(array: ShardedArray, dtype: DataType) -> Any:
    """Outside the array's mesh it has a shard's shape, and no meaning."""
    local = array.local
    if local is None:
        shape, own = array.type.sharding.largest_shape(), nvfuser_dtype_to_torch_dtype(dtype)
        return torch.empty(shape, dtype=own, device=backend_device())
    tensor = as_tensor(local, array.dtype)
    return tensor.view(torch.uint64) if dtype is DataType.UInt64 else tensor


def _checked(val: Val, given: Any, name: str, device: Any) -> Any:
    if not isinstance(val, TensorView):
        number = given.item() if isinstance(given, np.generic) else given
        kind = stored_as(val.type).kind
        if not isinstance(number, int if kind in "biu" else int | float):
            raise ShapeError(f"{name} is a scalar of {val.type}, got {given!r}")
        return bool(number) if kind == "b" else int(number) if kind in "iu" else float(number)
    if not isinstance(given, torch.Tensor):
        raise ShapeError(f"{name} is a tensor, got {given!r}")
    if (given.ndim, given.dtype) != (val.ndim, nvfuser_dtype_to_torch_dtype(val.type)):
        raise ShapeError(
            f"{name} is defined as {val.type} with {val.ndim} axes, "
            f"but is {given.dtype} of shape {tuple(given.shape)}"
        )
    if given.ndim and given.is_cpu and device.type != "cpu":
        raise ShapeError(f"{name} is on the CPU, where only 0-d tensors may be on the cuda backend")
    return given


def _global_shape(tensor: TensorView, local: Sequence[int], by_rank: Any) -> tuple[int, ...]:
    """`by_rank` has every rank's local shape, unless all are equal."""
    mesh, shape = mesh_for(tensor), []
    for i, axis in enumerate(tensor.axes):
        names = mesh_axes(tensor.domains.logical[i])
        if axis.size is not None or mesh is None:
            shape.append(local[i] if axis.size is None else axis.size)
        elif by_rank and mesh.last_rank < len(by_rank):
            group = mesh.group(mesh.last_rank, [mesh.axis(name) for name in names])
            shape.append(sum(by_rank[rank][i] for rank in group))
        else:
            shape.append(local[i] * math.prod(map(mesh.extent, names)))
    return tuple(shape)


def executor_of(fusion: Fusion) -> Executor:
    twin = fusion.twin
    if twin and (twin.fusion.edits, fusion.edits) == (twin.its_edits, twin.own_edits):
        fusion = twin.fusion
    if fusion.executor is None or fusion.executor.edits != fusion.edits:
        fusion.executor = Executor(fusion)
    executor: Executor = fusion.executor
    return executor
