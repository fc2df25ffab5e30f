"""Reads and changes specs, mostly so that a `Stored` weight need not be gathered for each use."""

from typing import Any

from fuser_dist import DeviceMesh, FuserError, Stored, TensorView, ops

Spec = tuple[Any, ...]


def known_spec(x: TensorView) -> Spec | None:
    """Of an argument or a reshard on a mesh. Any other spec is inferred only after tracing."""
    try:
        return x.spec if x.mesh else None
    except FuserError:
        return None


def mesh_of(x: Any) -> DeviceMesh | None:
    """A weight that the function closes over may be a plain array, which lies on none."""
    return getattr(x, "mesh", None)


def in_other_stages(x: Any, like: Any) -> bool:
    """What lies on no mesh serves every stage as it is."""
    return len({mesh_of(x), mesh_of(like)} - {None}) > 1


def _cuts(spec: Spec | None) -> list[tuple[Any, ...]]:
    return [own if isinstance(own, tuple) else (own,) * (own is not None) for own in spec or ()]


def without_axis(spec: Spec, axis: str) -> Spec:
    kept = ([cut for cut in own if getattr(cut, "axis", cut) != axis] for own in _cuts(spec))
    return tuple(own or None for own in kept)


def is_stored(spec: Spec | None) -> bool:
    return any(isinstance(cut, Stored) for cuts in _cuts(spec) for cut in cuts)


def in_place(x: TensorView, spec: Spec | None) -> TensorView:
    """`x`, which lies as `spec`, with ordinary cuts for the stored ones. Nothing travels."""
    plain = [[cut.axis if isinstance(cut, Stored) else cut for cut in own] for own in _cuts(spec)]
    return ops.reshard(x, [own or None for own in plain]) if is_stored(spec) else x


def gathered(x: TensorView, spec: Spec | None) -> TensorView:
    """`x`, which lies as `spec`, without the stored cuts. One gather serves all its uses."""
    kept = [[cut for cut in own if not isinstance(cut, Stored)] for own in _cuts(spec)]
    return ops.reshard(x, [own or None for own in kept]) if is_stored(spec) else x
