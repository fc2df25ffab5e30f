"""Undoes what models do to suit PyTorch's attention kernels, so that ours can do less.

Under tracing, a model often spells out a mask that is only causal, and then also repeats its key
heads. Any other mask stays the expression that made it.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from fuser_dist.torch.aten.table import aten
from fuser_dist.torch.translation import evaluate
from fuser_dist.torch.values import Value

if TYPE_CHECKING:
    from fuser_dist.torch.recording import Recorder

_KEEPS_ALL, _CAUSAL = 1, 2
_SAME_VALUES = (aten.clone.default, aten.alias.default)
_RESHAPES = (aten.view.default, aten._unsafe_view.default)


def plainer_attention(
    recorder: "Recorder",
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    dropout_p: float = 0.0,
    causal: bool = False,
    **options: Any,
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Other arguments for `scaled_dot_product_attention`, with the same result."""
    if mask is not None and not causal and mask.shape[-2:] == (q.shape[-2], k.shape[-2]):
        verdict = _verdict(recorder, mask)
        mask, causal = None if verdict else mask, verdict == _CAUSAL
    sources = [_unrepeated(recorder.node(x)) for x in (k, v)]
    heads = {node and node.meta["like"].shape[1] for node in sources}
    if None not in heads and len(heads) == 1 and q.shape[:2] == k.shape[:2]:
        options["enable_gqa"] = True
        k, v = (_tensor_of(recorder, node, q) for node in sources)
    return (q, k, v, mask, dropout_p, causal), options


def _verdict(recorder: "Recorder", mask: Any) -> int:
    node = recorder.node(mask)
    while node.target in _SAME_VALUES:
        node = node.args[0]
    if node.meta["known"] and node not in recorder.verdicts:
        with recorder:
            is_bool = mask.dtype == torch.bool
            keeps = mask if is_bool else mask == 0
            drops = ~mask if is_bool else mask <= torch.finfo(mask.dtype).min
            below = torch.ones(mask.shape[-2:], dtype=torch.bool, device=mask.device).tril()
            tests = torch.stack([keeps.all(), torch.where(below, keeps, drops).all()])
        keeps_all, is_causal = evaluate(recorder.node(tests))
        is_causal &= mask.shape[-1] == mask.shape[-2]
        recorder.verdicts[node] = _KEEPS_ALL if keeps_all else _CAUSAL if is_causal else 0
    return recorder.verdicts.get(node, 0)


def _unrepeated(node: fx.Node) -> fx.Node | None:
    """`x`, if the node is `x[:, :, None].expand(b, h, g, t, d).reshape(b, h * g, t, d)`."""
    merged = node.meta["like"].shape
    if node.target not in _RESHAPES or len(merged) != 4:
        return None
    while node.target in (*_RESHAPES, *_SAME_VALUES):
        node = node.args[0]
    if node.target is not aten.expand.default or len(node.meta["like"].shape) != 5:
        return None
    b, h, g, t, d = node.meta["like"].shape
    node = node.args[0]
    while node.target in (aten.slice.Tensor, *_SAME_VALUES) and (
        node.args[0].meta["like"] == node.meta["like"]
    ):
        node = node.args[0]
    fits = merged == (b, h * g, t, d) and node.meta["like"].shape == (b, h, 1, t, d)
    if fits and node.target is aten.unsqueeze.default:
        source: fx.Node = node.args[0]
        return source if source.meta["like"].shape == (b, h, t, d) else None
    return None


def _tensor_of(recorder: "Recorder", node: Any, like: Any) -> Any:
    tensor = like.new_empty(node.meta["like"].shape)
    recorder.bind(tensor, Value(node, tensor))
    return tensor
