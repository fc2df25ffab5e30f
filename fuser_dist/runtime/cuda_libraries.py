"""Loads NVIDIA's libraries from the environment. It needs no GPU, no toolkit and no PyTorch."""

import ctypes
from importlib import import_module
from typing import Any

from cuda import pathfinder

from fuser_dist.errors import BackendError


def load_cudnn() -> Any:
    """cuDNN's frontend. It opens the runtime and NVRTC by their bare names, which finds a wheel's
    copy only once that is loaded."""
    for name in ("cudart", "nvrtc", "cublasLt", "cudnn"):
        pathfinder.load_nvidia_dynamic_lib(name)
    return import_module("cudnn")


def check_one_runtime() -> None:
    """cuDNN's frontend tries both runtimes when it first needs one, and refuses if both open."""
    try:
        for major in (12, 13):
            ctypes.CDLL(f"libcudart.so.{major}")
    except OSError:
        return
    raise BackendError(
        "its frontend refuses a system where both libcudart.so.12 and libcudart.so.13 can be "
        "found: take the extra that matches the installed toolkit, or hide the toolkit's libraries"
    )


def load_nccl() -> Any:
    """CuPy's module for it."""
    import_module("cupy")
    pathfinder.load_nvidia_dynamic_lib("nccl")
    return import_module("cupy.cuda.nccl")
