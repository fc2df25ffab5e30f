"""The launcher's job: starting MPI in it, and ending all of it when this rank fails."""

import faulthandler
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from fuser_dist.collectives.network import timeout_seconds
from fuser_dist.errors import BackendError

# Lets Open MPI 4 and 5 launch as root, and more ranks than there are cores.
OPEN_MPI_LEEWAY = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}
_SIZE_VARIABLES = (
    "OMPI_COMM_WORLD_SIZE",
    "PMI_SIZE",
    "MV2_COMM_WORLD_SIZE",
    "SLURM_STEP_NUM_TASKS",
)
# Launchers that set one of these may not say how many ranks they started.
_RANK_VARIABLES = ("PMIX_RANK", "PMI_RANK", "PALS_RANKID", "ALPS_APP_PE")
# A rank's children inherit the launcher's variables, but are no ranks.
_RANK_PROCESS = "FUSER_DIST_RANK_PID"
_START_SECONDS = 5  # what MPI may need to start once all ranks are there
_ending = threading.Lock()
exit_process = os._exit  # as it is before a rank hooks it


def _is_child() -> bool:
    return os.environ.get(_RANK_PROCESS, str(os.getpid())) != str(os.getpid())


def claim_rank() -> None:
    """The processes that this one starts from now on are jobs of their own."""
    os.environ[_RANK_PROCESS] = str(os.getpid())


def foreign_launcher() -> BackendError | None:
    """Why we cannot join what started this process. Each would take itself for the only rank."""
    if _is_child():
        return None
    if is_torchrun():
        given = os.environ["WORLD_SIZE"]
        if given == "1" or (given.isdigit() and {"MASTER_ADDR", "MASTER_PORT"} <= {*os.environ}):
            return None
        return BackendError(
            f"RANK and WORLD_SIZE say that this process is one of {given}, as under torchrun, "
            "but MASTER_ADDR and MASTER_PORT do not say where they meet"
        )
    sign = next((name for name in _RANK_VARIABLES if name in os.environ), None)
    if sign and not any(name in os.environ for name in _SIZE_VARIABLES):
        return BackendError(
            f"{sign} says that a launcher started this process, but not how many others: use "
            "mpiexec or srun, or set PMI_SIZE to the number of ranks, which MPI must confirm"
        )
    return None


def launched_size() -> int:
    """How many ranks the launcher says that it started."""
    if _is_child():
        return 1
    if is_torchrun():
        return int(size) if (size := os.environ["WORLD_SIZE"]).isdigit() else 1
    return _mpi_size()


def _mpi_size() -> int:
    return next((int(os.environ[name]) for name in _SIZE_VARIABLES if name in os.environ), 1)


def is_torchrun() -> bool:
    """MPI's launcher may have started torchrun. Its ranks may also set these variables by hand."""
    has_variables = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    return has_variables and ("TORCHELASTIC_RUN_ID" in os.environ or _mpi_size() == 1)


def load_mpi() -> Any:
    """mpi4py's module, without starting MPI."""
    import mpi4py

    if "mpi4py.MPI" not in sys.modules:
        mpi4py.rc(initialize=False, finalize=True)
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise BackendError(
            "mpi4py cannot load an MPI library: install Open MPI, MPICH or the extra 'mpich', "
            "or put the library's path in MPI4PY_LIBMPI"
        ) from error
    return MPI


def start_mpi() -> Any:
    """mpi4py's module, once all ranks of the launcher have joined."""
    mpi, size, seconds = load_mpi(), launched_size(), timeout_seconds()
    vendor = mpi.get_vendor()[0]
    if not mpi.Is_initialized():
        # Under Open MPI's launcher, an MPICH without PMIx would end the process unasked.
        speaks_pmix = vendor == "Open MPI" or "pmix" in mpi.Get_library_version()
        if "OMPI_COMM_WORLD_SIZE" in os.environ and not speaks_pmix:
            raise mismatch(vendor, f"Open MPI's launcher started {size} ranks")
        _wait_for_every_rank_to_import_fuser_dist(mpi, seconds)
    if mpi.COMM_WORLD.size != size:
        raise mismatch(
            vendor, f"the launcher started {size} ranks, but MPI sees {mpi.COMM_WORLD.size}"
        )
    claim_rank()
    return mpi


def mismatch(vendor: str, symptom: str) -> BackendError:
    beside = os.path.join(sys.prefix, "bin", "mpiexec")
    which = f" ({beside})" if os.path.exists(beside) and "MPI4PY_LIBMPI" not in os.environ else ""
    return BackendError(
        f"{symptom}, and mpi4py uses {vendor}: launch with the mpiexec of {vendor}{which}, "
        "or put the path of the launcher's MPI library in MPI4PY_LIBMPI; under srun, set --mpi"
    )


def _wait_for_every_rank_to_import_fuser_dist(mpi: Any, seconds: float) -> None:
    """MPI starts without releasing the interpreter, so only faulthandler's timer can end it.

    All that this prints is a traceback, in which the name of this function is the message.
    """
    faulthandler.dump_traceback_later(seconds + _START_SECONDS, exit=True, file=2)
    try:
        mpi.Init_thread(mpi.THREAD_MULTIPLE)
    finally:
        faulthandler.cancel_dump_traceback_later()


class Job:
    """Ends all ranks, with one message."""

    def __init__(self, rank: int, abort: Callable[[int], None]) -> None:
        self._rank, self._abort = rank, abort
        self._stderr = os.dup(2)  # a test runner or a logger may redirect the stream later
        self.before_end: list[Callable[[], None]] = []

    def say(self, message: str) -> None:
        text = f"fuser_dist: {message.rstrip()}\n".encode(errors="replace")
        os.write(self._stderr, text)
        if not os.path.sameopenfile(self._stderr, 2):
            os.write(2, text)

    def fail(self, message: str, status: int = 1) -> NoReturn:
        """For a fault that all ranks may have met at once: rank 0 gets the time to speak first."""
        with suppress(KeyboardInterrupt):
            time.sleep(min(self._rank, 2) * 0.5)
        self.end(message, status)

    def end(self, message: str, status: int = 1) -> NoReturn:
        try:
            _ending.acquire()
            with suppress(OSError, ValueError):
                sys.stdout.flush()
            self.say(message)
            time.sleep(0.1)  # a launcher drops the output that it has not yet passed on
            for prepare in self.before_end:
                prepare()
            self._abort(status)
        finally:
            exit_process(status)
