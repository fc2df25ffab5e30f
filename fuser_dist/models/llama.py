"""Llama and its kin: a single-device program, and a table of how its weights lie."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from fuser_dist import Strided, TensorView, ops
from fuser_dist.models.decoder import (
    ACTIVATIONS,
    OWN,
    CheckpointError,
    Decoder,
    Weight,
    check_activation,
    merge_heads,
    split_heads,
)
from fuser_dist.models.experts import Experts
from fuser_dist.models.passes import Load, Pass, Weights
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
    rotary: Rotary = field(default_factory=Rotary, metadata=OWN)
    # The options of the other families.
    output_bias: bool = field(default=True, metadata=OWN)  # if the other projections have one
    head_norm: bool = field(default=False, metadata=OWN)  # of each query and key
    windows: Sequence = field(default=(), metadata=OWN)  # type: ignore[type-arg]  # for each layer
    experts: Experts | None = field(default=None, metadata=OWN)

    @classmethod
    def from_config(cls, config: Mapping[str, Any], **options: Any) -> Self:
        return super().from_config(config, rotary=Rotary.from_config(config), **options)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_activation(self.hidden_act)
        if not all(own is None or (type(own) is int and own > 0) for own in self.windows):
            raise CheckpointError(f"the configuration's sliding_window is bad: {self.windows}")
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

    @property
    def balance(self) -> float:
        return self.experts.balance if self.experts else 0.0

    def hidden(
        self, weights: Weights, tokens: TensorView, positions: TensorView, attend: Pass
    ) -> TensorView:
        x = ops.embedding(tokens, weights["embed_tokens.weight"])
        if self.pad_token_id is not None:
            is_padding = tokens[..., None] == self.pad_token_id % self.vocab_size
            x = ops.where(is_padding, ops.stop_gradient(x), x)
        x = attend.layers(self._layer, self.num_hidden_layers, weights, "layers.", x)
        return ops.rms_norm(x, weights["norm.weight"], self.rms_norm_eps)

    def _layer(
        self, i: int, weights: Weights, x: TensorView, attend: Pass
    ) -> tuple[TensorView, Load | None]:
        def norm(x: TensorView, name: str) -> TensorView:
            return ops.rms_norm(x, weights[f"{name}.weight"], self.rms_norm_eps)

        def linear(x: TensorView, name: str) -> TensorView:
            weight, bias = weights[f"{name}.weight"], weights.get(f"{name}.bias")
            return ops.linear(x, weight, bias, precision=self.precision)

        def gated(both: TensorView) -> TensorView:
            inner = both.shape[-1] // 2
            return ACTIVATIONS[self.hidden_act](both[..., :inner]) * both[..., inner:]

        def expert(rows: TensorView, up: TensorView, down: TensorView) -> TensorView:
            both = ops.linear(rows, up, precision=self.precision)
            return ops.linear(gated(both), down, precision=self.precision)

        def by_head(x: TensorView, name: str) -> TensorView:
            return ops.reshape(norm(ops.reshape(x, (*x.shape[:2], -1, size)), name), x.shape)

        _, key_heads, size = self.cache_axes
        queries, keys = self.num_attention_heads * size, key_heads * size
        rotate = self.rotary.at(attend.positions, size, x.dtype)
        qkv = linear(norm(x, "input_layernorm"), "self_attn.qkv_proj")
        if self.head_norm:
            q = rotate(by_head(qkv[..., :queries], "self_attn.q_norm"))
            k = rotate(by_head(qkv[..., queries:-keys], "self_attn.k_norm"))
        else:
            both = rotate(qkv[..., :-keys])
            q, k = both[..., :queries], both[..., queries:]
        q, k, v = (split_heads(own, size) for own in (q, k, qkv[..., -keys:]))
        heads = attend(i, q, k, v, size**-0.5, self.windows[i] if self.windows else None)
        x = attend.settled(x + linear(merge_heads(heads), "self_attn.o_proj"))

        normed, load = norm(x, "post_attention_layernorm"), None
        if self.experts and i in self.experts.layers:
            y, load = self.experts(weights, normed, expert)
        else:
            y = linear(gated(linear(normed, "mlp.gate_up_proj")), "mlp.down_proj")
        return attend.settled(x + y), load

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
            for name in ("q_norm", "k_norm") * self.head_norm:
                table[f"layers.{i}.self_attn.{name}.weight"] = Weight((size,))
            experts = self.experts if self.experts and i in self.experts.layers else None
            table |= experts.table(f"layers.{i}.", width) if experts else {}
            for (module, name), (shape, spec, parts) in matrices.items():
                if experts and module == "mlp":
                    continue
                at = f"layers.{i}.{module}"
                biased = self.mlp_bias if module == "mlp" else self.attention_bias
                biased &= self.output_bias or name != "o_proj"
                for kind, axes in (("weight", 2), ("bias", 1))[: 1 + biased]:
                    named = tuple((f"{at}.{part}.{kind}", rows) for part, rows in parts)
                    table[f"{at}.{name}.{kind}"] = Weight(shape[:axes], spec and spec[:axes], named)
        return table | {"norm.weight": Weight((width,))}
