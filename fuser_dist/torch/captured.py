"""PyTorch code as a jitted function under autograd, with the effects that its caller can see."""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from fuser_dist import ShardedArray, TensorView, ops
from fuser_dist.collectives.communicator import world
from fuser_dist.frontend.jit import MOST_SIGNATURES, Jitted
from fuser_dist.ops.trace import current_trace
from fuser_dist.torch import regions
from fuser_dist.torch.aten.table import Lacking, aten
from fuser_dist.torch.attention import simplify_attention
from fuser_dist.torch.layer import call_with_autograd, whole
from fuser_dist.torch.objects import Skeleton, take_apart
from fuser_dist.torch.recording import Recorder, is_plain
from fuser_dist.torch.translation import ancestors, translate
from fuser_dist.torch.values import Value, is_unseen, varies

_SEED = "the seed"


class Placing:
    """Where the tensors of a function lie. By default, whole and on their own devices."""

    device: Any = None  # of all tensors, if they share one
    like_eager = True  # whether results have eager mode's strides, and share memory as there

    def takes(self, tensor: Any) -> bool:
        return is_plain(tensor)

    def names(self, arguments: Any, tensors: Sequence[Any]) -> list[str]:
        return [f"tensor {i}" for i in range(len(tensors))]

    def argument(self, name: str, view: TensorView) -> TensorView:
        return view

    def result(self, array: ShardedArray, device: Any, waits: bool) -> Any:
        return whole(array, device, waits)

    def write(self, tensor: Any, new: Any) -> None:
        tensor.copy_(new)


class Captured:
    """One recording of `function(recorder, arguments)`, for arguments of one signature."""

    def __init__(
        self, function: Any, placing: Placing, name: str, skeleton: Skeleton, tensors: Sequence[Any]
    ) -> None:
        recorder, self.placing = Recorder(), placing
        self._taken = [i for i, x in enumerate(tensors) if placing.takes(x)]
        fakes = [recorder.input(x, placing.device) if placing.takes(x) else x for x in tensors]
        arguments = skeleton.with_tensors(fakes)
        names = placing.names(arguments, fakes)
        with regions.recording(recorder):
            self._results, results = take_apart(function(recorder, arguments))
            # A tensor that we cannot take may still pass through.
            passing = {id(x): i - len(tensors) for i, x in enumerate(tensors) if x is fakes[i]}
            values = [passing.get(id(x)) or recorder.value(x) for x in results]
            for i in self._taken:
                recorder.value(fakes[i])  # it raises if its data was replaced
        self.closed_over = recorder.closed_over
        self.names = [names[i] for i in self._taken]
        self.names += [f"closed-over tensor {i}" for i in range(len(self.closed_over))]
        self._inputs = recorder.input_nodes
        self._written = [i for i, value in enumerate(recorder.inputs) if value.writes]
        self._plan_results(recorder, values)

        self._nodes = [recorder.tape.read(value) for value in self._outputs]
        # Autograd must see a write to an input, unless the program hid it, as under `no_grad`.
        self._seen = []
        for output, i in enumerate(self._written):
            new, old = self._nodes[output], self._inputs[i]
            self._seen.append((varies(new) or varies(old)) and not is_unseen(new, old))
            self._nodes[output] = new if self._seen[-1] else recorder.tape.detach(new)
        simplify_attention(recorder.tape, self._nodes)
        needed = ancestors(self._nodes)
        self.is_random = any(node.meta["draws"] for node in needed)
        self._used = sorted({*self._written, *self._among_inputs(needed)})
        self._varying = [i for i, node in enumerate(self._nodes) if varies(node)]
        self._reached = functools.cache(self._reach)
        self._varied = self._reached(tuple(range(len(self._varying))))[0]
        self._waits = False  # for the error of a bad index, once `_traced` has seen a check
        self.jitted = Jitted(self._traced)
        self.jitted.__name__ = name  # type: ignore[attr-defined]

    def _plan_results(self, recorder: Recorder, results: Sequence[Value | int]) -> None:
        """Chooses what the plan gives: the written inputs, and what the results are made from.

        A result that shares memory with an input or another result is a view, taken by PyTorch.
        """
        inputs = {value: i for i, value in enumerate(recorder.inputs)}
        sharers = Counter(value.root for value in results if isinstance(value, Value))
        outputs = dict.fromkeys(recorder.inputs[i] for i in self._written)
        self._recipes: list[tuple[int, list[Any]]] = []  # from the inputs and then the outputs
        for value in results:
            if isinstance(value, int):
                self._recipes.append((value, []))
                continue
            is_shared = value.root in inputs or sharers[value.root] > 1
            source = value.root if is_shared and self.placing.like_eager else value
            views = value.views() if source is not value else []
            if source not in inputs:
                outputs.setdefault(source)
            at = inputs[source] if source in inputs else len(inputs) + list(outputs).index(source)
            self._recipes.append((at, views))
        self._outputs = list(outputs)
        self._orders = [
            sorted(range(len(value.strides)), key=lambda i: -value.strides[i])
            if self.placing.like_eager and 0 not in value.strides
            else list(range(len(value.strides)))
            for value in outputs
        ]

    def _among_inputs(self, nodes: Sequence[Any]) -> list[int]:
        found = set(nodes)
        return [i for i, node in enumerate(self._inputs) if node in found]

    def _reach(self, present: tuple[int, ...]) -> tuple[set[str], frozenset[int]]:
        """The inputs that get a gradient from these varying outputs, and the outputs to skip."""
        fixed = [node for node in self._nodes[0].graph.nodes if not varies(node)] if present else []
        reached = ancestors([self._nodes[self._varying[i]] for i in present], fixed)
        unused = frozenset(range(len(self._varying))).difference(present)
        # A user's backward gets zeros for its unused results, and may make something of them.
        if any(n.target is regions.with_backward and n.meta["like"][1:] for n in reached):
            unused = frozenset()
        return {self.names[i] for i in self._among_inputs(reached)}, unused

    def _traced(self, varied: dict[str, Any], fixed: dict[str, Any]) -> tuple[list[Any], list[Any]]:
        """The outputs that have a gradient, and the others. Axes come in the order of memory."""
        views = varied | fixed
        given = {
            self._inputs[i]: self.placing.argument(self.names[i], views[self.names[i]])
            for i in self._used
        }
        outputs = translate(self._nodes, given, views.get(_SEED))
        for output, i in enumerate(self._written):
            outputs[output] = ops.placement.follow(outputs[output], views[self.names[i]])
        outputs = [ops.permute_dims(*pair) for pair in zip(outputs, self._orders, strict=True)]
        self._waits = not self._varying and any(n.op.can_fail for n in current_trace().nodes)
        others = [x for i, x in enumerate(outputs) if i not in self._varying]
        return [outputs[i] for i in self._varying], others

    def inputs(self, tensors: Sequence[Any]) -> list[Any]:
        return [*(tensors[i] for i in self._taken), *self.closed_over]

    def arguments(
        self, inputs: Sequence[Any], seed: int = 0
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Those of `jitted`: the inputs that get a gradient, and the others."""
        varied: dict[str, Any] = {}
        fixed = {_SEED: seed} if self.is_random else {}
        for i in self._used:
            (varied if self.names[i] in self._varied else fixed)[self.names[i]] = inputs[i]
        return varied, fixed

    def __call__(self, tensors: Sequence[Any]) -> Any:
        inputs = self.inputs(tensors)
        outputs = self._run(inputs) if self._outputs else []
        for i, new, is_seen in zip(self._written, outputs, self._seen, strict=False):
            with torch.set_grad_enabled(is_seen):
                self.placing.write(inputs[i], new)
        sources, results = [*inputs, *outputs, *tensors], []
        for at, views in self._recipes:
            results.append(sources[at])
            for op, *args in views:
                results[-1] = op(results[-1], *args)
        return self._results.with_tensors(results)

    def _run(self, inputs: Sequence[Any]) -> list[Any]:
        inputs = list(inputs)
        if self._written:
            _refuse_shared(inputs, self._written)
        order = [*self._varying, *(i for i in range(len(self._nodes)) if i not in self._varying)]
        devices = [self._outputs[i].device for i in order]
        with torch.set_grad_enabled(bool(self._varying)):
            for i in self._written if self._varying else ():
                inputs[i] = inputs[i].clone()  # backward may read what it held before
            varying, others = call_with_autograd(
                self.jitted,
                *self.arguments(inputs, _new_seed() if self.is_random else 0),
                lambda i, array: self.placing.result(array, devices[i], self._waits),
                self._reached,
            )
            outputs = dict(zip(order, varying + others, strict=True))
            return [_restored(outputs[i], own) for i, own in enumerate(self._orders)]


def _restored(tensor: Any, order: list[int]) -> Any:
    return (
        tensor
        if order == sorted(order)
        else aten.permute(tensor, [*map(order.index, sorted(order))])
    )


def _new_seed() -> int:
    """From PyTorch's generator, so that `torch.manual_seed` decides it. Rank 0's serves all."""
    seed = int(torch.randint(2**62, (), device="cpu"))
    return int(world().allgather(seed)[0]) if world().size > 1 else seed


def _refuse_shared(inputs: Sequence[Any], written: Sequence[int]) -> None:
    storages = [x.untyped_storage()._cdata for x in inputs]
    if any(storages.count(storages[i]) > 1 for i in written):
        raise Lacking("a change in place to a tensor that shares memory with another argument")


class Captures:
    """The recordings of one function, which is recorded again for each new signature."""

    def __init__(
        self, function: Callable[[Recorder, Any], Any], placing: Placing, name: str
    ) -> None:
        self._record = functools.partial(Captured, function, placing, name)
        self._known: dict[Hashable, Captured] = {}

    def find(self, arguments: Any, settings: Hashable = None) -> tuple[Captured, list[Any]]:
        """The recording for these arguments, and their tensors."""
        skeleton, tensors = take_apart(arguments)
        key = skeleton.key, settings, _modes(), *map(_kind, tensors)
        captured = self._known.get(key)
        if captured is None:
            captured = self._known[key] = self._record(skeleton, tensors)
            if len(self._known) > MOST_SIGNATURES:
                del self._known[next(iter(self._known))]
        return captured, tensors


def _kind(x: Any) -> Any:
    if x.layout != torch.strided or x.is_nested:
        return x.layout
    return type(x), x.shape, x.stride(), x.dtype, x.device, x.requires_grad, x.is_neg()


def _modes() -> Hashable:
    casts = [torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cpu", "cuda")]
    return torch.is_grad_enabled(), torch.get_default_dtype(), *casts
