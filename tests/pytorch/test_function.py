"""Jitted functions on plain tensors under autograd."""

import gc
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import fuser_dist as fuser
from fuser_dist import ops
from fuser_dist.torch import function
from tests.nvfuser.programs import DEVICE, assert_close, line, on_ranks, randn


def leaf(*shape, seed=0, dtype=torch.float64):
    return randn(*shape, seed=seed, dtype=dtype).requires_grad_()


@on_ranks()
def test_trees_statics_and_results_without_a_gradient(d):
    @function
    @fuser.jit(static_argnames=("axis", "order"))
    def layer(x, parameters, axis, *, shift, order=None):
        x = ops.permute_dims(x, order or (0, 1))
        y = ops.reshard(x, ("x", None), line(d)) @ parameters["w"] + parameters["frozen"] + shift
        return {
            "y": ops.softmax(y, axis),
            "best": ops.argmax(y, axis),
            "unused": y,
            "name": "layer",
        }

    x, w, frozen = leaf(5, 3), leaf(3, 4), randn(4, dtype=torch.float64)
    result = layer(x.T, {"w": w, "frozen": frozen}, 0, shift=0.5, order=(1, 0))
    wanted, g = (x @ w + frozen + 0.5).softmax(0), randn(5, 4, dtype=torch.float64)
    assert_close(result["y"], wanted)
    assert torch.equal(result["best"], wanted.argmax(0)) and result["name"] == "layer"
    with torch.autograd.set_multithreading_enabled(
        False
    ):  # thread ranks would queue on one GPU thread
        grads = torch.autograd.grad(result["y"], (x, w), g)
    for pair in zip(grads, torch.autograd.grad(wanted, (x, w), g), strict=True):
        assert_close(*pair)
    with torch.no_grad():
        assert_close(layer(x, {"w": w, "frozen": frozen}, 0, shift=0.5)["y"], wanted)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_change_in_place_is_an_error_only_where_backward_reads_it(dtype):
    layer = function(lambda a, b: ops.sin(a) + b)
    x = leaf(6, dtype=dtype)
    a, b = x * 1, x * 2
    y = layer(a, b)
    b.zero_()
    y.mul_(3).sum().backward(retain_graph=True)
    assert_close(x.grad, 3 * (x.double().cos() + 2))
    a.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_change_in_place_of_a_result_never_gives_a_wrong_gradient():
    x, w = leaf(4, 32), leaf(32, 2)

    def both(x, w):
        product = x @ w
        return product, product * product

    product, squares = function(both)(x, w)
    product.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        squares.sum().backward()


def test_backward_frees_what_forward_saved_unless_the_graph_is_retained():
    x, w = leaf(4, 32), leaf(32, 2)
    loss = function(lambda x, w: ops.sum(ops.sin(x @ w)))(x, w)
    saved = weakref.ref(loss.grad_fn.call.pullback)
    loss.backward(retain_graph=True)
    loss.backward()
    assert_close(w.grad, 2 * x.T @ (x @ w).cos())
    gc.collect(0)
    assert saved() is None
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        loss.backward()


def test_backward_follows_a_weight_that_was_freed_and_made_again():
    """As FSDP does with each weight."""
    layer, x, values = (
        function(lambda x, w: ops.sum(x * w)),
        leaf(64),
        randn(64, dtype=torch.float64),
    )
    layer(x, values)  # NumPy reads the first tensor of a kind, which fixes its size
    w = values.clone()
    y, memory = layer(x, w), w.untyped_storage()
    memory.resize_(0)
    with pytest.raises(fuser.TraceError, match="has been freed"):
        y.backward(retain_graph=True)
    others = [torch.zeros_like(values) for _ in range(4)]  # one of them takes its old place
    memory.resize_(values.nbytes).copy_(values.untyped_storage())
    y.backward()
    assert_close(x.grad, values + sum(others))


def test_under_pytorchs_checkpoint():
    from torch.utils.checkpoint import checkpoint

    x, layer = leaf(6), function(ops.sin)
    checkpoint(lambda x: layer(x.exp()) ** 2, x, use_reentrant=False).sum().backward()
    assert_close(x.grad, (2 * x.exp()).sin() * x.exp())


@pytest.mark.gpu
def test_work_is_ordered_on_pytorchs_current_stream():
    layer, x = function(lambda x: x * x), torch.zeros(1 << 20, device=DEVICE, requires_grad=True)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for value in range(1, 5):
            torch.cuda._sleep(20_000_000)
            y = layer(x + value)
            torch.cuda._sleep(20_000_000)
            (grad,) = torch.autograd.grad(y, x, torch.full_like(y, 3))
            assert (y == value**2).all() and (grad == 6 * value).all()


def test_what_the_bridge_cannot_do_is_an_error():
    cube, a = function(lambda a: ops.sum(a**3)), leaf(2)
    value = cube(a)
    (slope,) = torch.autograd.grad(value, a, create_graph=True)
    assert_close(slope, 3 * a**2)
    with pytest.raises(fuser.TraceError, match="no second derivative"):
        torch.autograd.grad(value + slope.square().sum(), a)

    with forward_ad.dual_level():
        assert_close(cube(a.detach()), value)
        with pytest.raises(fuser.TraceError, match="no forward mode"):
            cube(forward_ad.make_dual(a.detach(), torch.ones_like(a)))
    for transform in (torch.func.vmap, torch.func.grad):
        with pytest.raises(fuser.TraceError, match=r"torch\.func"):
            transform(cube)(a.detach())


def test_a_tensor_that_only_notes_its_sign():
    z, double = torch.tensor([1 + 2j, 3 - 4j], device=DEVICE), fuser.jit(lambda x: 2 * x)
    layer = function(double)
    for x in (z.imag, z.conj().imag, z.imag):
        assert layer(x).tolist() == double(x).gather().tolist() == (2 * x).tolist()


def test_a_change_in_place_is_noticed_under_hooks_for_saved_tensors():
    layer, x = function(lambda x: ops.sum(x * x)), leaf(2)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
        y = layer(copy := x * 1)
    assert_close(torch.autograd.grad(y, x, retain_graph=True)[0], 2 * x)
    copy.mul_(10)
    with pytest.raises(fuser.TraceError, match="modified by an inplace operation"):
        y.backward()


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_pytorchs_tracers_take_no_result_for_a_constant():
    layer, x = function(lambda x: x * 2), leaf(2).detach()
    for tracer in (torch.jit.trace, lambda f, x: make_fx(f)(x)):
        with pytest.raises(fuser.TraceError, match="as constants"):
            tracer(lambda x: layer(x), x)
    compiled = torch.compile(lambda x: layer(x) + 1, backend="eager")
    for own in (x, 3 * x):
        assert_close(compiled(own), 2 * own + 1)


def test_a_parameter_that_is_closed_over():
    weight, x = leaf(2), leaf(2)
    layer = function(lambda x: x * weight)
    with torch.no_grad():
        assert_close(layer(x), x * weight)
    for given in (x, x.detach()):
        with pytest.warns(UserWarning, match="closes over a tensor that requires a gradient"):
            assert_close(layer(given), x * weight)


@pytest.mark.filterwarnings("ignore:.*MaskedTensor")
def test_a_tensor_without_dense_data():
    masked = torch.masked.masked_tensor(torch.eye(2), torch.eye(2) > 0)
    for x in (torch.eye(2).to_sparse(), torch.eye(2, device="meta"), masked):
        for call in (function(ops.sum), fuser.jit(ops.sum), lambda x: fuser.shard(x, line(1))):
            with pytest.raises(fuser.ShapeError, match=r"no dense array|has no data"):
                call(x)


def test_a_bound_method_sees_its_object_change():
    class Scale:
        def __init__(self):
            self.by = 2

        def forward(self, x):
            return x * self.by

    scale, x = Scale(), leaf(3)
    layer = function(scale.forward)
    for scale.by in (2, 3):
        assert_close(torch.autograd.grad(layer(x).sum(), x)[0], torch.full_like(x, scale.by))
