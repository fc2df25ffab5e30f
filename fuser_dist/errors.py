"""`FuserError`, its kinds, and the user's source line that messages point to."""

import functools
import inspect
import os
import sys
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar, cast

_PACKAGE = os.path.dirname(__file__) + os.sep
_MODELS = _PACKAGE + "models" + os.sep

F = TypeVar("F", bound=Callable[..., Any])


def is_users(path: str) -> bool:
    """Whether a source file is neither ours, nor that of a library which only passes calls on."""
    if path.startswith(_PACKAGE):
        return path.startswith(_MODELS)
    pytorch = getattr(sys.modules.get("torch"), "__path__", ())
    passes_on = path.endswith(("contextlib.py", "functools.py", "<string>"))
    return not passes_on and not any(path.startswith(folder + os.sep) for folder in pytorch)


def user_line(frame: FrameType | None = None) -> str:
    """`file:line` of the innermost user of the public API, from `frame` or the caller outwards."""
    frame = frame or sys._getframe(1)
    while frame is not None:
        if is_users(path := frame.f_code.co_filename):
            return f"{path}:{frame.f_lineno}"
        frame = frame.f_back
    return "<unknown>"


class FuserError(RuntimeError):
    """Base of every error raised for bad input. `line` is where the user's program caused it."""

    def __init__(self, message: str, line: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.line = line or user_line()

    def __str__(self) -> str:
        return f"{self.message} (at {self.line})"


class ShapeError(FuserError):
    """Shapes, axes, indices or dtypes that an op cannot take."""


class ShardingError(FuserError):
    """A mesh, spec or hand schedule that does not fit its tensor or the job."""


class TraceError(FuserError):
    """A traced value or a jitted function used in a way that tracing cannot follow."""


class RankError(FuserError):
    """Ranks that disagree, fail or do not arrive."""


class BackendError(FuserError):
    """A backend that is missing or misconfigured, or a step that failed on the device."""


class CheckpointError(FuserError):
    """A checkpoint that is missing, damaged, mismatched, or of a model that is not supported."""


class CallError(FuserError, TypeError):
    """Arguments that a function does not take, such as a misspelt option."""


def warn(message: str, line: str) -> None:
    """Tells of something that works, but not as the user's `line` asked."""
    warnings.warn(f"{message} (at {line})", stacklevel=2)


def explain_misfit(error: TypeError, function: Callable[..., Any]) -> None:
    """Raises a `CallError` if `error`, caught right around the call, came before its first line."""
    if inspect.isfunction(function) and error.__traceback__ and not error.__traceback__.tb_next:
        names = [name for name in inspect.signature(function).parameters if name != "self"]
        raise CallError(f"{error}; it takes ({', '.join(names)})") from None


def public(function: F) -> F:
    """Marks a function or class that users call, so that a call which does not fit is explained."""
    if inspect.isclass(function):
        function.__init__ = public(function.__init__)  # type: ignore[method-assign]
        return cast(F, function)

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except TypeError as error:
            explain_misfit(error, function)
            raise

    return cast(F, checked)
