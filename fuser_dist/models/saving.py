"""Saves a training state as a Hugging Face checkpoint, and loads it on any mesh.

The weights and the optimizer's state share one file, so one rename replaces both.
"""

import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import fuser_dist as fuser
from fuser_dist import DeviceMesh
from fuser_dist.models.checkpoints import WEIGHTS, Checkpoint, parts_of
from fuser_dist.models.decoder import HEAD, CheckpointError
from fuser_dist.models.files import library
from fuser_dist.models.training import State

STATE_VERSION = "1"
_VERSION_KEY = "fuser_dist_state"
_MEANS, _SQUARES = "adamw.means.", "adamw.squares."
_COPIED = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)


def save_state(state: State, source: Checkpoint, folder: str | os.PathLike[str]) -> None:
    """Every rank calls it, and rank 0 writes. `source` gives the configuration and tokenizer."""
    model, world, folder = source.model, fuser.world(), Path(folder)
    safetensors, to_file = library("safetensors"), library("safetensors.numpy").save_file
    _earlier_state(source, folder)  # nothing else is ours to replace
    tensors: dict[str, np.ndarray] = {}
    for name, weight in model.table().items():
        own = "" if name == HEAD else model.prefix
        for prefix, tree in (
            (own, state.weights),
            (_MEANS, state.means),
            (_SQUARES, state.squares),
        ):
            whole = tree[name].gather()
            if world.rank == 0:
                tensors |= {prefix + part: whole[rows] for part, rows in parts_of(name, weight)}
    metadata = {"format": "pt", _VERSION_KEY: STATE_VERSION, "step": str(state.step.item())}

    world.barrier()
    failure = None
    if world.rank == 0:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for name in _COPIED:
                if path := source.find(name):
                    _replace(folder / name, partial(shutil.copyfile, path))
            _replace(folder / WEIGHTS, partial(to_file, tensors, metadata=metadata))
        except (OSError, CheckpointError, safetensors.SafetensorError) as error:
            failure = f"cannot save to {folder}: {error}"
    if failure := world.allgather(failure)[0]:
        raise CheckpointError(failure)


def _replace(path: Path, write: Callable[[Path], object]) -> None:
    """`path` has its old content or all of the new, whenever the process or the machine stops."""
    drafts = path.with_name(".saving")  # a folder, since writers make temporary files of their own
    shutil.rmtree(drafts, ignore_errors=True)
    drafts.mkdir()
    draft = drafts / path.name
    try:
        write(draft)
        draft.chmod(drafts.stat().st_mode & 0o666)  # by the umask, which safetensors ignores
        with open(draft, "rb") as file:
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        shutil.rmtree(drafts)


def _earlier_state(source: Checkpoint, folder: Path) -> Checkpoint | None:
    """The state of the same model in `folder`. Any other model there is an error."""
    if not any(next(folder.glob(pattern), None) for pattern in ("*.safetensors", "*model*.bin")):
        return None
    saved = Checkpoint(folder)
    version = (saved.files[0].metadata() or {}).get(_VERSION_KEY)
    if version is None:
        raise CheckpointError(f"{folder} holds a model, but not a saved training state")
    if version != STATE_VERSION:
        raise CheckpointError(
            f"{folder} holds a training state of version {version}, "
            f"but this release reads version {STATE_VERSION}"
        )
    if saved.model != source.model:
        raise CheckpointError(f"{folder} holds the state of another model than {source.name}")
    return saved


def load_state(
    source: Checkpoint, folder: str | os.PathLike[str], mesh: DeviceMesh, stored: str | None = None
) -> State | None:
    """What `save_state` left in `folder`, or None if nothing was saved there."""
    saved = _earlier_state(source, Path(folder))
    if saved is None:
        return None
    weights, means, squares = (
        saved.weights(mesh, stored=stored, prefix=prefix) for prefix in ("", _MEANS, _SQUARES)
    )
    step = np.int64(saved.files[0].metadata()["step"])
    return State(weights, means, squares, fuser.shard(step, mesh))
