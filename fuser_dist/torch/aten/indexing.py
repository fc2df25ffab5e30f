"""Ops that read or write at positions known only at run time."""

from collections.abc import Sequence
from typing import Any

from fuser_dist import TensorView, ops
from fuser_dist.ir.dtypes import BOOL, UINT8
from fuser_dist.torch.aten.shapes import along
from fuser_dist.torch.aten.table import Lacking, Like, entry, with_gradient_of


def _key(indices: Sequence[TensorView | None]) -> tuple[Any, ...]:
    return tuple(
        slice(None) if i is None else ops.astype(i, BOOL) if i.dtype == UINT8 else i
        for i in indices
    )


def _with_an_axis(x: Any) -> Any:
    """PyTorch takes a 0-d tensor for one of a single element."""
    return ops.reshape(x, 1) if isinstance(x, TensorView) and not x.ndim else x


@entry("index.Tensor", "_unsafe_index.Tensor")
def _index(x: TensorView, indices: Sequence[TensorView | None]) -> Any:
    return x[_key(indices)]


@entry("index_put.default", "_unsafe_index_put.default")
def _index_put(
    x: TensorView, indices: Sequence[TensorView | None], values: TensorView, add: bool = False
) -> TensorView:
    key, values = _key(indices), ops.reshape(values, ()) if values.size == 1 else values
    if add:
        return x.at[key].add(values)
    # Of equal indices one wins, but PyTorch gives each of them the gradient.
    return with_gradient_of(x.at[key].set(values), x.at[key].set(0).at[key].add(values))


@entry("index_select.default")
def _index_select(x: TensorView, dim: int, index: TensorView, *, out: Like) -> TensorView:
    return ops.reshape(ops.take(_with_an_axis(x), _with_an_axis(index), dim), out.shape)


@entry("gather.default")
def _gather(
    x: TensorView, dim: int, index: TensorView, *, sparse_grad: bool = False, out: Like
) -> TensorView:
    if not index.size:
        return ops.zeros(*out)
    x, index = _with_an_axis(x), _with_an_axis(index)
    reached = [slice(None if i == dim % x.ndim else n) for i, n in enumerate(index.shape)]
    return ops.reshape(ops.take_along_axis(x[tuple(reached)], index, dim), out.shape)


def _scattered(op: Any, x: TensorView, dim: int, index: TensorView, source: Any) -> TensorView:
    if not index.size:
        return x
    return ops.reshape(op(*map(_with_an_axis, (x, index, source)), dim), x.shape)


@entry("scatter.src", "scatter.value")
def _scatter(x: TensorView, dim: int, index: TensorView, source: Any) -> TensorView:
    linear = _scatter_add(_scattered(ops.scatter, x, dim, index, 0), dim, index, source)
    return with_gradient_of(_scattered(ops.scatter, x, dim, index, source), linear)


@entry("scatter_add.default")
def _scatter_add(x: TensorView, dim: int, index: TensorView, source: TensorView) -> TensorView:
    return _scattered(ops.scatter_add, x, dim, index, source)


@entry("scatter_reduce.two")
def _scatter_reduce(
    x: TensorView, dim: int, index: TensorView, source: Any, how: str, *, include_self: bool = True
) -> TensorView:
    if how not in ("sum", "mean"):
        raise Lacking(f"reduce={how!r}")
    hits = _scatter_add(ops.zeros(x.shape, index.dtype), dim, index, ops.ones_like(index))
    total = _scatter_add(x if include_self else ops.where(hits > 0, 0, x), dim, index, source)
    if how == "sum":
        return total
    count = ops.maximum(hits + int(include_self), 1)
    return total // count if x.dtype.kind in "iu" else total / count


@entry("masked_scatter")
def _masked_scatter(x: TensorView, mask: TensorView, source: TensorView, *, out: Like) -> Any:
    flat = ops.reshape(ops.broadcast_to(mask, out.shape), -1)
    picks = ops.where(flat, ops.cumulative_sum(flat) - 1, 0)
    taken = ops.reshape(ops.take(source, picks), out.shape) if source.size else x
    return ops.where(mask, taken, ops.broadcast_to(x, out.shape))


@entry("embedding")
def _embedding(
    table: TensorView,
    ids: TensorView,
    padding: int = -1,
    scaled: bool = False,
    sparse: bool = False,
) -> TensorView:
    if scaled or sparse:
        raise Lacking("scale_grad_by_freq and sparse gradients")
    rows = ops.embedding(ids, table)
    if padding < 0:
        return rows
    is_padding = ops.expand_dims(ids == padding, -1)
    return ops.pointwise.with_gradient(rows, [rows], lambda g: [ops.where(is_padding, 0, g)])


@entry("searchsorted.Tensor", "searchsorted.Scalar")
def _searchsorted(
    line: TensorView, values: Any, *, out_int32: bool = False, right: bool = False, side: str = ""
) -> TensorView:
    return ops.searchsorted(line, values, side=side or ("right" if right else "left"))


@entry("bucketize")
def _bucketize(values: Any, line: TensorView, **options: Any) -> TensorView:
    return _searchsorted(line, values, **options)


@entry("sort.default", "sort.stable")
def _sort(x: TensorView, dim: int = -1, descending: bool = False, *, stable: bool = True) -> Any:
    both = (op(_with_an_axis(x), dim, descending) for op in (ops.sort, ops.argsort))
    return [ops.reshape(result, x.shape) for result in both]


@entry("topk")
def _topk(x: TensorView, k: int, dim: int = -1, largest: bool = True, ordered: bool = True) -> Any:
    if largest and x.ndim:
        return ops.topk(x, k, dim)
    return [part[along(x, dim, slice(k))] if x.ndim else part for part in _sort(x, dim)]
