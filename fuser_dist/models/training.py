"""A training step as one plan: forward, backward, gradient clipping and AdamW."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import fuser_dist as fuser
from fuser_dist import TensorView, ops
from fuser_dist.models.decoder import Decoder, Weights


@dataclass(frozen=True)
class AdamW:
    """Weight decay applies to matrices only. The gradients' norm is clipped to `max_norm`."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.01
    max_norm: float = 1.0


class State(NamedTuple):
    """The weights, AdamW's running means of their gradients and squares, and the steps done."""

    weights: Weights
    means: Weights
    squares: Weights
    step: Any


def new_state(weights: Weights) -> State:
    """Half-precision weights become float32, in which small updates are not lost."""
    zeros, widen = fuser.jit(ops.zeros_like), fuser.jit(lambda x: ops.astype(x, np.float32))
    weights = {name: widen(x) if x.dtype.itemsize < 4 else x for name, x in weights.items()}
    step = fuser.shard(np.int64(0), next(iter(weights.values())).mesh)
    return State(weights, fuser.tree_map(zeros, weights), fuser.tree_map(zeros, weights), step)


def _train_step(
    model: Decoder,
    state: State,
    tokens: TensorView,
    labels: TensorView,
    rate: Any,
    optimizer: AdamW = AdamW(),
    dtype: Any = None,
) -> tuple[State, TensorView]:
    """The next state and the mean loss. With `dtype`, forward and backward run in that type."""
    wide = state.weights[model.embedding].dtype

    def loss_of(weights: Weights) -> TensorView:
        narrow = {name: ops.astype(weight, dtype or wide) for name, weight in weights.items()}
        return ops.cross_entropy(ops.astype(model.logits(narrow, tokens), wide), labels)

    loss, grads = fuser.value_and_grad(loss_of)(state.weights)
    norm = ops.sqrt(sum(ops.sum(ops.square(grad)) for grad in grads.values()))
    clip = ops.minimum(optimizer.max_norm / (norm + 1e-6), 1)

    step, (first, second) = state.step + 1, optimizer.betas
    steps = ops.astype(step, np.float64)
    stride = ops.astype(rate / (1 - first**steps), wide)
    correction = ops.astype(1 / (1 - second**steps), wide)
    decay = ops.astype(1 - rate * optimizer.weight_decay, wide)
    weights, means, squares = {}, {}, {}
    for name, weight in state.weights.items():
        grad = grads[name] * clip
        means[name] = first * state.means[name] + (1 - first) * grad
        squares[name] = second * state.squares[name] + (1 - second) * ops.square(grad)
        change = stride * means[name] / (ops.sqrt(squares[name] * correction) + optimizer.eps)
        weights[name] = (weight * decay if weight.ndim > 1 else weight) - change
    return State(weights, means, squares, step), loss


train_step = fuser.jit(_train_step, ("model", "optimizer", "dtype"), donate_argnames="state")
