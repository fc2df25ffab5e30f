"""Derives a tensor's three domains from its sharding and its hand schedule, for one rank."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fuser_dist.ir.domains import Domains, IterDomain, Split
from fuser_dist.ir.nodes import Kind, Tensor
from fuser_dist.lowering.spmd.moves import Collective
from fuser_dist.mesh.cuts import Cuts
from fuser_dist.mesh.parallel_type import ParallelType


class Schedule(NamedTuple):
    """What travels beside a result's sharding: the axes its op reduced, and its hand schedule."""

    reduced: tuple[tuple[int, int], ...] = ()
    by_hand: Domains | None = None


def finalize(tensor: Tensor, schedule: Schedule, rank: int) -> Domains:
    sharding = tensor.placed
    local = sharding.local_shape(rank) if sharding.holds(rank) else sharding.largest_shape()
    hand = schedule.by_hand
    given = [axis for axis in hand.logical if not axis.is_reduction] if hand else None
    twins: dict[IterDomain, IterDomain] = {}  # from the pieces of the hand schedule to the new ones
    logical = [IterDomain(extent) for extent in tensor.shape]
    for i, axis in enumerate(logical):
        cuts = sharding.cuts[i]
        if given and _spells(given[i], cuts):
            _replay(given[i], axis, local[i], twins)
        elif cuts:
            rest = _cut(axis, cuts, local[i])
            if given and not _devices(given[i]):
                _replay(given[i], rest, rest.extent, twins)

    spread = _reduced_over(tensor)
    for position, extent in schedule.reduced:
        logical.insert(position, IterDomain(extent, is_reduction=True))
    reductions = [axis for axis in logical if axis.is_reduction]
    for name, size in spread:
        if not reductions:
            logical.append(IterDomain(size, is_reduction=True))
            reductions.append(logical[-1])
        whole = reductions[0].pieces()[-1]
        _device_piece(whole, name, size, -(-whole.extent // size))
        reductions = (
            reductions
            if reductions[0].pieces()[-1].parallel_type is ParallelType.Serial
            else reductions[1:]
        )

    pieces = [piece for axis in logical for piece in axis.pieces()]
    devices = sorted(
        (p for p in pieces if p.is_device), key=lambda p: p.parallel_type.value, reverse=True
    )
    serial = _in_hand_order(
        [p for p in pieces if not p.is_device], hand.loop if hand else [], twins
    )
    streams = [p for p in serial if p.parallel_type is ParallelType.Stream]
    loop = devices + streams + [p for p in serial if p not in streams]
    allocation = None
    if hand and hand.chosen_allocation is not None:
        allocation = _in_hand_order(pieces, hand.allocation, twins)
    return Domains(logical, loop, allocation)


def _device_piece(axis: IterDomain, name: str, size: int, left: int) -> IterDomain:
    """Puts `size` ranks on the outside of `axis`, and returns the piece of extent `left` within."""
    device = ParallelType.of_mesh_axis(name)
    if axis.extent == size and left == 1:
        axis.parallelize(device)
        return axis
    split = Split(axis, size, inner=False)
    split.outer.parallelize(device)
    split.inner.extent = left
    return split.inner


def _cut(axis: IterDomain, cuts: Cuts, local: int) -> IterDomain:
    """A device piece for each cut, inside a piece for the groups that all of them share. What is
    left has the extent that this rank owns of a group."""
    groups = math.gcd(*(cut.repeat for cut in cuts))
    if groups > 1:
        axis, local = Split(axis, groups, inner=False).inner, local // groups
    for i, cut in enumerate(cuts, 1):
        later = math.prod(other.size for other in cuts[i:])
        axis = _device_piece(axis, cut.axis, cut.size, local * later)
    return axis


def _devices(axis: IterDomain) -> list[IterDomain]:
    return [piece for piece in axis.pieces() if piece.is_device]


def _spells(given: IterDomain, cuts: Cuts) -> bool:
    """Whether the device pieces of a hand schedule are just these cuts."""
    pieces = [(p.parallel_type.mesh_axis, p.extent) for p in _devices(given)]
    return [piece for piece in pieces if piece[1] != 1] == [(cut.axis, cut.size) for cut in cuts]


def _replay(
    given: IterDomain, axis: IterDomain, owned: int, twins: dict[IterDomain, IterDomain]
) -> None:
    """Repeats a hand schedule's splits on `axis`, of which this rank has `owned` elements."""
    split = given.use
    if not isinstance(split, Split):
        twins[given] = axis
        if given.parallel_type.is_outside_kernel and not axis.is_device:
            axis.parallelize(given.parallel_type)
        return
    if axis.is_device:  # nothing is left of it to split
        return
    again = Split(axis, split.factor, split.by_inner)
    shares = again.outer.extent, again.inner.extent
    if _devices(given):
        outer, inner = (
            [piece.extent for piece in side.pieces() if not piece.is_device]
            for side in (split.outer, split.inner)
        )
        if not outer or not inner:
            shares = (owned, 1) if outer else (1, owned)
        elif _devices(split.inner):
            shares = math.prod(outer), -(-owned // max(math.prod(outer), 1))
        else:
            shares = -(-owned // max(split.inner.extent, 1)), split.inner.extent
    sides = zip((split.outer, split.inner), (again.outer, again.inner), shares, strict=True)
    for side, twin, share in sides:
        twin.extent = share * math.prod(piece.extent for piece in _devices(side))
        _replay(side, twin, share, twins)


def _in_hand_order(
    pieces: Sequence[IterDomain], given: Sequence[IterDomain], twins: dict[IterDomain, IterDomain]
) -> list[IterDomain]:
    """`pieces` in the order of their twins. One without a twin stays before its next piece."""
    rank = {twins[axis]: i for i, axis in enumerate(given) if axis in twins}
    following = len(given)
    for piece in reversed(pieces):
        following = rank.setdefault(piece, following)
    return sorted(pieces, key=rank.__getitem__)


def _reduced_over(tensor: Tensor) -> list[tuple[str, int]]:
    """The mesh axes, with their sizes, over which collectives have just combined `tensor`."""
    found: list[tuple[str, int]] = []
    size = tensor.size
    while tensor.node and tensor.node.inputs and tensor.size == size:
        op = tensor.node.op
        if isinstance(op, Collective) and op.source.mesh is not None:
            gone = [name for name in op.source.pending if name not in op.target.pending]
            found += [(name, op.source.mesh.extent(name)) for name in gone]
        elif op.kind is not Kind.VIEW and (
            op.kind is not Kind.POINTWISE or any(t.shape for t in tensor.node.inputs[1:])
        ):
            break
        tensor = tensor.node.inputs[0]
    return found
