"""The output head and the cross entropy, a few tokens at a time. Logits outweigh all else."""

from collections.abc import Callable
from typing import Any

import fuser_dist as fuser
from fuser_dist import TensorView, ops
from fuser_dist.models.specs import Spec, gathered, in_place, known_spec, without_axis

IGNORED = -100
_MOST_LOGITS = 2**28  # of one rank, at once


def summed_loss(
    hidden: TensorView, head: TensorView, labels: TensorView, spec: Spec | None
) -> TensorView:
    """Over [batch, tokens] that lie as `spec`. Only the product runs in the dtype of `hidden`."""
    # The mesh axis "x" cuts the vocabulary, so each rank along it needs the tokens of all.
    spec = spec and without_axis(spec, "x")
    labels = ops.reshard(labels, spec) if spec else labels
    ranks = head.mesh.size if head.mesh else 1
    needed = -(-labels.size * head.shape[0] // (ranks * _MOST_LOGITS))
    count = min(1 << (needed - 1).bit_length(), labels.shape[1])
    if count <= 1:
        return _loss(ops.linear(hidden, ops.astype(head, hidden.dtype)), labels, head.dtype)
    return _in_chunks(count, spec)(hidden, head, labels)


def _loss(logits: TensorView, labels: TensorView, dtype: Any) -> TensorView:
    return ops.cross_entropy(ops.astype(logits, dtype), labels, reduction="sum")


def _times(matrix: TensorView, spec: Spec | None) -> Callable[[TensorView, TensorView], TensorView]:
    """`linear(hidden, head)`, given the head's values as `matrix`. So no chunk gathers them."""

    def backward(kept: tuple[TensorView, ...], g: TensorView) -> tuple[TensorView, ...]:
        hidden, head = kept
        hidden = ops.reshard(hidden, (*spec, None)) if spec else hidden
        return g @ matrix, ops.astype(ops.einsum("btv,btd->vd", g, hidden), head.dtype)

    product = fuser.custom_vjp(lambda hidden, _: ops.linear(hidden, matrix))
    product.defvjp(lambda *given: (product(*given), given), backward)
    return product


def _in_chunks(count: int, spec: Spec | None) -> Callable[..., TensorView]:
    """Each chunk's gradients are made right after its loss, so no logits are kept or made again.

    Token i goes to chunk i mod `count`, so a rank of a cut sequence takes each from its own. A
    `Stored` head is gathered once for all chunks, and the sum of their gradients travels once.
    """

    def forward(hidden: TensorView, head: TensorView, labels: TensorView) -> tuple[Any, Any]:
        batch, tokens, width = hidden.shape
        extra = [(0, 0), (0, -tokens % count)]
        dealt = ops.reshape(ops.pad(hidden, [*extra, (0, 0)]), (batch, -1, count, width))
        wanted = ops.reshape(ops.pad(labels - IGNORED, extra) + IGNORED, (batch, -1, count))
        of_head = known_spec(head)
        head = in_place(head, of_head)
        logits = _times(gathered(ops.astype(head, hidden.dtype), of_head), spec)
        step = fuser.value_and_grad(lambda x, w, y: _loss(logits(x, w), y, w.dtype), argnums=(0, 1))
        losses, gradients = zip(
            *(step(dealt[:, :, i], head, wanted[:, :, i]) for i in range(count)), strict=True
        )
        of_hidden = ops.reshape(ops.stack([own for own, _ in gradients], 2), (batch, -1, width))
        return sum(losses), (of_hidden[:, :tokens], sum(own for _, own in gradients))

    def backward(kept: tuple[TensorView, ...], g: TensorView) -> tuple[Any, ...]:
        return (*(ops.astype(own * g, own.dtype) for own in kept), None)

    chunked = fuser.custom_vjp(lambda *given: forward(*given)[0])
    chunked.defvjp(forward, backward)
    return chunked
