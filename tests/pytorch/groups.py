"""torch.distributed over the ranks of the job, on loopback."""

import functools
import math
import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import distribute_tensor

import fuser_dist as fuser
from fuser_dist.torch import groups
from tests.support import BACKEND, mesh_of


@functools.cache
def _join():
    world = fuser.world()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = groups._store(timedelta(minutes=1))
    dist.init_process_group("gloo", store=store, rank=world.rank, world_size=world.size)


@functools.cache
def torch_mesh(*shape, device="cpu", backwards=False):
    if BACKEND == "cuda":  # the tests of `parallelize` share the group, and need NCCL in it
        groups.torch_mesh(mesh_of(fuser.world().size))
    elif not dist.is_initialized():
        _join()
    ranks = torch.arange(math.prod(shape))
    ranks = ranks.flip(0) if backwards else ranks
    return DeviceMesh(device, ranks.view(shape), mesh_dim_names=("dp", "tp")[-len(shape) :])


def grid():
    """All ranks in two dimensions."""
    size = fuser.world().size
    return torch_mesh(2, 2) if size == 4 else torch_mesh(1, size)


def spread(whole, mesh, *placements):
    """A DTensor of data that every rank has."""
    return distribute_tensor(whole.detach().clone(), mesh, placements, src_data_rank=None)


def randn(*shape, seed=0, dtype=torch.float64):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)
