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


def loss():
    """Both start from the same weights, and see the same batches of bytes."""
    pages = sorted((Path(__file__).parent.parent / "docs").glob("*.md"))
    text = np.frombuffer(b"".join(page.read_bytes() for page in pages), np.uint8).astype(np.int64)
    starts = np.random.default_rng(0).integers(len(text) - LENGTH, size=(STEPS, BATCH, 1))
    ends = []
    for precision in PRECISIONS:
        model, losses = replace(SMALL, precision=precision), []
        state = models.new_state(random_weights(model, np.float32))
        for step, batch in enumerate(text[starts + np.arange(LENGTH + 1)]):
            rate = RATE * min((step + 1) / 20, (STEPS - step) / (STEPS - 20))
            state, own = models.train_step(
                model, state, batch[:, :-1], batch[:, 1:], rate, dtype=BF16
            )
            losses.append(float(own.item()))
        ends.append(np.mean(losses[-LAST_STEPS:]))
        print(f"loss in {precision or 'bfloat16'}: {losses[0]:.4f} to {ends[-1]:.4f}")
    print(f"FP8 ends {ends[1] / ends[0] - 1:+.2%} from bfloat16, on {len(text)} bytes of text")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["layer", "loss"])
    parser.add_argument("--kernels", action="store_true", help="also profile the layer")
    options = parser.parse_args()
    if "layer" in options.parts:
        layer(options.kernels)
    if "loss" in options.parts:
        loss()
