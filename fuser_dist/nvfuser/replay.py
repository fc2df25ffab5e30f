"""Traces a definition with the ops of this project, once its inputs' sizes are known."""

from collections.abc import Mapping
from typing import Any

from fuser_dist import ops
from fuser_dist.errors import FuserError, ShapeError
from fuser_dist.ir import trees
from fuser_dist.mesh.parallel_type import ParallelType
from fuser_dist.mesh.sharding import Sharding
from fuser_dist.nvfuser.annotations import annotated, spread, stream_chunks
from fuser_dist.nvfuser.enums import stored_as
from fuser_dist.nvfuser.inference import Annotation, Inference, pinned
from fuser_dist.nvfuser.tensor_view import TensorView
from fuser_dist.nvfuser.values import Fusion, Val
from fuser_dist.ops import tensor_view as core
from fuser_dist.ops.pointwise import Marker
from fuser_dist.ops.trace import current_trace


def replay(fusion: Fusion, given: Mapping[Val, Any]) -> dict[Val, Any]:
    """Each needed value as a traced one or a number. Tensors carry their annotations."""
    trace, values = current_trace(), dict[Val, Any]()
    for val in fusion.needed():
        trace.line = trace.recorded_line = val.line
        operands = trees.tree_map(lambda x: values[x] if isinstance(x, Val) else x, val.operands)
        if isinstance(val, TensorView) and val.reduction:
            operands, i = list(operands), val.reduction.operand
            if wanted := spread(val, operands[i].shape):
                operands[i] = core.apply(Annotation(wanted), operands[i])
        try:
            value = given[val] if val.compute is None else val.compute(*operands)
        except FuserError as error:
            error.line = val.line
            raise
        if isinstance(val, TensorView):
            value = ops.astype(value, stored_as(val.type))
            sharding = annotated(val, value.shape)
            closed = val.mesh is not None or val.compute is None
            value = core.apply(
                Annotation(sharding if closed or sharding.mesh else None, closed), value
            )
        values[val] = value
    trace.recorded_line = None
    return values


def placed_outputs(
    fusion: Fusion, given: Mapping[Val, Any]
) -> list[tuple[core.TensorView, Sharding]]:
    """The outputs, each lying as nvFuser would have it, and how that is."""
    trace, values = current_trace(), replay(fusion, given)
    tensors = {val: view.tensor for val, view in values.items() if isinstance(val, TensorView)}
    inputs = {tensor for node in trace.nodes for tensor in node.inputs if tensor.node is None}
    inference = Inference(trace.finish(inputs, tensors.values()), fusion.default_mesh)
    new = inference.emit()
    for val, tensor in tensors.items():
        chunks = stream_chunks(val, tensor.shape)
        if chunks and chunks.chunks > 1 and new[tensor] not in trace.domains:
            view = core.TensorView(new[tensor]).split(chunks.axis, chunks.chunks, inner=False)
            view.axis(chunks.axis).parallelize(ParallelType.Stream)

    results = []
    for val, overwritten in fusion.final_results():
        sharding = inference.shardings[tensors[val]]
        if overwritten is not None:
            target = inference.shardings[tensors[overwritten]]
            if target.shape != sharding.shape:
                raise ShapeError(
                    f"an output of shape {sharding.shape} cannot overwrite "
                    f"an input of shape {target.shape}",
                    val.line,
                )
            sharding = target
        trace.line = val.line
        view = core.apply(Marker(), core.TensorView(pinned(new[tensors[val]], sharding)))
        if overwritten is not None:
            view = ops.astype(view, stored_as(overwritten.type))
        order = val.memory_order()
        if order != sorted(order) and (val.domains.chosen_allocation or not val.is_view):
            view.set_allocation_domain([view.axis(i) for i in order])
        results.append((view, sharding))
    return results
