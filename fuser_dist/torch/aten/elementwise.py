"""Elementwise ops, and ops that make a tensor from nothing."""

import math
from collections.abc import Callable
from typing import Any

from fuser_dist import TensorView, ops
from fuser_dist.ir.dtypes import BOOL, FLOAT64, FLOATS
from fuser_dist.ops import special
from fuser_dist.ops.pointwise import widened
from fuser_dist.torch.aten.table import Lacking, Like, entry

_SAME_NAME = """
    abs acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_or
    bitwise_right_shift bitwise_xor ceil copysign cos cosh erf exp expm1 floor floor_divide hypot
    isinf isnan log log10 log1p log2 logaddexp logical_and logical_not logical_or logical_xor
    maximum minimum nextafter reciprocal relu remainder rsqrt sigmoid signbit silu sin sinh sqrt tan
    tanh trunc
"""
_OTHER_NAME: dict[str, Callable[..., TensorView]] = {
    "__lshift__": ops.bitwise_left_shift,
    "__rshift__": ops.bitwise_right_shift,
    "bitwise_not": ops.bitwise_invert,
    "eq": ops.equal,
    "erfc": special.erfc,
    "erfinv": special.erfinv,
    "exp2": special.exp2,
    "fmod": special.fmod,
    "gcd": special.gcd,
    "ge": ops.greater_equal,
    "gt": ops.greater,
    "le": ops.less_equal,
    "lt": ops.less,
    "mul": ops.multiply,
    "ne": ops.not_equal,
    "neg": ops.negative,
    "round.default": ops.round,
    "where.self": ops.where,
}


def _floating(x: Any, out: Like) -> Any:
    """An integer tensor in the result's floating type, which need not be our float32."""
    is_whole = isinstance(x, TensorView) and x.dtype not in FLOATS
    return ops.astype(x, out.dtype) if is_whole and out.dtype == FLOAT64 else x


def _enter(name: str, op: Callable[..., TensorView]) -> None:
    entry(name)(lambda *operands, out: op(*(_floating(x, out) for x in operands)))


for _name in _SAME_NAME.split():
    _enter(_name, getattr(ops, _name))
for _name, _op in _OTHER_NAME.items():
    _enter(_name, _op)


def _scaled(x: Any, alpha: Any) -> Any:
    return x if alpha == 1 else x * alpha


@entry("add")
def _add(a: Any, b: Any, alpha: Any = 1, *, out: Like) -> TensorView:
    return ops.add(_floating(a, out), _scaled(b, alpha))


@entry("sub")
def _sub(a: Any, b: Any, alpha: Any = 1, *, out: Like) -> TensorView:
    return ops.subtract(_floating(a, out), _scaled(b, alpha))


@entry("rsub")
def _rsub(a: Any, b: Any, alpha: Any = 1, *, out: Like) -> TensorView:
    return _sub(b, _floating(a, out), alpha, out=out)


@entry("div")
def _div(a: Any, b: Any, *, rounding_mode: str = "", out: Like) -> TensorView:
    if rounding_mode == "trunc":
        return special.trunc_divide(_floating(a, out), b)
    return (ops.floor_divide if rounding_mode else ops.divide)(_floating(a, out), b)


@entry("pow")
def _pow(a: Any, b: Any, *, out: Like) -> TensorView:
    a, b = (ops.astype(x, out.dtype) if getattr(x, "ndim", 0) else x for x in (a, b))
    quick = {0.5: ops.sqrt, -0.5: ops.rsqrt, -1: ops.reciprocal}
    if out.dtype in FLOATS and not isinstance(b, TensorView) and b in quick:
        return quick[b](_floating(a, out))
    return ops.pow(_floating(a, out), b)


@entry("sign", "sgn")
def _sign(x: TensorView) -> TensorView:
    return x if x.dtype == BOOL else ops.where(ops.isnan(x), 0, ops.sign(x))


@entry("clamp", "clamp_min")
def _clamp(x: TensorView, min: Any = None, max: Any = None, *, out: Like) -> TensorView:
    bounds = (ops.astype(n, out.dtype) if isinstance(n, TensorView) else n for n in (min, max))
    return ops.clip(ops.astype(x, out.dtype), *bounds)


@entry("clamp_max")
def _clamp_max(x: TensorView, max: Any, *, out: Like) -> TensorView:
    return _clamp(x, None, max, out=out)


@entry("masked_fill")
def _masked_fill(x: TensorView, mask: TensorView, value: Any) -> TensorView:
    return ops.where(mask, ops.astype(value, x.dtype), x)


@entry("gelu")
def _gelu(x: TensorView, *, approximate: str = "none") -> TensorView:
    return ops.gelu(x, approximate)


# PyTorch's decompositions of the next few have the right values, but not the right gradients: they
# overflow in the branch that is not taken, or differ at a bound.
@entry("hardtanh")
def _hardtanh(x: TensorView, min_val: Any = -1, max_val: Any = 1) -> TensorView:
    return ops.where(x <= min_val, min_val, ops.where(x >= max_val, max_val, x))


@entry("softplus")
def _softplus(x: TensorView, beta: float = 1, threshold: float = 20) -> TensorView:
    x = widened(x)
    return ops.where(x * beta > threshold, x, ops.logaddexp(x * beta, 0) / beta)


@entry("mish")
def _mish(x: TensorView) -> TensorView:
    return widened(x) * ops.tanh(_softplus(x))


@entry("log_sigmoid.default")
def _log_sigmoid(x: TensorView) -> TensorView:
    return -ops.logaddexp(-widened(x), 0)


@entry("elu")
def _elu(x: TensorView, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> TensorView:
    x = widened(x)
    return scale * ops.where(x > 0, x, alpha * ops.expm1(ops.where(x > 0, 0, x) * input_scale))


@entry("celu")
def _celu(x: TensorView, alpha: float = 1) -> TensorView:
    return _elu(x, alpha, 1, 1 / alpha)


@entry("clone", "_to_copy", "alias", "lift_fresh_copy")
def _same(x: TensorView) -> TensorView:
    return x


@entry("detach")
def _detach(x: TensorView) -> TensorView:
    return ops.stop_gradient(x)


@entry("copy.default", "fill")
def _copy(x: TensorView, source: Any, non_blocking: bool = False, *, out: Like) -> TensorView:
    return ops.broadcast_to(ops.astype(source, out.dtype), out.shape)


@entry("zeros", "zeros_like", "new_zeros", "zero", "empty", "empty_like", "new_empty")
@entry("empty_strided", "new_empty_strided", "empty_permuted")
def _zeros(*_: Any, out: Like) -> TensorView:
    return ops.zeros(*out)


@entry("ones", "ones_like", "new_ones")
def _ones(*_: Any, out: Like) -> TensorView:
    return ops.ones(*out)


@entry("full", "full_like", "new_full", "scalar_tensor")
def _full(*arguments: Any, out: Like) -> TensorView:
    return ops.full(out.shape, arguments[-1], out.dtype)


@entry("arange")
def _arange(*ends: Any, out: Like) -> TensorView:
    start, _, step = (0, *ends, 1) if len(ends) == 1 else (*ends, 1)[:3]
    if out.dtype not in FLOATS:
        start, step = int(start), int(step)
    if isinstance(start, int) and isinstance(step, int):
        return ops.arange(start, start + out.shape[0] * step, step)
    return ops.arange(out.shape[0], dtype=FLOAT64) * step + start


@entry("rand", "rand_like.default")
def _rand(_: Any, *, out: Like, seed: TensorView) -> TensorView:
    return ops.uniform(out.shape, seed, out.dtype)


@entry("randn", "randn_like.default")
def _randn(_: Any, *, out: Like, seed: TensorView) -> TensorView:
    return ops.normal(out.shape, seed, out.dtype)


@entry("uniform.default")
def _uniform(x: Any, low: float = 0, high: float = 1, *, out: Like, seed: TensorView) -> TensorView:
    return _rand(x, out=out, seed=seed) * (high - low) + low


@entry("normal_functional.default")
def _normal(x: Any, mean: float = 0, std: float = 1, *, out: Like, seed: TensorView) -> TensorView:
    return _randn(x, out=out, seed=seed) * std + mean


@entry("bernoulli")
def _bernoulli(x: TensorView, p: Any = None, *, out: Like, seed: TensorView) -> TensorView:
    return ops.uniform(out.shape, seed) < (x if p is None else p)


@entry("randint.default", "randint.low")
def _randint(*arguments: Any, out: Like, seed: TensorView) -> TensorView:
    low, high = (0, *arguments[:-1])[-2:]
    if math.log2(high - low) > 32:  # a draw has 48 bits, of which the rest keep it even
        raise Lacking("so wide a range")
    return ops.floor(ops.uniform(out.shape, seed, FLOAT64) * (high - low)).astype(out.dtype) + low
