"""A distributed fusion compiler and runtime."""

from fuser_dist import ops, testing
from fuser_dist.collectives.membership import join_job
from fuser_dist.errors import (
    BackendError,
    CallError,
    CheckpointError,
    FuserError,
    RankError,
    ShapeError,
    ShardingError,
    TraceError,
)
from fuser_dist.frontend.array import ShardedArray
from fuser_dist.frontend.array_type import ArraySpec
from fuser_dist.frontend.choosing import choose_specs
from fuser_dist.frontend.custom_vjp import custom_vjp
from fuser_dist.frontend.differentiate import checkpoint, grad, value_and_grad
from fuser_dist.frontend.jit import jit
from fuser_dist.frontend.loading import load
from fuser_dist.frontend.profiling import Profile, profile
from fuser_dist.frontend.saving import save
from fuser_dist.frontend.session import world
from fuser_dist.frontend.sharing import from_callback, from_local, shard
from fuser_dist.frontend.timing import Timing, benchmark, synchronize
from fuser_dist.frontend.vjp import vjp, vjp_plans
from fuser_dist.ir.domains import IterDomain
from fuser_dist.ir.trees import tree_map
from fuser_dist.mesh.device_mesh import DeviceMesh
from fuser_dist.mesh.parallel_type import ParallelType
from fuser_dist.mesh.spec import Stored, Strided
from fuser_dist.ops.custom import custom_op
from fuser_dist.ops.tensor_view import TensorView
from fuser_dist.report.plan import Plan

__all__ = [
    "ArraySpec",
    "BackendError",
    "CallError",
    "CheckpointError",
    "DeviceMesh",
    "FuserError",
    "IterDomain",
    "ParallelType",
    "Plan",
    "Profile",
    "RankError",
    "ShapeError",
    "ShardedArray",
    "ShardingError",
    "Stored",
    "Strided",
    "TensorView",
    "Timing",
    "TraceError",
    "benchmark",
    "checkpoint",
    "choose_specs",
    "custom_op",
    "custom_vjp",
    "from_callback",
    "from_local",
    "grad",
    "jit",
    "load",
    "ops",
    "profile",
    "save",
    "shard",
    "synchronize",
    "testing",
    "tree_map",
    "value_and_grad",
    "vjp",
    "vjp_plans",
    "world",
]

join_job()
