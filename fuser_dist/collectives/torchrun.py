"""Ranks as processes under `torchrun`: they meet in its store, and talk through PyTorch's gloo."""

import os
import pickle
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from fuser_dist.collectives.launcher import Job
from fuser_dist.collectives.network import Message
from fuser_dist.collectives.processes import ProcessNetwork
from fuser_dist.collectives.watchdog import ARRIVAL
from fuser_dist.errors import BackendError

_NEVER = timedelta(days=3650)  # the watchdog ends a wait, and says why
_TAGS = 1 << 30
_GRACE_SECONDS = 3  # in which torchrun ends the job by itself once a rank is gone


class TorchrunNetwork(ProcessNetwork):
    def __init__(self) -> None:
        try:
            rank, size = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE"))
        except ValueError as error:
            raise BackendError(f"torchrun's variables must be numbers: {error}") from None
        # There is nothing to abort: torchrun ends the other ranks when one exits with an error.
        super().__init__(rank, size, Job(rank, lambda status: None))
        if os.environ.get("LOCAL_WORLD_SIZE") == str(size):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        try:
            with self.watchdog.waiting(ARRIVAL):
                store, _, _ = next(dist.rendezvous("env://", timeout=_NEVER))
                attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
                self._store = dist.PrefixStore(f"fuser_dist/{attempt}", store)
                self.watchdog.connect(_StorePost(self._store.clone(), rank))
                self._gloo = dist.ProcessGroupGloo(self._store, rank, size, _NEVER)
        except (RuntimeError, ValueError) as error:
            self.watchdog.stop()
            raise BackendError(f"rank {rank} cannot join the ranks of torchrun: {error}") from None
        hosts = self.allgather(socket.gethostname())
        self.local_rank, self.local_size = hosts[:rank].count(hosts[rank]), hosts.count(hosts[rank])

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> Callable[[], None]:
        tag = self.watchdog.calls % _TAGS  # what a broken-off call sent never serves a later one
        try:
            works = [
                post([torch.from_numpy(data if data.flags.writeable else data.copy())], peer, tag)
                for post, messages in ((self._gloo.recv, receives), (self._gloo.send, sends))
                for peer, data in messages
                if len(data)
            ]
        except RuntimeError as error:
            self._lost(error)
        return self._waiter(works, "a transfer")

    def maximum(self, values: Sequence[int], call: str) -> Callable[[], Sequence[int]]:
        self.watchdog.begin(call)
        return self._maximum(values)

    def _maximum(self, values: Sequence[int]) -> Callable[[], Sequence[int]]:
        buffer = torch.tensor(values, dtype=torch.int64, device="cpu")
        wait = self._waiter([self._gloo.allreduce([buffer], dist.ReduceOp.MAX)], ARRIVAL)
        return lambda: wait() or buffer.tolist()

    def allgather(self, value: Any) -> list[Any]:
        data = pickle.dumps(value)
        (longest,) = self._maximum([len(data)])()
        mine = torch.frombuffer(bytearray(data.ljust(longest)), dtype=torch.uint8)
        everyone = [torch.empty_like(mine) for _ in range(self.size)]
        self._waiter([self._gloo.allgather([everyone], [mine])], ARRIVAL)()
        return [pickle.loads(part.numpy().tobytes()) for part in everyone]

    def _complete(self, requests: list[Any], what: str) -> None:
        if what is ARRIVAL:  # gloo cannot be asked whether a send or a receive is done
            self._poll(lambda: all(work.is_completed() for work in requests), what)
        try:
            with self.watchdog.waiting(what):
                while requests:  # a second wait for the same work would never end
                    requests.pop(0).wait()
        except RuntimeError as error:
            self._lost(error)

    def _lost(self, error: RuntimeError) -> NoReturn:
        time.sleep(_GRACE_SECONDS)
        self.job.fail(f"rank {self.rank} lost another rank in {self.watchdog.call}: {error}")


class _StorePost:
    """The watchdogs' messages. The store carries them even if a rank has never arrived."""

    def __init__(self, store: Any, rank: int) -> None:
        self._store, self._rank, self._taken = store, rank, Counter[int]()

    def send(self, value: Any, rank: int, tag: int) -> None:
        with suppress(RuntimeError):  # a store that is gone only leaves the roll call unanswered
            number = self._store.add(f"post/{rank}/{tag}", 1)
            self._store.set(f"post/{rank}/{tag}/{number}", pickle.dumps(value))

    def received(self, tag: int) -> Iterator[Any]:
        with suppress(RuntimeError):
            while self._store.check([key := f"post/{self._rank}/{tag}/{self._taken[tag] + 1}"]):
                self._taken[tag] += 1
                yield pickle.loads(self._store.get(key))
