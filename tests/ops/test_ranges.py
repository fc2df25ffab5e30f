"""A number that an op cannot hold is an error, whether it is known while tracing or only later."""

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import ops
from tests.emulation import emulate
from tests.support import BACKEND, assert_matches

SMALL, FLOATS = np.int8([1, -2]), np.float32([[0, -np.inf, 1]])
STORES = {
    "where": lambda x, n: ops.where(x > 0, x, n),
    "maximum": ops.maximum,
    "floor_divide": ops.floor_divide,
    "pow": ops.pow,
    "clip": lambda x, n: ops.clip(x, n),
    "full_like": ops.full_like,
    "pad": lambda x, n: ops.pad(x, 1, n),
    "set": lambda x, n: x.at[0].set(n),
    "set under a mask": lambda x, n: x.at[x > 0].set(n),
    "asarray": lambda x, n: ops.asarray([0, n], x.dtype),
    "linspace": lambda x, n: ops.linspace(0, n, 3, dtype=x.dtype),
    "scatter": lambda x, n: ops.scatter(x, np.array([0]), n, 0),
}


@pytest.mark.parametrize("static", [(), "n"])
@pytest.mark.parametrize("name", STORES)
def test_an_integer_that_does_not_fit(name, static):
    f = fuser.jit(lambda x, n: STORES[name](x, n), static)
    with pytest.raises(fuser.ShapeError, match="int8 must lie between -128 and 127, got 1000"):
        f(SMALL, 1000).gather()
    assert f(SMALL, 127).gather().dtype == np.int8


@pytest.mark.parametrize("static", [(), "n"])
def test_what_stays_right_with_such_an_integer(static):
    f = fuser.jit(lambda x, n: [ops.clip(x, -n, n), x < n, x + n, x & n], static)
    wide = SMALL.astype(int)
    for got, wanted in zip(
        f(SMALL, 1000), [wide, wide < 1000, wide + 1000, wide & 1000], strict=True
    ):
        assert_matches(got, wanted.astype(got.dtype))


PROBABILITIES = {
    "dropout": lambda x, p: ops.dropout(x, p, 0),
    "attention": lambda x, p: ops.attention(*[ops.ones((1, 2, 2))] * 3, dropout_p=p, seed=0),
    "cross_entropy": lambda x, p: ops.cross_entropy(x, np.array([0]), label_smoothing=p),
}


@pytest.mark.parametrize("static", [(), "p"])
@pytest.mark.parametrize("name", PROBABILITIES)
def test_a_probability_out_of_range(name, static):
    f = fuser.jit(PROBABILITIES[name], static)
    for p in (-1, 1.5, np.nan):
        with pytest.raises(fuser.ShapeError, match=f"between 0 and 1, got {p}"):
            f(FLOATS, p).gather()
    assert not np.isnan(f(FLOATS, 0.0).gather()).any()


def test_a_kernel_reports_the_value(monkeypatch):
    if BACKEND == "cpu":
        emulate(monkeypatch)
    f = fuser.jit(PROBABILITIES["dropout"])
    assert_matches(f(FLOATS, 0.0), FLOATS)
    with pytest.raises(fuser.ShapeError, match=r"got -0\.25"):
        f(FLOATS, -0.25).gather()


@pytest.mark.parametrize(
    "f",
    [
        *[lambda x, n=n: ops.arange(n) for n in (np.inf, np.nan, 10**30, 1e30, 10**5000, "3")],
        lambda x: ops.arange(0, 1, 1e-320),
        lambda x: ops.arange(-(2**63), 2**63 - 1),
        lambda x: x * 10**400,
        lambda x: ops.astype(x, np.int64) + 10**5000,
        lambda x: ops.full(2, np.inf, np.int64),
        lambda x: ops.zeros(10**5000),
        lambda x: ops.tril(x, 10**30),
        lambda x: x[10**5000],
        lambda x: ops.dropout(x, 0.5, 10**30),
        lambda x: ops.var(x, correction=10**400),
        lambda x: ops.attention(x[None], x[None], x[None], scale=10**400),
        lambda x: ops.concat(3),
        lambda x: ops.arange(126, 129, dtype=np.int8),
        lambda x: ops.linspace(0, 1000, 2, endpoint=False, dtype=np.int8),
        lambda x: ops.repeat(x, [1, 1, 10**30], 1),
        lambda x: ops.conv(x[None], x[None], stride=10**30),
        lambda x: x.round(400),
        lambda x: ops.dynamic_slice(x, 0, (1, 1)),
        lambda x: ops.layer_norm(x, eps=10**400),
    ],
)
def test_numbers_beyond_any_dtype(f):
    with pytest.raises(fuser.ShapeError):
        fuser.jit(f)(FLOATS)
