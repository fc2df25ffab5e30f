"""Attention with any mask: its values and gradients, its memory, and what it refuses."""

import math
import os
import tracemalloc

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import ArraySpec, ShapeError, ops
from tests.emulation import emulate
from tests.ops.attention_cases import HALVES, Case, vary_the_plan
from tests.support import BACKEND, BF16, assert_close, mesh_of

# On a GPU each case compiles its own kernels, which takes seconds.
CASES = int(os.environ.get("FUSER_DIST_FUZZ_CASES", "300")) // (75 if BACKEND == "cuda" else 15)
GIB = 2**30


@pytest.mark.parametrize("seed", range(CASES))
def test_random_cases_on_one_rank(seed, monkeypatch):
    vary_the_plan(monkeypatch, seed)
    Case(seed, [np.float64, np.float32, *HALVES], [(1,)], longest=40).check()


@pytest.mark.parametrize("seed", range(1000, 1000 + CASES))
def test_random_cases_on_several_ranks(seed, monkeypatch):
    vary_the_plan(monkeypatch, seed)
    Case(seed, [np.float64, np.float32, BF16], [(2,), (2,), (3,), (4,), (2, 2)]).check()


@pytest.mark.parametrize("seed", range(2000, 2000 + (CASES if BACKEND == "cuda" else CASES // 20)))
def test_random_cases_on_tensor_cores(seed, monkeypatch):
    """Without a GPU, the generated source runs on the host."""
    if BACKEND == "cpu":
        emulate(monkeypatch)
    vary_the_plan(monkeypatch, 2 * seed)
    Case(seed, HALVES, [(1,), (2,)], 400 if BACKEND == "cuda" else 40, (16, 64, 72)).check()


def test_a_random_case_in_blocks_of_generated_kernels(monkeypatch):
    if BACKEND == "cpu":
        emulate(monkeypatch)
    vary_the_plan(monkeypatch, 53)
    Case(53, [np.float32], [(1,)], longest=40).check()


def packed(q, k, v, documents):
    return ops.attention(
        q, k, v, True, mask=documents[:, None, :, None] == documents[:, None, None]
    )


def sloped(q, k, v, slopes):
    at = ops.arange(q.shape[2])
    return ops.attention(q, k, v, True, mask=slopes[:, None, None] * (at - at[:, None]))


def with_gradients(f):
    def both(*arrays):
        result, pullback = fuser.vjp(f, *arrays)
        return result, pullback(result)

    return fuser.jit(both)


def llama(tokens, dtype):
    return [ArraySpec((1, heads, tokens, 128), dtype, mesh_of(1)) for heads in (32, 8, 8)]


def test_packed_documents_of_32k_tokens_take_little_memory():
    documents = ArraySpec((1, 32768), np.int32, mesh_of(1))
    plan = with_gradients(packed).plan(*llama(32768, BF16), documents, backend="cuda")
    assert plan.peak_bytes < 2.5 * GIB


def test_float32_and_a_learned_bias_work_in_blocks():
    slopes = ArraySpec((32,), np.float32, mesh_of(1))
    plan = with_gradients(sloped).plan(*llama(8192, np.float32), slopes, backend="cuda")
    assert plan.peak_bytes < 32 * 8192**2 * 4 / 3  # a third of the scores


def test_the_cpu_backend_works_in_blocks(on_the_host):
    q = np.random.default_rng(0).normal(size=(1, 1, 8192, 4)).astype(np.float32)
    documents = np.arange(8192)[None] // 100
    tracemalloc.start()
    result = fuser.jit(packed)(q, q, q, documents).gather()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8192**2  # a byte for each score
    last = q[:, :, 8100:]
    assert_close(
        result[:, :, 8100:], fuser.jit(ops.attention, "causal")(last, last, last, True).gather()
    )


def test_a_mask_of_minus_infinity_is_a_mask_and_no_bias():
    def attend(x):
        keep = ops.tril(ops.ones((8, 8), bool))
        return ops.attention(x, x, x, mask=ops.where(~keep, -math.inf, 0).astype(BF16))

    plan = fuser.jit(attend).plan(ArraySpec((1, 8, 8), BF16, mesh_of(1)), backend="cpu")
    (op,) = (kernel.call for kernel in plan.kernels if kernel.call)
    assert op.formula.keep is not None and op.formula.bias is None


def test_a_look_up_in_a_bias_is_checked():
    @fuser.jit
    def attend(x, table):
        at = ops.arange(4)
        return ops.attention(x, x, x, mask=table[at[:, None] - at])

    x = np.ones((1, 4, 2), np.float32)
    assert_close(attend(x, np.ones(4, np.float32)).gather(), x)
    with pytest.raises(ShapeError, match="out of range for an axis of extent 3"):
        attend(x, np.ones(3, np.float32)).gather()


def test_the_second_derivative_of_a_bias():
    rng = np.random.default_rng(0)
    q, slopes = rng.normal(size=(1, 2, 5, 3)), rng.normal(size=2)
    first = fuser.grad(lambda slopes, q: ops.sum(sloped(q, q, q, slopes) ** 2))
    second = fuser.jit(fuser.grad(lambda slopes, q: ops.sum(first(slopes, q))))(slopes, q)
    ahead, behind = (fuser.jit(first)(slopes + step, q).gather() for step in (1e-5, -1e-5))
    assert_close(second.gather(), (ahead - behind) / 2e-5, 1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"softcap": 0}, "softcap must be a finite number above 0"),
        ({"softcap": math.inf}, "softcap must be a finite number above 0"),
        ({"softcap": "1"}, "softcap must be a number"),
        ({"scale": np.ones(3)}, r"scale and scores: the shapes \(3,\)"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ShapeError, match=message):
        fuser.jit(lambda x: ops.attention(x, x, x, **options))(np.ones((1, 2, 2), np.float32))


@pytest.mark.parametrize("shape", [(4, 1, 1), (5, 1), (5,), (2, 4, 5, 5)])
def test_a_scale_of_several_elements(shape, on_the_host):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=n) for n in ((2, 4, 5, 3), (2, 2, 5, 3), shape)]
    keep = np.arange(5) != 2

    def ours(q, k, scale):
        return ops.attention(q, k, k, True, scale, keep, softcap=2.0)

    def by_hand(q, k, scale):
        k = ops.take(k, np.arange(4) // 2, 1)
        scores = 2 * ops.tanh(q @ k.mT * scale / 2)
        return ops.softmax(ops.where(keep & np.tri(5, dtype=bool), scores, -math.inf)) @ k

    got, wanted = (with_gradients(f)(*arrays) for f in (ours, by_hand))
    fuser.tree_map(lambda x, y: assert_close(x.gather(), y.gather()), got, wanted)


@pytest.mark.parametrize(("batch", "key_heads"), [((2,), 2), ((2, 2), 2), ((4,), 4)])
def test_a_scale_for_each_sequence_or_each_key_head_is_refused(batch, key_heads, on_the_host):
    """Version 0.1.0 gave such a scale to the key heads. The shape that the error names works."""
    q, k = np.zeros((*batch, 4, 1, 1)), np.zeros((*batch, key_heads, 2, 1))
    q[...], k[..., 1, :] = 1, 1
    scale, f = np.arange(float(key_heads)).reshape(-1, 1, 1, 1), fuser.jit(ops.attention)
    with pytest.raises(ShapeError, match=rf"ambiguous.*give it the shape \({batch[0]}, .*4, 1, 1"):
        f(q, k, k, scale=scale)
    whole = np.broadcast_to(scale, q.shape).copy()
    assert_close(f(q, k, k, scale=whole).gather(), 1 / (1 + np.exp(-whole)))
