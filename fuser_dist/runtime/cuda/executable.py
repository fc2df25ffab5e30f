"""`CudaExecutable`: a plan's steps on the caller's stream and a communication stream."""

import struct
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import cupy
import numpy as np

from fuser_dist.collectives.communicator import Intent
from fuser_dist.errors import BackendError, RankError
from fuser_dist.ir.dtypes import INT64
from fuser_dist.lowering.spmd.moves import Exchange
from fuser_dist.plan.plan import RankPlan
from fuser_dist.plan.steps import Kernel, Start, Step, step_name
from fuser_dist.runtime.cuda.gpu import Gpu
from fuser_dist.runtime.cuda.graphs import CAPTURE, DIRECT, Graphs
from fuser_dist.runtime.cuda.kernels import GeneratedCall
from fuser_dist.runtime.cuda.libraries import Call, OwnCall
from fuser_dist.runtime.cuda.releases import captured_streams, capturing, release_unused
from fuser_dist.runtime.cuda.transports import Transport, copy, groups_of, spans

_NUMBER_BYTES = 16  # each lies on a vector boundary, like any input
_current_stream = cupy.cuda.get_current_stream


@contextmanager
def _blaming(step: Step) -> Iterator[None]:
    try:
        yield
    except RankError:
        raise
    except Exception as error:
        cause = getattr(error, "message", error)
        raise BackendError(f"the {step_name(step)} failed: {cause}", step.line) from error


class CudaExecutable:
    def __init__(
        self, gpu: Gpu, plan: RankPlan, intent: Intent, number_inputs: Sequence[int]
    ) -> None:
        self.gpu, self.plan, self.intent = gpu, plan, intent
        with gpu.world.waiting("the GPU"):
            release_unused(_current_stream())
        self.calls = self._prepare(plan.kernels)
        self.constants = gpu.upload(np.frombuffer(plan.memory.constants, np.uint8))
        if plan.memory.constants:  # later runs may be on other streams
            with gpu.world.waiting("the GPU"):
                _current_stream().synchronize()
        self.arena_bytes = plan.memory.arena_bytes
        # The libraries' workspace follows the arena.
        self.scratch_bytes = self.arena_bytes + max(
            (c.workspace_bytes for c in self.calls.values()), default=0
        )
        self.number_inputs = number_inputs
        codes = ("q8x" if plan.inputs[i].dtype == INT64 else "d8x" for i in number_inputs)
        self._pack_numbers = struct.Struct("".join(codes)).pack
        self._numbers: dict[int, list[Any]] = {}  # for each stream: memory, and what it holds

        self.communicates = bool(plan.collectives)  # as all ranks see it
        self.checks = any(isinstance(c, GeneratedCall) and c.checks for c in self.calls.values())
        self.transport: Transport | None = None
        self.link_seconds = gpu.link_seconds
        self._only = (
            next(iter(self.calls.values()))
            if len(plan.steps) == 1 and not self.communicates and not plan.loops
            else None
        )
        self._graphs = Graphs()
        self._can_capture = not any(isinstance(call, OwnCall) for call in self.calls.values())
        self._idle_events: list[Any] = []
        self._fork = cupy.cuda.Event(disable_timing=True)
        # What stands in for the other ranks' data must stay from run to run.
        stands_in = gpu.world.alone and self.communicates
        self._own_scratch = gpu.allocate(self.scratch_bytes) if stands_in else None

    def _prepare(self, kernels: Sequence[Kernel]) -> dict[Kernel, Call]:
        """The libraries get ready while the generated kernels compile."""
        gpu, calls = self.gpu, dict[Kernel, Call]()
        function = gpu.functions.request(k.launch for k in kernels if k.launch)
        workers = 0
        for kernel in sorted(kernels, key=lambda kernel: kernel.launch is not None):
            with _blaming(kernel):
                if kernel.launch is None:
                    calls[kernel] = gpu.libraries.prepare(kernel, gpu.array)
                else:
                    own = function(kernel.launch), gpu.target, workers, gpu.report
                    calls[kernel] = call = GeneratedCall(kernel, *own)
                    workers = call.workers
        return calls

    def __call__(
        self, bases: list[int], numbers: list[Any], overwriting: Callable[[], None] | None
    ) -> list[tuple[Any, int]]:
        gpu, stream = self.gpu, _current_stream()
        if gpu.bad_index[0]:
            gpu.synchronize()
        allocate, world = gpu.allocate, gpu.world
        results = [allocate(nbytes) for nbytes in self.plan.memory.result_bytes]
        scratch = self._own_scratch or allocate(self.scratch_bytes)
        with gpu.launching:
            replays = self._can_capture and gpu.recording is None
            if stream.ptr and stream.is_capturing():
                replays = False  # the caller's own graph takes the steps
                captured_streams.add(stream.ptr)
                if numbers:
                    raise BackendError("inside your own CUDA graph, pass numbers as 0-d arrays")
            if numbers:
                self._place_numbers(bases, numbers, stream.ptr)
            slots = (*bases, *[base for _, base in results], scratch[1], self.constants.base)
            gpu.unchecked |= self.checks
            if self.communicates:
                self._run_together(slots, stream, replays, overwriting)
                return results
            verdict = world.agree(self.intent) if world.size > 1 else None
            if overwriting:
                if verdict:  # an argument must survive a disagreement
                    verdict()
                    verdict = None
                overwriting()
            if self._only is None or gpu.recording is not None:
                self._run(slots, stream, self._graphs.choice(slots) if replays else DIRECT)
            else:
                try:
                    self._only(slots, scratch[1] + self.arena_bytes, stream.ptr)
                except Exception:
                    with _blaming(self.plan.steps[0]):
                        raise
        if verdict:
            verdict()
        return results

    def _place_numbers(self, bases: list[int], numbers: list[Any], stream: int) -> None:
        """They go through device memory, so that a graph serves any values."""
        packed, held = self._pack_numbers(*numbers), self._numbers.get(stream)
        if held is None:
            held = self._numbers[stream] = [*self.gpu.allocate(len(packed)), None]
        if held[2] != packed:
            held[2] = packed
            copy(held[1], np.frombuffer(packed, np.uint8).ctypes.data, len(packed), stream)
        for offset, i in enumerate(self.number_inputs):
            bases[i] = held[1] + offset * _NUMBER_BYTES

    def _run_together(
        self,
        slots: tuple[int, ...],
        stream: Any,
        replays: bool,
        overwriting: Callable[[], None] | None,
    ) -> None:
        gpu, transport = self.gpu, self.transport
        replays = replays and transport is not None and transport.can_capture
        choice = self._graphs.choice(slots) if replays else DIRECT
        if not gpu.world.agree(self.intent, choice)():
            choice = DIRECT
        if transport is None:
            exchanges = any(isinstance(node.op, Exchange) for node in self.plan.program.nodes)
            starts = [step for step in self.plan.steps if isinstance(step, Start)]
            groups = groups_of(starts, exchanges, gpu.world.size)
            self.transport = gpu.connected(groups, self.link_seconds)
        if overwriting:
            overwriting()
        # NCCL connects two ranks when a collective first needs it.
        with gpu.world.waiting("NCCL to connect") if transport is None else nullcontext():
            self._run(slots, stream, choice)

    def _run(self, slots: tuple[int, ...], stream: Any, choice: int) -> None:
        if choice == DIRECT:
            self._launch(slots, stream)
            self._graphs.ran_directly(slots)
            return
        if choice == CAPTURE:
            self._graphs.add(slots, self._captured(slots))
        self._graphs.replay(slots, stream)

    def _captured(self, slots: tuple[int, ...]) -> Any:
        stream = self.gpu.capture_stream
        with capturing:
            stream.begin_capture(cupy.cuda.runtime.streamCaptureModeRelaxed)
            try:
                self._launch(slots, stream)
            finally:
                graph = stream.end_capture()
        return graph

    def _launch(self, addresses: tuple[int, ...], stream: Any) -> None:
        gpu, workspace, idle = self.gpu, addresses[-2] + self.arena_bytes, self._idle_events
        # A pipeline may start a handover again, for the next microbatch, before it waits for it.
        flying: dict[Start, list[tuple[Callable[[], None] | None, Any, Any]]] = defaultdict(list)
        for step, slots in self.plan.replay(addresses):
            with _blaming(step):
                if isinstance(step, Kernel):
                    with gpu.spanning(step, stream):
                        self.calls[step](slots, workspace, stream.ptr)
                elif isinstance(step, Start):
                    assert self.transport is not None
                    side = gpu.handover_stream if step.is_handover else gpu.transfer_stream
                    buffers = step.reads, step.writes
                    self._fork.record(stream)
                    side.wait_event(self._fork)
                    with gpu.spanning(step, side):
                        sources, results = (spans(places, slots) for places in buffers)
                        finish = self.transport.start(step.transfer, sources, results, side)
                    done = idle.pop() if idle else cupy.cuda.Event(disable_timing=True)
                    done.record(side)
                    flying[step].append((finish, side, done))
                else:
                    finish, side, done = flying[step.start].pop(0)
                    if finish:
                        finish()
                        done.record(side)
                    stream.wait_event(done)
                    idle.append(done)
