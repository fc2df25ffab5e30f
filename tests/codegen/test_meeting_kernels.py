"""Kernels that make a collective through peer memory. On the host, the ranks really meet."""

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import ops
from fuser_dist.frontend.timing import emulate_links
from fuser_dist.ir.target import changed_rates
from fuser_dist.testing import as_rank, run_ranks
from tests.codegen.kernel_checks import normal
from tests.support import BACKEND, BF16, assert_matches, mesh_of

pytestmark = pytest.mark.skipif(BACKEND != "cpu", reason="threads cannot share a GPU's arenas")
ROWS, COLUMNS, WHOLE = ("x", None), (None, "x"), (None, None)


def meetings(ranks, f, reference, *operands, calls=2):
    """Runs `f` on changing data, and gives each rank's meetings: routine, kernel and order."""

    def run():
        with changed_rates(peer=True, forces_peer=True):
            step = fuser.jit(f)
            for call in range(calls):
                given = [
                    normal(*shape, dtype=BF16, seed=10 * call + i)
                    for i, (shape, _) in enumerate(operands)
                ]
                arrays = [
                    fuser.shard(x, mesh_of(ranks), spec)
                    for x, (_, spec) in zip(given, operands, strict=True)
                ]
                wanted = reference(*(x.astype(np.float64) for x in given))
                fuser.tree_map(assert_matches, step(*arrays), wanted)
            kernels = [own for own in step.plan(*arrays, backend="cuda").kernels if own.meeting]
        return [(k.meeting.transfer.routine, k.scheduler, k.meeting.order) for k in kernels]

    return run_ranks(ranks, run)


def gathered_product(x, w):
    return ops.reshard(x, WHOLE) @ w


@pytest.mark.parametrize(("ranks", "rows", "terms"), [(2, 600, 1096), (3, 200, 72)])
def test_rows_are_gathered_into_a_product(ranks, rows, terms):
    operands = ((rows, terms), ROWS), ((terms, 48 * ranks), COLUMNS)
    found = meetings(ranks, gathered_product, np.matmul, *operands)
    assert found == [[("allgather", "matmul", "before")]] * ranks


@pytest.mark.parametrize(
    ("ranks", "rows", "spec", "routine"),
    [
        (2, 280, ROWS, "reduce_scatter"),
        (3, 200, ROWS, "reduce_scatter"),
        (3, 140, WHOLE, "allreduce"),
    ],
)
def test_a_product_is_summed_over_the_ranks(ranks, rows, spec, routine):
    operands = ((rows, 16 * ranks), COLUMNS), ((16 * ranks, 328), ROWS)
    found = meetings(ranks, lambda x, w: ops.reshard(x @ w, spec), np.matmul, *operands)
    assert found == [[(routine, "matmul", "after")]] * ranks


def test_a_rank_without_a_product_meets_in_a_kernel_of_its_own():
    heads = fuser.Strided("x", 1, 16)
    operands = ((24, 32), (None, heads)), ((32, 40), (heads, None))
    found = meetings(3, lambda x, w: ops.reshard(x @ w, ROWS), np.matmul, *operands)
    assert [own[0][1] for own in found] == ["matmul", "matmul", "meeting"]


def test_an_unrelated_product_carries_a_gather_of_an_argument():
    def f(x, a, b):
        return ops.reshard(x, WHOLE), a @ b

    operands = ((50, 40), ROWS), ((40, 16), ROWS), ((16, 24), WHOLE)
    found = meetings(2, f, lambda x, a, b: (x, a @ b), *operands)
    assert found == [[("allgather", "matmul", "beside")]] * 2


def test_an_emulated_link_holds_the_bytes_back():
    """Of 4 MB, this rank reads 3 over a link of 10 MB/s. Only the least time is certain."""
    rates = {"link_bytes": 10e6, "link_seconds": 0.2}
    with changed_rates(peer=True, forces_peer=True, **rates), as_rank(1, 4):
        x = fuser.shard(normal(1000, 1000), mesh_of(4), ROWS)
        gather = fuser.jit(lambda x: ops.reshard(x, WHOLE))
        emulate_links()
        assert (gather(x).local == np.tile(x.local, (4, 1))).all()
        assert fuser.benchmark(lambda: gather(x), 1, 0).max_of_min_ms > 200 + 300 + 200
