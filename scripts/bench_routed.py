"""Times a layer of experts as rank 0 of 8, with emulated links, forward and backward.

python scripts/bench_routed.py [--tokens 4096] [mixtral] [qwen3-30b]

The experts are dealt out over the ranks. All of a group's tokens travel, or only the routed rows.
"""

import argparse

import numpy as np
from bench_llama import BF16

import fuser_dist as fuser
from fuser_dist import ops
from fuser_dist.frontend.timing import emulate_links
from fuser_dist.ir.target import choosing_peer
from fuser_dist.models.block import random_like

RANKS = 8
LAYERS = {"mixtral": (8, 2, 4096, 14336), "qwen3-30b": (128, 8, 2048, 768)}


def mlp(rows, weights):
    both, inner = ops.linear(rows, weights[0]), weights[1].shape[1]
    return ops.linear(ops.silu(both[:, :inner]) * both[:, inner:], weights[1])


def step(x, gates, weights, ids, cotangent):
    y, pullback = fuser.vjp(lambda x, g, w: ops.experts(mlp, x, ids, g, w), x, gates, weights)
    return y, pullback(cotangent)


def measure(name, tokens, runs):
    (experts, chosen, hidden, inner), mesh = LAYERS[name], fuser.DeviceMesh(range(RANKS))

    def noise(*shape):
        spec = fuser.ArraySpec(shape, BF16, mesh, ("x", *[None] * (len(shape) - 1)))
        return random_like(spec, 0, deviation=0.02)

    x, gates = noise(RANKS * tokens, hidden), noise(RANKS * tokens, chosen)
    weights = noise(experts, 2 * inner, hidden), noise(experts, hidden, inner)
    routes = np.random.default_rng(0).random((RANKS * tokens, experts)).argsort()[:, :chosen]
    given, compiled = (
        (x, gates, weights, fuser.shard(routes, mesh, ("x", None)), x),
        fuser.jit(step),
    )
    return fuser.benchmark(lambda: compiled(*given), runs).max_of_min_ms


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("layers", nargs="*", default=list(LAYERS), help=", ".join(LAYERS))
    parser.add_argument("--tokens", type=int, default=4096, help="of each rank")
    parser.add_argument("--runs", type=int, default=10)
    options = parser.parse_args()
    for name in options.layers:
        for peer in (False, True):
            with choosing_peer(peer), fuser.testing.as_rank(0, RANKS):
                emulate_links()
                ms = measure(name, options.tokens, options.runs)
            print(f"{name}, {'peer memory' if peer else 'NCCL'}: {ms:.3f} ms", flush=True)


if __name__ == "__main__":
    main()
