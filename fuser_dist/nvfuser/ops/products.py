"""Matrix products and attention."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from fuser_dist import ops
from fuser_dist.errors import ShapeError
from fuser_dist.ir import dtypes
from fuser_dist.nvfuser.axes import Axis, joint_axes
from fuser_dist.nvfuser.enums import DataType, unsupported
from fuser_dist.nvfuser.inference import lying_as
from fuser_dist.nvfuser.ops.creation import key_of, own_seed
from fuser_dist.nvfuser.tensor_view import Reduction, TensorView, as_tensor, record, record_several
from fuser_dist.nvfuser.values import known, static
from fuser_dist.ops.attending import attention_backward, attention_forward
from fuser_dist.ops.creation import iota


def _product(
    compute: Callable[..., Any],
    operands: Sequence[TensorView],
    axes: Sequence[Axis],
    inner: int,
    addends: int = 0,
) -> TensorView:
    """`inner` is the axis K of the second operand."""
    second = operands[1]
    reduction = Reduction(1, {len(axes): inner % second.ndim}, "sum", addends)
    reduces = not second.axes[inner].is_broadcast
    return record(compute, operands, operands[0].type, axes, reduction if reduces else None, False)


def _check_operands(what: str, *operands: TensorView) -> None:
    if not all(as_tensor(x, what).ndim for x in operands[:2]):
        raise ShapeError(f"{what} takes tensors of one or more axes, got {operands}")
    if len({as_tensor(x, what).type for x in operands}) > 1:
        raise ShapeError(f"{what} needs equal dtypes, got {[x.type.name for x in operands]}")


def matmul(arg1: TensorView, arg2: TensorView) -> TensorView:
    _check_operands("matmul", arg1, arg2)
    batch = joint_axes([arg1.axes[:-2], arg2.axes[:-2]], "matmul")
    axes = batch + arg1.axes[-2:-1] + arg2.axes[1:][-1:]
    return _product(ops.matmul, [arg1, arg2], axes, -min(arg2.ndim, 2))


def _linear(x: Any, weight: Any, bias: Any = None) -> Any:
    groups, rows = weight.shape[:-2], [1] * (x.ndim - 1)

    def product(weight: Any) -> Any:
        if not groups:
            return ops.linear(x, weight)
        return ops.matmul(x, ops.reshape(weight, (*groups, *rows[1:], *weight.shape[-2:])).mT)

    if bias is None:
        return product(weight)
    if bias.shape not in ((), (1,), weight.shape[:-1]):
        raise ShapeError(f"linear: a bias of shape {bias.shape} does not fit {weight.shape}")
    # The bias chooses after the weight and before the input, and adding it chooses nothing.
    result = product(lying_as(weight, weight, ops.expand_dims(bias, -1)))
    addend = ops.reshape(bias, (*groups, *rows, bias.shape[-1])) if bias.ndim > 1 else bias
    return lying_as(result + addend, result)


def linear(arg1: TensorView, arg2: TensorView, bias: TensorView | None = None) -> TensorView:
    operands = [arg1, arg2] if bias is None else [arg1, arg2, bias]
    _check_operands("linear", *operands)
    axes = arg2.axes[:-2] + arg1.axes[:-1] + arg2.axes[-2:-1]
    return _product(_linear, operands, axes, -1, len(operands) - 2)


def _grouped_mm(a: Any, b: Any, ends: Any) -> Any:
    b = ops.astype(b, a.dtype)
    if b.ndim == 3:
        return ops.grouped_mm(a, b, ends)
    if a.ndim == 3:
        return ops.grouped_mm(b.T, a.mT, ends).T
    position, ends = iota((1, b.shape[0]), 1), ops.expand_dims(ends, 1)
    inside = (position >= ops.pad(ends, ((1, 0), (0, 0)))[:-1]) & (position < ends)
    return ops.where(inside[:, None, :], a, 0) @ ops.where(inside[:, :, None], b, 0)


def grouped_mm(mat1: TensorView, mat2: TensorView, offsets: TensorView) -> TensorView:
    ndims = [as_tensor(x, "grouped_mm").ndim for x in (mat1, mat2, offsets)]
    if ndims not in ([2, 3, 1], [3, 2, 1], [2, 2, 1]):
        raise ShapeError(
            "grouped_mm takes [M,K] by [G,K,N], [G,M,K] by [K,N] or [M,K] by [K,N], "
            f"and [G] offsets, got {mat1}, {mat2} and {offsets}"
        )
    groups = offsets.axes if ndims == [2, 2, 1] else []
    return _product(_grouped_mm, [mat1, mat2, offsets], [*groups, mat1.axes[-2], mat2.axes[-1]], -2)


def _options(dropout_p: Any, is_causal: Any, scale: Any, what: str) -> list[Any]:
    options = [
        False if is_causal is None else is_causal,
        scale,
        0 if dropout_p is None else dropout_p,
    ]
    return list(static(options, f"{what}: dropout_p, is_causal and scale each"))


def _attend(qkv: Sequence[Any], bias: Any, mask: Any, options: Sequence[Any], key: Any) -> Any:
    causal, scale, p = options
    if bias is not None and mask is not None:
        bias = ops.where(mask, bias, -math.inf) if mask.dtype == dtypes.BOOL else bias + mask
    added = mask if bias is None else bias
    seed = key_of(*key)
    result, log_total = attention_forward(
        qkv[0], qkv[1], qkv[2], bool(causal), scale, added, p, seed
    )
    query = qkv[0]  # a causal op works on whole sequences, but its results lie as the query does
    result, log_total = (
        lying_as(result, result, query[..., :1]),
        lying_as(log_total, log_total, query[..., 0]),
    )
    return result, log_total, ops.full(2, seed, dtypes.INT64), ops.zeros((), dtypes.INT64)


def sdpfa_fwd(
    query: TensorView,
    key: TensorView,
    value: TensorView,
    bias: TensorView | None = None,
    mask: TensorView | None = None,
    dropout_p: Any = None,
    is_causal: Any = None,
    scale: Any = None,
) -> tuple[TensorView, ...]:
    """The output, the logsumexp, and the seed and offset from which backward draws again."""
    _check_operands("sdpfa_fwd", query, key, value)
    options, qkv = _options(dropout_p, is_causal, scale, "sdpfa_fwd"), [query, key, value]
    seed = [0, 0] if known(options[2]) == 0 else own_seed(qkv)
    rows = query.axes[:-1]
    types = [(query.type, rows + value.axes[-1:]), (DataType.Float, rows)]
    types += [(DataType.UInt64, [Axis(2)]), (DataType.UInt64, [])]
    results = record_several(_attend, [qkv, bias, mask, options, seed], types)
    results[0].layout = query.memory_order
    return results


def _attend_backward(tensors: Sequence[Any], options: Sequence[Any], key: Sequence[Any]) -> Any:
    g, q, k, v, result, log_total = tensors
    causal, scale, p = options
    seed = key_of(*key) if p else None
    grads = attention_backward(g, q, k, v, result, log_total, bool(causal), scale, p, seed)
    return [lying_as(grad, grad, x) for grad, x in zip(grads, (q, k, v), strict=True)]


def sdpfa_bwd(
    grad_output: TensorView,
    query: TensorView,
    key: TensorView,
    value: TensorView,
    output: TensorView,
    logsumexp: TensorView,
    dropout_p: Any,
    is_causal: Any,
    philox_seed: Any,
    philox_offset: Any,
    scale: Any,
) -> tuple[TensorView, ...]:
    qkv = [query, key, value]
    _check_operands("sdpfa_bwd", grad_output, *qkv, output)
    tensors = [grad_output, *qkv, output, as_tensor(logsumexp, "sdpfa_bwd")]
    options = _options(dropout_p, is_causal, scale, "sdpfa_bwd")
    operands = [tensors, options, [philox_seed, philox_offset]]
    results = record_several(_attend_backward, operands, [(x.type, x.axes) for x in qkv])
    for result, operand in zip(results, qkv, strict=True):
        result.layout = operand.memory_order
    return results


def nv_grouped_block_quantize(*args: Any, **kwargs: Any) -> Any:
    raise unsupported("nv_grouped_block_quantize")


def cutlass_nvfp4_grouped_mm(*args: Any, **kwargs: Any) -> Any:
    raise unsupported("cutlass_nvfp4_grouped_mm")
