"""Several ranks, or one rank of many, in one process; and checks of custom ops."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from fuser_dist.collectives.communicator import Communicator, joined
from fuser_dist.collectives.network import Solitary
from fuser_dist.collectives.threads import Mailboxes, ThreadNetwork
from fuser_dist.errors import RankError
from fuser_dist.frontend.checking import check_gradient, check_rule
from fuser_dist.ops.arguments import as_int

__all__ = ["as_rank", "check_gradient", "check_rule", "run_ranks"]

MOST_THREADS = 1024

T = TypeVar("T")


def run_ranks(n: int, fn: Callable[[], T]) -> list[T]:
    """Calls `fn()` on `n` ranks as threads. The first error of any rank is raised here."""
    if not 1 <= as_int(n, "run_ranks: n") <= MOST_THREADS:
        raise RankError(f"run_ranks: n must be 1 or more and at most {MOST_THREADS}, got {n}")
    if not callable(fn):
        raise RankError(f"run_ranks: fn must be a function, got {fn!r}")
    mailboxes = Mailboxes(int(n))
    results: list[Any] = [None] * n
    errors: list[BaseException] = []

    def run(rank: int) -> None:
        try:
            with joined(ThreadNetwork(mailboxes, rank)):
                results[rank] = fn()
        except BaseException as error:
            error.add_note(f"on rank {rank}")
            errors.append(error)
        finally:
            mailboxes.end(rank)

    threads = [threading.Thread(target=run, args=(rank,), daemon=True) for rank in range(n)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
    return results


def as_rank(rank: int, size: int) -> AbstractContextManager[Communicator]:
    """Within the block this process is one rank of `size`, and collectives are left out.

    The plans are the real ones, so they can be timed; their results mean nothing.
    """
    rank, size = as_int(rank, "as_rank: rank"), as_int(size, "as_rank: size")
    if not 0 <= rank < size:
        raise RankError(f"rank {rank} is not one of {size} ranks")
    return joined(Solitary(rank, size))
