"""Stresses and times peer memory against NCCL, on the machine that the job runs on."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from fuser_dist import ops
from fuser_dist.codegen.peers import MOST_PEERS
from fuser_dist.frontend.jit import jit
from fuser_dist.frontend.session import current_session
from fuser_dist.frontend.timing import benchmark
from fuser_dist.ir.dtypes import BFLOAT16
from fuser_dist.ir.target import changed_rates
from fuser_dist.mesh.device_mesh import DeviceMesh
from fuser_dist.mesh.spec import SpecLike

_LAYERS = 2  # so that a call reuses the arena without a pause
_DENSITY = 1 / 32  # of the weights. Sums then stay far below 256, up to which bfloat16 is exact.
_LONGEST_DELAY = 2e-4


class _Effort(NamedTuple):
    rounds: int
    runs: int  # that are timed
    rows: int
    hidden: int
    inner: int  # on each rank


_ON_REAL_LINKS = _Effort(500, 20, 2048, 8192, 4096)
_ELSEWHERE = _Effort(4, 1, 128, 256, 128)


class Case(NamedTuple):
    name: str
    rounds: int
    wrong: int  # elements of all ranks that ever differed from NCCL's
    nccl_ms: float
    peer_ms: float


class Trial(NamedTuple):
    obstacle: str | None = None
    cases: tuple[Case, ...] = ()
    has_links: bool = False  # whether each rank had a GPU of its own

    @property
    def is_right(self) -> bool:
        return not self.obstacle and not any(case.wrong for case in self.cases)

    @property
    def objection(self) -> str | None:
        """Why plans should not use peer memory."""
        if not self.is_right:
            return self.obstacle or "its results differ from NCCL's"
        if not self.has_links:
            return "only ranks with a GPU each can prove it"
        gain = sum(case.nccl_ms / case.peer_ms for case in self.cases) / len(self.cases)
        return None if gain > 1 else "it is no faster than NCCL"

    def __str__(self) -> str:
        lines = [
            f"{name:28}{nccl_ms:9.3f}{peer_ms:9.3f}{wrong:7} in {rounds} rounds"
            for name, rounds, wrong, nccl_ms, peer_ms in self.cases
        ]
        head = [f"{'ms':28}{'NCCL':>9}{'peer':>9}{'wrong':>7}"] * bool(lines)
        verdict = f"fails: {self.objection}" if self.objection else "passes"
        return "\n".join([*head, *lines, f"peer memory {verdict}"])


def try_peer_memory(node_ranks: int) -> Trial:
    """Every rank calls it, and gets the same answer. A node has `node_ranks` consecutive ranks."""
    session = current_session()
    size = session.world.size
    members = max(n for n in range(1, MOST_PEERS + 1) if node_ranks % n == size % n == 0)
    if members == 1:
        return Trial("it needs several ranks on a node")
    has_links = session.backend.target.backend == "cuda" and not session.backend.is_shared
    effort = _ON_REAL_LINKS if has_links else _ELSEWHERE
    mesh = DeviceMesh([range(first, first + members) for first in range(0, size, members)])
    with changed_rates(node_ranks=node_ranks):
        if obstacle := session.peer_obstacle():
            return Trial(obstacle)
        inner = effort.inner * members
        up = jit(partial(_signs, (effort.hidden, inner), _DENSITY, mesh, (None, "x")))(1)
        down = jit(partial(_signs, (inner, effort.hidden), _DENSITY, mesh, ("x", None)))(2)
        case = partial(_case, up=up, down=down, effort=effort)
        cases = (
            case("all-gather, reduce-scatter", effort.rows, ("x", None)),
            case("all-reduce", effort.rows, None),
            case("small all-reduce", 1, None),
        )
    return Trial(None, cases, has_links)


def _signs(
    shape: tuple[int, int], density: float, mesh: DeviceMesh, spec: SpecLike, seed: Any
) -> Any:
    """Of -1, 0 and 1. Their products are exact, so any order of a sum gives the same bits."""
    draws = ops.reshard(ops.uniform(shape, seed), spec, mesh)
    return ops.astype(draws < density / 2, BFLOAT16) - ops.astype(draws > 1 - density / 2, BFLOAT16)


def _case(name: str, rows: int, spec: SpecLike, up: Any, down: Any, effort: _Effort) -> Case:
    def layers(x: Any, up: Any, down: Any) -> Any:
        for _ in range(_LAYERS):
            x = ops.reshard(ops.clip(x, -1, 1), None) @ up
            x = ops.reshard(ops.clip(x, -1, 1) @ down, spec)
        return x

    def compiled(peer: bool) -> Callable[[Any], Any]:
        function = jit(layers)
        with changed_rates(peer=peer, forces_peer=peer):
            function(draw(0), up, down)
        return lambda x: function(x, up, down)

    session = current_session()
    draw = jit(partial(_signs, (rows, up.shape[0]), 2 / 3, up.mesh, spec))
    by_nccl, by_peers = compiled(False), compiled(True)
    note = jit(lambda wrong, got, wanted: wrong | (got != wanted))
    wrong, delays = jit(lambda x: x != x)(draw(0)), random.Random(session.world.rank)
    for seed in range(effort.rounds):
        x = draw(seed)
        session.backend.stall(delays.choice([0, delays.random() * _LONGEST_DELAY]))
        wrong = note(wrong, by_peers(x), by_nccl(x))
    count = sum(session.world.allgather(int(wrong.local.sum())))  # each replica counts
    times = (benchmark(partial(run, x), effort.runs, 2) for run in (by_nccl, by_peers))
    return Case(name, effort.rounds, count, *(own.max_of_min_ms for own in times))
