"""The process group and the meshes that DTensors need, over the ranks of this job."""

import atexit
import functools
import os
import socket
import tempfile
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh as TorchMesh

from fuser_dist import BackendError, DeviceMesh, world
from fuser_dist.collectives.network import timeout_seconds
from fuser_dist.frontend.session import current_session
from fuser_dist.torch.tensors import backend_device


def torch_mesh(mesh: DeviceMesh) -> Any:
    """PyTorch's mesh of the same ranks. Every rank must ask."""
    current_session().check_mesh(mesh, "the module")
    device = backend_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        _start_group(device)
    check_group(device)
    return _torch_mesh(mesh, mesh.names or mesh.axes, device.type, dist.group.WORLD)


def check_group(device: Any) -> None:
    """The user may have started the process group."""
    if (dist.get_rank(), dist.get_world_size()) != (world().rank, world().size):
        raise BackendError(
            f"this process is rank {dist.get_rank()} of {dist.get_world_size()} in "
            f"torch.distributed, but {world()} here: leave init_process_group to parallelize"
        )
    if device.type == "cuda" and world().size > 1 and "cuda:gloo" in dist.get_backend_config():
        raise BackendError(
            "the process group uses gloo, which crashes on DTensors on a GPU: start it with "
            "'cpu:gloo,cuda:nccl', or leave init_process_group to parallelize"
        )


@functools.lru_cache(maxsize=64)
def _torch_mesh(mesh: DeviceMesh, names: tuple[str, ...], device: str, group: Any) -> Any:
    with world().waiting("PyTorch to make its mesh"):
        return TorchMesh(device, mesh.ranks.tolist(), mesh_dim_names=names)


def _start_group(device: Any) -> None:
    job, timeout = world(), timedelta(seconds=timeout_seconds())
    if job.size > 1 and not job.network.has_processes:
        raise BackendError("DTensors need a process for each rank: use mpiexec or torchrun")
    store = _store(timeout) if job.size > 1 else dist.HashStore()
    if job.local_size == job.size:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if device.type == "cuda" and job.size > 1:
        current_session().backend.connected([], None)  # type: ignore[attr-defined]  # NCCL's settings
    backend = "gloo" if device.type == "cpu" else "cpu:gloo,cuda:nccl"
    with job.waiting("PyTorch's process group to start"):
        dist.init_process_group(
            backend, store=store, rank=job.rank, world_size=job.size, timeout=timeout
        )
    if device.type == "cpu":  # gloo's threads must end before the interpreter does
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


def _store(timeout: timedelta) -> Any:
    """Where the ranks meet: a file if they share a host, or else a free port of rank 0."""
    job = world()
    if job.local_size == job.size:
        # NCCL's monitor thread reopens the file until its process ends, and holds up that end for
        # minutes if it is gone. So each rank keeps it open, and needs its name no longer.
        with tempfile.NamedTemporaryFile(prefix="fuser_dist-store-") as file:
            descriptor = os.open(job.allgather(file.name)[0], os.O_RDWR)
            job.barrier()
        return dist.FileStore(f"/proc/self/fd/{descriptor}", job.size)
    host, own = socket.gethostname(), None
    if job.rank == 0:
        own = dist.TCPStore(host, 0, job.size, True, timeout, wait_for_workers=False)
    host, port = job.allgather((os.environ.get("MASTER_ADDR", host), own and own.port))[0]
    return own or dist.TCPStore(host, port, job.size, False, timeout)
