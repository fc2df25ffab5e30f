"""Gradients of the special functions. The tests of the nvFuser interface check their values."""

import numpy as np
import pytest
import torch

import fuser_dist as fuser
from fuser_dist import ops
from fuser_dist.ops import special
from tests.support import assert_close

X = np.linspace(0.05, 0.95, 7)


@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (special.exp2, torch.exp2),
        (special.erfc, torch.erfc),
        (special.erfinv, torch.erfinv),
        (special.erfcinv, lambda x: torch.erfinv(1 - x)),
        (lambda x: special.fmod(-7 * x, x + 0.5), lambda x: torch.fmod(-7 * x, x + 0.5)),
    ],
    ids=["exp2", "erfc", "erfinv", "erfcinv", "fmod"],
)
def test_gradient(function, reference):
    x = torch.tensor(X, requires_grad=True)
    reference(x).sum().backward()
    assert_close(fuser.grad(lambda x: ops.sum(function(x)))(X).gather(), x.grad)


def test_lgamma_refuses_a_gradient():
    with pytest.raises(fuser.TraceError, match="lgamma has no gradient"):
        fuser.grad(lambda x: ops.sum(special.lgamma(x)))(X)
