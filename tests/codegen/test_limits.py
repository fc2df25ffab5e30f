"""Every launch is one that its GPU accepts."""

import numpy as np
import pytest

from fuser_dist import ops
from fuser_dist.codegen.launch import Report
from fuser_dist.errors import BackendError
from fuser_dist.ir.target import Target
from tests.codegen.kernel_checks import body, check, normal, planned
from tests.support import BF16

TARGETS = [Target(), Target("cuda", 80, 108, 163 * 1024), Target("cuda", 86, 84, 99 * 1024)]


@pytest.fixture(params=TARGETS, ids=lambda target: f"sm_{target.arch}")
def target(request, monkeypatch):
    monkeypatch.setattr("fuser_dist.frontend.jit.planned_for", lambda r, _: (0, request.param))
    return request.param


def assert_launchable(kernels, target):
    for launch in (kernel.launch for kernel in kernels):
        assert launch.shared_bytes <= target.shared_bytes
        assert launch.block[0] * launch.block[1] in range(32, 1025, 32)
        assert launch.grid[0] < 2**31 and launch.grid[1] < 2**16
        assert sum(16 if isinstance(a, Report) else 8 for a in launch.arguments) <= 4096


@pytest.mark.parametrize("dtype", [BF16, np.float32, np.float64])
def test_rows_that_nearly_fill_shared_memory(target, dtype):
    full = target.shared_bytes * target.largest_cluster // np.dtype(dtype).itemsize
    for length in range(full * 7 // 8 // 512 * 512, full, full // 64 // 512 * 512 or 512):
        assert_launchable(planned(ops.softmax, (512, length), dtype=dtype), target)


@pytest.mark.parametrize("dtype", [BF16, np.int8])
def test_many_sums_over_the_rows(target, dtype):
    def sums(x):
        return [ops.sum(x * i, 0) for i in range(2, 32)]

    assert_launchable(planned(sums, (4096, 1024), dtype=dtype), target)


def test_sums_that_take_turns_in_shared_memory():
    def sums(xp):
        return lambda x: [xp.sum(x + i, axis=0) for i in range(1, 4)]

    (kernel,) = check(sums(ops), sums(np), (normal(40, 512) * 9).astype(np.int8))
    assert kernel.launch.shared_bytes == 32 * 1024


def test_many_sums_beside_a_norm(target):
    def sums(x):
        y = x - ops.mean(x, 1, keepdims=True)
        return [ops.sum(y * i, 0) for i in range(2, 31)]

    assert_launchable(planned(sums, (4096, 64), dtype=BF16), target)


def test_a_kernel_with_many_constants_or_offsets():
    def polynomials(x):
        results = []
        for first in range(30):
            y = x
            for i in range(9):
                y = ops.clip(y, -first - i / 16, first + i / 16)
            results.append(y)
        return results

    def windows(x):
        return [sum(x[first * 30 + i :][:4096] for i in range(30)) for first in range(20)]

    for f in (polynomials, windows):
        assert_launchable(planned(f, (8192,), dtype=np.float64), Target())


def test_rows_beyond_32_bit_positions():
    totals, _, scan = planned(ops.cumulative_sum, (2**31 + 5,))
    assert "typedef int64 index_t" in totals.source and "typedef int64 index_t" in scan.source
    with pytest.raises(BackendError, match="sorts rows of up to 2130706432 values"):
        planned(ops.sort, (2**31 + 5,))


def test_tiles_fit_a_device_with_little_shared_memory(monkeypatch):
    small = Target("cuda", 61, 2, 48 * 1024)
    monkeypatch.setattr("fuser_dist.frontend.jit.planned_for", lambda rank, _: (0, small))

    def scattered(x, values):
        return ops.scatter_add(x, ops.astype(values, np.int64), values, 1)

    assert_launchable(planned(scattered, (64, 8192), (64, 8), dtype=np.float64), small)
    for length in (8192, 100_000):
        assert_launchable(planned(ops.argsort, (length,), dtype=np.float64), small)
    assert_launchable(planned(lambda *x: sum(x).T, *[(8192, 2)] * 5), small)


def test_a_long_row_with_nothing_to_hold_is_not_unrolled():
    def centred(xp):
        def f(slope, ramp):
            x = slope * ramp
            return x - xp.mean(x, axis=1, keepdims=True)

        return f

    (kernel,) = planned(centred(ops), (512, 1), (1, 4_000_000))
    assert "first +=" in body(kernel)
    check(centred(ops), centred(np), normal(3, 1), normal(1, 40_000))
