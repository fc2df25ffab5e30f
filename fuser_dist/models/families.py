"""Mistral, Qwen2, Qwen3, Mixtral and Qwen3-MoE, each as the options of `Llama` that it means."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from fuser_dist.models.decoder import CheckpointError
from fuser_dist.models.experts import Experts
from fuser_dist.models.llama import Llama

Config = Mapping[str, Any]
_QWEN = {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
_LAYER_TYPES = {"full_attention": False, "sliding_attention": True}


def _windows(config: Config, first: int = 0, reads_types: bool = True) -> tuple[int | None, ...]:
    """Each layer's window. Unless `layer_types` says otherwise, those from `first` on have one."""
    window, count = config.get("sliding_window"), config["num_hidden_layers"]
    types = config.get("layer_types") if reads_types else None
    if types is None:
        return tuple(window if i >= first else None for i in range(count))
    if (
        len(types) != count
        or not set(types) <= _LAYER_TYPES.keys()
        or (not window and "sliding_attention" in types)
    ):
        raise CheckpointError(f"the setting layer_types = {types!r} is not supported")
    return tuple(window if _LAYER_TYPES[own] else None for own in types)


def _qwen_windows(config: Config, first: int, reads_types: bool = True) -> tuple[int | None, ...]:
    window = config["sliding_window"] if config.get("use_sliding_window") else None
    return _windows({**config, "sliding_window": window}, first, reads_types)


def _mistral(config: Config) -> dict[str, Any]:
    return {"windows": _windows(config), "attention_bias": False}


def _qwen2(config: Config) -> dict[str, Any]:
    windows = _qwen_windows(config, config["max_window_layers"])
    return {"windows": windows, "attention_bias": True, "output_bias": False}


def _qwen3(config: Config) -> dict[str, Any]:
    return {"windows": _qwen_windows(config, config["max_window_layers"]), "head_norm": True}


def _mixtral(config: Config) -> dict[str, Any]:
    if config.get("router_jitter_noise"):
        raise CheckpointError("the setting router_jitter_noise is not supported")
    experts = Experts(
        count=config.get("num_experts", config["num_local_experts"]),
        chosen=config["num_experts_per_tok"],
        inner=config["intermediate_size"],
        layers=tuple(range(config["num_hidden_layers"])),
        renormalizes=True,
        balance=config["router_aux_loss_coef"],
        names=("block_sparse_moe", "w1", "w3", "w2"),
    )
    return {"windows": _windows(config, 0, False), "attention_bias": False, "experts": experts}


def _qwen3_moe(config: Config) -> dict[str, Any]:
    count, dense = (
        config.get("num_local_experts", config["num_experts"]),
        config.get("mlp_only_layers") or (),
    )
    step = config["decoder_sparse_step"]
    layers = tuple(
        i for i in range(config["num_hidden_layers"]) if (i + 1) % step == 0 and i not in dense
    )
    options = {"windows": _qwen_windows(config, 0, False), "head_norm": True}
    if not count or not layers:
        return options
    sizes = count, config["num_experts_per_tok"], config["moe_intermediate_size"]
    balance = config["router_aux_loss_coef"]
    return options | {
        "experts": Experts(*sizes, layers, bool(config.get("norm_topk_prob")), balance)
    }


def _read(options: Callable[[Config], dict[str, Any]], defaults: Config, given: Config) -> Llama:
    """`defaults` are what transformers takes for a setting that is left out."""
    config = {**defaults, **given}
    try:
        own = options(config)
    except (KeyError, TypeError, ZeroDivisionError) as error:
        raise CheckpointError(f"the configuration is incomplete or bad: {error!r}") from None
    # The windows replace these, and none of the families has biases in its MLP.
    read = dict.fromkeys(["sliding_window", "layer_types", "mlp_bias"])
    return Llama.from_config(config | read, **own)


_ROUTER = {"router_aux_loss_coef": 0.001}
FAMILIES: dict[str, Callable[[Config], Llama]] = {
    "mistral": partial(_read, _mistral, {"num_key_value_heads": 8, "sliding_window": 4096}),
    "qwen2": partial(_read, _qwen2, _QWEN),
    "qwen3": partial(_read, _qwen3, _QWEN | {"head_dim": 128}),
    "mixtral": partial(
        _read,
        _mixtral,
        _ROUTER
        | {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
        | {"num_local_experts": 8, "num_experts_per_tok": 2},
    ),
    "qwen3_moe": partial(
        _read,
        _qwen3_moe,
        _ROUTER
        | {"num_key_value_heads": 4, "sliding_window": 4096, "decoder_sparse_step": 1}
        | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    ),
}
