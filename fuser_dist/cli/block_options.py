"""The options that choose a transformer block and how it lies on the ranks."""

import argparse
import math
import re
from typing import Any

import ml_dtypes
import numpy as np

import fuser_dist as fuser
from fuser_dist.mesh.device_mesh import MAX_RANKS
from fuser_dist.models.block import SIZES, abstract_inputs

RANKS_STOOD_FOR = 8  # by one process, unless --mesh says otherwise
DTYPES = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16, "float32": np.float32}


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, got {text!r}")
    return int(text)


def _mesh_shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9]\d*([xX][1-9]\d*)?", text.strip()):
        raise argparse.ArgumentTypeError(f"expected a mesh such as 8 or 2x4, got {text!r}")
    shape = tuple(map(int, text.lower().split("x")))
    if math.prod(shape) > MAX_RANKS:
        raise argparse.ArgumentTypeError(f"a mesh has at most {MAX_RANKS} ranks, got {text!r}")
    return shape


def add_block_options(
    parser: argparse.ArgumentParser, default_size: str, default_mesh: str
) -> None:
    add = parser.add_argument
    add("--size", choices=SIZES, help=f"default: {default_size}")
    add("--parallel", choices=("tp", "sp"), default="tp", help="sp also cuts the sequence")
    add(
        "--mesh",
        type=_mesh_shape,
        help=f"such as 8, or 2x4 for data x tensor; default: {default_mesh}",
    )
    add("--batch", type=positive, help="default: one for each data-parallel rank")
    add("--dtype", choices=DTYPES, default="bfloat16")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--serial", dest="overlap", action="store_false", help="overlap nothing")
    either("--chunks", dest="overlap", type=positive, metavar="N", help="default: by cost model")
    parser.set_defaults(overlap=True)


def chosen_mesh(options: argparse.Namespace, ranks: int) -> fuser.DeviceMesh:
    shape = options.mesh or (ranks,)
    return fuser.DeviceMesh(np.arange(math.prod(shape)).reshape(shape))


def chosen_inputs(options: argparse.Namespace, mesh: fuser.DeviceMesh) -> tuple[Any, Any]:
    batch = options.batch or mesh.size // mesh.shape[-1]
    return abstract_inputs(
        SIZES[options.size], mesh, options.parallel, batch, DTYPES[options.dtype]
    )
