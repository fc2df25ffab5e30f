"""nvFuser's enums, and what their members stand for here."""

from enum import Enum

from fuser_dist.errors import ShapeError
from fuser_dist.ir import dtypes
from fuser_dist.mesh import parallel_type


class DataType(Enum):
    """The value is the name of PyTorch's dtype, where no other member has taken it."""

    Double = "float64"
    Float = "float32"
    Half = "float16"
    BFloat16 = "bfloat16"
    Int = "int64"
    Int32 = "int32"
    UInt64 = "uint64"
    Index = "index"
    Bool = "bool"
    ComplexFloat = "complex64"
    ComplexDouble = "complex128"
    Float8_e4m3fn = "float8_e4m3fn"
    Float8_e5m2 = "float8_e5m2"
    Float8_e8m0fnu = "float8_e8m0fnu"
    Float4_e2m1fn = "float4_e2m1fn"
    Float4_e2m1fn_x2 = "float4_e2m1fn_x2"
    Null = "null"


_STORED_AS = {
    DataType.Double: dtypes.FLOAT64,
    DataType.Float: dtypes.FLOAT32,
    DataType.Half: dtypes.FLOAT16,
    DataType.BFloat16: dtypes.BFLOAT16,
    DataType.Int: dtypes.INT64,
    DataType.Int32: dtypes.INT32,
    DataType.UInt64: dtypes.INT64,  # the same bits
    DataType.Index: dtypes.INT64,
    DataType.Bool: dtypes.BOOL,
}


def stored_as(dtype: DataType) -> dtypes.DType:
    if not isinstance(dtype, DataType) or dtype is DataType.Null:
        raise ShapeError(f"dtype must be a DataType other than Null, got {dtype!r}")
    if dtype not in _STORED_AS:
        raise unsupported(str(dtype))
    return _STORED_AS[dtype]


def unsupported(what: str) -> ShapeError:
    return ShapeError(
        f"{what} is not supported: this interface has no complex, 8-bit or 4-bit floating types"
    )


def is_floating(dtype: DataType) -> bool:
    return stored_as(dtype) in dtypes.FLOATS


class ParallelType(Enum):
    mesh_x = "DIDx"
    mesh_y = "DIDy"
    mesh_z = "DIDz"
    stream = "Stream"
    serial = "Serial"
    grid_x = "grid_x"
    grid_y = "grid_y"
    grid_z = "grid_z"
    block_x = "block_x"
    block_y = "block_y"
    block_z = "block_z"
    mma = "mma"
    tma = "tma"
    unroll = "unroll"
    unswitch = "unswitch"
    vectorize = "vectorize"


def core_parallel_type(given: ParallelType) -> parallel_type.ParallelType:
    """Kernels are scheduled automatically, so one kernel-level type stands for all."""
    if not isinstance(given, ParallelType):
        raise ShapeError(f"expected a ParallelType, got {given!r}")
    core = parallel_type.ParallelType
    return core.__members__.get(given.value, core.TIDx)


class CommunicatorBackend(Enum):
    nccl = "nccl"
    ucc = "ucc"
    cuda = "cuda"


MemoryType = Enum("MemoryType", "tensor local shared global symmetric")  # `global` is a keyword
