"""Convolutions and their gradients against PyTorch in float64, on random shardings."""

import random

import numpy as np
import pytest
import torch

import fuser_dist as fuser
from fuser_dist import ops
from fuser_dist.testing import run_ranks
from tests.support import BF16, assert_close, assert_matches, kinds, mesh_of


def random_case(rng, transposed):
    count, groups = rng.choice([1, 2, 2, 3]), rng.choice([1, 1, 2, 3])
    ins, outs = rng.randint(1, 3), rng.randint(1, 3)
    kernel, stride, dilation, padding = (
        [rng.randint(low, high) for _ in range(count)]
        for low, high in ((1, 3), (1, 3), (1, 2), (0, 1))
    )
    if rng.random() < 0.25:
        stride, dilation = kernel, [1] * count
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    if transposed:
        options["output_padding"] = [rng.randrange(n) for n in stride]
    x = (rng.randint(1, 3), groups * ins, *(rng.randint(5, 7) for _ in range(count)))
    weight = (groups * ins, outs, *kernel) if transposed else (groups * outs, ins, *kernel)
    return [x, weight, (groups * outs,)], options


def random_spec(rng, ndim):
    spec = [[] for _ in range(ndim + 1)]
    for axis in "yx":
        rng.choice(spec).append(axis)
    return tuple(tuple(cuts) or None for cuts in spec[:ndim])


@pytest.mark.parametrize("name", ["conv", "conv_transpose"])
@pytest.mark.parametrize("seed", range(16))
def test_values_and_gradients(name, seed):
    rng = random.Random(seed)
    shapes, options = random_case(rng, name != "conv")
    arrays = [np.random.default_rng(seed).normal(size=shape) for shape in shapes]
    specs = [random_spec(rng, len(shape)) for shape in shapes]
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    wanted = getattr(torch.nn.functional, f"{name}{len(shapes[0]) - 2}d")(*tensors, **options)
    wanted.sin().sum().backward()

    def loss(*operands):
        y = getattr(ops, name)(*operands, **options)
        return ops.sum(ops.sin(y)), y

    def on_rank():
        given = [fuser.shard(a, mesh_of(2, 2), s) for a, s in zip(arrays, specs, strict=True)]
        grads, y = fuser.grad(loss, (0, 1, 2), has_aux=True)(*given)
        assert_matches(y, wanted.detach())
        for grad, tensor in zip(grads, tensors, strict=True):
            assert_matches(grad, tensor.grad)

    run_ranks(4, on_rank)


@pytest.mark.parametrize("groups", [1, 8])
def test_half_precision_and_uneven_padding(groups):
    rng = np.random.default_rng(0)
    x, w, b = (rng.normal(size=s).astype(BF16) for s in ((2, 8, 9), (16, 8 // groups, 4), (16,)))
    got = fuser.jit(lambda *a: ops.conv(*a, padding=[(3, 0)], groups=groups))(x, w, b).gather()
    x, w, b = (torch.tensor(a.astype(np.float64)) for a in (x, w, b))
    assert got.dtype == BF16
    assert_close(got, torch.conv1d(torch.nn.functional.pad(x, (3, 0)), w, b, groups=groups))


@pytest.mark.parametrize(
    ("x_spec", "weight_spec", "stride", "wanted"),
    [
        (("x", None, None, None), None, 1, []),
        (None, ("x", None, None, None), 1, []),
        ((None, "x", None, None), (None, "x", None, None), 1, ["allreduce"]),
        ((None, None, "x", None), None, 1, ["allgather"]),
        ((None, None, "x", None), None, 2, []),
    ],
)
def test_what_travels(x_spec, weight_spec, stride, wanted):
    x = fuser.ArraySpec((4, 8, 16, 16), np.float32, mesh_of(4), x_spec)
    weight = fuser.ArraySpec((8, 8, 2, 2), np.float32, mesh_of(4), weight_spec)
    assert kinds(fuser.jit(lambda x, w: ops.conv(x, w, stride=stride)).plan(x, weight)) == wanted


@pytest.mark.parametrize(
    ("weight", "options", "message"),
    [
        ((4, 3, 3), {}, "needs 3 channels"),
        ((4, 2, 9), {}, "reaches past"),
        ((3, 1, 3), {"groups": 2}, "do not divide"),
        ((4, 2, 3), {"stride": 0}, "stride must be"),
        ((4, 2, 3), {"padding": "same"}, "padding must be an integer"),
        ((4, 2, 3, 3), {}, "spatial"),
    ],
)
def test_bad_arguments(weight, options, message):
    with pytest.raises(fuser.ShapeError, match=message):
        fuser.jit(lambda x, w: ops.conv(x, w, **options))(np.ones((1, 2, 5)), np.ones(weight))
