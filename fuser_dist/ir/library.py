"""`LibraryOp`: an op that is a step of its own, since no ordinary scheduler can fuse it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from fuser_dist.ir.dtypes import FLOAT8S, HALVES, DType
from fuser_dist.ir.factors import Shape
from fuser_dist.ir.nodes import Kind, Op, Tensor, Type
from fuser_dist.ir.target import Rates, Target


@dataclass(frozen=True)
class LibraryOp(Op):
    """A library's routine, a kernel with a generator of its own, or a user's op.

    It states what it supports (`refusal`, and `accepts` for layouts), its cost, its workspace and
    its launch. The `cpu` backend runs its `numpy`. A GPU launches it in one of three ways:

    - it names a `library`, which `runtime/cuda/libraries.py` lists;
    - it defines `launch`, on CuPy arrays;
    - it is a `GeneratedOp`, and gives CUDA source.
    """

    kind = Kind.LIBRARY
    library: ClassVar[str] = ""
    can_spare: ClassVar[bool] = False  # whether it heeds `Kernel.spare_multiprocessors`

    # The libraries pass fills in these two. `notes` say why this op was chosen, for `explain`.
    notes: tuple[str, ...] = field(default=(), kw_only=True, compare=False, repr=False)
    # Whether other ranks may compute the same result, which must then agree bit for bit.
    replicated: bool = field(default=True, kw_only=True, compare=False, repr=False)

    @property
    def scheduler(self) -> str:
        """What plans and profiles call its step."""
        return self.name

    @property
    def overwrites(self) -> int | None:
        """The operand in whose place it can write its first result."""
        return None

    @property
    def is_weight_gradient(self) -> bool:
        """If so, nothing but the optimizer needs it, and it may be kept back to fill a wait."""
        return False

    def refusal(self, target: Target, *inputs: Tensor) -> str | None:
        """Why this GPU cannot run it on these local operands. Its `composite` then runs."""
        has_launch = self.library or type(self).launch is not LibraryOp.launch
        return None if has_launch else "it has no kernel for a GPU"

    def for_gpu(self, *inputs: Tensor) -> "tuple[LibraryOp, Sequence[Tensor]]":
        """The op and the operands that its launch takes, where they differ from `numpy`'s."""
        return self, inputs

    def arithmetic_seconds(self, shapes: Sequence[Shape], dtype: DType, rates: Rates) -> float:
        """On local operands of `shapes`, the first of `dtype`. The cost model adds the traffic."""
        return 0.0

    def workspace(self, *inputs: Tensor) -> Sequence[Type]:
        """The scratch arrays of its launch. Between steps they share memory with others."""
        return ()

    def launch(self, *arrays: Any) -> None:
        """Starts it on CuPy's current stream, given its operands, results and workspace."""
        raise NotImplementedError


def product_seconds(products: int, dtype: DType, rates: Rates, tf32: bool = False) -> float:
    """How long a GEMM takes to multiply and add that many pairs of numbers."""
    if dtype in FLOAT8S or tf32:
        return 2 * products / (rates.tf32_flops if tf32 else rates.fp8_flops)
    return 2 * products / (rates.half_flops if dtype in HALVES else rates.float_flops)
