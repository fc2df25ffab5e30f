"""Times random programs beside the better of PyTorch eager and torch.compile, on one GPU.

Worker processes fill the compilers' caches first. With --json, a run adds its rows to those that
the file has, so batches add up to one report.
"""

import argparse
import json
import multiprocessing
import os
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch._inductor.config
from peers import as_torch, compiled, least_ms, wrapped
from random_cases import FIXED, Program, draw

import fuser_dist as fuser

REPORT_VERSION = 1
SLOW_MS = 2  # what takes longer is timed only once
TOLERANCE = {"float32": 1e-4, "bfloat16": 2e-2, "int64": 0}


def program_of(options: argparse.Namespace, number: int) -> Program:
    return FIXED[number] if options.fixed else draw(options.seed, number, options.most_mb << 20)


def runs_of(
    program: Program, inputs: list[torch.Tensor], peers: str
) -> dict[str, Callable[[], Any]]:
    torch.use_deterministic_algorithms(any(step.scatters for step in program.steps), warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    runs = {"ours": partial(fuser.jit(program.function("ours")), *map(wrapped, inputs))}
    if peers != "none":
        runs["eager"] = partial(program.function("theirs"), *inputs)
    if peers == "both":
        runs["compile"] = partial(compiled(program.function("theirs")), *inputs)
    return runs


def fill_caches(options: argparse.Namespace, number: int) -> None:
    """Compiles in a worker. The timing process tunes PyTorch's kernels again, undisturbed."""
    torch._inductor.config.autotune_local_cache = False
    program = program_of(options, number)
    runs = runs_of(program, program.inputs(), options.peers)
    for name in runs.keys() - {"eager"}:
        runs[name]()
    del runs
    torch.cuda.empty_cache()


def check(program: Program, inputs: list[torch.Tensor], ours: Callable[[], Any]) -> dict[str, Any]:
    """Our error against float64. It may pass the tolerance only where eager PyTorch's does too."""
    theirs = program.function("theirs")
    wanted = theirs(*[x.double() if x.is_floating_point() else x for x in inputs]).double()

    def error_of(got: torch.Tensor) -> float:
        return float((got.double() - wanted).norm() / wanted.norm().clamp(min=1e-300))

    error = error_of(as_torch(ours()))
    is_right = error <= TOLERANCE[program.dtype] or error <= 2 * error_of(theirs(*inputs))
    return {"error": error, "wrong": not is_right}


def measure(program: Program, options: argparse.Namespace) -> dict[str, Any]:
    inputs = program.inputs()
    runs = runs_of(program, inputs, options.peers)
    row: dict[str, Any] = {"program": str(program), "bytes": inputs[0].nbytes, "ms": {}}
    if not options.no_check:
        row |= check(program, inputs, runs["ours"])
    for name, run in runs.items():
        first = fuser.benchmark(run, 1, 1).max_of_min_ms
        row["ms"][name] = first if first > SLOW_MS else least_ms(run, options.runs)
    return row


def speedup(row: dict[str, Any]) -> float | None:
    """The better peer's time over ours."""
    peers = [ms for name, ms in row["ms"].items() if name != "ours"]
    return min(peers) / row["ms"]["ours"] if peers else None


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--most-mb", type=int, default=1024, help="of a program's first argument")
    parser.add_argument("--fixed", action="store_true", help="the fixed programs, not random ones")
    parser.add_argument("--batch", default="1/1", help="I/N runs the I-th of N batches")
    parser.add_argument("--only", default="", help="the programs whose name contains this")
    parser.add_argument("--peers", choices=["both", "eager", "none"], default="both")
    parser.add_argument("--workers", type=int, default=min(len(os.sched_getaffinity(0)), 16))
    parser.add_argument("--compile-only", action="store_true", help="fill the caches and stop")
    parser.add_argument("--no-check", action="store_true", help="leave the float64 reference out")
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--json", type=Path)
    return parser.parse_args()


def earlier_rows(path: Path | None) -> dict[str, dict[str, Any]]:
    if not path or not path.exists():
        return {}
    report = json.loads(path.read_text())
    if not isinstance(report, dict) or report.get("version") != REPORT_VERSION:
        raise SystemExit(f"{path} is no report of version {REPORT_VERSION}")
    return report["rows"]


def main() -> None:
    options = parse()
    batch, batches = map(int, options.batch.split("/"))
    numbers = range(batch - 1, len(FIXED) if options.fixed else options.count, batches)
    chosen = [n for n in numbers if options.only in str(program_of(options, n))]
    rows = earlier_rows(options.json)

    torch._inductor.config.autotune_local_cache = False
    if options.workers and chosen:
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        with multiprocessing.get_context("spawn").Pool(min(options.workers, len(chosen))) as pool:
            pool.map(partial(fill_caches, options), chosen, chunksize=1)
    if options.compile_only:
        return
    print(
        f"{torch.cuda.get_device_name()}\n{'':70}MB, ms of ours, peers; the better peer's over ours"
    )
    for number in chosen:
        row = measure(program_of(options, number), options)
        rows[f"{'fixed' if options.fixed else options.seed}/{number}"] = row
        times = " ".join(f"{ms:8.4f}" for ms in row["ms"].values())
        ratio = f"{own:6.2f}" if (own := speedup(row)) else ""
        wrong = f" WRONG by {row['error']:.1e}" if row.get("wrong") else ""
        size = row["bytes"] / 1e6
        print(f"{number:3} {row['program']:62} {size:5.0f} {times} {ratio}{wrong}", flush=True)
        if options.json:
            options.json.write_text(json.dumps({"version": REPORT_VERSION, "rows": rows}, indent=1))
    if ratios := list(filter(None, map(speedup, rows.values()))):
        mean = statistics.geometric_mean(ratios)
        print(f"{len(ratios)} programs: geometric mean {mean:.3f}, least {min(ratios):.3f}")
    if any(row.get("wrong") for row in rows.values()):
        raise SystemExit("some results are wrong")


if __name__ == "__main__":
    main()
