"""Ranks, meshes and shards."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fuser_dist.collectives.communicator import world
from fuser_dist.errors import ShapeError, ShardingError
from fuser_dist.mesh import device_mesh, sharding
from fuser_dist.mesh.cuts import positions
from fuser_dist.mesh.spec import parse_spec
from fuser_dist.nvfuser.annotations import annotated
from fuser_dist.nvfuser.enums import CommunicatorBackend, ParallelType, core_parallel_type
from fuser_dist.nvfuser.executor import executor_of
from fuser_dist.nvfuser.tensor_view import TensorView, as_tensor
from fuser_dist.nvfuser.values import Fusion
from fuser_dist.ops.arguments import as_axis, replaced


class Communicator:
    """A view of `fuser_dist.world()`."""

    @staticmethod
    def instance() -> "Communicator":
        return _COMMUNICATOR

    def size(self) -> int:
        return world().size

    def rank(self) -> int:
        return world().rank

    def local_size(self) -> int:
        return world().local_size

    def local_rank(self) -> int:
        return world().local_rank

    def barrier(self) -> None:
        world().barrier()


_COMMUNICATOR = Communicator()


class DeviceMesh(device_mesh.DeviceMesh):
    def __init__(self, devices: Any) -> None:
        super().__init__(devices.tolist() if isinstance(devices, torch.Tensor) else devices)

    def shard_tensor(self, tensor: Any, axis: int) -> Any:
        """This rank's chunk, by its position in the flattened mesh."""
        spec = replaced([None] * tensor.ndim, as_axis(axis, tensor.ndim, "shard_tensor"), "x")
        flat = device_mesh.DeviceMesh(self.ranks.ravel())
        return _shard(tensor, parse_spec(flat, spec, tuple(tensor.shape)))


def shard_tensor(tensor: Any, tv: TensorView) -> Any:
    """This rank's part of a global tensor that lies as `tv` does."""
    if as_tensor(tv, "shard_tensor").mesh is None:
        raise ShardingError(f"shard_tensor: {tv} has no mesh")
    if tensor.ndim != tv.ndim:
        raise ShapeError(f"shard_tensor: the shape {tuple(tensor.shape)} does not fit {tv}")
    return _shard(tensor, annotated(tv, tensor.shape))


def _shard(tensor: Any, how: sharding.Sharding) -> Any:
    assert how.mesh is not None
    rank = world().rank if world().rank in how.mesh else int(how.mesh.ranks.flat[0])
    for axis in range(tensor.ndim):
        blocks = how.blocks(axis, rank)
        if len(blocks) == 1:
            tensor = tensor.narrow(axis, int(blocks[0, 0]), int(blocks[0, 1] - blocks[0, 0]))
        else:
            tensor = tensor.index_select(
                axis, torch.as_tensor(positions(blocks), device=tensor.device)
            )
    return tensor.clone(memory_format=torch.contiguous_format)


class Sharding:
    """How an output lies."""

    def __init__(self, mesh: device_mesh.DeviceMesh, cut_on: Sequence[str]) -> None:
        self.mesh, self._cut_on = DeviceMesh(mesh.ranks), cut_on

    def axis_sharded_on(self, parallel_type: ParallelType) -> int:
        """The axis of the returned tensor, or -1 if it is replicated over that mesh dimension."""
        name = core_parallel_type(parallel_type).mesh_axis
        return next((i for i, names in enumerate(self._cut_on) if name and name in names), -1)


@dataclass
class MultiDeviceExecutorParams:
    """Transport, streams and memory are planned automatically, so these change nothing."""

    backend_type: CommunicatorBackend = CommunicatorBackend.nccl
    use_allocation_cache: bool = False
    number_of_streams: int = 4
    offset_stream_indexing_by_rank: bool = False
    inter_stream_synchronization: bool = False


class MultiDeviceExecutor:
    def __init__(self, fusion: Fusion, params: MultiDeviceExecutorParams | None = None) -> None:
        self.fusion, self.params = fusion, params

    def run(self, args: Sequence[Any]) -> list[Any]:
        return executor_of(self.fusion)(args)[0]
