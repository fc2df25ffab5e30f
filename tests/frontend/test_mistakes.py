"""A careless call gets an error with its cause and its line; an ordinary one just works."""

import copy
import pickle

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import jit, ops
from fuser_dist.testing import as_rank, run_ranks
from tests.support import BACKEND, assert_matches, mesh_of

DATA = np.arange(12, dtype=np.float32).reshape(3, 4)
MESH = mesh_of(1)


def escaped(x):
    kept = []
    jit(lambda x: kept.append(x))(x)
    return kept[0]


def donated(x):
    jit(lambda x: x + 1, donate_argnames="x")(x)
    return x


def containing_itself():
    found = []
    found.append(found)
    return found


@jit
def endless(x):
    return endless(x + 1)


MISTAKES = [
    (lambda x: jit(lambda x: x if x[0, 0] > 0 else -x)(x), "cannot decide an `if`"),
    (lambda x: jit(lambda x, n: ops.reshape(x, (n, -1)))(x, 2), "static_argnames"),
    (lambda x: escaped(x) + 1, "escaped"),
    (lambda x: jit(ops.sum)(escaped(x)), "escaped"),
    (lambda x: ops.sum(x), "inside a function given to jit"),
    (lambda x: jit(lambda x: x[7])(x), "index 7 is out of range"),
    (lambda x: jit(ops.embedding)(np.array([1 << 40]), x).gather(), f"{1 << 40} is out of range"),
    (lambda x: donated(x).gather(), "was donated at"),
    (lambda x: jit(ops.sum)(donated(x)), "the argument x was donated at"),
    (lambda x: jit(ops.sum).plan(x, backend="gpu"), "the backends are 'cpu' and 'cuda'"),
    (lambda x: jit(ops.sum, static_argnums=1), "no option 'static_argnums'"),
    (lambda x: jit(lambda x: ops.sum(x, dim=1))(x), r"'dim'.* takes \(x, axis, "),
    (lambda x: jit(lambda x: ops.exp(x, out=x))(x), "keyword argument 'out'"),
    (lambda x: jit(lambda x: ops.take(x))(x), "missing .* 'indices'"),
    (lambda x: jit(lambda x: x.split(0, 2, inner_split=False))(x), "'inner_split'"),
    (lambda x: jit(lambda x: x).plan(x, backen="cuda"), "'backen'"),
    (lambda x: fuser.shard(DATA, MESH, specs=None), "'specs'"),
    (lambda x: fuser.grad(ops.sum, argnum=0), "'argnum'"),
    (lambda x: fuser.DeviceMesh([0], name="tp"), r"'name'.* takes \(ranks, names\)"),
    (lambda x: fuser.Strided("x", group=3), "'group'"),
    (lambda x: jit(ops.sum, donate_argnames=0), "donate_argnames has 0"),
    (lambda x: jit(ops.sum, static_argnames="axes"), "static_argnames has 'axes'"),
    (lambda x: jit(ops.sum, static_argnames="axis")(x, axis=DATA), "axis is not hashable"),
    (lambda x: jit(ops.sum)({1, 2}), "the argument x is a set"),
    (lambda x: jit(ops.sum)(DATA.astype(np.complex64)), "the argument x.*complex64"),
    (lambda x: jit(ops.sum)(np.ma.masked_less(DATA, 3)), "the argument x.*masked"),
    (lambda x: jit(ops.sum)(containing_itself()), "contains itself"),
    (lambda x: endless(x), "nest too deeply"),
    (lambda x: x + 1, "no arithmetic.* outside jit"),
    (lambda x: x == 0, "no arithmetic.* outside jit"),
    (lambda x: list(x), "no arithmetic.* outside jit"),
    (lambda x: bool(x), "one element"),
    (lambda x: pickle.dumps(x), "cannot be pickled"),
    (lambda x: fuser.shard([[1, 2], [3]], MESH), "no dense array"),
    (lambda x: fuser.shard(DATA, mesh_of(2)), "needs 2 ranks, but the job has 1"),
    (lambda x: fuser.shard(DATA, MESH, ("x",)), "1 entries.* 2 axes"),
    (lambda x: fuser.shard(DATA, MESH, ("tp", None)), "unknown mesh axis 'tp'"),
    (lambda x: run_ranks(10**6, print), "at most 1024"),
    (lambda x: as_rank("0", 2), "rank must be an integer"),
]


@pytest.mark.parametrize(("mistake", "cause"), MISTAKES, ids=[cause for _, cause in MISTAKES])
def test_a_mistake_names_its_cause_and_line(mistake, cause):
    with pytest.raises(fuser.FuserError, match=cause) as caught:
        mistake(fuser.shard(DATA, MESH, ("x", None)))
    assert caught.value.line.startswith(f"{__file__}:")


def test_a_type_error_of_the_users_own_stays_theirs():
    with pytest.raises(TypeError) as caught:
        jit(lambda x: len(3))(DATA)
    assert not isinstance(caught.value, fuser.FuserError)


def test_an_argument_donated_to_a_call_with_a_bad_index_is_gone():
    f = jit(lambda x, i: x + ops.take(x, i, axis=0), donate_argnames="x")
    x = fuser.shard(DATA, MESH)
    with pytest.raises(fuser.ShapeError, match="out of range"):
        f(x, np.array([0, 1, 9])).gather()
    with pytest.raises(fuser.TraceError, match="was donated at"):
        x.gather()


def test_an_argument_donated_to_an_interrupted_call_is_gone(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    f, x = jit(lambda x: (x + 1) @ x.T @ x, donate_argnames="x"), fuser.shard(DATA, MESH)
    x = f(x)
    stepper = {"cpu": "cpu.CpuExecutable.run_kernel", "cuda": "cuda.executable.CudaExecutable._run"}
    monkeypatch.setattr(f"fuser_dist.runtime.{stepper[BACKEND]}", interrupt)
    with pytest.raises(KeyboardInterrupt):
        f(x)
    with pytest.raises(fuser.TraceError, match="was donated at"):
        x.gather()


def test_an_argument_donated_to_a_call_without_memory_survives():
    f = jit(lambda x: (x + 1, ops.ones((1 << 30, 1 << 30), dtype=np.int8)), donate_argnames="x")
    x = fuser.shard(DATA, MESH)
    with pytest.raises({"cpu": MemoryError, "cuda": fuser.BackendError}[BACKEND]):
        f(x)
    assert_matches(x, DATA)


def test_an_unknown_backend_is_named(monkeypatch):
    monkeypatch.setenv("FUSER_DIST_BACKEND", "gpu")
    with pytest.raises(fuser.BackendError, match="FUSER_DIST_BACKEND is 'gpu'"):
        fuser.shard(DATA, MESH)


@pytest.mark.parametrize("text", ["0", "-1", "nan", "10s"])
def test_a_bad_timeout_is_named(text, monkeypatch):
    monkeypatch.setenv("FUSER_DIST_TIMEOUT", text)
    with pytest.raises(fuser.BackendError, match=f"FUSER_DIST_TIMEOUT.*{text}"):
        run_ranks(2, lambda: fuser.world().barrier())


@pytest.mark.parametrize(
    "given",
    [DATA.astype(">f4"), np.broadcast_to(DATA, DATA.shape), DATA.tolist()],
    ids=["byte-swapped", "read-only", "list"],
)
def test_ordinary_input_just_works(given):
    def run():
        mesh = fuser.DeviceMesh(np.arange(2, dtype=np.int32), names=["tp"])
        f = jit(lambda x: ops.sum(ops.reshape(x, [np.int64(3), 2, -1]), axis=[-1, np.int8(0)]))
        for x in fuser.shard(given, mesh, [None, "tp"]), fuser.from_local(given, mesh, None):
            assert_matches(f(x), DATA.reshape(3, 2, 2).sum((0, 2)))

    run_ranks(np.int64(2), run)


def test_an_array_of_one_element_is_a_number():
    zero, half = jit(lambda x: (ops.min(x), ops.mean(x)))(DATA)
    assert (bool(zero), bool(half), int(half), float(half)) == (False, True, 5, 5.5)


def test_an_array_that_is_closed_over_has_operators():
    w = fuser.shard(DATA, MESH)
    assert_matches(jit(lambda x: 2 * w[0] - x)(DATA), 2 * DATA[0] - DATA)


def test_an_inlined_method_gets_its_instance_its_statics_and_traced_arrays():
    class Layer:
        scale = 3

        @jit(static_argnames="shape")
        def apply(self, x, weights, shape):
            assert all(type(w) is fuser.TensorView for w in weights.values())
            return ops.reshape(x @ weights["a"].T @ weights["b"] * self.scale, shape)

    weights = {"a": fuser.shard(DATA, MESH), "b": DATA}
    y = jit(lambda x: Layer().apply(x, weights, shape=(np.int64(12),)))(DATA)
    assert_matches(y, (DATA @ DATA.T @ DATA * 3).ravel())


def test_a_copy_outlives_the_donation_of_its_original():
    x = fuser.from_local(DATA.copy().T, MESH, ("x", None))
    kept = copy.deepcopy({"x": x})["x"]
    donated(x)
    assert kept.spec == ("x", None)
    assert_matches(kept, DATA.T)
