"""Turns each `Splice` into a collective for its *halo*, and an op that fuses like any other.

A rank's halo is what it needs of a tensor and does not own. Splices of one tensor, such as the
shifted slices of a stencil, share one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from fuser_dist import ops
from fuser_dist.ir.dtypes import DType
from fuser_dist.ir.fusion import Fusion, Rewriter
from fuser_dist.ir.nodes import Node, Shard, Tensor, Type
from fuser_dist.lowering.fusing import SMALL_PART, Role, role, viewed
from fuser_dist.lowering.spmd.moves import Communicating, Move, absent
from fuser_dist.lowering.spmd.packing import pick
from fuser_dist.lowering.spmd.splices import (
    RECEIVER,
    SENDER,
    START,
    STOP,
    Splice,
    Window,
    group_axes,
    most,
    row_size,
    segments,
    traffic,
    travelling,
    windows,
)
from fuser_dist.mesh.cuts import count_before, plain_cut
from fuser_dist.mesh.sharding import Sharding
from fuser_dist.ops.arguments import replaced
from fuser_dist.ops.pointwise import Copy
from fuser_dist.ops.slicing import pad_axis
from fuser_dist.ops.tensor_view import TensorView, apply, apply_all
from fuser_dist.plan.transfer import Transfer


def _owned_runs(rows: np.ndarray, grid: range, blocks: np.ndarray) -> np.ndarray:
    """Segments as `pick` takes them, from the first tensor, a shard that holds `blocks`."""
    firsts = count_before(blocks, grid.start + rows[:, START] * grid.step)
    counts = rows[:, STOP] - rows[:, START]
    return np.stack([0 * counts, firsts, counts, 0 * counts + grid.step], axis=1)


def _by_itself(box: TensorView, x: TensorView) -> TensorView:
    """A small part of a pointwise result is computed apart, so that the whole is never stored."""
    node = viewed(x.tensor).node
    inlined = node is not None and role(node) is Role.INLINED
    return apply(Copy(), box) if inlined and box.size * SMALL_PART <= x.size else box


@dataclass(frozen=True)
class Fetch(Communicating):
    """Gives each rank its halo for these windows: by sender, then in order, then padding."""

    axis: int
    windows: tuple[Window, ...] = field(repr=False)

    @staticmethod
    def of(splice: Splice, source: Sharding, windows: tuple[Window, ...]) -> "Fetch":
        axis, axes = splice.picks.axis, group_axes(windows[0].cuts)
        rows = travelling(source.shape[axis], source.cuts[axis], windows)
        extent = most(rows, RECEIVER) * math.prod(size for _, size in axes)
        halo = source._replace(shape=replaced(source.shape, axis, extent))
        halo = halo.with_cuts(axis, tuple(plain_cut(*own, extent) for own in axes))
        return Fetch(source, halo, "sendrecv", splice.mesh_axes, axis, windows, cause=splice.cause)

    @cached_property
    def rows(self) -> np.ndarray:
        return travelling(self.source.shape[self.axis], self.source.cuts[self.axis], self.windows)

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        return [(self.target.shape, inputs[0].dtype)]

    def nbytes(self, dtype: DType) -> int:
        count = traffic(self.source.shape[self.axis], self.source.cuts[self.axis], self.windows)
        return count * row_size(self.source, self.axis) * dtype.itemsize

    def local(self, shard: Shard, *inputs: Tensor) -> Sequence[Tensor]:
        x, axis, group = TensorView(inputs[0]), self.axis, self.group(shard.rank)
        if not group:
            return [absent(x.dtype)]
        me, blocks = group.index(shard.rank), self.source.blocks(axis, shard.rank)
        outgoing, incoming = (self.rows[self.rows[:, end] == me] for end in (SENDER, RECEIVER))
        sends, receives = np.unique(outgoing[:, RECEIVER]), np.unique(incoming[:, SENDER])
        parts: list[TensorView] = []
        if 0 not in shard.shape and len(sends) + len(receives):
            runs = _owned_runs(outgoing, self.windows[0].grid, blocks)
            boxes = [pick([x], axis, runs[outgoing[:, RECEIVER] == peer]) for peer in sends]
            boxes = [_by_itself(box, x) for box in boxes]
            shapes = tuple(
                replaced(x.shape, axis, most(incoming[incoming[:, SENDER] == peer], SENDER))
                for peer in receives
            )
            peers = [tuple(group[peer] for peer in own) for own in (sends, receives)]
            transfer = Transfer("exchange", shapes, x.dtype, sends=peers[0], receives=peers[1])
            parts = apply_all(transfer, *boxes)
        if not parts:
            return [ops.zeros(shard.shape, x.dtype).tensor]
        halo = ops.concat(parts, axis)
        return [pad_axis(halo, axis, 0, shard.shape[axis] - halo.shape[axis]).tensor]

    def offsets(self, rows: np.ndarray, me: int) -> np.ndarray:
        """Where these segments, which the rank numbered `me` receives, start in its halo."""
        held, spacing = self.rows[self.rows[:, RECEIVER] == me], self.source.shape[self.axis]
        blocks = held[:, [START, STOP]] + held[:, [SENDER]] * spacing
        return count_before(blocks, rows[:, START] + rows[:, SENDER] * spacing)


@dataclass(frozen=True)
class Assemble(Move):
    """Each rank's part of a splice, from its own parts of the operands and from their halos.

    Each of `parts` has a window, its operand's number, and any halo's number and collective.
    """

    axis: int
    parts: tuple[tuple[Window, int, tuple[int, Fetch] | None], ...] = field(repr=False)

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        return [(self.target.shape, inputs[0].dtype)]

    def local(self, shard: Shard, *inputs: Tensor) -> Sequence[Tensor]:
        rank, axis, mesh = shard.rank, self.axis, self.target.mesh
        assert mesh is not None
        if rank not in mesh:
            return [absent(inputs[0].dtype)]
        if 0 in shard.shape:
            return [ops.zeros(shard.shape, inputs[0].dtype).tensor]
        me = mesh.group(rank, [name for name, _ in group_axes(self.target.cuts[axis])]).index(rank)
        found = []
        for window, operand, halo in self.parts:
            source = shard.node.inputs[operand].placed
            rows = segments(source.shape[axis], source.cuts[axis], window)
            rows = rows[rows[:, RECEIVER] == me]
            runs = _owned_runs(rows, window.grid, source.blocks(axis, rank))
            runs[:, 0] = operand
            if halo and (foreign := rows[:, SENDER] != me).any():
                runs[foreign, 0], runs[foreign, 3] = halo[0], 1
                runs[foreign, 1] = halo[1].offsets(rows[foreign], me)
            found.append(runs)
        return [pick([TensorView(t) for t in inputs], axis, np.concatenate(found)).tensor]


@dataclass(eq=False)
class _Halo:
    """Windows that share a halo. Together they fetch no more than a shard, unless there is one."""

    windows: dict[Window, None] = field(default_factory=dict)
    width: int = 0
    made: tuple[Tensor, Fetch] | None = None


def fetch_halos(fusion: Fusion) -> Fusion:
    splices = {node: op for node in fusion.nodes if isinstance(op := node.op, Splice)}
    if not splices:
        return fusion
    latest: dict[object, _Halo] = {}
    needs: dict[Node, list[tuple[int, Window, _Halo | None]]] = {}
    for node, op in splices.items():
        axis, needs[node] = op.picks.axis, []
        for i, window in windows(op.picks, op.sources, op.target):
            source, halo = op.sources[i], None
            if width := traffic(source.shape[axis], source.cuts[axis], (window,)):
                key = node.inputs[i], axis, window.grid, op.mesh_axes, node.scope
                halo = latest.setdefault(key, _Halo())
                if halo.width and halo.width + width > source.largest_shape()[axis]:
                    halo = latest[key] = _Halo()
                halo.windows[window], halo.width = None, halo.width + width
            needs[node].append((i, window, halo))

    def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        if (op := splices.get(node)) is None:
            return None
        operands, parts = list(inputs), list[tuple[Window, int, tuple[int, Fetch] | None]]()
        for i, window, halo in needs[node]:
            if halo is None:
                parts.append((window, i, None))
                continue
            if halo.made is None:
                fetch = Fetch.of(op, op.sources[i], tuple(halo.windows))
                halo.made = rewriter.emit(fetch, inputs[i], shardings=[fetch.target])[0], fetch
            tensor, fetch = halo.made
            operands += [tensor] * (tensor not in operands)
            parts.append((window, i, (operands.index(tensor), fetch)))
        assemble = Assemble(op.source, op.target, op.picks.axis, tuple(parts))
        return rewriter.emit(assemble, *operands, shardings=[op.target])

    rewriter = Rewriter(fusion)
    return rewriter.run(visit)
