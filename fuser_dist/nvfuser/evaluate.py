"""Evaluates traced ops with NumPy, one by one: for scalars, and as the reference of `validate`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fuser_dist.ir.dtypes import compute_dtype
from fuser_dist.ir.fusion import live_nodes
from fuser_dist.ir.nodes import Tensor
from fuser_dist.ops.tensor_view import TensorView
from fuser_dist.ops.trace import Trace


def evaluate(function: Callable[..., Sequence[TensorView]], *arguments: Any) -> list[np.ndarray]:
    """`function` of NumPy arrays, which it gets as traced values, and of anything else."""
    values: dict[Tensor, np.ndarray] = {}

    def traced(array: np.ndarray) -> TensorView:
        tensor = Tensor(array.shape, array.dtype)
        values[tensor] = array
        return TensorView(tensor)

    with Trace(traced) as trace:
        views = function(*(traced(x) if isinstance(x, np.ndarray) else x for x in arguments))
    outputs = [view.tensor for view in views]
    with np.errstate(all="ignore"):
        for node in live_nodes(trace.nodes, outputs):
            results = node.op.numpy(
                *(values[t].astype(compute_dtype(t.dtype)) for t in node.inputs)
            )
            results = results if isinstance(results, tuple) else (results,)
            for tensor, result in zip(node.outputs, results, strict=True):
                values[tensor] = np.asarray(result).astype(tensor.dtype)
    return [values[tensor] for tensor in outputs]
