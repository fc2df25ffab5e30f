"""`choose_specs`: the arguments' specs that make a function fastest within a memory limit."""

import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

from fuser_dist.errors import FuserError, ShardingError, public
from fuser_dist.frontend.array import ShardedArray
from fuser_dist.frontend.array_type import ArraySpec
from fuser_dist.frontend.differentiate import chosen_positions
from fuser_dist.frontend.jit import Jitted, planned_for
from fuser_dist.frontend.signature import Arguments, Described, Static
from fuser_dist.frontend.tracing import record
from fuser_dist.ir import trees
from fuser_dist.ir.garbage import collecting_seldom
from fuser_dist.lowering.microbatches.marks import has_loops
from fuser_dist.lowering.search import pricing
from fuser_dist.lowering.search.folding import Folded, fold, group_inputs
from fuser_dist.lowering.search.pricing import Price
from fuser_dist.lowering.search.solver import Choice, Free, Search
from fuser_dist.lowering.search.ways import find_ways
from fuser_dist.lowering.spmd.simplify import simplify
from fuser_dist.mesh.sharding import Sharding
from fuser_dist.mesh.spec import spell
from fuser_dist.runtime.foreign import is_array

_PLANNED_NODES = 24_000  # in all the trial plans of one search
_TRACED_NODES = 60_000  # in all traces, after which a sketch makes do with a similar one
_SHORT = 400  # nodes, of a program that is priced exactly
_FEWEST_PLANS, _MOST_PLANS = 12, 80
_CHECKS = 3  # plans of the whole program, which correct the estimate of its memory
_HOPELESS = 1.5  # times the limit: a larger estimate is not worth such a plan
_WORTH = 0.97  # of the time of specs that fit: a slower estimate is not either
_MISLED = 0.985  # of that time: the start is checked if its estimate is lower


class _Problem:
    """A function and its arguments, of which those at `positions` may lie in any way."""

    def __init__(
        self,
        f: Jitted,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        positions: Sequence[int],
        backend: str | None,
    ) -> None:
        self.f, self.args, self.kwargs, self.backend = f, args, kwargs, backend
        self.target = planned_for(0, backend)[1]
        self._find_leaves(positions)
        self.programs: dict[tuple[Sharding, ...], Folded] = {}
        self.groups: list[Free] = []
        self.group_of: dict[int, int] = {}  # by the number of the input
        self.asked: list[int] = []  # the groups whose `.spec` the function reads
        self.whole = self._folded(())

    def _find_leaves(self, positions: Sequence[int]) -> None:
        arguments = Arguments(self.f.parameters, self.args, self.kwargs, None)
        placed = [x for x in arguments.values if isinstance(x, ShardedArray | ArraySpec)]
        if not placed:
            raise ShardingError(
                "choose_specs: no argument lies on a mesh; give ArraySpec(shape, dtype, mesh)"
            )
        self.leaves: dict[int, ArraySpec] = {}  # by the number of the input
        numbers = iter(range(len(arguments.values)))

        def number(position: int, leaf: Any, entry: Any) -> int | None:
            i = None if isinstance(entry, Static) else next(numbers)
            on_mesh = isinstance(leaf, ShardedArray | ArraySpec)
            if i is None or position not in positions or not (on_mesh or is_array(leaf)):
                return None
            own = leaf.type if on_mesh else Described(leaf).type
            mesh = own.sharding.mesh or placed[0].mesh
            self.leaves[i] = ArraySpec(own.sharding.shape, own.dtype, mesh)
            return i

        # The arguments, with the number of its input in the place of each leaf that is chosen.
        self.numbered = []
        for position, (arg, key) in enumerate(zip(arguments.args, arguments.key[0], strict=True)):
            entries = trees.unflatten(key, lambda entry: entry)
            self.numbered.append(
                trees.tree_map(lambda x, e, at=position: number(at, x, e), arg, entries)
            )
        meshes = [x.mesh for x in (self.leaves.values() or placed)]
        self.ranks = list(dict.fromkeys(int(mesh.ranks.flat[0]) for mesh in meshes))

    def shardings(self, choice: Choice) -> dict[int, Sharding]:
        of_group = [group.sharding(g, choice) for g, group in enumerate(self.groups)]
        return {i: of_group[g] for i, g in self.group_of.items()}

    def specs(self, choice: Choice, position: int) -> Any:
        specs = {i: spell(sharding) for i, sharding in self.shardings(choice).items()}
        return trees.tree_map(specs.get, self.numbered[position])

    def _arguments(self, choice: Choice) -> list[Any]:
        specs = {i: spell(sharding) for i, sharding in self.shardings(choice).items()}

        def leaf(i: int | None, given: Any) -> Any:
            if i is None:
                return given
            own = self.leaves[i]
            return ArraySpec(own.shape, own.dtype, own.mesh, specs.get(i))

        return [
            arg if numbered is None else trees.tree_map(leaf, numbered, arg)
            for numbered, arg in zip(self.numbered, self.args, strict=True)
        ]

    def _folded(self, choice: Choice) -> Folded:
        """The function is traced again only if it would see other specs."""
        seen = tuple(self.groups[g].sharding(g, choice) for g in self.asked)
        if seen in self.programs:
            return self.programs[seen]
        visible = tuple(cut for cut in choice if cut[0][0] in self.asked)
        arguments = Arguments(self.f.parameters, self._arguments(visible), self.kwargs, None)
        recorded = record(self.f.inline, arguments)
        fusion = simplify(recorded.tracer.scheduled(recorded.outputs))
        groups = group_inputs(fusion)
        if not self.programs:
            for group in groups:
                self._add_group([i for members in group for i in members if i in self.leaves])
            shapes = recorded.tracer.shapes_with_read_specs
            self.asked = [g for g, group in enumerate(self.groups) if group.shape in shapes]
            seen = tuple(self.groups[g].sharding(g, ()) for g in self.asked)
        # A loop over microbatches has its own schedule, whose steps cannot be counted one by one.
        as_it_is = len(fusion.nodes) < _SHORT or has_loops(fusion)
        self.programs[seen] = fold(fusion, [] if as_it_is else groups, recorded.donations)
        return self.programs[seen]

    def _roughly_folded(self, choice: Choice) -> Folded:
        """A long function is slow to trace. The specs that shape all its layers are those of the
        smallest input that it asks about, such as the tokens, so only they must agree."""
        seen = tuple(self.groups[g].sharding(g, choice) for g in self.asked)
        if seen and len(self.programs) * len(self.whole.whole.nodes) > _TRACED_NODES:
            first = min(range(len(seen)), key=lambda i: self.groups[self.asked[i]].nbytes)
            if similar := [key for key in self.programs if key[first] == seen[first]]:
                return self.programs[max(similar, key=lambda key: sum(map(operator.eq, key, seen)))]
        return self._folded(choice)

    def _add_group(self, inputs: Sequence[int]) -> None:
        if inputs:
            own = [self.leaves[i] for i in inputs]
            nbytes = sum(math.prod(x.shape) * x.dtype.itemsize for x in own)
            self.group_of.update(dict.fromkeys(inputs, len(self.groups)))
            self.groups.append(Free(own[0].mesh, own[0].shape, nbytes))

    def search(self) -> Search:
        def or_infinite(price: Callable[[Choice], Price]) -> Callable[[Choice], Price]:
            """The function may refuse some specs. If it refuses to run at all, say why."""

            def priced(choice: Choice) -> Price:
                try:
                    return price(choice)
                except FuserError:
                    if not choice:
                        raise
                    return Price(math.inf, 2**62)

            return priced

        def sketch(choice: Choice) -> Price:
            program = self._roughly_folded(choice), self.shardings(choice)
            return pricing.sketch(*program, self.target.rates)

        def estimate(choice: Choice) -> Price:
            program = self._folded(choice), self.shardings(choice)
            prices = [
                pricing.estimate(*program, r, self.target, self.f.overlap) for r in self.ranks
            ]
            return Price(max(p.seconds for p in prices), max(p.nbytes for p in prices))

        fusion = self.whole.fusion
        inputs = zip(fusion.inputs, self.whole.inputs, strict=True)
        ways = find_ways(fusion, {t: self.group_of[i] for t, i in inputs if i in self.group_of})
        plans = _PLANNED_NODES // (len(self.ranks) * len(fusion.nodes) + 1)
        plans = min(max(plans, _FEWEST_PLANS), _MOST_PLANS)
        return Search(self.groups, ways, or_infinite(sketch), or_infinite(estimate), plans)

    def exact(self, choice: Choice) -> Price:
        """Of the plans that the user will get. The first rank of a mesh has the largest shards."""
        args = self._arguments(choice)
        plans = [
            self.f.plan(*args, rank=r, backend=self.backend, **self.kwargs) for r in self.ranks
        ]
        return Price(max(p.estimated_seconds for p in plans), max(p.peak_bytes for p in plans))


def _within(problem: _Problem, search: Search, limit: float) -> Choice:
    """Searches again while the whole program's peak shows that the estimate misled it."""
    checked: dict[Choice, Price] = {}
    choice, start = search.best(limit), search.start
    while len(checked) < _CHECKS and search.estimate(choice).nbytes <= _HOPELESS * limit:
        checked[choice] = problem.exact(choice)
        peak, expected = checked[choice].nbytes, search.estimate(choice)
        if peak <= limit and len(checked) > 1:
            break
        choice = search.adjusted(limit * expected.nbytes / max(peak, 1))
        worth = peak > limit or search.estimate(choice).seconds < _WORTH * expected.seconds
        if choice in checked or not worth:
            break
    if all(price.nbytes > limit for price in checked.values()):
        # This does not depend on the limit, so the figure in the error is sure to be accepted.
        smallest = search.best(0)
        least = checked[smallest] = checked.get(smallest) or problem.exact(smallest)
        if least.nbytes > limit:
            raise ShardingError(
                f"choose_specs: nothing fits in memory_bytes={int(limit)}; the least that would "
                f"is {least.nbytes} bytes ({least.nbytes / 1e9:.3g} GB). More ranks, "
                "donate_argnames or checkpoint may lower it"
            )
    best = min((c for c in checked if checked[c].nbytes <= limit), key=checked.__getitem__)
    # Three layers may hide transfers that eighty do not. A plain start is seldom misjudged so.
    expected = search.estimate(start)
    if expected.nbytes <= limit and expected.seconds < _MISLED * checked[best].seconds:
        price = checked.get(start) or problem.exact(start)
        return start if price.nbytes <= limit and price < checked[best] else best
    return best


@public
@collecting_seldom()
def choose_specs(
    f: Callable[..., Any],
    /,
    *args: Any,
    argnums: int | Sequence[int] = 0,
    memory_bytes: float | None = None,
    backend: str | None = None,
    **kwargs: Any,
) -> Any:
    """Specs for the leaves of the arguments at `argnums`, in their structure.

    They give the least estimated time of `f` that the search finds with a `peak_bytes` that fits.
    """
    if memory_bytes is not None and not (
        isinstance(memory_bytes, numbers.Real) and memory_bytes >= 0
    ):
        raise ShardingError(f"memory_bytes must be a number of 0 or more, got {memory_bytes!r}")
    positions = chosen_positions(argnums, args)
    problem = _Problem(f if isinstance(f, Jitted) else Jitted(f), args, kwargs, positions, backend)
    search = problem.search()
    choice = (
        search.best(math.inf) if memory_bytes is None else _within(problem, search, memory_bytes)
    )
    specs = tuple(problem.specs(choice, position) for position in positions)
    return specs if isinstance(argnums, tuple | list | range) else specs[0]
