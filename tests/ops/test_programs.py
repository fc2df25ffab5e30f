"""Values and gradients of random programs. `FUSER_DIST_FUZZ_CASES` sets how many are drawn."""

import os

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


@settings(
    max_examples=CASES,
    derandomize=True,
    deadline=None,
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)
@given(
    rng=st.randoms(use_true_random=True),
    length=st.sampled_from([1, 2, 3, 4, 5, 6, 7, 8, 8, 8]),
    mesh_shape=st.sampled_from(MESH_SHAPES),
    dtype=st.sampled_from([*FLOATS * 3, *INTEGERS, torch.bool]),
)
def test_random_programs(rng, length, mesh_shape, dtype):
    Program(rng.getrandbits(32), length, mesh_shape, dtype).check()
