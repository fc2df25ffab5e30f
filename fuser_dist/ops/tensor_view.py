"""`TensorView`: the user's handle on a traced tensor."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeAlias

import numpy as np

from fuser_dist import ops
from fuser_dist.errors import ShardingError, TraceError, public, user_line
from fuser_dist.ir.domains import Domains, IterDomain
from fuser_dist.ir.dtypes import DType
from fuser_dist.ir.factors import Shape
from fuser_dist.ir.fusion import active_builder, current_builder
from fuser_dist.ir.nodes import Kind, Op, Tensor
from fuser_dist.mesh.device_mesh import DeviceMesh
from fuser_dist.mesh.spec import Spec, spell
from fuser_dist.ops.methods import NumPyMethods
from fuser_dist.ops.trace import Trace, current_trace

# A TensorView, a number, or an array that the traced function closes over.
Operand: TypeAlias = Any


class _NoSuchAttribute(TraceError, AttributeError):
    pass


def _operator(name: str, swap: bool = False) -> Callable[..., "TensorView"]:
    def method(*operands: Operand) -> "TensorView":
        result: TensorView = getattr(ops, name)(*(operands[::-1] if swap else operands))
        return result

    return method


class TensorView(NumPyMethods):
    """A tensor inside a jitted function, or a finalized one of a plan. Its shape is global."""

    __array_ufunc__ = None  # so that `array * view` comes here

    def __init__(
        self,
        tensor: Tensor,
        mesh: DeviceMesh | None = None,
        spec: Spec | None = None,
        weak: bool = False,
        domains: Domains | None = None,
    ) -> None:
        self.tensor = tensor
        self.mesh = mesh
        self.weak = weak  # stands for a Python number
        self.builder = active_builder() if domains is None else None
        # (position in the logical domain, extent) of the axes that this tensor's op reduced.
        self.reduced: tuple[tuple[int, int], ...] = ()
        self.given_spec = spec
        self._finalized = domains

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    @property
    def ndim(self) -> int:
        return len(self.tensor.shape)

    @property
    def size(self) -> int:
        return math.prod(self.tensor.shape)

    @property
    def spec(self) -> Spec:
        trace = self.builder
        if isinstance(trace, Trace):
            trace.shapes_with_read_specs.add(self.shape)
        if isinstance(trace, Trace) and (own := ops.hand_schedule.scheduled(trace, self.tensor)):
            return spell(own)
        if self.given_spec is None and self.tensor.sharding is None:
            raise TraceError(
                "the spec of this tensor is inferred after tracing; "
                "only an argument and a result of reshard have one now"
            )
        return spell(self.tensor.placed) if self.given_spec is None else self.given_spec

    @property
    def T(self) -> "TensorView":
        return ops.permute_dims(self, range(self.ndim)[::-1])

    @property
    def mT(self) -> "TensorView":
        return ops.matrix_transpose(self)

    def astype(self, dtype: Any) -> "TensorView":
        return ops.astype(self, dtype)

    def reshape(self, *shape: Any) -> "TensorView":
        return ops.reshape(self, shape[0] if len(shape) == 1 else shape)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", True)
    __and__, __rand__ = _operator("bitwise_and"), _operator("bitwise_and", True)
    __or__, __ror__ = _operator("bitwise_or"), _operator("bitwise_or", True)
    __xor__, __rxor__ = _operator("bitwise_xor"), _operator("bitwise_xor", True)
    __lshift__ = _operator("bitwise_left_shift")
    __rlshift__ = _operator("bitwise_left_shift", True)
    __rshift__ = _operator("bitwise_right_shift")
    __rrshift__ = _operator("bitwise_right_shift", True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __neg__, __pos__ = _operator("negative"), _operator("positive")
    __abs__, __invert__ = _operator("abs"), _operator("bitwise_invert")
    __getitem__ = _operator("getitem")
    __hash__ = object.__hash__

    def __len__(self) -> int:
        if not self.shape:
            raise TraceError("a 0-d tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["TensorView"]:
        return (self[i] for i in range(len(self)))

    def _no_value(self, *_: Any, **__: Any) -> NoReturn:
        raise TraceError(
            f"the traced value {self.tensor} has no Python value, so it cannot decide an `if`, a "
            "loop or a size, nor go to NumPy: use ops.where, or name the argument it comes from "
            "in static_argnames"
        )

    __bool__ = __int__ = __float__ = __index__ = __array__ = item = tolist = _no_value

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise TraceError("traced values are immutable: write x = x.at[key].set(values)")

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            hint = f": use ops.{name}(x, ...)" if name in ops.__all__ else ""
            raise _NoSuchAttribute(f"a traced tensor has no attribute {name!r}{hint}")

    def __repr__(self) -> str:
        return f"TensorView({self.tensor})"

    @property
    def domains(self) -> Domains:
        if self._finalized is not None:
            return self._finalized
        trace = self.builder
        assert isinstance(trace, Trace)
        if self.tensor not in trace.domains:
            logical = [IterDomain(extent) for extent in self.shape]
            for position, extent in self.reduced:
                logical.insert(position, IterDomain(extent, is_reduction=True))
            trace.domains[self.tensor] = Domains.of(logical)
            if self.mesh is not None:
                trace.guessed_meshes[self.tensor] = self.mesh
        trace.lines[self.tensor] = user_line()
        return trace.domains[self.tensor]

    @property
    def logical_domain(self) -> list[IterDomain]:
        return list(self.domains.logical)

    @property
    def loop_domain(self) -> list[IterDomain]:
        return list(self.domains.loop)

    @property
    def allocation_domain(self) -> list[IterDomain]:
        return self.domains.allocation

    def axis(self, i: int) -> IterDomain:
        return self.domains.loop[self.domains.position(i)]

    def _open_domains(self) -> Domains:
        if self.builder is None or self.builder is not active_builder():
            raise TraceError("a tensor can be scheduled only while its function is traced")
        return self.domains

    @public
    def set_device_mesh(self, mesh: DeviceMesh) -> Self:
        if not isinstance(mesh, DeviceMesh):
            raise ShardingError(f"mesh must be a DeviceMesh, got {mesh!r}")
        self._open_domains()
        self.mesh = current_trace().device_meshes[self.tensor] = mesh
        return self

    @public
    def split(self, axis: int, factor: int, inner: bool = True) -> Self:
        """Turns n into [ceil(n / factor), factor], or the reverse if not `inner`."""
        self._open_domains().split(axis, factor, inner)
        return self

    @public
    def merge(self, outer: int, inner: int) -> Self:
        self._open_domains().merge(outer, inner)
        return self

    @public
    def reorder(self, old_to_new: Mapping[int, int] | Sequence[int]) -> Self:
        self._open_domains().reorder(old_to_new)
        return self

    @public
    def set_allocation_domain(self, axes: Sequence[IterDomain]) -> Self:
        self._open_domains().set_allocation(axes)
        return self


def is_number(value: object) -> bool:
    return isinstance(value, bool | int | float) and not isinstance(value, np.generic)


def as_view(value: object) -> TensorView:
    """`value` as a tensor of the program being built."""
    if isinstance(value, TensorView):
        if value.builder is not active_builder() or value.builder is None:
            raise TraceError(
                f"the traced value {value.tensor} escaped from the function that made it: "
                "return it from that function instead of keeping it"
            )
        return value
    if is_number(value) or isinstance(value, np.generic):
        return ops.creation.scalar(value)
    view: TensorView = current_trace().capture(value)
    return view


def apply_all(op: Op, *operands: TensorView) -> list[TensorView]:
    builder = current_builder()
    # A gradient keeps the line of the op that it derives from.
    if isinstance(builder, Trace) and not builder.scope.derived:
        if op.kind is not Kind.VIEW:
            operands = _scalars_moved(builder, operands)
        builder.line = builder.caller_line()
    mesh = next((view.mesh for view in operands if view.mesh is not None), None)
    return [TensorView(t, mesh) for t in builder.emit(op, *[view.tensor for view in operands])]


def _scalars_moved(trace: Trace, operands: tuple[TensorView, ...]) -> tuple[TensorView, ...]:
    """A 0-d operand goes to the mesh of the others, so that stages can share a loss or a norm.

    Scalars alone meet on that mesh of theirs where the program has worked last.
    """
    meshes = [x.mesh for x in operands if x.mesh is not None]
    mesh = next((x.mesh for x in operands if x.mesh is not None and x.shape), None)
    if mesh is not None:
        trace.last_work[mesh] = len(trace.nodes)
    if len(meshes) < 2 or all(other == meshes[0] for other in meshes):
        return operands
    mesh = mesh or max(meshes, key=lambda own: trace.last_work.get(own, -1))
    stay = (None, mesh)
    return tuple(x if x.shape or x.mesh in stay else ops.reshard(x, (), mesh) for x in operands)


def apply(op: Op, *operands: TensorView) -> TensorView:
    return apply_all(op, *operands)[0]
