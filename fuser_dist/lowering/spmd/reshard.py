"""Gives every tensor its sharding, and puts moves between ops that disagree."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from fuser_dist.ir.fusion import Fusion, Rewriter
from fuser_dist.ir.nodes import Kind, Node, Tensor
from fuser_dist.lowering.spmd.moves import Communicating, Move, Narrow, Withhold
from fuser_dist.lowering.spmd.propagate import Placement, agreed, place, propagate
from fuser_dist.lowering.spmd.routes import route
from fuser_dist.mesh.cuts import plain_cut
from fuser_dist.mesh.sharding import Sharding
from fuser_dist.mesh.spec import describe
from fuser_dist.ops.placement import Follow
from fuser_dist.ops.pointwise import Cast


def reshard(fusion: Fusion) -> Fusion:
    resharder = _Resharder(fusion)
    return resharder.run(resharder.resharded)


class _Resharder(Rewriter):
    def __init__(self, fusion: Fusion) -> None:
        self.placements, self.shardings = propagate(fusion)
        inputs = [Tensor(t.shape, t.dtype, self.shardings[t]) for t in fusion.inputs]
        super().__init__(fusion, inputs)
        self.needs: dict[Tensor, list[Sharding]] = {}
        for node in fusion.nodes:
            for tensor, need in zip(node.inputs, self.placements[node].operands, strict=False):
                self.needs.setdefault(tensor, []).append(need)
        self.users = fusion.consumers()
        self.results = set(fusion.outputs)
        self.shared: dict[object, Tensor] = {}
        self.library_calls = 0

    def resharded(self, node: Node, inputs: list[Tensor]) -> Sequence[Tensor]:
        """Emits `node` with the moves before it, and ends a pending sum that has several uses."""
        results = list(self._node(node, inputs))
        for i, tensor in enumerate(node.outputs):
            needs = self.needs.get(tensor, [])
            if results[i].placed.pending and (len(needs) > 1 or tensor in self.results):
                results[i] = self._move(results[i], self._settled(tensor, needs), "its uses")
        self.library_calls += node.op.kind is Kind.LIBRARY
        return results

    def _settled(self, tensor: Tensor, needs: Sequence[Sharding]) -> Sharding:
        """Where a pending tensor with several uses is combined, once for all of them."""
        own = self.shardings[tensor]
        common = reduce(agreed, needs) if needs else own
        return common if common.mesh == own.mesh and agreed(common, own).same_owners(own) else own

    def _node(self, node: Node, inputs: list[Tensor]) -> Sequence[Tensor]:
        placement = self.placements[node]
        cause = "a gradient" if isinstance(node.op, Follow) else node.op.name
        if node.op.sets_sharding:
            (target,) = placement.results
            result = self._move(inputs[0], target, cause)
            if result.placed == target:
                return [result]
            return self.emit(Narrow(result.placed, target), result, shardings=[target])
        if any(tensor.placed.pending for tensor in inputs):
            inputs = self._pooled(node, inputs)
            placement = self._left_pending(node, inputs) or placement
        if node.op.kind is Kind.CONSTRAINED and (results := self._shortlisted(node, inputs[0])):
            return results
        moved = [self._move(t, s, cause) for t, s in zip(inputs, placement.operands, strict=True)]
        return self.copy(node, moved, placement.results)

    def _pooled(self, node: Node, inputs: list[Tensor]) -> list[Tensor]:
        """Makes the terms of a sum of scalars pending over the same mesh axes.

        A sum of many, such as a norm over all gradients, then takes one collective in all.
        """
        users = self.users[node.outputs[0]]
        goes_on = len(users) == 1 and _adds_scalars(users[0])
        if not _adds_scalars(node) or not (goes_on or all(t.placed.pending for t in inputs)):
            return inputs
        if any(tensor.placed.combine != "sum" for tensor in inputs):
            return inputs
        pending = tuple(sorted({axis for tensor in inputs for axis in tensor.placed.pending}))
        target = Sharding(self.placements[node].mesh, (), (), pending)
        if any(tensor.placed.mesh not in (None, target.mesh) for tensor in inputs):
            return inputs
        return [
            t if t.placed == target else self._step(t, Withhold(t.placed, target), None, "")
            for t in inputs
        ]

    def _left_pending(self, node: Node, inputs: Sequence[Tensor]) -> Placement | None:
        """The placement with which a linear op works on partial sums and leaves them pending.

        None if it cannot, or if its result is larger than they are and so dearer to combine.
        """
        linear = node.op.linear_in(node)
        partial = [inputs[i].placed for i in linear]
        pending = partial[0].pending if partial else ()
        # A view lets a maximum or a product pass as well.
        combine = inputs[0].placed.combine if node.op.kind is Kind.VIEW else "sum"
        if not pending or any((s.pending, s.combine) != (pending, combine) for s in partial):
            return None
        if node.outputs[0].nbytes > sum(inputs[i].nbytes for i in linear):
            return None
        planned = self.placements[node]
        cutting = []
        for factor, cuts in planned.cutting:
            kept = next((i for i, cut in enumerate(cuts) if cut.axis in pending), len(cuts))
            cutting += [(factor, cuts[:kept])] if kept else []
        placement = place(node.rule, planned.mesh, tuple(cutting))
        operands = list(placement.operands)
        for i in linear:
            operands[i] = operands[i]._replace(pending=pending, combine=combine)
            if not operands[i].same_owners(inputs[i].placed):
                return None
        results = [
            s._replace(pending=tuple(sorted(s.pending + pending)), combine=combine)
            for s in placement.results
        ]
        return placement._replace(operands=tuple(operands), results=tuple(results))

    def _shortlisted(self, node: Node, x: Tensor) -> Sequence[Tensor] | None:
        """Exchanges each rank's candidates in place of the axis that the op needs whole."""
        ranks = [reduce(lambda n, cut: n * cut.size, cuts, 1) for cuts in x.placed.cuts]
        stages = node.op.shortlist(node, ranks)
        if stages is None or ranks[stages[0]] == 1:
            return None
        axis, first, second = stages
        x = self._move(x, x.placed.with_pending(()), node.op.name)
        shape = first.infer(x)[0][0]
        cuts = tuple(plain_cut(cut.axis, cut.size, shape[axis]) for cut in x.placed.cuts[axis])
        listed = x.placed._replace(shape=shape).with_cuts(axis, cuts)
        candidates = self.emit(first, x, shardings=[listed] * len(node.outputs))
        whole = listed.with_cuts(axis, ())
        gathered = [self._move(tensor, whole, node.op.name) for tensor in candidates]
        result = whole._replace(shape=node.outputs[0].shape)
        return self.emit(second, *gathered, shardings=[result] * len(node.outputs))

    def _move(self, tensor: Tensor, target: Sharding, cause: str) -> Tensor:
        source = tensor.placed
        if source == target or (source.mesh is None and not any(target.cuts)):
            return tensor
        moves = route(source, target)
        producer = tensor.node
        communicates = any(move.kind is Kind.COLLECTIVE for move in moves)
        if communicates and producer and _widens(producer):
            narrow = self._move(producer.inputs[0], target, cause)
            key = (narrow, producer.op)
            if key not in self.shared:
                (self.shared[key],) = self.copy(producer, [narrow], [narrow.placed])
            return self.shared[key]
        # The gather of a stored tensor serves one use only, so that it is freed after it.
        use = (self.scope.phase, self.library_calls) if source.has_stored else None
        for move in moves:
            tensor = self._step(tensor, move, use, f"{cause} needs {describe(target)}")
        return tensor

    def _step(self, tensor: Tensor, move: Move, use: object, cause: str) -> Tensor:
        key = (tensor, move.name, move.target, use)
        if key not in self.shared:
            if isinstance(move, Communicating):
                move = replace(move, cause=f"{cause}, and has {describe(move.source)}")
            (self.shared[key],) = self.emit(move, tensor, shardings=[move.target])
        return self.shared[key]


def _adds_scalars(node: Node) -> bool:
    return not node.outputs[0].shape and len(node.op.linear_in(node)) == 2


def _widens(node: Node) -> bool:
    """A cast to more bytes, which is better done after the data has travelled."""
    return isinstance(node.op, Cast) and node.inputs[0].nbytes < node.outputs[0].nbytes
