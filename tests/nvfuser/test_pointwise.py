"""Pointwise ops, promotion and broadcasting."""

import math

import pytest
import torch

from fuser_dist import nvfuser
from fuser_dist.nvfuser import DataType, FusionDefinition
from fuser_dist.nvfuser.pytorch_utils import torch_dtype_to_nvfuser_dtype
from tests.nvfuser.programs import DEVICE, assert_close, execute, on_ranks, randn

ANYWHERE = (
    "abs asinh atan ceil cos cosh erf erfc exp exp2 expm1 floor frac isreal lgamma logical_not neg "
    "real reciprocal relu round sigmoid sign signbit silu sin sinh tan tanh trunc"
).split()
IN_UNIT_INTERVAL = "acos asin atanh erfcinv erfinv log log10 log1p log2 rsqrt sqrt".split()
BINARY = "add sub mul div mod fmod remainder minimum maximum eq ne lt le gt ge".split()
BINARY += ["logical_and", "logical_or"]
BITWISE = "gcd bitwise_and bitwise_or bitwise_xor".split()
SHIFTS = "bitwise_left_shift bitwise_right_shift logical_right_shift".split()
REFERENCES = {
    "silu": torch.nn.functional.silu,
    "erfcinv": lambda x: torch.erfinv(1 - x),
    "div": lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "truediv": torch.true_divide,
    "mod": torch.fmod,
    "logical_right_shift": lambda a, b: ((a.long() & 0xFFFFFFFF) >> b).int(),
}


def check(d, names, *operands):
    outputs = execute(
        lambda fd, *xs: [getattr(fd.ops, name)(*xs) for name in names], *operands, d=d
    )
    wide = [x.double() if x.is_floating_point() else x for x in operands]
    for name, got in zip(names, outputs, strict=True):
        try:
            assert_close(got, (REFERENCES.get(name) or getattr(torch, name))(*wide))
        except AssertionError as error:
            raise AssertionError(name) from error


@on_ranks()
def test_unary_ops(d):
    x = randn(6, 5)
    check(d, ANYWHERE, 3 * x)
    check(d, IN_UNIT_INTERVAL, x.sigmoid())
    check(d, ["acosh"], x.abs() + 1)
    special = torch.tensor([0, math.inf, -math.inf, math.nan], device=DEVICE)
    check(d, ["isfinite", "isinf", "isnan", "isneginf", "isposinf", "isreal"], special)
    check(d, ["bitwise_not", "abs", "neg", "sign", "exp2", "ceil"], (5 * x).int())


@on_ranks()
def test_binary_ops(d):
    a, b = 5 * randn(6, 5), randn(5, seed=1)
    check(d, [*BINARY, "truediv", "atan2"], a, b)
    check(d, ["pow"], a.abs(), b)
    divisors = torch.tensor([3, -4, 1, 6, -2], dtype=torch.int32, device=DEVICE)
    check(d, [*BINARY, *BITWISE, "truediv"], (4 * a).int(), divisors)
    check(d, SHIFTS, a.int(), divisors.abs() - 1)
    (stepped,) = execute(lambda fd, a, b: fd.ops.nextafter(a, b), a, b, d=d)
    assert torch.equal(stepped, torch.nextafter(a, b))


@on_ranks()
def test_ops_of_three_and_four_operands(d):
    def program(fd, a, b, c):
        return [
            fd.ops.where(fd.ops.gt(a, 0), b, 2),
            fd.ops.lerp(a, b, c),
            fd.ops.clamp(a, -0.5, fd.define_scalar(0.25)),
            fd.ops.clamp(a, None, 0),
            fd.ops.threshold(a, 0.1, 7),
            fd.ops.addcmul(a, b, c, 0.5),
            fd.ops.sub(2, fd.ops.pow(a, 2)),
        ]

    operands = [randn(6, 5, seed=i) for i in range(3)]
    a, b, c = (x.double() for x in operands)
    wanted = [b.where(a > 0, 2), a.lerp(b, c), a.clamp(-0.5, 0.25), a.clamp(max=0)]
    wanted += [torch.threshold(a, 0.1, 7), a.addcmul(b, c, value=0.5), 2 - a**2]
    for got, reference in zip(execute(program, *operands, d=d), wanted, strict=True):
        assert_close(got, reference)


@on_ranks()
def test_promotion(d):
    def program(fd, half, brain, small, flags, double_0d, double):
        ops, real = fd.ops, fd.define_scalar(0.5)
        wanted = {
            DataType.Float: [
                *(op(half, half) for op in (ops.add, ops.pow, ops.maximum)),
                *(op(brain) for op in (ops.neg, ops.sigmoid, ops.reciprocal)),
                *(op(small, small) for op in (ops.truediv, ops.atan2)),
                ops.mul(half, double_0d),
                ops.mul(small, real),
                ops.sqrt(small),
                ops.lerp(half, half, real),
                ops.where(flags, half, brain),
            ],
            DataType.Half: [
                *(op(half) for op in (ops.relu, ops.silu, ops.abs, ops.frac, ops.round, ops.sum)),
                ops.where(flags, half, real),
                ops.clamp(half, real, 1),
                ops.cumsum(half, 0),
                ops.sum(double, [0], dtype=DataType.Half),
            ],
            DataType.Double: [
                ops.add(half, double),
                ops.mul(small, double_0d),
                ops.where(flags, real, 1.0),
            ],
            DataType.Int32: [
                ops.div(small, 2),
                ops.cumsum(small, 0),
                ops.max(small),
                ops.sum(flags, DataType.Int32),
            ],
            DataType.Int: [ops.sum(flags), ops.prod(small), ops.add(flags, 1)],
            DataType.Bool: [ops.lt(half, double), ops.bitwise_and(flags, flags)],
        }
        for dtype, results in wanted.items():
            assert [result.dtype() for result in results] == [dtype] * len(results)
        return [result for results in wanted.values() for result in results]

    x = randn(4).abs()
    operands = [x.half(), x.bfloat16(), (x + 1).int(), x > 0.5, x[0].double(), x.double()]
    assert torch.equal(execute(program, *operands, d=d)[0], 2 * x.half().float())


@on_ranks()
def test_only_broadcast_axes_stretch(d):
    with FusionDefinition() as fd:
        a, b = fd.define_tensor([-1, -1]), fd.define_tensor([-1])
        fd.add_output(fd.ops.add(a, b))
        fd.add_output(fd.ops.add(a, fd.ops.expand(fd.ops.sum(b, [0], True), [7])))
        fd.add_output(fd.ops.add(a, fd.ops.reshape(fd.ops.sum(b), fd.define_vector(1))))
    a, b = randn(2, 3), randn(3)
    outputs = fd.execute([a, b, [1]])
    for got, wanted in zip(outputs, [a + b, a + b.sum(), a + b.sum()], strict=True):
        assert_close(got, wanted)
    with pytest.raises(RuntimeError, match="only an axis defined with the size 1"):
        fd.execute([a, randn(1), [1]])


def test_ops_on_scalars_give_scalars():
    with FusionDefinition() as fd:
        x, n = fd.define_tensor([-1]), fd.define_scalar(DataType.Int)
        half = fd.ops.div(fd.ops.add(x.size(0), n), 2)
        inverse = fd.ops.reciprocal(fd.ops.cast(half, DataType.Double))
        assert not half.is_tensor() and not inverse.is_tensor()
        fd.add_output(fd.ops.full([half], inverse, DataType.Double))
    for n, length in ((2, 3), (9, 7)):
        assert fd.execute([randn(5), n])[0].tolist() == [1 / length] * length


def test_uint64_keeps_its_bits():
    x = torch.tensor([1, -1], device=DEVICE).view(torch.uint64)
    same, real = execute(lambda fd, x: [fd.ops.set(x), fd.ops.cast(x, DataType.Double)], x)
    assert same.view(torch.int64).tolist() == [1, -1] and real.tolist() == [1, 2.0**64]
    with pytest.raises(RuntimeError, match="not supported for UInt64"):
        execute(lambda fd, x: fd.ops.lt(x, x), x)


def test_segment_set_ends_a_kernel():
    for boundary, count in (("set", 1), ("segment_set", 2)):
        with nvfuser.PythonProfiler() as profiler:
            (y,) = execute(
                lambda fd, x, name=boundary: fd.ops.neg(getattr(fd.ops, name)(fd.ops.relu(x))),
                randn(8),
            )
        assert profiler.profile.segments == count
        assert_close(y, -randn(8).relu())


def test_types_that_are_refused_say_so():
    assert torch_dtype_to_nvfuser_dtype(torch.float8_e4m3fn) is DataType.Float8_e4m3fn
    assert (
        torch_dtype_to_nvfuser_dtype(torch.int64)
        is torch_dtype_to_nvfuser_dtype(int)
        is DataType.Int
    )
    with FusionDefinition() as fd:
        x = fd.define_tensor([2], dtype=DataType.Half)
        for attempt in (
            lambda: fd.define_tensor([2], dtype=DataType.ComplexFloat),
            lambda: fd.define_scalar(1j),
            lambda: fd.ops.cast(x, DataType.Float8_e5m2),
            lambda: fd.ops.complex(x, x),
            lambda: fd.ops.nv_grouped_block_quantize(x, x, x),
        ):
            with pytest.raises(RuntimeError, match="no complex, 8-bit or 4-bit"):
                attempt()
        with pytest.raises(RuntimeError, match="cast to Float first"):
            fd.ops.var_mean(x, [0])
        with pytest.raises(RuntimeError, match="equal dtypes"):
            fd.ops.matmul(x, fd.define_tensor([2]))
