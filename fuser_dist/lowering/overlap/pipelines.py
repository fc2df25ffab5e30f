"""Rewrites the nodes along a Stream axis into one copy for each chunk."""

from collections.abc import Sequence
from dataclasses import replace

from fuser_dist.ir.fusion import Fusion, Rewriter
from fuser_dist.ir.nodes import Node, Op, Tensor
from fuser_dist.lowering.local.layouts import BARRIERS
from fuser_dist.lowering.overlap.chunks import (
    Chunk,
    Chunking,
    Part,
    Reorder,
    Stack,
    chunk_sharding,
    width,
)
from fuser_dist.lowering.overlap.streams import Stream, hand_mark
from fuser_dist.lowering.spmd.moves import Collective, Move
from fuser_dist.mesh.sharding import Sharding
from fuser_dist.ops.elementwise import add
from fuser_dist.ops.pointwise import Elementwise


def pipeline(stream: Stream, chunked: set[Node], count: int) -> Fusion:
    """The stream's fusion, with `chunked` in `count` chunks, one whole chunk after the other."""
    with _Pipeliner(stream, Chunking(stream.period, count)) as pipeliner:
        return pipeliner.cut(chunked)


class _Pipeliner(Rewriter):
    def __init__(self, stream: Stream, chunking: Chunking) -> None:
        super().__init__(stream.fusion)
        self.stream, self.chunking = stream, chunking
        # An old tensor may exist in three forms: in its true order (`new`), stacked, and in parts.
        self.stacked: dict[Tensor, Tensor] = {}
        self.parts: dict[tuple[Tensor, int], Tensor] = {}
        self.waiting: dict[Tensor, Node] = {}  # results of chunked nodes not yet emitted
        self.wanted_natural = self._wanted_natural()

    def _wanted_natural(self) -> set[Tensor]:
        wanted = set(self.stream.fusion.outputs)
        for node in reversed(self.stream.fusion.nodes):
            if node not in self.stream.followers or (
                node.op.kind not in BARRIERS
                and node.outputs[0] in wanted
                and node.outputs[0] in self.stream.axes
            ):
                wanted.update(node.inputs)
        return wanted

    def cut(self, chunked: set[Node]) -> Fusion:
        fusion, phase = self.stream.fusion, 0
        for node in fusion.nodes:
            if node.scope.phase != phase:
                self._flush()
                self.parts.clear()  # only whole tensors are saved for a later phase
                phase = node.scope.phase
            stacked = node not in chunked and self._works_stacked(node)
            if node in chunked or (stacked and isinstance(node.op, Move)):
                self.waiting[node.outputs[0]] = node
                continue
            if any(tensor in self.waiting for tensor in node.inputs):
                self._flush()
            self.stand_at(node)
            axes = self.stream.followers[node] if stacked else [None] * len(node.inputs)
            pairs = zip(node.inputs, axes, strict=False)
            results = self.copy(node, [self._whole(t, axis is not None) for t, axis in pairs])
            form = self.stacked if stacked and axes[-1] is not None else self.new
            form.update(zip(node.outputs, results, strict=True))
        self._flush()
        outputs = []
        for tensor in fusion.outputs:
            if tensor.node:
                self.stand_at(tensor.node)
            outputs.append(self._whole(tensor, False))
        self.nodes.sort(key=lambda node: node.scope.phase)
        return self.result(outputs)

    def _in_order(self, tensor: Tensor) -> bool:
        """Whether stacking changes nothing, since each rank has one period at most."""
        return width(tensor.placed, self.stream.axes[tensor]) <= self.chunking.period

    def _works_stacked(self, node: Node) -> bool:
        """Whether that takes fewer copied bytes."""
        saved = 0
        axes = self.stream.followers.get(node, ())
        for tensor, axis in zip(node.inputs + node.outputs, axes, strict=False):
            if axis is None or self._in_order(tensor):
                continue
            if tensor.node is node:
                saved -= tensor.shard_bytes * (tensor in self.wanted_natural)
            else:
                is_stacked = tensor in self.stacked or tensor in self.waiting
                saved += tensor.shard_bytes * (is_stacked - (tensor in self.new))
        return saved > 0

    def _whole(self, tensor: Tensor, stacked: bool) -> Tensor:
        form, other = (self.stacked, self.new) if stacked else (self.new, self.stacked)
        if tensor not in form:
            form[tensor] = other[tensor]
            if not self._in_order(tensor):
                op = Reorder(self.stream.axes[tensor], self.chunking, stacked, tensor)
                (form[tensor],) = self.emit(op, other[tensor], shardings=[tensor.placed])
        return form[tensor]

    def _sharding(self, tensor: Tensor, chunk: int) -> Sharding:
        return chunk_sharding(tensor.placed, self.stream.axes[tensor], self.chunking, chunk)

    def _part(self, tensor: Tensor, chunk: int) -> Tensor:
        if (tensor, chunk) not in self.parts:
            op, whole = (
                Part(self.stream.axes[tensor], self.chunking, chunk),
                self._whole(tensor, True),
            )
            (self.parts[tensor, chunk],) = self.emit(
                op, whole, shardings=[self._sharding(tensor, chunk)]
            )
        return self.parts[tensor, chunk]

    def _flush(self) -> None:
        """Emits the waiting nodes. One that needs another's whole result starts a new round."""
        nodes: list[Node] = []
        made: set[Tensor] = set()
        for result, node in self.waiting.items():
            pairs = zip(node.inputs, self.stream.followers[node], strict=False)
            if any(t in made and (axis is None or self._is_sum(t)) for t, axis in pairs):
                self._emit_round(nodes)
                nodes, made = [], set()
            nodes.append(node)
            made.add(result)
        self._emit_round(nodes)
        self.waiting.clear()

    def _is_sum(self, tensor: Tensor) -> bool:
        """Whether the chunks of a waiting node's result are terms of it, and not parts."""
        return self.stream.followers[self.waiting[tensor]][-1] is None

    def _emit_round(self, nodes: Sequence[Node]) -> None:
        chunks = range(self.chunking.chunks)
        for chunk in chunks:
            for node in nodes:
                self._emit_chunk(node, chunk)
        for node in nodes:
            self.stand_at(node)
            (result,) = node.outputs
            parts, own = [self.parts[result, chunk] for chunk in chunks], [result.placed]
            if not self._is_sum(result):
                stack = Stack(self.stream.axes[result], result)
                (self.stacked[result],) = self.emit(stack, *parts, shardings=own)
                continue
            total = parts[0]
            for part in parts[1:]:
                (total,) = self.emit(Elementwise(add, result.dtype), total, part, shardings=own)
            self.new[result] = total
            for chunk in chunks:
                del self.parts[result, chunk]

    def _emit_chunk(self, node: Node, chunk: int) -> None:
        self.stand_at(node)
        (result,) = node.outputs
        pairs = zip(node.inputs, self.stream.followers[node], strict=False)
        inputs = [self._whole(t, False) if a is None else self._part(t, chunk) for t, a in pairs]
        sharding = result.placed if self._is_sum(result) else self._sharding(result, chunk)
        if hand_mark(node):
            self.parts[result, chunk] = inputs[0]
            return
        op = self._for_chunk(node, inputs[0].placed, sharding, chunk)
        (self.parts[result, chunk],) = self.emit(op, *inputs, shardings=[sharding])

    def _for_chunk(self, node: Node, source: Sharding, target: Sharding, chunk: int) -> Op:
        op = node.op
        if isinstance(op, Collective):
            given = dict(vars(op))
            given.update(source=source, target=target)
            return Chunk(**given, whole=node, index=chunk, chunks=self.chunking.chunks)
        if isinstance(op, Move):
            return replace(op, source=source, target=target)
        chunked = op.on_chunk(target.shape)
        assert chunked is not None
        return chunked
