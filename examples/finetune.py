"""Fine-tunes a language model on a text file, and continues from --output if it holds a run.

mpiexec -n 4 python examples/finetune.py --model openai-community/gpt2 --text book.txt \
    --output tuned --data-parallel 2
"""

import argparse
import math
import sys
import time
from pathlib import Path

import numpy as np
from tqdm import tqdm

import fuser_dist as fuser
from fuser_dist import models

# The share of the rate that is left after a share of the steps.
SCHEDULES = {
    "constant": lambda done: 1,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--model", required=True, help="a Hugging Face checkpoint's name or folder")
    add("--text", required=True, type=Path, help="a UTF-8 file")
    add("--output", required=True, type=Path, help="the folder to save to and resume from")
    add("--steps", type=positive, default=100, help="in all, with those of earlier runs")
    add("--batch", type=positive, default=4, help="sequences in a step, over all ranks")
    add("--length", type=positive, default=128, help="tokens in a sequence")
    add("--rate", type=float, default=5e-5, help="the learning rate")
    add("--warmup", type=int, default=0, help="steps over which the rate rises from 0")
    add("--schedule", choices=SCHEDULES, default="constant", help="of the rate, after the warm-up")
    add("--export", type=Path, help="a folder for the final weights alone, in --dtype")
    add("--save-every", type=positive, default=50, help="steps between saves")
    add("--data-parallel", type=positive, default=1, help="the other ranks are tensor parallel")
    add("--stored", action="store_true", help="also cut the weights over the data-parallel ranks")
    add(
        "--stages", type=positive, default=1, help="of a pipeline, each with its share of the ranks"
    )
    add("--interleave", type=positive, default=1, help="runs of layers that each stage gets")
    add("--experts", choices=("x", "y"), help="deal them over the tensor or data parallel ranks")
    add(
        "--sequence-parallel",
        action="store_true",
        help="cut sequences over the tensor parallel ranks",
    )
    add("--microbatches", type=positive, default=1, help="in a step")
    add("--recompute", action="store_true", help="keep only each layer's input for backward")
    add("--precision", choices=("tf32", "fp8"), help="of the layers' products")
    add("--narrow-sums", action="store_true", help="add the ranks' gradients in --dtype")
    add(
        "--packed",
        action="store_true",
        help="keep attention within a document, up to its stop token",
    )
    add("--dtype", choices=("float32", "bfloat16"), default="float32", help="of the activations")
    add("--seed", type=int, default=0, help="of the batches")
    return parser.parse_args()


def read_tokens(options, tokenizer):
    try:
        text = options.text.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise fuser.FuserError(f"{options.text} is not UTF-8: {error}") from None
    tokens = np.array(tokenizer.encode(text).ids)
    if len(tokens) <= options.length:
        raise fuser.FuserError(
            f"{options.text} has {len(tokens)} tokens, too few for --length {options.length}"
        )
    return tokens


def batch_at(step, tokens, options):
    """Inputs and labels. They depend on the step alone, so a resumed run sees the same ones."""
    rng = np.random.default_rng([options.seed, step])
    starts = rng.integers(len(tokens) - options.length, size=(options.batch, 1))
    windows = tokens[starts + np.arange(options.length + 1)]
    return windows[:, :-1], windows[:, 1:]


def rate_at(step, options):
    if step < options.warmup:
        return options.rate * (step + 1) / options.warmup
    done = (step - options.warmup) / (options.steps - options.warmup)
    return options.rate * SCHEDULES[options.schedule](done)


def stage_meshes(options):
    """In each, "y" is data parallel and "x" tensor parallel."""
    ranks, groups = fuser.world().size, options.stages * options.data_parallel
    if ranks % groups:
        stages = f" times --stages {options.stages}" * (options.stages > 1)
        raise fuser.FuserError(
            f"--data-parallel {options.data_parallel}{stages} does not divide the {ranks} ranks"
        )
    grid = np.arange(ranks).reshape(options.stages, options.data_parallel, -1)
    return [fuser.DeviceMesh(own) for own in grid] * options.interleave


def train(state, step, tokens, source, mesh, options):
    """One step. Gives the next state, the loss and the gradient's norm."""
    inputs, labels = batch_at(step, tokens, options)
    spec, documents = ("y", "x" if options.sequence_parallel else None), None
    if options.packed:
        ends = np.isin(inputs, source.stop_tokens)
        documents = fuser.shard(np.cumsum(ends, 1) - ends, mesh, spec)
    state, loss, metrics = models.train_step(
        source.model,
        state,
        fuser.shard(inputs, mesh, spec),
        fuser.shard(labels, mesh, spec),
        rate_at(step, options),
        dtype=np.dtype(options.dtype),
        microbatches=options.microbatches,
        recompute=options.recompute,
        precision=options.precision,
        documents=documents,
        narrow_sums=options.narrow_sums,
        metrics=True,
    )
    return state, loss.gather().item(), metrics.gradient_norm.gather().item()


def main(options):
    meshes, stored = stage_meshes(options), "y" if options.stored else None
    source = models.Checkpoint(options.model)
    tokens = read_tokens(options, source.tokenizer)
    state = models.load_state(source, options.output, meshes, stored, options.experts)
    if state is None:
        weights = source.weights(meshes, np.float32, stored, experts=options.experts)
        state = models.new_state(weights)
    for folder in filter(None, (options.output, options.export)):
        folder.mkdir(parents=True, exist_ok=True)  # fail now if it cannot be made

    done, quiet = state.step.gather().item(), fuser.world().rank != 0
    bar = tqdm(range(done, options.steps), initial=done, total=options.steps, disable=quiet)
    for step in bar:
        start = time.perf_counter()
        state, loss, norm = train(state, step, tokens, source, meshes[0], options)
        speed = options.batch * options.length / (time.perf_counter() - start)
        if not np.isfinite(loss):
            raise fuser.FuserError(f"the loss of step {step + 1} is {loss}: try a lower --rate")
        bar.set_postfix_str(f"gradient norm {norm:.3g}, {speed:,.0f} tokens/s", refresh=False)
        if not quiet:
            bar.write(f"step {step + 1} loss {loss:.6f}")
        if (step + 1) % options.save_every == 0 or step + 1 == options.steps:
            models.save_state(state, source, options.output)
    if options.export:
        models.export(state.weights, source, options.export, np.dtype(options.dtype))


if __name__ == "__main__":
    try:
        main(parse_options())
    except (fuser.FuserError, OSError) as error:
        sys.exit(f"finetune: {getattr(error, 'message', error)}")
