"""What planning knows of the machine."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """A backend and its device. The defaults describe an H100."""

    backend: str = "cuda"
    arch: int = 90
    multiprocessors: int = 132
    shared_bytes: int = 227 * 1024  # the most that one block can have

    @property
    def largest_cluster(self) -> int:
        return 8 if self.arch >= 90 else 1
