"""Microbatches whose function hands over between meshes."""

import itertools
from collections import defaultdict

import numpy as np
import pytest
import torch

import fuser_dist as fuser
from fuser_dist import ArraySpec, DeviceMesh, Stored, ops
from fuser_dist.plan.steps import Kernel, Start, Wait
from fuser_dist.testing import run_ranks
from tests.hazards import extent, meet
from tests.support import BACKEND, BF16, assert_matches

RNG = np.random.default_rng(0)
TABLE, LAYERS = RNG.normal(size=(11, 8)), list(RNG.normal(size=(4, 8, 8)) / 2)
TOKENS, LABELS = RNG.integers(0, 11, (2, 12, 5))


def meshes_of(ranks):
    return [DeviceMesh(own) for own in ranks]


def model(weights, tokens, labels, meshes, rows, layer=lambda f: f):
    """The embedding is also the head, and every stage adds to the loss."""
    table, layers = weights
    x, penalty = ops.embedding(ops.reshard(tokens, rows, meshes[0]), table), 0
    for w, mesh in zip(layers, meshes, strict=True):
        x = layer(lambda x, w: x + ops.tanh(ops.linear(x, w)))(
            ops.reshard(x, (*rows, None), mesh), w
        )
        penalty = penalty + ops.mean(x * x)
    logits = ops.linear(x, ops.reshard(table, None, meshes[-1]))
    loss = ops.cross_entropy(logits, ops.reshard(labels, rows, meshes[-1]))
    return loss * ops.sqrt(penalty), (penalty, ops.sum(labels))


def oracle(count):
    table, *layers = leaves = [torch.tensor(a, requires_grad=True) for a in (TABLE, *LAYERS)]
    losses, penalties = [], []
    for i in range(count):
        x, penalty = table[torch.tensor(TOKENS[i::count])], 0
        for w in layers:
            x = x + torch.tanh(x @ w.T)
            penalty = penalty + (x * x).mean()
        labels = torch.tensor(LABELS[i::count]).flatten()
        losses.append(
            torch.nn.functional.cross_entropy((x @ table.T).flatten(0, 1), labels) * penalty.sqrt()
        )
        penalties.append(penalty.item())
    (loss := sum(losses) / count).backward()
    norm = sum((t.grad**2).sum() for t in leaves).sqrt()
    return loss.item(), penalties, [(t - t.grad / norm).detach().numpy() for t in leaves]


def step_of(meshes, count, rows, layer=lambda f: f):
    def step(weights, tokens, labels):
        gradient = fuser.value_and_grad(model, 0, True, count, (1, 2))
        (loss, aux), grads = gradient(weights, tokens, labels, meshes, rows, layer)
        norm = ops.sqrt(sum(ops.sum(g * g) for g in (grads[0], *grads[1])))
        return loss, aux, fuser.tree_map(lambda w, g: w - 1 / norm * g, weights, grads)

    return fuser.jit(step, donate_argnames="weights")


# The ranks of each layer, how its weight and the rows lie, and where the batch comes from.
PIPELINES = {
    "four stages": ([[0], [1], [2], [3]], None, None, "plain"),
    "two stages": ([[0], [0], [1], [1]], None, None, "first"),
    "interleaved": ([[0], [1], [0], [1]], None, None, "all"),
    "data": ([[0, 1], [0, 1], [2, 3], [2, 3]], None, "x", "first"),
    "stored": ([[0, 1], [2, 3], [0, 1], [2, 3]], (Stored("x"), None), "x", "plain"),
    "tensor": ([[3, 1], [3, 1], [2, 0], [2, 0]], ("x", None), None, "all"),
    "unequal": ([[0], [1, 2], [1, 2], [3]], None, None, "first"),
    "overlapping": ([[0, 1], [1, 2], [3], [3]], ("x", None), "x", "plain"),
}


def arguments(name, array):
    ranks, spec, row, source = PIPELINES[name]
    meshes, size = meshes_of(ranks), 1 + max(map(max, ranks))
    weights = (
        array(TABLE, meshes[0], None),
        [array(w, m, spec) for w, m in zip(LAYERS, meshes, strict=True)],
    )
    where = {"first": (meshes[0], (row, None)), "all": (DeviceMesh(range(size)), None)}
    batch = [array(a, *where[source]) if source in where else a for a in (TOKENS, LABELS)]
    return meshes, size, (row, None), (weights, *batch)


def check_step(name, count=6, layer=lambda f: f):
    (loss, penalties, wanted), step = oracle(count), None
    for _ in range(1 if BACKEND == "cpu" else 4):  # later calls replay a graph
        meshes, _, rows, args = arguments(name, fuser.shard)
        step = step or step_of(meshes, count, rows, layer)
        got, (got_penalties, sums), (table, layers) = step(*args)
        assert_matches(got, loss)
        assert_matches(got_penalties, penalties)
        assert_matches(sums, [LABELS[i::count].sum() for i in range(count)])
        for weight, own, mesh in zip((table, *layers), wanted, (meshes[0], *meshes), strict=True):
            assert_matches(weight, own)
            assert weight.mesh == mesh


def size_of(name):
    return 1 + max(map(max, PIPELINES[name][0]))


@pytest.mark.parametrize("name", PIPELINES)
def test_training_step(name):
    run_ranks(size_of(name), lambda: check_step(name))


@pytest.mark.parametrize(
    "count, layer", [(1, lambda f: f), (2, lambda f: f), (12, fuser.checkpoint)]
)
def test_few_microbatches_and_checkpoints(count, layer):
    run_ranks(2, lambda: check_step("interleaved", count, layer))


@pytest.mark.mpi
def test_on_real_ranks():
    for name in PIPELINES:
        if size_of(name) == fuser.world().size:
            check_step(name)


def unrolled(plan):
    """Each step as it runs, with the bytes that it reads and writes."""
    first = [i << 40 for i in range(len(plan.inputs) + len(plan.memory.result_bytes) + 2)]
    for step, slots in plan.replay(first):
        own = () if isinstance(step, Wait) else (step.reads, step.writes)
        yield step, *([(0, slots[s] + a, slots[s] + b) for s, a, b in map(extent, p)] for p in own)


@pytest.mark.parametrize("name", PIPELINES)
def test_no_rank_hangs_though_every_transfer_blocks(name):
    meshes, size, rows, args = arguments(
        name, lambda a, *where: ArraySpec(a.shape, a.dtype, *where)
    )
    queues = []
    for rank in range(size):
        steps = list(unrolled(step_of(meshes, 12, rows).plan(*args, rank=rank, backend="cpu")))
        queues.append([step.transfer for step, *_ in steps if isinstance(step, Start)])
        flying = defaultdict(list)  # and nothing touches the memory of a handover in flight
        for step, *touched in steps:
            if isinstance(step, Wait):
                flying[step.start].pop(0)
                continue
            for sent, received in itertools.chain(*flying.values()):
                assert not meet(received, touched[0] + touched[1]) and not meet(sent, touched[1])
            if isinstance(step, Start) and step.is_handover:
                flying[step].append(touched)
            elif isinstance(step, Start):
                flying[step].append(([], []))
        assert not any(flying.values())
    while any(queues):  # a collective ends only when all its ranks have come to it
        heads = {rank: queue[0] for rank, queue in enumerate(queues) if queue}
        ready = [
            rank
            for rank, t in heads.items()
            if all(
                p in heads and heads[p].origin.op == t.origin.op
                for p in t.group + t.sends + t.receives
            )
        ]
        assert ready
        for rank in ready:
            queues[rank].pop(0)


def mlp(weights, x, meshes):
    for (up, down), mesh in zip(weights, meshes, strict=True):
        x = ops.reshard(x, None, mesh)
        x = x + ops.linear(ops.gelu(ops.linear(x, up)), down)
    return ops.mean(ops.astype(x, np.float32) ** 2)


def mlp_plan(ranks, count, rank=0):
    meshes = meshes_of([[own] for own in ranks])
    weights = [
        [ArraySpec(s, BF16, mesh) for s in ((16384, 4096), (4096, 16384))] for mesh in meshes
    ]
    x = ArraySpec((count, 4096, 4096), BF16, meshes[0])
    f = fuser.value_and_grad(lambda w, x: mlp(w, x, meshes), microbatches=count, batch_argnums=1)
    return fuser.jit(f).plan(weights, x, rank=rank, backend="cuda")


def test_four_stages_beat_one_forward_one_backward():
    ideal = mlp_plan([0] * 8, 1).estimated_seconds / 4 * (16 + 3)
    blocks, dealt = [0, 0, 1, 1, 2, 2, 3, 3], [0, 1, 2, 3] * 2
    first, last = (mlp_plan(blocks, 16, rank) for rank in (0, 3))
    assert ideal * 16 / 19 < first.estimated_seconds == last.estimated_seconds < 1.05 * ideal
    assert mlp_plan(dealt, 16).estimated_seconds < first.estimated_seconds
    assert "weight gradients" in last.explain()


def test_memory_and_steps_do_not_grow():
    for rank in (0, 2):
        few, many = (mlp_plan([0, 1, 2, 3], count, rank) for count in (4, 512))
        assert len(few.steps) == len(many.steps)
        assert few.memory.arena_bytes >= many.memory.arena_bytes / 1.05
        assert "turns" not in vars(many.loops[1])  # planning has not played them through


def test_a_tied_weight_crosses_once_each_way():
    meshes, _, rows, args = arguments(
        "two stages", lambda a, *own: ArraySpec(a.shape, a.dtype, *own)
    )
    plan = step_of(meshes, 6, rows).plan(*args, rank=1, backend="cpu")
    moved = [s for s, *_ in unrolled(plan) if not isinstance(s, Kernel | Wait)]
    assert sum(p.layout.shape == TABLE.shape for s in moved for p in s.places) == 2
