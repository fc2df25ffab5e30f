"""`fuser-dist calibrate`: measures the machine for the cost model."""

import argparse
import shlex
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from fuser_dist.frontend.calibration import calibrate
from fuser_dist.frontend.peer_trial import Trial, try_peer_memory
from fuser_dist.frontend.session import current_session
from fuser_dist.ir.target import Rates, peer_setting


def register(commands: Any) -> None:
    parser = commands.add_parser("calibrate", help="measure compute, memory and links under mpirun")
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("target.json"),
        metavar="FILE",
        help="default: target.json",
    )
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    session, rates = current_session(), calibrate()
    shared = session.backend.is_shared  # every rank must ask
    trial = Trial("FUSER_DIST_PEER is 0")
    if session.backend.target.backend != "cuda":
        trial = Trial("it needs GPUs")
    elif peer_setting() is not False:
        trial = try_peer_memory(min(rates.node_ranks, session.world.size))
    rates = replace(rates, peer=not trial.objection)
    if session.world.rank:
        return
    print(f"{'':18}{'this machine':>12}{'default':>12}")
    for (name, value), default in zip(asdict(rates).items(), asdict(Rates()).values(), strict=True):
        if not isinstance(value, bool):
            print(f"{name:18}{value:12.3g}{default:12.3g}")
    if shared:
        print("ranks share a GPU and take turns on it, so these rates mean nothing")
    print(trial)
    rates.save(options.output)
    print(
        f"to plan with them: export FUSER_DIST_TARGET={shlex.quote(str(options.output.resolve()))}"
    )
