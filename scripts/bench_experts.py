"""Times a layer of experts on one GPU, beside torch.compile with `torch._grouped_mm`.

Both sides route, run the gated MLPs, and give the gradients of the tokens and of all weights.
"""

import argparse
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from bench_llama import print_profile
from bench_products import Case, gated, measure, normal
from peers import as_torch, compiled

import fuser_dist as fuser
from fuser_dist import ops
from fuser_dist.models.experts import Experts

LAYERS = {  # each with its hidden size
    "qwen3-30b": (Experts(128, 8, 768, (0,), renormalizes=True, balance=0.0), 2048),
    "mixtral": (Experts(8, 2, 14336, (0,), renormalizes=True, balance=0.0), 4096),
}


def ours(experts: Experts, x: Any, weights: dict[str, Any], g: Any) -> tuple[Any, ...]:
    def mlp(rows: Any, up: Any, down: Any) -> Any:
        return ops.linear(gated(ops.linear(rows, up)), down)

    y, pullback = fuser.vjp(lambda x, weights: experts(weights, x, mlp)[0], x, weights)
    of_x, of_weights = pullback(g)
    return y, of_x, *(of_weights[name] for name in weights)


def theirs(chosen: int, x: Any, router: Any, up: Any, down: Any) -> torch.Tensor:
    """Sorts the pairs of token and choice by expert, and puts them back to weigh and add them."""
    tokens = x.flatten(0, 1)
    experts = torch.arange(len(router), device=x.device)
    scores = F.linear(tokens, router).float() - experts * 1e-6  # of equal ones, the first wins
    gates, ids = scores.softmax(-1).topk(chosen)
    gates, ids = gates / gates.sum(-1, keepdim=True), ids.flatten()
    order = ids.argsort(stable=True)
    ends = (ids <= experts[:, None]).sum(1, dtype=torch.int32)
    gate, value = torch._grouped_mm(tokens[order // chosen], up.mT, ends).chunk(2, -1)
    rows = torch._grouped_mm(F.silu(gate) * value, down.mT, ends)
    pairs = torch.zeros_like(rows).index_put((order,), rows).unflatten(0, (-1, chosen))
    return (pairs * gates.to(x.dtype)[..., None]).sum(1).view_as(x)


def layer(name: str, tokens: int) -> Case:
    experts, width = LAYERS[name]
    x, g = normal(1, tokens, width), normal(1, tokens, width)
    weights = {k: normal(*own.shape, scale=0.02) for k, own in experts.table("", width).items()}
    tracked = [as_torch(own).requires_grad_() for own in (x, *weights.values())]
    forward, cotangent = compiled(partial(theirs, experts.chosen)), as_torch(g)

    def peer() -> tuple[torch.Tensor, ...]:
        y = forward(*tracked)
        return y.detach(), *torch.autograd.grad(y, tracked, cotangent)

    return Case(name, partial(fuser.jit(ours, "experts"), experts, x, weights, g), peer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("layers", nargs="*", default=list(LAYERS), help=", ".join(LAYERS))
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--profile", action="store_true", help="also list our longest kernels")
    options = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, {options.tokens} tokens, forward and backward")
    for name in options.layers:
        case = layer(name, options.tokens)
        ms, peer = measure(case, options.runs, tolerance=3e-2)
        print(f"{name:10} {ms:.3f} ms, torch.compile {peer:.3f}: {peer / ms:.3f} times", flush=True)
        if options.profile:
            print_profile(case.ours, 2, 0, 32)


if __name__ == "__main__":
    main()
