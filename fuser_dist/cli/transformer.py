"""`fuser-dist transformer`: times a block, forward and backward."""

import argparse
import json
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import fuser_dist as fuser
from fuser_dist.cli.block_options import add_block_options, chosen_inputs, chosen_mesh, positive
from fuser_dist.frontend.session import current_session
from fuser_dist.models.block import SIZES, BlockConfig, block, random_like, random_parameters
from fuser_dist.models.block_reference import reference_block

REPORT_VERSION = 1
_RANKS_STOOD_FOR = 8


def register(commands: Any) -> None:
    parser = commands.add_parser("transformer", help="time a transformer block under mpirun")
    add_block_options(parser)
    add = parser.add_argument
    add("--runs", type=positive, default=20, help="timed runs in each direction")
    add("--as-rank", type=int, metavar="R", help="run one rank of the mesh (default: of 8) alone")
    add("--json", type=Path, metavar="FILE", help="also write the report there")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    alone = options.as_rank is not None
    if alone and fuser.world().size > 1:
        raise fuser.RankError("--as-rank runs in one process: start it without a launcher")
    mesh = chosen_mesh(options, _RANKS_STOOD_FOR if alone else fuser.world().size)
    with fuser.testing.as_rank(options.as_rank, mesh.size) if alone else nullcontext():
        report = _measure(options, mesh)
    if fuser.world().rank == 0:
        print(_as_text(report))
        if options.json:
            options.json.write_text(json.dumps(report, indent=2) + "\n")


def _measure(options: argparse.Namespace, mesh: fuser.DeviceMesh) -> dict[str, Any]:
    session, alone = current_session(), options.as_rank is not None
    session.check_mesh(mesh, "the block")
    backend = session.backend.target.backend
    options.size = options.size or ("gpt3" if backend == "cuda" else "tiny")
    config = SIZES[options.size]
    like_x, like_parameters = chosen_inputs(options, mesh)
    x, cotangent = random_like(like_x, 1), random_like(like_x, 2)
    parameters = random_parameters(like_parameters)
    step = fuser.jit(block, static_argnames="config")

    notes = []
    if alone:
        notes.append(f"rank {options.as_rank} of {mesh.size} alone: collectives are left out")
    elif options.size == "tiny":
        error = _check(step, x, parameters, cotangent, config)
        notes.append(f"output and 13 gradients match a float64 reference to {error:.1e}")
    if any(session.world.allgather(session.backend.is_shared)):
        notes.append("ranks share a GPU and take turns on it, so these times mean nothing")

    _, pullback = fuser.vjp(step, x, parameters, 0, config)
    timings = {
        "forward": fuser.benchmark(lambda: fuser.vjp(step, x, parameters, 0, config), options.runs),
        "backward": fuser.benchmark(lambda: pullback(cotangent), options.runs),
    }
    report = {"version": REPORT_VERSION, "backend": backend, "mesh": list(mesh.shape)}
    report |= {name: getattr(options, name) for name in ("size", "parallel", "dtype", "as_rank")}
    report |= {"batch": x.shape[0], "notes": notes}
    shown = ("min_ms_by_rank", "median_ms_by_rank", "max_of_min_ms")
    return report | {way: {name: getattr(t, name) for name in shown} for way, t in timings.items()}


def _check(step: Any, x: Any, parameters: Any, cotangent: Any, config: BlockConfig) -> float:
    """The largest relative error of the block without dropout."""
    plain = replace(config, residual_dropout=0.0, attention_dropout=0.0)
    y, pullback = fuser.vjp(step, x, parameters, 0, plain)
    dx, grads, *_ = pullback(cotangent)
    given = fuser.tree_map(lambda a: a.gather().astype(np.float64), (x, parameters, cotangent))
    wanted = reference_block(*given, heads=config.heads)
    errors = {
        name: float(np.linalg.norm(array.gather() - wanted[name]) / np.linalg.norm(wanted[name]))
        for name, array in {"output": y, "x": dx, **grads}.items()
    }
    limit = 1e-4 if x.dtype == np.float32 else 2e-2
    for name, error in errors.items():
        if not error <= limit:
            raise fuser.FuserError(f"the self-check failed: {name} is off by {error:.1e}")
    return max(errors.values())


def _as_text(report: dict[str, Any]) -> str:
    mesh = "x".join(map(str, report["mesh"]))
    ways = report["forward"], report["backward"]
    lines = [
        "{size} block, {parallel}, batch {batch}, {dtype}, {backend}".format(**report)
        + f", mesh {mesh}",
        *report["notes"],
        "rank  forward min   median  backward min   median  (ms)",
    ]
    columns = [way[name] for way in ways for name in ("min_ms_by_rank", "median_ms_by_rank")]
    for rank, row in enumerate(zip(*columns, strict=True), report["as_rank"] or 0):
        lines.append("{:4}  {:11.3f} {:8.3f}  {:12.3f} {:8.3f}".format(rank, *row))
    slowest = (way["max_of_min_ms"] for way in ways)
    headline = "maximum over ranks of the minimum: forward {:.3f} ms, backward {:.3f} ms"
    return "\n".join([*lines, headline.format(*slowest)])
