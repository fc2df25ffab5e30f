"""Views and their inverses, and ops that set tensors side by side."""

from collections.abc import Sequence
from typing import Any

from fuser_dist import TensorView, ops
from fuser_dist.ops.convolution import windows
from fuser_dist.torch.aten.table import TABLE, Like, entry, own_entry


def along(x: TensorView, dim: int, key: Any) -> tuple[Any, ...]:
    """The subscript that applies `key` to one axis."""
    return (*[slice(None)] * (dim % x.ndim), key)


@entry("view.default", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze")
def _reshape(x: TensorView, *_: Any, out: Like) -> TensorView:
    return ops.reshape(x, out.shape)


@entry("expand")
def _expand(x: TensorView, size: Any, *, implicit: bool = False, out: Like) -> TensorView:
    return ops.broadcast_to(x, out.shape)


@entry("permute")
def _permute(x: TensorView, dims: Sequence[int]) -> TensorView:
    return ops.permute_dims(x, dims)


@entry("transpose.int", "t")
def _transpose(x: TensorView, first: int = 0, second: int = -1) -> TensorView:
    return ops.swapaxes(x, first, second) if x.ndim else x


@entry("slice.Tensor")
def _slice(x: TensorView, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    return x[along(x, dim, slice(start, end, step))]


@entry("select.int")
def _select(x: TensorView, dim: int, index: int) -> Any:
    return x[along(x, dim, index)]


@entry("diagonal.default")
def _diagonal(x: TensorView, offset: int = 0, dim1: int = 0, dim2: int = 1) -> TensorView:
    return ops.diagonal(x, offset, dim1, dim2)


@entry("unfold")
def _unfold(x: TensorView, dim: int, size: int, step: int) -> TensorView:
    if not x.ndim:
        return ops.reshape(x, 1)[:size]
    return ops.moveaxis(windows(x, dim % x.ndim, size, step), dim % x.ndim, -1)


@entry("slice_scatter")
def _slice_scatter(
    x: TensorView, new: TensorView, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> TensorView:
    picked = range(x.shape[dim])[start:end:step]
    if step != 1 or not picked:
        return x.at[along(x, dim, slice(start, end, step))].set(new)
    before, after = _slice(x, dim, 0, picked.start), _slice(x, dim, picked.stop)
    return ops.concat([before, ops.astype(new, x.dtype), after], dim)


@entry("select_scatter")
def _select_scatter(x: TensorView, new: TensorView, dim: int, index: int) -> TensorView:
    index %= x.shape[dim]
    return _slice_scatter(x, ops.expand_dims(new, dim), dim, index, index + 1)


@own_entry
def put_back(x: TensorView, new: TensorView, view: Any, *args: Any) -> TensorView:
    """`x`, after `new` was written to `view(x, *args)`."""
    function = TABLE[view].function
    if function is _slice:
        return _slice_scatter(x, new, *args)
    if function is _select:
        return _select_scatter(x, new, *args)
    if function is _transpose:
        return _transpose(new, *args)
    if function is _permute:
        return ops.moveaxis(new, range(new.ndim), args[0])
    if new.size == x.size and function not in (_unfold, _diagonal):
        return ops.reshape(new, x.shape)
    places = ops.reshape(ops.arange(x.size), x.shape)
    places = TABLE[view]((places, *args), {}, Like(new.shape, places.dtype), None)
    return ops.reshape(ops.reshape(x, -1).at[places].set(new), x.shape)


@entry("cat.default")
def _cat(tensors: Sequence[TensorView], dim: int = 0, *, out: Like) -> TensorView:
    parts = [ops.astype(x, out.dtype) for x in tensors if x.size]  # an empty one may be 1-D
    return ops.concat(parts, dim) if parts else ops.zeros(*out)


@entry("constant_pad_nd")
def _pad(x: TensorView, widths: Sequence[int], value: Any = 0) -> TensorView:
    pairs = [*zip(widths[::2], widths[1::2], strict=True), *[(0, 0)] * x.ndim][: x.ndim][::-1]
    x = ops.pad(x, [(max(a, 0), max(b, 0)) for a, b in pairs] or 0, value)
    kept = (slice(max(-a, 0), n + min(b, 0)) for n, (a, b) in zip(x.shape, pairs, strict=True))
    result: TensorView = x[tuple(kept)]
    return result


@entry("flip")
def _flip(x: TensorView, dims: Sequence[int]) -> TensorView:
    return ops.flip(x, dims) if x.ndim else x


@entry("roll")
def _roll(x: TensorView, shifts: Sequence[int], dims: Sequence[int] = ()) -> TensorView:
    return ops.roll(x, shifts, dims or None)


@entry("repeat")
def _repeat(x: TensorView, repeats: Sequence[int]) -> TensorView:
    return ops.tile(x, repeats)


@entry("tril")
def _tril(x: TensorView, diagonal: int = 0) -> TensorView:
    return ops.tril(x, diagonal)


@entry("triu")
def _triu(x: TensorView, diagonal: int = 0) -> TensorView:
    return ops.triu(x, diagonal)
