"""Donating memory that another library, or a pullback, also knows."""

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import ops
from fuser_dist.testing import run_ranks
from tests.support import assert_matches, mesh_of

grow = fuser.jit(lambda x: x * 5, donate_argnames="x")


@pytest.mark.parametrize("key", [np.s_[:], np.s_[1:], np.s_[::-2]])
def test_a_plain_array_is_left_as_it_is(key):
    x = np.arange(9, dtype=np.float32)[key]
    before, results = x.copy(), [grow(x), grow(x)]
    for result in results:
        assert_matches(result, 5 * before)
    assert_matches(grow(results[0]), 25 * before)
    assert np.array_equal(x, before)


def test_a_pullback_knows_its_memory_under_any_name():
    x = fuser.shard(np.ones(3), mesh_of(1))
    plain = x.local
    pullback = fuser.vjp(ops.square, plain)[1]
    grow(plain)
    assert_matches(pullback(np.ones(3))[0], np.full(3, 2))
    grow(x)
    with pytest.raises(fuser.TraceError, match="was donated"):
        pullback(np.ones(3))


def test_a_tensor_that_autograd_has_saved():
    torch = pytest.importorskip("torch")
    from fuser_dist.torch.tensors import backend_device

    x = torch.ones(3, device=backend_device(), requires_grad=True)
    loss = x.square().sum()
    grow(x)
    assert torch.autograd.grad(loss, x, retain_graph=True)[0].tolist() == [2] * 3
    grow(fuser.from_local(x.detach(), mesh_of(1), None))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("key", [np.s_[:], np.s_[4:]])
def test_memory_that_is_wrapped_and_donated_twice(key):
    x, other = (fuser.shard(np.ones(8), mesh_of(1)).local for _ in range(2))
    first, apart = (grow(grow(fuser.from_local(own, mesh_of(1), None))) for own in (x, other))
    assert_matches(grow(fuser.from_local(x[key], mesh_of(1), None)), np.full(8, 125)[key])
    assert_matches(apart, np.full(8, 25))
    with pytest.raises(fuser.TraceError, match="was donated"):
        first.gather()


def test_a_rank_with_an_empty_shard_refuses_a_shared_donation_too():
    def rank():
        x = fuser.shard(np.ones(1), mesh_of(2), ("x",))
        with pytest.raises(fuser.TraceError, match="share memory"):
            fuser.jit(lambda a, b: a + b, donate_argnames="a")(x, x)
        assert_matches(grow(x), [5.0])

    run_ranks(2, rank)
