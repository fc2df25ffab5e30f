"""`Launch`: one generated kernel, ready to compile and to call."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from fuser_dist.ir.domains import IterDomain
from fuser_dist.ir.dtypes import INT32, DType


class Pointer(NamedTuple):
    """The address `offset` bytes into the buffer of one of the kernel's places."""

    place: int
    offset: int


class TensorMap(NamedTuple):
    """Describes a tensor to the copy engine. All four axes are listed from the contiguous one."""

    start: Pointer
    dtype: DType
    extents: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, of all axes but the first
    box: tuple[int, ...]  # what one instruction moves


class Number(NamedTuple):
    value: int
    dtype: DType


class Constant(NamedTuple):
    """The `value` of the op of one of the segment's nodes."""

    node: int
    dtype: DType


class Report(NamedTuple):
    """Where the kernel reports an index that one of the segment's nodes finds out of range."""

    node: int


class Workers(NamedTuple):
    """How many blocks or clusters the persistent launch before this one had."""

    dtype: DType = INT32


class Peers(NamedTuple):
    """The `PeerWords` of this rank in `group`, or else in the group of the kernel's meeting."""

    group: tuple[int, ...] = ()


Argument: TypeAlias = Pointer | TensorMap | Number | Constant | Report | Workers | Peers


class Prologue(NamedTuple):
    """What all threads of a kernel run first."""

    sources: tuple[str, ...]  # that go before the kernel
    parameters: tuple[tuple[str, Argument], ...]  # declarations, and what to pass
    lines: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Launch:
    scheduler: str
    name: str
    source: str
    arguments: tuple[Argument, ...]
    grid: tuple[int, int]
    block: tuple[int, int]
    shared_bytes: int
    vector_width: int
    loop_domain: Sequence[IterDomain]
    inline_position: int  # producers are computed inside this many axes of the loop domain
    # Its blocks share out the work however many they are, so no more than fit at once should run.
    persistent: bool = False
    cluster: int = 1
    share: float | None = None  # of the time of a call that has several launches


class Code(NamedTuple):
    """The launches of one segment, and the length and dtype of each scratch array they need."""

    launches: tuple[Launch, ...]
    scratch: tuple[tuple[int, DType], ...] = ()
