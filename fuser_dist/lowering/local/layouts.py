"""Decides where the operands and results of libraries, collectives and the program lie in memory.

A tensor's layout stays open until something needs it in memory. The need then travels back through
views and concatenations to the producer, which writes it that way. A copy is the last resort.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from fuser_dist.ir.fusion import Fusion, Rewriter
from fuser_dist.ir.layout import VECTOR_BYTES, Layout
from fuser_dist.ir.nodes import Kind, Node, Tensor
from fuser_dist.lowering.local.joins import Join
from fuser_dist.ops.pointwise import Copy
from fuser_dist.plan.buffers import Buffer, Place, Role

BARRIERS = (Kind.LIBRARY, Kind.COLLECTIVE)
_MOST_NESTED = 64  # concatenations that one need travels through


class _Request(NamedTuple):
    """What it takes for a tensor to lie at a place without a copy."""

    places: dict[Tensor, Place]  # where producers must write
    in_parts: list[Node]  # the concatenations that are then made in place


class Arrangement(Rewriter):
    """The new `fusion`, with the copies that it needs, and `places` for what lies in memory.

    The concatenations `in_parts` need no kernel: each part is written in its slot of the whole.
    """

    def __init__(
        self, fusion: Fusion, inputs: Sequence[Layout], results: Sequence[Layout | None]
    ) -> None:
        """A result with the layout None may lie in any way, and share memory with others."""
        super().__init__(fusion)
        self.in_parts: set[Node] = set()
        self.places: dict[Tensor, Place] = {}
        self._tenants: dict[Buffer, list[Tensor]] = {}  # the tensors that lie in each buffer
        self._copies: dict[Tensor, list[Tensor]] = {}
        for i, (tensor, layout) in enumerate(zip(fusion.inputs, inputs, strict=True)):
            buffer = Buffer(Role.INPUT, tensor.nbytes, slot=i)
            self._settle(tensor, Place(buffer, layout, tensor.dtype))
        for node in fusion.nodes:
            self.visit(node, self._arranged)
        outputs = [
            self._result(self.new[tensor], layout)
            for tensor, layout in zip(fusion.outputs, results, strict=True)
        ]
        for node in self.nodes:
            if node.op.kind in BARRIERS:
                for tensor in node.outputs:
                    self.ensure_place(tensor)
        self.fusion = self.result(outputs)

    def place_of(self, tensor: Tensor) -> Place | None:
        """Where a tensor lies, if it or what it is a strided view of is in memory."""
        base, views = self._base(tensor)
        place = self.places.get(base)
        layout = place and _through(views, place.layout)
        return Place(place.buffer, layout, tensor.dtype) if place and layout else None

    def ensure_place(self, tensor: Tensor) -> Place:
        if tensor not in self.places:
            self._settle(tensor, self._default_place(tensor))
        return self.places[tensor]

    def _default_place(self, tensor: Tensor) -> Place:
        """New memory for an intermediate tensor whose allocation domain is its logical one."""
        return Place.new(Layout.dense(tensor.shape), tensor.dtype)

    def _settle(self, tensor: Tensor, place: Place) -> None:
        self.places[tensor] = place
        self._tenants.setdefault(place.buffer, []).append(tensor)

    def _arranged(self, node: Node, operands: list[Tensor]) -> Sequence[Tensor]:
        if isinstance(node.op, Join):
            return self._join(node, node.op, operands)
        if node.op.kind in BARRIERS:
            operands = [
                self._in_memory(t, partial(node.op.accepts_operand, i, dtype=t.dtype))
                for i, t in enumerate(operands)
            ]
        results = self.copy(node, operands)
        if node.op.kind is Kind.CONSTANT:
            (table,) = results
            buffer = Buffer(Role.CONSTANT, table.nbytes, node.op.numpy().tobytes())
            self._settle(table, Place(buffer, Layout.dense(table.shape), table.dtype))
        elif results and (layout := node.op.layout(results[0].shape)):
            self._settle(results[0], Place.new(layout, results[0].dtype))
        return results

    def _join(self, node: Node, op: Join, parts: Sequence[Tensor]) -> Sequence[Tensor]:
        """Concatenates in place, and copies just the parts that cannot be written in their slot."""
        place = self._default_place(node.outputs[0])
        parts = [
            self._at(part, place._replace(layout=slot))
            for part, slot in zip(parts, op.slots(node, place.layout), strict=True)
        ]
        (whole,) = self.copy(node, parts)
        self._settle(whole, place)
        self.in_parts.add(self.nodes[-1])
        return [whole]

    def _base(self, tensor: Tensor) -> tuple[Tensor, list[Node]]:
        """What a tensor is a view of, and the views from it to the tensor."""
        views = []
        while tensor.node and tensor.node.op.kind is Kind.VIEW:
            views.append(tensor.node)
            tensor = tensor.node.inputs[0]
        return tensor, views[::-1]

    def _request(self, tensor: Tensor, place: Place, nested: int = 0) -> _Request | None:
        """None if `tensor` cannot lie at `place` without a copy. It changes nothing yet."""
        base, views = self._base(tensor)
        layout, node = _back_through(views, place.layout), base.node
        if layout is None or node is None:
            return None
        place = place._replace(layout=layout)
        if base in self.places:
            return self._request_move(self.places[base], place)
        if node.op.kind in BARRIERS and not node.op.accepts(
            layout, base.dtype, node.outputs.index(base)
        ):
            return None
        return self._request_parts(node, place, nested) or _Request({base: place}, [])

    def _request_parts(self, node: Node, place: Place, nested: int) -> _Request | None:
        """Passes the need on to the parts of a concatenation, if all of them can meet it."""
        slots = node.op.slots(node, place.layout)
        if slots is None or nested == _MOST_NESTED:
            return None
        places, in_parts = {node.outputs[0]: place}, [node]
        for part, slot in zip(node.inputs, slots, strict=True):
            request = self._request(part, place._replace(layout=slot), nested + 1)
            if request is None or not places.keys().isdisjoint(request.places):
                return None
            places |= request.places
            in_parts += request.in_parts
        # Without a library among the producers, one kernel that writes the whole is faster.
        has_library = any(t.op and t.op.kind in BARRIERS for t in places)
        return _Request(places, in_parts) if has_library else None

    def _request_move(self, old: Place, new: Place) -> _Request | None:
        """Moves a tensor that has a temporary buffer to itself, and any parts that lie in it.

        Strides and alignment stay as they are, so the steps that accepted the old place still do.
        """
        fills = old.nbytes == old.buffer.nbytes and old.layout.offset == 0
        aligned = new.layout.offset * new.dtype.itemsize % VECTOR_BYTES == 0
        movable = old.buffer.role is Role.TEMPORARY and fills and aligned
        if not movable or not old.layout.walks_like(new.layout):
            return None
        places = {}
        for tensor in self._tenants[old.buffer]:
            own = self.places[tensor].layout
            places[tensor] = new._replace(
                layout=own._replace(offset=own.offset + new.layout.offset)
            )
        return _Request(places, [])

    def _put(self, tensor: Tensor, place: Place) -> bool:
        request = self._request(tensor, place)
        if request is None:
            return False
        for written, own in request.places.items():
            self._settle(written, own)
        self.in_parts.update(request.in_parts)
        return True

    def _copy(self, tensor: Tensor, place: Place) -> Tensor:
        (copy,) = self.emit(Copy(), tensor, shardings=[tensor.sharding])
        self._settle(copy, place)
        return copy

    def _at(self, tensor: Tensor, place: Place) -> Tensor:
        """`tensor` at `place`, or else a copy of it there."""
        return tensor if self._put(tensor, place) else self._copy(tensor, place)

    def _in_memory(self, tensor: Tensor, suits: Callable[[Layout], bool]) -> Tensor:
        """`tensor`, or a copy, in a layout that `suits`. The dense layout must always do."""
        base, views = self._base(tensor)
        if base not in self.places:
            # The producer writes its own order, or else densely the last view that allows it.
            chain = [base, *(view.outputs[0] for view in views)]
            for at in (0, *range(len(views), 0, -1)):
                wanted = self._default_place(chain[at])
                viewed = _through(views[at:], wanted.layout)
                if viewed and suits(viewed) and self._put(chain[at], wanted):
                    break
        place = self.place_of(tensor)
        if place and suits(place.layout):
            return tensor
        for copy in self._copies.setdefault(tensor, []):
            if suits(self.places[copy].layout):
                return copy
        source = (self.places.get(base) or self._default_place(base)).layout
        turned = _turned_like(tensor, views, source)
        layout = turned if turned and suits(turned) else Layout.dense(tensor.shape)
        self._copies[tensor].append(self._copy(tensor, Place.new(layout, tensor.dtype)))
        return self._copies[tensor][-1]

    def _result(self, tensor: Tensor, layout: Layout | None) -> Tensor:
        if tensor.node:
            self.stand_at(tensor.node)
        if layout is None:
            tensor = self._in_memory(tensor, lambda _: True)
        wanted = Place.new(layout or Layout.dense(tensor.shape), tensor.dtype, Role.RESULT)
        place = self.place_of(tensor)
        if place is None:
            return self._at(tensor, wanted)
        buffer = place.buffer
        if layout is None:
            fits = buffer.role in (Role.TEMPORARY, Role.RESULT)
        else:
            same = place.layout.walks_like(layout) and place.layout.offset == layout.offset
            fits = same and buffer.role is Role.TEMPORARY and buffer.nbytes == wanted.buffer.nbytes
        if not fits:
            return self._at(tensor, wanted)
        buffer.role = Role.RESULT
        return tensor


def _turned_like(tensor: Tensor, views: Sequence[Node], source: Layout) -> Layout | None:
    """The layout with the last two axes swapped, if a copy to it keeps the source's fastest axis
    and has aligned rows. A GEMM takes it as well, and the copy then transposes nothing."""
    shape, count = tensor.shape, len(tensor.shape)
    if count < 2 or min(shape[-2:]) < 2 or shape[-2] * tensor.dtype.itemsize % VECTOR_BYTES:
        return None
    turned = Layout.dense(shape, (*range(count - 2), count - 1, count - 2))
    rest = list(views)  # from the first that strides cannot say
    while rest and (viewed := rest[0].op.view(source)):
        source, rest = viewed, rest[1:]
    wanted = _back_through(rest, turned)
    steps = zip(source.shape, source.strides, wanted.strides, strict=True) if wanted else ()
    return turned if any(n > 1 and a == b == 1 for n, a, b in steps) else None


def _back_through(views: Sequence[Node], layout: Layout) -> Layout | None:
    result: Layout | None = layout
    for view in reversed(views):
        result = result and view.op.unview(result, view.inputs[0].shape)
    return result


def _through(views: Sequence[Node], layout: Layout) -> Layout | None:
    result: Layout | None = layout
    for view in views:
        result = result and view.op.view(result)
    return result
