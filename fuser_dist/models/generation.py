"""Decoding with a sharded, donated cache of keys and values."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import fuser_dist as fuser
from fuser_dist import FuserError, ShardedArray, TensorView, ops
from fuser_dist.models.decoder import Decoder
from fuser_dist.models.passes import Pass, Weights
from fuser_dist.models.sampling import Sampling

_LONGEST_CHUNK = 512  # tokens of each prompt that one call reads
_READ_SINGLY = 4  # so few tokens are not worth a plan of their own
_CACHE_STEP = 64  # a cache's length is a multiple of this, so that similar requests share plans


def new_cache(model: Decoder, weights: Weights, batch: int, length: int) -> list[ShardedArray]:
    """For each layer, zeros of [keys and values, batch, key heads, length, head size]."""
    layers, heads, size = model.cache_axes
    like = weights[model.embedding]
    if any(weight.mesh != like.mesh for weight in weights.values()):
        raise FuserError("decoding needs all weights on one mesh, and not in pipeline stages")
    shape, spec = (2, batch, heads, length, size), (None, None, "x", None, None)
    zeros = fuser.jit(lambda: ops.zeros(shape, like.dtype, mesh=like.mesh, spec=spec))
    return [zeros() for _ in range(layers)]


@dataclass(kw_only=True)
class _Cached(Pass):
    """Attention that adds its keys and values to `cache`, at [tokens, 1] `slots` from `start`."""

    cache: list[TensorView]
    start: Any
    slots: TensorView
    padding: TensorView | None

    def __call__(
        self,
        layer: int,
        q: TensorView,
        k: TensorView,
        v: TensorView,
        scale: float,
        window: int | None = None,
    ) -> TensorView:
        corner = (0, 0, 0, self.start, 0)
        both = self.cache[layer] = ops.dynamic_update_slice(
            self.cache[layer], ops.stack([k, v]), corner
        )
        every = ops.arange(both.shape[3])
        visible = every <= self.slots
        if self.padding is not None:  # which sees only itself
            visible &= every >= ops.minimum(self.padding[:, None, None, None], self.slots)
        if window is not None:
            visible &= every > self.slots - window
        return ops.attention(q, both[0], both[1], scale=scale, mask=visible)


def _decode_step(
    model: Decoder,
    weights: Weights,
    cache: Sequence[TensorView],
    tokens: TensorView,
    start: Any,
    padding: TensorView | None = None,
) -> tuple[TensorView, TensorView, list[TensorView]]:
    """Reads [batch, n] tokens into the cache's slots from `start` on, which they must fit.

    `padding` counts, for each row, the slots before its first token. Gives the likeliest next token
    as [batch, 1], its logits, and the updated cache.
    """
    every = ops.arange(cache[0].shape[3])
    # Looking the slots up makes one outside the cache an error. `take` would accept -1.
    slots = ops.embedding(start + ops.arange(tokens.shape[1]), every[:, None])
    positions = slots[:, 0] if padding is None else ops.maximum(slots[:, 0] - padding[:, None], 0)
    cache = list(cache)
    attend = _Cached(positions, cache=cache, start=start, slots=slots, padding=padding)
    logits = model.head(weights, model.hidden(weights, tokens, positions, attend)[:, -1])
    return ops.reshard(ops.argmax(logits, axis=-1, keepdims=True), None), logits, cache


decode_step = fuser.jit(_decode_step, static_argnames="model", donate_argnames="cache")


def generate(
    model: Decoder,
    weights: Weights,
    prompt: Sequence[int] | Sequence[Sequence[int]],
    count: int,
    stop: Collection[int] = (),
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
) -> Iterator[Any]:
    """Up to `count` tokens after `prompt`, on every rank. A token in `stop` is the last.

    For a list of prompts, each step gives a list, with None for the rows that have ended.
    """
    sampling = Sampling(temperature, top_k, top_p, seed)
    if len(prompt) and np.ndim(prompt[0]):
        yield from _generate(model, weights, prompt, count, stop, sampling)
    else:
        yield from (row for (row,) in _generate(model, weights, [prompt], count, stop, sampling))


def _aligned(prompts: Sequence[Any]) -> tuple[np.ndarray, np.ndarray, int]:
    """The prompts, padded in front to end together and to fill whole chunks; the padding of each;
    and the length of a chunk. That is a power of two, so few plans serve all lengths."""
    rows = [np.asarray(own) for own in prompts]
    for i, row in enumerate(rows):
        name = f"prompt {i}" if len(rows) > 1 else "the prompt"
        if not row.size:
            raise FuserError(f"{name} has no tokens")
        if row.ndim != 1 or row.dtype.kind not in "iu":
            raise FuserError(f"{name} must be a list of token ids, got {prompts[i]!r}")
    longest = max(map(len, rows))
    chunk = 1 if longest <= _READ_SINGLY else min(1 << (longest - 1).bit_length(), _LONGEST_CHUNK)
    padding = np.array([longest + -longest % chunk - len(row) for row in rows])
    padded = [np.pad(row, (n, 0)) for row, n in zip(rows, padding, strict=True)]
    return np.array(padded, np.int64), padding, chunk


def _generate(
    model: Decoder,
    weights: Weights,
    prompts: Sequence[Any],
    count: int,
    stop: Collection[int],
    sampling: Sampling,
) -> Iterator[list[int | None]]:
    padded, padding, chunk = _aligned(prompts)
    if count < 1:
        return
    batch, read = padded.shape
    length = read + count - 1
    model.check_length(length - int(padding.min()))
    cache = new_cache(model, weights, batch, length + -length % _CACHE_STEP)
    mesh = cache[0].mesh
    skipped = fuser.shard(padding, mesh)
    for start in range(0, read, chunk):
        tokens = fuser.shard(np.ascontiguousarray(padded[:, start : start + chunk]), mesh)
        tokens, logits, cache = decode_step(model, weights, cache, tokens, start, skipped)
    has_ended = [False] * batch
    for step in range(count):
        tokens = sampling.draw(logits, step) if sampling.temperature else tokens
        chosen = tokens.gather()[:, 0].tolist()
        row = [None if ended else token for token, ended in zip(chosen, has_ended, strict=True)]
        yield row.copy()
        has_ended = [token is None or token in stop for token in row]
        if all(has_ended) or step == count - 1:
            return
        tokens, logits, cache = decode_step(model, weights, cache, tokens, read + step, skipped)
