"""Brute-force checks of what users declare: a custom op's rule, and a custom gradient."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fuser_dist import ops
from fuser_dist.collectives.communicator import by_itself
from fuser_dist.errors import FuserError, TraceError, public
from fuser_dist.frontend.differentiate import grad
from fuser_dist.frontend.jit import Jitted
from fuser_dist.frontend.session import current_session
from fuser_dist.ir import trees
from fuser_dist.ir.dtypes import FLOATS, compute_dtype
from fuser_dist.ops.custom import CustomOp
from fuser_dist.runtime.foreign import on_host

_TOLERANCES = {8: 1e-9, 4: 1e-4, 2: 2e-2, 1: 0.2}  # by the bytes of a floating type
_STEP = 1e-6  # of the finite differences


class CheckFailed(FuserError, AssertionError):
    pass


def _error(got: np.ndarray, wanted: np.ndarray) -> float:
    """The norm of the difference over that of `wanted`. Equal infinities and NaNs are no error."""
    got, wanted = np.asarray(got, np.float64), np.asarray(wanted, np.float64)
    finite = np.isfinite(wanted)
    if not np.array_equal(got[~finite], wanted[~finite], equal_nan=True):
        return np.inf
    difference = float(np.linalg.norm(got[finite] - wanted[finite]))
    return difference and difference / max(float(np.linalg.norm(wanted[finite])), 1e-300)


@public
def check_rule(op: CustomOp, *arrays: Any) -> None:
    """Raises unless a `custom_op` gives the same on parts of these operands as on all of them.

    Each letter that may be cut is cut into halves, into thirds, after its first position, and
    into alternate positions. On a GPU, `cuda` must also agree with `numpy` on all those parts.
    """
    if not isinstance(op, CustomOp):
        raise TraceError(f"check_rule takes a result of custom_op, got {op!r}")
    operands = [on_host(array, "an operand") for array in arrays]
    extents = op.extents([x.shape for x in operands])
    dtype = operands[0].dtype if op.dtype is None else op.dtype
    tolerance = max(
        (
            _TOLERANCES[own.itemsize]
            for own in (dtype, *(x.dtype for x in operands))
            if own in FLOATS
        ),
        default=0.0,
    )
    jitted = Jitted(lambda *parts: op(*parts))

    def run(parts: list[np.ndarray]) -> np.ndarray:
        result = op.on_host(*(x.astype(compute_dtype(x.dtype)) for x in parts))
        if op.cuda and current_session().backend.target.backend == "cuda":
            if not (error := _error(jitted(*parts).gather(), result)) <= tolerance:
                shapes = [x.shape for x in parts]
                raise CheckFailed(f"{op}: cuda and numpy differ by {error:.2g} on {shapes}")
        return result

    with by_itself():
        wanted = run(operands)
        for letter in (own for own in op.letters if own not in op.whole):
            everything = np.arange(extents[letter])
            if len(everything) < 2:
                raise CheckFailed(f"{op}: give {letter!r} an extent of 2 or more, to cut it")
            alternate, single = [everything[::2], everything[1::2]], np.split(everything, [1])
            for deal in (*(np.array_split(everything, n) for n in (2, 3)), single, alternate):
                got = _in_parts(op, letter, [own for own in deal if len(own)], operands, run)
                if not (error := _error(got, wanted)) <= tolerance:
                    joined = "side by side" if letter in op.result else "summed"
                    raise CheckFailed(
                        f"{op}: with {letter!r} cut into {len(deal)} parts, the results {joined} "
                        f"are off by {error:.2g}; if it needs all of that axis, name it in whole"
                    )


def _in_parts(
    op: CustomOp,
    letter: str,
    deal: list[np.ndarray],
    operands: list[np.ndarray],
    run: Callable[[list[np.ndarray]], np.ndarray],
) -> np.ndarray:
    pairs = list(zip(operands, op.operands, strict=True))
    results = [
        run([x.take(part, own.index(letter)) if letter in own else x for x, own in pairs])
        for part in deal
    ]
    if letter not in op.result:
        return np.asarray(np.sum(results, 0))
    axis = op.result.index(letter)
    return np.concatenate(results, axis).take(np.argsort(np.concatenate(deal)), axis)


@public
def check_gradient(f: Callable[..., Any], *arrays: Any, tolerance: float = 1e-5) -> None:
    """Raises unless the gradient of `f` matches finite differences, for each element of each
    floating array. They are taken in float64, for a random cotangent. Keep the arrays small."""
    given = [on_host(array, "an argument") for array in arrays]
    args = [x.astype(np.float64) if x.dtype in FLOATS else x for x in given]

    def scalar(*own: Any) -> Any:
        rng, results = np.random.default_rng(0), trees.leaves(f(*own))
        floats = (x for x in results if getattr(x, "dtype", None) in FLOATS)
        return sum(ops.sum(x * rng.normal(size=x.shape)) for x in floats)

    with by_itself():
        value = Jitted(scalar)
        for i, x in ((i, x) for i, x in enumerate(args) if x.dtype in FLOATS):
            wanted = np.empty_like(x)
            for at in np.ndindex(x.shape):
                step = np.zeros_like(x)
                step[at] = _STEP * max(abs(float(x[at])), 1)
                up, down = (
                    value(*args[:i], y, *args[i + 1 :]).item() for y in (x + step, x - step)
                )
                wanted[at] = (up - down) / (2 * step[at])
            if not (error := _error(grad(scalar, i)(*args).gather(), wanted)) <= tolerance:
                raise CheckFailed(f"the gradient of argument {i} is off by {error:.2g}")
