import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import ops
from fuser_dist.runtime.cuda.graphs import CAPTURE, DIRECT, Graphs
from tests.support import assert_close, assert_matches, host, mesh_of


class Graph:
    def launch(self, stream):
        pass


def run(ranks, keys):
    """One call, as the executable makes it. Gives what the ranks did."""
    choices = {graphs.choice(key) for graphs, key in zip(ranks, keys, strict=True)}
    choice = choices.pop() if len(choices) == 1 else DIRECT
    for graphs, key in zip(ranks, keys, strict=True):
        if choice == DIRECT:
            graphs.ran_directly(key)
            continue
        if choice == CAPTURE:
            graphs.add(key, Graph())
        graphs.replay(key, None)
    return choice


def test_addresses_are_captured_when_they_come_again():
    ranks = [Graphs()]
    assert [run(ranks, key) for key in "ababab"] == [DIRECT, DIRECT, CAPTURE, CAPTURE, 1, 2]


def test_ranks_capture_anew_when_one_has_moved():
    ranks = [Graphs(), Graphs()]
    done = [run(ranks, keys) for keys in ["ax"] * 3 + ["ay"] * 3]
    assert done == [DIRECT, CAPTURE, 1, DIRECT, CAPTURE, 2]


def test_captures_that_never_pay_stop():
    ranks = [Graphs()]
    done = [run(ranks, [i % 40]) for i in range(2000)]
    assert done.count(CAPTURE) < 150


def check_replays(mesh):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(2, 16, 16))

    @fuser.jit
    def step(x, w, scale):
        return ops.reshard(ops.tanh(x @ w * scale), ("x", None))

    arrays, kept = [fuser.shard(x, mesh, ("x", None)), fuser.shard(w, mesh, (None, "x"))], []
    for i in range(24):
        x = np.tanh(x @ w * (0.1 + i / 100))
        arrays[0] = step(*arrays, 0.1 + i / 100)
        if i % 7 == fuser.world().rank:  # this rank's addresses change, and the others' do not
            kept.append((arrays[0], np.array(x)))
        assert_matches(arrays[0], x)
    for array, wanted in kept:
        assert_close(host(array.local), wanted[array.local_slices[0]])


def test_replays_see_new_numbers_and_spare_old_results():
    check_replays(mesh_of(1))


@pytest.mark.mpi
def test_replays_on_real_ranks():
    check_replays(mesh_of(fuser.world().size))
