"""`Decoder`: what generation, training and checkpoints need of a language model."""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

from fuser_dist import ArraySpec, DeviceMesh, FuserError, Stored, TensorView, ops
from fuser_dist import CheckpointError as CheckpointError

Weights = Mapping[str, Any]
# (layer, q, k, v, scale) -> the heads' results, all as [batch, heads, tokens, head size]
Attend = Callable[[int, TensorView, TensorView, TensorView, float], TensorView]

ACTIVATIONS: dict[str, Callable[[TensorView], TensorView]] = {
    "gelu": ops.gelu,
    "gelu_new": partial(ops.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(ops.gelu, approximate="tanh"),
    "relu": ops.relu,
    "silu": ops.silu,
    "swish": ops.silu,
}
HEAD = "lm_head.weight"
# Settings that change what any model of transformers computes, each with a test of its value.
_SETTINGS: dict[str, Callable[[Any], bool]] = {
    "is_causal": lambda value: value is True,
    "layer_types": lambda types: (
        not types or (isinstance(types, list) and all(own == "full_attention" for own in types))
    ),
    "per_layer_config": operator.not_,
    "pruned_heads": operator.not_,
}


class Weight(NamedTuple):
    shape: tuple[int, ...]
    spec: tuple[Any, ...] | None = None
    # The names and row counts of the checkpoint's tensors, if it stacks several for one GEMM.
    parts: tuple[tuple[str, int], ...] = ()


@dataclass(frozen=True, kw_only=True)
class Decoder(ABC):
    """A model's configuration, under the names that config.json uses. It holds no weights."""

    prefix: ClassVar[str]  # of the names in a checkpoint, apart from the head's
    embedding: ClassVar[str]  # the name of the token embedding
    aliases: ClassVar[Mapping[str, str]] = {}  # other names of fields, which win over their own

    vocab_size: int
    tie_word_embeddings: bool = False
    precision: str | None = None  # of the layers' products, but not the head's; see `ops.linear`
    # With either, transformers forgets the older keys while it generates.
    sliding_window: int | None = None
    attention_chunk_size: int | None = None

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        config = {**config, **{own: config[a] for a, own in cls.aliases.items() if a in config}}
        for name, is_supported in _SETTINGS.items():
            if name in config and not is_supported(config[name]):
                raise CheckpointError(f"the setting {name} = {config[name]!r} is not supported")
        given = {f.name: config[f.name] for f in fields(cls) if config.get(f.name) is not None}
        given.pop("precision", None)  # the caller's choice, whatever a checkpoint means by it
        given |= {
            f.name: False for f in fields(cls) if f.type is bool and config.get(f.name, 0) is None
        }
        try:
            return cls(**given)
        except TypeError as error:
            raise CheckpointError(f"the configuration is incomplete: {error}") from None

    def __post_init__(self) -> None:
        for own in fields(self):
            value = getattr(self, own.name)
            kind: Any = int | float if own.type is float else own.type
            least = own.metadata.get("least", 0 if own.type is float else 1)
            is_number = type(value) in (int, float)
            if not isinstance(value, kind) or (is_number and not least <= value < math.inf):
                raise CheckpointError(f"the configuration's {own.name} cannot be {value!r}")

    @property
    @abstractmethod
    def cache_axes(self) -> tuple[int, int, int]:
        """The numbers of layers and of key heads, and the head size."""

    @property
    def longest(self) -> int | None:
        """The most positions that the model can read, if there is a limit."""
        return min(filter(None, (self.sliding_window, self.attention_chunk_size)), default=None)

    @abstractmethod
    def body_table(self) -> dict[str, Weight]:
        """The weights of `hidden`, cut for tensor parallelism over the mesh axis "x"."""

    @abstractmethod
    def hidden(
        self, weights: Weights, tokens: TensorView, positions: TensorView, attend: Attend
    ) -> TensorView:
        """The last hidden states of [batch, tokens] ids. Their `positions` broadcast to them."""

    def table(self) -> dict[str, Weight]:
        body = self.body_table()
        return body if self.tie_word_embeddings else body | {HEAD: body[self.embedding]}

    def head(self, weights: Weights, hidden: TensorView) -> TensorView:
        return ops.linear(hidden, weights[self.embedding if self.tie_word_embeddings else HEAD])

    def logits(self, weights: Weights, tokens: TensorView) -> TensorView:
        """[batch, tokens, vocabulary], cut along the vocabulary."""

        def attend(_: int, q: TensorView, k: TensorView, v: TensorView, scale: float) -> TensorView:
            return ops.attention(q, k, v, causal=True, scale=scale)

        self.check_length(tokens.shape[1])
        return self.head(weights, self.hidden(weights, tokens, ops.arange(tokens.shape[1]), attend))

    def check_length(self, length: int) -> None:
        if self.longest is not None and length > self.longest:
            raise FuserError(f"the model has {self.longest} positions, but {length} are needed")

    def abstract_weights(
        self, mesh: DeviceMesh, dtype: Any, stored: str | None = None
    ) -> dict[str, ArraySpec]:
        """The weights without data. Each matrix is also `Stored` over the mesh axis `stored`."""
        specs = {}
        for name, (shape, spec, _) in self.table().items():
            if stored is not None and len(shape) == 2:
                cuts = list(spec or (None, None))
                cuts[cuts.index(None)] = Stored(stored)
                spec = tuple(cuts)
            specs[name] = ArraySpec(shape, dtype, mesh, spec)
        return specs


def check_activation(name: str) -> None:
    if name not in ACTIVATIONS:
        raise CheckpointError(f"the activation {name!r} is not one of {', '.join(ACTIVATIONS)}")


def split_heads(x: TensorView, size: int) -> TensorView:
    """[batch, tokens, heads * size] as [batch, heads, tokens, size]."""
    return ops.permute_dims(ops.reshape(x, (*x.shape[:2], -1, size)), (0, 2, 1, 3))


def merge_heads(x: TensorView) -> TensorView:
    batch, heads, tokens, size = x.shape
    return ops.reshape(ops.permute_dims(x, (0, 2, 1, 3)), (batch, tokens, heads * size))
