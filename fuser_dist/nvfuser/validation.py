"""`FusionDefinition.validate`: the outputs against a reference."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fuser_dist import ops
from fuser_dist.collectives.communicator import world
from fuser_dist.errors import FuserError
from fuser_dist.frontend.array import ShardedArray, owned_index
from fuser_dist.nvfuser.enums import DataType, stored_as
from fuser_dist.nvfuser.evaluate import evaluate
from fuser_dist.nvfuser.executor import Executor, Result
from fuser_dist.nvfuser.pytorch_utils import torch_dtype_to_nvfuser_dtype
from fuser_dist.nvfuser.replay import replay
from fuser_dist.runtime.foreign import on_host
from fuser_dist.torch.tensors import on_torch_stream

# Relative to each element, plus as much of the reference's root mean square. Coarsest first.
_TOLERANCES = {
    DataType.BFloat16: 2e-2,
    DataType.Half: 3e-3,
    DataType.Float: 1e-4,
    DataType.Double: 1e-9,
}


class ValidationError(FuserError, AssertionError):
    """An output that is not close to its reference."""


def validate(
    executor: Executor, inputs: Sequence[Any], references: Sequence[Any] | None, device: Any
) -> tuple[list[Any], list[Result]]:
    with executor.context(), on_torch_stream():
        values = executor.checked(inputs)
        wholes = _unsharded(executor, values) if references is None else []
        results = executor.run(values)
        outputs, rank = executor.tensors_of(results, values, device), world().rank
    if references is not None and len(references) != len(outputs):
        raise ValidationError(f"there are {len(outputs)} outputs, but {len(references)} references")

    types = {val.type for val in executor.fusion.needed() if val.is_tensor()}
    types |= {torch_dtype_to_nvfuser_dtype(x.dtype) for x in references or () if x is not None}
    tolerance = next((limit for dtype, limit in _TOLERANCES.items() if dtype in types), 0)
    for i, result in enumerate(results):
        sharding = result.array.type.sharding
        if references is None and sharding.holds(rank):
            _compare(i, _host(outputs[i]), wholes[i][owned_index(sharding, rank)], tolerance)
        elif references is not None and references[i] is not None and sharding.holds(rank):
            _compare(i, _host(outputs[i]), _host(references[i]), tolerance)
    return outputs, results


def _host(tensor: Any) -> np.ndarray:
    return on_host(tensor.view(torch.int64) if tensor.dtype == torch.uint64 else tensor)


def _unsharded(executor: Executor, values: Sequence[Any]) -> list[np.ndarray]:
    """The returned outputs, evaluated op by op on the gathered inputs."""

    def function(*given: Any) -> list[Any]:
        traced = replay(executor.fusion, dict(zip(executor.inputs, given, strict=True)))
        pairs = zip(executor.fusion.results, executor.fusion.final_results(), strict=True)
        return [
            ops.astype(traced[final.value], stored_as(own.value.type))
            for own, final in pairs
            if own.overwrites is None
        ]

    wholes = [x.gather() if isinstance(x, ShardedArray) else x for x in executor.arrays(values)]
    return evaluate(function, *wholes)


def _compare(i: int, got: np.ndarray, wanted: np.ndarray, tolerance: float) -> None:
    if got.shape != wanted.shape:
        raise ValidationError(f"output {i} has the shape {got.shape}, its reference {wanted.shape}")
    if got.dtype.kind in "bi":
        close = got == wanted
    else:
        got, wanted = got.astype(np.float64), wanted.astype(np.float64)
        finite = wanted[np.isfinite(wanted)]
        typical = np.linalg.norm(finite) / max(finite.size, 1) ** 0.5
        close = np.isclose(got, wanted, tolerance, tolerance * typical, equal_nan=True)
    if not close.all():
        at = tuple(np.argwhere(~close)[0].tolist())
        raise ValidationError(
            f"output {i} differs from its reference in {(~close).sum()} of {close.size} elements: "
            f"at {at} it is {got[at]}, not {wanted[at]}"
        )
