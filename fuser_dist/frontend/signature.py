"""Takes a call's arguments apart: into what selects a plan, and what the plan runs on."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from fuser_dist.errors import ShapeError, TraceError
from fuser_dist.frontend.array import ShardedArray
from fuser_dist.frontend.array_type import WEAK_FLOAT, WEAK_INT, ArraySpec, ArrayType, plain_type
from fuser_dist.frontend.session import Session
from fuser_dist.frontend.sharing import replicated
from fuser_dist.frontend.statics import Static as Static
from fuser_dist.ir import trees
from fuser_dist.ir.dtypes import as_dtype
from fuser_dist.ir.layout import Layout
from fuser_dist.mesh.device_mesh import DeviceMesh
from fuser_dist.ops.arguments import shown
from fuser_dist.ops.tensor_view import TensorView, as_view
from fuser_dist.runtime.backend import Block
from fuser_dist.runtime.foreign import is_array, is_on_gpu, on_host


def is_static(value: Any) -> bool:
    plain = value is None or isinstance(value, bool | str | DeviceMesh | np.dtype | type)
    return plain or trees.is_shape(value)


def as_static(value: Any, name: str) -> Static:
    try:
        return Static(value)
    except TypeError:
        raise TraceError(f"the static argument {name} is not hashable: {value!r}") from None


class Parameters:
    """The names of a function's parameters, and which of them are static or donated."""

    def __init__(self, function: Callable[..., Any], static: Any, donated: Any) -> None:
        try:
            known = inspect.signature(function).parameters
        except ValueError:
            known = inspect.signature(lambda *args, **kwargs: None).parameters
        self.positional = [n for n, p in known.items() if p.kind < p.VAR_POSITIONAL]
        self.rest = next((n for n, p in known.items() if p.kind is p.VAR_POSITIONAL), "args")
        self.static, self.donated = (
            list(n) if isinstance(n, Iterable) and not isinstance(n, str) else [n] * (n is not None)
            for n in (static, donated)
        )
        takes_any = any(p.kind is p.VAR_KEYWORD for p in known.values())
        for option, names in (("static_argnames", self.static), ("donate_argnames", self.donated)):
            for name in names:
                if not isinstance(name, str) or (name not in known and not takes_any):
                    raise TraceError(f"{option} has {name!r}, but the parameters are {list(known)}")

    def name_of(self, position: int) -> str:
        extra = position - len(self.positional)
        return self.positional[position] if extra < 0 else f"{self.rest}[{extra}]"

    def with_statics(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Any, dict[str, Any]]:
        def wrapped(name: str, value: Any) -> Any:
            return as_static(value, name) if name.partition("[")[0] in self.static else value

        positional = tuple([wrapped(self.name_of(i), value) for i, value in enumerate(args)])
        return positional, {name: wrapped(name, value) for name, value in kwargs.items()}

    def named_leaves(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[tuple[str, Any]]:
        named = [(self.name_of(i), value) for i, value in enumerate(args)] + sorted(kwargs.items())
        return [pair for name, value in named for pair in trees.named_leaves(value, name)]


class Arguments:
    """`key` is the tree of (args, kwargs) with an `ArrayType` or a `Static` for each leaf.

    `values` has the arrays and numbers. Without a session they are only described, for planning.
    `objects` are those in the static arguments that may change between calls.
    """

    __slots__ = ("args", "key", "kwargs", "objects", "parameters", "session", "values")

    def __init__(
        self, parameters: Parameters, args: Any, kwargs: dict[str, Any], session: Session | None
    ) -> None:
        if parameters.static:
            args, kwargs = parameters.with_statics(args, kwargs)
        self.parameters, self.args, self.kwargs, self.session = parameters, args, kwargs, session
        self.values: list[Any] = []
        self.objects: list[Any] = []
        parts: list[Hashable] = []
        try:
            for arg in args:
                if type(arg) is ShardedArray:  # the usual case, without two calls
                    self.values.append(arg)
                    parts.append(arg.type)
                else:
                    parts.append(trees.flatten(arg, self._leaf))
            self.key = tuple(parts), trees.flatten(kwargs, self._leaf) if kwargs else None
        except RecursionError:
            raise TraceError("an argument nests too deeply, or contains itself") from None

    def _leaf(self, value: Any) -> ArrayType | Static:
        if type(value) is not ShardedArray:
            if isinstance(value, Static) or is_static(value):
                static = value if isinstance(value, Static) else Static(value)
                self.objects += static.objects
                return static
            if isinstance(value, int | float) and not isinstance(value, np.generic):
                if isinstance(value, int) and not -(2**63) <= value < 2**63:
                    raise ShapeError(
                        f"{self._name(value)} is {shown(value)}, which does not fit int64"
                    )
                self.values.append(value)
                return WEAK_FLOAT if isinstance(value, float) else WEAK_INT
            value = self._array(value)
        self.values.append(value)
        own: ArrayType = value.type
        return own

    def _array(self, value: Any) -> Any:
        if isinstance(value, TensorView):
            as_view(value)  # says that it escaped
        if isinstance(value, ArraySpec) and self.session is None:
            return value
        if isinstance(value, ArraySpec):
            raise TraceError(f"{self._name(value)} is an ArraySpec, which only .plan() takes")
        if not is_array(value):
            raise TraceError(
                f"{self._name(value)} is a {type(value).__name__}, which cannot be traced: "
                "pass an array or a number, or name it in static_argnames"
            )
        try:
            if self.session is None:
                return Described(value)
            array = replicated(self.session, self.session.backend.adopt(value))
            array.storage.is_plain = True
            return array
        except ShapeError as error:
            raise ShapeError(f"{self._name(value)}: {error.message}") from None

    def named(self) -> list[tuple[str, Any]]:
        return self.parameters.named_leaves(self.args, self.kwargs)

    def _name(self, value: Any) -> str:
        return next(f"the argument {name}" for name, leaf in self.named() if leaf is value)


class Described:
    """A plain array, as planning sees it."""

    def __init__(self, value: Any) -> None:
        if is_on_gpu(value):
            dtype = as_dtype(str(value.dtype).removeprefix("torch."))
            self.type = plain_type(Layout.dense(tuple(value.shape)), dtype)
            return
        array = on_host(value)
        block = Block.at(None, array.ctypes.data, array.shape, array.strides, array.dtype)
        self.type = plain_type(block.layout if block else Layout.dense(array.shape), array.dtype)
