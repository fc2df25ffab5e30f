"""What microbatches cost: a pipeline's estimate against its ideal, which needs no GPU; or with
--measure, the time of one rank's accumulated gradients."""

import argparse
import time

import ml_dtypes
import numpy as np

import fuser_dist as fuser
from fuser_dist import ArraySpec, DeviceMesh, ops

BF16 = ml_dtypes.bfloat16
TOKENS, WIDTH, INNER = 4096, 4096, 14336
SHAPES = (INNER, WIDTH), (WIDTH, INNER)


def loss(weights, x):
    for up, down in weights:
        x = ops.reshard(x, None, up.mesh)
        x = x + ops.linear(ops.gelu(ops.linear(x, up)), down)
    return ops.mean(ops.astype(x, np.float32) ** 2)


def step(count):
    return fuser.jit(fuser.grad(loss, microbatches=count, batch_argnums=1))


def plan(ranks, count):
    """Of the first rank, with one layer on each of `ranks`."""
    weights = [[ArraySpec(shape, BF16, DeviceMesh([rank])) for shape in SHAPES] for rank in ranks]
    x = ArraySpec((count, TOKENS, WIDTH), BF16, DeviceMesh([0]))
    return step(count).plan(weights, x, rank=0, backend="cuda")


def estimate():
    stage = plan([0] * 8, 1).estimated_seconds / 4
    for name, ranks in (("in order", sorted([*range(4)] * 2)), ("interleaved", [*range(4)] * 2)):
        for count in (16, 256):
            start = time.process_time()
            own = plan(ranks, count)
            planning = time.process_time() - start
            print(
                f"{name}, {count} microbatches: estimated {own.estimated_seconds * 1e3:.0f} ms, "
                f"1F1B's ideal {stage * (count + 3) * 1e3:.0f} ms, "
                f"temporaries {own.memory.arena_bytes / 1e9:.2f} GB, planned in {planning:.2f} s"
            )


def measure():
    def normal(shape, scale):
        mesh = DeviceMesh([0])
        return fuser.jit(lambda: ops.astype(ops.normal(shape, 1, mesh=mesh) * scale, BF16))()

    weights = [[normal(shape, shape[1] ** -0.5) for shape in SHAPES] for _ in range(2)]
    for count in (1, 8):
        f, x = step(count), normal((count, TOKENS, WIDTH), 1.0)
        timing = fuser.benchmark(lambda f=f, x=x: f(weights, x), runs=5)
        estimated = f.plan(weights, x).estimated_seconds * 1e3
        print(f"{count} microbatches, estimated {estimated:.2f} ms: {timing}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measure", action="store_true")
    measure() if parser.parse_args().measure else estimate()
