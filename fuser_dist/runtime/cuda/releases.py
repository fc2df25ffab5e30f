"""Frees what the driver, the libraries and the memory pool hold, at a safe time.

Freeing memory, a kernel or a handle may wait for the whole device, which spoils a graph that is
being captured. The garbage collector knows nothing of that, so it only takes note.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

import cupy

T = TypeVar("T")

capturing = threading.Lock()
captured_streams: set[int] = set()  # a user's graph may use their idle blocks for its own work
_due: deque[tuple[Callable[[Any], Any], Any]] = deque()


def owned(owner: object, handle: T, release: Callable[[T], Any]) -> T:
    """`handle`, which is released some time after `owner` is gone."""
    weakref.finalize(owner, _due.append, (release, handle))
    return handle


def release_unused(stream: Any) -> None:
    """Also the stream's idle blocks: as shapes grow, the pool would keep one of every size."""
    if stream.ptr and stream.is_capturing():
        return
    with capturing:
        if stream.ptr not in captured_streams:
            cupy.get_default_memory_pool().free_all_blocks(stream)
        while _due:
            release, handle = _due.popleft()
            release(handle)
