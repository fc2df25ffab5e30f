"""A pre-norm transformer block: a single-device program, and a table of how its weights lie."""

from dataclasses import dataclass
from typing import Any

import fuser_dist as fuser
from fuser_dist import DeviceMesh, Strided, TensorView, ops

Spec = tuple[Any, ...]


@dataclass(frozen=True)
class BlockConfig:
    hidden: int
    heads: int
    tokens: int
    residual_dropout: float = 0.1
    attention_dropout: float = 0.1


SIZES = {
    "tiny": BlockConfig(256, 8, 64),
    "gpt2": BlockConfig(768, 12, 1024),
    "gpt3": BlockConfig(12288, 96, 2048),
}


def block(x: TensorView, p: dict[str, TensorView], seed: Any, config: BlockConfig) -> TensorView:
    """`x` is [batch, tokens, hidden]. The residual stream keeps its spec throughout."""
    batch, tokens, hidden = x.shape
    spec = x.spec

    def residual(stream: TensorView, branch: TensorView) -> TensorView:
        return ops.reshard(stream + ops.dropout(branch, config.residual_dropout, seed), spec)

    qkv = ops.linear(ops.layer_norm(x, p["ln1_w"], p["ln1_b"]), p["qkv_w"], p["qkv_b"])
    qkv = ops.reshape(qkv, (batch, tokens, 3, config.heads, hidden // config.heads))
    q, k, v = ops.permute_dims(qkv, (2, 0, 3, 1, 4))
    heads = ops.attention(q, k, v, causal=True, dropout_p=config.attention_dropout, seed=seed)
    merged = ops.reshape(ops.permute_dims(heads, (0, 2, 1, 3)), x.shape)
    x = residual(x, ops.linear(merged, p["out_w"], p["out_b"]))

    up = ops.linear(ops.layer_norm(x, p["ln2_w"], p["ln2_b"]), p["up_w"], p["up_b"])
    return residual(x, ops.linear(ops.gelu(up, "tanh"), p["down_w"], p["down_b"]))


def parameter_table(config: BlockConfig) -> dict[str, tuple[tuple[int, ...], Spec | None]]:
    """Each parameter's shape and spec: Megatron's tensor parallelism over the mesh axis "x"."""
    hidden, head = config.hidden, config.hidden // config.heads
    fused_heads, whole_heads = Strided("x", 3, head), Strided("x", 1, head)
    return {
        "ln1_w": ((hidden,), None),
        "ln1_b": ((hidden,), None),
        "qkv_w": ((3 * hidden, hidden), (fused_heads, None)),
        "qkv_b": ((3 * hidden,), (fused_heads,)),
        "out_w": ((hidden, hidden), (None, whole_heads)),
        "out_b": ((hidden,), None),
        "ln2_w": ((hidden,), None),
        "ln2_b": ((hidden,), None),
        "up_w": ((4 * hidden, hidden), ("x", None)),
        "up_b": ((4 * hidden,), ("x",)),
        "down_w": ((hidden, 4 * hidden), (None, "x")),
        "down_b": ((hidden,), None),
    }


def activation_spec(mesh: DeviceMesh, parallel: str) -> Spec:
    """The batch lies on "y" if the mesh has it; "sp" also cuts the tokens over "x"."""
    return ("y" if len(mesh.shape) > 1 else None, "x" if parallel == "sp" else None, None)


def abstract_inputs(
    config: BlockConfig, mesh: DeviceMesh, parallel: str, batch: int, dtype: Any
) -> tuple[fuser.ArraySpec, dict[str, fuser.ArraySpec]]:
    """The input and the parameters, without data."""
    shape = (batch, config.tokens, config.hidden)
    table = parameter_table(config).items()
    parameters = {name: fuser.ArraySpec(own, dtype, mesh, spec) for name, (own, spec) in table}
    return fuser.ArraySpec(shape, dtype, mesh, activation_spec(mesh, parallel)), parameters


def _normal(seed: int, mean: float, deviation: float, like: tuple[Any, ...]) -> TensorView:
    shape, dtype, mesh, spec = like
    values = ops.astype(mean + deviation * ops.normal(shape, seed), dtype)
    return ops.reshard(values, spec, mesh)


_draw = fuser.jit(_normal, static_argnames="like")


def random_like(spec: fuser.ArraySpec, seed: int, mean: float = 0.0, deviation: float = 1.0) -> Any:
    """Each rank draws only its own part, and every mesh gets the same global array."""
    return _draw(seed, mean, deviation, (spec.shape, spec.dtype, spec.mesh, spec.spec))


def random_parameters(specs: dict[str, fuser.ArraySpec]) -> dict[str, fuser.ShardedArray]:
    return {
        name: random_like(
            spec,
            seed,
            mean=float(name in ("ln1_w", "ln2_w")),
            deviation=spec.shape[1] ** -0.5 if len(spec.shape) == 2 else 0.1,
        )
        for seed, (name, spec) in enumerate(specs.items(), 100)
    }
