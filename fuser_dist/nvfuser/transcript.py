"""The calls that made a definition, as Python source that makes it again."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from enum import Enum
from typing import Any, NamedTuple, TypeVar, cast

from fuser_dist.ir import trees
from fuser_dist.mesh.device_mesh import DeviceMesh
from fuser_dist.nvfuser.values import Fusion, Val, fusion_of

F = TypeVar("F", bound=Callable[..., Any])
_HEADER = "def nvfuser_fusion(fd: FusionDefinition) -> None:"
_IMPORTED = ("DataType", "MemoryType", "ParallelType", "multidevice")
_inside: ContextVar[bool] = ContextVar("inside a recorded call", default=False)


class Statement(NamedTuple):
    parts: list[Any]  # of the call: text, and the values and axes whose names stand between
    result: Any
    made: Sequence[Val]  # all the values that it added to the definition
    is_query: bool  # if so, it is left out unless its result is used


def recorded(function: F, name: str = "", is_query: bool = False) -> F:
    """`function`, whose calls by the user enter the transcript. Without `name`, it is a method."""
    is_op = name.startswith("fd.ops.")

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if _inside.get():
            return function(*args, **kwargs)
        token = _inside.set(True)
        try:
            result = function(*args, **kwargs)
        finally:
            _inside.reset(token)
        fusion = fusion_of(result) if is_op else args[0].fusion
        listed = [[*_spelt(arg)] for arg in (args if is_op else args[1:])]
        listed += [[f"{key}=", *_spelt(arg)] for key, arg in kwargs.items()]
        callee = [name] if name else [args[0], f".{function.__name__}"]
        made, fusion.transcribed = fusion.values[fusion.transcribed :], len(fusion.values)
        kept = trees.tree_map(lambda x: x, None if args and result is args[0] else result)
        fusion.statements.append(Statement([*callee, *_joined("()", listed)], kept, made, is_query))
        return result

    return cast(F, call)


def query(method: F) -> F:
    return recorded(method, is_query=True)


def _joined(brackets: str, items: Sequence[Sequence[Any]]) -> list[Any]:
    inner = [part for item in items for part in (", ", *item)][1:]
    return [brackets[0], *inner, brackets[1]]


def _spelt(value: Any) -> Iterator[Any]:
    if hasattr(value, "fusion"):
        yield value
    elif isinstance(value, Enum):
        kind = type(value).__name__
        yield f"{kind}['global']" if value.name == "global" else f"{kind}.{value.name}"
    elif isinstance(value, DeviceMesh):
        yield f"multidevice.DeviceMesh({value.ranks.tolist()})"
    elif hasattr(value, "tolist"):
        yield from _spelt(value.tolist())
    elif isinstance(value, list | tuple | range):
        yield from _joined("[]", [[*_spelt(item)] for item in value])
    elif isinstance(value, dict):
        yield from _joined("{}", [[*_spelt(k), ": ", *_spelt(v)] for k, v in value.items()])
    else:
        yield (
            f"float('{value}')"
            if isinstance(value, float) and not math.isfinite(value)
            else repr(value)
        )


def source_of(fusion: Fusion) -> str:
    """Equal for definitions that were made by equal calls."""
    used: set[int] = set()
    statements: list[Statement] = []
    for own in reversed(fusion.statements):
        if not own.is_query or not used.isdisjoint(map(id, trees.leaves(own.result))):
            statements.append(own)
            used.update(id(part) for part in own.parts if not isinstance(part, str))
    names, counts, lines = dict[int, str](), Counter[str](), []

    def new_name(value: Any) -> str:
        letter = "I" if not isinstance(value, Val) else "T" if value.is_tensor() else "S"
        names[id(value)] = f"{letter}{counts[letter]}"
        counts[letter] += 1
        return names[id(value)]

    for own in reversed(statements):
        text = "".join(part if isinstance(part, str) else names[id(part)] for part in own.parts)
        if isinstance(own.result, list | tuple):
            text = f"[{', '.join(map(new_name, own.result))}] = {text}"
        elif own.result is not None:
            text = f"{new_name(own.result)} = {text}"
        lines.append(text)
        for back, value in enumerate(own.made, -len(own.made)):
            if id(value) in used and id(value) not in names:  # the user found it by `vals`
                lines.append(f"{new_name(value)} = fd.fusion.vals()[{back}]")
    needed = [name for name in _IMPORTED if any(name in line for line in lines)]
    imports = [f"from fuser_dist.nvfuser import {', '.join(needed)}"] if needed else []
    return "\n    ".join([_HEADER, *imports, *(lines or ["pass"])]) + "\n"
