"""`CudaExecutable`: a plan's steps on the caller's stream and a communication stream."""

import operator
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import cupy
import numpy as np

from fuser_dist.collectives.communicator import Intent
from fuser_dist.errors import BackendError, RankError
from fuser_dist.ir.dtypes import INT64
from fuser_dist.lowering.spmd.moves import Communicating
from fuser_dist.plan.buffers import Place
from fuser_dist.plan.plan import RankPlan
from fuser_dist.plan.steps import Kernel, Start, Step, step_name
from fuser_dist.runtime.backend import Block, callers_allocator
from fuser_dist.runtime.cuda.captures import capture_on, drop_ended_captures
from fuser_dist.runtime.cuda.gpu import Gpu
from fuser_dist.runtime.cuda.graphs import CAPTURE, DIRECT, Graphs
from fuser_dist.runtime.cuda.kernels import GeneratedCall
from fuser_dist.runtime.cuda.libraries import Call, OwnCall
from fuser_dist.runtime.cuda.releases import captured_streams, capturing, release_unused
from fuser_dist.runtime.cuda.streams import is_capturing
from fuser_dist.runtime.cuda.transports import Transport, copy, groups_of, spans
from fuser_dist.runtime.nans import NanSearch, check_setting

_NUMBER_BYTES = 16  # each lies on a vector boundary, like any input
_address = operator.itemgetter(1)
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
            if not is_capturing(_current_stream()):
                with capturing:
                    drop_ended_captures()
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

        self.checks, self.seeks_nans = plan.can_fail, check_setting() == "nan"
        self.shares_reports = self.checks and not gpu.world.alone and gpu.world.size > 1
        for node in plan.program.nodes if self.shares_reports else ():
            if node.op.can_fail:  # another rank may report one that this rank never runs
                gpu.reports.argument(node)
        self.communicates = bool(plan.collectives) or self.shares_reports  # as all ranks see it
        self.transport: Transport | None = None
        self.link_seconds = gpu.link_seconds
        self._only = (
            next(iter(self.calls.values()))
            if len(plan.steps) == 1 and not (self.communicates or plan.loops or self.seeks_nans)
            else None
        )
        self._graphs = Graphs()
        by_size = defaultdict(list)
        for i, nbytes in enumerate(plan.memory.result_bytes):
            by_size[nbytes].append(i)
        self._equal_results = [alike for alike in by_size.values() if alike[1:]]
        calls = self.calls.values()
        self._spoils_graphs = max(
            (getattr(call, "spoils_graphs", "") for call in calls), default=""
        )
        has_own = any(isinstance(call, OwnCall) for call in calls)
        self._can_capture = not (has_own or self._spoils_graphs or self.seeks_nans)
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
                    own = function(kernel.launch), gpu.target, workers, gpu.reports.argument
                    calls[kernel] = call = GeneratedCall(kernel, *own, gpu.peer_words)
                    workers = call.workers
        return calls

    def __call__(
        self, bases: list[int], numbers: list[Any], overwriting: Callable[[], None] | None
    ) -> list[tuple[Any, int]]:
        gpu, stream = self.gpu, _current_stream()
        allocate, world, streams = callers_allocator.get() or gpu.allocate, gpu.world, gpu.streams
        if gpu.reports.words[0] and world.alone:
            gpu.synchronize()
        replays = self._can_capture and gpu.recording is None
        if stream.ptr and stream.is_capturing():
            allocate, replays = self._join_users_graph(stream, numbers), False
        elif streams.held:
            streams.release()
        if stream is not streams.last:
            streams.note(stream)
        results = [allocate(nbytes) for nbytes in self.plan.memory.result_bytes]
        # The pool gives blocks of one size in any order, but a graph needs the same addresses.
        for alike in self._equal_results:
            for i, block in zip(
                alike, sorted([results[i] for i in alike], key=_address), strict=True
            ):
                results[i] = block
        scratch = self._own_scratch or allocate(self.scratch_bytes)
        with gpu.launching:
            if numbers:
                self._place_numbers(bases, numbers, stream.ptr)
            slots = (*bases, *[base for _, base in results], scratch[1], self.constants.base)
            if self.communicates:
                self._run_together(slots, stream, replays, overwriting)
                return results
            verdict = None if world.alone else self._agree(0)
            # An argument must survive a disagreement, and the search for NaNs asks all ranks.
            if verdict and (overwriting or self.seeks_nans):
                verdict()
                verdict = None
            if overwriting:
                overwriting()
            if self.checks:
                gpu.reports.are_due = True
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

    def _agree(self, token: int) -> Callable[[], bool]:
        """A rank never raises an earlier call's fault alone here, or the ranks would part ways."""
        gpu = self.gpu
        return gpu.world.agree(self.intent, token, gpu.reports.words[0] != 0, gpu.take_fault)

    def _join_users_graph(self, stream: Any, numbers: list[Any]) -> Callable[..., Any]:
        """The caller's own graph takes the steps. Gives what allocates their memory."""
        if numbers:
            raise BackendError("inside your own CUDA graph, pass numbers as 0-d arrays")
        if self._spoils_graphs or self.seeks_nans:
            cause = self._spoils_graphs or "FUSER_DIST_CHECK=nan reads each step's results"
            raise BackendError(f"this call cannot be captured in a CUDA graph: {cause}")
        captured_streams.add(stream.ptr)
        capture = capture_on(stream)
        capture.kept.add(self)
        return partial(self.gpu.allocate, take=capture.allocate)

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
        if not self._agree(choice)():
            choice = DIRECT
        if transport is None:
            moves = (node.op for node in self.plan.program.nodes)
            exchanges = any(isinstance(op, Communicating) and op.is_between_pairs for op in moves)
            starts = [step for step in self.plan.steps if isinstance(step, Start)]
            starts = [start for start in starts if not start.transfer.meeting]
            groups = groups_of(starts, exchanges or self.shares_reports, gpu.world.size)
            self.transport = gpu.connected(groups, self.link_seconds)
        if overwriting:
            overwriting()
        gpu.reports.are_due |= self.checks
        if gpu.peers.base:
            gpu.peers.take_turn(stream)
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
        # `slots` are those of the step at hand, whenever the search reads a place.
        nans = (
            NanSearch(gpu.world.rank, lambda p: self._read(slots, p)) if self.seeks_nans else None
        )
        for step, slots in self.plan.replay(addresses, gpu.peers.base):
            with _blaming(step):
                if isinstance(step, Kernel):
                    with gpu.spanning(step, stream), nans.around(step) if nans else nullcontext():
                        self.calls[step](slots, workspace, stream.ptr)
                elif (step if isinstance(step, Start) else step.start).transfer.meeting:
                    continue  # a kernel makes it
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
        if self.shares_reports:
            self._share_reports(stream)
        if nans:
            gpu.world.raise_any(gpu.take_fault() or nans.found)

    def _share_reports(self, stream: Any) -> None:
        assert self.transport is not None
        reports, side = self.gpu.reports, self.gpu.transfer_stream
        self._fork.record(stream)
        side.wait_event(self._fork)
        if finish := self.transport.start(reports.sharing, [reports.own], [reports.of_all], side):
            finish()
        self._fork.record(side)
        stream.wait_event(self._fork)

    def _read(self, slots: Sequence[int], place: Place) -> np.ndarray:
        with self.gpu.world.waiting("the GPU"):
            base = slots[place.buffer.slot] + place.buffer.start
            return self.gpu.read(Block(None, base, place.layout, place.dtype))
