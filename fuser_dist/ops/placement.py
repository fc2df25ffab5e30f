"""Ops that say where a tensor lies, and leave its values alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fuser_dist.errors import ShardingError
from fuser_dist.mesh.device_mesh import DeviceMesh
from fuser_dist.mesh.sharding import Sharding
from fuser_dist.mesh.spec import SpecLike, describe, normalize_spec, parse_spec
from fuser_dist.ops.pointwise import Identity, marked
from fuser_dist.ops.tensor_view import Operand, TensorView, as_view
from fuser_dist.ops.trace import current_trace


@dataclass(frozen=True)
class Reshard(Identity):
    sets_sharding = True
    target: Sharding

    def target_sharding(self, *operands: Sharding) -> Sharding:
        return self.target

    def gradient(self, cotangents: Sequence[Any], inputs: Any, outputs: Any) -> Sequence[Any]:
        return [follow(cotangents[0], inputs[0])]

    def __str__(self) -> str:
        return f"reshard<{describe(self.target)} on {self.target.mesh}>"


@dataclass(frozen=True)
class Follow(Identity):
    """Its first operand, lying as the second does. It does not read the second."""

    sets_sharding = True

    def target_sharding(self, *operands: Sharding) -> Sharding:
        return operands[1]

    def gradient(self, cotangents: Sequence[Any], inputs: Any, outputs: Any) -> Sequence[Any]:
        return [follow(cotangents[0], inputs[0]), None]


def follow(x: TensorView, leader: TensorView) -> TensorView:
    result = marked(x, Follow(), leader)
    result.mesh = leader.mesh or x.mesh
    return result


def reshard(x: Operand, spec: SpecLike, mesh: DeviceMesh | None = None) -> TensorView:
    """Fixes how `x` lies, on `mesh` if one is given, else on its own."""
    x = as_view(x)
    meshes = current_trace().meshes
    mesh = mesh if mesh is not None else x.mesh or (meshes[0] if len(meshes) == 1 else None)
    if mesh is None:
        if all(entry is None for entry in normalize_spec(spec, x.shape)):
            return as_view(x)
        raise ShardingError(f"reshard: x lies on no mesh, so the spec {spec} needs mesh=")
    target = parse_spec(mesh, spec, x.shape, "reshard: spec")
    result = TensorView(
        marked(x, Reshard(target)).tensor, mesh, normalize_spec(spec, x.shape), x.weak
    )
    result.reduced = x.reduced
    return result
