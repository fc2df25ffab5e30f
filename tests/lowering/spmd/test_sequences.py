"""Attention over a cut sequence: the ranks' shares, what travels, and how the results lie."""

import math

import pytest

import fuser_dist as fuser
from fuser_dist import ArraySpec, ops
from fuser_dist.lowering.spmd.shares import Side, Travel
from fuser_dist.mesh.spec import parse_spec
from tests.support import BF16, mesh_of

CUT, TOKENS = (None, None, "x", None), 2**17


def arrays(ranks, heads=(32, 8, 8), tokens=(TOKENS,) * 3, specs=(CUT,) * 3):
    sides = zip(heads, tokens, specs, strict=True)
    return [ArraySpec((1, n, s, 128), BF16, mesh_of(ranks), spec) for n, s, spec in sides]


def causal(q, k, v):
    return ops.reshard(ops.attention(q, k, v, causal=True), CUT)


def scores_of(plan):
    """How many each call of a `cpu` plan would compute, with no mask."""
    calls = [kernel.reads for kernel in plan.kernels if kernel.scheduler == "attention"]
    return sum(math.prod(q.layout.shape[:3]) * k.layout.shape[2] for q, k, *_ in calls)


@pytest.mark.parametrize(("ranks", "heads"), [(8, (32, 8, 8)), (32, (32, 8, 8)), (8, (9, 3, 3))])
def test_each_rank_does_its_share_and_sends_little(ranks, heads):
    like = arrays(ranks, heads)
    for plan in fuser.vjp_plans(fuser.jit(causal), *like, rank=ranks - 1, backend="cpu"):
        assert scores_of(plan) == heads[0] * TOKENS**2 // ranks
        keys = 2 * heads[1] * TOKENS * 128 * 2
        assert plan.sent_bytes < 2 * keys + 5 * heads[0] * TOKENS * 128 * 2 / ranks


def test_all_but_the_first_keys_travel_behind_the_compute():
    plan = fuser.jit(causal).plan(*arrays(32), rank=31, backend="cpu")
    waits = sum(end - start for step, start, end in plan.timeline if type(step).__name__ == "Wait")
    links = sum(end - start for step, start, end in plan.timeline if type(step).__name__ == "Start")
    assert waits < links / 3


def test_stripes_are_even_under_a_causal_mask(on_the_host):
    source = parse_spec(mesh_of(4), CUT, (1, 1, 2**14, 1))
    side = Side(source, source, Travel.DEAL, 4, stripes=4, chunks=2)

    def seen(rank):
        at = ops.reshape(ops.arange(2**14), source.shape)
        return sum(ops.sum(side.pick_rows(at, 2, chunk, rank) + 1) for chunk in range(2))

    totals = [own.item() for own in fuser.jit(lambda: [seen(rank) for rank in range(4)])()]
    assert sum(totals) == 2**13 * (2**14 + 1) and max(totals) < 1.03 * sum(totals) / 4


def test_a_few_queries_go_to_the_keys():
    def decode(q, k, v, used):
        return ops.attention(q, k, v, mask=ops.arange(TOKENS) < used)

    like = arrays(8, tokens=(1, TOKENS, TOKENS), specs=((None, "x", None, None), CUT, CUT))
    plan = fuser.jit(decode).plan(*like, 5, rank=7, backend="cpu")
    assert scores_of(plan) == 32 * TOKENS // 8 and plan.sent_bytes < 2**16


@pytest.mark.parametrize("spec", [("x", None), (None, "x"), None])
def test_a_stored_mask_never_travels(spec):
    def attend(q, k, v, mask):
        return ops.reshard(ops.attention(q, k, v, mask=mask), CUT)

    mask = ArraySpec((TOKENS, TOKENS), bool, mesh_of(8), spec)
    for plan in fuser.vjp_plans(fuser.jit(attend), *arrays(8, (2, 1, 1)), mask, backend="cpu"):
        assert all(own.dtype != bool for own in plan.collectives)
        assert scores_of(plan) == 2 * TOKENS**2 // 8


@pytest.mark.parametrize(
    ("options", "specs", "is_cut"),
    [
        ({}, (CUT,) * 3, True),
        ({"causal": True}, (CUT,) * 3, False),
        ({"causal": True}, (CUT, None, None), False),
        ({"mask": True}, (CUT,) * 3, False),
        ({"mask": True, "causal": True}, (CUT, None, None), True),
    ],
)
def test_results_lie_as_they_always_did(options, specs, is_cut):
    plan = fuser.jit(lambda *qkv: ops.attention(*qkv, **options)).plan(
        *arrays(4, specs=specs), backend="cpu"
    )
    assert plan.outputs[0].spec == (CUT if is_cut else (None,) * 4)
    assert scores_of(plan) == 32 * TOKENS**2 // 4
