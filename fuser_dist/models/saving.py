"""Saves a training state as a Hugging Face checkpoint, and loads it on any mesh.

The weights and the optimizer's state share one file, so one rename replaces both. A large state has
several parts under new names, and the rename is that of their index.
"""

import itertools
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import fuser_dist as fuser
from fuser_dist import DeviceMesh, ShardedArray, ops
from fuser_dist.frontend.saving import attempt, raise_together
from fuser_dist.models.checkpoints import INDEX, WEIGHTS, Checkpoint, parts_of
from fuser_dist.models.decoder import HEAD, CheckpointError
from fuser_dist.models.files import library
from fuser_dist.models.passes import Weights
from fuser_dist.models.training import State

STATE_VERSION = "1"
_VERSION_KEY, _EXPORT_KEY = "fuser_dist_state", "fuser_dist_export"
_MEANS, _SQUARES = "adamw.means.", "adamw.squares."
_PART_BYTES = 5 * 10**9
_PART = re.compile(r"model-[0-9a-f]{8}-\d{5}\.safetensors")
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
    model = source.model
    _earlier_state(source, Path(folder))  # nothing else is ours to replace
    tensors = [
        (tree[name], {prefix + part: rows for part, rows in parts_of(name, weight)})
        for name, weight in model.table().items()
        for prefix, tree in (
            ("" if name == HEAD else model.prefix, state.weights),
            (_MEANS, state.means),
            (_SQUARES, state.squares),
        )
    ]
    metadata = {_VERSION_KEY: STATE_VERSION, "step": str(state.step.gather().item())}
    write_model(tensors, metadata, source, Path(folder))


def export(
    weights: Weights, source: Checkpoint, folder: str | os.PathLike[str], dtype: Any = None
) -> None:
    """Writes the weights alone as a Hugging Face checkpoint, in `dtype` or else as they are."""
    folder, model = Path(folder), source.model
    if _holds_a_model(folder) and _EXPORT_KEY not in (Checkpoint(folder).files[0].metadata() or {}):
        raise CheckpointError(f"{folder} holds a model that is not an earlier export")
    cast = fuser.jit(lambda x: ops.astype(x, dtype))
    tensors = [
        (
            weights[name] if dtype is None else cast(weights[name]),
            {prefix + part: rows for part, rows in parts_of(name, weight)},
        )
        for name, weight in model.table().items()
        for prefix in ["" if name == HEAD else model.prefix]
    ]
    write_model(tensors, {_EXPORT_KEY: "1"}, source, folder)


def write_model(
    tensors: Sequence[tuple[ShardedArray, Mapping[str, slice]]],
    metadata: Mapping[str, str],
    source: Checkpoint,
    folder: Path,
) -> None:
    """Replaces the model in `folder`. Each array comes with the names of its stretches of rows.

    Rank 0 holds one part at a time, and the others one array.
    """
    world, save_file = fuser.world(), library("safetensors.numpy").save_file
    sizes = [array.size * array.dtype.itemsize for array, _ in tensors]
    numbers = [end // _PART_BYTES for end in itertools.accumulate(sizes)]
    fresh = world.allgather(secrets.token_hex(4))[0]  # so that no part replaces an earlier one
    files = [f"model-{fresh}-{n:05}.safetensors" if numbers[-1] else WEIGHTS for n in numbers]
    homes = {name: file for file, (_, rows) in zip(files, tensors, strict=True) for name in rows}
    held: dict[str, np.ndarray] = {}

    def on_first_rank(action: Callable[[], object]) -> None:
        raise_together(attempt(action) if world.rank == 0 else None, f"save to {folder}")

    def prepare() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for name in _COPIED:
            if path := source.find(name):
                _replace(folder / name, partial(shutil.copyfile, path))

    def finish() -> None:
        """Readers prefer the single file to the index, so the old model lasts until it is gone."""
        index = json.dumps({"metadata": {"total_size": sum(sizes)}, "weight_map": homes})
        if numbers[-1]:
            _replace(folder / INDEX, lambda path: path.write_text(index))
        (folder / (WEIGHTS if numbers[-1] else INDEX)).unlink(missing_ok=True)
        for name in set(filter(_PART.fullmatch, os.listdir(folder))) - set(files):
            (folder / name).unlink()

    on_first_rank(prepare)
    write = partial(save_file, held, metadata={"format": "pt", **metadata})
    for (array, named), file, following in zip(tensors, files, [*files[1:], None], strict=True):
        whole = array.gather()
        whole = whole.reshape(-1, whole.shape[-1]) if array.ndim == 3 else whole  # experts
        held.update({name: whole[rows] for name, rows in named.items()} if world.rank == 0 else {})
        if file != following:
            on_first_rank(partial(_replace, folder / file, write))
            held.clear()
    on_first_rank(finish)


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


def _holds_a_model(folder: Path) -> bool:
    """Parts without an index are only what a killed save has left."""
    found = (path for own in ("*.safetensors", "*model*.bin", INDEX) for path in folder.glob(own))
    return not all(_PART.fullmatch(path.name) for path in found)


def _earlier_state(source: Checkpoint, folder: Path) -> Checkpoint | None:
    """The state of the same model in `folder`. Any other model there is an error."""
    if not _holds_a_model(folder):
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
    source: Checkpoint,
    folder: str | os.PathLike[str],
    mesh: DeviceMesh | Sequence[DeviceMesh],
    stored: str | None = None,
    experts: str | None = None,
) -> State | None:
    """What `save_state` left in `folder`, or None if nothing was saved there."""
    saved = _earlier_state(source, Path(folder))
    if saved is None:
        return None
    weights, means, squares = (
        saved.weights(mesh, None, stored, prefix, experts) for prefix in ("", _MEANS, _SQUARES)
    )
    step = np.int64(saved.files[0].metadata()["step"])
    return State(weights, means, squares, fuser.shard(step, weights[source.model.embedding].mesh))
