"""Fine-tunes GPT-2 or Llama on a text file, and continues from --output if it holds a run.

mpiexec -n 4 python examples/finetune.py --model openai-community/gpt2 --text book.txt \
    --output tuned --data-parallel 2
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from tqdm import tqdm

import fuser_dist as fuser
from fuser_dist import models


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
    add("--save-every", type=positive, default=50, help="steps between saves")
    add("--data-parallel", type=positive, default=1, help="the other ranks are tensor parallel")
    add("--stored", action="store_true", help="also cut the weights over the data-parallel ranks")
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


def main(options):
    world = fuser.world()
    if world.size % options.data_parallel:
        raise fuser.FuserError(
            f"--data-parallel {options.data_parallel} does not divide the {world.size} ranks"
        )
    ranks = np.arange(world.size).reshape(options.data_parallel, -1)
    mesh = fuser.DeviceMesh(ranks)  # "y" is data parallel and "x" tensor parallel
    stored = "y" if options.stored else None

    source = models.Checkpoint(options.model)
    tokens = read_tokens(options, source.tokenizer)
    state = models.load_state(source, options.output, mesh, stored)
    if state is None:
        state = models.new_state(source.weights(mesh, np.float32, stored))
    options.output.mkdir(parents=True, exist_ok=True)  # fail now if it cannot be made

    done, quiet = state.step.item(), world.rank != 0
    bar = tqdm(range(done, options.steps), initial=done, total=options.steps, disable=quiet)
    for step in bar:
        inputs, labels = (
            fuser.shard(x, mesh, ("y", None)) for x in batch_at(step, tokens, options)
        )
        state, loss = models.train_step(
            source.model, state, inputs, labels, options.rate, dtype=np.dtype(options.dtype)
        )
        loss = loss.item()
        if not np.isfinite(loss):
            raise fuser.FuserError(f"the loss of step {step + 1} is {loss}: try a lower --rate")
        if not quiet:
            bar.write(f"step {step + 1} loss {loss:.6f}")
        if (step + 1) % options.save_every == 0 or step + 1 == options.steps:
            models.save_state(state, source, options.output)


if __name__ == "__main__":
    try:
        main(parse_options())
    except (fuser.FuserError, OSError) as error:
        sys.exit(f"finetune: {getattr(error, 'message', error)}")
