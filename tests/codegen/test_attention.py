"""Generated attention against float64, on both sets of tile instructions."""

import os
from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import ops
from fuser_dist.ir.target import Target
from fuser_dist.ops.random import drop_threshold, numpy_bits
from fuser_dist.runtime.nvrtc import compile_source
from tests.codegen.kernel_checks import normal, on_device
from tests.emulation import emulate
from tests.support import BACKEND, BF16, assert_close, mesh_of

SEED = 7


class Case(NamedTuple):
    """`mask` gets NumPy or `ops`, the positions of queries and keys, and `data`."""

    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    size: int = 64
    value_size: int = 0
    mask: Callable | None = None
    data: tuple = ()
    options: dict = {}  # noqa: RUF012
    dtype: np.dtype = BF16
    backward: bool = True
    unread: tuple = ()  # of each sequence, the first of the keys that hold NaN

    def shapes(self):
        b, e = self.batch, self.value_size or self.size
        of_queries, of_keys = (b, self.heads, self.queries), (b, self.key_heads, self.keys)
        return (*of_queries, self.size), (*of_keys, self.size), (*of_keys, e), (*of_queries, e)

    def arrays(self):
        return [normal(*own, dtype=self.dtype, seed=i) for i, own in enumerate(self.shapes())]

    def masked(self, xp, data):
        rows, columns = xp.arange(self.queries)[:, None], xp.arange(self.keys)[None]
        return self.mask and self.mask(xp, rows, columns, *data)

    def run(self, q, k, v, g, *data):
        def attend(q, k, v):
            return ops.attention(q, k, v, mask=self.masked(ops, data), seed=SEED, **self.options)

        if not self.backward:
            return (attend(q, k, v),)
        result, pullback = fuser.vjp(attend, q, k, v)
        return result, *pullback(g)

    def oracle(self):
        q, k, v, g = (x.astype(np.float64) for x in self.arrays())
        k, v = (np.repeat(x, self.heads // self.key_heads, 1) for x in (k, v))
        scale, cap = self.options.get("scale", self.size**-0.5), self.options.get("softcap")
        scores = q @ k.mT * scale
        scores, slope = (
            (cap * np.tanh(scores / cap), np.cosh(scores / cap) ** -2) if cap else (scores, 1)
        )
        if (mask := self.masked(np, self.data)) is not None:
            scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
        if self.options.get("causal"):
            scores = np.where(np.tri(self.queries, self.keys, dtype=bool), scores, -np.inf)
        weights = np.exp(scores - np.nan_to_num(scores.max(-1, keepdims=True), neginf=0))
        weights /= np.maximum(weights.sum(-1, keepdims=True), 1)
        spared = 1
        if p := self.options.get("dropout_p"):
            bits = numpy_bits(16, SEED, 0, np.arange(scores.size).reshape(scores.shape))
            spared = (bits >= drop_threshold(p)) / (1 - p)
        result = weights * spared @ v
        pulled = weights * (g @ v.mT * spared - (g * result).sum(-1, keepdims=True)) * slope * scale

        def by_key_head(x):
            return x.reshape(self.batch, self.key_heads, -1, *x.shape[2:]).sum(2)

        return (
            result,
            pulled @ k,
            by_key_head(pulled.mT @ q),
            by_key_head((weights * spared).mT @ g),
        )

    def check(self, may_call_cudnn=False):
        arrays, jitted = (*self.arrays(), *self.data), fuser.jit(lambda *own: self.run(*own))
        for sequence, first in enumerate(self.unread):
            arrays[1][sequence, :, first:] = arrays[2][sequence, :, first:] = np.nan
        kernels = jitted.plan(*arrays, backend="cuda").kernels
        assert may_call_cudnn or not any(kernel.is_library for kernel in kernels)
        for got, wanted in zip(jitted(*map(on_device, arrays)), self.oracle(), strict=False):
            assert_close(got.gather(), wanted, 6e-3 if self.dtype == BF16 else 1.5e-3)
        return kernels


def documents(batch, length, mean):
    """Their ids come in no order."""
    rng = np.random.default_rng(length)
    ids = rng.permutation(length)[np.cumsum(rng.random((batch, length)) < 1 / mean, 1)]
    return (ids.astype(np.int32),)


def same_document(xp, i, j, ids):
    return ids[:, None, :, None] == ids[:, None, None, :]


def window(xp, i, j):
    return (j <= i) & (i - j < 150)


def padding(xp, i, j, lengths):
    return j < lengths[:, None, None, None]


def alibi(xp, i, j, slopes):
    return xp.where(j <= i, slopes[:, None, None] * (j - i), -np.inf)


def given(xp, i, j, mask):
    return mask


def relative(xp, i, j, table):
    return table[xp.minimum(xp.abs(i - j), 31)]


def lengths(*counts):
    return (np.array(counts, np.int32),)


def slopes(heads):
    return (np.geomspace(0.2, 0.01, heads, dtype=np.float32),)


def stored(*shape):
    """Blocks of all three kinds, and rows that see nothing."""
    mask = np.random.default_rng(0).random(shape) < 0.5
    mask[..., :128, :128], mask[..., :128, 128:], mask[..., 130:140, :] = True, False, False
    return (mask,)


def filled(*shape):
    """As `transformers` writes its masks."""
    return (np.where(stored(*shape)[0], 0, np.finfo(np.float32).min).astype(np.float32),)


def added(keys, used):
    return np.where(np.arange(keys) < used, normal(70, keys), -np.inf).astype(np.float32)


CAUSAL, HALF = {"causal": True}, np.dtype(np.float16)
# These also run on the host, where each kernel takes seconds.
SMALL = {
    "documents": Case(1, 2, 1, 270, 270, 24, 8, same_document, documents(1, 270, 90), CAUSAL),
    "decoding": Case(
        3, 6, 2, 2, 600, 16, 0, padding, lengths(600, 0, 140), backward=False, unread=(600, 0, 256)
    ),
    "all at once": Case(
        1, 2, 1, 70, 75, 8, 0, alibi, slopes(2), {"softcap": 2.0, "dropout_p": 0.25}, HALF
    ),
}
LARGE = {
    "plain": Case(2, 4, 4, 512, 384, 128),
    "causal": Case(2, 16, 4, 1024, 1024, 128, options=CAUSAL),
    "many documents": Case(
        2, 16, 8, 1100, 1100, 128, 0, same_document, documents(2, 1100, 200), CAUSAL
    ),
    "window": Case(3, 12, 12, 700, 700, 64, mask=window, dtype=HALF),
    "size 256": Case(1, 4, 2, 600, 600, 256, options={"causal": True, "softcap": 3.0}),
    "sizes 192 and 128": Case(1, 4, 4, 333, 333, 192, 128, options=CAUSAL),
    "sizes 80 and 136": Case(2, 2, 1, 200, 515, 80, 136, padding, lengths(0, 300)),
    "one key head": Case(1, 8, 1, 2048, 2048, 128, options=CAUSAL),
    "long keys": Case(1, 1, 1, 100, 9000, 96, 0, padding, lengths(8500)),
    "one query": Case(
        4, 32, 8, 1, 4096, 128, 0, padding, lengths(1, 4096, 1000, 129), backward=False
    ),
    "one key": Case(2, 2, 2, 5, 1, 32, backward=False),
    "few queries, a bias": Case(1, 6, 2, 5, 900, 64, 0, given, (normal(6, 5, 900),)),
    "stored": Case(2, 4, 2, 300, 400, 64, 0, given, stored(2, 4, 300, 400)),
    "filled": Case(2, 2, 2, 300, 400, 64, 0, given, filled(2, 1, 300, 400), backward=False),
    "added": Case(
        1, 2, 1, 70, 400, 16, 0, given, (added(400, 100),), backward=False, unread=(128,)
    ),
    "alibi": Case(1, 8, 8, 512, 512, 128, 0, alibi, slopes(8)),
    "table": Case(1, 2, 2, 300, 300, 64, 0, relative, (normal(32),)),
    "dropout": Case(2, 4, 2, 384, 384, 128, mask=window, options={"dropout_p": 0.1}),
    "odd dropout": Case(1, 3, 3, 257, 301, 64, options={"dropout_p": 0.5, "scale": -0.2}),
    "dilated": Case(
        1, 2, 1, 400, 400, mask=lambda xp, i, j: ((i - j) % 3 == 0) & (i // 200 == j // 200)
    ),
    "no scale": Case(1, 2, 2, 200, 200, options={"causal": True, "scale": 0.0}, backward=False),
}


@pytest.mark.parametrize("name", SMALL)
def test_small_cases(monkeypatch, name):
    monkeypatch.setenv("FUSER_DIST_ATTENTION", "mma" if name == "decoding" else "generated")
    if BACKEND == "cpu" and name == "documents":  # so that its items are ranked and counted out
        emulate(monkeypatch, Target(multiprocessors=2))
    SMALL[name].check()


RUNS = [(name, setting) for name in SMALL | LARGE for setting in ("generated", "mma")]
if int(os.environ.get("FUSER_DIST_FUZZ_CASES", "300")) <= 300:  # each takes two seconds
    FEW = "many documents", "window", "size 256", "one query", "stored", "odd dropout"
    RUNS = [(name, "generated") for name in FEW] + [("sizes 80 and 136", "mma")]


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "setting"), RUNS)
def test_larger_cases(monkeypatch, name, setting):
    monkeypatch.setenv("FUSER_DIST_ATTENTION", setting)
    sources = "".join(kernel.source for kernel in (SMALL | LARGE)[name].check())
    assert setting == "generated" or "wgmma.mma_async" not in sources


@pytest.mark.parametrize(
    ("case", "by_cudnn"),
    [
        (Case(1, 32, 8, 8192, 8192, 128, options=CAUSAL), [False, False]),
        (Case(1, 32, 8, 8192, 8192, 128, options=CAUSAL | {"dropout_p": 0.1}), [True, True]),
        (Case(16, 12, 12, 512, 512, 64, options={"dropout_p": 0.1}), [True, True]),
        (Case(1, 4, 4, 32768, 32768, 128, options=CAUSAL), [False, True]),
        (Case(16, 12, 12, 512, 512, 64), [True, False]),
        (Case(2, 16, 16, 4096, 4096, 128), [True, True]),
        (Case(1, 2, 2, 2048, 2048, 128, options=CAUSAL), [True, True]),
        (Case(1, 12, 12, 2048, 2048, 128, options=CAUSAL), [False, False]),
        (Case(1, 12, 12, 2048, 2048, 256), [False, False]),
        (Case(1, 32, 8, 1, 8192, 128), [False, False]),
    ],
)
def test_forward_and_backward_each_take_the_faster_kernel(monkeypatch, case, by_cudnn):
    calls = [kernel for kernel in kernels_on(monkeypatch, Target(), case) if kernel.call]
    assert [calls[0].is_library, calls[-1].is_library] == by_cudnn
    assert {kernel.is_library for kernel in calls} == set(by_cudnn)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, HALF])
@pytest.mark.parametrize("is_long", [False, True])
def test_a_generated_pass_goes_with_one_of_cudnn(monkeypatch, is_long, dtype):
    limits = {"_LEAST_ROWS": 0, "_LONG_CAUSAL": 300, "_SHORT_CAUSAL": 300}
    for name, limit in limits.items():
        monkeypatch.setattr(f"fuser_dist.lowering.local.attention.{name}", limit)
    length = 333 if is_long else 250
    case = Case(2, 6, 2, length, length, options=CAUSAL, dtype=dtype)
    calls = [kernel for kernel in case.check(may_call_cudnn=True) if kernel.call]
    assert [calls[0].is_library, calls[-1].is_library] == [not is_long, is_long]


def test_an_unknown_setting_is_an_error(monkeypatch):
    with pytest.raises(fuser.BackendError, match="FUSER_DIST_ATTENTION is 'fast'; it may be auto"):
        kernels_on(monkeypatch, Target(), LARGE["plain"], "fast")


def kernels_on(monkeypatch, target, case, setting="auto"):
    monkeypatch.setenv("FUSER_DIST_ATTENTION", setting)
    monkeypatch.setattr(
        import_module("fuser_dist.frontend.jit"), "planned_for", lambda *_: (0, target)
    )
    specs = [fuser.ArraySpec(shape, case.dtype, mesh_of(1)) for shape in case.shapes()]
    return fuser.jit(lambda *own: case.run(*own)).plan(*specs).kernels


@pytest.mark.parametrize(("arch", "shared_bytes"), [(86, 99 * 1024), (90, 227 * 1024)])
def test_the_largest_heads_fit_and_compile(monkeypatch, arch, shared_bytes):
    target = Target(arch=arch, shared_bytes=shared_bytes)
    kernels = kernels_on(monkeypatch, target, Case(1, 2, 1, 500, 500, 256, mask=window))
    assert all(kernel.launch.shared_bytes <= shared_bytes for kernel in kernels)
    (source,) = (own.source for own in kernels if own.launch.name == "attention_dk_kernel")
    assert ("wgmma.mma_async" in source) == (arch == 90) and compile_source(source, arch)
