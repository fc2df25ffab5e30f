"""Special functions and C's integer arithmetic, which the array API standard leaves out."""

import math
from typing import NoReturn

import numpy as np
from scipy import special

from fuser_dist.errors import TraceError
from fuser_dist.ir.dtypes import FLOATS
from fuser_dist.ops.elementwise import abs, copysign, exp, floor_divide, remainder, trunc, where
from fuser_dist.ops.pointwise import Function, promoted
from fuser_dist.ops.tensor_view import Operand, TensorView

_SLOPE = 2 / math.sqrt(math.pi)  # of erf at zero


def _no_gradient(*_: TensorView) -> NoReturn:
    raise TraceError("lgamma has no gradient")


exp2 = Function("exp2", np.exp2, "exp2({0})", lambda g, y, x: g * y * math.log(2), cost=12)
erfc = Function(
    "erfc", special.erfc, "erfc({0})", lambda g, y, x: g * exp(-x * x) * -_SLOPE, cost=30
)
erfinv = Function(
    "erfinv", special.erfinv, "erfinv({0})", lambda g, y, x: g * exp(y * y) / _SLOPE, cost=30
)
erfcinv = Function(
    "erfcinv", special.erfcinv, "erfcinv({0})", lambda g, y, x: g * exp(y * y) / -_SLOPE, cost=30
)
lgamma = Function("lgamma", special.gammaln, "lgamma({0})", _no_gradient, cost=60)
gcd = Function(
    "gcd",
    np.gcd,
    "[](long long a, long long b) {{ while (b) {{ long long r = a % b; a = b; b = r; }} "
    "return a < 0 ? -a : a; }}({0}, {1})",
    takes="bits",
    cost=200,
)


def fmod(x1: Operand, x2: Operand) -> TensorView:
    """The remainder with the sign of `x1`."""
    a, b = promoted(x1, x2)
    if a.dtype in FLOATS:
        return copysign(remainder(abs(a), abs(b)), a)
    floored = remainder(a, b)
    return where((floored != 0) & ((a < 0) != (b < 0)), floored - b, floored)


def trunc_divide(x1: Operand, x2: Operand) -> TensorView:
    """The quotient, rounded towards zero."""
    a, b = promoted(x1, x2)
    return trunc(a / b) if a.dtype in FLOATS else floor_divide(a - fmod(a, b), b)
