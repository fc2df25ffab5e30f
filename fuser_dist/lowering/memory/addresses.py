"""Gives every buffer an address, sharing memory between those that are never live together."""

import bisect
import heapq
import math
from collections import Counter
from collections.abc import Mapping, Sequence

from fuser_dist.ir.dtypes import FLOATS
from fuser_dist.plan.buffers import Buffer, Memory, Place, Role
from fuser_dist.plan.steps import Start, Step, Wait

ALIGNMENT = 256
_RESULTS_TRIED = 16
_LEEWAY = 1.005
_ENDLESS = 1 << 100  # bytes


class _Space:
    """The arena, or a result that temporaries may borrow until it is written."""

    def __init__(self, slot: int, size: int, free_until: float) -> None:
        self.slot, self.size, self.free_until = slot, size, free_until
        self.gaps = [(size, 0)]  # the length and start of each, in order
        self.ends, self.starts = {0: size}, {size: 0}  # of the gap that starts, or ends, there

    def take(self, nbytes: int) -> int | None:
        """The start of the smallest gap that holds `nbytes`, which are then in use."""
        i = bisect.bisect_left(self.gaps, (nbytes, 0))
        if i == len(self.gaps):
            return None
        start = self.gaps[i][1]
        self._open(start + nbytes, self._close(start))
        return start

    def give_back(self, start: int, end: int) -> None:
        if start in self.starts:
            self._close(start := self.starts[start])
        self._open(start, self._close(end) if end in self.ends else end)

    def _open(self, start: int, end: int) -> None:
        if start < end:
            self.ends[start], self.starts[end] = end, start
            bisect.insort(self.gaps, (end - start, start))

    def _close(self, start: int) -> int:
        """Forgets the gap that starts there, and returns its end."""
        end = self.ends.pop(start)
        del self.starts[end], self.gaps[bisect.bisect_left(self.gaps, (end - start, start))]
        return end


def padded(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def plan_memory(
    steps: Sequence[Step],
    inputs: int,
    results: Sequence[Place],
    rank: int,
    keep_received: bool,
    held: Mapping[Buffer, tuple[int, int]] | None = None,
) -> Memory:
    """Sets the slot and start of each buffer. A transfer's buffers live until its `Wait`.

    `keep_received` is for a rank that runs alone, whose graphs leave the transfers out. What
    they would write must then hold plausible data from an earlier run. So it shares memory only
    with what transfers of the same kind and size write, and indices share none.

    A `held` buffer lives from one step to another at least, since a loop repeats those steps.
    """
    lives, hosts = lifetimes(steps, results, rank, held)
    pools: dict[object, dict[Buffer, None]] = {}
    for buffer, kind in _received(steps).items() if keep_received else ():
        if buffer.role is Role.TEMPORARY:
            pools.setdefault(kind, {})[buffer] = None
        elif buffer in lives:
            lives[buffer][0] = -1  # so it is lent to no temporary
    pooled = {buffer for pool in pools.values() for buffer in pool}

    by_role = {role: [buffer for buffer in lives if buffer.role is role] for role in Role}
    for slot, buffer in enumerate(by_role[Role.RESULT], inputs):
        buffer.slot = slot
    arena_slot = inputs + len(by_role[Role.RESULT])
    temporaries = [buffer for buffer in by_role[Role.TEMPORARY] if buffer not in pooled]
    sizes = _with_leeway(by_role[Role.RESULT], temporaries)
    pairs = zip(by_role[Role.RESULT], sizes, strict=True)
    lenders = [_Space(buffer.slot, size, lives[buffer][0]) for buffer, size in pairs]
    arena_bytes = _share(temporaries, lives, lenders, arena_slot)
    for pool in pools.values():
        nbytes = _share(list(pool), lives, [], arena_slot)
        for buffer in pool:
            buffer.start += arena_bytes
        arena_bytes += nbytes

    starts: dict[bytes, int] = {}
    constants = bytearray()
    for buffer in by_role[Role.CONSTANT]:
        if buffer.data not in starts:
            starts[buffer.data] = len(constants)
            constants += buffer.data.ljust(padded(len(buffer.data)), b"\0")
        buffer.slot, buffer.start = arena_slot + 1, starts[buffer.data]
    for guest, (host, start) in hosts.items():
        guest.slot, guest.start = host.slot, host.start + start
    return Memory(sizes, arena_bytes, bytes(constants))


def lifetimes(
    steps: Sequence[Step],
    results: Sequence[Place],
    rank: int,
    held: Mapping[Buffer, tuple[int, int]] | None = None,
) -> tuple[dict[Buffer, list[int]], dict[Buffer, tuple[Buffer, int]]]:
    """The first and last step of each buffer; and apart from those, the ones inside another."""
    lives: dict[Buffer, list[int]] = {p.buffer: [len(steps), len(steps)] for p in results}
    for time, step in enumerate(steps):
        for place in step.places:
            life = lives.setdefault(place.buffer, [time, time])
            life[:] = min(life[0], time), max(life[1], time)

    hosts = _in_place_transfers(steps, rank)
    for buffer, (first, last) in (held or {}).items():
        if buffer in lives:
            if lives[buffer][1] <= last:  # the next microbatch needs it as it was
                hosts.pop(buffer, None)
            lives[buffer] = [min(lives[buffer][0], first), max(lives[buffer][1], last)]
    for guest, (host, _) in hosts.items():
        life = lives.pop(guest)
        lives[host] = [min(lives[host][0], life[0]), max(lives[host][1], life[1])]
    return lives, hosts


def _with_leeway(results: Sequence[Buffer], temporaries: Sequence[Buffer]) -> tuple[int, ...]:
    """The results' sizes. Each grows to fit a temporary that is only a few rows larger."""
    wanted = [0, *sorted({buffer.nbytes for buffer in temporaries})]
    return tuple(
        padded(max(b.nbytes, wanted[bisect.bisect_right(wanted, b.nbytes * _LEEWAY) - 1]))
        for b in results
    )


def _received(steps: Sequence[Step]) -> dict[Buffer, object]:
    """The buffers that hold other ranks' data, each with a key that equal ones share."""
    return {
        place.buffer: (step.transfer.routine, place.dtype, place.buffer.nbytes)
        if place.dtype in FLOATS
        else place.buffer
        for step in steps
        if isinstance(step, Start) and step.transfer.routine != "allreduce"
        for place in step.writes
    }


def _in_place_transfers(steps: Sequence[Step], rank: int) -> dict[Buffer, tuple[Buffer, int]]:
    """Temporaries that lie inside a collective's result, at that byte, which saves it a copy."""
    last_read = {p.buffer: step for step in steps if not isinstance(step, Wait) for p in step.reads}
    starts = [step for step in steps if isinstance(step, Start)]
    transfers = Counter(place.buffer for start in starts for place in start.places)
    hosts: dict[Buffer, tuple[Buffer, int]] = {}
    for start in starts:
        routine = start.transfer.routine
        if routine not in ("allreduce", "allgather") or len(start.reads) > 1:
            continue
        source, result = (place.buffer for place in start.places)
        fills = all(p.buffer.nbytes == p.nbytes for p in start.places)
        private = transfers[source] == transfers[result] == 1 and result.role is not Role.INPUT
        spent = routine == "allgather" or last_read[source] is start
        own = start.transfer.group.index(rank) * source.nbytes if routine == "allgather" else 0
        if fills and private and spent and source.role is Role.TEMPORARY and own % 16 == 0:
            hosts[source] = result, own
    return hosts


def _share(
    buffers: Sequence[Buffer], lives: dict[Buffer, list[int]], lenders: list[_Space], slot: int
) -> int:
    """Places temporaries as they come to life, and returns the size of the arena."""
    arena, peak = _Space(slot, _ENDLESS, math.inf), 0
    lenders.sort(key=lambda space: space.free_until)
    deadlines = [space.free_until for space in lenders]
    held: list[tuple[int, int, _Space, tuple[int, int]]] = []  # a heap, by the time of death
    ordered = sorted(buffers, key=lambda buffer: (lives[buffer][0], -buffer.nbytes))
    for serial, buffer in enumerate(ordered):
        birth, death = lives[buffer]
        while held and held[0][0] < birth:
            _, _, space, stretch = heapq.heappop(held)
            space.give_back(*stretch)
        if not (nbytes := padded(buffer.nbytes)):
            buffer.slot, buffer.start = slot, 0
            continue
        first = bisect.bisect_right(deadlines, death)
        choices = sorted(lenders[first : first + _RESULTS_TRIED], key=lambda space: space.size)
        for space in (*choices, arena):
            if (start := space.take(nbytes)) is not None:
                break
        assert start is not None
        buffer.slot, buffer.start = space.slot, start
        heapq.heappush(held, (death, serial, space, (start, start + nbytes)))
        peak = max(peak, start + nbytes) if space is arena else peak
    return peak
