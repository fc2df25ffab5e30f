"""`Session`: one rank's backend and its compiled functions."""

import os
from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from fuser_dist.collectives.communicator import CALL, Communicator, Intent
from fuser_dist.collectives.communicator import world as _world
from fuser_dist.errors import ShardingError, user_line, warn
from fuser_dist.ir.target import choosing_peer, current_rates
from fuser_dist.mesh.device_mesh import DeviceMesh
from fuser_dist.runtime.choice import backend_name, open_backend
from fuser_dist.runtime.nans import check_setting


class Session:
    def __init__(self, world: Communicator, name: str) -> None:
        self.world = world
        self.backend = open_backend(name, world)
        world.before_exit.append(self.backend.synchronize)
        self.compiled: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # a `PlanCache` each
        self.pullbacks: WeakSet[Any] = WeakSet()
        # The storage of each result that took over the memory of `from_local`, and its addresses.
        self.heirs: WeakKeyDictionary[Any, tuple[int, int]] = WeakKeyDictionary()
        self._obstacles: dict[int, str | None] = {}  # by the number of ranks on a node
        self._has_warned = False

    def peer_obstacle(self) -> str | None:
        """Opens peer memory, or says why it cannot. All ranks must first ask at the same point."""
        node_ranks = current_rates().node_ranks
        if node_ranks not in self._obstacles:
            facts = {CALL: "the set-up of peer memory (FUSER_DIST_PEER)"}
            facts |= {"the backend": self.backend.target.backend, "node_ranks": str(node_ranks)}
            self.world.agree(Intent(facts))()
            self._obstacles[node_ranks] = self.backend.open_peers(node_ranks)
        return self._obstacles[node_ranks]

    def planning(self) -> AbstractContextManager[None]:
        """Plans made in this block use peer memory only if it is wanted and all ranks have it."""
        # The search for NaNs reads a kernel's operands, so they must have arrived before it.
        wanted = self.world.size > 1 and current_rates().peer and check_setting() != "nan"
        obstacle = self.peer_obstacle() if wanted else None
        if obstacle and not self._has_warned and self.world.rank == 0:
            self._has_warned = True
            warn(f"collectives run without peer memory: {obstacle}", user_line())
        return choosing_peer(wanted and not obstacle)

    def check_mesh(self, mesh: DeviceMesh | None, what: str) -> None:
        if mesh is not None and mesh.last_rank >= self.world.size:
            raise ShardingError(
                f"{what} lies on {mesh}, which needs {mesh.last_rank + 1} ranks, "
                f"but the job has {self.world.size}"
            )


def current_session() -> Session:
    communicator, given = _world(), os.environ.get("FUSER_DIST_BACKEND", "")
    sessions: dict[str, Session] = communicator.sessions
    if given not in sessions:
        name = backend_name(given)
        sessions[given] = sessions[name] = sessions.get(name) or Session(communicator, name)
    return sessions[given]


def world() -> Communicator:
    """The communicator of this job. Without a launcher it has one rank.

    Under one it takes this rank's GPU, so that the program's own arrays are made there.
    """
    communicator = _world()
    if communicator.network.has_processes and not communicator.sessions:
        current_session()
    return communicator
