"""`pytest -p fuser_dist.pytest_plugin`, for tests under a launcher.

A rank whose test fails goes on to the next test, while the others wait for it in the last one. So
the first failure on any rank is shown at once and ends the job, and only rank 0 reports passes.
"""

import io
import sys

import pytest

from fuser_dist.collectives.communicator import CALL, Intent, world
from fuser_dist.collectives.launcher import launched_size
from fuser_dist.collectives.processes import ProcessNetwork
from fuser_dist.errors import BackendError


class _Ranks:
    def __init__(self, network: ProcessNetwork) -> None:
        self.network, self.stdout = network, sys.stdout
        if network.rank > 0:
            sys.stdout = io.StringIO()  # pytest's reporter is about to take hold of it

    def pytest_sessionstart(self) -> None:
        sys.stdout = self.stdout

    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if report.failed:
            output = "".join(f"\n--- {title}\n{text}" for title, text in report.sections)
            self.network.job.fail(
                f"rank {self.network.rank} failed in {report.nodeid}:\n"
                f"{report.longreprtext}{output}"
            )

    pytest_collectreport = pytest_runtest_logreport

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> None:
        if item.get_closest_marker("mpi"):
            world().agree(Intent({CALL: f"the test {item.nodeid}"}))()


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    if launched_size() == 1:
        return
    try:
        network = world().network
    except BackendError as error:
        raise pytest.UsageError(error.message) from None
    assert isinstance(network, ProcessNetwork)
    config.pluginmanager.register(_Ranks(network))
