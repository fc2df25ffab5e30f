"""`grad`, `value_and_grad`, `vjp` and `checkpoint` on traced values."""

import functools
from collections.abc import Callable, Sequence, Set
from typing import Any

from fuser_dist.errors import ShapeError, TraceError, public
from fuser_dist.frontend.array import ShardedArray
from fuser_dist.frontend.array_type import ArraySpec
from fuser_dist.frontend.jit import Jitted
from fuser_dist.frontend.microbatches import Outcome, over_microbatches
from fuser_dist.frontend.signature import is_static
from fuser_dist.ir import trees
from fuser_dist.ir.dtypes import FLOATS
from fuser_dist.ir.fusion import active_builder
from fuser_dist.ops.arguments import as_int, as_ints
from fuser_dist.ops.autodiff import CheckpointEnd, pull_back
from fuser_dist.ops.creation import constant
from fuser_dist.ops.pointwise import Marker, marked
from fuser_dist.ops.tensor_view import TensorView, as_view
from fuser_dist.ops.trace import current_trace
from fuser_dist.report.plan import Plan
from fuser_dist.runtime.foreign import is_array


def renamed(leaf: Any, marker: Any) -> Any:
    """A tensor under a new name, so that its other uses are told apart from this one."""
    if is_static(leaf):
        return leaf
    view = as_view(leaf)
    result = marked(view, marker)
    result.mesh, result.given_spec = view.mesh, view.given_spec
    return result


def split_aux(result: Any) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TraceError(f"with has_aux the function must return (result, aux), got {result!r}")
    return result[0], result[1]


def chosen_positions(argnums: Any, args: Sequence[Any], name: str = "argnums") -> list[int]:
    positions = as_ints(argnums, name)
    if not all(-len(args) <= i < len(args) for i in positions):
        raise TraceError(f"{name} is {argnums}, but there are {len(args)} positional arguments")
    return [i % len(args) for i in positions]


def traced_vjp(
    f: Callable[..., Any], args: Sequence[Any], has_aux: bool, varied: Set[int]
) -> tuple[Any, Any, Any]:
    """The result, the pullback and the auxiliary result.

    Whole numbers, and arguments that are not `varied`, pass to `f` as they are.
    """
    trace = current_trace()
    primals = trees.tree_map(
        lambda x: x if type(x) is int else renamed(x, Marker()),
        tuple(arg if i in varied else None for i, arg in enumerate(args)),
    )
    first = len(trace.nodes)
    trace.open_gradients += 1
    try:
        result = f(*(primals[i] if i in varied else arg for i, arg in enumerate(args)))
    finally:
        trace.open_gradients -= 1
    result, aux = split_aux(result) if has_aux else (result, None)
    result = trees.tree_map(lambda x: x if is_static(x) else as_view(x), result)
    nodes = trace.nodes[first:]

    def pullback(cotangent: Any) -> Any:
        seeds = [(out, as_view(given)) for out, given in paired(result, cotangent)]
        inputs = [leaf for leaf in trees.leaves(primals) if isinstance(leaf, TensorView)]
        grads = dict(zip(map(id, inputs), pull_back(nodes, inputs, seeds), strict=True))
        return trees.tree_map(lambda leaf: grads.get(id(leaf)), primals)

    return result, pullback, aux


def paired(result: Any, cotangent: Any) -> list[tuple[Any, Any]]:
    """Each floating result with its cotangent."""
    outputs, given = (dict(trees.named_leaves(tree, "cotangent")) for tree in (result, cotangent))
    if outputs.keys() != given.keys():
        raise TraceError(f"the pullback takes {list(outputs)}, like the result, got {list(given)}")
    pairs = []
    for name, out in outputs.items():
        if not is_static(out) and out.dtype in FLOATS:
            shape = None if given[name] is None else tuple(getattr(given[name], "shape", ()))
            if shape != out.shape:
                raise ShapeError(f"{name} has the shape {shape}, but its result has {out.shape}")
            pairs.append((out, given[name]))
    return pairs


def outside_too(f: Callable[..., Any], body: Callable[..., Any]) -> Any:
    """`body`, which needs a trace, as a function that also works without one.

    Only if `f` is jitted is the plan kept: any other function may read what has changed since.
    """
    if not callable(f):
        raise TraceError(f"f must be a function, got {f!r}")
    functools.update_wrapper(body, f, updated=())
    if isinstance(f, Jitted):
        return Jitted(body, f.parameters.static, overlap=f.overlap)

    @functools.wraps(body)
    def call(*args: Any, **kwargs: Any) -> Any:
        if active_builder() is not None:
            return body(*args, **kwargs)
        once, data = _of_data_only(body, args, kwargs)
        return once(data)

    def plan(*args: Any, rank: Any = None, backend: Any = None, **kwargs: Any) -> Plan:
        once, data = _of_data_only(body, args, kwargs)
        return once.plan(data, rank=rank, backend=backend)

    call.plan = plan  # type: ignore[attr-defined]
    return call


def _of_data_only(body: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Jitted, Any]:
    """`body` as a function of the arrays and floats among its arguments, and those.

    The rest, such as an axis or a configuration, reaches it as it would without a trace.
    """

    def is_data(leaf: Any) -> bool:
        return isinstance(leaf, ShardedArray | ArraySpec | TensorView | float) or is_array(leaf)

    def of_data(arguments: Any) -> Any:
        traced = trees.tree_map(lambda x, own: own if x is None else x, arguments, (args, kwargs))
        return body(*traced[0], **traced[1])

    of_data.__name__ = body.__name__
    return Jitted(of_data), trees.tree_map(lambda x: x if is_data(x) else None, (args, kwargs))


def _gradient(
    f: Callable[..., Any], argnums: Any, has_aux: bool, count: Any, batch: Any, keep_value: bool
) -> Any:
    as_ints(argnums, "argnums")
    count, splits = as_int(count, "microbatches"), bool(as_ints(batch, "batch_argnums"))
    if count < 1:
        raise TraceError(f"microbatches must be 1 or more, got {count}")
    if count > 1 and not splits:
        raise TraceError(f"microbatches is {count}, but batch_argnums names no argument to split")

    def body(*args: Any, **kwargs: Any) -> Any:
        positions = chosen_positions(argnums, args)
        for i in positions:
            nested = isinstance(args[i], tuple | list | dict)
            if not nested and as_view(args[i]).dtype not in FLOATS:
                raise ShapeError(f"grad: argument {i} is {as_view(args[i]).dtype}, not floating")

        def once(given: Sequence[Any]) -> Outcome:
            value, pullback, aux = traced_vjp(
                lambda *own: f(*own, **kwargs), given, has_aux, set(positions)
            )
            if not isinstance(value, TensorView) or value.shape or value.dtype not in FLOATS:
                raise ShapeError(
                    f"grad: the function must return one floating scalar, got {value!r}"
                )
            return value, pullback(constant(1, value.dtype)), aux

        split = sorted(set(chosen_positions(batch, args, "batch_argnums")))
        value, grads, aux = over_microbatches(once, args, split, count) if splits else once(args)
        grads = tuple(grads[i] for i in positions)
        grads = grads if isinstance(argnums, tuple | list | range) else grads[0]
        if keep_value:
            return (value, aux) if has_aux else value, grads
        return (grads, aux) if has_aux else grads

    return outside_too(f, body)


@public
def grad(
    f: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    microbatches: int = 1,
    batch_argnums: int | Sequence[int] = (),
) -> Any:
    """The gradient of a scalar function. It has its argument's structure, specs and dtypes.

    Row i of the arguments `batch_argnums` goes to microbatch i mod `microbatches`. The result is
    the mean over those, and auxiliary results are stacked.
    """
    return _gradient(f, argnums, has_aux, microbatches, batch_argnums, keep_value=False)


@public
def value_and_grad(
    f: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    microbatches: int = 1,
    batch_argnums: int | Sequence[int] = (),
) -> Any:
    """As `grad`, but gives (value, gradient)."""
    return _gradient(f, argnums, has_aux, microbatches, batch_argnums, keep_value=True)


@public
def checkpoint(f: Callable[..., Any]) -> Any:
    """Backward recomputes `f` from its inputs, with the same random numbers."""

    def body(*args: Any, **kwargs: Any) -> Any:
        trace = current_trace()
        outer = trace.scope.region
        trace.scope = trace.scope._replace(region=next(trace.regions))
        try:
            result = f(*args, **kwargs)
        finally:
            trace.scope = trace.scope._replace(region=outer)
        end = CheckpointEnd()
        return trees.tree_map(lambda x: renamed(x, end) if isinstance(x, TensorView) else x, result)

    return outside_too(f, body)
