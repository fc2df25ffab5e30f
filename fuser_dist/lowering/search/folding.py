"""Finds a program's repeated layers, and keeps three of them: the first, one more, and the last.

The short program computes nonsense, but costs what the long one does once each step is counted as
often as it stands for.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fuser_dist.ir.fusion import Builder, Fusion
from fuser_dist.ir.nodes import Kind, Node, Tensor

_LONGEST_PATH = 24  # ops after an input, by which it is told from others

# The numbers of inputs that meet element by element, such as a weight and its optimizer's state.
Companions = tuple[int, ...]
# Companions that are used alike, one for each layer, in the order of their first use.
Group = list[Companions]


class CountedLine(str):
    """A node's line, and how many nodes it stands for. Passes hand lines on, up to the steps."""

    copies = 1


@dataclass(frozen=True, eq=False)
class Folded:
    fusion: Fusion
    whole: Fusion
    inputs: tuple[int, ...]  # the number that each input has in the whole program
    donations: Mapping[int, int]
    output_copies: tuple[int, ...]


def group_inputs(fusion: Fusion) -> list[Group]:
    users, order = fusion.consumers(), {node: i for i, node in enumerate(fusion.nodes)}
    paths: dict[Hashable, int] = {}
    kinds = [
        paths.setdefault((t.dtype, t.sharding, *_path(t, users)), len(paths)) for t in fusion.inputs
    ]
    first_use = [order[users[t][0]] if users[t] else len(order) for t in fusion.inputs]
    groups: dict[Hashable, Group] = defaultdict(list)
    for members in sorted(_companions(fusion), key=lambda own: min(first_use[i] for i in own)):
        members.sort(key=kinds.__getitem__)
        groups[tuple(kinds[i] for i in members)].append(tuple(members))
    return list(groups.values())


def _path(tensor: Tensor, users: Mapping[Tensor, list[Node]]) -> list[Hashable]:
    """The chain of first users, up to the second library op. It tells a query from a key."""
    path: list[Hashable] = []
    libraries = 0
    while users[tensor] and len(path) < _LONGEST_PATH:
        node = users[tensor][0]
        libraries += node.op.kind is Kind.LIBRARY
        if libraries == 2:
            return [*path, (node.op.name, node.inputs.index(tensor))]
        path.append((node.op.structure, node.inputs.index(tensor), node.outputs[0].shape))
        tensor = node.outputs[0]
    return path


def _companions(fusion: Fusion) -> list[list[int]]:
    leaders: dict[Tensor, Tensor] = {}

    def leader(tensor: Tensor) -> Tensor:
        while tensor in leaders:
            leaders[tensor] = leaders.get(leaders[tensor], leaders[tensor])
            tensor = leaders[tensor]
        return tensor

    for node in fusion.nodes:
        result = node.outputs[0]
        if node.op.kind in (Kind.POINTWISE, Kind.VIEW) and result.size > 1:
            for tensor, axes in zip(node.inputs, node.rule.operands, strict=True):
                aligned = tensor.shape == result.shape and axes == node.rule.results[0]
                if aligned and leader(tensor) is not leader(result):
                    leaders[leader(result)] = leader(tensor)
    found = defaultdict(list)
    for i, tensor in enumerate(fusion.inputs):
        found[leader(tensor), tensor.placed.mesh].append(i)
    return list(found.values())


def _labels(fusion: Fusion, groups: Sequence[Group]) -> dict[Node, int]:
    """Equal numbers for the nodes that do the same work in different layers.

    A node is known by its shortest path from a repeated input, which stays inside its layer.
    """
    numbers: dict[Hashable, int] = {}
    seen: Counter[Hashable] = Counter()
    # The distance from a repeated input, the label of the way from it, and that input.
    reached: dict[Tensor, tuple[int, Hashable, int]] = {}
    for g, group in enumerate(groups):
        for members in group if len(group) > 1 else ():
            for role, i in enumerate(members):
                if fusion.inputs[i].shape:
                    reached[fusion.inputs[i]] = 0, (g, role, None), members[0]
    labels = {}
    for node in fusion.nodes:
        found = [(i, *reached[t]) for i, t in enumerate(node.inputs) if t in reached]
        if not found:
            continue
        distance = min(own[1] for own in found)
        nearest = [own for own in found if own[1] == distance]
        key = (
            node.op.structure,
            node.scope._replace(region=int(node.scope.region > 0)),
            *[(t.shape, t.dtype) for t in node.inputs],
            *[(i, label) for i, _, label, _ in nearest],
        )
        kind, source = numbers.setdefault(key, len(numbers)), nearest[0][3]
        seen[kind, source] += 1  # one layer may have several that look alike
        label = labels[node] = numbers.setdefault((kind, seen[kind, source]), len(numbers))
        reached.update({t: (distance + 1, (label, i), source) for i, t in enumerate(node.outputs)})
    return labels


def _stand_ins(repeats: Sequence[Any]) -> dict[Any, Any]:
    """The second stands in for all up to the last."""
    return dict.fromkeys(repeats[2:-1], repeats[1]) if len(repeats) > 3 else {}


def fold(fusion: Fusion, groups: Sequence[Group], donations: Mapping[int, int]) -> Folded:
    alike: dict[int, list[Node]] = defaultdict(list)
    for node, label in _labels(fusion, groups).items():
        alike[label].append(node)
    dropped = {old: new for nodes in alike.values() for old, new in _stand_ins(nodes).items()}
    number = list(range(len(fusion.inputs)))
    for old, kept in itertools.chain(*(_stand_ins(group).items() for group in groups)):
        for i, j in zip(old, kept, strict=True):
            number[i] = j if fusion.inputs[i].shape else i
    inputs = sorted(set(number))

    new = {tensor: fusion.inputs[i] for tensor, i in zip(fusion.inputs, number, strict=True)}
    copies: dict[Node, Node] = {}
    builder = Builder()
    for node in fusion.nodes:
        if node not in dropped:
            builder.line, builder.scope = CountedLine(node.line), node.scope
            builder.copy(node, [new[tensor] for tensor in node.inputs])
            copies[node] = builder.nodes[-1]
        new.update(zip(node.outputs, copies[dropped.get(node, node)].outputs, strict=True))
    outputs = Counter(new[tensor] for tensor in fusion.outputs)
    short = builder.finish([fusion.inputs[i] for i in inputs], outputs)

    alive = set(short.nodes)
    for nodes in alike.values():
        # At the seams a kept node may have lost its readers. Those that are left count for it.
        left = [copies[node] for node in (*nodes[1:], nodes[0]) if copies.get(node) in alive]
        if left and isinstance(line := left[0].line, CountedLine):
            line.copies = len(nodes) - len(left) + 1
    position = {tensor: i for i, tensor in enumerate(outputs)}
    place = {i: at for at, i in enumerate(inputs)}
    taken = {place[number[i]]: position[new[fusion.outputs[o]]] for o, i in donations.items()}
    donated = {o: i for i, o in taken.items()}
    return Folded(short, fusion, tuple(inputs), donated, tuple(outputs.values()))
