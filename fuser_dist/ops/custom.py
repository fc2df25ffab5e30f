"""`custom_op`: a user's kernel, with an einsum-like rule that says how it may be cut."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fuser_dist.errors import ShapeError, TraceError, public
from fuser_dist.ir.dtypes import DType, as_dtype
from fuser_dist.ir.factors import Factor, Rule, Shape, dims
from fuser_dist.ir.library import LibraryOp
from fuser_dist.ir.nodes import Tensor, Type
from fuser_dist.ir.target import Target
from fuser_dist.ops.tensor_view import Operand, TensorView, apply, as_view

_RULE = re.compile("[a-zA-Z]*(,[a-zA-Z]*)*->[a-zA-Z]*")


class CustomOp:
    """What `custom_op` gives. Calling it inside `jit` applies it."""

    def __init__(
        self,
        rule: str,
        numpy: Callable[..., Any],
        cuda: Callable[..., Any] | None,
        whole: str,
        dtype: Any,
    ) -> None:
        if not isinstance(rule, str) or not _RULE.fullmatch(rule := "".join(rule.split())):
            raise ShapeError(f'custom_op: rule must be letters as in "btd,d->btd", got {rule!r}')
        if not callable(numpy) or not (cuda is None or callable(cuda)):
            raise TraceError(
                f"custom_op: numpy and cuda must be functions, got {numpy!r}, {cuda!r}"
            )
        operands, self.result = rule.split("->")
        self.rule, self.operands, self.numpy, self.cuda = rule, operands.split(","), numpy, cuda
        self.letters = "".join(dict.fromkeys(operands.replace(",", "")))
        if not isinstance(whole, str) or not set(whole) <= set(self.letters):
            raise ShapeError(f"custom_op: whole is {whole!r}, but {rule!r} has {self.letters!r}")
        for letter in sorted(set(self.result) - set(self.letters)):
            raise ShapeError(f"custom_op: no operand of {rule!r} gives the extent of {letter!r}")
        for own in (*self.operands, self.result):
            if len(set(own)) < len(own):
                raise ShapeError(f"custom_op: {own!r} in {rule!r} has a letter twice")
        self.whole, self.dtype = whole, None if dtype is None else as_dtype(dtype)
        name = getattr(numpy, "__name__", "")
        self.__name__ = name if name.isidentifier() else "custom_op"

    def extents(self, shapes: Sequence[Shape]) -> dict[Factor, int]:
        """Of each letter, on operands of these shapes."""
        if [len(shape) for shape in shapes] != [len(own) for own in self.operands]:
            raise ShapeError(f"{self.__name__}: {self.rule!r} does not fit the shapes {shapes}")
        found: dict[Factor, int] = {}
        for letters, shape in zip(self.operands, shapes, strict=True):
            for letter, extent in zip(letters, shape, strict=True):
                if found.setdefault(letter, extent) != extent:
                    raise ShapeError(
                        f"{self.__name__}: {letter!r} of {self.rule!r} is both {found[letter]} "
                        f"and {extent} in the shapes {shapes}"
                    )
        return found

    def on_host(self, *parts: np.ndarray) -> np.ndarray:
        """The result of `numpy`, which gets its operands read-only."""
        views = [np.broadcast_to(part, part.shape) for part in parts]
        result, extents = np.asarray(self.numpy(*views)), self.extents([x.shape for x in parts])
        shape = tuple(extents[letter] for letter in self.result)
        if result.shape != shape or result.dtype == object:
            raise ShapeError(
                f"{self.__name__} gave {result.dtype.name}{list(result.shape)}, but by "
                f"{self.rule!r} this rank's result has the shape {shape}"
            )
        return result

    def __call__(self, *operands: Operand) -> TensorView:
        views = [as_view(operand) for operand in operands]
        self.extents([view.shape for view in views])
        return apply(Custom(self, views[0].dtype if self.dtype is None else self.dtype), *views)

    def __repr__(self) -> str:
        return f"{self.__name__}({self.rule})"  # ranks compare it, so it holds no address


@dataclass(frozen=True)
class Custom(LibraryOp):
    given: CustomOp
    dtype: DType = field(repr=False)

    @property
    def name(self) -> str:
        return self.given.__name__

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        extents = self.given.extents([tensor.shape for tensor in inputs])
        return [(tuple(extents[letter] for letter in self.given.result), self.dtype)]

    def rule(self, *shapes: Shape) -> Rule:
        given = self.given
        whole: frozenset[Factor] = frozenset(given.whole)
        operands = tuple(dims(*letters) for letters in given.operands)
        summed = frozenset(given.letters) - set(given.result) - whole
        return Rule(operands, (dims(*given.result),), given.extents(shapes), whole, summed)

    def numpy(self, *arrays: np.ndarray) -> Any:
        return self.given.on_host(*arrays)

    def refusal(self, target: Target, *inputs: Tensor) -> str | None:
        return None if self.given.cuda else "custom_op was given no cuda function"

    def launch(self, *arrays: Any) -> None:
        assert self.given.cuda is not None
        self.given.cuda(*arrays)

    def gradient(self, cotangents: Sequence[Any], inputs: Any, outputs: Any) -> Sequence[Any]:
        raise TraceError(f"{self.name} has no gradient: give it one with custom_vjp")


@public
def custom_op(
    rule: str,
    numpy: Callable[..., Any],
    cuda: Callable[..., Any] | None = None,
    whole: str = "",
    dtype: Any = None,
) -> CustomOp:
    """An op of your own, for use inside `jit`. `rule` is einsum-like, such as "btd,d->btd".

    Letters in `whole` are never cut. Any other that the result lacks is summed over the ranks.
    `numpy(*parts)` returns one rank's result. `cuda(*parts, out)` gets dense CuPy arrays, and
    launches on the current stream. The result has `dtype`, or the first operand's.
    """
    return CustomOp(rule, numpy, cuda, whole, dtype)
