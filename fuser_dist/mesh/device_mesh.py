"""`DeviceMesh`: ranks arranged in one to three dimensions."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import numpy as np

from fuser_dist.errors import ShardingError, public

AXES = ("x", "y", "z")
MAX_RANKS = 1 << 20


@public
class DeviceMesh:
    """Distinct ranks in any order. The last dimension is "x", then "y", then "z".

    Meshes with the same ranks in the same places are equal, whatever their `names`.
    """

    # The communicator lies in a higher layer, and sets this when it is imported.
    current_rank: ClassVar[Callable[[], int]]

    def __init__(self, ranks: Any, names: Sequence[str] | None = None) -> None:
        self.ranks = _checked_ranks(ranks)
        self.shape: tuple[int, ...] = self.ranks.shape
        self.size: int = self.ranks.size
        self.axes: tuple[str, ...] = AXES[: self.ranks.ndim][::-1]
        self.names = _checked_names(names, self.axes)
        places = itertools.product(*map(range, self.shape))
        self._places = dict(zip(self.ranks.ravel().tolist(), places, strict=True))
        self._key = (self.shape, self.ranks.tobytes())
        self._hash = hash(self._key)
        self.last_rank = int(self.ranks.max())

    def axis(self, name: object) -> str:
        """The "x", "y" or "z" that `name` stands for."""
        if isinstance(name, str):
            if name in self.axes:
                return name
            if self.names and name in self.names:
                return self.axes[self.names.index(name)]
        known = ", ".join(map(repr, self.axes + (self.names or ())))
        raise ShardingError(f"unknown mesh axis {name!r}: {self} has the axes {known}")

    def extent(self, axis: str) -> int:
        return self.shape[self.axes.index(self.axis(axis))]

    def index(self, axis: str, rank: int | None = None) -> int:
        """The position along `axis` of `rank`, by default this one."""
        rank = DeviceMesh.current_rank() if rank is None else rank
        if rank not in self:
            raise ShardingError(f"rank {rank} is not in {self}")
        return self._places[rank][self.axes.index(self.axis(axis))]

    def coordinates(self, rank: int) -> dict[str, int]:
        return dict(zip(self.axes, self._places[rank], strict=True))

    def group(self, rank: int, axes: Sequence[str]) -> tuple[int, ...]:
        """The ranks that differ from `rank` only along `axes`, the first of which is slowest."""
        place = self.coordinates(rank)
        part = self.ranks[tuple(slice(None) if a in axes else place[a] for a in self.axes)]
        kept = [a for a in self.axes if a in axes]
        return tuple(np.transpose(part, [kept.index(a) for a in axes]).ravel().tolist())

    def __contains__(self, rank: int) -> bool:
        return rank in self._places

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, DeviceMesh) and self._key == other._key)

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        names = f", names={self.names}" if self.names else ""
        if self.size > 16 and np.array_equal(self.ranks.ravel(), np.arange(self.size)):
            return f"DeviceMesh(np.arange({self.size}).reshape{self.shape}{names})"
        return f"DeviceMesh({self.ranks.tolist()}{names})"


def _checked_ranks(ranks: Any) -> np.ndarray:
    if isinstance(ranks, range) and ranks[MAX_RANKS:]:
        raise ShardingError(f"a mesh has at most {MAX_RANKS} ranks, got {ranks!r}")
    try:
        array = np.asarray(ranks)
    except ValueError:
        raise ShardingError(f"ranks must be rectangular, got {ranks!r}") from None
    if not 1 <= array.ndim <= len(AXES):
        raise ShardingError(f"ranks must have 1 to 3 dimensions, got {array.ndim}: {ranks!r}")
    if array.size == 0 or array.dtype.kind not in "iu":
        raise ShardingError(f"ranks must be one or more integers, got {ranks!r}")
    if array.min() < 0 or array.max() >= MAX_RANKS:
        raise ShardingError(f"ranks must lie between 0 and {MAX_RANKS - 1}, got {ranks!r}")
    values, counts = np.unique(array, return_counts=True)
    if counts.max() > 1:
        raise ShardingError(f"ranks must be distinct, but rank {values[counts.argmax()]} repeats")
    array = array.astype(np.int64, order="C")
    array.flags.writeable = False
    return array


def _checked_names(names: Sequence[str] | None, axes: tuple[str, ...]) -> tuple[str, ...] | None:
    if names is None:
        return None
    given = tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (names,)
    if len(given) != len(axes):
        raise ShardingError(
            f"names {given} has {len(given)} entries, but the mesh has {len(axes)} dimensions"
        )
    if not all(isinstance(name, str) for name in given) or len(set(given)) < len(given):
        raise ShardingError(f"names must be distinct strings, got {given}")
    for name, axis in zip(given, axes, strict=True):
        if name in axes and name != axis:
            raise ShardingError(f"names calls the axis {axis!r} {name!r}, which is another axis")
    return given
