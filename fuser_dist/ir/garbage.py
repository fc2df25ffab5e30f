"""Keeps Python's cycle collector from walking a large program again and again while it is built."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_YOUNG_OBJECTS = 20_000  # at Python's 700, collecting takes a quarter of the planning time
_LARGE_PROGRAM = 10_000
_adjusting = threading.Lock()


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """Of threads that plan at once, the first sets the threshold and restores it."""
    if not _adjusting.acquire(blocking=False):
        yield
        return
    young, *older = gc.get_threshold()
    try:
        gc.set_threshold(young and max(young, _YOUNG_OBJECTS), *older)
        yield
    finally:
        gc.set_threshold(young, *older)
        _adjusting.release()


def drop_dead_programs(nodes: int) -> None:
    """Nodes and their tensors refer to each other, so only a full collection frees an old program.

    That takes a while, and is worth it where programs have that many `nodes`.
    """
    if nodes >= _LARGE_PROGRAM:
        gc.collect()
