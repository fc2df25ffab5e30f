"""`FUSER_DIST_CHECK`: ranks that should hold the same data do."""

import hashlib
from collections.abc import Sequence
from typing import Any

from fuser_dist.collectives.communicator import Intent
from fuser_dist.errors import RankError
from fuser_dist.frontend.array import ShardedArray
from fuser_dist.frontend.session import Session


def check_replicas(
    session: Session, intent: Intent, names: Sequence[str], values: Sequence[Any]
) -> None:
    """Compares a call's numbers, and each shard that several ranks hold, bit for bit."""
    world = session.world
    session.backend.agree(intent)
    told = world.network.allgather([_summary(session, value) for value in values])
    for name, summaries in zip(names, zip(*told, strict=True), strict=True):
        first: dict[Any, tuple[int, str]] = {}
        for rank, summary in enumerate(summaries):
            if summary is not None:
                shard, contents = summary
                other, wanted = first.setdefault(shard, (rank, contents))
                if contents != wanted:
                    raise RankError(
                        f"the argument {name} must be equal on rank {other} and rank {rank}, but "
                        f"rank {other} has {wanted} and rank {rank} has {contents}"
                    )


def _summary(session: Session, value: Any) -> tuple[tuple[int, ...], str] | None:
    """Which shard this rank holds, and what is in it. None if no other rank has the same."""
    if type(value) is not ShardedArray:
        return (), repr(value)
    sharding, rank = value.type.sharding, session.world.rank
    mesh, cut = sharding.mesh, sharding.cut_axes
    if mesh and (rank not in mesh or all(a in cut or mesh.extent(a) == 1 for a in mesh.axes)):
        return None
    data = session.backend.download(value.block)
    checksum = hashlib.blake2b(data.reshape(-1).view("u1").data, digest_size=8).hexdigest()
    start = ", ".join(map(str, data.flat[:3])) + (", ..." if data.size > 3 else "")
    return tuple(sharding.coordinates(rank)[a] for a in cut), f"[{start}] with checksum {checksum}"
