"""Microbatches on one mesh, against PyTorch in float64."""

from functools import partial

import numpy as np
import pytest
import torch

import fuser_dist as fuser
from fuser_dist import ArraySpec, Stored, ops
from fuser_dist.plan.steps import Start
from fuser_dist.testing import run_ranks
from tests.support import BF16, assert_close, assert_matches, mesh_of

RNG = np.random.default_rng(0)
WEIGHTS = {
    "up": RNG.normal(size=(10, 6)),
    "bias": RNG.normal(size=10),
    "down": RNG.normal(size=(3, 10)),
}
X, Y = RNG.normal(size=(24, 6)), RNG.normal(size=(24, 3))


def loss(w, x, y, xp=ops):
    out = xp.tanh(x @ w["up"].T + w["bias"]) @ w["down"].T
    # The logarithm makes the result depend on which rows share a microbatch.
    return xp.log(xp.mean((out - y) ** 2)) + xp.sum(w["bias"] ** 2), out


def oracle(count):
    w = {name: torch.tensor(a, requires_grad=True) for name, a in WEIGHTS.items()}
    x, y = torch.tensor(X, requires_grad=True), torch.tensor(Y)
    values, outs = zip(
        *(loss(w, x[i::count], y[i::count], torch) for i in range(count)), strict=True
    )
    (value := sum(values) / count).backward()
    grads = {name: t.grad.numpy() for name, t in w.items()}
    return value.item(), torch.stack(outs).detach().numpy(), grads, x.grad.numpy()


LAYOUTS = {
    "one rank": ((1,), {}, None),
    "data": ((2,), {}, ("x", None)),
    "uneven": ((5,), {"up": (Stored("x"), None)}, ("x", None)),
    "tensor": (
        (2, 2),
        {"up": ("x", Stored("y")), "bias": ("x",), "down": (None, "x")},
        ("y", None),
    ),
    "hybrid": ((2, 2), {"up": (Stored("x"), None)}, (("y", "x"), None)),
}


@pytest.mark.parametrize(
    "layout, count", [*((name, 4) for name in LAYOUTS), ("data", 1), ("data", 24)]
)
def test_mean_of_the_microbatches(layout, count):
    shape, specs, rows = LAYOUTS[layout]
    mesh, (value, outs, grads, of_x) = mesh_of(*shape), oracle(count)
    step = fuser.jit(fuser.value_and_grad(loss, (0, 1), True, count, batch_argnums=(1, 2)))

    def on_rank():
        w = {name: fuser.shard(a, mesh, specs.get(name)) for name, a in WEIGHTS.items()}
        x = fuser.shard(X, mesh, rows)
        for _ in range(3):  # on a GPU, the last replays a graph
            (got, got_outs), (got_grads, got_x) = step(w, x, fuser.shard(Y, mesh, rows))
        assert_matches(got, value)
        assert_matches(got_outs, outs)
        assert_matches(got_x, of_x)
        assert got_x.spec == x.spec
        for name, grad in got_grads.items():
            assert_matches(grad, grads[name])
            assert grad.spec == w[name].spec

    run_ranks(mesh.size, on_rank)


def test_plain_arrays_outside_jit():
    got, _ = fuser.grad(loss, has_aux=True, microbatches=3, batch_argnums=(1, 2))(WEIGHTS, X, Y)
    assert_matches(got["up"], oracle(3)[2]["up"])


def test_half_precision_accumulates_in_float32():
    """In bfloat16, a sum of 512 equal terms stops growing half way."""
    w, x = np.ones(8, BF16), np.ones((512, 8), BF16)
    grad = fuser.grad(lambda w, x: ops.sum(x * w), microbatches=512, batch_argnums=1)(w, x)
    assert grad.dtype == BF16
    assert_matches(grad, np.ones(8), 0)


def test_each_microbatch_draws_its_own_numbers():
    def noisy(w, x, seed):
        kept = ops.dropout(x * w, 0.5, seed)
        return ops.sum(kept), kept

    f = fuser.jit(fuser.grad(noisy, has_aux=True, microbatches=4, batch_argnums=1))

    def masks(seed, ranks):
        def on_rank():
            x = fuser.shard(np.ones((8, 64)), mesh_of(ranks), ("x", None))
            return [a.gather() for a in f(np.ones(64), x, seed)]

        grad, kept = run_ranks(ranks, on_rank)[0]
        assert_close(grad, kept.sum(1).mean(0))  # backward drew the same
        return [own.tobytes() for own in kept]

    assert len({*masks(0, 1), *masks(1, 1)}) == 8
    assert masks(0, 2) == masks(0, 1)


def test_two_loops_and_donation():
    gradient = fuser.grad(lambda *a: loss(*a)[0], microbatches=2, batch_argnums=(1, 2))

    def descend(w, x, y):
        return fuser.tree_map(lambda a, g: a - 0.1 * g, w, gradient(w, x, y))

    def on_rank():
        w = {name: fuser.shard(a, mesh_of(2)) for name, a in WEIGHTS.items()}
        x, once = fuser.shard(X, mesh_of(2), ("x", None)), fuser.jit(descend)
        wanted = once(once(w, x, Y), x, Y)
        twice = fuser.jit(lambda w, x, y: descend(descend(w, x, y), x, y), donate_argnames="w")
        for name, got in twice(w, x, Y).items():
            assert_matches(got, wanted[name].gather())

    run_ranks(2, on_rank)


def test_gradient_of_a_gradient():
    def penalty(w, x):
        inner = fuser.grad(lambda w, x: ops.sum(ops.sin(x * w)), microbatches=3, batch_argnums=1)
        return ops.sum(inner(w, x) ** 2)

    w = WEIGHTS["up"][0]
    first, second = (X * np.cos(X * w)).sum(0) / 3, -(X * X * np.sin(X * w)).sum(0) / 3
    assert_matches(fuser.grad(penalty)(w, X), 2 * first * second)


def mlp_loss(weights, x):
    for w in weights:
        x = ops.gelu(ops.linear(x, ops.astype(w, BF16)))
    return ops.mean(ops.astype(x, np.float32))


def mlp_plan(count, spec=None):
    mesh = mesh_of(8)
    weights = [ArraySpec((1024, 1024), np.float32, mesh, spec)] * 3
    x = ArraySpec((8 * 2048 * count, 1024), BF16, mesh, ("x", None))
    f = fuser.jit(fuser.grad(mlp_loss, microbatches=count, batch_argnums=1))
    plan = f.plan(weights, x, rank=0, backend="cuda")
    return plan, plan.peak_bytes - plan.inputs[-1].buffer.nbytes


def transfers(plan):
    """Those that one call runs."""
    slots = [0] * (len(plan.inputs) + len(plan.results) + 2)
    return [step.transfer for step, _ in plan.replay(slots) if isinstance(step, Start)]


def test_neither_the_plan_nor_its_memory_grows():
    (_, whole), (few, small), (many, large) = map(mlp_plan, (1, 4, 256))
    assert len(few.steps) == len(many.steps)
    assert large - small <= 16 * 256  # the microbatches' numbers
    assert small <= whole + 3 * 1024 * 1024 * 6 + 1024  # accumulators, bfloat16 weights, numbers
    assert [(t.routine, t.dtype) for t in transfers(many)] == [("allreduce", np.float32)] * 3
    assert 45 < many.estimated_seconds / few.estimated_seconds < 64


@pytest.mark.parametrize("dtype", [BF16, np.float32, np.float64])
@pytest.mark.parametrize("shape", [(40, 24), (7, 3), (256, 512)])
def test_a_gemm_adds_into_its_accumulator(dtype, shape):
    x, g = (RNG.normal(size=(96, n)).astype(dtype) for n in shape)

    def both_ways(w, x, g):
        w, transposed = (ops.astype(own, dtype) for own in w)
        return ops.sum(ops.astype((x @ w + ops.linear(x, transposed)) * g, np.float64))

    f = fuser.jit(fuser.grad(both_ways, microbatches=3, batch_argnums=(1, 2)))
    w = [np.zeros(own, np.result_type(dtype, np.float32)) for own in (shape, shape[::-1])]
    wanted = x.astype(np.float64).T @ g.astype(np.float64) / 3
    for _ in range(3):
        for got, own in zip(f(w, x, g), (wanted, wanted.T), strict=True):
            assert_matches(got, own)  # to float32's precision, so no product was rounded
    calls = [k for k in f.plan(w, x, g).kernels if k.call]
    assert [k.reads[2].buffer is k.writes[0].buffer for k in calls] == [True, True]


def test_a_tied_table_and_an_embedding_of_positions_are_reduced_once():
    def loss(w, tokens):
        x = ops.embedding(tokens, w[0]) + ops.embedding(ops.arange(5), w[1])
        return ops.mean(ops.linear(x, w[0]) ** 2)

    tokens, tables = RNG.integers(0, 10, (12, 5)), [WEIGHTS["up"], X[:7]]
    wanted = [grad.gather() for grad in fuser.grad(loss)(tables, tokens)]
    f = fuser.jit(fuser.grad(loss, microbatches=3, batch_argnums=1))

    def on_rank():
        w, rows = (
            [fuser.shard(a, mesh_of(2)) for a in tables],
            fuser.shard(tokens, mesh_of(2), ("x", None)),
        )
        fuser.tree_map(assert_matches, f(w, rows), wanted)
        assert not any(isinstance(step, Start) for step in f.plan(w, rows).loops[1].steps[0])

    run_ranks(2, on_rank)


def test_stored_weights_and_their_gradients_stay_cut():
    (_, whole), (plan, peak) = (mlp_plan(n, (Stored("x"), None)) for n in (1, 4))
    assert [t.routine for t in transfers(plan)].count("reduce_scatter") == 3 * 4
    picked, part = (
        2048 * 1024 * 2,
        1024 * 1024 * 4,
    )  # a copy of the rows; one more gradient in flight
    assert peak <= whole + picked + part + 3 * 1024 * 1024 * 6 // 8


def test_what_is_made_of_a_stored_weight_is_not_kept_whole():
    def loss(weights, x):
        return mlp_loss([ops.sort(w, axis=0) for w in weights], x)

    weights = [ArraySpec((1024, 1024), np.float32, mesh_of(8), (Stored("x"), None))] * 4
    x = ArraySpec((64, 1024), BF16, mesh_of(8), ("x", None))
    f = fuser.jit(fuser.grad(loss, microbatches=2, batch_argnums=1))
    (before,) = f.plan(weights, x, rank=0, backend="cpu").loops[0].steps
    assert max(place.nbytes for step in before for place in step.places) <= 1024 * 1024 * 4 // 8


def test_mistakes():
    grad = partial(fuser.grad, lambda w, x: ops.sum(w * x))
    with pytest.raises(
        fuser.ShapeError, match=r"argument 1 has the shape \(24, 6\).* into 5 micro"
    ):
        grad(microbatches=5, batch_argnums=1)(X[0], X)
    with pytest.raises(fuser.ShapeError, match=r"argument 1 has the shape \(\)"):
        grad(microbatches=2, batch_argnums=1)(X, 2.0)
    with pytest.raises(fuser.TraceError, match="batch_argnums is 2, but there are 2"):
        grad(microbatches=2, batch_argnums=2)(X, X)
    with pytest.raises(fuser.TraceError, match="names no argument"):
        grad(microbatches=2)
    with pytest.raises(fuser.TraceError, match="1 or more, got 0"):
        grad(microbatches=0, batch_argnums=1)

    def leaky(w, x):
        seen = []
        fuser.grad(lambda w, x: seen.append(x) or ops.sum(w * x), 0, False, 2, 1)(w, x)
        return seen[0]

    with pytest.raises(fuser.TraceError, match="used outside the function given to grad"):
        fuser.jit(leaky)(X[0], X)
