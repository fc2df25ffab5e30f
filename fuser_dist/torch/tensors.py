"""Plain tensors as arrays and back, on the same memory and stream."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from fuser_dist.errors import TraceError
from fuser_dist.frontend.array import ShardedArray, Storage
from fuser_dist.frontend.array_type import ArrayType
from fuser_dist.frontend.session import current_session
from fuser_dist.frontend.sharing import from_local, replicated
from fuser_dist.ir.dtypes import BFLOAT16, FLOAT8S, DType
from fuser_dist.ir.factors import Shape
from fuser_dist.ir.layout import VECTOR_BYTES
from fuser_dist.mesh.device_mesh import DeviceMesh
from fuser_dist.mesh.spec import Spec
from fuser_dist.runtime.backend import callers_allocator
from fuser_dist.runtime.foreign import detached

_MOST_TYPES = 4096
_types: dict[Any, ArrayType] = {}


def backend_device() -> Any:
    if current_session().backend.target.backend == "cpu":
        return torch.device("cpu")
    import cupy

    return torch.device("cuda", cupy.cuda.get_device_id())


def on_torch_stream() -> contextlib.AbstractContextManager[Any]:
    """Within the block, work goes on PyTorch's current stream."""
    device = backend_device()
    if device.type == "cpu":
        return contextlib.nullcontext()
    import cupy

    stream = torch.cuda.current_stream(device)
    if stream.cuda_stream == cupy.cuda.get_current_stream().ptr:
        return contextlib.nullcontext()
    ours: contextlib.AbstractContextManager[Any] = cupy.cuda.Stream.from_external(_Lent(stream))
    return ours


class _Lent:
    """A stream of PyTorch under the protocol that CuPy takes, which PyTorch 2.9 does not speak."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.stream.cuda_stream


@contextlib.contextmanager
def in_torch_memory() -> Iterator[None]:
    """As `on_torch_stream`, and plans take their results and temporaries from PyTorch's allocator.

    A model then has one pool. Its addresses also repeat from step to step, as CUDA graphs need.
    """
    device = backend_device()

    def allocate(nbytes: int) -> tuple[Any, int]:
        memory = torch.UntypedStorage(nbytes, device=device)
        return memory, memory.data_ptr()

    token = callers_allocator.set(allocate)
    try:
        with on_torch_stream():
            yield
    finally:
        callers_allocator.reset(token)


class Borrower:
    """Takes the tensors of one call as arrays. Make it on PyTorch's stream."""

    def __init__(self) -> None:
        self._session = session = current_session()
        self._stream = session.backend.current_stream()
        self._place = session.world.rank, session.world.size, session.backend.target.backend

    def __call__(
        self, tensor: Any, mesh: DeviceMesh | None = None, spec: Spec = (), shape: Shape = ()
    ) -> ShardedArray:
        """As `from_local`, or without a mesh a replicated array.

        Once a kind of tensor has proved to need no copy, the next takes only its address.
        """
        session, tensor = self._session, detached(tensor, "a tensor")
        address = tensor.data_ptr()
        past = address % VECTOR_BYTES
        key: Any = self._place, tensor.device, tensor.shape, tensor.stride(), tensor.dtype, past
        key = key if mesh is None else (key, mesh, mesh.names, spec, shape)
        known = _types.get(key)
        if known is None:
            if mesh is None:
                array = replicated(session, session.backend.adopt(tensor))
            else:
                array = from_local(tensor, mesh, spec, shape)
            if array.storage.base != address - past:
                return array
            if len(_types) >= _MOST_TYPES:
                _types.clear()
            known = _types[key] = array.type
        return ShardedArray(known, Storage(session, tensor, address - past, self._stream))


def follow_tensors(storages: Iterable[Storage]) -> None:
    """Looks again where borrowed tensors lie. FSDP frees a weight after forward, and later gives
    it other memory."""
    for storage in storages:
        tensor = storage.owner
        if isinstance(tensor, torch.Tensor):
            address = tensor.data_ptr()
            base = address - address % VECTOR_BYTES
            if base != storage.base and not tensor.untyped_storage().nbytes():
                raise TraceError("the memory of a tensor that backward reads has been freed")
            storage.base = base


def local_tensor(array: ShardedArray, waits: bool = True) -> Any:
    """This rank's part, on the same memory. Outside the mesh it is empty.

    Like `.local`, it waits for a GPU that may yet report a bad index. If it must not, because the
    GPU would fall idle in a training step, a later call raises that error.
    """
    session, memory = array.storage.session, array.storage.owner
    form = _form(array.type, session.world.rank)
    if form is None:
        return as_tensor(np.empty(0, array.dtype))
    if waits:
        session.backend.finish_checks()
    if type(memory) is torch.UntypedStorage:  # from `in_torch_memory`, so on PyTorch's stream
        return torch.empty(0, dtype=form[0], device=memory.device).set_(memory, *form[1:])
    return as_tensor(session.backend.view(array.block), array.dtype)


@functools.lru_cache(maxsize=_MOST_TYPES)
def _form(own: ArrayType, rank: int) -> tuple[Any, ...] | None:
    """PyTorch's dtype, and the offset, shape and strides of that rank's part, if it has one."""
    if not own.sharding.holds(rank):
        return None
    layout = own.layout_on(rank)
    return getattr(torch, own.dtype.name), layout.offset, layout.shape, layout.strides


def as_tensor(data: Any, dtype: DType | None = None) -> Any:
    """`dtype` is what a CuPy array of bytes stands for."""
    dtype = data.dtype if dtype is None else dtype
    if dtype in FLOAT8S:
        return as_tensor(data.view(np.uint8)).view(getattr(torch, dtype.name))
    if not isinstance(data, np.ndarray):
        return torch.from_dlpack(data)
    if data.dtype == BFLOAT16:  # NumPy's DLPack lacks it
        return torch.from_numpy(data.view(np.int16)).view(torch.bfloat16).detach()
    return torch.from_numpy(data)
