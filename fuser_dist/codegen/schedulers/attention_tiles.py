"""How the kernels of an attention divide their work: tiles, stages, and parts of the columns."""

from enum import Enum
from typing import NamedTuple

from fuser_dist.codegen.sweep import ceil_div, power_of_two
from fuser_dist.codegen.tile_instructions import SLAB_ROW_BYTES
from fuser_dist.ir.target import Target

TEAM_ROWS = 64
FEW_QUERIES = TEAM_ROWS // 2
LARGEST_HEAD = 256
_NOTES_BYTES = 512  # of barriers, and of what the loader tells the teams
_MOST_STAGES, _MOST_PARTS = 4, 64
# The steps that make a part worth its join: with idle blocks, one uneven wave, or up to two.
_LEAST_STEPS = 2, 16, 64
_SECTION_HEADS, _SECTION_BYTES = 8, 24 << 20


class Job(Enum):
    """What a kernel computes. The first two have queries as rows, and the others keys."""

    RESULT = "attention"
    QUERIES = "attention_dq"
    KEYS_AND_VALUES = "attention_dkv"
    KEYS = "attention_dk"
    VALUES = "attention_dv"

    @property
    def transposed(self) -> bool:
        return self not in (Job.RESULT, Job.QUERIES)

    @property
    def keeps_both(self) -> bool:
        """Whether its rows are those of two tensors: it then needs the weights' cotangents."""
        return self not in (Job.RESULT, Job.VALUES)

    @property
    def products(self) -> int:
        """Of one step."""
        return 2 + self.keeps_both + (self is Job.KEYS_AND_VALUES)


class Form(NamedTuple):
    """All of an attention that its tiles depend on."""

    batch: int
    key_heads: int
    group: int
    queries: int
    keys: int
    key_size: int
    value_size: int
    has_mask: bool
    has_bias: bool
    has_dropout: bool
    warp_groups: bool  # whether it runs on Hopper's own instructions

    def rows(self, job: Job) -> int:
        return self.keys if job.transposed else self.queries

    def columns(self, job: Job) -> int:
        return self.queries if job.transposed else self.keys

    def sums(self, job: Job) -> int:
        """The registers in which a thread sums its results."""
        sizes = [self.key_size] * job.keeps_both
        sizes += [self.value_size] * (job not in (Job.QUERIES, Job.KEYS))
        return sum(ceil_div(size, 32) * 16 for size in sizes)

    @property
    def softmax_floats(self) -> int:
        """The size of a `RowOfSoftmax`."""
        return 4 if self.has_bias else 2


class Tiling(NamedTuple):
    job: Job
    rows: int
    columns: int
    stages: int
    kept_stages: int = 1  # with 2, the next item's rows load during this one
    heads: int = 1  # that share a tile's rows
    parts: int = 1

    @property
    def teams(self) -> int:
        return self.rows // TEAM_ROWS

    def row_tiles(self, form: Form) -> int:
        return ceil_div(form.rows(self.job), self.rows // self.heads)

    def column_tiles(self, form: Form) -> int:
        return ceil_div(form.columns(self.job), self.columns)

    def items(self, form: Form) -> int:
        members = 1 if self.job.transposed else ceil_div(form.group, self.heads)
        return form.batch * form.key_heads * members * self.row_tiles(form) * self.parts

    def shared_bytes(self, form: Form) -> int:
        first, second = (ceil_div(n, 64) * SLAB_ROW_BYTES for n in (form.key_size, form.value_size))
        kept = self.rows * (first + second * self.job.keeps_both)
        stage = self.columns * (first + second + 4 * form.softmax_floats * self.job.transposed)
        return self.kept_stages * kept + self.stages * stage + _NOTES_BYTES

    def section(self, form: Form) -> int:
        """How many key heads are in work at once. With too few, a long item starts too late."""
        size = 2 * (form.key_size + form.value_size) * (form.group if self.job.transposed else 1)
        least = max(_SECTION_HEADS, _SECTION_BYTES // (size * form.columns(self.job)))
        heads = form.batch * form.key_heads
        return ceil_div(heads, max(heads // least, 1))


def choose_tilings(form: Form, target: Target) -> list[Tiling] | None:
    """That of forward, then those of backward. None if shared memory is too small."""
    together = form.sums(Job.KEYS_AND_VALUES) <= (128 if form.warp_groups else 64)
    last = [Job.KEYS_AND_VALUES] if together else [Job.KEYS, Job.VALUES]
    tilings: list[Tiling] = []
    for job in (Job.RESULT, Job.QUERIES, *last):
        # The queries' kernel leaves a softmax for whole tiles of its rows, and no more.
        tiling = _choose(form, job, tilings[1].rows if job.transposed else 128, target)
        if tiling is None:
            return None
        tilings.append(tiling)
    return tilings


def _choose(form: Form, job: Job, widest: int, target: Target) -> Tiling | None:
    """The largest tile that fits the registers, with two stages if it can have them."""
    heads = 1
    if job is Job.RESULT and form.queries <= FEW_QUERIES:  # the heads of a group share rows
        heads = TEAM_ROWS // power_of_two(form.queries)
    is_short = form.rows(job) <= TEAM_ROWS
    for stages in (2, 1):
        for rows in (TEAM_ROWS,) if is_short else (2 * TEAM_ROWS, TEAM_ROWS):
            for columns in (n for n in (128, 64, 32) if n <= widest):
                tiling = Tiling(job, rows, columns, stages, heads=heads)
                if _fits_registers(form, tiling) and _fits(form, tiling, target):
                    return _in_parts(form, _deepened(form, tiling, target), target)
    return None


def _fits(form: Form, tiling: Tiling, target: Target) -> bool:
    return tiling.shared_bytes(form) <= target.shared_bytes


def _fits_registers(form: Form, tiling: Tiling) -> bool:
    """A thread holds half as many scores as the tile has columns, and then as many halves."""
    job, scores = tiling.job, tiling.columns // 2
    held = form.sums(job) + scores * (2 if job.keeps_both else 1)
    held += scores // 2 * (job is not Job.QUERIES)
    held += 24 * (form.has_bias + form.has_dropout)
    if form.warp_groups:  # with fewer columns, the tensor cores would wait for shared memory
        return held <= 210 or tiling.columns <= 64
    return held <= (128 if tiling.teams > 1 else 192) or (tiling.columns, tiling.teams) == (32, 1)


def _deepened(form: Form, tiling: Tiling, target: Target) -> Tiling:
    """Spends the rest of shared memory."""
    deeper = [{"kept_stages": 2}] if tiling.stages > 1 and tiling.heads == 1 else []
    for change in [*deeper, *({"stages": n + 1} for n in range(tiling.stages, _MOST_STAGES))]:
        if _fits(form, other := tiling._replace(**change), target):  # type: ignore[arg-type]
            tiling = other
    return tiling


def _in_parts(form: Form, tiling: Tiling, target: Target) -> Tiling:
    """Few items share out their steps. Under a mask, a long one may be twice the mean."""
    items, blocks = tiling.items(form), target.multiprocessors
    steps = tiling.column_tiles(form) * (form.group if tiling.job.transposed else 1)
    parts = min(blocks // items, steps // _LEAST_STEPS[0])
    if form.has_mask and tiling.row_tiles(form) > 1 and 2 * items < 3 * blocks:
        least = _LEAST_STEPS[1 + (items > blocks)]
        parts = max(parts, min(ceil_div(2 * blocks, items), steps // least))
    return tiling._replace(parts=min(max(parts, 1), _MOST_PARTS))
