"""`load`: every rank reads just its own part of what `save` wrote, on any mesh."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from fuser_dist.collectives.communicator import CALL, Intent
from fuser_dist.errors import CheckpointError, public
from fuser_dist.frontend.array import ShardedArray
from fuser_dist.frontend.array_type import ArraySpec
from fuser_dist.frontend.saving import attempt, checked_folder, checksum, is_plain, raise_together
from fuser_dist.frontend.session import current_session
from fuser_dist.frontend.sharing import from_local, replicated
from fuser_dist.frontend.signature import Described
from fuser_dist.frontend.stored_index import read_index
from fuser_dist.ir import trees
from fuser_dist.ir.dtypes import DType
from fuser_dist.mesh.cuts import count_before, overlap, positions
from fuser_dist.mesh.sharding import Sharding
from fuser_dist.runtime.foreign import is_array


@public
def load(folder: str | os.PathLike[str], like: Any) -> Any:
    """The saved tree, lying as the arrays or `ArraySpec`s in `like` do. Every rank calls it.

    Where `like` has a plain array, it gives a NumPy one; for a number or a string, the saved one.
    """
    path, loaded = checked_folder(folder, "load"), list[Any]()
    current_session().world.agree(Intent({CALL: "load"}))()
    raise_together(attempt(lambda: loaded.append(_Reader(path).tree(like))), f"load {path}")
    return loaded[0]


class _Reader:
    def __init__(self, folder: Path) -> None:
        index, self.session = read_index(folder), current_session()
        self.parts, self.leaves = folder / index["parts"], index["leaves"]

    def tree(self, like: Any) -> Any:
        wanted = dict(trees.named_leaves(like, "tree"))
        for name in sorted(wanted.keys() - self.leaves.keys()):
            raise CheckpointError(f"like has {name}, which the checkpoint lacks")
        for name in sorted(self.leaves.keys() - wanted.keys()):
            raise CheckpointError(f"the checkpoint has {name}, which like lacks")
        names = iter(wanted)
        return trees.tree_map(lambda leaf: self._leaf(next(names), leaf), like)

    def _leaf(self, name: str, like: Any) -> Any:
        entry, is_sharded = self.leaves[name], isinstance(like, ShardedArray | ArraySpec)
        if is_plain(like) and "value" in entry:
            return entry["value"]
        own = like.type if is_sharded else Described(like).type if is_array(like) else None
        wanted = f"{own.dtype.name}{list(own.sharding.shape)}" if own else f"{like!r:.40}"
        saved = repr(entry["value"]) if "value" in entry else f"{entry['dtype']}{entry['shape']}"
        if own is None or "value" in entry or saved != wanted:
            raise CheckpointError(f"{name} was saved as {saved}, but like has {wanted}")
        sharding = own.sharding
        self.session.check_mesh(sharding.mesh, name)
        part = self._part(name, sharding, own.dtype)
        if part is not None and not is_sharded:
            return part[()] if isinstance(like, np.generic) else part
        if sharding.mesh is None:
            return replicated(self.session, self.session.backend.adopt(part))
        return from_local(part, sharding.mesh, own.spec, sharding.shape, own.dtype)

    def _part(self, name: str, sharding: Sharding, dtype: DType) -> np.ndarray | None:
        rank = self.session.world.rank
        if not sharding.holds(rank):
            return None
        part = np.empty(sharding.local_shape(rank), dtype)
        ours = [sharding.blocks(axis, rank) for axis in range(part.ndim)]
        for stored in self.leaves[name]["parts"] if part.size else ():
            theirs = [np.array(blocks) for blocks in stored["blocks"]]
            shared = list(map(overlap, ours, theirs))
            if all(map(len, shared)):
                to, source = (
                    [
                        positions(count_before(own, box))
                        for own, box in zip(side, shared, strict=True)
                    ]
                    or [np.zeros(1, int)]
                    for side in (ours, theirs)
                )
                path = self.parts / stored["file"]
                try:
                    _copy(path, name, stored, source, np.atleast_1d(part), to)
                except (OSError, SafetensorError, ValueError, IndexError) as error:
                    state = "damaged" if path.exists() else "missing"
                    raise CheckpointError(
                        f"{path}, which holds {name}, is {state}: {error}"
                    ) from None
        return part


def _copy(
    path: Path,
    name: str,
    stored: Any,
    source: list[np.ndarray],
    part: np.ndarray,
    to: list[np.ndarray],
) -> None:
    """Reads a slab of rows at a time, and only those that `source` has on its first axis."""
    step = stored["rows"]
    with safe_open(path, "numpy") as file:
        shape = file.get_slice(name).get_shape()
        if shape != [sum(stop - start for start, stop in own) for own in stored["blocks"]]:
            raise ValueError(f"its shape there is {shape}")
        for slab in np.unique(source[0] // step).tolist():
            start = slab * step
            if shape:
                rows = file.get_slice(name)[start : min(start + step, shape[0])]
            else:
                rows = np.atleast_1d(file.get_tensor(name))
            if checksum(rows) != stored["crc32"][slab]:
                raise ValueError("its checksum is wrong")
            own = slice(*np.searchsorted(source[0], [start, start + step]))
            taken = rows.view(part.dtype)[_index([source[0][own] - start, *source[1:]])]
            part[_index([to[0][own], *to[1:]])] = taken


def _index(axes: list[np.ndarray]) -> Any:
    """For ascending positions along each axis. Slices are much faster, where they will do."""
    if all(own[-1] - own[0] + 1 == len(own) for own in axes):
        return tuple(slice(own[0], own[-1] + 1) for own in axes)
    return np.ix_(*axes)
