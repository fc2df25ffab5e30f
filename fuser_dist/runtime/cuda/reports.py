"""`Reports`: the bad indices and values that kernels note for the host."""

import ctypes
from typing import Any

import cupy

from fuser_dist.errors import FuserError, ShapeError
from fuser_dist.ir.digest import digest
from fuser_dist.ir.dtypes import INT64
from fuser_dist.ir.nodes import Node
from fuser_dist.plan.transfer import Transfer
from fuser_dist.runtime.cuda.transports import Span

_BYTES = 16  # a check's number, which is never 0, and the value that failed it


class Reports:
    """Kernels write straight into host memory, where a report stays until it is taken.

    On several ranks, a plan with checks ends by gathering the reports of all. So a rank that has
    waited for its GPU knows of every fault behind its results, without asking the others.
    """

    def __init__(self, ranks: int) -> None:
        self._pinned = cupy.cuda.alloc_pinned_memory(_BYTES * (1 + ranks))
        self.words = (ctypes.c_int64 * (2 + 2 * ranks)).from_address(self._pinned.ptr)
        self._clear()
        self._checks: dict[int, tuple[Any, str]] = {}
        self.are_due = False  # whether a kernel that checks may still be running
        self.sharing = Transfer("allgather", ((ranks, 2),), INT64, tuple(range(ranks)))
        self.own: Span = self._pinned.ptr, _BYTES
        self.of_all: Span = self._pinned.ptr + _BYTES, _BYTES * ranks

    def argument(self, node: Node) -> list[int]:
        """What a kernel needs to report on `node`. Its number is the same on every rank."""
        number = digest(repr(node.op) + node.line) | 1
        self._checks[number] = node.op, node.line
        return [self._pinned.ptr, number]

    def has_any(self) -> bool:
        return any(self.words[::2])

    def take(self) -> FuserError | None:
        """The first fault. The GPU must have done all its work."""
        pairs = zip(self.words[::2], self.words[1::2], strict=True)
        number, value = next((pair for pair in pairs if pair[0]), (0, 0))
        self.are_due = False
        if not number:
            return None
        self._clear()
        if number not in self._checks:  # that rank runs the program from another path
            return ShapeError(f"another rank found the index or value {value} out of range")
        op, line = self._checks[number]
        error: FuserError = op.error(value, line)
        return error

    def _clear(self) -> None:
        ctypes.memset(self.words, 0, ctypes.sizeof(self.words))
