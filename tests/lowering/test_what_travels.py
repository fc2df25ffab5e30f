"""The table "What travels" of docs/ops.md, and what follows for programs on more ranks."""

import random
import re

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import ArraySpec, ops
from tests.support import ROOT, mesh_of

RANKS, LENGTH, WIDTH = 8, 4096, 2048
ROW, SHARD = WIDTH * 4, LENGTH * WIDTH * 4 // RANKS
GATHER, SUM = (RANKS - 1) / RANKS, 2 * (RANKS - 1) / RANKS  # what a rank sends of the whole
X = ArraySpec((LENGTH, WIDTH), np.float32, mesh_of(RANKS), ("x", None))


def cut(x):
    return ops.reshard(x, ("x", *[None] * (x.ndim - 1)))


def few():
    return ops.arange(3) * 1000


def heads(x, spec, **options):
    x = ops.reshape(x, (8, 8, 64, WIDTH)) if spec == "batch" else ops.reshape(x, (1, 1, *x.shape))
    return ops.attention(x, x, x, **options)


# For each op of the table: a function of X, which works along its cut axis, and the bytes sent.
SENDS = {
    "exp": (ops.exp, 0),
    "permute_dims": (lambda x: x.T, 0),
    "dropout": (lambda x: ops.dropout(x, 0.5, 1), 0),
    "reshape": (lambda x: x.T.reshape(-1).reshape(WIDTH, 16, -1), 0),
    "reshape across the cuts": (lambda x: x.reshape(2, -1, WIDTH), 7 * SHARD),
    "getitem": (lambda x: cut(x[2:]), 2 * ROW),
    "getitem of a row": (lambda x: x[9], SUM * ROW),
    "dynamic_slice": (lambda x: cut(ops.dynamic_slice(x, (2, 0), (LENGTH - 2, WIDTH))), 2 * ROW),
    "dynamic_slice, traced": (
        lambda x: ops.dynamic_slice(x, (few()[1], 0), (3, WIDTH)),
        3 * SUM * ROW,
    ),
    "dynamic_update_slice": (lambda x: ops.dynamic_update_slice(x, -x[1:], (0, 0)), ROW),
    "concat": (lambda x: ops.concat([x, x]), 0),
    "pad": (lambda x: cut(ops.pad(x, ((0, 8), (0, 0)))), 7 * ROW),
    "roll": (lambda x: cut(ops.roll(x, 3, 0)), 3 * ROW),
    "flip": (lambda x: cut(ops.flip(x, 0)), SHARD),
    "cumulative_sum": (lambda x: cut(ops.cumulative_sum(x, 0)), 2 * GATHER * ROW),
    "cumulative_prod": (lambda x: cut(ops.cumulative_prod(x, 0)), 2 * GATHER * ROW),
    "sum": (lambda x: ops.sum(x, 0), SUM * ROW),
    "matmul": (lambda x: x.T @ x, SUM * WIDTH * ROW),
    "softmax": (lambda x: ops.softmax(x, 0), 2 * SUM * ROW),
    "log_softmax": (lambda x: ops.log_softmax(x, 0), 2 * SUM * ROW),
    "logsumexp": (lambda x: ops.logsumexp(x, 0), 2 * SUM * ROW),
    "layer_norm": (lambda x: ops.layer_norm(x.T), 2 * SUM * ROW),
    "var": (lambda x: ops.var(x, 0), 2 * SUM * ROW),
    "argmax": (lambda x: ops.argmax(x, 0), SUM * WIDTH * (4 + 8)),
    "rms_norm": (lambda x: ops.rms_norm(x.T), SUM * ROW),
    "cross_entropy": (lambda x: ops.cross_entropy(x.T, ops.arange(WIDTH)), 3 * SUM * ROW),
    "topk": (lambda x: ops.topk(x, 2, 0), 7 * 2 * WIDTH * (4 + 8)),
    "take": (lambda x: ops.take(x, few(), 0), 3 * SUM * ROW),
    "take of many": (lambda x: cut(x[cut(ops.arange(1 << 20) % LENGTH)]), 7 * SHARD),
    "embedding": (lambda x: ops.embedding(few(), x), 3 * SUM * ROW),
    "scatter": (lambda x: ops.scatter(x, few()[:, None], 1.0, 0), 0),
    "scatter_add": (lambda x: ops.scatter_add(x, ops.astype(x > 0, np.int64), x, 0), 7 * SHARD),
    "sort": (lambda x: ops.sort(x, 0), 7 * SHARD),
    "sort, wanted cut": (lambda x: cut(ops.sort(x, 0)), 2 * GATHER * SHARD),
    "argsort": (lambda x: ops.argsort(x, 0), 7 * SHARD),
    "attention": (lambda x: heads(x, "batch", causal=True), 0),
    "attention of a cut sequence": (lambda x: heads(x, "sequence"), 7 * SHARD),
}


@pytest.mark.parametrize("name", SENDS)
def test_each_op_sends_what_the_table_says(name):
    f, nbytes = SENDS[name]
    plans = [fuser.jit(f).plan(X, rank=rank, backend="cpu") for rank in (1, RANKS - 1)]
    assert max(plan.sent_bytes for plan in plans) == nbytes


def test_every_op_of_the_table_is_checked():
    table = (ROOT / "docs/ops.md").read_text().partition("## What travels")[2]
    firsts = "".join(re.findall(r"^\|([^|]*)\|", table, re.MULTILINE))
    assert set(re.findall(r"`(\w+)`", firsts)) <= set(SENDS)


# Functions of `x`, whose rows grow with the ranks, and of a weight. The table says that sorts,
# attention and look-ups along the growing axis do not scale, so those work along the other.
STEPS = [
    lambda x, w: ops.tanh(x) * x,
    lambda x, w: x @ w,
    lambda x, w: ops.layer_norm(x),
    lambda x, w: ops.softmax(x, 0),
    lambda x, w: x - ops.mean(x, 0),
    lambda x, w: x * ops.max(x),
    lambda x, w: x @ (x.T @ x),
    lambda x, w: x * (x @ w[0])[:, None],
    lambda x, w: x - x[0],
    lambda x, w: x / ops.sum(x[-3:], 0),
    lambda x, w: x[1:] - x[:-1],
    lambda x, w: x[:-2] + x[1:-1] * x[2:],
    lambda x, w: x[::2] * 2,
    lambda x, w: ops.pad(x, ((2, 1), (0, 0))),
    lambda x, w: ops.concat([w[:3], x[3:]]),
    lambda x, w: ops.roll(x, 1, 0) + x,
    lambda x, w: ops.dynamic_update_slice(x, ops.exp(x[1:-1]), (1, 0)),
    lambda x, w: ops.cumulative_sum(x, 0),
    lambda x, w: ops.cumulative_sum(x, 1),
    lambda x, w: ops.sort(x, 1),
    lambda x, w: w[ops.argmax(x, 1)] + x,
    lambda x, w: ops.dropout(x, 0.1, 0),
    lambda x, w: ops.exp(x.reshape(-1)).reshape(x.shape),
]
ROWS_EACH, COLUMNS = 8192, 512


def figures(f, ranks):
    """The most memory and traffic of the first, a middle and the last rank."""
    mesh = mesh_of(ranks)
    x = ArraySpec((ROWS_EACH * ranks, COLUMNS), np.float32, mesh, ("x", None))
    w = ArraySpec((COLUMNS, COLUMNS), np.float32, mesh)
    plans = [f.plan(x, w, rank=rank, backend="cpu") for rank in {0, ranks // 2, ranks - 1}]
    return max(plan.peak_bytes for plan in plans), max(plan.sent_bytes for plan in plans)


def check_scaling(seed):
    rng = random.Random(seed)
    steps = rng.choices(STEPS, k=rng.randint(2, 5))

    def program(x, w):
        for step in steps:
            x = step(x, w)
        return cut(x)

    gradient = fuser.grad(lambda x, w: ops.sum(ops.square(program(x, w))), (0, 1))
    f = fuser.jit(rng.choice([program, gradient]))
    (memory, traffic), (more_memory, more_traffic) = figures(f, 2), figures(f, 32)
    assert more_memory <= 1.25 * memory
    # As the table says, a change of length moves the shards' edges by up to a row for each rank.
    assert more_traffic <= 2.5 * traffic + 32 * len(steps) * COLUMNS * 4


@pytest.mark.parametrize("seed", range(30))
def test_a_rank_needs_no_more_when_data_and_ranks_grow_in_step(seed):
    check_scaling(seed)
