"""Memory for the calls that a user captures in a CUDA graph of their own.

Each replay writes to the calls' temporaries and results again, long after Python has dropped them.
So they come from a pool of that graph's own, which lasts until CUDA says that the graph is gone.
"""

import ctypes
from typing import Any

import cupy
from cuda.bindings import driver

from fuser_dist.runtime.cuda.driver import call

_libc = ctypes.CDLL(None)
_RELAXED = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
_NO_SYNC = int(driver.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
_MOVE = int(driver.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)
_captures: dict[int, "Capture"] = {}


class Capture:
    def __init__(self, graph: Any) -> None:
        self.kept: set[object] = set()  # the plans, whose kernels and constants the graph uses
        self._pool = cupy.cuda.MemoryPool()
        # CUDA calls back on a thread of its own, even at exit, so the callback must not be Python.
        self._gone = (ctypes.c_int64 * 8)()
        _libc.sem_init(self._gone, 0, 0)
        post = driver.CUhostFn(ctypes.cast(_libc.sem_post, ctypes.c_void_p).value)
        token = call("cuUserObjectCreate", ctypes.addressof(self._gone), post, 1, _NO_SYNC)
        call("cuGraphRetainUserObject", graph, token, 1, _MOVE)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._gone))  # for a graph that ends at exit

    def allocate(self, nbytes: int) -> Any:
        """PyTorch captures in a mode that forbids taking new memory, so this thread leaves it."""
        mode = call("cuThreadExchangeStreamCaptureMode", _RELAXED)
        try:
            return self._pool.malloc(nbytes)
        finally:
            call("cuThreadExchangeStreamCaptureMode", mode)

    def has_ended(self) -> bool:
        """True only once."""
        return bool(_libc.sem_trywait(self._gone) == 0)


def capture_on(stream: Any) -> Capture:
    _, _, number, graph, *_ = driver.cuStreamGetCaptureInfo(stream.ptr)
    if int(number) not in _captures:
        _captures[int(number)] = Capture(graph)
    return _captures[int(number)]


def drop_ended_captures() -> None:
    for number in [number for number, capture in list(_captures.items()) if capture.has_ended()]:
        del _captures[number]
