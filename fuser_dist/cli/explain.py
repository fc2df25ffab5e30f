"""`fuser-dist explain`: shows the block's plans without running them."""

import argparse
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import tostring

import fuser_dist as fuser
from fuser_dist.cli.block_options import (
    RANKS_STOOD_FOR,
    add_block_options,
    chosen_inputs,
    chosen_mesh,
)
from fuser_dist.models.block import SIZES, block
from fuser_dist.report.page import page
from fuser_dist.report.pictures import timelines
from fuser_dist.runtime.choice import BACKENDS


def register(commands: Any) -> None:
    parser = commands.add_parser("explain", help="show a transformer block's plan; needs no GPU")
    add_block_options(parser, "gpt3", f"the job's ranks, or {RANKS_STOOD_FOR} without a launcher")
    add = parser.add_argument
    add("--rank", type=int, default=0, help="whose plan to show (default: 0)")
    add("--backend", choices=BACKENDS, default="cuda")
    add("--tensors", action="store_true", help="also list every intermediate tensor")
    add("--html", type=Path, metavar="FILE", help="also write a page with pictures")
    add("--svg", type=Path, metavar="FILE", help="also write the timeline, beside the serial one")
    parser.set_defaults(run=run, size="gpt3")


def run(options: argparse.Namespace) -> None:
    world = fuser.world()
    mesh = chosen_mesh(options, world.size if world.size > 1 else RANKS_STOOD_FOR)
    if options.rank not in mesh:
        raise fuser.RankError(f"--rank {options.rank} is not one of the mesh's {mesh.size} ranks")
    if world.rank:
        return

    def planned(overlap: bool | int) -> dict[str, fuser.Plan]:
        step = fuser.jit(block, static_argnames="config", overlap=overlap)
        arguments = *chosen_inputs(options, mesh), 0, SIZES[options.size]
        both = fuser.vjp_plans(step, *arguments, rank=options.rank, backend=options.backend)
        return dict(zip(("forward", "backward"), both, strict=True))

    plans, shape = planned(options.overlap), "x".join(map(str, mesh.shape))
    title = f"{options.size} block, {options.parallel}, {options.dtype}, mesh {shape}"
    if options.html:
        options.html.write_text(page(title, plans), "utf-8", "replace")
    if options.svg:
        bands = {}
        for way, serial in planned(False).items():
            bands[f"{way}, serial"] = serial
            bands |= {f"{way}, overlapped": plans[way]} if options.overlap else {}
        options.svg.write_text(tostring(timelines(bands), "unicode") + "\n", "utf-8", "replace")
    print(title)
    for way, plan in plans.items():
        print(f"\n{way} {plan.explain(options.tensors)}")
