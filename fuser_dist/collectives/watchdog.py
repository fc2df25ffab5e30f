"""The thread that ends a wait which lasts too long, and says who is missing.

Ranks send it nothing while all goes well. When a wait runs out, the watchdog calls the roll: each
rank's watchdog answers with what its main thread is doing, and a frozen rank does not answer.
"""

import itertools
import math
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from fuser_dist.collectives.launcher import Job
from fuser_dist.collectives.network import timeout_seconds
from fuser_dist.errors import user_line

ARRIVAL = "the other ranks"  # what a rank waits for before a call
EXIT = "exit"  # the last call of every rank
_TICK = 0.1
_ANSWER_SECONDS = 1.5
_QUESTION, _ANSWER = 0, 1
_STACK_FRAMES = 6


class Status(NamedTuple):
    calls: int
    call: str
    waits_for: str | None
    line: str
    stack: str


class Post(Protocol):
    """Carries small objects between the ranks' watchdogs. Neither method waits."""

    def send(self, value: Any, rank: int, tag: int) -> None: ...

    def received(self, tag: int) -> Iterator[Any]: ...


class Watchdog:
    def __init__(self, rank: int, size: int, job: Job) -> None:
        self._rank, self._size, self._job, self._seconds = rank, size, job, timeout_seconds()
        self._post: Post | None = None
        self._lower_rank_asked = -math.inf
        self._stop = threading.Event()
        self.polls: list[Callable[[], None]] = []
        # The rank's own thread writes these.
        self.calls, self.call = 0, "start-up"
        self.wait: tuple[str, float, int] | None = None  # for what, since when, in which thread
        self.failed: tuple[int, str] | None = None  # a call left in the middle, and the traceback
        self._thread = threading.Thread(target=self._run, name="fuser_dist watchdog", daemon=True)
        self._thread.start()

    def connect(self, post: Post) -> None:
        """Until then, waits still end, but without a roll call."""
        self._post = post

    def begin(self, call: str) -> None:
        self.calls, self.call = self.calls + 1, call

    @contextmanager
    def waiting(self, what: str) -> Iterator[None]:
        outer, self.wait = self.wait, (what, time.monotonic(), threading.get_ident())
        try:
            yield
        finally:
            self.wait = outer

    def stop(self) -> None:
        self._stop.set()
        self._thread.join()

    def _run(self) -> None:
        # Higher ranks are later, so that a large job does not call the roll on all ranks at once.
        stagger, reported, next_check = 0.25 * math.log2(self._rank + 1), None, 0.0
        try:
            while not self._stop.wait(_TICK):
                for poll in self.polls:
                    poll()
                self._answer()
                wait = self.wait
                if wait is None or wait is reported:
                    continue
                waited = time.monotonic() - wait[1]
                if waited > self._seconds + stagger:
                    reported = wait if self._time_out(wait) else None
                elif self.failed and waited > _ANSWER_SECONDS and time.monotonic() > next_check:
                    self._check_failed_call(*self.failed)
                    next_check = time.monotonic() + 3 * _ANSWER_SECONDS
        except Exception as error:
            cause, where = getattr(error, "message", error), self._status().line
            self._job.fail(
                f"rank {self._rank} failed after it began {self.call}, at {where}: {cause}"
            )

    def _time_out(self, wait: object) -> bool:
        """Ends the job, unless nobody needs the missing ranks. Says whether all has been said."""
        statuses = {} if self._is_second() else self._roll_call()
        if self.wait is not wait or self._is_second():
            return self.call == EXIT
        headline = f"rank {self._rank} has waited {self._seconds:g} s (FUSER_DIST_TIMEOUT)"
        report = _report(self._rank, self._size if self._post else 0, statuses)
        if (self.call, statuses[self._rank].waits_for) != (EXIT, ARRIVAL):
            self._job.end(f"{headline}{report}")
        self._job.say(f"{headline} to exit, and waits on{report}")
        return True

    def _is_second(self) -> bool:
        return time.monotonic() < self._lower_rank_asked + 2 * _ANSWER_SECONDS

    def _check_failed_call(self, call: int, error: str) -> None:
        """The program caught an error in mid-call and went on: ranks still in it never get out."""
        stranded = [
            rank
            for rank, status in self._roll_call().items()
            if status.calls == call and status.waits_for not in (None, ARRIVAL)
        ]
        if stranded:
            self._job.end(
                f"rank {self._rank} left a call in which it is needed by {_ranks(stranded)}:\n"
                + error
            )

    def _status(self) -> Status:
        wait = self.wait
        frame = sys._current_frames().get(wait[2] if wait else threading.main_thread().ident or 0)
        line = user_line(frame) if frame else "<unknown>"
        stack = "".join(traceback.format_stack(frame, _STACK_FRAMES)) if frame and not wait else ""
        return Status(self.calls, self.call, wait[0] if wait else None, line, stack)

    def _received(self, tag: int) -> Iterable[Any]:
        return self._post.received(tag) if self._post else ()

    def _send(self, value: Any, rank: int, tag: int) -> None:
        if self._post:
            self._post.send(value, rank, tag)

    def _answer(self) -> None:
        for asker, asked_at in self._received(_QUESTION):
            self._send((asked_at, self._rank, self._status()), asker, _ANSWER)
            if asker < self._rank:
                self._lower_rank_asked = time.monotonic()

    def _roll_call(self) -> dict[int, Status]:
        statuses, start = {self._rank: self._status()}, time.monotonic()
        others = set(range(self._size)) - {self._rank} if self._post else set()
        for rank in others:
            self._send((self._rank, start), rank, _QUESTION)
        while others - statuses.keys() and time.monotonic() < start + _ANSWER_SECONDS:
            time.sleep(0.01)
            self._answer()
            statuses |= {rank: s for at, rank, s in self._received(_ANSWER) if at == start}
        return statuses


def _report(me: int, asked: int, statuses: Mapping[int, Status]) -> str:
    """Ranks that do the same thing share a line."""
    missing, doing = [], dict[str, list[int]]()
    for rank in range(asked) or [me]:
        status = statuses.get(rank)
        if status is None:
            what = "no answer: stopped, cut off, or in native code that holds the interpreter"
        elif status.waits_for is None:
            what = f"busy at {status.line}, after {status.call}\n{status.stack.rstrip()}"
        elif status.call == EXIT and status.waits_for == ARRIVAL:
            what = "finished"
        else:
            what = f"waiting for {status.waits_for} in {status.call}, at {status.line}"
        doing.setdefault(what, []).append(rank)
        if status is None or status.waits_for is None or status.calls < statuses[me].calls:
            missing.append(rank)
    lines = [f"; missing: {_ranks(missing)}" if missing else ""]
    return "\n".join(lines + [f"{_ranks(ranks)}: {what}" for what, ranks in doing.items()])


def _ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 0, rank 2, rank 4 to rank 7"."""
    parts = []
    for _, pairs in itertools.groupby(enumerate(sorted(ranks)), lambda pair: pair[1] - pair[0]):
        run = [f"rank {rank}" for _, rank in pairs]
        parts += run if len(run) < 4 else [f"{run[0]} to {run[-1]}"]
    return ", ".join(parts)
