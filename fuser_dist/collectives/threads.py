"""Ranks as threads of one process."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

from fuser_dist.collectives.network import Message, timeout_seconds
from fuser_dist.errors import RankError


class Mailboxes:
    """What the threads of one job share."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._lock = threading.Lock()
        self._arrivals = [threading.Condition(self._lock) for _ in range(size)]
        self._queues: dict[tuple[str, int, int], deque[Any]] = defaultdict(deque)
        self._ended: set[int] = set()

    def put(self, channel: str, sender: int, receiver: int, value: Any) -> None:
        with self._lock:
            self._queues[channel, sender, receiver].append(value)
            self._arrivals[receiver].notify()

    def take(self, channel: str, sender: int, receiver: int) -> Any:
        with self._lock:
            queue, seconds = self._queues[channel, sender, receiver], timeout_seconds()
            self._arrivals[receiver].wait_for(lambda: queue or sender in self._ended, seconds)
            if queue:
                return queue.popleft()
            why = "has ended" if sender in self._ended else f"did not arrive within {seconds:g} s"
            raise RankError(f"rank {receiver} waits for rank {sender}, which {why}")

    def end(self, rank: int) -> None:
        with self._lock:
            self._ended.add(rank)
            for arrival in self._arrivals:
                arrival.notify()


class ThreadNetwork:
    has_processes = False

    def __init__(self, mailboxes: Mailboxes, rank: int) -> None:
        self._mail = mailboxes
        self.rank = self.local_rank = rank
        self.size = self.local_size = mailboxes.size

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> Callable[[], None]:
        for peer, data in sends:
            self._mail.put("data", self.rank, peer, data.copy())

        def wait() -> None:
            for peer, data in receives:
                data[:] = self._mail.take("data", peer, self.rank)

        return wait

    def _share(self, channel: str, value: Any) -> Callable[[], list[Any]]:
        for peer in range(self.size):
            self._mail.put(channel, self.rank, peer, value)
        return lambda: [self._mail.take(channel, peer, self.rank) for peer in range(self.size)]

    def maximum(self, values: Sequence[int], call: str) -> Callable[[], Sequence[int]]:
        wait = self._share("maximum", values)
        return lambda: [max(column) for column in zip(*wait(), strict=True)]

    def allgather(self, value: Any) -> list[Any]:
        return self._share("object", value)()
