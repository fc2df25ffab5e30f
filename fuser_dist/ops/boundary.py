"""The op with which a program ends a kernel by hand."""

from dataclasses import dataclass

from fuser_dist.ops.pointwise import Copy
from fuser_dist.ops.tensor_view import Operand, TensorView, apply, as_view


@dataclass(frozen=True)
class KernelEnd(Copy):
    """Its operand, stored by one kernel and read by later ones."""

    ends_kernel = True


def end_kernel(x: Operand) -> TensorView:
    return apply(KernelEnd(), as_view(x))
