import numpy as np

import fuser_dist as fuser
from fuser_dist import ops
from tests.codegen.kernel_checks import planned, schedulers
from tests.support import mesh_of


def test_reductions_over_different_axes_say_why_they_stay_apart():
    kernels = planned(lambda x: (ops.sum(x, 0), ops.sum(x, 1)), (8, 16, 32))
    assert schedulers(kernels) == ["reduction", "reduction"]
    assert "different axes" in kernels[1].work.refusals[0]


def test_a_result_that_is_read_elsewhere_ends_its_kernel():
    kernels = planned(lambda x: x - ops.sum(x, 1), (64, 64))
    assert schedulers(kernels) == ["reduction", "pointwise"]


def test_a_small_kernel_moves_out_of_the_way_of_a_large_fusion():
    def f(x, weights):
        top = ops.max(x, 1, keepdims=True)
        return ops.sum(top), (x - top) / ops.sum(weights)

    assert schedulers(planned(f, (512, 512), (100,))) == ["reduction", "normalization", "reduction"]


def test_a_long_chain_is_cut_into_kernels_that_compile():
    def f(x):
        for _ in range(700):
            x = ops.sin(x)
        return x

    kernels = (
        fuser.jit(f).plan(fuser.ArraySpec((64,), np.float32, mesh_of(1)), backend="cuda").kernels
    )
    assert 1 < len(kernels) < 6 and sum(len(kernel.nodes) for kernel in kernels) == 700
