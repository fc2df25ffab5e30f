"""`Bucket`: several small collectives of one kind, made as one call on one buffer."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from fuser_dist import ops
from fuser_dist.ir.dtypes import DType
from fuser_dist.ir.factors import Shape
from fuser_dist.ir.fusion import Builder, current_builder, emit_local
from fuser_dist.ir.nodes import Node, Shard, Tensor, Type
from fuser_dist.lowering.local.joins import join
from fuser_dist.lowering.spmd.moves import Communicating
from fuser_dist.ops.slicing import narrow
from fuser_dist.ops.tensor_view import TensorView, apply_all
from fuser_dist.plan.transfer import Transfer

_SUMMING = ("allreduce", "reduce_scatter")


@dataclass(frozen=True)
class Bucket(Communicating):
    """Each of `members` packs and unpacks as it would alone. Only their transfers are joined."""

    members: tuple[Communicating, ...] = field(repr=False)

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        return [own.infer(tensor)[0] for own, tensor in zip(self.members, inputs, strict=True)]

    def nbytes(self, dtype: DType) -> int:
        return sum(member.nbytes(dtype) for member in self.members)

    def local(self, shard: Shard, *inputs: Tensor) -> Sequence[Tensor]:
        builder, whole = current_builder(), shard.node
        calls: list[Node | None] = []  # each member's transfer, if it has one on this rank
        unpacking: list[Node] = []
        results: list[Tensor] = []
        for op, own, old, new in zip(
            self.members, inputs, whole.inputs, whole.outputs, strict=True
        ):
            alone = Node(op, (old,), whole.line, whole.scope, op.infer(old), [new.sharding])
            with Builder() as draft:
                results += emit_local(op, Shard(alone, shard.rank), own)
            nodes = draft.nodes
            at = next((i for i, n in enumerate(nodes) if isinstance(n.op, Transfer)), len(nodes))
            builder.nodes += nodes[:at]
            calls.append(nodes[at] if nodes[at:] else None)
            unpacking += nodes[at + 1 :]
        made: dict[Tensor, Tensor] = {}
        if present := [call for call in calls if call]:
            first = _transfer(present[0])
            is_exchange = first.routine == "exchange"
            made = _exchanged(present) if is_exchange else self._together(first, calls, inputs[0])
        for node in unpacking:
            outputs = builder.copy(node, [made.get(tensor, tensor) for tensor in node.inputs])
            made.update(zip(node.outputs, outputs, strict=True))
        return [made.get(tensor, tensor) for tensor in results]

    def _together(
        self, first: Transfer, calls: Sequence[Node | None], like: Tensor
    ) -> dict[Tensor, Tensor]:
        """A group's routine, on a buffer with one row for each rank that gets a part of its own.

        In a sum, each member has room for its largest shard. NCCL orders a sum by its place in the
        buffer and by the buffer's length, so if those differed between groups, replicas would
        differ in their last bits.
        """
        routine, ranks = first.routine, len(first.group)
        rows_in = ranks if routine in ("reduce_scatter", "alltoall") else 1
        rows_out = ranks if routine in ("allgather", "alltoall") else 1
        parts, starts, width = [], [], 0
        for member, call in zip(self.members, calls, strict=True):
            room = own = call.outputs[0].size // rows_out if call else 0
            if routine in _SUMMING:
                room = member.nbytes(like.dtype) // like.dtype.itemsize // rows_in
            if call and call.inputs:
                parts.append(ops.reshape(TensorView(call.inputs[0]), (rows_in, own)))
            parts += [ops.zeros((rows_in, room - own), first.dtype)] if room > own else []
            starts.append(width)
            width += room
        # The producers of a sum write straight into the buffer. Other operands are mostly in
        # memory already, and a concatenation copies many in one kernel.
        sent = [(join if routine in _SUMMING else ops.concat)(parts, 1)] if parts else []
        transfer = Transfer(routine, ((rows_out, width),), first.dtype, first.group, first.combine)
        (received,) = current_builder().emit(transfer, *(view.tensor for view in sent))
        return {
            call.outputs[0]: _part(received, start, call.outputs[0].shape)
            for call, start in zip(calls, starts, strict=True)
            if call
        }


def _transfer(call: Node) -> Transfer:
    assert isinstance(call.op, Transfer)
    return call.op


def _part(received: Tensor, start: int, shape: Shape) -> Tensor:
    """The columns from `start` on, as a tensor of `shape`."""
    if 0 in shape:
        return ops.zeros(shape, received.dtype).tensor
    stop = start + math.prod(shape) // received.shape[0]
    return ops.reshape(narrow(TensorView(received), 1, start, stop), shape).tensor


def _by_peer(messages: Iterable[tuple[int, Tensor]]) -> dict[int, list[Tensor]]:
    found: dict[int, list[Tensor]] = {}
    for peer, tensor in messages:
        found.setdefault(peer, []).append(tensor)
    return found


def _exchanged(calls: Sequence[Node]) -> dict[Tensor, Tensor]:
    """Sends and receives, with one message for each peer."""
    sent = _by_peer(m for c in calls for m in zip(_transfer(c).sends, c.inputs, strict=True))
    wanted = _by_peer(m for c in calls for m in zip(_transfer(c).receives, c.outputs, strict=True))
    shapes = tuple((1, sum(tensor.size for tensor in own)) for own in wanted.values())
    dtype = _transfer(calls[0]).dtype
    messages = [ops.concat([TensorView(tensor) for tensor in own], None) for own in sent.values()]
    transfer = Transfer("exchange", shapes, dtype, sends=tuple(sent), receives=tuple(wanted))
    made: dict[Tensor, Tensor] = {}
    for received, own in zip(apply_all(transfer, *messages), wanted.values(), strict=True):
        starts = itertools.accumulate((tensor.size for tensor in own), initial=0)
        made |= {t: _part(received.tensor, at, t.shape) for t, at in zip(own, starts, strict=False)}
    return made
