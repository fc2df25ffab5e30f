"""Frees what the driver and the libraries hold, at a safe time.

Unloading a kernel or destroying a handle may wait for the whole device, which spoils a graph that
is being captured. The garbage collector knows nothing of that, so it only takes note.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

capturing = threading.Lock()
_due: deque[tuple[Callable[[Any], Any], Any]] = deque()


def owned(owner: object, handle: T, release: Callable[[T], Any]) -> T:
    """`handle`, which is released some time after `owner` is gone."""
    weakref.finalize(owner, _due.append, (release, handle))
    return handle


def release_due() -> None:
    with capturing:
        while _due:
            release, handle = _due.popleft()
            release(handle)
