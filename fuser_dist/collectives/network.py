"""`Network`: the little that ranks need from what connects their hosts."""

import os
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from fuser_dist.errors import BackendError

Message = tuple[int, np.ndarray]  # the other rank, and dense bytes
_LONGEST_TIMEOUT = 1e9  # what timers take in the place of "inf"


class Network(Protocol):
    """Methods that return a function only start the work; the function waits for it."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    has_processes: bool  # whether each rank is a process, which NCCL needs

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> Callable[[], None]:
        """Messages between two ranks match in order. Exchanges are waited for in order."""

    def maximum(self, values: Sequence[int], call: str) -> Callable[[], Sequence[int]]:
        """The largest of each int64 value over all ranks. It opens each `call`."""

    def allgather(self, value: Any) -> list[Any]:
        """Every rank's small Python object."""


class Solitary:
    """One rank with nobody to talk to: a job of one, or a stand-in for one rank of a larger job."""

    local_rank, local_size, has_processes = 0, 1, False

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> Callable[[], None]:
        if sends or receives:
            raise BackendError(f"rank {self.rank} runs alone, so it cannot reach the other ranks")
        return lambda: None

    def maximum(self, values: Sequence[int], call: str) -> Callable[[], Sequence[int]]:
        return lambda: values

    def allgather(self, value: Any) -> list[Any]:
        return [value]


class Severed(Solitary):
    """What a forked child has in the place of its parent's network."""

    def maximum(self, values: Sequence[int], call: str) -> Callable[[], Sequence[int]]:
        raise BackendError(f"a forked child of rank {self.rank} cannot take part in {call}")


def timeout_seconds() -> float:
    """How long a rank waits for the others."""
    text = os.environ.get("FUSER_DIST_TIMEOUT") or "600"
    try:
        if float(text) > 0:
            return min(float(text), _LONGEST_TIMEOUT)
    except ValueError:
        pass
    raise BackendError(f"FUSER_DIST_TIMEOUT must be a positive number of seconds, got {text!r}")
