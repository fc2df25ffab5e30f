"""Tells a CUDA context that the program chose from one that MPI made while it started.

A CUDA-aware MPI may make one on GPU 0 in every rank. Taken for the program's choice, it would put
all ranks on that GPU.
"""

import ctypes
import os
from typing import Any

from fuser_dist.collectives.network import Network


def _driver() -> Any:
    """CUDA's driver, if something has loaded it."""
    try:
        return ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return None


def current_gpu() -> int | None:
    """That of this thread's context, if it has one."""
    driver, device = _driver(), ctypes.c_int()
    return device.value if driver and not driver.cuCtxGetDevice(ctypes.pointer(device)) else None


def forget_context_of_mpi(network: Network, before: int | None, mpi_was_running: bool) -> None:
    """`before` is the current GPU before we started MPI. All ranks call this.

    If the program started MPI itself, a context is put down to MPI where all ranks are on GPU 0.
    """
    all_on_first = set(network.allgather(before)) == {0}
    is_ours = before is None or (mpi_was_running and all_on_first)
    if is_ours and current_gpu() is not None:
        _driver().cuCtxSetCurrent(None)
