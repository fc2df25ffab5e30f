"""What the plans do between a collective's start and its wait, and what the cost model picks."""

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import ArraySpec, Stored, models, ops
from fuser_dist.ir.target import Rates, Target
from fuser_dist.lowering.overlap import ordering
from fuser_dist.lowering.overlap.ordering import order
from fuser_dist.models.block import SIZES, abstract_inputs, block
from fuser_dist.plan.steps import Kernel, Start, Wait
from fuser_dist.plan.timeline import timeline
from fuser_dist.testing import run_ranks
from tests.emulation import emulate
from tests.hazards import hazards
from tests.support import BF16, assert_matches, kinds, mesh_of


def block_plans(size, parallel, overlap=True, shape=(8,)):
    config, mesh = SIZES[size], mesh_of(*shape)
    inputs = abstract_inputs(config, mesh, parallel, mesh.size // shape[-1], BF16)
    step = fuser.jit(block, static_argnames="config", overlap=overlap)
    return fuser.vjp_plans(step, *inputs, 0, config, rank=0, backend="cpu")


def gemms_beside(plan):
    """For each transfer, the GEMMs that run while it is in flight."""
    beside = {}
    for i, step in enumerate(plan.steps):
        if isinstance(step, Wait):
            between = plan.steps[plan.steps.index(step.start) : i]
            beside[step.start] = [k for k in between if getattr(k, "scheduler", "") == "matmul"]
    return list(beside.values())


def test_independent_work_moves_between_a_start_and_its_wait():
    mesh = mesh_of(4)

    def f(a, b, c):
        summed = ops.tanh(ops.reshard(a @ b, None))
        return summed, c @ c

    specs = [(None, "x"), ("x", None), None]
    arguments = [ArraySpec((256, 256), np.float32, mesh, spec) for spec in specs]
    ((beside,),) = gemms_beside(fuser.jit(f).plan(*arguments))
    assert not beside.spare_multiprocessors  # all ranks must compute it in the same way
    serial = fuser.jit(f, overlap=False).plan(*arguments).steps
    assert all(
        isinstance(serial[i + 1], Wait) for i, s in enumerate(serial) if isinstance(s, Start)
    )


@pytest.mark.parametrize("parallel", ["tp", "sp"])
def test_weight_gradients_fill_the_waits_of_backward(parallel):
    _, backward = block_plans("gpt3", parallel, overlap=1)
    pairs = zip(backward.collectives, gemms_beside(backward), strict=True)
    large = [gemms for collective, gemms in pairs if collective.nbytes > 1e6]
    # Nothing can run before the cotangent is gathered.
    assert all(large[parallel == "sp" :]) and len(large) == {"tp": 2, "sp": 4}[parallel]
    assert all(gemms[0].spare_multiprocessors == 16 for gemms in large if gemms)


def test_the_next_stored_weight_is_gathered_during_this_layer_and_no_more():
    mesh, width = mesh_of(8), 4096

    def network(x, weights):
        for weight in weights:
            x = ops.relu(ops.linear(x, ops.astype(weight, BF16)))
        return x

    def planned(layers, overlap):
        weights = [ArraySpec((width, width), np.float32, mesh, (Stored("x"), None))] * layers
        x = ArraySpec((8 * 1024, width), BF16, mesh, ("x", None))
        return fuser.jit(network, overlap=overlap).plan(x, weights, backend="cpu")

    plan = planned(12, True)
    assert kinds(plan) == ["allgather"] * 12
    assert [len(gemms) for gemms in gemms_beside(plan)] == [0] + [1] * 11
    assert plan.peak_bytes - planned(12, False).peak_bytes < 1.5 * width * width * BF16.itemsize


def test_small_gradients_share_one_allreduce_without_copies():
    _, backward = block_plans("gpt3", "sp", overlap=1)
    (bucket,) = [own for own in backward.collectives if own.kind == "allreduce"]
    assert bucket.nbytes == 6 * 12288 * 4
    assert not [kernel for kernel in backward.kernels if kernel.label == "copy"]
    assert kinds(block_plans("gpt3", "sp", overlap=False)[1]).count("allreduce") == 6


@pytest.mark.parametrize("ranks", [[0, 1, 2], [2, 0]], ids=str)
def test_a_bucket_of_odd_sizes_gives_each_gradient_its_own_sum(ranks):
    rng, mesh = np.random.default_rng(0), fuser.DeviceMesh(ranks)
    x, w, scale, shift = (rng.normal(size=shape) for shape in [(7, 3), (3, 5), (5,), ()])

    def loss(parameters, x):
        w, scale, shift = parameters
        return ops.sum(ops.square(x @ w * scale + shift))

    g = 2 * (x @ w * scale + shift)
    wanted = x.T @ (g * scale), (g * (x @ w)).sum(0), g.sum()

    def run():
        parameters = tuple(fuser.shard(array, mesh) for array in (w, scale, shift))
        step, rows = fuser.jit(fuser.grad(loss)), fuser.shard(x, mesh, ("x", None))
        fuser.tree_map(assert_matches, step(parameters, rows), wanted)
        return step.plan(parameters, rows).collectives

    for collectives in run_ranks(3, run):
        assert [(own.kind, own.nbytes) for own in collectives] == [("allreduce", 21 * 8)]


@pytest.mark.parametrize("parallel", ["tp", "sp"])
def test_only_large_collectives_are_cut_into_chunks(parallel):
    assert all(own.chunks > 1 for own in block_plans("gpt3", parallel)[0].collectives)
    for size in ("gpt2", "tiny"):
        plans = block_plans(size, parallel)
        assert all(own.chunks == 1 for plan in plans for own in plan.collectives)


def test_fast_links_need_no_chunks(tmp_path, monkeypatch):
    Rates(link_bytes=1e13).save(tmp_path / "target.json")
    monkeypatch.setenv("FUSER_DIST_TARGET", str(tmp_path / "target.json"))
    assert all(own.chunks == 1 for own in block_plans("gpt3", "sp")[0].collectives)


@pytest.mark.parametrize("shape", [(8,), (4, 8)], ids=str)
def test_the_estimate_hides_most_of_the_communication(shape):
    pairs = zip(*(block_plans("gpt3", "sp", own, shape) for own in (False, True)), strict=True)
    for serial, overlapped in pairs:
        alone = timeline(serial.steps, serial.target.rates, links=False)[-1].end
        hidden = serial.estimated_seconds - overlapped.estimated_seconds
        assert hidden > 0.35 * min(alone, serial.estimated_seconds - alone)


@pytest.mark.parametrize("parallel", ["tp", "sp"])
def test_the_tasks_that_are_ordered_cost_what_the_kernels_do(parallel):
    for plan in block_plans("gpt3", parallel):
        expected = order(plan.program, plan.target.rates).seconds
        assert expected == pytest.approx(plan.estimated_seconds, rel=0.05)


def test_all_ranks_start_the_same_transfers_in_the_same_order():
    config, mesh = SIZES["gpt3"], mesh_of(7)
    inputs = *abstract_inputs(config, mesh, "sp", 1, BF16), 0, config
    step = fuser.jit(block, static_argnames="config")
    first, last = (
        [s.transfer for plan in plans for s in plan.steps if isinstance(s, Start)]
        for plans in (fuser.vjp_plans(step, *inputs, rank=rank, backend="cpu") for rank in (0, 6))
    )
    assert first == last and len(first) > 9


@pytest.mark.parametrize("parallel", ["tp", "sp"])
def test_the_checker_misses_no_event(parallel):
    for plan in block_plans("tiny", parallel, overlap=2):
        steps = list(plan.steps)
        assert not hazards(steps)
        waits = [i for i, step in enumerate(steps) if isinstance(step, Wait)]
        assert len(waits) >= 2
        for i in waits:
            without = steps[:i] + steps[i + 1 :]
            assert any("nothing waits" in hazard for hazard in hazards(without))
            if isinstance(steps[i + 1 : i + 2] and steps[i + 1], Kernel):
                late = [*steps[:i], steps[i + 1], steps[i], *steps[i + 2 :]]
                assert any("races" in hazard for hazard in hazards(late))


def test_the_checker_sees_a_transfer_that_starts_before_its_operand_is_written():
    steps = list(block_plans("tiny", "tp", overlap=False)[0].steps)
    i = next(i for i, step in enumerate(steps) if isinstance(step, Start))
    steps[i - 1 : i + 1] = steps[i], steps[i - 1]
    assert hazards(steps) == [f"step {i} races with the transfer of step {i - 1}"]


def test_a_long_gather_starts_several_products_ahead():
    mesh, width = mesh_of(8), 4096

    def network(x, weights):
        for weight in weights:
            x = ops.relu(ops.linear(x, weight))
        return x

    shapes = [(width, width)] * 12 + [(16 * width, width)]
    weights = [ArraySpec(shape, BF16, mesh, (Stored("x"), None)) for shape in shapes]
    x = ArraySpec((8 * 16384, width), BF16, mesh, ("x", None))
    plan = fuser.jit(network).plan(x, weights, backend="cpu")
    waits = [span.end - span.start for span in plan.timeline if isinstance(span.step, Wait)]
    assert len(waits) == 13 and not any(waits[1:])


def test_the_work_after_backward_leaves_deep_layers_their_overlap():
    """The sums for a gradient's norm can run early, but must not use up the room to run ahead."""
    mesh, width = mesh_of(8), 4096

    def loss(weights, x):
        for weight in weights:
            x = ops.relu(ops.linear(x, weight))
        return ops.sum(x)

    @fuser.jit
    def clipped(weights, x):
        grads = [g.astype(np.float32) for g in fuser.grad(loss)(weights, x)]
        norm = ops.sqrt(sum(ops.sum(ops.square(g)) for g in grads))
        return [g / norm for g in grads]

    def waited(depth):
        weights = [ArraySpec((width, width), BF16, mesh, (Stored("x"), None))] * depth
        x = ArraySpec((8 * 8192, width), BF16, mesh, ("x", None))
        spans = clipped.plan(weights, x, backend="cpu").timeline
        return sum(span.end - span.start for span in spans if isinstance(span.step, Wait))

    assert waited(80) < 1.5 * waited(40)


def never_defer(monkeypatch):
    run = ordering._Run
    monkeypatch.setattr(ordering, "_Run", lambda *given, defers=False: run(*given))


def seconds_on_fewer_multiprocessors(plan):
    spans = [span for span in plan.timeline if isinstance(span.step, Kernel)]
    return sum(span.end - span.start for span in spans if span.step.spare_multiprocessors)


@pytest.mark.parametrize("precision", [None, "fp8"])
def test_sums_of_gradients_wait_for_gemms_that_they_fill(precision, monkeypatch):
    model = models.Llama(
        vocab_size=1024,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=5,
        num_attention_heads=32,
        num_key_value_heads=8,
        precision=precision,
    )
    mesh = mesh_of(8, 1)
    weights = model.abstract_weights(mesh, np.float32, "y")
    state = models.State(weights, weights, weights, ArraySpec((), np.int64, mesh))
    tokens = ArraySpec((8, 8192), np.int64, mesh, ("y", None))

    def planned():
        step = fuser.jit(lambda *given: models.train_step(model, *given, 0.1, dtype=BF16))
        return step.plan(state, tokens, tokens, rank=0, backend="cuda")

    plan = planned()
    never_defer(monkeypatch)
    eager = planned()
    assert 0 < seconds_on_fewer_multiprocessors(plan) < seconds_on_fewer_multiprocessors(eager)
    assert plan.estimated_seconds < eager.estimated_seconds
    assert plan.peak_bytes <= eager.peak_bytes + 4 * 4096 * 14336  # one sum's operand
    assert not hazards(plan.steps)


def test_deferred_sums_give_the_same_gradients(tmp_path, monkeypatch):
    # With so slow a machine, small matrices are ordered as large ones are.
    slow = Rates(float_flops=1e6, memory_bytes=1e8, link_bytes=1e6)
    slow.save(tmp_path / "target.json")
    monkeypatch.setenv("FUSER_DIST_TARGET", str(tmp_path / "target.json"))
    emulate(monkeypatch, Target("cuda", rates=slow))
    rng, mesh = np.random.default_rng(0), mesh_of(2)
    weights = [[rng.normal(size=n) / 4 for n in ((32, 8), (8, 32), (8, 8))] for _ in range(3)]
    x = rng.normal(size=(64, 8))

    def loss(weights, x):
        for up, down, mix in weights:
            x = ops.linear(ops.tanh(ops.linear(ops.linear(x, mix), up)), down)
        return ops.sum(ops.square(x))

    inputs, y = [], x
    for up, down, mix in weights:
        inputs.append((y, y @ mix.T, np.tanh(y @ mix.T @ up.T)))
        y = inputs[-1][2] @ down.T
    wanted, g = [], 2 * y
    for (up, down, mix), (first, mixed, inner) in zip(weights[::-1], inputs[::-1], strict=True):
        before = g @ down * (1 - inner**2)
        wanted.insert(0, [before.T @ mixed, g.T @ inner, (before @ up).T @ first])
        g = before @ up @ mix

    def run():
        stored = fuser.tree_map(lambda w: fuser.shard(w, mesh, (Stored("x"), None)), weights)
        step, rows = fuser.jit(fuser.grad(loss)), fuser.shard(x, mesh, ("x", None))
        fuser.tree_map(assert_matches, step(stored, rows), wanted)
        return [type(own) for own in step.plan(stored, rows).steps]

    deferred = run_ranks(2, run)[0]
    never_defer(monkeypatch)
    assert deferred != run_ranks(2, run)[0]
