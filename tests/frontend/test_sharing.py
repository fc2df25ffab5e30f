import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import DeviceMesh, Stored, Strided, ops
from fuser_dist.testing import run_ranks
from tests.placing import on_device
from tests.support import assert_matches, host, mesh_of

X = np.arange(60, dtype=np.float32).reshape(6, 10)
MESH = DeviceMesh([[3, 0], [4, 1]], names=("dp", "tp"))
SPECS = [None, ("dp", "tp"), (Strided("x", 3), Strided("y", (4, 6), 2)), (("x", Stored("y")), None)]


@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_from_callback_reads_only_what_a_rank_owns(spec):
    def on_rank():
        asked = []
        x = fuser.from_callback(X.shape, X.dtype, MESH, spec, lambda at: asked.append(at) or X[at])
        assert asked == x.local_slices and (x.local is None) == (fuser.world().rank == 2)
        assert x.spec == (spec or (None, None))
        assert_matches(x, X, 0)
        assert_matches(fuser.from_local(x.local, MESH, spec, X.shape, X.dtype), X, 0)

    run_ranks(5, on_rank)


def test_from_callback_with_empty_shards_and_no_axes():
    def on_rank():
        for data, spec in [(X[:1], ("x", None)), (X[:0], (None, "x")), (np.array(X[1, 1]), ())]:
            x = fuser.from_callback(data.shape, X.dtype, mesh_of(3), spec, data.__getitem__)
            assert_matches(x, data, 0)

    run_ranks(3, on_rank)


def test_from_callback_checks_what_it_is_given():
    with pytest.raises(fuser.FuserError, match=r"shape \(10,\), not \(6, 10\)"):
        fuser.from_callback(X.shape, X.dtype, mesh_of(1), None, lambda at: X[0])


def test_from_local_copies_nothing_and_shard_copies():
    local = on_device(X)
    data = X.copy()
    wrapped, copied = fuser.from_local(local.T, mesh_of(1), None), fuser.shard(data, mesh_of(1))
    local[0, 1] = data[0, 1] = -1
    assert wrapped.gather()[1, 0] == -1 and copied.gather()[0, 1] == 1


def test_without_a_shape_the_split_is_even():
    shapes = run_ranks(4, lambda: fuser.from_local(X, mesh_of(2, 2), (("y", "x"), None)).shape)
    assert shapes == [(24, 10)] * 4


def test_out_specs_follow_the_structure_of_the_results():
    def f(x):
        return x + 1, {"total": ops.sum(x, 0), "same": x, "fresh": ops.ones(7)}

    specs = ((None, "x"), {"total": ("x",), "fresh": ("x",)})

    def on_rank():
        y, rest = fuser.jit(f, out_specs=specs)(fuser.shard(X, mesh_of(3), ("x", None)))
        assert [a.spec for a in (y, *rest.values())] == [(None, "x"), ("x",), ("x", None), ("x",)]
        fuser.tree_map(
            assert_matches, (y, rest), (X + 1, {"total": X.sum(0), "same": X, "fresh": np.ones(7)})
        )
        return host(y.local).shape

    assert run_ranks(3, on_rank) == [(6, 4), (6, 4), (6, 2)]
    with pytest.raises(fuser.FuserError, match="does not match the results"):
        fuser.jit(f, out_specs=(None,) * 3)(X)
