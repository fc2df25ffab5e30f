"""`Backend`: the memory and the executor of one rank."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import numpy as np

from fuser_dist.collectives.communicator import Intent
from fuser_dist.ir.dtypes import DType
from fuser_dist.ir.layout import VECTOR_BYTES, Layout
from fuser_dist.ir.target import Target
from fuser_dist.plan.plan import RankPlan
from fuser_dist.plan.steps import Step
from fuser_dist.plan.transfer import Transfer

Allocate = Callable[[int], tuple[Any, int]]  # from bytes to what owns them, and their address
# While it is set, runs take their results and temporaries from it, and not from the backend. On a
# GPU its memory must be ready for the current stream, and return to that stream when dropped.
callers_allocator: ContextVar[Allocate | None] = ContextVar("callers_allocator", default=None)


class Block(NamedTuple):
    """A local tensor. `layout` counts from `base`, which lies on a 16-byte boundary."""

    owner: Any  # keeps the memory alive
    base: int
    layout: Layout
    dtype: DType
    writable: bool = True
    stream: Any = None  # of new memory, as in `Lent`

    @staticmethod
    def at(
        owner: Any, address: int, shape: Sequence[int], strides: Sequence[int], dtype: DType
    ) -> "Block | None":
        """From an address and strides in bytes. None if they are not whole elements."""
        shape, size = tuple(shape), dtype.itemsize
        dense = Layout.dense(shape)
        if 0 in shape:
            return Block(owner, 0, dense, dtype)
        # The stride of an axis of extent 1 means nothing, so it must not tell plans apart.
        used = [
            s if n > 1 else d * size for n, s, d in zip(shape, strides, dense.strides, strict=True)
        ]
        if any(value % size for value in (address, *used)):
            return None
        past = address % VECTOR_BYTES
        layout = Layout(shape, tuple([stride // size for stride in used]), past // size)
        return Block(owner, address - past, layout, dtype)


class Lent(Protocol):
    """Memory that several streams may use. Only the backend reads or changes its `stream`."""

    owner: Any
    stream: Any


class Executable(Protocol):
    def __call__(
        self, bases: list[int], numbers: list[Any], overwriting: Callable[[], None] | None
    ) -> list[tuple[Any, int]]:
        """Runs the plan, and returns the owner and the base of each of its result slots.

        `bases` has one entry for each input. The inputs that are Python numbers come in `numbers`.
        A plan that overwrites inputs calls `overwriting` before its first step, and after all that
        may refuse the run: another rank, a lack of memory, or the error of an earlier run.
        """


class PeerLinks(NamedTuple):
    """The links that kernels emulate for a rank alone. Zeros mean none."""

    latency_ns: int = 0
    bytes_per_us: int = 0
    late_ns: int = 0  # by which one other rank is late


class Backend(Protocol):
    target: Target
    link_seconds: Callable[[Transfer, int], float] | None  # to emulate links for a rank alone
    peer_links: PeerLinks

    @property
    def is_shared(self) -> bool:
        """Whether any ranks use the same GPU. All ranks must first ask at the same point."""

    def open_peers(self, node_ranks: int) -> str | None:
        """Opens peer memory, or says why not. All ranks call it together, and get one answer."""

    def stall(self, seconds: float) -> None:
        """Makes the work that follows late by so much."""

    def upload(self, array: np.ndarray) -> Block:
        """A dense copy."""

    def adopt(self, array: Any) -> Block:
        """An array of any library, copied only if it lies elsewhere."""

    def copy(self, block: Block) -> Block:
        """A copy with the same layout."""

    def current_stream(self) -> Any:
        """Where calls run and their results are made. Memory with this `stream` needs no claim."""

    def claim(self, read: Iterable[Lent], written: Iterable[Lent] = ()) -> list[Any]:
        """Orders the current stream after others that use this memory. Gives what to `hold`."""

    def hold(self, owners: Sequence[Any]) -> None:
        """Keeps memory from being reused until the current stream has done its work so far."""

    def agree(self, intent: Intent) -> None:
        """Waits for all work so far, and for all ranks. If one has met a fault, all raise it."""

    def open_libraries(self, plan: RankPlan) -> bool:
        """False if one that the plan calls cannot start. `target` then leaves it out."""

    def finish_checks(self) -> None:
        """Waits for the kernels that may yet report a bad index, and raises that error."""

    def view(self, block: Block) -> Any:
        """A NumPy or CuPy array on the same memory. It waits for nothing."""

    def download(self, block: Block) -> np.ndarray:
        """A dense NumPy copy, once all work so far is done."""

    def load(self, plan: RankPlan, intent: Intent, number_inputs: Sequence[int]) -> Executable:
        """Compiles a plan. Each run agrees on `intent` before it communicates or returns."""

    def measure(self, run: Callable[[], Any], ready: Callable[[], Any]) -> float:
        """The milliseconds that one `run` takes, started when `ready` has returned."""

    def record_steps(self) -> AbstractContextManager[list[tuple[Step, float, float]]]:
        """Yields a list that gets (step, start, end) on exit, in milliseconds since entry."""

    def synchronize(self) -> None:
        """Waits for all work so far."""
