"""Random programs on up to three meshes, as a loop and unrolled.

`tests/ops/test_programs.py` checks the unrolled kind against PyTorch. `FUSER_DIST_FUZZ_CASES` sets
25 times their number.
"""

import os

import numpy as np
import pytest
import torch

import fuser_dist as fuser
from fuser_dist import DeviceMesh, ops
from fuser_dist.testing import run_ranks
from tests.ops import programs
from tests.ops.steps import FLOATS

CASES = int(os.environ.get("FUSER_DIST_FUZZ_CASES", "300")) // 25
NAMES = (*programs.STEPS, *programs.COMMON, *["reshard"] * 20)
STAGES = [[[0, 1], [3, 2], [4]], [[0], [1], [2]], [[[0, 1], [2, 3]], [4, 5], [0, 1]]]


@pytest.mark.parametrize("seed", range(CASES))
def test_a_loop_gives_what_its_unrolled_form_does(seed, monkeypatch):
    if seed % 4:  # mostly meshes that share no rank, which random ones seldom are
        meshes = map(DeviceMesh, STAGES[seed % 3])
        monkeypatch.setattr(programs, "random_mesh", lambda *_: next(meshes))
    program, count = programs.Program(seed, 10, (2, 2), torch.float64, NAMES), 2 + seed % 5
    varies = [v.dtype in FLOATS and program.rng.random() < 0.5 for v in program.inputs]
    body = fuser.checkpoint(program) if program.form == "checkpoint" else program

    def loss(arguments, scale):
        scale = ops.sum(scale)
        outputs = body(*(x * scale if own else x for x, own in zip(arguments, varies, strict=True)))
        floats = [x for x in outputs if x.dtype == np.float64]
        return sum((ops.sum(ops.sin(x)) for x in floats), scale), outputs

    looped = fuser.value_and_grad(loss, 0, True, count, 1)

    def unrolled(*args):
        return fuser.vjp(lambda: looped(*args))[0]

    def on_rank():
        args = [value.placed() for value in program.inputs], 1 - np.arange(count) / 16
        got, wanted = (fuser.jit(f, overlap=program.overlap)(*args) for f in (looped, unrolled))
        fuser.tree_map(compare, got, wanted)

    exact = all(value.dtype == torch.float64 for value in program.values if value.dtype in FLOATS)

    def compare(got, wanted):
        if wanted is not None:
            assert got.dtype == wanted.dtype
            got, wanted = (x.gather().astype(np.float64) for x in (got, wanted))
            tolerance = 1e-8 if exact else 0.05
            np.testing.assert_allclose(got, wanted, tolerance, tolerance, err_msg=str(program))

    run_ranks(1 + max(mesh.last_rank for mesh in program.meshes), on_rank)
