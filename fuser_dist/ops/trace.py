"""`Trace`: the builder under a user's function, with what only tracing needs."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from fuser_dist.errors import TraceError, user_line
from fuser_dist.ir.domains import Domains
from fuser_dist.ir.fusion import Builder, current_builder
from fuser_dist.ir.nodes import Op, Tensor
from fuser_dist.mesh.device_mesh import DeviceMesh
from fuser_dist.mesh.sharding import Sharding
from fuser_dist.ops.arguments import check_size

MOST_OPS = 500_000


class Trace(Builder):
    def __init__(self, capture: Callable[[Any], Any]) -> None:
        """`capture` turns an array that the function closes over into a traced input."""
        super().__init__()
        self.capture = capture
        self.warns_of_parameters = False  # closed-over tensors that autograd wants gradients of
        self.streams = itertools.count()
        # The salts of attentions whose dropout mask a gradient draws again by ordinary ops.
        self.portable_masks: set[tuple[int, ...]] = set()
        self.regions = itertools.count(1)
        self.loops = itertools.count()
        self.open_gradients = (
            0  # how many functions are being traced in order to differentiate them
        )
        self.open_rules = 0  # how many of those a `custom_vjp` that is being traced serves
        self.microbatch: Any = None  # inside a loop, a whole number that is different each time
        self.meshes: list[DeviceMesh] = []  # of the arguments
        self.last_work: dict[DeviceMesh, int] = {}  # the latest node on each, scalars aside
        # What the user scheduled by hand, and the line that did it last.
        self.domains: dict[Tensor, Domains] = {}
        self.device_meshes: dict[Tensor, DeviceMesh] = {}
        self.guessed_meshes: dict[Tensor, DeviceMesh] = {}
        self.lines: dict[Tensor, str] = {}
        # The trace of a function that reads `.spec` holds for those specs only.
        self.shapes_with_read_specs: set[tuple[int, ...]] = set()
        self.expert_body: Any = None  # while `ops.experts` traces its function; see ops/experts.py
        self.recorded_line: str | None = None  # set while an op that was recorded earlier is traced

    def caller_line(self) -> str:
        """The line of the user's program that applies the current op."""
        return self.recorded_line or user_line()

    @contextmanager
    def narrowing_sums(self, narrow: bool) -> Iterator[None]:
        """With `narrow`, the sums of the ops in the block may cross ranks in half precision."""
        outer = self.scope.narrow_sums
        self.scope = self.scope._replace(narrow_sums=outer or narrow)
        try:
            yield
        finally:
            self.scope = self.scope._replace(narrow_sums=outer)

    @contextmanager
    def inside_expert(self, body: Any) -> Iterator[None]:
        """In the block, `body` takes over each op. What it emits itself goes in a block of None."""
        outer, self.expert_body = self.expert_body, body
        try:
            yield
        finally:
            self.expert_body = outer

    def emit(
        self, op: Op, *inputs: Tensor, shardings: Sequence[Sharding | None] | None = None
    ) -> tuple[Tensor, ...]:
        if (body := self.expert_body) and not shardings:
            with self.inside_expert(None):
                return tuple(view.tensor for view in body.emit(op, inputs))
        if len(self.nodes) >= MOST_OPS:
            raise TraceError(
                f"a traced function has at most {MOST_OPS:,} ops; Python loops are unrolled, "
                "so move a long one outside jit"
            )
        results = super().emit(op, *inputs, shardings=shardings)
        for tensor in results:
            check_size(tensor.shape, op.name)
        return results


def is_tracing() -> bool:
    """Whether shapes are global. Passes also apply ops, to a rank's own parts."""
    return isinstance(current_builder(), Trace)


def current_trace() -> Trace:
    builder = current_builder()
    if not isinstance(builder, Trace):
        raise TraceError("this works only while a function is traced")
    return builder
