"""Every op and its gradient, at its edge values and attributes, on `cpu` and on `cuda`.

Without a GPU, the generated source of the elementwise ops and the casts runs on the host.
"""

import contextlib
import itertools
from functools import partial

import ml_dtypes
import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import ops
from fuser_dist.ir.dtypes import ALL, FLOATS
from fuser_dist.ops.pointwise import Function
from tests.emulation import emulate
from tests.support import BACKEND, BF16

ELEMENTWISE = [name for name in ops.__all__ if isinstance(getattr(ops, name), Function)]
ELEMENTWISE += ["pow", "nextafter", "gelu", "silu"]
OTHERS = [name for name in ops.__all__ if name not in ELEMENTWISE]
ANY_ZERO = ("maximum", "minimum", "relu", "sign", "gelu")  # NumPy leaves the sign open
WIDER = [dtype for dtype in ALL if dtype.itemsize > 1 or dtype not in FLOATS]
INF, NAN = np.inf, np.nan


def edges(dtype):
    if dtype.kind in "iub":
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return np.array([low, low + 1, -7, -1, 0, 1, 2, 7, 8, 31, 64, high]).astype(dtype)
    sizes = [0, 0.5, 1, 1.5, 2.5, 129, 300, INF]
    return np.array([*sizes, *np.negative(sizes), NAN]).astype(dtype)


def on_both(f, *arrays):
    """Each result's name, with its value on `cpu` and on `cuda`."""
    results = []
    for backend in ("cpu", "cuda"):
        with pytest.MonkeyPatch.context() as patch:
            if backend == "cuda" and BACKEND == "cpu":
                emulate(patch)
            else:
                patch.setenv("FUSER_DIST_BACKEND", backend)
            results.append(fuser.tree_map(lambda x: x.gather(), fuser.jit(f)(*arrays)))
    named = [fuser.ir.trees.named_leaves(own, "") for own in results]
    return [(name, a, b) for (name, a), (_, b) in zip(*named, strict=True)]


def differences(results, floor=1e-6, signs=lambda name: np.False_):
    for name, a, b in results:
        assert a.dtype == b.dtype and a.shape == b.shape, name
        same = a == b
        if a.dtype in FLOATS:
            steps = max(float(ml_dtypes.finfo(a.dtype).eps) * 2, 2e-5 if a.itemsize < 8 else 1e-12)
            a, b = a.astype(float), b.astype(float)
            same = np.isclose(b, a, steps, floor, equal_nan=True)
            same &= (
                ~signs(name) | np.isnan(a) | (a != 0) | (b != 0) | (np.signbit(a) == np.signbit(b))
            )
        if not same.all():
            at = tuple(np.argwhere(~same)[0].tolist())
            yield f"{name} at {at}: {a[at]} on cpu, {b[at]} on cuda"


def with_gradient(f, *operands):
    result, pullback = fuser.vjp(f, *operands)
    tensors = fuser.ir.trees.leaves(result)
    if not all(isinstance(x, fuser.TensorView) for x in tensors):
        raise TypeError("it gives no tensors")
    grads = pullback(fuser.tree_map(lambda x: ops.ones(x.shape, x.dtype), result))
    return tensors, [grad for grad in grads if grad is not None]


def those_that_trace(calls, *operands):
    results = {}
    for name, alternatives in calls.items():
        for f in alternatives:
            with contextlib.suppress(fuser.FuserError, TypeError):
                results[name] = with_gradient(f, *operands)
                break
    return results


def runs_here(dtype):
    if BACKEND == "cpu" and dtype not in (np.int8, np.float32):
        pytest.skip("the host takes seconds to compile each kernel")


@pytest.mark.parametrize("dtype", WIDER, ids=str)
def test_elementwise_ops(dtype):
    runs_here(dtype)
    ways = [lambda f, a, b: f(a), lambda f, a, b: f(a, b)]
    calls = {name: [partial(way, getattr(ops, name)) for way in ways] for name in ELEMENTWISE}
    calls["tanh gelu"] = [lambda a, _: ops.gelu(a, "tanh")]
    a, b = (x.ravel() for x in np.meshgrid(edges(dtype), edges(dtype)))
    results = on_both(lambda a, b: those_that_trace(calls, a, b), a, b)
    assert len(results) > 40

    def signs(name):
        return np.bool_("'][0]" in name and not any(own in name for own in ANY_ZERO))

    assert not list(differences(results, 1e-5 if dtype.itemsize > 2 else 1e-2, signs))


@pytest.mark.parametrize("dtype", WIDER, ids=str)
def test_casts(dtype):
    runs_here(dtype)
    x = edges(dtype)
    if dtype in FLOATS:
        with np.errstate(over="ignore"):
            large = np.array(
                [255.5, 256, 65520, 2**31 - 128, 2**31, 3e9, 2**40, 2**63, 1e30, 1e-40]
            )
            x = np.concatenate([x, large.astype(dtype), -large.astype(dtype)])
    for name, a, b in on_both(lambda x: {d.name: ops.astype(x, d) for d in WIDER}, x):
        np.testing.assert_array_equal(
            *(y.astype(float) if y.dtype == BF16 else y for y in (a, b)), name
        )


# The first of these that an op takes is how it is called.
CALLS = [
    lambda f, x, y, i: f(x, axis=-1),
    lambda f, x, y, i: f(x),
    lambda f, x, y, i: f(x, y),
    lambda f, x, y, i: f(x, i),
    lambda f, x, y, i: f([x, y]),
    lambda f, x, y, i: f(x, 2),
    lambda f, x, y, i: f(x, i, y, 1),
    lambda f, x, y, i: f(i, y, x),
    lambda f, x, y, i: f(x, 0, 1),
    lambda f, x, y, i: f(x.shape, 1),
]
ATTRIBUTES = {
    "argsort descending": lambda x, y, i: ops.argsort(x, 0, descending=True),
    "attention": lambda x, y, i: ops.attention(x[None], y[None], y[None], mask=i > 2),
    "attention causal": lambda x, y, i: ops.attention(x[None], y[None], y[None], True, -1.0),
    "clip": lambda x, y, i: ops.clip(x, y, 1),
    "conv": lambda x, y, i: ops.conv(x[None], y[:, :, None], stride=2, padding=1),
    "cross_entropy": lambda x, y, i: ops.cross_entropy(x, i[:, 1], 3, 0.5, "none"),
    "cumulative_sum": lambda x, y, i: ops.cumulative_sum(x, 0, include_initial=True),
    "dropout": lambda x, y, i: [ops.dropout(x, p, -1) for p in (0.5, 1.0)],
    "dynamic_slice": lambda x, y, i: ops.dynamic_slice(x, (i[0, 0] - 99, i[0, 0] + 99), (2, 3)),
    "dynamic_update_slice": lambda x, y, i: ops.dynamic_update_slice(x, y[:2], (i[0, 1], 0)),
    "einsum": lambda x, y, i: ops.einsum("ij,kj->ik", x, y),
    "embedding": lambda x, y, i: ops.embedding(i, x),
    "getitem": lambda x, y, i: x[::-3, 1::2],
    "grouped_mm": lambda x, y, i: ops.grouped_mm(x[:3], ops.stack([y, y]), np.array([0, 2])),
    "layer_norm": lambda x, y, i: ops.layer_norm(x, y[0], y[1], 1.0),
    "max of columns": lambda x, y, i: ops.max(x, 0),
    "pad": lambda x, y, i: ops.pad(x, 1, 7),
    "std": lambda x, y, i: ops.std(x, 1, correction=1),
    "take": lambda x, y, i: ops.take(x, i[0] - 8, 0),
    "var of too few": lambda x, y, i: ops.var(x, 1, correction=8),
}
ROWS = [
    [0, 0, 0, 0, 0, 0, 0, 0],
    [1, 1, 1, 1, 1, 1, 1, 1],
    [2, -2, 0, -0.0, 2, 1, -2, 0.5],
    [3, 1, 4, 1, 0, 2, -1, -3],
    [-INF, 1, -INF, 2, 0, 2, 1, -1],
    [INF, 1, 2, 3, INF, -1, 0, 1],
    [1, NAN, 2, 3, NAN, -1, 0, 1],
    [-INF] * 8,
]


@pytest.mark.gpu
@pytest.mark.parametrize("part", range(4))
@pytest.mark.parametrize("dtype", [np.dtype(np.float32), BF16, np.dtype(np.int8)], ids=str)
def test_other_ops(dtype, part):
    calls = {name: [partial(call, getattr(ops, name)) for call in CALLS] for name in OTHERS}
    calls |= {name: [f] for name, f in ATTRIBUTES.items()}
    calls = dict(itertools.islice(calls.items(), part, None, 4))
    rng, rows = np.random.default_rng(0), np.array(ROWS)
    x = (rows if dtype in FLOATS else np.nan_to_num(rows, posinf=127, neginf=-128)).astype(dtype)
    y, i = rng.integers(-2, 3, (8, 8)).astype(dtype), rng.permuted(np.indices((8, 8))[1], axis=1)
    results = on_both(lambda *operands: those_that_trace(calls, *operands), x, y, i)
    assert len(results) > 15
    assert not list(differences(results, 1e-4 if dtype.itemsize > 2 else 0.1))
