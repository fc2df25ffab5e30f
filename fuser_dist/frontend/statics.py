"""Static arguments: what of them selects a plan, and when that plan is out of date.

A value, such as a tuple or a frozen dataclass, is spelt out in full. An object that compares by
identity, such as the `self` of a method, selects its plans by that identity. Its attributes may
change, so a `Watch` remembers those that tracing read.
"""

import dataclasses
import types
import weakref
from decimal import Decimal
from enum import Enum
from typing import Any

import numpy as np

from fuser_dist.frontend.array import ShardedArray
from fuser_dist.mesh.device_mesh import DeviceMesh
from fuser_dist.runtime.foreign import is_tensor

_EXACT = frozenset((type(None), bool, int, str, bytes))  # equal ones behave alike
_ROUNDED = (float, complex, Decimal, np.generic)  # 0.0 equals -0.0, and NaN not even itself
_CONSTANT = (type, np.dtype, Enum, types.BuiltinFunctionType, types.ModuleType)

_remembered: dict[int, Any] = {}  # frozen dataclasses that cannot change, by id


class Static:
    """A value that is part of the signature. `objects` are those in it that may change."""

    __slots__ = ("objects", "spelling", "value")

    def __init__(self, value: Any) -> None:
        self.value = value
        self.objects: list[Any] = []
        self.spelling = _spelt(value, self.objects)

    def __eq__(self, other: object) -> bool:
        return type(other) is Static and self.spelling == other.spelling

    def __hash__(self) -> int:
        return hash(self.spelling)

    def __repr__(self) -> str:
        return f"Static({self.value!r})"


def plainly_spelt(value: Any) -> Any:
    """None unless it has no parts."""
    if type(value) in _EXACT or isinstance(value, _CONSTANT):
        return type(value), value
    if isinstance(value, _ROUNDED):
        return type(value), repr(value)
    return (value, value.names) if isinstance(value, DeviceMesh) else None


def _spelt(value: Any, objects: list[Any]) -> Any:
    """Equal only for values that no function can tell apart, so 1, 1.0 and True all differ."""
    kind = type(value)
    if known := _remembered.get(id(value)):
        return known
    if plain := plainly_spelt(value):
        return plain
    if kind is Static:
        objects += value.objects
        return kind, value.spelling
    if isinstance(value, tuple | list | frozenset | dict):
        parts = value.items() if isinstance(value, dict) else value
        if getattr(value, "__dict__", None):  # a subclass with attributes too
            objects.append(value)
        return kind, *[_spelt(part, objects) for part in parts]
    if kind is types.MethodType:
        return value.__func__, _spelt(value.__self__, objects)
    if is_known_by_identity(value):
        objects.append(value)
        return kind, id(value)
    if dataclasses.is_dataclass(value):
        return _spelt_dataclass(value, objects)
    hash(value)  # a TypeError if it has none
    objects.append(value)
    return kind, value


def _spelt_dataclass(value: Any, objects: list[Any]) -> Any:
    hash(value)
    before, own = len(objects), dataclasses.fields(value)
    parts = [_spelt(getattr(value, f.name, None), objects) for f in own if f.compare]
    spelling = type(value), *parts
    has_more = getattr(value, "__dict__", {}).keys() - {f.name for f in own}
    if has_more or not all(f.compare for f in own) or not value.__dataclass_params__.frozen:
        objects.append(value)
    elif len(objects) == before and hasattr(value, "__weakref__"):
        _remembered[id(value)] = spelling
        weakref.finalize(value, _remembered.pop, id(value), None)
    return spelling


def is_known_by_identity(value: Any) -> bool:
    kind: Any = type(value)
    return kind.__eq__ is object.__eq__ or isinstance(value, ShardedArray) or is_tensor(value)


def without_values(key: Any) -> Any:
    """A key equal to `key`, which keeps no object alive that is known by its identity."""
    if type(key) is Static:
        bare = Static(None)
        bare.spelling = key.spelling
        return bare
    return tuple(map(without_values, key)) if isinstance(key, tuple) else key
