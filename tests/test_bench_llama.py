import json

from tests.support import ROOT, mpiexec


def test_our_side_of_both_steps_runs(tmp_path):
    sizes = "--size", "tiny", "--train-length", 8, "--cache-length", 8, "--runs", 1
    options = "--side", "ours", "--profile", "--json", tmp_path / "report.json"
    script = ROOT / "scripts" / "bench_llama.py"
    done = mpiexec(1, script, *sizes, *options, env={"FUSER_DIST_BACKEND": "cpu"})
    assert done.returncode == 0, done.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["version"] == 1 and "matmul gemm" in done.stdout
    assert report["train"]["ours"]["min_ms"] > 0 and report["decode"]["ours"]["min_ms"] > 0


def test_the_step_of_one_rank_runs():
    sizes = "--size", "tiny", "--layers", 1, "--length", 8, "--runs", 1, "--profile"
    script = ROOT / "scripts" / "bench_training.py"
    done = mpiexec(1, script, "packed", *sizes, env={"FUSER_DIST_BACKEND": "cpu"})
    assert done.returncode == 0, done.stderr
    assert "tokens a second" in done.stdout and "reduce_scatter" in done.stdout
