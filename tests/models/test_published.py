"""Published checkpoints, loaded by name, against transformers."""

import numpy as np
import pytest
import torch

import fuser_dist as fuser
from fuser_dist import models
from fuser_dist.cli import main
from fuser_dist.testing import run_ranks
from tests.models.hub import require_hub
from tests.support import kinds, mesh_of

PROMPT, COUNT = "The capital of France is", 20


@pytest.fixture(
    scope="module", params=["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def published(request):
    """The name, the prompt's tokens, those with their continuation, and the logits of all."""
    name, transformers = request.param, require_hub()
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = transformers.AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt")
    with torch.no_grad():
        tokens = theirs.generate(**prompt, max_new_tokens=COUNT, do_sample=False)
        return name, prompt.input_ids[0].tolist(), tokens.numpy(), theirs(tokens).logits.numpy()


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_logits_and_greedy_tokens_match_transformers(published, ranks):
    name, prompt, tokens, logits = published
    assert tokens.shape == (1, len(prompt) + COUNT)
    checkpoint = models.Checkpoint(name)
    model = checkpoint.model
    assert checkpoint.tokenizer.encode(PROMPT).ids == prompt

    def rank():
        weights, forward = checkpoint.weights(mesh_of(ranks), np.float32), fuser.jit(model.logits)
        worst = np.abs(forward(weights, tokens).gather() - logits).max()
        return worst, list(models.generate(model, weights, prompt, COUNT, checkpoint.stop_tokens))

    for worst, generated in run_ranks(ranks, rank):
        assert worst < 1e-3
        assert prompt + generated == tokens[0].tolist()
    print(f"{name} on {ranks} ranks: the logits differ by at most {worst:.1e}")

    plan = fuser.jit(model.logits).plan(model.abstract_weights(mesh_of(ranks), np.float32), tokens)
    assert kinds(plan) == ["allreduce"] * (1 + 2 * model.cache_axes[0]) * (ranks > 1)


def test_the_command_answers_a_chat_as_transformers_does(capsys):
    name, question, transformers = (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "Why is ice cold?",
        require_hub(),
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    answer = theirs.generate(**prompt, max_new_tokens=COUNT, do_sample=False)
    wanted = tokenizer.decode(answer[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)
    capsys.readouterr()
    assert (
        main(["generate", "--model", name, "--chat", "--dtype=float32", "--prompt", question]) == 0
    )
    assert capsys.readouterr().out == wanted + "\n"
