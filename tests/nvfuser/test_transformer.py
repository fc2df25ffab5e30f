"""A transformer block with a hand-written backward, tensor and sequence parallel."""

import math

import pytest
import torch
import torch.nn.functional as F

from fuser_dist.nvfuser import DataType, FusionDefinition
from tests.nvfuser.programs import (
    annotate,
    assert_close,
    line,
    on_ranks,
    part,
    profiled,
    randn,
    sharded_axes,
)

BATCH, LENGTH, HEADS, HIDDEN = 2, 8, 4, 32
EPSILON, DROPOUT, SEED = 1e-5, 0.25, 11
# Each parameter's shape, and the axis that is split. The fused QKV is ordered by head.
PARAMETERS = {
    "scale0": ([HIDDEN], None),
    "shift0": ([HIDDEN], None),
    "qkv": ([3 * HIDDEN, HIDDEN], 0),
    "qkv_bias": ([3 * HIDDEN], 0),
    "out": ([HIDDEN, HIDDEN], 1),
    "out_bias": ([HIDDEN], None),
    "scale1": ([HIDDEN], None),
    "shift1": ([HIDDEN], None),
    "up": ([4 * HIDDEN, HIDDEN], 0),
    "up_bias": ([4 * HIDDEN], 0),
    "down": ([HIDDEN, 4 * HIDDEN], 1),
    "down_bias": ([HIDDEN], None),
}
ACTIVATION = [BATCH, LENGTH, HIDDEN]


def dropout(fd, x, offset):
    state = {"rng_seed": fd.define_scalar(SEED), "rng_offset": fd.define_scalar(offset)}
    kept = fd.ops.ge(fd.ops.uniform(0, 1, ACTIVATION, **state), DROPOUT)
    return fd.ops.mul(fd.ops.mul(x, kept), 1 / (1 - DROPOUT))


class Block:
    """The pieces of which both definitions are made."""

    def __init__(self, fd, dtype):
        self.ops, self.dtype, self.gathered = fd.ops, dtype, []
        self.x = fd.define_tensor(ACTIVATION, True, dtype)
        self.p = {
            name: fd.define_tensor(shape, True, dtype) for name, (shape, _) in PARAMETERS.items()
        }

    def narrow(self, x):
        return self.ops.cast(x, self.dtype)

    def annotate(self, mesh, sequence_axis, activations):
        for name, (_, axis) in PARAMETERS.items():
            annotate(self.p[name], mesh, axis)
        for tv in (self.x, *activations):
            annotate(tv, mesh, sequence_axis)
        for tv in self.gathered:
            annotate(tv, mesh)

    def standardized(self, x):
        ops, x = self.ops, self.ops.cast(x, DataType.Float)
        variance, mean = ops.var_mean(x, [2], correction=0, keepdim=True)
        scale = ops.rsqrt(ops.add(variance, EPSILON))
        return ops.mul(ops.sub(x, mean), scale), scale

    def norm(self, x, i):
        scaled = self.ops.mul(self.standardized(x)[0], self.p[f"scale{i}"])
        return self.narrow(self.ops.add(scaled, self.p[f"shift{i}"]))

    def norm_backward(self, g, x, i, grads):
        ops, (unit, scale) = self.ops, self.standardized(x)
        grads[f"scale{i}"] = ops.sum(ops.mul(g, unit), [0, 1])
        grads[f"shift{i}"] = ops.sum(g, [0, 1], dtype=DataType.Float)
        g = ops.mul(g, self.p[f"scale{i}"])
        totals = ops.add(ops.sum(g, [2], True), ops.mul(unit, ops.sum(ops.mul(g, unit), [2], True)))
        return ops.mul(ops.sub(g, ops.mul(totals, ops.reciprocal(x.size(2)))), scale)

    def linear(self, x, name):
        return self.ops.linear(self.narrow(x), self.p[name], self.p[name + "_bias"])

    def linear_backward(self, g, x, name, grads):
        ops, g, x = self.ops, self.narrow(g), self.narrow(x)
        self.gathered.append(g if PARAMETERS[name][1] else x)
        rows = [ops.reshape(t, [BATCH * LENGTH, -1]) for t in (g, x)]
        grads[name] = ops.matmul(ops.permute(rows[0], [1, 0]), rows[1])
        grads[name + "_bias"] = ops.sum(g, [0, 1], dtype=DataType.Float)
        return ops.matmul(g, self.p[name])

    def heads(self, x):
        return self.ops.permute(self.ops.reshape(x, [BATCH, LENGTH, HEADS, -1]), [0, 2, 1, 3])

    def merged(self, x):
        return self.ops.reshape(self.ops.permute(x, [0, 2, 1, 3]), [BATCH, LENGTH, -1])

    def thirds(self, qkv):
        heads, size = self.heads(qkv), HIDDEN // HEADS
        return [
            self.ops.slice(heads, [0, 0, 0, i * size], [BATCH, HEADS, LENGTH, (i + 1) * size])
            for i in range(3)
        ]

    def normal_cdf(self, x):
        return self.ops.mul(self.ops.add(self.ops.erf(self.ops.mul(x, 0.5**0.5)), 1), 0.5)


def define_forward(mesh, sequence_axis, dtype):
    with FusionDefinition() as fd:
        b, ops = Block(fd, dtype), fd.ops
        qkv = b.linear(b.norm(b.x, 0), "qkv")
        attended, *state = ops.sdpfa_fwd(*b.thirds(qkv), is_causal=fd.define_scalar(True))
        middle = b.narrow(ops.add(b.x, dropout(fd, b.linear(b.merged(attended), "out"), 0)))
        up = b.linear(b.norm(middle, 1), "up")
        y = b.narrow(
            ops.add(middle, dropout(fd, b.linear(ops.mul(up, b.normal_cdf(up)), "down"), 1))
        )
        for output in (y, middle, qkv, up, attended, *state):
            fd.add_output(output)
        b.annotate(mesh, sequence_axis, [y])
    return fd


def define_backward(mesh, sequence_axis, dtype):
    with FusionDefinition() as fd:
        b, ops, grads = Block(fd, dtype), fd.ops, {}
        g, middle, qkv, up = (fd.define_tensor([BATCH, LENGTH, -1], True, dtype) for _ in range(4))
        attended, log_total = fd.define_tensor([-1] * 4, True, dtype), fd.define_tensor([-1] * 3)
        state = [fd.define_tensor(shape, dtype=DataType.UInt64) for shape in ([2], [])]

        cdf = b.normal_cdf(up)
        d_gelu = b.linear_backward(dropout(fd, g, 1), ops.mul(up, cdf), "down", grads)
        density = ops.mul(ops.exp(ops.mul(ops.mul(up, up), -0.5)), (2 * math.pi) ** -0.5)
        d_up = ops.mul(d_gelu, ops.addcmul(cdf, up, density, 1))
        d_normed = b.linear_backward(d_up, b.norm(middle, 1), "up", grads)
        d_middle = ops.add(g, b.norm_backward(d_normed, middle, 1, grads))
        d_attended = b.linear_backward(dropout(fd, d_middle, 0), b.merged(attended), "out", grads)
        d_thirds = ops.sdpfa_bwd(
            b.heads(d_attended),
            *b.thirds(qkv),
            attended,
            log_total,
            None,
            fd.define_scalar(True),
            *state,
            None,
        )
        d_normed = b.linear_backward(b.merged(ops.cat(d_thirds, -1)), b.norm(b.x, 0), "qkv", grads)
        d_x = b.narrow(ops.add(d_middle, b.norm_backward(d_normed, b.x, 0, grads)))

        for output in (d_x, *(b.narrow(grads[name]) for name in PARAMETERS)):
            fd.add_output(output)
        b.annotate(mesh, sequence_axis, [g, middle, d_x])
        for tv, axis in ((qkv, 2), (up, 2), (attended, 1), (log_total, 1)):
            annotate(tv, mesh, axis)
    return fd


def reference(x, p, masks):
    def linear(x, name):
        return F.linear(x, p[name], p[name + "_bias"])

    def norm(x, i):
        return F.layer_norm(x, [HIDDEN], p[f"scale{i}"], p[f"shift{i}"], EPSILON)

    thirds = linear(norm(x, 0), "qkv").view(BATCH, LENGTH, HEADS, -1).transpose(1, 2).chunk(3, -1)
    attended = F.scaled_dot_product_attention(*thirds, is_causal=True).transpose(1, 2).flatten(2)
    x = x + masks[0] * linear(attended, "out")
    return x + masks[1] * linear(F.gelu(linear(norm(x, 1), "up")), "down")


def dropout_masks():
    with FusionDefinition() as fd:
        for offset in range(2):
            fd.add_output(dropout(fd, 1.0, offset))
    masks = fd.execute([])
    assert all(0.65 < (mask != 0).double().mean() < 0.85 for mask in masks)
    return masks


@on_ranks(1, 2, 4)
@pytest.mark.parametrize(
    ("sequence_axis", "dtype", "torch_dtype"),
    [(None, DataType.BFloat16, torch.bfloat16), (1, DataType.Float, torch.float32)],
    ids=["tensor parallel", "sequence parallel"],
)
def test_block(d, sequence_axis, dtype, torch_dtype):
    mesh, axes = line(d), [sequence_axis, *(axis for _, axis in PARAMETERS.values())]
    x, g = (randn(*ACTIVATION, seed=i, dtype=torch_dtype) for i in range(2))
    parameters = [
        randn(*shape, seed=i, dtype=torch_dtype) * (shape[-1] ** -0.5 if len(shape) > 1 else 1)
        for i, (shape, _) in enumerate(PARAMETERS.values())
    ]
    shards = [part(t, mesh, axis) for t, axis in zip([x, *parameters], axes, strict=True)]
    backward = define_backward(mesh, sequence_axis, dtype)
    (y, *saved), first = profiled(define_forward(mesh, sequence_axis, dtype), shards)
    grads, second = profiled(backward, [*shards, part(g, mesh, sequence_axis), *saved])

    leaves = [t.double().requires_grad_() for t in (x, *parameters)]
    wanted = reference(leaves[0], dict(zip(PARAMETERS, leaves[1:], strict=True)), dropout_masks())
    assert_close(y, part(wanted, mesh, sequence_axis))
    assert sharded_axes(backward) == [-1 if axis is None else axis for axis in axes]
    for got, whole, axis in zip(
        grads, torch.autograd.grad(wanted, leaves, g.double()), axes, strict=True
    ):
        assert_close(got, part(whole, mesh, axis))
    if d == 1:
        assert first == second == []
    elif sequence_axis is None:
        assert first == second == ["allreduce"] * 2
    else:
        assert first == ["allgather", "reduce_scatter"] * 2
        assert second.count("reduce_scatter") == 2
