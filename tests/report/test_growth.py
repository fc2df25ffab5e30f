"""The warning about what does not scale, the bytes sent, and what is alive at the peak."""

import re

import numpy as np

import fuser_dist as fuser
from fuser_dist import ArraySpec, Stored, ops
from tests.support import mesh_of

MESH = mesh_of(8)
M = ArraySpec((16384, 16384), np.float32, MESH, ("x", None))
V = ArraySpec((16384,), np.float32, MESH, ("x",))


def planned(f, *args, **options):
    return fuser.jit(f, **options).plan(*args, backend="cpu")


def warnings(plan):
    return re.findall(r"^warning: (.*)", str(plan), re.MULTILINE)


def two_sorts(m):  # neither can keep a cut
    few = ops.sort(m[:, :100], 0)
    return few, ops.max(ops.sort(m.reshape(-1)))


def test_the_largest_gather_is_named_with_its_line():
    plan, line = planned(two_sorts, M), two_sorts.__code__.co_firstlineno + 2
    (text,) = warnings(plan)
    assert re.fullmatch(rf"allgather of 1.07 GB, since sort .*test_growth.py:{line}\)", text)
    assert "grows with the number of ranks" in plan.to_html()


def test_a_result_that_is_not_asked_for_cut_is_warned_of():
    assert warnings(planned(lambda m: m[1:] - m[:-1], M))
    assert not warnings(planned(lambda m: m[1:] - m[:-1], M, out_specs=M.spec))


def test_work_that_every_rank_repeats_is_warned_of():
    (text,) = warnings(planned(lambda v: ops.sort(v)[:, None] * ops.sort(v), V))
    assert text.startswith("each rank computes all 1.07 GB of multiply")


def test_plans_that_scale_have_no_warning():
    stored = ArraySpec(M.shape, np.float32, MESH, (Stored("x"), None))
    assert not warnings(planned(ops.matmul, M, V))
    assert not warnings(planned(ops.matmul, M, stored))
    assert not warnings(planned(lambda m: ops.softmax(m, 0), M))


def test_the_bytes_sent_and_the_buffers_at_the_peak_are_shown():
    plan, line = planned(two_sorts, M), two_sorts.__code__.co_firstlineno + 2
    assert plan.sent_bytes == 7 * 2048 * (16384 + 100) * 4
    assert "945 MB sent" in str(plan).splitlines()[0]
    peak = str(plan).partition("alive at the peak")[2].partition("\n\n")[0]
    assert "arguments: 134 MB" in peak
    assert re.search(rf"t\d+: 1.07 GB from allgather at test_growth.py:{line}", peak)
