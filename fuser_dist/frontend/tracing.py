"""Runs a user's function on `TensorView`s, and lowers what it did to a `Program`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np

from fuser_dist import ops
from fuser_dist.errors import ShardingError, TraceError, user_line, warn
from fuser_dist.frontend.array import ShardedArray
from fuser_dist.frontend.array_type import ArraySpec, ArrayType
from fuser_dist.frontend.matching import match_donations
from fuser_dist.frontend.signature import Arguments, Described, Static, is_static
from fuser_dist.ir import trees
from fuser_dist.ir.dtypes import FLOAT32, FLOATS
from fuser_dist.ir.fusion import Fusion
from fuser_dist.ir.garbage import collecting_seldom
from fuser_dist.ir.nodes import Tensor
from fuser_dist.lowering.local.finalize import Schedule
from fuser_dist.lowering.pipeline import Program, lower
from fuser_dist.mesh.device_mesh import DeviceMesh
from fuser_dist.mesh.sharding import Sharding
from fuser_dist.mesh.spec import Spec, parse_spec
from fuser_dist.ops.arguments import check_size
from fuser_dist.ops.attention_op import with_portable_masks
from fuser_dist.ops.hand_schedule import with_hand_schedules
from fuser_dist.ops.placement import follow
from fuser_dist.ops.tensor_view import TensorView, as_view
from fuser_dist.ops.trace import Trace
from fuser_dist.runtime.foreign import is_array, on_host


@dataclass(frozen=True, eq=False)
class Traced:
    """A program, and how a call's values go in and come out.

    Its inputs are the arguments' values, then the `captured` arrays.
    """

    program: Program
    types: Sequence[ArrayType]
    names: Sequence[str]
    captured: Sequence[Any]
    donated: Sequence[int]
    structure: Any  # of the results: a `Static`, or the number of an output, for each leaf
    spellings: Sequence[tuple[DeviceMesh | None, Spec | None]]  # that the user gave the outputs


class Tracer(Trace):
    def __init__(self) -> None:
        super().__init__(self._capture)
        self.inputs: list[TensorView] = []
        self.types: list[ArrayType] = []
        self.names: list[str] = []
        self.captured: list[Any] = []
        self._seen: dict[object, tuple[Any, TensorView]] = {}

    def input(self, own: ArrayType, name: str) -> TensorView:
        sharding = own.sharding
        check_size(sharding.shape, name)
        view = TensorView(
            Tensor(sharding.shape, own.dtype, sharding), sharding.mesh, own.spec, own.weak
        )
        if sharding.mesh is not None and sharding.mesh not in self.meshes:
            self.meshes.append(sharding.mesh)
        self.inputs.append(view)
        self.types.append(own)
        self.names.append(name)
        return view

    def _capture(self, value: Any) -> TensorView:
        """An array that the function closes over. Plain data is fixed as it is now."""
        key: object = id(value)
        if not isinstance(value, ShardedArray | ArraySpec):
            if not is_array(value) and not isinstance(value, list | tuple):
                raise TraceError(f"an op takes tensors and numbers, got {value!r}")
            if self.warns_of_parameters and getattr(value, "requires_grad", False):
                warn(
                    "the function closes over a tensor that requires a gradient, and gives it "
                    "none: pass it as an argument, or use its .detach()",
                    user_line(),
                )
            value = np.array(on_host(value, "a constant"), order="C")
            key = value.shape, value.dtype, sha256(value.tobytes()).digest()  # equal ones share
        if key in self._seen:
            return self._seen[key][1]
        own = Described(value).type if isinstance(value, np.ndarray) else value.type
        view = self.input(own, f"captured array {len(self.captured)}")
        self.captured.append(value)
        self._seen[key] = value, view
        return view

    def arguments(self, arguments: Arguments) -> tuple[list[Any], dict[str, Any]]:
        """The call's arguments, with views for arrays and numbers."""
        names = (name for name, _ in arguments.named())

        def leaf(entry: ArrayType | Static) -> Any:
            name = next(names)
            return entry.value if isinstance(entry, Static) else self.input(entry, name)

        args = [trees.unflatten(arg, leaf) for arg in arguments.key[0]]
        return args, trees.unflatten(arguments.key[1], leaf) if arguments.key[1] else {}

    def scheduled(self, outputs: Sequence[TensorView], extra: Sequence[Tensor] = ()) -> Fusion:
        """The program as it was traced, with its hand schedules. `extra` inputs come last."""
        inputs = [*(view.tensor for view in self.inputs), *extra]
        fusion = self.finish(inputs, [view.tensor for view in outputs])
        return with_portable_masks(self, with_hand_schedules(self, fusion))

    @collecting_seldom()
    def lowered(
        self, outputs: Sequence[TensorView], overlap: bool | int, extra: Sequence[Tensor] = ()
    ) -> Fusion:
        return lower(self.scheduled(outputs, extra), overlap)

    def schedules(self, outputs: Sequence[TensorView]) -> tuple[Schedule, ...]:
        return tuple(Schedule(view.reduced, self.domains.get(view.tensor)) for view in outputs)

    def spellings(
        self, outputs: Sequence[TensorView], fusion: Fusion
    ) -> list[tuple[DeviceMesh | None, Spec | None]]:
        """How the user spelt each output's sharding, unless a hand schedule has changed it."""

        def spec(view: TensorView, final: Sharding) -> Spec | None:
            if final.mesh is None or view.given_spec is None or view.mesh != final.mesh:
                return None
            given = parse_spec(view.mesh, view.given_spec, view.shape)
            return view.given_spec if given.same_owners(final) else None

        return [(v.mesh, spec(v, t.placed)) for v, t in zip(outputs, fusion.outputs, strict=False)]


def result_views(result: Any) -> tuple[Any, list[TensorView]]:
    """The structure of what a traced function returned, and its tensors."""
    views: list[TensorView] = []

    def leaf(value: Any) -> Static | int:
        if is_static(value):
            return Static(value)
        view = as_view(value)
        views.append(ops.astype(view, FLOAT32) if view.weak and view.dtype in FLOATS else view)
        return len(views) - 1

    return trees.flatten(result, leaf), views


def with_specs(result: Any, specs: Any, name: str = "out_specs") -> Any:
    """`specs` has the structure of `result`. What a dict of specs leaves out stays inferred."""
    if not isinstance(result, tuple | list | dict):
        return result if is_static(result) else ops.reshard(result, specs)
    if specs is None:
        return trees.tree_map(lambda leaf: with_specs(leaf, None), result)
    if isinstance(result, dict) and isinstance(specs, dict) and specs.keys() <= result.keys():
        return result | {k: with_specs(result[k], s, f"{name}[{k!r}]") for k, s in specs.items()}
    if isinstance(result, dict) or not isinstance(specs, tuple | list) or len(specs) != len(result):
        raise ShardingError(f"{name} is {specs!r}, which does not match the results {result!r}")
    parts = [with_specs(result[i], spec, f"{name}[{i}]") for i, spec in enumerate(specs)]
    return type(result)(*parts) if hasattr(result, "_fields") else type(result)(parts)


class Recorded(NamedTuple):
    """What a function did, before any pass has seen it."""

    tracer: Tracer
    outputs: Sequence[TensorView]
    structure: Any
    schedules: tuple[Schedule, ...]
    donated: Sequence[int]
    donations: dict[int, int]  # from outputs to inputs


def record(function: Callable[..., Any], arguments: Arguments) -> Recorded:
    with Tracer() as tracer:
        args, kwargs = tracer.arguments(arguments)
        given = enumerate(zip(tracer.names, tracer.inputs, strict=True))
        wanted = arguments.parameters.donated
        donated = [i for i, (name, v) in given if name.partition("[")[0] in wanted and not v.weak]
        structure, outputs = result_views(function(*args, **kwargs))
        schedules = tracer.schedules(outputs)
        donations = match_donations(outputs, {i: tracer.inputs[i].tensor for i in donated})
        for output, i in donations.items():
            outputs[output] = follow(outputs[output], tracer.inputs[i])
    return Recorded(tracer, outputs, structure, schedules, donated, donations)


def trace(function: Callable[..., Any], arguments: Arguments, overlap: bool | int) -> Traced:
    tracer, outputs, structure, schedules, donated, donations = record(function, arguments)
    program = Program(tracer.lowered(outputs, overlap), schedules, donations, overlap)
    spellings = tracer.spellings(outputs, program.fusion)
    return Traced(
        program, tracer.types, tracer.names, tracer.captured, donated, structure, spellings
    )
