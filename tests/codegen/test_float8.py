"""The 8-bit dtypes in generated kernels, bit for bit against `ml_dtypes`."""

import ml_dtypes
import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import ops
from fuser_dist.runtime.nvrtc import compile_source
from fuser_dist.testing import run_ranks
from tests.codegen.kernel_checks import normal
from tests.support import BACKEND, mesh_of

both_formats = pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])


def assert_same(got, wanted):
    assert got.dtype == wanted.dtype
    got, wanted = got.gather().astype(np.float32), wanted.astype(np.float32)
    np.testing.assert_array_equal(got, wanted)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(wanted[got == 0]))


@both_formats
def test_every_code_and_every_tie_converts(dtype):
    codes = np.arange(256, dtype=np.uint8).view(dtype)
    values = np.unique(codes.astype(np.float32))
    values = values[np.isfinite(values)]
    past = 2 * values[-1] - values[-2]
    values = np.r_[-past, values, past]
    ties = (values[1:] + values[:-1]) / 2
    near = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
    wide = np.concatenate([values, ties, *near, [np.inf, -np.inf, np.nan, -0.0, 1e30, 1e-40]])
    wide = wide.astype(np.float32)

    casts = fuser.jit(
        lambda x, y: (ops.astype(x, dtype), ops.astype(y, np.float32), ops.nextafter(y, y * 0))
    )
    narrow, widened, smaller = casts(wide, codes)
    with np.errstate(all="ignore"):
        assert_same(narrow, wide.astype(dtype))
        assert_same(widened, codes.astype(np.float32))
        assert_same(smaller, np.nextafter(codes, codes * dtype(0)))
    for kernel in casts.plan(wide, codes, backend="cuda").kernels:
        assert all(compile_source(kernel.source, arch) for arch in (80, 90))


@both_formats
def test_ops_and_collectives_take_them(dtype):
    whole = np.rint(normal(6, 16) * 2).astype(dtype)
    wide, ids = whole.astype(np.float32), np.array([5, 0, 3])

    def f(x, ids):
        return ops.reshard(x, None), ops.max(x, 0), ops.embedding(ids, x), x.T @ x

    def rank():
        got = fuser.jit(f)(fuser.shard(whole, mesh_of(4), ("x", None)), ids)
        for own, wanted in zip(got, (wide, wide.max(0), wide[ids], wide.T @ wide), strict=True):
            assert own.dtype == dtype
            np.testing.assert_array_equal(own.gather(), wanted.astype(dtype))

    run_ranks(4, rank)


@both_formats
def test_they_cross_to_pytorch_and_back(dtype):
    torch = pytest.importorskip("torch")
    from fuser_dist.torch.tensors import local_tensor

    tensor = torch.arange(8.0, device=BACKEND).to(getattr(torch, dtype.__name__))
    array = fuser.from_local(tensor, mesh_of(1), None)
    assert_same(array, np.arange(8).astype(dtype))
    back = local_tensor(array)
    assert (back.dtype, back.data_ptr()) == (tensor.dtype, tensor.data_ptr())
    again = fuser.from_local(array.local.view(np.uint8), mesh_of(1), None, dtype=dtype)
    assert_same(again, np.arange(8).astype(dtype))
