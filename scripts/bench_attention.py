"""Times attention beside FlexAttention and PyTorch's own, forward and with backward.

Cases compile side by side in several processes, and are then timed one at a time.
"""

import argparse
import json
import multiprocessing
import os
import re
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peers import as_torch, least_ms, wrapped
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import fuser_dist as fuser
from fuser_dist import ops

Run = Callable[[], Any]
SIDES = ("ours", "flex", "sdpa", "cudnn")
MOST_STORED = 2**28  # elements of a mask that PyTorch's own attention is given
SOFTCAP = 50.0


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


def numbers_of(case: Case) -> torch.Tensor:
    """[batch, tokens] of document ids, or [batch, 1] of lengths."""
    draw = partial(torch.rand, generator=torch.Generator().manual_seed(0))
    if case.mask == "documents":
        return (draw(case.batch, case.tokens) < 1 / case.extent).cumsum(1).int().cuda()
    share = 1 if case.mask == "used" else 0.25 + 0.75 * draw(case.batch, 1)
    return (share * torch.full((case.batch, 1), case.extent)).int().cuda()


def visible(case: Case, i: Any, j: Any, of_query: Any, of_key: Any) -> Any:
    """The mask, for both sides. `of_query` and `of_key` are the numbers at those positions."""
    if case.mask == "documents":
        return (of_query == of_key) & (j <= i)
    if case.mask == "window":
        return (j <= i) & (j > i - case.extent)
    if case.mask == "prefix":
        return (j <= i) | (j < of_key)
    return j <= i if case.mask == "causal" else j < of_key


class Inputs:
    def __init__(self, case: Case) -> None:
        def normal(heads: int, length: int) -> torch.Tensor:
            shape = case.batch, heads, length, case.size
            return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

        self.case, self.queries = case, 1 if case.decodes else case.tokens
        self.q, self.g = (normal(case.heads[0], self.queries) for _ in range(2))
        self.k, self.v = (normal(case.heads[1], case.tokens) for _ in range(2))
        self.numbers = numbers_of(case)
        self.slopes = 2 ** (-8 * torch.arange(1, case.heads[0] + 1, device="cuda") / case.heads[0])

    def mask(self, arange: Callable[[int], Any], where: Any, numbers: Any, slopes: Any) -> Any:
        i, j = arange(self.queries)[:, None], arange(self.case.tokens)[None]
        keep = visible(self.case, i, j, numbers[:, None, :, None], numbers[:, None, None, :])
        if self.case.scores != "alibi":
            return keep
        return where(keep, slopes[:, None, None] * (j - i), -float("inf"))

    def ours(self) -> list[Run]:
        case = self.case

        def attend(q: Any, k: Any, v: Any, numbers: Any, slopes: Any) -> Any:
            cap = SOFTCAP if case.scores == "softcap" else None
            if case.mask == "causal" and case.scores != "alibi":
                return ops.attention(q, k, v, causal=True, softcap=cap)
            mask = self.mask(ops.arange, ops.where, numbers, slopes)
            return ops.attention(q, k, v, mask=mask, softcap=cap)

        def both(g: Any, q: Any, k: Any, v: Any, *rest: Any) -> Any:
            result, pullback = fuser.vjp(lambda *own: attend(*own, *rest), q, k, v)
            return result, *pullback(g)

        arrays = [wrapped(x) for x in (self.g, self.q, self.k, self.v, self.numbers, self.slopes)]
        return [partial(fuser.jit(attend), *arrays[1:]), partial(fuser.jit(both), *arrays)]

    def _with_backward(self, attend: Callable[..., Any]) -> list[Run]:
        leaves = [
            x.detach().requires_grad_(not self.case.decodes) for x in (self.q, self.k, self.v)
        ]

        def both() -> Any:
            result = attend(*leaves)
            return result, *torch.autograd.grad(result, leaves, self.g)

        return [partial(attend, *leaves), both]

    def flex(self) -> list[Run]:
        """Its table of blocks is made beforehand, and is not timed."""
        case, slopes = self.case, self.slopes
        numbers = self.numbers if case.mask == "documents" else self.numbers[:, 0]

        def keeps(b: Any, h: Any, i: Any, j: Any) -> Any:
            at = (numbers[b, i], numbers[b, j]) if case.mask == "documents" else (0, numbers[b])
            return visible(case, i, j, *at)

        changes = {
            "alibi": lambda score, b, h, i, j: score + slopes[h] * (j - i),
            "softcap": lambda score, *_: SOFTCAP * torch.tanh(score / SOFTCAP),
        }
        batch = None if case.mask in ("causal", "window") else case.batch
        blocks = create_block_mask(keeps, batch, None, self.queries, case.tokens)
        torch.cuda.empty_cache()
        options = {"score_mod": changes.get(case.scores), "block_mask": blocks}
        compiled = torch.compile(flex_attention, dynamic=False)
        return self._with_backward(partial(compiled, enable_gqa=True, **options))

    def sdpa(self) -> list[Run]:
        """Its mask is stored beforehand. If all rows use the same slots, it gets only those."""
        case, options = self.case, {"enable_gqa": self.case.heads[0] > self.case.heads[1]}
        used = case.extent if case.mask == "used" else case.tokens
        if case.scores == "softcap" or (case.scores and case.heads[0] * used**2 > 2 * MOST_STORED):
            return []
        if case.mask == "causal" and not case.scores:
            options["is_causal"] = True
        elif case.mask != "used":
            if case.batch * self.queries * case.tokens > MOST_STORED:
                return []
            arange = partial(torch.arange, device="cuda", dtype=torch.int32)
            mask = self.mask(arange, torch.where, self.numbers, self.slopes)
            mask = mask if case.scores else torch.where(mask, 0, -float("inf"))
            options["attn_mask"] = mask.bfloat16()[(None,) * (4 - mask.ndim)]
        attend = partial(scaled_dot_product_attention, **options)
        return self._with_backward(lambda q, k, v: attend(q, k[:, :, :used], v[:, :, :used]))

    def cudnn(self) -> list[Run]:
        return [sdpa_kernel(SDPBackend.CUDNN_ATTENTION)(run) for run in self.sdpa()]


def prepared(case: Case, sides: Sequence[str]) -> tuple[dict[str, list[Run]], float]:
    """The sides that can run it, compiled; and how far our results lie from the first peer's."""
    inputs, runs, results = Inputs(case), {}, []
    for side in sides:
        try:
            own = getattr(inputs, side)()[: 1 if case.decodes else 2]
            last = [run() for run in own][-1:]
        except RuntimeError as error:
            print(f"{case.name}: {side} cannot run: {str(error)[:100]}", flush=True)
            continue
        if own:
            runs[side] = own
            results += [last if case.decodes else last[0]] if len(results) < 2 else []
    if "ours" not in runs or len(results) < 2:
        return runs, 0.0
    pairs = [(as_torch(a).float(), b.detach().float()) for a, b in zip(*results, strict=True)]
    return runs, max(float((a - b).norm() / b.norm()) for a, b in pairs)


def work(
    cases: Sequence[Case], options: argparse.Namespace, ready: Any, turn: Any, found: Any
) -> None:
    torch._functorch.config.donated_buffer = False
    torch._dynamo.config.recompile_limit = len(CASES)
    try:
        compiled = [prepared(case, options.sides) for case in cases]
        least_ms(lambda: None, 1)
        torch.cuda.empty_cache()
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
    return f"{name:<30}{''.join(f'{cell:>17}' for cell in cells)}{ratios:>14}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--processes", type=int, default=min(os.cpu_count() or 1, 10))
    parser.add_argument("--json", type=Path, help="a file for the times")
    options = parser.parse_args()
    options.sides = [side for side in SIDES if side in options.sides]
    cases = [case for case in CASES if re.search(options.only, case.name)]
    if not cases or options.processes < 1:
        parser.error("no case has such a name" if not cases else "--processes must be 1 or more")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    print(
        f"{'ms, forward / with backward':<30}{''.join(f'{s:>17}' for s in SIDES)}{'speedup':>14}",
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
