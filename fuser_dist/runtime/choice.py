"""The choice between the `cpu` and the `cuda` backend."""

import ctypes
import os
from functools import cache

from fuser_dist.collectives.communicator import Communicator
from fuser_dist.errors import BackendError
from fuser_dist.runtime.backend import Backend
from fuser_dist.runtime.cpu import CpuBackend

BACKENDS = ("cpu", "cuda")


@cache
def _gpu_is_visible() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return bool(driver.cuInit(0) == 0)


# A forked child cannot use a GPU once its parent has, so it must ask again.
os.register_at_fork(after_in_child=_gpu_is_visible.cache_clear)


def backend_name(given: str | None, what: str = "FUSER_DIST_BACKEND") -> str:
    if not given:
        return "cuda" if _gpu_is_visible() else "cpu"
    if given not in BACKENDS:
        raise BackendError(f"{what} is {given!r}; the backends are 'cpu' and 'cuda'")
    return given


def open_backend(name: str, world: Communicator) -> Backend:
    if name == "cpu":
        return CpuBackend(world)
    if not _gpu_is_visible():
        raise BackendError(
            "the backend is 'cuda', but no GPU is visible, or this is a forked child"
        )
    try:  # it needs the optional CUDA packages
        from fuser_dist.runtime.cuda.backend import CudaBackend
    except ImportError as error:
        raise BackendError(
            f"the backend 'cuda' lacks {error.name}: install the extra cu12 or cu13, "
            "or set FUSER_DIST_BACKEND=cpu"
        ) from error
    return CudaBackend(world)
