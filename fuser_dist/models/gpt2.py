"""GPT-2: a single-device program, and a table of how its weights lie."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from fuser_dist import Strided, TensorView, ops
from fuser_dist.models.decoder import (
    ACTIVATIONS,
    CheckpointError,
    Decoder,
    Weight,
    check_activation,
    merge_heads,
    split_heads,
)
from fuser_dist.models.passes import Pass, Weights


@dataclass(frozen=True, kw_only=True)
class GPT2(Decoder):
    prefix = "transformer."
    embedding = "wte.weight"
    aliases: ClassVar[Mapping[str, str]] = {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    }

    n_embd: int
    n_head: int
    n_layer: int
    n_positions: int
    n_inner: int | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_activation(self.activation_function)
        if self.n_embd % self.n_head:
            raise CheckpointError(f"n_head {self.n_head} does not divide n_embd {self.n_embd}")

    @property
    def cache_axes(self) -> tuple[int, int, int]:
        return self.n_layer, self.n_head, self.n_embd // self.n_head

    @property
    def longest(self) -> int:
        return min(self.n_positions, super().longest or self.n_positions)

    def hidden(
        self, weights: Weights, tokens: TensorView, positions: TensorView, attend: Pass
    ) -> TensorView:
        x = ops.embedding(tokens, weights["wte.weight"])
        x = x + ops.embedding(positions, weights["wpe.weight"])
        return self._norm(
            weights, attend.layers(self._layer, self.n_layer, weights, "h.", x), "ln_f"
        )

    def _norm(self, weights: Weights, x: TensorView, name: str) -> TensorView:
        scale, shift = weights[f"{name}.weight"], weights[f"{name}.bias"]
        return ops.layer_norm(x, scale, shift, self.layer_norm_epsilon)

    def _layer(
        self, i: int, weights: Weights, x: TensorView, attend: Pass
    ) -> tuple[TensorView, None]:
        def linear(x: TensorView, name: str) -> TensorView:
            weight, bias = weights[f"{name}.weight"].T, weights[f"{name}.bias"]
            return ops.linear(x, weight, bias, precision=self.precision)

        heads, size = self.cache_axes[1:]
        qkv = split_heads(linear(self._norm(weights, x, "ln_1"), "attn.c_attn"), size)
        q, k, v = (qkv[:, n * heads : (n + 1) * heads] for n in range(3))
        scale = size**-0.5 if self.scale_attn_weights else 1.0
        scale /= i + 1 if self.scale_attn_by_inverse_layer_idx else 1
        x = attend.settled(x + linear(merge_heads(attend(i, q, k, v, scale)), "attn.c_proj"))

        up = linear(self._norm(weights, x, "ln_2"), "mlp.c_fc")
        y = linear(ACTIVATIONS[self.activation_function](up), "mlp.c_proj")
        return attend.settled(x + y), None

    def body_table(self) -> dict[str, Weight]:
        """The matrices are [inputs, outputs], as in the checkpoints."""
        width, inner, size = self.n_embd, self.n_inner or 4 * self.n_embd, self.cache_axes[2]
        fused, heads, vector = Strided("x", 3, size), Strided("x", 1, size), Weight((width,))
        layer = {
            "ln_1.weight": vector,
            "ln_1.bias": vector,
            "attn.c_attn.weight": Weight((width, 3 * width), (None, fused)),
            "attn.c_attn.bias": Weight((3 * width,), (fused,)),
            "attn.c_proj.weight": Weight((width, width), (heads, None)),
            "attn.c_proj.bias": vector,
            "ln_2.weight": vector,
            "ln_2.bias": vector,
            "mlp.c_fc.weight": Weight((width, inner), (None, "x")),
            "mlp.c_fc.bias": Weight((inner,), ("x",)),
            "mlp.c_proj.weight": Weight((inner, width), ("x", None)),
            "mlp.c_proj.bias": vector,
        }
        return {
            "wte.weight": Weight((self.vocab_size, width), ("x", None)),
            "wpe.weight": Weight((self.n_positions, width)),
            **{f"h.{i}.{name}": own for i in range(self.n_layer) for name, own in layer.items()},
            "ln_f.weight": vector,
            "ln_f.bias": vector,
        }
