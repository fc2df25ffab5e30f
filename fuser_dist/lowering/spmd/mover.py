"""`Mover`: a rewriter that can emit the moves which make a tensor lie as it is needed."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from fuser_dist.ir.fusion import Fusion, Rewriter
from fuser_dist.ir.nodes import Kind, Node, Op, Stretches, Tensor
from fuser_dist.ir.target import Rates
from fuser_dist.lowering.spmd.moves import Communicating, Move, is_cast
from fuser_dist.lowering.spmd.remaking import Remakes, Remaking
from fuser_dist.lowering.spmd.routes import route
from fuser_dist.lowering.spmd.splices import Splice, fitted
from fuser_dist.mesh.sharding import Sharding
from fuser_dist.mesh.spec import describe

_MOST_PARTS = 64


class Contents(NamedTuple):
    """A slice or a concatenation, as the positions of other tensors that it holds along `axis`."""

    axis: int
    parts: tuple[tuple[Tensor, range], ...]

    def picked(self, positions: range) -> list[tuple[Tensor, range]]:
        """The parts that make up these of its positions."""
        rising = positions if positions.step > 0 else positions[::-1]
        edges = itertools.accumulate((len(own) for _, own in self.parts), initial=0)
        found = []
        for (tensor, own), start in zip(self.parts, edges, strict=False):
            ends = (len(range(rising.start, start + n, rising.step)) for n in (0, len(own)))
            if inside := rising[slice(*ends)]:
                found.append(
                    (tensor, own[inside[0] - start : inside[-1] - start + 1 : inside.step])
                )
        return found if positions.step > 0 else [(t, own[::-1]) for t, own in found[::-1]]


class Mover(Rewriter):
    def __init__(self, fusion: Fusion, inputs: Iterable[Tensor], rates: Rates) -> None:
        super().__init__(fusion, inputs)
        self.rates = rates
        self.shared: dict[object, Tensor] = {}
        self.library_calls = 0
        # A tensor with contents moves by fetching them from where they came. So the two slices of
        # a roll go straight to their new owners.
        self.contents: dict[Tensor, Contents] = {}
        self.remakes = Remakes(rates)

    def apply(self, op: Op, sharding: Sharding, *inputs: Tensor) -> Tensor:
        return self.emit(op, *inputs, shardings=[sharding])[0]

    def contents_of(
        self, stretches: Stretches, inputs: Sequence[Tensor], private: Sequence[bool]
    ) -> Contents:
        """It looks into the `private` operands, which nothing else reads."""
        parts: list[tuple[Tensor, range]] = []
        for i, picked in stretches.parts:
            inner = self.contents.get(inputs[i]) if private[i] else None
            if inner and inner.axis == stretches.axis and len(inner.parts) < _MOST_PARTS:
                parts += inner.picked(picked) or [(inner.parts[0][0], range(0))]
            else:
                parts.append((inputs[i], picked))
        return Contents(stretches.axis, tuple(parts))

    def move(self, tensor: Tensor, target: Sharding, cause: str) -> Tensor:
        source = tensor.placed
        if source == target or (source.mesh is None and not any(target.cuts)):
            return tensor
        moves, producer = route(source, target, self.rates), tensor.node
        if _communicate(moves):
            if (contents := self.contents.get(tensor)) and self.fits(contents, target):
                return self.splice(contents, target, cause)
            if remaking := self.remakes.cheaper(tensor, target):
                return self.move(self._remade(tensor, remaking, cause), target, cause)
            if producer and _widens(producer):
                narrow = self.move(producer.inputs[0], target, cause)
                key = (narrow, producer.op)
                if key not in self.shared:
                    (self.shared[key],) = self.copy(producer, [narrow], [narrow.placed])
                return self.shared[key]
        for move in moves:
            tensor = self.step(tensor, move, f"{cause} needs {describe(target)}", source)
        return tensor

    def _remade(self, tensor: Tensor, remaking: Remaking, cause: str) -> Tensor:
        node, operands, placement, _ = remaking
        key = (tensor, placement)
        if key not in self.shared:
            pairs = zip(operands, placement.operands, strict=True)
            moved = [self.move(operand, need, cause) for operand, need in pairs]
            (self.shared[key],) = self.copy(node, moved, placement.results)
        return self.shared[key]

    def obtain(self, tensor: Tensor, target: Sharding, cause: str) -> Tensor:
        """As `move`, but what any rank can make is made again."""
        if tensor.node and _is_made(tensor):
            return self.copy(tensor.node, [], [target])[0]
        return self.move(tensor, target, cause)

    def step(self, tensor: Tensor, move: Move, cause: str, start: Sharding) -> Tensor:
        """One move of a route from `start`."""
        # The gather of a stored tensor serves one use only, so that it is freed after it.
        use = (self.scope.phase, self.library_calls) if start.has_stored else None
        key = (tensor, move.name, move.target, use)
        if key not in self.shared:
            if isinstance(move, Communicating):
                move = replace(move, cause=f"{cause}, and has {describe(move.source)}")
            self.shared[key] = self.apply(move, move.target, tensor)
        return self.shared[key]

    def fits(self, contents: Contents, target: Sharding) -> bool:
        """Whether a splice alone gives `target`."""
        if target.mesh is None or target.pending:
            return False
        return not any(
            own.mesh not in (None, target.mesh)
            or own.has_stored
            or _communicate(route(own, fitted(own, target, contents.axis), self.rates))
            for own in {tensor.placed for tensor, _ in contents.parts if not _is_made(tensor)}
        )

    def splice(self, contents: Contents, target: Sharding, cause: str) -> Tensor:
        key, axis = (contents, target), contents.axis
        if key not in self.shared:
            number = {t: i for i, t in enumerate(dict.fromkeys(t for t, _ in contents.parts))}
            operands = [self._fitted(tensor, target, axis, cause) for tensor in number]
            stretches = Stretches(axis, tuple((number[t], own) for t, own in contents.parts))
            splice = Splice.of([tensor.placed for tensor in operands], stretches, target)
            why = f"{cause} needs {describe(target)}, and fetches what changes owner"
            self.shared[key] = self.apply(replace(splice, cause=why), target, *operands)
        return self.shared[key]

    def _fitted(self, tensor: Tensor, target: Sharding, axis: int, cause: str) -> Tensor:
        need = fitted(tensor.placed, target, axis)
        return self.obtain(tensor, need.with_cuts(axis, ()) if _is_made(tensor) else need, cause)


def _is_made(tensor: Tensor) -> bool:
    """Whether any rank can make any part of it, as of a pad's zeros."""
    return tensor.node is not None and not tensor.node.inputs


def _communicate(moves: Iterable[Move]) -> bool:
    return any(move.kind is Kind.COLLECTIVE for move in moves)


def _widens(node: Node) -> bool:
    """A cast to more bytes, which is better done after the data has travelled."""
    return is_cast(node) and node.inputs[0].nbytes < node.outputs[0].nbytes
