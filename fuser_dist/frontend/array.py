"""`ShardedArray`: a global array of which each rank holds its part."""

import itertools
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from fuser_dist.collectives.communicator import CALL, Intent
from fuser_dist.errors import CallError, FuserError, ShapeError, TraceError
from fuser_dist.frontend.array_type import ArrayType, array_type
from fuser_dist.frontend.session import Session
from fuser_dist.ir.dtypes import DType
from fuser_dist.ir.factors import Shape
from fuser_dist.ir.fusion import active_builder
from fuser_dist.mesh.cuts import positions
from fuser_dist.mesh.device_mesh import DeviceMesh
from fuser_dist.mesh.sharding import Sharding
from fuser_dist.mesh.spec import Spec
from fuser_dist.ops.tensor_view import TensorView, as_view
from fuser_dist.runtime.backend import Block


class Storage:
    """Memory of one rank, which the arrays in it lose together when one is donated."""

    donated_at = ""
    writable = True
    is_plain = False  # whether it is that of a plain array, given as an argument
    is_wrapped = False  # whether `from_local` was given it, so that it may be given again
    tensors: tuple[Callable[[], Any], ...] = ()  # each gives one of PyTorch's on it, or None

    def __init__(self, session: Session, owner: Any, base: int, stream: Any) -> None:
        self.session, self.owner, self.base, self.stream = session, owner, base, stream

    def share_with(self, tensor: Any, is_source: bool) -> None:
        """Autograd will learn that this tensor has changed when the memory is donated."""
        alias = tensor.detach()  # it shares the tensor's count of changes
        alive = [known for known in self.tensors if known() is not None]
        self.tensors = (*alive, (lambda: alias) if is_source else weakref.ref(tensor))

    def donated_error(self, what: str) -> FuserError:
        return TraceError(f"{what} was donated at {self.donated_at}: use the result of that call")


def stored(session: Session, block: Block) -> Storage:
    storage = Storage(session, block.owner, block.base, block.stream)
    storage.writable = block.writable
    return storage


class ShardedArray:
    __slots__ = ("__weakref__", "storage", "type")

    def __init__(self, type: ArrayType, storage: Storage) -> None:
        self.type, self.storage = type, storage

    @property
    def shape(self) -> Shape:
        return self.type.sharding.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def mesh(self) -> DeviceMesh:
        return self.type.sharding.mesh or DeviceMesh(range(self.storage.session.world.size))

    @property
    def spec(self) -> Spec:
        return self.type.spec

    @property
    def block(self) -> Block:
        """This rank's part, ready for work on the current stream."""
        storage = self.storage
        if storage.donated_at:
            raise storage.donated_error("this array")
        storage.session.backend.claim([storage])
        layout = self.type.layout_on(storage.session.world.rank)
        return Block(storage.owner, storage.base, layout, self.dtype, storage.writable)

    @property
    def local(self) -> Any:
        """This rank's part as a NumPy or CuPy array, not a copy. None outside the mesh."""
        session, block = self.storage.session, self.block
        if not self.type.sharding.holds(session.world.rank):
            return None
        session.backend.finish_checks()
        return session.backend.view(block)

    @property
    def local_slices(self) -> list[tuple[slice, ...]]:
        """The global position of each owned block. `local` holds them packed, in this order."""
        return owned_slices(self.type.sharding, self.storage.session.world.rank)

    def gather(self) -> np.ndarray:
        """The whole array. Every rank must call it, unless each has the whole already."""
        session, sharding = self.storage.session, self.type.sharding
        world, mesh, block = session.world, sharding.mesh, self.block
        if mesh is None or (mesh.size == world.size and not any(sharding.cuts)):
            return session.backend.download(block)
        session.backend.agree(Intent({CALL: "gather", "the array": str(self.type)}))
        mine = session.backend.download(block)

        def senders(rank: int) -> tuple[int, ...]:
            """One holder of each shard; inside the mesh, those of the rank's own replica."""
            return mesh.group(rank if rank in mesh else mesh.last_rank, sharding.cut_axes)

        def as_bytes(array: np.ndarray) -> np.ndarray:
            return array.reshape(-1).view(np.uint8)

        me = world.rank
        parts = {peer: np.empty(sharding.local_shape(peer), self.dtype) for peer in senders(me)}
        receivers = [peer for peer in range(world.size) if peer != me and me in senders(peer)]
        world.network.exchange(
            [(peer, as_bytes(mine)) for peer in receivers],
            [(peer, as_bytes(part)) for peer, part in parts.items() if peer != me],
        )()
        whole = np.empty(self.shape, self.dtype)
        for peer, part in parts.items():
            whole[owned_index(sharding, peer)] = mine if peer == me else part
        return whole

    def item(self) -> Any:
        if self.size != 1:
            raise ShapeError(f"item needs one element, but the array has the shape {self.shape}")
        return self.gather().item()

    __array_priority__ = 100  # so that `array * sharded` comes here

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """A copy of a replicated array. One rank alone may ask, so it never communicates."""
        session, sharding = self.storage.session, self.type.sharding
        if sharding.cut_axes or not sharding.holds(session.world.rank):
            raise TraceError(
                f"this rank does not hold the whole of {self}, so NumPy cannot read it: "
                "call .gather() on every rank, or use .local"
            )
        if copy is False:
            raise ValueError("NumPy reads a ShardedArray by a copy: .local gives a view")
        return np.asarray(session.backend.download(self.block), dtype)

    def __len__(self) -> int:
        if not self.shape:
            raise CallError("a 0-d array has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[TensorView]:
        return iter(_traced(self))

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> Any:
        """By identity, which `loss == 0` must not be mistaken for."""
        if isinstance(other, int | float | np.generic):
            return _traced(self) == other
        return self is other

    def __deepcopy__(self, _: Any = None) -> "ShardedArray":
        session, own = self.storage.session, self.type
        block = session.backend.upload(session.backend.download(self.block))
        dense = array_type(own.sharding, own.dtype, own.spec, block.layout)
        return ShardedArray(dense, stored(session, block))

    __copy__ = __deepcopy__

    def __reduce__(self) -> NoReturn:
        raise TraceError("a ShardedArray cannot be pickled: save its .gather() or its .local")

    def __repr__(self) -> str:
        return f"ShardedArray({self.type})"


def _traced(array: ShardedArray) -> TensorView:
    """Operators work only on an array that a function closes over, while that is traced."""
    if active_builder() is None:
        raise TraceError(
            "a ShardedArray has no arithmetic, comparison or indexing outside jit: "
            "compute in a jitted function, or use .gather() or .item()"
        )
    return as_view(array)


def _operator(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(_traced(self), name)(*others)


_ARITHMETIC = ("add", "sub", "mul", "truediv", "pow", "matmul")
for _name in (
    *_ARITHMETIC,
    *(f"r{n}" for n in _ARITHMETIC),
    "neg",
    "lt",
    "le",
    "gt",
    "ge",
    "getitem",
):
    setattr(ShardedArray, f"__{_name}__", _operator(f"__{_name}__"))


def owned_slices(sharding: Sharding, rank: int) -> list[tuple[slice, ...]]:
    if not sharding.holds(rank):
        return []
    stretches = [sharding.blocks(axis, rank).tolist() for axis in range(len(sharding.shape))]
    return list(itertools.product(*([slice(*ends) for ends in own] for own in stretches)))


def owned_index(sharding: Sharding, rank: int) -> Any:
    """The NumPy index of a rank's part of the global array."""
    blocks = [sharding.blocks(axis, rank) for axis in range(len(sharding.shape))]
    if all(len(own) == 1 for own in blocks):
        return (*(slice(*own[0].tolist()) for own in blocks), ...)
    return np.ix_(*map(positions, blocks))
