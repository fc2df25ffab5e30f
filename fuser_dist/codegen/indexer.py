"""`Indexer`: turns "this tensor at that index" into values and memory accesses."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fuser_dist.codegen.launch import Argument, Constant, Number, Pointer, Prologue, Report
from fuser_dist.codegen.segment import Segment
from fuser_dist.codegen.values import (
    LANE,
    Packed,
    Value,
    Values,
    reachable,
    stored_type,
    value_type,
)
from fuser_dist.ir.dtypes import INT32, INT64, NARROW_FLOATS, DType, compute_dtype
from fuser_dist.ir.index import ZERO, Atom, Digit, Index, Var, dot
from fuser_dist.ir.layout import VECTOR_BYTES, Layout
from fuser_dist.ir.nodes import Node, Tensor

_LARGEST_NARROW = 2**31 - 2**24  # leaves room for the threads past the end


class Access(NamedTuple):
    place: int
    address: Index
    dtype: DType
    size: int  # of the whole tensor
    guarded: bool
    lane_by_lane: bool


class Store(NamedTuple):
    address: Value
    value: Value
    packed: Packed


class Indexer(Values):
    """Implements `Reader` for one kernel, whose vectors have `width` lanes."""

    def __init__(
        self,
        segment: Segment,
        layouts: Sequence[Layout],
        width: int,
        in_place: Sequence[int] = (),
        prologue: Prologue | None = None,
    ) -> None:
        super().__init__()
        self.segment, self.layouts, self.width = segment, layouts, width
        self.places = {tensor: i for i, tensor in enumerate(segment.inputs + segment.outputs)}
        self.parameters: list[tuple[str, Argument]] = []  # declarations, and what to pass
        self.prologue = prologue
        self.accesses: list[Access] = []
        self.roots: dict[Tensor, Value] = {}  # at the position that the current iteration is at
        self.staged: dict[tuple[int, Index], Value] = {}  # loads that a scheduler serves itself
        self.choices: list[Value] = []  # the tests that pick a part of a concatenation
        self.needs_wide_index = False
        # Whether tensors as large as the iteration space should leave the L2 cache first.
        self.reads_once = False
        self.gathers_lanes = False  # as in `LoopNest`
        # A dense address, and another form of it that shows where its vectors start.
        self.realigned: tuple[Index, Index] | None = None
        self._iterations = segment.frame.size
        self._in_place = in_place
        self._numbers = {node: i for i, node in enumerate(segment.nodes)}
        self._guard: Value | None = None
        self._guarded: dict[Value, dict[Value, None]] = {}  # the loads under each guard
        self._opposites: dict[Value, tuple[Value, Value | None]] = {}  # and what guards both
        self._memo: dict[object, Value] = {}
        self._meanings: dict[Value, Var] = {}

    def lanes(self) -> Index:
        return Index.of(Var(LANE, self.width)) if self.width > 1 else ZERO

    def make_room(self, index: Index) -> None:
        """Widens all indices to 64 bits if the terms of this one could overflow 32."""
        reach = sum(abs(c) * atom.high for atom, c in index.terms.items()) + abs(index.constant)
        self.needs_wide_index |= reach > _LARGEST_NARROW

    def parameter(self, ctype: str, argument: Argument, key: object = None) -> Value:
        """One for each `key`; without a key, a new one."""
        if key is None or key not in self._memo:
            name = f"p{len(self.parameters)}"
            self.parameters.append((f"{ctype} {name}", argument))
            self._memo[key] = self.named(name)
        return self._memo[key]

    def number(self, value: int) -> str:
        """A count that the source must not depend on."""
        dtype = INT64 if value > _LARGEST_NARROW else INT32
        self.needs_wide_index |= dtype == INT64
        return self.parameter(stored_type(dtype), Number(value, dtype)).form

    def position(self, index: Index) -> Value:
        self.make_room(index)
        terms = [f"{{{i}}}" + f" * {c}" * (c != 1) for i, c in enumerate(index.terms.values())]
        if terms == ["{0}"] and not index.constant:
            return self._atom(*index.terms)
        terms += [str(index.constant)] if index.constant or not terms else []
        return self.make(" + ".join(terms), "index_t", *map(self._atom, index.terms))

    def _atom(self, atom: Atom) -> Value:
        if isinstance(atom, Digit):
            form = "uindex_t({0})" + f" / {atom.divisor}u" * (atom.divisor > 1)
            form += f" % {atom.modulus}u" * (atom.modulus > 0)
            return self.make(form, "index_t", self.position(atom.base))
        assert isinstance(atom, Var)
        if atom.meaning is None:
            return self.named(atom.key, atom.loops)
        return self.make("{0}", "index_t", atom.meaning)

    def address(self, place: int, dtype: DType, index: Index, writes: bool) -> Value:
        """The constant part goes into the pointer, so that offsets never change the source."""
        ctype = f"{'' if writes else 'const '}{stored_type(dtype)}*"
        pointer = Pointer(place, index.constant * dtype.itemsize)
        ctype += " __restrict__" * (place not in self._in_place)
        base = self.parameter(ctype, pointer, (pointer, writes))
        return self.make("{0} + {1}", "auto", base, self.position(index - index.constant))

    def _vector_start(self, index: Index, dtype: DType) -> Index | None:
        """Where the vector starts, if the lanes are neighbours and aligned."""
        if self.realigned and not (rest := index - self.realigned[0]).terms:
            index = self.realigned[1] + rest
        start, step = index - self.lanes(), min(self.width, VECTOR_BYTES // dtype.itemsize)
        aligned = all(n % step == 0 for n in (start.constant, *start.terms.values()))
        return start if aligned and LANE in index.loops and LANE not in start.loops else None

    def load(self, place: int, dtype: DType, index: Index, size: int) -> Value:
        guard = self._guard
        if guard is None and (place, index) in self.staged:
            return self.staged[place, index]
        start = None if guard and LANE in guard.loops else self._vector_start(index, dtype)
        by_lane = start is None and LANE in index.loops
        self.accesses.append(Access(place, index, dtype, size, guard is not None, by_lane))
        if by_lane and self.gathers_lanes and guard is None:
            if gathered := self._load_apart(place, dtype, index):
                return gathered
        packed = Packed(dtype, self.width if start else 1)
        address = self.address(place, dtype, start or index, False)
        form = f"load<{packed.width}{', ONCE' * (size >= self._iterations)}>({{0}})"
        pack: Value | None
        if guard is None:
            pack = self.make(form, str(packed), address)
        elif not (pack := self._memo.get((address, packed, guard))):
            pack = self._twin(address, packed, guard)
            if pack is None:
                pack = self.make(f"{{1}} ? {form} : {packed}()", str(packed), address, guard)
                self._guarded.setdefault(guard, {})[pack] = None
            self._memo[address, packed, guard] = pack
        pack.packed = packed
        return self.unpack(pack, packed)

    def _load_apart(self, place: int, dtype: DType, index: Index) -> Value | None:
        """Lanes that lie evenly apart are loaded as one pack, which can be held like any other."""
        stride = index.terms.get(Var(LANE, self.width), 0)
        if LANE in (start := index - self.lanes() * stride).loops:
            return None
        self.make_room(index)
        operands = self.address(place, dtype, start, False), self.position(ZERO + stride)
        packed = Packed(dtype, self.width)
        pack = self.make(f"load_apart<{self.width}>({{0}}, {{1}})", str(packed), *operands)
        pack.packed = packed
        return self.unpack(pack, packed)

    def _twin(self, address: Value, packed: Packed, guard: Value) -> Value | None:
        """A load of the other branch of a choice, changed so that it serves this one as well.

        Both must change with the same loops, or one would be needed where the other is not valid.
        """
        other, outer = self._opposites.get(guard, (guard, None))
        loads = self._guarded.get(other, {}) if other is not guard else {}
        if any(value.packed for value in reachable([address], lambda _: False)):
            return None
        loops = address.loops | guard.loops
        for pack in loads:
            if pack.packed == packed and pack.loops == loops and not address.stage:
                del loads[pack]
                either = self.make("{0} ? {1} : {2}", "auto", other, pack.operands[0], address)
                pack.operands = either, outer or self.named("true")
                return pack
        return None

    def unpack(self, pack: Value, packed: Packed) -> Value:
        lane = self.position(self.lanes() if packed.width > 1 else ZERO)
        value = self.make("{0}.at({1})", value_type(packed.dtype), pack, lane)
        value.exact_in = packed.dtype
        return value

    def store(self, place: int, dtype: DType, index: Index, size: int, value: Value) -> Store:
        start = self._vector_start(index, dtype)
        self.accesses.append(
            Access(
                place,
                index,
                dtype,
                size,
                False,
                not start and self.width > 1 and LANE in index.loops,
            )
        )
        bare = value.unrounded if value.unrounded and value.exact_in == dtype else value
        address = self.address(place, dtype, start or index, True)
        return Store(address, bare, Packed(dtype, self.width if start else 1))

    def offset(self, tensor: Tensor, index: Sequence[Index]) -> Index:
        layout = self.layouts[self.places[tensor]]
        return dot(index, layout.strides) + layout.offset

    def define(
        self, tensor: Tensor, index: Sequence[Index], value: Value | None = None
    ) -> list[Store]:
        """Fixes a root's result for this iteration, and gives its store if it has one."""
        assert tensor.node is not None
        value = value or self._element(tensor.node, index)
        if tensor not in self.places:
            self.roots[tensor] = value
            return []
        # Readers see what memory holds, as they would in another kernel.
        value = self.roots[tensor] = self.rounded(value, tensor.dtype)
        at = self.offset(tensor, index)
        return [self.store(self.places[tensor], tensor.dtype, at, tensor.size, value)]

    def _element(self, node: Node, index: Sequence[Index]) -> Value:
        value: Value = node.op.element(self, node, index)
        value.cost = max(value.cost, node.op.cost)
        return value

    def read(self, tensor: Tensor, index: Sequence[Index]) -> Value:
        if tensor in self.roots:
            return self.roots[tensor]
        key = (tensor, tuple(index), self._guard)
        if key not in self._memo:
            if tensor.node in self._numbers:
                value = self._element(tensor.node, index)
            else:
                at = self.offset(tensor, index)
                value = self.load(self.places[tensor], tensor.dtype, at, tensor.size)
            self._memo[key] = value
        return self._memo[key]

    def compute(self, template: str, dtype: DType, *operands: Any) -> Value:
        ctype = value_type(dtype)
        if template == "{0}" and operands[0].ctype == ctype:
            same: Value = operands[0]
            return same
        return self.make(template, ctype, *operands)

    def rounded(self, value: Value, dtype: DType) -> Value:
        if dtype not in NARROW_FLOATS or (value.exact_in is not None and value.exact_in == dtype):
            return value
        result = self.make(f"Format<{dtype.name}>::rounded({{0}})", "float", value)
        result.exact_in, result.unrounded = dtype, value
        return result

    def constant(self, node: Node) -> Value:
        dtype = node.outputs[0].dtype
        argument = Constant(self._numbers[node], compute_dtype(dtype))
        value = self.parameter(value_type(dtype), argument, node)
        value.exact_in = dtype
        return value

    def integer(self, index: Index) -> Value:
        terms = [f"int64({{{i}}}) * {c}" for i, c in enumerate(index.terms.values(), 1)]
        start = self.parameter("int64", Number(index.constant, INT64), ("integer", index))
        value = self.make(
            " + ".join(["{0}", *terms]), "int64", start, *map(self._atom, index.terms)
        )
        value.index = index
        return value

    def as_index(self, value: Value, extent: int) -> Index:
        name = f"pick{len(self._meanings)}"
        return Index.of(self._meanings.setdefault(value, Var(name, extent, value)))

    def choose(self, test: Index, yes: Callable[[], Any], no: Callable[[], Any]) -> Value:
        if test.low >= 0 or test.high < 0:
            chosen: Value = yes() if test.low >= 0 else no()
            return chosen
        whole, rest = test.separate(self.width)
        condition = self.position(whole if rest.low >= 0 and rest.high < self.width else test)
        outer, branches = self._guard, []
        guards = [self.make(form, "bool", condition) for form in ("{0} >= 0", "{0} < 0")]
        self.choices.append(guards[0])
        guards = [self.make("{0} && {1}", "bool", outer, own) if outer else own for own in guards]
        self._opposites[guards[1]] = guards[0], outer
        for self._guard, branch in zip(guards, (yes, no), strict=True):
            branches.append(branch())
        self._guard = outer
        return self.make("{0} >= 0 ? {1} : {2}", "auto", condition, *branches)

    def checked(self, value: Value, low: int, high: int, node: Node) -> Value:
        report = self.parameter("Report", Report(self._numbers[node]), node)
        form = f"checked({{0}}, {low}, {high}, {{1}}, {{2}})"
        return self.make(form, "int64", value, self._guard or self.named("true"), report)

    def random(self, bits: int, seed: Value, stream: Value, position: Value) -> Value:
        per_call = 8 if bits == 16 else 4
        if position.index is not None and position.index.low >= 0:
            # In this form it shows when all lanes share one call.
            counter = self.integer(position.index // per_call)
            which = self.position(position.index % per_call)
        else:
            counter = self.make(f"{{0}} / {per_call}", "int64", position)
            which = self.make(f"{{0}} % {per_call}", "int", position)
        draws = self.make("philox({0}, {1}, {2})", "Draws", seed, stream, counter)
        return self.make(f"{{0}}.bits{bits}({{1}})", "int", draws, which)
