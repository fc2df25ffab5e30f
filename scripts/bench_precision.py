"""FP8 beside bfloat16: a layer of Llama 3 8B, and the loss of a small model on this project's docs.

python scripts/bench_precision.py [layer] [loss] [--kernels]

`bench_products.py fp8` runs both. The layer is timed forward and backward, with all its gradients.
"""

import argparse
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
from bench_llama import random_weights

import fuser_dist as fuser
from fuser_dist import models, ops
from fuser_dist.models.block import random_like
from fuser_dist.models.decoder import merge_heads, split_heads
from fuser_dist.models.rotary import Rotary

BF16, PRECISIONS = np.dtype(ml_dtypes.bfloat16), (None, "fp8")
TOKENS, ROUNDS, REST_SECONDS = 8192, 8, 0.05
LAYER = models.Llama(
    vocab_size=256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=1,
    num_attention_heads=32,
    num_key_value_heads=8,
    rms_norm_eps=1e-5,
    rotary=Rotary(500000.0),
)
SMALL = replace(
    LAYER,
    hidden_size=256,
    intermediate_size=768,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
)
STEPS, BATCH, LENGTH, RATE, LAST_STEPS = 200, 16, 256, 2e-3, 20
SEEDS, WAYS = 8, ((BF16, None), (BF16, "fp8"), (np.dtype(np.float32), None))


def layer_gradients(precision, x, weights, cotangent):
    """The body of `Llama.hidden`'s loop, with the gradients of its input and of its weights."""
    _, key_heads, size = LAYER.cache_axes
    queries, keys, inner = LAYER.hidden_size, key_heads * size, LAYER.intermediate_size

    def forward(x, weights):
        def linear(x, name):
            return ops.linear(x, weights[f"layers.0.{name}.weight"], precision=precision)

        def norm(x, name):
            return ops.rms_norm(x, weights[f"layers.0.{name}.weight"], LAYER.rms_norm_eps)

        qkv = linear(norm(x, "input_layernorm"), "self_attn.qkv_proj")
        qk = LAYER.rotary.at(ops.arange(TOKENS), size, x.dtype)(qkv[..., :-keys])
        heads = qk[..., :queries], qk[..., queries:], qkv[..., -keys:]
        attended = ops.attention(*(split_heads(own, size) for own in heads), causal=True)
        x = x + linear(merge_heads(attended), "self_attn.o_proj")
        both = linear(norm(x, "post_attention_layernorm"), "mlp.gate_up_proj")
        return x + linear(ops.silu(both[..., :inner]) * both[..., inner:], "mlp.down_proj")

    result, pullback = fuser.vjp(forward, x, weights)
    return result, pullback(cotangent)


def layer_inputs():
    states = fuser.ArraySpec((1, TOKENS, LAYER.hidden_size), BF16, fuser.DeviceMesh([0]))
    weights = {k: own for k, own in random_weights(LAYER, BF16).items() if k.startswith("layers.")}
    return random_like(states, 98), weights, random_like(states, 99)


def layer(kernels=False):
    """The sides take turns. Each run follows a rest, or else ten follow each other without one."""
    step, inputs = fuser.jit(layer_gradients, "precision"), layer_inputs()
    sides = [partial(step, precision, *inputs) for precision in PRECISIONS]
    plain, fp8 = (side()[0].gather().astype(np.float32) for side in sides)
    print(f"layer: results differ by {np.linalg.norm(fp8 - plain) / np.linalg.norm(plain):.1%}")

    def milliseconds(side, count):
        def run():
            for _ in range(count):
                side()

        time.sleep(REST_SECONDS)
        return fuser.benchmark(run, 1, int(count > 1)).max_of_min_ms / count

    for name, count, rounds in (("rested", 1, ROUNDS), ("sustained", 10, 2)):
        plain, fp8 = np.min([[milliseconds(s, count) for s in sides] for _ in range(rounds)], 0)
        print(f"{name}: bfloat16 {plain:.2f} ms, FP8 {fp8:.2f} ms, {plain / fp8:.3f} times")
    for side in sides[::-1] if kernels else ():
        time.sleep(REST_SECONDS)
        for own in fuser.profile(side, 1, 0).steps_by_rank[0]:
            print(f"{own.end_ms - own.start_ms:7.3f} ms  {own.name}: {own.what[:60]}")


def last_loss(batches, dtype, precision):
    state, losses = models.new_state(random_weights(SMALL, np.float32)), []
    for step, batch in enumerate(batches):
        rate = RATE * min((step + 1) / 20, (STEPS - step) / (STEPS - 20))
        state, own = models.train_step(
            SMALL, state, batch[:, :-1], batch[:, 1:], rate, dtype=dtype, precision=precision
        )
        losses.append(own)
    return np.mean([own.item() for own in losses[-LAST_STEPS:]])


def loss():
    """For each seed, both start from the same weights and see the same batches of bytes.

    Training amplifies any rounding, so a run in float32 shows how far two runs part anyway.
    """
    pages = sorted((Path(__file__).parent.parent / "docs").glob("*.md"))
    text = np.frombuffer(b"".join(page.read_bytes() for page in pages), np.uint8).astype(np.int64)
    ends = []
    for seed in range(SEEDS):
        starts = np.random.default_rng(seed).integers(len(text) - LENGTH, size=(STEPS, BATCH, 1))
        batches = text[starts + np.arange(LENGTH + 1)]
        ends.append([last_loss(batches, *way) for way in WAYS])
        print(f"seed {seed}:", compared(*ends[-1]), flush=True)
    print(f"mean, on {len(text)} bytes of text:", compared(*np.mean(ends, 0)))


def compared(plain, fp8, wide):
    return (
        f"bfloat16 ends at {plain:.4f}, FP8 {fp8 / plain - 1:+.2%}, float32 {wide / plain - 1:+.2%}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["layer", "loss"])
    parser.add_argument("--kernels", action="store_true", help="also profile the layer")
    options = parser.parse_args()
    if "layer" in options.parts:
        layer(options.kernels)
    if "loss" in options.parts:
        loss()
