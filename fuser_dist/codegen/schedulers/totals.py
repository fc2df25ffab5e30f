"""`Total`: a reduction's running result, and how the threads of a block combine theirs."""

from collections.abc import Sequence
from typing import NamedTuple

from fuser_dist.codegen.loop_nest import BLOCKS, THREADS
from fuser_dist.codegen.loops import Loops, text
from fuser_dist.codegen.printer import Printer
from fuser_dist.codegen.sweep import Statement, ceil_div
from fuser_dist.codegen.values import Value, identity_literal, value_type
from fuser_dist.ir.dtypes import DType, compute_dtype
from fuser_dist.ir.nodes import Node
from fuser_dist.mesh.parallel_type import ParallelType as P

_MOST_SLOT_BYTES = 32 * 1024  # of shared memory, for the totals of one type


class Total(NamedTuple):
    name: str
    node: Node
    operand: Value

    @property
    def dtype(self) -> DType:
        return compute_dtype(self.node.outputs[0].dtype)

    @property
    def ctype(self) -> str:
        return value_type(self.dtype)

    @property
    def operator(self) -> str:
        return self.node.rule.combine.capitalize()

    @property
    def identity(self) -> str:
        return identity_literal(self.operator.lower(), self.dtype)

    def add(self, subscript: str = "", condition: str = "") -> Statement:
        own = self.name + subscript
        return Statement(f"{condition}{own} = {self.operator}::of({own}, {{0}});", self.operand)

    def start(self, *extents: int) -> list[str]:
        """The lines that declare it, as an array of `extents`, and fill it with the identity."""
        counters = "ab"[: len(extents)]
        loops = "".join(
            f"\n#pragma unroll\nfor (int {c} = 0; {c} < {n}; ++{c})"
            for c, n in zip(counters, extents, strict=True)
        )
        subscripts = "".join(f"[{c}]" for c in counters)
        return [
            f"{self.ctype} {self.name}{''.join(f'[{n}]' for n in extents)};",
            *f"{loops} {self.name}{subscripts} = {self.identity};".strip().split("\n"),
        ]


def combine_along_x(
    out: Printer, totals: Sequence[Total], x: int, y: int, cluster: int = 1, part: str = "0"
) -> list[str]:
    """The statements that give the `x` threads of each row, in each block, the row's totals.

    Successive rows use two sets of slots in `turn`, so one barrier for each is enough.
    """
    warps, before, after = ceil_div(x, 32), [], []
    for total in totals:
        name, count = total.name, warps * cluster
        before.append(f"{name} = over_lanes<{total.operator}, 1, {min(x, 32)}>({name});")
        if count > 1:
            slots = out.shared(total.ctype, 2 * y * count * total.dtype.itemsize)
            slots += f" + (turn * {y} + threadIdx.y) * {count}"
            before.append(f"post<{warps}, {cluster}>({slots}, {name}, {part});")
            after.append(f"{name} = collect<{total.operator}, {count}>({slots}, {total.identity});")
    barrier = "sync_cluster();" if cluster > 1 else "__syncthreads();"
    return [*before, barrier, *after] if after else before


class Combiner:
    """Gives all threads that share a role's axes in a block the totals of them all."""

    def __init__(self, out: Printer, loops: Loops) -> None:
        self._out, self._loops = out, loops
        self._arrays: dict[tuple[str, int], list[str]] = {}

    def __call__(self, totals: Sequence[Total], over: str, subscript: str | None = None) -> None:
        """With a `subscript`, each total has a value there for each lane."""
        out, loops, nest = self._out, self._loops, self._loops.nest
        members = nest.leaves(*THREADS, role=over)
        x, y, count = nest.extent(P.TIDx), nest.extent(P.TIDy), nest.extent(*THREADS, role=over)
        in_warps = x * y % 32 == 0 and (x % 32 == 0 or 32 % x == 0)
        blocks = nest.leaves(*BLOCKS, role=over) if nest.cluster > 1 and over == "column" else []
        part = text(loops.number(blocks))
        if in_warps and subscript is None and members == nest.leaves(P.TIDx):
            out.line(*combine_along_x(out, totals, x, y, nest.cluster, part))
            return
        width = 1 if subscript is None else nest.width
        for total in totals if count > 1 else ():
            values = f"&{total.name}" if subscript is None else total.name + subscript
            if in_warps and members == nest.leaves(P.TIDy):
                slots = self._slots(total, y * x // max(x, 32) * x * width)
                out.line(f"over_y<{total.operator}, {x}, {y}, {width}>({values}, {slots});")
                if blocks:
                    slots = out.shared(total.ctype, nest.cluster * x * width * total.dtype.itemsize)
                    options = f"{total.operator}, {x}, {nest.cluster}, {width}"
                    out.line(f"over_cluster<{options}>({values}, {slots}, {part});")
                continue
            team = loops.number([axis for axis in nest.leaves(*THREADS) if axis not in members])
            slots = f"{self._slots(total, x * y * width)} + {text(team * (count * width))}"
            member = text(loops.number(members))
            out.line(f"over_team<{total.operator}, {count}, {width}>({values}, {slots}, {member});")

    def _slots(self, total: Total, count: int) -> str:
        """The routines start with a barrier, so all but the first few totals share an array."""
        nbytes = count * total.dtype.itemsize
        arrays = self._arrays.setdefault((total.ctype, count), [])
        if len(arrays) * nbytes < _MOST_SLOT_BYTES:
            arrays.append(self._out.shared(total.ctype, nbytes))
        return arrays[-1]
