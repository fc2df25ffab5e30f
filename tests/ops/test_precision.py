"""`precision="fp8"` and `"tf32"`, against the recipe written out in float64 on unsharded data."""

import random
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import Stored, Strided, models, ops
from fuser_dist.ir.target import Target
from fuser_dist.testing import run_ranks
from tests.emulation import emulate
from tests.placing import random_mesh, random_spec
from tests.support import BACKEND, BF16, assert_close, assert_matches, kinds, mesh_of

E4M3 = ml_dtypes.float8_e4m3fn
# Rounding to e4m3 moves a product by 4%. Tensor cores sum a run with fewer bits than float32 has.
CLOSE = 1e-3


def uneven(*shape, seed=0):
    """Magnitudes differ from block to block, so that a scale from the wrong one shows."""
    rng = np.random.default_rng([seed, *shape])
    x = rng.normal(size=shape)
    for axis in range(len(shape))[-2:]:
        sizes = rng.uniform(0.2, 5, -(-shape[axis] // 50)).repeat(50)[: shape[axis]]
        x *= sizes.reshape(-1, *[1] * (len(shape) - 1 - axis))
    return x.astype(np.float32)


def rounded(x, rows=1):
    """With a scale for each block of `rows` x 128."""
    x, result = x.astype(np.float32), np.zeros(x.shape)
    for i in range(0, x.shape[-2], rows):
        for j in range(0, x.shape[-1], 128):
            at = np.s_[..., i : i + rows, j : j + 128]
            scale = np.abs(x[at]).max((-2, -1), keepdims=True) * np.float32(1 / 448)
            scale[scale == 0] = 1
            result[at] = (x[at] * (1 / scale)).astype(E4M3).astype(np.float64) * scale
    return result


def t(x):
    return x.swapaxes(-1, -2)


def linear_oracle(x, w, g):
    """The result and both gradients, for matrices or equal batches of them."""
    weight = rounded(w, 128)
    return rounded(x) @ t(weight), rounded(g) @ weight, rounded(t(g)) @ t(rounded(t(x)))


def with_gradients(f):
    def both(x, w, g):
        y, pullback = fuser.vjp(f, x, w)
        return y, *pullback(g)

    return fuser.jit(both)


def linear(x, w):
    return ops.linear(x, w, precision="fp8")


@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(256, 128, 384), (1, 1, 1), (3, 130, 127), (200, 264, 136), (0, 5, 7), (4, 5, 0)],
)
def test_any_extent(m, n, k):
    arrays = uneven(m, k), uneven(n, k, seed=1), uneven(m, n, seed=2)
    for got, wanted in zip(with_gradients(linear)(*arrays), linear_oracle(*arrays), strict=True):
        assert_matches(got, wanted, CLOSE)


SPECS = [
    (("x", None), (None, None)),
    ((None, None), ("x", None)),
    ((None, "x"), (None, "x")),
    (("y", None), ("x", Stored("y"))),
    (("y", "x"), (Stored("y"), "x")),
    ((("x", "y"), None), (Strided("x", 2), None)),
    ((None, Strided("y", 2)), (None, Strided("y", 2))),
]


@pytest.mark.parametrize("extents", [(512, 512, 512), (300, 140, 260), (2, 2, 2)])
@pytest.mark.parametrize("specs", SPECS, ids=str)
def test_any_sharding(specs, extents):
    m, n, k = extents
    arrays = uneven(m, k), uneven(n, k, seed=1), uneven(m, n, seed=2)
    wanted = linear_oracle(*arrays)

    def rank():
        mesh = mesh_of(2, 2)
        given = [fuser.shard(x, mesh, s) for x, s in zip(arrays, (*specs, None), strict=True)]
        for got, right in zip(with_gradients(linear)(*given), wanted, strict=True):
            assert_matches(got, right, CLOSE)

    run_ranks(4, rank)


def planned(f, specs, m=1024, n=1024, k=512, ranks=4):
    shapes = (m, k), (n, k), (m, n)
    arrays = [
        fuser.ArraySpec(shape, BF16, mesh_of(ranks), spec)
        for shape, spec in zip(shapes, specs, strict=True)
    ]
    return with_gradients(f).plan(*arrays, backend="cuda")


def moved(plan):
    return sum(collective.nbytes for collective in plan.collectives)


ROWS, COLUMNS = ("x", None), (None, "x")


@pytest.mark.parametrize(
    "specs", [(ROWS, None, ROWS), (None, ROWS, COLUMNS), (COLUMNS, COLUMNS, None)]
)
def test_aligned_shards_exchange_nothing_more(specs):
    ours, plain = planned(linear, specs), planned(ops.linear, specs)
    assert (kinds(ours), moved(ours)) == (kinds(plain), moved(plain))


def test_shards_that_share_blocks_exchange_only_maxima():
    ours, plain = (planned(f, (COLUMNS, COLUMNS, None), k=600) for f in (linear, ops.linear))
    assert moved(plain) < moved(ours) < 1.02 * moved(plain)


@pytest.mark.parametrize("spec", [(Stored("x"), None), (None, Stored("x"))])
def test_a_stored_weight_is_gathered_in_8_bits(spec):
    gathers = [c for c in planned(linear, (ROWS, spec, ROWS)).collectives if c.kind == "allgather"]
    sizes = sorted((c.nbytes, c.dtype) for c in gathers)
    assert sizes == [(8 * 4 * 4, np.float32)] * 2 + [(1024 * 512, E4M3)] * 2


@pytest.mark.parametrize(
    ("left", "right"),
    [((2, 70, 130), (130, 20)), ((2, 9, 130), (2, 130, 140)), ((9, 130), (2, 130, 20))],
)
def test_matmul_takes_its_second_operand_as_the_weight(left, right):
    a, b = uneven(*left), uneven(*right)
    g = uneven(*(a @ b).shape)
    got = with_gradients(lambda a, b: ops.matmul(a, b, precision="fp8"))(a, b, g)
    if b.ndim == 2:
        y, da, db = linear_oracle(a.reshape(-1, 130), b.T, g.reshape(-1, 20))
    else:
        y, da, db = linear_oracle(np.broadcast_to(a, (2, *left[-2:])), t(b), g)
    wanted = y.reshape(g.shape), da.reshape(-1, *left).sum(0), t(db)
    for own, right in zip(got, wanted, strict=True):
        assert_matches(own, right, CLOSE)


@pytest.mark.parametrize("dtype", [np.float16, BF16, np.float64])
def test_the_result_keeps_its_dtype(dtype):
    x, w, bias = (uneven(*shape).astype(dtype) for shape in [(5, 130), (9, 130), (9,)])
    x[1] = 0
    got = fuser.jit(lambda *given: ops.linear(*given, precision="fp8"))(x, w, bias)
    assert got.dtype == dtype
    assert_matches(got, rounded(x) @ rounded(w, 128).T + bias, 5e-3 if dtype == BF16 else CLOSE)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_value_that_is_not_finite_spoils_just_its_row(bad):
    x = uneven(4, 256)
    x[2, 200] = bad
    finite = np.isfinite(fuser.jit(linear)(x, uneven(8, 256)).gather())
    assert finite[[0, 1, 3]].all() and not finite[2].any()


@pytest.mark.parametrize("spec", [None, ("x", None, None), (None, Stored("x"), None)])
def test_grouped_products(spec):
    x, w, g, ends = uneven(40, 260), uneven(3, 260, 140), uneven(40, 140), np.array([15, 15, 36])
    wanted = [np.zeros(own.shape) for own in (g, x, w)]
    for e, rows in enumerate(map(slice, [0, *ends], ends)):
        wanted[0][rows], wanted[1][rows], _ = linear_oracle(x[rows], w[e].T, g[rows])
        wanted[2][e] = x[rows].T.astype(np.float64) @ g[rows]

    def rank():
        f = with_gradients(lambda x, w: ops.grouped_mm(x, w, ends, precision="fp8"))
        for got, right in zip(f(x, fuser.shard(w, mesh_of(2), spec), g), wanted, strict=True):
            assert_matches(got, right)

    run_ranks(2, rank)


@pytest.mark.parametrize("grouped", [False, True])
def test_tf32_keeps_ten_bits_of_each_operand(grouped):
    arrays = uneven(512, 256), uneven(384, 256), uneven(512, 384)

    def product(x, w):
        if grouped:
            return ops.grouped_mm(x, w.T[None], np.array([512]), precision="tf32")
        return ops.linear(x, w, precision="tf32")

    parts = (np.frexp(own.astype(np.float64)) for own in arrays)
    x, w, g = (np.ldexp(np.rint(fraction * 2048) / 2048, power) for fraction, power in parts)
    for got, wanted in zip(
        with_gradients(product)(*arrays), (x @ w.T, g @ w, g.T @ x), strict=True
    ):
        assert_close(got.gather(), wanted, 3e-5)  # without rounding, the error would be 3e-4


def test_bad_precisions_are_named():
    x = uneven(4, 4)
    with pytest.raises(fuser.ShapeError, match="None, 'tf32' or 'fp8', got 'fp4'"):
        fuser.jit(lambda x: ops.matmul(x, x, precision="fp4"))(x)
    with pytest.raises(fuser.ShapeError, match="needs floating operands, got int32"):
        fuser.jit(linear)(x.astype(np.int32), x.astype(np.int32))


@pytest.mark.skipif(BACKEND != "cpu", reason="it emulates other GPUs")
def test_other_gpus(monkeypatch):
    x, w = uneven(8, 136), uneven(16, 136)
    emulate(monkeypatch, Target(arch=80))
    with pytest.raises(fuser.BackendError, match=r"needs a GPU with FP8.*sm_80"):
        fuser.jit(linear)(x, w)
    emulate(monkeypatch, Target(arch=89))
    assert_matches(fuser.jit(linear)(x, w), rounded(x) @ rounded(w, 128).T)


def test_a_checkpoint_and_a_second_derivative():
    arrays = x, w, g = uneven(136, 130), uneven(140, 130), uneven(136, 140)
    wanted = linear_oracle(*arrays)
    for got, right in zip(with_gradients(fuser.checkpoint(linear))(*arrays), wanted, strict=True):
        assert_matches(got, right, CLOSE)

    def along_x(g):
        return ops.sum(fuser.vjp(lambda x: linear(x, w), x)[1](g)[0] * x)

    assert_matches(fuser.jit(fuser.grad(along_x))(g), wanted[0], CLOSE)


def test_a_model_trains_alike_on_any_mesh():
    model = models.Llama(
        vocab_size=32,
        hidden_size=32,
        intermediate_size=136,
        num_hidden_layers=1,
        num_attention_heads=2,
        precision="fp8",
    )
    tokens = np.random.default_rng(0).integers(32, size=(2, 71))

    def losses(model, mesh):
        specs = model.abstract_weights(mesh, np.float32, "y")
        weights = {k: fuser.shard(uneven(*s.shape) / 30, mesh, s.spec) for k, s in specs.items()}
        state, found = models.new_state(weights), []
        batch = [fuser.shard(own, mesh, ("y", None)) for own in (tokens[:, :-1], tokens[:, 1:])]
        for _ in range(3):
            state, loss = models.train_step(model, state, *batch, 0.01)
            found.append(loss.item())
        return found

    alone, plain = (losses(replace(model, precision=p), mesh_of(1, 1)) for p in ("fp8", None))
    assert alone != plain and alone[-1] < alone[0]
    assert_close(alone, plain, 0.01)
    assert_close(run_ranks(4, lambda: losses(model, mesh_of(2, 2)))[0], alone, 1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_random_meshes_specs_and_extents(seed):
    rng = random.Random(seed)
    mesh, batch = random_mesh(rng, rng.choice([(2, 2), (3,), (4,), (1, 2)]), 4), rng.randint(1, 4)
    m, n, k = (rng.choice([1, 64, 130, 255, 256, 384]) for _ in range(3))
    arrays = x, w, g = uneven(batch, m, k), uneven(n, k, seed=1), uneven(batch, m, n, seed=2)
    specs = [random_spec(rng, mesh, own.shape, stored=0.3) for own in arrays]
    wanted = linear_oracle(x.reshape(-1, k), w, g.reshape(-1, n))

    def rank():
        given = [fuser.shard(own, mesh, spec) for own, spec in zip(arrays, specs, strict=True)]
        results, plain = with_gradients(linear)(*given), with_gradients(ops.linear)(*given)
        for got, right, twin in zip(results, wanted, plain, strict=True):
            assert_matches(got, right.reshape(got.shape), CLOSE)
            # Merging the rows forgets which of them had a cut axis of extent 1.
            assert got.local_slices == twin.local_slices or 1 in (batch, m)

    run_ranks(4, rank)
