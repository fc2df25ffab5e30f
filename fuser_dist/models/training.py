"""A training step as one plan: forward, backward, gradient clipping and AdamW."""

from collections import UserDict
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

import fuser_dist as fuser
from fuser_dist import FuserError, TensorView, ops
from fuser_dist.models.decoder import Decoder
from fuser_dist.models.loss import IGNORED, summed_loss
from fuser_dist.models.passes import Pass, Weights, positions_in
from fuser_dist.models.specs import in_place, known_spec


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


class Metrics(NamedTuple):
    gradient_norm: Any  # before clipping
    balance_loss: Any  # of the routers, before its coefficient; 0 without experts


def new_state(weights: Weights) -> State:
    """Half-precision weights become float32, in which small updates are not lost."""
    zeros, widen = fuser.jit(ops.zeros_like), fuser.jit(lambda x: ops.astype(x, np.float32))
    weights = {name: widen(x) if x.dtype.itemsize < 4 else x for name, x in weights.items()}
    step = fuser.shard(np.int64(0), next(iter(weights.values())).mesh)
    return State(weights, fuser.tree_map(zeros, weights), fuser.tree_map(zeros, weights), step)


class _Narrowed(UserDict[str, TensorView]):
    """Casts a weight when it is asked for, so that casts and gathers keep the layers' order."""

    def __init__(self, weights: Weights, dtype: Any) -> None:
        super().__init__(weights)
        self.dtype = dtype

    def __getitem__(self, name: str) -> TensorView:
        return ops.astype(self.data[name], self.dtype)


def _gradients(
    model: Decoder,
    weights: Weights,
    batch: tuple[TensorView, TensorView, TensorView | None],
    dtype: Any,
    microbatches: int,
    recompute: bool,
) -> tuple[TensorView, TensorView, Weights]:
    """The mean cross entropy, the load-balancing loss, and the gradients of both together."""
    tokens, labels, documents = batch
    if tokens.ndim != 2 or any(x is not None and x.shape != tokens.shape for x in batch):
        shapes = ", ".join(str(x.shape) for x in batch if x is not None)
        raise FuserError(f"tokens, labels and documents must all be [batch, tokens], got {shapes}")
    if microbatches > 1 and tokens.shape[0] % microbatches:
        raise FuserError(
            f"{microbatches} microbatches do not divide the batch of {tokens.shape[0]}"
        )
    model.check_length(tokens.shape[1])
    wide, spec = weights[model.embedding].dtype, known_spec(tokens)
    # A microbatch's share of the loss goes by the labels that it counts.
    counted = ops.sum(labels != IGNORED)
    share = microbatches / ops.astype(ops.maximum(counted, 1), wide)
    packed = [] if documents is None else [positions_in(documents)]

    def loss_of(weights: Weights, batch: list[TensorView]) -> tuple[TensorView, Any]:
        tokens, labels, *packed = batch
        table = weights[model.embedding]
        # Of a stored embedding, only the rows that are looked up travel.
        table = table if spec is None else in_place(table, known_spec(table))
        narrow = _Narrowed({**weights, model.embedding: table}, dtype or wide)
        positions = packed[0] if packed else ops.arange(tokens.shape[1])
        run = Pass(positions, bool(packed), spec, recompute)
        hidden = model.hidden(narrow, tokens, positions, run)
        head = model.head_weight(weights, hidden)
        loss = summed_loss(hidden, head, run.moved(labels, hidden), spec) * share
        imbalance = ops.astype(run.load.imbalance, wide) if run.load else ops.zeros((), wide)
        return loss + model.balance * imbalance, (loss, imbalance)

    step = fuser.grad(loss_of, has_aux=True, microbatches=microbatches, batch_argnums=1)
    grads, (loss, imbalance) = step(weights, [tokens, labels, *packed])
    # Without a label the mean is NaN, as in PyTorch, but that spoils no gradient.
    loss = ops.where(ops.reshard(counted, None, loss.mesh) > 0, ops.mean(loss), np.nan)
    return loss, ops.mean(imbalance), grads


def _update(state: State, grads: Weights, norm: TensorView, rate: Any, optimizer: AdamW) -> State:
    wide, clip = norm.dtype, ops.minimum(optimizer.max_norm / (norm + 1e-6), 1)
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
    return State(weights, means, squares, step)


def _train_step(
    model: Decoder,
    state: State,
    tokens: TensorView,
    labels: TensorView,
    rate: Any,
    optimizer: AdamW = AdamW(),
    dtype: Any = None,
    microbatches: int = 1,
    recompute: bool = False,
    precision: str | None = None,
    documents: TensorView | None = None,
    narrow_sums: bool = False,
    metrics: bool = False,
) -> tuple[Any, ...]:
    """The next state and the mean cross entropy, and with `metrics` a `Metrics`.

    With `dtype`, forward and backward run in that type. docs/models.md has the other options.
    """
    model = replace(model, precision=precision) if precision else model
    given = model, state.weights, (tokens, labels, documents), dtype, microbatches, recompute
    loss, imbalance, grads = fuser.jit(lambda: _gradients(*given), narrow_sums=narrow_sums)()
    norm = ops.sqrt(sum(ops.sum(ops.square(grad)) for grad in grads.values()))
    results = _update(state, grads, norm, rate, optimizer), loss
    return (*results, Metrics(norm, imbalance)) if metrics else results


_STATIC = ("model", "optimizer", "dtype", "microbatches", "recompute", "precision", "metrics")
train_step = fuser.jit(_train_step, (*_STATIC, "narrow_sums"), donate_argnames="state")
