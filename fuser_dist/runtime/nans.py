"""`FUSER_DIST_CHECK`, and with `nan` the search for the step that makes the first NaN."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from fuser_dist.errors import BackendError, FuserError
from fuser_dist.ir.dtypes import FLOATS
from fuser_dist.ir.nodes import Node
from fuser_dist.plan.buffers import Place
from fuser_dist.plan.steps import Kernel, step_name
from fuser_dist.runtime.evaluation import evaluate


def check_setting() -> str:
    given = os.environ.get("FUSER_DIST_CHECK") or "0"
    if given not in ("0", "1", "nan"):
        raise BackendError(f"FUSER_DIST_CHECK must be 0 or 1, got {given!r}; nan traces NaNs")
    return given


class NanSearch:
    """Looks at the kernels of one run. `read` gives a copy, on the host, of what a place holds."""

    def __init__(self, rank: int, read: Callable[[Place], np.ndarray]) -> None:
        self._rank, self._read = rank, read
        self.found: FuserError | None = None

    @contextmanager
    def around(self, kernel: Kernel) -> Iterator[None]:
        # Before it runs, since it may overwrite them.
        operands = [] if self.found else list(map(self._read, kernel.reads))
        yield
        if self.found or not all(np.isfinite(x).all() for x in operands if x.dtype in FLOATS):
            return
        for i, place in enumerate(kernel.writes):
            if place.dtype in FLOATS and np.isnan(self._read(place)).any():
                node = _origin(kernel, operands, i)
                self.found = BackendError(
                    f"{node.op.name}, in a {step_name(kernel)} on rank {self._rank}, "
                    "turned finite operands into a NaN (FUSER_DIST_CHECK=nan)",
                    node.line,
                )
                return


def _origin(kernel: Kernel, operands: Sequence[np.ndarray], result: int) -> Node:
    """The op whose NaN reaches that result, found by running the kernel's ops with NumPy."""
    tensor = kernel.work.outputs[result]
    assert tensor.node is not None
    node = tensor.node
    if len(kernel.nodes) > 1:
        values = evaluate(kernel, operands)
        while sources := [t.node for t in node.inputs if t.node and np.isnan(values[t]).any()]:
            node = sources[0]
    return node
