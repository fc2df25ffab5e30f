"""Finds what will not scale: the largest tensor of which a rank holds all ranks' parts."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from fuser_dist.ir.fusion import Fusion
from fuser_dist.ir.nodes import Kind, Node, Tensor
from fuser_dist.lowering.fusing import Role, role
from fuser_dist.lowering.overlap.buckets import Bucket
from fuser_dist.lowering.overlap.chunks import Chunk
from fuser_dist.lowering.spmd.moves import Communicating
from fuser_dist.report.facts import size

_LARGE = 1 << 20  # bytes
_OUTGROWS = 1.5  # times the largest part that a rank has of an argument


class _Growth(NamedTuple):
    nbytes: int
    what: str
    line: str


def warning(program: Fusion) -> str | None:
    """If the data grows with the ranks, so does a gather, and any work on it that is not cut again.

    The gather of a `Stored` weight does not. Nor is one worth a warning that is small, or that
    feeds work which the ranks share, unless it outgrows the arguments.
    """
    found = max(_growths(program), key=lambda own: own.nbytes, default=None)
    return found and f"{found.what}, which grows with the number of ranks (at {found.line})"


def _growths(program: Fusion) -> Iterator[_Growth]:
    limit = _OUTGROWS * max((tensor.shard_bytes for tensor in program.inputs), default=0)
    results = set(program.outputs)
    whole: dict[Tensor, tuple[set[str], _Growth]] = {}  # over which mesh axes, and by which gather
    for node in program.nodes:
        sources = [whole[tensor] for tensor in node.inputs if tensor in whole]
        for tensor, axes, gather in _gathers(node):
            whole[tensor] = axes, gather
            if gather.nbytes > limit or (tensor in results and gather.nbytes >= _LARGE):
                yield gather
        for tensor in node.outputs if node.op.kind is not Kind.COLLECTIVE else ():
            for axes, gather in sources:
                if not (left := axes - set(tensor.placed.cut_axes)):
                    continue
                if gather.nbytes >= _LARGE and (role(node) is not Role.FREE or tensor in results):
                    yield gather
                if tensor.shard_bytes < gather.nbytes / 2:  # it has reduced what was gathered
                    continue
                whole[tensor] = left, gather
                outweighs = tensor.shard_bytes > max(limit, 4 * gather.nbytes)  # an outer product
                if outweighs and role(node) is not Role.FREE:
                    what = f"each rank computes all {size(tensor.shard_bytes)} of {node.op.name}"
                    yield _Growth(tensor.shard_bytes, what, node.line)


def _gathers(node: Node) -> Iterator[tuple[Tensor, set[str], _Growth]]:
    """The results of a collective that have lost cuts, with the mesh axes of those."""
    if not isinstance(op := node.op, Communicating):
        return
    members = op.members if isinstance(op, Bucket) else (op,)
    for own, tensor in zip(members, node.outputs, strict=True):
        axes = set(own.source.in_use().cut_axes) - set(own.target.cut_axes)
        shapes = own.source.largest_shape(), own.target.largest_shape()
        if axes and math.prod(shapes[1]) > math.prod(shapes[0]):
            nbytes = tensor.shard_bytes * (op.chunks if isinstance(op, Chunk) else 1)
            what = f"{own.routine} of {size(nbytes)}, since {own.cause}"
            yield tensor, axes, _Growth(nbytes, what, node.line)
