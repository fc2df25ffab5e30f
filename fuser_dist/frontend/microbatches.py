"""Traces a gradient for one microbatch, and makes of it the mean over all of them."""

import itertools
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from fuser_dist import ops
from fuser_dist.errors import ShapeError
from fuser_dist.frontend.signature import is_static
from fuser_dist.ir import trees
from fuser_dist.ir.dtypes import FLOAT32, FLOATS
from fuser_dist.lowering.microbatches.marks import Mean, MicrobatchNumber, Pick, Stacked
from fuser_dist.ops.placement import follow
from fuser_dist.ops.pointwise import widened
from fuser_dist.ops.tensor_view import TensorView, apply, as_view
from fuser_dist.ops.trace import current_trace

# The value, the gradient of each argument, and the auxiliary result.
Outcome = tuple[Any, Sequence[Any], Any]


def over_microbatches(
    once: Callable[[Sequence[Any]], Outcome], args: Sequence[Any], batch: Sequence[int], count: int
) -> Outcome:
    """`once` gives the outcome of one microbatch. The arguments at the positions `batch` are split.

    The loop is planned once. Only where it is itself differentiated, or recomputed, is it unrolled.
    """
    args = [_checked(arg, i, count) if i in batch else arg for i, arg in enumerate(args)]
    trace = current_trace()
    if count == 1 and len(trace.meshes) < 2:  # a pipeline needs a loop, to be estimated whole
        value, grads, aux = once(args)
        return value, grads, _each(lambda x: _firm(x)[None], aux)
    unrolled = trace.open_gradients or trace.scope.region or trace.scope.derived
    numbers: Sequence[Any] = (
        range(count) if unrolled else [apply(MicrobatchNumber(next(trace.loops), count))]
    )
    outer, stream, outcomes = trace.microbatch, next(trace.streams), []
    try:
        for number in numbers:
            trace.streams = itertools.count(stream)
            trace.microbatch = number if outer is None else outer * count + number
            own = [_each(lambda x, n=number: _rows(x, n, count), args[i]) for i in batch]
            parts = dict(zip(batch, own, strict=True))
            outcomes.append(once([parts.get(i, arg) for i, arg in enumerate(args)]))
    finally:
        trace.microbatch = outer

    def mean(*terms: TensorView) -> TensorView:
        if unrolled:
            return _like(reduce(ops.add, map(widened, terms)) / count, terms[0])
        return _like(apply(Mean(count), terms[0], numbers[0]), terms[0])

    def stacked(*rows: Any) -> TensorView:
        if unrolled:
            return ops.stack([_firm(row) for row in rows])
        return apply(Stacked(count), _firm(rows[0]), numbers[0])

    def of_batch(whole: Any, *parts: Any) -> TensorView | None:
        if parts[0] is None:
            return None
        return _like(ops.reshape(ops.moveaxis(stacked(*parts), 0, 1), whole.shape) / count, whole)

    values, grads, aux = zip(*outcomes, strict=True)
    means = [
        trees.tree_map(of_batch, args[i], *own)
        if i in batch and own[0] is not None
        else _each(mean, *own)
        for i, own in enumerate(zip(*grads, strict=True))
    ]
    return mean(*values), means, _each(stacked, *aux)


def _each(function: Callable[..., Any], *alike: Any) -> Any:
    """As `tree_map`, but static leaves stay."""
    return trees.tree_map(lambda *own: own[0] if is_static(own[0]) else function(*own), *alike)


def _checked(argument: Any, position: int, count: int) -> Any:
    argument = _each(as_view, argument)
    for name, leaf in trees.named_leaves(argument, f"argument {position}"):
        if not is_static(leaf) and (not leaf.shape or leaf.shape[0] % count):
            raise ShapeError(
                f"grad: {name} has the shape {leaf.shape}, "
                f"whose leading axis does not split into {count} microbatches"
            )
    return argument


def _rows(x: TensorView, number: TensorView | int, count: int) -> TensorView:
    """Every `count`th row. Where the rows are cut evenly, each rank takes them from its own."""
    dealt = ops.reshape(x, (x.shape[0] // count, count, *x.shape[1:]))
    # An unrolled loop has plain numbers, and may be differentiated.
    taken = dealt[:, number] if isinstance(number, int) else apply(Pick(), dealt, number)
    first = x.given_spec[0] if x.given_spec else None
    if all(isinstance(cut, str) for cut in (first if isinstance(first, tuple) else [first])):
        return ops.reshard(taken, x.given_spec, x.mesh)  # it is cut so even if that is uneven
    return taken


def _like(x: TensorView, leader: TensorView) -> TensorView:
    result = follow(ops.astype(x, leader.dtype), leader)
    result.given_spec, result.weak = leader.given_spec, leader.weak
    return result


def _firm(leaf: Any) -> TensorView:
    """A Python float becomes float32, as it does when a jitted function returns it."""
    x = as_view(leaf)
    return ops.astype(x, FLOAT32) if x.weak and x.dtype in FLOATS else x
