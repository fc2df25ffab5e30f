"""Decides where the operands and results of libraries, collectives and the program lie in memory.

A tensor's layout stays open until something needs it in memory. The need then travels back through
views and concatenations to the producer, which writes it that way. A copy is the last resort.
"""

from collections.abc import Callable, Sequence
from functools import partial

from fuser_dist.ir.fusion import Builder, Fusion
from fuser_dist.ir.layout import Layout
from fuser_dist.ir.nodes import Kind, Node, Tensor
from fuser_dist.ops.creation import Table
from fuser_dist.ops.pointwise import Copy
from fuser_dist.ops.slicing import Concat
from fuser_dist.plan.buffers import Buffer, Place, Role

BARRIERS = (Kind.LIBRARY, Kind.COLLECTIVE)
_MOST_NESTED = 64  # concatenations that one need travels through


class Arrangement(Builder):
    """`fusion` with the copies it needs, `places` for what lies in memory, and the `in_parts`
    concatenations, whose parts are written where they belong."""

    def __init__(
        self, fusion: Fusion, inputs: Sequence[Layout], results: Sequence[Layout | None]
    ) -> None:
        """A result with the layout None may lie in any way, and share memory with others."""
        super().__init__()
        self.in_parts: set[Node] = set()
        self.places = {
            tensor: Place(Buffer(Role.INPUT, tensor.nbytes, slot=i), layout, tensor.dtype)
            for i, (tensor, layout) in enumerate(zip(fusion.inputs, inputs, strict=True))
        }
        self._copies: dict[Tensor, Tensor] = {}
        new = {tensor: tensor for tensor in fusion.inputs}
        for node in fusion.nodes:
            self.stand_at(node)
            operands = [new[tensor] for tensor in node.inputs]
            if node.op.kind in BARRIERS:
                operands = [
                    self._in_memory(t, partial(node.op.accepts, dtype=t.dtype, result=None))
                    for t in operands
                ]
            new.update(zip(node.outputs, self.copy(node, operands), strict=True))
            if isinstance(node.op, Table):
                (table,) = self.nodes[-1].outputs
                buffer = Buffer(Role.CONSTANT, table.nbytes, node.op.data)
                self.places[table] = Place(buffer, Layout.dense(table.shape), table.dtype)

        outputs = [
            self._result(new[t], lay) for t, lay in zip(fusion.outputs, results, strict=True)
        ]
        for node in self.nodes:
            if node.op.kind in BARRIERS:
                for tensor in node.outputs:
                    self.ensure_place(tensor)
        self.fusion = self.finish(fusion.inputs, outputs)

    def place_of(self, tensor: Tensor) -> Place | None:
        """Where a tensor lies, if it or what it is a strided view of is in memory."""
        base, views = self._base(tensor)
        place = self.places.get(base)
        layout = place and _through(views, place.layout)
        return Place(place.buffer, layout, tensor.dtype) if place and layout else None

    def ensure_place(self, tensor: Tensor) -> Place:
        if tensor not in self.places:
            self.places[tensor] = Place.new(Layout.dense(tensor.shape), tensor.dtype)
        return self.places[tensor]

    def _base(self, tensor: Tensor) -> tuple[Tensor, list[Node]]:
        """What a tensor is a view of, and the views from it to the tensor."""
        views = []
        while tensor.node and tensor.node.op.kind is Kind.VIEW:
            views.append(tensor.node)
            tensor = tensor.node.inputs[0]
        return tensor, views[::-1]

    def _request(self, tensor: Tensor, place: Place, nested: int = 0) -> dict[Tensor, Place] | None:
        """The places that producers must write to for `tensor` to lie at `place`, if they can."""
        base, views = self._base(tensor)
        layout: Layout | None = place.layout
        for view in reversed(views):
            layout = layout and view.op.unview(layout, view.inputs[0].shape)
        node = base.node
        if layout is None or node is None or base in self.places:
            return None
        if node.op.kind in BARRIERS and not node.op.accepts(
            layout, base.dtype, node.outputs.index(base)
        ):
            return None
        place = place._replace(layout=layout)
        return {base: place} | (self._request_parts(node, place, nested) or {})

    def _request_parts(self, node: Node, place: Place, nested: int) -> dict[Tensor, Place] | None:
        if not isinstance(node.op, Concat) or nested == _MOST_NESTED:
            return None
        axis, found = node.op.axis, dict[Tensor, Place]()
        for part, start in zip(node.inputs, node.op.starts(node.inputs), strict=False):
            slot = place._replace(layout=place.layout.narrow(axis, start, part.shape[axis]))
            request = self._request(part, slot, nested + 1)
            if request is None or not request.keys().isdisjoint(found):
                return None
            found |= request
        # Without a library among the producers, one kernel writes the whole better.
        return found if any(t.op and t.op.kind in BARRIERS for t in found) else None

    def _put(self, tensor: Tensor, place: Place) -> bool:
        request = self._request(tensor, place)
        if request is None:
            return False
        self.places |= request
        for written in request:
            node = written.node
            if node and isinstance(node.op, Concat) and self._base(node.inputs[0])[0] in request:
                self.in_parts.add(node)
        return True

    def _copy(self, tensor: Tensor, place: Place) -> Tensor:
        (copy,) = self.emit(Copy(), tensor, shardings=[tensor.sharding])
        self.places[copy] = place
        return copy

    def _in_memory(self, tensor: Tensor, suits: Callable[[Layout], bool]) -> Tensor:
        base, views = self._base(tensor)
        dense = Place.new(Layout.dense(tensor.shape), tensor.dtype)
        if base not in self.places:
            natural = Place.new(Layout.dense(base.shape), base.dtype)
            viewed = _through(views, natural.layout)
            if not (viewed and suits(viewed) and self._put(base, natural)):
                self._put(tensor, dense)
        place = self.place_of(tensor)
        if place and suits(place.layout):
            return tensor
        key = self._copies.get(tensor) or self._copy(tensor, dense)
        return self._copies.setdefault(tensor, key)

    def _result(self, tensor: Tensor, layout: Layout | None) -> Tensor:
        if tensor.node:
            self.stand_at(tensor.node)
        if layout is None:
            tensor = self._in_memory(tensor, lambda _: True)
        wanted = Place.new(layout or Layout.dense(tensor.shape), tensor.dtype, Role.RESULT)
        place = self.place_of(tensor)
        if place is None:
            return tensor if self._put(tensor, wanted) else self._copy(tensor, wanted)
        buffer = place.buffer
        if layout is None:
            fits = buffer.role in (Role.TEMPORARY, Role.RESULT)
        else:
            same = place.layout.walks_like(layout) and place.layout.offset == layout.offset
            fits = same and buffer.role is Role.TEMPORARY and buffer.nbytes == wanted.buffer.nbytes
        if not fits:
            return self._copy(tensor, wanted)
        buffer.role = Role.RESULT
        return tensor


def _through(views: Sequence[Node], layout: Layout) -> Layout | None:
    result: Layout | None = layout
    for view in views:
        result = result and view.op.view(result)
    return result
