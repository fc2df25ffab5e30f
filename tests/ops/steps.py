"""The steps of which random programs are made: each op beside its meaning in PyTorch.

A step takes the program so far and a first operand. It draws the rest, and returns its operands,
our function of them and PyTorch's.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from fuser_dist import ParallelType, ops
from fuser_dist.ops.random import numpy_bits
from tests.placing import divisors, random_spec

FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
INTEGERS = [torch.int64, torch.int32, torch.int8, torch.uint8]
STEPS = {}


class Unfit(Exception):
    """The step cannot take this operand."""


class Kind(NamedTuple):
    draw: object
    rounds: str  # "never"; "rarely", if sums and products of short fractions stay exact; "always"
    jumps: bool  # whether a rounding error in an operand can change the value or gradient wholly


def step(rounds="always", jumps=False):
    def register(draw):
        STEPS[draw.__name__.rstrip("_")] = Kind(draw, rounds, jumps)

    return register


def require(condition):
    if not condition:
        raise Unfit


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


def an_axis(p, x, least=0):
    axes = [axis for axis, extent in enumerate(x.shape) if extent >= least]
    require(axes)
    return p.rng.choice(axes) - p.rng.choice([0, x.ndim])


def some_axes(p, x, least=0):
    axes = {an_axis(p, x, least) % x.ndim for _ in range(p.rng.randint(1, 3))}
    return tuple(p.rng.sample(sorted(axes), len(axes)))


def with_extent(shape, axis, extent):
    shape = list(shape)
    shape[axis] = extent
    return tuple(shape)


def broadcastable(p, shape):
    """A shape that broadcasts against `shape`."""
    if p.rng.random() < 0.5:
        return shape
    shape = shape[p.rng.choice([0, p.rng.randint(0, len(shape))]) :]
    return tuple(p.extent() if n == 1 else p.rng.choice([n, n, 1]) for n in shape)


def partner(p, x):
    """A second operand, now and then of another dtype."""
    dtype = p.rng.choice([*FLOATS, torch.int32]) if p.rng.random() < 0.15 else x.dtype
    return p.rng.sample([x, p.operand(broadcastable(p, x.shape), dtype)], 2)


@step()
def smooth(p, x):
    require(x.dtype in FLOATS)
    name = p.rng.choice(["exp", "tanh", "sigmoid", "sin", "cos", "erf", "atan", "expm1", "asinh"])
    return [x], getattr(ops, name), getattr(torch, name)


@step()
def of_positive(p, x):
    require(x.dtype in FLOATS)
    name = p.rng.choice(["log", "sqrt", "rsqrt", "reciprocal", "log1p", "log2"])
    return [x], lambda x: getattr(ops, name)(x * x + 1), lambda x: getattr(torch, name)(x * x + 1)


@step()
def activation(p, x):
    require(x.dtype in FLOATS)
    form = p.rng.choice(["none", "tanh", "silu"])
    if form == "silu":
        return [x], ops.silu, functional.silu
    return [x], lambda x: ops.gelu(x, form), lambda x: functional.gelu(x, approximate=form)


@step("never", jumps=True)
def kinked(p, x):
    require(x.dtype != torch.bool)
    name = p.rng.choice(["abs", "relu", "floor", "ceil", "round", "sign"])
    return [x], getattr(ops, name), getattr(torch, name)


@step("rarely")
def arithmetic(p, x):
    require(x.dtype != torch.bool)
    name = p.rng.choice(["add", "subtract", "multiply"])
    return partner(p, x), getattr(ops, name), getattr(torch, name)


@step("rarely")
def with_number(p, x):
    require(x.dtype != torch.bool)
    number = p.rng.choice([2, 3, 0.5, -1.5])
    f = p.rng.choice([lambda x: x * number, lambda x: x + number, lambda x: number - x])
    return [x], f, f


@step()
def divide(p, x):
    require(x.dtype in FLOATS)
    return partner(p, x), *[lambda a, b: a / (b * b + 1)] * 2


@step("never", jumps=True)
def extreme_of_two(p, x):
    name = p.rng.choice(["maximum", "minimum"])
    return partner(p, x), getattr(ops, name), getattr(torch, name)


@step("never", jumps=True)
def compare(p, x):
    name = p.rng.choice(["less", "greater_equal", "not_equal"])
    return partner(p, x), getattr(ops, name), getattr(torch, name)


@step("never", jumps=True)
def clip(p, x):
    require(x.dtype in FLOATS)
    return [x], lambda x: ops.clip(x, -0.5, 1), lambda x: torch.clamp(x, -0.5, 1)


@step("never")
def where(p, x):
    a, b = partner(p, x)
    shape = broadcastable(p, np.broadcast_shapes(a.shape, b.shape))
    return [p.operand(shape, torch.bool), a, b], ops.where, torch.where


@step("rarely")
def to_float(p, x):
    dtype = p.rng.choice(FLOATS)
    return [x], lambda x: ops.astype(x, name_of(dtype)), lambda x: p.cast(x, dtype)


@step("never", jumps=True)
def to_integer(p, x):
    dtype = p.rng.choice([torch.int32, torch.int64, torch.bool])
    return [x], lambda x: ops.astype(x, name_of(dtype)), lambda x: x.to(dtype)


@step("never")
def stop_gradient(p, x):
    return [x], ops.stop_gradient, torch.detach


@step("rarely")
def sum_(p, x):
    axes, keep = some_axes(p, x), p.rng.random() < 0.5
    return [x], lambda x: ops.sum(x, axes, keepdims=keep), lambda x: x.sum(axes, keep)


@step()
def prod(p, x):
    axis = an_axis(p, x)
    require(x.shape[axis] < 10)
    return [x], lambda x: ops.prod(x, axis), lambda x: x.prod(axis)


@step()
def mean(p, x):
    require(x.dtype in FLOATS)
    axes, keep = some_axes(p, x, 1), p.rng.random() < 0.5
    return [x], lambda x: ops.mean(x, axes, keep), lambda x: x.mean(axes, keep)


@step()
def var(p, x):
    require(x.dtype in FLOATS and x.size)
    axes, correction = some_axes(p, x, 2), p.rng.randint(0, 1)
    return [x], lambda x: ops.var(x, axes, correction), lambda x: x.var(axes, correction=correction)


@step("never", jumps=True)
def extreme(p, x):
    name, axes, keep = p.rng.choice(["max", "min"]), some_axes(p, x, 1), p.rng.random() < 0.5
    ours, theirs = getattr(ops, name), getattr(torch, "a" + name)
    return [x], lambda x: ours(x, axes, keep), lambda x: theirs(x, axes, keep)


@step("never", jumps=True)
def position_of_extreme(p, x):
    require(x.dtype != torch.bool)
    name = p.rng.choice(["argmax", "argmin"])
    axis = None if x.size and p.rng.random() < 0.2 else an_axis(p, x, 1)
    return [x], lambda x: getattr(ops, name)(x, axis), lambda x: getattr(torch, name)(x, axis)


@step("never", jumps=True)
def any_or_all(p, x):
    name, axis = p.rng.choice(["any", "all"]), an_axis(p, x)
    return [x], lambda x: getattr(ops, name)(x > 0, axis), lambda x: getattr(x > 0, name)(axis)


@step("never")
def reshape(p, x):
    shape = list(x.shape)
    for _ in range(p.rng.randint(1, 3)):
        at = p.rng.randint(0, len(shape))
        count = p.rng.choice([1, 2, 2, 3])
        merged = math.prod(shape[at : at + count])
        part = p.rng.choice(divisors(merged))
        shape[at : at + count] = p.rng.choice([[merged], [part, merged // part]])
    require(len(shape) <= 5)
    return [x], lambda x: ops.reshape(x, shape), lambda x: x.reshape(shape)


@step("never")
def permute_dims(p, x):
    require(x.ndim > 1)
    order = p.rng.sample(range(x.ndim), x.ndim)
    return [x], lambda x: ops.permute_dims(x, order), lambda x: x.permute(order)


@step("never")
def broadcast_to(p, x):
    require(x.ndim < 4)
    axis, extent = p.rng.randint(0, x.ndim), p.extent()
    shape = (*x.shape[:axis], extent, *x.shape[axis:])
    return (
        [x],
        lambda x: ops.broadcast_to(ops.expand_dims(x, axis), shape),
        lambda x: x.unsqueeze(axis).expand(shape),
    )


@step("never")
def slice_(p, x):
    def key_for(n):
        ends = sorted(p.rng.randint(0, n) for _ in range(2))
        steps = p.rng.choice([2, 3, -1, -2])
        keys = [slice(None), slice(*ends), slice(ends[0], None), slice(None, None, steps)]
        return p.rng.choice([*keys, p.rng.randrange(-n, n)] if n else keys)

    key = tuple(map(key_for, x.shape))
    positions = torch.from_numpy(np.array(np.arange(x.size).reshape(x.shape)[key]))
    return [x], lambda x: x[key], lambda x: x.reshape(-1)[positions]


@step("never")
def concat(p, x):
    axis = an_axis(p, x)
    extents = [p.rng.choice([x.shape[axis], p.extent()]) for _ in range(p.rng.randint(1, 2))]
    parts = [x, *(p.operand(with_extent(x.shape, axis, n), x.dtype) for n in extents)]
    p.rng.shuffle(parts)
    return parts, lambda *parts: ops.concat(parts, axis), lambda *parts: torch.cat(parts, axis)


@step("never")
def stack(p, x):
    require(x.ndim < 4)
    axis, parts = p.rng.randint(-1, x.ndim), [x, p.operand(x.shape, x.dtype)]
    return parts, lambda *parts: ops.stack(parts, axis), lambda *parts: torch.stack(parts, axis)


@step("never")
def pad(p, x):
    require(x.ndim and x.size)
    widths = [(p.rng.choice([0, 0, 1, 3]), p.rng.choice([0, 0, 2])) for _ in x.shape]
    flat, value = [n for pair in widths[::-1] for n in pair], p.rng.randint(0, 1)
    return [x], lambda x: ops.pad(x, widths, value), lambda x: functional.pad(x, flat, value=value)


@step("never")
def triangle(p, x):
    require(x.ndim > 1)
    name, k = p.rng.choice(["tril", "triu"]), p.rng.randint(-2, 2)
    return [x], lambda x: getattr(ops, name)(x, k), lambda x: getattr(torch, name)(x, k)


@step("rarely")
def plus_positions(p, x):
    require(x.ndim)
    n = x.shape[-1]
    return [x], lambda x: x + ops.arange(3, 3 - n, -1), lambda x: x + (3 - torch.arange(n))


@step("rarely")
def matmul(p, x):
    require(x.ndim and x.dtype in (*FLOATS, torch.int64, torch.int32))
    batch = broadcastable(p, x.shape[:-2])
    if p.rng.random() < 0.3:
        shape = (*batch, p.extent(), x.shape[-min(x.ndim, 2)])
        return [p.operand(shape, x.dtype), x], ops.matmul, torch.matmul
    shape = x.shape[-1:] if p.rng.random() < 0.15 else (*batch, x.shape[-1], p.extent())
    return [x, p.operand(shape, x.dtype)], ops.matmul, torch.matmul


@step("rarely")
def linear(p, x):
    require(x.ndim and x.dtype in FLOATS)
    n = p.extent()
    shapes = [(n, x.shape[-1]), (n,)][: p.rng.randint(1, 2)]
    operands = [x, *(p.operand(shape, x.dtype) for shape in shapes)]
    return operands, ops.linear, lambda x, weight, *bias: sum(bias, x @ weight.T)


@step("rarely")
def grouped_mm(p, x):
    require(x.ndim == 2 and x.dtype in FLOATS)
    count = p.rng.randint(1, 7)
    ends = np.sort([p.rng.randint(0, x.shape[0]) for _ in range(count - 1)] + [x.shape[0]])
    group = torch.from_numpy(np.searchsorted(ends, np.arange(x.shape[0]), "right"))
    weights = p.operand((count, x.shape[1], p.extent()), x.dtype)
    operands = [x, weights, p.input(torch.from_numpy(ends), torch.int32)]
    return operands, ops.grouped_mm, lambda x, w, _: (x[:, :, None] * w[group]).sum(1)


@step()
def softmax(p, x):
    require(x.dtype in FLOATS)
    name, axis = p.rng.choice(["softmax", "log_softmax"]), an_axis(p, x)
    return [x], lambda x: getattr(ops, name)(x, axis), lambda x: getattr(torch, name)(x, axis)


@step()
def norm(p, x):
    require(x.ndim and x.shape[-1] and x.dtype in FLOATS)
    name, count = p.rng.choice([("layer_norm", 2), ("layer_norm", 0), ("rms_norm", 1)])
    return (
        [x, *(p.operand(x.shape[-1:], x.dtype) for _ in range(count))],
        lambda x, *affine: getattr(ops, name)(x, *affine, eps=0.1),
        lambda x, *affine: getattr(functional, name)(x, x.shape[-1:], *affine, eps=0.1),
    )


@step()
def cross_entropy(p, x):
    require(x.ndim and x.size and x.dtype in FLOATS)
    options = {
        "ignore_index": p.rng.choice([-100, 0]),
        "label_smoothing": p.rng.choice([0.0, 0.25]),
        "reduction": p.rng.choice(["mean", "sum", "none"]),
    }

    def theirs(x, labels):
        flat = x.reshape(-1, x.shape[-1])
        loss = functional.cross_entropy(flat, labels.reshape(-1).long(), **options)
        return loss.reshape(labels.shape) if options["reduction"] == "none" else loss

    labels = p.indices(x.shape[:-1], x.shape[-1])
    return [x, labels], lambda *operands: ops.cross_entropy(*operands, **options), theirs


@step()
def attention(p, q):
    require(q.ndim in (3, 4) and q.size and q.dtype in FLOATS)
    *batch, heads, length, size = q.shape
    groups, form = p.rng.choice(divisors(heads)), p.rng.choice(["plain", "causal", "bool", "float"])
    keys = length if form == "causal" else p.extent() or 1
    shapes = [(*batch, heads // groups, keys, n) for n in (size, p.extent() or 1)]
    operands = [q, *(p.operand(shape, q.dtype) for shape in shapes)]
    if form in ("bool", "float"):
        shape = p.rng.choice([(length, keys), (heads, 1, keys), (*batch, heads, length, keys)])
        operands.append(p.operand(shape, torch.bool if form == "bool" else q.dtype))
    p.new_stream()

    def theirs(q, k, v, mask=None):
        k, v = (x.repeat_interleave(groups, -3) for x in (k, v))
        scores = q @ k.mT / math.sqrt(size)
        if form == "causal":
            mask = torch.ones(length, keys, dtype=torch.bool).tril()
        if form in ("plain", "float"):
            return torch.softmax(scores if mask is None else scores + mask, -1) @ v
        live = mask.any(-1, keepdim=True)
        return torch.softmax(scores.masked_fill(~mask & live, -math.inf), -1) * live @ v

    def ours(q, k, v, mask=None):
        return ops.attention(q, k, v, causal=form == "causal", mask=mask)

    return operands, ours, theirs


@step("rarely")
def dropout(p, x):
    require(x.dtype in FLOATS)
    seed, positions = p.rng.randrange(2**40), np.arange(x.size).reshape(x.shape)
    keep = torch.as_tensor(numpy_bits(16, seed, p.new_stream(), positions) >= 2**15)
    return [x], lambda x: ops.dropout(x, 0.5, seed), lambda x: x * keep * 2


@step("never")
def take(p, x):
    axis = an_axis(p, x, 1) % x.ndim
    index = p.indices(p.shape(0, 2 if x.ndim < 4 else 1), x.shape[axis], negative=True)
    return (
        [x, index],
        lambda x, index: ops.take(x, index, axis),
        lambda x, index: x[(slice(None),) * axis + (index.long(),)],
    )


@step("never")
def embedding(p, x):
    require(x.ndim == 2 and x.shape[0])
    return [p.indices(p.shape(1, 2), x.shape[0]), x], ops.embedding, lambda i, x: x[i.long()]


@step("never")
def take_along_axis(p, x):
    axis = an_axis(p, x, 1)
    return (
        [x, p.indices(with_extent(x.shape, axis, p.extent()), x.shape[axis])],
        lambda x, index: ops.take_along_axis(x, index, axis),
        lambda x, index: x.gather(axis, index.long()),
    )


@step("never")
def scatter(p, x):
    axis = an_axis(p, x, 1)
    shape = [p.rng.choice([n, n, p.rng.randint(min(n, 1), n)]) for n in x.shape]
    distinct = np.argsort(p.data.random(with_extent(shape, axis, x.shape[axis])), axis)
    index = p.input(torch.from_numpy(distinct.take(range(shape[axis]), axis)), torch.int64)
    return (
        [x, index, p.operand(index.shape, x.dtype)],
        lambda x, index, src: ops.scatter(x, index, src, axis),
        lambda x, index, src: x.scatter(axis, index, src),
    )


@step("rarely")
def scatter_add(p, x):
    axis = an_axis(p, x, 1)
    index = p.indices(with_extent(x.shape, axis, p.extent()), x.shape[axis])
    return (
        [x, index, p.operand(index.shape, x.dtype)],
        lambda x, index, src: ops.scatter_add(x, index, src, axis),
        lambda x, index, src: x.scatter_add(axis, index.long(), src),
    )


def a_window(p, x):
    """Run-time starts, some past the end; the sizes; and the slices that they come to."""
    require(x.ndim)
    sizes = [p.rng.choice([n, p.rng.randint(min(n, 1), n)]) for n in x.shape]
    starts = [p.rng.randint(0, n) for n in x.shape]
    firsts = [min(start, n - size) for start, n, size in zip(starts, x.shape, sizes, strict=True)]
    window = tuple(slice(first, first + size) for first, size in zip(firsts, sizes, strict=True))
    return p.input(torch.tensor(starts), torch.int32), sizes, window


@step("never")
def dynamic_slice(p, x):
    starts, sizes, window = a_window(p, x)
    return [x, starts], lambda x, at: ops.dynamic_slice(x, at, sizes), lambda x, _: x[window]


@step("never")
def dynamic_update_slice(p, x):
    starts, sizes, window = a_window(p, x)

    def theirs(x, update, _):
        result = x.clone()
        result[window] = update
        return result

    return [x, p.operand(tuple(sizes), x.dtype), starts], ops.dynamic_update_slice, theirs


@step("rarely")
def cumulative_sum(p, x):
    axis = an_axis(p, x)
    return [x], lambda x: ops.cumulative_sum(x, axis), lambda x: x.cumsum(axis)


@step("never", jumps=True)
def sort(p, x):
    axis, descending, part = an_axis(p, x), p.rng.random() < 0.5, p.rng.randint(0, 1)
    return (
        [x],
        lambda x: (ops.sort, ops.argsort)[part](x, axis, descending),
        lambda x: x.sort(dim=axis, descending=descending, stable=True)[part],
    )


@step("never", jumps=True)
def topk(p, x):
    axis, part = an_axis(p, x), p.rng.randint(0, 1)
    k = min(p.rng.choice([0, 1, 1, 2, 2, 3]), x.shape[axis])
    return (
        [x],
        lambda x: ops.topk(x, k, axis)[part],
        lambda x: x.sort(dim=axis, descending=True, stable=True)[part].narrow(axis, 0, k),
    )


@step("never")
def reshard(p, x):
    mesh, spec = x.mesh, random_spec(p.rng, x.mesh, x.shape)
    return [x], lambda x: ops.reshard(x, spec, mesh), torch.clone


@step("never")
def by_hand(p, x):
    """A device axis, a Stream axis, a split that pads, and any order in memory."""
    require(x.ndim and x.size)
    mesh, name = x.mesh, p.rng.choice(x.mesh.axes)
    cut, split = (p.rng.randrange(x.ndim + more) for more in (0, 1))
    factor, streams = p.rng.randint(2, 4), p.rng.random() < 0.4
    order, inner = p.rng.sample(range(x.ndim), x.ndim), p.rng.random() < 0.3

    def ours(x):
        y = ops.maximum(x, x).set_device_mesh(mesh).split(cut, mesh.extent(name), inner)
        y.axis(cut + inner).parallelize(ParallelType.of_mesh_axis(name))
        if split != cut + inner:
            y.split(split, factor, inner=not streams)
            y.axis(split).parallelize(ParallelType.Stream if streams else ParallelType.Serial)
        return y.set_allocation_domain([y.logical_domain[axis] for axis in order])

    return [x], ours, torch.clone


@step("never")
def hand_over(p, x):
    mesh = p.mesh = p.rng.choice(p.meshes)
    spec = random_spec(p.rng, mesh, x.shape)
    return [x], lambda x: ops.reshard(x, spec, mesh), torch.clone
