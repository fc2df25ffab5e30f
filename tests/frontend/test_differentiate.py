from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional

import fuser_dist as fuser
from fuser_dist import ops
from fuser_dist.ops.attending import attention_backward, attention_forward
from fuser_dist.testing import run_ranks
from tests.support import BF16, assert_close, assert_matches, mesh_of

RNG = np.random.default_rng(0)
X, V = RNG.normal(size=(2, 3, 5, 4))
X[0, 1, :2] = X[0, 3, 0] = 0
LABELS = RNG.integers(0, 4, (3, 5))


def plain_attention(q, k, v):
    scores = (q @ k.mT / 2).masked_fill(torch.ones(len(q[0]), len(k[0])).tril() == 0, -torch.inf)
    return scores.softmax(-1) @ v, scores.logsumexp(-1)


SMOOTH = {
    "softmax": (lambda x: ops.softmax(x, 1), lambda x: x.softmax(1)),
    "log_softmax": (ops.log_softmax, lambda x: x.log_softmax(-1)),
    "layer_norm": (ops.layer_norm, lambda x: functional.layer_norm(x, (4,))),
    "gelu": (lambda x: ops.gelu(x, "tanh"), lambda x: functional.gelu(x, approximate="tanh")),
    "matmul": (lambda x: x @ x.mT, lambda x: x @ x.mT),
    "slices": (lambda x: x[:, 1:] * x[:, :-1], lambda x: x[:, 1:] * x[:, :-1]),
    "take": (lambda x: x[:, [4, 0, 4]], lambda x: x[:, [4, 0, 4]]),
    "scan": (lambda x: ops.cumulative_sum(x, 1), lambda x: x.cumsum(1)),
    "sort": (lambda x: ops.sort(x, 1), lambda x: x.sort(dim=1, stable=True)[0]),
    "prod": (lambda x: ops.prod(x, 1), lambda x: x.prod(1)),
    "checkpoint": (fuser.checkpoint(lambda x: ops.tanh(x @ x.mT)), lambda x: (x @ x.mT).tanh()),
    "attention": (lambda x: ops.attention(x, x, x, True), lambda x: plain_attention(x, x, x)[0]),
    "log_total": (
        lambda x: attention_forward(x, x, x, True)[1],
        lambda x: plain_attention(x, x, x)[1],
    ),
    "cross_entropy": (
        lambda x: ops.cross_entropy(x, LABELS),
        lambda x: functional.cross_entropy(x.mT, torch.tensor(LABELS)),
    ),
}


@pytest.mark.parametrize("name", SMOOTH)
def test_second_derivatives(name):
    ours, theirs = SMOOTH[name]
    _, wanted = torch.autograd.functional.vhp(
        lambda x: theirs(x).sin().sum(), torch.tensor(X), torch.tensor(V)
    )
    slope = fuser.grad(lambda x: ops.sum(ops.sin(ours(x))))
    curvature = fuser.grad(lambda x: ops.sum(slope(x) * V))
    run_ranks(
        2, lambda: assert_matches(curvature(fuser.shard(X, mesh_of(2), (None, "x", None))), wanted)
    )


def test_an_inner_gradient_is_not_confused_with_an_outer_one():
    def f(x):
        return x * fuser.grad(lambda y: x * y * y)(x)  # 2 x^3

    assert fuser.grad(f)(np.float64(3)).item() == 54


def test_eps_and_label_smoothing_have_gradients():
    def loss(eps, smoothing):
        x = ops.layer_norm(X, eps=eps) + ops.rms_norm(V, eps=eps)
        return ops.cross_entropy(x, LABELS, label_smoothing=smoothing)

    eps, smoothing = (torch.tensor(n, dtype=torch.float64, requires_grad=True) for n in (0.3, 0.2))
    centred, v = torch.tensor(X - X.mean(-1, keepdims=True)), torch.tensor(V)
    x = sum(t * (t.square().mean(-1, True) + eps).rsqrt() for t in (centred, v))
    hard = functional.cross_entropy(x.mT, torch.tensor(LABELS))
    ((1 - smoothing) * hard - smoothing * x.log_softmax(-1).mean()).backward()
    for got, leaf in zip(fuser.grad(loss, (0, 1))(0.3, 0.2), (eps, smoothing), strict=True):
        assert_matches(got, leaf.grad, 1e-6)


def test_outside_jit_other_arguments_arrive_as_they_are():
    def loss(x, axis, options, *, power):
        return ops.sum(ops.sum(x, axis) ** power) * options.scale

    got = fuser.grad(loss)(X, 1, SimpleNamespace(scale=0.5), power=2)
    assert_matches(got, np.broadcast_to(X.sum(1, keepdims=True), X.shape))


def test_aux_and_trees_and_unused_arguments():
    def loss(p, x):
        return ops.sum(p["w"][0] * x), {"twice": 2 * x}

    p = {"w": [V, V], "count": np.arange(3)}
    (value, aux), (dp, dx) = fuser.value_and_grad(loss, (0, -1), has_aux=True)(p, X)
    assert dp["count"] is None
    for got, wanted in [(value, (X * V).sum()), (aux["twice"], 2 * X), (dx, V)]:
        assert_matches(got, wanted)
    fuser.tree_map(assert_matches, dp["w"], [X, 0 * X])


def test_pullbacks_can_be_kept_and_called_again():
    f = fuser.jit(lambda x, scale: ops.exp(x * scale))

    def on_rank():
        x = fuser.shard(X, mesh_of(2), ("x", None, None))
        pullbacks = {scale: fuser.vjp(f, x, scale)[1] for scale in (0.5, 2.0)}
        for spec in [None, (None, "x", None)]:
            for scale, pullback in pullbacks.items():
                dx, dscale = pullback(fuser.shard(V, mesh_of(2), spec))
                assert dx.spec == x.spec
                assert_matches(dx, V * np.exp(X * scale) * scale)
                assert_matches(dscale, (V * np.exp(X * scale) * X).sum(), 1e-6)

    run_ranks(2, on_rank)


def test_a_pullback_keeps_only_what_backward_reads():
    x, w = (fuser.shard(a, mesh_of(1)) for a in (X, V))
    _, pullback = fuser.vjp(lambda x, w: x * w, x, w, argnums=0)
    dx, dw = pullback(X)
    assert dw is None and pullback.reads == [w]
    assert_matches(dx, X * V)


@pytest.mark.parametrize("donated", ["argument", "result"])
def test_a_pullback_never_reads_what_was_donated(donated):
    x = fuser.shard(X, mesh_of(1))
    y, pullback = fuser.vjp(lambda x: ops.sort(x) * ops.sin(x), x)
    wanted = pullback(V)[0].gather()
    fuser.jit(lambda a: a * 0, donate_argnames="a")(x if donated == "argument" else y)
    if donated == "argument":
        with pytest.raises(fuser.FuserError, match="donated"):
            pullback(V)
    else:
        assert_matches(pullback(V)[0], wanted)


def test_a_plain_array_used_on_two_meshes():
    first, second = fuser.DeviceMesh([0]), fuser.DeviceMesh([2, 1])

    def loss(w, x):
        return ops.sum(ops.reshard(x * w, (None, "x", None), second) * w)

    run_ranks(3, lambda: assert_matches(fuser.grad(loss)(V, fuser.shard(X, first)), 2 * X * V))


def test_checkpoint_draws_the_same_numbers_again():
    def loss(x, seed):
        y = fuser.checkpoint(lambda x: ops.dropout(x, 0.5, seed) ** 2)(x)
        return ops.sum(y), y

    grad, y = fuser.grad(loss, has_aux=True)(X, 5)
    assert 0 < np.count_nonzero(y.gather()) < X.size
    assert_matches(grad, 8 * X * (y.gather() > 0))


def test_attention_backward_by_hand():
    leaves = [torch.tensor(a, requires_grad=True) for a in (X[:, :3], V, X)]
    plain_attention(*leaves)[0].backward(torch.tensor(V[:, :3]))

    def f(g, *qkv):
        return attention_backward(g, *qkv, *attention_forward(*qkv, True), True)

    for got, leaf in zip(fuser.jit(f)(V[:, :3], X[:, :3], V, X), leaves, strict=True):
        assert_close(got.gather(), leaf.grad)


def test_a_maximum_finds_its_element_though_backward_rounds_differently():
    """Forward stores `h`, and so rounds it. Computed again in one kernel, it is not rounded."""

    def loss(shift, x):
        h = ops.sin(x) * x
        return ops.sum(ops.max(h * x + shift, -1)), h

    x = np.random.default_rng(1).normal(size=(64, 32)).astype(BF16)
    (grad, _), _ = fuser.grad(loss, (0, 1), has_aux=True)(x * 0, x)
    assert_close(grad.gather().astype(np.float32).sum(-1), np.ones(64), 1e-2)
