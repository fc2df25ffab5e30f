"""A small all-reduce through mailboxes, as the start of a kernel or as a kernel of its own."""

from typing import NamedTuple

from fuser_dist.codegen.indexer import VECTOR_BYTES, Indexer
from fuser_dist.codegen.launch import Launch, Number, Peers, Pointer, Prologue
from fuser_dist.codegen.loop_nest import LoopNest
from fuser_dist.codegen.peers import CONTROL_BYTES, MAILBOXES, MOST_SEATS
from fuser_dist.codegen.printer import Printer, header
from fuser_dist.codegen.segment import Frame, Segment
from fuser_dist.codegen.sweep import ceil_div
from fuser_dist.codegen.values import stored_type
from fuser_dist.ir.dtypes import INT32, DType
from fuser_dist.mesh.parallel_type import ParallelType as P

WIRE_FACTOR = 2  # half of each word is its stamp
MOST_BYTES = MAILBOXES.nbytes // 2 // MOST_SEATS // WIRE_FACTOR
COUNTS_START = CONTROL_BYTES - 4096

_THREADS = 128
_MOST_BLOCKS = 32  # they wait for each other, so all must find room at once
_MOST_THREADS = 512  # of a block: each needs registers for the terms of all members
_MOST_PARCELS = 4  # of one thread


class OneShot(NamedTuple):
    dtype: DType
    combine: str
    members: int
    nbytes: int

    @property
    def parcels(self) -> int:
        return ceil_div(self.nbytes, VECTOR_BYTES)

    def prologue(self, source: int, result: int, goes_on: bool = True) -> Prologue:
        """For a kernel whose last places are those of a `Meeting`, with these offsets."""
        constants = (
            f"constexpr int MAILBOXES_START = {MAILBOXES.start}, COUNTS_START = {COUNTS_START};\n"
            f"constexpr int SEATS = {MOST_SEATS}, SLOT_PARCELS = {MOST_BYTES // VECTOR_BYTES};"
        )
        kinds = stored_type(self.dtype), self.combine.capitalize(), self.members, int(goes_on)
        return Prologue(
            (header("peers"), constants, header("mailbox")),
            (
                ("const __grid_constant__ Peers peers", Peers()),
                ("const char* term", Pointer(-3, source * self.dtype.itemsize)),
                ("char* total", Pointer(-2, result * self.dtype.itemsize)),
                ("int term_bytes", Number(self.nbytes, INT32)),
            ),
            "all_reduce<{}, {}, {}, {}>(peers, term, total, term_bytes);".format(*kinds),
        )

    def suits(self, launch: Launch) -> bool:
        """Whether a kernel of this shape can start with it."""
        blocks, threads = launch.grid[0] * launch.grid[1], launch.block[0] * launch.block[1]
        is_small = blocks <= _MOST_BLOCKS and threads <= _MOST_THREADS and launch.cluster == 1
        return is_small and self.parcels <= _MOST_PARCELS * blocks * threads

    def alone(self, source: int, result: int) -> Launch:
        nest = LoopNest.over(None, parcel=self.parcels)
        nest.tile(nest.axes[0], P.BIDx, (_THREADS, P.TIDx))
        nothing = Segment("one_shot", Frame((), ()), (), (), (), (), frozenset(), ())
        indexer = Indexer(nothing, (), 1, prologue=self.prologue(source, result, goes_on=False))
        return Printer(indexer).launch("one_shot", nest)
