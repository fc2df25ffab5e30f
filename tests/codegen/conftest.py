import pytest

from tests.emulation import emulate
from tests.support import BACKEND


@pytest.fixture(autouse=True)
def generated_source_runs(monkeypatch):
    """These tests run generated CUDA: on the GPU if there is one, else on the host."""
    if BACKEND == "cpu":
        emulate(monkeypatch)
