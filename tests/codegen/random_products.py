"""Seeded programs that start with a product in half precision, and go on with what may fuse."""

import numpy as np
import torch

from fuser_dist import ops
from tests.codegen.random_programs import Program
from tests.support import BF16

ROWS = [8, 33, 64, 127, 136, 264, 391]
COLUMNS = [16, 48, 80, 128, 208, 272, 400]
TERMS = [8, 24, 64, 72, 136, 328]


class ProductProgram(Program):
    dtype_choices = ([BF16], [np.float16], [BF16, BF16, np.float32])

    def start(self):
        rng = self.rng
        m, n, k = map(rng.choice, (ROWS, COLUMNS, TERMS))
        kind = rng.choice(["plain", "plain", "rows", "batch", "grouped"])
        count = rng.choice([2, 3])
        left = (count, m // 2, k) if kind in ("rows", "batch") else (m, k)
        right = (count, k, n) if kind in ("batch", "grouped") else (k, n)
        a, b = self.matrices(left, 1), self.matrices(right, k**-0.5)
        self.names.append(kind)
        if kind != "grouped":
            wide = rng.choice([None, None, self.dtypes[-1]])
            return self.add(lambda a, b: ops.matmul(a, b, out_dtype=wide), torch.matmul, a, b)

        def theirs(x, weights, ends):
            group = (torch.arange(m)[:, None] >= ends).sum(1, keepdim=True)
            return sum((group == e) * (x @ weights[e]) for e in range(count))

        ends = np.sort(self.data.choice([0, 1, m // 3, m // 2, m - 1, m, m], count))
        return self.add(ops.grouped_mm, theirs, a, b, self.argument(ends.astype(np.int32)))

    def matrices(self, shape, scale):
        """Row-major or column-major, with aligned rows or columns that may have gaps between."""
        turned = self.rng.random() < 0.5
        *batch, rows, columns = (*shape[:-2], *shape[:-3:-1]) if turned else shape
        padded = -(-columns // 8) * 8 + self.rng.choice([0, 0, 8])
        values = self.data.normal(size=(*batch, rows, padded)) * scale
        array = values.astype(self.dtypes[0])[..., :columns]
        return self.argument(array.swapaxes(-1, -2) if turned else array)

    def fresh(self, shape):
        if self.rng.random() < 0.15:
            return super().fresh(shape)
        dense = self.data.normal(size=tuple(shape)).astype(self.rng.choice(self.dtypes))
        return self.argument(dense)

    def moves(self):
        smooth = [self.unary, self.binary, self.binary, self.binary, self.cast, self.gelu]
        smooth += [self.gate, self.gate, self.spread, self.column_mean, self.column_mean]
        smooth += [self.rng.choice([self.permute, self.slice, self.pad, self.take, self.rotate])]
        return smooth if self.gradients else [*smooth, self.where]

    def gelu(self, at, shape):
        def theirs(x):
            return torch.nn.functional.gelu(x, approximate="tanh")

        return self.add(lambda x: ops.gelu(x, "tanh"), theirs, at)

    def gate(self, at, shape):
        n = shape[-1] // 2
        if not n:
            return self.unary(at, shape)
        pair = (lambda x, xp=xp: xp.tanh(x[..., :n]) * x[..., n : 2 * n] for xp in (ops, torch))
        return self.add(*pair, at)

    def spread(self, at, shape):
        pair = (
            lambda x, y, xp=xp: xp.concat([x * xp.tanh(y), x + y], axis=-1) for xp in (ops, torch)
        )
        return self.add(*pair, at, self.partner(shape))

    def column_mean(self, at, shape):
        axes = tuple(range(max(len(shape) - 1, 1)))
        return self.add(lambda x: ops.mean(x, axes), lambda x: x.mean(axes), at)
