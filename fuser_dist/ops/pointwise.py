"""The machinery of elementwise ops: broadcasting, promotion, casts and markers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from fuser_dist import ops
from fuser_dist.errors import ShapeError, public
from fuser_dist.ir import dtypes
from fuser_dist.ir.dtypes import BOOL, FLOAT32, FLOATS, DType, as_dtype, compute_dtype
from fuser_dist.ir.factors import Rule, Shape, broadcast_dims, dims
from fuser_dist.ir.index import ZERO, Index
from fuser_dist.ir.layout import Layout
from fuser_dist.ir.nodes import Kind, Node, Op, Reader, Tensor, Type
from fuser_dist.ops.arguments import broadcast_shapes
from fuser_dist.ops.creation import Full, constant, number_dtype
from fuser_dist.ops.tensor_view import Operand, TensorView, apply, as_view, is_number


def broadcast_index(index: Sequence[Index], shape: Shape) -> tuple[Index, ...]:
    """Where an operand of `shape` is read for the result element at `index`."""
    aligned = zip(index[len(index) - len(shape) :], shape, strict=True)
    return tuple(ZERO if extent == 1 else i for i, extent in aligned)


@dataclass(frozen=True)
class Broadcasting(Op):
    """An op whose operands broadcast against each other. The result has the first one's dtype."""

    def result_dtype(self, *inputs: Tensor) -> DType:
        return inputs[0].dtype

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        shapes = [tensor.shape for tensor in inputs]
        return [(broadcast_shapes(shapes, self.name), self.result_dtype(*inputs))]

    def rule(self, *shapes: Shape) -> Rule:
        result = broadcast_shapes(shapes, self.name)
        operands = tuple(broadcast_dims(shape, result) for shape in shapes)
        # An operand that is not stretched knows best how the result should lie.
        priority = sorted(range(len(shapes)), key=lambda i: shapes[i] != result)
        return Rule(
            operands,
            (dims(*range(len(result))),),
            dict(enumerate(result)),
            priority=tuple(priority),
        )

    def on_chunk(self, shape: Shape) -> Op | None:
        # An op that differs from rank to rank may depend on positions.
        return self if type(self).local is Op.local else None

    def operands(self, reader: Reader, node: Node, index: Sequence[Index]) -> list[Any]:
        values = [reader.read(t, broadcast_index(index, t.shape)) for t in node.inputs]
        if self.exact:
            return [reader.rounded(v, t.dtype) for v, t in zip(values, node.inputs, strict=True)]
        return values


@dataclass(frozen=True, eq=False)
class Function:
    """One elementwise op, whole. Calling it applies it.

    `gradient(g, result, *operands)` gives a cotangent, or a tuple of them. `takes` says what
    becomes of the promoted dtype: "float" turns integers into float32, "number" refuses bool,
    "bits" refuses floats, and "bool" tests against zero.
    """

    name: str
    numpy: Callable[..., Any]
    cuda: str
    gradient: Callable[..., Any] | None = None
    takes: Literal["any", "float", "number", "bits", "bool"] = "float"
    gives_bool: bool = False
    exact: bool = False  # jumps, so it must see half-precision operands as they would be stored
    linear: Callable[[Node], tuple[int, ...]] | None = None
    cost: int = 1
    wraps: bool = False  # on integers, an operand out of range gives the right result, wrapped

    @public
    def __call__(self, *operands: Operand) -> TensorView:
        count = sum(f"{{{i}}}" in self.cuda for i in range(3))
        if len(operands) != count:
            raise ShapeError(f"{self.name} takes {count} operands, got {len(operands)}")
        operands = tuple(x if is_number(x) else as_view(x) for x in operands)
        weak = all(is_number(x) or x.weak for x in operands)
        dtype = result_type(*operands)
        if self.takes == "float" and dtype not in FLOATS:
            dtype = dtypes.FLOAT64 if weak else FLOAT32
        elif self.takes == "bool":
            dtype = BOOL
        elif dtype in FLOATS if self.takes == "bits" else self.takes == "number" and dtype == BOOL:
            raise ShapeError(f"{self.name} is not defined for {dtype.name}")
        elif self.gives_bool and dtype.kind in "iu" and not all(map(_fits(dtype), operands)):
            dtype = dtypes.INT64
        if not self.wraps and not self.gives_bool:
            operands = tuple(ops.ranges.fitting(x, dtype) for x in operands)
        # A scalar meets half precision unrounded, as in PyTorch, unless it is compared.
        wide = dtype if self.gives_bool else compute_dtype(dtype)
        scalars = [is_number(x) or (not x.shape and x.dtype != dtype) for x in operands]
        cast = [convert(x, wide if s else dtype) for x, s in zip(operands, scalars, strict=True)]
        result = apply(Elementwise(self, BOOL if self.gives_bool else dtype), *cast)
        result.weak = weak
        return result

    def __repr__(self) -> str:
        return self.name


def _fits(dtype: DType) -> Callable[[Operand], bool]:
    limits = np.iinfo(dtype)
    return lambda x: (
        limits.min <= x <= limits.max if is_number(x) else x.dtype.itemsize <= dtype.itemsize
    )


@dataclass(frozen=True)
class Elementwise(Broadcasting):
    function: Function = field(repr=False)
    dtype: DType = field(repr=False)

    @property
    def name(self) -> str:
        return self.function.name

    @property
    def exact(self) -> bool:
        return self.function.exact or self.function.gives_bool

    @property
    def cost(self) -> int:
        return self.function.cost

    @property
    def template(self) -> str:
        return self.function.cuda

    @property
    def is_addition(self) -> bool:
        return self.function.numpy is np.add

    def result_dtype(self, *inputs: Tensor) -> DType:
        return self.dtype

    def linear_in(self, node: Node) -> tuple[int, ...]:
        return self.function.linear(node) if self.function.linear and self.dtype != BOOL else ()

    def in_float32(self) -> Op:
        return replace(self, dtype=FLOAT32)

    def numpy(self, *arrays: np.ndarray) -> Any:
        return self.function.numpy(*arrays)

    def element(self, reader: Reader, node: Node, index: Sequence[Index]) -> Any:
        return reader.compute(self.function.cuda, self.dtype, *self.operands(reader, node, index))

    def gradient(self, cotangents: Sequence[Any], inputs: Any, outputs: Any) -> Sequence[Any]:
        if self.function.gradient is None:
            return [None] * len(inputs)
        result = self.function.gradient(cotangents[0], outputs[0], *inputs)
        return result if isinstance(result, tuple) else [result]


def scaled_operand(*positions: int) -> Callable[[Node], tuple[int, ...]]:
    """Linearity in one of two operands, if the other is a constant that can make no NaN."""

    def linear(node: Node) -> tuple[int, ...]:
        for i in positions:
            other = node.inputs[1 - i].op
            if isinstance(other, Full) and other.value and math.isfinite(other.value):
                return (i,)
        return ()

    return linear


@dataclass(frozen=True)
class Cast(Broadcasting):
    casts = keeps_order = True
    dtype: DType

    @property
    def exact(self) -> bool:
        return True

    @property
    def cost(self) -> int:
        return 0

    def result_dtype(self, *inputs: Tensor) -> DType:
        return self.dtype

    def numpy(self, *arrays: np.ndarray) -> Any:
        (x,) = arrays
        if x.dtype.kind == "f" and self.dtype.kind in "iu":
            limits = np.iinfo(self._whole)
            fits = np.abs(x) < -float(limits.min)
            x = np.where(
                fits, np.where(fits, x, 0).astype(self._whole), self._whole.type(limits.min)
            )
        return x.astype(compute_dtype(self.dtype)).astype(self.dtype)

    @property
    def _whole(self) -> DType:
        """A float is truncated to this, or else gives its lowest value, and then wraps."""
        return dtypes.INT64 if self.dtype == dtypes.INT64 else dtypes.INT32

    def element(self, reader: Reader, node: Node, index: Sequence[Index]) -> Any:
        (value,) = self.operands(reader, node, index)
        if node.inputs[0].dtype in FLOATS and self.dtype.kind in "iu":
            bits = 8 * self._whole.itemsize
            value = reader.compute(f"truncated<{bits}>({{0}})", self._whole, value)
        return reader.rounded(reader.compute("{0}", self.dtype, value), self.dtype)

    def gradient(self, cotangents: Sequence[Any], inputs: Any, outputs: Any) -> Sequence[Any]:
        return cotangents


@dataclass(frozen=True)
class Identity(Broadcasting):
    """Its first operand, under a new name."""

    kind = Kind.VIEW
    keeps_order = True

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        return [(inputs[0].shape, inputs[0].dtype)]

    def linear_in(self, node: Node) -> tuple[int, ...]:
        return (0,)

    def numpy(self, *arrays: np.ndarray) -> Any:
        return arrays[0]

    def element(self, reader: Reader, node: Node, index: Sequence[Index]) -> Any:
        return reader.read(node.inputs[0], index)

    def gradient(self, cotangents: Sequence[Any], inputs: Any, outputs: Any) -> Sequence[Any]:
        return cotangents

    def view(self, layout: Layout) -> Layout | None:
        return layout

    def unview(self, layout: Layout, shape: Shape) -> Layout | None:
        return layout


@dataclass(frozen=True)
class Copy(Identity):
    """Its operand, in memory of its own."""

    kind = Kind.POINTWISE


@dataclass(frozen=True)
class Marker(Identity):
    """Steers differentiation, and is dropped after it.

    `rule(g)` gives the cotangents of the operands after the first, which get the gradient in
    place of the first. Without a rule the gradient passes.
    """

    rule_of_gradient: Callable[[TensorView], Sequence[Any]] | None = None

    def gradient(self, cotangents: Sequence[Any], inputs: Any, outputs: Any) -> Sequence[Any]:
        if self.rule_of_gradient is None:
            return cotangents
        return [None, *self.rule_of_gradient(cotangents[0])]


def marked(x: TensorView, marker: Op, *operands: TensorView) -> TensorView:
    result = apply(marker, x, *operands)
    result.weak, result.reduced = x.weak, x.reduced
    return result


def with_gradient(
    result: TensorView, operands: Sequence[TensorView], rule: Callable[[TensorView], Sequence[Any]]
) -> TensorView:
    """`result`, with a cheaper or steadier gradient for `operands` than its ops would give."""
    return marked(result, Marker(rule), *operands)


def stop_gradient(x: Operand) -> TensorView:
    return with_gradient(as_view(x), (), lambda g: ())


def result_type(*operands: Operand) -> DType:
    """The dtype to which PyTorch would promote these views and numbers."""
    kinds: tuple[list[DType], ...] = ([], [], [])
    for x in operands:
        if is_number(x):
            kinds[2].append(number_dtype(x))
        else:
            kinds[2 if x.weak else 0 if x.shape else 1].append(x.dtype)
    return dtypes.promote(*kinds)


def convert(x: Operand, dtype: DType) -> TensorView:
    """A view or a number as `dtype`."""
    if is_number(x):
        return constant(x, dtype)
    view: TensorView = x
    if view.dtype == dtype:
        return view
    if isinstance(view.tensor.op, Full):
        return constant(view.tensor.op.value, dtype, view.shape)
    return apply(Cast(dtype), view)


def astype(x: Operand, dtype: Any, *, copy: bool = True) -> TensorView:
    x, dtype = as_view(x), as_dtype(dtype)
    return apply(Marker(), x) if x.weak and x.dtype == dtype else convert(x, dtype)


def widened(x: Operand) -> TensorView:
    """`x` in the floating type that arithmetic on it runs in."""
    x = as_view(x)
    return astype(x, compute_dtype(float_dtype(x)))


def float_dtype(x: TensorView) -> DType:
    return x.dtype if x.dtype in FLOATS else FLOAT32


def promoted(*operands: Operand) -> list[TensorView]:
    """The operands in their common dtype."""
    operands = tuple(x if is_number(x) else as_view(x) for x in operands)
    dtype = result_type(*operands)
    return [convert(ops.ranges.fitting(x, dtype), dtype) for x in operands]
