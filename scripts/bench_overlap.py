"""How much communication overlap hides, for the block as rank 0 of 8, with emulated links.

python scripts/bench_overlap.py                          # the table in docs/overlap.md
python scripts/bench_overlap.py gpt3-sp --chunks 1 2 4   # also with fixed numbers of chunks
python scripts/bench_overlap.py --estimates              # the cost model alone; needs no GPU
"""

import argparse
from functools import lru_cache

import ml_dtypes
import numpy as np

import fuser_dist as fuser
from fuser_dist.frontend.profiling import profile
from fuser_dist.frontend.timing import emulate_links
from fuser_dist.models.block import SIZES, abstract_inputs, block, random_like, random_parameters
from fuser_dist.plan.timeline import timeline

CASES = [f"{size}-{parallel}" for size in reversed(SIZES) for parallel in ("sp", "tp")]
RANKS = 8


def inputs(case, ranks):
    size, parallel = case.split("-")
    mesh = fuser.DeviceMesh(np.arange(ranks).reshape(-1, RANKS))
    return SIZES[size], *abstract_inputs(
        SIZES[size], mesh, parallel, ranks // RANKS, ml_dtypes.bfloat16
    )


@lru_cache(typed=True)
def planned(case, ranks, overlap):
    config, x, parameters = inputs(case, ranks)
    step = fuser.jit(block, static_argnames="config", overlap=overlap)
    return fuser.vjp_plans(step, x, parameters, 0, config, rank=0, backend="cuda")


def estimated(case, ranks, overlap, links):
    """The milliseconds of forward and backward, and the chunks of their collectives."""
    plans = planned(case, ranks, overlap)
    ends = [timeline(plan.steps, plan.target.rates, links)[-1].end for plan in plans]
    chunks = " / ".join("".join(str(own.chunks) for own in plan.collectives) for plan in plans)
    return np.array(ends) * 1e3, chunks


def compiled(config, x, parameters, cotangent, overlap):
    """Forward and backward, each already run once."""
    step = fuser.jit(block, static_argnames="config", overlap=overlap)
    _, pullback = fuser.vjp(step, x, parameters, 0, config)
    pullback(cotangent)
    return lambda: fuser.vjp(step, x, parameters, 0, config), lambda: pullback(cotangent)


def measure(case, options):
    config, like_x, like_parameters = inputs(case, RANKS)
    data = (
        config,
        random_like(like_x, 1),
        random_parameters(like_parameters),
        random_like(like_x, 2),
    )
    variants = {"no communication": False, "serial": False, "overlapped": True}
    variants |= {f"{count} chunks": count for count in options.chunks}
    runs = {}
    for name, overlap in variants.items():
        runs[name] = compiled(*data, overlap)
        emulate_links()

    # Variants take turns, so that a change of the GPU's clock hits all alike.
    times = dict.fromkeys(runs, np.inf)
    for _ in range(options.rounds):
        for name, ways in runs.items():
            own = [fuser.benchmark(run, options.runs).max_of_min_ms for run in ways]
            times[name] = np.minimum(times[name], own)

    print(f"\n{case}, emulated links  forward / backward ms   estimate        hidden     chunks")
    communication = times["serial"] - times["no communication"]
    for name, overlap in variants.items():
        guess, chunks = estimated(case, RANKS, overlap, name != "no communication")
        hidden = (times["serial"] - times[name]) / communication
        shown = "{:4.0%} / {:4.0%}  ".format(*hidden) + chunks if overlap else ""
        print(
            "{:24} {:.3f} / {:.3f}        {:.3f} / {:.3f}   {}".format(
                name, *times[name], *guess, shown
            ),
            flush=True,
        )
    for name in options.steps:
        show_steps(name, runs[name])


def show_steps(name, ways):
    for run in ways:
        print(f"\nsteps of {name}, from and for µs")
        steps = profile(run).steps_by_rank[0]
        for step in steps:
            start, length = step.start_ms - steps[0].start_ms, step.end_ms - step.start_ms
            print(f"{start * 1e3:6.0f} {length * 1e3:5.0f} {step.name} {step.what[:20]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=CASES, help=f"of {', '.join(CASES)}")
    parser.add_argument("--chunks", type=int, nargs="+", default=[])
    parser.add_argument(
        "--steps", nargs="+", default=[], metavar="VARIANT", help="list their steps"
    )
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--estimates", action="store_true")
    options = parser.parse_args()
    if not options.estimates:
        for case in options.cases:
            with fuser.testing.as_rank(0, RANKS):
                measure(case, options)
        return
    print("estimated forward / backward ms: no communication, serial, overlapped")
    for case in options.cases:
        for ranks in (8, 64, 1024):
            ways = [(False, False), (False, True), (True, True)]
            row = ["{:.2f} / {:.2f}".format(*estimated(case, ranks, *way)[0]) for way in ways]
            print(f"{case} {ranks:5} GPUs   " + "   ".join(row))


if __name__ == "__main__":
    main()
