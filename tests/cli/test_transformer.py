import json

import pytest

from fuser_dist.cli import main
from tests.support import mpiexec

TINY = ["transformer", "--size", "tiny", "--runs", "1"]


def test_real_ranks_report_trace_and_compare(tmp_path):
    old, new, trace = (tmp_path / name for name in ("old.json", "new.json", "trace.json"))
    ways = {way: {"max_of_min_ms": 123.0} for way in ("forward", "backward")}
    old.write_text(json.dumps({"version": 1, "parallel": "tp"} | ways))
    options = ["--parallel", "sp", "--chunks", 2, "--json", new, "--trace", trace, "--compare", old]
    done = mpiexec(2, "-m", "fuser_dist", *TINY, *options, env={"FUSER_DIST_BACKEND": "cpu"})
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("match a float64 reference") == 1

    report = json.loads(new.read_text())
    assert (report["version"], report["mesh"], report["overlap"]) == (2, [2], 2)
    rows = [line.split() for line in done.stdout.splitlines()]
    for way in ways:
        assert len(report[way]["min_ms_by_rank"]) == 2
        slowest = report[way]["max_of_min_ms"]
        assert slowest == max(report[way]["min_ms_by_rank"]) > 0
        assert [way, "123.000", f"{slowest:.3f}", f"{slowest / 123:.2f}"] in rows
    assert ["parallel", '"tp"', '"sp"'] in rows

    events = [event for event in json.loads(trace.read_text())["traceEvents"] if event["ph"] == "X"]
    transfers = [[e["name"] for e in events if (e["pid"], e["tid"]) == (r, 2)] for r in range(2)]
    assert transfers[0] == transfers[1] and transfers[0].count("reduce_scatter") >= 6


@pytest.mark.parametrize("emulated", [False, True])
def test_one_rank_alone_says_so(tmp_path, capsys, emulated):
    options = ["--as-rank", "3", "--json", str(tmp_path / "report.json")]
    assert main([*TINY, *options, *["--emulate-links"] * emulated]) == 0
    lines, report = (
        capsys.readouterr().out.splitlines(),
        json.loads((tmp_path / "report.json").read_text()),
    )
    assert lines[1].startswith("rank 3 of 8 alone") and lines[3].split()[0] == "3"
    assert ("emulated" in lines[-1]) == report["emulate_links"] == report["overlap"] == emulated


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--emulate-links"], "--emulate-links needs --as-rank"),
        (["--as-rank", "8"], "rank 8 is not one of 8"),
        (["--mesh", "2x4"], "needs 8 ranks"),
    ],
)
def test_options_that_cannot_be_met(capsys, options, cause):
    assert main([*TINY, *options]) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("not json", "Expecting value"),
        ('{"version": 9}', "version 9"),
        ('{"version": 1}', "lacks 'forward'"),
    ],
)
def test_a_bad_old_report_is_named_before_anything_runs(tmp_path, capsys, content, cause):
    (tmp_path / "old.json").write_text(content)
    assert main([*TINY, "--compare", str(tmp_path / "old.json")]) == 1
    out, err = capsys.readouterr()
    assert not out and "old.json" in err and cause in err
