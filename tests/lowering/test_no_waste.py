"""Ordinary programs whose plans could waste time or memory, each beside an expert's figure."""

import cProfile
import pstats
from functools import partial

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import ArraySpec, Stored, ops
from fuser_dist.ir.target import Rates
from fuser_dist.testing import run_ranks
from tests.support import BF16, assert_matches, kinds, mesh_of

MESH, N = mesh_of(8), 16384
ROWS, STORED = ("x", None), (Stored("x"), None)
MIB, GIB, ROW = 1 << 20, 1 << 30, 4 * N


def array(shape, spec=None, dtype=np.float32, mesh=MESH):
    return ArraySpec(shape, dtype, mesh, spec)


def planned(f, *args, **options):
    return fuser.jit(f, **options).plan(*args, rank=3, backend="cpu")


M, V = array((N, N), ROWS), array((N,), ("x",))
VALUES, IDS = array((1 << 22,), ("x",)), array((1 << 28,), ("x",), np.int64)


def stencil(m):
    return (m[:-2, 1:-1] + m[2:, 1:-1] + m[1:-1, :-2] + m[1:-1, 2:]) / 4


def smoothed(m):
    for _ in range(6):
        m = ops.pad(stencil(m), 1)
    return ops.sum(m * m)


def power_iteration(m, v):
    for _ in range(20):
        v = ops.reshard(ops.tanh(m @ v), v.spec)
    return v


def next_token_loss(h, weight, labels):
    return ops.cross_entropy(ops.linear(h[:, :-1], weight), labels[:, 1:])


# A function, its arguments, its results' specs, and the most that a rank should send.
TRAFFIC = {
    "matrix by vector": (ops.matmul, (M, V), ("x",), ROW),
    "matrix by vector, replicated": (ops.matmul, (M, V), None, 2 * ROW),
    "matrix by 20 vectors": (power_iteration, (M, V), None, 20 * ROW),
    "its gradient": (fuser.grad(lambda m, v: ops.sum(ops.tanh(m @ v))), (M, V), None, 2 * ROW),
    "outer product": (lambda v: v[:, None] * v, (V,), (None, "x"), ROW),
    "rank-one update": (lambda m, v: v * v[:, None] + m, (M, V), ROWS, ROW),
    "a grid": (lambda m, v: ops.exp(ops.meshgrid(v, v)[0]) * m, (M, V), ROWS, ROW),
    "setting a row": (lambda m, v: m.at[5].set(v), (M, V), None, ROW),
    "setting rows": (lambda m, v: m.at[:2].set(v), (M, V), ROWS, 2 * ROW),
    "sorted columns": (lambda m: ops.sort(m, 0), (M,), ROWS, N * ROW // 4),
    "one row": (lambda m: m[0], (M,), None, 2 * ROW),
    "one row, cut": (lambda m: m[0], (M,), ("x",), ROW),
    "window": (lambda m: ops.dynamic_slice(m, (2040, 0), (16, N)), (M,), None, 32 * ROW),
    "last position": (lambda h: h[:, -1], (array((4, N, 4096), (None, "x", None)),), None, 2 * ROW),
    "stencil": (stencil, (M,), ROWS, 2 * ROW),
    "stencil in place": (
        lambda m: ops.dynamic_update_slice(m, stencil(m), (1, 1)),
        *((M,), None, 3 * ROW),
    ),
    "stencil six times": (smoothed, (M,), None, 6 * 3 * ROW),
    "new first rows": (lambda u, m: ops.concat([u, m[3:]]), (array((3, N)), M), ROWS, 0),
    "roll": (lambda m: ops.roll(m, 1, 0), (M,), ROWS, ROW),
    "cumulative sum": (lambda m: ops.cumulative_sum(m, 0), (M,), ROWS, 2 * ROW),
    "gradient of its last row": (
        fuser.grad(lambda m: ops.sum(m.cumsum(0)[-1])),
        (M,),
        None,
        2 * ROW,
    ),
    "look-up": (lambda r, ids: r[ids], (VALUES, IDS), ("x",), 16 * MIB),
    "look-up's gradient": (
        fuser.grad(lambda r, ids: ops.sum(ops.square(r[ids]))),
        *((VALUES, IDS), None, 32 * MIB),
    ),
    "loss of a shifted sequence": (
        fuser.grad(next_token_loss),
        (
            array((1, 1 << 17, 512), (None, "x", None)),
            array((1000, 512)),
            array((1, 1 << 17), (None, "x"), np.int64),
        ),
        *(None, ROW),
    ),
}


@pytest.mark.parametrize("name", TRAFFIC)
def test_little_travels(name):
    f, args, out_specs, most = TRAFFIC[name]
    plan = planned(f, *args, out_specs=out_specs)
    assert plan.sent_bytes <= most
    assert plan.peak_bytes < GIB


def test_results_lie_as_operand_priority_has_them():
    for f, args in [(ops.matmul, (M, V)), (stencil, (M,)), (lambda r, i: r[i], (VALUES, IDS))]:
        assert not any(planned(f, *args).outputs[0].tensor.placed.cuts)


def test_a_conflict_that_is_priced_gives_the_same_values(tmp_path, monkeypatch):
    Rates(link_seconds=1e-8).save(tmp_path / "target.json")  # so that these sizes matter
    monkeypatch.setenv("FUSER_DIST_TARGET", str(tmp_path / "target.json"))
    mesh, rng = mesh_of(3), np.random.default_rng(0)
    m, v, ids = rng.normal(size=(400, 301)), rng.normal(size=301), rng.integers(0, 400, 50_000)
    f = fuser.jit(fuser.value_and_grad(lambda m, v, ids: ops.sum((m @ v)[ids] ** 2), (0, 1)))
    g = 2 * (m @ v) * np.bincount(ids, minlength=400)

    def run():
        args = [fuser.shard(a, mesh, ROWS[: a.ndim]) for a in (m, v, ids)]
        wanted = np.sum((m @ v)[ids] ** 2), (np.outer(g, v), g @ m)
        fuser.tree_map(assert_matches, f(*args), wanted)
        assert f.plan(*args).sent_bytes < m.nbytes / 20

    run_ranks(3, run)


@pytest.mark.parametrize("shape", [(5,), (2, 3)], ids=str)
def test_remade_tensors_and_sorts_on_other_cuts_give_the_same_values(shape, tmp_path, monkeypatch):
    Rates(link_seconds=1e-9).save(tmp_path / "target.json")
    monkeypatch.setenv("FUSER_DIST_TARGET", str(tmp_path / "target.json"))
    mesh, rng = mesh_of(*shape), np.random.default_rng(0)
    m, v, axes = rng.normal(size=(101, 101)), rng.normal(size=101), ("y", "x")[-len(shape) :]

    def f(m, v):
        changed, running = m.at[3:5].set(v), ops.ones(m.shape).cumsum(0)
        return ops.sin(v * v[:, None]) + m, ops.sort(m, 0) + running, ops.argsort(-m, 0), changed

    changed = np.concatenate([m[:3], [v, v], m[5:]])
    running = np.ones(m.shape).cumsum(0)
    wanted = np.sin(np.outer(v, v)) + m, np.sort(m, 0) + running, np.argsort(-m, 0), changed
    f = fuser.jit(f, out_specs=((axes, None),) * 4)

    def run():
        args = fuser.shard(m, mesh, (axes, None)), fuser.shard(v, mesh, (axes,))
        fuser.tree_map(assert_matches, f(*args), wanted)
        assert f.plan(*args).sent_bytes < 0.8 * m.nbytes

    run_ranks(mesh.size, run)


@pytest.mark.parametrize("ranks", [8, 64])
def test_sequence_parallelism_stays_at_any_batch(ranks):
    def mlp(x, up, down):
        return ops.reshard(ops.linear(ops.gelu(ops.linear(x, up)), down), x.spec)

    on = partial(array, mesh=mesh_of(ranks))
    args = on((1 << 20, 256), ROWS), on((256, 256), ROWS), on((256, 256), (None, "x"))
    for plan in fuser.vjp_plans(fuser.jit(mlp, overlap=False), *args, backend="cpu"):
        assert kinds(plan) == ["allgather", "reduce_scatter"]


@pytest.mark.parametrize("spec", [("x", "y"), ("y", "x")], ids=str)
def test_a_gather_crosses_the_network_while_it_is_small(spec):
    """Eight neighbours share a node, so "y" leads from one node to the next."""
    plan = planned(lambda m: ops.reshard(m, None), array((N, N), spec, mesh=mesh_of(8, 8)))
    assert [own.mesh_axes for own in plan.collectives] == [("y",), ("x",)]


def chain(weights, x):
    for weight in weights:
        x = ops.tanh(x @ weight)
    return ops.sum(x)


def test_the_gradients_of_three_reshapes_travel_together():
    def loss(x, weights):
        return sum(ops.sum(ops.tanh(ops.linear(x.reshape(-1, 1024), w))) for w in weights)

    plan = planned(fuser.grad(loss), array((4, 512, 1024)), [array((1024, 1024), ROWS)] * 3)
    assert kinds(plan) == ["allreduce"]


def test_many_grad_calls_have_one_accumulator():
    def total(weights, batches):
        grads = [fuser.grad(chain)(weights, x) for x in batches]
        return fuser.tree_map(lambda *terms: sum(terms) / len(terms), *grads)

    weights, batch = [array((4096, 4096))] * 4, array((64, 4096), ROWS)
    one, many = (planned(total, weights, [batch] * count) for count in (1, 16))
    assert kinds(many) == ["allreduce"] * 4
    assert many.peak_bytes - one.peak_bytes < 2.1 * 64 * MIB  # the terms that are being added


def test_a_list_of_norms_takes_one_collective():
    plan = planned(lambda xs: [ops.sqrt(ops.sum(x * x)) for x in xs], [M] * 100)
    assert kinds(plan) == ["allreduce"]


def test_a_weight_that_is_used_many_times():
    step = fuser.grad(lambda weight, x: chain([weight] * 256, x))
    assert planned(step, array((4096, 4096)), array((1024, 4096), ROWS)).peak_bytes < 1.2 * GIB


def test_checkpoints_keep_few_stored_weights_gathered():
    def loss(weights, x):
        for weight in weights:
            x = fuser.checkpoint(lambda x, w: ops.tanh(x @ w))(x, ops.astype(weight, BF16))
        return ops.sum(x)

    on = partial(array, mesh=mesh_of(64))
    plan = planned(fuser.grad(loss), [on((N, N), STORED)] * 32, on((8192, N), ROWS, BF16))
    assert plan.peak_bytes < 5 * GIB


@pytest.mark.parametrize("combine", [sum, list, partial(ops.concat, axis=1)])
def test_many_stored_tables(combine):
    tables, ids = [array((1 << 17, 128), STORED)] * 128, array((4096,), ("x",), np.int64)
    plan = planned(
        lambda tables, ids: combine([ops.embedding(ids, t) for t in tables]), tables, ids
    )
    assert plan.peak_bytes < 1.3 * GIB


def test_an_array_that_is_closed_over_is_held_once():
    weight = np.eye(1024, dtype=np.float32)
    assert planned(lambda x: chain([weight] * 64, x), array((8, 1024), ROWS)).peak_bytes < 4.1 * MIB


def test_a_closed_over_array_that_changes_is_taken_as_it_is_at_each_use():
    scale = np.ones(3)

    def f(x):
        first = x * scale
        scale[1] = 5
        return first + x * scale

    assert_matches(fuser.jit(f)(np.ones(3)), [2.0, 6.0, 2.0])


SMALL = array((64, 256), ROWS)
WIDE = {
    "norms": (lambda xs: [ops.sqrt(ops.sum(x * x)) for x in xs], array((1024, 1024), ROWS)),
    "gathers": (lambda xs: [ops.reshard(x, None) for x in xs], array((1024, 1024), ROWS)),
    "small gathers": (lambda xs: [ops.reshard(x, None) for x in xs], SMALL),
    "grad calls": (
        lambda xs: sum(fuser.grad(chain)([ops.zeros((256, 256))], x)[0] for x in xs),
        SMALL,
    ),
    "rows": (lambda xs: [ops.exp(xs[0][i]) for i in range(len(xs))], M),
}


@pytest.mark.parametrize("name", WIDE)
def test_planning_is_linear_in_the_width(name):
    """It counts function calls, which unlike time does not depend on the machine's load."""
    f, argument = WIDE[name]

    def calls(count):
        with cProfile.Profile() as profile:
            planned(f, [argument] * count)
        return pstats.Stats(profile).total_calls

    planned(f, [argument] * 200)  # or only the first count would include filling the caches
    assert calls(200) <= 12 * calls(20)
