"""`parallelize`: a PyTorch module on a mesh, as one plan forward and one backward."""

import copy
import functools
import inspect
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from fuser_dist import (
    CallError,
    DeviceMesh,
    Plan,
    ShardingError,
    world,
)
from fuser_dist.collectives.communicator import CALL, Intent
from fuser_dist.errors import public
from fuser_dist.models.decoder import CheckpointError
from fuser_dist.torch import weights
from fuser_dist.torch.choosing import chosen_specs, for_planning
from fuser_dist.torch.dtensors import layout_of
from fuser_dist.torch.engine import Engine
from fuser_dist.torch.generating import generating
from fuser_dist.torch.groups import torch_mesh
from fuser_dist.torch.layer import as_ours, whole
from fuser_dist.torch.state import State
from fuser_dist.torch.tensors import Borrower, on_torch_stream

_ENGINE = "_fuser_dist"  # the attribute of a parallel module that holds its `Engine`


class Parallel:
    """What `parallelize` adds to a module's own class."""

    @property
    def specs(self) -> dict[str, Any]:
        """Each parameter's spec, by its name. `parallelize` takes the same dict."""
        return dict(vars(self)[_ENGINE].specs)

    @property
    def input_specs(self) -> dict[str, Any]:
        return dict(vars(self)[_ENGINE].inputs)

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """This rank's forward plan for these arguments."""
        engine = vars(self)[_ENGINE]
        _, captured, tensors = engine.find(args, kwargs)
        described = [
            {
                name: for_planning(name, x, engine.mesh) if isinstance(x, DTensor) else x
                for name, x in own.items()
            }
            for own in captured.arguments(captured.inputs(tensors))
        ]
        plan: Plan = captured.jitted.plan(*described)
        return plan

    def full_state_dict(self) -> dict[str, Any]:
        """Whole tensors on the host, which the original module loads. Every rank must call it."""
        state, known = self.state_dict(keep_vars=True), dict[int, Any]()  # type: ignore[attr-defined]
        with on_torch_stream():
            borrowed = Borrower()
            for name, value in state.items():
                if torch.is_tensor(value):
                    if id(value) not in known:
                        is_cut = isinstance(value, DTensor)
                        full = whole(as_ours(value, borrowed), "cpu") if is_cut else value.detach()
                        known[id(value)] = full.to("cpu", copy=True)
                    state[name] = known[id(value)]
        return state  # type: ignore[no-any-return]


@functools.cache
def _parallel_class(base: Any) -> type:
    """It has the name of `base`, by which transformers looks up what a model may return."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @functools.wraps(base.forward)
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return vars(self)[_ENGINE].call("", *args, **kwargs)

    def generate(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        with generating(vars(self)[_ENGINE]):
            return base.generate(self, *args, **kwargs)

    members = {"forward": forward, "__module__": base.__module__, "__qualname__": base.__qualname__}
    if hasattr(base, "generate"):
        members["generate"] = functools.wraps(base.generate)(generate)
    return type(base.__name__, (Parallel, base), members)


def _cut_whole_tensors(module: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Lets `load_state_dict` take whole tensors. Each rank reads only its part of them."""
    engine = vars(module)[_ENGINE]
    for name, parameter in module.named_parameters(remove_duplicate=False):
        value: Any = state.get(prefix + name)
        if torch.is_tensor(value) and not isinstance(value, DTensor):
            if value.shape == parameter.shape:
                like = weights.described(name, parameter, *layout_of(parameter)[:2])
                state[prefix + name] = weights.distributed(like, engine.device_mesh, value.detach())


def _check(module: Any, mesh: Any, specs: Any, example: Any, inputs: Any) -> None:
    if not isinstance(module, torch.nn.Module) or isinstance(module, Parallel):
        raise CallError(f"parallelize takes a plain torch.nn.Module, got a {type(module).__name__}")
    if not isinstance(mesh, DeviceMesh):
        raise ShardingError(f"mesh must be a fuser_dist.DeviceMesh, got {mesh!r}")
    if not isinstance(specs, Mapping) and specs != "auto":
        raise ShardingError(
            f'specs must be a dict from patterns to specs, or "auto", got {specs!r}'
        )
    if specs == "auto" or example is not None:
        kinds = (tuple | list, Mapping)
        if (
            not isinstance(example, tuple | list)
            or len(example) != 2
            or not all(map(isinstance, example, kinds))
        ):
            raise CallError('example must be a pair (args, kwargs); specs="auto" needs it')
    if not isinstance(inputs, Mapping):
        raise ShardingError(f"inputs must be a dict from arguments' names to specs, got {inputs!r}")
    known = inspect.signature(module.forward).parameters
    if not any(own.kind is own.VAR_KEYWORD for own in known.values()):
        for name in inputs.keys() - known.keys():
            raise ShardingError(f"inputs has {name!r}, but forward takes {', '.join(known)}")


def _choose(engine: Engine, parameters: list[str], example: Any, memory_bytes: Any) -> Any:
    """The parameters' specs. The engine gets those of the arguments that are one plain tensor."""
    args, kwargs = example
    _, captured, tensors = engine.find(args, kwargs)
    arguments = {
        f"{name}[0]": name
        for name, value in engine.named_arguments(args, kwargs).items()
        if torch.is_tensor(value) and not isinstance(value, DTensor) and name not in engine.inputs
    }
    chosen = chosen_specs(captured, tensors, {*parameters, *arguments}, engine.mesh, memory_bytes)
    engine.inputs |= {
        name: chosen[key] for key, name in arguments.items() if any(chosen.get(key, ()))
    }
    engine.forget()
    return {name: chosen[name] for name in parameters if name in chosen}


@public
def parallelize(
    module: torch.nn.Module,
    mesh: DeviceMesh,
    specs: Mapping[str, Any] | str,
    example: tuple[Sequence[Any], Mapping[str, Any]] | None = None,
    inputs: Mapping[str, Any] | None = None,
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    memory_bytes: int | None = None,
) -> Any:
    """A copy of `module` on `mesh`, whose parameters are DTensors. Every rank must call it."""
    _check(module, mesh, specs, example, inputs or {})
    parameters = weights.names_of(module.named_parameters(remove_duplicate=False))
    parallel = copy.deepcopy(module, {id(x): x for x in State(module).tensors.values()})
    if checkpoint is None and any(tensor.is_meta for tensor, _ in parameters):
        checkpoint = getattr(module, "name_or_path", None) or None
    saved = checkpoint and weights.Saved(checkpoint, getattr(module, "base_model_prefix", ""))
    weights.fill_buffers(parallel, saved or None)

    engine = Engine(parallel, mesh, inputs or {})
    if isinstance(specs, str):
        specs = _choose(engine, [names[0] for _, names in parameters], example, memory_bytes)
    likes = weights.match_specs(parameters, mesh, specs)
    engine.specs = {names[0]: like.spec for (_, names), like in zip(parameters, likes, strict=True)}
    state = State(parallel)
    facts = {name: f"{x.dtype} of shape {list(x.shape)}" for name, x in state.tensors.items()}
    facts |= {f"the spec of {name}": str(spec) for name, spec in engine.specs.items()}
    world().agree(Intent({CALL: "parallelize", "the mesh": str(mesh), **facts}))()

    engine.device_mesh = torch_mesh(mesh)
    value = weights.as_on_rank_0(state.tensors)
    like_of = {id(tensor): like for (tensor, _), like in zip(parameters, likes, strict=True)}
    for tensor, names in weights.names_of(state.tensors.items()):
        if id(tensor) not in like_of:  # a buffer
            state.assign(dict.fromkeys(names, value(names[0]).to(engine.device, copy=True)))
            continue
        found = saved.find(names, tensor.shape) if saved else None
        if saved and not found and tensor.is_meta:
            raise CheckpointError(f"{checkpoint} lacks the tensor {names[0]}")
        cut = weights.distributed(like_of[id(tensor)], engine.device_mesh, found or value(names[0]))
        state.assign(dict.fromkeys(names, torch.nn.Parameter(cut, tensor.requires_grad)))

    for path, own in parallel.named_modules():
        if path and next(own.parameters(), None) is not None:
            call = functools.partial(Engine.call, engine, path)
            own.forward = functools.update_wrapper(call, own.forward)
    vars(parallel).pop("forward", None)
    vars(parallel)[_ENGINE], parallel.__class__ = engine, _parallel_class(module.__class__)
    parallel.register_load_state_dict_pre_hook(_cut_whole_tensors)
    return parallel
