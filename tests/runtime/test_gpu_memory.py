"""Idle device memory goes back to the driver, unless a user's graph needs it."""

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import ops
from tests.support import BF16, assert_close, assert_matches, mesh_of

pytestmark = pytest.mark.gpu


def load_another_plan():
    fuser.jit(lambda x: -x)(np.ones(3))


def test_growing_shapes_leave_no_block_of_each_size():
    import cupy

    pool, double, step = cupy.get_default_memory_pool(), fuser.jit(lambda x: x + x), 1 << 16
    before = pool.total_bytes()
    for n in range(1, 41):
        double(np.ones(n * step, np.int8))
    assert pool.total_bytes() - before <= 4 * 40 * step


def check_replays_on_new_memory(mesh):
    """Attention's backward clears memory, which a graph does otherwise than by a kernel."""

    @fuser.jit
    def step(q):
        (gradient,) = fuser.vjp(lambda q: ops.attention(q, q, q), q)[1](q)
        return ops.reshard(gradient, (None,) * 4)

    data = np.random.default_rng(0).normal(size=(1, 24, 512, 64)).astype(BF16)
    q = fuser.shard(data, mesh, (None, "x", None, None))
    wanted = step(q).gather().astype(np.float64)
    for _ in range(3):
        for _ in range(4):
            assert_close(step(q).gather(), wanted)
        load_another_plan()


def test_replays_go_on_after_their_memory_was_freed():
    check_replays_on_new_memory(mesh_of(1))


@pytest.mark.mpi
def test_replays_with_collectives_go_on_after_their_memory_was_freed():
    check_replays_on_new_memory(mesh_of(fuser.world().size))


def test_a_users_graph_keeps_its_temporaries():
    import cupy

    cube, data = fuser.jit(lambda x: x @ x @ x), np.eye(1024, dtype=np.float32)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = fuser.shard(data, mesh_of(1))
        cube(x)
        stream.begin_capture()
        result = cube(x)
        graph = stream.end_capture()
        held = cupy.get_default_memory_pool().total_bytes()
        load_another_plan()
        assert cupy.get_default_memory_pool().total_bytes() >= held
        x.local[...] *= 2
        graph.launch(stream)
        assert_matches(result, 8 * data)
