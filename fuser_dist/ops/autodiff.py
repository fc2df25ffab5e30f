"""Reverse-mode differentiation of traced nodes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from fuser_dist import ops
from fuser_dist.errors import user_line
from fuser_dist.ir.dtypes import FLOATS
from fuser_dist.ir.nodes import Kind, Node, Tensor
from fuser_dist.ops.placement import follow
from fuser_dist.ops.pointwise import Identity
from fuser_dist.ops.slicing import Patch, sum_patches
from fuser_dist.ops.tensor_view import TensorView
from fuser_dist.ops.trace import current_trace


@dataclass(frozen=True)
class CheckpointEnd(Identity):
    """A result of a checkpoint, which backward may keep though all before it is recomputed."""


def pull_back(
    nodes: Sequence[Node],
    inputs: Sequence[TensorView],
    seeds: Sequence[tuple[TensorView, TensorView]],
) -> list[TensorView | None]:
    """The cotangents of `inputs` through `nodes`, from (output, cotangent) pairs.

    Each has its input's dtype and sharding. An input that is not floating gets None.
    """
    trace = current_trace()
    varying = {view.tensor for view in inputs if view.dtype in FLOATS}
    for node in nodes:
        if not varying.isdisjoint(node.inputs):
            varying.update(tensor for tensor in node.outputs if tensor.dtype in FLOATS)

    shares: dict[Tensor, list[TensorView | Patch]] = defaultdict(list)
    for output, cotangent in seeds:
        if output.tensor in varying:
            shares[output.tensor].append(_fit(cotangent, output.tensor))

    outer = trace.site
    trace.site = outer._replace(phase=outer.phase + 1, derived=True)
    # A GEMM may work in another sharding than its operand has; the cotangent goes back to that.
    regrouped: set[Tensor] = set()
    for node in reversed(nodes):
        if not any(tensor in shares for tensor in node.outputs):
            continue
        trace.site = trace.site._replace(line=node.site.line)
        cotangents = [_total(shares.pop(tensor, []), tensor) for tensor in node.outputs]
        if cotangents[0] is not None and node.outputs[0] in regrouped:
            cotangents[0] = follow(cotangents[0], TensorView(node.outputs[0]))
        operands = [TensorView(tensor) for tensor in node.inputs]
        if node.op.kind is Kind.LIBRARY:
            regrouped.update(node.inputs)
        results = [TensorView(tensor) for tensor in node.outputs]
        grads = node.op.gradient(cotangents, operands, results)
        for tensor, grad in zip(node.inputs, grads, strict=True):
            if grad is not None and tensor in varying:
                grad = grad if isinstance(grad, Patch) else _fit(grad, tensor)
                shares[tensor].append(grad)
                if len(shares[tensor]) == 2 and not any(
                    isinstance(s, Patch) for s in shares[tensor]
                ):
                    shares[tensor] = [ops.add(*shares[tensor])]
    trace.site = trace.site._replace(line=outer.line if outer.derived else user_line())

    def result(view: TensorView) -> TensorView:
        total = _total(shares.get(view.tensor, []), view.tensor)
        grad = follow(ops.zeros(view.shape, view.dtype) if total is None else total, view)
        grad.given_spec = view.given_spec
        return grad

    totals = [result(view) if view.dtype in FLOATS else None for view in inputs]
    trace.site = trace.site._replace(derived=outer.derived)
    return totals


def _fit(grad: TensorView, tensor: Tensor) -> TensorView:
    """Sums `grad` over the axes along which `tensor` was broadcast, and gives it its dtype."""
    if grad.shape != tensor.shape:
        aligned = (1,) * (grad.ndim - len(tensor.shape)) + tensor.shape
        axes = [i for i, extent in enumerate(aligned) if extent != grad.shape[i]]
        wide = ops.pointwise.widened(grad)
        grad = ops.reshape(ops.sum(wide, axes, keepdims=True), tensor.shape)
    return ops.astype(grad, tensor.dtype)


def _total(shares: Sequence[TensorView | Patch], tensor: Tensor) -> TensorView | None:
    patches = [share for share in shares if isinstance(share, Patch)]
    wholes = [share for share in shares if isinstance(share, TensorView)]
    wholes += sum_patches(patches, tensor.shape)
    return reduce(ops.add, wholes) if wholes else None
