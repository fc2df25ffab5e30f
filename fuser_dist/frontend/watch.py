"""`Watch`: notices that an object, such as the `self` of a method, has changed since tracing."""

import functools
import os
import sys
import types
import weakref
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import numpy as np

from fuser_dist.frontend.array import ShardedArray
from fuser_dist.frontend.statics import plainly_spelt
from fuser_dist.runtime.foreign import is_array

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PYTHON = os.path.dirname(os.__file__) + os.sep
_ANY_ATTRIBUTE = {"getattr", "vars", "__dict__", "attrgetter", "asdict", "astuple"}
_SEQUENCES = (tuple, list, set, frozenset, deque, UserList, bytearray)
_MAPPINGS = (dict, UserDict, ChainMap, types.MappingProxyType)
_HEAP_TYPE = 1 << 9  # among a class's flags; the attributes of other classes cannot be set
_COMPARED_BYTES = 1 << 16  # of a larger NumPy array, only a sample is compared
_SAMPLE = np.random.default_rng(0).random(256)  # its positions, as fractions of the size

_ran: ContextVar[set[types.CodeType] | None] = ContextVar("code that ran", default=None)


def hold(value: Any, when_gone: Callable[[Any], Any] | None = None) -> Callable[[], Any]:
    """A weak reference, or a strong one to what allows no other."""
    try:
        return weakref.ref(value, when_gone)
    except TypeError:
        return lambda: value


@contextmanager
def listening() -> Iterator[None]:
    """Around a user's function. Under a profiler it hears nothing, and all attributes count."""
    ran = _ran.get()
    if ran is None or sys.getprofile() is not None:
        yield
        return
    sys.setprofile(lambda frame, *_: ran.add(frame.f_code))
    try:
        yield
    finally:
        sys.setprofile(None)


class Watch:
    """The state of some objects, as far as a function read it while it was traced.

    An attribute counts if any code that ran mentions its name. So `self.weight` does, and a
    `self.steps` that only another method counts up does not.
    """

    def __init__(self) -> None:
        self._names: set[str] | None = None  # None stands for all
        self._state: list[Any] = []
        self._held: list[Callable[[], Any]] = []  # whatever `_state` knows by its id

    @contextmanager
    def compiling(self, objects: Sequence[Any]) -> Iterator[None]:
        """Notes what the block reads inside `listening`, and the state in which it leaves that."""
        ran: set[types.CodeType] = set()
        token = _ran.set(ran)
        try:
            yield
        finally:
            _ran.reset(token)
        self._names = _names_read(ran) if ran else None
        self._state, known = self._describe(objects)
        self._held = list(map(hold, known))

    def still_holds(self, objects: Sequence[Any]) -> bool:
        alive = all(held() is not None for held in self._held)
        return alive and self._describe(objects)[0] == self._state

    def _describe(self, objects: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """A flat list of what there is to see, and the objects whose ids stand in it."""
        state: list[Any] = []
        known, seen, stack = [], dict[int, int](), list(objects)
        while stack:
            value = stack.pop()
            if not _is_mutable_class(value) and (plain := plainly_spelt(value)):
                state.append(plain)
            elif id(value) in seen:
                state.append(seen[id(value)])
            else:
                seen[id(value)] = len(seen)
                summary, parts = self._opened(value)
                if parts is None:
                    known.append(value)
                state.append((type(value), summary, id(value) if parts is None else len(parts)))
                stack += parts or ()
                if _is_mutable_class(type(value)) and not is_our_own(value) and not is_array(value):
                    stack.append(type(value))  # an attribute may be its class's
        return state, known

    def _opened(self, value: Any) -> tuple[Any, list[Any] | None]:
        """What an object shows by itself, and the objects in it; or None if it is opaque."""
        if isinstance(value, np.ndarray):
            is_large = value.nbytes > _COMPARED_BYTES
            compared = value.flat[(_SAMPLE * value.size).astype(int)] if is_large else value
            return (value.shape, compared.tobytes()), None
        if isinstance(value, ShardedArray) or is_array(value):
            with suppress(AttributeError, RuntimeError):
                return value._version, None  # PyTorch's count of changes in place
            return None, None
        if isinstance(value, type):
            own = vars(value)
            read = [name for name in self._read(own) if not hasattr(own[name], "__get__")]
            return (id(value), read), [*value.__bases__, *[own[name] for name in read]]
        if isinstance(value, _SEQUENCES + _MAPPINGS):
            items = [*value, *value.values()] if isinstance(value, _MAPPINGS) else list(value)
            read = self._read(getattr(value, "__dict__", ()))
            return read, items + [getattr(value, name) for name in read]
        if type(value) is types.MethodType:
            return None, [value.__func__, value.__self__]
        if type(value) is functools.partial:
            return None, [value.func, value.args, value.keywords]
        if is_our_own(value):
            return None, None
        if hasattr(value, "__wrapped__") or type(value) is types.FunctionType:
            return None, None
        slots = [n for kind in type(value).__mro__ for n in vars(kind).get("__slots__", ())]
        names = [*getattr(value, "__dict__", ()), *slots]
        read = self._read(names)
        return read, [getattr(value, name, None) for name in read] if names else None

    def _read(self, names: Iterable[str]) -> list[str]:
        return [n for n in names if (self._names is None or n in self._names) and n[:2] != "__"]


def _is_mutable_class(value: Any) -> bool:
    return isinstance(value, type) and bool(value.__flags__ & _HEAP_TYPE)


def is_our_own(value: Any) -> bool:
    """Such an object, like an op or an executor, never changes what it computes."""
    module = type(value).__module__
    return module.startswith("fuser_dist.") and not module.startswith("fuser_dist.models")


def _names_read(ran: set[types.CodeType]) -> set[str] | None:
    """The names in the user's code. None if it may read an attribute without naming it."""
    names = {name for code in ran if _is_users(code.co_filename) for name in code.co_names}
    return names if _ANY_ATTRIBUTE.isdisjoint(names) else None


def _is_users(path: str) -> bool:
    if path.startswith(_PACKAGE):
        return path.startswith(_PACKAGE + "models")
    is_pythons = path.startswith(_PYTHON) and "-packages" not in path
    return not is_pythons and not path.startswith((os.path.dirname(np.__file__), "<frozen"))
