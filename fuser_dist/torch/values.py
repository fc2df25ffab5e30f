"""A graph without changes in place, from a program that has them.

Our tensors never change. So a write gives a tensor a new node, and a write to a view also gives
one to each tensor that it is a view of. The other views are taken again when they are next read.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fuser_dist.ir.dtypes import FLOATS
from fuser_dist.torch.aten.shapes import put_back
from fuser_dist.torch.aten.table import DTYPES, Lacking, Like, aten, with_gradient_of
from fuser_dist.torch.translation import entry_of

# These ops draw nothing if one of these arguments is zero or false.
_SWITCHES = {
    aten.dropout.default: slice(1, 3),
    aten.scaled_dot_product_attention.default: slice(4, 5),
}


def like_of(tensor: Any) -> Like:
    if tensor.dtype not in DTYPES or tensor.layout != torch.strided:
        raise Lacking(f"tensors of {tensor.layout if tensor.dtype in DTYPES else tensor.dtype}")
    return Like(tuple(tensor.shape), DTYPES[tensor.dtype])


def varies(node: fx.Node) -> bool:
    """Whether PyTorch would say that it requires a gradient."""
    return bool(node.meta["varies"])


def is_unseen(new: fx.Node, old: fx.Node) -> bool:
    """Whether autograd has seen none of the writes that made `old` into `new`."""
    while new.target is with_gradient_of:
        new = new.args[1]
    return new is old


class Value:
    """One tensor of the program. It may be the `view`, an op and its arguments, of a `parent`."""

    def __init__(
        self, node: fx.Node, tensor: Any, parent: "Value | None" = None, view: Sequence[Any] = ()
    ) -> None:
        self.node, self.parent, self.view = node, parent, view
        self.strides, self.device = tensor.stride(), tensor.device
        self.root: Value = parent.root if parent else self
        self.writes: int = self.root.writes if parent else 0  # to the root, that `node` has seen
        # Such a view shares its parent's memory, but no gradient passes between them.
        self.detached = bool(view) and (
            view[0] is aten.detach.default or not torch.is_grad_enabled()
        )

    def views(self) -> list[Sequence[Any]]:
        """The ops that lead to it from its root."""
        if self.parent is None:
            return []
        return [*self.parent.views(), self.view, *[[aten.detach.default]] * self.detached]


class Tape:
    def __init__(self) -> None:
        self.graph = fx.Graph()
        self.line, self.region = "", 0  # of the nodes that come next

    def input(self, like: Like, requires_grad: bool) -> fx.Node:
        node = self.graph.placeholder("input")
        node.meta.update(like=like, varies=requires_grad, known=False, draws=False)
        return node

    def emit(self, op: Any, args: Sequence[Any], like: Any, kwargs: Mapping[str, Any] = {}) -> Any:
        """A node "draws" if it needs the seed, and is "known" if it is the same in every call."""
        node, own = self.graph.call_function(op, tuple(args), dict(kwargs)), entry_of(op)
        sources = node.all_input_nodes
        is_float = not isinstance(like, Like) or like.dtype in FLOATS
        switches = args[_SWITCHES.get(op, slice(0))]  # those left out are zero
        draws = bool(own and own.is_random) and (op not in _SWITCHES or all(switches or [0]))
        node.meta.update(
            like=like,
            draws=draws,
            line=self.line,
            region=self.region,
            varies=is_float and op is not aten.detach.default and any(map(varies, sources)),
            known=own and not draws and all(source.meta["known"] for source in sources),
        )
        return node

    def detach(self, node: fx.Node) -> Any:
        return self.emit(aten.detach.default, [node], node.meta["like"]) if varies(node) else node

    def _unseen_by_autograd(self, new: fx.Node, old: fx.Node) -> Any:
        new = self.detach(new)
        return self.emit(with_gradient_of, [new, old], new.meta["like"]) if varies(old) else new

    def read(self, value: Value) -> fx.Node:
        if value.parent and value.writes != value.root.writes:
            op, *args = value.view
            new = self.emit(op, [self.read(value.parent), *args], value.node.meta["like"])
            value.node = self._unseen_by_autograd(new, value.node) if value.detached else new
            value.writes = value.root.writes
        return value.node

    def write(self, value: Value, new: fx.Node) -> None:
        old, unseen = self.read(value), not torch.is_grad_enabled()
        value.root.writes += 1
        while True:
            value.node = self._unseen_by_autograd(new, old) if unseen else new
            value.writes = value.root.writes
            if value.parent is None:
                return
            old = value.parent.node  # reading `value` has brought it up to date
            new = self.emit(put_back, [old, value.node, *value.view], old.meta["like"])
            value, unseen = value.parent, value.detached
