"""Under torchrun a job runs, and fails, with the messages that it has under mpiexec."""

import os
import re

import pytest

from tests.collectives.launchers import Torchrun
from tests.collectives.test_faults import JOB, failed, line_of

# Each case imports PyTorch four times.
SLOW = pytest.mark.skipif(not os.environ.get("FUSER_DIST_TEST_ALL"), reason="slow")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("disagree", r"the argument x: rank 0 has .*\(6,\).* rank 2 has .*\(9,\)"),
        pytest.param("raise between calls", "rank 2 failed(?s:.*)ValueError: planted", marks=SLOW),
        pytest.param("exit first", "rank 2 has exited, but rank 0 needs it for total", marks=SLOW),
        pytest.param("caught in a call", "rank 2 left a call in which it is needed", marks=SLOW),
        pytest.param("killed", "SIGKILL", marks=SLOW),
    ],
)
def test_a_fault_is_named(fault, message):
    assert re.search(message, failed(Torchrun(), fault))


@SLOW
def test_a_rank_is_stuck():
    output = failed(Torchrun(), "stuck", FUSER_DIST_TIMEOUT="10")
    assert output.count("has waited 10 s (FUSER_DIST_TIMEOUT); missing: rank 2\n") == 1
    assert f"rank 2: busy at {line_of('stuck here')}" in output


@SLOW
def test_late_ranks_and_their_children_are_no_error():
    status, output = Torchrun().run(3, JOB, "late")
    assert status == 0, output
    assert output.count("15.0") == 3 and "fuser_dist:" not in output


def test_a_module_trains(tmp_path):
    (tmp_path / "job.py").write_text("""
import torch
import fuser_dist as fuser
from fuser_dist.torch import parallelize

torch.manual_seed(0)
model, x = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Linear(5, 3)), torch.ones(2, 4)
mesh = fuser.DeviceMesh(range(fuser.world().size))
parallel = parallelize(model, mesh, {"0.weight": ("x", None), "1.weight": (None, "x")})
for own in (model, parallel):
    own(x).square().sum().backward()
torch.testing.assert_close(parallel[0].weight.grad.full_tensor(), model[0].weight.grad)
print("right on", fuser.world(), fuser.world().local_rank, flush=True)
""")
    status, output = Torchrun().run(2, tmp_path / "job.py")
    assert status == 0, output
    assert output.count("right on") == 2 and "of 2> 1" in output
