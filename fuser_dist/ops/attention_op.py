"""Attention and its gradients as library ops. cuDNN is their own launch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from fuser_dist import ops
from fuser_dist.ir.digest import digest
from fuser_dist.ir.dtypes import FLOAT32, FLOATS, HALVES, DType, compute_dtype
from fuser_dist.ir.factors import Dim, Dims, Factor, Rule, Shape, dims
from fuser_dist.ir.fusion import Builder, Fusion, current_builder, emit, live_nodes, rewrite
from fuser_dist.ir.layout import Layout
from fuser_dist.ir.library import LibraryOp
from fuser_dist.ir.nodes import Node, Op, Shard, Tensor, Type
from fuser_dist.ir.target import Rates, Target
from fuser_dist.mesh.cuts import positions
from fuser_dist.ops import attention_blocks, random
from fuser_dist.ops.attention_blocks import Arrays, Block, Parts, Views, blocks
from fuser_dist.ops.autodiff import plain_cotangent
from fuser_dist.ops.creation import Iota, Table, iota, table
from fuser_dist.ops.formula import Formula
from fuser_dist.ops.pointwise import Copy, Marker, astype, widened
from fuser_dist.ops.tensor_view import TensorView, apply, apply_all
from fuser_dist.ops.trace import Trace, current_trace, is_tracing

_FLOPS_OF_A_DRAW = 300  # what dropout costs for each score
# One block of threads walks all keys, so a few heads are no quicker than a full device.
_QUERIES_OF_A_BLOCK, _BLOCKS_AT_ONCE = 64, 128
_LARGEST_GRID, _LARGEST_SCALE = 65535, 16
_HEADS = Dim(("h", "g"))  # key heads, and the query heads of each

Related = TypeVar("Related", bound="Attention")


@dataclass(frozen=True)
class MaskedBy(Marker):
    """An attention's queries, with its mask as the program wrote it, which is never computed.

    The mask has a say in how results lie. The formula would not do for that: its leaves have lost
    the cuts along axes of extent 1.
    """

    def rule(self, *shapes: Shape) -> Rule:
        """No cut passes between the mask and the queries."""
        rule = super().rule(shapes[0])
        return replace(rule, operands=(*rule.operands, (Dim(()),) * len(shapes[1])))

    def gradient(self, cotangents: Sequence[Any], inputs: Any, outputs: Any) -> Sequence[Any]:
        return [cotangents[0], None]


@dataclass(frozen=True)
class Attention(LibraryOp):
    """`parts` -> (result, the log of each row's total), on four axes each.

    A row that sees no key has a result of 0 and a log of -inf. With a bias the log is two terms,
    the row's maximum and the rest: a bias of -1e38 would swallow the rest in their sum.
    """

    library = "cudnn"
    is_backward: ClassVar[bool] = False
    is_extra: ClassVar[bool] = False  # a gradient other than those of queries, keys and values
    causal: bool  # query i sees keys 0 to i
    # None stands for a 0-d operand. A `dropout_p` or a `softcap` of 0 has no effect.
    scale: float | None
    dropout_p: float | None
    # Tells apart the streams and the shards of a library that numbers its own random draws.
    salt: tuple[int, ...] = field(default=(), repr=False)
    portable: bool = False  # whether its dropout must draw the numbers that its composite does
    softcap: float | None = 0.0
    formula: Formula = field(default_factory=Formula)

    def parts(self, operands: Sequence[Any]) -> Parts:
        rest = iter(operands)
        q, k, v = next(rest), next(rest), next(rest)
        numbers = (self.scale, self.softcap, self.dropout_p)
        scale, softcap, p = (next(rest) if own is None else float(own) for own in numbers)
        noise = tuple([next(rest) for _ in range(4 * (self.dropout_p != 0))])
        leaves = tuple([next(rest) for _ in range(self.formula.leaves)])
        return Parts(q, k, v, scale, softcap, p, noise, leaves, *rest)

    def related(self, kind: type[Related], **others: Any) -> Related:
        """Another of the ops of the same attention."""
        return kind(**{own.name: getattr(self, own.name) for own in fields(Attention)}, **others)

    def at_positions(self, parts: Parts, query: Any, key: Any) -> tuple[Self, Parts]:
        """A causal op for rows that are not simply the first ones: it compares their positions."""
        op = replace(self, causal=False, formula=self.formula.causal())
        return op, parts._replace(leaves=(*parts.leaves, query, key))

    @property
    def is_plain(self) -> bool:
        """Whether it has no mask, no soft cap and no traced number."""
        return not self.formula and self.softcap == 0 and None not in (self.scale, self.dropout_p)

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        q, _, v = inputs[:3]
        rows, terms = q.shape[:3], 1 + (self.formula.bias is not None)
        return [((*rows, v.shape[3]), q.dtype), ((*rows, terms), compute_dtype(q.dtype))]

    def rule(self, *shapes: Shape) -> Rule:
        p = self.parts(shapes)
        (b, heads, s, d), (_, h, t, _), e = p.q, p.k, p.v[3]
        extents: dict[Factor, int] = {"b": b, "h": h, "g": heads // max(h, 1)}
        extents |= {"s": s, "t": t, "d": d, "e": e, "terms": 1 + (self.formula.bias is not None)}
        whole: set[Factor] = {*"tde", "terms"}

        def by_query(last: str) -> Dims:
            return (*dims("b"), _HEADS, *dims("s", last))

        def by_score(shape: Shape) -> Dims:
            axes = [*by_query("t"), *(Dim((("table", n),)) for n in shape[4:])]
            extents.update({("table", n): n for n in shape[4:]})
            whole.update(("table", n) for n in shape[4:])
            return tuple(Dim(()) if n == 1 else dim for n, dim in zip(shape, axes, strict=False))

        others = [by_score(shape) for shape in shapes[3 : len(shapes) - 3 * self.is_backward]]
        operands = (by_query("d"), dims(*"bhtd"), dims(*"bhte"), *others)
        return Rule(operands, (by_query("e"), by_query("terms")), extents, frozenset(whole))

    def numpy(self, *arrays: np.ndarray) -> Any:
        return attention_blocks.forward(Arrays(), self.parts(arrays), self.formula, self.causal)

    def _views(self, inputs: Sequence[Tensor]) -> tuple[Views, Parts, Formula, bool]:
        return Views(), self.parts(list(map(TensorView, inputs))), self.formula, self.causal

    def composite(self, *inputs: Tensor) -> Sequence[Tensor]:
        return [result.tensor for result in attention_blocks.forward(*self._views(inputs))]

    def gradient(
        self, cotangents: Sequence[Any], inputs: Any, outputs: Any
    ) -> Sequence[Any] | None:
        if cotangents[1] is not None:  # no library takes a cotangent of the log-sum-exp
            current_trace().portable_masks.add(self.salt)
            return None
        operands, at = (*inputs, *outputs, cotangents[0]), self.parts(range(len(inputs)))
        grads: list[Any] = apply_all(self.related(AttentionBackward), *operands)
        grads += [None] * (len(inputs) - 3)
        # Each of these is dropped if nothing asks for it.
        reached = self.formula.sources_of_bias()
        for i in [at.scale, at.softcap, *(own for n, own in enumerate(at.leaves) if n in reached)]:
            if isinstance(i, int) and inputs[i].dtype in FLOATS:
                grads[i] = apply(self.related(OperandGradient, operand=i), *operands)
        if self.dropout_p is None:  # the result is proportional to 1 / (1 - p)
            total, p = ops.sum(widened(cotangents[0]) * widened(outputs[0])), inputs[at.dropout_p]
            grads[at.dropout_p] = total / (1 - ops.where(p < 1, p, 0))
        return grads

    def local(self, shard: Shard, *inputs: Tensor) -> Op | Sequence[Tensor]:
        op = self
        if self.dropout_p != 0:
            first = (int(shard.operand_blocks(0, axis)[0, 0]) for axis in range(3))
            op = replace(self, salt=(*self.salt, *first))
        if not self.causal or not shard.node.inputs[0].placed.cuts[2]:
            return op
        rows, parts = shard.operand_blocks(0, 2), self.parts(inputs)
        if len(rows) > 1:
            query = table(positions(rows), 2, 4)
        else:
            query = apply(Iota((1, 1, parts.q.shape[2], 1), (0, 0, 1, 0), int(rows[0, 0])))
        key = iota((1, 1, 1, parts.k.shape[2]), 3)
        op, parts = op.at_positions(parts, query.tensor, key.tensor)
        return current_builder().emit(op, *parts.operands())

    @property
    def scheduler(self) -> str:
        return "attention"

    def refusal(self, target: Target, *inputs: Tensor) -> str | None:
        """The limits of cuDNN. Forward and backward must get the same answer."""
        q, k, v = inputs[:3]
        if not self.is_plain or self.scale is None or self.dropout_p is None:
            return "cuDNN takes no mask, no soft cap and no traced number"
        if target.arch < 80 or q.dtype not in HALVES:
            return "cuDNN needs half precision, and sm_80 or later"
        if any(size % 8 or size > 128 for size in (q.shape[3], v.shape[3])):
            return "cuDNN needs head sizes that are multiples of 8, up to 128"
        if min(q.shape[2], k.shape[2]) < 2:
            return "cuDNN needs several queries and several keys"
        if max(q.shape[:2]) > _LARGEST_GRID:
            return f"cuDNN takes at most {_LARGEST_GRID} sequences, and as many heads"
        if not 1e-30 < self.scale <= _LARGEST_SCALE:  # it scales after the mask and the maximum
            return f"cuDNN needs a scale above 0 and up to {_LARGEST_SCALE}"
        if random.drop_threshold(self.dropout_p) >> random.DROPOUT_BITS:
            return "cuDNN needs a dropout_p below 1"
        if self.portable:
            return "other kernels must draw this dropout's mask, which cuDNN keeps to itself"
        return None

    def for_gpu(self, *inputs: Tensor) -> tuple[LibraryOp, Sequence[Tensor]]:
        """cuDNN numbers its random draws itself, from an offset that follows the seed.

        That offset tells streams and shards apart, so it replaces the stream and the positions.
        """
        if not self.dropout_p:
            return self, inputs
        offset = emit(Table((), np.int64(digest(repr(self.salt)) * 4).tobytes()))
        return replace(self, salt=()), (*inputs[:4], offset, *inputs[7:])

    def arithmetic_seconds(self, shapes: Sequence[Shape], dtype: DType, rates: Rates) -> float:
        """What a mask hides is not known, so any is taken to hide half."""
        q, k, v = shapes[:3]
        scores = math.prod(q[:3]) * k[2] / (1 + (self.causal or self.formula.keep is not None))
        if dtype in HALVES:
            scores = max(scores, min(q[2], _QUERIES_OF_A_BLOCK) * k[2] * _BLOCKS_AT_ONCE)
        flops = (5 if self.is_backward else 2) * (q[3] + v[3])
        flops += _FLOPS_OF_A_DRAW * (self.dropout_p != 0)
        return scores * flops / (rates.attention_flops if dtype in HALVES else rates.float_flops)

    def accepts(self, layout: Layout, dtype: Any, result: int | None) -> bool:
        if len(layout.shape) != 4 or layout.shape[3] == 1:
            return layout.is_dense
        steps = [s for n, s in zip(layout.shape[:3], layout.strides, strict=False) if n > 1]
        aligned = all(n * dtype.itemsize % 16 == 0 for n in (*steps, layout.offset))
        if layout.is_dense:
            return not layout.offset * dtype.itemsize % 16
        return layout.strides[3] == 1 and aligned and min(steps, default=1) > 0


@dataclass(frozen=True)
class AttentionBackward(Attention):
    """The forward's operands, its two results and a cotangent -> (dq, dk, dv).

    Those results may be of more keys than it has. Its dq is then these keys' term.
    """

    is_backward = True

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        return [(tensor.shape, tensor.dtype) for tensor in inputs[:3]]

    def rule(self, *shapes: Shape) -> Rule:
        forward = super().rule(*shapes)
        operands = (*forward.operands, *forward.results, forward.results[0])
        # It is cut exactly as the forward was, whose dropout mask may depend on the shard.
        return Rule(
            operands,
            operands[:3],
            forward.extents,
            forward.whole,
            combined=frozenset("bhgs"),
            priority=(len(operands) - 2,),
            rigid=True,
        )

    def numpy(self, *arrays: np.ndarray) -> Any:
        return attention_blocks.backward(Arrays(), self.parts(arrays), self.formula, self.causal)

    def composite(self, *inputs: Tensor) -> Sequence[Tensor]:
        grads = attention_blocks.backward(*self._views(inputs))
        return [astype(grad, inputs[0].dtype).tensor for grad in grads]

    def gradient(self, cotangents: Sequence[Any], inputs: Any, outputs: Any) -> None:
        current_trace().portable_masks.add(self.salt)

    def workspace(self, *inputs: Tensor) -> Sequence[Type]:
        """cuDNN sums the queries' gradient in float32, and keeps two numbers for each row.

        If it asks for more than this, it uses the executor's workspace.
        """
        *rows, size = inputs[0].shape
        return [((*rows, size + 4), FLOAT32)]


@dataclass(frozen=True)
class ScoresGradient(AttentionBackward):
    """Backward's operands -> the cotangent of what the softmax takes. It is for one block only."""

    is_extra = True

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        q, k = inputs[:2]
        return [((*q.shape[:3], k.shape[2]), compute_dtype(q.dtype))]

    def rule(self, *shapes: Shape) -> Rule:
        return replace(super().rule(*shapes), results=((*dims("b"), _HEADS, *dims(*"st")),))

    def numpy(self, *arrays: np.ndarray) -> Any:
        block = Block(Arrays(), self.parts(arrays), self.formula, self.causal, 0)
        return block.scores_gradient(block.weights(block.scores()))

    def composite(self, *inputs: Tensor) -> Sequence[Tensor]:
        block = Block(*self._views(inputs), 0)
        return [block.scores_gradient(block.weights(block.scores())).tensor]

    def workspace(self, *inputs: Tensor) -> Sequence[Type]:
        return ()


@dataclass(frozen=True)
class OperandGradient(AttentionBackward):
    """Backward's operands -> the gradient of one `operand`: the scale, the cap or a leaf."""

    operand: int = field(kw_only=True)

    is_extra = True

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        own = inputs[self.operand]
        return [(own.shape, compute_dtype(own.dtype))]

    def rule(self, *shapes: Shape) -> Rule:
        rule = super().rule(*shapes)
        return replace(rule, results=(rule.operands[self.operand],))

    def workspace(self, *inputs: Tensor) -> Sequence[Type]:
        return ()

    def _term(self, block: Block) -> TensorView:
        op, parts = self.related(ScoresGradient), block.parts
        if self.causal and block.first:
            shape = (*parts.q.shape[:3], parts.k.shape[2])
            op, parts = op.at_positions(parts, *block.on.positions(shape, block.first))
        if is_tracing():  # for a higher derivative
            cotangent = TensorView(op.composite(*(own.tensor for own in parts.operands()))[0])
        else:
            cotangent = apply(op, *parts.operands())
        # A name of its own keeps it apart from other operands that are the same tensor.
        operands = block.parts.operands()
        own = operands[self.operand] = apply(Copy(), widened(operands[self.operand]))
        products, nodes = block.on.scores(parts.q, parts.k), current_builder().nodes
        start = len(nodes)
        scores = block._replace(parts=self.parts(operands)).scores(products)
        return plain_cotangent(nodes[start:], own, scores, cotangent)

    def _numpy_term(self, block: Block) -> np.ndarray:
        arrays = block.parts.operands()
        views = [Tensor(x.shape, x.dtype) for x in arrays]
        with Builder() as builder:
            parts = self.parts(list(map(TensorView, views)))
            term = self._term(block._replace(on=Views(), parts=parts)).tensor
        values = dict(zip(views, arrays, strict=True))
        for node in live_nodes(builder.nodes, [term]):
            (own,), value = node.outputs, node.op.numpy(*(values[t] for t in node.inputs))
            values[own] = np.asarray(value).astype(compute_dtype(own.dtype), copy=False)
        return np.asarray(values[term])

    def _total(self, on: Arrays, operands: Sequence[Any]) -> Any:
        shape, rows, total = operands[self.operand].shape, [], None
        for block in blocks(on, self.parts(operands), self.formula, self.causal):
            term = self._term(block) if isinstance(on, Views) else self._numpy_term(block)
            if shape and shape[2] > 1:
                rows.append(on.added(None, term, (*term.shape[:3], *shape[3:])))
            else:
                total = on.added(total, term, shape)
        return on.xp.concat(rows, axis=2) if rows else total

    def numpy(self, *arrays: np.ndarray) -> Any:
        return self._total(Arrays(), arrays)

    def composite(self, *inputs: Tensor) -> Sequence[Tensor]:
        return [self._total(Views(), list(map(TensorView, inputs))).tensor]


def with_portable_masks(trace: Trace, fusion: Fusion) -> Fusion:
    """Marks the attentions, forward and backward, whose dropout a composite repeats."""
    salts = trace.portable_masks - {()}

    def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        if isinstance(node.op, Attention) and node.op.salt in salts:
            return current_builder().emit(replace(node.op, portable=True), *inputs)
        return None

    return rewrite(fusion, visit) if salts else fusion
