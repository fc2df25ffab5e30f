"""Times a decoding step of Llama 3 8B as rank 0 of 8, with emulated links.

python scripts/bench_decoding.py [--batch 1 4] [--layers 32]

Each all-reduce is a step of its own, as with NCCL, or one shot inside the kernel that uses it.
"""

import argparse
from dataclasses import replace

import numpy as np
from bench_llama import BF16, SIZES, our_decoding, random_weights

import fuser_dist as fuser
from fuser_dist import models
from fuser_dist.frontend.timing import emulate_links
from fuser_dist.ir.target import choosing_peer

RANKS = 8
WAYS = {"separate": (False, True), "one shot": (True, True), "left out": (False, False)}


def measure(model, batch, peer, has_links, options):
    mesh = fuser.DeviceMesh(range(RANKS))
    with choosing_peer(peer), fuser.testing.as_rank(0, RANKS):
        if has_links:
            emulate_links()
        weights = random_weights(model, BF16, mesh)
        cache = models.new_cache(model, weights, batch, options.cache_length)
        tokens = fuser.shard(np.arange(batch)[:, None], mesh)
        step = our_decoding(model, weights, cache, tokens, options.cache_length - 1)
        return fuser.benchmark(step, options.runs, warmup=5)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--batch", type=int, nargs="+", default=[1])
    add("--layers", type=int, default=32)
    add("--cache-length", type=int, default=1024)
    add("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    add("--runs", type=int, default=20)
    options = parser.parse_args()
    model = replace(SIZES["8b"], num_hidden_layers=options.layers)
    for batch in options.batch:
        for way in options.ways:
            timing = measure(model, batch, *WAYS[way], options)
            times = f"min {timing.max_of_min_ms:.3f} ms, median {timing.median_ms_by_rank[0]:.3f}"
            print(f"batch {batch}, all-reduces {way}: {times}", flush=True)


if __name__ == "__main__":
    main()
