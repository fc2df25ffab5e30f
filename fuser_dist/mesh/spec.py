"""Specs, the user's spelling of a sharding, and their translation both ways."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from fuser_dist.errors import ShardingError, public
from fuser_dist.mesh.cuts import Cut, Cuts, plain_cut, same_owners, with_runs
from fuser_dist.mesh.device_mesh import DeviceMesh
from fuser_dist.mesh.sharding import Sharding

Spec = tuple[Any, ...]
SpecLike = Sequence[Any] | None


@public
@dataclass(frozen=True)
class Strided:
    """Cuts each of `groups` equal runs, or runs of the given lengths, into whole `unit`s."""

    axis: str
    groups: int | Sequence[int] = 1
    unit: int | Sequence[int] = 1

    def __post_init__(self) -> None:
        for name in ("groups", "unit"):
            given = getattr(self, name)
            try:
                many = isinstance(given, Sequence) or getattr(given, "ndim", 0) > 0
                numbers = tuple(map(operator.index, given if many else [given]))
            except TypeError:
                numbers = ()
            if not numbers or min(numbers) < 1:
                raise ShardingError(f"Strided: {name} must be positive integers, got {given!r}")
            object.__setattr__(self, name, numbers if many else numbers[0])


@public
@dataclass(frozen=True)
class Stored:
    """A cut for storage only: the tensor is gathered for each use."""

    axis: str


def normalize_spec(spec: SpecLike, shape: tuple[int, ...], what: str = "spec") -> Spec:
    """`spec` as the user spelt it, with tuples for lists and one entry for each axis."""
    if spec is None:
        return (None,) * len(shape)
    if not isinstance(spec, tuple | list):
        raise ShardingError(f"{what} must be a tuple with one entry per axis, got {spec!r}")
    if len(spec) != len(shape):
        raise ShardingError(
            f"{what} {tuple(spec)} has {len(spec)} entries, "
            f"but the tensor of shape {shape} has {len(shape)} axes"
        )
    return tuple(tuple(entry) if isinstance(entry, list) else entry for entry in spec)


def parse_spec(
    mesh: DeviceMesh, spec: SpecLike, shape: tuple[int, ...], what: str = "spec"
) -> Sharding:
    if not isinstance(mesh, DeviceMesh):
        raise ShardingError(f"mesh must be a DeviceMesh, got {mesh!r}")
    spelt = normalize_spec(spec, shape, what)
    try:
        return _parse(mesh, mesh.names, spelt, shape, what)
    except TypeError:  # what cannot be hashed is no cut, and this says so
        return _parse.__wrapped__(mesh, mesh.names, spelt, shape, what)


@lru_cache(maxsize=1024)
def _parse(mesh: DeviceMesh, _: object, spelt: Spec, shape: tuple[int, ...], what: str) -> Sharding:
    used: set[str] = set()
    cuts_by_axis = []
    for extent, entry in zip(shape, spelt, strict=True):
        items = () if entry is None else entry if isinstance(entry, tuple) else (entry,)
        try:
            cuts = [_parse_cut(mesh, item, extent) for item in items]
        except ShardingError as error:
            raise ShardingError(f"{what} {spelt}: {error.message}") from None
        for cut in cuts:
            if cut.axis in used:
                raise ShardingError(f"{what} {spelt} uses the mesh axis {cut.axis!r} twice")
            used.add(cut.axis)
        if cuts != sorted(cuts, key=lambda cut: cut.stored):
            raise ShardingError(f"{what} {spelt}: Stored cuts must come last on their axis")
        cuts_by_axis.append(tuple(cut for cut in cuts if cut.size > 1))
    return Sharding(mesh, shape, tuple(cuts_by_axis))


def _parse_cut(mesh: DeviceMesh, item: object, extent: int) -> Cut:
    axis = mesh.axis(item.axis if isinstance(item, Strided | Stored) else item)
    cut = plain_cut(axis, mesh.extent(axis), extent)
    if not isinstance(item, Strided):
        return cut._replace(stored=isinstance(item, Stored))
    groups, unit = item.groups, item.unit
    count = groups if isinstance(groups, int) else len(groups)
    if extent % groups if isinstance(groups, int) else sum(groups) != extent:
        raise ShardingError(f"groups {groups} do not make up an axis of extent {extent}")
    if not isinstance(unit, int) and len(unit) != count:
        raise ShardingError(f"unit {unit} has {len(unit)} entries for {count} runs")
    spelt_out = 1 if isinstance(groups, int) and isinstance(unit, int) else count
    runs = [extent // groups] * spelt_out if isinstance(groups, int) else groups
    units = [unit] * spelt_out if isinstance(unit, int) else unit
    for run, size in zip(runs, units, strict=True):
        if run % size:
            raise ShardingError(f"a run of {run} is not whole units of {size}")
    return with_runs(cut, runs, units, count // spelt_out)


def spell(sharding: Sharding) -> Spec:
    """The plainest spec that means `sharding`."""
    return tuple(map(_spell_axis, sharding.shape, sharding.cuts))


def _spell_axis(extent: int, cuts: Cuts) -> Any:
    items: list[Any] = []
    for i, cut in enumerate(cuts):
        plain = plain_cut(cut.axis, cut.size, extent)
        if same_owners(extent, (*cuts[:i], plain), cuts[: i + 1]):
            items.append(Stored(cut.axis) if all(c.stored for c in cuts[i:]) else cut.axis)
        elif len(cut.runs) == 1:
            items.append(Strided(cut.axis, cut.repeat, cut.units[0]))
        else:
            items.append(Strided(cut.axis, cut.runs * cut.repeat, cut.units * cut.repeat))
    return None if not items else items[0] if len(items) == 1 else tuple(items)


def describe(sharding: Sharding) -> str:
    """A sharding as plans print it."""
    text = str(spell(sharding)) if any(sharding.cuts) else "replicated"
    if sharding.pending:
        text += f" pending {sharding.combine} over {','.join(sharding.pending)}"
    return text
