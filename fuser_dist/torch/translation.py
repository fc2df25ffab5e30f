"""The translator: runs a graph of ATen ops on traced values, by the table."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import fx

import fuser_dist as fuser
from fuser_dist import ops
from fuser_dist.collectives.communicator import by_itself
from fuser_dist.ops.trace import current_trace
from fuser_dist.torch.aten.table import TABLE, Entry, own_entry


def entry_of(op: Any) -> Entry | None:
    return TABLE.get(op) or (TABLE.get(op.name()) if hasattr(op, "name") else None)


@own_entry
def constant(data: np.ndarray) -> Any:
    return ops.full(data.shape, data.item(), data.dtype) if data.size == 1 else ops.asarray(data)


@own_entry
def item(results: Sequence[Any], i: int) -> Any:
    return results[i]


def ancestors(nodes: Iterable[fx.Node], known: Iterable[fx.Node] = ()) -> list[fx.Node]:
    """In order, all that it takes to compute `nodes` from the `known` ones."""
    found, stack = set(known), list(nodes)
    needed = []
    while stack:
        if (node := stack.pop()) not in found:
            found.add(node)
            needed.append(node)
            stack += node.all_input_nodes
    return sorted(needed)


def translate(outputs: Sequence[fx.Node], given: Mapping[fx.Node, Any], seed: Any) -> list[Any]:
    """The values of `outputs`. A node's `meta` has its result's "like", "line" and "region"."""
    trace, values = current_trace(), dict(given)

    def run(nodes: Sequence[fx.Node]) -> None:
        for node in nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            trace.recorded_line, own = node.meta["line"], entry_of(node.target)
            assert own is not None
            values[node] = own(args, kwargs, node.meta["like"], seed)

    def run_checkpointed(nodes: Sequence[fx.Node]) -> dict[int, Any]:
        run(nodes)
        inside = set(nodes)
        return {
            i: values[node]
            for i, node in enumerate(nodes)
            if node in outputs or any(user in live and user not in inside for user in node.users)
        }

    line, needed = trace.recorded_line, ancestors(outputs, given)
    live = set(needed)
    for region, group in itertools.groupby(needed, lambda node: node.meta["region"]):
        nodes = list(group)
        if region:
            kept = fuser.checkpoint(run_checkpointed)(nodes)
            values.update({nodes[i]: value for i, value in kept.items()})
        else:
            run(nodes)
    trace.recorded_line = line
    return [values[node] for node in outputs]


def evaluate(node: fx.Node, then: Callable[[Any], Any] = lambda x: x) -> np.ndarray:
    """The value of a node that depends on no input, or what `then` computes from that."""
    with by_itself():
        value: np.ndarray = fuser.jit(lambda: then(translate([node], {}, None)[0]))().gather()
    return value
