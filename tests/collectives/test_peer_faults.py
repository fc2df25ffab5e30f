"""Kernels that wait for another rank wait as long as it takes, and end with the job."""

import re
import time
from pathlib import Path

import pytest

from tests.collectives.launchers import LAUNCHERS, ON_ANY_GPU, assert_gone

pytestmark = pytest.mark.gpu
JOB = Path(__file__).with_name("peer_job.py")


@pytest.mark.parametrize(
    ("fault", "rows", "said"),
    [
        ("killed", 256, ""),
        ("raise", 256, "rank 2 failed.*ValueError: planted"),
        ("stuck", 1, "missing: rank 2\nrank 0, rank 1: waiting for the GPU"),
    ],
    ids=["killed", "raise", "stuck"],
)
def test_a_fault_ends_the_job_within_ten_seconds(fault, said, rows):
    status, output = LAUNCHERS[0].run(3, JOB, fault, rows, **ON_ANY_GPU)
    assert_gone(re.findall(r"pid (\d+)", output))
    assert status != 0 and re.search(said, output, re.DOTALL), output
    assert not re.search("^result", output, re.MULTILINE)
    seconds = time.time() - float(re.search(r"fault at ([\d.]+)", output)[1])
    print(f"the job ended after {seconds:.1f} s")
    assert seconds < 10


def test_a_late_rank_is_waited_for():
    status, output = LAUNCHERS[0].run(3, JOB, "late", 256, **ON_ANY_GPU)
    assert status == 0 and output.count("result") == 3, output
