"""Draws the next token from logits, the same on any mesh."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

import fuser_dist as fuser
from fuser_dist import FuserError, ShardedArray, TensorView, ops


@dataclass(frozen=True)
class Sampling:
    """At a temperature of 0, the likeliest token is taken."""

    temperature: float
    top_k: int | None
    top_p: float | None
    seed: int

    def __post_init__(self) -> None:
        rules: list[tuple[str, type, Any, str]] = [
            ("temperature", Real, lambda t: 0 <= t < math.inf, "a finite number, at least 0"),
            ("top_k", Integral, lambda k: k >= 1, "None or an integer, at least 1"),
            ("top_p", Real, lambda p: 0 < p <= 1, "None or a number above 0, at most 1"),
            ("seed", Integral, lambda seed: True, "an integer"),
        ]
        for name, kind, holds, wanted in rules:
            value = getattr(self, name)
            is_unset = value is None and name.startswith("top")
            if not is_unset and not (isinstance(value, kind) and holds(value)):
                raise FuserError(f"generate: {name} must be {wanted}, got {value!r}")

    def draw(self, logits: ShardedArray, step: int) -> ShardedArray:
        """[batch, 1] tokens for [batch, vocabulary] logits. Each step draws other numbers."""
        seed = np.random.default_rng([int(self.seed) % 2**64, step]).integers(2**63)
        top_k = self.top_k and int(self.top_k)
        top_p = None if self.top_p in (None, 1) else float(self.top_p or 0)
        token: ShardedArray = _draw(logits, float(self.temperature), top_k, top_p, int(seed))
        return token


def _draw_traced(
    logits: TensorView, temperature: Any, top_k: int | None, top_p: Any, seed: Any
) -> TensorView:
    """`top_k` comes before `top_p`, and a token that ties with the last one kept is kept too."""
    logits = ops.astype(logits, np.float32)
    below_best = logits - ops.max(logits, -1, keepdims=True)
    scores = ops.where(below_best == 0, 0, below_best / temperature)  # it may round to zero
    if top_k is not None or top_p is not None:
        ranked, _ = ops.topk(scores, min(top_k or scores.shape[-1], scores.shape[-1]))
        if top_p is not None:
            before = ops.cumulative_sum(ops.softmax(ranked), axis=-1, include_initial=True)[:, :-1]
            ranked = ops.where((before < top_p) | (before == 0), ranked, math.inf)
        scores = ops.where(scores >= ops.min(ranked, -1, keepdims=True), scores, -math.inf)
    # The largest score after Gumbel noise is a draw from the softmax, and needs no gather.
    noise = -ops.log(-ops.log(ops.uniform(scores.shape, seed) + 2.0**-26))
    return ops.reshard(ops.argmax(scores + noise, axis=-1, keepdims=True), None)


_draw = fuser.jit(_draw_traced, static_argnames="top_k")
