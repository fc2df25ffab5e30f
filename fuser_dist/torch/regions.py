"""Records what PyTorch says through autograd: checkpoints, and functions with their own backward.

Neither passes through the dispatcher, so their entry points are replaced while a thread records.
"""

import contextlib
import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch.autograd.function import FunctionCtx, _SingleLevelFunction
from torch.utils import checkpoint

from fuser_dist import custom_vjp, ops
from fuser_dist.torch.aten.table import Lacking, own_entry
from fuser_dist.torch.recording import Recorder
from fuser_dist.torch.translation import ancestors, item, translate
from fuser_dist.torch.values import Value, like_of, varies

_one_at_a_time = threading.RLock()
_regions = itertools.count(1)


@contextlib.contextmanager
def recording(recorder: Recorder) -> Iterator[None]:
    thread, generator = threading.get_ident(), checkpoint._checkpoint_without_reentrant_generator

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return super(_SingleLevelFunction, cls).apply(*args, **kwargs)
        if cls is checkpoint.CheckpointFunction:
            with checkpointed(recorder):
                return args[0](*args[2:])
        return _apply(recorder, cls, args, kwargs)

    def region(*args: Any, **kwargs: Any) -> Iterator[None]:
        if threading.get_ident() != thread:
            yield from generator(*args, **kwargs)
            return
        with checkpointed(recorder):
            yield

    with (
        _one_at_a_time,
        mock.patch.object(_SingleLevelFunction, "apply", classmethod(apply)),
        mock.patch.object(checkpoint, generator.__name__, region),
        mock.patch.object(torch.compiler, "_is_compiling_flag", True),
        mock.patch.object(torch.backends.mha, "_is_fastpath_enabled", False),  # one opaque op
        recorder.recording(),
    ):
        yield


@contextlib.contextmanager
def checkpointed(recorder: Recorder) -> Iterator[None]:
    outer = recorder.tape.region
    recorder.tape.region = outer or next(_regions)
    try:
        yield
    finally:
        recorder.tape.region = outer


class _Context(FunctionCtx):  # type: ignore[misc]
    to_save: Sequence[Any] = ()
    non_differentiable: Sequence[Any] = ()
    dirty_tensors: Sequence[Any] = ()

    @property
    def saved_tensors(self) -> Sequence[Any]:
        return self.to_save


def _apply(recorder: Recorder, cls: Any, args: Sequence[Any], kwargs: Any) -> Any:
    """Records forward and backward at once, and joins them in one node."""
    tape, context = recorder.tape, _Context()
    nodes = [recorder.node(x) if torch.is_tensor(x) else None for x in args]
    context.needs_input_grad = tuple(node is not None and varies(node) for node in nodes)
    with torch.no_grad():
        if cls.setup_context is _SingleLevelFunction.setup_context:
            result = cls.forward(context, *args, **kwargs)
        else:
            result = cls.forward(*args, **kwargs)
            cls.setup_context(context, tuple(args), result)
    if not torch.is_grad_enabled() or not any(context.needs_input_grad):
        return result
    if context.dirty_tensors:
        raise Lacking(f"{cls.__name__}, an autograd.Function that changes its arguments")

    results = list(result) if isinstance(result, tuple) else [result]
    fixed = {id(x) for x in context.non_differentiable}
    chosen = [
        i
        for i, x in enumerate(results)
        if torch.is_tensor(x) and x.is_floating_point() and id(x) not in fixed
    ]
    outputs = [tape.detach(recorder.node(results[i])) for i in chosen]
    cotangents = [torch.zeros_like(x) if torch.is_tensor(x) else None for x in results]
    seeds = [tape.input(like_of(results[i]), False) for i in chosen]
    for i, seed in zip(chosen, seeds, strict=True):
        recorder.bind(cotangents[i], Value(seed, cotangents[i]))
    with torch.no_grad(), torch.autocast(results[chosen[0]].device.type, enabled=False):
        backward = cls.vjp if cls.backward is _SingleLevelFunction.backward else cls.backward
        grads = backward(context, *cotangents)
    triples = zip(nodes, grads if isinstance(grads, tuple | list) else [grads], strict=False)
    given = [(x, recorder.node(g)) for x, g in triples if g is not None and x and varies(x)]

    rule = _Backward(seeds, [g for _, g in given])
    likes = [node.meta["like"] for node in outputs]
    joined = tape.emit(with_backward, [rule, [x for x, _ in given], outputs, rule.saved], likes)
    for number, i in enumerate(chosen):
        results[i] = torch.empty_like(results[i])
        part = tape.emit(item, [joined, number], likes[number])
        recorder.bind(results[i], Value(part, results[i]))
    return tuple(results) if isinstance(result, tuple) else results[0]


class _Backward:
    """The nodes from cotangents to gradients. `saved` has those of forward that they read."""

    def __init__(self, cotangents: list[fx.Node], grads: list[fx.Node]) -> None:
        self.cotangents, self.grads = cotangents, grads
        before = [
            node for node in ancestors(grads) if node < cotangents[0] or node.op == "placeholder"
        ]
        late = ancestors(grads, before)
        read = [*grads, *(source for node in late for source in node.all_input_nodes)]
        self.saved = sorted(set(read) & set(before) - set(cotangents))
        for node in late:
            node.meta["region"] = 0


@own_entry
def with_backward(rule: _Backward, inputs: Any, outputs: Any, saved: Any, *, seed: Any) -> Any:
    def backward(residuals: Any, cotangents: Any) -> Any:
        known = zip([*rule.saved, *rule.cotangents], [*residuals, *cotangents], strict=True)
        grads = zip(translate(rule.grads, dict(known), seed), inputs, strict=True)
        return [_summed_to(g, x) for g, x in grads], None, None

    joined = custom_vjp(lambda inputs, outputs, saved: outputs)
    joined.defvjp(lambda inputs, outputs, saved: (outputs, saved), backward)
    return joined(list(inputs), list(outputs), list(saved))


def _summed_to(grad: Any, x: Any) -> Any:
    """Autograd lets a backward leave its gradient broadcast, and in another dtype."""
    aligned = (1,) * (grad.ndim - x.ndim) + x.shape
    axes = [i for i, extent in enumerate(aligned) if extent != grad.shape[i]]
    return ops.astype(ops.reshape(ops.sum(grad, axes), x.shape), x.dtype)
