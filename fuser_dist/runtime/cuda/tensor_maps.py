"""Tensor maps in the driver's own encoding, among a launch's arguments."""

import ctypes

from cuda.bindings import driver

from fuser_dist.codegen.launch import TensorMap
from fuser_dist.runtime.cuda.driver import call

_BYTES = 128
_TYPES = driver.CUtensorMapDataType
# Only float32 is ever added to. Other elements just move, so their size is all that matters.
_TYPE_OF_SIZE = {
    1: _TYPES.CU_TENSOR_MAP_DATA_TYPE_UINT8,
    2: _TYPES.CU_TENSOR_MAP_DATA_TYPE_UINT16,
    4: _TYPES.CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
}


class EncodedMap:
    """Keeps the 128 bytes at the host address `to` describing a tensor, wherever that lies."""

    def __init__(self, described: TensorMap, to: int) -> None:
        self._to, self._address = to, 0
        self._kind = _TYPE_OF_SIZE[described.dtype.itemsize], len(described.extents)
        self._geometry = (
            [driver.cuuint64_t(n) for n in described.extents],
            [driver.cuuint64_t(n) for n in described.strides],
            [driver.cuuint32_t(n) for n in described.box],
            [driver.cuuint32_t(1)] * len(described.box),
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )

    def point_at(self, address: int) -> None:
        if address != self._address:
            encoded = call("cuTensorMapEncodeTiled", *self._kind, address, *self._geometry)
            ctypes.memmove(self._to, encoded.getPtr(), _BYTES)
            self._address = address
