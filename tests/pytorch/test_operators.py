"""A seeded sample of PyTorch's operator samples. `scripts/check_operators.py` runs them all."""

import random
import runpy

import pytest
import torch

from tests.support import ROOT


def test_no_sample_is_wrong(on_the_host):
    pytest.importorskip("expecttest")
    script = runpy.run_path(ROOT / "scripts" / "check_operators.py")
    chosen = random.Random(0).sample(script["operators"](), 60)
    outcomes, wrong = script["run"](chosen, [torch.float64, torch.int64], 2)
    assert not wrong
    assert sum(counts["right"] > 0 for counts in outcomes.values()) >= 35
