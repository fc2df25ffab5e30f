"""`repr(fd)`, the cache that rests on it, and a few corners of the interface."""

import math

import numpy as np
import pytest
import torch

import fuser_dist as fuser
from fuser_dist.nvfuser import DataType, FusionDefinition, LruFusionCache, ParallelType
from fuser_dist.nvfuser.executor import executor_of
from tests.nvfuser.programs import annotate, assert_close, execute, line, on_ranks, randn, rebuilt


@on_ranks(2)
def test_the_source_makes_the_definition_and_its_schedule_again(d):
    x = randn(4, 6)
    with FusionDefinition() as fd:
        a, scale = fd.from_pytorch(x), fd.define_scalar(dtype=DataType.Double)
        shape = [a.size(1), np.int64(-1)]
        b = fd.ops.reshape(fd.ops.clamp(fd.ops.mul(a, scale), -math.inf, None), new_shape=shape)
        shape.clear()
        total = fd.ops.sum(b, range(1), dtype=DataType.Double)
        for output in (*fd.ops.var_mean(b, [1]), total, fd.fusion.vals()[-3]):
            fd.add_output(output)
        annotate(a, line(d), 0)
        order = b.get_loop_domain()[::-1]
        b.set_allocation_domain(order, True)
        total.inner_split(0, 2).rfactor([1]).axis(0).parallelize(ParallelType.serial)
    source, inputs = repr(fd), [line(d).shard_tensor(x, 0), 2.0]
    assert source.startswith("def nvfuser_fusion(fd: FusionDefinition) -> None:\n")
    for got, wanted in zip(rebuilt(fd).execute(inputs), fd.execute(inputs), strict=True):
        assert torch.equal(got, wanted)
    assert str(total) and repr(fd) == repr(rebuilt(fd)) == source
    assert repr(rebuilt(FusionDefinition())).endswith("pass\n")


def test_equal_definitions_share_their_plans():
    @LruFusionCache(max_fusions=2)
    def define(factor):
        with FusionDefinition() as fd:
            fd.add_output(fd.ops.mul(fd.define_tensor([-1]), factor))
        return fd

    x, (first, second, other) = randn(3), map(define, (2, 2, 2.0))
    assert executor_of(first.fusion) is executor_of(second.fusion) is not executor_of(other.fusion)
    assert define.num_fusions() == 2 and "1 of 3 lookups" in define.stats()
    first.add_output(first.fusion.inputs()[0])
    assert [len(fd.execute([x])) for fd in (first, second, define(2))] == [2, 1, 1]
    assert_close(define(3).execute([x])[0], 3 * x)
    assert define.num_fusions() == 2


@on_ranks(1, 2)
def test_select_a_scalars_order_and_sizes_from_floats(d):
    def f(fd, x):
        half = fd.ops.mul(x.size(1), fd.define_scalar(0.5))
        picked = [fd.ops.select(x, -1, 1), fd.ops.select(x, fd.define_scalar(3), 0)]
        return *picked, fd.ops.argsort(fd.ops.sum(x), 0), fd.ops.reshape(x, [half, -1])

    x = randn(4, 6)
    wanted = x[:, -1], x[3], x.sum().argsort(), x.reshape(3, 8)
    for got, own in zip(execute(f, x, d=d), wanted, strict=True):
        assert_close(got, own)


def test_select_at_a_position_that_is_an_input():
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.select(fd.define_tensor([-1, 2]), fd.define_scalar(DataType.Int), 0))
    x = randn(3, 2)
    assert_close(fd.execute([x, 2])[0], x[2])
    with pytest.raises(fuser.ShapeError, match="index 3 is out of range"):
        fd.execute([x, 3])


@on_ranks(1, 2)
def test_an_overwritten_input_is_returned_with_its_new_values(d):
    with FusionDefinition() as fd:
        x = fd.define_tensor([4], dtype=DataType.Half)
        fd.add_output(x)
        fd.add_output(fd.ops.add(x, 1), x)
        fd.add_output(fd.ops.neg(x))
        annotate(x, line(d), 0)
    given = line(d).shard_tensor(randn(4, dtype=torch.half), 0)
    old = given.clone()
    returned, negated = fd.validate([given])
    assert torch.equal(returned, old + 1) and torch.equal(given, old + 1)
    assert_close(negated, -old)
