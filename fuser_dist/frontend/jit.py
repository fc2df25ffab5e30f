"""`jit`: trace once for each signature, then replay."""

import functools
import inspect
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, overload

from fuser_dist.collectives.communicator import CALL, world
from fuser_dist.errors import CallError, ShardingError, TraceError, explain_misfit
from fuser_dist.frontend.array import ShardedArray
from fuser_dist.frontend.compiled import Compiled, plan_of
from fuser_dist.frontend.plan_cache import PlanCache
from fuser_dist.frontend.session import current_session
from fuser_dist.frontend.signature import Arguments, Parameters, Static, as_static, is_static
from fuser_dist.frontend.tracing import trace, with_specs
from fuser_dist.frontend.watch import is_our_own, listening
from fuser_dist.ir.fusion import active_builder
from fuser_dist.ir.target import Target
from fuser_dist.ir.trees import tree_map
from fuser_dist.ops.arguments import as_int
from fuser_dist.ops.tensor_view import as_view
from fuser_dist.ops.trace import current_trace
from fuser_dist.report.plan import Plan
from fuser_dist.runtime.choice import backend_name
from fuser_dist.runtime.foreign import is_array

MOST_SIGNATURES = 256  # that one function keeps compiled

T = TypeVar("T")


class Jitted:
    def __init__(
        self,
        function: Callable[..., Any],
        static_argnames: str | Sequence[str] = (),
        donate_argnames: str | Sequence[str] = (),
        out_specs: Any = None,
        overlap: bool | int = True,
        narrow_sums: bool = False,
    ) -> None:
        if not callable(function):
            raise TraceError(f"jit takes a function, got {function!r}")
        if not isinstance(narrow_sums, bool):
            raise TraceError(f"narrow_sums must be True or False, got {narrow_sums!r}")
        functools.update_wrapper(self, function, updated=())
        self.narrow_sums = narrow_sums
        self.function, self.out_specs, self.overlap = function, out_specs, overlap
        self.parameters = Parameters(function, static_argnames, donate_argnames)
        self.objects = _objects_behind(function)

    def inline(self, *args: Any, **kwargs: Any) -> Any:
        """The function's body, on traced values."""
        try:
            with current_trace().narrowing_sums(self.narrow_sums), listening():
                try:
                    result = self.function(*args, **kwargs)
                except TypeError as error:
                    explain_misfit(error, self.function)
                    raise
        except RecursionError:
            raise TraceError(
                "calls nest too deeply: a traced function can recurse only on static arguments"
            ) from None
        return result if self.out_specs is None else with_specs(result, self.out_specs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if active_builder() is not None:
            args, kwargs = tree_map(_as_traced, self.parameters.with_statics(args, kwargs))
            return self.inline(*args, **kwargs)
        arguments = Arguments(self.parameters, args, kwargs, current_session())
        return self.cached(arguments.key, arguments, self._compile)(arguments.values)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else functools.partial(self, as_static(instance, "self"))

    def _compile(self, arguments: Arguments) -> Compiled:
        assert arguments.session is not None
        traced = trace(self.inline, arguments, self.overlap)
        return Compiled(arguments.session, traced, self.facts(arguments))

    def cached(self, key: Any, arguments: Arguments, make: Callable[[Arguments], T]) -> T:
        assert arguments.session is not None
        known = arguments.session.compiled.get(self)
        if known is None:
            known = arguments.session.compiled[self] = PlanCache()
        found: T | None = known.get(key)
        objects = arguments.objects + self.objects
        if found is None or (objects and not known.is_current(key, objects)):
            del found  # so that an outdated plan lets go of its arrays
            with arguments.session.planning():
                made: T = known.add(key, objects, lambda: make(arguments))
            if len(known) > MOST_SIGNATURES:
                known.drop(next(iter(known)))
            return made
        return found

    def facts(self, arguments: Arguments) -> dict[str, str]:
        """The function's name and its plain static arguments, which all ranks can spell alike."""
        facts = {CALL: getattr(self, "__name__", type(self.function).__name__)}
        for name, leaf in arguments.named():
            value = leaf.value if isinstance(leaf, Static) else leaf
            if is_static(value) or (
                isinstance(leaf, Static) and isinstance(value, int | float | tuple)
            ):
                facts[f"the argument {name}"] = re.sub(" at 0x[0-9a-f]+", "", repr(value))
        return facts

    def plan(
        self, /, *args: Any, rank: int | None = None, backend: str | None = None, **kwargs: Any
    ) -> Plan:
        """The plan of `rank`, by default this one. It needs no GPU and no other rank."""
        traced = trace(self.inline, Arguments(self.parameters, args, kwargs, None), self.overlap)
        return plan_of(traced, *planned_for(rank, backend))


def _objects_behind(function: Callable[..., Any]) -> list[Any]:
    """The instance of a bound method, or an object that is called: its state may change too."""
    while isinstance(function, functools.partial) or hasattr(function, "__wrapped__"):
        if isinstance(function, functools.partial):
            bound = [o for arg in function.args if isinstance(arg, Static) for o in arg.objects]
            return bound + _objects_behind(function.func)
        if inspect.ismethod(function):
            break
        function = function.__wrapped__
    instance = function.__self__ if inspect.ismethod(function) else function
    if inspect.isroutine(instance) or is_our_own(instance):
        return []
    if isinstance(instance, type):  # that of a class method
        return [instance]
    try:
        return Static(instance).objects
    except TypeError:  # it is not hashable
        return [instance]


def _as_traced(leaf: Any) -> Any:
    """An inlined function gets its arrays as it would if it were called by itself."""
    if isinstance(leaf, Static):
        return leaf.value
    return as_view(leaf) if isinstance(leaf, ShardedArray) or is_array(leaf) else leaf


def planned_for(rank: int | None, backend: str | None) -> tuple[int, Target]:
    rank = world().rank if rank is None else as_int(rank, "rank")
    if rank < 0:
        raise ShardingError(f"rank must be 0 or more, got {rank}")
    if backend is None:
        return rank, Target(backend_name(os.environ.get("FUSER_DIST_BACKEND")))
    return rank, Target(backend_name(backend, "backend"))


@overload
def jit(
    f: Callable[..., Any],
    static_argnames: str | Sequence[str] = (),
    donate_argnames: str | Sequence[str] = (),
    out_specs: Any = None,
    overlap: bool | int = True,
    narrow_sums: bool = False,
) -> Jitted: ...


@overload
def jit(**options: Any) -> Callable[[Callable[..., Any]], Jitted]: ...


def jit(
    f: Callable[..., Any] | None = None,
    static_argnames: str | Sequence[str] = (),
    donate_argnames: str | Sequence[str] = (),
    out_specs: Any = None,
    overlap: bool | int = True,
    narrow_sums: bool = False,
    **unknown: Any,
) -> Any:
    """Compiles `f` once for each input signature. Without `f`, gives a decorator."""
    if unknown:
        raise CallError(
            f"jit has no option {next(iter(unknown))!r}; "
            "its options are static_argnames, donate_argnames, out_specs, overlap and narrow_sums"
        )
    options = (static_argnames, donate_argnames, out_specs, overlap, narrow_sums)
    return (lambda f: Jitted(f, *options)) if f is None else Jitted(f, *options)
