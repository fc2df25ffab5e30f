"""Gives every tensor its sharding, and puts moves between ops that disagree."""

from collections.abc import Sequence

from fuser_dist.ir.fusion import Fusion
from fuser_dist.ir.nodes import Kind, Node, Op, Running, Stretches, Tensor
from fuser_dist.ir.target import Rates
from fuser_dist.lowering.spmd.halos import fetch_halos
from fuser_dist.lowering.spmd.mover import Mover
from fuser_dist.lowering.spmd.moves import Narrow, Withhold
from fuser_dist.lowering.spmd.options import Option, Way, left_pending, shortlist
from fuser_dist.lowering.spmd.pricing import Chooser
from fuser_dist.lowering.spmd.propagate import Propagation, take_cuts
from fuser_dist.lowering.spmd.scans import Continued, Preceding, Totals, totals_shardings
from fuser_dist.lowering.spmd.sequences import Sent, SharedAttention
from fuser_dist.lowering.spmd.settling import common, with_settled_results
from fuser_dist.lowering.spmd.sharing_out import choose_shares
from fuser_dist.lowering.spmd.splices import Splice
from fuser_dist.mesh.cuts import plain_cut
from fuser_dist.mesh.sharding import Sharding
from fuser_dist.ops.arguments import replaced
from fuser_dist.ops.attention_op import Attention
from fuser_dist.ops.creation import Iota
from fuser_dist.ops.indexing import Gather


def reshard(fusion: Fusion, rates: Rates, chunks: int | None = None) -> Fusion:
    """`chunks` replaces the cost model's choice for attention over a cut sequence."""
    fusion, plan = with_settled_results(fusion)
    with _Resharder(fusion, plan, rates, chunks) as resharder:
        for node in fusion.nodes:
            resharder.visit(node, resharder.resharded)
    outputs = [resharder.returned.get(t) or resharder.new[t] for t in fusion.outputs]
    return fetch_halos(resharder.result(outputs))


class _Resharder(Mover):
    def __init__(self, fusion: Fusion, plan: Propagation, rates: Rates, chunks: int | None) -> None:
        self.placements, self.shardings = plan
        inputs = [Tensor(t.shape, t.dtype, self.shardings[t]) for t in fusion.inputs]
        super().__init__(fusion, inputs, rates)
        self.chooser = Chooser(fusion, plan, rates, self.new, self.remakes)
        self.users, self.results = self.chooser.users, self.chooser.results
        self.returned: dict[Tensor, Tensor] = {}  # results that are strays, lying as planned
        self.chunks = chunks
        self.attentions: dict[Tensor, Sent | None] = {}  # each by its log of totals

    def resharded(self, node: Node, inputs: list[Tensor]) -> Sequence[Tensor]:
        """Emits `node` with the moves before it, and ends a pending sum that has several uses."""
        results = list(self._node(node, inputs))
        self.remakes.note(results[0], node, inputs)
        for i, tensor in enumerate(node.outputs):
            needs, planned = self.chooser.needs.get(tensor, []), self.shardings[tensor]
            if (own := results[i].placed).pending and (len(needs) > 1 or tensor in self.results):
                settled = own.with_pending(())
                if set(own.cut_axes) <= set(planned.cut_axes):
                    settled = common(planned, needs)
                    self.chooser.strays.discard(tensor)
                results[i] = self.move(results[i], settled, "its uses")
            if tensor in self.results and results[i].placed != planned:
                self.returned[tensor] = self._exactly(results[i], planned, "the result")
                self.chooser.moved.add((tensor, planned))
        self.library_calls += node.op.kind is Kind.LIBRARY
        return results

    def _exactly(self, tensor: Tensor, target: Sharding, cause: str) -> Tensor:
        """As `move`, and spelt as `target` too."""
        tensor = self.move(tensor, target, cause)
        if tensor.placed == target:
            return tensor
        return self.apply(Narrow(tensor.placed, target), target, tensor)

    def _node(self, node: Node, inputs: list[Tensor]) -> Sequence[Tensor]:
        op, option = node.op, None
        if not op.sets_sharding and any(tensor.placed.pending for tensor in inputs):
            inputs = self._pooled(node, inputs)
            option = left_pending(node, self.placements[node], [t.placed for t in inputs])
        if option is None and inputs and (stages := shortlist(node, inputs[0].placed)):
            results = self._shortlisted(node, inputs[0], *stages)
            self._note_strays(node, [tensor.placed for tensor in results])
            return results
        if results := self._shared_out(node, inputs):
            self._note_strays(node, [tensor.placed for tensor in results])
            return results
        option = option or self._chosen(node, [tensor.placed for tensor in inputs])
        self._note_strays(node, option.results)
        if op.sets_sharding:
            cause = "a gradient" if inputs[1:] else op.name  # the second operand is its leader
            return [self._exactly(inputs[0], option.results[0], cause)]
        if stretches := op.stretches(node):
            return [self._stretched(node, stretches, option, inputs)]
        moved = [self.move(t, s, op.name) for t, s in zip(inputs, option.operands, strict=True)]
        if option.way is Way.SCAN and op.running:
            return [self._scanned(node, op.running, moved[0], option.results[0])]
        return self.copy(node, moved, option.results)

    def _shared_out(self, node: Node, inputs: list[Tensor]) -> Sequence[Tensor]:
        """The results of attention over a cut sequence. Its backward is shared out as it was."""
        if not isinstance(op := node.op, Attention) or op.is_extra:
            return ()
        name = node.inputs[-2] if op.is_backward else node.outputs[1]
        if name not in self.attentions:
            shares = choose_shares(op, self.placements[node], inputs, self.rates, self.chunks)
            self.attentions[name] = shares and Sent(shares, {})
        sent = self.attentions[name]
        return SharedAttention(self, sent, node, inputs).results() if sent else ()

    def _chosen(self, node: Node, given: list[Sharding]) -> Option:
        planned = self.placements[node]
        if node.op.kind is Kind.LIBRARY and node.rule.rigid:  # it runs as its forward op did
            if not self.chooser.strays.isdisjoint(node.inputs):
                planned = take_cuts(node.rule, node.op.kind, planned.mesh, (), tuple(given))
            return Option(planned.operands, planned.results)
        return self.chooser.choose(node, given)

    def _note_strays(self, node: Node, shardings: Sequence[Sharding]) -> None:
        if shardings is not self.placements[node].results:
            for tensor, own in zip(node.outputs, shardings, strict=True):
                if own.cuts != self.shardings[tensor].cuts:
                    self.chooser.strays.add(tensor)

    def _stretched(
        self, node: Node, stretches: Stretches, option: Option, inputs: list[Tensor]
    ) -> Tensor:
        """A slice or a concatenation."""
        (target,), name = option.results, node.op.name
        private = [len(self.users[t]) == 1 and t not in self.results for t in node.inputs]
        contents = self.contents_of(stretches, inputs, private)
        follows_splice = any(isinstance(tensor.op, Splice) for tensor in inputs)
        if (option.way is Way.SPLICE or follows_splice) and self.fits(contents, target):
            result = self.splice(contents, target, name)
        elif option.way is Way.SPLICE:
            plain = self.contents_of(stretches, inputs, [False] * len(inputs))
            result = self.splice(plain, target, name)
        else:
            moved = [self.move(t, s, name) for t, s in zip(inputs, option.operands, strict=True)]
            if option.way is Way.LOOK_UP:
                result = self._looked_up(moved[0], stretches, target)
            else:
                (result,) = self.copy(node, moved, option.results)
        self.contents[result] = contents
        return result

    def _looked_up(self, x: Tensor, stretches: Stretches, target: Sharding) -> Tensor:
        axis, ((_, picked),) = stretches
        ones, zeros = (1,) * len(x.shape), (0,) * len(x.shape)
        iota = Iota(
            replaced(ones, axis, len(picked)), replaced(zeros, axis, picked.step), picked.start
        )
        index = self.apply(iota, Sharding.replicated(target.mesh, iota.shape))
        return self.apply(Gather(axis, target.combine), target, x, index)

    def _scanned(self, node: Node, running: Running, x: Tensor, target: Sharding) -> Tensor:
        made, scanned = totals_shardings(target, running.axis, x.dtype)
        totals = self.apply(Totals(running, made.shape[running.axis]), made, x)
        totals = self.move(totals, scanned, "a scan of each rank's total")
        starts = self.apply(Preceding(node.op, running), scanned, totals)
        starts = self.move(starts, made, node.op.name)
        return self.apply(Continued(node.op, running), target, x, starts)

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
            t if t.placed == target else self.step(t, Withhold(t.placed, target), "", target)
            for t in inputs
        ]

    def _shortlisted(
        self, node: Node, x: Tensor, axis: int, first: Op, second: Op
    ) -> Sequence[Tensor]:
        """Exchanges each rank's candidates in place of the axis that the op needs whole."""
        x = self.move(x, x.placed.with_pending(()), node.op.name)
        shape = first.infer(x)[0][0]
        cuts = tuple(plain_cut(cut.axis, cut.size, shape[axis]) for cut in x.placed.cuts[axis])
        listed = x.placed._replace(shape=shape).with_cuts(axis, cuts)
        candidates = self.emit(first, x, shardings=[listed] * len(node.outputs))
        whole = listed.with_cuts(axis, ())
        gathered = [self.move(tensor, whole, node.op.name) for tensor in candidates]
        result = whole._replace(shape=node.outputs[0].shape)
        return self.emit(second, *gathered, shardings=[result] * len(node.outputs))


def _adds_scalars(node: Node) -> bool:
    return not node.outputs[0].shape and len(node.op.linear_in(node)) == 2
