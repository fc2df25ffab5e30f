"""Domains, annotations, inference and streams."""

import pytest
import torch

from fuser_dist.frontend.session import current_session
from fuser_dist.nvfuser import DataType, FusionDefinition, MemoryType, ParallelType, multidevice
from fuser_dist.testing import run_ranks
from tests.nvfuser.programs import (
    X,
    annotate,
    assert_close,
    line,
    on_ranks,
    part,
    profiled,
    randn,
    sharded_axes,
)


def reductions(axes):
    return "".join("r" if axis.is_reduction() else "i" for axis in axes)


def chunks(fd):
    """Of each collective of the one plan that has run."""
    (compiled,) = current_session().compiled[fd.fusion.executor.jitted].values()
    return [collective.chunks for collective in compiled.plan.collectives]


def test_logical_domains_have_the_reduced_axes():
    with FusionDefinition() as fd:
        x, matrix, stack = (
            fd.define_tensor([2, 1, -1, 4]),
            fd.define_tensor([4, 4]),
            fd.define_tensor([3, 4, 4]),
        )
        column, ends = fd.define_tensor([4, 1]), fd.define_tensor([3], dtype=DataType.Int32)
        variance, mean = fd.ops.var_mean(x, [2])
        for tv, wanted in [
            (fd.ops.sum(x, [0, 2]), "riri"),
            (fd.ops.max(x, [1, 2]), "iri"),
            (fd.ops.sum(x, [0, 2], keepdim=True), "iiii"),
            (mean, "iiri"),
            (variance, "iii"),
            (fd.ops.linear(x, matrix), "iiiir"),
            (fd.ops.linear(x, stack), "iiiiir"),
            (fd.ops.linear(column, column), "ii"),
            (fd.ops.matmul(stack, column), "iiir"),
            (fd.ops.matmul(fd.define_tensor([4]), matrix), "ir"),
            (fd.ops.grouped_mm(matrix, stack, ends), "iir"),
            (fd.ops.grouped_mm(stack, matrix, ends), "iir"),
            (fd.ops.grouped_mm(matrix, matrix, ends), "iiir"),
        ]:
            assert reductions(tv.get_logical_domain()) == reductions(tv.get_loop_domain()) == wanted
            assert tv.ndim == len(tv.shape()) == wanted.count("i")
    assert not hasattr(x, "get_allocation_domain") and not hasattr(x, "__add__")


@on_ranks()
def test_extents_follow_splits_merges_and_reorders(d):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1, -1])
        y = fd.ops.sum(x, [1])
        assert y.split(2, 4).outer_split(1, 2).inner_split(0, 3) is y  # [4, 3, r2, r3, 2, 4]
        assert y.merge(-1, 0).reorder({0: -1, 3: 0}).swizzle1d(0, X) is y
        assert reductions(y.get_loop_domain()) == "ririi"
        sizes = [axis.extent() for axis in y.get_loop_domain()] + y.shape() + [fd.ops.size(y, -1)]
        for size in sizes:
            fd.add_output(fd.ops.full([], size, DataType.Int))
        annotate(x, line(d), 0)
        x.axis(-1).parallelize(ParallelType.vectorize)
        x.set_memory_type(MemoryType.symmetric)
        for axis in (0, -1):
            with pytest.raises(RuntimeError, match="parallelized"):
                x.split(axis, 2)
    outputs = fd.execute([line(d).shard_tensor(randn(12, 5, 7), 0)])
    assert [int(size) for size in outputs] == [3, 3, 2, 2, 16, 12, 7, 7]


@on_ranks()
def test_an_unsplit_axis_stays_with_size_1(d):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, 3])
        y, total = fd.ops.relu(x), fd.ops.sum(x, [0])
        fd.add_output(y)
        fd.add_output(total)
        for tv in (x, total):
            tv.set_device_mesh(line(d))
            tv.axis(0).parallelize(X)
    whole = randn(d, 3)
    (y, total), collectives = profiled(fd, [line(d).shard_tensor(whole, 0)])
    assert y.shape == (1, 3) and sharded_axes(fd) == [0, -1]
    assert_close(total, whole.sum(0))
    assert collectives == ["allreduce"] * (d > 1)


@on_ranks(2)
@pytest.mark.parametrize("factor", [None, 3])
def test_a_parallel_axis_must_be_as_long_as_the_mesh(d, factor):
    with FusionDefinition() as fd:
        x = fd.define_tensor([6])
        fd.add_output(x)
        x.set_device_mesh(line(d))
        (x.outer_split(0, factor) if factor else x).axis(0).parallelize(X)
    with pytest.raises(RuntimeError, match="must be as long as"):
        fd.execute([randn(3)])


@on_ranks()
def test_a_parallel_reduction_axis_spreads_the_reduction(d):
    with FusionDefinition() as fd:
        x = fd.define_tensor([3, 7])
        y = fd.ops.max(x, 1)
        fd.add_output(y)
        annotate(y, line(d), 1)
    (y,), collectives = profiled(fd, [randn(3, 7)])
    assert_close(y, randn(3, 7).amax(1))
    assert collectives == ["allreduce"] * (d > 1)


@on_ranks()
@pytest.mark.parametrize("read_partials", [False, True])
def test_rfactor_of_a_linear_is_a_reduce_scatter(d, read_partials):
    with FusionDefinition() as fd:
        x, w, b = fd.define_tensor([-1, -1]), fd.define_tensor([6, -1]), fd.define_tensor([6])
        y = fd.ops.linear(x, w, b)
        fd.add_output(y)
        for tv in (x, w, y):
            tv.set_device_mesh(line(d))
            tv.outer_split(-1, d)
        partial = y.rfactor([-1])
        for tv, axis in ((x, -2), (w, -2), (partial, -2), (y, -1)):
            tv.axis(axis).parallelize(X)
        y.outer_split(0, d).axis(0).parallelize(X)
        partial.outer_split(0, 2).axis(0).parallelize(ParallelType.stream)
        if read_partials:
            fd.add_output(partial)
    assert (reductions(partial.get_logical_domain()), partial.ndim) == ("iiir", 3)
    assert (reductions(y.get_logical_domain()), reductions(y.get_loop_domain())) == ("iir", "iiir")
    x, w, b = randn(8, 12), randn(6, 12), randn(6)
    shards = [line(d).shard_tensor(t, 1) for t in (x, w)]
    outputs, collectives = profiled(fd, [*shards, b])
    assert_close(outputs[0], line(d).shard_tensor(x.double() @ w.double().T + b, 0))
    if read_partials:
        assert_close(outputs[1], (shards[0].double() @ shards[1].double().T)[..., None])
    else:
        assert (collectives, chunks(fd)) == (["reduce_scatter"] * (d > 1), [2] * (d > 1))


def test_rfactor_reduces_only_the_listed_positions():
    with FusionDefinition() as fd:
        y = fd.ops.max(fd.define_tensor([-1, 2, -1]), [0, 2])
        partial = y.split(0, 3).rfactor([0, 3])
        fd.add_output(partial)
        fd.add_output(y)
        with pytest.raises(RuntimeError, match="once"):
            y.rfactor([0])
    assert (
        reductions(partial.get_loop_domain()) == "riir" and reductions(y.get_loop_domain()) == "ri"
    )
    x = randn(7, 2, 5)
    partial, y = fd.execute([x])
    assert_close(partial, torch.stack([x[i::3].amax((0, 2)) for i in range(3)]))
    assert_close(y, x.amax((0, 2)))


@on_ranks()
def test_the_allocation_domain_orders_an_output(d):
    with FusionDefinition() as fd:
        x = fd.define_tensor([2, 4 * d, 3])
        plain, ordered = fd.ops.neg(x), fd.ops.neg(x)
        annotate(x, line(d), 1)
        for tv, moves in ((plain, {1: 0}), (ordered, {-1: 0, 0: -1})):
            fd.add_output(tv)
            annotate(tv, line(d), 1)
            tv.reorder(moves).merge(-2, -1).split(-1, 5)
            tv.set_allocation_domain(tv.get_loop_domain(), True)
    shard = line(d).shard_tensor(randn(2, 4 * d, 3), 1)
    plain, ordered = fd.execute([shard])
    assert plain.is_contiguous() and ordered.permute(2, 1, 0).is_contiguous()
    assert torch.equal(plain, -shard) and torch.equal(ordered, -shard)


@on_ranks()
@pytest.mark.parametrize(
    ("op", "axes", "wanted"),
    [
        ("linear", (0, 0, None), 1),  # the weight before the input
        ("linear", (0, None, 0), 1),  # the bias before the input
        ("linear", (0, 1, 0), -1),  # the weight before the bias
        ("linear", (0, None, None), 0),
        ("matmul", (0, 1), 1),
        ("matmul", (0, 0), -1),
        ("matmul", (0, None), 0),
        ("add", (0, 1), 0),
        ("add", (None, 1), 1),
    ],
)
def test_operand_priority(d, op, axes, wanted):
    wholes = [randn(8, 8), randn(8, 8, seed=1), randn(8)][: len(axes)]
    with FusionDefinition() as fd:
        inputs = [fd.from_pytorch(whole) for whole in wholes]
        fd.add_output(getattr(fd.ops, op)(*inputs))
        for tv, axis in zip(inputs, axes, strict=True):
            annotate(tv, line(d), axis)
    (result,) = fd.execute([part(x, line(d), axis) for x, axis in zip(wholes, axes, strict=True)])
    assert sharded_axes(fd) == [wanted]
    reference = torch.nn.functional.linear if op == "linear" else getattr(torch, op)
    assert_close(result, part(reference(*(x.double() for x in wholes)), line(d), wanted))


@on_ranks(4)
def test_the_most_parallelized_operand_comes_first(d):
    mesh = multidevice.DeviceMesh([[0, 1], [2, 3]])
    with FusionDefinition() as fd:
        a, b = fd.define_tensor([4, 6]), fd.define_tensor([4, 6])
        fd.add_output(fd.ops.sub(a, b))
        annotate(a, mesh, 0)
        annotate(b, mesh, 1)
        b.outer_split(0, 2).axis(0).parallelize(ParallelType.mesh_y)
    x, y = randn(4, 6), randn(4, 6, seed=1)
    (result,) = fd.execute([multidevice.shard_tensor(x, a), multidevice.shard_tensor(y, b)])
    assert_close(result, multidevice.shard_tensor(x - y, b))


@on_ranks()
def test_inference_runs_through_reshapes_but_not_along_a_join(d):
    with FusionDefinition() as fd:
        x = fd.define_tensor([3, 8 * d])
        heads = fd.ops.permute(fd.ops.reshape(x, [3, 2 * d, 4]), [1, 0, 2])
        for tv in (heads, fd.ops.cat([x, x], 0), fd.ops.cat([x, x], 1), fd.ops.pad(x, [1, 1])):
            fd.add_output(tv)
        annotate(x, line(d), 1)
    x = randn(3, 8 * d)
    outputs = fd.execute([line(d).shard_tensor(x, 1)])
    assert sharded_axes(fd) == [0, 1, -1, -1]
    wholes = [
        x.view(3, -1, 4).transpose(0, 1),
        x.repeat(2, 1),
        x.repeat(1, 2),
        torch.nn.functional.pad(x, [1, 1]),
    ]
    for got, whole, axis in zip(outputs, wholes, sharded_axes(fd), strict=True):
        assert_close(got, part(whole, line(d), axis))


@on_ranks()
def test_inference_runs_backward_from_any_consumer_but_not_into_inputs(d):
    with FusionDefinition() as fd:
        x, rows = fd.define_tensor([4 * d]), fd.define_tensor([2 * d, 4 * d])
        shared, total = fd.ops.neg(x), fd.ops.sum(rows, [0])
        sibling, last = fd.ops.exp(shared), fd.ops.add(shared, total)
        for tv in (x, shared, total, sibling, last):
            fd.add_output(tv)
        annotate(rows, line(d), 0)
        annotate(last, line(d), 0)
    x, rows = randn(4 * d), randn(2 * d, 4 * d)
    outputs, collectives = profiled(fd, [x, line(d).shard_tensor(rows, 0)])
    assert sharded_axes(fd) == [-1, 0, 0, -1, 0]
    assert collectives == ["reduce_scatter"] * (d > 1)
    wholes = [x, -x, rows.sum(0), (-x).exp(), rows.sum(0) - x]
    for got, whole, axis in zip(outputs, wholes, sharded_axes(fd), strict=True):
        assert_close(got, part(whole, line(d), axis))


@on_ranks()
def test_a_result_that_copied_a_mesh_is_replicated(d):
    with FusionDefinition() as fd:
        x = fd.define_tensor([4 * d])
        before = fd.ops.neg(x)
        annotate(x, line(d), 0)
        fd.add_output(before)
        fd.add_output(fd.ops.neg(x))
    outputs = fd.execute([line(d).shard_tensor(randn(4 * d), 0)])
    assert sharded_axes(fd) == [0, -1]
    assert_close(outputs[1], -randn(4 * d))


@on_ranks()
@pytest.mark.parametrize("ring", [False, True])
def test_a_stream_axis_pipelines_a_product_with_its_collective(d, ring):
    with FusionDefinition() as fd:
        x, w = fd.define_tensor([-1, -1]), fd.define_tensor([-1, -1])
        gathered = fd.ops.set(x)
        y = fd.ops.linear(gathered, w)
        fd.add_output(y)
        annotate(x, line(d), 0 if ring else 1)
        annotate(w, line(d), 0 if ring else 1)
        annotate(y, line(d), 1 if ring else None)
        y.outer_split(0, d if ring else 3)
        if ring:
            annotate(gathered, line(d))
            y.swizzle1d(0, X)
        y.axis(0).parallelize(ParallelType.stream)
    x, w = randn(24, 8), randn(12, 8)
    (y,), collectives = profiled(fd, [line(d).shard_tensor(t, 0 if ring else 1) for t in (x, w)])
    assert_close(y, part(x.double() @ w.double().T, line(d), 1 if ring else None))
    assert collectives == ["allgather" if ring else "allreduce"] * (d > 1)
    assert chunks(fd) == [d if ring else 3] * (d > 1)


@on_ranks()
def test_results_keep_the_cuts_of_axes_that_an_op_needs_whole(d):
    with FusionDefinition() as fd:
        x, ids = fd.define_tensor([-1, -1]), fd.define_tensor([-1], dtype=DataType.Int)
        q = fd.ops.broadcast(x, [True, True, False, False])
        attended = fd.ops.sdpfa_fwd(q, q, q, is_causal=fd.define_scalar(True))[0]
        results = [fd.ops.cumsum(x, 0), fd.ops.argsort(x, 0), attended]
        for tv in [*results, fd.ops.index_select(x, ids, 0), fd.ops.embedding_fwd(ids, x)]:
            fd.add_output(tv)
        for tv in (x, ids):
            annotate(tv, line(d), 0)
    x = randn(8, 4)
    ids = x[:, 0].argsort()
    outputs = fd.execute([line(d).shard_tensor(t, 0) for t in (x, ids)])
    assert sharded_axes(fd) == [0, 0, 2, 0, 0]
    q = x.double()[None, None]
    attended = torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True)
    wholes = [x.cumsum(0), x.argsort(0), attended, x[ids], x[ids]]
    for got, whole, axis in zip(outputs, wholes, sharded_axes(fd), strict=True):
        assert_close(got, part(whole, line(d), axis))


@on_ranks()
def test_a_leading_device_axis_through_a_grouped_linear_and_a_sum(d):
    with FusionDefinition() as fd:
        x, up, bias = (fd.define_tensor(shape, True) for shape in ([2, 3, 4], [d, 5, 4], [d, 5]))
        down = fd.define_tensor([d, 5, 4], True)
        hidden = fd.ops.linear(x, up, bias)
        partial = fd.ops.matmul(fd.ops.reshape(hidden, [d, 6, 5]), down)
        for tv in (hidden, partial, fd.ops.sum(partial, [0])):
            fd.add_output(tv)
        for tv in (up, bias, down):
            tv.set_device_mesh(line(d))
            tv.axis(0).parallelize(X)
    x, *weights = randn(2, 3, 4), randn(d, 5, 4), randn(d, 5), randn(d, 5, 4, seed=1)
    outputs, collectives = profiled(fd, [x, *(line(d).shard_tensor(w, 0) for w in weights)])
    assert (sharded_axes(fd), collectives) == ([0, 0, -1], ["allreduce"] * (d > 1))
    up, bias, down = (w.double() for w in weights)
    partial = (x.double().view(6, 4) @ up.mT + bias[:, None]) @ down
    assert outputs[0].shape == (1, 2, 3, 5)
    assert_close(outputs[1], line(d).shard_tensor(partial, 0))
    assert_close(outputs[2], partial.sum(0))


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("axis", range(3))
def test_a_merge_and_a_split_keep_the_sharded_axis(ranks, axis):
    def run():
        whole = randn(4, 6, 2)
        with FusionDefinition() as fd:
            x = fd.define_tensor([4, 6, 2])
            fd.add_output(fd.ops.reshape(fd.ops.neg(fd.ops.reshape(x, [48])), [4, 6, 2]))
            x.set_device_mesh(multidevice.DeviceMesh(range(ranks)))
            x.outer_split(axis, ranks).axis(axis).parallelize(ParallelType.mesh_x)
        part = multidevice.shard_tensor(whole, x)
        assert_close(fd.execute([part])[0], -part)
        assert fd.fec.get_output_shardings()[0].axis_sharded_on(ParallelType.mesh_x) == axis

    run_ranks(ranks, run)
