"""The overlap pass: which collectives are cut into chunks, and into how many."""

from collections import defaultdict
from collections.abc import Sequence

from fuser_dist.ir.fusion import Fusion, rewrite
from fuser_dist.ir.nodes import Kind, Node, Tensor
from fuser_dist.ir.target import Rates
from fuser_dist.lowering.fusing import viewed
from fuser_dist.lowering.local.layouts import BARRIERS
from fuser_dist.lowering.overlap.bucketing import bucket
from fuser_dist.lowering.overlap.chunks import Chunk, width
from fuser_dist.lowering.overlap.meetings import with_meetings
from fuser_dist.lowering.overlap.ordering import Ordered, order
from fuser_dist.lowering.overlap.pipelines import pipeline
from fuser_dist.lowering.overlap.streams import Stream, hand_mark
from fuser_dist.lowering.spmd.moves import Collective, Communicating

MOST_CHUNKS = 64
_COUNTS = (2, 4, 8)
_STREAMS_TRIED = 6
_LATENCIES = 4  # a shorter wait than this many starts of a collective is not worth chunks
_GAIN = 0.05  # more chunks must save this share of the time that compute waits for them


def overlap(fusion: Fusion, rates: Rates, chunks: int | None = None) -> Fusion:
    """With `chunks`, every collective that compute waits for gets that many, if it can."""
    fusion = _chunk_by_hand(fusion)
    if not any(node.op.kind is Kind.COLLECTIVE for node in fusion.nodes):
        return fusion
    fusion = bucket(fusion, rates)
    best = order(fusion, rates)
    if not rates.peer or chunks:
        return _with_chunks(fusion, best, rates, chunks).fusion
    whole = with_meetings(best.fusion, rates)
    if rates.forces_peer or (chunked := _with_chunks(fusion, best, rates, None)) is best:
        return whole.fusion
    return min(whole, with_meetings(chunked.fusion, rates), key=lambda own: own.seconds).fusion


def _with_chunks(fusion: Fusion, best: Ordered, rates: Rates, chunks: int | None) -> Ordered:
    tried: set[int] = set()  # an op stays the same object when its node is copied
    shared = _read_by_many(fusion)
    for _ in range(0 if chunks == 1 else _STREAMS_TRIED):
        exposed = [
            node
            for node in fusion.nodes
            if best.stalls.get(node, 0) > (0 if chunks else _LATENCIES * rates.link_seconds)
            and type(node.op) is Collective
            and not node.op.source.has_stored
            and id(node.op) not in tried
            and id(node.op) not in shared
        ]
        if not exposed:
            break
        tried.add(id(exposed[0].op))
        if found := _pipeline_around(fusion, exposed):
            stream, chunked = found
            tried.update(id(node.op) for node in chunked)
            if chunks:
                fusion = pipeline(stream, chunked, min(chunks, stream.period, MOST_CHUNKS))
                best = order(fusion, rates)
            else:
                fusion, best = _best_count(stream, chunked, best, rates)
    return best


def _read_by_many(fusion: Fusion) -> set[int]:
    """The ops whose result library calls read in more phases than one forward and its backward.

    Only the first could take chunks. The others would need them put together again.
    """
    phases: dict[int, set[int]] = defaultdict(set)
    for node in fusion.nodes:
        for tensor in node.inputs if node.op.kind is Kind.LIBRARY else ():
            phases[id(viewed(tensor).op)].add(node.scope.phase)
    return {op for op, own in phases.items() if len(own) > 2}


def without_streams(fusion: Fusion) -> Fusion:
    """Drops the Stream axes that were set by hand."""
    if not any(map(hand_mark, fusion.nodes)):
        return fusion
    return rewrite(fusion, lambda node, inputs: inputs if hand_mark(node) else None)


def _best_count(
    stream: Stream, chunked: set[Node], best: Ordered, rates: Rates
) -> tuple[Fusion, Ordered]:
    fusion, gain = stream.fusion, _GAIN * sum(best.stalls.get(node, 0) for node in chunked)
    launches = rates.kernel_seconds * sum(node.op.kind is Kind.LIBRARY for node in chunked)
    for count in _COUNTS:
        # Twice the chunks halve the waits at best, and double the launches.
        if count > stream.period or sum(best.stalls.values()) / 2 < gain + launches * count / 2:
            break
        cut = pipeline(stream, chunked, count)
        ordered = order(cut, rates)
        if ordered.seconds >= best.seconds - gain:
            break  # the next doubling would gain less still
        fusion, best = cut, ordered
    return fusion, best


def _period(tensors: Sequence[Tensor], axis: int) -> int:
    return min(width(tensor.placed, axis) for tensor in tensors)


def _pipeline_around(fusion: Fusion, exposed: Sequence[Node]) -> tuple[Stream, set[Node]] | None:
    """An axis that the first exposed collective shares with a GEMM, and the nodes to cut along it.

    The axis that travels outermost comes first, since its chunks need no packing.
    """
    first = exposed[0]
    assert isinstance(first.op, Collective)
    sides = first.inputs + first.outputs
    for axis in dict.fromkeys((first.op.scattered, first.op.gathered, *range(len(sides[0].shape)))):
        if axis is None or _period(sides, axis) < 2:
            continue
        stream = Stream(fusion, sides[0], axis, _period(sides, axis))
        # One search from all of them, and one back: each may reach far along a residual stream.
        cuttable = {node for node in exposed if stream.can_chunk(node)}
        gemms = {g for g in stream.nearest(cuttable, Kind.LIBRARY) if not _gathers_weight(g)}
        served = cuttable & stream.nearest(gemms, Kind.COLLECTIVE)
        if first in served:
            seeds = served | gemms
            return stream, stream.region(seeds)
    return None


def _gathers_weight(gemm: Node) -> bool:
    """A pipeline would keep all its `Stored` weights gathered at once."""
    for tensor in gemm.inputs:
        while (
            tensor.node
            and tensor.node.op.kind in (Kind.VIEW, Kind.POINTWISE)
            and len(tensor.node.inputs) == 1
        ):
            tensor = tensor.node.inputs[0]
        if isinstance(tensor.op, Communicating) and tensor.op.source.has_stored:
            return True
    return False


def _chunk_by_hand(fusion: Fusion) -> Fusion:
    """Cuts each tensor with a Stream axis, and all GEMMs and collectives that the axis reaches."""
    # An op stays the same object when its node is copied. A pipeline drops the marks that it cuts.
    marks = {id(op): op for op in map(hand_mark, fusion.nodes) if op}
    for op in marks.values():
        if mark := next((node for node in fusion.nodes if node.op is op), None):
            fusion = _chunk_at(fusion, mark, op.axis, op.chunks)
    return without_streams(fusion)


def _chunk_at(fusion: Fusion, mark: Node, axis: int, chunks: int) -> Fusion:
    def around(period: int) -> tuple[Stream, set[Node]]:
        stream = Stream(fusion, mark.outputs[0], axis, period)
        if not stream.can_chunk(mark):
            return stream, set()
        seeds, added = set[Node](), {mark}
        while added:
            seeds |= added
            added = {n for kind in BARRIERS for n in stream.nearest(added, kind)} - seeds
        return stream, seeds

    # Of the widths that the axis has in any collective, take the one that cuts the most nodes.
    if min(chunks, width(mark.outputs[0].placed, axis)) < 2 or not mark.outputs[0].size:
        return fusion
    extent = mark.outputs[0].shape[axis]
    periods = {
        width(tensor.placed, i)
        for node in fusion.nodes
        if node is mark or (isinstance(node.op, Collective) and not isinstance(node.op, Chunk))
        for tensor in node.inputs + node.outputs
        for i, n in enumerate(tensor.shape)
        if n == extent
    }
    options = [around(period) for period in sorted(periods, reverse=True) if period > 1]
    stream, seeds = max(options, key=lambda option: len(option[1]))
    if not seeds:
        return fusion
    return pipeline(stream, stream.region(seeds), min(chunks, stream.period, MOST_CHUNKS))
