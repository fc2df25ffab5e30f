import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist.testing import run_ranks
from tests.support import BF16, assert_matches, mesh_of

DATA = np.arange(12.0).reshape(3, 4)


@pytest.fixture(autouse=True)
def checking(monkeypatch):
    monkeypatch.setenv("FUSER_DIST_CHECK", "1")


def affine(x, bias, scale):
    return x * scale + bias


@pytest.mark.parametrize("spec", [None, ("y", None), ("y", "x")], ids=str)
def test_equal_replicas_pass(spec):
    bias = np.array([0, np.nan, 1, 2], BF16)

    def run():
        x = fuser.shard(DATA, mesh_of(2, 2), spec)  # rank 4 lies outside
        assert_matches(fuser.jit(affine)(x, bias, 2.0), DATA * 2 + bias.astype(np.float64))

    run_ranks(5, run)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("scale", "scale must be equal on rank 0 and rank 3.* has 2.0 and rank 3 has 3.0"),
        ("bias", r"bias must be equal on rank 0 and rank 3.*\[0.0, .*\[1.0, "),
        ("x", "x must be equal on rank 2 and rank 3"),
    ],
)
def test_a_replica_that_differs_on_a_later_call_is_named(name, message):
    def run():
        f = fuser.jit(affine)

        def call(odd):
            x = fuser.shard(DATA + (odd == "x"), mesh_of(2, 2), ("y", None))
            return f(x, np.zeros(4) + (odd == "bias"), 2.0 + (odd == "scale"))

        call(None)
        with pytest.raises(fuser.RankError, match=message):
            call(name if fuser.world().rank == 3 else None)

    run_ranks(4, run)


@pytest.mark.mpi(min_size=2)
def test_processes_compare_their_seeds():
    with pytest.raises(fuser.RankError, match="seed must be equal on rank 0 and rank 1"):
        fuser.jit(lambda seed: seed + 1)(fuser.world().rank)


def test_a_misspelt_setting_is_an_error(monkeypatch):
    monkeypatch.setenv("FUSER_DIST_CHECK", "yes")
    with pytest.raises(fuser.BackendError, match="FUSER_DIST_CHECK must be 0 or 1, got 'yes'"):
        fuser.jit(lambda x: x + 1)(1)
