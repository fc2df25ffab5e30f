"""Inputs, outputs, execution, validation and the profiler."""

import subprocess
import sys

import pytest
import torch

import fuser_dist as fuser
from fuser_dist import nvfuser
from fuser_dist.nvfuser import DataType, FusionDefinition, multidevice
from tests.nvfuser.programs import (
    DEVICE,
    X,
    annotate,
    assert_close,
    line,
    on_ranks,
    profiled,
    randn,
    sharded_axes,
)


def test_the_package_itself_needs_no_pytorch():
    code = "import sys, fuser_dist; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@on_ranks()
def test_dynamic_sizes_change_from_call_to_call_and_may_be_uneven(d):
    with FusionDefinition() as fd:
        fd.x = fd.define_tensor([-1, -1], contiguity=True)
        total = fd.ops.sum(fd.x, [0])
        fd.add_output(fd.ops.div(total, fd.x.size(0)))
        fd.add_output(fd.ops.relu(fd.x))
        annotate(fd.x, line(d), 0)
    for shape in [(2 * d, 3), (4 * d, 5), (5, 2), (1, 2), (2 * d, 3)]:
        x = randn(*shape)
        mean, relu = fd.execute([line(d).shard_tensor(x, 0)])
        assert_close(mean, x.double().mean(0))
        assert_close(relu, line(d).shard_tensor(x.relu(), 0))
        assert sharded_axes(fd) == [-1, 0]
        assert fd.fec.get_output_shardings()[1].mesh == line(d)


@on_ranks()
def test_scalars_and_vectors_are_inputs_in_order(d):
    with FusionDefinition() as fd:
        scale = fd.define_scalar()
        x = fd.define_tensor([-1])
        shape = fd.define_vector(2)
        shift, flag = fd.define_scalar(None, DataType.Int), fd.define_scalar(dtype=DataType.Bool)
        factor = fd.define_tensor([], is_cpu=True)
        y = fd.ops.add(fd.ops.mul(fd.ops.reshape(x, shape), fd.ops.sqrt(scale)), shift)
        fd.add_output(fd.ops.where(flag, fd.ops.mul(y, factor), fd.define_scalar(-1)))
        annotate(x, line(d), 0)
    assert fd.fusion.inputs() == [scale, x, *shape, shift, flag, factor]
    assert {x, y, factor} <= {val for val in fd.fusion.vals() if val.is_tensor()}
    assert not scale.is_tensor() and scale in fd.fusion.vals()

    whole = randn(24)
    for scale, shape, shift, flag in [
        (4.0, [4, 6], 1, True),
        (9, (8, 3), -2, True),
        (1.0, [4, 6], 0, False),
    ]:
        inputs = [scale, line(d).shard_tensor(whole, 0), shape, shift, flag, torch.tensor(0.5)]
        wanted = (whole.view(shape) * scale**0.5 + shift) * 0.5 if flag else -torch.ones(shape)
        assert_close(fd.execute(inputs)[0], line(d).shard_tensor(wanted, 0))


def test_a_new_scalar_compiles_nothing():
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.mul(fd.define_tensor([3]), fd.define_scalar()))
    for scale in (2.0, 3.0):
        with nvfuser.PythonProfiler() as profiler:
            assert_close(fd.execute([randn(3), scale])[0], randn(3) * scale)
        assert (profiler.profile.compile_time_ms > 0) == (scale == 2.0)


@on_ranks()
def test_layouts_of_inputs(d):
    transposed, repeated = randn(6, 4).T, randn(4, 1).expand(4, 9)
    with FusionDefinition() as fd:
        a = fd.define_tensor([4, 6], [True, True], stride_order=[0, 1])
        # In memory order, so None is axis 1. It takes the other operand's size.
        b = fd.define_tensor([4, -1], [None, True], DataType.Float, False, [0, 1])
        c = fd.define_tensor(sizes=[4, 9], strides=[1, 0])
        e = fd.define_tensor([4, 6], [1, 4], DataType.Float, True)
        fd.add_output(fd.ops.add(fd.ops.add(a, b), fd.ops.mul(c, e)))
        fd.add_output(fd.ops.sum(b, [1]))
        annotate(a, line(d), 0)
    local = line(d).shard_tensor(transposed, 0).T.contiguous().T
    result, total = fd.execute([local, repeated, repeated, transposed])
    column = repeated[:, :1]
    assert_close(result, line(d).shard_tensor(transposed + column + column * transposed, 0))
    assert_close(total, repeated.sum(1))


def test_sizes_from_a_tensor_are_dynamic_unless_static():
    for static in (False, True):
        with FusionDefinition() as fd:
            fd.add_output(fd.ops.neg(fd.from_pytorch(randn(2, 1, 3), static)))
        with pytest.raises(RuntimeError, match=r"input 0.*\(2, 2, 3\)"):
            fd.execute([randn(2, 2, 3)])
        if static:
            with pytest.raises(RuntimeError, match=r"\(2, 1, 3\), but has \(4, 1, 3\)"):
                fd.execute([randn(4, 1, 3)])
        else:
            assert_close(fd.execute([randn(4, 1, 3)])[0], -randn(4, 1, 3))


@pytest.mark.gpu
def test_only_0_d_tensors_may_be_on_the_cpu():
    with FusionDefinition() as fd:
        with pytest.raises(ValueError, match="0-d"):
            fd.from_pytorch(torch.ones(2))
        fd.add_output(fd.ops.add(fd.define_tensor([2]), fd.from_pytorch(torch.tensor(1.0))))
    assert fd.execute([torch.ones(2, device="cuda"), torch.tensor(1.0)])[0].tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="on the CPU"):
        fd.execute([torch.ones(2), torch.tensor(1.0)])


@on_ranks()
def test_outputs_may_be_inputs_repeats_and_aliases(d):
    with FusionDefinition() as fd:
        x, state, kept = (fd.define_tensor([8]) for _ in range(3))
        doubled = fd.ops.add(x, x)
        for output in (x, doubled, doubled):
            fd.add_output(output)
        fd.add_output(fd.ops.add(state, x), state)
        updated = fd.ops.sub(kept, state)
        fd.add_output(updated, alias_input=kept)
        fd.add_output(updated)
        annotate(x, line(d), 0)
        annotate(kept, line(d), 0)
    assert fd.fusion.outputs()[:3] == [x, doubled, doubled]
    x, state, kept = (randn(8, seed=i) for i in range(3))
    inputs = [line(d).shard_tensor(x, 0), state.clone(), line(d).shard_tensor(kept, 0)]
    outputs = fd.execute(
        inputs, _enable_options=["host_ir_lowering"], _disable_options=["infer_contiguity"]
    )
    for got, wanted in zip(
        [*outputs, inputs[2]], [x, 2 * x, 2 * x, kept - state, kept - state], strict=True
    ):
        assert_close(got, line(d).shard_tensor(wanted, 0))
    assert_close(inputs[1], state + x)


@on_ranks(2, 4)
def test_a_rank_outside_a_mesh_passes_unused_data(d):
    first, second = (
        multidevice.DeviceMesh(range(d // 2)),
        multidevice.DeviceMesh(range(d - 1, d // 2 - 1, -1)),
    )
    with FusionDefinition() as fd:
        x, bias = fd.define_tensor([-1, 3]), fd.define_tensor([3])
        y = fd.ops.add(x, bias)
        z = fd.ops.mul(y, bias)
        fd.add_output(z)
        annotate(x, first, 0)
        annotate(z, second, 0)
    rank, x, bias = fuser.world().rank, randn(4, 3), randn(3)
    inputs = [first.shard_tensor(x, 0), bias]
    (z,) = fd.execute(inputs if rank in first else [t * torch.nan for t in inputs])
    assert fd.fec.get_output_shardings()[0].mesh == second
    if rank in second:
        assert_close(z, second.shard_tensor((x + bias) * bias, 0))


@on_ranks()
def test_a_definition_without_a_mesh_concerns_one_rank(d):
    rank = fuser.world().rank
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.iota(fd.define_scalar(DataType.Int)))
    for _ in range(rank + 1):
        (result,) = fd.execute([rank + 2], device=DEVICE)
        assert result.tolist() == list(range(rank + 2)) and result.device.type == DEVICE
    assert fd.fec.get_output_shardings() == []


@on_ranks()
def test_validate(d):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, 4])
        fd.add_output(fd.ops.mul(fd.ops.cumsum(x, 0), fd.define_scalar()))
        annotate(x, line(d), 1)
    whole = randn(3, 4)
    inputs, wanted = (
        [line(d).shard_tensor(whole, 1), 2.0],
        line(d).shard_tensor(whole.cumsum(0) * 2, 1),
    )
    assert_close(fd.validate(inputs)[0], wanted)
    assert_close(fd.validate(inputs, [wanted], _enable_options=["fuse_matmul"])[0], wanted)
    for kind in (AssertionError, RuntimeError):
        with pytest.raises(kind, match="output 0 differs"):
            fd.validate(inputs, [wanted * 1.01])


@on_ranks()
def test_the_profiler_sees_a_reduce_scatter_as_one_collective(d):
    with FusionDefinition() as fd:
        x = fd.define_tensor([d, 4 * d])
        y = fd.ops.sum(x, [0])
        fd.add_output(y)
        x.set_device_mesh(line(d))
        x.axis(0).parallelize(X)
        annotate(y, line(d), -1)
    whole = randn(d, 4 * d)
    with nvfuser.PythonProfiler(auto_scheduled=True) as profiler:
        (y,) = fd.execute([line(d).shard_tensor(whole, 0)])
    assert_close(y, line(d).shard_tensor(whole.sum(0), 0))
    profile = profiler.profile
    assert profile is profiler.get_fusion_profile() is nvfuser.get_fusion_profile()
    kernels = profile.kernel_profiles
    assert [k.name for k in kernels if k.scheduler == "communication"] == ["reduce_scatter"] * (
        d > 1
    )
    assert [k.segment_id for k in kernels] == list(range(profile.segments)) == [0]
    assert (profile.input_bytes, profile.output_bytes) == (16 * d, 16)
    assert profile.host_time_ms > profile.compile_time_ms > 0
    assert profile.kernel_time_ms == sum(k.time_ms for k in kernels) > 0


@on_ranks()
def test_the_multidevice_executor_runs_the_same_fusion(d):
    with FusionDefinition() as fd:
        x = fd.define_tensor([4 * d])
        y = fd.ops.set(x)
        fd.add_output(y)
        annotate(x, line(d), 0)
        annotate(y, line(d))
    params = multidevice.MultiDeviceExecutorParams()
    assert (params.backend_type, params.number_of_streams) == (nvfuser.CommunicatorBackend.nccl, 4)
    params.backend_type, params.use_allocation_cache = nvfuser.CommunicatorBackend.cuda, True
    inputs = [line(d).shard_tensor(randn(4 * d), 0)]
    assert_close(multidevice.MultiDeviceExecutor(fd.fusion, params).run(inputs)[0], randn(4 * d))
    assert profiled(fd, inputs)[1] == ["allgather"] * (d > 1)


def test_bad_definitions_and_inputs_are_named():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, 3])
        with pytest.raises(RuntimeError, match="is_cpu needs"):
            fd.define_tensor([2], is_cpu=True)
        with pytest.raises(RuntimeError, match="one entry for each axis"):
            fd.define_tensor([2, 3], [True])
        with pytest.raises(RuntimeError, match="takes a tensor"):
            fd.add_output(x.size(0))
        y = fd.ops.reshape(x, [2, 2])
        line_of_reshape = sys._getframe().f_lineno - 1
    with pytest.raises(NotImplementedError, match="no outputs"):
        fd.execute([randn(2, 3)])
    fd.add_output(y)
    for inputs, message in [
        ([], "has 1 inputs, got 0"),
        ([2.0], "input 0 is a tensor"),
        ([randn(3)], "with 2 axes"),
        ([randn(2, 3).double()], "torch.float64"),
        ([randn(2, 3)], f"cannot take the shape.*test_definition.py:{line_of_reshape}"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            fd.execute(inputs)
    with FusionDefinition() as other, pytest.raises(RuntimeError, match="another FusionDefinition"):
        other.ops.neg(x)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda fd, x: fd.ops.sum(x, dimms=[0]), "dimms"),
        (lambda fd, x: fd.ops.exp(x, out=x), "exp.*out"),
        (lambda fd, x: fd.ops.add(x), "add takes 2 operands"),
        (lambda fd, x: fd.define_tensor([3], contigity=True), "contigity.*contiguity"),
        (lambda fd, x: fd.add_output(x, alias=x), "alias.*alias_input"),
        (lambda fd, x: fd.execute([], devise=0), "devise.*device"),
    ],
)
def test_a_call_that_does_not_fit_names_its_cause_and_line(call, cause):
    with FusionDefinition() as fd, pytest.raises(fuser.FuserError, match=cause) as caught:
        call(fd, fd.define_tensor([3]))
    assert isinstance(caught.value, TypeError)
    assert caught.value.line == f"{__file__}:{call.__code__.co_firstlineno}"
