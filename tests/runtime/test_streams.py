"""Arrays on several streams, and calls in a user's own graph."""

import gc

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import ops
from fuser_dist.frontend.session import current_session
from tests.support import BF16, assert_matches, mesh_of

pytestmark = pytest.mark.gpu
double = fuser.jit(lambda x: x * 2)
advance = fuser.jit(lambda x: x + 1, donate_argnames="x")


def filled(value, size=1024):
    return fuser.shard(np.full(size, value, np.float32), mesh_of(1))


def busy_stream(seconds=0.3):
    """Work on it starts only after a while. The kernels are loaded before, which would wait."""
    import cupy

    advance(double(filled(0))).gather()
    stream = cupy.cuda.Stream(non_blocking=True)
    with stream:
        double(filled(0)).gather()
    current_session().backend._occupier(stream.ptr, 2, seconds)
    return stream


@pytest.mark.parametrize(
    "read", [lambda y: y.gather(), lambda y: y.local.get(), lambda y: double(y).gather() / 2]
)
def test_a_result_is_read_on_another_stream(read):
    x = filled(3)
    with busy_stream():
        y = double(x)
    assert (read(y) == 6).all()


@pytest.mark.parametrize("is_plain", [False, True])
def test_an_argument_is_dropped_while_its_call_waits(is_plain):
    import cupy

    stream = busy_stream()
    x = cupy.asarray(np.full(1024, 3, np.float32)) if is_plain else filled(3)
    cupy.cuda.get_current_stream().synchronize()
    with stream:
        y = double(x)
    del x
    others = [filled(7) for _ in range(8)]
    assert (y.gather() == 6).all() and others


def test_a_donation_waits_for_readers_on_other_streams():
    x = filled(3)
    with busy_stream():
        y = double(x)
    assert (advance(x).gather() == 4).all() and (y.gather() == 6).all()


def test_synchronize_waits_for_every_stream_that_was_used():
    x = filled(3)
    with busy_stream() as stream:
        double(x)
    assert not stream.done
    fuser.synchronize()
    assert stream.done


def test_a_bad_index_on_another_stream_is_reported():
    take, x, index = fuser.jit(ops.take), filled(3), fuser.shard(np.array([5000]), mesh_of(1))
    take(x, np.array([0])), take(x, fuser.shard(np.array([0]), mesh_of(1)))
    with busy_stream():
        y = take(x, index)
    with pytest.raises(fuser.ShapeError, match="index 5000"):
        y.gather()


@pytest.mark.parametrize("mode", ["streamCaptureModeRelaxed", "streamCaptureModeThreadLocal"])
def test_replaying_a_users_graph_leaves_later_arrays_alone(mode):
    import cupy

    from fuser_dist.runtime.cuda import captures

    cube, data = fuser.jit(lambda x: x @ x @ x), 2 * np.eye(256, dtype=np.float32)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = fuser.shard(data, mesh_of(1))
        cube(x)
        stream.begin_capture(getattr(cupy.cuda.runtime, mode))
        result = cube(cube(x))  # the inner result is dropped
        graph, ours = stream.end_capture(), max(captures._captures)
        later = [filled(7, 1 << n) for n in (14, 16, 16, 16, 17, 18, 20, 23)]
        fuser.jit(lambda x: -x)(x)  # loading a plan frees what is idle
        graph.launch(stream)
        assert_matches(result, 256 * data)
        assert all((array.gather() == 7).all() for array in later)
    assert ours in captures._captures
    del graph
    gc.collect()
    for _ in range(200):  # CUDA tells of a graph's end from a thread of its own
        fuser.jit(lambda x: -x)(x).gather()
        if ours not in captures._captures:
            return
    pytest.fail("the graph's memory was never released")


def test_an_array_of_the_host_cannot_enter_a_users_graph():
    import cupy

    data = np.ones(3, np.float32)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        double(data)
        stream.begin_capture()
        with pytest.raises(fuser.BackendError, match="must already be on the GPU"):
            double(data)
        stream.end_capture()


def test_an_old_cudnn_is_not_replayed(monkeypatch):
    import cupy

    monkeypatch.setattr("fuser_dist.runtime.cuda.attention._REPLAYS_ANY_KEYS", 10**6)
    slope = fuser.jit(fuser.grad(lambda q: ops.sum(ops.attention(q, q, q))))
    with cupy.cuda.Stream(non_blocking=True) as stream:
        q = fuser.shard(np.ones((1, 2, 72, 64), BF16), mesh_of(1))
        for _ in range(4):
            assert_matches(slope(q), np.ones(q.shape))
        (compiled,) = current_session().compiled[slope].values()
        assert not compiled.executable._graphs._graphs
        stream.begin_capture()
        with pytest.raises(fuser.BackendError, match=r"72 keys needs cuDNN 9\.15\.1"):
            slope(q)
        stream.end_capture()
