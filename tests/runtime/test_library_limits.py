"""Where cuDNN or the GPU's own arithmetic differs from an op's definition, the definition wins."""

import subprocess
import sys

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import ops
from fuser_dist.testing import run_ranks
from tests.support import ROOT, assert_close, assert_matches, mesh_of


def operands(*shape):
    return list(np.random.default_rng(0).normal(size=(3, *shape)).astype(np.float16))


def both_ways(**options):
    def f(qkv):
        result, pullback = fuser.vjp(lambda *x: ops.attention(*x, **options), *qkv)
        return result, *pullback(qkv[0])

    return f


def second_derivative(qkv):
    def loss(q):
        return ops.sum(ops.attention(q, *qkv[1:], dropout_p=0.5, seed=3) * qkv[0])

    value, pullback = fuser.vjp(fuser.value_and_grad(loss), qkv[0])
    return value[1], *pullback((value[0], qkv[1]))


SMALL = (1, 2, 32, 16)
REFUSED = {
    **{f"scale {s}": (both_ways(causal=True, scale=s), SMALL) for s in (-1.0, 0.0, 1e-40)},
    **{f"dropout {p}": (both_ways(dropout_p=p, seed=1), SMALL) for p in (1.0, 1 - 1e-9)},
    "second derivative": (second_derivative, SMALL),
    "many sequences": (both_ways(), (1 << 16, 1, 2, 8)),
}
SERVED = {
    "large scale": (lambda qkv: both_ways(causal=True, scale=16)([x / 8 for x in qkv]), SMALL),
    "small scale": (both_ways(causal=True, scale=1e-3), SMALL),
    "most sequences": (both_ways(), ((1 << 16) - 1, 1, 2, 8)),
}


@pytest.mark.parametrize("case", [*REFUSED, *SERVED])
def test_what_cudnn_is_given(case):
    f, shape = (REFUSED | SERVED)[case]
    plan = fuser.jit(f).plan([fuser.ArraySpec(shape, np.float16, mesh_of(1))] * 3, backend="cuda")
    assert any(k.call and k.call.library == "cudnn" for k in plan.kernels) == (case in SERVED)


@pytest.mark.gpu
@pytest.mark.parametrize("case", [*REFUSED, *SERVED])
def test_attention_is_as_on_the_host(case, monkeypatch):
    f, shape = (REFUSED | SERVED)[case]
    results = [x.gather() for x in fuser.jit(f)(operands(*shape))]
    monkeypatch.setenv("FUSER_DIST_BACKEND", "cpu")
    for got, wanted in zip(results, fuser.jit(f)(operands(*shape)), strict=True):
        assert_close(got, wanted.gather(), 1e-2)


@pytest.mark.gpu
def test_replicas_of_attentions_gradient_agree_bit_for_bit():
    qkv = operands(1, 4, 2048, 64)
    first, second = run_ranks(2, lambda: [x.gather() for x in fuser.jit(both_ways())(qkv)])
    np.testing.assert_equal(first, second)


@pytest.mark.gpu
def test_attention_runs_where_cudnn_cannot_start(monkeypatch):
    def refuse(*_):
        raise RuntimeError("Multiple libcudart libraries found")

    qkv = operands(*SMALL)
    wanted = fuser.jit(ops.attention)(*qkv).gather()
    monkeypatch.setattr("fuser_dist.runtime.cuda.attention.check_one_runtime", refuse)
    with pytest.warns(UserWarning, match="cudnn cannot start.*Multiple libcudart"):
        run_ranks(1, lambda: assert_matches(fuser.jit(ops.attention)(*qkv), wanted))


@pytest.mark.gpu
def test_attention_and_a_gemm_need_no_pytorch():
    program = (
        "import sys; from fuser_dist.cli import doctor\n"
        "print(doctor._gemm(), doctor._attention())\n"
        "assert 'cudnn' in sys.modules and 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("f", "count"),
    [
        (lambda x: ops.cumulative_sum(x)[-1], 1 << 25),
        (ops.sum, 1 << 25),
        *[(lambda x, n=n: ops.sum(x.reshape(-1, n), 0), (1 << 25) // n) for n in (2, 32, 1024)],
        *[(lambda x, n=n: ops.sum(x.reshape(n, -1), 1), (1 << 25) // n) for n in (2, 256)],
        (lambda x: ops.cumulative_sum(x.reshape(-1, 32), 0)[-1], 1 << 20),
        (lambda x: ops.scatter_add(x[:2] * 0, (x[: 1 << 20] * 0).astype(int), x, 0)[0], 1 << 20),
    ],
)
def test_long_sums_stay_accurate(f, count):
    got = fuser.jit(f)(np.full(1 << 25, 0.1, np.float32)).gather()
    np.testing.assert_allclose(got, count * 0.1, rtol=1e-5)
