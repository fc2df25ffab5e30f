"""The table from ATen ops to functions of our ops.

An entry takes the op's own arguments, with `TensorView`s for tensors. It may also name two
keywords: `out`, the shape and dtype that PyTorch gives the result, and `seed`. Its result is cast
to that dtype, so PyTorch alone decides promotion.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from fuser_dist import TensorView, ops
from fuser_dist.ir import dtypes
from fuser_dist.ir.dtypes import DType
from fuser_dist.ir.factors import Shape

aten = torch.ops.aten
DTYPES: dict[Any, DType] = {
    getattr(torch, dtype.name): dtype for dtype in dtypes.ALL if "float8" not in dtype.name
}
# `out` says all that these do to the result's values.
_IMPLIED = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking")

F = TypeVar("F", bound=Callable[..., Any])


class Lacking(Exception):
    """What we cannot translate. The message completes "fuser_dist lacks ..."."""


class Like(NamedTuple):
    shape: Shape
    dtype: DType


class Entry:
    def __init__(self, function: Callable[..., Any]) -> None:
        code = function.__code__
        keywords = code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]
        self.function, self.takes_out, self.is_random = (
            function,
            "out" in keywords,
            "seed" in keywords,
        )

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any], out: Any, seed: Any) -> Any:
        """`out` is a `Like`, or a list of them for an op with several results."""
        options = {k: v for k, v in kwargs.items() if k not in _IMPLIED and v is not None}
        if self.takes_out:
            options["out"] = out
        if self.is_random:
            options["seed"] = seed
        result = self.function(*args, **options)
        if isinstance(out, Like):
            return _fitted(result, out)
        return [_fitted(*pair) for pair in zip(result, out, strict=True)]


def _fitted(result: Any, like: Like) -> Any:
    if result.shape != like.shape:
        raise Lacking(f"a result of shape {like.shape}, and has {result.shape}")
    return ops.astype(result, like.dtype)


TABLE: dict[Any, Entry] = {}


def is_composite(op: Any) -> bool:
    """Whether PyTorch itself computes the op from other ATen ops."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key))


def entry(*names: str) -> Callable[[F], F]:
    """Enters a function for ops such as "add.Tensor", or for all overloads of "add".

    A composite overload is entered only by its full name. It then stays whole.
    """

    def enter(function: F) -> F:
        own = Entry(function)
        for name in names:
            base, _, overload = name.partition(".")
            packet = getattr(aten, base)
            for op in (getattr(packet, each) for each in ([overload] if overload else packet)):
                if overload or (torch._C._dispatch_has_kernel(op.name()) and not is_composite(op)):
                    TABLE[op] = own
        return function

    return enter


def own_entry(function: F) -> F:
    """Enters a function that stands in graphs as itself, for what ATen has no op."""
    TABLE[function] = Entry(function)
    return function


@own_entry
def with_gradient_of(value: TensorView, other: TensorView) -> TensorView:
    """`value`, whose cotangent goes to `other`."""
    return ops.pointwise.with_gradient(value, [other], lambda g: [g])
