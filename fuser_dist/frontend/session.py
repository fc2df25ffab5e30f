"""`Session`: one rank's backend and its compiled functions."""

import os
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from fuser_dist.collectives.communicator import Communicator
from fuser_dist.collectives.communicator import world as _world
from fuser_dist.errors import ShardingError
from fuser_dist.mesh.device_mesh import DeviceMesh
from fuser_dist.runtime.choice import backend_name, open_backend


class Session:
    def __init__(self, world: Communicator, name: str) -> None:
        self.world = world
        self.backend = open_backend(name, world)
        world.before_exit.append(self.backend.synchronize)
        self.compiled: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # a `PlanCache` each
        self.pullbacks: WeakSet[Any] = WeakSet()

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
