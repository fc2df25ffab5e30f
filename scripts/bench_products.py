"""Times generated products beside cuBLASLt, and grouped ones beside torch._grouped_mm."""

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import bench_precision
import numpy as np
import torch
from peers import as_torch, wrapped

import fuser_dist as fuser
from fuser_dist import ops

Run = Callable[[], Any]
REST_SECONDS = 0.004


class Model(NamedTuple):
    name: str
    tokens: int
    hidden: int
    qkv: int
    heads: int  # the width of all heads together
    inner: int
    gated: bool = True

    def layers(self) -> dict[str, tuple[int, int]]:
        """Each weight's outputs and inputs."""
        return {
            "qkv": (self.qkv, self.hidden),
            "out": (self.hidden, self.heads),
            "up": (self.inner * (1 + self.gated), self.hidden),
            "down": (self.hidden, self.inner),
        }


MODELS = [
    Model("GPT-3 / 8", 2048, 12288, 4608, 1536, 6144, gated=False),
    Model("Llama 3 8B", 8192, 4096, 6144, 4096, 14336),
    Model("Llama 3 70B / 8", 8192, 8192, 1280, 1024, 3584),
    Model("Llama 3.2 1B", 8192, 2048, 3072, 2048, 8192),
    Model("Llama 2 7B", 4096, 4096, 12288, 4096, 11008),
    Model("Qwen2 7B", 4096, 3584, 4608, 3584, 18944),
    Model("Gemma 2 9B", 4096, 3584, 8192, 4096, 14336),
    Model("Phi-3 mini", 4096, 3072, 9216, 3072, 8192),
    Model("GPT-2 XL", 8192, 1600, 4800, 1600, 6400, gated=False),
    Model("GPT-2", 8192, 768, 2304, 768, 3072, gated=False),
]
EXPERTS = [(128, 2048, 768), (8, 4096, 14336)]  # Qwen3-30B's and Mixtral's
EXPERT_ROWS = 32768


class Case(NamedTuple):
    name: str
    ours: Run
    peer: Run
    note: str = ""


def normal(*shape: int, scale: float = 1.0) -> fuser.ShardedArray:
    return wrapped(torch.empty(shape, device="cuda", dtype=torch.bfloat16).normal_(0, scale))


def planned(f: Callable[..., Any], arrays: Sequence[Any], setting: str) -> tuple[Run, int]:
    """A run under one value of FUSER_DIST_PRODUCTS, and the number of its kernels."""
    jitted = fuser.jit(lambda *own: f(*own))
    with patch.dict(os.environ, FUSER_DIST_PRODUCTS=setting):
        jitted(*arrays)
        kernels = jitted.plan(*arrays).kernels
    if setting == "generated" and any(kernel.is_library for kernel in kernels):
        raise SystemExit(f"not generated: {kernels[0].notes}")
    return partial(jitted, *arrays), len(kernels)


def beside_library(name: str, f: Callable[..., Any], arrays: Sequence[Any], setting: str) -> Case:
    (ours, count), (peer, before) = (planned(f, arrays, own) for own in (setting, "library"))
    return Case(name, ours, peer, f"{count} of {before} kernels" * (setting == "auto"))


def bare_products() -> Iterator[Case]:
    """Generated even though the planner would keep cuBLASLt."""
    for model in MODELS:
        for layer, (n, k) in model.layers().items():
            x, w, g = normal(model.tokens, k), normal(n, k, scale=0.02), normal(model.tokens, n)
            name = f"{model.name} {layer} {model.tokens}x{n}x{k}"
            yield beside_library(f"{name} forward", ops.linear, (x, w), "generated")
            yield beside_library(f"{name} dx", ops.matmul, (g, w), "generated")
            yield beside_library(f"{name} dw", lambda g, x: g.T @ x, (g, x), "generated")


def gated(both: Any) -> Any:
    half = both.shape[-1] // 2
    return ops.silu(both[..., :half]) * both[..., half:]


def epilogues() -> Iterator[Case]:
    """Whatever the planner picks, also for sizes at which it should leave cuBLASLt alone."""
    for i, model in enumerate(MODELS):
        tokens = [model.tokens, 1000, 16, model.tokens, 256][i % 5]
        for layer, (n, k) in model.layers().items():
            x, w, g = normal(tokens, k), normal(n, k, scale=0.02), normal(tokens, n)
            name = f"{model.name} {layer} {tokens}x{n}x{k}"
            f, arrays = {
                "qkv": (lambda g, x, t: t + g.T @ x, (g, x, wrapped(as_torch(w).float()))),
                "out": (lambda x, w, y: y + ops.dropout(ops.linear(x, w), 0.1, 1), (x, w, g)),
                "up": (lambda x, w: gated(ops.linear(x, w)), (x, w)),
                "down": (lambda x, w, y: y + ops.linear(x, w), (x, w, g)),
            }[layer]
            what = {"qkv": "dw+float32", "out": "dropout", "up": "gate", "down": "residual"}[layer]
            yield beside_library(f"{name} {what}", f, arrays, "auto")


def mlps() -> Iterator[Case]:
    """Forward and backward, with all gradients."""

    def swiglu(x: Any, up: Any, down: Any) -> Any:
        return ops.linear(gated(ops.linear(x, up)), down)

    def gelu(x: Any, up: Any, down: Any, bias: Any) -> Any:
        return ops.linear(ops.gelu(ops.linear(x, up, bias), "tanh"), down)

    def both_ways(f: Callable[..., Any], g: Any, *arrays: Any) -> Any:
        y, pullback = fuser.vjp(f, *arrays)
        return y, *pullback(g)

    for model in MODELS:
        g, x = (normal(model.tokens, model.hidden) for _ in range(2))
        up, down = (normal(*model.layers()[layer], scale=0.02) for layer in ("up", "down"))
        arrays = [g, x, up, down, *[normal(model.inner)] * (not model.gated)]
        f = swiglu if model.gated else gelu
        yield beside_library(f"{model.name} {f.__name__}", partial(both_ways, f), arrays, "auto")


def group_ends(kind: str, count: int) -> np.ndarray:
    """Lopsided groups follow Zipf's law, in random order. Then three in four may be empty."""
    shares = np.ones(count) if kind == "even" else 1 / np.arange(1, count + 1)
    shares[count // 4 :] *= kind != "empty"
    shares = np.random.default_rng(0).permutation(shares)
    return np.rint(np.cumsum(shares) / shares.sum() * EXPERT_ROWS).astype(np.int32)


def grouped_products() -> Iterator[Case]:
    def product(which: int, x: Any, w: Any, g: Any, ends: Any) -> Any:
        y, pullback = fuser.vjp(lambda x, w: ops.grouped_mm(x, w, ends), x, w)
        return (y, *pullback(g))[which]

    ours = cache(lambda which: fuser.jit(partial(product, which)))
    for count, k, n in EXPERTS:
        arrays = normal(EXPERT_ROWS, k), normal(count, k, n, scale=0.02), normal(EXPERT_ROWS, n)
        x, w, g = map(as_torch, arrays)
        for kind in ("even", "lopsided", "empty"):
            ends = torch.from_numpy(group_ends(kind, count)).cuda()
            operands = {"forward": (x, w), "dx": (g, w.mT), "dw": (x.T, g)}
            for which, (what, pair) in enumerate(operands.items()):
                run = partial(ours(which), *arrays, wrapped(ends))
                peer = partial(torch._grouped_mm, *pair, ends)
                yield Case(f"{count}x{k}x{n} {kind} {what}", run, peer)


def difference(case: Case) -> float:
    """The largest among the results, in the 2-norm and relative to the peer's."""

    def tensors(run: Run) -> list[torch.Tensor]:
        results = own if isinstance(own := run(), tuple) else (own,)
        return [x if isinstance(x, torch.Tensor) else as_torch(x) for x in results]

    norm = partial(torch.linalg.vector_norm, dtype=torch.float32)
    pairs = zip(tensors(case.ours), tensors(case.peer), strict=True)
    return max(float(norm(a - b) / norm(b)) for a, b in pairs)


def measure(case: Case, runs: int, tolerance: float = 1e-2) -> tuple[float, float]:
    """The sides take turns, and each run follows a rest, since products reach the power limit."""
    if not (error := difference(case)) < tolerance:
        raise SystemExit(f"{case.name}: differs from the peer by {error:.1e}")
    times: tuple[list[float], list[float]] = [], []
    for _ in range(runs):
        for run, own in zip((case.ours, case.peer), times, strict=True):
            time.sleep(max([REST_SECONDS, *(2e-3 * ms for ms in own[-1:])]))
            own.append(fuser.benchmark(run, 1, 0).max_of_min_ms)
    return min(times[0]), min(times[1])


PARTS = {"mlp": mlps, "grouped": grouped_products, "epilogues": epilogues, "bare": bare_products}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}, fp8; all by default")
    parser.add_argument("--runs", type=int, default=5, help="0 only fills the kernel cache")
    parser.add_argument("--json", type=Path)
    options, rows = parser.parse_args(), []
    if unknown := set(options.parts) - {*PARTS, "fp8"}:
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    print(torch.cuda.get_device_name())
    for part in options.parts or [*PARTS, "fp8"]:
        if part == "fp8":  # its peer is bfloat16, and it prints its own figures
            bench_precision.layer()
            bench_precision.loss()
            continue
        print(f"\n{part:52} ours ms  peer ms  peer / ours")
        ratios = []
        for case in PARTS[part]():
            if not options.runs:
                case.ours()
                continue
            ours, peer = measure(case, options.runs)
            ratios.append(peer / ours)
            rows.append({"part": part, "case": case.name, "ms": ours, "peer_ms": peer})
            times = f"{ours:7.4f} {peer:8.4f} {peer / ours:7.3f}"
            print(f"{case.name:52} {times}  {case.note}", flush=True)
        if ratios:
            mean = statistics.geometric_mean(ratios)
            print(f"geometric mean {mean:.3f}, least {min(ratios):.3f}, most {max(ratios):.3f}")
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main()
