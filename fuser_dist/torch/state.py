"""What a module holds, and what its forward changes of that."""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_leaves

from fuser_dist.torch.aten.table import Lacking

_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module())) - {"training"}
_SIMPLE = frozenset((bool, int, float, str, type(None)))


class State:
    """The tensors of a module by their full names, and the settings that its forward may read."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._modules = dict(module.named_modules())
        self.tensors: dict[str, Any] = {}
        settings, holders = [], {}  # such as a configuration, which many modules share
        for path, own in self._modules.items():
            prefix, attributes = path and path + ".", vars(own)
            for table in (own._parameters, own._buffers):
                self.tensors.update({prefix + k: x for k, x in table.items() if x is not None})
            settings += [id(own), *own._forward_hooks, *own._forward_pre_hooks]
            for name, value in attributes.items():
                if type(value) in _SIMPLE:
                    settings.append(value)
                elif name in _OF_EVERY_MODULE:
                    continue
                elif isinstance(value, torch.Tensor):
                    self.tensors[prefix + name] = value
                elif not callable(value):
                    holders[id(value)] = value
        for holder in holders.values():
            values = (
                holder
                if type(holder) in (tuple, list)
                else getattr(holder, "__dict__", {}).values()
            )
            settings += [value for value in values if type(value) in _SIMPLE]
        self.settings: Hashable = tuple(settings)

    def assign(self, tensors: dict[str, Any]) -> None:
        for full, tensor in tensors.items():
            path, _, name = full.rpartition(".")
            own = self._modules[path]
            next((t for t in (own._parameters, own._buffers) if name in t), vars(own))[name] = (
                tensor
            )

    @contextlib.contextmanager
    def holding(self, stand_ins: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """In the block the module holds these. Yields a dict that gets the tensors it assigned."""
        assigned: dict[str, Any] = {}
        self.assign(stand_ins)
        try:
            yield assigned
        finally:
            after = State(self._modules[""]).tensors
            assigned.update({k: x for k, x in after.items() if x is not stand_ins.get(k)})
            self.assign(dict.fromkeys(assigned) | self.tensors)
        self._refuse_kept(list(stand_ins.values()))

    def _refuse_kept(self, stand_ins: Sequence[Any]) -> None:
        known = set(map(id, stand_ins))
        for path, own in self._modules.items():
            for name in vars(own).keys() - _OF_EVERY_MODULE:
                leaves = tree_leaves(vars(own)[name])
                if any(isinstance(x, FakeTensor) and id(x) not in known for x in leaves):
                    raise Lacking(
                        f"a way to keep tensors in {path and path + '.'}{name}: return them"
                    )
