"""The arguments of a generated kernel, as 64-bit words."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fuser_dist.codegen.launch import Constant, Number, Peers, Pointer, Report, TensorMap
from fuser_dist.ir.dtypes import DType
from fuser_dist.ir.nodes import Node
from fuser_dist.plan.steps import Kernel


class Bound(NamedTuple):
    arguments: list[list[int]]
    pointers: list[tuple[int, Pointer]]  # the number of each word that takes an address
    maps: list[tuple[int, TensorMap]]  # and of the first word of each tensor map


def _word(value: Any, dtype: DType) -> int:
    return int.from_bytes(np.array(value).astype(dtype).tobytes(), "little", signed=True)


def bind(
    kernel: Kernel,
    workers: int,
    report: Callable[[Node], list[int]],
    peers: Callable[[Sequence[int]], list[int]] | None = None,
) -> Bound:
    """`report` gives the address for bad indices, and the number of the node that checks them.

    `peers` gives the `PeerWords` of a group.
    """
    assert kernel.launch is not None
    bound, count = Bound([], [], []), 0
    for argument in kernel.launch.arguments:
        if isinstance(argument, Pointer):
            bound.pointers.append((count, argument))
            words = [0]
        elif isinstance(argument, TensorMap):
            bound.maps.append((count, argument))
            # A GPU gets the driver's encoding in place of these 16 words.
            geometry = *argument.extents, *argument.strides, *argument.box
            words = [0, argument.dtype.itemsize, *geometry, 0, 0, 0]
        elif isinstance(argument, Constant):
            words = [_word(kernel.nodes[argument.node].op.value, argument.dtype)]  # type: ignore[attr-defined]
        elif isinstance(argument, Report):
            words = report(kernel.nodes[argument.node])
        elif isinstance(argument, Peers):
            assert peers is not None and kernel.meeting is not None
            words = peers(argument.group or kernel.meeting.transfer.group)
        else:
            words = [argument.value if isinstance(argument, Number) else workers]
        bound.arguments.append(words)
        count += len(words)
    return bound
