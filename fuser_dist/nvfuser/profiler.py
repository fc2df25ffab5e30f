"""`PythonProfiler`: the kernels and collectives of one execution, and their times."""

import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Self

from fuser_dist.errors import TraceError
from fuser_dist.frontend.jit import Jitted
from fuser_dist.frontend.session import current_session
from fuser_dist.frontend.signature import Arguments
from fuser_dist.plan.buffers import Place
from fuser_dist.plan.steps import Kernel, Start, Step
from fuser_dist.report.plan import Plan


@dataclass
class KernelProfile:
    name: str
    segment_id: int
    time_ms: float
    scheduler: str


@dataclass
class FusionProfile:
    segments: int
    host_time_ms: float
    compile_time_ms: float
    kernel_time_ms: float
    input_bytes: int
    output_bytes: int
    kernel_profiles: list[KernelProfile]


_latest: ContextVar["PythonProfiler | None"] = ContextVar("profiler", default=None)


class PythonProfiler:
    """Profiles the last execution inside its `with` block."""

    def __init__(self, auto_scheduled: bool = True) -> None:
        self.is_open = False
        self.found: FusionProfile | None = None

    def __enter__(self) -> Self:
        self.is_open, self.found = True, None
        _latest.set(self)
        return self

    def __exit__(self, *error: object) -> None:
        self.is_open = False

    def get_fusion_profile(self) -> FusionProfile:
        if self.found is None:
            raise TraceError("nothing was executed inside `with PythonProfiler()`")
        return self.found

    profile = property(get_fusion_profile)


def get_fusion_profile() -> FusionProfile:
    """The profile that the latest `PythonProfiler` took."""
    return (_latest.get() or PythonProfiler()).get_fusion_profile()


class ProfiledJitted(Jitted):
    """A jitted function that reports to the open profiler."""

    def cached(self, key: Any, arguments: Arguments, make: Callable[[Arguments], Any]) -> Any:
        profiler = _latest.get()
        if profiler is None or not profiler.is_open:
            return super().cached(key, arguments, make)
        began, compile_ms = time.perf_counter(), []

        def timed(arguments: Arguments) -> Any:
            compiled = make(arguments)
            compile_ms.append((time.perf_counter() - began) * 1e3)
            return compiled

        compiled = super().cached(key, arguments, timed)

        def run(values: list[Any]) -> Any:
            with current_session().backend.record_steps() as steps:
                results = compiled(values)
                host_ms = (time.perf_counter() - began) * 1e3
            plan, kernels = compiled.plan, _kernel_profiles(compiled.plan, steps)
            profiler.found = FusionProfile(
                len(kernels),
                host_ms,
                sum(compile_ms, 0.0),
                sum(kernel.time_ms for kernel in kernels),
                _bytes(
                    [
                        p
                        for p, t in zip(plan.inputs, compiled.traced.types, strict=True)
                        if not t.weak
                    ]
                ),
                _bytes(plan.results),
                kernels,
            )
            return results

        return run


def _bytes(places: Sequence[Place]) -> int:
    return sum(place.nbytes for place in places)


def _kernel_profiles(plan: Plan, steps: Sequence[tuple[Step, float, float]]) -> list[KernelProfile]:
    """The chunks of a collective are one entry, and so are the launches of one segment."""
    found: dict[int, KernelProfile] = {}
    for step, start, end in steps:
        if isinstance(step, Kernel):
            key, name, scheduler = id(step.work), step.label, step.scheduler
        elif isinstance(step, Start):
            collective = plan.collective_of(step)
            key, name, scheduler = id(collective), collective.kind, "communication"
        else:
            continue
        found.setdefault(key, KernelProfile(name, len(found), 0.0, scheduler)).time_ms += (
            end - start
        )
    return list(found.values())
