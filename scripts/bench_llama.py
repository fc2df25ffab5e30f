"""Times a training step and a decoding step of Llama 3.2 1B's shape, beside torch.compile.

python scripts/bench_llama.py [--step train|decode] [--side ours|torch] [--json FILE]

Both sides start from the same random weights, run the same arithmetic and are timed by
`fuser.benchmark`. The first loss and the decoded logits of the two are compared.
"""

import argparse
import gc
import json
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np

import fuser_dist as fuser
from fuser_dist import models, ops
from fuser_dist.models.block import random_like
from fuser_dist.models.rotary import Rotary

REPORT_VERSION = 1
BF16, RATE = np.dtype(ml_dtypes.bfloat16), 1e-4
SIZES = {
    "1b": models.Llama(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        rms_norm_eps=1e-5,
        tie_word_embeddings=True,
        rotary=Rotary(500000.0),
    )
}
SIZES["tiny"] = replace(
    SIZES["1b"], vocab_size=512, hidden_size=256, intermediate_size=512, num_hidden_layers=2
)
SIZES["8b"] = replace(
    SIZES["1b"],
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    tie_word_embeddings=False,
)


def random_weights(model, dtype, mesh=None, stored=None):
    specs = model.abstract_weights(mesh or fuser.DeviceMesh([0]), dtype, stored)
    return {
        name: random_like(spec, seed, mean=float(len(spec.shape) == 1), deviation=0.02)
        for seed, (name, spec) in enumerate(specs.items())
    }


def training_inputs(model, options):
    shape = (options.train_batch, options.train_length + 1)
    tokens = np.random.default_rng(0).integers(model.vocab_size, size=shape)
    batch = [fuser.shard(x, fuser.DeviceMesh([0])) for x in (tokens[:, :-1], tokens[:, 1:])]
    return random_weights(model, np.float32), *batch


def decoding_inputs(model, options):
    """The step stands at the cache's last position, so every key counts on both sides."""
    weights, length = random_weights(model, BF16), options.cache_length
    cache = models.new_cache(model, weights, options.decode_batch, length)
    noisy = fuser.jit(lambda x, seed: x + ops.normal(x.shape, seed, x.dtype), donate_argnames="x")
    cache = [noisy(layer, seed) for seed, layer in enumerate(cache)]
    tokens = fuser.shard(np.arange(options.decode_batch)[:, None], fuser.DeviceMesh([0]))
    return weights, cache, tokens, length - 1


def our_training(model, weights, tokens, labels, **options):
    state = models.new_state(weights)

    def step():
        nonlocal state
        state, loss = models.train_step(model, state, tokens, labels, RATE, dtype=BF16, **options)
        return loss

    return step


def our_decoding(model, weights, cache, tokens, position):
    def step():
        nonlocal cache
        _, logits, cache = models.decode_step(model, weights, cache, tokens, position)
        return logits

    return step


def measure(step_name, side, options):
    """The times of one side of one step, and what its first call gave."""
    model, training = SIZES[options.size], step_name == "train"
    inputs = (training_inputs if training else decoding_inputs)(model, options)
    fuser.synchronize()
    start = time.perf_counter()
    if side == "ours":
        step = (our_training if training else our_decoding)(model, *inputs)
        first = step().gather().astype(np.float64)
    else:
        import llama_in_torch as peer

        peer.OPTIONS["coordinate_descent_tuning"] = options.tune
        inputs = fuser.tree_map(peer.as_tensor, inputs)
        step = peer.training(model, *inputs, RATE) if training else peer.decoding(model, *inputs)
        first = step().double().cpu().numpy()
        step = peer.as_graph(step)
    seconds = time.perf_counter() - start
    timing = fuser.benchmark(step, options.runs, warmup=5)

    times = {
        "min_ms": timing.max_of_min_ms,
        "median_ms": timing.median_ms_by_rank[0],
        "loop_ms": loop_ms(step, options.runs),
        "first_call_s": seconds,
    }
    if options.profile and side == "ours":
        print_profile(step)
    return times, first


def loop_ms(step, runs):
    """Back to back and by the clock, which also counts the host's time."""
    fuser.synchronize()
    start = time.perf_counter()
    for _ in range(runs):
        step()
    fuser.synchronize()
    return (time.perf_counter() - start) * 1e3 / runs


def print_profile(step, runs=3, warmup=1, count=24):
    """The kernels that take longest, with those of all layers added up."""
    times = defaultdict(list)
    for own in fuser.profile(step, runs, warmup).steps_by_rank[0]:
        times[own.name, own.what[:60], Path(own.line).name].append(own.end_ms - own.start_ms)
    for key, ms in sorted(times.items(), key=lambda item: -sum(item[1]))[:count]:
        print(f"{sum(ms):8.3f} ms in {len(ms):3} calls:", *key)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--step", choices=("train", "decode"), help="default: both")
    add("--side", choices=("ours", "torch"), help="default: both")
    add("--size", choices=SIZES, default="1b")
    add("--train-batch", type=int, default=2)
    add("--train-length", type=int, default=2048)
    add("--decode-batch", type=int, default=1)
    add("--cache-length", type=int, default=1024)
    add("--tune", action="store_true", help="give torch.compile coordinate descent tuning (slow)")
    add("--profile", action="store_true", help="also list our longest kernels")
    add("--runs", type=int, default=20)
    add("--json", type=Path, metavar="FILE")
    options = parser.parse_args()

    settings = {name: value for name, value in vars(options).items() if name != "json"}
    report = {"version": REPORT_VERSION, "settings": settings}
    for step in [options.step] if options.step else ["decode", "train"]:
        results, firsts = report.setdefault(step, {}), []
        for side in [options.side] if options.side else ["ours", "torch"]:
            results[side], first = measure(step, side, options)
            firsts.append(first)
            print(step, side, *(f"{k} {v:.3f}" for k, v in results[side].items()), flush=True)
            gc.collect()
        if len(firsts) == 2:
            results["difference"] = np.linalg.norm(firsts[0] - firsts[1]) / np.linalg.norm(first)
            speedup = results["torch"]["min_ms"] / results["ours"]["min_ms"]
            print(step, f"speedup {speedup:.3f} results differ by {results['difference']:.1e}")
        if options.json:
            options.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
