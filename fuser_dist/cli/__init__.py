"""The `fuser-dist` command. Each module here with a `register` function is one subcommand."""

import argparse
import importlib
import io
import os
import pkgutil
import sys
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stderr, redirect_stdout, suppress

from fuser_dist.collectives.communicator import world
from fuser_dist.collectives.processes import ProcessNetwork
from fuser_dist.errors import BackendError, FuserError


def main(argv: Sequence[str] | None = None) -> int:
    network = _launched()
    with ExitStack() as quiet:
        if network and network.rank > 0:  # rank 0 prints the same help or usage
            quiet.enter_context(redirect_stdout(io.StringIO()))
            quiet.enter_context(redirect_stderr(io.StringIO()))
        options = _parser().parse_args(argv)
    try:
        status = int(options.run(options) or 0)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        message, status = "interrupted", 130
    except (FuserError, OSError, MemoryError) as error:
        message, status = str(getattr(error, "message", error)) or "out of memory", 1
    if network:
        network.job.fail(f"rank {network.rank} failed: {message}", status)
    print(f"fuser-dist: {message}", file=sys.stderr)
    return status


def _launched() -> ProcessNetwork | None:
    with suppress(BackendError):
        if isinstance(network := world().network, ProcessNetwork):
            return network
    return None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fuser-dist", description="A distributed fusion compiler and runtime."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for found in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{found.name}")
        if hasattr(module, "register"):
            module.register(commands)
    return parser
