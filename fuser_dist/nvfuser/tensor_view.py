"""A tensor of a definition, and its schedule."""

import copy
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from fuser_dist.errors import ShapeError, ShardingError, user_line
from fuser_dist.ir import domains
from fuser_dist.mesh.device_mesh import DeviceMesh
from fuser_dist.nvfuser.axes import Axis
from fuser_dist.nvfuser.enums import DataType, MemoryType, ParallelType, core_parallel_type
from fuser_dist.nvfuser.rfactor import FirstStage
from fuser_dist.nvfuser.transcript import query, recorded
from fuser_dist.nvfuser.values import Fusion, Val, fusion_of, known, scalar, vals_in
from fuser_dist.ops.arguments import as_axis


class Reduction(NamedTuple):
    """The axes that a tensor's op reduced, and where they are in one of its operands."""

    operand: int
    axes: Mapping[int, int]  # from positions in the logical domain to that operand's axes
    combine: str | None = None  # of partial results, if there are such
    addends: int = 0  # trailing operands that come in after the reduction


class IterDomain:
    """An axis of a tensor's logical or loop domain."""

    def __init__(self, tensor: "TensorView", axis: domains.IterDomain) -> None:
        self.tensor, self.axis, self.fusion = tensor, axis, tensor.fusion

    @recorded
    def parallelize(self, parallel_type: ParallelType) -> None:
        self.axis.parallelize(core_parallel_type(parallel_type))
        self.tensor.edited()

    def is_reduction(self) -> bool:
        return self.axis.is_reduction

    @query
    def extent(self) -> Val:
        tensor, origin = self.tensor, self.axis.origin
        if origin is None:
            return tensor.logical_extent(tensor.domains.logical.index(self.axis))
        if isinstance(origin, domains.Merge):
            parts = [IterDomain(tensor, axis).extent() for axis in (origin.outer, origin.inner)]
            return scalar(operator.mul, parts, DataType.Index)
        whole, factor = IterDomain(tensor, origin.source).extent(), origin.factor
        is_factor = self.axis is (origin.inner if origin.by_inner else origin.outer)
        result = scalar(lambda n: factor if is_factor else -(-n // factor), [whole], DataType.Index)
        result.constant = factor if is_factor else result.constant
        return result

    def __eq__(self, other: object) -> bool:
        return isinstance(other, IterDomain) and self.axis is other.axis

    def __hash__(self) -> int:
        return hash(self.axis)

    def __repr__(self) -> str:
        return f"{repr(self.axis).partition('{')[0]}{{{self.extent().constant or '?'}}}"


class TensorView(Val):
    """`domains` holds the schedule. Its extents mean nothing until `sized_domains` sets them."""

    def __init__(
        self,
        fusion: Fusion,
        dtype: DataType,
        axes: Sequence[Axis],
        compute: Callable[..., Any] | None = None,
        operands: Sequence[Any] = (),
        reduction: Reduction | None = None,
    ) -> None:
        super().__init__(fusion, dtype, compute, operands)
        self.axes, self.reduction = list(axes), reduction
        self.mesh: DeviceMesh | None = None
        self.scheduled_at = self.line
        # Its axes in memory, slowest first, where its op fixes that and the schedule does not.
        self.layout: Callable[[], Sequence[int]] | None = None
        self.is_view = False  # `layout` is then only passed on, and is not that of an output
        reduced = reduction.axes if reduction else {}
        count = len(self.axes) + len(reduced)
        self.domains = domains.Domains.of(domains.IterDomain(1, i in reduced) for i in range(count))
        # After `rfactor`: the new producer, and its axes for this tensor's reduction axes.
        self.first_stage: TensorView | None = None
        self.twins: dict[domains.IterDomain, domains.IterDomain] = {}
        self.reduced_extents: dict[int, Val] = {}  # of a first stage, by logical position

    def is_tensor(self) -> bool:
        return True

    @property
    def ndim(self) -> int:
        return len(self.axes)

    @query
    def size(self, dim: int) -> Val:
        axis = as_axis(dim, self.ndim, "size")
        result = Val(self.fusion, DataType.Index, lambda x: x.shape[axis], [self])
        result.constant = self.axes[axis].size
        return result

    @query
    def shape(self) -> list[Val]:
        return [self.size(dim) for dim in range(self.ndim)]

    def logical_extent(self, position: int) -> Val:
        logical = self.domains.logical
        if not logical[position].is_reduction:
            return self.size(sum(not axis.is_reduction for axis in logical[:position]))
        if self.reduction is None:
            return self.reduced_extents[position]
        size: Val = self.operands[self.reduction.operand].size(self.reduction.axes[position])
        return size

    @query
    def get_logical_domain(self) -> list[IterDomain]:
        shown = []
        for axis in self.domains.logical:
            is_factored = axis.is_reduction and self.twins
            shown += self.loop_axes_of(axis) if is_factored else [axis]
        return [IterDomain(self, axis) for axis in shown]

    def loop_axes_of(self, logical: domains.IterDomain) -> list[domains.IterDomain]:
        return [axis for axis in self.domains.loop if axis.roots()[0] is logical]

    @query
    def get_loop_domain(self) -> list[IterDomain]:
        return [IterDomain(self, axis) for axis in self.domains.loop]

    @query
    def axis(self, index: int) -> IterDomain:
        return IterDomain(self, self.domains.loop[self.domains.position(index)])

    def edited(self) -> Self:
        self.scheduled_at = user_line()
        self.fusion.edits += 1
        return self

    @recorded
    def split(self, axis: int, factor: Any, inner_split: bool = True) -> Self:
        self.domains.split(axis, known(factor), inner_split)
        return self.edited()

    def inner_split(self, axis: int, factor: Any) -> Self:
        return self.split(axis, factor, True)

    def outer_split(self, axis: int, factor: Any) -> Self:
        return self.split(axis, factor, False)

    @recorded
    def merge(self, axis_o: int, axis_i: int) -> Self:
        self.domains.merge(axis_o, axis_i)
        return self.edited()

    @recorded
    def reorder(self, old2new: Mapping[int, int]) -> Self:
        self.domains.reorder(old2new)
        return self.edited()

    @recorded
    def swizzle1d(self, x: int, parallel_type: ParallelType) -> Self:
        """The order in which chunks are visited changes no value, and is left to the pipeline."""
        self.domains.position(x)
        if core_parallel_type(parallel_type).mesh_axis is None:
            raise ShardingError(f"swizzle1d takes mesh_x, mesh_y or mesh_z, got {parallel_type}")
        return self

    @recorded
    def rfactor(self, axes: Sequence[int]) -> "TensorView":
        """Makes a producer that reduces those loop axes first.

        This tensor is still traced as one reduction, spread as the two stages say. The producer is
        traced only if the program reads it.
        """
        own, reduction = self.edited().domains, self.reduction
        listed = [own.loop[own.position(i)] for i in axes]
        if reduction is None or reduction.combine is None or self.twins:
            raise ShardingError(f"rfactor takes a reduction or a matrix product once, got {self}")
        if not listed or not all(axis.is_reduction for axis in listed):
            raise ShardingError(f"rfactor: the positions {axes} of {self} must be reductions")

        assert self.compute is not None
        logical = [
            p for a in own.logical for p in (self.loop_axes_of(a) if a.is_reduction else [a])
        ]
        extents = {axis: IterDomain(self, axis).extent() for axis in logical}
        whole = {own.logical[i]: axis for i, axis in reduction.axes.items()}
        stage = FirstStage(
            self.compute, reduction.operand, reduction.combine, whole, logical, listed
        )
        ordinary = iter(self.axes)
        kept = [Axis(extents[a].constant) if a.is_reduction else next(ordinary) for a in stage.kept]
        operands = self.operands[: len(self.operands) - reduction.addends]
        producer = TensorView(
            self.fusion, self.type, kept, stage, [operands, list(extents.values())]
        )
        producer.mesh, self.first_stage = self.mesh, producer
        producer.domains = domains.Domains(*copy.deepcopy((logical, own.loop)))
        for i, (axis, twin) in enumerate(zip(logical, producer.domains.logical, strict=True)):
            if axis.is_reduction:
                twin.origin, twin.is_reduction = None, axis in listed
                self.twins[axis], producer.reduced_extents[i] = twin, extents[axis]
        own.loop = [axis for axis in own.loop if axis not in listed]
        return producer

    @recorded
    def set_allocation_domain(
        self, new_allocation_domain: Sequence[IterDomain], new_contiguity: Any
    ) -> None:
        """An output gets this memory order. An input may have any strides."""
        if not all(isinstance(own, IterDomain) for own in new_allocation_domain):
            raise ShardingError(f"expected a list of IterDomains, got {new_allocation_domain!r}")
        axes = (axis for own in new_allocation_domain for axis in _before_merges(own.axis))
        self.domains.set_allocation(dict.fromkeys(axes))
        self.edited()

    @recorded
    def set_device_mesh(self, mesh: DeviceMesh) -> None:
        if not isinstance(mesh, DeviceMesh):
            raise ShardingError(f"mesh must be a multidevice.DeviceMesh, got {mesh!r}")
        self.edited().mesh = mesh
        self.fusion.meshes.append(mesh)

    @recorded
    def set_memory_type(self, memory_type: MemoryType) -> None:
        """Memory is planned automatically, so this changes nothing."""
        if not isinstance(memory_type, MemoryType):
            raise ShardingError(f"expected a MemoryType, got {memory_type!r}")

    def memory_order(self) -> list[int]:
        """The axes, slowest first. Each lies where its innermost piece on one device does."""
        if self.domains.chosen_allocation is None:
            return list(self.layout() if self.layout else range(self.ndim))
        kept = [axis for axis in self.domains.logical if not axis.is_reduction]
        allocation = self.domains.allocation

        def place(i: int) -> int:
            pieces = kept[i].pieces()
            return max(map(allocation.index, [p for p in pieces if not p.is_device] or pieces))

        return sorted(range(self.ndim), key=place)

    def sized_domains(self, extents: Sequence[int]) -> domains.Domains:
        """A copy of the schedule, given the extent of each logical axis."""
        result, twins = copy.deepcopy((self.domains, self.twins))
        for axis, extent in zip(result.logical, extents, strict=True):
            resize(axis, extent)
        for own, twin in twins.items():
            if twin.is_device and own.use is None:
                own.parallelize(twin.parallel_type)
        return result

    def __repr__(self) -> str:
        return f"TensorView({self.type.name}{self.get_loop_domain()})"


def _before_merges(axis: domains.IterDomain) -> list[domains.IterDomain]:
    """The axes that were merged into `axis`, or into what it was split from."""
    origin = axis.origin
    if isinstance(origin, domains.Merge):
        return _before_merges(origin.outer) + _before_merges(origin.inner)
    if origin is None or (sources := _before_merges(origin.source)) == [origin.source]:
        return [axis]
    return sources


def resize(axis: domains.IterDomain, extent: int) -> None:
    axis.extent, use = extent, axis.use
    if isinstance(use, domains.Merge):
        resize(use.result, use.outer.extent * use.inner.extent)
    elif use is not None:
        rest = -(-extent // use.factor)
        resize(use.outer, rest if use.by_inner else use.factor)
        resize(use.inner, use.factor if use.by_inner else rest)


def as_tensor(value: Any, what: str) -> TensorView:
    if not isinstance(value, TensorView):
        raise ShapeError(f"{what} takes a tensor of the definition, got {value!r}")
    return value


def record(
    compute: Callable[..., Any],
    operands: Sequence[Any],
    dtype: DataType,
    axes: Sequence[Axis],
    reduction: Reduction | None = None,
    copies_mesh: bool = True,
) -> TensorView:
    """The result of an op. With the mesh of an operand it counts as annotated."""
    result = TensorView(fusion_of(operands), dtype, axes, compute, operands, reduction)
    meshes = (value.mesh for value in vals_in(operands) if isinstance(value, TensorView))
    result.mesh = next(filter(None, meshes), None) if copies_mesh else None
    return result


def record_several(
    compute: Callable[..., Sequence[Any]],
    operands: Sequence[Any],
    types: Sequence[tuple[DataType, Sequence[Axis]]],
) -> tuple[TensorView, ...]:
    """The results of an op that has several."""
    together = Val(fusion_of(operands), DataType.Null, compute, operands)
    return tuple(record(operator.itemgetter(i), [together], *own) for i, own in enumerate(types))
