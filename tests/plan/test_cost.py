import json
from dataclasses import asdict

import pytest

from fuser_dist.errors import FuserError
from fuser_dist.ir.target import Rates, choosing_peer, current_rates
from fuser_dist.plan.cost import link_seconds

RATES = Rates(link_bytes=100e9, link_seconds=1e-5, network_bytes=10e9, network_seconds=4e-5)


@pytest.mark.parametrize(
    ("routine", "ranks", "seconds"),
    [
        ("allgather", range(8), 1e-5 + 7e-3),
        ("allreduce", range(8, 16), 1e-5 + 14e-3),
        ("broadcast", range(2), 1e-5 + 8e-3),
        ("reduce_scatter", range(0, 32, 8), 8e-5 + 60e-3),  # one rank on each of four nodes
        ("allgather", range(16), 4e-5 + 0.75 / 80),  # eight ways out of each node
        ("alltoall", range(16), 4e-5 + 75e-3),
    ],
)
def test_links_within_and_between_nodes(routine, ranks, seconds):
    assert link_seconds(routine, ranks, 800_000_000, RATES) == pytest.approx(seconds)


def test_a_saved_target_replaces_the_default(tmp_path, monkeypatch):
    path = tmp_path / "target.json"
    RATES.save(path)
    monkeypatch.setenv("FUSER_DIST_TARGET", str(path))
    assert current_rates() == RATES
    path.write_text('{"version": 1, "link_bytes": 370e9, "node_ranks": 8.0}', "utf-8-sig")
    assert current_rates() == Rates(link_bytes=370e9)


RELEASED_TARGET = """{
  "version": 1,
  "half_flops": 700000000000000.0,
  "float_flops": 40000000000000.0,
  "attention_flops": 200000000000000.0,
  "memory_bytes": 2000000000000.0,
  "kernel_seconds": 4e-06,
  "node_ranks": 4,
  "link_bytes": 300000000000.0,
  "link_seconds": 2e-05,
  "network_bytes": 20000000000.0,
  "network_seconds": 5e-05,
  "transfer_share": 0.125
}
"""


def test_a_target_of_version_1_opens_whole_and_means_nccl(tmp_path, monkeypatch):
    (tmp_path / "target.json").write_text(RELEASED_TARGET)
    monkeypatch.setenv("FUSER_DIST_TARGET", str(tmp_path / "target.json"))
    stored = json.loads(RELEASED_TARGET)
    del stored["version"]
    assert asdict(current_rates()).items() >= (stored | {"peer": False}).items()


@pytest.mark.parametrize("verdict", [False, True])
def test_the_setting_overrides_the_verdict_on_peer_memory(tmp_path, monkeypatch, verdict):
    Rates(peer=verdict).save(tmp_path / "target.json")
    monkeypatch.setenv("FUSER_DIST_TARGET", str(tmp_path / "target.json"))
    for setting, wanted in [("", verdict), ("0", False), ("1", True)]:
        monkeypatch.setenv("FUSER_DIST_PEER", setting)
        with choosing_peer(not wanted):
            assert current_rates().peer is not wanted
        assert current_rates().peer is wanted
    monkeypatch.setenv("FUSER_DIST_PEER", "yes")
    with pytest.raises(FuserError, match="FUSER_DIST_PEER must be 0 or 1, got 'yes'"):
        current_rates()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        ("{", "Expecting"),
        ("[]", "version 1"),
        ('{"version": 3}', "got version 3"),
        ('{"version": 2, "peer": 1}', "peer must be true or false"),
        ('{"version": 1, "speed": 1}', "unknown entry 'speed'"),
        ('{"version": 1, "link_bytes": 0}', "link_bytes must be"),
        ('{"version": 1, "link_bytes": NaN}', "link_bytes must be"),
        ('{"version": 1, "node_ranks": 2.5}', "node_ranks must be a whole number"),
    ],
)
def test_a_bad_target_is_named(tmp_path, monkeypatch, content, cause):
    path = tmp_path / "target.json"
    if content:
        path.write_text(content)
    monkeypatch.setenv("FUSER_DIST_TARGET", str(path))
    with pytest.raises(FuserError, match=f"FUSER_DIST_TARGET.*{cause}"):
        current_rates()
