"""Buffers, and the places of tensors in them."""

import math
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from fuser_dist.ir.dtypes import DType
from fuser_dist.ir.layout import Layout

PEER_SLOT = -1  # it follows all others


class Role(Enum):
    INPUT = "input"
    RESULT = "result"
    TEMPORARY = "temporary"
    CONSTANT = "constant"
    PEER = "peer"  # in the arena that all plans share, and that other ranks can reach


@dataclass(eq=False)
class Buffer:
    """Memory that starts on a 16-byte boundary; an input's layout carries its distance from one.

    Memory planning sets `slot`, which of a run's allocations holds it, and `start`, the byte in it.
    """

    role: Role
    nbytes: int
    data: bytes = b""  # of a constant
    slot: int = -1
    start: int = 0


class Place(NamedTuple):
    buffer: Buffer
    layout: Layout
    dtype: DType

    @staticmethod
    def new(layout: Layout, dtype: DType, role: Role = Role.TEMPORARY) -> "Place":
        return Place(Buffer(role, layout.span[1] * dtype.itemsize), layout, dtype)

    @property
    def nbytes(self) -> int:
        """Of its elements, however they lie."""
        return math.prod(self.layout.shape) * self.dtype.itemsize

    @property
    def start(self) -> int:
        """The byte of the first element, within the buffer's slot."""
        return self.buffer.start + self.layout.offset * self.dtype.itemsize


class Ring(NamedTuple):
    """A slot that turns with the microbatch, through `depth` places in another slot."""

    slot: int
    stride: int
    depth: int


class Memory(NamedTuple):
    """A run's slots are the inputs, the results, one arena, the constants, and then the rings."""

    result_bytes: tuple[int, ...]
    arena_bytes: int
    constants: bytes
    rings: tuple[Ring, ...] = ()
