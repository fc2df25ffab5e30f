import pytest

from fuser_dist.runtime import nvrtc
from tests.emulation import emulate
from tests.support import BACKEND


@pytest.fixture(autouse=True)
def generated_source_runs(monkeypatch):
    """These tests run generated CUDA: on the GPU if there is one, else on the host."""
    if BACKEND == "cpu":
        emulate(monkeypatch)
        yield
        return
    import cupy

    # Without the pool, compute-sanitizer knows where each array ends.
    pooled = cupy.cuda.get_allocator()
    cupy.cuda.set_allocator(None)
    yield
    cupy.cuda.set_allocator(pooled)


@pytest.fixture(autouse=True)
def waits_end(monkeypatch):
    """A tile kernel that would hang the GPU faults instead."""
    monkeypatch.setattr(nvrtc, "OPTIONS", (*nvrtc.OPTIONS, "-DMOST_POLLS=4000000"))
