"""`fuser-dist transformer`: times a block, forward and backward."""

import argparse
import json
import statistics
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import fuser_dist as fuser
from fuser_dist.cli.block_options import (
    RANKS_STOOD_FOR,
    add_block_options,
    chosen_inputs,
    chosen_mesh,
    positive,
)
from fuser_dist.frontend.calibration import nodes
from fuser_dist.frontend.peer_trial import try_peer_memory
from fuser_dist.frontend.profiling import Profile, profile
from fuser_dist.frontend.session import current_session
from fuser_dist.frontend.timing import emulate_links
from fuser_dist.ir.target import changed_rates, current_rates, peer_setting
from fuser_dist.models.block import SIZES, BlockConfig, block, random_like, random_parameters
from fuser_dist.models.block_reference import reference_block

REPORT_VERSION = 2  # version 1 is the same without `peer` and `transports`
_WAYS = ("forward", "backward")
_SETTINGS = (
    "backend",
    "mesh",
    "size",
    "parallel",
    "dtype",
    "batch",
    "as_rank",
    "emulate_links",
    "overlap",
    "peer",
)


def register(commands: Any) -> None:
    parser = commands.add_parser("transformer", help="time a transformer block under mpirun")
    add_block_options(parser, "gpt3 on GPUs, else tiny", "all ranks")
    add = parser.add_argument
    add("--runs", type=positive, default=20, help="timed runs in each direction")
    add("--as-rank", type=int, metavar="R", help="run one rank of the mesh (default: of 8) alone")
    add("--emulate-links", action="store_true", help="with --as-rank: give collectives their time")
    add("--trace", type=Path, metavar="FILE", help="write all ranks' steps there, for Perfetto")
    add("--compare", type=Path, metavar="OLD.json", help="show an earlier report beside this one")
    add("--json", type=Path, metavar="FILE", help="also write the report there")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    alone = options.as_rank is not None
    if alone and fuser.world().size > 1:
        raise fuser.RankError("--as-rank runs in one process: start it without a launcher")
    if options.emulate_links and not alone:
        raise fuser.RankError("--emulate-links needs --as-rank")
    if alone and not options.emulate_links and options.overlap is True:
        options.overlap = False  # there is nothing to hide
    prints = fuser.world().rank == 0
    old = _read_report(options.compare) if options.compare and prints else None
    mesh = chosen_mesh(options, RANKS_STOOD_FOR if alone else fuser.world().size)
    with fuser.testing.as_rank(options.as_rank, mesh.size) if alone else nullcontext():
        report, steps = _measure(options, mesh)
    if prints:
        print(_as_text(report), flush=True)
    if fuser.world().size > 1 and report["backend"] == "cuda" and peer_setting() is not False:
        report["transports"] = _both_transports(options, mesh, report, prints)
    if prints:
        if old:
            print(_compared(old, report))
        if options.json:
            options.json.write_text(json.dumps(report, indent=2) + "\n")
        if options.trace:
            steps.write_trace(options.trace)


def _read_report(path: Path) -> dict[str, Any]:
    try:
        report: dict[str, Any] = json.loads(path.read_bytes())
        if report["version"] not in (1, REPORT_VERSION):
            raise ValueError(f"it has version {report['version']!r}, not 1 or {REPORT_VERSION}")
        if not all(report[way]["max_of_min_ms"] > 0 for way in _WAYS):
            raise ValueError("its times are not positive")
    except (ValueError, KeyError, TypeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise fuser.FuserError(f"--compare: {path} is no report of --json: {cause}") from None
    return {"peer": False} | report


def _both_transports(
    options: argparse.Namespace, mesh: fuser.DeviceMesh, report: dict[str, Any], prints: bool
) -> dict[str, Any]:
    """Checks peer memory, and times the block with the transport that `report` did not use."""
    node_ranks = nodes().extent("x")
    trial = try_peer_memory(node_ranks)
    reports = {report["peer"]: report}
    if trial.is_right or report["peer"]:
        with changed_rates(peer=not report["peer"], node_ranks=node_ranks):
            reports[not report["peer"]] = _measure(options, mesh)[0]
    times = {
        "peer" if peer else "nccl": {way: own[way]["max_of_min_ms"] for way in _WAYS}
        for peer, own in sorted(reports.items())
    }
    if prints:
        print(trial)
        for name, own in times.items():
            title = "peer memory" if name == "peer" else "NCCL"
            print(
                "with {}: forward {forward:.3f} ms, backward {backward:.3f} ms".format(title, **own)
            )
    return times | {"objection": trial.objection}


def _measure(options: argparse.Namespace, mesh: fuser.DeviceMesh) -> tuple[dict[str, Any], Profile]:
    session, alone = current_session(), options.as_rank is not None
    session.check_mesh(mesh, "the block")
    backend = session.backend.target.backend
    options.size = options.size or ("gpt3" if backend == "cuda" else "tiny")
    config = SIZES[options.size]
    like_x, like_parameters = chosen_inputs(options, mesh)
    x, cotangent = random_like(like_x, 1), random_like(like_x, 2)
    parameters = random_parameters(like_parameters)
    step = fuser.jit(block, static_argnames="config", overlap=options.overlap)

    notes = []
    if options.emulate_links:
        emulate_links()
        rate = session.backend.target.rates.link_bytes / 1e9
        notes.append(
            f"rank {options.as_rank} of {mesh.size} alone: emulated links of {rate:.3g} GB/s"
        )
    elif alone:
        notes.append(f"rank {options.as_rank} of {mesh.size} alone: collectives are left out")
    elif options.size == "tiny":
        error = _check(step, x, parameters, cotangent, config)
        notes.append(f"output and 13 gradients match a float64 reference to {error:.1e}")
    shared = session.backend.is_shared
    if shared:
        notes.append("ranks share a GPU and take turns on it, so these times mean nothing")

    _, pullback = fuser.vjp(step, x, parameters, 0, config)
    timings = {
        "forward": fuser.benchmark(lambda: fuser.vjp(step, x, parameters, 0, config), options.runs),
        "backward": fuser.benchmark(lambda: pullback(cotangent), options.runs),
    }
    steps = profile(lambda: fuser.vjp(step, x, parameters, 0, config)[1](cotangent))
    lagging, compute = None if shared else steps.lagging_rank, steps.compute_ms_by_rank
    if lagging is not None:
        others = statistics.median(ms for rank, ms in compute.items() if rank != lagging)
        notes.append(
            f"rank {lagging} lags: its kernels take {compute[lagging]:.3f} ms, "
            f"the others' about {others:.3f}"
        )

    with session.planning():
        options.peer = current_rates().peer
    settings = vars(options) | {"backend": backend, "mesh": list(mesh.shape), "batch": x.shape[0]}
    report = {"version": REPORT_VERSION} | {name: settings[name] for name in _SETTINGS}
    report |= {"notes": notes, "lagging_rank": lagging, "compute_ms_by_rank": [*compute.values()]}
    shown = ("min_ms_by_rank", "median_ms_by_rank", "max_of_min_ms")
    report |= {way: {name: getattr(t, name) for name in shown} for way, t in timings.items()}
    return report, steps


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
        + f", mesh {mesh}"
        + ", peer memory" * report["peer"],
        *report["notes"],
        "rank  forward min   median  backward min   median  (ms)",
    ]
    columns = [way[name] for way in ways for name in ("min_ms_by_rank", "median_ms_by_rank")]
    for rank, row in enumerate(zip(*columns, strict=True), report["as_rank"] or 0):
        lines.append("{:4}  {:11.3f} {:8.3f}  {:12.3f} {:8.3f}".format(rank, *row))
    slowest = (way["max_of_min_ms"] for way in ways)
    headline = "maximum over ranks of the minimum: forward {:.3f} ms, backward {:.3f} ms"
    return "\n".join([*lines, headline.format(*slowest) + " (emulated)" * report["emulate_links"]])


def _compared(old: dict[str, Any], new: dict[str, Any]) -> str:
    lines = [f"{'max of min, ms':16}{'old':>10}{'new':>10}{'new / old':>11}"]
    for way in _WAYS:
        before, now = old[way]["max_of_min_ms"], new[way]["max_of_min_ms"]
        lines.append(f"{way:16}{before:10.3f}{now:10.3f}{now / before:11.2f}")
    for name in _SETTINGS:
        before, now = json.dumps(old.get(name)), json.dumps(new[name])
        if before != now or (name == "emulate_links" and new[name]):
            lines.append(f"{name:16}{before:>10}{now:>10}")
    return "\n".join(lines)
