import pytest

from fuser_dist.runtime.cpu import CpuBackend
from tests.support import BACKEND


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and BACKEND != "cuda":
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True, scope="session")
def poisoned_memory():
    """New memory holds NaN, so that padding or an unwritten result cannot pass for a number."""
    allocate = CpuBackend.allocate

    def poisoned(self, nbytes):
        memory, base = allocate(self, nbytes)
        memory.fill(0xFF)
        return memory, base

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CpuBackend, "allocate", poisoned)
        yield
