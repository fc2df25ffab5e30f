"""Takes the tensors out of any Python object, and puts others in their place.

Models pass tensors in classes of their own, such as a cache of keys and values. Pickle already
knows how to walk and rebuild those. Its bytes never leave the process.
"""

import io
import pickle
from collections.abc import Hashable, Sequence
from typing import Any

import torch

_BUILT_IN = frozenset((type(None), bool, int, float, str, bytes, tuple, list, dict))


def take_apart(whole: Any) -> tuple["Skeleton", list[Any]]:
    """The object without its tensors, and each of those once."""
    stream = io.BytesIO()
    pickler = _Pickler(stream)
    pickler.dump(whole)
    return Skeleton(stream.getvalue(), pickler.kept), pickler.tensors


class Skeleton:
    def __init__(self, data: bytes, kept: list[Any]) -> None:
        self._bytes, self._kept = data, kept

    @property
    def key(self) -> Hashable:
        return self._bytes, *(x if isinstance(x, Hashable) else id(x) for x in self._kept)

    def with_tensors(self, tensors: Sequence[Any]) -> Any:
        return _Unpickler(self._bytes, [*tensors, *reversed(self._kept)]).load()


class _Pickler(pickle.Pickler):
    """Writes a number in the place of a tensor, and a negative one for an object that is kept."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[Any] = []
        self.kept: list[Any] = []  # not copied: functions, classes, modules and handles
        self._numbers: dict[int, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        if type(value) in _BUILT_IN:
            return None
        if id(value) not in self._numbers:
            if isinstance(value, torch.Tensor):
                self._numbers[id(value)] = len(self.tensors)
                self.tensors.append(value)
            elif callable(value) or not _can_pickle(value):
                self._numbers[id(value)] = ~len(self.kept)
                self.kept.append(value)
        return self._numbers.get(id(value))


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, references: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._references = references

    def persistent_load(self, number: int) -> Any:
        return self._references[number]


def _can_pickle(value: Any) -> bool:
    try:
        value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    except (TypeError, RuntimeError):
        return False
    return not isinstance(value, torch.Generator)
