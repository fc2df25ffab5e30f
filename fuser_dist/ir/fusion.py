"""`Fusion`, an ordered program of nodes, and the builder with which tracing and passes make one."""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Self

from fuser_dist.errors import TraceError
from fuser_dist.ir.nodes import Node, Op, Scope, Shard, Tensor
from fuser_dist.mesh.sharding import Sharding
from fuser_dist.mesh.spec import describe


@dataclass(frozen=True, eq=False)
class Fusion:
    """Nodes in the order in which they run."""

    inputs: tuple[Tensor, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Tensor, ...]

    def consumers(self) -> dict[Tensor, list[Node]]:
        """The nodes that read each tensor, in order and once for each operand."""
        users: dict[Tensor, list[Node]] = {tensor: [] for tensor in self.inputs}
        for node in self.nodes:
            for tensor in node.inputs:
                users[tensor].append(node)
            for tensor in node.outputs:
                users[tensor] = []
        return users

    def names(self) -> dict[Tensor, str]:
        results = (tensor for node in self.nodes for tensor in node.outputs)
        names = {tensor: f"in{i}" for i, tensor in enumerate(self.inputs)}
        return names | {tensor: f"t{i}" for i, tensor in enumerate(results)}

    def __str__(self) -> str:
        names = self.names()

        def declare(tensor: Tensor) -> str:
            where = f" {describe(tensor.sharding)}" if tensor.sharding else ""
            return f"{names[tensor]}: {tensor}{where}"

        lines = [declare(tensor) for tensor in self.inputs]
        for node in self.nodes:
            operands = ", ".join(names[tensor] for tensor in node.inputs)
            lines.append(f"{', '.join(map(declare, node.outputs))} = {node.op}({operands})")
        return "\n".join([*lines, f"return {', '.join(names[t] for t in self.outputs)}"])


_builder: ContextVar["Builder | None"] = ContextVar("builder", default=None)


class Builder:
    """Collects the nodes that are emitted inside its `with` block."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.line, self.scope = "", Scope()  # of the nodes that are emitted next

    def __enter__(self) -> Self:
        self._token = _builder.set(self)
        return self

    def __exit__(self, *error: object) -> None:
        _builder.reset(self._token)

    def stand_at(self, node: Node) -> None:
        """What is emitted from now on has the line and the scope of `node`."""
        self.line, self.scope = node.line, node.scope

    def emit(
        self, op: Op, *inputs: Tensor, shardings: Sequence[Sharding | None] | None = None
    ) -> tuple[Tensor, ...]:
        node = Node(op, inputs, self.line, self.scope, op.infer(*inputs), shardings)
        self.nodes.append(node)
        return node.outputs

    def copy(
        self,
        node: Node,
        inputs: Sequence[Tensor],
        shardings: Sequence[Sharding | None] | None = None,
    ) -> tuple[Tensor, ...]:
        """Emits the op of `node` on other operands of the same types."""
        types = [(tensor.shape, tensor.dtype) for tensor in node.outputs]
        shardings = shardings or [tensor.sharding for tensor in node.outputs]
        self.nodes.append(Node(node.op, tuple(inputs), self.line, self.scope, types, shardings))
        return self.nodes[-1].outputs

    def finish(self, inputs: Iterable[Tensor], outputs: Iterable[Tensor]) -> Fusion:
        """The fusion of those nodes that `outputs` need."""
        outputs = tuple(outputs)
        return Fusion(tuple(inputs), live_nodes(self.nodes, outputs), outputs)


def live_nodes(nodes: Sequence[Node], outputs: Iterable[Tensor]) -> tuple[Node, ...]:
    needed = {tensor.node for tensor in outputs}
    for node in reversed(nodes):
        if node in needed or node.op.has_effect:
            needed.add(node)
            for tensor in node.inputs:
                needed.add(tensor.node)
    return tuple([node for node in nodes if node in needed])


active_builder = _builder.get


def current_builder() -> Builder:
    builder = _builder.get()
    if builder is None:
        raise TraceError("ops work on traced values: call them inside a function given to jit")
    return builder


def emit(op: Op, *inputs: Tensor) -> Tensor:
    """Applies an op of one result."""
    return current_builder().emit(op, *inputs)[0]


def emit_local(op: Op, shard: Shard, *inputs: Tensor) -> Sequence[Tensor]:
    """Applies what `op` is on one rank."""
    local = op.local(shard, *inputs)
    return current_builder().emit(local, *inputs) if isinstance(local, Op) else local


Visitor = Callable[[Node, list[Tensor]], Sequence[Tensor] | None]


class Rewriter(Builder):
    """Builds a new fusion from an `old` one. `new` maps each old tensor to the one in its place.

    A pass that keeps the order of the nodes needs only `rewrite`. One that moves or merges nodes
    calls `visit` and `define` in its own order, and then `result`.
    """

    def __init__(self, old: Fusion, inputs: Iterable[Tensor] | None = None) -> None:
        """`inputs` replace the old fusion's own, as when their shapes or shardings change."""
        super().__init__()
        self.old = old
        self.inputs = old.inputs if inputs is None else tuple(inputs)
        self.new = dict(zip(old.inputs, self.inputs, strict=True))

    def operands(self, node: Node) -> list[Tensor]:
        return [self.new[tensor] for tensor in node.inputs]

    def define(self, old: Iterable[Tensor], new: Iterable[Tensor]) -> None:
        """Later readers of the `old` tensors get the `new` ones."""
        for before, after in zip(old, new, strict=True):
            self.new[before] = after

    def visit(self, node: Node, visitor: Visitor | None = None) -> None:
        """Replaces `node` by what `visitor` makes of it and its new operands, or else by a copy."""
        self.stand_at(node)
        inputs = self.operands(node)
        results = visitor(node, inputs) if visitor else None
        self.define(node.outputs, self.copy(node, inputs) if results is None else results)

    def result(self, outputs: Iterable[Tensor] | None = None) -> Fusion:
        """The new fusion. `outputs` are new tensors that it gives in place of the usual ones."""
        usual = (self.new[tensor] for tensor in self.old.outputs)
        return self.finish(self.inputs, usual if outputs is None else outputs)

    def run(self, visitor: Visitor | None = None) -> Fusion:
        """Visits all nodes in order."""
        with self:
            for node in self.old.nodes:
                self.visit(node, visitor)
        return self.result()


def rewrite(
    fusion: Fusion, visitor: Visitor | None = None, inputs: Iterable[Tensor] | None = None
) -> Fusion:
    """A new fusion. `visitor` gets each node and its new operands; None from it keeps the node."""
    return Rewriter(fusion, inputs).run(visitor)
