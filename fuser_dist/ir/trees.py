"""Nested tuples, lists and dicts, as a hashable structure and a flat list of leaves.

A dict keeps its order, but its leaves are listed by key: ranks that built it in different orders
still number them alike.
"""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from fuser_dist.errors import TraceError


class Branch(NamedTuple):
    kind: Any  # its type; for a dict its keys' types, since 1, 1.0 and True are equal
    keys: tuple[Any, ...] | None  # of a dict
    children: tuple[Any, ...]


def is_shape(value: Any) -> bool:
    """A `torch.Size` is a tuple that holds only Python integers, and so is one leaf."""
    return type(value).__name__ == "Size" and isinstance(value, tuple)


def flatten(tree: Any, leaf: Callable[[Any], Hashable]) -> Hashable:
    """The structure, with what `leaf` gives in the place of each leaf."""
    if isinstance(tree, (tuple, list)) and not is_shape(tree):
        return Branch(type(tree), None, tuple([flatten(child, leaf) for child in tree]))
    if isinstance(tree, dict):
        children = [flatten(tree[key], leaf) for key in sorted(tree, key=str)]
        return Branch(tuple(map(type, tree)), tuple(tree), tuple(children))
    return leaf(tree)


def unflatten(structure: Any, leaf: Callable[[Any], Any]) -> Any:
    if type(structure) is not Branch:
        return leaf(structure)
    kind, keys, children = structure
    values = [unflatten(child, leaf) for child in children]
    if keys is not None:
        by_key = dict(zip(sorted(keys, key=str), values, strict=True))
        return {key: by_key[key] for key in keys}
    return kind(*values) if hasattr(kind, "_fields") else kind(values)


def named_leaves(tree: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Each leaf with the expression that reaches it, in the order of `flatten`."""
    if isinstance(tree, tuple | list | dict) and not is_shape(tree):
        for key in sorted(tree, key=str) if isinstance(tree, dict) else range(len(tree)):
            yield from named_leaves(tree[key], f"{name}[{key!r}]")
    else:
        yield name, tree


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    flatten(tree, found.append)
    return found


def _at_leaves(tree: Any, other: Any, name: str) -> Iterator[Any]:
    """What `other` has in the place of each leaf of `tree`."""
    if not isinstance(tree, tuple | list | dict):
        yield other
        return
    ours, theirs = (
        sorted(t, key=str) if isinstance(t, dict) else range(len(t))
        for t in (tree, other if isinstance(other, tuple | list | dict) else ())
    )
    for odd in sorted({*ours} ^ {*theirs}, key=str):
        raise TraceError(f"tree_map: the trees differ in structure; only one has {name}[{odd!r}]")
    for key in ours:
        yield from _at_leaves(tree[key], other[key], f"{name}[{key!r}]")


def tree_map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Applies `function` to each leaf of `tree`, and to what the others have in its place.

    That may be a tuple, such as a spec.
    """
    rest = [list(_at_leaves(tree, other, "tree")) for other in others]
    columns = zip(leaves(tree), *rest, strict=True)
    return unflatten(flatten(tree, lambda _: None), lambda _: function(*next(columns)))
