import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import ops
from tests.codegen.kernel_checks import body, check, normal, planned, schedulers
from tests.support import BF16, assert_close, mesh_of


@pytest.mark.parametrize(
    ("dtype", "width"),
    [(np.float64, 2), (np.float32, 4), (BF16, 8), (np.float16, 8), (np.int8, 16)],
)
@pytest.mark.parametrize("size", [1024, 4099])
def test_sixteen_byte_vectors_with_a_tail(dtype, width, size):
    x = (normal(size) * 5).astype(dtype)
    (kernel,) = check(lambda x: x + x, lambda x: x + x, x)
    assert kernel.vector_width == width


@pytest.mark.parametrize(("skipped", "width"), [(0, 8), (1, 1), (2, 2), (4, 4), (8, 8)])
def test_width_follows_alignment(skipped, width):
    x = normal(1040, dtype=np.float16)[skipped:][:1024]
    assert check(lambda x: x + 1, lambda x: x + 1, x)[0].vector_width == width


@pytest.mark.parametrize("columns", [1, 4, 6, 7, 24])
def test_broadcasts(columns):
    def f(x, column, row):
        return x * column + row

    arrays = normal(3, 11, columns), normal(columns), normal(11, 1)
    (kernel,) = check(f, f, *(array.astype(BF16) for array in arrays))
    assert (kernel.scheduler, kernel.vector_width) == ("pointwise", 8)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, ::2],
        lambda x: x[::-1, ::-1],
        lambda x: x[:, 4:20],
        lambda x: np.broadcast_to(x[0], x.shape),
    ],
)
def test_strided_inputs(view):
    check(lambda x: x * 2, lambda x: x * 2, view(normal(9, 40)))


@pytest.mark.parametrize("half", [16, 5])
def test_concatenation_reads_each_part_only_where_it_lies(half):
    def rotate(xp):
        return lambda x, y: xp.concat([-x[:, half:], y, x[:, :half]], axis=1) + 1

    (kernel,) = check(rotate(ops), rotate(np), normal(7, 2 * half), normal(7, half))
    assert half == 5 or kernel.vector_width == 4


def test_rows_of_a_table_are_vectors():
    ids, table = np.array([[3, 0, 9], [9, 9, 1]]), normal(10, 32, dtype=BF16)
    (kernel,) = check(ops.embedding, lambda ids, table: table[ids], ids, table)
    assert kernel.vector_width == 8


@pytest.mark.parametrize("bad", [10, -1, 2**40])
def test_a_bad_index_is_reported_and_never_followed(bad):
    with pytest.raises(fuser.FuserError, match=f"index {bad} is out of range.*test_pointwise"):
        fuser.jit(lambda *a: ops.embedding(*a))(np.array([1, bad]), normal(10, 32)).gather()


@pytest.mark.parametrize("shape", [(6, 64), (5, 13), (3, 2, 12)])
@pytest.mark.parametrize("dtype", [np.float32, BF16])
def test_dropout_draws_philox_by_position(shape, dtype):
    from fuser_dist.ops.random import numpy_bits

    x = normal(*shape, dtype=dtype)
    keep = numpy_bits(16, 2**40 + 5, 0, np.arange(x.size).reshape(shape)) >= 2**14
    check(lambda x: ops.dropout(x, 0.25, 2**40 + 5), lambda x: x * keep / 0.75, x)


def test_several_items_a_thread_on_large_tensors():
    (kernel,) = check(ops.exp, np.exp, normal(2_200_003))
    assert "i < 2;" in body(kernel)


def test_a_donated_argument_is_overwritten_in_step():
    mesh, a, b = mesh_of(1), normal(1001), normal(1001, seed=1)
    swap = fuser.jit(lambda a, b: (a + b, b - a), donate_argnames=("a", "b"))
    results = swap(fuser.shard(a, mesh), fuser.shard(b, mesh))
    fuser.tree_map(lambda x, y: assert_close(x.gather(), y), results, (a + b, b - a))


@pytest.mark.parametrize(("size", "index"), [(2**31 - 2**25, "int"), (2**31 + 1024, "int64")])
def test_indices_are_wide_only_where_needed(size, index):
    (kernel,) = planned(lambda x: x + x, (size,), dtype=np.int8)
    assert f"typedef {index} index_t" in kernel.source


def test_source_depends_on_no_batch_size_scalar_or_rank():
    def sources(batch, scale, rank):
        def f(x, w):
            return ops.layer_norm(ops.dropout(x, 0.1, 3) * scale, w), ops.gelu(x) + w

        mesh = mesh_of(2)
        specs = (
            fuser.ArraySpec((batch, 1024, 768), BF16, mesh, ("x", None, None)),
            fuser.ArraySpec((768,), BF16, mesh),
        )
        return [k.source for k in fuser.jit(f).plan(*specs, rank=rank, backend="cuda").kernels]

    assert sources(16, 2.0, 0) == sources(22, 3.5, 1)


@pytest.mark.parametrize(
    ("shape", "order", "scheduler"),
    [
        ((8, 24), (0, 1), "pointwise"),
        ((16, 24), (0, 1), "pointwise"),
        ((24, 8), (1, 0), "transpose"),
    ],
    ids=["ik", "jk", "ki"],
)
def test_transpose_needs_axes_in_another_order(shape, order, scheduler):
    def f(xp):
        def scaled(x, y):
            y = xp.permute_dims(y, order)
            return x * (y[:, None, :] if y.shape[0] == 8 else y)

        return scaled

    assert schedulers(check(f(ops), f(np), normal(8, 16, 24), normal(*shape))) == [scheduler]


def test_broadcast_axes_ask_for_no_transpose():
    assert schedulers(planned(lambda x, y: x * y, (1, 64, 96), (64, 1))) == ["pointwise"]


@pytest.mark.parametrize("shape", [(128, 192), (67, 131), (3, 700), (700, 2), (2, 72, 40)])
@pytest.mark.parametrize("dtype", [np.float32, BF16])
def test_transpose_with_pointwise_ops_on_both_sides(shape, dtype):
    def f(xp):
        return lambda x, y: xp.exp(x).mT + y

    x = normal(*shape, dtype=dtype)
    assert schedulers(check(f(ops), f(np), x, x.mT.copy())) == ["transpose"]


def test_transpose_of_outputs_and_of_column_major_inputs():
    def f(x, y):
        return x + y, (x * y).T, y.T.reshape(-1)

    kernels = check(f, f, normal(72, 136), np.asfortranarray(normal(72, 136, seed=1)))
    assert "transpose" in schedulers(kernels)


@pytest.mark.parametrize("dtype", [BF16, np.float32, np.int8])
@pytest.mark.parametrize(
    ("shape", "window"),
    [((3, 40, 16), (3, 1, 16)), ((3, 40, 16), (2, 5, 16)), ((3, 40, 7), (3, 2, 7)), ((99,), (4,))],
)
def test_a_donated_cache_is_touched_only_in_its_window(shape, window, dtype):
    def starts(at):
        return [at if n < m else 0 for n, m in zip(window, shape, strict=True)]

    update = fuser.jit(
        lambda cache, new, at: ops.dynamic_update_slice(cache, new + new, starts(at)),
        donate_argnames="cache",
    )
    wanted, new = ((normal(*own) * 9).astype(dtype) for own in (shape, window))
    cache = fuser.shard(wanted, mesh_of(1))
    wanted[tuple(slice(s, s + n) for s, n in zip(starts(1), window, strict=True))] = new + new
    kernel = update.plan(cache, new, 1, backend="cuda").kernels[-1]
    np.testing.assert_array_equal(update(cache, new, 1).gather(), wanted)
    if shape[-1] == 16:  # the cache's only pointer is the one that is stored through
        pointers = [a for a in kernel.launch.arguments if hasattr(a, "place")]
        assert [kernel.places[a.place] for a in pointers].count(kernel.writes[0]) == 1


def test_padding_odd_rows_of_half_precision_keeps_several_loads_in_flight():
    widths = [(0, 0), (0, 3)]
    x = normal(541, 1001).astype(BF16)
    (kernel,) = check(lambda x: ops.pad(x, widths), lambda x: np.pad(x, widths), x)
    assert kernel.vector_width == 1 and "arrived(" in body(kernel)


@pytest.mark.parametrize(
    "f",
    [
        lambda xp, x, y: xp.diff(x * xp.tanh(y), axis=0),
        lambda xp, x, y: xp.roll(xp.roll(x * y, 1, 0), 1, 0),
    ],
)
def test_a_cheap_value_that_one_op_reads_shifted_is_not_stored(f):
    arrays = normal(8, 40), normal(8, 40, seed=1)
    assert len(check(lambda *x: f(ops, *x), lambda *x: f(np, *x), *arrays)) == 1


@pytest.mark.parametrize(
    "f",
    [
        lambda xp, x, ids: xp.diff(x, axis=0),
        lambda xp, x, ids: xp.roll(x, 1, 1),
        lambda xp, x, ids: xp.take(x, ids, 1),
    ],
)
def test_half_precision_is_stored_in_vectors_though_it_is_read_lane_by_lane(f):
    arrays = normal(300, 1001, dtype=BF16), np.arange(1001) ** 2 % 1001
    (kernel,) = check(lambda *x: f(ops, *x), lambda *x: f(np, *x), *arrays)
    assert kernel.vector_width == 8
