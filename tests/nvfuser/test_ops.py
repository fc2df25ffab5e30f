"""The ops that are not pointwise, each on a first operand whose first axis is split unevenly."""

import pytest
import torch
import torch.nn.functional as F

import fuser_dist as fuser
from fuser_dist.nvfuser import DataType, FusionDefinition
from tests.nvfuser.programs import DEVICE, annotate, assert_close, execute, line, on_ranks, randn


def check(d, program, wanted, *operands):
    """`wanted` gives the references from the operands in float64."""
    references = wanted(*(x.double() if x.is_floating_point() else x for x in operands))
    for i, pair in enumerate(zip(execute(program, *operands, d=d), references, strict=True)):
        try:
            assert_close(*pair)
        except AssertionError as error:
            raise AssertionError(f"output {i}") from error


def integers(*values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


@on_ranks()
def test_reductions(d):
    def program(fd, x):
        ops = fd.ops
        results = [
            ops.sum(x),
            ops.sum(x, dim=0),
            ops.prod(x, [0, -1], True),
            ops.max(x, 0),
            ops.min(x, dims=[1, 0]),
        ]
        return [*results, ops.var(x, [0]), *ops.var_mean(x, [0, 2], 0, True), *ops.welford(x, [0])]

    def wanted(x):
        results = [x.sum(), x.sum(0), x.prod(0, True).prod(-1, True), x.amax(0), x.amin((0, 1))]
        results += [x.var(0), *torch.var_mean(x, (0, 2), correction=0, keepdim=True)]
        return [*results, x.mean(0), x.var(0) * 4, torch.full((3, 2), 5)]

    check(d, program, wanted, randn(5, 3, 2))


@on_ranks()
def test_scans_and_sorts(d):
    def program(fd, x):
        ops, two = fd.ops, fd.define_scalar(2)
        results = [
            ops.cumsum(x, 0, two),
            ops.cumprod(x, -2),
            ops.cummin(x, 1),
            ops.cummax(x, 0, fd.define_scalar(0.5)),
        ]
        return [
            *results,
            ops.argsort(x, 0, True),
            *ops.topk(x, two, 0),
            *ops.topk(x, two, largest=False),
        ]

    def wanted(x):
        results = [x.cumsum(0) + 2, x.cumprod(0), x.cummin(1)[0], x.cummax(0)[0].clamp(min=0.5)]
        return [*results, x.argsort(0, True), *x.topk(2, 0), *x.topk(2, largest=False)]

    check(d, program, wanted, randn(11, 4))


@on_ranks()
def test_shape_ops(d):
    def program(fd, x):
        ops, (rows, _, columns) = fd.ops, fd.ops.shape(x)
        flat, wide = ops.squeeze(x, [1]), ops.expand(x, [-1, 2, columns])
        return [
            ops.broadcast(flat, [True, False, False, True]),
            ops.broadcast_in_dim(x, [rows, 2, 3, columns], [0, 2, 3]),
            ops.squeeze(wide, [-2], squeeze_expanded=True),
            ops.reshape(wide, (columns, -1)),
            ops.permute(x, [2, 0, -2]),
            ops.slice(flat, [1, 0], [99, ops.sub(columns, 1)], [1, 2], manual_normalization=0),
            ops.cat([flat, ops.neg(flat)], dim=-2, manual_padding=0),
            ops.pad(flat, [1, 2, -1, 1], fd.define_scalar(9.0)),
            ops.pad(x, [0, 1]),
            ops.triu(flat, -1),
            ops.add(
                ops.iota(columns, 3, -2, DataType.Float), ops.full([rows, 1], 0.5, DataType.Float)
            ),
        ]

    def wanted(x):
        flat, wide = x[:, 0], x.expand(-1, 2, -1)
        results = [flat[None, :, :, None], x[:, None].expand(5, 2, 3, 4), flat, wide.reshape(4, -1)]
        results += [
            x.permute(2, 0, 1),
            flat[1:, :3:2],
            torch.cat([flat, -flat]),
            F.pad(flat, [1, 2, -1, 1], value=9),
        ]
        return [*results, F.pad(x, [0, 1]), flat.triu(-1), torch.arange(3.5, -3, -2).expand(5, 4)]

    check(d, program, wanted, randn(5, 1, 4))


@on_ranks()
def test_stride_order(d):
    (y,) = execute(lambda fd, x: fd.ops.stride_order(x, [1, 0, 2]), randn(5, 3, 2), d=d)
    assert y.stride() == (3, 1, 15) and torch.equal(y, randn(5, 3, 2))


@on_ranks()
def test_indexing(d):
    def program(fd, x, index, rows):
        ops = fd.ops
        return [
            ops.gather(x, index, 0),
            ops.take_along_axis(x, ops.broadcast(rows, [False, True]), 0),
            ops.index_select(x, rows, 0),
            ops.scatter(x, index, ops.neg(x), 0),
            ops.scatter(x, index, fd.define_scalar(7.0), 0),
            ops.embedding_fwd(index, x),
            ops.embedding_fwd(
                index, x, fd.define_scalar(0), fd.define_scalar(1.5), fd.define_scalar(1.0)
            ),
        ]

    def wanted(x, index, rows):
        results = [
            x.gather(0, index),
            x[rows],
            x[rows],
            x.scatter(0, index, -x),
            x.scatter(0, index, 7.0),
        ]
        return [*results, x[index], F.embedding(index, x.clone(), 0, 1.5, 1.0)]

    check(d, program, wanted, randn(5, 3), integers([4, 0], [1, 2]), integers(4, 4, 0, 3))


@on_ranks()
def test_products(d):
    def program(fd, x, w, stack, bias, ends):
        ops, turned = fd.ops, fd.ops.permute(x, [1, 0])
        return [
            ops.matmul(turned, x),
            ops.matmul(stack, turned),
            ops.linear(x, w),
            ops.linear(ops.reshape(x, [2, 3, 4]), stack, bias),
            ops.grouped_mm(x, ops.permute(stack, [0, 2, 1]), ends),
            ops.grouped_mm(stack, turned, ends),
            ops.grouped_mm(turned, x, ends),
        ]

    def wanted(x, w, stack, bias, _):
        groups = x.split([2, 0, 4])
        rows = torch.cat([group @ own.T for group, own in zip(groups, stack, strict=True)])
        linears = torch.stack(
            [F.linear(x.view(2, 3, 4), *pair) for pair in zip(stack, bias, strict=True)]
        )
        return [
            x.T @ x,
            stack @ x.T,
            x @ w.T,
            linears,
            rows,
            rows.T,
            torch.stack([g.T @ g for g in groups]),
        ]

    ends = integers(2, 2, 6, dtype=torch.int32)
    check(d, program, wanted, randn(6, 4), randn(7, 4), randn(3, 5, 4), randn(3, 5), ends)


@on_ranks()
def test_attention_with_a_bias_a_mask_and_five_axes(d):
    def program(fd, q, k, v, bias, mask):
        masked = fd.ops.sdpfa_fwd(q, k, v, bias=bias, mask=mask, scale=fd.define_scalar(0.3))
        causal = fd.ops.sdpfa_fwd(q, k, v, is_causal=fd.define_scalar(True))
        return [*masked[:2], causal[0]]

    def wanted(q, k, v, bias, mask):
        scores = (q @ k.mT * 0.3 + bias).masked_fill(~mask, -torch.inf)
        return (
            scores.softmax(-1) @ v,
            scores.logsumexp(-1),
            F.scaled_dot_product_attention(q, k, v, is_causal=True),
        )

    q, k, v = randn(3, 2, 2, 4, 8), randn(3, 2, 2, 6, 8), randn(3, 2, 2, 6, 8, seed=1)
    check(d, program, wanted, q, k, v, randn(3, 1, 2, 4, 6), randn(2, 1, 1, 6) > -0.5)


@on_ranks()
def test_attention_backward_draws_the_dropout_again_and_keeps_the_stride_order(d):
    heads, length = 4, 16
    shape, mesh = [2, heads, length, length], line(d)

    def define(fd, count):
        tensors = [fd.define_tensor(shape, True, stride_order=[3, 1, 2, 0]) for _ in range(count)]
        return tensors, fd.define_scalar(0.25)

    with FusionDefinition() as forward:
        tensors, p = define(forward, 3)
        for result in forward.ops.sdpfa_fwd(*tensors, dropout_p=p):
            forward.add_output(result)
        for tv in tensors:
            annotate(tv, mesh, 1)
    with FusionDefinition() as backward:
        tensors, p = define(backward, 5)
        tensors.append(backward.define_tensor(shape[:3]))
        state = [backward.define_tensor(own, dtype=DataType.UInt64) for own in ([2], [])]
        for result in backward.ops.sdpfa_bwd(*tensors, p, None, *state, None):
            backward.add_output(result)
        for tv in tensors:
            annotate(tv, mesh, 1)

    q, k, g = (mesh.shard_tensor(randn(*shape, seed=i), 1) for i in range(3))
    v = torch.eye(length, device=DEVICE).expand_as(q)  # so the result shows the mask
    result, log_total, seed, offset = forward.execute([q, k, v])
    assert (seed.shape, offset.shape, seed.dtype) == ((2,), (), torch.uint64)
    grads = backward.execute([g, q, k, v, result, log_total, seed, offset])
    assert all(x.transpose(1, 2).is_contiguous() for x in (result, *grads))

    kept = result != 0
    assert 0.65 < kept.double().mean() < 0.85
    assert not torch.equal(kept, forward.execute([q, k, v])[0] != 0)
    q, k, v = leaves = [x.double().requires_grad_() for x in (q, k, v)]
    wanted = ((q @ k.mT / length**0.5).softmax(-1) * kept / 0.75) @ v
    for pair in zip(
        [result, *grads], [wanted, *torch.autograd.grad(wanted, leaves, g.double())], strict=True
    ):
        assert_close(*pair)


@on_ranks()
def test_random_numbers(d):
    def seeded(fd, seed):
        return fd.ops.uniform(
            2, 3, [64, 64], rng_seed=seed, rng_offset=fd.define_scalar(4), dtype=DataType.BFloat16
        )

    with FusionDefinition() as fd:
        x = fd.define_tensor([64, 64])
        results = [fd.ops.rand_like(x), fd.ops.uniform(0.0, 1.0, x.shape()), fd.ops.randn_like(x)]
        results += [fd.ops.normal(5, 2, x.shape()), seeded(fd, fd.define_scalar(DataType.Int))]
        for result in results:
            fd.add_output(result)
            annotate(result, line(d))
        annotate(x, line(d), 0)
    inputs = [line(d).shard_tensor(randn(64, 64), 0), 7]
    first, second = fd.execute(inputs), fd.execute(inputs)
    for x, mean, std in zip(
        first, [0.5, 0.5, 0, 5, 2.5], [12**-0.5] * 2 + [1, 2, 12**-0.5], strict=True
    ):
        assert (x.double().mean().item(), x.double().std().item()) == pytest.approx(
            (mean, std), abs=0.1 * std
        )
        assert len(set(fuser.world().allgather(x.double().sum().item()))) == 1
    assert 2 <= first[4].min() and first[4].max() < 3 and not torch.equal(*first[:2])
    assert [torch.equal(*pair) for pair in zip(first, second, strict=True)] == [False] * 4 + [True]
    assert torch.equal(first[4], execute(lambda fd: seeded(fd, fd.define_scalar(7)))[0])
