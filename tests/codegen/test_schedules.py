"""The loop domain is the schedule: change it, and other source computes the same values."""

import numpy as np
import pytest

from fuser_dist import ParallelType as P
from fuser_dist import ops
from fuser_dist.codegen import generate
from fuser_dist.codegen.acceptance import Refusal
from fuser_dist.codegen.loop_nest import Hold
from fuser_dist.codegen.schedulers import greedy, pointwise, rows, scatter, transpose
from fuser_dist.ir.domains import Merge, Split
from tests.codegen.kernel_checks import body, check, normal, softmax


def refactor(axis, factor):
    """Gives the split that made `axis` another factor."""

    def update(axis):
        use = axis.use
        if isinstance(use, Split):
            use.outer.extent, use.inner.extent = -(-axis.extent // use.factor), use.factor
            update(use.outer), update(use.inner)
        elif isinstance(use, Merge):
            use.result.extent = use.outer.extent * use.inner.extent
            update(use.result)

    axis.origin.factor = factor
    update(axis.origin.source)


def factor(kind, extent):
    return lambda nest: refactor(nest.leaves(kind)[-1], extent)


def swap(first, second):
    """The last axis of one type and the last of another trade their types."""

    def change(nest):
        a, b = nest.leaves(first)[-1], nest.leaves(second)[-1]
        a.parallelize(second), b.parallelize(first)

    return change


def steps_within_blocks(held):
    """Each block takes three steps. If `held`, their producers are computed before all three."""

    def change(nest):
        blocks = nest.leaves(P.BIDx)[0]
        blocks.parallelize(P.Serial)
        nest.tile(blocks, P.BIDx, (3, P.Group))
        if held:
            nest.uninlinable.add(blocks.use.inner)

    return change


def reverse_blocks(nest):
    loop, blocks = nest.domains.loop, nest.leaves(P.BIDx)
    nest.domains.loop = [blocks[::-1][blocks.index(a)] if a in blocks else a for a in loop]


def inline_fully(nest):
    nest.uninlinable.clear()


def hold_in_shared(nest):
    nest.hold = Hold.SHARED


def tile_height(nest):
    refactor(nest.leaves(P.BIDx)[-2], 16)


def both(*changes):
    return lambda nest: [change(nest) for change in changes]


def scattered(x, index, values):
    return ops.scatter_add(x, ops.broadcast_to(index, values.shape), values, 0)


def scattered_oracle(x, index, values):
    np.add.at(x, index[:, 0], values)
    return x


def sorted_oracle(x):
    return np.sort(x * 2, axis=1) - x.sum(1, keepdims=True)


PROGRAMS = {
    pointwise: (lambda x, y: x * y + 1, lambda x, y: x * y + 1, normal(37, 111), normal(111)),
    transpose: (
        lambda x, y: ops.exp(x).mT + y,
        lambda x, y: np.exp(x).mT + y,
        normal(2, 136, 200),
        normal(2, 200, 136),
    ),
    "reduction": (lambda x: ops.sum(x * x, 1), lambda x: np.sum(x * x, 1), normal(11, 1000)),
    "normalization": (ops.softmax, softmax, normal(11, 1000)),
    greedy: (
        lambda x: ops.sort(x * 2, axis=1) - ops.sum(x, 1, keepdims=True),
        sorted_oracle,
        normal(29, 70),
    ),
    scatter: (
        scattered,
        scattered_oracle,
        normal(1100, 200),
        np.arange(70)[:, None] * 55 % 1100,
        normal(70, 200),
    ),
}
GROUPED = factor(P.Group, 3)
# A scheduler, what comes first on both sides, and the change.
CASES = {
    "pointwise factor": (pointwise, None, factor(P.TIDx, 96)),
    "pointwise order": (pointwise, GROUPED, swap(P.Group, P.TIDx)),
    "pointwise inlining": (pointwise, GROUPED, inline_fully),
    "transpose factor": (transpose, None, tile_height),
    "transpose order": (transpose, None, reverse_blocks),
    "transpose inlining": (transpose, None, inline_fully),
    "reduction factor": ("reduction", None, factor(P.TIDx, 40)),
    "reduction order": ("reduction", factor(P.TIDx, 32), swap(P.TIDx, P.TIDy)),
    "reduction inlining": ("reduction", GROUPED, inline_fully),
    "normalization factor": ("normalization", None, both(factor(P.TIDx, 64), factor(P.Group, 4))),
    "normalization inlining": ("normalization", None, inline_fully),
    "normalization hold": ("normalization", None, hold_in_shared),
    "greedy factor": (greedy, None, factor(P.TIDy, 3)),
    "greedy steps": (greedy, None, steps_within_blocks(held=False)),
    "scatter factor": (scatter, None, factor(P.TIDy, 3)),
    "scatter inlining": (scatter, None, inline_fully),
}


@pytest.fixture
def changed(monkeypatch):
    """Runs a scheduler's program with changes to its loop domain, and gives the kernel."""

    def run(name, *changes):
        module = rows if isinstance(name, str) else name
        schedule = module.schedule

        def changing(*given):
            nest = schedule(*given)
            for change in filter(None, changes):
                change(nest)
            return nest

        f, oracle, *arrays = PROGRAMS[name]
        with monkeypatch.context() as patch:
            patch.setattr(module, "schedule", changing)
            patch.setattr(generate, "_generate", generate._generate.__wrapped__)
            (kernel,) = check(f, oracle, *arrays)
        return kernel

    return run


@pytest.mark.parametrize("case", CASES)
def test_another_loop_domain_gives_other_source_and_the_same_values(case, changed):
    name, first, change = CASES[case]
    assert body(changed(name, first)) != body(changed(name, first, change))


def test_uninlinable_axes_decide_how_many_rows_a_sort_holds(changed):
    one, three = (changed(greedy, steps_within_blocks(held)) for held in (False, True))
    assert three.launch.inline_position < one.launch.inline_position
    assert three.launch.shared_bytes == 3 * one.launch.shared_bytes


def test_a_sort_cannot_be_inlined_into_its_own_axis(changed):
    with pytest.raises(Refusal, match="whole axis"):
        changed(greedy, inline_fully)
