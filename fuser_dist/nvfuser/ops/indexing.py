"""Ops that read or write at positions known only at run time."""

import math
from typing import Any

from fuser_dist import ops
from fuser_dist.errors import ShapeError
from fuser_dist.nvfuser.axes import ONE, joint_axes, unexpanded
from fuser_dist.nvfuser.inference import lying_as
from fuser_dist.nvfuser.tensor_view import TensorView, as_tensor, record
from fuser_dist.nvfuser.values import static
from fuser_dist.ops.arguments import as_axis, replaced
from fuser_dist.ops.pointwise import widened
from fuser_dist.ops.slicing import narrow


def _checked_axis(arg: TensorView, index: TensorView, dim: int, what: str) -> int:
    if as_tensor(arg, what).ndim != as_tensor(index, what).ndim:
        raise ShapeError(f"{what}: {arg} and the index {index} must have the same ndim")
    return as_axis(dim, arg.ndim, what)


def _picked(result: Any, index: Any) -> Any:
    """The axis that is looked up is not the result's, so the index may use its mesh axis."""
    return lying_as(result, result, index)


def gather(arg: TensorView, index: TensorView, dim: int) -> TensorView:
    axis = _checked_axis(arg, index, dim, "gather")

    def compute(x: Any, picks: Any) -> Any:
        for i, extent in enumerate(picks.shape):
            if i != axis and extent > x.shape[i]:
                raise ShapeError(f"gather: an index of shape {picks.shape} exceeds {x.shape}")
            x = x if i == axis else narrow(x, i, 0, extent)
        return _picked(ops.take_along_axis(x, picks, axis), picks)

    return record(compute, [arg, index], arg.type, unexpanded(index.axes), copies_mesh=False)


def take_along_axis(arg: TensorView, index: TensorView, dim: int) -> TensorView:
    axis = _checked_axis(arg, index, dim, "take_along_axis")
    axes = joint_axes([replaced(arg.axes, axis, ONE), index.axes], "take_along_axis")
    return record(
        lambda x, picks: _picked(ops.take_along_axis(x, picks, axis), picks),
        [arg, index],
        arg.type,
        unexpanded(axes),
        copies_mesh=False,
    )


def index_select(arg: TensorView, index: TensorView, dim: int) -> TensorView:
    axis = as_axis(dim, as_tensor(arg, "index_select").ndim, "index_select")
    if as_tensor(index, "index_select").ndim > 1:
        raise ShapeError(f"index_select: the index {index} must have one axis")

    def compute(x: Any, picks: Any) -> Any:
        result = ops.take(x, ops.reshape(picks, picks.size), axis)
        return _picked(result, ops.reshape(picks, replaced([1] * x.ndim, axis, picks.size)))

    return record(
        compute,
        [arg, index],
        arg.type,
        replaced(arg.axes, axis, index.axes[0] if index.ndim else ONE),
        copies_mesh=False,
    )


def select(arg: TensorView, index: Any, dim: int) -> TensorView:
    """`arg` at one position of `dim`, without that axis. A negative index counts from the end."""
    axis = as_axis(dim, as_tensor(arg, "select").ndim, "select")
    if isinstance(index, TensorView) and index.ndim:
        raise ShapeError(f"select: the index must be a scalar, got {index}")
    axes = arg.axes[:axis] + arg.axes[axis + 1 :]
    return record(
        lambda x, i: x[(slice(None),) * axis + (i,)],
        [arg, index],
        arg.type,
        axes,
        copies_mesh=False,
    )


def scatter(arg: TensorView, index: TensorView, src: Any, dim: int) -> TensorView:
    axis = _checked_axis(arg, index, dim, "scatter")
    return record(
        lambda *views: ops.scatter(views[0], views[1], views[2], axis),
        [arg, index, src],
        arg.type,
        unexpanded(arg.axes),
        copies_mesh=False,
    )


def _embedding(ids: Any, table: Any, max_norm: float | None, order: float | None) -> Any:
    rows = ops.embedding(ids, table)
    rows = lying_as(rows, ids[..., None], rows)
    if max_norm is None:
        return rows
    sizes, order = ops.abs(widened(rows)), 2 if order is None else order
    if order == math.inf:
        norm = ops.max(sizes, -1, keepdims=True)
    else:
        norm = ops.sum(sizes**order, -1, keepdims=True) ** (1 / order)
    return rows * ops.where(norm > max_norm, max_norm / (norm + 1e-7), 1)


def embedding_fwd(
    input: TensorView,
    weight: TensorView,
    padding_idx: Any = None,
    max_norm: Any = None,
    norm_type: Any = None,
    scale_grad_by_freq: Any = None,
    sparse: Any = None,
) -> TensorView:
    """`max_norm` scales the rows that are returned, and leaves `weight` alone."""
    axes = as_tensor(input, "embedding_fwd").axes + as_tensor(weight, "embedding_fwd").axes[1:]
    operands = [input, weight, *static([max_norm, norm_type], "embedding_fwd: an option")]
    return record(_embedding, operands, weight.type, axes, copies_mesh=False)
