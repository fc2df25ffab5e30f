"""How one axis of a loop domain runs."""

from enum import Enum


class ParallelType(Enum):
    DIDx = "DIDx"
    DIDy = "DIDy"
    DIDz = "DIDz"
    Stream = "Stream"
    Serial = "Serial"
    BIDx = "BIDx"
    BIDy = "BIDy"
    TIDx = "TIDx"
    TIDy = "TIDy"
    Group = "Group"
    Vectorize = "Vectorize"

    @property
    def mesh_axis(self) -> str | None:
        """The mesh axis of a device type, else None."""
        return self.value[-1] if self.value.startswith("DID") else None

    @property
    def is_outside_kernel(self) -> bool:
        """Whether ranks or the host run the axis, so that a kernel sees one step of it."""
        return self.mesh_axis is not None or self is ParallelType.Stream

    @staticmethod
    def of_mesh_axis(axis: str) -> "ParallelType":
        return ParallelType("DID" + axis)
