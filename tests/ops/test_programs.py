"""Values and gradients of random programs. `FUSER_DIST_FUZZ_CASES` sets how many are drawn."""

import math
import os
import zlib

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.ops.programs import Program
from tests.ops.steps import FLOATS, INTEGERS, STEPS
from tests.placing import MESH_SHAPES

CASES = int(os.environ.get("FUSER_DIST_FUZZ_CASES", "300"))


@pytest.mark.parametrize("name", STEPS)
def test_each_op_alone(name):
    cases = [((1,), torch.float64), ((3,), torch.float32), ((2, 2), torch.bfloat16)]
    for seed, (mesh_shape, dtype) in enumerate(cases):
        program = Program(seed, 1, mesh_shape, dtype, [name])
        assert program.steps[0][0] == name
        program.check()


@pytest.mark.parametrize("mesh_shape", MESH_SHAPES, ids=str)
@settings(
    max_examples=math.ceil(CASES / len(MESH_SHAPES)),
    derandomize=True,
    deadline=None,
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)
@given(
    rng=st.randoms(use_true_random=True),
    length=st.sampled_from([2, 3, 4, 5, 6, 7, 8, 8, 8]),
    dtype=st.sampled_from([*FLOATS * 3, *INTEGERS, torch.bool]),
)
def test_random_programs(mesh_shape, rng, length, dtype):
    # Hypothesis likes to reuse a draw; with this, a reused one still gives a new program.
    seed = rng.getrandbits(32) ^ zlib.crc32(f"{mesh_shape} {dtype}".encode())
    Program(seed, length, mesh_shape, dtype).check()
