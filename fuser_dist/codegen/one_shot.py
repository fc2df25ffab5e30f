"""A small all-reduce through mailboxes, as the start of a kernel or as a kernel of its own."""

from dataclasses import replace
from typing import NamedTuple

from fuser_dist.codegen.indexer import Indexer
from fuser_dist.codegen.launch import Argument, Launch, Number, Peers, Pointer, Prologue
from fuser_dist.codegen.loop_nest import LoopNest
from fuser_dist.codegen.peers import CONTROL_BYTES, MAILBOXES, MOST_SEATS
from fuser_dist.codegen.printer import Printer, header
from fuser_dist.codegen.segment import Frame, Segment
from fuser_dist.codegen.sweep import ceil_div
from fuser_dist.codegen.values import stored_type
from fuser_dist.ir.dtypes import INT32, DType
from fuser_dist.ir.layout import VECTOR_BYTES
from fuser_dist.mesh.parallel_type import ParallelType as P

WIRE_FACTOR = 2  # half of each word is its stamp
MOST_BYTES = MAILBOXES.nbytes // 2 // MOST_SEATS // WIRE_FACTOR
COUNTS_START = CONTROL_BYTES - 4096

_THREADS = 128
_MOST_BLOCKS = 32  # they wait for each other, so all must find room at once
_MOST_THREADS = 512  # of a block: each needs registers for the terms of all members
_MOST_PARCELS = 4  # of one thread
_PREFETCHERS = 16  # blocks


class OneShot(NamedTuple):
    """For a kernel whose last places are the `prefetched` ones, and then those of a `Meeting`."""

    dtype: DType
    combine: str
    members: int
    nbytes: int
    offsets: tuple[int, int]  # the bytes before the source and the result, in their buffers
    prefetched: tuple[range, ...] = ()  # of the bytes of their buffers

    @property
    def parcels(self) -> int:
        return ceil_div(self.nbytes, VECTOR_BYTES)

    def prologue(self, goes_on: bool = True) -> Prologue:
        constants = (
            f"constexpr int MAILBOXES_START = {MAILBOXES.start}, COUNTS_START = {COUNTS_START};\n"
            f"constexpr int SEATS = {MOST_SEATS}, SLOT_PARCELS = {MOST_BYTES // VECTOR_BYTES};"
        )
        parameters: list[tuple[str, Argument]] = [
            ("const __grid_constant__ Peers peers", Peers()),
            ("const char* term", Pointer(-3, self.offsets[0])),
            ("char* total", Pointer(-2, self.offsets[1])),
            ("int term_bytes", Number(self.nbytes, INT32)),
        ]
        fetches = []
        for i, span in enumerate(self.prefetched):
            start, count = (
                Pointer(i - len(self.prefetched) - 3, span.start),
                Number(len(span), INT32),
            )
            parameters += [(f"const char* ahead{i}", start), (f"int ahead{i}_bytes", count)]
            fetches.append(f"prefetch(ahead{i}, ahead{i}_bytes, blocks)")
        kinds = stored_type(self.dtype), self.combine.capitalize(), self.members, int(goes_on)
        lines = (
            f"const int blocks = gridDim.x - {_PREFETCHERS * bool(fetches)};",
            *[f"if (blockIdx.x >= blocks) return {', '.join(fetches)};"] * bool(fetches),
            "all_reduce<{}, {}, {}, {}>(peers, term, total, term_bytes, blocks);".format(*kinds),
        )
        return Prologue((header("peers"), constants, header("mailbox")), tuple(parameters), lines)

    def completed(self, launch: Launch) -> Launch | None:
        """A launch that has the `prologue`, with all its blocks. None if its shape is unfit."""
        (blocks, more), threads = launch.grid, launch.block[0] * launch.block[1]
        is_plain = more == launch.cluster == 1 and not launch.persistent
        is_small = blocks <= _MOST_BLOCKS and threads <= _MOST_THREADS
        if not (is_plain and is_small and self.parcels <= _MOST_PARCELS * blocks * threads):
            return None
        return replace(launch, grid=(blocks + _PREFETCHERS * bool(self.prefetched), 1))

    def alone(self) -> Launch:
        nest = LoopNest.over(None, parcel=self.parcels)
        nest.tile(nest.axes[0], P.BIDx, (_THREADS, P.TIDx))
        nothing = Segment("one_shot", Frame((), ()), (), (), (), (), frozenset(), ())
        indexer = Indexer(nothing, (), 1, prologue=self.prologue(goes_on=False))
        launch = self.completed(Printer(indexer).launch("one_shot", nest))
        assert launch is not None
        return launch
