"""Loads NVIDIA's libraries from the environment. It needs no GPU, no toolkit and no PyTorch."""

import ctypes
import sys
import threading
from importlib import import_module
from typing import Any

from cuda import pathfinder

from fuser_dist.errors import BackendError


class _WithoutTorch:
    """The frontend imports PyTorch if it can, for a wrapper that we do not use. That takes seconds,
    so this hides it from the importing thread, unless the program has loaded it anyway."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def find_spec(self, name: str, *_: Any) -> None:
        if name == "torch" and threading.get_ident() == self._thread:
            raise ModuleNotFoundError(name, name=name)


def load_cudnn() -> Any:
    """cuDNN's frontend. It opens the runtime and NVRTC by their bare names, which finds a wheel's
    copy only once that is loaded."""
    for name in ("cudart", "nvrtc", "cublasLt", "cudnn"):
        pathfinder.load_nvidia_dynamic_lib(name)
    finder = _WithoutTorch()
    sys.meta_path.insert(0, finder)
    try:
        return import_module("cudnn")
    finally:
        sys.meta_path.remove(finder)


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
