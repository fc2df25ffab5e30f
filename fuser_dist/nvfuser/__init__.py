"""nvFuser's Python interface, on this project's IR, passes and backends. It needs PyTorch."""

from fuser_dist.nvfuser import multidevice, ops, pytorch_utils
from fuser_dist.nvfuser.cache import LruFusionCache
from fuser_dist.nvfuser.definition import FusionDefinition
from fuser_dist.nvfuser.dtensors import execute_with_dtensors
from fuser_dist.nvfuser.enums import CommunicatorBackend, DataType, MemoryType, ParallelType
from fuser_dist.nvfuser.profiler import PythonProfiler, get_fusion_profile
from fuser_dist.nvfuser.tensor_view import IterDomain, TensorView
from fuser_dist.nvfuser.values import Fusion, Val

__all__ = [
    "CommunicatorBackend",
    "DataType",
    "Fusion",
    "FusionDefinition",
    "IterDomain",
    "LruFusionCache",
    "MemoryType",
    "ParallelType",
    "PythonProfiler",
    "TensorView",
    "Val",
    "execute_with_dtensors",
    "get_fusion_profile",
    "multidevice",
    "ops",
    "pytorch_utils",
]
