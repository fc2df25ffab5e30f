"""What a kernel computes, by the NumPy meaning of its ops."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fuser_dist.errors import FuserError
from fuser_dist.ir.dtypes import NARROW_FLOATS, compute_dtype
from fuser_dist.ir.nodes import Tensor
from fuser_dist.plan.steps import Kernel


def evaluate(kernel: Kernel, operands: Sequence[np.ndarray]) -> dict[Tensor, np.ndarray]:
    """The value of each of its tensors, in the dtype that arithmetic on it runs in.

    As on a GPU, half precision is rounded only where it is stored or an op needs it.
    """
    work = kernel.work
    values = {t: _widened(x, t) for t, x in zip(work.inputs, operands, strict=False)}
    with np.errstate(all="ignore"):
        for node in kernel.nodes:
            arrays = [values[tensor] for tensor in node.inputs]
            if node.op.exact:
                arrays = list(map(_rounded, arrays, node.inputs))
            try:
                results = node.op.numpy(*arrays)
            except FuserError as error:
                error.line = node.line
                raise
            results = results if isinstance(results, tuple) else (results,)
            for tensor, result in zip(node.outputs, results, strict=True):
                wide = _widened(result, tensor)
                values[tensor] = _rounded(wide, tensor) if tensor in work.outputs else wide
    return values


def _widened(array: Any, tensor: Tensor) -> np.ndarray:
    return np.asarray(array).astype(compute_dtype(tensor.dtype), copy=False)


def _rounded(array: np.ndarray, tensor: Tensor) -> np.ndarray:
    is_narrow = tensor.dtype in NARROW_FLOATS
    return _widened(array.astype(tensor.dtype), tensor) if is_narrow else array
