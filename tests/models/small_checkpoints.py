"""Small random checkpoints, as transformers lays them out. No extent divides by 2, 3 and 4."""

import json

import numpy as np
import pytest

_LLAMA = {
    "model_type": "llama",
    "vocab_size": 259,
    "hidden_size": 48,
    "intermediate_size": 50,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "tie_word_embeddings": True,
}
_GPT2 = {
    "model_type": "gpt2",
    "vocab_size": 259,
    "n_embd": 40,
    "n_head": 5,
    "n_layer": 2,
    "n_positions": 64,
    "layer_norm_epsilon": 1e-5,
    "bos_token_id": None,
    "eos_token_id": None,
}
_LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
CONFIGS = {
    "gpt2": _GPT2,
    "llama": _LLAMA,
    "gpt2-options": _GPT2
    | {
        "n_inner": 22,
        "activation_function": "relu",
        "scale_attn_by_inverse_layer_idx": True,
        "tie_word_embeddings": False,
    },
    "llama-options": _LLAMA
    | {
        "head_dim": 16,
        "num_key_value_heads": 1,
        "attention_bias": True,
        "mlp_bias": True,
        "rope_scaling": _LLAMA3,
        "tie_word_embeddings": False,
    },
    "llama-linear": _LLAMA
    | {"num_key_value_heads": 6, "rope_scaling": {"type": "linear", "factor": 2.0}},
}


def _gpt2_shapes(config):
    width = config["n_embd"]
    inner = config.get("n_inner", 4 * width)
    modules = {"ln_f": (width,)}
    for i in range(config["n_layer"]):
        modules |= {
            f"h.{i}.ln_1": (width,),
            f"h.{i}.ln_2": (width,),
            f"h.{i}.attn.c_attn": (width, 3 * width),
            f"h.{i}.attn.c_proj": (width, width),
            f"h.{i}.mlp.c_fc": (width, inner),
            f"h.{i}.mlp.c_proj": (inner, width),
        }
    yield "transformer.wte.weight", (config["vocab_size"], width)
    yield "transformer.wpe.weight", (config["n_positions"], width)
    for name, shape in modules.items():
        yield f"transformer.{name}.weight", shape
        yield f"transformer.{name}.bias", shape[-1:]


def _llama_shapes(config):
    width, inner = config["hidden_size"], config["intermediate_size"]
    size = config.get("head_dim", width // config["num_attention_heads"])
    queries, keys = size * config["num_attention_heads"], size * config["num_key_value_heads"]
    modules = {
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    yield "model.embed_tokens.weight", (config["vocab_size"], width)
    yield "model.norm.weight", (width,)
    for i in range(config["num_hidden_layers"]):
        for name, shape in modules.items():
            yield f"model.layers.{i}.{name}.weight", shape
            if config.get("mlp_bias") and len(shape) == 2:
                yield f"model.layers.{i}.{name}.bias", shape[:1]


def random_tensors(config, dtype=np.float32):
    shapes = dict((_gpt2_shapes if config["model_type"] == "gpt2" else _llama_shapes)(config))
    if not config.get("tie_word_embeddings", True):
        shapes["lm_head.weight"] = next(iter(shapes.values()))
    rng = np.random.default_rng(0)
    return {
        name: rng.normal(len(shape) == 1 and name.endswith("weight"), 0.2, shape).astype(dtype)
        for name, shape in shapes.items()
    }


def write_checkpoint(folder, config, tensors, parts=1):
    save_file = pytest.importorskip("safetensors.numpy").save_file
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    files = [f"model-{i + 1:05}-of-{parts:05}.safetensors" for i in range(parts)]
    files = files if parts > 1 else ["model.safetensors"]
    homes = {name: files[i % parts] for i, name in enumerate(tensors)}
    for file in files:
        own = {name: tensors[name] for name, home in homes.items() if home == file}
        save_file(own, folder / file, metadata={"format": "pt"})
    if parts > 1:
        index = {"metadata": {}, "weight_map": homes}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def write_tokenizer(folder):
    """One token for each byte."""
    tokenizers = pytest.importorskip("tokenizers")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {letter: i for i, letter in enumerate(alphabet)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


def small_checkpoint(folder, kind, dtype=np.float32, parts=1):
    """Writes one, and gives its configuration and its tensors."""
    config = CONFIGS[kind]
    tensors = random_tensors(config, dtype)
    write_checkpoint(folder, config, tensors, parts)
    return config, tensors
