"""`custom_vjp`: a function with a gradient of the user's own."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fuser_dist import ops
from fuser_dist.errors import CallError, ShapeError, TraceError, public
from fuser_dist.frontend.array import ShardedArray
from fuser_dist.frontend.differentiate import chosen_positions, outside_too, renamed
from fuser_dist.ir import trees
from fuser_dist.ir.dtypes import FLOATS
from fuser_dist.ir.nodes import Kind, Tensor, Type
from fuser_dist.ops.arguments import as_ints
from fuser_dist.ops.pointwise import Marker
from fuser_dist.ops.tensor_view import TensorView, as_view
from fuser_dist.ops.trace import current_trace
from fuser_dist.runtime.foreign import is_array


@dataclass(frozen=True, kw_only=True)
class _OwnGradient(Marker):
    """Renames its first `count` operands. `pull` turns their cotangents into those of the rest."""

    kind = Kind.POINTWISE
    count: int
    pull: Callable[[Sequence[Any]], Sequence[Any]]

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        return [(tensor.shape, tensor.dtype) for tensor in inputs[: self.count]]

    def gradient(self, cotangents: Sequence[Any], inputs: Any, outputs: Any) -> Sequence[Any]:
        return [*[None] * self.count, *self.pull(cotangents)]


def _is_tensor(leaf: Any) -> bool:
    return isinstance(leaf, TensorView | ShardedArray) or is_array(leaf)


def _views(tree: Any) -> list[TensorView]:
    return [leaf for leaf in trees.leaves(tree) if isinstance(leaf, TensorView)]


class CustomVjp:
    def __init__(self, f: Callable[..., Any], nondiff_argnums: int | Sequence[int]) -> None:
        if not callable(f):
            raise TraceError(f"custom_vjp takes a function, got {f!r}")
        functools.update_wrapper(self, f, updated=())
        self._f, self._name = f, getattr(f, "__name__", "the function")
        self._fixed = as_ints(nondiff_argnums, "nondiff_argnums")
        self._rules: tuple[Callable[..., Any], Callable[..., Any]] | None = None

        def body(*args: Any, **kwargs: Any) -> Any:
            return self._traced(self._by_position(args, kwargs))

        self._call = outside_too(body, body)

    @public
    def defvjp(self, forward: Callable[..., Any], backward: Callable[..., Any]) -> None:
        """`forward(*args)` gives the result, and anything that `backward` needs.

        `backward(*nondiff_args, residuals, cotangent)` gives a tuple, with a cotangent or None
        for each of the other arguments.
        """
        if not callable(forward) or not callable(backward):
            raise TraceError(f"defvjp takes two functions, got {forward!r} and {backward!r}")
        self._rules = forward, backward

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def _by_position(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any]:
        try:
            bound = inspect.signature(self._f).bind(*args, **kwargs)
        except TypeError as error:
            raise CallError(f"{self._name}: {error}") from None
        bound.apply_defaults()
        # A default that cannot be given by position, as in a `functools.partial`, is left alone.
        for name in sorted(bound.kwargs.keys() & kwargs.keys()):
            raise CallError(f"{self._name}: custom_vjp cannot pass {name!r} on by position")
        return bound.args

    def _traced(self, args: Sequence[Any]) -> Any:
        trace = current_trace()
        fixed = sorted(set(chosen_positions(self._fixed, args, "nondiff_argnums")))
        if trace.open_gradients <= trace.open_rules:
            return self._f(*args)
        if self._rules is None:
            raise TraceError(f"{self._name} has no gradient yet: call its defvjp")
        forward, backward = self._rules

        # The new names tell the arguments from the same tensors that `forward` closes over.
        varied = {
            i: trees.tree_map(lambda x: renamed(x, Marker()) if _is_tensor(x) else x, arg)
            for i, arg in enumerate(args)
            if i not in fixed
        }
        inputs, first = [view.tensor for view in _views(list(varied.values()))], len(trace.nodes)
        trace.open_rules += 1  # so `forward` may call this very function, to get the plain result
        try:
            both = forward(*(varied.get(i, arg) for i, arg in enumerate(args)))
        finally:
            trace.open_rules -= 1
        if not isinstance(both, tuple | list) or len(both) != 2:
            raise TraceError(f"{self._name}: forward must return (result, residuals), got {both!r}")
        result = trees.tree_map(lambda x: as_view(x) if _is_tensor(x) else x, both[0])
        outputs, nodes = _views(result), trace.nodes[first:]
        own = {*inputs, *(t for node in nodes for t in node.outputs)}
        read = [*(t for node in nodes for t in node.inputs), *(view.tensor for view in outputs)]
        closed = [tensor for tensor in dict.fromkeys(read) if tensor not in own]
        refusal = TraceError(
            f"{self._name} uses a value that is being differentiated, but its custom gradient "
            "leaves that out: pass it as an argument that is not in nondiff_argnums"
        )

        def pull(cotangents: Sequence[Any]) -> Sequence[Any]:
            given = _replaced(result, list(map(_cotangent, cotangents, outputs)))
            grads = backward(*(args[i] for i in fixed), both[1], given)
            return [*self._checked(grads, varied), *[refusal] * len(closed)]

        marker = _OwnGradient(count=len(outputs), pull=pull)
        trace.line = trace.line if trace.scope.derived else trace.caller_line()
        made = trace.emit(marker, *(view.tensor for view in outputs), *inputs, *closed)
        pairs = zip(made, outputs, strict=True)
        return _replaced(result, [TensorView(t, x.mesh, x.given_spec, x.weak) for t, x in pairs])

    def _checked(self, grads: Any, varied: dict[int, Any]) -> list[TensorView | None]:
        """A cotangent for each tensor of the arguments. None stands for zeros, also of a tree."""
        if not isinstance(grads, tuple | list) or len(grads) != len(varied):
            raise TraceError(
                f"{self._name}: backward must return a tuple of {len(varied)}, one for each "
                f"argument that is not in nondiff_argnums, got {grads!r}"
            )
        found: list[TensorView | None] = []

        def match(argument: Any, grad: Any, name: str) -> None:
            if grad is None:
                found.extend([None] * len(_views(argument)))
            elif isinstance(argument, tuple | list | dict):
                if _keys(argument) != _keys(grad):
                    raise TraceError(f"{self._name}: backward gave {grad!r} for {name}, {argument}")
                for key in _keys(argument) or ():
                    match(argument[key], grad[key], f"{name}[{key!r}]")
            elif isinstance(argument, TensorView):
                found.append(view := as_view(grad))
                if view.shape != argument.shape:
                    raise ShapeError(
                        f"{self._name}: backward gave the shape {view.shape} for {name}, "
                        f"which has {argument.shape}"
                    )

        for (i, argument), grad in zip(varied.items(), grads, strict=True):
            match(argument, grad, f"argument {i}")
        return found


def _keys(tree: Any) -> list[Any] | None:
    """In the order of the leaves."""
    if isinstance(tree, dict):
        return sorted(tree, key=str)
    return list(range(len(tree))) if isinstance(tree, tuple | list) else None


def _replaced(tree: Any, views: Sequence[Any]) -> Any:
    new = iter(views)
    return trees.tree_map(lambda x: next(new) if isinstance(x, TensorView) else x, tree)


def _cotangent(given: TensorView | None, output: TensorView) -> TensorView | None:
    if output.dtype not in FLOATS:
        return None
    return ops.zeros_like(output) if given is None else TensorView(given.tensor, output.mesh)


@public
def custom_vjp(f: Callable[..., Any], nondiff_argnums: int | Sequence[int] = ()) -> CustomVjp:
    """`f`, with the gradient that `.defvjp(forward, backward)` gives it, as in JAX."""
    return CustomVjp(f, nondiff_argnums)
