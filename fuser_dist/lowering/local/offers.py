"""How a library, or a generator of kernels, offers to compute some nodes of a program."""

from collections.abc import Callable, Mapping, Sequence, Set
from typing import NamedTuple, TypeAlias

from fuser_dist.ir.library import LibraryOp
from fuser_dist.ir.nodes import Node, Tensor
from fuser_dist.ir.target import Target


class Surroundings(NamedTuple):
    """What a provider may look at, besides the node."""

    target: Target
    users: Mapping[Tensor, list[Node]]
    results: Set[Tensor]  # the tensors that must be stored, whoever reads them


class Offer(NamedTuple):
    """One call of `op` in place of `nodes`: a library op, then what the call absorbs, in order.

    `operands` and `results` are tensors of the old program. `emit` gets the op and the new
    operands, and builds the call with any views around it.
    """

    op: LibraryOp
    nodes: tuple[Node, ...]
    operands: tuple[Tensor, ...]
    results: tuple[Tensor, ...]
    emit: Callable[[LibraryOp, Sequence[Tensor]], Sequence[Tensor]]

    @property
    def at(self) -> Node:
        """The node at whose position the call runs: the last one that reads an operand.

        Nothing before that position may read a result.
        """
        readers = (n for n in self.nodes[::-1] if any(t in self.operands for t in n.inputs))
        return next(readers, self.nodes[0])


# Gives an offer, or the reason why it declines, or None for an op that is not its business.
Provider: TypeAlias = Callable[[Node, Surroundings], Offer | str | None]
