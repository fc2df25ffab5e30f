"""Orders the streams on which one array is used.

An array's `stream` is the one on which its memory was taken from the pool and written, for as long
as no other uses it. A call on that stream costs nothing more. After that it is a `Uses`.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import cupy

from fuser_dist.runtime.backend import Lent

current_stream = cupy.cuda.get_current_stream
_MOST_BUSY = 64


def is_capturing(stream: Any) -> bool:
    return bool(stream.ptr and stream.is_capturing())


class Uses:
    """`home` is the stream to which the pool gives the memory back, at once when it is dropped."""

    __slots__ = ("home", "readers", "writer")

    def __init__(self, home: int, writer: Any) -> None:
        self.home, self.writer = home, writer
        self.readers = {writer.ptr: writer}  # the streams that have waited for the last write


class Streams:
    def __init__(self) -> None:
        self.last: Any = None  # of the latest call
        self.held: deque[tuple[Any, list[Any]]] = deque()  # memory, until its event has passed
        self._busy: dict[int, Any] = {}  # the streams of the calls that nobody has waited for

    def foreign(self) -> Any:
        """The `stream` of another library's array, which was most likely made on the default."""
        now = current_stream()
        return Uses(0, now) if now.ptr else now

    def claim(self, read: Iterable[Lent], written: Iterable[Lent] = ()) -> list[Any]:
        """Makes the current stream wait for the others' work on this memory.

        Gives the owners that must be passed to `hold` once the new work is launched.
        """
        now, owners, earlier = current_stream(), list[Any](), {}
        if is_capturing(now):  # a graph can wait for nothing outside it; its replays are the user's
            return owners
        for writes, own in ((False, read), (True, written)):
            for memory in own:
                uses = memory.stream
                if type(uses) is not Uses:
                    if uses is None or uses.ptr == now.ptr:
                        continue
                    uses = memory.stream = Uses(uses.ptr, uses)
                if writes:
                    earlier.update(uses.readers)
                    uses.writer, uses.readers = now, {}
                elif now.ptr not in uses.readers:
                    earlier[uses.writer.ptr] = uses.writer
                uses.readers[now.ptr] = now
                if uses.home != now.ptr:
                    owners.append(memory.owner)
        for stream in earlier.values():
            if stream.ptr != now.ptr and not is_capturing(stream):
                now.wait_event(stream.record())
        return owners

    def hold(self, owners: Sequence[Any]) -> None:
        """Keeps this memory from the pool until the current stream has done its work so far."""
        self.held.append((current_stream().record(), list(owners)))

    def release(self) -> None:
        while self.held and self.held[0][0].done:
            self.held.popleft()

    def note(self, stream: Any) -> None:
        """A call runs on `stream`."""
        if len(self._busy) >= _MOST_BUSY:
            self._busy = {at: s for at, s in self._busy.items() if is_capturing(s) or not s.done}
        self.last = self._busy[stream.ptr] = stream

    def wait_for_all(self) -> None:
        """Not for the whole device: that would break a capture on another thread."""
        busy, self._busy, self.last = self._busy, {}, None
        for stream in busy.values():
            if not is_capturing(stream):
                stream.synchronize()
