"""`ArrayType`: all that a plan depends on about one argument."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from fuser_dist.errors import public
from fuser_dist.ir.dtypes import FLOAT64, INT64, DType, as_dtype
from fuser_dist.ir.factors import Shape
from fuser_dist.ir.layout import Layout
from fuser_dist.lowering.local.localize import local_shape
from fuser_dist.mesh.device_mesh import DeviceMesh
from fuser_dist.mesh.sharding import Sharding
from fuser_dist.mesh.spec import Spec, SpecLike, normalize_spec, parse_spec
from fuser_dist.ops.arguments import as_shape


@dataclass(frozen=True, eq=False)
class ArrayType:
    """Compared by identity, so that a warm call hashes no shape. `array_type` shares equal ones."""

    sharding: Sharding
    dtype: DType
    spec: Spec
    layout: Layout | None = None  # of this rank's part; None is dense
    weak: bool = False
    _layouts: dict[int, Layout] = field(default_factory=dict, init=False, repr=False)
    _spans: dict[int, tuple[int, int]] = field(default_factory=dict, init=False, repr=False)

    def layout_on(self, rank: int) -> Layout:
        if rank not in self._layouts:
            shape = local_shape(self.sharding, rank)
            fits = self.layout and self.layout.shape == shape
            self._layouts[rank] = (fits and self.layout) or Layout.dense(shape)
        return self._layouts[rank]

    def byte_span(self, rank: int) -> tuple[int, int]:
        """From the lowest byte of that rank's part to one past the highest."""
        if rank not in self._spans:
            low, high = self.layout_on(rank).span
            self._spans[rank] = low * self.dtype.itemsize, high * self.dtype.itemsize
        return self._spans[rank]

    def __str__(self) -> str:
        if self.weak:
            return "a Python float" if self.dtype == FLOAT64 else "a Python int"
        where = f" with spec {self.spec} on {self.sharding.mesh}" if self.sharding.mesh else ""
        return f"{self.dtype.name} of shape {self.sharding.shape}{where}"


def array_type(sharding: Sharding, dtype: DType, spec: Spec, layout: Layout | None) -> ArrayType:
    if layout is not None and layout.is_dense and not layout.offset:
        layout = None
    return _shared(sharding, dtype, spec, layout, sharding.mesh and sharding.mesh.names)


@lru_cache(maxsize=1 << 14)
def _shared(
    sharding: Sharding, dtype: DType, spec: Spec, layout: Layout | None, _: Any
) -> ArrayType:
    return ArrayType(sharding, dtype, spec, layout)


def plain_type(layout: Layout, dtype: DType) -> ArrayType:
    """Of an array that every rank has whole."""
    shape = layout.shape
    return array_type(Sharding.replicated(None, shape), dtype, (None,) * len(shape), layout)


WEAK_FLOAT = ArrayType(Sharding.replicated(None, ()), FLOAT64, (), weak=True)
WEAK_INT = ArrayType(Sharding.replicated(None, ()), INT64, (), weak=True)


@public
class ArraySpec:
    """A dense, aligned array without data, for planning."""

    def __init__(self, shape: Any, dtype: Any, mesh: DeviceMesh, spec: SpecLike = None) -> None:
        self.shape: Shape = as_shape(shape)
        self.dtype, self.mesh = as_dtype(dtype), mesh
        sharding = parse_spec(mesh, spec, self.shape)
        self.spec = normalize_spec(spec, self.shape)
        self.type = array_type(sharding, self.dtype, self.spec, None)

    def __repr__(self) -> str:
        return f"ArraySpec({self.type})"
