"""What the checks between ranks cost, and whether memory stays flat. Run it on 2 ranks."""

import argparse
import gc
import os
import sys
import time
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np

import fuser_dist as fuser
from fuser_dist import ops
from fuser_dist.models.block import SIZES, abstract_inputs, block, random_like, random_parameters

WORLD = fuser.world()
MESH = fuser.DeviceMesh(range(WORLD.size))


def say(text: str) -> None:
    if WORLD.rank == 0:
        print(text, flush=True)


def cost_of_checks(runs: int) -> None:
    """Forward and backward by the host's clock, in turns with the checks and without."""
    config = SIZES["tiny"]
    like_x, like_parameters = abstract_inputs(config, MESH, "tp", 1, ml_dtypes.bfloat16)
    x, parameters = random_like(like_x, 1), random_parameters(like_parameters)
    step = fuser.jit(block, static_argnames="config")

    def seconds() -> float:
        start = time.perf_counter()
        fuser.vjp(step, x, parameters, 0, config)[1](x)
        fuser.synchronize()
        return time.perf_counter() - start

    checked, unchecked = [], []
    for _ in range(runs):
        WORLD.barrier()
        checked.append(seconds())
        WORLD.barrier()
        with mock.patch.object(WORLD, "agree", lambda *_: lambda: True):
            unchecked.append(seconds())
    for name, pick in (("minimum", min), ("median", np.median)):
        a, b = (max(WORLD.allgather(pick(times))) * 1e3 for times in (checked, unchecked))
        say(f"tiny step, {name}: {a:.3f} ms with checks, {b:.3f} without ({a / b - 1:+.1%})")

    def barrier_seconds() -> float:
        start = time.perf_counter()
        WORLD.barrier()
        return time.perf_counter() - start

    say(f"one check, median: {np.median([barrier_seconds() for _ in range(2000)]) * 1e6:.1f} us")


def report_memory(label: str) -> None:
    fuser.synchronize()
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    text = f"{label}: host {pages * os.sysconf('SC_PAGE_SIZE') / 2**20:.1f} MiB"
    if cupy := sys.modules.get("cupy"):
        free, total = cupy.cuda.runtime.memGetInfo()
        text += f", device {(total - free) / 2**20:.0f} MiB"
    say(text)


def memory(calls: int, shapes: int) -> None:
    f = fuser.jit(lambda x, scale: ops.softmax(x * scale, axis=0))

    def rows(n: int) -> fuser.ShardedArray:
        return fuser.shard(np.ones((n, 64), np.float32), MESH, ("x", None))

    x = rows(64)
    for i in range(1, calls + 1):
        f(x, float(i))
        if i in (calls // 10, calls // 2, calls):
            report_memory(f"{i} calls")
    for i in range(1, shapes + 1):
        f(rows(i), 1.0)
        if i % max(shapes // 4, 1) == 0:
            report_memory(f"{i} shapes")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--calls", type=int, default=10_000)
    parser.add_argument("--shapes", type=int, default=1000)
    options = parser.parse_args()
    if WORLD.size > 1:
        cost_of_checks(options.runs)
    memory(options.calls, options.shapes)
