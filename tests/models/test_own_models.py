"""Users' own decoders, and weights that lie on no mesh."""

from dataclasses import dataclass

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import ArraySpec, models, ops
from fuser_dist.models.decoder import Attend, Decoder, Weight, merge_heads, split_heads
from tests.models.small_checkpoints import CONFIGS
from tests.support import mesh_of


@dataclass(frozen=True, kw_only=True)
class Own(Decoder):
    prefix, embedding, cache_axes = "", "table", (1, 2, 4)

    def body_table(self):
        return {"table": Weight((self.vocab_size, 8), ("x", None))}

    def hidden(self, weights, tokens, positions, attend: Attend):
        x = split_heads(ops.embedding(tokens, weights["table"]), 4)
        return merge_heads(attend(0, x, x, x, 0.5))


def test_an_own_decoder_generates_what_its_logits_say(on_the_host):
    model, table = Own(vocab_size=9), np.random.default_rng(0).normal(size=(2, 9, 8))
    weights = {n: fuser.shard(x, mesh_of(1)) for n, x in zip(model.table(), table, strict=True)}
    tokens = [3, 1, *models.generate(model, weights, [3, 1], 3)]
    logits = fuser.jit(model.logits)(weights, np.array([tokens[:-1]])).gather()
    assert logits[0, 1:].argmax(-1).tolist() == tokens[2:]


@pytest.mark.parametrize(("kind", "name"), [(models.GPT2, "gpt2"), (models.Llama, "llama")])
def test_with_plain_weights_the_logits_lie_as_the_tokens_do(kind, name):
    model = kind.from_config(CONFIGS[name])
    weights = {name: np.zeros(own.shape, np.float32) for name, own in model.table().items()}
    tokens = ArraySpec((4, 8), np.int64, mesh_of(2, 2), ("y", None))
    passed = fuser.jit(model.logits).plan(weights, tokens, backend="cpu")
    closed_over = fuser.jit(lambda x: model.logits(weights, x)).plan(tokens, backend="cpu")
    for plan in (passed, closed_over):
        assert plan.outputs[0].spec == ("y", None, None) and not plan.collectives
