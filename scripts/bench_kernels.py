"""Times 48 memory-bound cases beside a device copy and torch.compile, on one GPU."""

import argparse
import json
import multiprocessing
import os
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch._functorch.config
import torch._inductor.config
from kernel_cases import CASES, Case
from peers import as_torch, compiled, copy_ms, least_ms, wrapped

import fuser_dist as fuser

Run = Callable[[], Any]


def our_run(case: Case, inputs: list[torch.Tensor]) -> Run:
    f, arrays = fuser.jit(case.program.ours), list(map(wrapped, inputs))
    if not case.program.backward:
        return lambda: f(*arrays)
    _, pullback = fuser.vjp(f, *arrays)
    cotangent = wrapped(inputs[0].flip(0))
    return lambda: pullback(cotangent)


def torch_run(case: Case, inputs: list[torch.Tensor], f: Callable[..., Any]) -> Run:
    if not case.program.backward:
        return lambda: f(*inputs)
    tracked = [x.detach().requires_grad_() for x in inputs]
    result, cotangent = f(*tracked), inputs[0].flip(0)
    return lambda: torch.autograd.grad(result, tracked, cotangent, retain_graph=True)


def error_of(case: Case, inputs: list[torch.Tensor], run: Run) -> float:
    """Against eager PyTorch in float64."""
    wide = [x.double() if x.is_floating_point() else x for x in inputs]
    got, wanted = run(), torch_run(case, wide, case.program.theirs)()
    pairs = zip(got, wanted, strict=True) if isinstance(got, tuple) else [(got, wanted)]
    return max(float((as_torch(a).double() - b).norm() / b.norm()) for a, b in pairs)


def fill_caches(case: Case) -> None:
    """Compiles in a worker. The timing process tunes PyTorch's kernels again, undisturbed."""
    torch._inductor.config.autotune_local_cache = False
    inputs = case.inputs()
    torch_run(case, inputs, compiled(case.program.theirs))()
    our_run(case, inputs)()
    del inputs
    torch.cuda.empty_cache()


def measure(case: Case, with_peer: bool) -> dict[str, Any]:
    inputs = case.inputs()
    run = our_run(case, inputs)
    row = {
        "case": str(case),
        "bytes": case.nbytes,
        "ms": least_ms(run),
        "copy_ms": copy_ms(case.nbytes),
    }
    if not case.program.random:
        row["error"] = error_of(case, inputs, run)
        if not row["error"] <= (1e-4 if case.dtype == "float32" else 2e-2):
            raise SystemExit(f"{case}: wrong by {row['error']:.1e}")
    if with_peer:
        row["compile_ms"] = least_ms(torch_run(case, inputs, compiled(case.program.theirs)))
    return row


def plot(rows: list[dict[str, Any]], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(8, 0.2 * len(rows) + 1), layout="constrained")
    names = [row["case"] for row in rows]
    axes.barh(names, [100 * row["copy_ms"] / row["ms"] for row in rows], label="fuser_dist")
    theirs = [100 * row["copy_ms"] / row["compile_ms"] for row in rows]
    axes.plot(theirs, names, "o", color="tab:orange", markersize=4, label="torch.compile")
    axes.axvline(100, color="black", linewidth=0.8)
    axes.set(xlabel="% of a device copy's bandwidth", ylim=(len(rows), -1))
    axes.tick_params(axis="y", labelsize=8)
    figure.legend(loc="outside upper right", ncols=2)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", default="1/1", help="I/N runs the I-th of N batches")
    parser.add_argument("--only", default="", help="the cases whose name contains this")
    parser.add_argument("--no-peer", action="store_true", help="leave torch.compile out")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--plot", type=Path, help="needs matplotlib and the peer")
    options = parser.parse_args()
    batch, batches = map(int, options.batch.split("/"))
    cases = [case for case in CASES[batch - 1 :: batches] if options.only in str(case)]

    torch._inductor.config.autotune_local_cache = False
    if not options.no_peer:
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        workers = min(len(os.sched_getaffinity(0)), len(cases), 16)
        with multiprocessing.get_context("spawn").Pool(workers) as pool:
            pool.map(fill_caches, cases, chunksize=1)
    print(f"{torch.cuda.get_device_name()}\n{'':46}   MB      ms  of copy  torch.compile / ours")
    rows = []
    for case in cases:
        rows.append(row := measure(case, not options.no_peer))
        peer = "" if options.no_peer else f"{row['compile_ms'] / row['ms']:6.2f}"
        share = row["copy_ms"] / row["ms"]
        print(
            f"{case!s:46} {case.nbytes / 1e6:4.0f} {row['ms']:7.4f} {share:7.1%} {peer}", flush=True
        )
    for name, label in (("copy_ms", "a copy's"), ("compile_ms", "torch.compile's")):
        if ratios := [row[name] / row["ms"] for row in rows if name in row]:
            mean = statistics.geometric_mean(ratios)
            print(f"{label} time over ours: geometric mean {mean:.3f}, least {min(ratios):.3f}")
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1) + "\n")
    if options.plot:
        plot(rows, options.plot)


if __name__ == "__main__":
    main()
