"""Pairs results with the donated arguments that they overwrite."""

from collections.abc import Iterator, Mapping, Sequence

from fuser_dist.ir.nodes import Tensor
from fuser_dist.mesh.spec import parse_spec
from fuser_dist.ops.tensor_view import TensorView

_FARTHEST = 12  # ops between an argument and its update


def match_donations(outputs: Sequence[TensorView], donated: Mapping[int, Tensor]) -> dict[int, int]:
    """From outputs to inputs of the same type. An argument goes to the result that is its nearest
    update; what is left over is paired in order."""
    number = {tensor: i for i, tensor in donated.items()}
    candidates = [
        (distance, o, number[source])
        for o, output in enumerate(outputs if donated else ())
        for distance, source in _sources(output.tensor)
        if source in number and _fits(output, source)
    ]
    matches: dict[int, int] = {}
    free = dict(donated)
    for _, o, i in sorted(candidates):
        if o not in matches and free.pop(i, None) is not None:
            matches[o] = i
    for o, output in enumerate(outputs):
        alike = (i for i, t in free.items() if _fits(output, t))
        if o not in matches and (i := next(alike, -1)) >= 0:
            matches[o] = i
            del free[i]
    return matches


def _fits(result: TensorView, argument: Tensor) -> bool:
    """Whether the result may lie as the argument does. What the user fixed never changes."""
    own, mesh = argument.placed, result.mesh
    if (result.shape, result.dtype) != (argument.shape, argument.dtype):
        return False
    if mesh is None or result.given_spec is None:
        return mesh is None or own.mesh in (None, mesh)
    given = parse_spec(mesh, result.given_spec, result.shape)
    return given.same_owners(own._replace(mesh=own.mesh or mesh))


def _sources(tensor: Tensor) -> Iterator[tuple[int, Tensor]]:
    """The tensors of the same shape that lead to this one, nearest first."""
    front = [tensor]
    for distance in range(_FARTHEST):
        yield from ((distance, source) for source in front)
        earlier = (t for source in front if source.node for t in source.node.inputs)
        front = [t for t in dict.fromkeys(earlier) if t.shape == tensor.shape]
