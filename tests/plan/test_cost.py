import pytest

from fuser_dist.errors import FuserError
from fuser_dist.ir.target import Rates, current_rates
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


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        ("{", "Expecting"),
        ("[]", "version 1"),
        ('{"version": 2}', "got version 2"),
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
