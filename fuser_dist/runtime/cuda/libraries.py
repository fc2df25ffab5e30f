"""Gets the steps ready that call a library, or an op's own `launch`."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, Protocol

from fuser_dist.ir.library import LibraryOp
from fuser_dist.ir.target import Target
from fuser_dist.plan.steps import Kernel
from fuser_dist.runtime.backend import Block

# The module and the class behind each `LibraryOp.library`. They are slow to import, so each is
# loaded when a plan first calls it.
LIBRARIES = {
    "cublaslt": ("fuser_dist.runtime.cuda.blas", "Blas"),
    "cublaslt_fp8": ("fuser_dist.runtime.cuda.scaled_blas", "ScaledBlas"),
    "cudnn": ("fuser_dist.runtime.cuda.attention", "Attentions"),
}
OPTIONAL = ("cudnn",)  # if one of these cannot start, its ops are written out


class Call(Protocol):
    """A step that is ready to be launched on any run's addresses.

    One that a CUDA graph cannot replay says why in an attribute `spoils_graphs`.
    """

    workspace_bytes: int  # that it needs from the executor, beyond its planned scratch

    def __call__(self, slots: Sequence[int], workspace: int, stream: int) -> None: ...


class Library(Protocol):
    """One device's state of a library. It is made from the `Target`."""

    def prepare(self, kernel: Kernel) -> Call: ...


class Libraries:
    """The libraries that one device has used so far."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._opened: dict[str, Library] = {}

    def prepare(self, kernel: Kernel, array: Callable[[Block], Any]) -> Call:
        """`array` makes a CuPy array of a block."""
        op = kernel.call
        assert op is not None
        if not op.library:
            return OwnCall(op, kernel, array)
        return self.open(op.library).prepare(kernel)

    def open(self, library: str) -> Library:
        if library not in self._opened:
            module, name = LIBRARIES[library]
            self._opened[library] = getattr(import_module(module), name)(self.target)
        return self._opened[library]


class OwnCall:
    """An op's own `launch`. It may allocate memory or wait for the GPU, which a CUDA graph cannot
    replay. So a plan with such a step is never captured, and runs on the current stream."""

    workspace_bytes = 0

    def __init__(self, op: LibraryOp, kernel: Kernel, array: Callable[[Block], Any]) -> None:
        self._op, self._places, self._array = op, kernel.places, array

    def __call__(self, slots: Sequence[int], workspace: int, stream: int) -> None:
        blocks = (
            Block(None, slots[buffer.slot] + buffer.start, layout, dtype)
            for buffer, layout, dtype in self._places
        )
        self._op.launch(*map(self._array, blocks))
