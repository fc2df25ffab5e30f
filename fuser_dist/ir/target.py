"""What planning knows of the machine."""

import json
import math
import os
from dataclasses import asdict, dataclass, field, fields
from functools import lru_cache
from pathlib import Path

from fuser_dist.errors import BackendError

RATES_VERSION = 1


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

    @property
    def fp8_flops(self) -> float:
        """Tensor cores are twice as fast in 8 bits, but block scales take back part of that."""
        return 1.5 * self.half_flops

    @property
    def tf32_flops(self) -> float:
        return self.half_flops / 2

    def save(self, path: Path) -> None:
        path.write_text(json.dumps({"version": RATES_VERSION} | asdict(self), indent=2) + "\n")


def current_rates() -> Rates:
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
    if version != RATES_VERSION:
        raise ValueError(f"expected a target of version {RATES_VERSION}, got version {version!r}")
    types = {own.name: own.type for own in fields(Rates)}
    for name, value in given.items():
        if name not in types:
            raise ValueError(f"unknown entry {name!r}; the entries are {', '.join(types)}")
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
