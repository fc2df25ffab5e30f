"""`einsum` and its relatives, as chains of contractions of two operands."""

import re
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fuser_dist.errors import ShapeError
from fuser_dist.ir.dtypes import BOOL, INT64
from fuser_dist.ops import reduction as reduce
from fuser_dist.ops.arguments import as_axes, as_axis, as_int, broadcast_shapes
from fuser_dist.ops.arranging import diagonal
from fuser_dist.ops.contraction import contract
from fuser_dist.ops.pointwise import astype, promoted
from fuser_dist.ops.shape import moveaxis, permute_dims, reshape
from fuser_dist.ops.tensor_view import Operand, TensorView, as_view

_LETTERS = string.ascii_uppercase + string.ascii_lowercase
_TERM = re.compile(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*")


class _Term(NamedTuple):
    """A tensor, and a letter for each of its axes."""

    x: TensorView
    labels: str

    def ordered(self, labels: str) -> TensorView:
        """With an axis for each of `labels`, of extent 1 where it has none."""
        own = permute_dims(self.x, [self.labels.index(c) for c in labels if c in self.labels])
        extents = dict(zip(self.labels, self.x.shape, strict=True))
        return reshape(own, [extents.get(label, 1) for label in labels])

    def summed_to(self, needed: str) -> "_Term":
        axes = [i for i, label in enumerate(self.labels) if label not in needed]
        x = reduce.sum(self.x, axes, self.x.dtype) if axes else self.x
        return _Term(x, "".join(label for label in self.labels if label in needed))


def _from_lists(*arguments: Any) -> tuple[str, tuple[Any, ...]]:
    """NumPy's other spelling: each operand, then the numbers of its axes."""

    def letters(numbers: Any) -> str:
        if not isinstance(numbers, list | tuple | range) or not all(
            n is ... or 0 <= as_int(n, "einsum: an axis") < len(_LETTERS) for n in numbers
        ):
            raise ShapeError("einsum takes subscripts first, or lists of axes from 0 to 51")
        return "".join("..." if n is ... else _LETTERS[n] for n in numbers)

    result = "->" + letters(arguments[-1]) if len(arguments) % 2 else ""
    return ",".join(map(letters, arguments[1::2])) + result, arguments[:-1:2]


def _parse(subscripts: str, shapes: Sequence[Sequence[int]]) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with unused ones in place of an ellipsis."""
    left, arrow, result = subscripts.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(shapes) or not all(map(_TERM.fullmatch, [*terms, result])):
        raise ShapeError(f"einsum: {subscripts!r} does not describe {len(shapes)} operands")
    hidden = [len(s) - len(t.replace("...", "")) for t, s in zip(terms, shapes, strict=True)]
    dots = "".join(c for c in _LETTERS if c not in subscripts)[: max(0, *hidden)]
    for i, shape in enumerate(shapes):
        given, terms[i] = terms[i], terms[i].replace("...", dots[len(dots) - hidden[i] :])
        if len(terms[i]) != len(shape):
            raise ShapeError(f"einsum: {given!r} does not fit operand {i} of shape {shape}")
    if not arrow:
        result = "..." + "".join(c for c in _LETTERS if left.count(c) == 1)
    result = result.replace("...", dots)
    if len(set(result)) < len(result) or not set(result) <= set("".join(terms)):
        raise ShapeError(
            f"einsum: each letter of the result in {subscripts!r} must stand there once, "
            "and in an operand"
        )
    return terms, result


def _simplified(x: TensorView, labels: str, extents: dict[str, int]) -> _Term:
    """Takes the diagonal where a letter stands twice, and drops the axes that are stretched."""
    while twice := next((label for label in labels if labels.count(label) > 1), ""):
        first, last = labels.index(twice), labels.rindex(twice)
        if x.shape[first] != x.shape[last]:
            raise ShapeError(f"einsum: {labels!r} does not fit an operand of shape {x.shape}")
        x = diagonal(x, 0, first, last)
        labels = labels[:first] + labels[first + 1 : last] + labels[last + 1 :] + twice
    kept = "".join(c for c, extent in zip(labels, x.shape, strict=True) if extent == extents[c])
    return _Term(reshape(x, [extents[label] for label in kept]), kept)


def _product(a: _Term, b: _Term, needed: str) -> _Term:
    a, b = a.summed_to(needed + b.labels), b.summed_to(needed + a.labels)
    summed = [label for label in a.labels if label not in needed]
    # A GEMM writes the shared axes first, then the rows, then the columns.
    kept = [label for label in dict.fromkeys(a.labels + b.labels) if label in needed]
    result = "".join(sorted(kept, key=lambda label: not (label in a.labels and label in b.labels)))
    if not summed:
        return _Term(a.ordered(result) * b.ordered(result), result)
    swap = str.maketrans(summed[0] + "k", "k" + summed[0])  # `contract` sums over "k"
    of_a, of_b, of_result = (labels.translate(swap) for labels in (a.labels, b.labels, result))
    return _Term(contract(a.x, b.x, (of_a, of_b, of_result), None), result)


def einsum(subscripts: Any, *operands: Operand, optimize: Any = True) -> TensorView:
    """As in NumPy. Three or more operands are always multiplied in an order that is cheap."""
    if not isinstance(subscripts, str):
        subscripts, operands = _from_lists(subscripts, *operands)
    labels, result = _parse(subscripts, [as_view(x).shape for x in operands])
    views = promoted(*operands)
    if views[0].dtype == BOOL:
        return astype(einsum(subscripts, *(astype(x, INT64) for x in views)), BOOL)
    extents: dict[str, int] = {}
    for own, x in zip(labels, views, strict=True):
        for label, extent in zip(own, x.shape, strict=True):
            both = [(extents.get(label, 1),), (extent,)]
            (extents[label],) = broadcast_shapes(both, f"einsum: axis {label!r} of {subscripts!r}")
    terms = [_simplified(x, own, extents) for own, x in zip(labels, views, strict=True)]
    for group in _order(terms, result):
        product, *others = [terms[i] for i in sorted(group)]
        terms = [term for i, term in enumerate(terms) if i not in group]
        for i, other in enumerate(others, 1):
            needed = result + "".join(term.labels for term in terms + others[i:])
            product = _product(product, other, needed)
        terms.append(product)
    return terms[0].summed_to(result).ordered(result)


def _order(terms: Sequence[_Term], result: str) -> list[Any]:
    """Groups of operands to multiply, each of whose products joins the end of the list."""
    if len(terms) < 3:
        return [range(len(terms))]
    subscripts = ",".join(term.labels for term in terms) + "->" + result
    stand_ins = [np.broadcast_to(False, term.x.shape) for term in terms]
    return np.einsum_path(subscripts, *stand_ins, optimize=("greedy", 2**62))[0][1:]


def tensordot(x1: Operand, x2: Operand, axes: Any = 2) -> TensorView:
    a, b = as_view(x1), as_view(x2)
    if isinstance(axes, int | np.integer):
        if not 0 <= axes <= min(a.ndim, b.ndim):
            raise ShapeError(f"tensordot: cannot sum {axes} axes of {a.shape} and {b.shape}")
        axes = range(-axes, 0), range(axes)
    if not isinstance(axes, list | tuple) or len(axes) != 2:
        raise ShapeError(f"tensordot: axes must be a count or a pair, got {axes!r}")
    of_a, of_b = (as_axes(own, x.ndim, "tensordot") for own, x in zip(axes, (a, b), strict=True))
    if [a.shape[i] for i in of_a] != [b.shape[i] for i in of_b]:
        raise ShapeError(f"tensordot: axes {of_a} of {a.shape} and {of_b} of {b.shape} differ")
    pairs = dict(zip(of_b, of_a, strict=True))
    # Letters that stand once make the result, in their order.
    return einsum(a, range(a.ndim), b, [pairs.get(i, a.ndim + i) for i in range(b.ndim)])


def vecdot(x1: Operand, x2: Operand, axis: int = -1) -> TensorView:
    a, b = (moveaxis(x, as_axis(axis, x.ndim, "vecdot"), -1) for x in map(as_view, (x1, x2)))
    if a.shape[-1] != b.shape[-1]:
        raise ShapeError(f"vecdot: axis {axis} has the extents {a.shape[-1]} and {b.shape[-1]}")
    return einsum("...k,...k->...", a, b)


def dot(x1: Operand, x2: Operand) -> TensorView:
    a, b = as_view(x1), as_view(x2)
    return tensordot(a, b, (-1, -min(b.ndim, 2)) if a.ndim and b.ndim else 0)
