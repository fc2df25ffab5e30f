"""Ops that make a tensor from scalars, random ones included."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fuser_dist import ops
from fuser_dist.errors import ShapeError
from fuser_dist.ir import dtypes
from fuser_dist.nvfuser.axes import sized, unexpanded
from fuser_dist.nvfuser.enums import DataType, is_floating, stored_as
from fuser_dist.nvfuser.inference import lying_as
from fuser_dist.nvfuser.tensor_view import TensorView, as_tensor, record
from fuser_dist.nvfuser.values import fusion_of, whole
from fuser_dist.ops.pointwise import convert
from fuser_dist.ops.tensor_view import as_view, is_number
from fuser_dist.ops.trace import current_trace


def full(shape: Any, fill_value: Any, dtype: DataType) -> TensorView:
    sizes, stored = whole(shape, "full: shape"), stored_as(dtype)
    return record(
        lambda extents, value: ops.full(extents, value, stored),
        [sizes, fill_value],
        dtype,
        list(map(sized, sizes)),
    )


def iota(
    length: Any, start: Any = None, step: Any = None, dtype: DataType = DataType.Int
) -> TensorView:
    wide = dtypes.compute_dtype(stored_as(dtype))

    def compute(count: int, first: Any, stride: Any) -> Any:
        steps = ops.arange(count, dtype=wide)
        steps = steps if stride is None else steps * convert(stride, wide)
        return steps if first is None else steps + convert(first, wide)

    length = whole(length, "iota: length")
    return record(compute, [length, start, step], dtype, [sized(length)])


def own_seed(operands: Sequence[Any]) -> list[Any]:
    """The seed and the offset of a random op that is given none."""
    fusion = fusion_of(operands)
    return [fusion.seed, len(fusion.values)]


def key_of(seed: Any, offset: Any) -> Any:
    """The seed of the next random op. Its numbers depend on nothing else but the position, so
    another definition draws them again from the same seed and offset."""
    current_trace().streams = itertools.count()
    seed, offset = map(_first_word, (seed, offset))
    return as_view(seed ^ (offset << 32 ^ offset >> 32))


def _first_word(x: Any) -> Any:
    """A constant stays on the host, as a NumPy integer, which wraps as a traced one does."""
    if is_number(x):
        return np.uint64(int(x) % 2**64).astype(np.int64)
    return convert(ops.reshape(x, -1)[0] if x.ndim else x, dtypes.INT64)


def _uniform(shape: Sequence[int], key: Any, low: Any, high: Any, dtype: dtypes.DType) -> Any:
    wide = dtypes.compute_dtype(dtype)
    low, high = convert(low, wide), convert(high, wide)
    result = ops.astype(
        low + (high - low) * ops.astype(ops.uniform(shape, key, dtype), wide), dtype
    )
    return ops.where(result == ops.astype(high, dtype), ops.astype(low, dtype), result)


def _normal(shape: Sequence[int], key: Any, mean: Any, std: Any, dtype: dtypes.DType) -> Any:
    wide = dtypes.compute_dtype(dtype)
    return convert(mean, wide) + convert(std, wide) * ops.normal(shape, key, wide)


def _random(
    draw: Callable[..., Any], a: Any, b: Any, shape: Any, seed: Any, offset: Any, dtype: DataType
) -> TensorView:
    if not is_floating(dtype):
        raise ShapeError(f"random numbers need a floating dtype, got {dtype}")
    if (seed is None) != (offset is None):
        raise ShapeError("rng_seed and rng_offset must be given together")
    sizes = whole(shape, "shape")
    return record(
        lambda extents, key, *limits: draw(extents, key_of(*key), *limits, stored_as(dtype)),
        [sizes, own_seed([a, b, sizes]) if seed is None else [seed, offset], a, b],
        dtype,
        list(map(sized, sizes)),
    )


def uniform(
    minval: Any,
    maxval: Any,
    shape: Any,
    *,
    rng_seed: Any = None,
    rng_offset: Any = None,
    dtype: DataType = DataType.Float,
) -> TensorView:
    return _random(_uniform, minval, maxval, shape, rng_seed, rng_offset, dtype)


def normal(
    mean: Any,
    std: Any,
    shape: Any,
    *,
    rng_seed: Any = None,
    rng_offset: Any = None,
    dtype: DataType = DataType.Float,
) -> TensorView:
    return _random(_normal, mean, std, shape, rng_seed, rng_offset, dtype)


def _like(draw: Callable[..., Any], arg: TensorView, what: str) -> TensorView:
    if not is_floating(as_tensor(arg, what).type):
        raise ShapeError(f"{what} is not defined for {arg.type}")

    def compute(x: Any, key: Sequence[Any]) -> Any:
        return lying_as(draw(x.shape, key_of(*key), x.dtype), x)

    return record(compute, [arg, own_seed([arg])], arg.type, unexpanded(arg.axes))


def rand_like(arg: TensorView, /) -> TensorView:
    return _like(ops.uniform, arg, "rand_like")


def randn_like(arg: TensorView, /) -> TensorView:
    return _like(ops.normal, arg, "randn_like")
