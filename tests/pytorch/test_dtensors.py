"""DTensors in and out, on real ranks."""

import itertools

import pytest
import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import fuser_dist as fuser
from fuser_dist import nvfuser, ops
from fuser_dist.torch import from_dtensor, function, to_dtensor
from tests.nvfuser.programs import DEVICE, annotate, assert_close, line
from tests.pytorch.groups import grid, randn, spread, torch_mesh

pytestmark = pytest.mark.mpi
PLAIN = [Shard(0), Shard(1), Replicate()]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_both_ways_share_memory(dtype):
    mesh = torch_mesh(fuser.world().size, device=DEVICE)
    t = spread(randn(12, 3, dtype=dtype), mesh, Shard(0)).requires_grad_()
    array = from_dtensor(t)
    back = to_dtensor(array, mesh)
    assert back.to_local().data_ptr() == t.to_local().data_ptr()
    assert (back.placements, back.shape, back.stride(), back.dtype) == (
        t.placements,
        t.shape,
        t.stride(),
        dtype,
    )
    back.to_local().fill_(2)
    assert (array.gather() == 2).all()


@pytest.mark.parametrize("rows", [1, 5, 8, 10])
def test_uneven_nested_and_strided_placements(rows):
    mesh, whole = grid(), randn(rows, 3)
    strided = [(_StridedShard(0, split_factor=2), other) for other in PLAIN]
    for placements in [
        *itertools.product(PLAIN, PLAIN),
        *strided,
        (Shard(1), _StridedShard(0, split_factor=3)),
    ]:
        t = spread(whole, mesh, *placements)
        try:
            array = from_dtensor(t)
        except fuser.ShardingError as error:
            assert "no spec says how PyTorch 2.9" in str(error)
            continue
        assert (array.gather() == whole.numpy()).all(), placements
        back = to_dtensor(array, mesh)
        assert torch.equal(back.to_local(), spread(whole, mesh, *back.placements).to_local())
        assert torch.equal(back.to_local(), t.to_local())


def test_a_mesh_in_another_order_and_a_part_of_the_ranks():
    size, whole = fuser.world().size, randn(7)
    for mesh in (torch_mesh(size, backwards=True), torch_mesh(max(size - 1, 1))):
        t = spread(whole, mesh, Shard(0))
        doubled = fuser.jit(lambda x: 2 * x)(from_dtensor(t))
        assert (doubled.gather() == 2 * whole.numpy()).all()
        assert torch.equal(to_dtensor(doubled, mesh).to_local(), 2 * t.to_local())


def test_each_slice_of_a_mesh_keeps_its_own_data():
    mesh = grid()
    whole = randn(5, seed=mesh.get_local_rank("dp"))
    total = function(lambda x: ops.sum(x))(spread(whole, mesh["tp"], Shard(0)))
    assert total.device_mesh == mesh["tp"]
    assert_close(total.to_local(), whole.sum())


def test_what_placements_cannot_say_is_refused_or_resharded():
    size = fuser.world().size
    mesh, whole = torch_mesh(size), randn(2 * size + 1, 4)
    with pytest.raises(fuser.ShardingError, match="redistribute Partial"):
        from_dtensor(DTensor.from_local(whole, mesh, [Partial()]))
    if size == 1:
        return
    t, flatten = spread(whole, mesh, Shard(0)), fuser.jit(lambda x: x.reshape(-1))
    with pytest.raises(fuser.ShardingError, match="reshard it"):
        to_dtensor(flatten(from_dtensor(t)), mesh)  # whole rows, where DTensor would cut one
    with pytest.raises(fuser.ShardingError, match="lies on"):
        to_dtensor(from_dtensor(t), torch_mesh(size, backwards=True))
    assert torch.equal(function(flatten)(t).full_tensor(), whole.flatten())


def test_partial_arguments_and_cotangents_are_summed():
    size, mesh = fuser.world().size, torch_mesh(fuser.world().size)
    parts, weights = randn(size, 6), randn(size, 6, seed=1)
    mine = parts[fuser.world().rank].clone().requires_grad_()
    y = function(ops.tanh)(DTensor.from_local(mine, mesh, [Partial()]))
    y.backward(DTensor.from_local(weights[fuser.world().rank], mesh, [Partial()]))
    assert_close(y.full_tensor(), parts.sum(0).tanh())
    assert_close(mine.grad, weights.sum(0) * (1 - parts.sum(0).tanh() ** 2))


@fuser.jit
def mlp(x, weights, scale):
    return ops.linear(ops.gelu(ops.linear(x, weights["up"])), weights["down"]) * scale


def test_pytorch_trains_a_jitted_layer():
    mesh, x, target = grid(), randn(7, 5), randn(7, 5, seed=1)
    wholes = {"up": randn(9, 5, seed=2), "down": randn(5, 9, seed=3), "scale": randn(5, seed=4)}
    placements = {
        "up": (Replicate(), Shard(0)),
        "down": (Shard(0), Shard(1)),
        "scale": (Replicate(), Replicate()),
    }
    ours = {
        name: torch.nn.Parameter(spread(w, mesh, *placements[name])) for name, w in wholes.items()
    }
    theirs = {name: torch.nn.Parameter(w) for name, w in wholes.items()}
    optimizers = [torch.optim.AdamW(p.values(), lr=0.05) for p in (ours, theirs)]
    layer, rows = function(mlp), spread(x, mesh, Shard(0), Replicate())

    for _ in range(4):
        y = layer(rows * ours["scale"], {"up": ours["up"], "down": ours["down"]}, scale=0.5)
        loss = (y.full_tensor() - target).square().mean()
        hidden = torch.nn.functional.gelu((x * theirs["scale"]) @ theirs["up"].T)
        wanted = (hidden @ theirs["down"].T * 0.5 - target).square().mean()
        assert_close(loss, wanted)
        for own, optimizer in zip((loss, wanted), optimizers, strict=True):
            optimizer.zero_grad()
            own.backward()
            optimizer.step()
        assert all(ours[name].grad.placements == placements[name] for name in ("up", "down"))
    for name in wholes:
        assert_close(ours[name].full_tensor(), theirs[name], 1e-8)


def test_a_plain_tensor_beside_dtensors_gets_its_whole_gradient():
    x, bias = randn(7, 3), randn(7, 1, seed=1).requires_grad_()
    y = function(lambda x, b: x * b)(spread(x, torch_mesh(fuser.world().size), Shard(0)), bias)
    y.full_tensor().sum().backward()
    assert_close(bias.grad, x.sum(1, keepdim=True))


@pytest.mark.parametrize("through", [lambda t: t, lambda t: t.to_local()], ids=["dtensor", "local"])
def test_a_change_in_place_before_backward_is_an_error(through):
    w = spread(randn(8), torch_mesh(fuser.world().size), Shard(0)).requires_grad_()
    loss = function(lambda w: ops.sum(w * w))(w)
    with torch.no_grad():
        through(w).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_nvfuser_executes_with_dtensors():
    size = fuser.world().size
    mesh, x, w = torch_mesh(size, device=DEVICE), randn(3, 4), randn(2 * size + 1, 4, seed=1)
    with nvfuser.FusionDefinition() as fd:
        inputs = [fd.define_tensor([-1, -1], dtype=nvfuser.DataType.Double) for _ in range(2)]
        y = fd.ops.linear(*inputs)
        first = fd.ops.set(y)
        for output in (y, fd.ops.sum(y, [1]), fd.ops.reshape(y, [-1]), first):
            fd.add_output(output)
        annotate(inputs[0], line(size))
        annotate(inputs[1], line(size), 0)
        annotate(first, line(1))
    outputs = nvfuser.execute_with_dtensors(
        fd, [spread(x, mesh, Replicate()), spread(w, mesh, Shard(0))]
    )
    assert [t.placements for t in outputs] == [
        (Shard(1),),
        (Replicate(),),
        (Shard(0),),
        (Replicate(),),
    ]
    assert [t.device_mesh.shape for t in outputs] == [(size,)] * 3 + [(1,)]
    assert {t.device_mesh.mesh_dim_names for t in outputs} == {("tp",)}
    y = x @ w.T
    for got, wanted in zip(outputs, [y, y.sum(1), y.flatten(), y], strict=True):
        assert_close(torch.from_numpy(from_dtensor(got).gather()), wanted)
