"""`parallelize`: a PyTorch module on a mesh, as one plan forward and one backward."""

import copy
import functools
import inspect
import os
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from fuser_dist import (
    CallError,
    DeviceMesh,
    FuserError,
    Plan,
    ShardedArray,
    ShardingError,
    TensorView,
    TraceError,
    ops,
    world,
)
from fuser_dist.collectives.communicator import CALL, Intent
from fuser_dist.errors import public
from fuser_dist.models.decoder import CheckpointError
from fuser_dist.torch import weights
from fuser_dist.torch.aten.table import Lacking
from fuser_dist.torch.captured import Captured, Captures, Placing
from fuser_dist.torch.dtensors import layout_of, nearest_dtensor
from fuser_dist.torch.groups import torch_mesh
from fuser_dist.torch.layer import as_ours, summed, whole
from fuser_dist.torch.objects import take_apart
from fuser_dist.torch.recording import Recorder, is_plain, model_line
from fuser_dist.torch.state import State
from fuser_dist.torch.tensors import backend_device, on_torch_stream

_ENGINE = "_fuser_dist"  # the attribute of a parallel module that holds its `_Engine`


class _Engine(Placing):
    """Records and runs the forward of one module. Arguments are named as `inputs` names them."""

    like_eager = False

    def __init__(self, module: Any, mesh: DeviceMesh, inputs: Mapping[str, Any]) -> None:
        self.module, self.forward, self.mesh = module, module.forward, mesh
        self.signature, self.inputs = inspect.signature(self.forward), dict(inputs)
        self.specs: dict[str, Any] = {}
        self.device, self.device_mesh = backend_device(), None
        self.captures = Captures(self._run, self, type(module).__name__)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Engine":
        """The copy of a module makes its own recordings."""
        twin = copy.copy(self)
        twin.module, twin.forward = copy.deepcopy((self.module, self.forward), memo)
        twin.captures = Captures(twin._run, twin, type(self.module).__name__)
        return twin

    def named_arguments(self, args: Any, kwargs: Any) -> dict[str, Any]:
        try:
            named = dict(self.signature.bind(*args, **kwargs).arguments)
        except TypeError as error:
            raise CallError(f"{type(self.module).__name__}.forward: {error}") from None
        rest = [
            k for k in named if self.signature.parameters[k].kind is inspect.Parameter.VAR_KEYWORD
        ]
        return named.pop(rest[0]) | named if rest else named

    def takes(self, tensor: Any) -> bool:
        return isinstance(tensor, DTensor) or is_plain(tensor)

    def names(self, arguments: Any, tensors: Sequence[Any]) -> list[str]:
        held, args, kwargs = arguments
        names = {id(tensor): name for name, tensor in reversed(held.items())}
        for name, value in self.named_arguments(args, kwargs).items():
            for i, tensor in enumerate(take_apart(value)[1]):
                if name in self.inputs or id(tensor) not in names:
                    names[id(tensor)] = f"{name}[{i}]"
        return [names[id(tensor)] for tensor in tensors]

    def argument(self, name: str, view: TensorView) -> TensorView:
        if name in self.specs:
            is_placed = view.mesh is not None and view.spec == self.specs[name]
            return view if is_placed else ops.reshard(view, self.specs[name], self.mesh)
        name, is_argument, _ = name.partition("[")
        if not is_argument or name not in self.inputs or view.mesh is not None:
            return view
        try:
            return ops.reshard(view, self.inputs[name], self.mesh)
        except FuserError as error:
            raise ShardingError(f"inputs[{name!r}]: {error.message}") from None

    def result(self, array: ShardedArray, device: Any) -> Any:
        if array.type.sharding.cut_axes:
            return nearest_dtensor(array, self.device_mesh)
        return whole(array, self.device)

    def write(self, tensor: Any, new: Any) -> None:
        if isinstance(tensor, DTensor) and not isinstance(new, DTensor):
            new = DTensor.from_local(new, tensor.device_mesh)
        tensor.copy_(new)

    def _run(self, recorder: Recorder, arguments: Any) -> Any:
        """The result, the tensors that the module assigned, and the arguments that it changed."""
        held, args, kwargs = arguments
        given = [*args, *kwargs.values()]
        before = [take_apart(value) for value in given]
        with State(self.module).holding(held) as assigned:
            result = self.forward(*args, **kwargs)
        changed = {}
        for i, (skeleton, tensors) in enumerate(before):
            now, holds = take_apart(given[i])
            if now.key != skeleton.key or [*map(id, holds)] != [*map(id, tensors)]:
                changed[i] = given[i]
        return result, assigned, changed

    def find(self, args: Any, kwargs: Any) -> tuple[State, Captured, list[Any]]:
        state = State(self.module)
        try:
            captured, tensors = self.captures.find((state.tensors, args, kwargs), state.settings)
        except FuserError:
            raise
        except Exception as error:
            line = model_line(reversed(list(traceback.walk_tb(error.__traceback__))))
            cause = f"fuser_dist lacks {error}" if isinstance(error, Lacking) else repr(error)
            raise TraceError(
                f"{type(self.module).__name__} cannot be captured: {cause}",
                None if line == "<unknown>" else line,
            ) from error
        return state, captured, [summed(tensor) for tensor in tensors]

    def __call__(self, args: Any, kwargs: Any) -> Any:
        state, captured, tensors = self.find(args, kwargs)
        for name, tensor in state.tensors.items():
            if tensor.is_meta:
                raise TraceError(f"{name} is on the meta device: give parallelize a checkpoint")
        try:
            result, assigned, changed = captured(tensors)
        except Lacking as error:
            raise TraceError(f"fuser_dist lacks {error}") from None
        state.assign(assigned)
        given = [*args, *kwargs.values()]
        for i, new in changed.items():
            _become(given[i], new)
        return result


def _become(old: Any, new: Any) -> None:
    """Gives an argument, such as a cache, the contents that forward left in its copy."""
    if isinstance(old, list):
        old[:] = new
    elif isinstance(old, dict):
        old.clear()
        old.update(new)
    elif isinstance(old, tuple):
        for pair in zip(old, new, strict=True):
            _become(*pair)
    elif hasattr(old, "__dict__") and old is not new:
        vars(old).update(vars(new))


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
        _, captured, tensors = vars(self)[_ENGINE].find(args, kwargs)
        return captured.jitted.plan(*_described(captured, tensors))  # type: ignore[no-any-return]

    def full_state_dict(self) -> dict[str, Any]:
        """Whole tensors on the host, which the original module loads. Every rank must call it."""
        state, known = self.state_dict(keep_vars=True), dict[int, Any]()  # type: ignore[attr-defined]
        with on_torch_stream():
            for name, value in state.items():
                if torch.is_tensor(value):
                    if id(value) not in known:
                        is_cut = isinstance(value, DTensor)
                        full = whole(as_ours(value), "cpu") if is_cut else value.detach()
                        known[id(value)] = full.to("cpu", copy=True)
                    state[name] = known[id(value)]
        return state  # type: ignore[no-any-return]


def _described(captured: Captured, tensors: Sequence[Any]) -> Any:
    """The arguments of the jitted function, for planning."""

    def describe(name: str, x: Any) -> Any:
        return weights.described(name, x, *layout_of(x)[:2]) if isinstance(x, DTensor) else x

    arguments = captured.arguments(captured.inputs(tensors))
    return [{name: describe(name, x) for name, x in own.items()} for own in arguments]


@functools.cache
def _parallel_class(base: Any) -> type:
    """It has the name of `base`, by which transformers looks up what a model may return."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @functools.wraps(base.forward)
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return vars(self)[_ENGINE](args, kwargs)

    members = {"forward": forward, "__module__": base.__module__, "__qualname__": base.__qualname__}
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
    parallel = copy.deepcopy(module, {id(tensor): tensor for tensor, _ in parameters})
    if checkpoint is None and any(tensor.is_meta for tensor, _ in parameters):
        checkpoint = getattr(module, "name_or_path", None) or None
    saved = checkpoint and weights.Saved(checkpoint, getattr(module, "base_model_prefix", ""))
    weights.fill_buffers(parallel, saved or None)

    engine = _Engine(parallel, mesh, inputs or {})
    if isinstance(specs, str):
        raise CallError('specs="auto" is not available yet')
    likes = weights.match_specs(parameters, mesh, specs)
    engine.specs = {names[0]: like.spec for (_, names), like in zip(parameters, likes, strict=True)}
    state = State(parallel)
    facts = {name: f"{x.dtype} of shape {list(x.shape)}" for name, x in state.tensors.items()}
    facts |= {f"the spec of {name}": str(spec) for name, spec in engine.specs.items()}
    world().agree(Intent({CALL: "parallelize", "the mesh": str(mesh), **facts}))()

    engine.device_mesh = torch_mesh(mesh)
    value = weights.as_on_rank_0(state.tensors)
    for (tensor, names), like in zip(parameters, likes, strict=True):
        source = saved.find(names, tensor.shape) if saved else value(names[0])
        if source is None and tensor.is_meta:
            raise CheckpointError(f"{checkpoint} lacks the tensor {names[0]}")
        cut = weights.distributed(
            like, engine.device_mesh, value(names[0]) if source is None else source
        )
        state.assign(dict.fromkeys(names, torch.nn.Parameter(cut, tensor.requires_grad)))
    others = [
        pair for pair in state.tensors.items() if not any(pair[1] is p for p, _ in parameters)
    ]
    for _, names in weights.names_of(others):
        state.assign(dict.fromkeys(names, value(names[0]).to(engine.device)))

    vars(parallel).pop("forward", None)
    vars(parallel)[_ENGINE], parallel.__class__ = engine, _parallel_class(module.__class__)
    parallel.register_load_state_dict_pre_hook(_cut_whole_tensors)
    return parallel
