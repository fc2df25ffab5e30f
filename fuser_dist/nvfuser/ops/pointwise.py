"""Pointwise ops, on tensors and scalars alike, with nvFuser's promotion."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from fuser_dist import ops
from fuser_dist.errors import CallError, ShapeError
from fuser_dist.ir import dtypes
from fuser_dist.nvfuser.axes import aligned, joint_axes
from fuser_dist.nvfuser.enums import DataType, is_floating, stored_as, unsupported
from fuser_dist.nvfuser.evaluate import evaluate
from fuser_dist.nvfuser.tensor_view import TensorView, record
from fuser_dist.nvfuser.values import scalar, type_of
from fuser_dist.ops import special
from fuser_dist.ops.boundary import end_kernel
from fuser_dist.ops.pointwise import convert
from fuser_dist.ops.tensor_view import as_view, is_number

# What becomes of the promoted dtype: it is "kept", half precision is made "wide", or integers
# become "floating" as well. With "tested" the result is Bool.
Promotion = Literal["kept", "wide", "floating", "tested"]


def promoted_type(operands: Sequence[Any], what: str) -> DataType:
    types = [type_of(x, what) for x in operands]
    kinds: tuple[list[dtypes.DType], ...] = ([], [], [])
    for x, own in zip(operands, types, strict=True):
        kinds[2 if not isinstance(x, TensorView) else 0 if x.ndim else 1].append(stored_as(own))
    result = dtypes.promote(*kinds)
    if DataType.UInt64 in types and result == dtypes.INT64:
        return DataType.UInt64
    return next((own for own in types if stored_as(own) == result), DataType(result.name))


def check_signed(dtype: DataType, what: str) -> None:
    if dtype is DataType.UInt64:
        raise ShapeError(f"{what} is not supported for UInt64: cast to Int or Double first")


def converted(x: Any, source: DataType, target: DataType) -> Any:
    """A traced value or a number as a traced value of another type."""
    if source is DataType.UInt64 and is_floating(target):
        bits = convert(x, dtypes.INT64)
        high, low = (ops.astype(bits >> shift & 0xFFFFFFFF, dtypes.FLOAT64) for shift in (32, 0))
        x = high * 2.0**32 + low
    return convert(x, stored_as(target))


def pointwise(
    what: str, function: Callable[..., Any], operands: Sequence[Any], dtype: DataType
) -> Any:
    """A tensor, or a scalar if all operands are scalars."""
    axes = [x.axes if isinstance(x, TensorView) else [] for x in operands]

    def compute(*values: Any) -> Any:
        return convert(as_view(function(*aligned(values, axes, what))), stored_as(dtype))

    def compute_scalar(*values: Any) -> Any:
        if not all(map(is_number, values)):
            return compute(*values)
        return evaluate(lambda: [compute(*values)])[0].item()

    if any(isinstance(x, TensorView) for x in operands):
        return record(compute, operands, dtype, joint_axes(axes, what))
    return scalar(compute_scalar, operands, dtype)


def promoting(
    what: str, function: Callable[..., Any], promotion: Promotion, count: int
) -> Callable[..., Any]:
    def op(*operands: Any) -> Any:
        if len(operands) != count:
            raise CallError(f"{what} takes {count} operands, got {len(operands)}")
        types, dtype = [type_of(x, what) for x in operands], promoted_type(operands, what)
        if promotion == "floating" and not is_floating(dtype):
            is_tensor = any(isinstance(x, TensorView) for x in operands)
            dtype = DataType.Float if is_tensor else DataType.Double
        elif promotion in ("wide", "floating") and stored_as(dtype) in dtypes.HALVES:
            dtype = DataType.Float
        if what not in _BLIND_TO_SIGN:
            check_signed(dtype, what)

        def compute(*values: Any) -> Any:
            # A number beside a tensor stays one, so that an op can tell, say, a square.
            plain = all(map(is_number, values))
            pairs = zip(values, types, strict=True)
            return function(
                *(x if is_number(x) and not plain else converted(x, t, dtype) for x, t in pairs)
            )

        return pointwise(what, compute, operands, DataType.Bool if promotion == "tested" else dtype)

    op.__name__ = op.__qualname__ = what
    return op


def _divide(a: Any, b: Any) -> Any:
    is_float = ops.pointwise.result_type(a, b) in dtypes.FLOATS
    return ops.divide(a, b) if is_float else special.trunc_divide(a, b)


def _logical_right_shift(a: Any, b: Any) -> Any:
    a, b = ops.pointwise.promoted(a, b)
    bits = 8 * a.dtype.itemsize
    sign_bits = ops.bitwise_left_shift(ops.full((), -1, a.dtype), bits - b)
    return ops.where(b == 0, a, ops.where(b >= bits, 0, a >> b & ~sign_bits))


def _same_names(names: str) -> dict[str, Callable[..., Any]]:
    return {name: getattr(special, name, None) or getattr(ops, name) for name in names.split()}


_BLIND_TO_SIGN = frozenset(
    "add sub mul eq ne real logical_and logical_or logical_not logical_right_shift "
    "bitwise_and bitwise_or bitwise_xor bitwise_not bitwise_left_shift".split()
)
_TABLE: dict[tuple[Promotion, int], dict[str, Callable[..., Any]]] = {
    ("floating", 1): _same_names(
        "acos acosh asin asinh atan atanh cos cosh erf erfc erfcinv erfinv exp exp2 expm1 lgamma "
        "log log10 log1p log2 reciprocal rsqrt sigmoid sin sinh sqrt tan tanh"
    ),
    ("wide", 1): {"neg": ops.negative},
    ("kept", 1): _same_names("abs ceil floor imag real relu round sign silu trunc")
    | {"bitwise_not": ops.bitwise_invert, "frac": lambda x: x - ops.trunc(x)},
    ("tested", 1): _same_names("isfinite isinf isnan logical_not signbit")
    | {
        "isneginf": lambda x: ops.isinf(x) & (x < 0),
        "isposinf": lambda x: ops.isinf(x) & (x > 0),
        "isreal": lambda x: (x == x) | (x != x),
    },
    ("floating", 2): {"truediv": ops.divide, "atan2": ops.atan2},
    ("wide", 2): _same_names("add fmod remainder pow nextafter minimum maximum gcd")
    | {"sub": ops.subtract, "mul": ops.multiply, "div": _divide, "mod": special.fmod},
    ("kept", 2): _same_names(
        "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift"
    )
    | {"logical_right_shift": _logical_right_shift},
    ("tested", 2): _same_names("logical_and logical_or")
    | {"eq": ops.equal, "ne": ops.not_equal, "lt": ops.less, "le": ops.less_equal}
    | {"gt": ops.greater, "ge": ops.greater_equal},
    ("wide", 3): {
        "lerp": lambda a, b, w: ops.where(w < 0.5, a + w * (b - a), b - (1 - w) * (b - a))
    },
    ("wide", 4): {"addcmul": lambda a, b, c, scale: a + scale * b * c},
}
ELEMENTWISE = {
    name: promoting(name, function, *kind)
    for kind, functions in _TABLE.items()
    for name, function in functions.items()
}


def complex(real: Any, imag: Any, /) -> Any:
    raise unsupported("complex")


def cast(arg: Any, dtype: DataType) -> Any:
    source = type_of(arg, "cast")
    stored_as(dtype)
    return pointwise("cast", lambda x: converted(x, source, dtype), [arg], dtype)


def set(x: Any) -> Any:
    return cast(x, type_of(x, "set"))


def segment_set(x: Any) -> Any:
    return (
        pointwise("segment_set", end_kernel, [x], x.type) if isinstance(x, TensorView) else set(x)
    )


def where(condition: Any, a: Any, b: Any, /) -> Any:
    dtype, types = promoted_type([a, b], "where"), [type_of(x, "where") for x in (condition, a, b)]

    def compute(chosen: Any, *branches: Any) -> Any:
        yes, no = (converted(x, own, dtype) for x, own in zip(branches, types[1:], strict=True))
        return ops.where(chosen, yes, no)

    return pointwise("where", compute, [condition, a, b], dtype)


def _with_limits(what: str, function: Callable[..., Any], x: Any, *limits: Any) -> Any:
    """An op that keeps the dtype of `x`. A limit may be None."""
    dtype = type_of(x, what)
    check_signed(dtype, what)

    def compute(*values: Any) -> Any:
        return function(*(v if v is None else convert(v, stored_as(dtype)) for v in values))

    return pointwise(what, compute, [x, *limits], dtype)


def clamp(x: Any, lo: Any = None, hi: Any = None, /) -> Any:
    return _with_limits("clamp", ops.clip, x, lo, hi)


def threshold(x: Any, limit: Any, value: Any, /) -> Any:
    return _with_limits("threshold", lambda x, t, v: ops.where(x <= t, v, x), x, limit, value)
