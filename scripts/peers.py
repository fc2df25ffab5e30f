"""What the benchmarks against PyTorch share. Both sides are timed by `fuser.benchmark`."""

import time
from collections.abc import Callable
from typing import Any

import torch
import torch._functorch.config

import fuser_dist as fuser

REST_SECONDS = 0.05


def least_ms(run: Callable[[], Any], runs: int = 20) -> float:
    return fuser.benchmark(run, runs).max_of_min_ms


def rested_ms(run: Callable[[], Any], runs: int) -> float:
    """For work that reaches the power limit. Without a rest, the side that is slower to launch
    would leave the GPU idle for longer between runs, and so get the higher clock."""
    times = []
    for _ in range(runs):
        time.sleep(REST_SECONDS)
        times.append(fuser.benchmark(run, 1, 0).max_of_min_ms)
    return min(times)


def copy_ms(nbytes: int) -> float:
    """Of a device copy that reads and writes `nbytes` in all."""
    source = torch.randint(256, (nbytes // 2,), dtype=torch.uint8, device="cuda")
    target = torch.empty_like(source)
    return least_ms(lambda: target.copy_(source))


def wrapped(tensor: torch.Tensor) -> fuser.ShardedArray:
    return fuser.from_local(tensor, fuser.DeviceMesh([0]), None)


def as_torch(array: fuser.ShardedArray) -> torch.Tensor:
    return torch.from_dlpack(array.local)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """With default options, for fixed shapes, and so that backward can run more than once."""
    torch._functorch.config.donated_buffer = False
    torch._dynamo.reset()
    return torch.compile(function, dynamic=False, fullgraph=True)
