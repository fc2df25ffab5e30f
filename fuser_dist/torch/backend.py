"""`torch.compile(backend="fuser_dist")`.

A graph runs as one plan if it can. A call that we lack runs in PyTorch, just as it was written,
and the stretches of the graph before and after it become plans of their own.
"""

import contextlib
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import fx

from fuser_dist.collectives.communicator import by_itself
from fuser_dist.errors import CallError, is_users, user_line, warn
from fuser_dist.torch.aten.table import Lacking
from fuser_dist.torch.captured import Captures, Placing
from fuser_dist.torch.recording import Recorder
from fuser_dist.torch.regions import checkpointed

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_TRANSFORMS = ("torch._C._functorch", "torch._functorch.predispatch", "torch.autograd.forward_ad")


def compile_graph(module: fx.GraphModule, example: Any, **settings: Any) -> Callable[..., Any]:
    if settings.get("options"):
        raise CallError(f"the backend fuser_dist takes no options, got {settings['options']}")
    for node in module.graph.nodes:
        if node.op == "call_function" and getattr(node.target, "__module__", "") in _TRANSFORMS:
            _tell("torch.func and forward mode", "the whole graph", node)
            return module.forward  # type: ignore[no-any-return]
    return _Graph(module).run


def _line(node: fx.Node) -> str:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    return (
        next((f"{path}:{line}" for path, line in frames[::-1] if is_users(path)), "") or user_line()
    )


def _tell(lacking: str, what: str, node: fx.Node) -> None:
    warn(f"fuser_dist lacks {lacking}, so {what} runs in PyTorch", _line(node))


def _is_switch(node: fx.Node) -> bool:
    """Whether it only sets a mode, such as autocast. Dynamo gives such a node no value."""
    related = (node, *node.all_input_nodes)
    return node.op == "call_function" and not any("example_value" in n.meta for n in related)


class _Stuck(Exception):
    def __init__(self, node: fx.Node, cause: Exception) -> None:
        name = getattr(node.target, "__name__", node.target)
        super().__init__(str(cause) if isinstance(cause, Lacking) else f"a translation of {name}")
        self.node = node


class _Stretch:
    """Consecutive nodes, as a function from the values that they read to those read later."""

    def __init__(self, module: fx.GraphModule, nodes: Sequence[fx.Node]) -> None:
        self.module, self.nodes, inside = module, nodes, set(nodes)
        sources = (source for node in nodes for source in node.all_input_nodes)
        self.reads = [source for source in dict.fromkeys(sources) if source not in inside]
        self.gives = [node for node in nodes if not inside.issuperset(node.users)]
        self.captures = Captures(self._record, Placing(), "a compiled graph")

    def _record(self, recorder: Recorder, values: list[Any]) -> tuple[list[Any], bool]:
        interpreter, grad_mode = _interpreter(self.module), torch.is_grad_enabled()
        interpreter.env.update(zip(self.reads, values, strict=True))
        waiting = iter(self.nodes)
        try:
            for node in waiting:
                recorder.line = _line(node)
                recomputes = getattr(node.target, "__name__", "") == "tag_activation_checkpoint"
                try:
                    with checkpointed(recorder) if recomputes else contextlib.nullcontext():
                        interpreter.env[node] = interpreter.run_node(node)
                except Exception as error:  # if the call is at fault, PyTorch will say so
                    raise _Stuck(node, error) from None
            return [interpreter.env[node] for node in self.gives], torch.is_grad_enabled()
        finally:
            for node in filter(_is_switch, waiting):  # leave the modes that were entered
                interpreter.env[node] = interpreter.run_node(node)
            torch.set_grad_enabled(grad_mode)

    def run(self, env: dict[fx.Node, Any]) -> None:
        captured, tensors = self.captures.find([env[node] for node in self.reads])
        values, grad_mode = captured(tensors)
        env.update(zip(self.gives, values, strict=True))
        torch.set_grad_enabled(grad_mode)


def _interpreter(module: fx.GraphModule) -> Any:
    return fx.Interpreter(module, garbage_collect_values=False)


class _Graph:
    def __init__(self, module: fx.GraphModule) -> None:
        self.module, self.told = module, set[str]()
        self.inputs = [node for node in module.graph.nodes if node.op == "placeholder"]
        *self.nodes, self.output = (n for n in module.graph.nodes if n.op != "placeholder")
        self.position = {node: i for i, node in enumerate(self.nodes)}
        self.stretches: dict[int, _Stretch] = {}  # by where they start
        self.eager: set[fx.Node] = set()
        # Dynamo passes a float that changes as a tensor, and takes it out again.
        self._leave_to_pytorch(
            node for node in self.nodes if node.target == "item" and node.args[0] in self.inputs
        )

    def run(self, *args: Any) -> Any:
        interpreter, start = _interpreter(self.module), 0
        env = interpreter.env = dict(zip(self.inputs, args, strict=True))
        while start < len(self.nodes):
            stop = self._step(interpreter, start)
            if stop < len(self.nodes):  # free what nothing reads any more
                for node in list(env):
                    if all(self.position.get(user, stop) < stop for user in node.users):
                        del env[node]
            start = stop
        return fx.map_arg(self.output.args[0], env.__getitem__)

    def _step(self, interpreter: Any, start: int) -> int:
        """Runs some of the nodes from `start` on, and says where it stopped."""
        nodes = self.nodes[start : start + 1]
        if nodes[0] not in self.eager:
            stretch = self._stretch(start)
            nodes = list(stretch.nodes)
            try:
                # Under a launcher, each process compiles its own model, as with any backend.
                with by_itself():
                    stretch.run(interpreter.env)
                return start + len(nodes)
            except _Stuck as stuck:
                self._tell_once(str(stuck), "that call", stuck.node)
                self._leave_to_pytorch([stuck.node])
                return start
            except Lacking as error:
                self._tell_once(str(error), "this part of the graph", nodes[0])
        for node in nodes:
            interpreter.env[node] = interpreter.run_node(node)
        return start + len(nodes)

    def _stretch(self, start: int) -> _Stretch:
        if start not in self.stretches:
            stops = [self.position[node] for node in self.eager if self.position[node] > start]
            nodes = self.nodes[start : min(stops, default=None)]
            self.stretches[start] = _Stretch(self.module, nodes)
        return self.stretches[start]

    def _leave_to_pytorch(self, nodes: Iterable[fx.Node]) -> None:
        """A mode may then begin before such a node and end after it, so PyTorch sets all modes."""
        self.eager.update(nodes)
        if self.eager:
            self.eager.update(filter(_is_switch, self.nodes))
        self.stretches = {
            start: own for start, own in self.stretches.items() if self.eager.isdisjoint(own.nodes)
        }

    def _tell_once(self, lacking: str, what: str, node: fx.Node) -> None:
        if lacking not in self.told:
            self.told.add(lacking)
            _tell(lacking, what, node)
