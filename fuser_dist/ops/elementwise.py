"""The elementwise ops, one entry each: NumPy meaning, CUDA expression and gradient."""

import builtins
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy import special

from fuser_dist.errors import ShapeError
from fuser_dist.ir.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, INT32, INT64, NARROW_FLOATS, DType
from fuser_dist.ir.index import Index
from fuser_dist.ir.nodes import Node, Reader, Tensor
from fuser_dist.ops.pointwise import (
    Broadcasting,
    Elementwise,
    Function,
    astype,
    promoted,
    scaled_operand,
)
from fuser_dist.ops.tensor_view import Operand, TensorView, apply, as_view, is_number

_smooth = partial(Function, cost=12)
_exact = partial(Function, takes="any", exact=True)
_test = partial(Function, takes="any", gives_bool=True)
_logical = partial(Function, takes="bool")
_bitwise = partial(Function, takes="bits")
_masking = partial(_bitwise, wraps=True)


def _every_operand(node: Node) -> tuple[int, ...]:
    return tuple(range(len(node.inputs)))


add: Function = Function(
    "add", np.add, "{0} + {1}", lambda g, y, a, b: (g, g), "any", linear=_every_operand, wraps=True
)
subtract: Function = Function(
    "subtract",
    np.subtract,
    "{0} - {1}",
    lambda g, y, a, b: (g, -g),
    "number",
    linear=_every_operand,
    wraps=True,
)
multiply: Function = Function(
    "multiply",
    np.multiply,
    "{0} * {1}",
    lambda g, y, a, b: (g * b, g * a),
    "any",
    linear=scaled_operand(0, 1),
    wraps=True,
)
divide: Function = Function(
    "divide",
    np.divide,
    "{0} / {1}",
    lambda g, y, a, b: (g / b, -g * y / b),
    linear=scaled_operand(0),
    cost=8,
)
negative: Function = Function(
    "negative", np.negative, "-{0}", lambda g, y, x: -g, "number", linear=_every_operand
)
positive = Function("positive", np.positive, "{0}", lambda g, y, x: g, "number")
square = Function("square", np.square, "{0} * {0}", lambda g, y, x: g * (2 * x), "number")
reciprocal = _smooth("reciprocal", np.reciprocal, "1 / {0}", lambda g, y, x: -g * y * y)
abs = Function("abs", np.abs, "magnitude({0})", lambda g, y, x: g * sign(x), "any")
sign: Function = _exact(
    "sign", np.sign, "{0} > 0 ? 1 : {0} < 0 ? -1 : {0} == 0 ? 0 : {0}", takes="number"
)
copysign = Function(
    "copysign", np.copysign, "copysign({0}, {1})", lambda g, y, a, b: (g * sign(a) * sign(y), None)
)
floor_divide = _exact(
    "floor_divide", np.floor_divide, "floor_div({0}, {1})", takes="number", cost=20
)
remainder = _exact(
    "remainder",
    np.remainder,
    "floor_mod({0}, {1})",
    lambda g, y, a, b: (g, -g * floor_divide(a, b)),
    takes="number",
    cost=20,
)

sqrt = _smooth("sqrt", np.sqrt, "sqrt({0})", lambda g, y, x: 0.5 * g / y)
rsqrt = _smooth(
    "rsqrt", lambda x: 1 / np.sqrt(x), "rsqrt({0})", lambda g, y, x: -0.5 * g * y * y * y
)
exp = _smooth("exp", np.exp, "exponential({0})", lambda g, y, x: g * y)
expm1 = _smooth("expm1", np.expm1, "expm1({0})", lambda g, y, x: g * exp(x))
log = _smooth("log", np.log, "log({0})", lambda g, y, x: g / x)
log1p = _smooth("log1p", np.log1p, "log1p({0})", lambda g, y, x: g / (1 + x))
log2 = _smooth("log2", np.log2, "log2({0})", lambda g, y, x: g / (x * math.log(2)))
log10 = _smooth("log10", np.log10, "log10({0})", lambda g, y, x: g / (x * math.log(10)))
sin = _smooth("sin", np.sin, "sin({0})", lambda g, y, x: g * cos(x), cost=20)
cos: Function = _smooth("cos", np.cos, "cos({0})", lambda g, y, x: -g * sin(x), cost=20)
tan = _smooth("tan", np.tan, "tan({0})", lambda g, y, x: g * (1 + y * y), cost=20)
asin = _smooth("asin", np.arcsin, "asin({0})", lambda g, y, x: g * rsqrt(1 - x * x))
acos = _smooth("acos", np.arccos, "acos({0})", lambda g, y, x: -g * rsqrt(1 - x * x))
atan = _smooth("atan", np.arctan, "atan({0})", lambda g, y, x: g / (1 + x * x))
sinh = _smooth("sinh", np.sinh, "sinh({0})", lambda g, y, x: g * cosh(x))
cosh: Function = _smooth("cosh", np.cosh, "cosh({0})", lambda g, y, x: g * sinh(x))
tanh = _smooth("tanh", np.tanh, "hyperbolic_tangent({0})", lambda g, y, x: g * (1 - y * y))
asinh = _smooth("asinh", np.arcsinh, "asinh({0})", lambda g, y, x: g * rsqrt(x * x + 1))
acosh = _smooth("acosh", np.arccosh, "acosh({0})", lambda g, y, x: g * rsqrt(x * x - 1))
atanh = _smooth("atanh", np.arctanh, "atanh({0})", lambda g, y, x: g / (1 - x * x))
erf = _smooth("erf", special.erf, "erf({0})", lambda g, y, x: g * exp(-x * x) * (2 / math.pi**0.5))
sigmoid = _smooth("sigmoid", special.expit, "logistic({0})", lambda g, y, x: g * y * (1 - y))
relu = Function(
    "relu",
    lambda x: np.maximum(x, np.zeros((), x.dtype)),
    "{0} < 0 ? 0 : {0}",
    lambda g, y, x: where(y <= 0, 0, g),
    "any",
)
atan2 = _smooth(
    "atan2",
    np.arctan2,
    "atan2({0}, {1})",
    lambda g, y, a, b: tuple(
        where((a == 0) & (b == 0), 0, g * x / (a * a + b * b)) for x in (b, -a)
    ),
)
hypot = _smooth(
    "hypot",
    np.hypot,
    "hypot({0}, {1})",
    lambda g, y, a, b: tuple(where(y == 0, 0, g * x / y) for x in (a, b)),
)


def _logaddexp_gradient(g: Any, y: Any, a: Any, b: Any) -> Any:
    """As that of `logsumexp`: two of `inf` share it, and two of `-inf` get none."""
    lead, g = where(isinf(a) & (a == b), 0, a - b), where(y == -math.inf, 0, g)
    return g * sigmoid(lead), g * sigmoid(-lead)


logaddexp = _smooth("logaddexp", np.logaddexp, "log_add_exp({0}, {1})", _logaddexp_gradient)


def _to_whole(name: str, numpy: Callable[..., Any], cuda: str) -> Function:
    return _exact(
        name,
        lambda x: numpy(x) if x.dtype.kind == "f" else x,
        f"is_float({{0}}) ? decltype(+{{0}})({cuda}(as_float({{0}}))) : {{0}}",
    )


ceil = _to_whole("ceil", np.ceil, "ceil")
floor = _to_whole("floor", np.floor, "floor")
trunc = _to_whole("trunc", np.trunc, "trunc")
round = _to_whole("round", np.rint, "rint")


def _to_larger(g: TensorView, a: TensorView, b: TensorView) -> tuple[TensorView, TensorView]:
    share = where(a == b, 0.5 * g, g)
    return where(a < b, 0, share), where(a > b, 0, share)


maximum = Function(
    "maximum", np.maximum, "Max::of({0}, {1})", lambda g, y, a, b: _to_larger(g, a, b), "any"
)
minimum = Function(
    "minimum", np.minimum, "Min::of({0}, {1})", lambda g, y, a, b: _to_larger(g, b, a), "any"
)

equal = _test("equal", np.equal, "{0} == {1}")
not_equal = _test("not_equal", np.not_equal, "{0} != {1}")
less = _test("less", np.less, "{0} < {1}")
less_equal = _test("less_equal", np.less_equal, "{0} <= {1}")
greater = _test("greater", np.greater, "{0} > {1}")
greater_equal = _test("greater_equal", np.greater_equal, "{0} >= {1}")
isnan = _test("isnan", np.isnan, "{0} != {0}")
isinf = _test("isinf", np.isinf, "isinf(as_float({0}))")
isfinite = _test("isfinite", np.isfinite, "isfinite(as_float({0}))")
signbit = _test("signbit", np.signbit, "signbit(as_float({0}))")

logical_and = _logical("logical_and", np.logical_and, "{0} && {1}")
logical_or = _logical("logical_or", np.logical_or, "{0} || {1}")
logical_xor = _logical("logical_xor", np.logical_xor, "{0} != {1}")
logical_not = _logical("logical_not", np.logical_not, "!{0}")
bitwise_and = _masking("bitwise_and", np.bitwise_and, "{0} & {1}")
bitwise_or = _masking("bitwise_or", np.bitwise_or, "{0} | {1}")
bitwise_xor = _masking("bitwise_xor", np.bitwise_xor, "{0} ^ {1}")
bitwise_invert = _bitwise("bitwise_invert", np.invert, "invert({0})")
bitwise_left_shift = _bitwise("bitwise_left_shift", np.left_shift, "shift_left({0}, {1})")
bitwise_right_shift = _bitwise("bitwise_right_shift", np.right_shift, "shift_right({0}, {1})")


def _numpy_power(a: np.ndarray, b: np.ndarray) -> Any:
    if a.dtype.kind == "f":
        return np.power(a, b)
    # A negative power of an integer is truncated, as in PyTorch.
    return np.where(b < 0, (np.abs(a) == 1) * np.power(a, b & 1), np.power(a, np.maximum(b, 0)))


_power: Function = Function(
    "pow",
    _numpy_power,
    "power({0}, {1})",
    lambda g, y, a, b: (
        # What is masked stays finite, or a second derivative would multiply it by 0.
        where(b == 0, 0, g * b * _power(a, where(b == 0, 0, b - 1))),
        where((a == 0) & (b >= 0), 0, g * y * log(a)),
    ),
    "number",
    cost=40,
)


def pow(x1: Operand, x2: Operand) -> TensorView:
    if is_number(x2) and x2 in (2, 3):
        x, _ = promoted(x1, x2)
        result = square(x) if x2 == 2 else square(x) * x
        result.weak = is_number(x1) or as_view(x1).weak
        return result
    return _power(x1, x2)


_where = Function(
    "where",
    np.where,
    "{0} ? {1} : {2}",
    lambda g, y, c, a, b: (None, where(c, g, 0), where(c, 0, g)),
)


def where(condition: Operand, x1: Operand, x2: Operand) -> TensorView:
    a, b = promoted(x1, x2)
    weak = [is_number(x) or (isinstance(x, TensorView) and x.weak) for x in (condition, x1, x2)]
    if weak == [False, True, True] and a.dtype in FLOATS:
        a, b = astype(a, FLOAT32), astype(b, FLOAT32)
    result = apply(Elementwise(_where, a.dtype), astype(condition, BOOL), a, b)
    result.weak = all(weak)
    return result


def _drawn_in(bound: Operand, limit: int, of_numbers: Any, of_views: Function) -> Operand:
    if isinstance(bound, TensorView) and bound.weak and bound.dtype == INT64:
        return of_views(bound, limit)
    return of_numbers(bound, limit) if type(bound) is int else bound


def clip(x: Operand, min: Operand = None, max: Operand = None) -> TensorView:
    """The gradient passes where `x` is within the bounds, ends included."""
    result = as_view(x)
    if result.dtype.kind in "iu" and result.dtype != INT64:
        limits = np.iinfo(result.dtype)  # a bound beyond these binds nothing
        min = _drawn_in(min, int(limits.min), builtins.max, maximum)
        max = _drawn_in(max, int(limits.max), builtins.min, minimum)
    if min is not None:
        result = where(less(result, min) | isnan(min), min, result)
    if max is not None:
        result = where(greater(result, max) | isnan(max), max, result)
    return result


def real(x: Operand) -> TensorView:
    return as_view(x)


conj = real


def imag(x: Operand) -> TensorView:
    return where(False, x, 0)


@dataclass(frozen=True)
class NextAfter(Broadcasting):
    """Steps in the operands' own precision, so it needs to know their dtype."""

    dtype: DType

    @property
    def exact(self) -> bool:
        return True

    def numpy(self, *arrays: np.ndarray) -> Any:
        return np.nextafter(*(array.astype(self.dtype) for array in arrays))

    def element(self, reader: Reader, node: Node, index: Sequence[Index]) -> Any:
        call = f"next_narrow<{self.dtype.name}>" if self.dtype in NARROW_FLOATS else "nextafter"
        return reader.compute(call + "({0}, {1})", self.dtype, *self.operands(reader, node, index))

    def gradient(self, cotangents: Sequence[Any], inputs: Any, outputs: Any) -> Sequence[Any]:
        return [where(inputs[0] == inputs[1], 0, cotangents[0]), None]


def nextafter(x1: Operand, x2: Operand) -> TensorView:
    a, b = promoted(x1, x2)
    if a.dtype not in FLOATS:
        raise ShapeError(f"nextafter is not defined for {a.dtype.name}")
    return apply(NextAfter(a.dtype), a, b)


@dataclass(frozen=True)
class OrderKey(Broadcasting):
    """Turns float32 or float64 into integers in the same order with NaN on top, and back.

    The maximum of NCCL and of MPI may drop a NaN, so it is taken over these keys.
    """

    def result_dtype(self, *inputs: Tensor) -> DType:
        return {FLOAT32: INT32, FLOAT64: INT64, INT32: FLOAT32, INT64: FLOAT64}[inputs[0].dtype]

    def numpy(self, *arrays: np.ndarray) -> Any:
        (x,) = arrays
        integer, floating = (np.dtype(f"{kind}{x.dtype.itemsize}") for kind in "if")
        top = np.iinfo(integer).max
        bits = np.where(x != x, top, x.view(integer)).astype(integer)
        flipped = np.where(bits < 0, bits ^ top, bits)
        return flipped if x.dtype == floating else flipped.view(floating)

    def element(self, reader: Reader, node: Node, index: Sequence[Index]) -> Any:
        call = "order_key" if node.inputs[0].dtype in FLOATS else "from_order_key"
        operands = self.operands(reader, node, index)
        return reader.compute(call + "({0})", node.outputs[0].dtype, *operands)
