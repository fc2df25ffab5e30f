"""The long tail: ATen ops in terms of other ATen ops, nearly all by PyTorch's own rules."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, decomposition_table

from fuser_dist.torch.aten.table import aten, is_composite


def _split_with_sizes(x: Any, sizes: Sequence[int], dim: int = 0) -> list[Any]:
    if sum(sizes) != x.shape[dim]:
        raise RuntimeError(f"split: the sizes {sizes} do not add up to {x.shape[dim]}")
    ends = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [aten.slice(x, dim, start, stop) for start, stop in ends]


def _as_strided(x: Any, shape: Sequence[int], strides: Sequence[int], offset: Any = None) -> Any:
    """Only where it gives axes of extent 1 other strides, as PyTorch's pooling does."""
    pairs = zip(shape, strides, x.stride(), strict=False)
    same = tuple(shape) == x.shape and all(n == 1 or new == old for n, new, old in pairs)
    return aten.alias(x) if same and offset in (None, x.storage_offset()) else NotImplemented


def _diagonal_scatter(x: Any, new: Any, *where: int) -> Any:
    result = x.clone()
    result.diagonal(*where).copy_(new)
    return result


def _cdist(a: Any, b: Any, p: float, mode: Any) -> Any:
    return torch.linalg.vector_norm(a[..., :, None, :] - b[..., None, :, :], p, -1)


def _bilinear(a: Any, b: Any, weight: Any, bias: Any = None) -> Any:
    result = (torch.einsum("...i,oij->...oj", a, weight) * b[..., None, :]).sum(-1)
    return result if bias is None else result + bias


def _repeat_interleave(counts: Any, output_size: int | None = None) -> Any:
    size = int(counts.sum()) if output_size is None else output_size
    places = torch.arange(size, device=counts.device)
    return torch.searchsorted(counts.cumsum(0), places, right=True).to(counts.dtype)


def _adaptive_max_pool(x: Any, shape: Sequence[int]) -> Any:
    if 0 in shape or any(n % m for n, m in zip(x.shape[-2:], shape, strict=True)):
        return NotImplemented
    window = [n // m for n, m in zip(x.shape[-2:], shape, strict=True)]
    return aten.max_pool2d_with_indices(x, window)


def _index_fill(x: Any, dim: int, index: Any, value: Any) -> Any:
    """An index that comes twice gives `value` its gradient once."""
    shape = [n if i == dim % x.ndim else 1 for i, n in enumerate(x.shape)]
    hit = x.new_zeros(math.prod(shape), dtype=torch.bool)
    hit[index.reshape(-1)] = True
    return x.masked_fill(hit.view(shape), value)


def _linspace(start: Any, end: Any, steps: int, *, dtype: Any = None, **options: Any) -> Any:
    if dtype is not None and not dtype.is_floating_point:
        return NotImplemented  # each integer depends on the last bit of eager mode's arithmetic
    return decomposition_table[aten.linspace.default](start, end, steps, dtype=dtype, **options)


def _solve_triangular(
    a: Any, b: Any, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Any:
    """By the inverse, whose blocks on the diagonal double in size with each pair of products."""
    at = torch.arange(a.shape[-1], device=a.device)
    apart, a = at[:, None] ^ at, a.triu() if upper else a.tril()
    inverse = (apart == 0).to(a.dtype)
    if not unitriangular:
        inverse = inverse / a.diagonal(0, -2, -1)[..., None]
    for level in range(max(len(at) - 1, 1).bit_length()):
        inverse = inverse - inverse @ torch.where(apart >> level == 1, a, 0) @ inverse
    return inverse @ b if left else b @ inverse


def _lstm(x: Any, states: Sequence[Any], *arguments: Any) -> Any:
    enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)  # or each layer becomes one opaque op
    try:
        result, *last = aten.lstm.input.decompose(x, states, *arguments)
    finally:
        torch._C._set_mkldnn_enabled(enabled)
    # PyTorch 2.11 gives the last states an axis too many.
    return result, *(new.reshape(old.shape) for new, old in zip(last, states, strict=True))


def _with_statistics(rule: Callable[..., Any], running: slice) -> Callable[..., Any]:
    """A norm's statistics, given or returned, have no gradient. Its decomposition forgets that."""

    def norm(*arguments: Any) -> Any:
        given = list(arguments)
        given[running] = [x.detach() if torch.is_tensor(x) else x for x in given[running]]
        result, *statistics = rule(*given)
        return result, *(x.detach() for x in statistics)

    return norm


# For these PyTorch has no rule, or one that needs strides, or one that differs from eager mode.
_OURS: dict[Any, Callable[..., Any]] = {
    aten.as_strided.default: _as_strided,
    aten._cdist_forward.default: _cdist,
    aten.adaptive_max_pool2d.default: _adaptive_max_pool,
    aten.bilinear.default: _bilinear,
    aten.diagonal_scatter.default: _diagonal_scatter,
    aten.fmax.default: lambda a, b: torch.where((a >= b) | b.isnan(), a, b),
    aten.fmin.default: lambda a, b: torch.where((a <= b) | b.isnan(), a, b),
    aten.index_fill.int_Tensor: _index_fill,
    **{getattr(aten.linspace, name): _linspace for name in aten.linspace if "out" not in name},
    aten.linalg_solve_triangular.default: _solve_triangular,
    aten.lstm.input: _lstm,
    aten.repeat_interleave.Tensor: _repeat_interleave,
    aten.equal.default: lambda a, b: a.shape == b.shape and bool((a == b).all()),
    aten.split_with_sizes.default: _split_with_sizes,
    aten.unbind.int: lambda x, dim=0: [x.select(dim, i) for i in range(x.shape[dim])],
}
_BATCH_NORMS = ("native_batch_norm", "_native_batch_norm_legit", "_batch_norm_with_update")
# The in-place ops whose twin is not named by leaving out the underscore.
_TWINS = {
    aten.bernoulli_.float: lambda x, p=0.5, **options: aten.bernoulli.p(x, p, **options),
    aten.normal_.default: aten.normal_functional.default,
}


@functools.cache
def _of_pytorch() -> dict[Any, Callable[..., Any]]:
    rules = {**decomposition_table, **core_aten_decompositions()}
    for op in list(rules):
        if str(getattr(op, "overloadpacket", "")).removeprefix("aten.") in _BATCH_NORMS:
            rules[op] = _with_statistics(rules[op], slice(3, 5))
    layer_norm = aten.native_layer_norm.default
    return rules | {layer_norm: _with_statistics(rules[layer_norm], slice(0))}


@functools.cache
def decomposition(op: Any) -> Callable[..., Any] | None:
    if op in _OURS:
        return _OURS[op]
    if op.namespace == "prims":  # what PyTorch's reference implementations end in
        return getattr(op, "impl_aten", None)
    return op.decompose if is_composite(op) else _of_pytorch().get(op)


@functools.cache
def functional_twin(op: Any) -> tuple[Callable[..., Any], list[str]] | None:
    """For an op that writes to its first or `out=` arguments, the op that returns those instead."""
    schema, name = op._schema, op.overloadpacket.__name__
    written = [a for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    if op.namespace != "aten" or any(a.type != torch.TensorType.get() for a in written):
        return None
    if all(a.kwarg_only for a in written):
        return op.overloadpacket, [a.name for a in written]
    if [a.name for a in written] != [schema.arguments[0].name] or not name.endswith("_"):
        return None
    plain = name.replace("__i", "__", 1) if name.endswith("__") else name[:-1]
    packet = getattr(aten, plain, None)
    twin = _TWINS.get(op) or getattr(packet, op._overloadname, packet)
    return twin and (twin, [])
