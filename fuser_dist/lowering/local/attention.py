"""Offers generated attention, wherever cuDNN cannot run or is slower."""

import os
from collections.abc import Sequence

from fuser_dist.codegen.attention_op import GeneratedAttention, is_stored_mask
from fuser_dist.codegen.schedulers.attention_tiles import (
    FEW_QUERIES,
    LARGEST_HEAD,
    Form,
    choose_tilings,
)
from fuser_dist.codegen.tile_instructions import TILE_ARCH
from fuser_dist.errors import BackendError
from fuser_dist.ir.dtypes import HALVES
from fuser_dist.ir.fusion import current_builder
from fuser_dist.ir.library import LibraryOp
from fuser_dist.ir.nodes import Node, Tensor
from fuser_dist.ir.target import Target
from fuser_dist.lowering.local.offers import Offer, Surroundings
from fuser_dist.ops.attention_op import Attention

_SETTINGS = ("auto", "generated", "library", "mma")
_LEAST_ARCH = 80
_FEW_KEYS = 256  # with more, few queries gain by sharing tiles and by splitting the keys
_LEAST_ROWS = 128  # for each multiprocessor: one tile
_LONG_CAUSAL = 2048  # keys, from which a generated forward is faster than cuDNN's
_SHORT, _SHORT_CAUSAL = 1024, 8192  # keys, up to which a generated backward is
_MOST_ROWS = 2**30  # of all heads together, so that items are numbered in 32 bits


def _setting() -> str:
    setting = os.environ.get("FUSER_DIST_ATTENTION") or "auto"
    if setting not in _SETTINGS:
        raise BackendError(f"FUSER_DIST_ATTENTION is {setting!r}; it may be {', '.join(_SETTINGS)}")
    return setting


def offer_attention(node: Node, around: Surroundings) -> Offer | str | None:
    """With dropout, backward must draw as forward did. So both get the same answer."""
    op, target = node.op, around.target
    if not isinstance(op, Attention) or op.is_extra or target.backend == "cpu":
        return None
    setting, (q, k, v) = _setting(), node.inputs[:3]
    if setting == "library":
        return "FUSER_DIST_ATTENTION asks for libraries"
    if target.arch < _LEAST_ARCH or q.dtype not in HALVES:
        return "a generated attention needs half precision, and sm_80 or later"
    if any(size % 8 or size > LARGEST_HEAD for size in (q.shape[3], v.shape[3])):
        return f"a generated attention needs head sizes that are multiples of 8, to {LARGEST_HEAD}"
    if max(q.size // q.shape[3], k.size // k.shape[3]) > _MOST_ROWS:
        return f"a generated attention takes at most {_MOST_ROWS} queries and keys"
    form = Form(
        k.shape[0],
        k.shape[1],
        q.shape[1] // k.shape[1],
        q.shape[2],
        k.shape[2],
        k.shape[3],
        v.shape[3],
        has_mask=op.causal or op.formula.keep is not None or is_stored_mask(op, node.inputs),
        has_bias=op.formula.bias is not None,
        has_dropout=op.dropout_p != 0,
        warp_groups=target.arch == TILE_ARCH and setting != "mma",
    )
    if setting == "auto" and _library_wins(op, node, form, target):
        return "cuDNN is as fast as a generated attention"
    found = choose_tilings(form, target)
    if found is None:
        return "a generated attention's tiles do not fit this GPU's shared memory"
    tilings = tuple(found[1:] if op.is_backward else found[:1])

    types = tuple((tensor.shape, tensor.dtype) for tensor in node.inputs)
    parts = op.parts(range(len(types)))
    stored = {parts.q, parts.k, parts.v, *range(len(types) - 3 * op.is_backward, len(types))}
    makers = tuple(
        maker if i not in stored and maker and (maker.ramp or maker.fill is not None) else None
        for i, maker in enumerate(tensor.op for tensor in node.inputs)
    )
    sizes = ", ".join(f"{tiling.rows}x{tiling.columns}" for tiling in tilings)
    note = f"generated in {sizes} tiles, on {'wgmma' if form.warp_groups else 'mma.sync'}"
    call = GeneratedAttention(op, types, makers, form, tilings, notes=(note,))

    def emit(own: LibraryOp, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        return current_builder().emit(own, *operands, shardings=[t.sharding for t in node.outputs])

    return Offer(call, (node,), call.taken(node.inputs), node.outputs, emit)


def _library_wins(op: Attention, node: Node, form: Form, target: Target) -> bool:
    if op.library in target.missing or op.refusal(target, *node.inputs):
        return False
    if form.queries <= FEW_QUERIES:
        return form.keys <= _FEW_KEYS
    rows = form.batch * form.key_heads * form.group * form.queries
    is_small = rows < _LEAST_ROWS * target.multiprocessors
    if is_small or form.has_dropout or form.queries != form.keys or not form.warp_groups:
        return True
    # Our backward has seven products to cuDNN's five, but no pass that clears or converts sums.
    if op.is_backward:
        return form.keys > (_SHORT_CAUSAL if op.causal else _SHORT)
    return not op.causal or form.keys < _LONG_CAUSAL
