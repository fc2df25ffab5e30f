"""What a definition knows of an axis before it runs, and which axes stretch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fuser_dist import ops
from fuser_dist.errors import ShapeError
from fuser_dist.nvfuser.values import known
from fuser_dist.ops.slicing import narrow
from fuser_dist.ops.tensor_view import TensorView


class Axis(NamedTuple):
    """A broadcast axis of a size other than 1 is expanded: its elements are all the same.

    `is_broadcast` is None if that depends on whether the size turns out to be 1.
    """

    size: int | None
    is_broadcast: bool | None = False

    def stretches(self, extent: int) -> bool:
        return extent == 1 if self.is_broadcast is None else self.is_broadcast


ONE = Axis(1, True)


def sized(size: Any) -> Axis:
    """A new axis, from a number, a scalar or None."""
    size = known(size)
    return Axis(None, None) if size is None or size < 0 else Axis(size, size == 1)


def unexpanded(axes: Sequence[Axis]) -> list[Axis]:
    """The axes of a result whose elements may differ along all of them."""
    return [sized(axis.size) if axis.is_broadcast else axis for axis in axes]


def joint_axes(operands: Sequence[Sequence[Axis]], what: str) -> list[Axis]:
    """The axes of a pointwise result. Operands align at the right."""
    result = []
    for i in range(-max(map(len, operands), default=0), 0):
        axes = [own[i] for own in operands if len(own) >= -i]
        rigid = [axis for axis in axes if axis.is_broadcast is False]
        sizes = sorted({axis.size for axis in rigid if axis.size is not None})
        if len(sizes) > 1:
            raise ShapeError(f"{what}: axis {i} has the sizes {sizes}, which do not broadcast")
        if rigid:
            result.append(Axis(sizes[0] if sizes else None))
        elif any(axis.is_broadcast is None for axis in axes):
            result.append(Axis(None, None))
        else:
            result.append(next((axis for axis in axes if axis != ONE), ONE))
    return result


def aligned(values: Sequence[Any], operands: Sequence[Sequence[Axis]], what: str) -> list[Any]:
    """Traced operands that broadcast as in NumPy: an expanded axis that must stretch is made 1."""
    result = list(values)
    for i in range(-max(map(len, operands), default=0), 0):
        extents = {k: values[k].shape[i] for k, own in enumerate(operands) if len(own) >= -i}
        rigid = {n for k, n in extents.items() if not operands[k][i].stretches(n)}
        if len(rigid) > 1:
            shapes = " and ".join(str(values[k].shape) for k in extents)
            raise ShapeError(
                f"{what}: the shapes {shapes} differ on axis {i}; "
                "only an axis defined with the size 1 stretches"
            )
        extent = rigid.pop() if rigid else next((n for n in extents.values() if n != 1), 1)
        for k, own in extents.items():
            if own not in (1, extent):
                result[k] = first_of(result[k], [i])
    return result


def first_of(x: TensorView, axes: Sequence[int]) -> TensorView:
    """`x` with only the first element of each of `axes`."""
    for axis in axes:
        x = narrow(x, axis % x.ndim, 0, 1) if x.shape[axis] else ops.sum(x, axis, x.dtype, True)
    return x
