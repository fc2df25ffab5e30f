"""`execute_with_dtensors`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from fuser_dist.errors import ShardingError
from fuser_dist.nvfuser.definition import FusionDefinition, LastExecution
from fuser_dist.nvfuser.executor import executor_of
from fuser_dist.torch.dtensors import local_of, placed_as
from fuser_dist.torch.tensors import on_torch_stream


def execute_with_dtensors(fd: FusionDefinition, in_dtensors: Sequence[Any]) -> list[Any]:
    """Runs an annotated definition. Each output is sharded over mesh_x alone, or replicated."""
    meshes = [x.device_mesh for x in in_dtensors if isinstance(x, DTensor)]
    names = {mesh.mesh_dim_names for mesh in meshes}
    if len(names) != 1 or not fd.fusion.meshes:
        raise ShardingError(
            "execute_with_dtensors takes a definition with a mesh, and DTensors with the same "
            f"mesh_dim_names, got {sorted(names, key=str)}"
        )
    executor = executor_of(fd.fusion)
    with on_torch_stream():
        results = executor.run(executor.checked([local_of(x) for x in in_dtensors]))
    fd.fec = LastExecution(results)

    outputs = []
    for result in results:
        ranks = result.array.mesh.ranks.tolist()
        mesh = next((mesh for mesh in meshes if mesh.mesh.tolist() == ranks), None)
        if mesh is None:
            grid = torch.tensor(ranks, device="cpu")
            own = meshes[0].mesh_dim_names if grid.ndim == meshes[0].ndim else None
            meshes.append(mesh := DeviceMesh(meshes[0].device_type, grid, mesh_dim_names=own))
        cut = [Shard(i) for i, axes in enumerate(result.cut_on) if "x" in axes]
        placements = [Replicate()] * (mesh.ndim - 1) + (cut or [Replicate()])
        with on_torch_stream():
            outputs.append(placed_as(result.array, mesh, placements))
    return outputs
