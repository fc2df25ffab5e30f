"""How a launched process joins its job, and how it leaves without making the others wait."""

import atexit
import os
import sys
import threading
import traceback
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn

from fuser_dist.collectives.communicator import EXITING, Communicator, leave_parents_job, set_world
from fuser_dist.collectives.cuda_context import current_gpu, forget_context_of_mpi
from fuser_dist.collectives.launcher import (
    claim_rank,
    exit_process,
    foreign_launcher,
    is_torchrun,
    launched_size,
    load_mpi,
    start_mpi,
)
from fuser_dist.collectives.mpi import MpiNetwork
from fuser_dist.collectives.processes import ProcessNetwork
from fuser_dist.errors import BackendError, RankError

if TYPE_CHECKING:
    from fuser_dist.collectives.torchrun import TorchrunNetwork


def join_job() -> None:
    """Runs on import, so that a rank that fails, exits or sticks before its first call is named.

    If the launcher cannot be joined, `world()` raises.
    """
    os.register_at_fork(after_in_child=leave_parents_job)
    if error := foreign_launcher():
        set_world(error)
        claim_rank()
        return
    if launched_size() == 1:
        return
    try:
        network = _join_torchrun() if is_torchrun() else _join_mpi()
    except BackendError as error:
        set_world(error)
        return
    communicator = Communicator(network)
    set_world(communicator)
    _Departure(communicator, network)


def _join_mpi() -> MpiNetwork:
    gpu, was_running = current_gpu(), load_mpi().Is_initialized()
    network = MpiNetwork(start_mpi())
    forget_context_of_mpi(network, gpu, was_running)
    return network


def _join_torchrun() -> "TorchrunNetwork":
    claim_rank()
    try:
        from fuser_dist.collectives.torchrun import TorchrunNetwork
    except ImportError as error:
        raise BackendError(f"a job of torchrun needs PyTorch: {error}") from None
    return TorchrunNetwork()


class _Departure:
    """The hooks by which a rank leaves its job: with all others, or by ending it."""

    def __init__(self, world: Communicator, network: ProcessNetwork) -> None:
        self.world, self.network, self.pid, self.left = world, network, os.getpid(), False
        self.previous_hook, sys.excepthook = sys.excepthook, self.fail
        atexit.register(self.leave)
        network.before_finalize(self.leave)
        os._exit = self.exit_at_once

    def exit_at_once(self, status: int) -> NoReturn:
        """`os._exit` runs no hook, and MPICH may then report the killed job as a success."""
        if not self.left and os.getpid() == self.pid:
            if status or threading.current_thread() is not threading.main_thread():
                self.network.job.fail(f"rank {self.world.rank} called os._exit({status})")
            self.leave()
            self.network.finalize()
        exit_process(status)

    def fail(self, kind: type[BaseException], error: BaseException, trace: Any) -> None:
        is_rank = os.getpid() == self.pid
        if not is_rank or self.previous_hook is not sys.__excepthook__:
            self.previous_hook(kind, error, trace)
        if is_rank:
            text = "".join(traceback.format_exception(error))
            status = 130 if isinstance(error, KeyboardInterrupt) else 1
            self.network.job.fail(f"rank {self.world.rank} failed:\n{text}", status)

    def leave(self) -> None:
        """Each call that others still make disagrees with this one, which tells them why."""
        if self.left or os.getpid() != self.pid:
            return
        self.left = True
        try:
            for stream in (sys.stdout, sys.stderr):
                with suppress(OSError, ValueError):
                    stream.flush()
            with self.world.waiting("its device to finish"):
                for finish in self.world.before_exit:
                    finish()
            while True:
                with suppress(RankError):
                    self.world.agree(EXITING)()
                    break
            self.network.watchdog.stop()
        except BaseException as error:
            self.fail(type(error), error, error.__traceback__)
