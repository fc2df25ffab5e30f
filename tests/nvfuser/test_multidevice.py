"""The communicator, meshes and `shard_tensor`."""

import pytest
import torch

import fuser_dist as fuser
from fuser_dist.nvfuser import FusionDefinition, ParallelType, multidevice
from tests.nvfuser.programs import DEVICE, X, Y, assert_close, line, on_ranks, randn, sharded_axes


@on_ranks()
def test_the_communicator_is_the_world(d):
    communicator = multidevice.Communicator.instance()
    assert communicator.size() == communicator.local_size() == d
    assert communicator.rank() == communicator.local_rank() == fuser.world().rank
    communicator.barrier()


@on_ranks()
def test_a_mesh_deals_out_chunks_by_position(d):
    rank, x = fuser.world().rank, randn(3, 4 * d).T
    backwards = multidevice.DeviceMesh(torch.arange(d).flip(0).view(-1, min(d, 2)))
    assert (backwards.size, backwards.shape) == (d, (max(d // 2, 1), min(d, 2)))
    shard = backwards.shard_tensor(x, -2)
    assert torch.equal(shard, x.chunk(d)[d - 1 - rank])
    assert shard.is_contiguous() and shard.device.type == DEVICE
    subset = multidevice.DeviceMesh([d - 1, 0][:d])
    assert torch.equal(subset.shard_tensor(x, 0), x.chunk(subset.size)[int(rank == 0 and d > 1)])
    with pytest.raises(RuntimeError, match="distinct"):
        multidevice.DeviceMesh([0, 0])


@on_ranks()
def test_inner_shards_are_dealt_out_and_executed(d):
    with FusionDefinition() as fd:
        x = fd.define_tensor([2, -1])
        fd.add_output(fd.ops.cumsum(x, 1))
        fd.add_output(fd.ops.neg(x))
        with pytest.raises(RuntimeError, match="no mesh"):
            multidevice.shard_tensor(randn(2, 2), x)
        x.set_device_mesh(line(d))
        x.outer_split(1, 3).outer_split(2, d).reorder({2: 0}).axis(0).parallelize(X)
    whole = randn(2, 6 * d)
    shard = multidevice.shard_tensor(whole, x)
    assert torch.equal(shard, whole.view(2, 3, d, 2)[:, :, fuser.world().rank].flatten(1))
    sums, negated = fd.execute([shard])
    assert_close(sums, multidevice.shard_tensor(whole.cumsum(1), x))
    assert_close(negated, -shard)


@on_ranks()
def test_mesh_x_is_the_last_dimension(d):
    rows, columns = max(d // 2, 1), min(d, 2)
    mesh = multidevice.DeviceMesh(torch.arange(d).view(rows, columns))
    row, column = divmod(fuser.world().rank, columns)
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        nested, total = fd.ops.set(x), fd.ops.sum(x, [1])
        for tv in (nested, total):
            fd.add_output(tv)
        for tv in (x, nested):
            tv.set_device_mesh(mesh)
        x.outer_split(1, columns).axis(1).parallelize(X)
        x.outer_split(0, rows).axis(0).parallelize(Y)
        nested.outer_split(0, columns).axis(0).parallelize(X)
        nested.outer_split(1, rows).axis(1).parallelize(Y)
    whole = randn(8, 6)
    shard = multidevice.shard_tensor(whole, x)
    assert torch.equal(shard, whole.chunk(rows)[row].chunk(columns, 1)[column])
    outputs = fd.execute([shard])
    assert torch.equal(outputs[0], whole.chunk(columns)[column].chunk(rows)[row])
    assert torch.equal(outputs[0], multidevice.shard_tensor(whole, nested))
    assert_close(outputs[1], whole.sum(1).chunk(rows)[row])
    assert (sharded_axes(fd, X), sharded_axes(fd, Y)) == ([0, -1], [0, 0])


@on_ranks()
def test_mesh_z_is_the_third_last_dimension(d):
    mesh = multidevice.DeviceMesh(torch.arange(d).view(d, 1, 1))
    with FusionDefinition() as fd:
        x = fd.define_tensor([3, -1])
        fd.add_output(fd.ops.permute(x, [1, 0]))
        x.set_device_mesh(mesh)
        x.outer_split(1, d).axis(1).parallelize(ParallelType.mesh_z)
    (turned,) = fd.execute([multidevice.shard_tensor(randn(3, 8), x)])
    assert torch.equal(turned, randn(3, 8).T.chunk(d)[fuser.world().rank])
    assert (sharded_axes(fd, ParallelType.mesh_z), sharded_axes(fd, X)) == ([0], [-1])
