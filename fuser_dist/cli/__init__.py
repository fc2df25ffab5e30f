"""The `fuser-dist` command. Each module here with a `register` function is one subcommand."""

import argparse
import importlib
import pkgutil
import sys
from collections.abc import Sequence

from fuser_dist.errors import FuserError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="fuser-dist", description="A distributed fusion compiler and runtime."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for found in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{found.name}")
        if hasattr(module, "register"):
            module.register(commands)
    options = parser.parse_args(argv)
    try:
        return int(options.run(options) or 0)
    except (FuserError, OSError) as error:
        print(f"fuser-dist: {getattr(error, 'message', error)}", file=sys.stderr)
        return 1
