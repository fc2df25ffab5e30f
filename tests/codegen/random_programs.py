"""Seeded programs with extents that reach vectors, tiles, clusters and split reductions.

Each step is a pair of functions, ours and PyTorch's. All are continuous and well conditioned, so
that a rounding stays small, and those of a program with gradients are smooth.
"""

import math
import random

import numpy as np
import torch

import fuser_dist as fuser
from fuser_dist import ops
from tests.support import BF16

SHORT = [2, 3, 5, 8, 8, 16, 24, 33]
MIDDLE = [40, 64, 67, 96, 130, 256, 264]
LONG = [1024, 1031, 2049, 2560, 4099, 8200, 12288]
LONGEST = [20001, 32768, 66000]
SHAPES = [(SHORT, LONG), (SHORT, LONG), (MIDDLE, MIDDLE), (MIDDLE, MIDDLE), (LONG, SHORT)]
SHAPES += [(SHORT, SHORT, MIDDLE), (SHORT, MIDDLE, SHORT), (SHORT[:4], LONGEST), (LONGEST,)]
DTYPES = [[np.float32], [np.float32], [BF16], [np.float16, np.float32], [np.float64, np.float32]]


def _shape(rng):
    return tuple(rng.choice(extents) for extents in rng.choice(SHAPES))


class Program:
    dtype_choices = DTYPES

    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        self.data, self.dtypes = np.random.default_rng(seed), rng.choice(self.dtype_choices)
        self.gradients, self.donates = rng.random() < 0.25, rng.random() < 0.3
        self.arrays, self.leaves, self.steps, self.values, self.names = [], [], [], [], []
        self.last, moves = self.start(), self.moves()
        for _ in range(rng.randint(2, 4 if self.gradients else 8)):
            at = self.last if rng.random() < 0.7 else rng.choice(self.floats())
            move = rng.choice(moves if self.values[at].ndim else moves[:3])
            self.last = move(at, tuple(self.values[at].shape))
            self.names.append(f"{self.last} = {move.__name__}({at})")
        made = [i for i in self.floats() if self.steps[i][0]]
        self.outputs = sorted({self.last, *rng.sample(made, min(len(made), rng.randint(0, 3)))})
        self.weights = [self.fresh(self.values[i].shape) for i in self.outputs * self.gradients]

    def start(self):
        return self.fresh(_shape(self.rng))

    def moves(self):
        """The first three must also take scalars."""
        smooth = [self.unary, self.binary, self.binary, self.norm, self.norm, self.reduce]
        smooth += [self.permute, self.slice, self.concat, self.rotate, self.pad, self.reshape]
        smooth += [self.take, self.scatter, self.scan, self.cast, self.matmul]
        return smooth if self.gradients else [*smooth, self.sort, self.where, self.update]

    def __str__(self):
        shapes = {i: tuple(value.shape) for i, value in enumerate(self.values)}
        given = [(str(array.dtype), array.strides) for array in self.arrays]
        return f"{self.names} -> {self.outputs}, {shapes}, {given}"

    def floats(self):
        return [i for i, value in enumerate(self.values) if value.is_floating_point()]

    def argument(self, array):
        wide = array.astype(np.int64 if array.dtype.kind == "i" else np.float64)
        self.leaves.append(torch.tensor(wide.copy(), requires_grad=wide.dtype.kind == "f"))
        self.values.append(self.leaves[-1])
        self.steps.append((None, len(self.arrays)))
        self.arrays.append(array)
        return len(self.values) - 1

    def fresh(self, shape):
        """An argument that is dense, misaligned, column-major, or a part of longer rows."""
        dense = self.data.normal(size=tuple(shape)).astype(self.rng.choice(self.dtypes))
        kind, extra = self.rng.randrange(9) * bool(shape), self.rng.choice([1, 2, 4, 8])
        if kind == 1:
            array = np.empty(dense.size + extra, dense.dtype)[extra:].reshape(shape)
        elif kind == 2:
            array = np.empty((*shape[:-1], shape[-1] + extra), dense.dtype)[..., :-extra]
        else:
            array = np.empty(shape, dense.dtype, order="F" if kind == 3 else "C")
        array[...] = dense
        return self.argument(array)

    def indices(self, shape, count):
        dtype = self.rng.choice([np.int32, np.int64])
        return self.argument(self.data.integers(count, size=shape).astype(dtype))

    def add(self, ours, theirs, *operands):
        self.values.append((theirs or ours)(*(self.values[i] for i in operands)))
        self.steps.append((ours, operands))
        return len(self.values) - 1

    def partner(self, shape):
        same = [i for i in self.floats() if self.values[i].shape == shape]
        return self.rng.choice(same) if same and self.rng.random() < 0.6 else self.fresh(shape)

    def axis(self, shape):
        return self.rng.choice([len(shape) - 1, *range(len(shape))])

    def unary(self, at, shape):
        name = self.rng.choice(["tanh", "sigmoid", "erf", "negative"])
        return self.add(getattr(ops, name), getattr(torch, name), at)

    def cast(self, at, shape):
        dtype = self.rng.choice(self.dtypes)
        return self.add(lambda x: ops.astype(x, dtype), lambda x: x + 0, at)

    def binary(self, at, shape):
        other = self.partner(tuple(n if self.rng.random() < 0.75 else 1 for n in shape))
        if self.rng.random() < 0.5:
            return self.add(lambda x, y: x + y * 0.5, None, at, other)
        return self.add(lambda x, y: x * ops.tanh(y), lambda x, y: x * y.tanh(), at, other)

    def where(self, at, shape):
        mask, other = self.indices(shape[: self.axis(shape) + 1], 2), self.partner(shape)
        key = (..., *[None] * (len(shape) - self.values[mask].ndim))
        pair = (lambda m, x, y, xp=xp: xp.where(m[key] > 0, y, x) for xp in (ops, torch))
        return self.add(*pair, mask, at, other)

    def norm(self, at, shape):
        axis = self.axis(shape)
        if self.rng.random() < 0.4:
            return self.add(lambda x: ops.log_softmax(x, axis), lambda x: x.log_softmax(axis), at)

        def norm(x, xp):
            x = x - xp.mean(x, axis=axis, keepdims=True)
            return x * xp.rsqrt(xp.mean(xp.square(x), axis=axis, keepdims=True) + 1)

        return self.add(lambda x: norm(x, ops), lambda x: norm(x, torch), at)

    def reduce(self, at, shape):
        axes = tuple({self.axis(shape) for _ in range(self.rng.choice([1, 1, 1, 2]))})
        options = {"axis": axes, "keepdims": self.rng.random() < 0.7}
        if not self.gradients and self.rng.random() < 0.3:
            return self.add(lambda x: ops.max(x, **options), lambda x: x.amax(**options), at)
        return self.add(lambda x: ops.mean(x, **options), lambda x: x.mean(**options), at)

    def matmul(self, at, shape):
        if shape[-1] > 300 or math.prod(shape[:-1]) > 3000:
            return self.unary(at, shape)
        weight, scale = self.fresh((self.rng.choice([1, 40, shape[-1]]), shape[-1])), shape[-1]

        def ours(x, w):
            return ops.linear(x, ops.astype(w, x.dtype)) / scale

        return self.add(ours, lambda x, w: x @ w.T / scale, at, weight)

    def permute(self, at, shape):
        order = self.rng.sample(range(len(shape)), len(shape))
        return self.add(lambda x: ops.permute_dims(x, order), lambda x: x.permute(order), at)

    def reshape(self, at, shape):
        size = math.prod(shape)
        rows = self.rng.choice([n for n in (1, 2, 3, 8, *shape) if size % n == 0])
        return self.add(lambda x: x.reshape((rows, size // rows)), None, at)

    def slice(self, at, shape):
        axis = self.axis(shape)
        n = shape[axis]
        choices = [slice(n // 2, n), slice(0, n // 2 + 1), slice(0, n, 2), slice(None, None, -1)]
        own = self.rng.choice(choices)
        places = torch.tensor(range(n)[own])
        key = (*[slice(None)] * axis, own)
        return self.add(lambda x: x[key], lambda x: x.index_select(axis, places), at)

    def concat(self, at, shape):
        axis = self.rng.randrange(len(shape))
        length = self.rng.choice([shape[axis], *(n for n in (1, 3, 8) if n <= shape[axis])])
        parts = [at, self.partner((*shape[:axis], length, *shape[axis + 1 :]))]
        parts = self.rng.sample(parts + parts[1:] * (self.rng.random() < 0.2), 2) + parts[2:]
        return self.add(lambda *x: ops.concat(x, axis=axis), lambda *x: torch.cat(x, axis), *parts)

    def rotate(self, at, shape):
        axis, other = self.rng.randrange(len(shape)), self.partner(shape)
        cut = self.rng.choice([1, shape[axis] // 2])
        low, high = ((*[slice(None)] * axis, own) for own in (slice(cut), slice(cut, None)))
        pair = (
            lambda x, y, xp=xp: xp.concat([x[high] - y[high], x[low]], axis=axis)
            for xp in (ops, torch)
        )
        return self.add(*pair, at, other)

    def pad(self, at, shape):
        widths = [(0, 0)] * len(shape)
        axis = self.rng.randrange(len(shape))
        widths[axis] = self.rng.choice([(0, -shape[axis] % 8), (1, 2), (8, 0)])
        flat = [n for pair in widths[::-1] for n in pair]
        return self.add(
            lambda x: ops.pad(x, widths), lambda x: torch.nn.functional.pad(x, flat), at
        )

    def take(self, at, shape):
        axis = self.axis(shape)
        if self.rng.random() < 0.5:
            index = self.indices(shape[axis], shape[axis])
            pair = lambda x, i: ops.take(x, i, axis=axis), lambda x, i: x.index_select(axis, i)
            return self.add(*pair, at, index)
        pair = lambda x, i: ops.take_along_axis(x, i, axis=axis), lambda x, i: x.gather(axis, i)
        return self.add(*pair, at, self.indices(shape, shape[axis]))

    def scatter(self, at, shape):
        axis = self.axis(shape)
        own = (*shape[:axis], min(shape[axis], self.rng.choice([3, 40, 300])), *shape[axis + 1 :])
        shared = [n if i == axis or self.rng.random() < 0.4 else 1 for i, n in enumerate(own)]

        def ours(x, i, v):
            return ops.scatter_add(x, ops.broadcast_to(i, own), ops.astype(v, x.dtype), axis)

        def theirs(x, i, v):
            return x.scatter_add(axis, i.expand(own), v)

        return self.add(ours, theirs, at, self.indices(shared, shape[axis]), self.partner(own))

    def update(self, at, shape):
        axis = self.axis(shape)
        length = max(1, shape[axis] // self.rng.choice([2, 9]))
        start = self.indices((), shape[axis] - length + 1)
        new = self.partner((*shape[:axis], length, *shape[axis + 1 :]))

        def ours(x, new, start):
            starts = [start if i == axis else 0 for i in range(len(shape))]
            return ops.dynamic_update_slice(x, ops.astype(new, x.dtype), starts)

        def theirs(x, new, start):
            return x.slice_scatter(new, axis, int(start), int(start) + length)

        return self.add(ours, theirs, at, new, start)

    def scan(self, at, shape):
        axis = self.axis(shape)

        def ours(x):
            return ops.cumulative_sum(x / shape[axis] ** 0.75, axis=axis)

        return self.add(ours, lambda x: x.cumsum(axis) / shape[axis] ** 0.75, at)

    def sort(self, at, shape):
        axis = self.axis(shape)
        if shape[axis] < 3000 and self.rng.random() < 0.5:
            return self.add(lambda x: ops.sort(x, axis=axis), lambda x: x.sort(axis)[0], at)
        k = min(shape[axis], self.rng.choice([1, 2, 8]))
        return self.add(lambda x: ops.topk(x, k, axis)[0], lambda x: x.topk(k, axis)[0], at)

    def _forward(self, arguments):
        values = []
        for ours, operands in self.steps:
            values.append(ours(*(values[i] for i in operands)) if ours else arguments[operands])
        return values

    def run(self, arguments):
        """The outputs, and then the gradients of their weighted sum."""
        if not self.gradients:
            values = self._forward(arguments)
            return [values[i] for i in self.outputs]

        def loss(floats):
            values = self._forward(dict(enumerate(arguments)) | floats)
            pairs = zip(self.outputs, self.weights, strict=True)
            total = sum(ops.sum(values[i] * values[w]) for i, w in pairs)
            return total, [values[i] for i in self.outputs]

        floats = {i: arguments[i] for i in self._differentiated()}
        gradients, outputs = fuser.grad(loss, has_aux=True)(floats)
        return outputs + [gradients[i] for i in floats]

    def _differentiated(self):
        given = self.leaves[: len(self.leaves) - len(self.weights)]
        return [i for i, leaf in enumerate(given) if leaf.requires_grad]

    def wanted(self):
        results = [self.values[i] for i in self.outputs]
        if self.gradients:
            total = sum(
                (x * self.values[w]).sum() for x, w in zip(results, self.weights, strict=True)
            )
            leaves = [self.leaves[i] for i in self._differentiated()]
            results += torch.autograd.grad(total, leaves, materialize_grads=True)
        return [result.detach().numpy() for result in results]
