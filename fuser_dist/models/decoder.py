"""`Decoder`: what generation, training and checkpoints need of a language model."""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

from fuser_dist import ArraySpec, DeviceMesh, FuserError, Stored, TensorView, ops
from fuser_dist import CheckpointError as CheckpointError
from fuser_dist.models.passes import Pass, Weights
from fuser_dist.models.specs import in_other_stages

Attend = Pass  # what `hidden` calls for attention
ACTIVATIONS: dict[str, Callable[[TensorView], TensorView]] = {
    "gelu": ops.gelu,
    "gelu_new": partial(ops.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(ops.gelu, approximate="tanh"),
    "relu": ops.relu,
    "silu": ops.silu,
    "swish": ops.silu,
}
HEAD = "lm_head.weight"
OWN = {"own": True}  # marks a field that is never read from config.json, whatever that means by it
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
    # The names and row counts of the checkpoint's tensors, if it stacks several. Of three
    # axes, the first two together are the rows.
    parts: tuple[tuple[str, int], ...] = ()


@dataclass(frozen=True, kw_only=True)
class Decoder(ABC):
    """A model's configuration, under the names that config.json uses. It holds no weights."""

    prefix: ClassVar[str]  # of the names in a checkpoint, apart from the head's
    embedding: ClassVar[str]  # the name of the token embedding
    aliases: ClassVar[Mapping[str, str]] = {}  # other names of fields, which win over their own

    vocab_size: int
    tie_word_embeddings: bool = False
    # Of the layers' products, but not the head's; see `ops.linear`.
    precision: str | None = field(default=None, metadata=OWN)
    # With either, transformers forgets the older keys while it generates.
    sliding_window: int | None = None
    attention_chunk_size: int | None = None

    @classmethod
    def from_config(cls, config: Mapping[str, Any], **options: Any) -> Self:
        """`options` are fields that follow from the settings, and win over them."""
        config = {**config, **{own: config[a] for a, own in cls.aliases.items() if a in config}}
        for name, is_supported in _SETTINGS.items():
            if name in config and not is_supported(config[name]):
                raise CheckpointError(f"the setting {name} = {config[name]!r} is not supported")
        read = [own for own in fields(cls) if own.metadata != OWN]
        given = {f.name: config[f.name] for f in read if config.get(f.name) is not None}
        given |= {f.name: False for f in read if f.type is bool and config.get(f.name, 0) is None}
        try:
            return cls(**given | options)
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

    @property
    def balance(self) -> float:
        """The weight of the routers' load-balancing loss."""
        return 0.0

    @abstractmethod
    def body_table(self) -> dict[str, Weight]:
        """The weights of `hidden`, cut for tensor parallelism over the mesh axis "x"."""

    @abstractmethod
    def hidden(
        self, weights: Weights, tokens: TensorView, positions: TensorView, attend: Pass
    ) -> TensorView:
        """The last hidden states of [batch, tokens] ids. Their `positions` broadcast to them."""

    def table(self) -> dict[str, Weight]:
        body = self.body_table()
        return body if self.tie_word_embeddings else body | {HEAD: body[self.embedding]}

    def head_weight(self, weights: Weights, hidden: TensorView) -> TensorView:
        """A tied embedding comes to the stage that `hidden` lies on."""
        name = self.embedding if self.tie_word_embeddings else HEAD
        weight: TensorView = weights[name]
        if not in_other_stages(weight, hidden):
            return weight
        return ops.reshard(weight, self.table()[name].spec, hidden.mesh)

    def head(self, weights: Weights, hidden: TensorView) -> TensorView:
        return ops.linear(hidden, self.head_weight(weights, hidden))

    def logits(self, weights: Weights, tokens: TensorView) -> TensorView:
        """[batch, tokens, vocabulary], cut along the vocabulary."""
        self.check_length(tokens.shape[1])
        positions = ops.arange(tokens.shape[1])
        return self.head(weights, self.hidden(weights, tokens, positions, Pass(positions)))

    def check_length(self, length: int) -> None:
        if self.longest is not None and length > self.longest:
            raise FuserError(f"the model has {self.longest} positions, but {length} are needed")

    def abstract_weights(
        self,
        mesh: DeviceMesh | Sequence[DeviceMesh],
        dtype: Any,
        stored: str | None = None,
        experts: str | None = None,
    ) -> dict[str, ArraySpec]:
        """The weights without data. Several meshes each get an even run of the layers.

        Each matrix is also `Stored` over the mesh axis `stored`, and the experts are dealt over the
        mesh axis `experts`.
        """
        meshes, layers = [mesh] if isinstance(mesh, DeviceMesh) else list(mesh), self.cache_axes[0]
        if not 0 < len(meshes) <= layers:
            raise FuserError(f"{layers} layers cannot be dealt over {len(meshes)} meshes")
        specs, stage = {}, 0
        for name, (shape, spec, _) in self.table().items():
            # A weight outside the layers stays with the one before it, or else with the first.
            for number in [word for word in name.split(".") if word.isdigit()][:1]:
                stage = int(number) * len(meshes) // layers
            if len(shape) > 1 and (stored or experts):
                spec = _cut_further(spec or (None,) * len(shape), stored, experts)
            specs[name] = ArraySpec(shape, dtype, meshes[stage], spec)
        return specs


def _cut_further(spec: tuple[Any, ...], stored: str | None, experts: str | None) -> tuple[Any, ...]:
    """Of a matrix, or of one for each expert. The mesh axis of the experts cuts nothing else."""
    *lead, rows, columns = spec
    cuts, dealt = [rows, columns], experts if lead else None
    if stored not in (None, dealt):
        cuts[cuts.index(None)] = Stored(str(stored))
    if dealt == "x":
        cuts = [cut if isinstance(cut, Stored) else None for cut in cuts]
    return (*[dealt] * len(lead), *cuts)


def check_activation(name: str) -> None:
    if name not in ACTIVATIONS:
        raise CheckpointError(f"the activation {name!r} is not one of {', '.join(ACTIVATIONS)}")


def split_heads(x: TensorView, size: int) -> TensorView:
    """[batch, tokens, heads * size] as [batch, heads, tokens, size]."""
    return ops.permute_dims(ops.reshape(x, (*x.shape[:2], -1, size)), (0, 2, 1, 3))


def merge_heads(x: TensorView) -> TensorView:
    batch, heads, tokens, size = x.shape
    return ops.reshape(ops.permute_dims(x, (0, 2, 1, 3)), (batch, tokens, heads * size))
