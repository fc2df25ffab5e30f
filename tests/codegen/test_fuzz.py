"""FUSER_DIST_KERNEL_SEEDS="100 600" runs that range of programs in place of the usual ones."""

import os

import ml_dtypes
import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist.ir.target import Target
from tests.codegen.kernel_checks import on_device
from tests.codegen.random_products import ProductProgram
from tests.codegen.random_programs import Program
from tests.emulation import emulate
from tests.support import BACKEND, mesh_of

SEEDS = range(*map(int, os.environ.get("FUSER_DIST_KERNEL_SEEDS", "30").split()))
# Small devices take, for these sizes, the schedules that real ones take for large tensors.
TARGETS = [Target(), Target("cuda", 90, 1, 48 * 1024), Target("cuda", 80, 2, 64 * 1024)]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_programs_match_pytorch(seed, monkeypatch):
    if BACKEND == "cpu":
        emulate(monkeypatch, TARGETS[seed % len(TARGETS)])
    compare(Program(seed))


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) * 4 // 5])
def test_random_products_with_epilogues_match_pytorch(seed, monkeypatch):
    monkeypatch.setenv("FUSER_DIST_PRODUCTS", "generated")
    if BACKEND == "cpu":
        emulate(monkeypatch, Target(multiprocessors=[132, 2, 1, 6][seed % 4]))
    compare(ProductProgram(seed))


def compare(program):
    step = fuser.jit(program.run, donate_argnames=("arguments",) * program.donates)
    arguments = [fuser.from_local(on_device(a), mesh_of(1), None) for a in program.arrays]
    # Element by element, since a norm would hide one wrong tail or edge.
    rounding = max(float(ml_dtypes.finfo(dtype).eps) for dtype in program.dtypes)
    for got, wanted in zip(step(arguments), program.wanted(), strict=True):
        allowed = max(8 * rounding, 1e-4) * max(1, np.abs(wanted).max())
        np.testing.assert_allclose(
            got.gather().astype(np.float64), wanted, rtol=0, atol=allowed, err_msg=str(program)
        )
