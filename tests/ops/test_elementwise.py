"""Every elementwise op against PyTorch: values, gradients, special values and promotion."""

import itertools
import math

import numpy as np
import pytest
import torch

import fuser_dist as fuser
from fuser_dist import ops
from fuser_dist.ops.pointwise import Function
from tests.ops.steps import name_of
from tests.support import TOLERANCE, assert_close, mesh_of

FUNCTIONS = [name for name in ops.__all__ if isinstance(getattr(ops, name), Function)]
FUNCTIONS += ["pow", "nextafter"]
IN_TORCH = {"equal": "eq", "bitwise_invert": "bitwise_not"}
SPECIAL = [-math.inf, -3.0, -1.5, -1.0, -0.5, -0.0, 0.0, 0.5, 1.0, 2.0, 2.5, math.inf, math.nan]
DTYPES = "bool int8 uint8 int32 int64 float16 bfloat16 float32 float64".split()


def theirs(name):
    if name == "sign":  # as the array API has it
        return lambda x: torch.where(x != x, x, torch.sign(x))
    return getattr(torch, IN_TORCH.get(name, name))


def arity(name):
    return 2 if "{1}" in getattr(getattr(ops, name), "cuda", "{1}") else 1


def takes_floats(name):
    return not name.startswith("bitwise")


def applied(names, a, b):
    return {name: getattr(ops, name)(*(a, b)[: arity(name)]) for name in names}


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_special_values(dtype):
    names = [name for name in FUNCTIONS if takes_floats(name)]
    operands = np.meshgrid(SPECIAL, SPECIAL)
    results = fuser.jit(lambda a, b: applied(names, a, b))(*(x.astype(dtype) for x in operands))
    for name, result in results.items():
        given = [torch.tensor(x) for x in operands[: arity(name)]]
        if name == "nextafter":
            given = [x.to(getattr(torch, dtype)) for x in given]
        tolerance = 0 if name == "nextafter" else TOLERANCE[dtype]
        got, wanted = result.gather().astype(np.float64), theirs(name)(*given).double().numpy()
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=0, err_msg=name)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64"])
def test_integers(dtype):
    names = [name for name in FUNCTIONS if name not in ("nextafter", "hypot", "logaddexp")]
    a, b = (x.astype(dtype) for x in np.meshgrid([-7, -1, 0, 1, 2, 6, 75], [-3, -1, 1, 2, 5]))
    results = fuser.jit(lambda a, b: applied(names, a, b))(a, b)
    for name, result in results.items():
        wanted = theirs(name)(*map(torch.tensor, (a, b)[: arity(name)]))
        assert result.dtype.name == name_of(wanted.dtype), name
        tolerance = TOLERANCE.get(result.dtype.name, 0)
        np.testing.assert_allclose(result.gather(), wanted, rtol=tolerance, err_msg=name)


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if takes_floats(name)])
def test_gradient_on_two_ranks(name):
    rng = np.random.default_rng(0)
    low, high = (1.1, 3) if name == "acosh" else (-0.9, 0.9)
    low = 0.1 if name in ("sqrt", "rsqrt", "log", "log2", "log10", "pow") else low
    a, b, g = rng.uniform(low, high, (3, 5)), rng.uniform(low, high, 5), rng.normal(size=(3, 5))
    leaves = [torch.tensor(x, requires_grad=True) for x in (a, b)]
    # Older releases of PyTorch have no gradient for nextafter, which is that of its first operand.
    value = leaves[0] * 1 if name == "nextafter" else theirs(name)(*leaves[: arity(name)])
    if value.requires_grad and name != "floor_divide":
        value.backward(torch.tensor(g))

    def on_rank():
        placed = fuser.shard(a, mesh_of(2), ("x", None)), fuser.shard(b, mesh_of(2), ("x",))
        grads = fuser.grad(lambda a, b: ops.sum(applied([name], a, b)[name] * g), (0, 1))(*placed)
        for grad, leaf in zip(grads, leaves, strict=True):
            assert_close(grad.gather(), np.zeros(leaf.shape) if leaf.grad is None else leaf.grad)

    fuser.testing.run_ranks(2, on_rank)


@pytest.mark.parametrize("name", ["abs", "relu", "maximum", "minimum", "pow", "hypot", "atan2"])
def test_gradient_at_kinks_and_ties(name):
    a, b = (x.ravel() for x in np.meshgrid([-1.0, 0.0, 1.0, 2.0, math.nan], [0.0, 1.0, 2.0]))
    leaves = [torch.tensor(x, requires_grad=True) for x in (a, b)]
    theirs(name)(*leaves[: arity(name)]).sum().backward()
    grads = fuser.grad(lambda a, b: ops.sum(applied([name], a, b)[name]), (0, 1))(a, b)
    for grad, leaf in zip(grads[: arity(name)], leaves, strict=False):
        known = ~np.isnan(leaf.grad.numpy() + (a if name == "abs" else 0))
        assert_close(grad.gather()[known], leaf.grad.numpy()[known])


@pytest.mark.parametrize("name", ["add", "divide", "less", "maximum", "where"])
def test_promotion_follows_pytorch(name):
    """Over tensors, 0-d tensors and Python numbers. int32 stands in for int16."""
    kinds = [np.ones(shape, dtype) for shape in [(2,), ()] for dtype in DTYPES] + [True, 1, 1.0]
    pairs = [pair for pair in itertools.product(range(len(kinds)), repeat=2) if min(pair) < 18]

    def as_tensor(x):
        plain = not isinstance(x, np.ndarray)
        return x if plain else torch.ones(x.shape, dtype=getattr(torch, x.dtype.name))

    def wanted(a, b):
        dtype = torch.result_type(as_tensor(a), as_tensor(b))
        if name == "less" or (name == "divide" and not dtype.is_floating_point):
            return "bool" if name == "less" else "float32"
        return name_of(dtype).replace("int16", "int32")

    def check(operands):
        f = (lambda a, b: ops.where(True, a, b)) if name == "where" else getattr(ops, name)
        for i, j in pairs:
            assert f(operands[i], operands[j]).dtype.name == wanted(kinds[i], kinds[j]), (i, j)
            assert f(operands[i], kinds[j]).dtype.name == wanted(kinds[i], kinds[j]), (i, j)

    fuser.jit(check).plan(kinds)
