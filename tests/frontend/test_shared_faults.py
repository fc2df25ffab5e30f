"""A fault in one rank's data is raised on every rank, and the job goes on."""

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import ops
from fuser_dist.testing import run_ranks
from tests.support import assert_matches, mesh_of

total = fuser.jit(ops.sum)
PROGRAMS = {
    "a replicated result": lambda x, ids: ops.cross_entropy(x, ids),
    "a cut result": lambda x, ids: ops.take_along_axis(x, ids[:, None]),
    "a result that does not travel": lambda x, ids: ops.embedding(ids, ops.ones((3, 2))),
    "a probability": lambda x, ids: ops.dropout(x, ids[:, None] / 2, 0),
}


def check_faults(name):
    mesh, f = mesh_of(fuser.world().size), fuser.jit(PROGRAMS[name])
    x = fuser.shard(np.ones((4, 3), np.float32), mesh, ("x", None))
    good, bad = (fuser.shard(np.array([0, 1, 2, last]), mesh, ("x",)) for last in (1, 99))
    wanted = f(x, good).gather()
    for read in [lambda y: y.gather(), lambda y: total(y).item()] * 2:
        with pytest.raises(fuser.ShapeError, match=r"index 99|got 49\.5") as caught:
            read(f(x, bad))
        assert caught.value.line.startswith(__file__)
        for _ in range(3):
            assert_matches(f(x, good), wanted)


@pytest.mark.parametrize("name", PROGRAMS)
def test_every_rank_raises(name):
    run_ranks(2, lambda: check_faults(name))


@pytest.mark.mpi
def test_every_real_rank_raises():
    for name in PROGRAMS:
        check_faults(name)


def test_a_users_op_that_gives_a_wrong_shape_on_one_rank(on_the_host):
    odd = fuser.custom_op("n->n", lambda x: x[: 2 - fuser.world().rank])

    def rank():
        x = fuser.shard(np.ones(4), mesh_of(2), ("x",))
        with pytest.raises(fuser.FuserError, match="shape"):
            fuser.jit(lambda x: ops.sum(odd(x)))(x)
        assert total(x).item() == 4

    run_ranks(2, rank)


def test_one_rank_alone_may_still_read_a_replicated_result():
    def rank():
        ids = fuser.shard(np.arange(2), mesh_of(2), ("x",))
        loss = fuser.jit(ops.cross_entropy)(np.zeros((2, 2), np.float32), ids)
        return loss.item() if fuser.world().rank == 0 else None

    assert run_ranks(2, rank)[0] == pytest.approx(np.log(2))


def test_the_first_nan_is_named(monkeypatch):
    def f(x):
        masked = ops.where(x < 9, 1, ops.sqrt(x - 9))  # its NaNs reach nothing
        bad = ops.log(x + masked - 1)
        return ops.sum(ops.exp(bad))

    def rank():
        checked = fuser.jit(f)
        fine, nan, negative = (
            fuser.shard(np.float32([1, 2, 3, last]), mesh_of(2), ("x",)) for last in (4, np.nan, -1)
        )
        with pytest.raises(fuser.FuserError, match=r"log, in a \w+ kernel on rank 1,") as caught:
            checked(negative).item()
        assert caught.value.line == f"{__file__}:{f.__code__.co_firstlineno + 2}"
        assert np.isnan(checked(nan).item())
        assert checked(fine).item() == pytest.approx(10)

    monkeypatch.setenv("FUSER_DIST_CHECK", "nan")
    run_ranks(2, rank)
