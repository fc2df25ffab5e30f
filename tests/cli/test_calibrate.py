from dataclasses import asdict

import pytest

import fuser_dist as fuser
from fuser_dist.frontend import calibration
from fuser_dist.ir.target import Rates, current_rates
from fuser_dist.testing import run_ranks
from tests.support import mpiexec

pytestmark = pytest.mark.usefixtures("on_the_host")


def unmeasured(rates):
    same = {name for name, value in asdict(rates).items() if value == getattr(Rates(), name)}
    return same - {"peer", "forces_peer"}


def test_one_node_writes_a_target_that_planning_takes(tmp_path, monkeypatch):
    path = tmp_path / "my target.json"
    done = mpiexec(2, "-m", "fuser_dist", "calibrate", "--output", path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(f"FUSER_DIST_TARGET='{path}'") == 1
    monkeypatch.setenv("FUSER_DIST_TARGET", str(path))
    assert unmeasured(current_rates()) == {"network_bytes", "network_seconds", "transfer_share"}
    assert current_rates().node_ranks == 2


def calibrate_on_nodes(places):
    def run():
        world = fuser.world()
        world.local_rank, world.local_size = places[world.rank]
        return calibration.calibrate()

    return run_ranks(len(places), run)


def test_two_nodes_measure_the_network_and_agree(monkeypatch):
    monkeypatch.setattr(calibration, "_RUNS", 1)
    first, second = calibrate_on_nodes([(0, 1), (0, 1)])
    assert first == second
    assert unmeasured(first) == {"link_bytes", "link_seconds", "transfer_share"}


def test_nodes_of_different_sizes_are_refused():
    with pytest.raises(fuser.RankError, match="same number of consecutive ranks"):
        calibrate_on_nodes([(0, 2), (1, 2), (0, 1)])
