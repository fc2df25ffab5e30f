"""Times random programs beside the better of PyTorch eager and torch.compile, on one GPU.

Worker processes compile side by side, and then time one after the other. With --json, a run adds
its rows to those that the file has, so batches add up to one report.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import statistics
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import cupy
import torch
import torch._inductor.config
from peers import as_torch, wrapped
from random_cases import FIXED, Program, draw
from torch._inductor.exc import InductorError

import fuser_dist as fuser

REPORT_VERSION = 1
TIMED_MS = 10  # a slow program gets only as many runs as fit into this
TOLERANCE = {"float32": 1e-4, "bfloat16": 2e-2, "int64": 0}
FORK = multiprocessing.get_context("fork")  # so that PyTorch is imported once
GPU = FORK.Lock()

Sides = dict[str, Callable[..., Any]]
all_workers: Any  # their barrier


def start_worker(barrier: Any) -> None:
    global all_workers
    all_workers = barrier
    torch.set_num_threads(1)
    torch._inductor.config.compile_threads = 1
    torch._inductor.config.autotune_local_cache = False


def program_of(options: argparse.Namespace, number: int) -> Program:
    return FIXED[number] if options.fixed else draw(options.seed, number, options.most_mb << 20)


def set_determinism(program: Program) -> None:
    torch.use_deterministic_algorithms(any(step.scatters for step in program.steps), warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False


def torch_compiled(function: Callable[..., Any], inputs: list[torch.Tensor]) -> Callable[..., Any]:
    """With default options. Its first run chooses among kernels by their times, so that waits
    until no other worker is choosing."""

    def inductor(graph: Any, examples: Any) -> Any:
        run = torch._dynamo.lookup_backend("inductor")(graph, examples)
        turn.enter_context(GPU)
        return run

    compiled = torch.compile(function, backend=inductor, dynamic=False, fullgraph=True)
    with contextlib.ExitStack() as turn, torch._dynamo.config.patch(recompile_limit=256):
        compiled(*inputs)
        torch.cuda.synchronize()
    return compiled


def prepare(program: Program, peers: str) -> Sides:
    set_determinism(program)
    inputs, sides = program.inputs(), {"ours": fuser.jit(program.function("ours"))}
    sides["ours"](*map(wrapped, inputs))
    if peers != "none":
        sides["eager"] = program.function("theirs")
    if peers == "both":
        try:
            sides["compile"] = torch_compiled(program.function("theirs"), inputs)
        except InductorError:  # PyTorch 2.11 fails on some long scans
            print(f"Inductor cannot compile {program}, so its peer is eager mode", flush=True)
    fuser.synchronize()
    return sides


def check(program: Program, ours: Callable[..., Any]) -> dict[str, Any]:
    """Our error against float64. It may pass the tolerance only where eager PyTorch's does too."""
    set_determinism(program)
    inputs, theirs = program.inputs(), program.function("theirs")
    wanted = theirs(*[x.double() if x.is_floating_point() else x for x in inputs]).double()

    def error_of(got: torch.Tensor) -> float:
        return float((got.double() - wanted).norm() / wanted.norm().clamp(min=1e-300))

    error = error_of(as_torch(ours(*map(wrapped, inputs))))
    is_right = error <= TOLERANCE[program.dtype] or error <= 2 * error_of(theirs(*inputs))
    return {"error": error, "wrong": not is_right}


def measure(program: Program, sides: Sides, options: argparse.Namespace) -> dict[str, Any]:
    set_determinism(program)
    inputs = program.inputs()
    runs = {name: partial(side, *inputs) for name, side in sides.items()}
    runs["ours"] = partial(sides["ours"], *map(wrapped, inputs))
    row: dict[str, Any] = {"program": str(program), "bytes": inputs[0].nbytes, "ms": {}}
    for name, run in runs.items() if options.runs else ():
        first = fuser.benchmark(run, 1, 1).max_of_min_ms
        count = min(options.runs, int(TIMED_MS / first))
        more = [fuser.benchmark(run, count, 0).max_of_min_ms] if count else []
        row["ms"][name] = min([first, *more])
    if options.profile:
        steps = fuser.profile(runs["ours"], 1, 0).steps_by_rank[0]
        row["kernels"] = [f"{own.name} {own.end_ms - own.start_ms:.3f}" for own in steps]
    return row


def release_memory() -> None:
    """Neither library can take back what the other's pool holds."""
    torch.cuda.empty_cache()
    cupy.get_default_memory_pool().free_all_blocks()


def work(options: argparse.Namespace, numbers: list[int]) -> dict[str, dict[str, Any]]:
    """Compiles beside the other workers. Once all have, each in turn has the GPU to itself. The
    checks come last: they free much memory, which slows the kernels that follow."""
    prepared, rows = {}, {}
    try:
        for number in numbers:
            prepared[number] = prepare(program_of(options, number), options.peers)
            release_memory()
        all_workers.wait()
        with GPU, torch.compiler.set_stance("fail_on_recompile"):
            for number, sides in prepared.items():
                rows[number] = measure(program_of(options, number), sides, options)
            release_memory()
        all_workers.wait()
    except BaseException:
        traceback.print_exc()  # the pool may report only the others' broken barrier
        all_workers.abort()
        raise
    with GPU:
        for number, row in rows.items():
            if row["bytes"] <= options.check_mb << 20:
                row |= check(program_of(options, number), prepared[number]["ours"])
                release_memory()
            print(f"{number:3} {line_of(row)}", flush=True)
    return {f"{'fixed' if options.fixed else options.seed}/{n}": row for n, row in rows.items()}


def line_of(row: dict[str, Any]) -> str:
    words = [f"{row['program']:62} {row['bytes'] / 1e6:5.0f}"]
    words += [f"{ms:8.4f}" for ms in row["ms"].values()]
    words += [f"{own:6.2f}"] if (own := speedup(row)) else []
    words += [f"WRONG by {row['error']:.1e}"] if row.get("wrong") else []
    return " ".join([*words, ", ".join(row.get("kernels", ()))])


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
    parser.add_argument("--check-mb", type=int, default=2048, help="compare with float64 up to it")
    parser.add_argument("--runs", type=int, default=20, help="0 only compiles and checks")
    parser.add_argument("--profile", action="store_true", help="print our kernels' times")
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

    workers = max(min(options.workers, len(chosen)), 1)
    print(f"{'':67}MB, ms of ours, peers; the better peer's over ours", flush=True)
    with ProcessPoolExecutor(workers, FORK, start_worker, (FORK.Barrier(workers),)) as pool:
        for own in pool.map(partial(work, options), [chosen[i::workers] for i in range(workers)]):
            rows |= own
    if options.json:
        options.json.write_text(json.dumps({"version": REPORT_VERSION, "rows": rows}, indent=1))
    print(torch.cuda.get_device_name())
    if ratios := list(filter(None, map(speedup, rows.values()))):
        mean, median = statistics.geometric_mean(ratios), statistics.median(ratios)
        spread = f"median {median:.3f}, least {min(ratios):.3f}"
        print(f"{len(ratios)} programs: geometric mean {mean:.3f}, {spread}")
    if any(row.get("wrong") for row in rows.values()):
        raise SystemExit("some results are wrong")


if __name__ == "__main__":
    main()
