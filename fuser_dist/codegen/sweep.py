"""What all schedulers do with a thread's vectors: choose their width, load them, work on them."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from fuser_dist.codegen.acceptance import Refusal
from fuser_dist.codegen.indexer import Access, Indexer, Store
from fuser_dist.codegen.loops import Loops, text
from fuser_dist.codegen.printer import Printer
from fuser_dist.codegen.values import LANE, Packed, Value, reachable, value_type
from fuser_dist.ir.layout import VECTOR_BYTES
from fuser_dist.mesh.parallel_type import ParallelType

T = TypeVar("T")


def large_accesses(indexer: Indexer, size: int) -> list[Access]:
    """Those that matter for the time of `size` iterations."""
    moving = [access for access in indexer.accesses if access.address.terms]
    return [access for access in moving if access.size * 2 >= size] or moving


def moves_as_vectors(indexer: Indexer, size: int) -> bool:
    return not any(
        access.lane_by_lane and (_is_store(indexer, access) or not indexer.gathers_lanes)
        for access in large_accesses(indexer, size)
    )


def _is_store(indexer: Indexer, access: Access) -> bool:
    return 0 <= access.place - len(indexer.segment.inputs) < len(indexer.segment.outputs)


def _vote(access: Access) -> int:
    """Above 0 if it is contiguous from row to row, and below if along a row."""
    return sum(
        access.dtype.itemsize * (("row" in atom.loops) - ("column" in atom.loops))
        for atom, stride in access.address.terms.items()
        if abs(stride) == 1 and "column" in access.address.loops
    )


def runs_across_rows(indexer: Indexer, size: int, by_default: bool, by_stores: bool) -> bool:
    """Whether more of the memory is contiguous from row to row than along a row. `by_stores`, those
    decide if they can, since the L1 cache keeps the rest of a sector only for loads."""
    large = large_accesses(indexer, size)
    stores = [access for access in large if by_stores and _is_store(indexer, access)]
    votes = sum(map(_vote, stores)) or sum(map(_vote, large))
    return votes > 0 if votes else by_default


def reads_other_way(indexer: Indexer, size: int, across_rows: bool) -> bool:
    """Whether some large tensor is contiguous in the direction that the threads do not take."""
    votes = map(_vote, large_accesses(indexer, size))
    return any(vote < 0 if across_rows else vote > 0 for vote in votes)


def require_vectors(indexer: Indexer, size: int) -> None:
    if not moves_as_vectors(indexer, size):
        raise Refusal(f"vectors of {indexer.width} are not contiguous and aligned in every tensor")


def widest(
    attempt: Callable[[int], tuple[Indexer, T]], size: int, fits: Callable[[int], bool]
) -> tuple[Indexer, T]:
    """The attempt with the most lanes at which every large tensor moves as whole vectors."""
    scalar = attempt(1)
    sizes = [access.dtype.itemsize for access in large_accesses(scalar[0], size)] or [VECTOR_BYTES]
    width = min(VECTOR_BYTES // min(sizes), 2 * VECTOR_BYTES // max(sizes))
    while width > 1:
        if fits(width) and moves_as_vectors((result := attempt(width))[0], size):
            return result
        width //= 2
    return scalar


class Statement(NamedTuple):
    """Runs for each lane. Its `form` has `{0}` for the value and `{1}` for the address."""

    form: str
    value: Value
    address: Value | None = None


class Work(NamedTuple):
    """What one sweep does with each vector."""

    stores: Sequence[Store] = ()
    statements: Sequence[Statement] = ()

    @property
    def values(self) -> list[Value]:
        return [item.value for items in (self.stores, self.statements) for item in items]


def vector_loads(values: Iterable[Value], loops: set[str]) -> list[Value]:
    """The loads that change with all of `loops`, and can be done before anything is reduced."""
    return [
        v for v in reachable(values, lambda v: is_early_load(v, loops)) if is_early_load(v, loops)
    ]


def is_early_load(value: Value, loops: set[str]) -> bool:
    return (
        bool(value.packed) and loops <= value.loops and LANE not in value.loops and not value.stage
    )


def load_ahead(
    out: Printer, loops: Loops, loads: Sequence[Value], *roles: str, **guards: Any
) -> None:
    """Loads into registers what the loops right of the inline position need, all at once.

    Indices come before what they look up, so that a thread waits for them only once.
    """
    in_addresses = set(reachable([x for load in loads for x in load.operands], lambda _: False))
    if indices := [load for load in loads if load in in_addresses]:
        load_ahead(out, loops, indices, *roles, **guards)
        loads = [load for load in loads if load not in in_addresses]
    leaves = loops.nest.sequential(*roles, inlined=False)
    assert all(leaf.parallel_type is ParallelType.Group for leaf in leaves)
    count, item = math.prod(leaf.extent for leaf in leaves), text(loops.number(leaves))
    arrays = {load: out.fresh("held") for load in loads}
    for load, name in arrays.items():
        out.line(f"{load.packed} {name}[{count}];")
        out.stand_ins.pop(load, None)
    with loops.items(out, *roles, **guards):
        for load, name in arrays.items():
            out.line(f"{name}[{item}] = {out.name(load)};")
    for load, name in arrays.items():
        is_guarded_half = load.operands[1:] and load.packed and load.packed.nbytes == 2
        form = f"arrived({name}[{item}])" if is_guarded_half else f"{name}[{item}]"
        out.stand_ins[load] = out.indexer.named(form, load.loops)


@contextmanager
def sweep(
    out: Printer, loops: Loops, loads: Sequence[Value], *roles: str, **guards: Any
) -> Iterator[None]:
    """All loops over these roles, with `loads` done at the inline position."""
    with loops.repeat(out, loops.nest.sequential(*roles, inlined=True)):
        if loads and loops.nest.sequential(*roles, inlined=False):
            load_ahead(out, loops, loads, *roles, **guards)
        with loops.items(out, *roles, **guards):
            yield


def do_lanes(
    out: Printer,
    work: Work,
    kept: Sequence[tuple[Value, Packed, str]] = (),
    only: Value | None = None,
) -> None:
    """All values come before any store, as a kernel may overwrite what it reads.

    `kept` values are packed into the given variables. The work is done `only` for some lanes.
    """
    whole = [store for store in work.stores if store.packed.width > 1 and only is None]
    vectors = [(s.value, s.packed) for s in whole] + [(value, packed) for value, packed, _ in kept]
    if not vectors and not work.values:
        return
    arrays = {key: out.fresh("lanes") for key in vectors}
    out.line(*(f"{value_type(p.dtype)} {name}[{p.width}];" for (_, p), name in arrays.items()))
    with out.unrolled(LANE, out.indexer.width):
        for value in work.values:
            out.name(value)
        out.line(*[f"{name}[{LANE}] = {out.name(value)};" for (value, _), name in arrays.items()])
        if only is not None:
            out.line(f"if (!{out.name(only)}) continue;")
        for form, value, at in work.statements:
            out.line(form.format(out.name(value), at and out.name(at)))
        for address, value, packed in (store for store in work.stores if store not in whole):
            name, to = out.fresh("one"), out.name(address) + f" + {LANE}" * (packed.width > 1)
            out.line(f"const {value_type(packed.dtype)} {name} = {out.name(value)};")
            out.line(f"store<1>({to}, &{name});")
    for address, value, packed in whole:
        out.line(f"store<{packed.width}>({out.name(address)}, {arrays[value, packed]});")
    out.line(*(f"{to} = {packed}::of({arrays[value, packed]});" for value, packed, to in kept))


def power_of_two(n: int) -> int:
    """The first that is at least `n`."""
    return 1 << (n - 1).bit_length()


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
