"""The cost model: how long a kernel, a library call or a transfer takes."""

import math
from collections.abc import Sequence

from fuser_dist.codegen.schedulers.matmul_tiles import bare_product
from fuser_dist.ir.factors import Shape
from fuser_dist.ir.library import LibraryOp
from fuser_dist.ir.nodes import Node
from fuser_dist.ir.target import Rates

LIBRARY_START = 1.5  # times that of a generated kernel
_HANDSHAKES = 5  # times a kernel's start, for a meeting's fences, counters and flags


def kernel_seconds(nbytes: int, rates: Rates, arithmetic: float = 0.0) -> float:
    """A kernel that moves `nbytes`, and whose arithmetic alone takes that many seconds.

    The longer of the two hides the other, but not fully where they are close.
    """
    memory = nbytes / rates.memory_bytes
    start = rates.kernel_seconds * (LIBRARY_START if arithmetic else 1)
    return start + math.sqrt(math.hypot(arithmetic**2, memory**2))


def arithmetic_seconds(node: Node, shapes: Sequence[Shape], rates: Rates) -> float:
    """Of a library call on operands of these local shapes. Other ops are bound by memory."""
    if not isinstance(node.op, LibraryOp) or not node.inputs:
        return 0.0
    return node.op.arithmetic_seconds(shapes, node.inputs[0].dtype, rates)


def bus_share(routine: str, ranks: int) -> float:
    """How much of its larger buffer each rank sends."""
    if routine in ("allgather", "reduce_scatter", "alltoall", "allreduce"):
        return (ranks - 1) / ranks * (2 if routine == "allreduce" else 1)
    return 1.0


def link_between(routine: str, ranks: Sequence[int], rates: Rates) -> tuple[float, float]:
    """The latency of a collective among `ranks`, and the bytes a second that each can send."""
    nodes = len({rank // rates.node_ranks for rank in ranks})
    if nodes <= 1:
        return rates.link_seconds, rates.link_bytes
    # Each rank has its own way out of the node. Rings use them all for the same data.
    rings = 1 if routine in ("alltoall", "exchange", "sendrecv") else len(ranks) / nodes
    rate = min(rates.link_bytes, rates.network_bytes * rings)
    return rates.network_seconds * math.log2(nodes), rate


def link_seconds(routine: str, ranks: Sequence[int], nbytes: int, rates: Rates) -> float:
    """A collective among `ranks`, whose larger buffer on each of them has `nbytes`."""
    latency, rate = link_between(routine, ranks, rates)
    return latency + nbytes * bus_share(routine, len(ranks)) / rate


def meeting_seconds(order: str, extents: Shape, library: float, link: float, rates: Rates) -> float:
    """A kernel that makes a transfer through peer memory, "before", "beside" or "after" a product.

    `extents` are the product's batch, rows, columns and terms, if there is one. Alone, the library
    would take `library` for it, and the transfer `link`. The kernel ends one latency after its last
    read, when it hears that the others have finished.
    """
    latency, sending = rates.link_seconds, link - rates.link_seconds
    moving = link + latency + _HANDSHAKES * rates.kernel_seconds
    if not extents or not all(extents):
        return max(library, moving)
    generated, waves = bare_product(extents, rates)
    # The couriers' bytes slow the product as if memory served them alone.
    product = max(generated, library) + sending * rates.link_bytes / rates.memory_bytes
    if order == "before":  # the first tile waits for its first piece
        return max(product + latency + _HANDSHAKES * rates.kernel_seconds, moving)
    if order == "after":  # the link waits for the first wave, and the last one hides nothing
        last = (waves - math.ceil(waves) + 1) / waves
        return max(generated / math.ceil(waves) + moving, product + last * sending + 2 * latency)
    return max(product, moving)
