"""Rotary position embedding, with the frequency scalings that Llama checkpoints use."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fuser_dist import TensorView, ops
from fuser_dist.models.decoder import CheckpointError

_ALSO_OUTSIDE = ("rope_theta", "partial_rotary_factor")  # of the rotary settings' own dict
_CONTEXT = "original_max_position_embeddings"


@dataclass(frozen=True)
class Rotary:
    """`factor` slows every frequency. With a `band`, it slows those that make fewer turns in
    `context` positions than the band's start, leaves those past its end, and blends between."""

    theta: float = 10000.0
    factor: float = 1.0
    band: tuple[float, float] | None = None
    context: float = 0.0

    def __post_init__(self) -> None:
        low, high = self.band or (1, 2)
        if not all(0 < n < math.inf for n in (self.theta, self.factor, low, high - low)):
            raise CheckpointError(f"the rotary embedding's settings are bad: {self}")

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Where a setting stands in two places, the one that transformers reads wins."""
        try:
            own = {name: config[name] for name in _ALSO_OUTSIDE if config.get(name) is not None}
            own |= config.get("rope_scaling") or config.get("rope_parameters") or {}
            kind = own.get("rope_type", own.get("type", "default"))
            theta = float(own.get("rope_theta", cls.theta))
            if own.get("partial_rotary_factor", 1) != 1:
                kind = "partial"
            if any(isinstance(value, dict) for value in own.values()):
                kind = "by layer type"
            if kind == "default":
                return cls(theta)
            if kind == "linear":
                return cls(theta, float(own["factor"]))
            if kind == "llama3":
                band = float(own["low_freq_factor"]), float(own["high_freq_factor"])
                context = config.get(_CONTEXT, own.get(_CONTEXT))
                context = context or config["max_position_embeddings"]
                return cls(theta, float(own["factor"]), band, float(context))
        except (KeyError, TypeError, ValueError) as error:
            raise CheckpointError(f"the rotary embedding's settings are bad: {error!r}") from None
        raise CheckpointError(f"the rope_type {kind!r} is not one of default, linear, llama3")

    def frequencies(self, size: int) -> Any:
        plain = self.theta ** (-np.arange(0, size, 2) / size)
        kept = np.interp(plain * self.context / math.tau, self.band, (0, 1)) if self.band else 0
        return plain * (kept + (1 - kept) / self.factor)

    def at(
        self, positions: TensorView, size: int, dtype: Any
    ) -> Callable[[TensorView], TensorView]:
        """Rotates each head of [batch, tokens, heads * size]. Element i pairs with i + size / 2."""
        # With the first half's angles negated, both halves follow one formula.
        signed = np.outer((-1, 1), self.frequencies(size))
        wide = np.float64 if dtype == np.float64 else np.float32
        angles = ops.astype(positions, wide)[..., None, None, None] * signed.astype(wide)
        cos, sin = ops.cos(angles), ops.sin(angles)

        def rotate(x: TensorView) -> TensorView:
            halves = ops.reshape(x, (*x.shape[:2], -1, 2, size // 2))
            rotated = halves * cos + halves[..., ::-1, :] * sin
            return ops.reshape(ops.astype(rotated, x.dtype), x.shape)

        return rotate
