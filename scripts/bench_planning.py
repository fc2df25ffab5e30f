"""Times the planning of a stack of GPT-3 blocks, forward and backward. It needs no GPU.

Each case runs in a new process, so no cache is warm. Memory is the growth of the peak resident set.
"""

import argparse
import multiprocessing
import resource
import time

import ml_dtypes

import fuser_dist as fuser
from fuser_dist import ops
from fuser_dist.models.block import SIZES, abstract_inputs, block

CONFIG = SIZES["gpt3"]
CASES = [(48, 8), (48, 1024), (480, 8)]  # blocks, ranks


def loss(layers, x, seed):
    for parameters in layers:
        x = block(x, parameters, seed, CONFIG)
    return ops.mean(ops.square(x))


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(blocks, ranks, parallel, backend):
    """Eight ranks are tensor parallel, and these groups are data parallel."""
    mesh = fuser.DeviceMesh([range(first, first + 8) for first in range(0, ranks, 8)])
    x, parameters = abstract_inputs(CONFIG, mesh, parallel, ranks // 8, ml_dtypes.bfloat16)
    step = fuser.jit(fuser.value_and_grad(loss))
    wall, cpu, memory = time.perf_counter(), time.process_time(), peak_megabytes()
    plan = step.plan([parameters] * blocks, x, 0, rank=0, backend=backend)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    return len(plan.kernels), len(plan.collectives), wall, cpu, peak_megabytes() - memory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parallel", choices=("tp", "sp"), default="sp")
    parser.add_argument("--backend", choices=("cpu", "cuda"), default="cuda")
    options = parser.parse_args()
    print("blocks  ranks  kernels  collectives  wall s   CPU s  memory MB")
    for blocks, ranks in CASES:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            row = pool.apply(measure, (blocks, ranks, options.parallel, options.backend))
        print("{:6} {:6} {:8} {:12} {:7.1f} {:7.1f} {:10.0f}".format(blocks, ranks, *row))


if __name__ == "__main__":
    main()
