"""Every op's factor rule and linearity, by brute force against its NumPy meaning.

The ops are harvested: from each public function, tried on several kinds of operands, from the
steps of the random programs, and from the gradients of both.
"""

import contextlib
import itertools
import random
from collections import Counter
from functools import partial, reduce

import numpy as np
import torch

import fuser_dist as fuser
from fuser_dist import ops
from fuser_dist.frontend.array import owned_index
from fuser_dist.ir.dtypes import compute_dtype
from fuser_dist.ir.fusion import Builder, current_builder
from fuser_dist.ir.nodes import Op, Tensor
from fuser_dist.lowering.local.localize import localize
from fuser_dist.lowering.spmd.propagate import place
from fuser_dist.mesh.spec import parse_spec
from fuser_dist.ops.attention_op import MaskedBy, ScoresGradient
from fuser_dist.ops.creation import Table
from fuser_dist.ops.elementwise import OrderKey
from fuser_dist.ops.experts import OneExpert
from fuser_dist.ops.pointwise import Marker
from fuser_dist.ops.reduction import UFUNCS
from fuser_dist.ops.routing import RoutedRows
from fuser_dist.ops.runs import LastPositions, RunTotals
from fuser_dist.ops.tensor_view import apply
from tests.ops.programs import Program
from tests.ops.steps import STEPS
from tests.placing import random_cut
from tests.support import mesh_of

RNG = np.random.default_rng(0)
MOST_SAMPLES = 6  # of one op
CALLS = [
    lambda f, x, y, i: f(x),
    lambda f, x, y, i: f(x, y),
    lambda f, x, y, i: f(x, i),
    lambda f, x, y, i: f(i, i[0]),
    lambda f, x, y, i: f(x, 1),
    lambda f, x, y, i: f(x, y, x),
]
SCALED = fuser.custom_op("btd,td->bt", lambda x, y: (x * y).sum(-1))
OTHERS = [
    lambda x, y, i: SCALED(ops.stop_gradient(x), ops.stop_gradient(y)),
    lambda x, y, i: ops.linear(x, y, precision="fp8"),
    lambda x, y, i: ops.grouped_mm(y, x, ops.arange(2, 6, 3), precision="fp8"),
    lambda x, y, i: ops.experts(ops.linear, y, i[0, :, :2] % 2, y[:, :2], x),
    lambda x, y, i: ops.attention(x, x, x, dropout_p=ops.tanh(y[0, 0]) ** 2, seed=3),
    lambda x, y, i: apply(OrderKey(), x),
    lambda x, y, i: apply(RoutedRows("x", 0.5), x, i > 2),
    lambda x, y, i: ops.gelu(x, "tanh"),
    lambda x, y, i: ops.dynamic_update_slice(y, y[:3, :4], (1, 2)),
    lambda x, y, i: ops.conv(x, x[:, :, :3], stride=2, padding=1),
    lambda x, y, i: ops.attention(x, x[:1], x[1:], True, dropout_p=0.5, seed=3),
    lambda x, y, i: ops.attention(x, x[:1], x[1:], dropout_p=0.5, seed=3),
    lambda x, y, i: ops.attention(
        x[:, None], x[:, None], x[:, None], True, y[0, 0], y[1][i[0]] * y[2], softcap=2.0
    ),
]


def evaluate(nodes, values):
    with np.errstate(all="ignore"):
        for node in nodes:
            results = node.op.numpy(*(values[tensor] for tensor in node.inputs))
            results = results if isinstance(results, tuple) else [results]
            for tensor, result in zip(node.outputs, results, strict=True):
                values[tensor] = np.asarray(result).astype(compute_dtype(tensor.dtype))
                assert values[tensor].shape == tensor.shape, node.op
    return values


def harvest(f, arrays):
    """The nodes of `f` and of its gradient, each with its operands and results."""
    found = []

    def traced(*views):
        result, pullback = fuser.vjp(f, *views)
        pullback(fuser.tree_map(lambda out: ops.cos(ops.astype(out, np.float64)), result))
        nodes = [node for node in current_builder().nodes if type(node.op) is not OneExpert]
        values = evaluate(nodes, {v.tensor: a for v, a in zip(views, arrays, strict=True)})
        for node in nodes:
            found.append((node, *([values[t] for t in ts] for ts in (node.inputs, node.outputs))))

    fuser.jit(traced).plan(*arrays, backend="cpu")
    return found


def all_samples():
    arrays = [RNG.normal(size=(2, 6, 6)), RNG.normal(size=(6, 6)), RNG.integers(0, 6, (2, 6, 6))]
    for name, call in itertools.product(ops.__all__, CALLS):
        with contextlib.suppress(fuser.FuserError, TypeError):
            yield from harvest(partial(call, getattr(ops, name)), arrays)
    for f in OTHERS:
        yield from harvest(f, arrays)
    for name, seed in itertools.product(STEPS, range(3)):
        program = Program(seed, 1, (1,), torch.float64, [name])
        if all(value.dtype.itemsize != 2 for value in program.inputs):
            yield from harvest(program, [value.array for value in program.inputs])


def runs(node):
    """Markers only steer differentiation."""
    return not isinstance(node.op, Marker)


def chosen_samples():
    """A few of each op, unlike each other and the larger first."""
    distinct = {(s[0].op, *(x.shape for x in s[1])): s for s in all_samples() if runs(s[0])}
    counts = Counter()
    for sample in sorted(distinct.values(), key=lambda s: -len(s[0].rule.extents)):
        op = sample[0].op
        key = (op.name, *(v for v in vars(op).values() if isinstance(v, bool | str)))
        counts[key] += 1
        if counts[key] <= (2 if op.name != type(op).__name__.lower() else MOST_SAMPLES):
            yield sample


def on_each_rank(node, placement, operands):
    inputs = [
        Tensor(t.shape, t.dtype, s) for t, s in zip(node.inputs, placement.operands, strict=False)
    ]
    with Builder() as builder:
        fusion = builder.finish(inputs, builder.emit(node.op, *inputs, shardings=placement.results))
    for rank in range(placement.mesh.size):
        local = localize(fusion, rank)
        parts = [x[owned_index(s, rank)] for x, s in zip(operands, placement.operands, strict=True)]
        values = evaluate(local.nodes, dict(zip(local.inputs, parts, strict=True)))
        yield [values[tensor] for tensor in local.outputs]


def assert_equal(got, wanted, what):
    np.testing.assert_allclose(got * 1.0, wanted * 1.0, rtol=1e-5, atol=1e-5, err_msg=what)


def check_cutting(node, operands, results, mesh, cutting):
    placement = place(node.rule, mesh, cutting)
    parts = list(on_each_rank(node, placement, operands))
    for (i, sharding), rank in itertools.product(enumerate(placement.results), range(mesh.size)):
        partials = [parts[peer][i] for peer in mesh.group(rank, sharding.pending)]
        got, wanted = (
            reduce(UFUNCS[sharding.combine], partials),
            results[i][owned_index(sharding, rank)],
        )
        assert got.shape == wanted.shape
        assert_equal(got, wanted, f"{node.op} on {node.inputs} with {cutting}")


def check_rule(rng, node, operands, results):
    rule = node.rule
    whole = place(rule, None, ())
    assert [s.shape for s in whole.operands + whole.results] == [
        x.shape for x in operands + results
    ]
    used = {f for axes in rule.operands + rule.results for dim in axes for f in dim.factors}
    free = [factor for factor in rule.extents if factor in used - rule.whole]

    def offer(mesh, factor, axis, plain):
        extent = rule.extents[factor]
        cut = axis if plain else random_cut(rng, axis, extent, 1)
        return {factor: parse_spec(mesh, (cut,), (extent,)).cuts[0]}

    for factor, (ranks, plain) in itertools.product(free, [(3, True), (2, False)]):
        cutting = tuple(offer(mesh_of(ranks), factor, "x", plain).items())
        check_cutting(node, operands, results, mesh_of(ranks), cutting)
    if len(free) > 1:
        mesh, (first, second) = mesh_of(2, 2), rng.sample(free, 2)
        both = rule.extend(offer(mesh, first, "x", True), offer(mesh, second, "y", False))
        check_cutting(node, operands, results, mesh, tuple(both.items()))


def check_linearity(node, operands, results):
    """On partial sums that are lopsided and of mixed sign."""
    linear = node.op.linear_in(node)
    if not linear or not all(np.isfinite(x).all() for x in operands) or results[0].dtype == bool:
        return
    first, second = list(operands), list(operands)
    for i in linear:
        first[i] = RNG.integers(-40, 10, operands[i].shape).astype(operands[i].dtype)
        second[i] = np.asarray(operands[i] - first[i])
    a, b = (
        evaluate([node], dict(zip(node.inputs, part, strict=True)))[node.outputs[0]]
        for part in (first, second)
    )
    if len(set(node.inputs)) == len(node.inputs):
        assert_equal(a + b, results[0], f"{node.op} on partial sums")


def declared_ops(base=Op):
    for op in base.__subclasses__():
        if op.__module__.startswith("fuser_dist.ops.") and {"rule", "numpy"} & vars(op).keys():
            yield op
        yield from declared_ops(op)


def test_every_rule_holds():
    rng, samples = random.Random(0), list(chosen_samples())
    for sample in samples:
        check_rule(rng, *sample)
        check_linearity(*sample)
    # These exist only while tracing or in one rank's own program, and so are never cut.
    uncut = {Table, RunTotals, LastPositions, ScoresGradient, OneExpert, MaskedBy}
    wanted = set(declared_ops()) - uncut
    assert not [op for op in wanted if not any(isinstance(node.op, op) for node, *_ in samples)]
