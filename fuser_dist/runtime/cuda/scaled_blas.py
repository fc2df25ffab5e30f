"""FP8 GEMMs with block scales, through cuBLASLt."""

import ctypes
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from nvmath.bindings import cublasLt as lt

from fuser_dist.errors import BackendError
from fuser_dist.ir.dtypes import FLOAT32
from fuser_dist.ir.target import Target
from fuser_dist.lowering.local.gemm import storage
from fuser_dist.lowering.local.scaled_gemm import ScaledGemm
from fuser_dist.plan.steps import Kernel
from fuser_dist.runtime.cuda.blas import (
    COMPUTE_TYPES,
    DATA_TYPES,
    MOST_WORKSPACE,
    Described,
    set_attribute,
    small_cluster,
)
from fuser_dist.runtime.cuda.releases import owned

_FIRST_VERSION = 120900  # with scales for runs of 128
_Desc, _Scales = lt.MatmulDescAttribute, lt.MatmulMatrixScale


class ScaledBlas:
    """One device's handle, and the algorithms chosen so far."""

    def __init__(self, target: Target) -> None:
        if lt.get_version() < _FIRST_VERSION:
            raise BackendError(f"precision='fp8' needs cuBLAS 12.9, but has {lt.get_version()}")
        self.handle, self.target = owned(self, lt.create(), lt.destroy), target
        self._problems: weakref.WeakValueDictionary[Any, _Problem] = weakref.WeakValueDictionary()

    def prepare(self, kernel: Kernel) -> "ScaledCall":
        key = (
            kernel.call,
            kernel.spare_multiprocessors,
            *(place.layout[:2] for place in kernel.places),
        )
        problem = self._problems.get(key)
        if problem is None:
            problem = self._problems[key] = _Problem(self, kernel)
        return ScaledCall(problem, kernel)


class _Problem(Described):
    """One matrix of the batch. cuBLASLt is column-major and computes A'B, so for a row-major
    result the second operand is A. The algorithm is never timed, so replicas agree."""

    def __init__(self, blas: ScaledBlas, kernel: Kernel) -> None:
        gemm, (result,) = kernel.call, kernel.writes
        assert isinstance(gemm, ScaledGemm)
        row_major, step = storage(result)
        self.blas, self.handle = blas, blas.handle
        self.order = (1, 0) if row_major else (0, 1)
        self.one, self.zero = np.ones((), FLOAT32), np.zeros((), FLOAT32)
        made = lt.matmul_desc_create(COMPUTE_TYPES[FLOAT32], DATA_TYPES[FLOAT32])
        self.desc = owned(self, made, lt.matmul_desc_destroy)
        self.set(_Desc.TRANSA, ctypes.c_int32(1))
        modes = _Scales.VEC128_32F, _Scales.BLK128x128_32F if gemm.square else _Scales.VEC128_32F
        for attribute, i in zip((_Desc.A_SCALE_MODE, _Desc.B_SCALE_MODE), self.order, strict=True):
            self.set(attribute, ctypes.c_int32(modes[i]))
        self.point_to(256, 256)  # the heuristic looks at how they are aligned

        (_, m, k), (_, n, _) = (kernel.reads[i].layout.shape for i in self.order)
        if max(m, n, k) >= 2**31:
            raise BackendError("cuBLASLt takes no extent of 2**31 or more")
        codes = DATA_TYPES[kernel.reads[0].dtype]
        self.layouts = [
            owned(self, lt.matrix_layout_create(*own), lt.matrix_layout_destroy)
            for own in ((codes, k, m, k), (codes, k, n, k), (DATA_TYPES[gemm.dtype], m, n, step))
        ]
        self.preference = self._preference()
        self.choice = self._choose(kernel.spare_multiprocessors)
        self.workspace_bytes = int(self.choice["workspace_size"][0])

    def point_to(self, of_a: int, of_b: int) -> None:
        self.set(_Desc.A_SCALE_POINTER, ctypes.c_void_p(of_a))
        self.set(_Desc.B_SCALE_POINTER, ctypes.c_void_p(of_b))

    def _preference(self) -> int:
        preference: int = owned(self, lt.matmul_preference_create(), lt.matmul_preference_destroy)
        wishes: dict[str, Any] = {f"MIN_ALIGNMENT_{x}_BYTES": ctypes.c_uint32(16) for x in "ABCD"}
        wishes["MAX_WORKSPACE_BYTES"] = ctypes.c_uint64(MOST_WORKSPACE)
        for name, value in wishes.items():
            attribute = lt.MatmulPreferenceAttribute[name]
            set_attribute(lt.matmul_preference_set_attribute, preference, attribute, value)
        return preference

    def _choose(self, spare: int) -> np.ndarray:
        """Beside a transfer it is the first with small clusters, since larger ones find no room."""
        free = self.blas.target.multiprocessors - spare
        choices = self.heuristics(free, 8) if spare else []
        choices = [*filter(small_cluster, choices)] or choices or self.heuristics(0, 1)
        if not choices:
            raise BackendError("cuBLASLt has no FP8 kernel for these shapes")
        return choices[0]


class ScaledCall:
    """Block scales have no batched form, so each matrix of a batch is a launch."""

    def __init__(self, problem: _Problem, kernel: Kernel) -> None:
        self._problem, self.workspace_bytes = problem, problem.workspace_bytes
        places = [kernel.reads[first + i] for first in (0, 2) for i in problem.order]
        self._places = [
            (place.buffer.slot, place.start, place.layout.strides[0] * place.dtype.itemsize)
            for place in (*places, *kernel.writes)
        ]
        self._batch = kernel.writes[0].layout.shape[0]
        self._constants = [x.ctypes.data for x in (problem.one, problem.zero, problem.choice)]

    def __call__(self, slots: Sequence[int], workspace: int, stream: int) -> None:
        problem, (one, zero, algorithm) = self._problem, self._constants
        of_a, of_b, of_result = problem.layouts
        for i in range(self._batch):
            a, b, *scales, result = [slots[slot] + at + i * step for slot, at, step in self._places]
            problem.point_to(*scales)
            lt.matmul(
                *(problem.blas.handle, problem.desc, one, a, of_a, b, of_b, zero),
                *(result, of_result, result, of_result, algorithm),
                *(workspace, self.workspace_bytes, stream),
            )
