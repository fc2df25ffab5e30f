"""NumPy's and JAX's idioms, against NumPy itself, under random shardings."""

import random

import numpy as np
import pytest
import torch
from scipy import special

import fuser_dist as fuser
from fuser_dist import ops
from fuser_dist.testing import run_ranks
from tests.placing import random_spec
from tests.support import BF16, assert_close, assert_matches, kinds, mesh_of

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(3, 4, 5)), RNG.normal(size=(5, 4))
I = np.array([[2, -1, 0], [2, 1, -3]])  # noqa: E741
INF, NAN = np.inf, np.nan


class Namespace:
    """NumPy, with the functions that it spells otherwise."""

    logsumexp = staticmethod(special.logsumexp)

    def __getattr__(self, name):
        return getattr(np, name)


def written(x, key, values, adds=False):
    if isinstance(x, fuser.TensorView):
        return x.at[key].add(values) if adds else x.at[key].set(values)
    x = x.copy()
    np.add.at(x, key, values) if adds else x.__setitem__(key, values)
    return x


def sharded(seed, *arrays):
    rng, mesh = random.Random(seed), mesh_of(*[(2, 2), (3,)][len(seed) % 2])
    return [fuser.shard(a, mesh, random_spec(rng, mesh, a.shape)) for a in arrays]


def check(source):
    """Values against NumPy, and the gradient against its central difference in one direction."""
    f = eval(f"lambda xp, x, y, i: {source}")

    def results(xp, *arrays):
        found = f(xp, *arrays)
        return list(found) if isinstance(found, tuple | list) else [found]

    def loss(x, y, i, xp=ops):
        floats = [r for r in results(xp, x, y, i) if r.dtype == np.float64]
        return sum(
            (xp.sum(xp.sin(r * (xp.arange(r.size).reshape(r.shape) % 3 + 1))) for r in floats),
            xp.sum(x),
        )

    wanted, dx, dy = results(Namespace(), X, Y, I), np.cos(X * 9) * 1e-6, np.cos(Y * 9) * 1e-6
    change = (loss(X + dx, Y + dy, I, Namespace()) - loss(X - dx, Y - dy, I, Namespace())) / 2
    both = fuser.jit(lambda *a: (results(ops, *a), fuser.grad(loss, (0, 1))(*a)))

    def on_rank():
        got, (gx, gy) = both(*sharded(source, X, Y, I))
        for array, right in zip(got, wanted, strict=True):
            assert array.dtype == right.dtype
            assert_matches(array, right)
        assert_close((gx.gather() * dx).sum() + (gy.gather() * dy).sum(), change, 1e-5)

    run_ranks(4, on_rank)


SOURCES = """
xp.einsum('abc,cb->a', x, y), xp.einsum('abc,cd', x, y), xp.einsum('...c,cd->d...', x, y)
xp.einsum('abk,kd,ed,aBe->Bb', x, y, y, x), xp.einsum('ab,cd->cabd', y, y), xp.einsum('abc->ca', x)
xp.einsum('aac,cb->ab', x[:, :3], y), xp.einsum('ii', y[:4]), xp.einsum('iii->i', x[:, :3, :3])
xp.einsum('abc,abc->ac', x, x[:1, :1]), xp.einsum(x, [0, ..., 1], y, [1, 2], [2, ..., 0])
xp.einsum('ab,cb', i, i), xp.einsum('ab,cb', i > 0, i < 0), xp.einsum(',ab', y[0, 0], y)
xp.tensordot(x, y.T), xp.tensordot(x, y, axes=([2], [0])), xp.vecdot(x, y.T, axis=-2), x.dot(y)
*xp.split(x, 2, 1), *xp.split(x, [1, 4, 2, 9], -1), *xp.unstack(y, axis=1)
xp.flip(x), xp.flip(x, 1), xp.roll(x, 7), xp.roll(x, (1, -2), (0, 2)), xp.roll(y, 1, (0, 1))
xp.tile(y, (2, 1, 3)), xp.tile(x, 2), xp.repeat(x, 2, 1), y.repeat([1, 0, 3, 2], 1), y.repeat(2)
*xp.broadcast_arrays(x, y.T), *xp.meshgrid(y[0], x[0, 0], y[:2, 1]), x.diagonal(-1, 2, 1), y.trace()
xp.logsumexp(x), xp.logsumexp(x, (0, 2), keepdims=True), *xp.logsumexp(x, 1, y.T, return_sign=True)
xp.cumulative_prod(x, axis=2, include_initial=True), y.cumsum(), x.cumprod(1), i.cumprod()
xp.diff(x), xp.diff(x, 2, 1, prepend=1.0, append=x[:, :2]), xp.diff(i > 0), xp.diff(x, 4, 0)
xp.searchsorted(xp.sort(y[:, 0]), x), xp.searchsorted(i[0], i, 'right', xp.argsort(i[0]))
xp.isin(i, i[0, :2]), xp.isin(i, 2, invert=True), xp.isin(i, i[:1, :2] + 9), xp.count_nonzero(i, 0)
xp.eye(3, 5, 1, 'float64') * x[:, 0], xp.linspace(y[0, 0], 2, 7, dtype='float64'), \
    xp.asarray([y[0], y[1]])
x.sum(1), x.mean(axis=(0, 2), keepdims=True), x.max(), x.min(0), x.std(ddof=1), x.argmax(2), \
    np.sum(x), x.clip(0)
x.transpose(), x.transpose(1, 0, 2), x[:1].squeeze(), x.swapaxes(0, -1), x.ravel(), x.round(1)
x[i, i], x[:, i, i[0]], x[i, :, i], x[i[0], None, 1], x[0, :, i], x[:, i, ..., i], \
    x[i[0, 0], ::-2, i[1, 1]]
x[X > 0], x[:, Y.T > 0], x[[0, 2], 1:, [[1], [4]]], x[[]], x[None, 1:, 2, i], y[[i[0, 0], 1]]
written(x, 1, y.T), written(x, np.s_[::-2, 1:3, 1::3], y[:2, :2]), \
    written(x, np.s_[..., None, 2], 7)
written(x, (i, i), y[:, 0]), written(x, np.s_[i[1], 1::2, i[0]], y[:3, :2]), \
    written(y, i, x[:2, :3, :4])
written(x, (i, i), y[:, 0], True), written(x, np.s_[1:, i, 0], x[:2, :2, :3], True), \
    written(x, np.s_[1:1], 2)
written(x, np.s_[:, i[0, 0]], y[:, 0]), written(y, np.s_[::2], y[:3], True), \
    written(i, (0, i), 1, True)
written(x, x > 0, y[0, 0]), written(x, np.s_[:, y[0] > 0], y[:, 1], True), written(y, Y > 0, 0.5)
"""


@pytest.mark.parametrize("source", SOURCES.strip().splitlines(), ids=lambda source: source[:30])
def test_as_numpy(source):
    check(f"({source})")


def gradient_of(f, x):
    return fuser.jit(fuser.grad(lambda x: ops.sum(f(x))))(x).gather()


def test_logsumexp_at_infinities():
    x = np.array([[-INF, -INF, -INF], [INF, 1, INF], [-INF, 1e4, 1e4], [NAN, 0, INF]])
    assert_close(fuser.jit(lambda x: ops.logsumexp(x, 1))(x).gather(), special.logsumexp(x, 1))
    wanted = [[0, 0, 0], [0.5, 0, 0.5], [0, 0.5, 0.5], [NAN] * 3]
    assert_close(gradient_of(lambda x: ops.logsumexp(x, 1), x), wanted)
    ignored = fuser.jit(lambda x: ops.logsumexp(x, b=np.array([0.0, 2, 0])))(x[1])
    assert_close(ignored.gather(), 1 + np.log(2))
    assert fuser.jit(ops.logsumexp)(x[:0]).item() == -INF


def test_a_running_product_has_two_derivatives_at_zeros():
    x = np.array([[2.0, 0, 3, 5, 7], [0, 2, 0, 3, 4], [1, 2, 3, 4, 0]])
    leaf = torch.tensor(x, requires_grad=True)
    total = sum(torch.stack(list(leaf.T[:n])).prod(0).sum() for n in range(1, 6))
    assert_close(gradient_of(lambda x: x.cumprod(1), x), torch.autograd.grad(total, leaf)[0])
    # Of a + ab + abc, the gradient's sum is 1 + b + bc + a + ac + ab.
    twice = gradient_of(fuser.grad(lambda x: x.cumprod().sum()), np.array([2.0, 0, 3]))
    assert_close(twice, [4.0, 6, 2])
    assert_close(gradient_of(lambda x: x.cumprod()[0], np.array([2, INF, 3])), [1.0, 0, 0])


def test_searches_put_nan_last():
    line, values = np.array([-INF, 0, 0, INF, NAN]), np.array([NAN, INF, -0.0, -INF, 1])
    for side in ("left", "right"):
        found = fuser.jit(ops.searchsorted, static_argnames="side")(line, values, side)
        assert_close(found.gather(), line.searchsorted(values, side))
    assert_close(fuser.jit(ops.isin)(values, line).gather(), np.isin(values, line))


def test_einsum_is_a_gemm_and_a_look_up_sends_only_its_result():
    x = fuser.ArraySpec((512, 8, 4096), BF16, mesh_of(8), (None, "x", None))
    plan = fuser.jit(lambda x: ops.einsum("shd,thd->hst", x, x)).plan(x)
    assert not plan.collectives and [k.scheduler for k in plan.kernels] == ["matmul"]
    logits = fuser.ArraySpec((8192, 1 << 17), BF16, mesh_of(8), (None, "x"))
    labels = fuser.ArraySpec((8192,), np.int64, mesh_of(8))
    plan = fuser.jit(lambda x, i: x[ops.arange(len(x)), i]).plan(logits, labels)
    assert kinds(plan) == ["allreduce"] and plan.peak_bytes < 1.01 * 8192 * (1 << 17) * 2 / 8


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("ops.nonzero(x)", "depends on the data"),
        ("ops.unique_values(x)", "depends on the data"),
        ("x[x > 0]", "depends on the data"),
        ("x.at[x > 0].set(x[0, 0])", "depends on the data"),
        ("ops.repeat(x, i[0], 0)", "depends on the data"),
        ("x[i, i[:, :2]]", "do not broadcast"),
        ("x[i * 2, i]", "index (4|-6) is out of range"),  # a GPU reports any of the bad ones
        ("x.at[0, i * 2].add(1)", "index (4|-6) is out of range"),
        ("x[np.ones(2, bool)]", "mask of extent 2"),
        ("x.at[0].set(x)", "does not broadcast"),
        ("ops.einsum('ab,bc', x, x)", "does not fit operand 0"),
        ("ops.einsum('abc,cab', x, x)", "do not broadcast"),
        ("ops.einsum('abc->ad', x)", "each letter of the result"),
        ("ops.einsum('a.c', x)", "does not describe"),
        ("ops.split(x, 2)", "no 2 equal parts"),
    ],
)
def test_errors_say_why(source, message):
    with pytest.raises(fuser.FuserError, match=message):
        fuser.jit(eval(f"lambda x, i: {source}"))(X, I).gather()


def test_the_standard_is_whole():
    names = """asarray empty empty_like eye from_dlpack linspace meshgrid can_cast finfo iinfo
    isdtype result_type tensordot vecdot broadcast_arrays flip repeat roll tile unstack
    count_nonzero nonzero searchsorted unique_all cumulative_prod diff e inf nan newaxis pi bool
    int8 float32 __array_namespace_info__"""
    assert not [name for name in names.split() if not hasattr(ops, name)]
    assert ops.result_type(ops.int8, np.ones(2, np.uint8), 1) == np.int32
    assert ops.finfo(BF16).eps == 2**-7 and ops.iinfo(I).bits == 64
    assert ops.isdtype(BF16, ("bool", "real floating")) and not ops.can_cast(X, ops.float32)


def test_numpy_reads_a_replicated_array_on_one_rank_alone():
    def on_rank():
        whole, cut = (fuser.shard(Y, mesh_of(2), spec) for spec in (None, ("x", None)))
        assert len(whole) == len(cut) == 5
        if fuser.world().rank == 1:
            np.testing.assert_array_equal(np.asarray(whole), Y)
        for unreadable in (cut, whole)[: 1 + (fuser.world().rank == 2)]:
            with pytest.raises(fuser.FuserError, match=r"\.gather\(\)"):
                np.asarray(unreadable)

    run_ranks(3, on_rank)
