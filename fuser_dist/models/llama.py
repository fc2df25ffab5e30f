"""Llama: a single-device program, and a table of how its weights lie."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

from fuser_dist import Strided, TensorView, ops
from fuser_dist.models.decoder import (
    ACTIVATIONS,
    Attend,
    CheckpointError,
    Decoder,
    Weight,
    Weights,
    check_activation,
    merge_heads,
    split_heads,
)
from fuser_dist.models.rotary import Rotary


@dataclass(frozen=True, kw_only=True)
class Llama(Decoder):
    prefix = "model."
    embedding = "embed_tokens.weight"

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    # Looking this token up gives its embedding no gradient. A negative id counts from the end.
    pad_token_id: int | None = field(default=None, metadata={"least": -math.inf})
    rotary: Rotary = field(default_factory=Rotary)

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        return super().from_config({**config, "rotary": Rotary.from_config(config)})

    def __post_init__(self) -> None:
        super().__post_init__()
        check_activation(self.hidden_act)
        _, key_heads, size = self.cache_axes
        if self.num_attention_heads % key_heads or size % 2 or not size:
            raise CheckpointError(
                f"the {key_heads} key heads must divide the {self.num_attention_heads} query "
                f"heads, and the head size {size} must be even"
            )

    @property
    def cache_axes(self) -> tuple[int, int, int]:
        heads = self.num_attention_heads
        size = self.head_dim or self.hidden_size // heads
        return self.num_hidden_layers, self.num_key_value_heads or heads, size

    def hidden(
        self, weights: Weights, tokens: TensorView, positions: TensorView, attend: Attend
    ) -> TensorView:
        def norm(x: TensorView, name: str) -> TensorView:
            return ops.rms_norm(x, weights[f"{name}.weight"], self.rms_norm_eps)

        def linear(x: TensorView, name: str) -> TensorView:
            weight, bias = weights[f"{name}.weight"], weights.get(f"{name}.bias")
            return ops.linear(x, weight, bias, precision=self.precision)

        layers, key_heads, size = self.cache_axes
        queries, keys = self.num_attention_heads * size, key_heads * size
        x = ops.embedding(tokens, weights["embed_tokens.weight"])
        if self.pad_token_id is not None:
            is_padding = tokens[..., None] == self.pad_token_id % self.vocab_size
            x = ops.where(is_padding, ops.stop_gradient(x), x)
        rotate = self.rotary.at(positions, size, x.dtype)

        def layer(i: int, x: TensorView) -> TensorView:
            at = f"layers.{i}."
            qkv = linear(norm(x, at + "input_layernorm"), at + "self_attn.qkv_proj")
            qk, v = rotate(qkv[..., :-keys]), qkv[..., -keys:]
            q, k, v = (split_heads(own, size) for own in (qk[..., :queries], qk[..., queries:], v))
            x = x + linear(merge_heads(attend(i, q, k, v, size**-0.5)), at + "self_attn.o_proj")

            both = linear(norm(x, at + "post_attention_layernorm"), at + "mlp.gate_up_proj")
            gate, up = both[..., : self.intermediate_size], both[..., self.intermediate_size :]
            return x + linear(ACTIVATIONS[self.hidden_act](gate) * up, at + "mlp.down_proj")

        for i in range(layers):
            x = self.run_layer(partial(layer, i), x, tokens)
        return norm(x, "norm")

    def run_layer(
        self, layer: Callable[[TensorView], TensorView], x: TensorView, tokens: TensorView
    ) -> TensorView:
        """A subclass may recompute the layer, or say how `x` lies."""
        return layer(x)

    def body_table(self) -> dict[str, Weight]:
        """A key head and its queries stay on one rank. Projections of one input are stacked."""
        layers, key_heads, size = self.cache_axes
        width, inner = self.hidden_size, self.intermediate_size
        queries, keys = self.num_attention_heads * size, key_heads * size
        group = queries // key_heads
        fused = Strided("x", (queries, keys, keys), (group, size, size))
        qkv = (("q_proj", queries), ("k_proj", keys), ("v_proj", keys))
        gate_up = (("gate_proj", inner), ("up_proj", inner))
        matrices = {
            ("self_attn", "qkv_proj"): Weight((queries + 2 * keys, width), (fused, None), qkv),
            ("self_attn", "o_proj"): Weight((width, queries), (None, Strided("x", 1, group))),
            ("mlp", "gate_up_proj"): Weight((2 * inner, width), (Strided("x", 2), None), gate_up),
            ("mlp", "down_proj"): Weight((width, inner), (None, "x")),
        }

        table = {"embed_tokens.weight": Weight((self.vocab_size, width), ("x", None))}
        for i in range(layers):
            table[f"layers.{i}.input_layernorm.weight"] = Weight((width,))
            table[f"layers.{i}.post_attention_layernorm.weight"] = Weight((width,))
            for (module, name), (shape, spec, parts) in matrices.items():
                at = f"layers.{i}.{module}"
                biased = self.mlp_bias if module == "mlp" else self.attention_bias
                for kind, axes in (("weight", 2), ("bias", 1))[: 1 + biased]:
                    named = tuple((f"{at}.{part}.{kind}", rows) for part, rows in parts)
                    table[f"{at}.{name}.{kind}"] = Weight(shape[:axes], spec and spec[:axes], named)
        return table | {"norm.weight": Weight((width,))}
