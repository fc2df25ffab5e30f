"""`choose_specs` against hand-written layouts and against trying everything."""

import itertools
import os
import re
import subprocess
import sys

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import ArraySpec, Stored, Strided, ops
from fuser_dist.frontend import choosing
from fuser_dist.models.block import SIZES
from fuser_dist.testing import run_ranks
from scripts.bench_choosing import block_case, llama, training_case, with_specs
from tests.support import BF16, ROOT, assert_matches, mesh_of


@fuser.jit
def mlp(w, x):
    return ops.linear(ops.relu(ops.linear(x, w["up"])), w["down"])


def arrays(mesh, rows, spec=None):
    shapes = {"up": (8192, 2048), "down": (2048, 8192)}
    w = {name: ArraySpec(shape, BF16, mesh) for name, shape in shapes.items()}
    return w, ArraySpec((rows, 2048), BF16, mesh, spec)


def assert_as_good(case, memory_bytes):
    chosen = case.plan(case.choose(memory_bytes))
    plans = [case.plan(specs) for specs in case.layouts.values()]
    best = min(plan.estimated_seconds for plan in plans if plan.peak_bytes <= memory_bytes)
    assert chosen.peak_bytes <= memory_bytes and chosen.estimated_seconds <= 1.03 * best


def test_the_block_is_as_fast_as_by_hand():
    assert_as_good(block_case(SIZES["gpt3"], mesh_of(8), 1), 80e9)


def test_a_training_step_fits_and_is_as_fast_as_by_hand(monkeypatch):
    """Whole weights would take 12 GB. The search gets its fewest plans, to be quick."""
    monkeypatch.setattr(choosing, "_PLANNED_NODES", 0)
    model = llama(2048, 8192, 5, 16, vocabulary=128256)
    assert_as_good(training_case(model, mesh_of(4), 4, 2048), 7e9)


def test_three_layers_price_ten():
    case = training_case(llama(2048, 8192, 10, 16, vocabulary=4096), mesh_of(4), 4, 4096)
    problem = choosing._Problem(case.f, case.args, case.kwargs, case.argnums, "cpu")
    search = problem.search()
    assert len(problem.whole.fusion.nodes) < 0.4 * len(problem.whole.whole.nodes)
    search.limit = 2e9
    start = search._starts()[0]
    assert search.estimate(start) == pytest.approx(problem.exact(start), rel=0.1)


@pytest.mark.parametrize(("rows", "spec"), [(16, None), (65536, ("x", None))])
def test_nothing_is_faster_at_any_limit(rows, spec):
    w, x = arrays(mesh_of(4), rows, spec)
    options = [
        None,
        *(own[::order] for own in [("x", None), (Stored("x"), None)] for order in (1, -1)),
    ]
    plans = [
        mlp.plan(with_specs(w, {"up": up, "down": down}), x)
        for up, down in itertools.product(options, repeat=2)
    ]
    peaks = sorted(plan.peak_bytes for plan in plans)
    for limit in (peaks[0], peaks[len(peaks) // 2], peaks[-1]):
        chosen = mlp.plan(with_specs(w, fuser.choose_specs(mlp, w, x, memory_bytes=limit)), x)
        best = min(plan.estimated_seconds for plan in plans if plan.peak_bytes <= limit)
        assert chosen.peak_bytes <= limit and chosen.estimated_seconds <= 1.01 * best


def test_the_error_gives_the_least_that_fits():
    w, x = arrays(mesh_of(2, 2), 512)
    with pytest.raises(fuser.ShardingError, match="nothing fits") as error:
        fuser.choose_specs(mlp, w, x, argnums=(0, 1), memory_bytes=1000)
    least = int(re.search(r"is (\d+) bytes", str(error.value))[1])
    specs = fuser.choose_specs(mlp, w, x, argnums=(0, 1), memory_bytes=least)
    assert (
        mlp.plan(*with_specs((w, x), specs)).peak_bytes <= least < 0.35 * mlp.plan(w, x).peak_bytes
    )


def test_ranks_agree_and_the_pasted_specs_give_the_right_answer():
    """Three heads on four ranks, with a fused projection."""
    rng = np.random.default_rng(0)
    data = {"qkv": rng.normal(size=(72, 16)) / 4, "out": rng.normal(size=(16, 24))}
    x = rng.normal(size=(1, 5, 16))

    @fuser.jit
    def attend(w, x, scale):
        q, k, v = ops.linear(x, w["qkv"]).reshape(1, 5, 3, 3, 8).transpose(2, 0, 3, 1, 4)
        heads = ops.attention(q, k, v).swapaxes(1, 2).reshape(1, 5, 24)
        return ops.linear(heads, w["out"]) * scale

    wanted, limit = attend(data, x, 2.0).gather(), 0.7 * attend.plan(data, x, 2.0).peak_bytes

    def on_rank():
        mesh = mesh_of(4)
        args = (data, fuser.shard(x, mesh), 2.0)
        text = repr(fuser.choose_specs(attend, *args, argnums=(0, 2), memory_bytes=limit))
        specs, of_scale = eval(text, {"Strided": Strided, "Stored": Stored})
        w = fuser.tree_map(lambda array, spec: fuser.shard(array, mesh, spec), data, specs)
        assert of_scale is None and attend.plan(w, *args[1:]).peak_bytes <= limit
        assert_matches(attend(w, *args[1:]), wanted)
        return text

    assert len(set(run_ranks(4, on_rank))) == 1


def choose_on_two_axes():
    return fuser.choose_specs(mlp, *arrays(mesh_of(2, 2), 2048), memory_bytes=6e7)


def test_the_answer_does_not_depend_on_hashes():
    program = "from tests.frontend.test_choosing import *; print(choose_on_two_axes())"
    env = os.environ | {"PYTHONHASHSEED": "1"}
    other = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, env=env, text=True)
    assert other == f"{choose_on_two_axes()}\n"


def test_microbatches_and_functions_without_products():
    w, x = arrays(mesh_of(4), 65536)
    step = fuser.grad(lambda w, x: mlp(w, x).mean(), microbatches=2, batch_argnums=1)
    assert fuser.choose_specs(step, w, x, argnums=1)[0] is not None
    assert fuser.choose_specs(ops.softmax, x) == ("x", None)
    assert fuser.choose_specs(ops.softmax, ArraySpec((9, 9), BF16, mesh_of(1))) == (None, None)


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ((np.ones(3),), {}, "no argument lies on a mesh"),
        ((arrays(mesh_of(2), 4)[1],), {"argnums": 1}, "argnums is 1"),
        ((arrays(mesh_of(2), 4)[1],), {"memory_bytes": "80 GB"}, "must be a number"),
        ((arrays(mesh_of(2), 4)[1], 5), {}, "axis"),
    ],
)
def test_mistakes_are_explained(args, options, message):
    with pytest.raises(fuser.FuserError, match=message):
        fuser.choose_specs(lambda x, *more: ops.sum(x, 2 * len(more)), *args, **options)
