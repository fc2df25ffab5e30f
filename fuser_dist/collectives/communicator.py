"""`world()`: this rank's place in the job, and the check that all ranks do the same thing."""

import hashlib
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from fuser_dist.collectives.mpi import MpiNetwork, launched_size
from fuser_dist.collectives.network import Network, Solitary
from fuser_dist.errors import RankError
from fuser_dist.mesh.device_mesh import DeviceMesh


class Intent:
    """What a rank is about to do, as named facts that must be equal on all ranks."""

    def __init__(self, facts: Mapping[str, str]) -> None:
        self.facts = facts
        self.digest = digest(repr(list(facts.items())))


def digest(text: str) -> int:
    """56 bits that are the same in every process."""
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=7).digest())


_BARRIER = Intent({"the call": "barrier"})
_ALLGATHER = Intent({"the call": "allgather"})


class Communicator:
    def __init__(self, network: Network) -> None:
        self.network = network
        self.rank, self.size = network.rank, network.size
        self.local_rank, self.local_size = network.local_rank, network.local_size
        # With `alone`, this process stands in for one rank, and collectives are left out.
        self.alone = isinstance(network, Solitary)
        self.sessions: dict[str, Any] = {}  # what higher layers keep for this rank, by backend

    def agree(self, intent: Intent, token: int = 0) -> Callable[[], bool]:
        """Starts to compare intents. The result waits, raises if they differ, and says whether
        all ranks also gave the same `token`."""
        wait = self.network.maximum((intent.digest, -intent.digest, token, -token))

        def verdict() -> bool:
            highest, lowest, high_token, low_token = wait()
            if highest != -lowest:
                raise RankError(_disagreement(self.network.allgather(intent.facts)))
            return high_token == -low_token

        return verdict

    def barrier(self) -> None:
        self.agree(_BARRIER)()

    def allgather(self, value: Any) -> list[Any]:
        """Every rank's small Python object, in rank order."""
        self.agree(_ALLGATHER)()
        return self.network.allgather(value)

    def __repr__(self) -> str:
        return f"<rank {self.rank} of {self.size}>"


def _disagreement(facts: list[Mapping[str, str]]) -> str:
    for name in dict.fromkeys(name for own in facts for name in own):
        values = [own.get(name, "none") for own in facts]
        for rank, value in enumerate(values):
            if value != values[0]:
                return f"ranks disagree on {name}: rank 0 has {values[0]}, rank {rank} has {value}"
    return "ranks disagree on the order of their arguments"


_current: ContextVar[Communicator | None] = ContextVar("world", default=None)
_of_process: list[Communicator] = []
_joining = threading.Lock()


def world() -> Communicator:
    """The communicator of this job. Without a launcher it has one rank."""
    return _current.get() or (_of_process[0] if _of_process else _join())


def _join() -> Communicator:
    with _joining:
        if not _of_process:
            _of_process.append(Communicator(MpiNetwork() if launched_size() > 1 else Solitary()))
    return _of_process[0]


@contextmanager
def joined(network: Network) -> Iterator[Communicator]:
    """Makes `world()` a rank of `network` within the block."""
    token = _current.set(Communicator(network))
    try:
        yield world()
    finally:
        _current.reset(token)


DeviceMesh.current_rank = lambda: world().rank
