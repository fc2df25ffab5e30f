"""`Checkpoint`: a Hugging Face model, by name or in a folder. Each rank reads only its slices."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

import fuser_dist as fuser
from fuser_dist import DeviceMesh, ShardedArray
from fuser_dist.models import chat
from fuser_dist.models.decoder import HEAD, CheckpointError, Decoder, Weight
from fuser_dist.models.families import FAMILIES
from fuser_dist.models.files import CONFIG, Folder, Repository, library
from fuser_dist.models.gpt2 import GPT2
from fuser_dist.models.llama import Llama

# For each model_type: a subclass of `Decoder`, or a function from config.json to a decoder.
ARCHITECTURES: dict[str, Any] = {"gpt2": GPT2, "llama": Llama, **FAMILIES}
WEIGHTS = "model.safetensors"
INDEX = WEIGHTS + ".index.json"
_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"}
# Old checkpoints hold the causal mask and the rotary frequencies, which follow from config.json.
_BUFFERS = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq")
_ROWS_COMPARED = 4096  # at a time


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
        self._source = Folder(self.name) if os.path.isdir(self.name) else Repository(self.name)
        self.config = self._json(self.file(CONFIG))
        kind = self.config.get("model_type")
        if str(kind) not in ARCHITECTURES:
            raise CheckpointError(
                f"{self.name} has the architecture {kind!r}; "
                f"the supported ones are {', '.join(ARCHITECTURES)}"
            )
        if self.config.get("quantization_config"):
            raise CheckpointError(f"{self.name} is quantized, which is not supported")
        read = ARCHITECTURES[str(kind)]
        self.model: Decoder = getattr(read, "from_config", read)(self.config)

    def file(self, name: str) -> Path:
        path = self.find(name)
        if path is None:
            raise CheckpointError(f"{self.name} has no {name}")
        return path

    def find(self, name: str) -> Path | None:
        """The local path of one of the checkpoint's files, if it has that file."""
        return self._source.find(name)

    @staticmethod
    def _json(path: Path) -> dict[str, Any]:
        with _reading(path):
            return {**json.loads(path.read_bytes())}

    @cached_property
    def tokenizer(self) -> Any:
        """A `tokenizers.Tokenizer` that neither truncates nor pads."""
        tokenizers, path = library("tokenizers"), self.file("tokenizer.json")
        with _reading(path):
            tokenizer = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def chat(self, message: str) -> list[int]:
        """The tokens of a user's message in the chat template, up to the start of the answer."""
        listed, apart = self.find("tokenizer_config.json"), self.find("chat_template.jinja")
        settings = self._json(listed) if listed else {}
        with _reading(apart or listed or Path(self.name)):
            template = apart.read_text("utf-8-sig") if apart else chat.default_template(settings)
            text = template and chat.render(template, settings, message)
        if not text:
            raise CheckpointError(f"{self.name} has no chat template")
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False).ids
        return ids

    @cached_property
    def stop_tokens(self) -> list[int]:
        path = self.find("generation_config.json")
        ids = (self.config | (self._json(path) if path else {})).get("eos_token_id")
        return ids if isinstance(ids, list) else [] if ids is None else [ids]

    @cached_property
    def _parts(self) -> list[tuple[Any, list[str]]]:
        """Each open safetensors file, with the names of the tensors that come from it."""
        named = self.config.get("transformers_weights")
        path = self.file(str(named)) if named else self._source.find(WEIGHTS, INDEX)
        if path is None:
            raise CheckpointError(f"{self.name} has neither {WEIGHTS} nor {INDEX}")
        if path.suffix != ".json":
            file = _open(path)
            return [(file, file.keys())]
        homes = self._json(path).get("weight_map")
        if not isinstance(homes, dict):
            raise CheckpointError(f"{path} has no weight_map")
        parts = []
        for part in sorted(set(map(str, homes.values()))):
            file, names = _open(self.file(part)), [n for n in homes if homes[n] == part]
            if missing := set(names).difference(file.keys()):
                raise CheckpointError(f"{path} puts {min(missing)} in {part}, which lacks it")
            parts.append((file, names))
        return parts

    @property
    def files(self) -> list[Any]:
        """The open safetensors files."""
        return [file for file, _ in self._parts]

    @cached_property
    def _tensors(self) -> dict[str, Any]:
        model, tensors = self.model, {}
        for file, names in self._parts:
            for name in names:
                if (short := name.removeprefix(model.prefix)) in tensors:
                    raise CheckpointError(f"{self.name} has both {short} and {model.prefix}{short}")
                tensors[short] = file.get_slice(name)
        if model.tie_word_embeddings and HEAD in tensors:  # either name may be the one kept
            head = tensors.pop(HEAD)
            if not _are_equal(tensors.setdefault(model.embedding, head), head):
                raise CheckpointError(
                    f"{HEAD} of {self.name} differs from {model.embedding}, but {CONFIG} ties "
                    "them: set tie_word_embeddings to false to use both"
                )
        self._check_all_used(tensors)
        return tensors

    def _check_all_used(self, tensors: dict[str, Any]) -> None:
        """A tensor inside the model's own modules, such as another layer or a bias, must have a
        use. Those of other modules, such as a classifier or an optimizer, are left alone."""
        table = self.model.table()
        used = {part for name, weight in table.items() for part, _ in parts_of(name, weight)}
        modules = {name.partition(".")[0] for name in (*used, HEAD)}
        for name in sorted(tensors.keys() - used):
            if name.partition(".")[0] in modules and not name.endswith(_BUFFERS):
                raise CheckpointError(
                    f"{self.name} has the tensor {name}, for which {CONFIG} has no place"
                )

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
        self,
        mesh: DeviceMesh | Sequence[DeviceMesh],
        dtype: Any = None,
        stored: str | None = None,
        prefix: str = "",
        experts: str | None = None,
    ) -> dict[str, ShardedArray]:
        """The weights in `dtype` or else as saved, lying as `abstract_weights` says.

        With `prefix`, the tensors whose names start so, such as an optimizer's.
        """
        model, table = self.model, self.model.table()
        sources = {
            name: [
                (
                    self._tensor(prefix + part, (rows.stop - rows.start, *weight.shape[1:][-1:])),
                    rows,
                )
                for part, rows in parts_of(name, weight)
            ]
            for name, weight in table.items()
        }
        if dtype is None:
            dtype = np.dtype(_DTYPES[sources[model.embedding][0][0].get_dtype()])
        return {
            name: fuser.from_callback(
                like.shape, dtype, like.mesh, like.spec, partial(_read, sources[name], like.shape)
            )
            for name, like in model.abstract_weights(mesh, dtype, stored, experts).items()
        }


def _open(path: Path) -> Any:
    safetensors = library("safetensors")
    with _reading(path):
        return safetensors.safe_open(path, "numpy")


def _are_equal(a: Any, b: Any) -> bool:
    if a is b:
        return True
    shape = a.get_shape()
    if shape != b.get_shape() or not shape or not {a.get_dtype(), b.get_dtype()} <= _DTYPES.keys():
        return False
    starts = range(0, shape[0], _ROWS_COMPARED)
    blocks = (slice(start, min(start + _ROWS_COMPARED, shape[0])) for start in starts)
    return all(np.array_equal(a[rows].astype(float), b[rows].astype(float)) for rows in blocks)


def _read(parts: list[tuple[Any, slice]], shape: tuple[int, ...], block: tuple[slice, ...]) -> Any:
    """A block of the tensors that are stacked along their rows, and for experts again."""
    if len(shape) == 3 and block[0].start < block[0].stop:
        starts = (expert * shape[1] for expert in range(block[0].start, block[0].stop))
        own = (slice(start + block[1].start, start + block[1].stop) for start in starts)
        return np.stack([_read(parts, shape[1:], (rows, block[2])) for rows in own])
    pieces = []
    for tensor, rows in parts:
        start, stop = max(block[0].start, rows.start), min(block[0].stop, rows.stop)
        if start < stop and all(own.start < own.stop for own in block):
            pieces.append(tensor[(slice(start - rows.start, stop - rows.start), *block[1:])])
    if not pieces:
        return np.empty([own.stop - own.start for own in block])
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
