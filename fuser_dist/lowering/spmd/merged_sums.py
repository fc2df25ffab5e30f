"""Adds up partial sums before they travel: `allreduce(a) + allreduce(b)` is `allreduce(a + b)`.

`reshard` completes a sum wherever a sharding is asked for, as at the end of each `grad` call. This
pass puts such a collective off, through views, casts, constant factors and additions, if it then
meets another of its kind. Terms that are complete, such as a bias, are added after it.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fuser_dist.ir.dtypes import FLOAT32, FLOATS, HALVES, DType
from fuser_dist.ir.fusion import Fusion, Rewriter
from fuser_dist.ir.nodes import Node, Op, Tensor
from fuser_dist.lowering.spmd.moves import Collective, Narrow, is_cast
from fuser_dist.mesh.sharding import Sharding
from fuser_dist.ops.creation import Full
from fuser_dist.ops.elementwise import add
from fuser_dist.ops.pointwise import Cast, Elementwise


class _Sum(NamedTuple):
    """A kind of collective that completes a sum. Those of one kind can merge."""

    routine: str
    mesh_axes: tuple[str, ...]

    def giving(self, target: Sharding) -> Collective | None:
        """The one of this kind whose result lies as `target`, if there is one."""
        axes, source, scattered = self.mesh_axes, target, None
        if self.routine == "reduce_scatter":
            ends = [tuple(cut.axis for cut in cuts[-len(axes) :]) for cuts in target.cuts]
            if axes not in ends:
                return None
            scattered = ends.index(axes)
            source = target.with_cuts(scattered, target.cuts[scattered][: -len(axes)])
        if target.combine != "sum" or not set(axes).isdisjoint(source.cut_axes + source.pending):
            return None
        source = source.with_pending(tuple(sorted(source.pending + axes)))
        cause = "a sum of several partial sums is completed once"
        return Collective(source, target, *self, None, scattered, cause=cause)

    def before(self, target: Sharding) -> Sharding:
        collective = self.giving(target)
        assert collective is not None
        return collective.source


def merge_sums(fusion: Fusion) -> Fusion:
    """A sum over two mesh axes may take two collectives, which merge one after the other."""
    while delayed := _worth_delaying(fusion):
        merger = _Merger(fusion, delayed)
        fusion = merger.run(merger.merged)
    return fusion


def _completes(node: Node) -> _Sum | None:
    """A `Stored` gradient is scattered at once, since its whole is what must not be kept."""
    op = node.op
    if not isinstance(op, Collective) or op.routine not in ("allreduce", "reduce_scatter"):
        return None
    scatters_stored = op.scattered is not None and op.target.has_stored
    own = _Sum(op.routine, op.mesh_axes)
    return own if op.source.combine == "sum" and not scatters_stored else None


def _respells(node: Node) -> bool:
    return isinstance(node.op, Narrow) and node.op.source.same_owners(node.op.target)


def _terms(node: Node) -> tuple[int, ...]:
    """The operands whose partial sums can pass through the node. It must not enlarge them."""
    operand, result = node.inputs[0], node.outputs[0]
    if is_cast(node):
        return (0,) * ({operand.dtype, result.dtype} <= {FLOAT32, *HALVES})
    linear = (0,) if _respells(node) else node.op.linear_in(node)
    if linear[1:]:  # an addition, and not a concatenation
        return linear if any(node.inputs[i].shape == result.shape for i in linear) else ()
    return tuple(i for i in linear if result.size <= node.inputs[i].size)


def _worth_delaying(fusion: Fusion) -> dict[Tensor, set[_Sum]]:
    """The tensors that go on as partial sums, with the collectives that they still lack."""
    starts = {node: own for node in fusion.nodes if (own := _completes(node))}
    if len(starts) < 2:
        return {}
    uses = Counter([tensor for node in fusion.nodes for tensor in node.inputs])
    uses.update(fusion.outputs * 2)
    reach: dict[Tensor, set[_Sum]] = {}  # the collectives that could be put off past its reader
    passed: list[tuple[Node, list[Tensor], Counter[_Sum]]] = []
    for node in fusion.nodes:
        result, found = node.outputs[0], Counter[_Sum]()
        if node in starts:
            found[starts[node]] = 1
        elif any(tensor in reach for tensor in node.inputs):
            linear = _terms(node)
            terms = [node.inputs[i] for i in linear if node.inputs[i].size >= result.size]
            others = [t for i, t in enumerate(node.inputs) if i not in linear]
            if not any(t.placed.cut_axes for t in others):
                found.update(s for t in terms for s in reach.get(t, ()) if s.giving(result.placed))
                passed.append((node, terms, found))
        if found and uses[result] == 1 and result.size:
            reach[result] = set(found)

    delayed: dict[Tensor, set[_Sum]] = {}
    for node, terms, found in reversed(passed):
        wanted = {own for own, n in found.items() if n > 1} | delayed.get(node.outputs[0], set())
        delayed |= {t: kinds for t in terms if (kinds := wanted & reach.get(t, set()))}
    return delayed


class _Merger(Rewriter):
    """A delayed tensor is the sum of its `parts`: one for each collective that it lacks, and under
    None what is complete. A part stays in float32 where the program would round the whole."""

    def __init__(self, fusion: Fusion, delayed: Mapping[Tensor, set[_Sum]]) -> None:
        super().__init__(fusion)
        self.delayed = delayed
        self.parts: dict[Tensor, dict[_Sum | None, Tensor]] = {}

    def merged(self, node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        result = node.outputs[0]
        parts: dict[_Sum | None, Tensor]
        if any(tensor in self.parts for tensor in node.inputs):
            pairs = zip(node.inputs, inputs, strict=True)
            operands = [self.parts.get(old, {None: new}) for old, new in pairs]
            kinds = dict.fromkeys(kind for i in _terms(node) for kind in operands[i])
            parts = {kind: self._part(node, kind, operands) for kind in kinds}
        elif result in self.delayed:
            parts = {_completes(node): inputs[0]}
        else:
            return None
        for kind in [k for k in parts if k and k not in self.delayed.get(result, ())]:
            collective = kind.giving(result.placed)
            assert collective is not None
            total = self._apply(collective, result.placed, parts.pop(kind))
            total = self._as(result.dtype, total)
            if None in parts and not _is_zero(parts[None]):
                total = self._apply(
                    Elementwise(add, result.dtype), total.placed, total, parts[None]
                )
            parts[None] = total
        if result in self.delayed:
            self.parts[result] = parts
            return [result]  # only its one reader looks for it, and takes the parts
        return [parts[None]]

    def _part(
        self, node: Node, kind: _Sum | None, operands: Sequence[Mapping[_Sum | None, Tensor]]
    ) -> Tensor:
        result, linear = node.outputs[0], _terms(node)
        given = [own.get(kind if i in linear else None) for i, own in enumerate(operands)]
        present = [tensor for i in linear if (tensor := given[i])]
        first, sharding = present[0], kind.before(result.placed) if kind else result.placed
        if is_cast(node):
            return first if kind and first.dtype == FLOAT32 else self._as(result.dtype, first)
        if _respells(node):
            return self._apply(Narrow(first.placed, sharding), sharding, first)
        if linear[1:] and given[1] is None and first.shape == result.shape:
            return first
        wide = result.dtype in HALVES and any(tensor.dtype == FLOAT32 for tensor in present)
        dtype = FLOAT32 if wide else result.dtype
        zero = Full(result.shape, dtype, -0.0 if dtype in FLOATS else 0)
        if kind is None and all(map(_is_zero, present)):
            return self._apply(zero, sharding)
        filled = [tensor or self._apply(zero, sharding) for tensor in given]
        filled = [self._as(dtype, t) if wide and i in linear else t for i, t in enumerate(filled)]
        return self._apply(node.op.in_float32() if wide else node.op, sharding, *filled)

    def _apply(self, op: Op, sharding: Sharding, *inputs: Tensor) -> Tensor:
        return self.emit(op, *inputs, shardings=[sharding])[0]

    def _as(self, dtype: DType, tensor: Tensor) -> Tensor:
        return tensor if tensor.dtype == dtype else self._apply(Cast(dtype), tensor.placed, tensor)


def _is_zero(tensor: Tensor) -> bool:
    """As the start of Python's `sum` is, or `zeros_like`."""
    while tensor.node and (isinstance(tensor.op, Narrow) or is_cast(tensor.node)):
        tensor = tensor.node.inputs[0]
    return tensor.op is not None and tensor.op.fill == 0
