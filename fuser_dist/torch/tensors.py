"""Plain tensors as arrays and back, on the same memory and stream."""

import contextlib
from typing import Any

import numpy as np
import torch

from fuser_dist.codegen.indexer import VECTOR_BYTES
from fuser_dist.frontend.array import ShardedArray, Storage
from fuser_dist.frontend.array_type import ArrayType
from fuser_dist.frontend.session import current_session
from fuser_dist.frontend.sharing import from_local, replicated
from fuser_dist.ir.dtypes import BFLOAT16, FLOAT8S, DType
from fuser_dist.ir.factors import Shape
from fuser_dist.mesh.device_mesh import DeviceMesh
from fuser_dist.mesh.spec import Spec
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


def borrowed(
    tensor: Any, mesh: DeviceMesh | None = None, spec: Spec = (), shape: Shape = ()
) -> ShardedArray:
    """As `from_local`, or without a mesh a replicated array. Call it on PyTorch's stream.

    Once a kind of tensor has proved to need no copy, the next of that kind takes only its address.
    """
    session, tensor = current_session(), detached(tensor, "a tensor")
    address = tensor.data_ptr()
    past = address % VECTOR_BYTES
    place = session.world.rank, session.world.size, session.backend.target.backend, tensor.device
    kind = tensor.shape, tensor.stride(), tensor.dtype, past
    key = place, kind, mesh, mesh and mesh.names, spec, shape
    known = _types.get(key)
    if known is not None:
        stream = session.backend.current_stream()
        return ShardedArray(known, Storage(session, tensor, address - past, stream))
    if mesh is None:
        array = replicated(session, session.backend.adopt(tensor))
    else:
        array = from_local(tensor, mesh, spec, shape)
    if array.storage.base == address - past:
        if len(_types) >= _MOST_TYPES:
            _types.clear()
        _types[key] = array.type
    return array


def local_tensor(array: ShardedArray, waits: bool = True) -> Any:
    """This rank's part, on the same memory. Outside the mesh it is empty.

    Like `.local`, it waits for a GPU that may yet report a bad index. If it must not, because the
    GPU would fall idle in a training step, a later call raises that error.
    """
    session = array.storage.session
    unchecked = None if waits else getattr(session.backend, "array", None)
    holds = array.type.sharding.holds(session.world.rank)
    local = unchecked(array.block) if unchecked and holds else array.local
    return as_tensor(np.empty(0, array.dtype) if local is None else local, array.dtype)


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
