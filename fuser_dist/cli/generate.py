"""`fuser-dist generate`: continues texts with a Hugging Face checkpoint, on all ranks."""

import argparse
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import fuser_dist as fuser
from fuser_dist.cli.block_options import DTYPES, positive
from fuser_dist.frontend.session import current_session
from fuser_dist.models import Checkpoint, generate


def text(argument: str) -> str:
    """Refuses bytes that the locale could not decode."""
    return argument.encode().decode()


def register(commands: Any) -> None:
    parser = commands.add_parser("generate", help="continue texts with a language model")
    add = parser.add_argument
    add("--model", required=True, metavar="NAME_OR_FOLDER", help="a Hugging Face checkpoint")
    add("--prompt", required=True, type=text, action="append", metavar="TEXT", help="one or more")
    add("--chat", action="store_true", help="answer each prompt, through the chat template")
    add("--tokens", type=positive, default=20, help="the most tokens to add (default: 20)")
    add("--temperature", type=float, default=0.0, help="default: 0, the likeliest token")
    add("--top-k", type=positive, help="draw from this many of the likeliest tokens")
    add("--top-p", type=float, help="draw from the likeliest tokens that make up this probability")
    add("--seed", type=int, default=0, help="of the draws (default: 0)")
    add("--dtype", choices=DTYPES, help="default: the checkpoint's on GPUs, else float32")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    world, checkpoint = fuser.world(), Checkpoint(options.model)
    tokenizer, stop = checkpoint.tokenizer, checkpoint.stop_tokens
    encode = checkpoint.chat if options.chat else lambda own: tokenizer.encode(own).ids
    # A template may hold the time of day, on which ranks need not agree.
    prompts = world.allgather([encode(own) for own in options.prompt])[0]
    on_cpu = current_session().backend.target.backend == "cpu"
    dtype = DTYPES.get(options.dtype or ("float32" if on_cpu else ""))
    weights = checkpoint.weights(fuser.DeviceMesh(range(world.size)), dtype)
    sampling = options.temperature, options.top_k, options.top_p, options.seed
    steps = generate(checkpoint.model, weights, prompts, options.tokens, stop, *sampling)
    for piece in as_text(tokenizer, [[] if options.chat else own for own in prompts], steps):
        if world.rank == 0:
            print(piece, end="", flush=True)


def as_text(
    tokenizer: Any, starts: Sequence[Sequence[int]], steps: Iterable[Sequence[int | None]]
) -> Iterator[str]:
    """The rows' texts one after another, each piece as soon as it is sure."""
    rows, current, shown = [list(start) for start in starts], 0, 0

    def news(has_ended: Sequence[bool]) -> Iterator[str]:
        nonlocal current, shown
        while current < len(rows):
            whole = tokenizer.decode(rows[current])
            if not has_ended[current]:
                sure = whole.rstrip("\N{REPLACEMENT CHARACTER}")  # a token may end within a letter
                yield sure[shown:]
                shown = max(shown, len(sure))
                return
            current += 1
            yield whole[shown:] + ("\n\n" if current < len(rows) else "\n")
            shown = 0

    for tokens in steps:
        for row, token in zip(rows, tokens, strict=True):
            row += [] if token is None else [token]
        yield from news([token is None for token in tokens])
    yield from news([True] * len(rows))
