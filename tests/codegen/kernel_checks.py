import numpy as np

import fuser_dist as fuser
from tests.support import BACKEND, assert_close, mesh_of


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def on_device(array):
    """The same strides and alignment, on the backend's device."""
    if BACKEND == "cpu" or not isinstance(array, np.ndarray) or not array.size:
        return array
    import cupy

    low, high = np.lib.array_utils.byte_bounds(array)
    memory = cupy.cuda.alloc(high - low + 16) + low % 16
    memory.copy_from_host(low, high - low)
    return cupy.ndarray(array.shape, array.dtype, memory + (array.ctypes.data - low), array.strides)


def check(f, oracle, *arrays, tolerance=None):
    """Compares with the oracle in float64, and gives the kernels."""
    jitted = fuser.jit(f)
    wide = [a.astype(np.float64) if a.dtype.kind in "fV" else a for a in arrays]
    got, wanted = jitted(*map(on_device, arrays)), oracle(*wide)
    fuser.tree_map(lambda a, b: assert_close(a.gather(), b, tolerance), got, wanted)
    return jitted.plan(*arrays, backend="cuda").kernels


def planned(f, *shapes, dtype=np.float32):
    specs = [fuser.ArraySpec(shape, dtype, mesh_of(1)) for shape in shapes]
    return fuser.jit(f).plan(*specs, backend="cuda").kernels


def schedulers(kernels):
    return [kernel.scheduler for kernel in kernels]


def body(kernel):
    return kernel.source[kernel.source.index('extern "C" __global__') :]


def softmax(x, axis=-1):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)
