import pytest

from fuser_dist.report.plan import Plan
from fuser_dist.runtime.cpu import CpuBackend
from tests.hazards import hazards
from tests.support import BACKEND


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and BACKEND != "cuda":
        pytest.skip("needs a GPU")


@pytest.fixture
def on_the_host(monkeypatch):
    monkeypatch.setenv("FUSER_DIST_BACKEND", "cpu")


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


@pytest.fixture(autouse=True, scope="session")
def ordered_plans():
    """Every plan that any test makes must order the conflicting accesses of its streams."""
    init = Plan.__init__

    def checked(self, *args, **kwargs):
        init(self, *args, **kwargs)
        assert not hazards(self.steps), self

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Plan, "__init__", checked)
        patch.delenv("FUSER_DIST_TARGET", raising=False)
        yield
