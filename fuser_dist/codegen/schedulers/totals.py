"""`Total`: a reduction's running result, and how the threads of a block combine theirs."""

from collections.abc import Sequence
from typing import NamedTuple

from fuser_dist.codegen.printer import Printer
from fuser_dist.codegen.sweep import Task, ceil_div
from fuser_dist.codegen.values import Value, identity_literal, value_type
from fuser_dist.ir.dtypes import DType, compute_dtype
from fuser_dist.ir.nodes import Node

_BYTES_OVER_Y = 32 * 1024  # of shared memory, for the totals of one type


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
        return str(self.node.op.combine).capitalize()  # type: ignore[attr-defined]

    @property
    def identity(self) -> str:
        return identity_literal(self.operator.lower(), self.dtype)

    def task(self, subscript: str = "", condition: str = "") -> Task:
        own = self.name + subscript
        return Task(f"{condition}{own} = {self.operator}::of({own}, {{0}});", self.operand)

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
    out: Printer, totals: Sequence[Total], x: int, y: int, cluster: int = 1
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
            before.append(
                f"post<{warps}, {cluster}>({slots}, {name}, {'part' if cluster > 1 else 0});"
            )
            after.append(f"{name} = collect<{total.operator}, {count}>({slots}, {total.identity});")
    barrier = "sync_cluster();" if cluster > 1 else "__syncthreads();"
    return [*before, barrier, *after] if after else before


class OverY:
    """Combines a vector of totals among the threads that share threadIdx.x, of `x` by `y`.

    That starts with a barrier, so past the first few, totals take turns in one shared array.
    """

    def __init__(self, out: Printer) -> None:
        self._out, self._arrays = out, dict[str, list[str]]()

    def __call__(self, total: Total, vector: str, x: int, y: int) -> None:
        out, width = self._out, self._out.indexer.width
        nbytes = y * x // max(x, 32) * x * width * total.dtype.itemsize
        arrays = self._arrays.setdefault(total.ctype, [])
        if len(arrays) * nbytes < _BYTES_OVER_Y:
            arrays.append(out.shared(total.ctype, nbytes))
        out.line(f"over_y<{total.operator}, {x}, {y}, {width}>({vector}, {arrays[-1]});")
