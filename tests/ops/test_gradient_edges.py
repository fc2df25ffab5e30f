"""Gradients at zeros, ties and infinities. Wherever PyTorch has a number, we have the same."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fuser_dist as fuser
from fuser_dist import ops
from fuser_dist.ops import special
from tests.ops.test_backends import ELEMENTWISE

INF = np.inf
POINTS = [-INF, -1e3, -2, -1, -0.5, -0.0, 0.0, 0.5, 1, 2, 1e3, INF]
ROWS = np.array(list(itertools.product([-INF, -1, 0, 1, INF], repeat=3)))
PAIRS = np.array(list(itertools.product(POINTS, repeat=2)))


def elementwise(name):
    ours = getattr(ops, name, None) or getattr(special, name)
    theirs = getattr(F if name in ("gelu", "silu") else torch, name, None)
    count = 2 if name in ("pow", "nextafter") or "{1}" in getattr(ours, "cuda", "") else 1
    return [lambda x, f=f: f(*[x[:, i] for i in range(count)]) for f in (ours, theirs)]


def smoothed(smoothing):
    labels = np.zeros(len(ROWS), int)
    return (
        lambda x: ops.cross_entropy(
            x, labels, -100, ops.full((), smoothing, np.float64) + 0, "none"
        ),
        lambda x: F.cross_entropy(
            x, torch.tensor(labels), label_smoothing=smoothing, reduction="none"
        ),
    )


WITHOUT = ("bitwise", "logical", "is", "less", "greater", "equal", "not_", "signbit", "floor_div")
NAMES = [name for name in [*ELEMENTWISE, "exp2", "erfc", "erfinv"] if not name.startswith(WITHOUT)]
OF_PAIRS = {name: elementwise(name) for name in NAMES}
OF_PAIRS["tanh gelu"] = lambda x: ops.gelu(x, "tanh"), lambda x: F.gelu(x, approximate="tanh")
OF_PAIRS |= {f"x ** {n}": [lambda x, n=n: x**n] * 2 for n in (-1, 0, 1, 1.5, 2, 3)}
OF_PAIRS |= {f"{n} ** x": [lambda x, n=n: n**x] * 2 for n in (0.0, 0.5, 1.0, 2.0)}
OF_ROWS = {
    "clip": (lambda x: ops.clip(x, -1, 1), lambda x: x.clamp(-1, 1)),
    "clip by tensors": (
        lambda x: ops.clip(x[:, 0], x[:, 1], 2),
        lambda x: x[:, 0].clamp(x[:, 1], torch.tensor(2.0)),
    ),
    "cumulative_prod": (lambda x: ops.cumulative_prod(x, axis=1), lambda x: x.cumprod(1)),
    "cumulative_sum": (lambda x: ops.cumulative_sum(x, 1), lambda x: x.cumsum(1)),
    "layer_norm": (ops.layer_norm, lambda x: F.layer_norm(x, (3,))),
    "log_softmax": (ops.log_softmax, lambda x: x.log_softmax(1)),
    "logsumexp": (lambda x: ops.logsumexp(x, 1), lambda x: x.logsumexp(1)),
    "max": (lambda x: ops.max(x, 1), lambda x: x.amax(1)),
    "min": (lambda x: ops.min(x, 1), lambda x: x.amin(1)),
    "prod": (lambda x: ops.prod(x, 1), lambda x: x.prod(1)),
    "rms_norm": (ops.rms_norm, lambda x: F.rms_norm(x, (3,), eps=1e-6)),
    "softmax": (ops.softmax, lambda x: x.softmax(1)),
    "sort": (ops.sort, lambda x: x.sort(stable=True)[0]),
    "std": (lambda x: ops.std(x, 1), lambda x: x.std(1, correction=0)),
    "var": (lambda x: ops.var(x, 1), lambda x: x.var(1, correction=0)),
    **{f"smoothing {s}": smoothed(s) for s in (0.0, 0.5, 1.0)},
}


@pytest.mark.parametrize("name", OF_PAIRS | OF_ROWS)
def test_values_and_gradients(name):
    (ours, theirs), data = (OF_PAIRS | OF_ROWS)[name], PAIRS if name in OF_PAIRS else ROWS
    x = torch.tensor(data, requires_grad=True)
    value = theirs(x)
    seed = torch.arange(1.0, 1 + value.numel()).reshape(value.shape).double()
    try:
        (gradient,) = torch.autograd.grad(value, x, seed)
    except NotImplementedError:
        pytest.skip("this version of PyTorch has no such derivative")
    result, pullback = fuser.vjp(ours, data)
    pairs = (result, value.detach()), (pullback(seed)[0], gradient)
    for got, wanted in ((a.gather(), b.numpy()) for a, b in pairs):
        right = np.isnan(wanted) | np.isclose(got, wanted, 1e-9, 1e-9)
        right[value.isnan().reshape(len(data), -1).any(1).numpy()] = True  # it has no gradient
        wrong = sorted(set(np.argwhere(~right)[:, 0]))
        assert not wrong, "\n".join(f"at {data[i]}: {got[i]}, not {wanted[i]}" for i in wrong[:6])


def test_logaddexp_has_the_gradient_of_logsumexp():
    pairs = fuser.grad(lambda x: ops.sum(ops.logaddexp(x[:, 0], x[:, 1])))(PAIRS).gather()
    rows = fuser.grad(lambda x: ops.sum(ops.logsumexp(x, 1)))(PAIRS).gather()
    np.testing.assert_allclose(pairs, rows, atol=1e-12, equal_nan=False)
