"""The arena that the ranks of a node open to each other, and what a kernel is told of it.

headers/peers.cuh is the device's side, and docs/peer-memory.md states the protocol.
"""

from collections.abc import Sequence
from typing import NamedTuple

MOST_PEERS = 8  # in one group, this rank included
MOST_SEATS = 64  # ranks of one node
ONE_SHOT = "one shot"  # the `meeting` of an all-reduce that goes through the mailboxes
ROUTED = "routed"  # and of a transfer whose second operand marks the rows that travel
CONTROL_BYTES = 2 << 20  # at the start of the arena: flags and counters, which start as zeros


class Region(NamedTuple):
    start: int
    nbytes: int

    def followed_by(self, nbytes: int) -> "Region":
        return Region(self.start + self.nbytes, nbytes)


MAILBOXES = Region(CONTROL_BYTES, 16 << 20)  # two, with a slot for each seat
WINDOW = MAILBOXES.followed_by(256 << 20)  # what the other ranks read during a meeting
ARENA_BYTES = WINDOW.start + WINDOW.nbytes


class PeerWords(NamedTuple):
    """`Peers` of peers.cuh. The members are in the order of their group."""

    arenas: Sequence[int]  # the address of each member's, in this process
    seats: Sequence[int]  # each member's number in its node
    me: int
    abort: int  # the address of a 32-bit word. Once it is not zero, no kernel waits.
    mirrored: bool = False  # whether this rank runs alone, and its own arena stands for all
    latency_ns: int = 0  # of emulated links. Without them, this and the next two are zero.
    bytes_per_us: int = 0
    late_ns: int = 0  # by which the member after this one is late for every meeting

    def words(self) -> list[int]:
        unused = [0] * (MOST_PEERS - len(self.arenas))
        return [*self.arenas, *unused, *self.seats, *unused, *map(int, self[2:])]
