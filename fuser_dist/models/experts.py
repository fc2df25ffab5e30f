"""`Experts`: a router and its gated MLPs, in place of a layer's one MLP."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fuser_dist import Strided, TensorView, ops
from fuser_dist.models.decoder import CheckpointError, Weight
from fuser_dist.models.passes import Load, Weights

_ROUTER, _UP, _DOWN = "mlp.gate.weight", "mlp.experts.gate_up_proj", "mlp.experts.down_proj"


@dataclass(frozen=True)
class Experts:
    count: int
    chosen: int  # by each token
    inner: int
    layers: tuple[int, ...]  # that have them
    renormalizes: bool  # whether the chosen experts' probabilities are scaled to add up to 1
    balance: float  # the weight of the load-balancing loss
    # What a checkpoint calls the module, and an expert's gate, up and down projections.
    names: tuple[str, str, str, str] = ("mlp", "gate_proj", "up_proj", "down_proj")

    def __post_init__(self) -> None:
        are_counts = all(type(n) is int and n > 0 for n in (self.count, self.chosen, self.inner))
        if not are_counts or self.chosen > self.count or not 0 <= self.balance < math.inf:
            raise CheckpointError(f"the settings of the experts are bad: {self}")

    def __call__(
        self,
        weights: Weights,
        x: TensorView,
        mlp: Callable[[TensorView, TensorView, TensorView], TensorView],
    ) -> tuple[TensorView, Load]:
        """`mlp(rows, gate and up, down)` is one expert."""
        scores = ops.linear(x, weights[_ROUTER])
        wanted = ops.softmax(ops.astype(scores, np.promote_types(np.float32, x.dtype)))
        gates, ids = ops.topk(wanted, self.chosen)
        gates = gates / ops.sum(gates, -1, keepdims=True) if self.renormalizes else gates
        matrices = weights[_UP], weights[_DOWN]
        y = ops.experts(
            lambda rows, own: mlp(rows, *own), x, ids, ops.astype(gates, x.dtype), matrices
        )
        hits = ops.astype(ids[..., None] == ops.arange(self.count), wanted.dtype)
        return y, Load(ops.mean(ops.sum(hits, -2), (0, 1)), ops.mean(wanted, (0, 1)), 1)

    def table(self, at: str, width: int) -> dict[str, Weight]:
        """The weights of the layer whose names start with `at`. The experts' are stacked."""
        module, gate, up, down = self.names

        def parts(names: tuple[str, ...], rows: int) -> tuple[tuple[str, int], ...]:
            own = f"{at}{module}.experts"
            return tuple((f"{own}.{i}.{n}.weight", rows) for i in range(self.count) for n in names)

        count, inner = self.count, self.inner
        return {
            at + _ROUTER: Weight((count, width), None, ((f"{at}{module}.gate.weight", count),)),
            at + _UP: Weight(
                (count, 2 * inner, width), (None, Strided("x", 2), None), parts((gate, up), inner)
            ),
            at + _DOWN: Weight((count, width, inner), (None, None, "x"), parts((down,), width)),
        }
