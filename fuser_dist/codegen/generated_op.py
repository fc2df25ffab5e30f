"""`GeneratedOp`: a library op whose kernel we generate, such as a product on tensor cores."""

from collections.abc import Sequence
from dataclasses import dataclass

from fuser_dist.codegen.launch import Code
from fuser_dist.ir.layout import Layout
from fuser_dist.ir.library import LibraryOp
from fuser_dist.ir.nodes import Node, Tensor
from fuser_dist.ir.target import Target


@dataclass(frozen=True)
class GeneratedOp(LibraryOp):
    """It is compiled, cached, launched and emulated like any generated kernel."""

    def refusal(self, target: Target, *inputs: Tensor) -> str | None:
        return None

    def code(self, node: Node, layouts: Sequence[Layout], target: Target) -> Code:
        """Its launches, for operands and results that have `layouts`.

        They number the operands, the results, the `workspace` and their own scratch, in that order.
        """
        raise NotImplementedError
