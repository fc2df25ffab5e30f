"""Random programs with Stream axes in random places. `FUSER_DIST_FUZZ_CASES` sets how many."""

import os
import random

import pytest
import torch

from fuser_dist import ParallelType
from fuser_dist.lowering.overlap import choices
from tests.ops.programs import COMMON, Program
from tests.ops.steps import STEPS
from tests.placing import MESH_SHAPES
from tests.support import BACKEND

CASES = int(os.environ.get("FUSER_DIST_FUZZ_CASES", 30 if BACKEND == "cpu" else 6))
NAMES = [*STEPS, *COMMON * 8, *["matmul", "linear", "reshard"] * 8]


class StreamedProgram(Program):
    def extent(self):
        return self.rng.choice([1, 2, 5, 6, 8, 8, 11, 12, 12, 16])

    def __call__(self, *arguments):
        rng = random.Random(self.call)
        known = dict(zip(self.inputs, arguments, strict=True))
        for _, operands, ours, _, result in self.steps:
            known[result] = view = ours(*(known[operand] for operand in operands))
            if view.ndim and rng.random() < 0.3:
                axis = rng.randrange(view.ndim)
                if view.axis(axis).parallel_type is ParallelType.Serial:
                    view.split(axis, rng.randint(2, 4), inner=False)
                    view.axis(axis).parallelize(ParallelType.Stream)
        return [known[output] for output in self.outputs]


@pytest.mark.parametrize("seed", range(CASES))
def test_random_programs_in_chunks(seed, monkeypatch):
    rng, overlap = random.Random(seed), choices.overlap
    count = rng.randint(2, 3)
    monkeypatch.setattr(choices, "overlap", lambda f, rates, chunks: overlap(f, rates, count))
    dtype = rng.choice([torch.float64, torch.float32, torch.bfloat16])
    StreamedProgram(seed, rng.randint(2, 6), rng.choice(MESH_SHAPES), dtype, NAMES).check()
