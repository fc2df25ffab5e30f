"""Ops that are defined here alone go through planning, the cost model, workspace and launch."""

from dataclasses import dataclass

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import ArraySpec, ops
from fuser_dist.codegen.generated_op import GeneratedOp
from fuser_dist.codegen.launch import Code, Launch, Pointer
from fuser_dist.ir.factors import Rule, dims
from fuser_dist.ir.fusion import current_builder
from fuser_dist.ir.library import LibraryOp
from fuser_dist.lowering.local import libraries
from fuser_dist.lowering.local.offers import Offer
from fuser_dist.ops.contraction import Contract
from fuser_dist.ops.tensor_view import TensorView, apply
from fuser_dist.testing import run_ranks
from tests.codegen.kernel_checks import body, check, normal, planned, schedulers
from tests.emulation import emulate
from tests.support import BACKEND, BF16, assert_matches, kinds, mesh_of


@pytest.fixture
def launches(monkeypatch):
    """Plans for a GPU run: on it if there is one, else on the host."""
    if BACKEND == "cpu":
        emulate(monkeypatch)


@dataclass(frozen=True)
class HostSquares(LibraryOp):
    """Each row's sum of squares."""

    def infer(self, x):
        return [(x.shape[:1], x.dtype)]

    def rule(self, shape):
        extents = dict(zip("rc", shape, strict=True))
        return Rule((dims("r", "c"),), (dims("r"),), extents, combined=frozenset("c"))

    def numpy(self, x):
        return (x * x).sum(1)


@dataclass(frozen=True)
class Squares(HostSquares):
    launched = []  # noqa: RUF012

    def refusal(self, target, x):
        return None if x.dtype == np.float32 else "it takes only float32"

    def composite(self, x):
        return [ops.sum(ops.square(TensorView(x)), 1).tensor]

    def arithmetic_seconds(self, shapes, dtype, rates):
        return shapes[0][0] * 1e-3

    def workspace(self, x):
        return [(x.shape, x.dtype)]

    def launch(self, x, result, squares):
        self.launched.append(squares.shape)
        squares[...] = x * x
        result[...] = squares.sum(1)


def squares(x):
    return apply(Squares(), x)


def test_an_op_is_launched_on_its_shard_with_its_workspace(launches):
    x, mesh = normal(5, 7), mesh_of(2)
    Squares.launched.clear()

    def run():
        f, cut = fuser.jit(lambda x: squares(x + 1) * 2), fuser.shard(x, mesh, (None, "x"))
        for _ in range(4):  # a CUDA graph would take over, and not call it again
            assert_matches(f(cut), 2 * ((x.astype(np.float64) + 1) ** 2).sum(1))
        return f.plan(cut)

    for plan in run_ranks(2, run):
        assert "squares" in schedulers(plan.kernels) and kinds(plan) == ["allreduce"]
    assert sorted(Squares.launched) == [(5, 3)] * 4 + [(5, 4)] * 4


def test_its_cost_and_its_workspace_are_planned():
    x = ArraySpec((64, 1024), np.float32, mesh_of(4), ("x", None))
    on_gpu, on_host = (fuser.jit(squares).plan(x, backend=name) for name in ("cuda", "cpu"))
    assert on_gpu.estimated_seconds == pytest.approx(16e-3, rel=0.01)
    assert on_gpu.peak_bytes - on_host.peak_bytes == 16 * 1024 * 4


def test_its_operand_is_copied_into_a_layout_that_it_accepts(launches):
    kernels = check(lambda x: squares(x[:, ::2]), lambda x: (x[:, ::2] ** 2).sum(1), normal(4, 6))
    assert [kernel.label for kernel in kernels] == ["copy", "squares"]


def test_where_it_refuses_its_composite_runs(launches):
    kernels = check(squares, lambda x: (x * x).sum(1), normal(4, 64, dtype=np.float64))
    assert schedulers(kernels) == ["reduction"]


def test_an_op_without_a_launch_runs_on_the_host_only(on_the_host):
    f, x = fuser.jit(lambda x: apply(HostSquares(), x)), normal(3, 4)
    assert_matches(f(x), (x.astype(np.float64) ** 2).sum(1))
    with pytest.raises(fuser.BackendError, match="hostsquares cannot run on 'cuda': it has no k"):
        f.plan(x, backend="cuda")


@dataclass(frozen=True)
class SmallProduct(GeneratedOp):
    """One thread for each element of a float32 product."""

    def infer(self, a, b):
        return [((a.shape[0], b.shape[1]), a.dtype)]

    def code(self, node, layouts, target):
        (m, k), (_, n) = layouts[0].shape, layouts[1].shape
        source = f"""extern "C" __global__ void product(float* a, float* b, float* c) {{
          float total = 0;
          for (int i = 0; i < {k}; ++i) total += a[blockIdx.x * {k} + i] * b[i * {n} + threadIdx.x];
          c[blockIdx.x * {n} + threadIdx.x] = total;
        }}"""
        pointers = tuple(Pointer(i, layout.offset * 4) for i, layout in enumerate(layouts))
        return Code((Launch("matmul", "product", source, pointers, (m, 1), (n, 1), 0, 1, (), 0),))


def offer_small_product(node, around):
    if not isinstance(node.op, Contract):
        return None
    if node.outputs[0].size > 256:
        return "not generated: it is large"
    op = SmallProduct(notes=("generated: it is small",))
    return Offer(
        op, (node,), node.inputs, node.outputs, lambda op, x: current_builder().emit(op, *x)
    )


def test_a_provider_generates_a_product_and_explain_says_why(launches, monkeypatch):
    monkeypatch.setattr(libraries, "PROVIDERS", [offer_small_product, *libraries.PROVIDERS])
    a, b = normal(3, 5), normal(5, 32)
    (kernel,) = check(lambda a, b: a @ b, np.matmul, a, b)
    assert kernel.scheduler == "matmul" and "total" in body(kernel)
    assert "generated: it is small" in str(fuser.jit(ops.matmul).plan(a, b, backend="cuda"))

    (kernel,) = planned(ops.matmul, (64, 8), (8, 64))
    assert kernel.source is None and kernel.notes[0] == "not generated: it is large"


def test_calling_gemms_through_one_helper_changes_no_plan():
    def directly(a, b, c, d):
        summed = ops.reshard(a @ b, None)
        return (
            ops.tanh(summed),
            c @ d,
            d @ d,
        )

    def product(x, y):
        return x @ y

    def through_helper(a, b, c, d):
        return ops.tanh(ops.reshard(product(a, b), None)), product(c, d), product(d, d)

    mesh = mesh_of(4)
    specs = [(None, "x"), ("x", None), ("x", None), None]
    arguments = [ArraySpec((4096, 4096), BF16, mesh, spec) for spec in specs]
    for f in (directly, through_helper):
        plan = fuser.jit(f, overlap=1).plan(*arguments, backend="cuda")
        # Both later products run beside the all-reduce, but all ranks must compute the last alike.
        gemms = [kernel for kernel in plan.kernels if kernel.scheduler == "matmul"]
        assert [kernel.spare_multiprocessors for kernel in gemms] == [0, 16, 0]
