"""The fixed memory-bound cases, each written for fuser_dist and for PyTorch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import fuser_dist as fuser
from fuser_dist import ops

HEAD = 128


class Program(NamedTuple):
    """`inputs` has a letter for each argument: x is [rows, columns], v the same but positive, X has
    twice the columns, w is [columns], a is [rows, 1, HEAD / 2] and l has a label for each row.
    `moved` is the least traffic, in tensors of [rows, columns]."""

    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    inputs: str
    moved: float
    backward: bool = False  # only the pullback is timed
    random: bool = False  # the two sides draw different masks, so their values differ


def _residual_norm(x, residual, bias, w, b):
    y = residual + ops.dropout(x + bias, 0.1, 1)
    return y, ops.layer_norm(y, w, b)


def _torch_residual_norm(x, residual, bias, w, b):
    y = residual + F.dropout(x + bias, 0.1)
    return y, F.layer_norm(y, w.shape, w, b)


def _swiglu(xp):
    def swiglu(x):
        half = x.shape[1] // 2
        return (F if xp is torch else ops).silu(x[:, :half]) * x[:, half:]

    return swiglu


def _rotary(xp):
    def rotary(x, cos, sin):
        heads = x.reshape(x.shape[0], -1, HEAD)
        a, b = heads[..., : HEAD // 2], heads[..., HEAD // 2 :]
        return xp.concat([a * cos - b * sin, b * cos + a * sin], -1)

    return rotary


def _adamw(xp):
    def adamw(p, g, m, v):
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        return p - 1e-3 * (m * 1.5 / (xp.sqrt(v * 2.5) + 1e-8) + 0.01 * p), m, v

    return adamw


def _loss_and_gradient(x, labels):
    return fuser.value_and_grad(ops.cross_entropy)(x, labels)


def _torch_loss_and_gradient(x, labels):
    gradient, loss = torch.func.grad_and_value(F.cross_entropy)(x, labels)
    return loss, gradient


_FORWARD = {
    "softmax": Program(ops.softmax, lambda x: F.softmax(x, -1), "x", 2),
    "layer_norm": Program(ops.layer_norm, lambda x, w, b: F.layer_norm(x, w.shape, w, b), "xww", 2),
    "rms_norm": Program(ops.rms_norm, lambda x, w: F.rms_norm(x, w.shape, w, 1e-6), "xw", 2),
}
PROGRAMS = {
    **_FORWARD,
    **{f"{name}_backward": p._replace(moved=3, backward=True) for name, p in _FORWARD.items()},
    "cross_entropy": Program(ops.cross_entropy, lambda x, y: F.cross_entropy(x, y), "xl", 1),
    "cross_entropy_gradient": Program(_loss_and_gradient, _torch_loss_and_gradient, "xl", 2),
    "residual_norm": Program(_residual_norm, _torch_residual_norm, "xxwww", 4, random=True),
    "swiglu": Program(_swiglu(ops), _swiglu(torch), "X", 3),
    "rotary": Program(_rotary(ops), _rotary(torch), "xaa", 2),
    "adamw": Program(_adamw(ops), _adamw(torch), "xxxv", 7),
    "row_sum": Program(lambda x: ops.sum(x, 1), lambda x: x.sum(1), "x", 1),
    "column_sum": Program(lambda x: ops.sum(x, 0), lambda x: x.sum(0), "x", 1),
    "transpose": Program(lambda x: ops.relu(x).T, lambda x: F.relu(x).T.contiguous(), "x", 2),
}


class Case(NamedTuple):
    name: str
    dtype: str
    rows: int
    columns: int

    @property
    def program(self) -> Program:
        return PROGRAMS[self.name]

    @property
    def nbytes(self) -> int:
        return int(
            self.program.moved * self.rows * self.columns * getattr(torch, self.dtype).itemsize
        )

    def shapes(self) -> list[tuple[int, ...]]:
        rows, columns = self.rows, self.columns
        other = {"X": (rows, 2 * columns), "w": (columns,), "a": (rows, 1, HEAD // 2), "l": (rows,)}
        return [other.get(letter, (rows, columns)) for letter in self.program.inputs]

    def inputs(self) -> list[torch.Tensor]:
        def make(letter: str, shape: tuple[int, ...]) -> torch.Tensor:
            if letter == "l":
                return torch.randint(self.columns, shape, device="cuda")
            draw = torch.rand if letter == "v" else torch.randn
            return draw(shape, dtype=getattr(torch, self.dtype), device="cuda")

        return list(map(make, self.program.inputs, self.shapes()))

    def __str__(self) -> str:
        return f"{self.name} {self.dtype} {self.rows}x{self.columns}"


_H, _F = "bfloat16", "float32"
_TABLE = {
    "softmax": [
        (_H, 32768, 768),
        (_H, 16384, 4096),
        (_H, 4096, 32768),
        (_H, 1024, 131072),
        (_H, 2048, 50257),
        (_F, 4096, 2048),
        (_F, 476, 262144),
    ],
    "softmax_backward": [(_H, 16384, 2048), (_H, 2048, 65536), (_F, 4096, 8191)],
    "layer_norm": [
        (_H, 65536, 768),
        (_H, 2048, 12288),
        (_H, 2048, 65536),
        (_F, 16384, 4096),
        (_F, 16384, 1025),
    ],
    "layer_norm_backward": [
        (_H, 65536, 768),
        (_H, 16384, 4096),
        (_H, 8192, 12288),
        (_F, 8192, 2048),
        (_F, 8192, 5001),
    ],
    "rms_norm": [(_H, 4096, 4096), (_H, 8192, 16384), (_F, 8192, 8192), (_H, 16384, 3001)],
    "rms_norm_backward": [(_H, 32768, 2048), (_H, 8192, 8192), (_F, 16384, 4096)],
    "cross_entropy": [(_H, 4096, 32000), (_H, 4096, 50257), (_F, 1024, 128256)],
    "cross_entropy_gradient": [(_H, 1920, 128256), (_F, 2048, 32000)],
    "residual_norm": [(_H, 16384, 1024), (_H, 2048, 12288), (_F, 8192, 4096)],
    "swiglu": [(_H, 4096, 14336), (_F, 1024, 11008)],
    "rotary": [(_H, 8192, 4096), (_F, 16384, 2048)],
    "adamw": [(_F, 8192, 4096), (_H, 4096, 4096)],
    "row_sum": [(_H, 16384, 4096), (_F, 256, 262144)],
    "column_sum": [(_H, 2048, 12288), (_F, 131072, 768)],
    "transpose": [(_H, 16384, 4096), (_F, 2048, 12288), (_H, 8191, 4099)],
}
CASES = [Case(name, *row) for name, rows in _TABLE.items() for row in rows]
