"""`Join`: a concatenation that is always made in place, for buckets and pipelines."""

from collections.abc import Sequence
from dataclasses import dataclass

from fuser_dist.ir.nodes import Kind
from fuser_dist.ops.slicing import Concat
from fuser_dist.ops.tensor_view import TensorView, apply


@dataclass(frozen=True)
class Join(Concat):
    """A `Concat` that never becomes a kernel: `Arrangement` has each part written in its slot.

    As with a library call, all parts lie in memory and nothing fuses across it. So a transfer
    can start on one part before the next is computed.
    """

    kind = Kind.LIBRARY


def join(parts: Sequence[TensorView], axis: int = 0) -> TensorView:
    kept = [part for part in parts if part.shape[axis]] or parts[:1]
    return apply(Join(axis), *kept) if kept[1:] else kept[0]
