"""Times attention beside FlexAttention and PyTorch's own, forward and with backward.

Cases compile side by side in several processes, and are then timed one at a time.
"""

import argparse
import json
import multiprocessing
import os
import random
import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

SIDES = ("ours", "flex", "sdpa", "cudnn")


class Case(NamedTuple):
    """`mask` names what hides keys, and `extent` is a document's mean length, a window, or the
    most that is used of the keys. With one query it is decoding."""

    name: str
    batch: int
    tokens: int
    heads: tuple[int, int] = (32, 8)
    size: int = 128
    mask: str = "causal"
    extent: int = 0
    scores: str = ""  # "alibi" or "softcap"
    decodes: bool = False


CASES = [
    Case("causal 1k", 16, 1024),
    Case("causal 8k", 1, 8192),
    Case("causal 4k, size 256", 1, 4096, (8, 8), 256),
    Case("documents 2k, size 64", 8, 2048, (12, 12), 64, "documents", 512),
    Case("documents 8k", 1, 8192, mask="documents", extent=1024),
    Case("documents 32k", 1, 32768, mask="documents", extent=4096),
    Case("documents 8k, size 256", 1, 8192, (16, 8), 256, "documents", 2048),
    Case("window 8k", 1, 8192, mask="window", extent=1024),
    Case("window 32k", 1, 32768, (8, 2), mask="window", extent=4096),
    Case("window 4k, size 64", 2, 4096, (64, 8), 64, "window", 128),
    Case("padding 1k, size 64", 32, 1024, (16, 16), 64, "padding", 1024),
    Case("padding 4k, size 96", 4, 4096, (16, 16), 96, "padding", 4096),
    Case("prefix 4k", 4, 4096, (16, 4), mask="prefix", extent=2048),
    Case("ALiBi 4k", 2, 4096, (32, 32), scores="alibi"),
    Case("soft cap 8k", 1, 8192, (32, 16), scores="softcap"),
    Case("soft cap, window 8k, size 256", 1, 8192, (16, 8), 256, "window", 4096, "softcap"),
    Case("decoding, 1k of 8k", 16, 8192, mask="used", extent=1024, decodes=True),
    Case("decoding, unequal of 8k", 32, 8192, mask="padding", extent=8192, decodes=True),
    Case("decoding, one of 32k", 1, 32768, mask="used", extent=30000, decodes=True),
]


def plain_cases(seed: int, count: int = 32) -> list[Case]:
    """What cuDNN can run too, of 64 to 32k tokens. They test the planner's choice between both."""
    rng = random.Random(seed)
    cases: dict[str, Case] = {}
    while len(cases) < count:
        tokens = 16 * round(2 ** rng.uniform(2, 11))
        batch = max(1, round(2 ** rng.uniform(11, 15) / tokens))
        key_heads, group = rng.choice([(12, 1), (20, 1), (32, 1), (2, 7), (4, 3), (4, 8), (8, 2)])
        size, mask = rng.choice([32, 64, 64, 96, 128, 128]), rng.choice(["causal", "causal", "all"])
        name = f"{mask} {batch}x{tokens}, {key_heads * group}/{key_heads} of {size}"
        cases[name] = Case(name, batch, tokens, (key_heads * group, key_heads), size, mask)
    return list(cases.values())


def work(
    cases: Sequence[Case], options: argparse.Namespace, ready: Any, turn: Any, found: Any
) -> None:
    try:
        from attention_sides import prepared  # only workers wait for PyTorch to load
        from peers import least_ms

        compiled = [prepared(case, options.sides) for case in cases]
        least_ms(lambda: None, 1)
    finally:
        ready.wait()
    for case, (runs, error) in zip(cases, compiled, strict=True):
        with turn:
            times = {s: [least_ms(run, options.runs) for run in own] for s, own in runs.items()}
            found[case.name] = times
            print(line(case.name, times), f"  off by {error:.0e}" * bool(error), flush=True)


def speedups(times: dict[str, list[float]]) -> list[float]:
    """Over the best peer, forward and then with backward."""
    peers = zip(*(own for side, own in times.items() if side != "ours"), strict=True)
    return [min(theirs) / ours for ours, theirs in zip(times.get("ours", ()), peers, strict=False)]


def line(name: str, times: dict[str, list[float]]) -> str:
    cells = (" / ".join(f"{ms:.3f}" for ms in times.get(side, ())) for side in SIDES)
    ratios = " / ".join(f"{ratio:.2f}" for ratio in speedups(times))
    return f"{name:<32}{''.join(f'{cell:>17}' for cell in cells)}{ratios:>14}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--plain", type=int, metavar="SEED", help="draw cases that cuDNN can run")
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--processes", type=int, default=min(os.cpu_count() or 1, 10))
    parser.add_argument("--json", type=Path, help="a file for the times")
    options = parser.parse_args()
    options.sides = [side for side in SIDES if side in options.sides]
    every = CASES
    if options.plain is not None:
        every = plain_cases(options.plain)
        options.sides = [side for side in options.sides if side != "flex"]
    cases = [case for case in every if re.search(options.only, case.name)]
    if not cases or options.processes < 1:
        parser.error("no case has such a name" if not cases else "--processes must be 1 or more")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    print(
        f"{'ms, forward / with backward':<32}{''.join(f'{s:>17}' for s in SIDES)}{'speedup':>14}",
        flush=True,
    )

    context, count = multiprocessing.get_context("spawn"), min(options.processes, len(cases))
    shared = context.Barrier(count), context.Lock(), context.Manager().dict()
    workers = [
        context.Process(target=work, args=(cases[i::count], options, *shared)) for i in range(count)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    found = dict(shared[2])
    ratios = [own for own in map(speedups, found.values()) if own]
    for name, at in (("forward", 0), ("with backward", -1)) if ratios else ():
        own = [pair[at] for pair in ratios]
        print(f"{name}: geometric mean {statistics.geometric_mean(own):.2f}, least {min(own):.2f}")
    if options.json:
        options.json.write_text(json.dumps(found, indent=1) + "\n")
    if len(found) < len(cases):
        raise SystemExit("some cases failed")


if __name__ == "__main__":
    main()
