"""The arena that the ranks of a node share, without the plans that use it."""

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist.codegen.peers import ARENA_BYTES
from fuser_dist.frontend.session import current_session
from fuser_dist.runtime.backend import PeerLinks
from fuser_dist.testing import as_rank, run_ranks

pytestmark = pytest.mark.gpu


def new_memory():
    from fuser_dist.runtime.cuda.peer_memory import PeerMemory

    gpu = current_session().backend
    return PeerMemory(gpu.world, gpu.target.arch)


def last_words(base):
    import cupy

    memory = cupy.cuda.UnownedMemory(base + ARENA_BYTES - 64, 64, None, cupy.cuda.Device().id)
    return cupy.ndarray(8, np.int64, cupy.cuda.MemoryPointer(memory, 0))


@pytest.mark.mpi(min_size=2)
def test_the_ranks_of_a_node_write_to_each_other_at_the_same_offsets():
    world, memory = fuser.world(), new_memory()
    assert memory.open(2) is None
    node = [rank for rank in range(world.size) if rank // 2 == world.rank // 2]
    for rank, base in zip(node, memory.words(node, PeerLinks()), strict=False):
        last_words(base)[world.rank] = 100 * (world.rank + 1) + rank
    fuser.synchronize()
    world.barrier()
    wanted = [(100 * (rank + 1) + world.rank) * (rank in node) for rank in range(8)]
    assert last_words(memory.base).tolist() == wanted
    if world.size > 2:
        with pytest.raises(fuser.BackendError, match="have not opened each other's memory"):
            memory.words(range(world.size), PeerLinks())


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize(
    ("call", "status", "cause"),
    [("ipcOpenMemHandle", 217, "cannot open the memory of rank 0"), ("malloc", 2, "out of memory")],
)
def test_all_ranks_learn_what_failed_on_one(monkeypatch, call, status, cause):
    from cupy.cuda import runtime

    def refuse(_):
        raise runtime.CUDARuntimeError(status)

    if fuser.world().rank == 1:
        monkeypatch.setattr(runtime, call, refuse)
    why = new_memory().open(8)
    assert why.startswith("rank 1: ") and cause in why


@pytest.mark.mpi(min_size=2)
def test_a_gpu_that_a_rank_cannot_see_is_named(monkeypatch):
    from cupy.cuda import runtime

    if fuser.world().rank == 1:
        monkeypatch.setattr(runtime, "deviceGetPCIBusId", lambda _: "00ff:ff:1f.0")
    assert new_memory().open(8).startswith("rank 0: it cannot see the GPU of rank 1")


def test_threads_have_no_peer_memory_and_a_rank_alone_stands_for_all():
    assert all("threads" in why for why in run_ranks(2, lambda: new_memory().open(8)))
    with as_rank(9, 16):
        memory = new_memory()
        assert memory.open(8) is None
        assert memory.words(range(8, 16), PeerLinks())[:8] == [memory.base] * 8
