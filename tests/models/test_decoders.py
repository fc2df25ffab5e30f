"""GPT-2 and Llama, from small checkpoints: logits, decoding, and what their plans communicate."""

import numpy as np
import pytest
import torch

import fuser_dist as fuser
from fuser_dist import models
from fuser_dist.testing import run_ranks
from tests.models.decoder_oracle import Oracle
from tests.models.small_checkpoints import CONFIGS, small_checkpoint
from tests.support import BF16, assert_close, assert_matches, kinds, mesh_of

TOKENS = np.random.default_rng(1).integers(259, size=(2, 37))
FAMILIES = ["gpt2", "llama"]
CASES = [(kind, n) for kind in FAMILIES for n in (1, 2, 3, 4)]
CASES += [("gpt2-options", 3), ("llama-options", 2), ("llama-linear", 4)]


def loaded(folder, ranks, dtype=None):
    checkpoint = models.Checkpoint(folder)
    return checkpoint.model, checkpoint.weights(mesh_of(ranks), dtype)


@pytest.mark.parametrize("kind", CONFIGS)
def test_the_oracle_agrees_with_transformers(tmp_path, kind):
    transformers = pytest.importorskip("transformers")
    oracle = Oracle(*small_checkpoint(tmp_path, kind))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(theirs(torch.tensor(TOKENS)).logits.detach().numpy(), oracle.logits(TOKENS))


@pytest.mark.parametrize(("kind", "ranks"), CASES)
def test_logits_and_greedy_tokens(tmp_path, kind, ranks):
    oracle = Oracle(*small_checkpoint(tmp_path, kind))
    prompt = TOKENS[0, : 35 if ranks == 3 else 3].tolist()  # the longer one is read in a chunk
    logits, tokens = oracle.logits(TOKENS), oracle.greedy(prompt, 20)

    def rank():
        model, weights = loaded(tmp_path, ranks)
        assert_matches(fuser.jit(model.logits)(weights, TOKENS), logits)
        assert list(models.generate(model, weights, prompt, 20)) == tokens

    run_ranks(ranks, rank)


@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.parametrize("dtype", [np.float32, BF16, np.float16])
def test_a_batch_decodes_in_place(tmp_path, kind, dtype):
    wanted = Oracle(*small_checkpoint(tmp_path, kind, dtype)).logits(TOKENS)

    def address(local):
        return local.ctypes.data if isinstance(local, np.ndarray) else local.data.ptr

    def rank():
        model, weights = loaded(tmp_path, 2)
        cache = models.new_cache(model, weights, 2, 16)
        before = [address(layer.local) for layer in cache]
        for start, end in [(0, 4), (4, 5), (5, 6), (6, 10)]:
            _, logits, cache = models.decode_step(
                model, weights, cache, TOKENS[:, start:end], start
            )
            assert logits.dtype == dtype
            assert_matches(logits, wanted[:, end - 1])
        assert [address(layer.local) for layer in cache] == before
        assert sum(fuser.world().allgather(cache[0].local.size)) == cache[0].size

    run_ranks(2, rank)


@pytest.mark.parametrize("kind", FAMILIES)
def test_one_plan_serves_all_steps(tmp_path, kind, monkeypatch):
    small_checkpoint(tmp_path, kind)
    traces, head = [], models.Decoder.head
    monkeypatch.setattr(models.Decoder, "head", lambda *args: traces.append(1) or head(*args))
    run_ranks(1, lambda: list(models.generate(*loaded(tmp_path, 1), [1, 2, 3], 10)))
    assert len(traces) == 1


@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.parametrize("ranks", [2, 3, 4, 7])
@pytest.mark.parametrize("backend", ["cpu", "cuda"])
def test_a_block_has_two_all_reduces_and_copies_no_cache(tmp_path, kind, ranks, backend):
    small_checkpoint(tmp_path, kind)
    model, mesh = models.Checkpoint(tmp_path).model, mesh_of(ranks)
    weights, (layers, heads, size) = model.abstract_weights(mesh, BF16), model.cache_axes
    forward = fuser.jit(model.logits).plan(weights, TOKENS, backend=backend)
    assert kinds(forward) == ["allreduce"] * (1 + 2 * layers)  # the first is the embedding's

    def decoding(length):
        layer = fuser.ArraySpec(
            (2, 1, heads, length, size), BF16, mesh, (None, None, "x", None, None)
        )
        arguments = model, weights, [layer] * layers, TOKENS[:1, :1], 0
        return models.decode_step.plan(*arguments, backend=backend)

    short, long = decoding(1024), decoding(2048)
    assert kinds(short) == ["allreduce"] * (1 + 2 * layers + 2)  # the last two find the best token
    one_layer = 2 * -(-heads // ranks) * 1024 * size * BF16.itemsize
    assert long.peak_bytes - short.peak_bytes < (layers + 1) * one_layer


def test_generation_ends_with_a_stop_token(tmp_path):
    tokens = Oracle(*small_checkpoint(tmp_path, "llama")).greedy([5], 8)
    wanted = tokens[: tokens.index(tokens[3]) + 1]
    assert list(models.generate(*loaded(tmp_path, 1), [5], 8, stop=[tokens[3]])) == wanted


def test_requests_that_cannot_be_met(tmp_path):
    small_checkpoint(tmp_path, "gpt2")
    model, weights = loaded(tmp_path, 1)
    assert len(list(models.generate(model, weights, [1] * 60, 5))) == 5
    for prompt, message in [([1] * 61, "64 positions, but 65"), ([], "no tokens"), ([259], "259")]:
        with pytest.raises(fuser.FuserError, match=message):
            list(models.generate(model, weights, prompt, 5))
    with pytest.raises(fuser.FuserError, match="index 8 is out of range"):
        cache = models.new_cache(model, weights, 1, 8)
        models.decode_step(model, weights, cache, TOKENS[:1, :2], 7)[0].item()
