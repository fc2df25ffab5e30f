"""Random numbers: Philox 4x32-10, keyed by the seed, the op's stream and the global position."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from fuser_dist.errors import ShapeError
from fuser_dist.ir.dtypes import (
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT32,
    INT64,
    NARROW_FLOATS,
    DType,
    as_dtype,
)
from fuser_dist.ir.index import Index
from fuser_dist.ir.nodes import Node, Reader, Tensor
from fuser_dist.mesh.device_mesh import DeviceMesh
from fuser_dist.mesh.spec import SpecLike
from fuser_dist.ops.arguments import as_shape, shown
from fuser_dist.ops.creation import constant, flat_positions, placed
from fuser_dist.ops.elementwise import cos, log, round, sqrt, where
from fuser_dist.ops.pointwise import Broadcasting, astype
from fuser_dist.ops.ranges import within
from fuser_dist.ops.tensor_view import Operand, TensorView, apply, as_view
from fuser_dist.ops.trace import current_trace

DROPOUT_BITS = 16  # so one Philox call serves the eight half-precision elements of a vector
_WORD = 0xFFFFFFFF
_SCRAMBLE = 0x9E3779B97F  # keeps a microbatch's key away from the seeds of neighbouring steps


def philox(counter: np.ndarray, stream: int, seed: int) -> np.ndarray:
    """The four 32-bit words of each 64-bit counter, along a new last axis."""
    counter = counter.astype(np.uint64)
    words = [counter & _WORD, counter >> 32, np.full_like(counter, stream), np.zeros_like(counter)]
    keys = [seed & _WORD, seed >> 32 & _WORD]
    for _ in range(10):
        a, b = words[0] * np.uint64(0xD2511F53), words[2] * np.uint64(0xCD9E8D57)
        words = [b >> 32 ^ words[1] ^ keys[0], b & _WORD, a >> 32 ^ words[3] ^ keys[1], a & _WORD]
        keys = [keys[0] + 0x9E3779B9 & _WORD, keys[1] + 0xBB67AE85 & _WORD]
    return np.stack(words, axis=-1).astype(np.uint32)


def numpy_bits(bits: int, seed: Any, stream: Any, position: np.ndarray) -> np.ndarray:
    per_call = 8 if bits == 16 else 4
    counters, which = np.unique(position // per_call, return_inverse=True)
    words = philox(counters, int(stream), int(seed))
    draws = words.view(np.uint16) if bits == 16 else words >> 8
    return np.asarray(draws[which.reshape(position.shape), position % per_call], np.int32)


@dataclass(frozen=True)
class RandomBits(Broadcasting):
    """16 or 24 random bits for each position. Its operands are seed, stream and positions."""

    bits: int

    @property
    def cost(self) -> int:
        return 10

    def result_dtype(self, *inputs: Tensor) -> DType:
        return INT32

    def numpy(self, *arrays: np.ndarray) -> Any:
        return numpy_bits(self.bits, *arrays)

    def element(self, reader: Reader, node: Node, index: Sequence[Index]) -> Any:
        return reader.random(self.bits, *self.operands(reader, node, index))


def as_seed(seed: Operand, what: str) -> TensorView:
    view = None if seed is None else as_view(seed)
    if view is None or view.shape or view.dtype.kind not in "iu":
        raise ShapeError(f"{what}: seed must be one integer, got {seed!r}")
    microbatch = current_trace().microbatch
    view = astype(view, INT64)
    return view if microbatch is None else view ^ microbatch * _SCRAMBLE


def new_stream() -> TensorView:
    return constant(next(current_trace().streams), INT64)


def drop(
    x: TensorView, p: Operand, seed: TensorView, stream: TensorView, position: TensorView
) -> TensorView:
    """Dropout by the random numbers at `position`."""
    if isinstance(p, TensorView):
        threshold, scale = (
            astype(round(p * 2**DROPOUT_BITS), INT32),
            (p < 1) / (1 - where(p < 1, p, 0)),
        )
        scale.weak = True
        keep = apply(RandomBits(DROPOUT_BITS), seed, stream, position) >= threshold
        return where(keep, x * scale, 0)
    keep = apply(RandomBits(DROPOUT_BITS), seed, stream, position) >= drop_threshold(p)
    return where(keep, x * drop_scale(p), 0)


def drop_threshold(p: float) -> int:
    return int(np.rint(p * 2**DROPOUT_BITS))


def drop_scale(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0


def as_probability(p: Operand, what: str) -> TensorView | float:
    if isinstance(p, TensorView):
        checked: TensorView = within(as_view(p), 0, 1, what)
        return checked
    if not isinstance(p, int | float | np.number) or not 0 <= p <= 1:
        raise ShapeError(f"{what} must lie between 0 and 1, got {shown(p)}")
    return float(p)


def dropout(x: Operand, p: Operand, seed: Operand) -> TensorView:
    x, p, stream = as_view(x), as_probability(p, "dropout: p"), new_stream()
    if isinstance(p, float) and p == 0:
        return as_view(x)
    return drop(x, p, as_seed(seed, "dropout"), stream, flat_positions(x.shape))


def _fraction(shape: Any, seed: Operand, dtype: DType, what: str) -> TensorView:
    """Uniform in [0, 1), with no more bits than `dtype` holds, so that none rounds to 1."""
    if dtype not in FLOATS:
        raise ShapeError(f"{what}: dtype must be a floating type, got {dtype.name}")
    digits = min(ml_dtypes.finfo(dtype).nmant + 1, 48)  # type: ignore[no-untyped-call]
    key, position = as_seed(seed, what), flat_positions(as_shape(shape))
    bits = apply(RandomBits(24), key, new_stream(), position)
    if dtype == FLOAT64:
        bits = astype(bits, INT64) << 24 | apply(RandomBits(24), key, new_stream(), position)
    elif dtype != FLOAT32:
        bits = bits >> 24 - digits
    return astype(bits, dtype) * 2.0**-digits


def uniform(
    shape: Any,
    seed: Operand,
    dtype: Any = FLOAT32,
    *,
    mesh: DeviceMesh | None = None,
    spec: SpecLike = None,
) -> TensorView:
    return placed(_fraction(shape, seed, as_dtype(dtype), "uniform"), mesh, spec)


def normal(
    shape: Any,
    seed: Operand,
    dtype: Any = FLOAT32,
    *,
    mesh: DeviceMesh | None = None,
    spec: SpecLike = None,
) -> TensorView:
    dtype = as_dtype(dtype)
    wide = FLOAT32 if dtype in NARROW_FLOATS else dtype
    radius, angle = (_fraction(shape, seed, wide, "normal") for _ in range(2))
    return placed(astype(sqrt(-2 * log(1 - radius)) * cos(2 * math.pi * angle), dtype), mesh, spec)
