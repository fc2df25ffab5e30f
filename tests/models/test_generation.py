"""Batches of prompts, chunks and sampling."""

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import models
from fuser_dist.models import generation
from fuser_dist.models.sampling import Sampling
from fuser_dist.testing import run_ranks
from tests.models.decoder_oracle import Oracle
from tests.models.small_checkpoints import small_checkpoint
from tests.support import mesh_of

PROMPTS = [np.random.default_rng(n).integers(259, size=n).tolist() for n in (31, 1, 12)]


def loaded(folder, ranks):
    checkpoint = models.Checkpoint(folder)
    return checkpoint.model, checkpoint.weights(mesh_of(ranks))


@pytest.mark.parametrize(("kind", "ranks", "chunk"), [("gpt2", 1, 512), ("llama", 2, 8)])
def test_each_row_of_a_batch_decodes_as_it_would_alone(tmp_path, monkeypatch, kind, ranks, chunk):
    monkeypatch.setattr(generation, "_LONGEST_CHUNK", chunk)
    oracle = Oracle(*small_checkpoint(tmp_path, kind))
    alone = [oracle.greedy(prompt, 6) for prompt in PROMPTS]
    stop = alone[2][2]
    rows = [own[: own.index(stop) + 1] if stop in own else own for own in alone]
    wanted = [[r[i] if i < len(r) else None for r in rows] for i in range(max(map(len, rows)))]
    assert None in wanted[-1]

    def rank():
        return list(models.generate(*loaded(tmp_path, ranks), PROMPTS, 6, [stop]))

    assert run_ranks(ranks, rank) == [wanted] * ranks


def test_a_prompt_is_read_in_one_pass(tmp_path, monkeypatch):
    small_checkpoint(tmp_path, "llama")
    calls, step = [], generation.decode_step
    monkeypatch.setattr(generation, "decode_step", lambda *a: calls.append(1) or step(*a))
    assert len(list(models.generate(*loaded(tmp_path, 1), PROMPTS[0], 1))) == len(calls) == 1


def test_draws_follow_the_seed_and_not_the_mesh(tmp_path):
    small_checkpoint(tmp_path, "llama")

    def drawn(ranks, seed):
        def rank():
            options = {"temperature": 2, "top_p": 0.9, "seed": seed}
            return list(models.generate(*loaded(tmp_path, ranks), [7, 8], 8, **options))

        return run_ranks(ranks, rank)[0]

    assert drawn(1, -5) == drawn(3, -5) != drawn(1, 6)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [
        (1, None, None, [1, 8, 0, 4, 2, 1]),
        (0.5, 100, 1, [1, 64, 0, 16, 4, 1]),
        (1, 3, None, [0, 8, 0, 4, 2, 0]),
        (1, None, 0.6, [0, 8, 0, 4, 0, 0]),
        (1, 2, 0.6, [0, 8, 0, 0, 0, 0]),
        (1e-60, None, 1e-60, [0, 8, 0, 0, 0, 0]),
    ],
)
def test_draws_have_the_right_frequencies(temperature, top_k, top_p, weights):
    row = np.array([0, 3, -np.inf, 2, 1, 0], np.float32) * np.float32(np.log(2))
    logits = fuser.shard(np.tile(row, (20_000, 1)), mesh_of(1))
    tokens = Sampling(temperature, top_k, top_p, 0).draw(logits, 0).gather()
    found, wanted = (
        np.bincount(tokens[:, 0], minlength=6) / 20_000,
        np.divide(weights, sum(weights)),
    )
    np.testing.assert_allclose(found, wanted, atol=4 * (0.25 / 20_000) ** 0.5)
    assert not found[wanted == 0].any()


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([1], {"temperature": -1}, "temperature must be"),
        ([1], {"top_k": 0}, "top_k must be"),
        ([1], {"top_p": float("nan")}, "top_p must be"),
        ([1], {"seed": 0.5}, "seed must be"),
        ([[1], []], {}, "prompt 1 has no tokens"),
        ("text", {}, "list of token ids"),
    ],
)
def test_bad_requests(tmp_path, prompt, options, message):
    small_checkpoint(tmp_path, "llama")
    with pytest.raises(fuser.FuserError, match=message):
        list(models.generate(*loaded(tmp_path, 1), prompt, 2, **options))
