"""Greedy decoding with a sharded, donated cache of keys and values."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

import fuser_dist as fuser
from fuser_dist import FuserError, ShardedArray, TensorView, ops
from fuser_dist.models.decoder import Decoder, Weights

_CHUNK = 32  # tokens of the prompt that one call reads
_CACHE_STEP = 64  # a cache's length is a multiple of this, so that similar requests share plans


def new_cache(model: Decoder, weights: Weights, batch: int, length: int) -> list[ShardedArray]:
    """For each layer, zeros of [keys and values, batch, key heads, length, head size]."""
    layers, heads, size = model.cache_axes
    like = weights[model.embedding]
    shape, spec = (2, batch, heads, length, size), (None, None, "x", None, None)
    zeros = fuser.jit(lambda: ops.zeros(shape, like.dtype, mesh=like.mesh, spec=spec))
    return [zeros() for _ in range(layers)]


def _decode_step(
    model: Decoder, weights: Weights, cache: Sequence[TensorView], tokens: TensorView, start: Any
) -> tuple[TensorView, TensorView, list[TensorView]]:
    """Reads [batch, n] tokens that stand from position `start` on, and must fit the cache.

    Gives the likeliest next token as [batch, 1], its logits, and the updated cache.
    """
    slots = ops.arange(cache[0].shape[3])
    # Looking the positions up makes one outside the cache an error. `take` would accept -1.
    positions = ops.embedding(start + ops.arange(tokens.shape[1]), slots[:, None])[:, 0]
    visible = slots <= positions[:, None]
    cache = list(cache)

    def attend(i: int, q: TensorView, k: TensorView, v: TensorView, scale: float) -> TensorView:
        cache[i] = ops.dynamic_update_slice(cache[i], ops.stack([k, v]), (0, 0, 0, start, 0))
        return ops.attention(q, cache[i][0], cache[i][1], scale=scale, mask=visible)

    logits = model.head(weights, model.hidden(weights, tokens, positions, attend)[:, -1])
    return ops.reshard(ops.argmax(logits, axis=-1, keepdims=True), None), logits, cache


decode_step = fuser.jit(_decode_step, static_argnames="model", donate_argnames="cache")


def generate(
    model: Decoder, weights: Weights, prompt: Sequence[int], count: int, stop: Collection[int] = ()
) -> Iterator[int]:
    """Up to `count` greedy tokens after `prompt`, on every rank. A token in `stop` is the last."""
    if not len(prompt):
        raise FuserError("the prompt has no tokens")
    if count < 1:
        return
    length = len(prompt) + count - 1
    model.check_length(length)
    cache = new_cache(model, weights, 1, length + -length % _CACHE_STEP)
    mesh, start = cache[0].mesh, 0
    while start < len(prompt):
        end = start + (_CHUNK if start + _CHUNK <= len(prompt) else 1)
        tokens = fuser.shard(np.array([prompt[start:end]], np.int64), mesh)
        token, _, cache = decode_step(model, weights, cache, tokens, start)
        start = end
    for position in range(start, length + 1):
        yield (chosen := token.item())
        if chosen in stop or position == length:
            return
        token, _, cache = decode_step(model, weights, cache, token, position)
