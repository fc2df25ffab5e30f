"""Times the GPT-3 block on one GPU, beside PyTorch and the block's floor.

A share is rank 0 of 8 with the collectives left out, on both sides.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import torch
import torch._functorch.config
import torch.nn.functional as F
from peers import as_torch, compiled, copy_ms, rested_ms
from torch.nn.attention import SDPBackend, sdpa_kernel

import fuser_dist as fuser
from fuser_dist.models.block import SIZES, abstract_inputs, block, random_like, random_parameters

CONFIG = SIZES["gpt3"]
HEAD = CONFIG.hidden // CONFIG.heads
SETUPS = {"tp": (8, "tp"), "sp": (8, "sp"), "whole": (1, "tp")}
ROUNDS = 4
Ways = tuple[Callable[[], Any], Callable[[], Any]]  # forward and backward


def torch_block(x: torch.Tensor, p: dict[str, torch.Tensor]) -> torch.Tensor:
    def norm(y: torch.Tensor, name: str) -> torch.Tensor:
        return F.layer_norm(y, y.shape[-1:], p[name + "_w"], p[name + "_b"])

    def residual(y: torch.Tensor, branch: torch.Tensor, name: str) -> torch.Tensor:
        # The bias follows the all-reduce that is left out.
        return y + F.dropout(
            F.linear(branch, p[name + "_w"]) + p[name + "_b"], CONFIG.residual_dropout
        )

    qkv = F.linear(norm(x, "ln1"), p["qkv_w"], p["qkv_b"]).unflatten(-1, (3, -1, HEAD))
    x = residual(x, attend(*qkv.permute(2, 0, 3, 1, 4)).transpose(1, 2).flatten(2), "out")
    up = F.linear(norm(x, "ln2"), p["up_w"], p["up_b"])
    return residual(x, F.gelu(up, approximate="tanh"), "down")


def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return F.scaled_dot_product_attention(
        q, k, v, dropout_p=CONFIG.attention_dropout, is_causal=True
    )


def noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def torch_ways(f: Callable[..., torch.Tensor], args: Any, tracked: list[torch.Tensor]) -> Ways:
    result = f(*args)
    cotangent = torch.randn_like(result)
    return lambda: f(*args), lambda: torch.autograd.grad(
        result, tracked, cotangent, retain_graph=True
    )


def bare_libraries(p: dict[str, torch.Tensor], ranks: int) -> dict[str, Ways]:
    """The GEMMs back to back, and cuDNN's attention."""
    weights = [p[name + "_w"].detach() for name in ("qkv", "out", "up", "down")]
    triples = [
        (noise(CONFIG.tokens, w.shape[1]), w, noise(CONFIG.tokens, w.shape[0])) for w in weights
    ]
    qkv = [noise(1, CONFIG.heads // ranks, CONFIG.tokens, HEAD).requires_grad_() for _ in range(3)]
    gemms = (
        lambda: [x @ w.T for x, w, _ in triples],
        lambda: [(g @ w, g.T @ x) for x, w, g in triples],
    )
    by_cudnn = sdpa_kernel(SDPBackend.CUDNN_ATTENTION)(attend)
    return {"  GEMMs": gemms, "  attention": torch_ways(by_cudnn, qkv, qkv)}


def least_traffic_ms(ranks: int, parallel: str) -> np.ndarray:
    """Of what the GEMMs and attention do not already move, at the speed of a large copy."""
    whole = CONFIG.tokens * CONFIG.hidden * 2
    stream = whole // ranks if parallel == "sp" else whole
    # Forward: norm (2), residual and norm (4), residual (3); GELU's input is written once more.
    # Backward: dropout (2), norm, residual and dropout (5), norm and residual (4); GELU's input is
    # read, and so is the gradient of QKV for its bias.
    nbytes = 9 * stream + 4 * whole // ranks, 11 * stream + (4 + 3) * whole // ranks
    return np.array(nbytes) * copy_ms(1 << 30) / (1 << 30)


def torch_peak(f: Callable[..., torch.Tensor], x: torch.Tensor, p: dict[str, torch.Tensor]) -> int:
    """The most bytes beyond the arguments and the cotangent during one forward and backward."""
    cotangent = torch.randn_like(x)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    torch.autograd.grad(f(x, p), [x, *p.values()], cotangent)
    return torch.cuda.max_memory_allocated() - before


def whole_step(x: Any, parameters: Any, cotangent: Any) -> Any:
    """Forward and backward as one plan, which frees what forward saved as PyTorch does."""
    y, pullback = fuser.vjp(lambda *given: block(*given, 0, CONFIG), x, parameters)
    return y, pullback(cotangent)


def our_peak(run: Callable[[], Any]) -> int:
    import cupy

    pool, peak = cupy.get_default_memory_pool(), [0]

    class Watch(cupy.cuda.MemoryHook):
        def malloc_postprocess(self, **_: Any) -> None:
            peak[0] = max(peak[0], pool.used_bytes())

    before = pool.used_bytes()
    with Watch():
        run()
    return peak[0] - before


def seconds_of(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    fuser.synchronize()
    return time.perf_counter() - start


def print_steps(run: Callable[[], Any]) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        fuser.benchmark(run, 1, 0)
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    events = [e for e in events if e.device_type == torch.autograd.DeviceType.CUDA]
    events = events[max(i for i, e in enumerate(events) if e.name == "occupy") + 1 :]
    for event in events:
        start = event.time_range.start - events[0].time_range.start
        print(f"    at {start:8.1f} us {event.time_range.elapsed_us():7.1f} us  {event.name[:70]}")


def compare(setup: str, options: argparse.Namespace) -> None:
    ranks, parallel = SETUPS[setup]
    mesh = fuser.DeviceMesh(range(ranks))
    like_x, like_parameters = abstract_inputs(CONFIG, mesh, parallel, 1, ml_dtypes.bfloat16)
    x, cotangent = random_like(like_x, 1), random_like(like_x, 2)
    parameters = random_parameters(like_parameters)
    step = fuser.jit(block, static_argnames="config", overlap=False)

    def forward() -> Any:
        return fuser.vjp(step, x, parameters, 0, CONFIG)

    first = {"fuser_dist": seconds_of(lambda: forward()[1](cotangent))}
    one_plan = fuser.jit(whole_step, overlap=False)
    peaks = {"fuser_dist": our_peak(lambda: one_plan(x, parameters, cotangent))}
    _, pullback = forward()
    p = {name: as_torch(array).requires_grad_() for name, array in parameters.items()}
    sides = {"fuser_dist": (forward, lambda: pullback(cotangent)), **bare_libraries(p, ranks)}
    if parallel == "tp" and not options.no_peer:
        given, peer = as_torch(x).requires_grad_(), compiled(torch_block)
        first["torch.compile"] = seconds_of(lambda: torch_peak(peer, given, p))
        peaks["torch.compile"] = torch_peak(peer, given, p)
        for name, f in (("torch.compile", peer), ("PyTorch eager", torch_block)):
            sides[name] = torch_ways(f, (given, p), [given, *p.values()])

    # The sides take turns, since the GPU's clock drifts with its temperature.
    times = dict.fromkeys(sides, np.inf)
    for _ in range(ROUNDS):
        for name, ways in sides.items():
            times[name] = np.minimum(times[name], [rested_ms(run, 5) for run in ways])
    if not all(as_torch(a).isfinite().all() for a in (forward()[0], pullback(cotangent)[0])):
        raise SystemExit("the results are not finite, so their times mean nothing")
    times["  traffic"] = least_traffic_ms(ranks, parallel)
    parts = {name: times.pop(name) for name in list(times) if name.startswith(" ")}
    times |= {"floor": sum(parts.values()), **parts}

    print(f"{setup:16} forward backward (ms)   over ours     peak MB  first call (s)")
    for name, own in times.items():
        ratios = " ".join(f"{a / b:6.3f}" for a, b in zip(own, times["fuser_dist"], strict=True))
        more = f"{peaks[name] / 1e6:10.0f} {first[name]:7.1f}" if name in peaks else ""
        print(f"{name:16} {own[0]:7.3f} {own[1]:8.3f}       {ratios} {more}", flush=True)
    if options.steps:
        print_steps(forward)
        print_steps(lambda: pullback(cotangent))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("setups", nargs="*", default=list(SETUPS), help=", ".join(SETUPS))
    parser.add_argument("--no-peer", action="store_true", help="leave PyTorch's block out")
    parser.add_argument("--steps", action="store_true", help="list each kernel's time")
    options = parser.parse_args()
    print(torch.cuda.get_device_name())
    for setup in options.setups:
        with fuser.testing.as_rank(0, SETUPS[setup][0]):
            compare(setup, options)


if __name__ == "__main__":
    main()
