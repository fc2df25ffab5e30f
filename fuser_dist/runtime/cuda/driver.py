"""Calls of the CUDA driver."""

import ctypes
from collections.abc import Sequence
from typing import Any

import cupy
from cuda.bindings import driver

from fuser_dist.errors import BackendError
from fuser_dist.runtime.cuda.releases import owned

launchKernel = cupy.cuda.driver.launchKernel


def call(name: str, *arguments: Any) -> Any:
    """The result of a driver function, or the error that it gave."""
    status, *results = getattr(driver, name)(*arguments)
    if status:
        raise BackendError(f"{name} failed with {status.name}")
    return results[0] if results else None


class Function:
    """The one kernel of a cubin. It is unloaded once nothing refers to it."""

    def __init__(self, cubin: bytes, name: str, shared_bytes: int = 0) -> None:
        module = owned(self, call("cuModuleLoadData", cubin), driver.cuModuleUnload)
        self.handle = call("cuModuleGetFunction", module, name.encode())
        self.shared_bytes = shared_bytes
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call("cuFuncSetAttribute", self.handle, limit, shared_bytes)

    def resident_workers(self, block: tuple[int, int], cluster: int, multiprocessors: int) -> int:
        """How many blocks, or clusters of them, the device runs at once."""
        if cluster == 1:
            query = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
            return multiprocessors * int(
                call(query, self.handle, block[0] * block[1], self.shared_bytes)
            )
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = cluster * multiprocessors, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = *block, 1
        config.sharedMemBytes = self.shared_bytes
        return int(call("cuOccupancyMaxActiveClusters", self.handle, config))


class Launcher:
    """A kernel with its arguments, which lie in `words` and may change between launches."""

    def __init__(
        self,
        function: Function,
        grid: tuple[int, int],
        block: tuple[int, int],
        arguments: Sequence[Sequence[int]],
    ) -> None:
        """Each argument is one or more 64-bit words."""
        self.function = function
        words = [word for argument in arguments for word in argument]
        self.words = (ctypes.c_int64 * len(words))(*words)
        starts, at = [], ctypes.addressof(self.words)
        for argument in arguments:
            starts.append(at)
            at += 8 * len(argument)
        self._starts = (ctypes.c_void_p * len(starts))(*starts)
        self._shape = (int(function.handle), *grid, 1, *block, 1, function.shared_bytes)
        self._table = ctypes.addressof(self._starts)

    def __call__(self, stream: int) -> None:
        launchKernel(*self._shape, stream, self._table, 0)
