"""Large tensors that are made from small ones, and so need not travel themselves.

If the outer product `v[:, None] * v` is cut by columns and wanted by rows, the ranks exchange `v`
and multiply again.
"""

from collections.abc import Sequence
from typing import NamedTuple

from fuser_dist.ir.nodes import Kind, Node, Tensor
from fuser_dist.ir.target import Rates
from fuser_dist.lowering.spmd.propagate import Placement, extended, place
from fuser_dist.lowering.spmd.routes import route_price
from fuser_dist.mesh.sharding import Sharding

_SMALLER = 2  # how many times the tensors that it is made from
_MOST_NODES = 24  # that are repeated for one tensor
_GAIN = 1.5


class _Source(NamedTuple):
    node: Node
    operands: Sequence[Tensor]
    nodes: int


class Remaking(NamedTuple):
    """The op of `node` once more, on `operands` that are first moved as `placement` needs them."""

    node: Node
    operands: Sequence[Tensor]
    placement: Placement
    price: float


class Remakes:
    def __init__(self, rates: Rates) -> None:
        self.rates = rates
        self._sources: dict[Tensor, _Source] = {}

    def note(self, result: Tensor, node: Node, operands: Sequence[Tensor]) -> None:
        """`result` is what the op of `node` gave for these operands."""
        op = node.op
        if op.kind not in (Kind.POINTWISE, Kind.VIEW) or op.sets_sharding or node.outputs[1:]:
            return
        large = [t for t in operands if t.size * _SMALLER > result.size]
        if any(t not in self._sources for t in large) or node.rule.combined:
            return
        nodes = 1 + sum(self._sources[t].nodes for t in operands if t in self._sources)
        plain = not any(t.placed.pending or t.placed.has_stored for t in (result, *operands))
        if plain and nodes <= _MOST_NODES and result not in operands:
            self._sources.setdefault(result, _Source(node, operands, nodes))

    def cheaper(self, tensor: Tensor, target: Sharding) -> Remaking | None:
        """How to make `tensor` again for `target`, if that beats moving it."""
        source, mesh = self._sources.get(tensor), tensor.placed.mesh
        if source is None or mesh != target.mesh or target.pending or target.has_stored:
            return None
        if not (moving := self._route(tensor, tensor.placed, target)):
            return None
        rule = source.node.rule
        placement = place(rule, mesh, extended(rule, (), [rule.read(rule.results[0], target)]))
        price = self._route(tensor, placement.results[0], target)
        for operand, need in zip(source.operands, placement.operands, strict=True):
            inner = self.cheaper(operand, need)
            price += inner.price if inner else self._route(operand, operand.placed, need)
        remaking = Remaking(source.node, source.operands, placement, price)
        return remaking if _GAIN * price < moving else None

    def _route(self, tensor: Tensor, source: Sharding, target: Sharding) -> float:
        if source.mesh is None or source == target:
            return 0.0
        return route_price(source, target, tensor.dtype, self.rates)
