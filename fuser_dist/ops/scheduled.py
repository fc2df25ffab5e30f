"""Carries what a hand schedule says of kernels and of memory to the passes that decide those."""

from dataclasses import dataclass, field

from fuser_dist.errors import warn
from fuser_dist.ir.domains import Domains
from fuser_dist.ir.factors import Shape
from fuser_dist.ir.layout import Layout
from fuser_dist.ir.nodes import Kind, Tensor
from fuser_dist.ir.recipes import Recipe
from fuser_dist.ops.boundary import KernelEnd

IGNORED = "the hand schedule is ignored, and the kernel is scheduled automatically"


@dataclass(frozen=True)
class Scheduled(KernelEnd):
    """Its operand, made by a kernel with that loop domain, and stored in that allocation domain."""

    recipe: Recipe = field(repr=False)
    orders_loops: bool
    orders_memory: bool

    @property
    def hand_schedule(self) -> Recipe | None:
        return self.recipe if self.orders_loops else None

    def layout(self, shape: Shape) -> Layout | None:
        if not self.orders_memory:
            return None
        sizes = iter(shape)
        extents = [1 if is_reduction else next(sizes) for is_reduction in self.recipe.reductions]
        return self.recipe.replay(extents).layout(shape)


def scheduled_kernel(
    tensor: Tensor, domains: Domains, is_result: bool, line: str
) -> Scheduled | None:
    """None if `domains` leave all to the compiler. Finalizing lays out a function's results."""
    recipe = Recipe.of(domains)
    orders_loops = recipe.is_parallel
    if orders_loops and not _is_generated(tensor, bool(recipe.reduced_axes)):
        warn(f"{IGNORED}: only the result of a pointwise op or a reduction can have one", line)
        orders_loops = False
    is_permuted = list(recipe.memory_order) != sorted(recipe.memory_order)
    orders_memory = is_permuted and not is_result and tensor.node is not None
    return Scheduled(recipe, orders_loops, orders_memory) if orders_loops or orders_memory else None


def _is_generated(tensor: Tensor, is_reduced: bool) -> bool:
    """Whether a pointwise op made it, or a reduction. Pointwise ops finish that, as for a mean."""
    skipped = (Kind.VIEW, Kind.POINTWISE) if is_reduced else (Kind.VIEW,)
    while tensor.node and tensor.node.inputs and tensor.node.op.kind in skipped:
        tensor = tensor.node.inputs[0]
    return tensor.op is not None and tensor.op.kind in (Kind.POINTWISE, Kind.REDUCTION)
