"""Keeps compile times short: where a kernel has very many dear operations, they become calls.

The compiler copies all of a sine, its path for huge arguments included, into each unrolled place.
That takes about 15 ms a copy, and a tanh or a division about 1.4 ms.
"""

from collections.abc import Sequence
from typing import NamedTuple

from fuser_dist.codegen.values import Value

# Operations of at least this cost stay inline while a kernel has at most that many copies of them.
_MOST_COPIES = {20: 96, 8: 1024}
LEAST_COST = min(_MOST_COPIES)


class Definition(NamedTuple):
    """A dear value's line in the source, and how often unrolling copies that."""

    value: Value
    name: str
    operands: Sequence[str]
    copies: int

    def line(self, expression: str) -> str:
        return f"const {self.value.ctype} {self.name} = {expression};"


def outline(lines: Sequence[str], dear: Sequence[Definition]) -> tuple[list[str], list[str]]:
    """The kernel's new lines, and the functions that they call."""
    chosen: list[Definition] = []
    for cost, most in _MOST_COPIES.items():
        candidates = [own for own in dear if own.value.cost >= cost]
        chosen = candidates if sum(own.copies for own in candidates) > most else chosen
    names: dict[tuple[str, int], str] = {}
    calls = {}
    for own in chosen:
        name = names.setdefault((own.value.form, len(own.operands)), f"call{len(names)}")
        inline = own.line(own.value.form.format(*own.operands))
        calls[inline] = own.line(f"{name}({', '.join(own.operands)})")
    new = [line.replace(line.strip(), calls.get(line.strip(), line.strip())) for line in lines]
    return new, [_function(name, *key) for key, name in names.items()]


def _function(name: str, form: str, count: int) -> str:
    types = ", ".join(f"typename T{i}" for i in range(count))
    parameters = ", ".join(f"T{i} x{i}" for i in range(count))
    result = form.format(*(f"x{i}" for i in range(count)))
    return f"template <{types}> CALLED auto {name}({parameters}) {{ return {result}; }}"
