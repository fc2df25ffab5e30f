"""Quantize: finds block scales and rounds to FP8, along both axes of a matrix in one reading.

A block of threads computes a tile of 128 x 128 elements, with all that is inlined into it, and
keeps it in registers. Each result that runs along the other axis in memory crosses shared memory.
"""

from collections.abc import Sequence
from typing import NamedTuple

from fuser_dist.codegen.indexer import Indexer
from fuser_dist.codegen.launch import Code
from fuser_dist.codegen.loop_nest import LoopNest, device_axes
from fuser_dist.codegen.loops import Loops, text
from fuser_dist.codegen.printer import Printer
from fuser_dist.codegen.problem import Problem
from fuser_dist.codegen.sweep import Work, do_lanes, power_of_two, sweep, vector_loads
from fuser_dist.codegen.values import LANE, Packed, Value
from fuser_dist.ir.domains import Domains, IterDomain, Split
from fuser_dist.ir.factors import Shape
from fuser_dist.ir.index import ZERO, Index, reindex
from fuser_dist.ir.nodes import Node, Tensor
from fuser_dist.mesh.parallel_type import ParallelType as P
from fuser_dist.ops.quantizing import BLOCK, LANES

BYTES_IN_FLIGHT = 512  # of one thread
_MAIN, _TURNED = ("line", "vector"), ("turned_line", "turned_vector")  # the roles within a tile


class _Sweep(NamedTuple):
    """Loops over the tiles, whose vectors run `along` one of the last two axes."""

    loops: Loops
    along: int
    roles: tuple[str, str]

    @property
    def position(self) -> list[Index]:
        return [
            self.loops.index(axis) if axis.extent > 1 else ZERO for axis in self.loops.nest.axes
        ]

    @property
    def line(self) -> str:
        """Which line of its patch a thread is at."""
        return text(self.loops.number(self.loops.nest.sequential(self.roles[0])))


def _rounding(problem: Problem) -> list[Node]:
    return [node for node in problem.segment.roots if node.op.scaled_block]


def _nest(problem: Problem, along: int, roles: Sequence[str], ahead: int = LANES) -> LoopNest:
    """[BIDx..., TIDy, Group, Group, TIDx, Vectorize]. `ahead` lines are loaded at once."""
    shape = _rounding(problem)[0].inputs[0].shape
    names = ["tile"] * (len(shape) - 2) + list(roles if along == -1 else roles[::-1])
    nest = LoopNest(Domains.of(map(IterDomain, shape)), names, device_axes(problem.segment))
    (down, rows), (right, columns) = (nest.split(axis, BLOCK) for axis in nest.axes[-2:])
    nest.roles |= {down: "tile", right: "tile"}
    lines, vector = (rows, columns) if along == -1 else (columns, rows)
    nest.move_last(down, right, lines, vector)
    for axis in (*nest.axes[:-2], down, right):
        axis.parallelize(P.BIDx)
    nest.tile(lines, P.TIDy, (LANES // ahead, P.Group), (ahead, P.Group))
    nest.uninlinable.add(nest.leaves(P.Group)[-1])
    nest.tile(vector, P.TIDx, (LANES, P.Vectorize))
    nest.resident = 2  # with three, the patches spill and kernels take half as long again
    return nest


def _evaluate(problem: Problem, main: _Sweep) -> tuple[Work, dict[Tensor, Value], list[Value]]:
    """The stores of the pointwise roots, the value of each tensor to round, and their loads."""
    indexer, rounding, index = main.loops.indexer, _rounding(problem), main.position
    shape: Shape = rounding[0].inputs[0].shape
    plain = [node.outputs[0] for node in problem.segment.roots if node not in rounding]
    work = Work([s for t in plain for s in indexer.define(t, reindex(index, shape, t.shape))])
    tensors = [node.inputs[0] for node in rounding]
    values = {t: indexer.read(t, index) for t in tensors}
    return work, values, vector_loads([*work.values, *values.values()], set(main.roles))


def schedule(problem: Problem) -> LoopNest:
    """Vectors run along the axis on which fewer bytes would move lane by lane."""

    def attempt(along: int) -> tuple[int, int, int]:
        indexer = problem.indexer(LANES)
        main = _Sweep(Loops(_nest(problem, along, _MAIN), indexer), along, _MAIN)
        loaded = sum(load.packed.nbytes for load in _evaluate(problem, main)[2] if load.packed)
        scattered = sum(a.size * a.dtype.itemsize for a in indexer.accesses if a.lane_by_lane)
        return scattered, along, loaded

    _, along, loaded = min(map(attempt, (-1, -2)), key=lambda outcome: outcome[0])
    room = BYTES_IN_FLIGHT // power_of_two(max(loaded, 1))
    return _nest(problem, along, _MAIN, max(1, min(room, LANES)))


def lower(problem: Problem, nest: LoopNest) -> Code:
    indexer, along = problem.indexer(LANES), -1 if nest.roles[nest.axes[-1]] == _MAIN[1] else -2
    main, across = _Sweep(Loops(nest, indexer), along, _MAIN), -3 - along
    turned = _Sweep(Loops(_nest(problem, across, _TURNED), indexer, "turned_"), across, _TURNED)
    out, (work, values, loads) = Printer(indexer), _evaluate(problem, main)
    patches = {tensor: out.fresh("patch") for tensor in values}
    kept = [(v, Packed(t.dtype, LANES), f"{patches[t]}[{main.line}]") for t, v in values.items()]
    # Elements past the end are zero, which changes no maximum.
    out.line(*(f"{Packed(t.dtype, LANES)} {name}[{LANES}] = {{}};" for t, name in patches.items()))
    for own in (main, turned):  # loops declare only the indices that were asked for before
        _scale_index(own, (BLOCK, BLOCK))
    with main.loops.within(out, "tile"):
        with sweep(out, main.loops, loads, *_MAIN):
            # In each branch the compiler drops the other part of a concatenation.
            test = next((own for own in indexer.choices if LANE not in own.loops), None)
            for opening in (f"if ({out.name(test)})", "else") if test else ("",):
                with out.scope(opening):
                    do_lanes(out, work, kept)
        found: dict[tuple[Tensor, Shape], str] = {}  # a weight's two roundings share their scales
        slots = out.shared("float", 4 * BLOCK * LANES)
        for node in _rounding(problem):
            (x,), (codes, scales), sides = node.inputs, node.outputs, node.op.scaled_block
            assert sides is not None
            kind = "tile" if min(sides) > 1 else "line" if sides[along] > 1 else "lane"
            if (x, sides) not in found:
                found[x, sides] = out.fresh("scales")
                out.line(f"float {found[x, sides]}[{LANES}];")
                out.line(f"{kind}_scales({patches[x]}, {found[x, sides]}, {slots});")
            if scales in indexer.places:
                _store_scales(out, main, scales, sides, found[x, sides])
            if codes in indexer.places:
                strides = problem.layouts[indexer.places[codes]].strides
                turns = abs(strides[across]) < abs(strides[along])
                name, flags = out.fresh("codes"), f"{int(kind == 'lane')}, {int(turns)}"
                out.line(f"Codes {name}[{LANES}];")
                out.line(f"encode<{flags}>({patches[x]}, {found[x, sides]}, {name});")
                if turns:
                    out.line(f"swap_patches({name}, {out.shared('Codes', BLOCK * BLOCK)});")
                _store_codes(out, turned if turns else main, codes, name)
    return Code((out.launch("quantize", nest),))


def _scale_index(own: _Sweep, sides: Shape) -> list[Index]:
    """On an axis that has blocks, a scale's index is that of the tile."""
    index = own.position
    for i, side in zip((-2, -1), sides, strict=True):
        split = own.loops.nest.axes[i].use
        assert isinstance(split, Split)
        index[i] = own.loops.index(split.outer) if side > 1 else index[i]
    return index


def _store(indexer: Indexer, tensor: Tensor, index: Sequence[Index], value: Value) -> Work:
    at = indexer.offset(tensor, index)
    return Work([indexer.store(indexer.places[tensor], tensor.dtype, at, tensor.size, value)])


def _store_scales(out: Printer, main: _Sweep, tensor: Tensor, sides: Shape, name: str) -> None:
    """All threads of a block of elements know its scale, and the first of them stores it."""
    indexer, across = out.indexer, -3 - main.along
    by_lane = sides[main.along] == 1
    first = [f"threadIdx.y == 0 && {main.line} == 0"] * (sides[across] > 1)
    first += ["threadIdx.x == 0"] * (not by_lane)
    value = indexer.named(f"{name}[{LANE if by_lane else main.line}]")
    work = _store(indexer, tensor, _scale_index(main, sides), value)
    indexer.width = LANES if by_lane else 1
    with sweep(out, main.loops, (), *_MAIN, only=" && ".join(first)):
        do_lanes(out, work)
    indexer.width = LANES


def _store_codes(out: Printer, own: _Sweep, tensor: Tensor, name: str) -> None:
    pack = f"{name}[{own.line}]"
    work = _store(out.indexer, tensor, own.position, out.indexer.named(f"{pack}.at({LANE})"))
    ((address, _, packed),) = work.stores
    with own.loops.within(out, "tile"), sweep(out, own.loops, (), *own.roles):
        if packed.width == LANES:
            out.line(f"*(Codes*){out.name(address)} = {pack};")
        else:
            do_lanes(out, work)
