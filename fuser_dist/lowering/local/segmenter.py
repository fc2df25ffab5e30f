"""Groups roots greedily into kernels, between the library calls and collectives.

Every group has a time, and all that it reads has an earlier one. Two groups merge by moving one to
the other's time, so no cycle can form, and libraries and collectives keep their order.
"""

from dataclasses import dataclass, field

from fuser_dist.codegen.acceptance import Refusal, accept
from fuser_dist.codegen.patterns import everywhere
from fuser_dist.codegen.segment import Frame, Root, Segment
from fuser_dist.ir.nodes import Kind, Node, Tensor
from fuser_dist.ir.target import Target
from fuser_dist.lowering.fusing import saves_memory, viewed
from fuser_dist.lowering.local.layouts import BARRIERS, Arrangement
from fuser_dist.lowering.local.roots import find_roots

_SIBLINGS_TRIED = 4
_MOST_HOISTED = 4
_MOST_DELAY = 2  # barriers by which merging may put off a kernel that frees memory
_SMALL = 1 << 16  # elements. Small groups merge last, lest they come between large ones.


@dataclass(eq=False)
class _Group:
    time: tuple[int, ...]
    epoch: int  # how many barriers come before it
    node: Node  # the barrier, or the first root
    roots: list[Root] = field(default_factory=list)
    accepted: tuple[str, Frame] | None = None
    sources: dict["_Group", None] = field(default_factory=dict)
    readers: dict["_Group", None] = field(default_factory=dict)
    refusals: dict[str, None] = field(default_factory=dict)
    merged_into: "_Group | None" = None
    hoisted: int = 0  # how many groups were moved before it
    frees: int | None = None  # the first epoch in which one of its roots could free memory

    def current(self) -> "_Group":
        group = self
        while group.merged_into:
            group = group.merged_into
        return group

    @property
    def size(self) -> int:
        return max((root.size for root in self.roots), default=0)

    @property
    def ready(self) -> tuple[int, ...]:
        """When its results are there: for a collective, at the first use, which waits for it."""
        if self.node.op.kind is Kind.COLLECTIVE and self.readers:
            return min(reader.current().time for reader in self.readers)
        return self.time


def segment(arrangement: Arrangement, target: Target) -> list[Segment | Node]:
    """The kernels and the barrier nodes, in the order in which they run."""
    fusion = arrangement.fusion

    def is_generated(node: Node) -> bool:
        return node.op.kind not in (*BARRIERS, Kind.CONSTANT) and node not in arrangement.in_parts

    roots = find_roots(fusion, is_generated, arrangement.places)
    order = {node: i for i, node in enumerate(fusion.nodes)}
    groups: dict[Node, _Group] = {}
    sharing: dict[Tensor, list[_Group]] = {}  # the groups that read all of a tensor
    postponed: list[tuple[_Group, list[_Group]]] = []
    last_read = {
        viewed(tensor): node
        for node in fusion.nodes
        if node in roots or not is_generated(node)
        for tensor in (roots[node].reads if node in roots else node.inputs)
    }
    epoch = 0
    for node in fusion.nodes:
        root = roots.get(node)
        if root is None and is_generated(node):
            continue
        epoch += node.op.kind in BARRIERS
        group = groups[node] = _Group((order[node], 0), epoch, node)
        for tensor in root.reads if root else node.inputs:
            while tensor.node and tensor.node not in groups:
                tensor = tensor.node.inputs[0]  # a barrier reads through views
            if tensor.node:
                source = groups[tensor.node].current()
                group.sources[source] = source.readers[group] = None
        if root is None or not node.outputs[0].size:
            continue
        group.roots, group.accepted = [root], accept([root], target)
        freed = sum(t.nbytes for t in root.reads if t.node and last_read.get(t) is node)
        if saves_memory(freed, sum(tensor.nbytes for tensor in node.outputs)):
            group.frees = epoch
        neighbours = sorted(group.sources, key=lambda source: source.time, reverse=True)
        for tensor, patterns in root.reads.items():
            if tensor.size * 2 >= root.size > 1 or everywhere(root.size) in patterns:
                neighbours += sharing.setdefault(tensor, [])[: -_SIBLINGS_TRIED - 1 : -1]
                sharing[tensor].append(group)
        if node.op.scaled_block:  # both roundings of a tensor, however little they read
            neighbours += sharing.setdefault(node.inputs[0], [])[-1:]
            sharing[node.inputs[0]].append(group)
        small = {own for own in neighbours if max(root.size, own.current().size) < _SMALL}
        _merge_with(group, [own for own in neighbours if own not in small], order, target)
        postponed.append((group, [own for own in neighbours if own in small]))
    for group, neighbours in postponed:
        _merge_with(group, neighbours, order, target)

    final = sorted((g for g in groups.values() if not g.merged_into), key=lambda g: g.time)
    stored = set(arrangement.places)
    for group in final:
        own = {root.node for root in group.roots}
        stored.update(t for root in group.roots for t in root.reads if t.node not in own)
    return [
        _segment(group, stored, order) if group.roots else group.node
        for group in final
        if group.node not in arrangement.in_parts
        if group.roots or group.node.op.kind in BARRIERS
    ]


def _merge_with(
    group: _Group, neighbours: list[_Group], order: dict[Node, int], target: Target
) -> None:
    tried = set()
    for neighbour in neighbours:
        pair = (neighbour.current(), group.current())
        if pair[0].roots and pair[0] is not pair[1] and pair not in tried:
            tried.add(pair)
            early, late = sorted(pair, key=lambda g: g.time)
            _try_merge(early, late, order, target)


def _in_the_way(sources: set[_Group], early: _Group) -> list[_Group] | None:
    """The few kernels that must move before `early` for all `sources` to be there; None if one
    of them cannot."""
    found: set[_Group] = set()
    stack = list(sources)
    while stack:
        group = stack.pop().current()
        if group in found or (group is not early and group.ready <= early.time):
            continue
        if (
            group is early
            or not group.roots
            or group.epoch != early.epoch
            or len(found) == _MOST_HOISTED
        ):
            return None
        found.add(group)
        stack += [source for source in group.sources if source.current() is not group]
    return sorted(found, key=lambda group: group.time)


def _try_merge(early: _Group, late: _Group, order: dict[Node, int], target: Target) -> None:
    sources = {group.current() for group in late.sources} - {early, late}
    readers = {group.current() for group in early.readers} - {early, late}
    roots = sorted(early.roots + late.roots, key=lambda root: order[root.node])
    ends = {root.node.outputs[0] for root in roots if root.node.op.ends_kernel}
    try:
        if ends and any(not ends.isdisjoint(root.reads) for root in roots):
            raise Refusal("the program ends a kernel between them")
        if early.node.scope.phase != late.node.scope.phase and early.epoch != late.epoch:
            raise Refusal("they belong to forward and to backward")
        hoisted = _in_the_way(sources, early)
        if hoisted is not None:
            kept, gone = early, late
        elif early.frees is not None and late.epoch - early.frees > _MOST_DELAY:
            raise Refusal("its operands would stay in memory for long")
        elif all(reader.time > late.time for reader in readers):
            kept, gone = late, early
        else:
            raise Refusal("another step must run between them")
        kept.accepted = accept(roots, target)
    except Refusal as refusal:
        late.refusals[f"not fused with {early.node.op.name}: {refusal}"] = None
        return
    for group in hoisted or ():
        early.hoisted += 1
        group.time = (*early.time[:-1], -1, early.hoisted, 0)  # just before it, and after all else
    kept.roots, gone.merged_into = roots, kept
    kept.frees = min((g.frees for g in (early, late) if g.frees is not None), default=None)
    kept.sources |= gone.sources
    kept.readers |= gone.readers
    kept.refusals |= gone.refusals


def _segment(group: _Group, stored: set[Tensor], order: dict[Node, int]) -> Segment:
    assert group.accepted is not None
    roots = tuple(root.node for root in group.roots)
    nodes = {*roots, *(node for root in group.roots for node in root.inlined)}
    inputs: dict[Tensor, bool] = {}
    for root in group.roots:
        for tensor, patterns in root.reads.items():
            if tensor.node not in roots:
                inputs[tensor] = inputs.get(tensor, True) and patterns == {everywhere(root.size)}
    return Segment(
        *group.accepted,
        roots,
        tuple(sorted(nodes, key=order.__getitem__)),
        tuple(inputs),
        tuple(tensor for node in roots for tensor in node.outputs if tensor in stored),
        frozenset(tensor for tensor, in_step in inputs.items() if in_step),
        tuple(group.refusals),
    )
