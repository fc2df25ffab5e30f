"""Bad input is an error that names the argument, both values and the user's line."""

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import ArraySpec, DeviceMesh, Stored, Strided, ops
from tests.support import mesh_of

X = np.ones((4, 6), np.float32)
ONE = mesh_of(1)
WAYS_TO_GIVE_A_SPEC = {
    "shard": lambda spec: fuser.shard(X, ONE, spec),
    "from_local": lambda spec: fuser.from_local(X, ONE, spec, X.shape),
    "from_callback": lambda spec: fuser.from_callback(X.shape, X.dtype, ONE, spec, X.__getitem__),
    "ArraySpec": lambda spec: ArraySpec(X.shape, X.dtype, ONE, spec),
    "reshard": lambda spec: fuser.jit(lambda x: ops.reshard(x, spec, ONE))(X),
    "out_specs": lambda spec: fuser.jit(ops.exp, out_specs=spec)(fuser.shard(X, ONE)),
    "zeros": lambda spec: fuser.jit(lambda: ops.zeros(X.shape, mesh=ONE, spec=spec))(),
}


def raises(message, call, *args):
    with pytest.raises(fuser.FuserError, match=message) as caught:
        call(*args)
    assert __file__ in str(caught.value)


@pytest.mark.parametrize("way", WAYS_TO_GIVE_A_SPEC)
@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (("x",), r"spec \('x',\) has 1 entries.*shape \(4, 6\) has 2 axes"),
        (("tp", None), r"spec .*unknown mesh axis 'tp'.*has the axes 'x'"),
        (("x", "x"), "'x' twice"),
        ("x", "must be a tuple"),
        ((Strided("x", 3), None), "groups 3 .* extent 4"),
        ((None, Strided("x", 2, 2)), "run of 3 is not whole units of 2"),
        ((Strided("x", (1, 3), (1, 1, 1)), None), "3 entries for 2 runs"),
    ],
)
def test_a_bad_spec(way, spec, message):
    raises(message, WAYS_TO_GIVE_A_SPEC[way], spec)


def test_stored_cuts_come_last():
    raises("come last", ArraySpec, (4,), X.dtype, mesh_of(2, 2), ((Stored("y"), "x"),))


def test_a_mesh_larger_than_the_job_plans_but_does_not_run():
    size = fuser.world().size
    mesh, message = mesh_of(size + 3), f"needs {size + 3} ranks, but the job has {size}"
    f = fuser.jit(lambda x: ops.reshard(x, ("x", None), mesh))
    assert f.plan(X).outputs[0].mesh == mesh
    raises(message, f, X)
    raises(message, fuser.shard, X, mesh)


def test_operands_on_two_meshes():
    a, b = (ArraySpec((4,), X.dtype, DeviceMesh([rank])) for rank in (0, 1))
    raises(r"add: .*\[0\].*\[1\].*reshard", fuser.jit(lambda a, b: a + b).plan, a, b)


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: x + x.T, r"add: the shapes \(4, 6\) and \(6, 4\)"),
        (lambda x: x @ x, r"x1 of shape \(4, 6\).*x2 of shape \(4, 6\)"),
        (lambda x: ops.linear(x, x.T), r"x of shape \(4, 6\) and weight of shape \(6, 4\)"),
        (lambda x: ops.linear(x, x, x[0]), r"bias of shape \(6,\).*\(4, 6\)"),
        (lambda x: ops.layer_norm(x, x[:, 0]), r"weight of shape \(4,\).*\(4, 6\)"),
        (lambda x: ops.reshape(x, (5, -1)), r"\(4, 6\).*\(5, -1\)"),
        (lambda x: ops.concat([x, x.T]), r"\(4, 6\) and \(6, 4\)"),
        (lambda x: ops.broadcast_to(x, (4, 7)), r"\(4, 6\).*\(4, 7\)"),
        (lambda x: ops.sum(x, 2), "axis 2 is out of range for 2 axes"),
        (lambda x: ops.max(x[:0], 0), "empty"),
        (lambda x: ops.topk(x, 7), "k is 7.*extent 6"),
        (lambda x: x[4], "index 4 .*extent 4"),
        (lambda x: ops.embedding(x, x), "must be integers"),
        (lambda x: ops.cross_entropy(x, np.zeros(6, int)), r"labels of shape \(6,\).*\(4, 6\)"),
        (lambda x: ops.attention(x[None], x[None, :2], x[None, :2], True), "pass a mask"),
        (lambda x: ops.attention(*[x[None]] * 3, mask=np.ones(4, np.int64)), "mask is int64"),
        (lambda x: ops.dropout(x, 1.5, 0), "between 0 and 1, got 1.5"),
        (lambda x: x if ops.sum(x) > 0 else -x, "no Python value"),
        (lambda x: fuser.grad(ops.exp)(x), "one floating scalar"),
        (lambda x: fuser.grad(ops.sum, 1)(x), "argnums is 1, but there are 1"),
        (lambda x: fuser.vjp(ops.exp, x)[1](x.T), r"\(6, 4\).*\(4, 6\)"),
    ],
)
def test_operands_that_do_not_fit(f, message):
    raises(message, fuser.jit(f), X)


@pytest.mark.parametrize("index", [4, -5])
@pytest.mark.parametrize(
    "f",
    [
        lambda x, i: ops.take(x, i, 0),
        lambda x, i: ops.embedding(i, x),
        lambda x, i: ops.scatter(x, i[:, None], 1.0, 0),
        lambda x, i: ops.cross_entropy(x.T[:2], i),
    ],
)
def test_an_index_out_of_range(f, index):
    message = f"index {index} is out of range for an axis of extent 4"
    raises(message, lambda: fuser.jit(f)(X, np.array([0, index])).gather())
