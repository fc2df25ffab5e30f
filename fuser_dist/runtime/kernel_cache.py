"""Compiled kernels on disk, shared by one user's ranks and runs.

An entry is a file named by the SHA-256 of its key. It holds the SHA-256 of that name and the
payload, then the payload. Whatever goes wrong with the folder only costs a compilation.
"""

import hashlib
import json
import os
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

FORMAT_VERSION = 1
MOST_BYTES = 1 << 29  # past it, the entries that were used longest ago go
_SEAL_BYTES = hashlib.sha256().digest_size

_lock = threading.Lock()
_building: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()
_room: dict[Path, int] = {}  # what this process may write before it measures the folder again


def folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    root = os.environ.get("FUSER_DIST_CACHE") or os.path.join(home, "fuser-dist")
    return Path(os.path.expanduser(root), f"kernels-v{FORMAT_VERSION}-uid{os.geteuid()}")


def cached(key_parts: Sequence[str], build: Callable[[], bytes]) -> bytes:
    """What `build` gives, or once gave for the same key. The key must hold all it depends on."""
    name = hashlib.sha256(json.dumps(list(key_parts)).encode()).hexdigest()
    with _lock:
        building = _building.setdefault(name, threading.Lock())
    with building:
        path = folder() / name
        payload = _read(path)
        if payload is None:
            payload = build()
            with suppress(OSError):
                _write(path, payload)
        return payload


def is_private(path: Path) -> bool:
    """Entries are run as code, so none is taken from where another user could have put it."""
    status = path.lstat()
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def _seal(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()


def _read(path: Path) -> bytes | None:
    try:
        entry = path.read_bytes() if is_private(path.parent) else b""
    except OSError:
        return None
    seal, payload = entry[:_SEAL_BYTES], entry[_SEAL_BYTES:]
    if seal != _seal(path, payload):
        return None
    with suppress(OSError):
        os.utime(path)
    return payload


def _write(path: Path, payload: bytes) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    if not is_private(path.parent):
        return
    descriptor, draft = tempfile.mkstemp(dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(_seal(path, payload) + payload)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
    with _lock:
        _room[path.parent] = _room.get(path.parent, 0) - _SEAL_BYTES - len(payload)
        if _room[path.parent] < 0:
            _room[path.parent] = MOST_BYTES // 64
            _trim(path.parent, MOST_BYTES - _room[path.parent])


def _trim(entries: Path, room: int) -> None:
    found = []
    for path in entries.iterdir():
        with suppress(FileNotFoundError):  # another rank trims too
            status = path.stat()
            found.append((status.st_mtime_ns, status.st_size, path))
    for _, size, path in sorted(found, reverse=True):
        room -= size
        if room < 0:
            path.unlink(missing_ok=True)
