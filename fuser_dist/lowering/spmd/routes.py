"""The cheapest chain of moves from one sharding to another."""

import heapq
import itertools
import math
from collections.abc import Iterator
from functools import lru_cache

from fuser_dist.ir.dtypes import DType
from fuser_dist.ir.nodes import Stretches
from fuser_dist.ir.target import Rates
from fuser_dist.lowering.spmd.moves import Collective, Communicating, Exchange, Move, Narrow
from fuser_dist.lowering.spmd.splices import Splice
from fuser_dist.mesh.cuts import Cuts, same_owners
from fuser_dist.mesh.device_mesh import DeviceMesh
from fuser_dist.mesh.sharding import Sharding
from fuser_dist.plan.cost import bus_share, link_between

# A route goes by the share of the global tensor that one rank sends, weighed by how slow its link
# is. So a larger batch keeps its route. This much on top lets fewer steps win a tie.
_PRICE_OF_A_STEP = 1e-9
_LATENCY_FELT = 1 / 8  # the rest is mostly hidden, or shared in a bucket


def move_price(move: Move, dtype: DType, rates: Rates) -> float:
    """In seconds, for comparing the options of an op."""
    if not isinstance(move, Communicating) or not (nbytes := move.nbytes(dtype)):
        return 0.0
    ranks, latency, rate = _link(move, rates)
    return latency * _LATENCY_FELT + nbytes * bus_share(move.routine, ranks) / rate


@lru_cache(maxsize=4096)
def route_price(source: Sharding, target: Sharding, dtype: DType, rates: Rates) -> float:
    return sum(move_price(move, dtype, rates) for move in route(source, target, rates))


def _link(move: Communicating, rates: Rates) -> tuple[int, float, float]:
    """The number of ranks that take part, and their link's latency and rate."""
    group = move.last_group
    return len(group), *link_between(move.routine, group, rates)


@lru_cache(maxsize=4096)
def route(source: Sharding, target: Sharding, rates: Rates) -> tuple[Move, ...]:
    if source.mesh is None:
        return () if target.mesh is None else (Narrow(source, target),)
    if source.mesh != target.mesh:
        return _between_meshes(source, target, rates)
    ticket = itertools.count()
    frontier: list[tuple[float, int, Sharding, tuple[Move, ...]]] = [(0, -1, source, ())]
    visited = set()
    while True:
        price, _, state, moves = heapq.heappop(frontier)
        if state.same_owners(target):
            return moves
        if state not in visited:
            visited.add(state)
            for cost, move in _moves(state, target):
                if isinstance(move, Communicating):
                    cost *= rates.link_bytes / _link(move, rates)[2]
                entry = (price + cost + _PRICE_OF_A_STEP, next(ticket), move.target, (*moves, move))
                heapq.heappush(frontier, entry)


def _ranks(cuts: Cuts) -> int:
    return math.prod(cut.size for cut in cuts)


def _moves(state: Sharding, target: Sharding) -> Iterator[tuple[float, Move]]:
    assert state.mesh is not None
    share = 1 / math.prod(map(_ranks, state.cuts))
    if not state.pending:
        # Each rank can fetch its new part from the owners. A tie goes to the collectives.
        axes = tuple(sorted({*state.cut_axes, *target.cut_axes}))
        fetched = 1 / math.prod(map(_ranks, target.cuts))
        yield fetched + 100 * _PRICE_OF_A_STEP, Exchange(state, target, "sendrecv", axes)
    for count in range(1, len(state.pending) + 1):
        for axes in itertools.combinations(state.pending, count):
            ranks = math.prod(map(state.mesh.extent, axes))
            after = state.with_pending(tuple(a for a in state.pending if a not in axes))
            yield 2 * share * (1 - 1 / ranks), Collective(state, after, "allreduce", axes)

    for axis, (have, want) in enumerate(zip(state.cuts, target.cuts, strict=True)):
        for keep in range(len(have)):
            axes, after = tuple(c.axis for c in have[keep:]), state.with_cuts(axis, have[:keep])
            yield (
                share * (_ranks(have[keep:]) - 1),
                Collective(state, after, "allgather", axes, axis),
            )
        if not same_owners(state.shape[axis], have, want[: len(have)]):
            ours, theirs = ({cut.axis for cut in cuts} for cuts in (have, want))
            if not state.pending and ours == theirs & set(state.cut_axes):
                whole = Stretches(axis, ((0, range(state.shape[axis])),))
                splice = Splice.of([state], whole, state.with_cuts(axis, want))
                yield splice.size / max(math.prod(state.shape), 1) + 10 * _PRICE_OF_A_STEP, splice
            continue
        # Only cuts that the target has next are ever added.
        for stop in range(len(have) + 1, len(want) + 1):
            added = want[len(have) : stop]
            axes, after = tuple(c.axis for c in added), state.with_cuts(axis, want[:stop])
            sent = share * (1 - 1 / _ranks(added))
            if set(axes).isdisjoint(state.cut_axes + state.pending):
                yield 0, Narrow(state, after)
            if set(axes) <= set(state.pending):
                after = after.with_pending(tuple(a for a in state.pending if a not in axes))
                yield sent, Collective(state, after, "reduce_scatter", axes, None, axis)
            for other, cuts in enumerate(state.cuts):
                if tuple(cut.axis for cut in cuts[-len(axes) :]) == axes:
                    after = after.with_cuts(other, cuts[: -len(axes)])
                    yield sent, Collective(state, after, "alltoall", axes, other, axis)


def _between_meshes(source: Sharding, target: Sharding, rates: Rates) -> tuple[Move, ...]:
    assert source.mesh is not None and target.mesh is not None
    if not source.pending:
        return (Exchange.between(source, target),)
    if target.mesh.size == 1 and not any(source.cuts):
        (wanted,), first = target.mesh.ranks.flat, source.mesh.ranks.flat[0]
        mesh = target.mesh if wanted in source.mesh else DeviceMesh([first])
        summed = Sharding.replicated(mesh, source.shape)
        reduction = Collective(source, summed, "reduce", source.pending)
        return (reduction, *route(summed, target, rates))
    summed = source.with_pending(())
    return (*route(source, summed, rates), *route(summed, target, rates))
