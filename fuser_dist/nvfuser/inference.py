"""nvFuser's choice of shardings, which decides the shapes that `execute` returns.

It is one forward and one backward sweep over the ops' factor rules. The choice is then written as
reshards wherever the usual propagation could choose otherwise, and the usual passes do the rest.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from fuser_dist.ir.factors import Assignment, Dims, Rule
from fuser_dist.ir.fusion import Fusion, Rewriter, current_builder, emit
from fuser_dist.ir.nodes import Node, Tensor
from fuser_dist.mesh.cuts import same_owners
from fuser_dist.mesh.device_mesh import DeviceMesh
from fuser_dist.mesh.sharding import Sharding
from fuser_dist.nvfuser.annotations import in_effect
from fuser_dist.ops.contraction import Contract
from fuser_dist.ops.placement import Reshard
from fuser_dist.ops.pointwise import Identity
from fuser_dist.ops.tensor_view import TensorView, apply


@dataclass(frozen=True)
class Annotation(Identity):
    """Its first operand, with the cuts that are `given`. Unless it is `closed` it gains more.

    If there are further operands, it gains them from those, in order, in place of the first.
    """

    given: Sharding | None = None
    closed: bool = False


def lying_as(x: TensorView, *leaders: TensorView) -> TensorView:
    return apply(Annotation(), x, *leaders)


def pinned(tensor: Tensor, sharding: Sharding) -> Tensor:
    return tensor if sharding.mesh is None else emit(Reshard(in_effect(sharding)), tensor)


def _offer(rule: Rule, axes: Dims, sharding: Sharding) -> Assignment:
    """The cuts that a tensor passes on to an op. Those of a sliced, padded or joined axis stop."""
    return {f: cuts for f, cuts in rule.read(axes, sharding).items() if f not in rule.families}


class Inference:
    def __init__(self, fusion: Fusion, default: DeviceMesh | None) -> None:
        """`default` is the mesh of what no annotation reaches."""
        self.fusion = fusion
        self.shardings = {t: Sharding.replicated(None, t.shape) for t in fusion.inputs}
        self.choices: dict[Node, tuple[DeviceMesh | None, Assignment]] = {}
        # The mesh axes over which the op of the definition that made a tensor has reduced it.
        self.reduced_over: dict[Tensor, set[str]] = {t: set() for t in fusion.inputs}
        for node in fusion.nodes:
            self._forward(node)
        self.supplied = self.shardings.copy()  # before any consumer had a say
        wanted: dict[Tensor, list[Sharding]] = {}  # by each consumer, the first one first
        for node in reversed(fusion.nodes):
            outputs = zip(node.rule.results, node.outputs, strict=True)
            self._gain(node, [(axes, need) for axes, t in outputs for need in wanted.get(t, ())])
            read = node.inputs[:1] if isinstance(node.op, Annotation) else node.inputs
            for i, tensor in enumerate(read):
                wanted.setdefault(tensor, []).insert(0, self._need(node, i))
        for node in fusion.nodes:
            if self.choices[node][0] is None:
                meshes = (self.shardings[tensor].mesh for tensor in node.inputs)
                self.choices[node] = next(filter(None, meshes), default), {}
                self._gain(node, ())

    def _forward(self, node: Node) -> None:
        op, rule, count = node.op, node.rule, len(node.inputs)
        have = [self.shardings[tensor] for tensor in node.inputs]
        order: Sequence[int] = sorted(range(count), key=lambda i: -len(have[i].cut_axes))
        self.choices[node] = None, {}
        if isinstance(op, Contract):
            order = rule.priority or order
        elif isinstance(op, Annotation):
            order = range(1, count) or [0]
            if op.given is not None:
                self.choices[node] = op.given.mesh, rule.read(rule.results[0], op.given)
        self._gain(node, [(rule.operands[i], have[i]) for i in order])
        reduced = {
            c.axis for f, cuts in self.choices[node][1].items() if f in rule.combined for c in cuts
        }
        if not isinstance(op, Annotation):
            reduced.update(*(self.reduced_over[tensor] for tensor in node.inputs))
        self.reduced_over.update(dict.fromkeys(node.outputs, reduced))

    def _gain(self, node: Node, neighbours: Sequence[tuple[Dims, Sharding]]) -> None:
        """Takes the first mesh on offer, and each mesh axis from the first that cuts with it."""
        rule, (mesh, cuts) = node.rule, self.choices[node]
        closed = isinstance(node.op, Annotation) and node.op.closed
        for axes, sharding in neighbours:
            mesh = mesh or sharding.mesh
            if sharding.mesh == mesh and not closed:
                cuts = rule.extend(cuts, _offer(rule, axes, sharding))
        self.choices[node] = mesh, cuts
        for axes, tensor in zip(rule.results, node.outputs, strict=True):
            self.shardings[tensor] = rule.sharding(axes, cuts, mesh)

    def _need(self, node: Node, operand: int) -> Sharding:
        mesh, cuts = self.choices[node]
        return node.rule.sharding(node.rule.operands[operand], cuts, mesh)

    def _loses(self, node: Node, operand: int) -> bool:
        """Whether the op runs on another mesh than this operand's, or against its cuts."""
        rule, (mesh, cuts) = node.rule, self.choices[node]
        tensor = node.inputs[operand]
        return self.shardings[tensor].mesh not in (None, mesh) or any(
            not same_owners(rule.extents[factor], own, cuts.get(factor, ())[: len(own)])
            for factor, own in _offer(rule, rule.operands[operand], self.supplied[tensor]).items()
        )

    def emit(self) -> dict[Tensor, Tensor]:
        """Adds the program to the trace again, with reshards in place of its annotations.

        The result maps each tensor to its counterpart there.
        """
        rewriter = Rewriter(self.fusion)
        rewriter.run(self._with_reshards)
        current_builder().nodes += rewriter.nodes
        return rewriter.new

    def _with_reshards(self, node: Node, inputs: list[Tensor]) -> Sequence[Tensor]:
        if isinstance(node.op, Annotation):
            sharding = self.shardings[node.outputs[0]]
            scatters = not self.reduced_over[node.inputs[0]].isdisjoint(sharding.cut_axes)
            binds = node.op.given is not None or len(inputs) > 1 or scatters
            return [pinned(inputs[0], sharding) if binds else inputs[0]]
        for i, tensor in enumerate(inputs):
            inputs[i] = pinned(tensor, self._need(node, i)) if self._loses(node, i) else tensor
        return current_builder().copy(node, inputs)
