"""Strided layouts of local tensors in memory."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fuser_dist.ir.factors import Shape

VECTOR_BYTES = 16  # A buffer starts on such a boundary, and libraries count on that.


class Layout(NamedTuple):
    """Element `i` lies at `offset + sum(i * strides)`, all counted in elements."""

    shape: Shape
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def dense(shape: Shape, order: Sequence[int] | None = None) -> "Layout":
        """Without gaps, the axes in `order` from slowest to fastest."""
        strides, step = [0] * len(shape), 1
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis] = step
            step *= max(shape[axis], 1)
        return Layout(shape, tuple(strides))

    def boundary(self, itemsize: int) -> int:
        """In bytes, up to a vector's, on which every run of neighbouring elements starts."""
        steps = (s for n, s in zip(self.shape, self.strides, strict=True) if n > 1 and s != 1)
        return math.gcd(VECTOR_BYTES, *(step * itemsize for step in (*steps, self.offset)))

    @property
    def contiguous_axis(self) -> int | None:
        axes = enumerate(zip(self.shape, self.strides, strict=True))
        return next((i for i, (extent, step) in axes if abs(step) == 1 and extent > 1), None)

    @property
    def is_dense(self) -> bool:
        """Row-major without gaps."""
        return self.walks_like(Layout.dense(self.shape))

    def walks_like(self, other: "Layout") -> bool:
        """Whether both have the same strides, where a stride is ever used."""
        steps = zip(self.shape, self.strides, other.strides, strict=True)
        return 0 in self.shape or all(n == 1 or a == b for n, a, b in steps)

    @property
    def span(self) -> tuple[int, int]:
        """The lowest element offset and one past the highest."""
        if 0 in self.shape:
            return self.offset, self.offset
        reach = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        low, high = sum(r for r in reach if r < 0), sum(r for r in reach if r > 0)
        return self.offset + low, self.offset + high + 1

    def permute(self, order: Sequence[int]) -> "Layout":
        shape, strides = (tuple(values[i] for i in order) for values in (self.shape, self.strides))
        return Layout(shape, strides, self.offset)

    def narrow(self, axis: int, start: int, extent: int, step: int = 1) -> "Layout":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = extent, strides[axis] * step
        return Layout(tuple(shape), tuple(strides), self.offset + start * self.strides[axis])

    def reshape(self, shape: Shape) -> "Layout | None":
        """The same elements in the same order with another shape, if strides can say that."""
        if math.prod(shape) <= 1:
            return Layout.dense(shape)._replace(offset=self.offset)
        runs: list[list[int]] = []  # [extent, stride] of each evenly spaced stretch
        for extent, stride in zip(self.shape, self.strides, strict=True):
            if extent > 1 and runs and runs[-1][1] == extent * stride:
                runs[-1] = [runs[-1][0] * extent, stride]
            elif extent > 1:
                runs.append([extent, stride])
        strides = []
        for extent in reversed(shape):
            if extent > 1 and runs[-1][0] == 1:
                runs.pop()
            if runs[-1][0] % extent:
                return None
            strides.append(runs[-1][1])
            runs[-1] = [runs[-1][0] // extent, runs[-1][1] * extent]
        return Layout(shape, tuple(reversed(strides)), self.offset)
