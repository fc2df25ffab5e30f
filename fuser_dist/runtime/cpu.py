"""The `cpu` backend: the plan's steps with NumPy for arithmetic."""

import ctypes
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np

from fuser_dist.collectives.communicator import Communicator, Intent
from fuser_dist.collectives.host import start_on_host
from fuser_dist.errors import FuserError
from fuser_dist.ir.dtypes import DType
from fuser_dist.ir.layout import VECTOR_BYTES, Layout
from fuser_dist.ir.library import LibraryOp
from fuser_dist.ir.target import Target
from fuser_dist.plan.buffers import Place
from fuser_dist.plan.plan import RankPlan
from fuser_dist.plan.steps import Kernel, Start, Step, Wait
from fuser_dist.plan.timeline import transfer_bytes
from fuser_dist.plan.transfer import Transfer
from fuser_dist.runtime.backend import Block, Executable, Lent, PeerLinks, callers_allocator
from fuser_dist.runtime.evaluation import evaluate
from fuser_dist.runtime.foreign import on_host
from fuser_dist.runtime.nans import NanSearch, check_setting


def array_at(base: int, layout: Layout, dtype: DType, owner: Any = None) -> np.ndarray:
    if 0 in layout.shape:
        return np.empty(layout.shape, dtype)
    low, size = layout.span[0], dtype.itemsize
    memory: Any = _Memory.from_address(base + low * size)
    memory.owner = owner
    strides = [stride * size for stride in layout.strides]
    return np.ndarray(layout.shape, dtype, memory, (layout.offset - low) * size, strides)


class _Memory(ctypes.Array[ctypes.c_char]):
    """One type for memory of any length, since ctypes keeps each type that it makes."""

    _type_, _length_ = ctypes.c_char, 1 << 56


class CpuBackend:
    is_shared, peer_links = False, PeerLinks()

    def __init__(self, world: Communicator) -> None:
        self.world, self.target = world, Target("cpu")
        # With this, transfers that are left out still take the seconds it gives for their bytes.
        self.link_seconds: Callable[[Transfer, int], float] | None = None
        self.recording: list[tuple[Step, float, float]] | None = None

    def open_peers(self, node_ranks: int) -> None:
        """Messages stand in for peer memory."""

    def stall(self, seconds: float) -> None:
        time.sleep(seconds)

    def allocate(self, nbytes: int) -> tuple[Any, int]:
        memory = np.empty(nbytes, np.uint8)
        return memory, memory.ctypes.data

    def upload(self, array: np.ndarray) -> Block:
        return self.adopt(np.array(array, order="C"))

    def adopt(self, array: Any) -> Block:
        array = on_host(array)
        block = Block.at(array, array.ctypes.data, array.shape, array.strides, array.dtype)
        return block._replace(writable=array.flags.writeable) if block else self.upload(array)

    def copy(self, block: Block) -> Block:
        low, high = (n * block.dtype.itemsize for n in block.layout.span)
        start = low - low % VECTOR_BYTES
        owner, address = self.allocate(high - start)
        ctypes.memmove(address + low - start, block.base + low, high - low)
        return Block(owner, address - start, block.layout, block.dtype)

    def current_stream(self) -> None:
        """There are no streams: all work is done when its call returns."""

    def claim(self, read: Iterable[Lent], written: Iterable[Lent] = ()) -> list[Any]:
        return []

    def hold(self, owners: Sequence[Any]) -> None:
        pass

    def agree(self, intent: Intent) -> None:
        self.world.agree(intent)()

    def open_libraries(self, plan: RankPlan) -> bool:
        return True

    def finish_checks(self) -> None:
        pass

    def view(self, block: Block) -> np.ndarray:
        array = array_at(block.base, block.layout, block.dtype, block.owner)
        array.flags.writeable = block.writable
        return array

    def download(self, block: Block) -> np.ndarray:
        return np.array(self.view(block), order="C")

    def load(self, plan: RankPlan, intent: Intent, number_inputs: Sequence[int]) -> Executable:
        return CpuExecutable(self, plan, intent, number_inputs)

    def measure(self, run: Callable[[], Any], ready: Callable[[], Any]) -> float:
        ready()
        start = time.perf_counter()
        run()
        return (time.perf_counter() - start) * 1e3

    def synchronize(self) -> None:
        pass

    @contextmanager
    def record_steps(self) -> Iterator[list[tuple[Step, float, float]]]:
        """Yields a list that gets (step, start, end) on exit, in milliseconds since entry.

        A transfer lasts from its `Start` to the end of its `Wait`.
        """
        timed: list[tuple[Step, float, float]] = []
        origin = time.perf_counter()
        self.recording = raw = list[tuple[Step, float, float]]()
        try:
            yield timed
        finally:
            self.recording = None
        done: dict[Step, float] = {}
        for step, began, ended in reversed(raw):
            if isinstance(step, Wait):
                done[step.start] = ended
            timed.append((step, (began - origin) * 1e3, (done.pop(step, ended) - origin) * 1e3))
        timed.reverse()


class CpuExecutable:
    def __init__(
        self, backend: CpuBackend, plan: RankPlan, intent: Intent, number_inputs: Sequence[int]
    ) -> None:
        self.backend, self.plan, self.intent = backend, plan, intent
        self.number_inputs, self.link_seconds = number_inputs, backend.link_seconds
        self.constants = backend.upload(np.frombuffer(plan.memory.constants, np.uint8))
        self.seeks_nans = check_setting() == "nan"
        launches = (
            getattr(type(node.op), "launch", LibraryOp.launch) for node in plan.program.nodes
        )
        has_users_op = any(launch is not LibraryOp.launch for launch in launches)  # which may raise
        self.shares_faults = plan.can_fail or has_users_op or self.seeks_nans

    def __call__(
        self, bases: list[int], numbers: list[Any], overwriting: Callable[[], None] | None
    ) -> list[tuple[Any, int]]:
        plan, backend, world = self.plan, self.backend, self.backend.world
        world.agree(self.intent)()
        scalars = [
            backend.upload(np.array(number, plan.inputs[i].dtype))
            for i, number in zip(self.number_inputs, numbers, strict=True)
        ]
        for i, block in zip(self.number_inputs, scalars, strict=True):
            bases[i] = block.base
        allocate = callers_allocator.get() or backend.allocate
        memory = [allocate(n) for n in (*plan.memory.result_bytes, plan.memory.arena_bytes)]
        addresses = [*bases, *(base for _, base in memory), self.constants.base]
        if overwriting:
            overwriting()

        slots: Sequence[int]  # of the current step

        def view(place: Place) -> np.ndarray:
            return array_at(
                slots[place.buffer.slot] + place.buffer.start, place.layout, place.dtype
            )

        def flat(places: Sequence[Place]) -> list[np.ndarray]:
            return [view(place).reshape(math.prod(place.layout.shape)) for place in places]

        # A pipeline may start a handover again, for the next microbatch, before it waits for it.
        flying: dict[Start, list[Callable[[], None]]] = defaultdict(list)
        failure: FuserError | None = None
        nans = NanSearch(world.rank, lambda p: view(p).copy()) if self.seeks_nans else None
        link = 0.0  # when an emulated link is free again
        for step, slots in self.steps(addresses):  # noqa: B007
            began = time.perf_counter()
            if isinstance(step, Kernel):
                try:
                    with nans.around(step) if nans else nullcontext():
                        self.run_kernel(step, [view(place) for place in step.places])
                except FuserError as error:
                    failure = failure or error  # the other ranks still need this one's messages
            elif not isinstance(step, Start):
                if flying[step.start]:
                    flying[step.start].pop(0)()
            elif not world.alone:
                buffers = flat(step.reads), flat(step.writes)
                flying[step].append(start_on_host(world.network, step.transfer, *buffers))
            else:
                for result in flat(step.writes):
                    result[:] = np.resize(flat(step.reads)[0], result.size) if step.reads else 0
                if self.link_seconds:
                    link = max(link, began) + self.link_seconds(step.transfer, transfer_bytes(step))
                    flying[step].append(partial(_sleep_until, link))
            if backend.recording is not None:
                backend.recording.append((step, began, time.perf_counter()))
        if self.shares_faults:
            world.raise_any(failure or (nans.found if nans else None))
        elif failure:
            raise failure
        return memory[:-1]

    def steps(self, addresses: Sequence[int]) -> Iterator[tuple[Step, Sequence[int]]]:
        return self.plan.replay(addresses)

    def run_kernel(self, kernel: Kernel, arrays: Sequence[np.ndarray]) -> None:
        work, values = kernel.work, evaluate(kernel, arrays)
        with np.errstate(all="ignore"):
            # All are copied first, since a result may be a view of what another overwrites.
            results = [values[tensor].astype(tensor.dtype) for tensor in work.outputs]
        for result, array in zip(results, arrays[len(work.inputs) :], strict=False):
            array[...] = result


def _sleep_until(deadline: float) -> None:
    time.sleep(max(deadline - time.perf_counter(), 0))
