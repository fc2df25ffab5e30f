"""Which runs of a plan replay a CUDA graph."""

from collections.abc import Hashable
from typing import Any

DIRECT, CAPTURE = 0, -1
_MOST_GRAPHS = 16
_MOST_SEEN = 64
_REPLAYS_PER_CAPTURE = 8  # past the first few, a capture must have paid for itself


class Graphs:
    """A graph fixes addresses, so a run is captured when its addresses come a second time.

    `choice` is DIRECT, CAPTURE, or the number of a graph. NCCL needs all ranks to choose alike.
    """

    def __init__(self) -> None:
        self._graphs: dict[Hashable, tuple[int, Any]] = {}
        self._seen: dict[Hashable, None] = {}
        self._captures = self._replays = 0

    def choice(self, key: Hashable) -> int:
        if key in self._graphs:
            return self._graphs[key][0]
        affordable = (self._captures - _MOST_GRAPHS) * _REPLAYS_PER_CAPTURE < self._replays
        return CAPTURE if affordable and key in self._seen else DIRECT

    def ran_directly(self, key: Hashable) -> None:
        """If the key has a graph, another rank had none to match it, so all must capture anew."""
        self._graphs.pop(key, None)
        self._seen[key] = None
        if len(self._seen) > _MOST_SEEN:
            del self._seen[next(iter(self._seen))]

    def add(self, key: Hashable, graph: Any) -> None:
        self._captures += 1
        self._graphs[key] = self._captures, graph
        if len(self._graphs) > _MOST_GRAPHS:
            del self._graphs[next(iter(self._graphs))]

    def replay(self, key: Hashable, stream: Any) -> None:
        self._replays += 1
        self._graphs[key][1].launch(stream)
