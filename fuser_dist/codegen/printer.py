"""`Printer`: the text of one kernel. Each value is computed in the outermost scope that can."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from importlib import resources

from fuser_dist.codegen.indexer import Indexer
from fuser_dist.codegen.launch import Launch
from fuser_dist.codegen.loop_nest import LoopNest
from fuser_dist.codegen.outlining import LEAST_COST, Definition, outline
from fuser_dist.codegen.values import Value
from fuser_dist.ir.layout import VECTOR_BYTES
from fuser_dist.mesh.parallel_type import ParallelType

# The headers beyond the first three, each with the calls that show a need for it.
_HEADERS = {
    "float8": ("float8_", "_scales("),
    "random": ("philox(",),
    "reduce": (
        "over_lanes<",
        "over_y<",
        "over_team<",
        "_row<",
        "WARP",
        "Order<",
        "Stretch<",
        "_scales(",
    ),
    "scales": ("_scales(",),
    "scan": ("scan_row<", "Stretch<"),
    "sort": ("Order<",),
    "radix": ("RadixPass<",),
}


@cache
def header(name: str) -> str:
    return (resources.files("fuser_dist.codegen") / "headers" / f"{name}.cuh").read_text()


@dataclass
class _Scope:
    binds: frozenset[str]
    copies: int = 1  # that unrolling makes of it
    lines: list[str] = field(default_factory=list)
    names: dict[Value, str] = field(default_factory=dict)


class Printer:
    def __init__(self, indexer: Indexer) -> None:
        self.indexer = indexer
        self.stand_ins: dict[Value, Value] = {}  # for values that a scheduler has put aside
        self.shared_bytes = 0
        self._scopes = [_Scope(frozenset())]
        self._count = 0
        self._dear: list[Definition] = []
        self._included: dict[str, None] = {}

    def fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def line(self, *lines: str) -> None:
        self._scopes[-1].lines += lines

    @contextmanager
    def scope(
        self, opening: str = "", binds: Iterable[str] = (), copies: int = 1
    ) -> Iterator[None]:
        """A block in which the variables `binds` have their values."""
        self._scopes.append(_Scope(frozenset(binds), self._scopes[-1].copies * copies))
        yield
        inner = self._scopes.pop().lines
        self.line(*f"{opening} {{".lstrip().split("\n"), *(f"  {line}" for line in inner), "}")

    @contextmanager
    def unrolled(self, variable: str, count: int) -> Iterator[None]:
        loop = f"#pragma unroll\nfor (int {variable} = 0; {variable} < {count}; ++{variable})"
        with self.scope(loop, [variable], count):
            yield

    def include(self, source: str) -> None:
        """Puts a header or a declaration before the kernel, once."""
        self._included[source] = None

    def shared(self, ctype: str, nbytes: int, alignment: int = VECTOR_BYTES) -> str:
        """The name of a new array in shared memory."""
        self.shared_bytes += -self.shared_bytes % alignment
        name = self.fresh("s")
        self._scopes[0].lines.insert(
            0, f"{ctype}* const {name} = ({ctype}*)(shared_memory() + {self.shared_bytes});"
        )
        self.shared_bytes += -(-nbytes // VECTOR_BYTES) * VECTOR_BYTES
        return name

    def name(self, value: Value) -> str:
        """Computes `value` if that has not happened, and gives its variable."""
        stack = [value]
        while stack:
            top = self.stand_ins.get(stack[-1], stack[-1])
            missing = [] if self._known(top) else [x for x in top.operands if not self._known(x)]
            stack += missing[::-1]
            if not missing and not self._known(stack.pop()):
                operands, home = list(map(self._known, top.operands)), self._home(top)
                own = Definition(top, self.fresh("v"), operands, home.copies)
                home.names[top] = own.name
                home.lines.append(own.line(top.form.format(*operands)))
                self._dear += [own] if operands and top.cost >= LEAST_COST else []
        return self._known(value)

    def _known(self, value: Value) -> str:
        value = self.stand_ins.get(value, value)
        return self._home(value).names.get(value, "") if value.ctype else value.form

    def _home(self, value: Value) -> _Scope:
        return next((s for s in reversed(self._scopes) if s.binds & value.loops), self._scopes[0])

    def launch(self, scheduler: str, nest: LoopNest) -> Launch:
        """The finished kernel. Its grid and block are the parallel axes of `nest`."""
        cluster, resident = nest.cluster, nest.resident
        if prologue := self.indexer.prologue:
            resident = 1  # it needs more registers than the scheduler knew of
            self._scopes[0].lines[:0] = prologue.lines
            self._included = dict.fromkeys([*prologue.sources, *self._included])
            self.indexer.parameters += prologue.parameters
        lines, functions = outline(self._scopes[0].lines, self._dear)
        indexer, body = self.indexer, "\n  ".join(lines)
        block = nest.extent(ParallelType.TIDx), nest.extent(ParallelType.TIDy)
        signed, unsigned = ("int64", "uint64") if indexer.needs_wide_index else ("int", "uint32")
        bounds = f"__launch_bounds__({block[0] * block[1]}{f', {resident}' * bool(resident)})"
        bounds += f" __cluster_dims__({cluster}, 1, 1)" * (cluster > 1)
        parameters = ",\n    ".join(declaration for declaration, _ in indexer.parameters)
        own = "".join([parameters, body, *functions])
        extra = [name for name, calls in _HEADERS.items() if any(call in own for call in calls)]
        name = f"{scheduler}_kernel"
        source = "\n".join(
            [
                *map(header, ("device", "packs", "math", *extra)),
                f"typedef {signed} index_t;\ntypedef {unsigned} uindex_t;",
                f"constexpr bool ONCE = {str(indexer.reads_once).lower()};\n",
                *self._included,
                *functions,
                f'extern "C" __global__ void {bounds} {name}(',
                f"    {parameters}) {{\n  {body}\n}}\n",
            ]
        )
        return Launch(
            scheduler,
            name,
            source,
            tuple(argument for _, argument in indexer.parameters),
            (nest.extent(ParallelType.BIDx), nest.extent(ParallelType.BIDy)),
            block,
            self.shared_bytes,
            nest.width,
            nest.domains.loop,
            nest.inline_position,
            nest.persistent,
            cluster,
        )
