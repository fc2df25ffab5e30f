"""`Pass`: how one pass through a decoder runs its layers, whatever the architecture."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import fuser_dist as fuser
from fuser_dist import TensorView, ops
from fuser_dist.models.specs import in_other_stages, mesh_of

Weights = Mapping[str, Any]


class Load(NamedTuple):
    """For each expert, summed over the routed layers: the share of the tokens that chose it, and
    the router's mean probability of it."""

    chosen: TensorView
    wanted: TensorView
    layers: int

    @property
    def imbalance(self) -> TensorView:
        """The load-balancing loss. It is least, the number of experts a token takes, when even."""
        return ops.sum(self.chosen * self.wanted) * (self.chosen.shape[0] / self.layers**2)


# (the layer's number, its weights, the hidden states, the pass) -> those states, and any routing
Layer = Callable[[int, Weights, TensorView, "Pass"], tuple[TensorView, Load | None]]


@dataclass
class Pass:
    """Calling it is causal attention. `positions` restart with each document, if `is_packed`."""

    positions: TensorView
    is_packed: bool = False
    spec: tuple[Any, ...] | None = None  # of the tokens, which the hidden states then follow
    recompute: bool = False
    load: Load | None = None

    def __call__(
        self,
        layer: int,
        q: TensorView,
        k: TensorView,
        v: TensorView,
        scale: float,
        window: int | None = None,
    ) -> TensorView:
        """All are [batch, heads, tokens, head size]. A query sees `window` keys with its own."""
        at, mask = ops.arange(q.shape[2]), None
        back = at[:, None] - at
        if self.is_packed:
            mask = back <= self.positions[:, None, :, None]
        if window is not None and window < q.shape[2]:
            mask = back < window if mask is None else mask & (back < window)
        return ops.attention(q, k, v, causal=True, scale=scale, mask=mask)

    def settled(self, x: TensorView) -> TensorView:
        """Hidden states, lying as the tokens do."""
        return x if self.spec is None else ops.reshard(x, (*self.spec, None))

    def moved(self, x: TensorView, like: TensorView) -> TensorView:
        """`x` on the mesh of `like`, if that is another stage's. Its first axes are the tokens'."""
        if not in_other_stages(x, like):
            return x
        return ops.reshard(x, (*(self.spec or (None, None)), None)[: x.ndim], like.mesh)

    def layers(
        self, layer: Layer, count: int, weights: Weights, prefix: str, x: TensorView
    ) -> TensorView:
        """Runs the layers, whose weights are named `prefix`, their number, a dot and the rest."""
        by_layer: list[dict[str, str]] = [{} for _ in range(count)]
        for name in weights:
            if name.startswith(prefix):
                number, _, rest = name.removeprefix(prefix).partition(".")
                by_layer[int(number)][rest] = name
        x = self.settled(x)
        for i, names in enumerate(by_layer):
            own = {rest: weights[name] for rest, name in names.items()}
            like = next(iter(own.values()))
            x, load = self._run(layer, i, own, self.moved(x, like), self._on(like))
            if load and self.load:
                before = (ops.reshard(total, None, mesh_of(like)) for total in self.load[:2])
                load = Load(
                    load.chosen + next(before), load.wanted + next(before), self.load.layers + 1
                )
            self.load = load or self.load
        return x

    def _on(self, like: TensorView) -> "Pass":
        """Each stage gets positions of its own, so that what follows from them stays there."""
        positions = self.positions
        if positions.ndim == 2:
            return replace(self, positions=self.moved(positions, like))
        return replace(self, positions=ops.reshard(positions, None, mesh_of(like)))

    def _run(
        self, layer: Layer, i: int, weights: Weights, x: TensorView, own: "Pass"
    ) -> tuple[TensorView, Load | None]:
        if not self.recompute:
            return layer(i, weights, x, own)

        def tensors(weights: Weights, x: TensorView) -> tuple[TensorView, ...]:
            x, load = layer(i, weights, x, own)
            return (x, load.chosen, load.wanted) if load else (x,)

        x, *routed = fuser.checkpoint(tensors)(weights, x)
        return x, Load(routed[0], routed[1], 1) if routed else None


def positions_in(documents: TensorView) -> TensorView:
    """Counts from 0 within each run of equal ids of [batch, tokens]."""
    at = ops.arange(documents.shape[1])
    previous = ops.concat([documents[:, :1], documents[:, :-1]], axis=1)
    is_first = documents != previous
    number = ops.cumulative_sum(is_first, axis=1)
    starts = ops.scatter_add(ops.zeros_like(number), number, ops.where(is_first, at, 0), 1)
    return at - ops.take_along_axis(starts, number, 1)
