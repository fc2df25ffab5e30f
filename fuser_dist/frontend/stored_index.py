"""The folder that `save` writes: an index, and a subfolder with each rank's safetensors files.

A save writes a new subfolder, and then renames a new index over the old one. So whenever it stops,
the index names one checkpoint that is whole. docs/training.md describes the format.
"""

import json
import os
import re
import shutil
import zlib
from pathlib import Path
from typing import Any

from fuser_dist.errors import CheckpointError

INDEX = "index.json"
FORMAT, VERSION = "fuser_dist", 1
PARTS = re.compile("parts-[0-9a-f]{12}")  # the name of a subfolder


def _checksum(index: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps([index.get("parts"), index.get("leaves")]).encode())


def read_index(folder: Path) -> dict[str, Any]:
    path = folder / INDEX
    if not path.exists():
        has_model = any(folder.glob("*.safetensors"))
        hint = "; fuser_dist.models reads a model or a training state" if has_model else ""
        raise CheckpointError(f"{folder} holds no checkpoint, since {path} is missing{hint}")
    try:
        index = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(f"cannot read {path}: {error}") from None
    if not isinstance(index, dict) or index.get("format") != FORMAT:
        raise CheckpointError(f"{path} is not the index of a checkpoint")
    if index.get("version") != VERSION:
        raise CheckpointError(
            f"{path} has the version {index.get('version')}, but this release reads {VERSION}"
        )
    if index.get("crc32") != _checksum(index):
        raise CheckpointError(f"{path} is damaged: its checksum is wrong")
    return index


def write_index(parts: Path, leaves: dict[str, Any], writer: int) -> None:
    """Makes the checkpoint in `parts` the folder's own. Several ranks may do so at once."""
    index: dict[str, Any] = {"format": FORMAT, "version": VERSION}
    index |= {"parts": parts.name, "leaves": leaves}
    flush(parts.parent)
    write_json(index | {"crc32": _checksum(index)}, parts.parent / INDEX, parts / f".{writer}")


def write_json(value: Any, path: Path, draft: Path) -> None:
    """`path` has its old content or all of the new, whenever the process or the machine stops."""
    draft.write_text(json.dumps(value))
    flush(draft)
    os.replace(draft, path)
    flush(path.parent)


def flush(path: Path) -> None:
    """Waits until a file, or a folder's list of files, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def claim(parts: Path) -> None:
    """Makes the subfolder, in a folder that must be empty or hold a checkpoint."""
    folder = parts.parent
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / INDEX).exists():
        for name in sorted(os.listdir(folder)):
            if not (PARTS.fullmatch(name) or name.startswith(".") or name == "lost+found"):
                raise CheckpointError(f"{folder} holds {name}, and no checkpoint to replace")
    sweep(folder)
    parts.mkdir()


def sweep(folder: Path) -> None:
    """Removes the parts of earlier checkpoints, and of saves that never finished."""
    kept = read_index(folder)["parts"] if (folder / INDEX).exists() else None
    for name in os.listdir(folder):
        if PARTS.fullmatch(name) and name != kept:
            shutil.rmtree(folder / name, ignore_errors=True)
