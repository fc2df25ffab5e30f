"""Mistral, Qwen and the mixtures of experts against transformers, and the options of training."""

from functools import partial

import numpy as np
import pytest
import torch

import fuser_dist as fuser
from fuser_dist import models
from fuser_dist.models import loss as chunked
from fuser_dist.testing import run_ranks
from tests.support import BF16, assert_close, mesh_of

transformers = pytest.importorskip("transformers")
SIZES = {
    "vocab_size": 67,
    "hidden_size": 24,
    "intermediate_size": 22,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "eos_token_id": None,
}
WINDOW = {"use_sliding_window": True, "sliding_window": 4}
FAMILIES = {
    "mistral": {"sliding_window": 5},
    "qwen2": WINDOW | {"max_window_layers": 1, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 8, "attention_bias": True},
    "mixtral": {"num_local_experts": 5, "router_aux_loss_coef": 0.3},
    "qwen3_moe": WINDOW
    | {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 10}
    | {"mlp_only_layers": [0]},
}
RNG = np.random.default_rng(0)
TOKENS, LABELS = RNG.integers(67, size=(2, 4, 11))
LABELS[0, :7] = -100
DOCUMENTS = np.cumsum(RNG.random((4, 11)) < 0.25, 1) % 2


def saved(folder, kind):
    """A model of transformers with random weights, biases and scales, and its checkpoint."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | FAMILIES[kind])
    theirs = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for parameter in theirs.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    theirs.save_pretrained(folder)
    return theirs.eval(), models.Checkpoint(folder)


@pytest.mark.parametrize("kind", FAMILIES)
def test_logits_and_tokens_match_transformers(tmp_path, kind):
    theirs, source = saved(tmp_path, kind)
    logits, prompt = theirs(torch.tensor(TOKENS)).logits.detach().numpy(), TOKENS[:1, :6]
    tokens = theirs.generate(torch.tensor(prompt), max_new_tokens=4, do_sample=False)[0, 6:]

    def rank():
        weights = source.weights(mesh_of(2))
        assert_close(fuser.jit(source.model.logits)(weights, TOKENS).gather(), logits, 1e-5)
        assert list(models.generate(source.model, weights, prompt[0], 4)) == tokens.tolist()

    run_ranks(2, rank)


def their_steps(theirs, count, microbatches=1):
    """The cross entropy, the gradient's norm and the load-balancing loss of each step."""
    parameters = list(theirs.parameters())
    groups = [
        {"params": [p for p in parameters if (p.ndim > 1) == decays], "weight_decay": 0.01 * decays}
        for decays in (True, False)
    ]
    optimizer, balance = torch.optim.AdamW(groups, 1e-2), getattr(theirs, "router_aux_loss_coef", 0)
    is_first = np.diff(DOCUMENTS, prepend=-1) != 0
    positions = np.arange(11) - np.maximum.accumulate(np.where(is_first, np.arange(11), 0), 1)
    options = {"use_cache": False} | ({"output_router_logits": True} if balance else {})
    for _ in range(count):
        loss = imbalance = torch.zeros(())
        for rows in (slice(i, None, microbatches) for i in range(microbatches)):
            tokens, labels, at = (torch.tensor(x[rows]) for x in (TOKENS, LABELS, positions))
            out = theirs(tokens, position_ids=at, **options)
            total = torch.nn.functional.cross_entropy(out.logits.mT, labels, reduction="sum")
            loss = loss + total / (LABELS >= 0).sum()
            imbalance = imbalance + (out.aux_loss / microbatches if balance else 0)
        optimizer.zero_grad()
        (loss + balance * imbalance).backward()
        norm = torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        yield loss.item(), norm.item(), imbalance.item()


def our_steps(source, state, count, mesh, spec, **options):
    figures = []
    tokens, labels, documents = (fuser.shard(x, mesh, spec) for x in (TOKENS, LABELS, DOCUMENTS))
    for _ in range(count):
        state, loss, metrics = models.train_step(
            source.model, state, tokens, labels, 1e-2, documents=documents, metrics=True, **options
        )
        figures.append([x.gather().item() for x in (loss, *metrics)])
    return state, figures


@pytest.mark.parametrize(
    ("kind", "stages", "spec", "options"),
    [
        ("mistral", 1, (None, "x"), {"recompute": True}),
        ("qwen2", 2, None, {"microbatches": 2}),
        ("qwen3_moe", 1, ("x", None), {"recompute": True, "microbatches": 2}),
    ],
)
def test_training_options_follow_pytorch(tmp_path, monkeypatch, kind, stages, spec, options):
    monkeypatch.setattr(chunked, "_MOST_LOGITS", 800)
    theirs, source = saved(tmp_path, kind)
    meshes = [fuser.DeviceMesh(own) for own in np.arange(2).reshape(stages, -1)]

    def rank():
        state = models.new_state(source.weights(meshes))
        return our_steps(source, state, 3, meshes[0], spec, **options)[1]

    wanted = list(their_steps(theirs, 3, options.get("microbatches", 1)))
    np.testing.assert_allclose(run_ranks(2, rank)[0], wanted, rtol=1e-4)


def in_a_pipeline(source, folder):
    """The figures of 20 steps on 2 stages by 2 by 2. It saves the state after 17."""
    meshes = [fuser.DeviceMesh(own) for own in np.arange(8).reshape(2, 2, 2)]
    state = models.new_state(source.weights(meshes, stored="y", experts="y"))
    state, before = our_steps(source, state, 17, meshes[0], ("y", None), microbatches=2)
    models.save_state(state, source, folder)
    return before + our_steps(source, state, 3, meshes[0], ("y", None), microbatches=2)[1]


def on_three_ranks(source, folder):
    state = models.load_state(source, folder, mesh_of(3), experts="x")
    return our_steps(source, state, 3, mesh_of(3), None, microbatches=2)


@pytest.mark.mpi(min_size=8)
def test_experts_train_in_a_pipeline_of_processes(tmp_path):
    theirs, source = saved(tmp_path, "mixtral")
    folder = fuser.world().allgather(tmp_path)[0] / "state"
    figures = in_a_pipeline(source, folder)
    np.testing.assert_allclose(figures, list(their_steps(theirs, 20, 2)), rtol=1e-3)
    np.testing.assert_allclose(on_three_ranks(source, folder)[1], figures[17:], rtol=1e-4)


def test_experts_train_in_a_pipeline_resume_elsewhere_and_export(tmp_path):
    theirs, source = saved(tmp_path / "source", "mixtral")

    def resumed():
        state, after = on_three_ranks(source, tmp_path / "state")
        models.export(state.weights, source, tmp_path / "export")
        with pytest.raises(models.CheckpointError, match="not an earlier export"):
            models.export(state.weights, source, tmp_path / "source")
        return after

    figures = run_ranks(8, partial(in_a_pipeline, source, tmp_path / "state"))[0]
    np.testing.assert_allclose(figures, list(their_steps(theirs, 20, 2)), rtol=1e-3)
    np.testing.assert_allclose(run_ranks(3, resumed)[0], figures[17:], rtol=1e-4)
    exported = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "export", experts_implementation="eager"
    )
    got, wanted = (m(torch.tensor(TOKENS)).logits.detach().numpy() for m in (exported, theirs))
    assert_close(got, wanted, 1e-3)


def test_a_step_never_holds_all_logits():
    model = models.Llama(**{k: n for k, n in SIZES.items() if n} | {"vocab_size": 2**17})
    weights = model.abstract_weights(mesh_of(1), np.float32)
    step = fuser.ArraySpec((), np.int64, mesh_of(1))
    tokens = fuser.ArraySpec((64, 512), np.int64, mesh_of(1))
    state = models.State(weights, weights, weights, step)
    plan = models.train_step.plan(model, state, tokens, tokens, 0.1, backend="cuda")
    assert plan.peak_bytes < 64 * 512 * 2**17 * 4 / 4


def test_a_stored_head_travels_once_and_a_stored_embedding_never(monkeypatch):
    monkeypatch.setattr(chunked, "_MOST_LOGITS", 2**16)
    model = models.Llama(**{k: n for k, n in SIZES.items() if n} | {"vocab_size": 2**15})
    mesh = fuser.DeviceMesh([[0], [1]])
    weights = model.abstract_weights(mesh, np.float32, "y")
    state = models.State(weights, weights, weights, fuser.ArraySpec((), np.int64, mesh))
    tokens = fuser.ArraySpec((2, 8), np.int64, mesh, ("y", None))
    plan = models.train_step.plan(model, state, tokens, tokens, 0.1, dtype=BF16, backend="cpu")
    large = [(own.kind, own.dtype) for own in plan.collectives if own.nbytes > 2**19]
    assert large == [("allgather", BF16), ("reduce_scatter", np.float32)]


@pytest.mark.parametrize("kind", ["qwen2", "qwen3"], ids=["tied", "untied"])
def test_stored_weights_follow_pytorch_also_inside_jit(tmp_path, monkeypatch, kind):
    """The second step's weights and tokens are computed, so they have no spec yet."""
    monkeypatch.setattr(chunked, "_MOST_LOGITS", 400)
    theirs, source = saved(tmp_path, kind)
    mesh = fuser.DeviceMesh([[0], [1]])

    def two_steps(state, tokens, labels, documents):
        step = partial(
            models.train_step, source.model, rate=1e-2, documents=documents, metrics=True
        )
        state, *first = step(state, tokens, labels)
        return first, step(state, tokens + 0, labels)[1:]

    def rank():
        batch = (fuser.shard(x, mesh, ("y", None)) for x in (TOKENS, LABELS, DOCUMENTS))
        steps = fuser.jit(two_steps)(models.new_state(source.weights(mesh, stored="y")), *batch)
        return [[x.gather().item() for x in (loss, *metrics)] for loss, metrics in steps]

    np.testing.assert_allclose(run_ranks(2, rank)[0], list(their_steps(theirs, 2)), rtol=1e-4)


def test_a_batch_without_labels_spoils_no_weight(tmp_path, monkeypatch):
    monkeypatch.setattr(chunked, "_MOST_LOGITS", 2000)
    source = saved(tmp_path, "mistral")[1]
    state = models.new_state(source.weights(mesh_of(1)))
    state, loss = models.train_step(source.model, state, TOKENS, 0 * LABELS - 100, 1e-2)
    assert np.isnan(loss.item()) and not any(own.gather().any() for own in state.means.values())
