"""`fuser-dist generate`: continues a text with a Hugging Face checkpoint, on all ranks."""

import argparse
from typing import Any

import fuser_dist as fuser
from fuser_dist.cli.block_options import DTYPES, positive
from fuser_dist.frontend.session import current_session
from fuser_dist.models import Checkpoint, generate


def text(argument: str) -> str:
    """Refuses bytes that the locale could not decode."""
    return argument.encode().decode()


def register(commands: Any) -> None:
    parser = commands.add_parser("generate", help="continue a text with GPT-2 or Llama, greedily")
    add = parser.add_argument
    add("--model", required=True, metavar="NAME_OR_FOLDER", help="a Hugging Face checkpoint")
    add("--prompt", required=True, type=text, metavar="TEXT")
    add("--tokens", type=positive, default=20, help="the most tokens to add (default: 20)")
    add("--dtype", choices=DTYPES, help="default: the checkpoint's on GPUs, else float32")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    world, checkpoint = fuser.world(), Checkpoint(options.model)
    tokenizer = checkpoint.tokenizer
    prompt = tokenizer.encode(options.prompt).ids
    on_cpu = current_session().backend.target.backend == "cpu"
    dtype = DTYPES.get(options.dtype or ("float32" if on_cpu else ""))
    weights = checkpoint.weights(fuser.DeviceMesh(range(world.size)), dtype)
    tokens = generate(checkpoint.model, weights, prompt, options.tokens, checkpoint.stop_tokens)
    whole = tokenizer.decode([*prompt, *tokens])
    if world.rank == 0:
        print(whole)
