"""A failure of the GPU names the step and the user's line."""

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import ops
from tests.support import assert_matches, mpiexec

pytestmark = pytest.mark.gpu


def test_no_memory_gives_the_bytes_needed_and_free():
    with pytest.raises(
        fuser.BackendError, match=rf"{1 << 40} bytes are needed.* \d+ of \d+ are free"
    ) as caught:
        fuser.jit(lambda: ops.ones((1 << 19, 1 << 19), dtype=np.float32))()
    assert caught.value.line.startswith(__file__)
    assert_matches(fuser.jit(ops.sum)(np.ones(3)), 3.0)


def test_a_launch_that_cuda_refuses_names_its_step(monkeypatch):
    from fuser_dist.runtime.cuda import driver

    def exponential(x):
        return ops.exp(x)

    launch = driver.launchKernel
    too_many_threads = 4096
    monkeypatch.setattr(driver, "launchKernel", lambda *a: launch(*a[:4], too_many_threads, *a[5:]))
    with pytest.raises(fuser.BackendError, match="pointwise kernel failed: CUDA_ERROR") as caught:
        fuser.jit(exponential)(np.ones(3))
    assert caught.value.line == f"{__file__}:{exponential.__code__.co_firstlineno + 1}"


def test_ranks_share_an_empty_then_a_damaged_cache(tmp_path):
    program = """
import numpy as np, fuser_dist as fuser
x = np.arange(64.0).reshape(8, 8)
y = fuser.jit(fuser.ops.softmax)(fuser.from_local(x[:1], fuser.DeviceMesh(range(8)), ("x", None)))
assert np.allclose(y.gather(), np.exp(x[0]) / np.exp(x[0]).sum())
"""
    for _ in range(2):
        job = mpiexec(8, "-c", program, env={"FUSER_DIST_CACHE": str(tmp_path)})
        assert job.returncode == 0, job.stderr
        entries = list(tmp_path.glob("*/*"))
        assert entries
        for entry in entries:
            assert entry.stat().st_size > 100
            entry.write_bytes(entry.read_bytes()[:100])
