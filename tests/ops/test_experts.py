"""`ops.experts` against a loop over the pairs in PyTorch."""

import numpy as np
import pytest
import torch

import fuser_dist as fuser
from fuser_dist import ArraySpec, Stored, Strided, ops
from fuser_dist.testing import run_ranks
from tests.emulation import emulate
from tests.support import BACKEND, BF16, assert_close

RNG = np.random.default_rng(0)
X, GATES = RNG.normal(size=(2, 7, 6)), RNG.normal(size=(2, 7, 3))
IDS = RNG.integers(-1, 4, size=(2, 7, 3))  # with repeats, and expert 4 gets nothing
SHAPES = {"up": (5, 8, 6), "bias": (5, 8), "down": (5, 4, 6), "scale": (5,)}
WEIGHTS = {name: RNG.normal(size=shape) for name, shape in SHAPES.items()}


def expert(xp):
    def f(rows, w):
        both = rows @ w["up"].T + w["bias"] * 2
        gated = xp.tanh(both[:, :4]) * both[:, 4:]
        return xp.einsum("nf,fd->nd", gated, w["down"] / w["down"].sum() + 1) * w["scale"] + rows

    return f


def wanted():
    x, gates = (torch.tensor(a, requires_grad=True) for a in (X, GATES))
    weights = {name: torch.tensor(w, requires_grad=True) for name, w in WEIGHTS.items()}
    y = torch.zeros_like(x)
    for (b, t, j), e in np.ndenumerate(IDS):
        if e >= 0:
            own = {name: w[e] for name, w in weights.items()}
            y[b, t] += gates[b, t, j] * expert(torch)(x[b, t, None], own)[0]
    (y**2).sum().backward()
    grads = {name: w.grad.numpy() for name, w in weights.items()}
    return y.detach().numpy(), (x.grad.numpy(), gates.grad.numpy(), grads)


def step(x, gates, weights, ids):
    def loss(x, gates, weights):
        y = ops.experts(expert(ops), x, ids, gates, weights)
        return ops.sum(y**2), y

    grads, y = fuser.grad(loss, (0, 1, 2), has_aux=True)(x, gates, weights)
    return y, grads


TP = {"up": ("y", Strided("x", 2), None), "down": ("y", "x", None)}


@pytest.mark.parametrize(
    ("shape", "tokens", "specs"),
    [
        ((1,), None, {}),
        ((3,), (None, "x", None), {"up": ("x", None, None), "down": ("x", None, None)}),
        ((2, 2), ("y", "x", None), {"up": ("x", Stored("y"), None), "bias": ("x", None)}),
        ((2, 2), ("y", None, None), TP),
        ((4,), (None, None, "x"), {}),
    ],
)
def test_values_and_gradients_on_any_mesh(shape, tokens, specs):
    mesh = fuser.DeviceMesh(np.arange(np.prod(shape)).reshape(shape))

    def rank():
        x, gates, ids = (fuser.shard(a, mesh, tokens) for a in (X, GATES, IDS))
        weights = {name: fuser.shard(w, mesh, specs.get(name)) for name, w in WEIGHTS.items()}
        return fuser.tree_map(lambda a: a.gather(), fuser.jit(step)(x, gates, weights, ids))

    fuser.tree_map(assert_close, run_ranks(mesh.size, rank)[0], wanted())


def mlp(rows, w, precision=None):
    both, inner = ops.linear(rows, w[0], precision=precision), w[1].shape[1]
    return ops.linear(ops.silu(both[:, :inner]) * both[:, inner:], w[1], precision=precision)


@pytest.mark.parametrize(("precision", "tolerance"), [(None, 2e-2), ("fp8", 0.15)])
def test_half_precision_through_the_kernels(monkeypatch, precision, tolerance):
    if BACKEND == "cpu" and not precision:
        emulate(monkeypatch)
    shapes = (20, 64), (20, 2), (3, 128, 64), (3, 64, 64)
    x, gates, *weights = (RNG.normal(size=s).astype(BF16) / 4 for s in shapes)
    ids, f = RNG.integers(3, size=(20, 2)), lambda rows, w: mlp(rows, w, precision)
    got = fuser.jit(lambda *a: ops.experts(f, *a))(x, ids, gates, weights).gather()
    up, down = (w.astype(np.float64)[ids] for w in weights)
    gate, rest = np.split(np.einsum("td,tjfd->tjf", x.astype(np.float64), up), 2, -1)
    each = np.einsum("tjf,tjdf->tjd", gate / (1 + np.exp(-gate)) * rest, down)
    assert_close(got, (each * gates.astype(np.float64)[..., None]).sum(1), tolerance)


def mixtral_plan(ranks):
    mesh = fuser.DeviceMesh(np.arange(ranks).reshape(-1, 8))
    x, ids, gates = (
        ArraySpec((ranks, 4096, n), dtype, mesh, (("y", "x"), None, None))
        for n, dtype in ((4096, BF16), (2, np.int64), (2, BF16))
    )
    weights = [
        ArraySpec(s, BF16, mesh, ("x", None, None)) for s in ((8, 28672, 4096), (8, 4096, 14336))
    ]

    def loss(x, gates, weights, ids):
        return ops.sum(ops.square(ops.experts(mlp, x, ids, gates, weights)))

    return fuser.jit(fuser.grad(loss, (0, 1, 2))).plan(
        x, gates, weights, ids, rank=0, backend="cuda"
    )


def test_tokens_stay_within_their_group_of_experts():
    few, many = mixtral_plan(16), mixtral_plan(256)
    assert many.peak_bytes < 1.1 * few.peak_bytes < 10 * 2**30
    large = [c for c in many.collectives if c.nbytes > 10**6 and c.mesh_axes == ("x",)]
    assert [(c.kind, c.dtype) for c in large] == [("allgather", BF16), ("reduce_scatter", BF16)] * 2
    assert [c.kind for c in many.collectives if "y" in c.mesh_axes] == ["allreduce"] * 2


@pytest.mark.parametrize("bad", [5, -2])
def test_an_id_out_of_range_is_an_error(bad):
    with pytest.raises(fuser.FuserError, match=f"index {bad} is out of range"):
        fuser.jit(step)(X, GATES, WEIGHTS, np.where(IDS == 2, bad, IDS))[0].gather()


@pytest.mark.parametrize("shape", [(0, 3), (4, 0)])
def test_no_tokens_or_no_choices(shape):
    x, ids = np.ones((shape[0], 6)), np.zeros(shape, int)
    y = fuser.jit(lambda *a: ops.experts(expert(ops), *a))(x, ids, ids + 1.0, WEIGHTS).gather()
    np.testing.assert_array_equal(y, np.zeros_like(x))


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda rows, w: ops.concat([rows, w["up"]]), "applies concat to a weight"),
        (lambda rows, w: rows[0], "a row for each"),
    ],
)
def test_a_function_that_does_not_treat_rows_alone(f, message):
    with pytest.raises(fuser.FuserError, match=message):
        fuser.jit(lambda *a: ops.experts(f, *a))(X, IDS, GATES, WEIGHTS)
