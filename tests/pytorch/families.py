"""Tiny models of transformers' families, with inputs, and the comparison with eager mode."""

import os

import pytest
import torch
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.placement_types import _StridedShard

from fuser_dist.torch import from_dtensor
from tests.support import BACKEND, assert_close

transformers = pytest.importorskip("transformers")
DEVICE = "cuda" if BACKEND == "cuda" else "cpu"
BATCH, LENGTH, VOCABULARY = 4, 7, 50

_ENCODER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
_ENCODER |= {"intermediate_size": 48}
_TEXT = _ENCODER | {
    "vocab_size": VOCABULARY,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_DECODER = _TEXT | {"num_key_value_heads": 2, "head_dim": 8}
_BOTH = {"d_model": 32, "vocab_size": VOCABULARY, "decoder_start_token_id": 1, "pad_token_id": 0}
_BOTH |= {"bos_token_id": 1, "eos_token_id": 2}
BART = _BOTH | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 48))
}
FAMILIES = {
    "gpt2": ("CausalLM", _TEXT),
    "llama": ("CausalLM", _DECODER),
    "qwen3": ("CausalLM", _DECODER),
    "mistral": ("CausalLM", _DECODER | {"sliding_window": 4}),
    "gemma2": ("CausalLM", _DECODER | {"sliding_window": 4, "num_hidden_layers": 2}),
    "mixtral": ("CausalLM", _DECODER | {"num_local_experts": 4}),
    "bert": ("MaskedLM", _TEXT),
    "t5": ("Seq2SeqLM", _BOTH | {"d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}),
    "vit": ("ImageClassification", _ENCODER | {"image_size": 8, "patch_size": 4}),
    "whisper": ("SpeechSeq2Seq", BART | {"num_mel_bins": 6, "max_source_positions": 5}),
}


def require_all():
    if not os.environ.get("FUSER_DIST_TEST_ALL"):
        pytest.skip("slow, so it runs only with FUSER_DIST_TEST_ALL=1")


def example(kind, seed=0, length=LENGTH):
    random = torch.Generator().manual_seed(seed)
    ids, labels = torch.randint(3, VOCABULARY, (2, BATCH, length), generator=random)
    labels[0, -2:] = -100
    mask = (torch.arange(length) < torch.tensor([[length - 2], [length], [3], [length]])).long()
    if kind == "ImageClassification":
        given = {
            "pixel_values": torch.randn(BATCH, 3, 8, 8, generator=random),
            "labels": ids[:, 0] % 2,
        }
    elif kind == "SpeechSeq2Seq":
        given = {"input_features": torch.randn(BATCH, 6, 10, generator=random), "labels": labels}
    else:
        given = {"input_ids": ids, "attention_mask": mask, "labels": labels}
    return {name: x.to(DEVICE) for name, x in given.items()}


def build(family, kind=None, options=None, **more):
    """A model in training mode without dropout, whose biases and scales are random too."""
    kind, options = (kind, options) if kind else FAMILIES[family]
    config = transformers.AutoConfig.for_model(family, **options | more)
    for name, value in vars(config).items():
        if "drop" in name and isinstance(value, float):
            setattr(config, name, 0.0)
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{kind}").from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model.to(DEVICE).train(), example(kind)


def on_host(tensor):
    is_strided = any(type(own) is _StridedShard for own in getattr(tensor, "placements", ()))
    if is_strided and torch.__version__ < (2, 13):  # in 2.11, `full_tensor` raises on most of these
        return from_dtensor(tensor).gather().astype(float)
    tensor = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    return tensor.detach().cpu().double().numpy()


def outcome(model, given):
    """The loss, the logits and every gradient of one step."""
    model.zero_grad()
    result = model(**given)
    result.loss.backward()
    grads = [p.grad if p.grad is None else on_host(p.grad) for p in model.parameters()]
    return on_host(result.loss), on_host(result.logits), grads


def assert_same(got, wanted, tolerance=1e-4):
    assert_close(got[0], wanted[0], tolerance)
    assert_close(got[1], wanted[1], tolerance)
    # Some gradients, such as that of the keys' bias, are zero but for rounding.
    floor = 1e-2 * max(abs(grad).max() for grad in wanted[2] if grad is not None)
    for ours, theirs in zip(got[2], wanted[2], strict=True):
        assert (ours is None) == (theirs is None)
        if theirs is not None:
            assert abs(ours - theirs).max() <= 5 * tolerance * max(abs(theirs).max(), floor)
