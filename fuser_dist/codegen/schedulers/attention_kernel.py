"""The source of one of an attention's kernels.

The loops are in attention.cuh. This prints what differs between kernels: a `Plan` of constants, the
tensors, and the mask and the bias as lambdas.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from fuser_dist.codegen.launch import Launch, Number, Pointer
from fuser_dist.codegen.loop_nest import LoopNest
from fuser_dist.codegen.printer import Printer, header
from fuser_dist.codegen.schedulers.attention_formula import Bounds, FormulaIndexer, Spots
from fuser_dist.codegen.schedulers.attention_tiles import Form, Job, Tiling
from fuser_dist.codegen.segment import Segment
from fuser_dist.codegen.sweep import ceil_div, power_of_two
from fuser_dist.codegen.tile_instructions import SLAB_ALIGNMENT, WARP_GROUP, tensor_map, use_tiles
from fuser_dist.codegen.values import stored_type
from fuser_dist.ir.dtypes import FLOAT32, INT32, INT64, DType
from fuser_dist.ir.layout import Layout
from fuser_dist.ir.nodes import Tensor
from fuser_dist.ir.target import Target
from fuser_dist.mesh.parallel_type import ParallelType as P

_LATE_SCALES = 1e-30, 16  # between these, a factor may wait until the maximum is taken
_SURVEY_THREADS, _JOIN_THREADS = 1024, 128


class Task(NamedTuple):
    """One attention, forward or backward. The segment has its operands, results and formula."""

    form: Form
    segment: Segment
    layouts: Sequence[Layout]
    target: Target
    operands: Sequence[Tensor]  # q, k, v, and in backward the result, log_total and cotangent
    scale: Tensor | float
    softcap: Tensor | float
    dropout_p: Tensor | float
    noise: Sequence[Tensor]  # the seed, the stream, and each score's position among the draws
    mask: Tensor | None
    bias: Tensor | None


class Array(NamedTuple):
    """A tensor of four axes, in one of the kernel's places."""

    place: int
    dtype: DType
    layout: Layout


class Survey(NamedTuple):
    """The scratch in which one kernel tells another about the mask."""

    table: Array
    counter: Array
    ranking: Array | None


def literal(value: object) -> str:
    return str(value).lower()


class AttentionKernel:
    """Prints one kernel: `launch`, `survey`, `rank` or `join`."""

    def __init__(self, task: Task, tiling: Tiling) -> None:
        self.task, self.form, self.tiling = task, task.form, tiling
        self.indexer = FormulaIndexer(task.segment, task.layouts)
        self.out, self.spots = Printer(self.indexer), Spots(self.indexer, task.form[:5])
        self.bounds = Bounds(self.spots, task.mask)
        self._dtype = task.operands[0].dtype

    @property
    def surveyed(self) -> int:
        """For how many sequences and key heads the mask differs."""
        axes = {"batch": self.form.batch, "key_head": self.form.key_heads}
        return math.prod(n for axis, n in axes.items() if axis in self.bounds.keeps.loops)

    def _numbers(self, *values: int, dtype: DType = INT32) -> str:
        own = (self.indexer.parameter(stored_type(dtype), Number(n, dtype)) for n in values)
        return ", ".join(value.form for value in own)

    def _pointer(self, array: Array, ctype: str) -> str:
        start = Pointer(array.place, array.layout.offset * array.dtype.itemsize)
        return self.indexer.parameter(f"{ctype}*", start).form

    def heads(self, array: Array, is_read: bool = False, ctype: str = "", unit: int = 1) -> str:
        ctype = "const " * is_read + (ctype or stored_type(array.dtype))
        steps = self._numbers(*(n // unit for n in array.layout.strides[:3]), dtype=INT64)
        return f"Heads<{ctype}>{{{self._pointer(array, ctype)}, {steps}}}"

    def softmaxes(self, array: Array, is_read: bool) -> str:
        return self.heads(array, is_read, "Stream<Plan>::Softmax", self.form.softmax_floats)

    def _source(self, array: Array, rows: int, heads: int) -> str:
        if self.form.warp_groups:
            box = heads, rows // heads, 64
            return tensor_map(self.indexer, array.place, array.dtype, array.layout, box)
        return f"{{{self.heads(array, True)}, {self._numbers(*array.layout.shape[1:])}}}"

    def _scalar(self, given: Tensor | float) -> str:
        if isinstance(given, Tensor):
            return self.out.name(self.indexer.read(given, ()))
        return self.indexer.scalar(given, FLOAT32).form

    def _begin(self, *headers: str, **constants: object) -> None:
        """The headers, the `Plan` and the `grid`."""
        form, tiling, varies = self.form, self.tiling, self.bounds.keeps.loops
        constants |= {
            "ROWS": tiling.rows,
            "COLUMNS": tiling.columns,
            "HEADS": tiling.heads,
            "TRANSPOSED": tiling.job.transposed,
            **{
                f"MASK_BY_{axis.upper()}": axis in varies
                for axis in ("batch", "key_head", "member")
            },
        }
        lines = [f"static constexpr auto {name} = {literal(n)};" for name, n in constants.items()]
        if headers:
            tiles = "GroupTiles" if form.warp_groups else "WarpTiles"
            lines += [f"typedef {self._dtype.name} Element;", f"typedef {tiles}<Element> Tiles;"]
        for name in ("ranges", "attention_survey", *headers):
            self.out.include(header(name))
        self.out.include("\n  ".join(["struct Plan {", *lines]) + "\n};\n")
        self.out.line(f"const Grid<Plan> grid = {{{{{self._numbers(*form[:5])}}}}};")

    def _lambda(self, spots: Spots, name: str, tensor: Tensor | None, ctype: str) -> None:
        value = spots.read(tensor) if tensor else self.indexer.named("1")
        spots.function(self.out, name, "const Spot& at", (f"return {ctype}({{}});", value))

    def _print_bound(self) -> None:
        parameters = "const Area& at, const Range* of_queries, const Range* of_keys"
        self.spots.function(self.out, "bound", parameters, ("return {};", self.bounds.value))

    def _small(self, name: str, blocks: int, threads: int) -> Launch:
        nest = LoopNest.over(None, block=blocks, thread=threads)
        nest.axes[0].parallelize(P.BIDx)
        nest.axes[1].parallelize(P.TIDx)
        return self.out.launch(name, nest)

    def survey(self, survey: Survey) -> Launch:
        out, bounds, (owners, tiles, words) = self.out, self.bounds, survey.table.layout.shape
        terms = {"queries": bounds.of_queries, "keys": bounds.of_keys}
        counts = {"QUERY_TERMS": len(terms["queries"]), "KEY_TERMS": len(terms["keys"])}
        self._begin(**counts, EXAMINES=bounds.needs_survey)
        for side, values in terms.items():
            lines = ((f"ranges[{i}].take({{}});", value) for i, value in enumerate(values))
            self.spots.function(out, f"take_{side}", "const Spot& at, Range* ranges", *lines)
        self._print_bound()
        self._lambda(self.spots, "keeps", self.task.mask, "bool")
        # A block bounds its columns once for all its rows, but examines those one after another.
        height = min(ceil_div(owners * tiles * words, self.task.target.multiprocessors), 32)
        shared = out.shared("Range", 32 * (16 * max(counts.values()) + 8))
        table = f"{self._pointer(survey.table, 'Kept')}, {self._numbers(height)}, {shared}"
        out.line(
            f"if (blockIdx.x + threadIdx.x == 0) *{self._pointer(survey.counter, 'int')} = 0;",
            f"grid.survey({table}, take_queries, take_keys, bound, keeps);",
        )
        blocks = owners * ceil_div(tiles, height) * words
        return self._small("attention_survey", blocks, _SURVEY_THREADS)

    def rank(self, table: Array, ranking: Array) -> Launch:
        self._begin()
        owners, tiles = ranking.layout.shape
        arrays = self._pointer(table, "const Kept"), self._pointer(ranking, "int")
        self.out.line(f"grid.rank({', '.join(arrays)}, {self.out.shared('int', 4 * tiles)});")
        return self._small("attention_ranking", owners, 256)

    def join(self, method: str, parts: Sequence[Array], wholes: Sequence[Array]) -> Launch:
        self.out.include(header("attention_parts"))
        shape = wholes[0].layout.shape
        arrays = [*(self.heads(part, True) for part in parts), *map(self.heads, wholes)]
        runs, room = math.prod(shape) // 4, _JOIN_THREADS * 4 * self.task.target.multiprocessors
        lanes = min(
            power_of_two(ceil_div(self.tiling.parts, 2)), power_of_two(ceil_div(room, runs))
        )
        joining = f"Joining<{shape[3]}, {lanes}>{{{self._numbers(*shape[:3], self.tiling.parts)}}}"
        self.out.line(f"{joining}.{method}({', '.join(arrays)});")
        blocks = ceil_div(runs * lanes, _JOIN_THREADS)
        return self._small("attention_join", blocks, _JOIN_THREADS)

    def launch(
        self, sources: Sequence[Array], rows: str, survey: Survey | None, call: str
    ) -> Launch:
        """`sources` and `rows` fill the loader's `Sources`, and `call` is the teams' work."""
        out, form, tiling = self.out, self.form, self.tiling
        widths = {ceil_div(n, 32) * 32 for n in (form.key_size, form.value_size)} | {tiling.columns}
        use_tiles(out, self._dtype, *sorted(widths) * form.warp_groups)
        out.include(header("random"))
        shared_bytes = tiling.shared_bytes(form)
        out.shared("char", shared_bytes, SLAB_ALIGNMENT)
        parts = "warp_tiles", "attention_parts", "attention_tiles", "attention_stream"
        self._begin(*parts, "attention_scores", "attention", **self._constants(shared_bytes))
        self._print_rule()
        boxes = [(tiling.rows, tiling.heads)] * 3 + [(tiling.columns, 1)] * 2
        source = cache(self._source)
        maps = [source(array, *box) for array, box in zip(sources, boxes, strict=True)]
        schedule = [self._numbers(tiling.parts, tiling.section(form))]
        if survey:
            table = self._pointer(survey.table, "const Kept")
            found = f"{table}[grid.surveyed(batch, key_head, tile) * grid.words() + word]"
            schedule += [self._pointer(own, "int") for own in survey[1:] if own]
        else:
            self._print_bound()
            found = "grid.judge(batch, key_head, tile, word, bound)"

        # On Hopper a whole warp group gives its registers to the teams, and one of its warps loads.
        gives = form.warp_groups and tiling.teams > 1
        out.line("Stream<Plan>::start();")
        with out.scope(f"if (Stream<Plan>::team() == {tiling.teams})"):
            out.line(*["lower_registers<24>();"] * gives)
            with out.scope(f"if (uniform(threadIdx.x / 32) == {4 * tiling.teams})"):
                out.line(
                    f"const Stream<Plan>::Sources sources = {{{', '.join(maps)}, {rows}}};",
                    f"Stream<Plan>().load(sources, grid, Schedule{{{', '.join(schedule)}}},",
                    f"    [&](int batch, int key_head, int tile, int word) {{ return {found}; }});",
                )
        with out.scope("else"):
            out.line(*["raise_registers<240>();"] * gives, call)
        return out.launch(tiling.job.value, self._nest(WARP_GROUP if gives else 32))

    def _nest(self, loaders: int) -> LoopNest:
        """Items become [Serial, BIDx]. Their steps are Serial, and the mask leaves some out."""
        tiling, items = self.tiling, self.tiling.items(self.form)
        threads = tiling.teams * WARP_GROUP + loaders
        nest = LoopNest.over(None, item=items, step=tiling.column_tiles(self.form), thread=threads)
        nest.persistent, nest.resident, nest.stages = True, 1, tiling.stages
        nest.peel(nest.axes[0], min(items, self.task.target.multiprocessors), P.BIDx)
        nest.axes[2].parallelize(P.TIDx)
        return nest

    def _constants(self, shared_bytes: int) -> dict[str, object]:
        task, form, tiling, job = self.task, self.form, self.tiling, self.tiling.job
        last = task.softcap or task.scale
        may_wait = isinstance(last, float) and _LATE_SCALES[0] < last <= _LATE_SCALES[1]
        return {
            "KEY_SIZE": form.key_size,
            "VALUE_SIZE": form.value_size,
            "STAGES": tiling.stages,
            "KEPT_STAGES": tiling.kept_stages,
            "SHARED_BYTES": shared_bytes,
            "KEEPS_BOTH": job.keeps_both,
            "FOR_VALUES": job in (Job.KEYS_AND_VALUES, Job.VALUES),
            "IN_PARTS": tiling.parts > 1,
            "READS_ONCE": tiling.items(form) == form.batch * form.key_heads * tiling.parts,
            "RAGGED_ROWS": form.rows(job) % (tiling.rows // tiling.heads) > 0,
            "RAGGED_COLUMNS": form.columns(job) % tiling.columns > 0,
            "HAS_MASK": form.has_mask,
            "HAS_BIAS": form.has_bias,
            "HAS_SOFTCAP": bool(task.softcap),
            "HAS_DROPOUT": form.has_dropout,
            "SCALES_LATE": (may_wait or bool(task.softcap)) and not form.has_bias,
        }

    def _print_rule(self) -> None:
        has_pairs = not self.tiling.job.transposed and self.form.keys % 2 == 0
        task, pairs = self.task, Spots(self.indexer, self.form[:5], has_pairs)
        self._lambda(pairs, "keeps", task.mask, "bool")
        self._lambda(pairs, "bias", task.bias, "float")
        self._lambda(self.spots, "draw", task.noise[2] if task.noise else None, "int64")
        numbers = map(self._scalar, (task.scale, task.softcap, task.dropout_p, *task.noise[:2]))
        given = f"Numbers{{{', '.join(numbers)}}}"
        self.out.line(f"const auto rule = scores_of(grid, {given}, keeps, bias, draw);")
