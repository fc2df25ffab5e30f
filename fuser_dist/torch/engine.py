"""Records the forward of a module on a mesh, and runs the recording."""

import copy
import inspect
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from fuser_dist import (
    CallError,
    DeviceMesh,
    FuserError,
    ShardedArray,
    ShardingError,
    TensorView,
    TraceError,
    ops,
)
from fuser_dist.errors import is_users, user_line, warn
from fuser_dist.torch.aten.table import Lacking
from fuser_dist.torch.captured import Captured, Captures, Placing
from fuser_dist.torch.dtensors import placed_as, plain_placements
from fuser_dist.torch.generating import with_whole_tensors
from fuser_dist.torch.layer import summed, whole
from fuser_dist.torch.objects import take_apart
from fuser_dist.torch.recording import Recorder, is_plain
from fuser_dist.torch.state import State
from fuser_dist.torch.tensors import backend_device


class Engine(Placing):
    """Records and runs the forward of one module, or of its submodule at a `path`.

    Arguments are named as `inputs` names them.
    """

    like_eager = False

    def __init__(self, module: Any, mesh: DeviceMesh, inputs: Mapping[str, Any]) -> None:
        self.module, self.mesh, self.inputs = module, mesh, dict(inputs)
        self.forwards = {path: own.forward for path, own in module.named_modules()}
        self.signature = inspect.signature(module.forward)
        self.is_recording = self.is_generating = False
        self.specs: dict[str, Any] = {}
        self.device, self.device_mesh = backend_device(), None
        self.forget()

    def forget(self) -> None:
        self.captures = Captures(self._run, self, type(self.module).__name__)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Engine":
        """The copy of a module makes its own recordings."""
        twin = memo[id(self)] = copy.copy(self)
        twin.module, twin.forwards = copy.deepcopy((self.module, self.forwards), memo)
        twin.forget()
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
        return isinstance(tensor, DTensor) or tensor.is_meta or is_plain(tensor)

    def names(self, arguments: Any, tensors: Sequence[Any]) -> list[str]:
        held, path, args, kwargs = arguments
        names = {id(tensor): name for name, tensor in reversed(held.items())}
        named = {f"{path}()": (args, kwargs)} if path else self.named_arguments(args, kwargs)
        for name in () if path else self.inputs.keys() - {*named, *self.signature.parameters}:
            warn(f"inputs has {name!r}, but forward got only {', '.join(named)}", user_line())
        for name, value in named.items():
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

    def result(self, array: ShardedArray, device: Any, waits: bool) -> Any:
        """Never a `_StridedShard`, on which some of PyTorch's ops give wrong values."""
        if array.type.sharding.cut_axes:
            placements = plain_placements(array, self.device_mesh)
            return placed_as(array, self.device_mesh, placements, waits)
        return whole(array, self.device, waits)

    def write(self, tensor: Any, new: Any) -> None:
        if isinstance(tensor, DTensor) and not isinstance(new, DTensor):
            new = DTensor.from_local(new, tensor.device_mesh)
        tensor.copy_(new)

    def _run(self, recorder: Recorder, arguments: Any) -> Any:
        """The result, the tensors that the module assigned, and the arguments that it changed."""
        held, path, args, kwargs = arguments
        given = [*args, *kwargs.values()]
        before = [take_apart(value) for value in given]
        with State(self.module).holding(held) as assigned:
            self.is_recording = True
            try:
                result = self.forwards[path](*args, **kwargs)
            finally:
                self.is_recording = False
        changed = {}
        for i, (skeleton, tensors) in enumerate(before):
            now, holds = take_apart(given[i])
            if now.key != skeleton.key or [*map(id, holds)] != [*map(id, tensors)]:
                changed[i] = given[i]
        return result, assigned, changed

    def find(self, args: Any, kwargs: Any, path: str = "") -> tuple[State, Captured, list[Any]]:
        state = State(self.module)
        try:
            arguments = state.tensors, path, args, kwargs
            captured, tensors = self.captures.find(arguments, state.settings)
        except FuserError:
            raise
        except Exception as error:
            frames = reversed(traceback.extract_tb(error.__traceback__))
            line = next((f"{f.filename}:{f.lineno}" for f in frames if is_users(f.filename)), None)
            cause = f"fuser_dist lacks {error}" if isinstance(error, Lacking) else repr(error)
            raise TraceError(
                f"{type(self.module).__name__} cannot be captured: {cause}", line
            ) from error
        return state, captured, [summed(tensor) for tensor in tensors]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def call(self, path: str, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_recording:
            return self.forwards[path](*args, **kwargs)
        state, captured, tensors = self.find(args, kwargs, path)
        for name, tensor in zip(captured.names, captured.inputs(tensors), strict=True):
            if tensor.is_meta:
                raise TraceError(f"{name} is on the meta device, so it has no values: load them")
        try:
            result, assigned, changed = captured(tensors)
        except Lacking as error:
            raise TraceError(f"fuser_dist lacks {error}") from None
        state.assign(assigned)
        given = [*args, *kwargs.values()]
        for i, new in changed.items():
            _become(given[i], new)
        return with_whole_tensors(result) if self.is_generating else result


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
