"""The five rules of finalized domains."""

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import ParallelType, Strided, ops
from fuser_dist.ir.domains import Domains, IterDomain, count_leading_parallel
from fuser_dist.testing import run_ranks
from tests.placing import place
from tests.support import assert_matches, host, kinds, mesh_of

DATA = np.random.default_rng(0).normal(size=(6, 8, 12)).astype(np.float32)


def planned(f, shape, mesh, spec, rank=0, backend="cpu"):
    array = fuser.ArraySpec(shape, np.float32, mesh, spec)
    return fuser.jit(f).plan(array, rank=rank, backend=backend)


def shown(domain):
    return " ".join(map(str, domain))


@pytest.mark.parametrize(
    ("shape", "spec", "loop", "allocation"),
    [
        ((6, 8), ("x", None), "iDIDx{3} iS{2} iS{8}", "iDIDx{3} iS{2} iS{8}"),
        ((8, 6), (None, "x"), "iDIDx{3} iS{8} iS{2}", "iS{8} iDIDx{3} iS{2}"),
        ((8, 3), (None, "x"), "iDIDx{3} iS{8}", "iS{8} iDIDx{3}"),
        ((12,), (Strided("x", 2),), "iDIDx{3} iS{2} iS{2}", "iS{2} iDIDx{3} iS{2}"),
        ((12,), (Strided("x", 4),), "iDIDx{3} iS{4}", "iS{4} iDIDx{3}"),
        ((6, 2), ("x", "y"), "iDIDy{2} iDIDx{3} iS{2}", "iDIDx{3} iS{2} iDIDy{2}"),
        (
            (5, 12),
            (None, ("x", "y")),
            "iDIDy{2} iDIDx{3} iS{5} iS{2}",
            "iS{5} iDIDx{3} iDIDy{2} iS{2}",
        ),
    ],
)
def test_device_axes_lead_the_loop_and_keep_their_place_in_memory(shape, spec, loop, allocation):
    (y,) = planned(ops.exp, shape, mesh_of(2, 3), spec).outputs
    assert [axis.extent for axis in y.logical_domain] == list(shape)
    assert (shown(y.loop_domain), shown(y.allocation_domain)) == (loop, allocation)


@pytest.mark.parametrize(
    ("extent", "splits", "types", "loop", "allocation"),
    [
        (8, [(1, 2)], {2: "DIDx"}, "iDIDx{2} iS{3} iS{4}", "iS{3} iS{4} iDIDx{2}"),
        (7, [(1, 2, False)], {1: "DIDx"}, "iDIDx{2} iS{3} iS{3}", "iS{3} iDIDx{2} iS{3}"),
        (
            12,
            [(1, 4), (1, 2, False)],
            {1: "DIDx"},
            "iDIDx{2} iS{3} iS{1} iS{4}",
            "iS{3} iDIDx{2} iS{1} iS{4}",
        ),
        (
            16,
            [(1, 4, False), (2, 2, False)],
            {1: "Stream", 2: "DIDx"},
            "iDIDx{2} iStream{4} iS{3} iS{2}",
            "iS{3} iStream{4} iDIDx{2} iS{2}",
        ),
    ],
)
def test_device_splits_by_hand_keep_their_place_too(extent, splits, types, loop, allocation):
    data = DATA.reshape(3, -1)[:, :extent]

    @fuser.jit
    def f(x):
        y = x + 1
        for split in splits:
            y.split(*split)
        for axis, name in types.items():
            y.axis(axis).parallelize(ParallelType(name))
        return y

    (y,) = planned(f, data.shape, mesh_of(2), None, rank=1).outputs
    assert (shown(y.loop_domain), shown(y.allocation_domain)) == (loop, allocation)
    run_ranks(2, lambda: assert_matches(f(fuser.shard(data, mesh_of(2))), data + 1, 0))


def test_vector_width_ignores_device_axes():
    plan = planned(ops.exp, (512, 256, 4), mesh_of(4), (None, None, "x"), backend="cuda")
    assert plan.outputs[0].allocation_domain[-1].parallel_type is ParallelType.DIDx
    assert [kernel.vector_width * 4 for kernel in plan.kernels] == [16]


@pytest.mark.parametrize("strides", ["dense", "transposed"])
@pytest.mark.parametrize(("summed", "scattered"), [(0, 0), (0, 1), (1, 0), (1, 1), (2, 1)])
def test_a_reduce_scatter_has_both_kinds_of_device_axis(summed, scattered, strides):
    def spec(ndim, axis):
        return tuple("x" if i == axis else None for i in range(ndim))

    f, wanted = (
        fuser.jit(lambda x: ops.reshard(ops.sum(x, summed), spec(2, scattered))),
        DATA.sum(summed),
    )

    def on_rank():
        x = place(DATA, mesh_of(2), spec(3, summed), strides)
        (out,) = f.plan(x).outputs
        assert kinds(f.plan(x)) == ["reduce_scatter"]
        assert {shown([axis]) for axis in out.loop_domain[:2]} == {"rDIDx{2}", "iDIDx{2}"}
        assert out.domains.sharded_axis(ParallelType.DIDx) == scattered
        assert out.shape == wanted.shape
        assert f(x).local.shape == np.split(wanted, 2, scattered)[0].shape
        assert_matches(f(x), wanted)

    run_ranks(2, on_rank)


def test_a_device_axis_needs_one_logical_origin():
    def f(x):
        y = ops.exp(x).merge(0, 1).split(0, 2, inner=False)
        y.axis(0).parallelize(ParallelType.DIDx)
        return y

    with pytest.raises(fuser.FuserError, match="no single logical axis"):
        planned(f, (4, 6), mesh_of(2), None)


def loop_of(*names):
    return [IterDomain(2, name[0] == "r", None, ParallelType(name[1:])) for name in names]


def test_schedulers_start_after_all_leading_parallel_axes():
    assert count_leading_parallel(loop_of("iDIDy", "iDIDx", "iStream", "iSerial")) == 3
    assert count_leading_parallel(loop_of("rDIDx", "iDIDx", "iSerial", "rSerial")) == 2
    assert count_leading_parallel(loop_of("rSerial", "iDIDx", "iSerial")) == 2
    assert count_leading_parallel(Domains.of(loop_of("iSerial")).loop) == 0
    with pytest.raises(fuser.FuserError, match="follows the serial"):
        count_leading_parallel(loop_of("iDIDx", "iSerial", "iDIDy"))


@pytest.mark.parametrize("axis", [0, 1, 2, (0, 2)], ids=str)
def test_a_reduction_on_a_two_dimensional_mesh(axis):
    f = fuser.jit(lambda x: ops.sum(x, axis))

    def on_rank():
        x = fuser.shard(DATA, mesh_of(2, 2), ("y", "x", None))
        assert count_leading_parallel(f.plan(x).outputs[0].loop_domain) == 2
        assert_matches(f(x), DATA.astype(np.float64).sum(axis))

    run_ranks(4, on_rank)


@pytest.mark.parametrize(
    ("schedule", "order", "strides"),
    [
        (lambda y: y.split(1, 4), None, (8, 1)),
        (lambda y: y.split(1, 4), [0, 1, 2], (8, 1)),
        (lambda y: y.split(1, 4, inner=False), None, (8, 1)),
        (lambda y: y.split(1, 4).split(2, 3), None, (12, 1)),
        (lambda y: y.split(1, 4).split(1, 3), None, (12, 1)),
        (lambda y: y.split(1, 4), [1, 2, 0], (1, 3)),
        (lambda y: y.split(1, 4).split(0, 2), [2, 3, 0, 1], (1, 4)),
        (lambda y: y.split(1, 4), [0, 2, 1], (8, 1)),
        (lambda y: y.split(1, 4).reorder({0: 2}), None, (8, 1)),
    ],
)
def test_a_split_that_does_not_divide_pads_only_the_allocation(schedule, order, strides):
    @fuser.jit
    def f(x):
        y = schedule(x + 1)
        return y.set_allocation_domain([y.axis(i) for i in order]) if order else y

    x = DATA[0, :3, :5]
    y = f(fuser.shard(x, mesh_of(1)))
    assert y.shape == y.local.shape == (3, 5)
    assert tuple(step // 4 for step in y.local.strides) == strides
    assert_matches(y, x + 1, 0)
    assert_matches(f(y), x + 1 + 1, 0)
    assert_matches(fuser.jit(ops.sum)(y), (x + 1).sum(dtype=np.float64))


def test_padding_applies_to_what_a_rank_owns():
    def f(x):
        y = (x + 1).split(1, 2, inner=False).split(2, 4)
        y.axis(1).parallelize(ParallelType.DIDx)
        return y

    def on_rank():
        y = fuser.jit(f)(fuser.shard(DATA[0, :3, :9], mesh_of(2)))
        assert_matches(y, DATA[0, :3, :9] + 1, 0)
        return host(y.local).shape, y.local.strides[0] // 4

    assert run_ranks(2, on_rank) == [((3, 5), 8), ((3, 4), 4)]
