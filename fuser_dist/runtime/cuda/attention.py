"""Attention through cuDNN, on the strides that its operands have."""

import weakref
from collections.abc import Sequence
from typing import Any, cast

from fuser_dist.collectives.communicator import world
from fuser_dist.errors import warn
from fuser_dist.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT64
from fuser_dist.ir.target import Target
from fuser_dist.ops.attention_op import Attention
from fuser_dist.plan.buffers import Place
from fuser_dist.plan.steps import Kernel
from fuser_dist.runtime.cuda.releases import owned
from fuser_dist.runtime.cuda_libraries import check_one_runtime, load_cudnn

cudnn = load_cudnn()
# Before 9.15.1, backward copies a length from host memory that is gone when a graph replays it.
_REPLAYS_ANY_KEYS, _KEYS_OF_A_TILE = 91501, 128
_TYPES = {
    FLOAT16: cudnn.data_type.HALF,
    BFLOAT16: cudnn.data_type.BFLOAT16,
    FLOAT32: cudnn.data_type.FLOAT,
    INT64: cudnn.data_type.INT64,
}


class Attentions:
    """One device's handle, and the graphs built so far."""

    def __init__(self, target: Target) -> None:
        check_one_runtime()
        self.handle = owned(self, cudnn.create_handle(), cudnn.destroy_handle)
        self._graphs: weakref.WeakValueDictionary[Any, _Graph] = weakref.WeakValueDictionary()

    def prepare(self, kernel: Kernel) -> "AttentionCall":
        op = cast(Attention, kernel.call)
        # Backward adds with atomics unless told otherwise, and replicas would then drift apart.
        repeatable = op.is_backward and op.replicated and world().size > 1
        key = op, repeatable, *((place.layout[:2], place.dtype) for place in kernel.places)
        graph = self._graphs.get(key)
        if graph is None:
            graph = self._graphs[key] = self._build(op, kernel, repeatable)
        return AttentionCall(graph, kernel)

    def _build(self, op: Attention, kernel: Kernel, repeatable: bool) -> "_Graph":
        try:
            return _Graph(self, op, kernel, repeatable)
        except cudnn.cudnnGraphNotSupportedError as error:
            if not repeatable:
                raise
            warn(f"replicas of this gradient may differ in their last bits: {error}", kernel.line)
            return _Graph(self, op, kernel, repeatable=False)


def _geometry(place: Place) -> tuple[list[int], list[int]]:
    """Four axes. cuDNN checks even the strides of axes of extent 1, so those get dense ones."""
    if not place.layout.shape:
        return [1] * 4, [1] * 4
    shape, strides = list(place.layout.shape), list(place.layout.strides)
    for axis in reversed(range(4)):
        if shape[axis] == 1:
            inner = zip(shape[axis + 1 :], strides[axis + 1 :], strict=True)
            strides[axis] = max((n * stride for n, stride in inner), default=1)
    return shape, strides


class _Graph:
    """A tensor's number is its position among the kernel's places, plus one."""

    def __init__(self, owner: Attentions, op: Attention, kernel: Kernel, repeatable: bool) -> None:
        self.owner = owner
        graph = self.graph = cudnn.pygraph(
            io_data_type=_TYPES[kernel.reads[0].dtype],
            intermediate_data_type=cudnn.data_type.FLOAT,
            compute_data_type=cudnn.data_type.FLOAT,
            handle=owner.handle,
        )
        owned(self, graph, lambda _: None)  # it holds kernels of its own
        q, k, v, *rest = (
            graph.tensor(*_geometry(place), data_type=_TYPES[place.dtype], uid=uid)
            for uid, place in enumerate(kernel.reads, 1)
        )
        options: dict[str, Any] = {"attn_scale": op.scale, "use_causal_mask": op.causal}
        if op.dropout_p:
            options["dropout"] = (op.dropout_p, *rest[:2])
        if op.is_backward:
            result, log_total, cotangent = rest[-3:]
            options["use_deterministic_algorithm"] = repeatable
            outputs = graph.sdpa_backward(q, k, v, result, cotangent, log_total, **options)
        else:
            outputs = graph.sdpa(q, k, v, generate_stats=True, **options)
        for uid, (tensor, place) in enumerate(
            zip(outputs, kernel.writes, strict=True), len(kernel.reads) + 1
        ):
            shape, strides = _geometry(place)
            tensor.set_output(True).set_dim(shape).set_stride(strides)
            tensor.set_data_type(_TYPES[place.dtype]).set_uid(uid)
        graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])


class AttentionCall:
    def __init__(self, graph: _Graph, kernel: Kernel) -> None:
        self._graph, self.workspace_bytes = graph, int(graph.graph.get_workspace_size())
        self._places = [(place.buffer.slot, place.start) for place in kernel.reads + kernel.writes]
        self._planned = next(
            (p for p in kernel.scratch if p.buffer.nbytes >= self.workspace_bytes), None
        )
        if self._planned:
            self.workspace_bytes = 0
        keys, is_backward = kernel.reads[1].layout.shape[2], len(kernel.writes) == 3
        if is_backward and keys % _KEYS_OF_A_TILE and cudnn.backend_version() < _REPLAYS_ANY_KEYS:
            self.spoils_graphs = (
                f"attention's backward over {keys} keys needs cuDNN 9.15.1 for that"
            )

    def __call__(self, slots: Sequence[int], workspace: int, stream: int) -> None:
        handle = self._graph.owner.handle
        if self._planned:
            workspace = slots[self._planned.buffer.slot] + self._planned.start
        cudnn.set_stream(handle, stream)
        addresses = {uid: slots[slot] + at for uid, (slot, at) in enumerate(self._places, 1)}
        self._graph.graph.execute(addresses, workspace, handle)
