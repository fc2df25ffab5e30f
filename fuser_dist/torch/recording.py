"""Runs PyTorch code on tensors without data, and writes down its ATen ops.

The recorder stands below autocast, and autograd is left out. So it sees the casts, and sees ops
such as `linear` and attention whole. An op that is not in the table is decomposed until it is.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from fuser_dist import FuserError, TensorView
from fuser_dist.errors import user_line
from fuser_dist.frontend.tracing import Tracer
from fuser_dist.ir.nodes import Tensor
from fuser_dist.runtime.foreign import on_host
from fuser_dist.torch.aten.decompositions import decomposition, functional_twin
from fuser_dist.torch.aten.table import Entry, Lacking, Like, aten, is_composite
from fuser_dist.torch.translation import constant, entry_of, evaluate, item
from fuser_dist.torch.values import Tape, Value, like_of

_TO_PYTHON = ("aten._local_scalar_dense", "aten.item", "aten.is_nonzero")
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def is_plain(tensor: Any) -> bool:
    """Whether it is dense memory that holds its values, in a dtype of ours."""
    with contextlib.suppress(Lacking):
        special = tensor.is_nested or tensor.is_meta or tensor.is_neg()
        return type(tensor) in _PLAIN and not special and bool(like_of(tensor))
    return False


def _map_tensors(function: Any, values: Any) -> Any:
    """Over an op's arguments. It is several times as quick as PyTorch's own tree functions."""
    if type(values) in (tuple, list):
        return type(values)([_map_tensors(function, value) for value in values])
    if type(values) is dict:
        return {name: _map_tensors(function, value) for name, value in values.items()}
    return function(values) if isinstance(values, torch.Tensor) else values


class Recorder(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.tape, self.fake_mode = Tape(), FakeTensorMode()
        self.line: str | None = None  # if set, it stands for the caller's
        self.inputs: list[Value] = []
        self.input_nodes: list[fx.Node] = []
        self.closed_over: list[Any] = []  # the real tensors of the last inputs
        self._fakes: dict[int, tuple[Any, Any]] = {}  # by the real tensor's id, and with it
        self._values: dict[int, tuple[Value, Any, int]] = {}  # with the tensor and its storage
        self._open: list[Any] = []  # the ops that are being decomposed

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        torch.clear_autocast_cache()  # it must never mix real casts and ours
        try:
            with torch._C._AutoDispatchBelowAutograd(), self.fake_mode, self:
                yield
        finally:
            torch.clear_autocast_cache()

    def input(self, real: Any, device: Any = None, requires_grad: bool | None = None) -> Any:
        """The tensor without data that stands for `real` from now on."""
        with _disable_current_modes(), self.fake_mode:
            fake = torch.empty_strided(
                real.shape, real.stride(), dtype=real.dtype, device=device or real.device
            )
        fake.requires_grad = real.requires_grad if requires_grad is None else requires_grad
        self._fakes[id(real)] = fake, real
        self.input_nodes.append(self.tape.input(like_of(fake), fake.requires_grad))
        self.inputs.append(self.bind(fake, Value(self.input_nodes[-1], fake)))
        return fake

    def _fake(self, tensor: Any) -> Any:
        if isinstance(tensor, FakeTensor):
            return tensor
        if id(tensor) in self._fakes:
            return self._fakes[id(tensor)][0]
        if not is_plain(tensor):
            raise Lacking(f"this kind of {type(tensor).__name__} of {tensor.dtype}")
        self.closed_over.append(tensor)
        return self.input(tensor)

    def bind(self, tensor: Any, value: Value) -> Value:
        self._values[tensor._cdata] = value, tensor, tensor.untyped_storage()._cdata
        return value

    def value(self, tensor: Any) -> Value:
        tensor = self._fake(tensor)
        value, _, storage = self._values.get(tensor._cdata, (None, None, None))
        if value is None or storage != tensor.untyped_storage()._cdata:
            raise Lacking("a tensor whose .data was replaced, or that an earlier call kept")
        return value

    def node(self, tensor: Any) -> fx.Node:
        return self.tape.read(self.value(tensor))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace in ("prim", "profiler"):  # questions about a tensor, and annotations
            return op(*args, **kwargs or {})
        if not self._open:
            self.tape.line = self.line or user_line()
        if op in (aten.lift_fresh.default, aten.lift_fresh_copy.default):
            if not isinstance(args[0], FakeTensor):
                return self._constant(args[0])
        try:
            return self._apply(op, *_map_tensors(self._fake, (args, kwargs or {})))
        except Lacking as error:
            name = str(op.overloadpacket)
            if self._open or name in str(error).split() or name in _TO_PYTHON:
                raise
            raise Lacking(f"{error}, for {name}") from None

    def _constant(self, real: Any) -> Any:
        with _disable_current_modes():
            like, data = like_of(real), on_host(real).copy()
        fake = torch.empty(real.shape, dtype=real.dtype, device=real.device)
        self.bind(fake, Value(self.tape.emit(constant, [data], like), fake))
        return fake

    def _apply(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op is aten._local_scalar_dense.default:
            return self._number(self.node(args[0]))
        if op._schema.is_mutable and (twin := functional_twin(op)):
            return self._in_place(op, *twin, args, kwargs)
        refusal = ""
        if own := entry_of(op):
            try:
                return self._record(op, own, args, kwargs)
            except Lacking as error:
                refusal = f" with {error}"
        rule = decomposition(op) if self._open.count(op) < 2 else None  # some lead in a circle
        if rule:
            with self._inside(op):
                result = rule(*args, **kwargs)
            if result is not NotImplemented:
                return result
        elif op.namespace == "aten" and not op._schema.is_mutable and not _gives_tensors(op):
            return op(*args, **kwargs)  # an assertion, or a question about shapes
        raise Lacking(f"{op.overloadpacket}{refusal}")

    @contextlib.contextmanager
    def _inside(self, op: Any) -> Iterator[None]:
        self._open.append(op)
        try:
            with self, _autocast_within(op):
                yield
        finally:
            self._open.pop()

    def _number(self, node: fx.Node) -> Any:
        # Layer drop compares a draw from [0, 1) with its probability, which is usually 0.
        if node.target is aten.lt.Scalar and node.args[1] <= 0:
            draw = node.args[0]
            while draw.target is aten.detach.default:
                draw = draw.args[0]
            if draw.target is aten.rand.default:
                return False
        if not node.meta["known"]:
            raise Lacking("a Python value that depends on a tensor's data, as in `if x > 0`")
        return evaluate(node).item()

    def _record(self, op: Any, own: Entry, args: Any, kwargs: Any) -> Any:
        nodes, options = _map_tensors(self.node, (args, kwargs))
        if re.fullmatch(r"new_\w+|\w+_like", op.overloadpacket.__name__):
            nodes = None, *nodes[1:]  # it reads only the shape, so it has no gradient
        with _autocast_within(op):
            result = op.decompose(*args, **kwargs) if is_composite(op) else op(*args, **kwargs)
        if args and result is args[0]:
            return result
        like = _map_tensors(like_of, result)
        _rehearse(own, nodes, options, like)
        node = self.tape.emit(op, nodes, like, options)
        is_one = isinstance(like, Like)
        for i, tensor in enumerate([result] if is_one else result):
            part = node if is_one else self.tape.emit(item, [node, i], like[i])
            part = part if torch.is_grad_enabled() else self.tape.detach(part)
            source = (self.value(args[0]), (op, *args[1:])) if op.is_view else ()
            self.bind(tensor, Value(part, tensor, *source))
        return result

    def _in_place(self, op: Any, twin: Any, outs: list[str], args: Any, kwargs: Any) -> Any:
        targets = [kwargs[name] for name in outs] or [args[0]]
        with self._inside(None):
            result = twin(*args, **{k: v for k, v in kwargs.items() if k not in outs})
        if torch.Tag.inplace_view in op.tags:  # such as `x.unsqueeze_(0)`
            if self.value(args[0]) in self.inputs or not getattr(twin, "is_view", False):
                raise Lacking(f"{op.overloadpacket} on this tensor")
            value = self.value(result)
            op(*args, **kwargs)
            self.bind(args[0], value)
            return args[0]
        for target, new in zip(targets, result if targets[1:] else [result], strict=True):
            if new.shape != target.shape:
                raise Lacking("a result that needs a resize")
            with self._inside(None):
                new = new.to(target.dtype)
            self.tape.write(self.value(target), self.node(new))
        torch.clear_autocast_cache()  # a cast that it holds may be of the old values
        return tuple(targets) if targets[1:] else targets[0]


def _gives_tensors(op: Any) -> bool:
    by_data = torch.Tag.data_dependent_output in op.tags
    return by_data or any("Tensor" in str(result.type) for result in op._schema.returns)


def _autocast_within(op: Any) -> contextlib.AbstractContextManager[Any]:
    """As in eager mode, autocast acts on the parts of a composite op for which it has no rule."""
    has_rule = torch._C._dispatch_has_kernel_for_dispatch_key
    if op is not None and is_composite(op):
        with torch.overrides.enable_reentrant_dispatch():
            keys = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}
            active = [key for device, key in keys.items() if torch.is_autocast_enabled(device)]
        if active and not any(has_rule(op.name(), key) for key in active):
            reentrant: Any = torch.overrides.enable_reentrant_dispatch()
            return reentrant  # type: ignore[no-any-return]
    return contextlib.nullcontext()


def _rehearse(own: Entry, args: Any, kwargs: Any, like: Any) -> None:
    """Tries an entry on a trace of its own. If it refuses now, a decomposition can still serve."""
    with Tracer() as trace:
        trace.recorded_line = "a rehearsal"
        views = fx.map_arg((args, kwargs), lambda node: TensorView(Tensor(*node.meta["like"])))
        try:
            own(views[0], views[1], like, 0)
        except (FuserError, TypeError) as error:
            raise Lacking(f"these arguments: {getattr(error, 'message', error)}") from None
