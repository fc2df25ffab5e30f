"""`Checkpoint`: a Hugging Face model, by name or in a folder. Each rank reads only its slices."""

import importlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

import fuser_dist as fuser
from fuser_dist import DeviceMesh, FuserError, ShardedArray
from fuser_dist.models.decoder import HEAD, CheckpointError, Decoder, Weight
from fuser_dist.models.gpt2 import GPT2
from fuser_dist.models.llama import Llama

ARCHITECTURES: dict[str, type[Decoder]] = {"gpt2": GPT2, "llama": Llama}
WEIGHTS = "model.safetensors"
_INDEX = WEIGHTS + ".index.json"
_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"}


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise FuserError(f"{error}: install fuser-dist[models]") from None


def parts_of(name: str, weight: Weight) -> Iterator[tuple[str, slice]]:
    """The checkpoint's tensors that make up a weight, each with its rows in it."""
    start = 0
    for part, rows in weight.parts or [(name, weight.shape[0])]:
        yield part, slice(start, start + rows)
        start += rows


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # tokenizers raises nothing narrower
        raise CheckpointError(f"cannot read {path}: {error}") from None


class Checkpoint:
    """Files of the hub are downloaded when first needed. `model` is the architecture."""

    def __init__(self, name_or_folder: str | os.PathLike[str]) -> None:
        self.name = os.path.expanduser(name_or_folder)
        self.config = self._json(self.file("config.json"))
        kind = self.config.get("model_type")
        if str(kind) not in ARCHITECTURES:
            raise CheckpointError(
                f"{self.name} has the architecture {kind!r}; "
                f"the supported ones are {', '.join(ARCHITECTURES)}"
            )
        if self.config.get("quantization_config"):
            raise CheckpointError(f"{self.name} is quantized, which is not supported")
        self.model = ARCHITECTURES[str(kind)].from_config(self.config)

    def file(self, name: str) -> Path:
        path = self.find(name)
        if path is None:
            raise CheckpointError(f"{self.name} has no {name}")
        return path

    def find(self, name: str) -> Path | None:
        """The local path of one of the checkpoint's files, if it has that file."""
        if os.path.isdir(self.name):
            path = Path(self.name, name)
            return path if path.is_file() else None
        hub, errors = library("huggingface_hub"), library("huggingface_hub.errors")
        try:
            return Path(hub.hf_hub_download(self.name, name))
        except Exception as error:  # the HTTP client's errors share no base with the hub's
            # Offline, a file that is not in the cache counts as absent.
            if isinstance(error, errors.EntryNotFoundError) and name != "config.json":
                return None
            raise CheckpointError(
                f"{self.name} is not a folder, and its {name} cannot be had from the hub: {error}"
            ) from None

    @staticmethod
    def _json(path: Path) -> dict[str, Any]:
        with _reading(path):
            return {**json.loads(path.read_bytes())}

    @cached_property
    def tokenizer(self) -> Any:
        """A `tokenizers.Tokenizer` that neither truncates nor pads."""
        tokenizers, path = library("tokenizers"), self.file("tokenizer.json")
        with _reading(path):
            tokenizer = tokenizers.Tokenizer.from_file(str(path))
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    @cached_property
    def stop_tokens(self) -> list[int]:
        path = self.find("generation_config.json")
        ids = (self.config | (self._json(path) if path else {})).get("eos_token_id")
        return ids if isinstance(ids, list) else [] if ids is None else [ids]

    @cached_property
    def files(self) -> list[Any]:
        """The open safetensors files."""
        safetensors = library("safetensors")
        if whole := self.find(WEIGHTS):
            paths = [whole]
        elif index := self.find(_INDEX):
            listed = self._json(index).get("weight_map")
            if not isinstance(listed, dict):
                raise CheckpointError(f"{index} has no weight_map")
            paths = [self.file(name) for name in sorted(set(map(str, listed.values())))]
        else:
            raise CheckpointError(f"{self.name} has neither {WEIGHTS} nor {_INDEX}")
        files = []
        for path in paths:
            with _reading(path):
                files.append(safetensors.safe_open(path, "numpy"))
        return files

    @cached_property
    def _tensors(self) -> dict[str, Any]:
        model = self.model
        tensors = {
            name.removeprefix(model.prefix): file.get_slice(name)
            for file in self.files
            for name in file.keys()
        }
        if model.tie_word_embeddings and HEAD in tensors:  # either name may be the one kept
            tensors.setdefault(model.embedding, tensors[HEAD])
        return tensors

    def _tensor(self, name: str, shape: tuple[int, ...]) -> Any:
        tensor = self._tensors.get(name)
        if tensor is None:
            raise CheckpointError(f"{self.name} lacks the tensor {name}")
        found = tuple(tensor.get_shape())
        if found != shape or tensor.get_dtype() not in _DTYPES:
            raise CheckpointError(
                f"the tensor {name} of {self.name} is {tensor.get_dtype()} of shape {found}, but "
                f"config.json calls for the shape {shape} and one of {', '.join(_DTYPES)}"
            )
        return tensor

    def weights(
        self, mesh: DeviceMesh, dtype: Any = None, stored: str | None = None, prefix: str = ""
    ) -> dict[str, ShardedArray]:
        """The weights on `mesh`, in `dtype` or else as saved, and `Stored` over that mesh axis.

        With `prefix`, the tensors whose names start so, such as an optimizer's.
        """
        model, table = self.model, self.model.table()
        sources = {
            name: [
                (self._tensor(prefix + part, (rows.stop - rows.start, *weight.shape[1:])), rows)
                for part, rows in parts_of(name, weight)
            ]
            for name, weight in table.items()
        }
        if dtype is None:
            dtype = np.dtype(_DTYPES[sources[model.embedding][0][0].get_dtype()])
        return {
            name: fuser.from_callback(
                like.shape, dtype, mesh, like.spec, partial(_read, sources[name])
            )
            for name, like in model.abstract_weights(mesh, dtype, stored).items()
        }


def _read(parts: list[tuple[Any, slice]], block: tuple[slice, ...]) -> Any:
    """A block of the tensors that are stacked along their rows."""
    pieces = []
    for tensor, rows in parts:
        start, stop = max(block[0].start, rows.start), min(block[0].stop, rows.stop)
        if start < stop and all(own.start < own.stop for own in block):
            pieces.append(tensor[(slice(start - rows.start, stop - rows.start), *block[1:])])
    if not pieces:
        return np.empty([own.stop - own.start for own in block])
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
