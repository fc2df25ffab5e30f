"""The ops that change a sharding, and what each is on one rank."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fuser_dist import ops
from fuser_dist.ir.dtypes import FLOAT8S, FLOAT32, FLOATS, DType, compute_dtype
from fuser_dist.ir.factors import Shape
from fuser_dist.ir.fusion import current_builder
from fuser_dist.ir.nodes import Kind, Node, Op, Shard, Tensor, Type
from fuser_dist.lowering.spmd.packing import Deal, deal, select, take
from fuser_dist.mesh.cuts import count_before, overlap, owned_blocks, positions
from fuser_dist.mesh.device_mesh import DeviceMesh
from fuser_dist.mesh.sharding import Sharding
from fuser_dist.ops.elementwise import OrderKey
from fuser_dist.ops.slicing import narrow, pad_axis
from fuser_dist.ops.tensor_view import TensorView, apply, apply_all
from fuser_dist.plan.transfer import Transfer


def absent(dtype: DType) -> Tensor:
    """Stands for a tensor on a rank outside its mesh."""
    return ops.zeros((0,), dtype).tensor


def is_cast(node: Node) -> bool:
    return node.op.casts


@dataclass(frozen=True)
class Move(Op):
    """The same values, lying as `target` in place of `source`."""

    fills_empty = True
    source: Sharding = field(repr=False)
    target: Sharding = field(repr=False)

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        return [(inputs[0].shape, inputs[0].dtype)]


@dataclass(frozen=True)
class Narrow(Move):
    """Each rank keeps part of what it has."""

    kind = Kind.VIEW

    def local(self, shard: Shard, *inputs: Tensor) -> Sequence[Tensor]:
        if not self.target.holds(shard.rank):
            return [absent(inputs[0].dtype)]
        x = TensorView(inputs[0])
        if 0 in shard.shape:
            return [ops.zeros(shard.shape, x.dtype).tensor]
        for axis in range(x.ndim):
            if shard.shape[axis] != x.shape[axis]:
                kept = count_before(shard.operand_blocks(0, axis), shard.result_blocks(axis))
                x = select(x, axis, kept)
        return [x.tensor]


@dataclass(frozen=True)
class Withhold(Move):
    """Makes a sum pending over more mesh axes: along them, all ranks but the first hold zero."""

    kind = Kind.VIEW

    def local(self, shard: Shard, *inputs: Tensor) -> Sequence[Tensor]:
        if not self.target.holds(shard.rank):
            return [absent(inputs[0].dtype)]
        at = self.target.coordinates(shard.rank)
        if any(at[axis] for axis in self.target.pending if axis not in self.source.pending):
            return [ops.zeros(shard.shape, inputs[0].dtype).tensor]
        return inputs


@dataclass(frozen=True)
class Communicating(Move):
    kind = Kind.COLLECTIVE
    routine: str
    mesh_axes: tuple[str, ...]
    cause: str = field(default="", kw_only=True, compare=False, repr=False)

    @property
    def name(self) -> str:
        return self.routine

    @property
    def is_between_pairs(self) -> bool:
        """Whether it may be sends and receives, and not one of a group's routines."""
        return self.routine in ("sendrecv", "scatter", "gather", "broadcast")

    def nbytes(self, dtype: DType) -> int:
        """The larger of one rank's two buffers, at most."""
        shapes = self.source.largest_shape(), self.target.largest_shape()
        return max(map(math.prod, shapes)) * dtype.itemsize

    def group(self, rank: int) -> tuple[int, ...]:
        """The ranks with which `rank` takes part, if it does."""
        source, target = self.source.mesh, self.target.mesh
        assert source is not None and target is not None
        if source == target:
            return source.group(rank, self.mesh_axes) if rank in source else ()
        both = dict.fromkeys(source.ranks.ravel().tolist() + target.ranks.ravel().tolist())
        return tuple(both) if rank in both else ()

    @property
    def last_group(self) -> tuple[int, ...]:
        """That of the source's last rank. It stands for all groups where a move is priced."""
        assert self.source.mesh is not None
        return self.group(self.source.mesh.last_rank)

    def __str__(self) -> str:
        return f"{self.routine}<{','.join(self.mesh_axes)}>"


@dataclass(frozen=True)
class Collective(Communicating):
    """Works within each group along `mesh_axes`.

    It removes the last cuts of the tensor axis `gathered`, and appends cuts to `scattered`. That
    axis travels outermost, and each rank's part of it is padded to the largest.
    """

    gathered: int | None = None
    scattered: int | None = None
    # With peer memory: whether it should come "before" a product in one kernel, "after" it, or run
    # "beside" it. A small all-reduce may be "one shot".
    meeting: str = field(default="", kw_only=True, repr=False)

    def nbytes(self, dtype: DType) -> int:
        assert self.source.mesh is not None
        ranks = math.prod(map(self.source.mesh.extent, self.mesh_axes))
        if self.gathered is None and self.scattered is None:
            return super().nbytes(dtype)
        part = map(min, self.source.largest_shape(), self.target.largest_shape())
        return math.prod(part) * ranks * dtype.itemsize

    def local(self, shard: Shard, *inputs: Tensor) -> Sequence[Tensor]:
        mesh, x = self.source.mesh, TensorView(inputs[0])
        assert mesh is not None
        if shard.rank not in mesh:
            return [absent(x.dtype)]
        if self.routine == "reduce":
            return [self._reduce(x, mesh, shard.rank)]
        group, at = mesh.group(shard.rank, self.mesh_axes), mesh.coordinates(shard.rank)
        join = split = None
        part = list(x.shape)
        if self.gathered is not None:
            join = _deal(self.target, self.source, self.gathered, at)
            part[self.gathered] = join.width
        if self.scattered is not None:
            split = _deal(self.source, self.target, self.scattered, at)
            part[self.scattered] = split.width
        if 0 in part:
            return [ops.zeros(shard.shape, x.dtype).tensor]

        if join and self.gathered is not None:
            x = pad_axis(x, self.gathered, 0, join.width - x.shape[self.gathered])
        if split and self.scattered is not None:
            x = split.pack(x, self.scattered)
        axis = next((a for a in (self.scattered, self.gathered) if a is not None), None)
        if axis is None:
            return [self._call(x, x.shape, group).tensor]
        order = [axis, *(a for a in range(x.ndim) if a != axis)]
        wire = [part[a] for a in order]
        x = self._call(ops.permute_dims(x, order), (len(group) if join else 1, *wire), group)

        # Put the ranks' parts side by side on the gathered axis, then the axes in their order.
        if join and self.gathered is not None:
            slot = order.index(self.gathered)
            wire[slot] *= len(group)
            x = join.unpack(ops.reshape(ops.moveaxis(x, 0, slot), wire), slot)
        if split:
            x = narrow(ops.reshape(x, x.shape[-len(order) :]), 0, 0, shard.shape[axis])
        return [ops.moveaxis(x, 0, axis).tensor]

    def _reduce(self, x: TensorView, mesh: DeviceMesh, rank: int) -> Tensor:
        assert self.target.mesh is not None
        root = self.target.mesh.last_rank
        group = (root, *(r for r in mesh.group(root, self.mesh_axes) if r != root))
        if rank in group and x.size:
            x = self._call(x, x.shape, group)
        return x.tensor if rank == root else absent(x.dtype)

    def _call(self, x: TensorView, shape: Shape, group: tuple[int, ...]) -> TensorView:
        combine = self.source.combine if self.source.pending != self.target.pending else "sum"
        if x.dtype in FLOAT8S and self.source.pending != self.target.pending:
            return ops.astype(self._call(ops.astype(x, FLOAT32), shape, group), x.dtype)
        if combine not in ("max", "min") or x.dtype not in FLOATS:
            transfer = Transfer(self.routine, (shape,), x.dtype, group, combine)
            return apply(transfer.through_peers(self.meeting), x)
        sign = 1 if combine == "max" else -1
        keys = apply(OrderKey(), ops.astype(x, compute_dtype(x.dtype)) * sign)
        transfer = Transfer(self.routine, (shape,), keys.dtype, group, "max")
        keys = apply(transfer.through_peers(self.meeting), keys)
        return ops.astype(apply(OrderKey(), keys) * sign, x.dtype)


def _deal(coarse: Sharding, fine: Sharding, axis: int, at: dict[str, int]) -> Deal:
    return deal(coarse.shape[axis], coarse.cuts[axis], fine.cuts[axis], at)


@dataclass(frozen=True)
class Exchange(Communicating):
    """Each rank gets the boxes that it lacks from their owners, on its own mesh or another."""

    @staticmethod
    def between(source: Sharding, target: Sharding) -> Move:
        assert source.mesh is not None and target.mesh is not None
        if all(_has_its_part(source, target, rank) for rank in target.mesh.ranks.ravel().tolist()):
            return Narrow(source, target)
        exchange = Exchange(source, target, "sendrecv", target.mesh.axes[::-1])
        if source.mesh.size == 1 < target.mesh.size:
            return replace(exchange, routine="scatter" if any(target.cuts) else "broadcast")
        if target.mesh.size == 1 and any(source.cuts):
            return replace(exchange, routine="gather", mesh_axes=source.cut_axes)
        return exchange

    def local(self, shard: Shard, *inputs: Tensor) -> Sequence[Tensor]:
        assert self.source.mesh is not None and self.target.mesh is not None
        rank, x = shard.rank, TensorView(inputs[0])
        receivers = self.target.mesh.ranks.ravel().tolist()
        if self.routine == "broadcast":
            return [self._broadcast(x, rank, self.source.mesh.last_rank, receivers)]

        outgoing = {}
        if self.source.holds(rank) and x.size:
            at = {
                a: i for a, i in self.source.coordinates(rank).items() if a in self.source.cut_axes
            }
            mine = [self.source.blocks(axis, rank) for axis in range(x.ndim)]
            for peer in receivers:
                if self._sender(at, peer) == rank:
                    box = [overlap(own, self.target.blocks(a, peer)) for a, own in enumerate(mine)]
                    if all(map(len, box)):
                        outgoing[peer] = x
                        for axis, blocks in enumerate(box):
                            kept = count_before(mine[axis], blocks)
                            outgoing[peer] = select(outgoing[peer], axis, kept)

        # Along each axis, this rank's part falls into stretches by who has them.
        holds = self.target.holds(rank)
        stretches = [
            list(self._stretches(axis, rank)) for axis in range(len(self.target.shape)) if holds
        ]
        incoming = {}
        for cell in itertools.product(*stretches) if holds else ():
            sender = self._sender({a: i for place, _ in cell for a, i in place.items()}, rank)
            incoming[sender] = tuple(int(np.diff(blocks).sum()) for _, blocks in cell)

        boxes = {rank: outgoing.pop(rank)} if rank in outgoing else {}
        senders = tuple(sender for sender in incoming if sender != rank)
        if outgoing or senders:
            shapes = tuple(incoming[sender] for sender in senders)
            transfer = Transfer(
                "exchange", shapes, x.dtype, sends=tuple(outgoing), receives=senders
            )
            boxes.update(zip(senders, apply_all(transfer, *outgoing.values()), strict=True))
        if not incoming:
            return [ops.zeros(shard.shape, x.dtype).tensor if holds else absent(x.dtype)]
        return [_assemble([boxes[sender] for sender in incoming], stretches).tensor]

    def _broadcast(self, x: TensorView, rank: int, root: int, receivers: list[int]) -> Tensor:
        group = (root, *(peer for peer in receivers if peer != root))
        if rank not in group:
            return absent(x.dtype)
        transfer = Transfer("broadcast", (self.target.shape,), x.dtype, group)
        (result,) = current_builder().emit(transfer, *([x.tensor] if rank == root else []))
        return result if rank in receivers else absent(x.dtype)

    def _sender(self, shard: dict[str, int], receiver: int) -> int:
        """Which of the ranks that have a source shard sends it. Replicas take turns."""
        mesh, other = self.source.mesh, self.target.mesh
        assert mesh is not None and other is not None
        if receiver in mesh and shard.items() <= mesh.coordinates(receiver).items():
            return receiver
        replicas = np.ravel(mesh.ranks[tuple(shard.get(axis, slice(None)) for axis in mesh.axes)])
        turn = np.ravel_multi_index(tuple(other.coordinates(receiver).values()), other.shape)
        return int(replicas[turn % len(replicas)])

    def _stretches(self, axis: int, rank: int) -> Iterator[tuple[dict[str, int], np.ndarray]]:
        cuts, wanted = self.source.cuts[axis], self.target.blocks(axis, rank)
        for place in itertools.product(*(range(cut.size) for cut in cuts)):
            at = {cut.axis: i for cut, i in zip(cuts, place, strict=True)}
            blocks = overlap(owned_blocks(self.source.shape[axis], cuts, at), wanted)
            if len(blocks):
                yield at, blocks


def _has_its_part(source: Sharding, target: Sharding, rank: int) -> bool:
    if 0 in target.local_shape(rank):
        return True
    wanted = [target.blocks(axis, rank) for axis in range(len(target.shape))]
    return source.holds(rank) and all(
        np.array_equal(overlap(source.blocks(axis, rank), blocks), blocks)
        for axis, blocks in enumerate(wanted)
    )


def _assemble(boxes: list[TensorView], stretches: Sequence[Sequence[Any]]) -> TensorView:
    """One tensor from a row-major grid of boxes."""
    for axis in reversed(range(len(stretches))):
        count = len(stretches[axis])
        boxes = [ops.concat(boxes[i : i + count], axis) for i in range(0, len(boxes), count)]
    (result,) = boxes
    for axis, own in enumerate(stretches):
        blocks = np.concatenate([blocks for _, blocks in own])
        if (np.diff(blocks[:, 0]) < 0).any():
            result = take(result, axis, np.argsort(positions(blocks)))
    return result
