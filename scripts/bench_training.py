"""Times the training step of Llama 3 8B as rank 0 of 8 under FSDP, with emulated links.

python scripts/bench_training.py [bfloat16] [fp8] [packed] [narrow]   # with those options
python scripts/bench_training.py torch       # both sides on one GPU, with as many layers as fit
python scripts/bench_training.py estimates   # of larger jobs, by the cost model; needs no GPU

Steps follow each other without a rest, as in a real run, and are timed by the clock.
"""

import argparse
import gc
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from bench_llama import (
    BF16,
    RATE,
    SIZES,
    loop_ms,
    our_training,
    print_profile,
    random_weights,
    training_inputs,
)

import fuser_dist as fuser
from fuser_dist import models
from fuser_dist.frontend.timing import emulate_links

RANKS, DOCUMENTS, WARM_STEPS = 8, 8, 2
VARIANTS: dict[str, dict[str, Any]] = {
    "bfloat16": {},
    "fp8": {"precision": "fp8"},
    "packed": {},
    "narrow": {"narrow_sums": True},
}
LARGE = replace(
    SIZES["8b"],
    hidden_size=8192,
    intermediate_size=28672,
    num_hidden_layers=80,
    num_attention_heads=64,
)


class Layout(NamedTuple):
    """The weights are stored over "y", and tensor parallel over "x"."""

    name: str
    model: models.Llama
    mesh: tuple[int, ...]  # stages, y and x
    tokens: tuple[int, int]
    spec: tuple[Any, Any]
    options: dict[str, Any]


BATCH, RECOMPUTE, MANY = (128, 8192), {"recompute": True}, {"microbatches": 128}
LAYOUTS = [
    Layout("8B, FSDP 8", SIZES["8b"], (1, 8, 1), (8, 8192), ("y", None), {}),
    Layout("70B, FSDP 128", LARGE, (1, 128, 1), BATCH, ("y", None), RECOMPUTE),
    Layout("70B, FSDP 16, tensor 8", LARGE, (1, 16, 8), BATCH, ("y", "x"), RECOMPUTE),
    Layout("70B, 16 stages, tensor 8", LARGE, (16, 1, 8), BATCH, (None, "x"), MANY),
    Layout("8B, 128k, context 32", SIZES["8b"], (1, 32, 1), (1, 2**17), (None, "y"), {}),
]


def report(name: str, step: Any, tokens: int, options: argparse.Namespace) -> None:
    loop_ms(step, WARM_STEPS)  # the second run at the same addresses becomes a graph
    ms = loop_ms(step, options.runs)
    print(f"{name:28} {ms:8.1f} ms {tokens / ms * 1e3:8,.0f} tokens a second", flush=True)


def one_rank(variant: str, options: argparse.Namespace) -> None:
    model = replace(SIZES[options.size], num_hidden_layers=options.layers)
    mesh, rng = fuser.DeviceMesh(np.arange(RANKS)[:, None]), np.random.default_rng(0)
    text = rng.integers(model.vocab_size, size=(RANKS, options.train_length + 1))
    # Documents end at random places.
    documents = np.cumsum(rng.random(text[:, 1:].shape) < DOCUMENTS / options.train_length, 1)
    tokens, labels, documents = (
        fuser.shard(x, mesh, ("y", None)) for x in (text[:, :-1], text[:, 1:], documents)
    )
    weights = random_weights(model, np.float32, mesh, "y")
    emulate_links()
    given = VARIANTS[variant] | ({"documents": documents} if variant == "packed" else {})
    step = our_training(model, weights, tokens, labels, **given)
    step()
    report(f"{variant}, {options.layers} layers", step, options.train_length, options)
    if not np.isfinite(step().item()):
        raise SystemExit("the loss is not finite, so the time means nothing")
    if options.profile:
        print_profile(step, 1, 0, None)


def beside_torch(options: argparse.Namespace) -> None:
    """torch.compile cannot stand in for one rank of many, so each side holds the whole state."""
    import llama_in_torch as peer

    model, losses = replace(SIZES[options.size], num_hidden_layers=options.torch_layers), []
    for side in ("torch.compile", "fuser_dist"):
        inputs = training_inputs(model, options)
        if side == "fuser_dist":
            step = our_training(model, *inputs)
        else:
            inputs = fuser.tree_map(peer.as_tensor, inputs)
            peer.free_memory()
            step = peer.training(model, *inputs, RATE)
        losses.append(step().item())
        report(f"{side}, {options.torch_layers} layers", step, options.train_length, options)
        del inputs, step
        peer.free_memory()
    print("first losses: {:.4f} and {:.4f}".format(*losses))


def estimates(options: argparse.Namespace) -> None:
    print(f"{'estimates, for rank 0':40} peak GB   step ms  tokens a second a GPU")
    for name, model, shape, size, spec, given in LAYOUTS:
        if options.layouts not in name:
            continue
        meshes = [fuser.DeviceMesh(own) for own in np.arange(np.prod(shape)).reshape(shape)]
        weights = model.abstract_weights(meshes, np.float32, "y")
        state = models.State(weights, weights, weights, fuser.ArraySpec((), np.int64, meshes[0]))
        tokens = fuser.ArraySpec(size, np.int64, meshes[0], spec)
        plan = models.train_step.plan(
            model, state, tokens, tokens, RATE, dtype=BF16, rank=0, backend="cuda", **given
        )
        seconds = plan.estimated_seconds
        rate = np.prod(size) / np.prod(shape) / seconds
        print(
            f"{name:40} {plan.peak_bytes / 1e9:7.1f} {seconds * 1e3:9.0f} {rate:9,.0f}", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add, parts = parser.add_argument, [*VARIANTS, "torch", "estimates"]
    add("parts", nargs="*", help=f"of {', '.join(parts)}; all by default")
    add("--size", choices=SIZES, default="8b")
    add("--layers", type=int, default=32)
    add("--torch-layers", type=int, default=8, help="of both sides in the part `torch`")
    add("--length", type=int, default=8192, dest="train_length", help="tokens a rank")
    add("--layouts", default="", help="estimate only those whose name has this in it")
    add("--profile", action="store_true", help="also list kernels and transfers by time")
    add("--runs", type=int, default=5)
    parser.set_defaults(train_batch=1)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    for part in options.parts or parts:
        if part in VARIANTS:
            with fuser.testing.as_rank(0, RANKS):
                one_rank(part, options)
        else:
            (beside_torch if part == "torch" else estimates)(options)
        gc.collect()


if __name__ == "__main__":
    main()
