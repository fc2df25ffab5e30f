"""The training step, and saving and loading its state."""

import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import models
from fuser_dist.testing import run_ranks
from tests.models.decoder_oracle import Oracle
from tests.models.small_checkpoints import small_checkpoint
from tests.support import BF16, ROOT, assert_close, kinds, mesh_of

RATE = 3e-3
_WINDOWS = np.random.default_rng(2).integers(30, size=(20, 5, 17)) * 8
BATCHES = [(window[:, :-1], window[:, 1:]) for window in _WINDOWS]


def train(model, state, batches, **options):
    losses = []
    for batch in batches:
        inputs, labels = (fuser.shard(x, state.step.mesh, ("y", None)) for x in batch)
        state, loss = models.train_step(model, state, inputs, labels, RATE, **options)
        losses.append(loss.item())
    return state, losses


@pytest.mark.parametrize(
    ("kind", "stored", "next_mesh"),
    [
        ("gpt2", None, (1, 3)),
        ("gpt2", "y", (3, 1)),
        ("llama", None, (3, 1)),
        ("llama-options", "y", (1, 3)),
    ],
)
def test_losses_follow_pytorch_also_when_resumed_on_another_mesh(
    tmp_path, monkeypatch, kind, stored, next_mesh
):
    if kind != "llama":  # on a GPU, each case spends long on compiling
        monkeypatch.setenv("FUSER_DIST_BACKEND", "cpu")
    folder, saved = tmp_path / "source", tmp_path / "saved"
    oracle, optimizer = Oracle(*small_checkpoint(folder, kind)), models.AdamW(weight_decay=0.5)
    wanted = oracle.train(BATCHES, RATE, optimizer.weight_decay)
    assert wanted[-1] < wanted[0] - 1

    def first():
        source = models.Checkpoint(folder)
        state = models.new_state(source.weights(mesh_of(2, 2), stored=stored))
        state, early = train(source.model, state, BATCHES[:10], optimizer=optimizer)
        models.save_state(state, source, saved)
        return early + train(source.model, state, BATCHES[10:], optimizer=optimizer)[1]

    def resumed():
        source = models.Checkpoint(folder)
        state = models.load_state(source, saved, mesh_of(*next_mesh), stored)
        assert state.step.item() == 10
        state, losses = train(source.model, state, BATCHES[10:], optimizer=optimizer)
        models.save_state(state, source, saved)
        return losses

    np.testing.assert_allclose(run_ranks(4, first), [wanted] * 4, rtol=0, atol=1e-3)
    np.testing.assert_allclose(run_ranks(3, resumed), [wanted[10:]] * 3, rtol=0, atol=1e-3)
    tensors = pytest.importorskip("safetensors.numpy").load_file(saved / "model.safetensors")
    for name, parameter in oracle.parameters.items():
        if parameter.ndim == 2:  # a key's bias has no gradient, so AdamW moves it by rounding noise
            assert_close(tensors[name], parameter.detach().numpy(), 1e-3)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_bfloat16_activations_with_float32_weights(tmp_path, kind):
    wanted = Oracle(*small_checkpoint(tmp_path, kind, BF16)).train(BATCHES[:5], RATE)

    def rank():
        source = models.Checkpoint(tmp_path)
        state = models.new_state(source.weights(mesh_of(2, 1), stored="y"))
        state, losses = train(source.model, state, BATCHES[:5], dtype=BF16)
        assert {weight.dtype.name for weight in state.weights.values()} == {"float32"}
        np.testing.assert_allclose(losses, wanted, rtol=1e-2)

    run_ranks(2, rank)


def test_a_tensor_parallel_layer_adds_four_all_reduces(tmp_path):
    small_checkpoint(tmp_path, "llama")
    mesh = mesh_of(4)

    def collectives(layers):
        model = replace(models.Checkpoint(tmp_path).model, num_hidden_layers=layers)
        weights = model.abstract_weights(mesh, np.float32)
        state = models.State(weights, weights, weights, fuser.ArraySpec((), np.int64, mesh))
        return kinds(models.train_step.plan(model, state, *BATCHES[0], RATE))

    assert collectives(3) == ["allreduce"] * (len(collectives(2)) + 4)


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """A source, and a state of it that is saved in `tmp_path / "saved"`."""
    monkeypatch.setenv("FUSER_DIST_BACKEND", "cpu")
    small_checkpoint(tmp_path / "source", "llama")
    source = models.Checkpoint(tmp_path / "source")
    state = models.new_state(source.weights(mesh_of(1)))
    models.save_state(state, source, tmp_path / "saved")
    return source, state


# The kernel ends the process, with no clean-up, once the weights' file is part written.
_KILLED = """
import resource, signal, sys
import numpy as np
from fuser_dist import DeviceMesh, models, shard

source, mesh = models.Checkpoint(sys.argv[1]), DeviceMesh([0])
state = models.load_state(source, sys.argv[2], mesh)._replace(step=shard(np.int64(1), mesh))
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[3]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
models.save_state(state, source, sys.argv[2])
"""


@pytest.mark.parametrize("handler", ["SIG_DFL", "SIG_IGN"], ids=["killed", "write fails"])
def test_an_interrupted_save_leaves_the_previous_one_whole(tmp_path, saved, handler):
    (source, state), folder = saved, tmp_path / "saved"
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    command = [sys.executable, "-c", _KILLED, source.name, folder, handler]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if handler == "SIG_DFL":
        assert done.returncode == -signal.SIGXFSZ, done.stderr
    else:
        assert "CheckpointError: cannot save to" in done.stderr
    assert {name: (folder / name).read_bytes() for name in before} == before
    assert models.load_state(source, folder, mesh_of(1)).step.item() == 0
    models.save_state(state, source, folder)
    assert {path.name for path in folder.iterdir()} == before.keys()


def test_a_saved_state_is_an_ordinary_checkpoint(tmp_path, saved):
    assert len({path.stat().st_mode for path in (tmp_path / "saved").iterdir()}) == 1
    load = pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained
    ours, theirs = (load(tmp_path / name).state_dict() for name in ("saved", "source"))
    assert all(ours[name].equal(theirs[name]) for name in theirs)


def test_a_large_state_is_written_part_by_part(tmp_path, saved, monkeypatch):
    (source, state), folder = saved, tmp_path / "saved"
    load = pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained
    theirs = load(tmp_path / "source").state_dict()
    for step, limit in enumerate((100_000, 200_000, 10**9), 1):
        monkeypatch.setattr(models.saving, "_PART_BYTES", limit)
        state = state._replace(step=fuser.shard(np.int64(step), mesh_of(1)))
        models.save_state(state, source, folder)
        assert models.load_state(source, folder, mesh_of(1)).step.item() == step
        files = list(folder.glob("*.safetensors"))
        assert len(files) == len(models.Checkpoint(folder).files) and (len(files) > 1) == (step < 3)
        ours = load(folder).state_dict()
        assert all(ours[name].equal(theirs[name]) for name in theirs)


def test_only_a_state_of_the_same_model_is_replaced_or_resumed(tmp_path, saved, monkeypatch):
    source, state = saved
    assert models.load_state(source, tmp_path / "absent", mesh_of(1)) is None
    with pytest.raises(models.CheckpointError, match="not a saved training state"):
        models.save_state(state, source, source.name)
    small_checkpoint(tmp_path / "other", "gpt2")
    with pytest.raises(models.CheckpointError, match="another model"):
        models.load_state(models.Checkpoint(tmp_path / "other"), tmp_path / "saved", mesh_of(1))
    monkeypatch.setattr(models.saving, "STATE_VERSION", "2")
    with pytest.raises(models.CheckpointError, match="version 1, but this release reads version 2"):
        models.load_state(source, tmp_path / "saved", mesh_of(1))
