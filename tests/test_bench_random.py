"""The benchmark's programs mean the same on both sides."""

import importlib

import pytest
import torch

import fuser_dist as fuser
from tests.support import ROOT, assert_close


@pytest.mark.parametrize("number", range(24))
def test_both_sides_of_a_random_program_agree(number, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    program = importlib.import_module("random_cases").draw(0, number, most_bytes=8192)
    inputs = [x.double() if x.is_floating_point() else x for x in program.inputs("cpu")]
    got = fuser.jit(program.function("ours"))(*map(torch.Tensor.numpy, inputs))
    assert_close(got.gather(), program.function("theirs")(*inputs))
