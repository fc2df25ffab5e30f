"""How a kernel that reduces rows spreads them over the machine. These are its heuristics."""

from typing import NamedTuple

from fuser_dist.codegen.loop_nest import Hold
from fuser_dist.codegen.sweep import ceil_div, power_of_two
from fuser_dist.ir.target import Target

MOST_THREADS = 512
BLOCK = 128  # threads, where rows are short enough to share a block
SHORT = 32  # vectors. With few such rows, starting a block takes longer than its work
BYTES_IN_FLIGHT = 64  # of one thread that streams through a row
HELD_ELEMENTS = 32  # of one thread, if the row is in registers
HELD_REGISTERS = 36
SPARE_REGISTERS = 28  # that a thread needs beside what it holds
SHARED_ITEMS = 16  # of one thread, if the row is in shared memory
MOST_ITEMS = 64  # they are unrolled
SUMS_PER_THREAD = 80


class Rows(NamedTuple):
    """The problem. `rows` and `columns` count vectors on the side that the lanes run along."""

    rows: int
    columns: int
    width: int
    outer: bool  # the lanes and neighbouring threads work on neighbouring rows
    sweeps: int
    loaded: int  # bytes of one vector of each input
    held: int  # and with the results that later sweeps use
    held_registers: int
    sums: int  # over the rows, beside the reductions of each
    keeps: bool  # whether later sweeps use any such results
    may_split: bool
    only_reads: bool


class RowShape(NamedTuple):
    along: int  # threads of a block that share a row
    across: int  # rows that a block works on at once
    items: int  # vectors that a thread takes at once
    hold: Hold | None  # where a row stays between its sweeps; without, each reads it again
    parts: int = 1  # blocks that share a row
    clustered: bool = False  # they form a cluster; else a second kernel combines their results
    streams: bool = False  # a thread takes `items` again and again until the row ends
    stages: int = 1  # with 2, a block walks many rows and fetches the next while it works
    resident: int = 0  # blocks that must fit one multiprocessor's registers


def choose_shape(rows: Rows, target: Target) -> RowShape:
    if rows.outer:
        return (_outer_held(rows, target) if rows.sweeps > 1 else None) or _outer(rows, target)
    if rows.sums:
        return _with_sums(rows, target)
    held = _in_registers(rows, target) or _in_shared(rows, target) if rows.sweeps > 1 else None
    return held or _streaming(rows, target)


def _spread(columns: int, items: int, fewest: int = 4) -> tuple[int, int, int]:
    """Threads along, rows across and items, for at most `items` a thread and few idle threads.

    A short row gets at least the `fewest` threads: stores need more neighbours than loads do.
    """

    def threads(count: int) -> int:
        need = ceil_div(columns, count)
        return power_of_two(need) if need < 32 else ceil_div(need, 32) * 32

    least = threads(items)
    choices = [
        n for n in range(ceil_div(items, 2), items + 1) if threads(n) <= max(least, MOST_THREADS)
    ]
    # A warp should read whole 128-byte lines. With short rows, the next row has the rest of one.
    fewest, block = (fewest, 2 * BLOCK) if columns <= SHORT else (8, BLOCK)
    along = threads(min(choices, key=lambda n: (threads(n) * n, -n)))
    along = max(along, min(fewest, power_of_two(columns)))
    return along, max(1, block // along), ceil_div(columns, along)


def _filling(rows: Rows, target: Target) -> int:
    """The most items a thread can take while there are still threads for the whole device."""
    return max(1, rows.rows * rows.columns // (target.multiprocessors * 1024))


def _resident(threads: int, held_registers: int) -> int:
    registers = ceil_div(held_registers + SPARE_REGISTERS, 8) * 8
    return max(1, min(65536 // (threads * registers), 1536 // threads))


def _in_registers(rows: Rows, target: Target) -> RowShape | None:
    most = max(1, min(HELD_REGISTERS // max(rows.held_registers, 1), HELD_ELEMENTS // rows.width))
    # Large blocks wait long at their barriers, which only much arithmetic or few rows make up for.
    busy = rows.keeps or rows.rows < 4 * target.multiprocessors or rows.loaded < 16
    need = ceil_div(rows.columns, MOST_THREADS if busy else MOST_THREADS // 2)
    if need > most:
        return None
    nbytes = BYTES_IN_FLIGHT if rows.columns <= SHORT else 16
    wanted = max(ceil_div(rows.columns, BLOCK), nbytes // max(rows.loaded, 1))
    along, across, items = _spread(
        rows.columns, max(need, min(most, wanted, _filling(rows, target)))
    )
    resident = _resident(along * across, items * rows.held_registers)
    return RowShape(along, across, items, Hold.REGISTERS, resident=resident)


def _clusters(target: Target) -> list[int]:
    return [parts for parts in (1, 2, 4, 8) if parts <= target.largest_cluster]


def _in_shared(rows: Rows, target: Target) -> RowShape | None:
    """Blocks that share a multiprocessor take turns to load and to compute. Two are much better
    than one; a third is worth more blocks in a cluster, but not having a cluster at all."""
    if not rows.held:
        return None  # any length would fit, and all of it would be unrolled
    choices = [(parts, sharing) for parts in _clusters(target) for sharing in (3, 2, 1)]
    choices.sort(key=lambda choice: (choice[1] == 1, choice[0] > 1, -choice[1]))
    for parts, sharing in choices:
        columns = ceil_div(rows.columns, parts)
        wanted = min(SHARED_ITEMS * 16 // max(min(rows.held, 32), 4), 2 * _filling(rows, target))
        threads = min(power_of_two(ceil_div(columns, wanted)), 1024 if sharing == 1 else 512)
        along, across, items = _spread(columns, ceil_div(columns, threads))
        fitting = target.shared_bytes // (along * across * items * rows.held + 2048)
        if fitting >= sharing:
            resident = min(fitting, 1536 // (along * across))
            return RowShape(along, across, items, Hold.SHARED, parts, parts > 1, resident=resident)
    return None


def _with_sums(rows: Rows, target: Target) -> RowShape:
    """A thread keeps its columns for all rows, and so its sums in registers.

    Each cluster leaves a row of partial sums, so with few rows there should be few clusters.
    """
    partials = 2 * 4 * rows.width * rows.sums * target.multiprocessors
    crowded = partials * 2 > rows.rows * rows.loaded and rows.columns * rows.width > 4096
    clusters = _clusters(target)[-1:] if crowded else _clusters(target)
    elements = min(24, max(SUMS_PER_THREAD // rows.sums // rows.width, 1) * rows.width)  # a thread
    for stages, hold in ((2, Hold.SHARED), (1, Hold.SHARED), (1, None)):
        for parts in clusters:
            columns = ceil_div(rows.columns, parts)
            along = min(power_of_two(ceil_div(columns * rows.width, elements)), MOST_THREADS)
            along = max(along, 32 if parts > 1 else min(8, power_of_two(columns)))
            across, items = max(1, 256 // along), ceil_div(columns, along)
            nbytes = along * across * items * (rows.held + (stages - 1) * rows.loaded) + 16384
            fitting = 1 if hold is None else target.shared_bytes // nbytes
            threads = MOST_THREADS * (1 + (items * rows.loaded <= 16))  # more, if each loads little
            resident = max(1, min(fitting, threads // (along * across)))
            shape = RowShape(along, across, items, hold, parts, parts > 1, False, stages, resident)
            if fitting and items * rows.width * rows.sums <= SUMS_PER_THREAD:
                return shape
    return shape


def _items_in_flight(rows: Rows) -> int:
    return max(1, min(BYTES_IN_FLIGHT // max(rows.loaded, 1), 16))


def _crowding(rows: Rows) -> int:
    """Threads that load two bytes at a time must be twice as many to keep the memory busy."""
    return 2 if 0 < rows.loaded <= 2 else 1


def _parts(rows: Rows, blocks: int, taken: int, target: Target) -> int:
    """Into how many parts to split each row, if `blocks` take `taken` of its vectors at once."""
    wanted = 4 * target.multiprocessors * _crowding(rows)
    if not rows.may_split or 2 * blocks > wanted or rows.columns < 8 * taken:
        return 1
    return min(wanted // blocks, rows.columns // (2 * taken))


def _streaming(rows: Rows, target: Target) -> RowShape:
    items = min(_items_in_flight(rows), _filling(rows, target) * 2)
    most = 1024 if rows.sweeps > 1 else 256
    # A row that one block covers with one vector for each thread is read fastest that way.
    if (
        rows.sweeps == 1
        and rows.loaded >= 16
        and rows.columns in range(MOST_THREADS // 2 + 1, MOST_THREADS + 1)
    ):
        return RowShape(*_spread(rows.columns, 1), None, streams=True)
    if rows.columns <= items * most:
        along, across, items = _spread(rows.columns, items, 2 if rows.only_reads else 4)
        return RowShape(along, across, items, None, streams=True)
    most *= 1 + (rows.sweeps == 1 and rows.columns > 8 * items * most)
    parts = _parts(rows, rows.rows, most * items, target)
    return RowShape(most, 1, items, None, parts, streams=True)


def _outer_held(rows: Rows, target: Target) -> RowShape | None:
    """A block, or a cluster, keeps some neighbouring rows in shared memory. They should fill a
    128-byte line, and at least two blocks should share a multiprocessor."""
    if not rows.held:
        return None
    line = min(max(8, 64 // rows.width), 32, power_of_two(rows.rows))
    for narrower, sharing in ((1, 3), (1, 2), (2, 3), (2, 2), (4, 2), (2, 1), (4, 1)):
        least = ceil_div(line, narrower)
        for parts in _clusters(target):
            columns = ceil_div(rows.columns, parts)
            wanted = min(SHARED_ITEMS * 16 // max(rows.held, 8), 2 * _filling(rows, target))
            along = min(power_of_two(ceil_div(columns, max(wanted, 1))), MOST_THREADS // least)
            across = max(least, min(256 // along, power_of_two(rows.rows)), 32 // along)
            items = ceil_div(columns, along)
            totals = 2 * 4 * rows.width * across * (along * across // max(across, 32) + parts)
            fitting = target.shared_bytes // (along * across * items * rows.held + totals + 1024)
            blocks = ceil_div(rows.rows, across) * parts
            is_lonely = blocks < target.multiprocessors and items > 4
            if is_lonely and parts < target.largest_cluster and along >= 2 * target.largest_cluster:
                continue
            if fitting >= sharing and items <= MOST_ITEMS and along >= parts:
                resident = min(fitting, 1024 // (along * across))
                shape = RowShape(along, across, items, Hold.SHARED, parts, parts > 1)
                return shape._replace(resident=resident)
    return None


def _outer(rows: Rows, target: Target) -> RowShape:
    items = min(max(_items_in_flight(rows), 4), rows.columns)
    # A thread has a short row to itself, unless it would take several steps on an idle device.
    is_short = rows.columns <= items * (4 if rows.rows >= 256 * target.multiprocessors else 2)
    if is_short or rows.rows >= 1024 * target.multiprocessors:
        across = min(256, ceil_div(rows.rows, 32) * 32)
        return RowShape(1, across, items, None, streams=True)
    # If narrow blocks fill the device, none need share a row, which saves the second kernel.
    line = min(max(8, power_of_two(128 // max(rows.loaded, 1))), 32)
    if (
        rows.only_reads
        and ceil_div(rows.rows, line) >= target.multiprocessors * _crowding(rows)
        and rows.columns >= 256 * items
    ):
        return RowShape(MOST_THREADS // line, line, items, None, streams=True)
    across = min(32 if rows.may_split else 8, power_of_two(rows.rows))
    is_lonely = not rows.may_split and rows.rows < 2 * across * target.multiprocessors
    threads = MOST_THREADS if is_lonely and rows.sweeps > 1 else 256
    along = max(32 // across, min(threads // across, power_of_two(rows.columns // items)))
    parts = _parts(rows, ceil_div(rows.rows, across), along * items, target)
    # Where a second kernel does not pay, narrower blocks fill more of the device.
    while parts == 1 and across > 8 and _is_idle(rows, across, along * items, target):
        along, across = 2 * along, across // 2
    return RowShape(along, across, items, None, parts, streams=True)


def _is_idle(rows: Rows, across: int, taken: int, target: Target) -> bool:
    """Whether few blocks would each take several steps."""
    return 2 * ceil_div(rows.rows, across) <= target.multiprocessors and rows.columns > taken
