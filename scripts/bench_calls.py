"""Times an expert router, and the host's cost of a warm one-kernel call, beside torch.compile."""

import argparse
import timeit

import torch
import torch._functorch.config
from peers import as_torch, compiled, least_ms, wrapped

import fuser_dist as fuser
from fuser_dist import ops

CHOSEN = 8


def route(logits):
    weights, experts = ops.topk(ops.softmax(logits), CHOSEN)
    return weights / ops.sum(weights, -1, keepdims=True), experts


def torch_route(logits):
    weights, experts = logits.softmax(-1).topk(CHOSEN)
    return weights / weights.sum(-1, keepdim=True), experts


def host_microseconds(f, x) -> float:
    def batch() -> float:
        fuser.synchronize()
        return timeit.timeit(lambda: f(x), number=200) / 200 * 1e6

    return min(batch() for _ in range(20))


def double(x):
    return x * 2 + 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--call-only", action="store_true", help="only the cost of our own call")
    options = parser.parse_args()
    x = torch.randn(1024, device="cuda")
    call = f"{'host time of a warm call (us)':36}"
    call += f" {host_microseconds(fuser.jit(double), wrapped(x)):10.1f}"
    if options.call_only:
        print(call)
        return

    print(f"{torch.cuda.get_device_name()}\n{'':36} fuser_dist  torch.compile")
    for experts in (64, 256):
        logits = torch.randn(16384, experts, device="cuda")
        ours, theirs, array = fuser.jit(route), compiled(torch_route), wrapped(logits)
        torch.testing.assert_close(as_torch(ours(array)[0]), torch_route(logits)[0])
        times = least_ms(lambda: ours(array)), least_ms(lambda: theirs(logits))  # noqa: B023
        label = f"top {CHOSEN} of {experts}, {len(ours.plan(array).kernels)} kernel (ms)"
        print(f"{label:36} {times[0]:10.4f} {times[1]:14.4f}")
    print(f"{call} {host_microseconds(compiled(double), x):14.1f}")


if __name__ == "__main__":
    main()
