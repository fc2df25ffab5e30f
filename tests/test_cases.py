"""Kinds of fault that users of similar systems have met, each on one small input."""

import numpy as np
import pytest
import torch
from scipy import special
from torch.nn import functional

import fuser_dist as fuser
from fuser_dist import DeviceMesh, ops, shard
from fuser_dist.codegen import acceptance
from fuser_dist.testing import run_ranks
from tests.placing import on_device, place
from tests.support import BACKEND, BF16, assert_close, assert_matches, host, kinds, mesh_of

TWO, FOUR = mesh_of(2), mesh_of(4)


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def count(*shape, dtype=np.float32):
    return np.arange(np.prod(shape)).reshape(shape).astype(dtype)


def on_ranks(n):
    """Runs the test on `n` ranks as threads."""

    def decorate(test):
        def run():
            run_ranks(n, test)

        return run

    return decorate


def run(f, *args):
    return fuser.jit(f)(*args)


@on_ranks(2)
def test_a_mean_divides_by_the_global_size():
    assert run(ops.mean, shard(count(3, 4), TWO, ("x", None))).item() == 5.5
    assert run(ops.mean, shard(count(1, 4), TWO, ("x", None))).item() == 1.5


@on_ranks(2)
def test_no_reduction_of_a_cross_entropy_stays_local():
    logits, labels = normal(6, 8) * 1000, np.array([0, 7, 3, 4, 1, 6])
    leaf = torch.tensor(logits, dtype=torch.float64, requires_grad=True)
    wanted = functional.cross_entropy(leaf, torch.tensor(labels), label_smoothing=0.1)
    loss, grad = fuser.value_and_grad(lambda x: ops.cross_entropy(x, labels, label_smoothing=0.1))(
        shard(logits, TWO, (None, "x"))
    )
    assert_matches(loss, wanted.detach())
    assert_matches(grad, torch.autograd.grad(wanted, leaf)[0])


@on_ranks(3)
def test_positions_are_global():
    mesh, x = mesh_of(3), count(7, 7)
    for spec in [("x", None), (None, "x"), (fuser.Strided("x", (3, 4)), None)]:
        got = run(
            lambda x: [ops.tril(x), x[2:6, 1:], x[5], x[:, -2], x[[6, 0]], x + ops.arange(7)],
            shard(x, mesh, spec),
        )
        wanted = [np.tril(x), x[2:6, 1:], x[5], x[:, -2], x[[6, 0]], x + np.arange(7)]
        fuser.tree_map(assert_matches, got, wanted)
    assert_matches(run(lambda: ops.arange(2, 16, 2, mesh=mesh, spec=("x",))), np.arange(2, 16, 2))


@on_ranks(2)
def test_a_bias_is_added_once():
    x, weight = (shard(np.ones((n, 4), np.float32), TWO, (None, "x")) for n in (2, 3))
    assert_matches(run(ops.linear, x, weight, np.float32([10, 20, 30])), [[14, 24, 34]] * 2, 0)


@on_ranks(2)
def test_only_linear_ops_go_ahead_of_a_sum():
    x = shard(count(10), TWO, ("x",))
    assert run(lambda x: ops.sum(x) + 10, x).item() == 55
    assert run(lambda x: ops.sum(x) + 10 + ops.sum(x * x) - ops.max(x) + 1, x).item() == 332
    assert run(lambda x: ops.sum(x) * ops.sum(x), x).item() == 2025


@on_ranks(4)
def test_gradients_of_replicated_parameters_are_summed():
    x, g, scale, shift = normal(2, 8, 16), normal(16, 8, 2).T, normal(16), normal(1, 16)[0]
    leaves = [torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in (x, scale, shift)]
    functional.layer_norm(leaves[0], (16,), *leaves[1:]).backward(torch.tensor(g))
    operands = shard(x, FOUR, (None, "x", None)), shard(scale, FOUR), shard(shift, FOUR)
    grads = fuser.vjp(ops.layer_norm, *operands)[1](g)
    for grad, leaf in zip(grads, leaves, strict=True):
        assert_matches(grad, leaf.grad)
    for grad in grads[1:]:
        copies = fuser.from_local(grad.local[None], FOUR, ("x", None)).gather()
        assert (copies == copies[0]).all()


@on_ranks(6)
def test_a_gather_stays_inside_its_mesh_row():
    f, x = (
        fuser.jit(lambda x: ops.reshard(x, ("y", None))),
        shard(count(4, 9), mesh_of(2, 3), ("y", "x")),
    )
    assert [(c.kind, c.mesh_axes) for c in f.plan(x).collectives] == [("allgather", ("x",))]
    row = fuser.world().rank // 3
    assert_close(host(f(x).local), count(4, 9)[2 * row : 2 * row + 2], 0)


@on_ranks(3)
def test_a_mesh_position_is_not_a_rank():
    x = shard(count(6), DeviceMesh([1, 2, 0]), ("x",))
    assert host(x.local).tolist() == [[4, 5], [0, 1], [2, 3]][fuser.world().rank]
    assert_matches(x, count(6), 0)
    assert_close(host(run(lambda x: ops.reshard(x, None), x).local), count(6), 0)


@on_ranks(2)
def test_an_interleaved_shard_needs_no_collective():
    f = fuser.jit(lambda x, w: ops.reshape(ops.reshape(x, (12, 4)) @ w, (2, 6, 4)))
    x, w = normal(2, 6, 4), normal(4, 4)
    operands = shard(x, TWO, (None, "x", None)), shard(w, TWO)
    assert_matches(f(*operands), x.astype(np.float64) @ w)
    assert f(*operands).spec == (None, "x", None) and not f.plan(*operands).collectives


def test_parts_that_break_the_chunk_rule_are_refused():
    def on_rank():
        try:
            fuser.from_local(count(2 + fuser.world().rank, 3), FOUR, ("x", None), (14, 3))
        except fuser.FuserError as error:
            return str(error)

    messages = run_ranks(4, on_rank)
    for rank, wanted in [(0, 4), (1, 4), (3, 2)]:
        assert f"({wanted}, 3)" in messages[rank] and f"({2 + rank}, 3)" in messages[rank]


@pytest.mark.parametrize("strides", ["transposed", "step"])
def test_strided_parts_through_collectives(strides):
    x = normal(2, 4, 6)
    f = fuser.jit(
        lambda x: [ops.sum(x, 0), ops.reshard(ops.sum(-x, 0), ("x", None)), ops.reshard(x, None)]
    )

    def on_rank():
        given = place(x, TWO, ("x", None, None), strides)
        assert sorted(kinds(f.plan(given))) == ["allgather", "allreduce", "reduce_scatter"]
        fuser.tree_map(assert_matches, f(given), [x.sum(0), -x.sum(0), x])
        assert_matches(given, x, 0)

    run_ranks(2, on_rank)


@on_ranks(4)
def test_vector_width_comes_from_local_extents():
    def reordered(x):
        y = ops.positive(x)
        return y.set_allocation_domain([y.axis(i) for i in (0, 2, 1, 3, 4)])

    x = normal(3, 8, 6, 10, 2, dtype=BF16)
    y = run(reordered, shard(x, mesh_of(2, 2), (None, None, None, "x", "y")))
    assert_matches(y, x, 0)
    assert y.local.strides[:4] == (480, 10, 80, 2)


def test_alignment_is_part_of_the_signature():
    f, x = fuser.jit(lambda x: x + 1), count(1025, dtype=np.float16)
    buffer = on_device(x)
    assert_matches(f(buffer[:-1]), x[:-1] + 1, 0)
    assert_matches(f(buffer[1:]), x[1:] + 1, 0)


@pytest.mark.parametrize("view", ["column-major with gaps", "reversed", "broadcast"])
def test_any_layout_is_read_as_it_lies(view):
    take = {
        "column-major with gaps": lambda x: x.T[:5, :6],
        "reversed": lambda x: x[::-1, ::-1],
        "broadcast": lambda x: np.broadcast_to(x[2], (6, 8)),
    }[view]
    x = take(normal(8, 8)).astype(np.float64)
    got = run(
        lambda x: [x * 2, ops.sum(x, 0), ops.softmax(x), x.T @ x], take(on_device(normal(8, 8)))
    )
    fuser.tree_map(assert_matches, got, [x * 2, x.sum(0), special.softmax(x, -1), x.T @ x])


@pytest.mark.gpu
def test_indices_past_32_bits():
    import cupy

    x = cupy.zeros(2**31 + 1024, np.int8)
    x[-1024:] = cupy.asarray(np.arange(1024) % 100 + 5, np.int8)
    f = fuser.jit(lambda x: (x + 1, ops.sum(x), ops.argmax(x)))
    for view in (x, x[::1024]):
        plus_one, total, position = f(view)
        assert bool((plus_one.local == view + 1).all())
        tail = host(view[-1024:]).astype(np.int64)
        assert (total.item(), position.item()) == (tail.sum(), view.size - 1024 + tail.argmax())


def softmax_widths():
    """Around every power of two, which is where a scheduler changes its ways, and some primes."""
    edges = [2**n for n in range(19)] + [acceptance.LONG_ROW, acceptance.COLUMN_SUMS_PER_BLOCK]
    near = {edge + step for edge in edges for step in (-1, 0, 1)}
    return sorted(near - {0} | {97, 1009, 12288, 50257, 100003, 299993, 300000})


def test_softmax_at_every_threshold():
    f, data = fuser.jit(ops.softmax), normal(16, 300000) * 3
    for width in softmax_widths():
        rows = 16 if BACKEND == "cuda" or width < 10000 else 2  # NumPy has no thresholds
        x = np.ascontiguousarray(data[:rows, :width])
        assert_close(f(x).gather(), special.softmax(x.astype(np.float64), -1), 1e-5)


def test_a_donated_scalar_changes_after_all_have_read_it():
    f = fuser.jit(lambda step, x: (step + 1, x + step), donate_argnames="step")
    step, x = shard(np.float32(0), mesh_of(1)), shard(np.zeros(2**20, np.float32), mesh_of(1))
    for i in range(3):
        step, y = f(step, x)
        assert (y.gather() == i).all() and step.item() == i + 1


def test_random_numbers_follow_the_global_position():
    def mask(mesh, spec):
        ones = shard(np.ones((8, 256), np.float32), mesh, spec)
        y, pullback = fuser.vjp(lambda x: ops.dropout(x, 0.5, 7), ones)
        assert_matches(pullback(ones)[0], y.gather(), 0)
        return y.gather(), host(y.local)

    wanted, _ = mask(mesh_of(1), None)
    assert 0.45 < (wanted == 0).mean() < 0.55
    for rank, (whole, part) in enumerate(run_ranks(4, lambda: mask(mesh_of(2, 2), ("y", None)))):
        assert (whole == wanted).all() and (part == wanted[rank // 2 * 4 :][:4]).all()


@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32, np.float64])
def test_a_uniform_draw_is_never_one(dtype):
    draws = run(lambda: ops.uniform((2**16,), 1, dtype)).gather().astype(np.float64)
    assert 0 <= draws.min() and draws.max() < 1 and abs(draws.mean() - 0.5) < 0.01


def test_a_scalar_is_not_baked_into_the_plan():
    f, x = fuser.jit(lambda x, factor: x * factor), normal(5)
    for factor in (1, 2.0, np.float32(3), 4, 5.0):
        assert f(x, factor).dtype == np.float32
        assert_matches(f(x, factor), x * factor, 0)


@pytest.mark.parametrize("dtype", [np.bool_, BF16, np.int8], ids=["bool", "bfloat16", "int8"])
def test_every_type_goes_through_every_collective(dtype):
    x, mesh, one = (normal(3, 5, 4) * 4).round().clip(0).astype(dtype), mesh_of(3), DeviceMesh([1])

    @fuser.jit
    def f(x):
        alone = ops.reshard(x, None, one)
        return {
            "allgather": ops.reshard(x, None),
            "alltoall": ops.reshard(x, (None, "x", None)),
            "gather": alone,
            "scatter": ops.reshard(alone, (None, None, "x"), mesh),
            "broadcast": ops.reshard(alone, None, mesh),
            "sendrecv": ops.reshard(alone, None, DeviceMesh([2])),
            "allreduce": ops.max(x, 0),
            "reduce_scatter": ops.reshard(ops.min(x, 0), ("x", None)),
            "reduce": ops.reshard(ops.max(x[:, :2], 0), None, one),
        }

    def on_rank():
        given = shard(x, mesh, ("x", None, None))
        reduced = {"allreduce": x.max(0), "reduce_scatter": x.min(0), "reduce": x[:, :2].max(0)}
        results = f(given)
        assert sorted(kinds(f.plan(given))) == sorted(results)
        for kind, result in results.items():
            assert result.dtype == dtype
            assert_matches(result, reduced.get(kind, x), 0)

    run_ranks(3, on_rank)


@on_ranks(2)
def test_narrow_integers_sum_as_on_one_rank():
    x = shard(np.full(4, 100, np.int8), TWO, ("x",))
    assert run(ops.sum, x).item() == 400
    assert run(lambda x: ops.sum(x, dtype=np.int8), x).item() == 400 - 512
    assert run(lambda x: ops.sum(x > 0), x).item() == 4


@pytest.mark.gpu
@pytest.mark.mpi(min_size=2)
def test_a_message_past_two_gibibytes():
    import cupy

    size, rank = 2**31 + 1024, fuser.world().rank
    local = cupy.full((1, size), rank + 1, np.int8) if rank < 2 else None
    if local is not None:
        local[0, -1] = 9 - rank
    x = fuser.from_local(local, TWO, ("x", None), (2, size), np.int8)
    top = run(lambda x: ops.max(x, 0), x).local
    assert rank >= 2 or (bool((top[:-1] == 2).all()) and int(top[-1]) == 9)
