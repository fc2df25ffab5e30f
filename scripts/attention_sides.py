"""One case of bench_attention.py, as we and each of the peers compute it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch._dynamo
import torch._functorch.config
from bench_attention import CASES, Case
from peers import as_torch, wrapped
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import fuser_dist as fuser
from fuser_dist import ops

Run = Callable[[], Any]
MOST_STORED = 2**28  # elements of a mask that PyTorch's own attention is given
SOFTCAP = 50.0
FUSED = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION  # cuDNN is a side of its own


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
            if case.mask in ("causal", "all") and case.scores != "alibi":
                return ops.attention(q, k, v, causal=case.mask == "causal", softcap=cap)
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

    def sdpa(self, backends: Sequence[SDPBackend] = FUSED) -> list[Run]:
        """Its mask is stored beforehand. If all rows use the same slots, it gets only those."""
        case, options = self.case, {"enable_gqa": self.case.heads[0] > self.case.heads[1]}
        used = case.extent if case.mask == "used" else case.tokens
        if case.scores == "softcap" or (case.scores and case.heads[0] * used**2 > 2 * MOST_STORED):
            return []
        if case.mask == "causal" and not case.scores:
            options["is_causal"] = True
        elif case.mask not in ("used", "all"):
            lacks_groups = options["enable_gqa"] and backends == FUSED
            if lacks_groups or case.batch * self.queries * case.tokens > MOST_STORED:
                return []
            arange = partial(torch.arange, device="cuda", dtype=torch.int32)
            mask = self.mask(arange, torch.where, self.numbers, self.slopes)
            mask = mask if case.scores else torch.where(mask, 0, -float("inf"))
            options["attn_mask"] = mask.bfloat16()[(None,) * (4 - mask.ndim)]
        attend = sdpa_kernel(list(backends))(partial(scaled_dot_product_attention, **options))
        return self._with_backward(lambda q, k, v: attend(q, k[:, :, :used], v[:, :, :used]))

    def cudnn(self) -> list[Run]:
        return self.sdpa([SDPBackend.CUDNN_ATTENTION])


def prepared(case: Case, sides: Sequence[str]) -> tuple[dict[str, list[Run]], float]:
    """The sides that can run it, compiled; and how far our results lie from the first peer's."""
    torch._functorch.config.donated_buffer = False
    torch._dynamo.config.recompile_limit = len(CASES)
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
    torch.cuda.empty_cache()
    if "ours" not in runs or len(results) < 2:
        return runs, 0.0
    pairs = [(as_torch(a).float(), b.detach().float()) for a, b in zip(*results, strict=True)]
    return runs, max(float((a - b).norm() / b.norm()) for a, b in pairs)
