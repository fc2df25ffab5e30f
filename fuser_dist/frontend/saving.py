"""`save`: every rank writes its own shards of a tree."""

import json
import os
import secrets
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from safetensors.numpy import save_file

from fuser_dist.collectives.communicator import CALL, Communicator, Intent
from fuser_dist.errors import CheckpointError, FuserError, TraceError, public
from fuser_dist.frontend import stored_index
from fuser_dist.frontend.array import ShardedArray
from fuser_dist.frontend.session import world
from fuser_dist.ir import trees
from fuser_dist.ir.dtypes import FLOAT8S, UINT8
from fuser_dist.ir.fusion import active_builder
from fuser_dist.mesh.sharding import Sharding
from fuser_dist.runtime.foreign import is_array, on_host

_FILE_BYTES = 1 << 30  # a file is closed past this, and so much is on the host at a time
_SLAB_BYTES = 1 << 20  # that share a checksum, so that a reader can check just the rows it needs

Shard = tuple[str, np.ndarray, list[Any]]  # a leaf's name, a part of it, and where that lies

_unfinished: WeakKeyDictionary[Communicator, "Saving"] = WeakKeyDictionary()


def is_plain(leaf: Any) -> bool:
    """Whether the index itself holds it."""
    is_python = isinstance(leaf, bool | int | float | str) and not isinstance(leaf, np.generic)
    return leaf is None or is_python


def checked_folder(folder: Any, what: str) -> Path:
    if active_builder() is not None:
        raise TraceError(f"{what} works on arrays, so call it outside jit")
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise CheckpointError(
            f"{what}: folder must be a path, got {type(folder).__name__} {folder!r:.60}"
        )
    if earlier := _unfinished.get(world()):
        earlier.wait()
    return Path(folder).expanduser().absolute()


def attempt(action: Callable[[], object]) -> str | None:
    """Why `action` failed, if it did. The other ranks must hear of it before this one raises."""
    try:
        action()
    except Exception as error:
        return (
            error.message if isinstance(error, FuserError) else f"{type(error).__name__}: {error}"
        )
    return None


def raise_together(failure: str | None, what: str) -> None:
    failures = world().allgather(failure)
    for rank, own in enumerate(failures):
        if own:
            who = "" if all(other == own for other in failures) else f" on rank {rank}"
            raise CheckpointError(f"cannot {what}{who}: {own}")


class Saving:
    """A checkpoint that is being written."""

    def __init__(self, tree: Any, folder: Path) -> None:
        self._world, self._what = world(), f"save to {folder}"
        self._values = dict(trees.named_leaves(tree, "tree"))
        self._leaves: dict[str, Any] = {}
        self._failure: str | None = None
        self._thread: threading.Thread | None = None
        self._outcome: list[CheckpointError | None] = []
        raise_together(attempt(self._describe), self._what)
        facts = {name: json.dumps(entry) for name, entry in self._leaves.items()}
        facts |= {n: str(x.type) for n, x in self._values.items() if isinstance(x, ShardedArray)}
        # One rank writes a plain array for all, so they must have the same.
        plain = {name: x for name, x in self._values.items() if isinstance(x, np.ndarray)}
        facts |= {
            name: f"{facts[name]} with the checksum {checksum(x)}" for name, x in plain.items()
        }
        self._world.agree(Intent({CALL: "save"} | facts))()
        self._parts = folder / f"parts-{self._world.allgather(secrets.token_hex(6))[0]}"
        self._on_first_rank(lambda: stored_index.claim(self._parts))

    def _describe(self) -> None:
        for name, leaf in self._values.items():
            if is_plain(leaf):
                self._leaves[name] = {"value": leaf}
                continue
            if not isinstance(leaf, ShardedArray):
                if not is_array(leaf):
                    raise CheckpointError(f"{name} is a {type(leaf).__name__}, which has no data")
                leaf = self._values[name] = on_host(leaf, name)
            self._leaves[name] = {"shape": leaf.shape, "dtype": leaf.dtype.name}

    def _on_first_rank(self, action: Callable[[], object]) -> None:
        raise_together(attempt(action) if self._world.rank == 0 else None, self._what)

    def start(self, in_background: bool) -> None:
        """Returns once the arrays may change again."""
        if not in_background:
            self._failure = attempt(lambda: self._write(self._shards()))
            return
        copies: list[Shard] = []
        self._failure = attempt(lambda: copies.extend(self._shards()))
        _unfinished[self._world] = self
        if not self._failure:
            # It is no daemon, so a program that ends without waiting still finishes it.
            self._thread = threading.Thread(target=self._finish_alone, args=(copies,), daemon=False)
            self._thread.start()

    def _shards(self) -> Iterator[Shard]:
        """Copies of what this rank writes. The replicas of a shard take turns from leaf to leaf."""
        rank, values, self._values = self._world.rank, self._values, {}
        for turn, (name, leaf) in enumerate(values.items()):
            if is_plain(leaf):
                continue
            is_sharded = isinstance(leaf, ShardedArray)
            sharding = leaf.type.sharding if is_sharded else Sharding.replicated(None, leaf.shape)
            if not sharding.holds(rank) or 0 in sharding.local_shape(rank):
                continue
            replicas: Any = range(self._world.size)
            if mesh := sharding.mesh:
                replicas = mesh.group(rank, [a for a in mesh.axes if a not in sharding.cut_axes])
            if replicas[turn % len(replicas)] == rank:
                part = (
                    leaf.storage.session.backend.download(leaf.block)
                    if is_sharded
                    else np.array(leaf, order="C")
                )
                yield name, part, [sharding.blocks(a, rank).tolist() for a in range(part.ndim)]

    def _write(self, shards: Iterable[Shard]) -> None:
        """This rank's files, and last a list of what they hold."""
        listed: dict[str, Any] = {}
        tensors: dict[str, np.ndarray] = {}
        rank, files, nbytes = self._world.rank, 0, 0

        def file() -> Path:
            return self._parts / f"rank-{rank}-{files}.safetensors"

        for name, part, blocks in shards:
            if nbytes >= _FILE_BYTES:
                _write_file(tensors, file())
                tensors, files, nbytes = {}, files + 1, 0
            # safetensors cannot give 8-bit floats to NumPy.
            tensors[name] = part.view(UINT8) if part.dtype in FLOAT8S else part
            nbytes += part.nbytes
            rows = np.atleast_1d(part)
            step = max(_SLAB_BYTES // rows[:1].nbytes, 1)
            sums = [checksum(rows[start : start + step]) for start in range(0, len(rows), step)]
            listed[name] = {"file": file().name, "blocks": blocks, "rows": step, "crc32": sums}
        if tensors:
            _write_file(tensors, file())
        stored_index.flush(self._parts)
        stored_index.write_json(listed, self._lists()[rank], self._parts / f".{rank}")

    def _lists(self) -> list[Path]:
        return [self._parts / f"rank-{rank}.json" for rank in range(self._world.size)]

    def _finish_alone(self, copies: list[Shard]) -> None:
        """A thread must not call other ranks, so whichever finishes last writes the index."""
        self._failure = attempt(lambda: self._write(copies))
        copies.clear()
        if not self._failure and all(map(os.path.exists, self._lists())):
            attempt(self._commit)  # `wait` tries again, and reports

    def _commit(self) -> None:
        leaves = {
            name: own if "value" in own else own | {"parts": []}
            for name, own in self._leaves.items()
        }
        for path in self._lists():
            if not path.exists():
                raise CheckpointError(f"{path} is not there: all ranks must share the folder")
            for name, part in json.loads(path.read_bytes()).items():
                leaves[name]["parts"].append(part)
        stored_index.write_index(self._parts, leaves, self._world.rank)

    def wait(self) -> None:
        """Returns when the checkpoint is whole. All ranks call it, and raise any one's error."""
        if not self._outcome:
            if self._thread:
                self._thread.join()
            _unfinished.pop(self._world, None)
            try:
                raise_together(self._failure, self._what)
                self._on_first_rank(self._commit)
                self._outcome.append(None)
            except CheckpointError as error:
                self._outcome.append(error)
            if self._world.rank == 0:
                attempt(self._tidy)  # what stays is removed by the next save
            self._world.barrier()
        if failure := self._outcome[0]:
            raise failure

    def _tidy(self) -> None:
        stored_index.sweep(self._parts.parent)
        for path in self._lists():
            path.unlink(missing_ok=True)


def checksum(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(UINT8).data)


def _write_file(tensors: dict[str, np.ndarray], path: Path) -> None:
    save_file(tensors, path)
    path.chmod(path.parent.stat().st_mode & 0o666)  # by the umask, which safetensors ignores
    stored_index.flush(path)


@public
def save(tree: Any, folder: str | os.PathLike[str], wait: bool = True) -> Saving | None:
    """Writes a tree of arrays, numbers and strings. Every rank calls it, and writes its own shards.

    An earlier checkpoint in `folder` stays until the new one is whole. With `wait=False` it
    returns, once the arrays may change again, a handle with `.wait()`.
    """
    saving = Saving(tree, checked_folder(folder, "save"))
    saving.start(in_background=not wait)
    if wait:
        saving.wait()
    return None if wait else saving
