"""The block without dropout in plain NumPy, with its backward written by hand, for self-checks."""

from collections.abc import Callable
from typing import Any

import numpy as np

Step = tuple[np.ndarray, Callable[[np.ndarray], Any]]  # a result and its pullback


def reference_block(
    x: np.ndarray, p: dict[str, np.ndarray], cotangent: np.ndarray, *, heads: int
) -> dict[str, np.ndarray]:
    """The "output", and the gradients of "x" and of each parameter."""
    found: dict[str, np.ndarray] = {}

    def linear(x: np.ndarray, name: str) -> Step:
        def back(g: np.ndarray) -> Any:
            found[name + "_w"] = np.tensordot(g, x, ((0, 1), (0, 1)))
            found[name + "_b"] = g.sum((0, 1))
            return g @ p[name + "_w"]

        return x @ p[name + "_w"].T + p[name + "_b"], back

    def norm(x: np.ndarray, name: str) -> Step:
        deviation = np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        unit = (x - x.mean(-1, keepdims=True)) / deviation

        def back(g: np.ndarray) -> Any:
            found[name + "_w"], found[name + "_b"] = (g * unit).sum((0, 1)), g.sum((0, 1))
            g = g * p[name + "_w"]
            along = unit * (g * unit).mean(-1, keepdims=True)
            return (g - g.mean(-1, keepdims=True) - along) / deviation

        return unit * p[name + "_w"] + p[name + "_b"], back

    def gelu(x: np.ndarray, _: str) -> Step:
        root = np.sqrt(2 / np.pi)
        t = np.tanh(root * (x + 0.044715 * x**3))
        slope = (1 + t + x * (1 - t * t) * root * (1 + 3 * 0.044715 * x * x)) / 2
        return x * (1 + t) / 2, lambda g: g * slope

    def attend(qkv: np.ndarray, _: str) -> Step:
        batch, tokens = qkv.shape[:2]
        q, k, v = qkv.reshape(batch, tokens, 3, heads, -1).transpose(2, 0, 3, 1, 4)
        scale = q.shape[-1] ** -0.5
        weights = np.exp(q @ k.mT * scale) * np.tri(tokens)
        weights /= weights.sum(-1, keepdims=True)

        def back(g: np.ndarray) -> Any:
            g = g.reshape(batch, tokens, heads, -1).swapaxes(1, 2)
            dw = g @ v.mT
            ds = weights * (dw - (dw * weights).sum(-1, keepdims=True)) * scale
            parts = np.stack([ds @ k, ds.mT @ q, weights.mT @ g])
            return parts.transpose(1, 3, 0, 2, 4).reshape(qkv.shape)

        return (weights @ v).swapaxes(1, 2).reshape(batch, tokens, -1), back

    branches: list[list[tuple[Callable[..., Step], str]]] = [
        [(norm, "ln1"), (linear, "qkv"), (attend, ""), (linear, "out")],
        [(norm, "ln2"), (linear, "up"), (gelu, ""), (linear, "down")],
    ]
    tapes: list[list[Any]] = []
    for branch in branches:
        y = x
        tapes.append([])
        for layer, name in branch:
            y, back = layer(y, name)
            tapes[-1].append(back)
        x = x + y
    for tape in reversed(tapes):
        g = cotangent
        for back in reversed(tape):
            g = back(g)
        cotangent = cotangent + g
    return found | {"output": x, "x": cotangent}
