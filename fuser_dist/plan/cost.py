"""The cost model: how long a kernel, a library call or a transfer takes."""

import math
from collections.abc import Sequence

from fuser_dist.ir.dtypes import HALVES
from fuser_dist.ir.factors import Shape
from fuser_dist.ir.nodes import Node
from fuser_dist.ir.target import Rates
from fuser_dist.lowering.local.gemm import Gemm
from fuser_dist.lowering.spmd.moves import Communicating
from fuser_dist.ops.attending import Attention, AttentionBackward
from fuser_dist.ops.contraction import Contract
from fuser_dist.ops.grouped import GroupedContract

_FLOPS_OF_A_DRAW = 300  # what attention's dropout costs for each score
# One block of attention walks all keys, so a few heads are no quicker than a full device.
_QUERIES_OF_A_BLOCK, _BLOCKS_AT_ONCE = 64, 128
LIBRARY_START = 1.5  # times that of a generated kernel


def kernel_seconds(nbytes: int, rates: Rates, arithmetic: float = 0.0) -> float:
    """A kernel that moves `nbytes`, and whose arithmetic alone takes that many seconds.

    The longer of the two hides the other, but not fully where they are close.
    """
    memory = nbytes / rates.memory_bytes
    start = rates.kernel_seconds * (LIBRARY_START if arithmetic else 1)
    return start + math.sqrt(math.hypot(arithmetic**2, memory**2))


def arithmetic_seconds(node: Node, shapes: Sequence[Shape], rates: Rates) -> float:
    """Of a library call on operands of these local shapes. Other ops are bound by memory."""
    op, half = node.op, bool(node.inputs) and node.inputs[0].dtype in HALVES
    if isinstance(op, Attention):
        q, k, v = shapes[:3]
        scores = math.prod(q[:3]) * k[2] / (2 if op.causal else 1)
        scores = max(scores, min(q[2], _QUERIES_OF_A_BLOCK) * k[2] * _BLOCKS_AT_ONCE)
        flops = (5 if isinstance(op, AttentionBackward) else 2) * (q[3] + v[3])
        flops += _FLOPS_OF_A_DRAW * bool(op.dropout_p)
        return scores * flops / (rates.attention_flops if half else rates.float_flops)
    if isinstance(op, Contract):
        products = math.prod(op.extents(shapes[0], shapes[1]).values())
    elif isinstance(op, GroupedContract):
        extents = dict(zip(op.a + op.b, shapes[0] + shapes[1], strict=True))
        products = math.prod(extents[label] for label in "tkn")
    else:
        products = math.prod(shapes[0]) * shapes[1][2] if isinstance(op, Gemm) else 0
    return 2 * products / (rates.half_flops if half else rates.float_flops)


def bus_share(routine: str, ranks: int) -> float:
    """How much of its larger buffer each rank sends."""
    if routine in ("allgather", "reduce_scatter", "alltoall", "allreduce"):
        return (ranks - 1) / ranks * (2 if routine == "allreduce" else 1)
    return 1.0


def group_of(op: Communicating, rank: int) -> tuple[int, ...]:
    """The ranks with which `rank` takes part in a collective, if it does."""
    source, target = op.source.mesh, op.target.mesh
    assert source is not None and target is not None
    if source == target:
        return source.group(rank, op.mesh_axes) if rank in source else ()
    both = dict.fromkeys(source.ranks.ravel().tolist() + target.ranks.ravel().tolist())
    return tuple(both) if rank in both else ()


def link_seconds(routine: str, ranks: Sequence[int], nbytes: int, rates: Rates) -> float:
    """A collective among `ranks`, whose larger buffer on each of them has `nbytes`."""
    sent = nbytes * bus_share(routine, len(ranks))
    nodes = len({rank // rates.node_ranks for rank in ranks})
    if nodes <= 1:
        return rates.link_seconds + sent / rates.link_bytes
    # Each rank has its own way out of the node. Rings use them all for the same data.
    rings = 1 if routine in ("alltoall", "exchange", "sendrecv") else len(ranks) / nodes
    rate = min(rates.link_bytes, rates.network_bytes * rings)
    return rates.network_seconds * math.log2(nodes) + sent / rate


def delay(seconds: float, busy: float, rates: Rates) -> float:
    """What a kernel of `seconds` loses if transfers hold their share for `busy` seconds more.

    It waits for those multiprocessors or does without them, whichever is quicker.
    """
    return min(max(busy, 0.0), seconds * rates.transfer_share / (1 - rates.transfer_share))
