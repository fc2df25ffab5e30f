"""Attention over a cut sequence, as the first and the last rank with emulated links.

python scripts/bench_sequence.py                  # the table in docs/benchmarks.md
python scripts/bench_sequence.py --chunks 1 2 4   # also with fixed numbers of chunks
python scripts/bench_sequence.py --estimates      # the cost model alone; needs no GPU

A rank's even share is the time of the uncut attention on one GPU, over the number of ranks. That is
measured on one key head and its queries, since the heads are independent.
"""

import argparse

import ml_dtypes
import numpy as np

import fuser_dist as fuser
from fuser_dist import ops
from fuser_dist.frontend.timing import emulate_links
from fuser_dist.models.block import random_like
from fuser_dist.plan.timeline import timeline

HEADS, KEY_HEADS, SIZE = 32, 8, 128  # Llama 3 8B
SPEC = (None, None, "x", None)


def causal(q, k, v):
    return ops.reshard(ops.attention(q, k, v, causal=True), SPEC)


def window(q, k, v):
    at = ops.arange(q.shape[2])
    return ops.reshard(ops.attention(q, k, v, causal=True, mask=at[:, None] - at < 16384), SPEC)


MASKS = {"causal": causal, "window": window}


def inputs(tokens, ranks, key_heads=KEY_HEADS):
    mesh = fuser.DeviceMesh(np.arange(ranks))
    counts = key_heads * HEADS // KEY_HEADS, key_heads, key_heads
    return [fuser.ArraySpec((1, n, tokens, SIZE), ml_dtypes.bfloat16, mesh, SPEC) for n in counts]


def measured(function, like, rank, overlap, runs):
    """The milliseconds of forward and of backward."""
    with fuser.testing.as_rank(rank, like[0].mesh.size):
        emulate_links()
        q, k, v, g = (random_like(own, seed) for seed, own in enumerate([*like, like[0]]))
        step = fuser.jit(function, overlap=overlap)
        _, pullback = fuser.vjp(step, q, k, v)
        pullback(g)
        ways = lambda: fuser.vjp(step, q, k, v), lambda: pullback(g)
        return np.array([fuser.benchmark(run, runs, 1).max_of_min_ms for run in ways])


def estimated(function, like, rank, overlap, runs):
    plans = fuser.vjp_plans(fuser.jit(function, overlap=overlap), *like, rank=rank, backend="cuda")
    return np.array([timeline(own.steps, own.target.rates)[-1].end * 1e3 for own in plans])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--masks", nargs="+", choices=MASKS, default=["causal"])
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 32])
    parser.add_argument("--tokens", type=int, default=131072)
    parser.add_argument("--chunks", type=int, nargs="+", default=[])
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--estimates", action="store_true")
    options = parser.parse_args()
    time = estimated if options.estimates else measured
    print("mask    ranks  rank  chunks   forward / backward ms   even share      times that")
    for name in options.masks:
        whole = KEY_HEADS * time(MASKS[name], inputs(options.tokens, 1, 1), 0, True, options.runs)
        for ranks in options.ranks:
            variants = [(0, True), (ranks - 1, True), *((ranks - 1, n) for n in options.chunks)]
            for rank, overlap in variants:
                own = time(MASKS[name], inputs(options.tokens, ranks), rank, overlap, options.runs)
                chunks, even = "auto" if overlap is True else overlap, whole / ranks
                times = "{:7.2f} / {:6.2f}   {:7.2f} / {:6.2f}".format(*own, *even)
                ratios = "{:.2f} / {:.2f}".format(*own / even)
                print(f"{name:7} {ranks:5} {rank:5} {chunks:>7}   {times}   {ratios}", flush=True)


if __name__ == "__main__":
    main()
