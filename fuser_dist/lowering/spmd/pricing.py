"""Chooses how each op runs, by the time that its options spend on the links.

Propagation settles conflicts by operand priority, and takes a sliced or scanned axis for whole.
That plan fixes how the program's results lie. Inside, an op may take a cheaper option. Its result
is then a *stray*: it lies otherwise than planned, and its users choose in turn whether to follow.
So an option's price includes that of bringing its results back to the plan, wherever later on
that is cheapest.
"""

import math
from collections import Counter
from collections.abc import Generator, Mapping, Sequence, Set
from typing import TypeAlias

from fuser_dist.ir.dtypes import DType
from fuser_dist.ir.fusion import Fusion
from fuser_dist.ir.nodes import Kind, Node, Tensor
from fuser_dist.ir.target import Rates
from fuser_dist.lowering.spmd.options import Option, Way, left_pending, options, shortlist
from fuser_dist.lowering.spmd.propagate import Propagation
from fuser_dist.lowering.spmd.remaking import Remakes
from fuser_dist.lowering.spmd.routes import move_price, route_price
from fuser_dist.lowering.spmd.scans import totals_shardings
from fuser_dist.lowering.spmd.splices import Splice
from fuser_dist.mesh.sharding import Sharding
from fuser_dist.plan.cost import arithmetic_seconds

# How many times cheaper an option must be to overrule the plan.
_LIBRARY_GAIN, _GAIN = 3.0, 1.5
_TIE = 1.001
_NEGLIGIBLE = 1 / 64  # of a link's latency. Shards that travel in less time keep the plan.
# A library call must also send tensors this many times smaller. So tensor and sequence
# parallelism, whose alternatives move the same activations in other ways, stay at any size.
_SMALLER = 2
_MOST_SHARDINGS = 4  # that are followed for one tensor, which keeps planning linear
_SLICES_SHARING = 4  # up to this many slices of a tensor each pay for its gather in full

# A price that is still being worked out. It asks for the `onward` price of a tensor and sharding.
Pricing: TypeAlias = Generator[tuple[Tensor, Sharding], float, float]


class Chooser:
    """`done` maps the tensors of the program whose turn has come to those in their place."""

    def __init__(
        self,
        fusion: Fusion,
        plan: Propagation,
        rates: Rates,
        done: Mapping[Tensor, Tensor],
        remakes: Remakes,
    ) -> None:
        self.placements, self.shardings = plan
        self.rates, self.done, self.remakes = rates, done, remakes
        self.users, self.results = fusion.consumers(), set(fusion.outputs)
        self.needs: dict[Tensor, list[Sharding]] = {}
        for node in fusion.nodes:
            for tensor, need in zip(node.inputs, self.placements[node].operands, strict=False):
                self.needs.setdefault(tensor, []).append(need)
        self.strays: set[Tensor] = set()
        self.moved: set[tuple[Tensor, Sharding]] = set()  # the moves that are made already
        # For each stray, the price that was accepted for it or its sources. Gathering one small
        # branch of them, such as a row's mean, does not spare that.
        self._sunk: dict[Tensor, float] = {}
        self._sharers: dict[Tensor, Counter[Sharding]] = {}
        self._onward: dict[Tensor, dict[Sharding, float]] = {}

    def choose(self, node: Node, given: Sequence[Sharding]) -> Option:
        """For operands that lie as `given`."""
        planned = self.placements[node]
        best = plan = Option(planned.operands, planned.results)
        if others := self._options(node, given, self.strays):
            sides = zip(node.inputs, given, plan.operands, strict=False)
            gathered = (t for t, own, need in sides if set(own.cut_axes) - set(need.cut_axes))
            sunk = max((self._sunk.get(tensor, 0.0) for tensor in gathered), default=0.0)
            least = sunk + self._solve(self._price(node, plan, given, math.inf))
            for option in others:
                limit = least / self._gain(node, option, given, plan)
                price = self._solve(self._price(node, option, given, limit)) if limit else 0.0
                if price < limit:
                    best, least = option, price
            for tensor, own in zip(node.outputs, best.results, strict=True):
                if best is not plan:
                    self._sunk[tensor] = max(sunk, self._onward[tensor][own])
        self.moved.update(
            (tensor, need)
            for tensor, own, need in zip(node.inputs, given, best.operands, strict=False)
            if own != need
        )
        return best

    def _options(self, node: Node, given: Sequence[Sharding], strays: Set[Tensor]) -> list[Option]:
        planned = self.placements[node]
        if node.op.sets_sharding:  # one that follows a stray may lie as the stray does
            if node.inputs[-1] not in strays or len(given) == 1 or given[1].mesh != planned.mesh:
                return []
            return [_lying_as(given[1])]
        result = planned.results[0]
        needs = self.needs.get(node.outputs[0], ())
        wanted = next((own for own in needs if own.cuts != result.cuts and any(own.cuts)), None)
        if wanted is None and all(
            own.cuts == need.cuts or not any(own.cuts)
            for own, need in zip(given, planned.operands, strict=True)
        ):
            return []
        found = list(options(node, planned, given, wanted))
        if any(own.has_stored for own in given):  # its gather is what the user asked for
            return [] if strays.isdisjoint(node.inputs) else [o for o in found if not o.overrules]
        return found

    def _gain(self, node: Node, option: Option, given: Sequence[Sharding], plan: Option) -> float:
        """How many times cheaper than the best so far an option must be."""
        if option.way is Way.SPLICE and option.results == plan.results:
            return 1 / _TIE  # the busiest rank may send as much, but the others send less
        follows = not self.strays.isdisjoint(node.inputs)
        if not option.overrules or (follows and node.op.kind is not Kind.LIBRARY):
            return _TIE
        sides = zip((*node.inputs, *node.outputs), (*given, *plan.results), strict=True)
        largest = max(math.prod(own.largest_shape()) * t.dtype.itemsize for t, own in sides)
        if largest < _NEGLIGIBLE * self.rates.link_seconds * self.rates.link_bytes:
            return math.inf
        if node.op.kind is not Kind.LIBRARY:
            return _GAIN
        smaller = _SMALLER * self._sent(node, option, given) < self._sent(node, plan, given)
        return _LIBRARY_GAIN if smaller else math.inf

    def _sent(self, node: Node, option: Option, given: Sequence[Sharding]) -> float:
        """The global bytes of the tensors that an option would move, before or just after it."""
        sides = zip(node.inputs, given, option.operands, strict=True)
        sent = sum(
            t.nbytes * self._share(node, t, at, to) for t, at, to in sides if self._move(t, at, to)
        )
        for tensor, own in zip(node.outputs, option.results, strict=True):
            needs = self.needs.get(tensor) or [self.shardings[tensor]]
            sent += tensor.nbytes * any(self._move(tensor, own, need) for need in needs)
        return float(sent)

    def _move(self, tensor: Tensor, source: Sharding, target: Sharding) -> float:
        made = self.done.get(tensor)
        if made and made.placed == source and (remaking := self.remakes.cheaper(made, target)):
            return remaking.price
        return self._route(source, target, tensor.dtype)

    def _route(self, source: Sharding, target: Sharding, dtype: DType) -> float:
        if source.mesh is None or source == target:
            return 0.0
        return route_price(source, target, dtype, self.rates)

    def _share(self, node: Node, tensor: Tensor, own: Sharding, need: Sharding) -> float:
        """What part of a move this user pays for, since one move serves all who need it.

        The users of a stray may all follow it, so the first that does not pays in full.
        """
        if (tensor, need) in self.moved:
            return 0.0
        if own.cuts != self.shardings[tensor].cuts:
            return 1.0
        if tensor not in self._sharers:
            self._sharers[tensor] = Counter(self.needs[tensor])
        sharers = max(self._sharers[tensor][need], 1)
        return min(_SLICES_SHARING / sharers, 1.0) if node.op.stretches(node) else 1 / sharers

    def _own_price(self, node: Node, option: Option) -> float:
        """Of what the op itself sends, and of any work that another option would spare."""
        dtype, result = node.outputs[0].dtype, option.results[0]
        if option.way is Way.SPLICE and (stretches := node.op.stretches(node)):
            return move_price(Splice.of(option.operands, stretches, result), dtype, self.rates)
        if option.way is Way.SCAN and (running := node.op.running):
            made, scanned = totals_shardings(result, running.axis, dtype)
            return self._route(made, scanned, dtype) + self._route(scanned, made, dtype)
        if node.op.running:  # each rank reads and writes the whole axis
            return 2 * math.prod(result.largest_shape()) * dtype.itemsize / self.rates.memory_bytes
        if node.op.kind is not Kind.LIBRARY:
            return 0.0
        ours, planned = (
            arithmetic_seconds(node, [own.largest_shape() for own in operands], self.rates)
            for operands in (option.operands, self.placements[node].operands)
        )
        return max(ours - planned, 0.0)

    def _price(
        self, node: Node, option: Option, given: Sequence[Sharding], limit: float
    ) -> Pricing:
        """It stops once it is past `limit`."""
        price = self._own_price(node, option)
        for tensor, own, need in zip(node.inputs, given, option.operands, strict=False):
            if moving := self._move(tensor, own, need):
                price += moving * self._share(node, tensor, own, need)
        for pair in zip(node.outputs, option.results, strict=True):
            price += (yield pair) if price < limit else 0.0
        return price

    def _price_onward(self, tensor: Tensor, sharding: Sharding, follows: bool) -> Pricing:
        """What it costs later on that a tensor lies as `sharding`.

        That is the most that any one user pays. A sum would count a move again for each path
        that leads to it.
        """
        dearest = self._move(tensor, sharding, self.shardings[tensor]) * (tensor in self.results)
        for user in dict.fromkeys(self.users[tensor]):
            planned = self.placements[user]
            needs = [n for t, n in zip(user.inputs, planned.operands, strict=False) if t is tensor]
            least = max((self._move(tensor, sharding, need) for need in needs), default=0.0)
            if least > dearest and shortlist(user, sharding):
                continue  # only a few candidates travel
            if least > dearest and follows:
                given = [sharding if t is tensor else self.shardings[t] for t in user.inputs]
                for option in self._followers(user, tensor, given):
                    least = min(least, (yield from self._price(user, option, given, least)))
            dearest = max(dearest, least)
        return dearest

    def _followers(self, user: Node, tensor: Tensor, given: Sequence[Sharding]) -> list[Option]:
        """The options that a user would have, if only `tensor` were a stray."""
        planned = self.placements[user]
        if user.op.sets_sharding:
            # A cotangent follows its forward tensor, which may yet become a stray as well.
            leader = user.inputs[-1]
            open_ = user.inputs[1:] and (leader not in self.done or leader in self.strays)
            same_mesh = given[0].mesh == planned.mesh
            return [_lying_as(given[0])] if open_ and same_mesh else []
        if len(self.users[tensor]) == 1 and (passing := left_pending(user, planned, given)):
            return [passing]
        found = self._options(user, given, {tensor})
        return [own for own in found if not (own.overrules and user.op.kind is Kind.LIBRARY)]

    def _solve(self, pricing: Pricing) -> float:
        """Runs it, and all that it asks for, on a stack of its own: programs are deep."""
        stack: list[tuple[Pricing, dict[Sharding, float], Sharding | None]] = [(pricing, {}, None)]
        answer: float | None = None
        while stack:
            running, prices, sharding = stack[-1]
            try:
                tensor, asked = next(running) if answer is None else running.send(answer)
            except StopIteration as stop:
                stack.pop()
                answer = stop.value
                prices.update({sharding: stop.value} if sharding else {})
                continue
            known = self._onward.setdefault(tensor, {})
            if (answer := known.get(asked)) is None:
                onward = self._price_onward(tensor, asked, len(known) < _MOST_SHARDINGS)
                stack.append((onward, known, asked))
        assert answer is not None
        return answer


def _lying_as(sharding: Sharding) -> Option:
    """For an op that only says how its operand lies."""
    complete = (sharding.with_pending(()),)
    return Option(complete, complete)
