"""GEMMs through cuBLASLt."""

import ctypes
import math
import re
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from nvmath.bindings import cublasLt as lt

from fuser_dist.errors import BackendError
from fuser_dist.ir.dtypes import BFLOAT16, E4M3, FLOAT16, FLOAT32, FLOAT64, HALVES
from fuser_dist.ir.target import Target
from fuser_dist.lowering.local.gemm import Gemm, storage
from fuser_dist.plan.buffers import Place
from fuser_dist.plan.steps import Kernel
from fuser_dist.runtime.cuda.releases import owned

DATA_TYPES = {FLOAT32: 0, FLOAT64: 1, FLOAT16: 2, BFLOAT16: 14, E4M3: 28}  # cudaDataType
COMPUTE_TYPES = {FLOAT32: 68, FLOAT64: 70}  # cublasComputeType_t
_COMPUTE_TF32 = 77
MOST_WORKSPACE = 32 << 20  # what Hopper's kernels need
_SMALL_CLUSTERS = {2: (1, 1), 3: (2, 1), 5: (1, 2)}  # cublasLtClusterShape_t
_TILES = {
    int(tile): tuple(map(int, sides))
    for tile in lt.MatmulTile
    if len(sides := re.findall(r"\d+", tile.name)) == 2
}
_EDGE_PRICE = 24  # of loading a tile's rows and columns, in elements of its area
# Hopper runs this tile about 5% faster than its price says, and than cuBLASLt expects.
_BEST_TILE, _BEST_TILE_DISCOUNT = (256, 128), 0.95
_Desc, _Preference = lt.MatmulDescAttribute, lt.MatmulPreferenceAttribute


def set_attribute(setter: Any, target: int, attribute: Any, value: Any) -> None:
    setter(target, attribute, ctypes.addressof(value), ctypes.sizeof(value))


class Blas:
    """One device's handle, and the algorithms chosen so far."""

    def __init__(self, target: Target) -> None:
        self.handle, self.target = owned(self, lt.create(), lt.destroy), target
        self._problems: weakref.WeakValueDictionary[Any, _Problem] = weakref.WeakValueDictionary()

    def prepare(self, kernel: Kernel) -> "GemmCall":
        gemm, spare = kernel.call, kernel.spare_multiprocessors
        assert isinstance(gemm, Gemm)
        key = gemm, spare, *((p.layout[:2], p.start % 16, p.dtype) for p in kernel.places)
        problem = self._problems.get(key)
        if problem is None:
            problem = self._problems[key] = _Problem(self, gemm, kernel, spare)
        return GemmCall(problem, kernel)


class Described:
    """A product as cuBLASLt knows it. `layouts` are those of A, B and the result."""

    handle: int
    desc: int
    layouts: list[int]
    preference: int

    def set(self, attribute: Any, value: Any) -> None:
        set_attribute(lt.matmul_desc_set_attribute, self.desc, attribute, value)

    def heuristics(self, multiprocessors: int, most: int) -> list[np.ndarray]:
        """The best algorithms for that many multiprocessors (0 for all), each an array of one.

        The GEMM then runs on as many multiprocessors as the last call of this asked for.
        """
        self.set(_Desc.SM_COUNT_TARGET, ctypes.c_int32(multiprocessors))
        found, count = np.zeros(most, lt.matmul_heuristic_result_dtype), ctypes.c_int32()
        lt.matmul_algo_get_heuristic(
            *(self.handle, self.desc, *self.layouts, self.layouts[2], self.preference),
            *(most, found.ctypes.data, ctypes.addressof(count)),
        )
        return [found[i : i + 1] for i in range(count.value)]


class _Problem(Described):
    """cuBLASLt is column-major, so a row-major result is computed as B'A'.

    The algorithm is never chosen by timing: replicas must agree bit for bit.
    """

    def __init__(self, blas: Blas, gemm: Gemm, kernel: Kernel, spare: int) -> None:
        self.blas, self.handle, self.gemm = blas, blas.handle, gemm
        matrices = [*kernel.reads[:2], kernel.writes[0]]
        if max(n for place in matrices for n in place.layout.shape) >= 2**31:
            raise BackendError("cuBLASLt takes no extent of 2**31 or more")
        self.swapped = storage(matrices[2])[0]
        if self.swapped:
            matrices[:2] = matrices[1::-1]
        wide = FLOAT64 if gemm.dtype == FLOAT64 else FLOAT32
        self.alpha = np.array(1 if gemm.adds is None else gemm.adds, wide)
        self.beta = np.array(gemm.adds is not None, wide)
        self.desc = owned(
            self,
            lt.matmul_desc_create(
                _COMPUTE_TF32 if gemm.tf32 else COMPUTE_TYPES[wide], DATA_TYPES[wide]
            ),
            lt.matmul_desc_destroy,
        )
        self.layouts = [self._layout(place) for place in matrices]
        for attribute, place in zip((_Desc.TRANSA, _Desc.TRANSB), matrices, strict=False):
            self.set(attribute, ctypes.c_int32(storage(place)[0] != self.swapped))
        parts = ["GELU"] * gemm.gelu + ["AUX"] * gemm.keeps_input + ["BIAS"] * gemm.bias
        self.set(_Desc.EPILOGUE, ctypes.c_uint32(lt.Epilogue["_".join(parts) or "DEFAULT"]))
        if gemm.keeps_input:
            self.set(_Desc.EPILOGUE_AUX_LD, ctypes.c_int64(matrices[2].layout.shape[2]))
        self.point_to(256 + 16, 256 + 16)  # the heuristic looks at how they are aligned
        self.preference = self._preference(matrices)
        batch, *extents = matrices[2].layout.shape
        extents = extents[::-1] if self.swapped else extents
        free = blas.target.multiprocessors - spare
        if spare:
            choice = self._beside_a_transfer(batch, extents, free)
        elif blas.target.arch == 90 and gemm.dtype in HALVES:
            choice = self._first_or_best_tile(batch, extents, free)
        else:
            choice = next(iter(self.heuristics(0, 1)), None)
        if choice is None:
            raise BackendError("cuBLASLt has no kernel for these shapes and strides")
        self.choice, self.workspace_bytes = choice, int(choice["workspace_size"][0])

    def point_to(self, bias: int, kept: int) -> None:
        if self.gemm.bias:
            self.set(_Desc.BIAS_POINTER, ctypes.c_void_p(bias))
        if self.gemm.keeps_input:
            self.set(_Desc.EPILOGUE_AUX_POINTER, ctypes.c_void_p(kept))

    def _layout(self, place: Place) -> int:
        (batch, rows, columns), (row_major, step) = place.layout.shape, storage(place)
        stored = (columns, rows) if row_major else (rows, columns)
        layout: int = owned(
            self,
            lt.matrix_layout_create(DATA_TYPES[place.dtype], *stored, step),
            lt.matrix_layout_destroy,
        )
        if batch > 1:
            setter, names = lt.matrix_layout_set_attribute, lt.MatrixLayoutAttribute
            set_attribute(setter, layout, names.BATCH_COUNT, ctypes.c_int32(batch))
            set_attribute(
                setter, layout, names.STRIDED_BATCH_OFFSET, ctypes.c_int64(place.layout.strides[0])
            )
        return layout

    def _preference(self, matrices: Sequence[Place]) -> int:
        preference: int = owned(self, lt.matmul_preference_create(), lt.matmul_preference_destroy)
        wishes: dict[Any, Any] = {
            _Preference.MAX_WORKSPACE_BYTES: ctypes.c_uint64(MOST_WORKSPACE),
            _Preference.REDUCTION_SCHEME_MASK: ctypes.c_uint32(lt.ReductionScheme.COMPUTE_TYPE),
        }
        for letter, place in zip("ABCD", (*matrices, matrices[2]), strict=True):
            steps = storage(place)[1], place.layout.strides[0] * (place.layout.shape[0] > 1)
            alignment = math.gcd(16, place.start, *(n * place.dtype.itemsize for n in steps))
            wishes[_Preference[f"MIN_ALIGNMENT_{letter}_BYTES"]] = ctypes.c_uint32(alignment)
        for attribute, value in wishes.items():
            set_attribute(lt.matmul_preference_set_attribute, preference, attribute, value)
        return preference

    def _first_or_best_tile(
        self, batch: int, extents: Sequence[int], free: int
    ) -> np.ndarray | None:
        choices = self.heuristics(0, 8)
        prices = [_price(choice, batch, extents, free) for choice in choices]
        for choice, price in zip(choices, prices, strict=True):
            if _tile(choice) == _BEST_TILE and price * _BEST_TILE_DISCOUNT <= prices[0] < math.inf:
                return choice
        return next(iter(choices), None)

    def _beside_a_transfer(
        self, batch: int, extents: Sequence[int], free: int
    ) -> np.ndarray | None:
        """The heuristic takes clusters of four or eight blocks, but a transfer leaves no such
        groups whole, and the last of them then run alone. So pairs are priced here, by waves."""
        lists = [self.heuristics(n, 16) for n in (0, *range(free - 14, free + 1, 2)) if n >= 0]
        choices = [choice for found in lists for choice in found]
        price, number = min(
            ((_price(choice, batch, extents, free), i) for i, choice in enumerate(choices)),
            default=(math.inf, 0),
        )
        return choices[number] if price < math.inf else next(iter(lists[-1]), None)


def _setting(choice: np.ndarray, name: str, value: Any) -> int:
    written = ctypes.c_size_t()
    lt.matmul_algo_config_get_attribute(
        *(choice.ctypes.data, lt.MatmulAlgoConfigAttribute[name]),
        *(ctypes.addressof(value), ctypes.sizeof(value), ctypes.addressof(written)),
    )
    return int(value.value)


def _tile(choice: np.ndarray) -> tuple[int, ...] | None:
    return _TILES.get(_setting(choice, "TILE_ID", ctypes.c_uint32()))


def small_cluster(choice: np.ndarray) -> tuple[int, int] | None:
    """The shape of its clusters, if they have at most two blocks and so fit beside a transfer."""
    return _SMALL_CLUSTERS.get(_setting(choice, "CLUSTER_SHAPE_ID", ctypes.c_uint16()))


def _price(choice: np.ndarray, batch: int, extents: Sequence[int], free: int) -> float:
    cluster, tile = small_cluster(choice), _tile(choice)
    if not cluster or not tile or _setting(choice, "SPLITK_NUM", ctypes.c_int32()) > 1:
        return math.inf
    counts = [-(-n // (side * c)) * c for n, side, c in zip(extents, tile, cluster, strict=True)]
    waves = -(-batch * math.prod(counts) // free)
    return waves * (math.prod(tile) + _EDGE_PRICE * sum(tile))


class GemmCall:
    def __init__(self, problem: _Problem, kernel: Kernel) -> None:
        self._problem, self.workspace_bytes = problem, problem.workspace_bytes
        a, b = kernel.reads[1::-1] if problem.swapped else kernel.reads[:2]
        places = a, b, kernel.writes[0], kernel.reads[-1], kernel.writes[-1]
        self._places = [(place.buffer.slot, place.start) for place in places]
        self._constants = [x.ctypes.data for x in (problem.alpha, problem.beta, problem.choice)]

    def __call__(self, slots: Sequence[int], workspace: int, stream: int) -> None:
        problem, (alpha, beta, algorithm) = self._problem, self._constants
        a, b, result, last, kept = [slots[slot] + start for slot, start in self._places]
        problem.point_to(last, kept)  # the last operand is a bias, or what the product is added to
        total = result if problem.gemm.adds is None else last
        of_a, of_b, of_result = problem.layouts
        lt.matmul(
            *(problem.blas.handle, problem.desc, alpha, a, of_a, b, of_b, beta),
            *(total, of_result, result, of_result, algorithm),
            *(workspace, self.workspace_bytes, stream),
        )
