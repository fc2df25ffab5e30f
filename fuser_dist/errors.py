"""`FuserError`, its kinds, and the user's source line that messages point to."""

import os
import sys
from types import FrameType

_PACKAGE = os.path.dirname(__file__) + os.sep
_MODELS = _PACKAGE + "models" + os.sep


def user_line(frame: FrameType | None = None) -> str:
    """`file:line` of the innermost user of the public API, from `frame` or the caller outwards."""
    frame = frame or sys._getframe(1)
    while frame is not None:
        path = frame.f_code.co_filename
        ours = path.startswith(_PACKAGE) and not path.startswith(_MODELS)
        if not ours and not path.endswith(("contextlib.py", "functools.py", "<string>")):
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
