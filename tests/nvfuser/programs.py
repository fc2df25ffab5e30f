"""What the tests of the nvFuser interface share."""

import functools

import pytest
import torch

import fuser_dist as fuser
from fuser_dist import nvfuser
from fuser_dist.nvfuser import ParallelType, multidevice
from fuser_dist.runtime.foreign import on_host
from tests import support

DEVICE = "cuda" if support.BACKEND == "cuda" and torch.cuda.is_available() else "cpu"
COUNTS = (1, 2, 4) if DEVICE == "cpu" else (2,)  # on a GPU each count compiles its own kernels
X, Y = ParallelType.mesh_x, ParallelType.mesh_y


def on_ranks(*counts):
    """Runs a test on thread ranks, for each count. Its parameter `d` is the count."""

    def decorate(test):
        @pytest.mark.parametrize("d", counts or COUNTS)
        @functools.wraps(test)
        def run(**arguments):
            fuser.testing.run_ranks(arguments["d"], lambda: test(**arguments))

        return run

    return decorate


def randn(*shape, seed=0, dtype=torch.float32):
    """The same on all ranks."""
    generator = torch.Generator().manual_seed(seed + 1000 * len(shape) + sum(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(DEVICE, dtype)


def assert_close(got, wanted, tolerance=None):
    support.assert_close(on_host(got), on_host(wanted), tolerance)


def line(d):
    return multidevice.DeviceMesh(range(d))


def annotate(tv, mesh, axis=None):
    """Gives `tv` the mesh, and splits its logical `axis` over mesh_x."""
    tv.set_device_mesh(mesh)
    if axis is not None:
        tv.outer_split(axis, mesh.shape[-1])
        tv.axis(axis if axis >= 0 else axis - 1).parallelize(X)


def sharded_axes(fd, parallel_type=X):
    return [own.axis_sharded_on(parallel_type) for own in fd.fec.get_output_shardings()]


def part(whole, mesh, axis):
    return whole if axis in (None, -1) else mesh.shard_tensor(whole, axis)


def profiled(fd, inputs):
    """The outputs, and the names of the collectives."""
    with nvfuser.PythonProfiler() as profiler:
        outputs = fd.execute(inputs)
    kernels = profiler.profile.kernel_profiles
    return outputs, [k.name for k in kernels if k.scheduler == "communication"]


def rebuilt(fd):
    """The definition that its `repr` makes."""
    names = {"FusionDefinition": nvfuser.FusionDefinition}
    exec(repr(fd), names)
    with nvfuser.FusionDefinition() as again:
        names["nvfuser_fusion"](again)
    return again


def execute(function, *wholes, d=None, static=False):
    """`function(fd, *inputs)` on whole tensors, with the first axis of the first one split over
    `d` ranks. Gives the whole outputs."""
    with nvfuser.FusionDefinition() as fd:
        inputs = [fd.from_pytorch(whole, static) for whole in wholes]
        results = function(fd, *inputs)
        results = list(results) if isinstance(results, list | tuple) else [results]
        for result in results:
            fd.add_output(result)
        if d is not None:
            for tv in results:
                tv.set_device_mesh(line(d))
            annotate(inputs[0], line(d), 0)
    shards = [
        x if tv.mesh is None else multidevice.shard_tensor(x, tv)
        for x, tv in zip(wholes, inputs, strict=True)
    ]
    outputs = rebuilt(fd).execute(shards)  # so that every op's spelling is tested too
    for output, result in zip(outputs, results, strict=True):
        assert output.ndim == result.ndim
        assert output.dtype == nvfuser.pytorch_utils.nvfuser_dtype_to_torch_dtype(result.dtype())
    return outputs
