"""Hand schedules reach the kernel. FUSER_DIST_HAND_SCHEDULES sets how many are drawn."""

import math
import os
import random

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import ParallelType as P
from fuser_dist import ops
from tests.codegen.kernel_checks import check, normal, schedulers, softmax
from tests.support import BF16, assert_close, mesh_of

pytestmark = pytest.mark.filterwarnings("error:the hand schedule")
MOST = {P.BIDx: 40, P.BIDy: 6, P.TIDx: 128, P.TIDy: 8, P.Group: 8}


def place(y, *kinds):
    for i, kind in enumerate(kinds):
        y.axis(i).parallelize(kind)
    return y


def draw_schedule(y, rng, vectorized):
    """Random splits, merges, order and types. `vectorized` is the axis to take vectors from."""
    if vectorized is not None:
        y.split(vectorized, rng.choice([2, 4]))
        y.axis(vectorized + 1).parallelize(P.Vectorize)
    for _ in range(rng.randint(1, 5)):
        free = [i for i, axis in enumerate(y.loop_domain) if axis.parallel_type is P.Serial]
        a, b = rng.choice(free), rng.choice(free)
        if a != b and y.axis(a).is_reduction == y.axis(b).is_reduction and rng.random() < 0.5:
            y.merge(a, b)
        else:
            y.split(a, rng.choice([1, 2, 3, 5, 8, 32]), inner=rng.random() < 0.7)
    y.reorder(rng.sample(range(len(y.loop_domain)), len(y.loop_domain)))
    used = dict.fromkeys(MOST, 1)
    for axis in y.loop_domain:
        kinds = [kind for kind, most in MOST.items() if used[kind] * axis.extent <= most]
        if axis.parallel_type is P.Serial and kinds and rng.random() < 0.85:
            axis.parallelize(kind := rng.choice(kinds))
            used[kind] *= axis.extent
    if all(axis.parallel_type is P.Serial for axis in y.loop_domain):
        y.split(0, 2).axis(1).parallelize(P.Group)  # or it would be no schedule of a kernel
    return used


@pytest.mark.parametrize("seed", range(int(os.environ.get("FUSER_DIST_HAND_SCHEDULES", 30))))
def test_random_hand_schedules_match_numpy(seed):
    rng, launched = random.Random(seed), {}
    shape = (*(rng.randint(2, 13) for _ in range(rng.randint(0, 2))), rng.choice([4, 12, 40, 52]))
    axes = tuple(i for i in range(len(shape)) if rng.random() < 0.5) if seed % 2 else ()
    vectorized = len(shape) - 1 if rng.random() < 0.5 else None

    def oracle(x, bias):
        return np.sum(np.tanh(x) + bias, axes)

    def f(x, bias):
        y = ops.sum(ops.tanh(x) + bias, axes) if axes else ops.tanh(x) + bias
        launched.update(draw_schedule(y, random.Random(seed), vectorized))
        return y * 2 if seed % 3 == 0 else y

    scale = 2 if seed % 3 == 0 else 1
    kernels = check(f, lambda *a: oracle(*a) * scale, normal(*shape), normal(shape[-1]) + 3)
    launch = kernels[0].launch
    assert launch.grid == (launched[P.BIDx], launched[P.BIDy])
    assert launch.block == (launched[P.TIDx], launched[P.TIDy])
    assert (launch.vector_width > 1) == (vectorized is not None)


def test_a_flat_schedule_with_a_tail():
    def f(x):
        y = ops.exp(x).merge(0, 1).split(0, 4).split(0, 96).split(0, 2)
        return place(y, P.BIDx, P.Group, P.TIDx, P.Vectorize)

    (kernel,) = check(f, np.exp, normal(51, 67, dtype=BF16))
    assert (kernel.launch.grid, kernel.launch.block, kernel.vector_width) == ((5, 1), (96, 1), 4)
    assert str(kernel.launch.loop_domain) == "[iBIDx{5}, iGroup{2}, iTIDx{96}, iVectorize{4}]"


@pytest.mark.parametrize("reduce", ["sum", "max", "mean"])
def test_a_block_for_each_row_of_a_reduction(reduce):
    def f(x):
        y = getattr(ops, reduce)(x * x, 1).split(1, 4).split(1, 64)
        return place(y, P.BIDx, P.Serial, P.TIDx, P.Vectorize)

    (kernel,) = check(f, lambda x: getattr(np, reduce)(x * x, 1), normal(7, 1000))
    assert (kernel.launch.grid, kernel.launch.block, kernel.vector_width) == ((7, 1), (64, 1), 4)


def test_a_result_after_a_reduction_gets_a_kernel_of_its_own():
    def f(x):
        return place(ops.softmax(x), P.BIDx, P.TIDx)

    assert check(f, softmax, normal(9, 100))[-1].launch.block == (100, 1)


def test_kernel_pieces_follow_device_pieces_on_uneven_shards():
    mesh, x = mesh_of(3), normal(100, 8)

    def f(x):
        y = ops.exp(x).set_device_mesh(mesh).split(0, 3, inner=False).split(1, 5)
        return place(y, P.DIDx, P.BIDx, P.TIDy, P.TIDx)

    def on_rank():
        step = fuser.jit(f)
        assert_close(step(x).gather(), np.exp(x))
        return step.plan(x, backend="cuda").kernels[-1].launch

    for launch in fuser.testing.run_ranks(3, on_rank):
        assert (launch.grid, launch.block) == ((7, 1), (8, 5))


def wide_block(x):
    return place(ops.exp(x).merge(0, 1), P.TIDx)


def vectors_down_columns(x):
    return place(ops.exp(x).split(0, 4), P.BIDx, P.Vectorize, P.TIDx)


def vectors_across_an_end(x):
    return place(ops.exp(x).split(1, 8), P.BIDx, P.TIDx, P.Vectorize)


def three_lanes(x):
    return place(ops.exp(x).split(1, 3), P.BIDx, P.TIDx, P.Vectorize)


def long_unrolling(x):
    return place(ops.exp(x).merge(0, 1), P.Group)


def on_a_product(x):
    return place(ops.exp(x) @ np.eye(36, dtype=np.float32), P.BIDx, P.TIDx)


@pytest.mark.parametrize(
    ("f", "reason"),
    [
        (wide_block, "at most 1024 threads"),
        (vectors_down_columns, "not contiguous"),
        (vectors_across_an_end, "vectors of 8"),
        (three_lanes, "must be one of"),
        (long_unrolling, "Group axes"),
        (on_a_product, "pointwise op or a reduction"),
    ],
)
def test_what_cannot_be_honoured_warns_and_still_runs(f, reason):
    with pytest.warns(UserWarning, match=f"hand schedule is ignored.*{reason}.*test_by_hand"):
        check(f, np.exp, normal(40, 36))


def test_an_intermediate_lies_as_its_allocation_domain_says():
    def f(x):
        y = ops.exp(x).split(0, 8)
        y.set_allocation_domain([y.axis(2), y.axis(0), y.axis(1)])
        return ops.sum(y, 0)

    kernels = check(f, lambda x: np.exp(x).sum(0), normal(30, 20))
    assert schedulers(kernels) == ["transpose", "reduction"]
    assert kernels[1].reads[0].layout.strides == (1, 8 * math.ceil(30 / 8))
    assert kernels[1].vector_width == 2
