"""`ProductOp`: a library op that the `matmul` scheduler can compute too, with what follows it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fuser_dist.ir.dtypes import DType
from fuser_dist.ir.index import Index
from fuser_dist.ir.library import LibraryOp
from fuser_dist.ir.nodes import Node, Reader


@dataclass(frozen=True)
class ProductOp(LibraryOp):
    """Its first two operands are [b,m,k] and [b,k,n], and each result is [b,m,n] of `dtype`."""

    dtype: DType

    @property
    def scheduler(self) -> str:
        return "matmul"

    @property
    def grouped_axis(self) -> str:
        """The axis, "m" or "k", that is cut into groups. The next operand has their ends, and
        one more has their starts if there are gaps between them.

        Groups of rows each meet their own matrix of the second operand. Groups of terms each give
        their own matrix of the result, and then the first operand is [1,k,m]. The other tensors
        have a batch of 1.
        """
        return ""

    def results(
        self, reader: Reader, node: Node, index: Sequence[Index], product: Any
    ) -> Sequence[Any]:
        """The CUDA value of each result at `index`, given that of the bare product."""
        return [product]
