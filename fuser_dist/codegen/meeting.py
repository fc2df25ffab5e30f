"""How a transfer through peer memory is cut into pieces, and the kernel that makes one alone."""

from typing import NamedTuple

from fuser_dist.codegen.launch import Argument, Launch, Number, Peers, Pointer
from fuser_dist.codegen.peers import WINDOW
from fuser_dist.codegen.printer import header
from fuser_dist.codegen.sweep import ceil_div
from fuser_dist.codegen.values import stored_type
from fuser_dist.ir.dtypes import INT32, DType
from fuser_dist.ir.target import Target

_SOURCE, _RESULT = -3, -2  # among a kernel's places
HEADERS = "peers", "meeting"
RUN_BYTES = 512
LONGEST_ROW = 1 << 17  # bytes
_MOST_PIECES = 1024  # of one part
_PARCEL_RUNS = 8
_BAND_ROWS = 256
_ROWS_AT_ONCE = 2048  # of all parts' bands together, for a product's tiles to share their operands
_GATHERED_STRIP_BYTES = 1024
_WARPS = 12  # in a block of the kernel that does nothing else


class Errand(NamedTuple):
    """A transfer as meeting.cuh sees it. All members cut it into the same pieces."""

    routine: str
    dtype: DType
    ranks: int
    whole_bytes: int  # of its larger buffer
    row_bytes: int
    order: str  # as `Meeting.order`
    offsets: tuple[int, int]  # the bytes before the source and the result, in their buffers

    @property
    def part_bytes(self) -> int:
        """The last parts of an all-reduce may be shorter."""
        if self.routine != "allreduce":
            return self.whole_bytes // self.ranks
        return ceil_div(self.whole_bytes, self.ranks * self.row_bytes) * self.row_bytes

    @property
    def strip_bytes(self) -> int:
        """A product checks once for each strip that it gathers, so those are wider."""
        widest = _GATHERED_STRIP_BYTES if self.routine == "allgather" else RUN_BYTES
        return min(widest, ceil_div(self.row_bytes, RUN_BYTES) * RUN_BYTES)

    @property
    def part_rows(self) -> int:
        return ceil_div(self.part_bytes, self.row_bytes)

    @property
    def band_rows(self) -> int:
        rows, strips = _BAND_ROWS, ceil_div(self.row_bytes, self.strip_bytes)
        while self.routine != "allgather" and 2 * rows * self.ranks <= _ROWS_AT_ONCE:
            rows *= 2
        while ceil_div(self.part_rows, rows) * strips > _MOST_PIECES:
            rows *= 2
        return min(rows, ceil_div(self.part_rows, _PARCEL_RUNS) * _PARCEL_RUNS)

    def parameters(self, lead_rows: int, product_rows: int) -> list[tuple[str, Argument]]:
        """The fields of `Meeting`, each as a kernel's parameter and what to pass for it.

        A gather brings `lead_rows` side by side. The product reads or writes `product_rows`.
        """
        numbers = {
            "whole_bytes": self.whole_bytes,
            "part_bytes": self.part_bytes,
            "part_rows": self.part_rows,
            "band_rows": self.band_rows,
            "bands": (bands := ceil_div(self.part_rows, self.band_rows)),
            "lead": min(ceil_div(lead_rows * bands, self.part_rows), self.ranks * bands),
            "product_rows": product_rows,
        }
        return [
            ("const __grid_constant__ Peers peers", Peers()),
            ("const char* source", Pointer(_SOURCE, self.offsets[0])),
            ("char* result", Pointer(_RESULT, self.offsets[1])),
            *((f"uint32 {name}", Number(value, INT32)) for name, value in numbers.items()),
        ]

    @property
    def declaration(self) -> str:
        """The statement that makes `meeting` of those parameters."""
        element = "char" if self.routine == "allgather" else stored_type(self.dtype)
        sizes = self.ranks, self.row_bytes, self.strip_bytes, WINDOW.start
        kind = f"Meeting<{element}, {self.routine.upper()}, {', '.join(map(str, sizes))}>"
        names = (declared.split()[-1] for declared, _ in self.parameters(1, 0))
        return f"const {kind} meeting = {{{', '.join(names)}}};"


def alone(errand: Errand, target: Target, mask_offset: int | None = None) -> Launch:
    """The kernel of a rank that has no product to carry it. All its warps are couriers.

    With a `mask_offset`, its second place marks the rows that travel.
    """
    parameters, headers, call = (
        errand.parameters(errand.whole_bytes, 0),
        [*HEADERS],
        "meeting.carry(",
    )
    if mask_offset is not None:
        parameters.append(("const bool* mask", Pointer(1, mask_offset)))
        headers, call = [*HEADERS, "routed"], "carry_rows(meeting, mask, "
    declarations, arguments = zip(*parameters, strict=True)
    name, threads = "meeting_kernel", 32 * _WARPS
    lines = [
        *map(header, ("device", "packs", *headers)),
        f'extern "C" __global__ void __launch_bounds__({threads}, 1) {name}(',
        "    " + ",\n    ".join(declarations) + ") {",
        f"  {errand.declaration}",
        f"  {call}threadIdx.x / 32 * gridDim.x + blockIdx.x, gridDim.x * {_WARPS});",
        f"  meeting.leave(gridDim.x * {_WARPS});",
        "}\n",
    ]
    parcels = ceil_div(errand.whole_bytes, _PARCEL_RUNS * RUN_BYTES)
    grid = min(target.multiprocessors, ceil_div(parcels, _WARPS)), 1
    source = "\n".join(lines)
    return Launch("meeting", name, source, arguments, grid, (threads, 1), 0, 1, (), 0, True)
