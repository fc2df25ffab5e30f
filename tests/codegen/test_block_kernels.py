from dataclasses import replace

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist.ir.target import Target
from fuser_dist.models.block import SIZES, abstract_inputs, block
from fuser_dist.runtime.nvrtc import compile_source
from fuser_dist.testing import run_ranks
from tests.models.block_oracle import PLAIN, check_block
from tests.support import BF16, mesh_of


@pytest.mark.parametrize(("parallel", "dtype"), [("tp", np.float32), ("sp", BF16)])
def test_the_source_of_the_block_matches_pytorch(parallel, dtype):
    config = replace(PLAIN, residual_dropout=0.3)
    run_ranks(2, lambda: check_block(mesh_of(2), parallel, dtype, config))


@pytest.mark.parametrize(
    "target", [Target(), Target("cuda", 80, 108, 163 * 1024)], ids=["sm_90", "sm_80"]
)
def test_every_kernel_of_the_block_compiles(target, monkeypatch):
    monkeypatch.setattr("fuser_dist.frontend.vjp.planned_for", lambda rank, _: (rank, target))
    step, sources = fuser.jit(block, static_argnames="config"), set()
    for size, parallel in [("gpt3", "tp"), ("gpt3", "sp"), ("tiny", "sp")]:
        inputs = abstract_inputs(SIZES[size], mesh_of(8), parallel, 1, BF16)
        for plan in fuser.vjp_plans(step, *inputs, 0, SIZES[size], rank=0):
            sources |= {kernel.source for kernel in plan.kernels if kernel.source}
    assert len(sources) > 10
    for source in sources:
        assert compile_source(source, target.arch).startswith(b"\x7fELF")
