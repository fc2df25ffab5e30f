"""The collectives of well-known layouts are those that one would write by hand."""

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import DeviceMesh, Stored, Strided, ops
from tests.support import BF16, mesh_of

LINE, GRID = mesh_of(4), mesh_of(2, 4)
TOKENS, HIDDEN, WIDE, VOCABULARY = 64, 32, 128, 1000
X, Y = ("x",), ("y",)


def array(shape, spec=None, mesh=LINE, dtype=np.float32):
    return fuser.ArraySpec(shape, dtype, mesh, spec)


def listed(plan):
    return [(c.kind, c.mesh_axes, c.nbytes) for c in plan.collectives]


def forward(f, *args):
    return listed(fuser.jit(f, overlap=False).plan(*args, backend="cpu"))


def both_ways(f, *args):
    return tuple(map(listed, fuser.vjp_plans(fuser.jit(f, overlap=False), *args, backend="cpu")))


ACTIVATION, WEIGHT = TOKENS * HIDDEN * 4, WIDE * HIDDEN * 4
UP, DOWN = array((WIDE, HIDDEN), ("x", None)), array((HIDDEN, WIDE), (None, "x"))


def mlp(x, up, down):
    return ops.reshard(ops.linear(ops.gelu(ops.linear(x, up)), down), x.spec)


def test_column_linear_sums_only_the_gradient_of_its_input():
    operands = array((TOKENS, HIDDEN)), UP, array((WIDE,), X)
    assert both_ways(ops.linear, *operands) == ([], [("allreduce", X, ACTIVATION)])


def test_row_linear_sums_only_its_result():
    operands = array((TOKENS, WIDE), (None, "x")), DOWN, array((HIDDEN,))
    assert both_ways(ops.linear, *operands) == ([("allreduce", X, ACTIVATION)], [])


def test_sequence_parallelism():
    pair = [("allgather", X, ACTIVATION), ("reduce_scatter", X, ACTIVATION)]
    assert both_ways(mlp, array((TOKENS, HIDDEN), ("x", None)), UP, DOWN) == (pair, pair)


def test_data_parallelism_sums_each_weight_gradient():
    operands = array((TOKENS, HIDDEN), ("x", None)), array(UP.shape), array(DOWN.shape)
    assert both_ways(mlp, *operands) == ([], [("allreduce", X, WEIGHT)] * 2)


@pytest.mark.parametrize("spec", [(Stored("x"), None), (None, Stored("x"))], ids=str)
def test_stored_weights_are_gathered_for_each_use(spec):
    operands = array((TOKENS, HIDDEN), ("x", None)), array(UP.shape, spec), array(DOWN.shape, spec)
    gather, scatter = ("allgather", X, WEIGHT), ("reduce_scatter", X, WEIGHT)
    assert both_ways(mlp, *operands) == ([gather] * 2, [gather, scatter] * 2)


@pytest.mark.parametrize("narrow_sums", [False, True])
def test_stored_weights_travel_after_a_narrowing_cast(narrow_sums):
    @fuser.jit(narrow_sums=narrow_sums)
    def f(x, *weights):
        return mlp(x, *(ops.astype(weight, BF16) for weight in weights))

    x, spec = array((TOKENS, HIDDEN), ("x", None), dtype=BF16), (Stored("x"), None)
    gather, scatter = ("allgather", X, WEIGHT // 2), ("reduce_scatter", X, WEIGHT >> narrow_sums)
    wanted = ([gather] * 2, [gather, scatter] * 2)
    assert both_ways(f, x, array(UP.shape, spec), array(DOWN.shape, spec)) == wanted


def test_stored_weights_beside_tensor_parallelism():
    x = array((TOKENS, HIDDEN), ("y", None), GRID)
    up = array(UP.shape, (("x", Stored("y")), None), GRID)
    down = array(DOWN.shape, (Stored("y"), "x"), GRID)
    gather, scatter = ("allgather", Y, WEIGHT // 4), ("reduce_scatter", Y, WEIGHT // 4)
    summed = ("allreduce", X, ACTIVATION // 2)
    there, back = both_ways(mlp, x, up, down)
    assert there == [gather, gather, summed]
    assert sorted(back) == sorted([gather, scatter] * 2 + [summed])


def test_an_optimizer_updates_stored_weights_where_they_lie():
    def adam(w, m, v, g):
        m, v = 0.9 * m + 0.1 * g, 0.99 * v + 0.01 * g * g
        return w - 0.1 * m / (ops.sqrt(v) + 1e-8), m, v

    assert forward(adam, *[array(UP.shape, (Stored("x"), None))] * 4) == []


def test_vocabulary_parallel_cross_entropy():
    logits, labels = array((TOKENS, VOCABULARY), (None, "x")), array((TOKENS,), dtype=np.int64)
    per_token = ("allreduce", X, TOKENS * 4)  # the maximum, the total and the label's logit
    assert both_ways(ops.cross_entropy, logits, labels) == ([per_token] * 3, [])


def test_vocabulary_parallel_embedding():
    ids, table = array((TOKENS,), dtype=np.int64), array((VOCABULARY, HIDDEN), ("x", None))
    assert both_ways(ops.embedding, ids, table) == ([("allreduce", X, ACTIVATION)], [])


def test_sequence_to_heads_and_back_is_all_to_all():
    def f(*qkv):
        heads = ops.attention(*(ops.reshard(x, ("x", None, None)) for x in qkv), causal=True)
        return ops.reshard(heads, qkv[0].spec)

    four = [("alltoall", X, 8 * TOKENS * 16 * 4 // 4)] * 4
    assert both_ways(f, *[array((8, TOKENS, 16), (None, "x", None))] * 3) == (four, four)


def test_hand_over_between_two_meshes():
    first, second = DeviceMesh([0, 1]), DeviceMesh([2, 3])

    def f(x, up, down):
        return ops.linear(ops.reshard(ops.linear(x, up), x.spec, second), down)

    x = array((TOKENS, HIDDEN), ("x", None), first)
    there, back = both_ways(f, x, array(UP.shape, None, first), array(DOWN.shape, None, second))
    sent, summed = ("sendrecv", X, TOKENS * WIDE * 4 // 2), ("allreduce", X, WEIGHT)
    assert there == [sent]
    assert sorted(back) == [summed, summed, sent]


@pytest.mark.parametrize(
    ("source", "target", "kind"),
    [
        ((DeviceMesh([0]), None), (LINE, None), "broadcast"),
        ((DeviceMesh([0]), None), (LINE, X), "scatter"),
        ((LINE, X), (DeviceMesh([2]), None), "gather"),
        ((DeviceMesh([1]), None), (DeviceMesh([2]), None), "sendrecv"),
    ],
)
def test_rooted_collectives(source, target, kind):
    x = array((TOKENS,), *source[::-1])
    assert [c[0] for c in forward(lambda x: ops.reshard(x, *target[::-1]), x)] == [kind]


@pytest.mark.parametrize(
    ("source", "f", "target"),
    [
        ((("y", "x"), None), ops.positive, (("x", "y"), None)),
        ((Strided("x", 2), None), ops.positive, ("x", None)),
        (("x", None), lambda x: x[:-4], ("x", None)),
    ],
)
def test_cuts_change_on_one_axis_without_gathering_it(source, f, target):
    got = forward(lambda x: ops.reshard(f(x), target), array((TOKENS, HIDDEN), source, GRID))
    assert [kind for kind, *_ in got] == ["sendrecv"] and got[0][2] <= ACTIVATION // 4


def test_a_sum_wanted_on_one_rank_is_a_reduce():
    x = array((TOKENS, HIDDEN), ("x", None))
    got = forward(lambda x: ops.reshard(ops.sum(x, 0), None, DeviceMesh([2])), x)
    assert got == [("reduce", X, HIDDEN * 4)]


@pytest.mark.parametrize(
    ("f", "bytes_per_row"),
    [
        (ops.softmax, [4, 4]),
        (ops.log_softmax, [4, 4]),
        (ops.layer_norm, [4, 4]),
        (ops.rms_norm, [4]),
        (lambda x: ops.var(x, -1), [4, 4]),
        (lambda x: ops.argmax(x, -1), [4, 8]),
        (lambda x: ops.topk(x, 3), [4 * 3 * 4, 4 * 3 * 8]),
    ],
)
def test_statistics_travel_and_the_tensor_does_not(f, bytes_per_row):
    there, back = both_ways(f, array((TOKENS, VOCABULARY + 1), (None, "x")))
    assert [nbytes for *_, nbytes in there] == [TOKENS * n for n in bytes_per_row]
    assert all(nbytes == TOKENS * 4 for *_, nbytes in back) and len(back) <= 2


@pytest.mark.parametrize(
    ("shape", "spec", "new"),
    [
        ((2, 7, 4), (None, "x", None), (14, 4)),
        ((7, 5, 3), ("x", None, None), (105,)),
        ((3, 96), (None, Strided("x", 3, 4)), (3, 3, 8, 4)),
        ((64, 6), ("x", None), (8, 48)),
    ],
)
def test_a_reshape_that_the_sharding_can_follow_moves_nothing(shape, spec, new):
    assert both_ways(lambda x: ops.exp(ops.reshape(x, new)), array(shape, spec)) == ([], [])


def test_fused_projections_split_and_join_where_they_lie():
    def f(x):
        q, k, v = x[:, :576], x[:, 576:768], x[:, 768:]
        return ops.concat([ops.exp(q), ops.exp(k)], 1), ops.exp(v)

    x = array((TOKENS, 960), (None, Strided("x", (576, 192, 192), (192, 64, 64))))
    assert both_ways(f, x) == ([], [])


def test_a_norm_of_many_tensors_takes_one_collective():
    tensors = [array((8, 8), spec, GRID) for spec in [("x", None), None, ("y", "x"), (None, "y")]]
    got = forward(lambda *xs: ops.sqrt(sum(ops.sum(x * x) for x in xs)), *tensors)
    assert got == [("allreduce", ("x", "y"), 4)]
