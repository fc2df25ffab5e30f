"""Checks that every CUDA library loads from this environment's wheels. It needs no GPU.

Run it in an environment with the extra cu12 or cu13.
"""

import ctypes
import os
import re
import sys
from pathlib import Path

from fuser_dist.cli import doctor
from fuser_dist.runtime.nvrtc import compile_source

LIBRARIES = ("cudart", "nvrtc", "cublasLt", "cudnn", "nccl")


def opens(name: str, mode: int = os.RTLD_NOLOAD) -> bool:
    """By default, only if it is loaded already."""
    try:
        return bool(ctypes.CDLL(name, mode))
    except OSError:
        return False


def main() -> None:
    for subject in ("cuDNN", "NVRTC", "cuBLASLt", "NCCL"):  # cuDNN must need none of the others
        print(subject, doctor._LIBRARIES[subject]())
        runtimes = [major for major in (12, 13) if opens(f"libcudart.so.{major}")]
        assert len(runtimes) == 1, f"cuDNN's frontend would find the runtimes {runtimes}"
        assert opens(f"libnvrtc.so.{runtimes[0]}"), "cuDNN would not find NVRTC"
    compile_source('extern "C" __global__ void nothing() {}', 90)
    mapped = set(re.findall(r"/\S+\.so\S*", Path("/proc/self/maps").read_text()))
    for name in LIBRARIES:
        (path,) = (path for path in mapped if f"/lib{name}.so" in path)
        assert Path(path).is_relative_to(Path(sys.prefix).resolve()), path
        print(path)
    assert "torch" not in sys.modules
    if opens(other := f"libcudart.so.{25 - runtimes[0]}", os.RTLD_NOW):
        print(f"This system also has {other}. cuDNN refuses that, so attention will do without it.")


if __name__ == "__main__":
    main()
