"""The block as rank 0 of 8 with emulated links: collectives inside the kernels, beside NCCL's way.

python scripts/bench_peer.py                              # the table in docs/benchmarks.md
python scripts/bench_peer.py gpt3-sp --steps "250 GB/s"   # also the time of each step
python scripts/bench_peer.py --runs 0                     # the cost model alone; needs no GPU
"""

import argparse
from typing import NamedTuple

import numpy as np
from bench_overlap import RANKS, compiled, inputs, show_steps

import fuser_dist as fuser
from fuser_dist.frontend.timing import emulate_links
from fuser_dist.ir.target import changed_rates
from fuser_dist.models.block import block, random_like, random_parameters
from fuser_dist.plan.timeline import timeline


class Variant(NamedTuple):
    peer: bool
    link_bytes: float = 250e9
    late: float = 0.0
    links: bool = True

    def rates(self):
        return changed_rates(peer=self.peer, link_bytes=self.link_bytes)


VARIANTS = {
    "no communication": Variant(False, links=False),  # it must compile before links are emulated
    "NCCL, 250 GB/s": Variant(False),
    "250 GB/s": Variant(True),
    "one peer 20 µs late": Variant(True, late=20e-6),
    "NCCL, 150 GB/s": Variant(False, 150e9),
    "150 GB/s": Variant(True, 150e9),
    "NCCL, 350 GB/s": Variant(False, 350e9),
    "350 GB/s": Variant(True, 350e9),
}


def estimated(case, variant):
    """The milliseconds of forward and backward, and how many meetings each has."""
    config, x, parameters = inputs(case, RANKS)
    step = fuser.jit(block, static_argnames="config", overlap=variant.links)
    with variant.rates():
        plans = fuser.vjp_plans(step, x, parameters, 0, config, rank=0, backend="cuda")
    ends = [timeline(plan.steps, plan.target.rates, variant.links)[-1].end * 1e3 for plan in plans]
    return *ends, *(sum(k.meeting is not None for k in plan.kernels) for plan in plans)


def measure(case, variants, options):
    """Variants take turns, so that a change of the GPU's clock hits all alike."""
    config, like_x, like_parameters = inputs(case, RANKS)
    data = random_like(like_x, 1), random_parameters(like_parameters), random_like(like_x, 2)
    runs = {}
    for name, variant in variants.items():
        with variant.rates():
            if variant.links:
                emulate_links(variant.late)
            runs[name] = compiled(config, *data, variant.links)
    times = dict.fromkeys(runs, np.inf)
    for _ in range(options.rounds):
        for name, ways in runs.items():
            with variants[name].rates():
                own = [fuser.benchmark(run, options.runs).max_of_min_ms for run in ways]
            times[name] = np.minimum(times[name], own)
    return runs, times


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=["gpt3-sp", "gpt3-tp"])
    names = {"nargs": "+", "choices": VARIANTS, "metavar": "VARIANT"}
    parser.add_argument("--only", default=list(VARIANTS), **names)
    parser.add_argument("--steps", default=[], help="list their steps", **names)
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    variants = {name: own for name, own in VARIANTS.items() if name in options.only}
    for case in options.cases:
        with fuser.testing.as_rank(0, RANKS):
            runs, times = measure(case, variants, options) if options.runs else ({}, {})
            print(f"\n{case}, emulated, ms      forward / backward   estimate        meetings")
            for name, variant in variants.items():
                row = name, *times.get(name, (np.nan, np.nan)), *estimated(case, variant)
                print(
                    "{:26} {:.3f} / {:.3f}        {:.3f} / {:.3f}   {} / {}".format(*row),
                    flush=True,
                )
            for name in options.steps:
                with variants[name].rates():
                    show_steps(name, runs[name])


if __name__ == "__main__":
    main()
