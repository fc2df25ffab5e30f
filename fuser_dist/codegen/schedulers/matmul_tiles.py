"""A generated product's tile, from a model of its waves. Nothing is timed, so replicas agree."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from fuser_dist.codegen.acceptance import Refusal
from fuser_dist.codegen.schedulers.matmul_form import Form, Operand
from fuser_dist.codegen.sweep import ceil_div
from fuser_dist.codegen.tile_instructions import SLAB_ROW_BYTES
from fuser_dist.ir.dtypes import BFLOAT16
from fuser_dist.ir.layout import Layout
from fuser_dist.ir.target import Rates, Target

STEP_TERMS = 64
_MOST_REGISTERS = 160  # of one thread, for its sums and for the round that it keeps
_FEWEST_STAGES, _MOST_STAGES = 4, 8
_BARRIER_BYTES = 144

# The model, in cycles of one multiprocessor, as fitted on an H100.
_FLOPS_PER_CYCLE = 4096
_PEAK_OVER_RATE = 1.077  # of the tensor cores, over what `Rates` has for a whole product
_STEP_CYCLES = 60
_ROW_CYCLES, _SHARED_ROW_CYCLES = 2.69, 2.43  # to load a slab's row, alone and in a cluster
_HANDOVER_CYCLES = 300
_CLUSTER_CYCLES = 2500  # to start and to end together
# For each position of the epilogue, which has only four warps.
_INSTRUCTION_CYCLES, _LOADED_BYTE_CYCLES, _STORED_BYTE_CYCLES = 0.02, 0.1, 0.03
_INTERFERENCE = 0.1  # the share of the epilogue's time that it costs the steps beside it


class Tiling(NamedTuple):
    """A block's tile, whose `columns` count all panels. A cluster has `down` by `across` tiles."""

    rows: int
    columns: int
    down: int
    across: int
    stages: int

    @property
    def cluster(self) -> int:
        return self.down * self.across

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.columns) * SLAB_ROW_BYTES

    @property
    def instruction_columns(self) -> int:
        """`PIECE` of product.cuh."""
        return self.columns // 2 if self.columns > 192 else self.columns

    def result_bytes(self, form: Form) -> int:
        return self.rows // 2 * ceil_div(self.columns, 64) * 64 * form.dtype.itemsize

    def registers(self, form: Form) -> int:
        sums = self.rows * self.columns // 256
        return sums + sums * form.dtype.itemsize // 8

    def extents(self, form: Form) -> tuple[int, int]:
        """The rows and the columns of the form that one cluster covers."""
        return self.rows * self.down, self.columns // form.panels * self.across

    def counts(self, form: Form) -> tuple[int, int]:
        """How many clusters' tiles go down one matrix, and across it."""
        height, width = self.extents(form)
        return ceil_div(form.rows, height), ceil_div(form.columns, width)

    def band(self, form: Form, target: Target) -> int:
        """How many tiles go down a band, for those that run at once to form a square."""
        down, across = self.counts(form)
        if form.grouped_axis == "m":  # a band ends with its group anyway
            down = 1024
        workers = max(target.multiprocessors // self.cluster, 1)
        square = math.sqrt(workers * self.columns * self.across / (self.rows * self.down))
        return ceil_div(down, max(round(down / max(square, workers / across)), 1))

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}"


def table_bytes(form: Form) -> int:
    """Of `Groups` in groups.cuh."""
    return 12 * form.edges + 96 if form.grouped_axis else 0


def candidates(form: Form, target: Target) -> Iterator[Tiling]:
    """A transposed operand comes in slabs of 64 columns."""
    step = form.panels * 64 if form.b.transposed else 32
    clusters = [(1, 1), (2, 1), (1, 2)][: 3 if target.multiprocessors > 1 else 1]
    for rows, columns, (down, across) in product((128, 256), range(64, 257, 32), clusters):
        tiling = Tiling(rows, columns, down, across, 0)
        room = target.shared_bytes - tiling.result_bytes(form) - table_bytes(form) - _BARRIER_BYTES
        stages = min(room // tiling.stage_bytes, _MOST_STAGES)
        fits = stages >= _FEWEST_STAGES and tiling.registers(form) <= _MOST_REGISTERS
        if fits and columns % step == 0:
            yield tiling._replace(stages=stages)


def cycles(form: Form, tiling: Tiling, multiprocessors: int) -> float:
    """Of all waves. A tile's epilogue runs beside the next tile's steps, and the last one alone."""
    rows, columns, shares = tiling.rows, tiling.columns, tiling.cluster > 1
    down, across = tiling.counts(form)
    steps = float(ceil_div(form.terms, STEP_TERMS))
    if form.grouped_axis == "m":  # each group's last tile is half empty, on average
        down += form.groups // 2
    if form.grouped_axis == "k":
        steps = steps / form.groups + 0.5
    filled = form.batch * down * across / max(multiprocessors // tiling.cluster, 1)
    # The groups' lengths decide how full their last wave is. That too is half, on average.
    waves = max(filled + 0.5, 1) if form.grouped_axis == "m" else math.ceil(filled)
    arithmetic = rows * columns * STEP_TERMS * 2 / _FLOPS_PER_CYCLE + _STEP_CYCLES
    loading = (rows + columns) * (_SHARED_ROW_CYCLES if shares else _ROW_CYCLES)
    multiplying = steps * max(arithmetic, loading) + _HANDOVER_CYCLES
    each = form.instructions * _INSTRUCTION_CYCLES
    each += form.loaded_bytes * _LOADED_BYTE_CYCLES + form.stored_bytes * _STORED_BYTE_CYCLES
    epilogue = min(rows, form.rows) * columns // form.panels * each
    beside = max(multiplying + _INTERFERENCE * epilogue, epilogue)
    return shares * _CLUSTER_CYCLES + multiplying + (waves - 1) * beside + epilogue


def seconds(form: Form, tiling: Tiling, rates: Rates, multiprocessors: int, share: float) -> float:
    """On a `share` of the multiprocessors."""
    clock = _PEAK_OVER_RATE * rates.half_flops / (_FLOPS_PER_CYCLE * multiprocessors)
    return 2 * rates.kernel_seconds + cycles(form, tiling, round(share * multiprocessors)) / clock


def choose_tiling(form: Form, target: Target) -> Tiling:
    count = target.multiprocessors
    best = min(candidates(form, target), key=lambda own: cycles(form, own, count), default=None)
    if best is None:
        raise Refusal("no tile fits the shared memory")
    return best


@lru_cache(maxsize=512)
def bare_product(extents: tuple[int, ...], rates: Rates) -> tuple[float, float]:
    """The seconds and the waves of a dense product in half precision, on the default target.

    `extents` are its batch, rows, columns and terms. The last wave may count as a fraction.
    """
    batch, rows, columns, terms = extents
    a, b = (Operand(0, Layout.dense((batch, n, terms))) for n in (rows, columns))
    form = Form(a, b, False, batch, rows, columns, terms, 1, 1, BFLOAT16, "", 0, 0, stored_bytes=2)
    target = Target(rates=rates)
    tiling, count = choose_tiling(form, target), target.multiprocessors
    waves = batch * math.prod(tiling.counts(form)) * tiling.cluster / count
    return seconds(form, tiling, rates, count, 1.0), waves
