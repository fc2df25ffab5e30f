import json
import subprocess
import sys

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import models
from fuser_dist.models import Checkpoint, CheckpointError
from fuser_dist.testing import run_ranks
from tests.models.small_checkpoints import (
    CONFIGS,
    random_tensors,
    small_checkpoint,
    write_checkpoint,
    write_tokenizer,
)
from tests.support import BF16, ROOT, assert_matches, mesh_of

pytestmark = pytest.mark.usefixtures("on_the_host")


def gathered(folder, *options):
    weights = Checkpoint(folder).weights(mesh_of(1), *options)
    return {name: weight.gather() for name, weight in weights.items()}


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16])
@pytest.mark.parametrize("stored", [None, "y"])
def test_split_files_in_any_precision(tmp_path, dtype, stored):
    _, tensors = small_checkpoint(tmp_path, "llama", dtype, parts=3)
    qkv = np.concatenate([tensors[f"model.layers.1.self_attn.{x}_proj.weight"] for x in "qkv"])

    def rank():
        for asked in (None, np.float64):
            weights = Checkpoint(tmp_path).weights(mesh_of(2, 2), asked, stored)
            got = weights["layers.1.self_attn.qkv_proj.weight"].gather()
            assert got.dtype == (asked or dtype) and np.array_equal(got, qkv)

    run_ranks(4, rank)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_each_rank_reads_only_its_slices(tmp_path, kind, monkeypatch):
    small_checkpoint(tmp_path, kind)
    safetensors, read = pytest.importorskip("safetensors"), [0] * 4
    safe_open = safetensors.safe_open

    class Counting:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            assert name in ("keys", "get_shape", "get_dtype")
            return getattr(self.inner, name)

        def get_slice(self, name):
            return Counting(self.inner.get_slice(name))

        def __getitem__(self, block):
            read[fuser.world().rank] += self.inner[block].size
            return self.inner[block]

    monkeypatch.setattr(safetensors, "safe_open", lambda *args: Counting(safe_open(*args)))
    held = run_ranks(
        4, lambda: sum(w.local.size for w in Checkpoint(tmp_path).weights(mesh_of(4)).values())
    )
    assert read == held


def test_names_without_their_prefix_and_tied_weights_under_either_name(tmp_path):
    config, tensors = small_checkpoint(tmp_path / "plain", "gpt2")
    other = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
    other["lm_head.weight"] = other.pop("wte.weight")
    other["h.0.attn.bias"] = np.tri(4, dtype=bool)  # the causal mask of old checkpoints
    write_checkpoint(tmp_path / "other", config, other)
    np.testing.assert_equal(gathered(tmp_path / "other"), gathered(tmp_path / "plain"))


def test_a_folder_that_transformers_saved(tmp_path):
    transformers = pytest.importorskip("transformers")
    small_checkpoint(tmp_path / "ours", "llama-options")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours")
    theirs.save_pretrained(tmp_path / "theirs", max_shard_size="100KB")
    assert len(Checkpoint(tmp_path / "theirs").files) > 1
    assert Checkpoint(tmp_path / "theirs").model == Checkpoint(tmp_path / "ours").model
    np.testing.assert_equal(gathered(tmp_path / "theirs"), gathered(tmp_path / "ours"))


def test_loading_needs_no_pytorch(tmp_path):
    small_checkpoint(tmp_path, "llama", BF16)
    program = (
        "import sys; sys.modules['torch'] = None\n"
        "from fuser_dist import DeviceMesh, models\n"
        "print(len(models.Checkpoint(sys.argv[1]).weights(DeviceMesh([0]))))"
    )
    done = subprocess.run([sys.executable, "-c", program, tmp_path], cwd=ROOT, capture_output=True)
    assert done.stdout.split() == [b"14"], done.stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "t5"}, "architecture 't5'; the supported ones are gpt2, llama"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"hidden_size": None}, "incomplete.*hidden_size"),
        ({"hidden_size": "48"}, "hidden_size cannot be '48'"),
        ({"num_attention_heads": 0}, "num_attention_heads cannot be 0"),
        ({"num_key_value_heads": 4}, "4 key heads must divide the 6"),
        ({"hidden_act": "mish"}, "activation 'mish'"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "rope_type 'yarn'"),
        ({"rope_scaling": {"rope_type": "linear"}}, "factor"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 0}}, "settings are bad"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 9.0}}}, "by layer type"),
        ({"rms_norm_eps": -1.0}, "rms_norm_eps cannot be -1.0"),
        ({"is_causal": False}, "is_causal = False is not supported"),
        ({"layer_types": ["sliding_attention"] * 2}, "layer_types .* is not supported"),
        ({"num_hidden_layers": 1}, "has the tensor layers.1.* no place"),
        ({"num_hidden_layers": 3}, "lacks the tensor layers.2"),
        ({"tie_word_embeddings": False}, "lacks the tensor lm_head.weight"),
        ({"intermediate_size": 49}, r"gate_proj.* \(50, 48\), but .* \(49, 48\)"),
    ],
)
def test_a_configuration_that_does_not_fit(tmp_path, change, message):
    write_checkpoint(tmp_path, CONFIGS["llama"] | change, random_tensors(CONFIGS["llama"]))
    with pytest.raises(CheckpointError, match=message):
        gathered(tmp_path)


@pytest.mark.parametrize(
    ("name", "like", "message"),
    [
        ("lm_head.weight", "model.embed_tokens.weight", "lm_head.weight .* differs from embed"),
        ("lm_head.bias", "model.norm.weight", "lm_head.bias, for which config.json has no place"),
        ("model.layers.0.self_attn.o_proj.bias", "model.norm.weight", "o_proj.bias, for which"),
        ("norm.weight", "model.norm.weight", "has both norm.weight and model.norm.weight"),
    ],
)
def test_a_tensor_that_would_be_ignored(tmp_path, name, like, message):
    tensors = random_tensors(CONFIGS["llama"])
    write_checkpoint(tmp_path, CONFIGS["llama"], tensors | {name: tensors[like] + 1})
    with pytest.raises(CheckpointError, match=message):
        gathered(tmp_path)


def test_tensors_that_change_nothing(tmp_path):
    config, tensors = small_checkpoint(tmp_path / "plain", "llama")
    spare = dict.fromkeys(
        ["score.weight", "model.layers.0.self_attn.rotary_emb.inv_freq"], np.ones(2)
    )
    spare["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
    write_checkpoint(tmp_path / "other", config, tensors | spare)
    np.testing.assert_equal(gathered(tmp_path / "other"), gathered(tmp_path / "plain"))


def test_the_index_decides_between_two_parts(tmp_path):
    from safetensors.numpy import load_file, save_file

    small_checkpoint(tmp_path, "llama", parts=2)
    wanted, (first, second) = gathered(tmp_path), sorted(tmp_path.glob("*.safetensors"))
    stale = {name: tensor + 1 for name, tensor in load_file(first).items()}
    save_file({name: own.copy() for name, own in load_file(second).items()} | stale, second)
    np.testing.assert_equal(gathered(tmp_path), wanted)
    save_file({"other": np.ones(1)}, first)
    with pytest.raises(CheckpointError, match=f"puts .* in {first.name}, which lacks it"):
        gathered(tmp_path)


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("gpt2", {"num_attention_heads": 4, "scale_attn_weights": False}),
        ("llama", {"pad_token_id": 2, "rope_type": "linear", "factor": 4.0}),
        ("llama-options", {"original_max_position_embeddings": 16, "pad_token_id": 0}),
    ],
)
def test_settings_mean_what_they_do_in_transformers(tmp_path, kind, change):
    transformers, torch = map(pytest.importorskip, ("transformers", "torch"))
    write_checkpoint(tmp_path, CONFIGS[kind] | change, random_tensors(CONFIGS[kind]))
    theirs, tokens = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path),
        np.arange(12)[None],
    )
    wanted = theirs(torch.tensor(tokens)).logits.square().sum()
    wanted.backward()
    checkpoint = Checkpoint(tmp_path)
    model = checkpoint.model
    both = fuser.value_and_grad(lambda weights: fuser.ops.sum(model.logits(weights, tokens) ** 2))
    value, grads = both(checkpoint.weights(mesh_of(1)))
    assert_matches(value, wanted.item())
    assert_matches(grads[model.embedding], theirs.get_input_embeddings().weight.grad.numpy())


def test_a_window_limits_the_length(tmp_path):
    write_checkpoint(tmp_path, CONFIGS["llama"] | {"sliding_window": 4}, {})
    Checkpoint(tmp_path).model.check_length(4)
    with pytest.raises(fuser.FuserError, match="4 positions, but 5"):
        Checkpoint(tmp_path).model.check_length(5)


def test_a_tokenizer_with_a_byte_order_mark(tmp_path):
    write_checkpoint(tmp_path, CONFIGS["llama"], {})
    wanted, path = write_tokenizer(tmp_path).encode("é").ids, tmp_path / "tokenizer.json"
    path.write_text(path.read_text("utf-8"), "utf-8-sig")
    assert Checkpoint(tmp_path).tokenizer.encode("é").ids == wanted


def test_a_saved_state_keeps_the_chat_template(tmp_path):
    small_checkpoint(tmp_path / "source", "llama")
    (tmp_path / "source" / "chat_template.jinja").write_text("{{ messages }}")
    source = Checkpoint(tmp_path / "source")
    models.save_state(models.new_state(source.weights(mesh_of(1))), source, tmp_path / "saved")
    assert (tmp_path / "saved" / "chat_template.jinja").read_text() == "{{ messages }}"


def test_decoding_before_the_start_of_the_cache(tmp_path):
    small_checkpoint(tmp_path, "llama")
    model, weights = Checkpoint(tmp_path).model, Checkpoint(tmp_path).weights(mesh_of(1))
    cache = models.new_cache(model, weights, 1, 8)
    with pytest.raises(fuser.ShapeError, match="index -1 is out of range"):
        models.decode_step(model, weights, cache, np.array([[3]]), -1)


PART, INDEX = "model-00002-of-00002.safetensors", "model.safetensors.index.json"


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (PART, lambda data: data[:-1], f"cannot read .*{PART}"),
        (PART, lambda _: b"version 1\noid sha256:0\n", f"cannot read .*{PART}"),
        (PART, lambda _: b"", f"cannot read .*{PART}"),
        (PART, None, f"has no {PART}"),
        (INDEX, lambda _: b"{}", "has no weight_map"),
        (INDEX, None, "has neither model.safetensors nor"),
        ("config.json", lambda data: data[:-1], "cannot read .*config.json"),
        ("config.json", lambda _: b"[]", "cannot read .*config.json"),
        ("config.json", None, "has no config.json"),
    ],
)
def test_a_damaged_or_missing_file(tmp_path, name, damage, message):
    small_checkpoint(tmp_path, "gpt2", parts=2)
    path = tmp_path / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(CheckpointError, match=message):
        gathered(tmp_path)


def test_a_folder_that_is_not_there(tmp_path):
    pytest.importorskip("huggingface_hub")
    with pytest.raises(CheckpointError, match="absent is not a folder"):
        Checkpoint(tmp_path / "absent")


def test_stop_tokens_come_from_the_generation_config_first(tmp_path):
    write_checkpoint(tmp_path, CONFIGS["llama"] | {"eos_token_id": 7}, {})
    assert Checkpoint(tmp_path).stop_tokens == [7]
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 2]}))
    assert Checkpoint(tmp_path).stop_tokens == [1, 2]
