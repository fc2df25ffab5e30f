"""`world()`: this rank's place in the job, and the check that all ranks do the same thing."""

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

from fuser_dist.collectives.network import Network, Severed, Solitary
from fuser_dist.collectives.processes import ProcessNetwork
from fuser_dist.collectives.watchdog import EXIT
from fuser_dist.errors import BackendError, FuserError, RankError, ShapeError, user_line
from fuser_dist.ir.digest import digest
from fuser_dist.mesh.device_mesh import DeviceMesh

CALL = "the call"


class Intent:
    """What a rank is about to do, as named facts that must be equal on all ranks."""

    def __init__(self, facts: Mapping[str, str]) -> None:
        self.facts, self.call = facts, facts.get(CALL, "a call")
        self.digest = digest(repr(list(facts.items())))


_BARRIER, _ALLGATHER, EXITING = (Intent({CALL: call}) for call in ("barrier", "allgather", EXIT))


def _agreed() -> bool:
    return True


class Communicator:
    def __init__(self, network: Network) -> None:
        self.network = network
        self.rank, self.size = network.rank, network.size
        self.local_rank, self.local_size = network.local_rank, network.local_size
        # With `alone`, this process stands in for one rank, and collectives are left out.
        self.alone = isinstance(network, Solitary)
        self.sessions: dict[str, Any] = {}  # what higher layers keep for this rank, by backend
        self.before_exit: list[Callable[[], None]] = []  # finish work that others may depend on
        self.solo: Communicator | None = None
        self.watchdog = network.watchdog if isinstance(network, ProcessNetwork) else None

    def agree(
        self,
        intent: Intent,
        token: int = 0,
        has_fault: bool = False,
        take_fault: Callable[[], FuserError | None] = lambda: None,
    ) -> Callable[[], bool]:
        """Starts to compare intents. The result waits, raises if they differ, and says whether
        all ranks also gave the same `token`.

        If any rank `has_fault` from an earlier call, all raise what `take_fault` gives on one.
        """
        if self.alone:
            if has_fault:
                self.raise_any(take_fault())
            return _agreed
        values = intent.digest, -intent.digest, token, -token, int(has_fault)
        wait = self.network.maximum(values, intent.call)

        def verdict() -> bool:
            highest, lowest, high_token, low_token, any_fault = wait()
            if highest != -lowest:
                raise _disagreement(self.network.allgather((intent.facts, user_line())))
            if any_fault:
                self.raise_any(take_fault())
            return high_token == -low_token

        return verdict

    def raise_any(self, own: FuserError | None) -> None:
        """All ranks call it in the same call. If any has an error, all raise, and stay in step."""
        told = self.network.allgather(own and (type(own), own.message, own.line))
        if own:
            raise own
        for rank, fault in enumerate(told):
            if fault:
                kind, message, line = fault
                error: FuserError = kind(message, line)
                error.add_note(f"rank {rank} met this fault")
                raise error

    def barrier(self) -> None:
        self.agree(_BARRIER)()

    def allgather(self, value: Any) -> list[Any]:
        """Every rank's small Python object, in rank order."""
        self.agree(_ALLGATHER)()
        return self.network.allgather(value)

    def waiting(self, what: str) -> AbstractContextManager[None]:
        """The block waits for `what`, which depends on other ranks: past the timeout the job ends.

        Native code in the block must release the interpreter's lock.
        """
        return self.watchdog.waiting(what) if self.watchdog else nullcontext()

    def watch(self, poll: Callable[[], None]) -> None:
        """Another thread calls `poll` ten times a second. If it raises, the job ends."""
        if self.watchdog:
            self.watchdog.polls.append(poll)

    def before_failing(self, prepare: Callable[[], None]) -> None:
        """Whichever thread ends the job for a fault first calls `prepare`, which must not wait."""
        if isinstance(self.network, ProcessNetwork):
            self.network.job.before_end.append(prepare)

    def abandon_call(self, error: BaseException) -> None:
        """Notes that `error` broke off a call, in which the other ranks may still need this one."""
        # A disagreement comes before all transfers, and a bad index is raised after them.
        if self.watchdog and not isinstance(error, RankError | ShapeError):
            self.watchdog.failed = self.watchdog.calls, "".join(traceback.format_exception(error))

    def __repr__(self) -> str:
        return f"<rank {self.rank} of {self.size}>"


def _disagreement(told: Sequence[tuple[Mapping[str, str], str]]) -> RankError:
    """From each rank's facts and source line."""
    facts, lines = zip(*told, strict=True)
    gone = [rank for rank, own in enumerate(facts) if own == EXITING.facts]
    if gone:
        other = min(set(range(len(facts))) - set(gone))
        return RankError(
            f"rank {gone[0]} has exited, but rank {other} needs it for {facts[other].get(CALL)}"
        )
    for name in dict.fromkeys(name for own in facts for name in own):
        values = [own.get(name, "none") for own in facts]
        for rank, value in enumerate(values):
            if value != values[0]:
                at = [f" (at {lines[r]})" if lines[0] != lines[rank] else "" for r in (0, rank)]
                return RankError(
                    f"ranks disagree on {name}: "
                    f"rank 0 has {values[0]}{at[0]}, rank {rank} has {value}{at[1]}"
                )
    return RankError("ranks disagree on the order of their arguments")


_current: ContextVar[Communicator | None] = ContextVar("world", default=None)
_of_process: Communicator | BackendError = Communicator(Solitary())
_inherited: list[object] = []


def world() -> Communicator:
    """The communicator of this job. Without a launcher it has one rank."""
    found = _current.get() or _of_process
    if isinstance(found, BackendError):
        raise BackendError(found.message) from found.__cause__
    return found


def set_world(outcome: Communicator | BackendError) -> None:
    """Gives this process its communicator, or the reason why it has none."""
    global _of_process
    _of_process = outcome


def leave_parents_job() -> None:
    """A forked child is a job of one rank: the parent's MPI and GPU are not its own to use."""
    for old in (_current.get(), _of_process):
        _inherited.append(old)  # freeing what it holds would call those libraries
        if isinstance(old, Communicator) and not old.alone:
            _inherited.append(old.network)
            old.network, old.watchdog = Severed(old.rank, old.size), None
    _current.set(None)
    set_world(Communicator(Solitary()))


def joined(network: Network) -> AbstractContextManager[Communicator]:
    """Makes `world()` a rank of `network` within the block."""
    return _as_world(Communicator(network))


def by_itself() -> AbstractContextManager[Communicator]:
    """Within the block this rank is a job of its own, on the same device."""
    outer = world()
    if outer.size > 1 and outer.solo is None:
        outer.solo = Communicator(Solitary())
        outer.solo.local_rank, outer.solo.local_size = outer.local_rank, outer.local_size
    return _as_world(outer.solo or outer)


@contextmanager
def _as_world(communicator: Communicator) -> Iterator[Communicator]:
    token = _current.set(communicator)
    try:
        yield communicator
    finally:
        _current.reset(token)


DeviceMesh.current_rank = lambda: world().rank
