"""The hazard checker on plans that use peer memory."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

import fuser_dist as fuser
from fuser_dist import ops
from fuser_dist.plan.steps import Kernel, Start, Wait
from tests.hazards import across_ranks, hazards
from tests.peer_programs import layer, through_peers
from tests.support import BF16, mesh_of

CUT = ("x", None)


def plans(rows, inner, spec, ranks=3):
    """Of two layers and their gradient."""
    shapes = ((rows, 256), spec), ((256, inner), (None, "x")), ((inner, 256), CUT)
    inputs = [fuser.ArraySpec(shape, BF16, mesh_of(ranks), own) for shape, own in shapes]

    def loss(*given):
        return ops.sum(layer(layer(*given, 0, spec), *given[1:], 1, spec) ** 2)

    step = fuser.jit(fuser.value_and_grad(loss, argnums=(0, 1, 2)))
    with through_peers():
        return [step.plan(*inputs, rank=rank, backend="cuda") for rank in range(ranks)]


@pytest.mark.parametrize(
    ("rows", "inner", "spec"), [(384, 384, CUT), (2, 200, CUT), (301, 2, None), (1, 384, None)]
)
def test_ranks_with_uneven_and_empty_shards_meet_alike(rows, inner, spec):
    made = plans(rows, inner, spec)
    assert all(own.meets and not hazards(own.steps) for own in made)
    assert not across_ranks(made)


def test_planted_faults_are_found():
    first, second, _ = plans(384, 384, CUT)
    steps = list(first.steps)
    meetings = [i for i, step in enumerate(steps) if isinstance(step, Kernel) and step.meeting]
    gather, total = (steps[i] for i in meetings[:2])
    assert (gather.meeting.order, total.meeting.order) == ("before", "after")

    def said(changed):
        return " ".join(hazards(changed))

    def with_gather(**changes):
        return [replace(step, **changes) if step is gather else step for step in steps]

    assert "has its kernel" in said(with_gather(meeting=None))
    assert "other ranks are reading" in said(with_gather(writes=total.writes))
    assert "before it is there" in said(with_gather(writes=(gather.meeting.result,)))
    early = [*steps[: meetings[0]], replace(total, meeting=None), *steps[meetings[0] :]]
    assert "written over" in said(early)
    start = next(step for step in steps if isinstance(step, Start))
    other = Start(replace(start.transfer, meeting=""), (), (), "")
    other = replace(other, transfer=replace(other.transfer, routine="exchange"))
    assert "in flight" in said([other, *steps, Wait(other)])
    lacking = SimpleNamespace(
        rank=0, steps=steps, kernels=[k for k in first.kernels if k is not total]
    )
    assert across_ranks([lacking, second])
