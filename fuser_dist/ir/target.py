"""What planning knows of the machine."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field, fields, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from fuser_dist.errors import BackendError

RATES_VERSION = 2  # version 1 is the same without `peer`


@dataclass(frozen=True)
class Rates:
    """How fast the machine is, in seconds, bytes and floating-point operations.

    They decide the collectives, so all ranks must have the same. The defaults describe H100s in
    nodes of eight. A link's rate is its bus bandwidth.
    """

    half_flops: float = 830e12
    float_flops: float = 50e12
    attention_flops: float = 250e12
    memory_bytes: float = 2.8e12
    kernel_seconds: float = 3e-6
    node_ranks: int = 8
    link_bytes: float = 250e9
    link_seconds: float = 10e-6
    network_bytes: float = 45e9
    network_seconds: float = 30e-6
    transfer_share: float = 16 / 132  # of the multiprocessors, while a transfer runs
    peer: bool = False  # whether collectives within a node may go through peer memory
    forces_peer: bool = False  # and all do that can, even at a loss. No file holds this.

    @property
    def fp8_flops(self) -> float:
        """Tensor cores are twice as fast in 8 bits, but block scales take back part of that."""
        return 1.5 * self.half_flops

    @property
    def tf32_flops(self) -> float:
        return self.half_flops / 2

    def save(self, path: Path) -> None:
        entries = {name: value for name, value in asdict(self).items() if name != "forces_peer"}
        path.write_text(json.dumps({"version": RATES_VERSION} | entries, indent=2) + "\n")


_changes: ContextVar[Mapping[str, Any] | None] = ContextVar("changes of the rates", default=None)


@contextmanager
def changed_rates(**entries: Any) -> Iterator[None]:
    """Within the block, these entries override the target file and FUSER_DIST_PEER."""
    token = _changes.set({**(_changes.get() or {}), **entries})
    try:
        yield
    finally:
        _changes.reset(token)


def choosing_peer(peer: bool) -> AbstractContextManager[None]:
    return changed_rates(peer=peer)


def peer_setting() -> bool | None:
    """What FUSER_DIST_PEER says, if anything."""
    given = os.environ.get("FUSER_DIST_PEER")
    if given and given not in ("0", "1"):
        raise BackendError(f"FUSER_DIST_PEER must be 0 or 1, got {given!r}")
    return given == "1" if given else None


def current_rates() -> Rates:
    """Those of the target file, with FUSER_DIST_PEER in the place of its verdict."""
    peer, changes = peer_setting(), _changes.get() or {}
    if peer is not None:
        changes = {"peer": peer, **changes}
    return replace(_stored_rates(), **changes) if changes else _stored_rates()


def _stored_rates() -> Rates:
    """Those in the file that FUSER_DIST_TARGET names, or the defaults."""
    path = os.environ.get("FUSER_DIST_TARGET")
    if not path:
        return Rates()
    try:
        return _parsed(Path(path).read_bytes())
    except (OSError, ValueError) as error:
        raise BackendError(f"FUSER_DIST_TARGET is {path!r}: {error}") from None


@lru_cache(maxsize=8)
def _parsed(content: bytes) -> Rates:
    given = json.loads(content)
    version = given.pop("version", None) if isinstance(given, dict) else None
    if version not in (1, RATES_VERSION):
        raise ValueError(
            f"expected a target of version 1 or {RATES_VERSION}, got version {version!r}"
        )
    types = {own.name: own.type for own in fields(Rates) if own.name != "forces_peer"}
    for name, value in given.items():
        if name not in types:
            raise ValueError(f"unknown entry {name!r}; the entries are {', '.join(types)}")
        if types[name] is bool:
            if type(value) is not bool:
                raise ValueError(f"{name} must be true or false, got {value!r}")
            continue
        limit = 1 if name == "transfer_share" else math.inf
        whole = types[name] is int
        if type(value) not in (int, float) or not 0 < value < limit or (whole and value % 1):
            kind = "whole number" if whole else "number"
            raise ValueError(f"{name} must be a {kind} above 0 and below {limit}, got {value!r}")
        given[name] = int(value) if whole else float(value)
    return Rates(**given)


@dataclass(frozen=True)
class Target:
    """A backend and its device. The defaults describe an H100."""

    backend: str = "cuda"
    arch: int = 90
    multiprocessors: int = 132
    shared_bytes: int = 227 * 1024  # the most that one block can have
    rates: Rates = field(default_factory=current_rates, compare=False)
    missing: frozenset[str] = frozenset()  # the libraries that failed to start

    @property
    def largest_cluster(self) -> int:
        return 8 if self.arch >= 90 else 1

    @property
    def has_fast_float64(self) -> bool:
        return self.arch in (70, 80, 90, 100)
