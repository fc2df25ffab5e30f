"""Reverse-mode differentiation of traced nodes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from fuser_dist import ops
from fuser_dist.errors import TraceError
from fuser_dist.ir.dtypes import FLOATS
from fuser_dist.ir.nodes import Kind, Node, Scope, Tensor
from fuser_dist.ops.placement import follow
from fuser_dist.ops.pointwise import Cast, Identity, Marker, marked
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

    Each input is a `Marker` on an argument, whose dtype and sharding its cotangent gets. One that
    is not floating gets None.
    """
    trace = current_trace()
    varying = {view.tensor for view in inputs if view.dtype in FLOATS}
    order = _forward_order(nodes, inputs, varying)

    shares: dict[Tensor, list[TensorView | Patch]] = defaultdict(list)

    def give(tensor: Tensor, grad: TensorView | Patch | TraceError | None) -> None:
        if grad is not None and tensor in varying:
            if isinstance(grad, TraceError):  # the op has no gradient for this operand
                raise grad
            own = shares[tensor]
            own.append(grad if isinstance(grad, Patch) else _fit(grad, tensor))
            if len(own) == 2 and not any(isinstance(share, Patch) for share in own):
                shares[tensor] = [ops.add(*own)]

    line, outer = trace.line, trace.scope
    trace.line = line if outer.derived else trace.caller_line()
    trace.scope = Scope(outer.phase + 1, outer.region, True, outer.narrow_sums)
    for output, cotangent in seeds:
        give(output.tensor, cotangent)
    totals: dict[Tensor, TensorView] = {}
    # A GEMM may work in another sharding than its operand has; the cotangent goes back to that.
    regrouped: set[Tensor] = set()
    for step in reversed(order):
        if isinstance(step, TensorView):
            total = _total(shares.pop(step.tensor, []), step.tensor)
            assert step.tensor.node is not None
            argument = TensorView(step.tensor.node.inputs[0], step.mesh)
            total = follow(ops.zeros(step.shape, step.dtype) if total is None else total, argument)
            total.given_spec, totals[step.tensor] = step.given_spec, total
        elif any(tensor in shares for tensor in step.outputs):
            trace.line = step.line
            if trace.scope.narrow_sums != (narrow := outer.narrow_sums or step.scope.narrow_sums):
                trace.scope = trace.scope._replace(narrow_sums=narrow)
            results = [TensorView(tensor) for tensor in step.outputs]
            cotangents = [_total(shares.pop(tensor, []), tensor) for tensor in step.outputs]
            if cotangents[0] is not None and step.outputs[0] in regrouped:
                cotangents[0] = follow(cotangents[0], results[0])
            if step.op.kind is Kind.LIBRARY:
                regrouped.update(step.inputs)
            grads = step.op.gradient(cotangents, [TensorView(t) for t in step.inputs], results)
            grads = _through_composite(step, cotangents) if grads is None else grads
            for tensor, grad in zip(step.inputs, grads, strict=True):
                give(tensor, grad)
    trace.line, trace.scope = line, outer._replace(phase=trace.scope.phase)
    return [totals.get(view.tensor) for view in inputs]


def plain_cotangent(
    nodes: Sequence[Node], operand: TensorView, result: TensorView, cotangent: TensorView
) -> TensorView:
    """That of `operand`, through views, elementwise ops and look-ups. It needs no trace."""
    varying = {operand.tensor}
    for node in nodes:
        if not varying.isdisjoint(node.inputs) and node.outputs[0].dtype in FLOATS:
            varying.update(node.outputs)
    totals = {result.tensor: cotangent}
    for node in reversed(nodes):
        if node.outputs[0] in varying and (g := totals.get(node.outputs[0])) is not None:
            views = [list(map(TensorView, own)) for own in (node.inputs, node.outputs)]
            for tensor, grad in zip(node.inputs, node.op.gradient([g], *views) or (), strict=True):
                if grad is not None and tensor in varying:
                    if isinstance(grad, TraceError):
                        raise grad
                    grad = _fit(grad, tensor)
                    totals[tensor] = totals[tensor] + grad if tensor in totals else grad
    return totals.get(operand.tensor, ops.zeros(operand.shape, operand.dtype))


def _forward_order(
    nodes: Sequence[Node], inputs: Sequence[TensorView], varying: set[Tensor]
) -> list[Node | TensorView]:
    """The floating inputs and the nodes that vary with them. It adds their results to `varying`.

    An input, with the casts and views that prepare it, stands just before its first real use. So
    backward finishes its gradient, and starts to send it, as soon as it can.
    """
    waiting: dict[Tensor, Node | TensorView] = {v.tensor: v for v in inputs if v.tensor in varying}
    prepared = set(waiting)
    order: list[Node | TensorView] = []

    def release(tensor: Tensor) -> None:
        chain, stack = [], [tensor]
        while stack:
            if (step := waiting.pop(stack.pop(), None)) is not None:
                chain.append(step)
                stack += step.inputs if isinstance(step, Node) else ()
        order.extend(reversed(chain))

    for node in nodes:
        # Nothing varies past `stop_gradient`, so the ops there need no gradient of their own.
        has_rule = isinstance(node.op, Marker) and node.op.rule_of_gradient is not None
        stops = has_rule and len(node.inputs) == 1
        sources = set() if stops else varying.intersection(node.inputs)
        if not sources:
            continue
        varying.update(tensor for tensor in node.outputs if tensor.dtype in FLOATS)
        renames = node.op.kind is Kind.VIEW or isinstance(node.op, Cast)
        if renames and len(sources) == 1 and sources <= prepared:
            waiting[node.outputs[0]] = node
            prepared.update(node.outputs)
        else:
            for tensor in node.inputs:
                release(tensor)
            order.append(node)
    for tensor in list(waiting):
        release(tensor)
    return order


def _through_composite(
    node: Node, cotangents: Sequence[TensorView | None]
) -> list[TensorView | None]:
    operands = [marked(TensorView(tensor), Marker()) for tensor in node.inputs]
    nodes = current_trace().nodes
    first = len(nodes)
    results = node.op.composite(*(view.tensor for view in operands)) or ()
    pairs = zip(results, cotangents, strict=True)
    seeds = [(TensorView(result), g) for result, g in pairs if g is not None]
    return pull_back(nodes[first:], operands, seeds)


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
