"""Compiles CUDA source to machine code. It needs NVRTC, and no GPU."""

from typing import Any

from cuda.bindings import nvrtc

from fuser_dist.errors import BackendError
from fuser_dist.runtime.kernel_cache import cached

# Contracting a * b + c would make a value depend on the kernel that computes it, so that
# `x * s - max(x * s)` need not be 0 at the maximum.
OPTIONS = ("--std=c++17", "--fmad=false", "--disable-warnings")


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise BackendError(f"NVRTC failed with {result[0].name}")
    return result[1] if len(result) == 2 else result[1:]


def compile_source(source: str, arch: int) -> bytes:
    """The cubin for sm_`arch`, from the kernel cache if it is there."""
    # Hopper's tensor cores are outside the instruction set that later GPUs keep.
    suffix = "a" if arch == 90 and "wgmma." in source else ""
    options = [*OPTIONS, f"--gpu-architecture=sm_{arch}{suffix}"]
    compiler = "nvrtc {}.{}".format(*_checked(nvrtc.nvrtcVersion()))
    return cached([source, *options, compiler], lambda: _compile(source, options))


def _compile(source: str, options: list[str]) -> bytes:
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        if failed:
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise BackendError(f"NVRTC failed with {failed.name}:\n{log.decode(errors='replace')}")
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
