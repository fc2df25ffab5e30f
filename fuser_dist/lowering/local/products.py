"""Gives a product to the `matmul` scheduler, with the kernel that reads it, where that is faster.

It runs once kernels and layouts are fixed. The product is rounded as if it were stored, so fusing
changes no other decision, and the `cpu` backend needs no such pass.
"""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from fuser_dist.codegen.acceptance import Refusal
from fuser_dist.codegen.generate import matmul_choice
from fuser_dist.codegen.patterns import everywhere
from fuser_dist.codegen.problem import Problem
from fuser_dist.codegen.product_op import ProductOp
from fuser_dist.codegen.schedulers.matmul_form import Form
from fuser_dist.codegen.schedulers.matmul_tiles import Tiling, seconds
from fuser_dist.codegen.segment import Frame, Segment
from fuser_dist.errors import BackendError
from fuser_dist.ir.nodes import Kind
from fuser_dist.ir.target import Target
from fuser_dist.plan.buffers import Buffer, Place, Role
from fuser_dist.plan.cost import arithmetic_seconds
from fuser_dist.plan.steps import Kernel, Start
from fuser_dist.plan.timeline import moved_bytes, step_seconds

Work = Kernel | Start
_SETTINGS = ("auto", "generated", "library")
_FARTHEST = 12  # steps between a product and a kernel that it may take in
_LEAST_INTENSITY = 1.5  # a bare product's time for arithmetic, over that for memory


def product_setting() -> str:
    setting = os.environ.get("FUSER_DIST_PRODUCTS") or "auto"
    if setting not in _SETTINGS:
        raise BackendError(f"FUSER_DIST_PRODUCTS is {setting!r}; it may be {', '.join(_SETTINGS)}")
    return setting


def generate_products(
    steps: Sequence[Work], donated: Mapping[Place, Place], target: Target
) -> list[Work]:
    """`donated` maps results to the arguments that they will overwrite."""
    if target.backend == "cpu":
        return list(steps)
    return _Products(steps, donated, target).decide_all()


def generated_alone(product: Kernel) -> Kernel:
    """A library's product as a `matmul` kernel with no more of an epilogue than its op has."""
    (node,) = product.nodes
    reads = dict(zip(node.inputs, product.reads, strict=True))
    frame = Frame(everywhere(node.outputs[0].size), ())
    segment = Segment("matmul", frame, (), (node,), tuple(reads), node.outputs, frozenset(), ())
    return Kernel("matmul", segment, tuple(reads.values()), product.writes)


class _Products:
    def __init__(
        self, steps: Sequence[Work], donated: Mapping[Place, Place], target: Target
    ) -> None:
        self.steps, self.target, self.setting = list(steps), target, product_setting()
        self.overwritten = {result.buffer: old.buffer for result, old in donated.items()}
        self.uses = Counter(buffer for step in steps for buffer in {p.buffer for p in step.places})
        self.arriving: set[Buffer] = set()  # what transfers write, and no step has waited for yet

    def buffers(self, places: Sequence[Place]) -> set[Buffer]:
        return {self.overwritten.get(place.buffer, place.buffer) for place in places}

    def decide_all(self) -> list[Work]:
        steps, i = self.steps, 0
        while i < len(steps):
            step = steps[i]
            self.arriving -= self.buffers(step.reads)
            if isinstance(step, Start):
                self.arriving |= self.buffers(step.writes)
            elif isinstance(step.call, ProductOp) and not step.reasons:
                window = slice(i, i + _FARTHEST + 2)
                steps[window] = self._decided(step, steps[window][1:])
                continue
            i += 1
        return steps

    def _decided(self, product: Kernel, later: list[Work]) -> list[Work]:
        """The same steps, with the product generated or with the reasons why it is not."""
        assert product.call is not None
        forced = self.setting == "generated" or not product.call.library
        if self.setting == "library" and not forced:
            return [replace(product, reasons=("cuBLASLt, as FUSER_DIST_PRODUCTS asks",)), *later]
        reasons = []
        for i, reader in enumerate(later):
            if not self._reads(reader, product):
                continue
            assert isinstance(reader, Kernel)
            try:
                at = self._turn(product, later[:i], reader)
                fused = self._judged(self._fused(product, reader), product, reader)
            except Refusal as refusal:
                reasons.append(f"not fused with {reader.label}: {refusal}")
                continue
            return [*later[:at], fused, *later[at:i], *later[i + 1 :]]
        try:
            if forced:
                alone = self._judged(generated_alone(product), product, None)
                return [replace(alone, reasons=(*alone.reasons, *reasons)), *later]
        except Refusal as refusal:
            assert product.call.library, refusal
            reasons.append(f"not generated: {refusal}")
        why = "cuBLASLt" if reasons else "cuBLASLt, since no kernel follows that it could take in"
        return [replace(product, reasons=(why, *reasons)), *later]

    def _reads(self, step: Work, product: Kernel) -> bool:
        """Whether it is an ordinary generated kernel that reads one of the product's results."""
        is_ordinary = isinstance(step, Kernel) and not step.call
        return is_ordinary and bool(self.buffers(step.reads) & self.buffers(product.writes))

    def _turn(self, product: Kernel, between: Sequence[Work], reader: Kernel) -> int:
        """How many of the steps `between` run before the fused kernel: none or all.

        The product must not come to wait for a transfer that it was meant to hide.
        """
        if self.buffers(reader.reads) & self.arriving:
            raise Refusal("it would have to wait for a transfer")
        if not any(self._depends(reader, step) for step in between):
            return 0
        for step in between:
            waits = isinstance(step, Start) or self.buffers(step.reads) & self.arriving
            if waits or self._depends(step, product):
                raise Refusal("another step must run between them")
        return len(between)

    def _depends(self, late: Work, early: Work) -> bool:
        return bool(
            self.buffers(late.places) & self.buffers(early.writes)
            or self.buffers(late.writes) & self.buffers(early.reads)
        )

    def _fused(self, product: Kernel, reader: Kernel) -> Kernel:
        (node,) = product.nodes
        reads = dict(zip(node.inputs, product.reads, strict=True))
        writes = dict(zip(node.outputs, product.writes, strict=True))
        assert isinstance(reader.work, Segment)
        segment = reader.work
        given = zip(segment.inputs, reader.reads, strict=True)
        others = {tensor: place for tensor, place in given if tensor not in writes}
        if segment.scheduler not in ("pointwise", "reduction"):
            raise Refusal(f"a {segment.scheduler} kernel needs more than a tile at once")
        if any(root.op.hand_schedule for root in segment.roots):
            raise Refusal("it has a hand schedule")
        if self.buffers([*others.values()]) & self.buffers(product.writes):
            raise Refusal("it reads the product as part of a larger tensor")
        if self.buffers(reader.writes) & self.buffers(product.reads):
            raise Refusal("it overwrites an operand of the product")
        reads |= others
        writes = {
            tensor: place
            for tensor, place in writes.items()
            if place.buffer.role is not Role.TEMPORARY
            or self.uses[place.buffer] > 1 + (tensor in segment.inputs)
        } | dict(zip(segment.outputs, reader.writes, strict=True))
        segment = replace(
            segment,
            scheduler="matmul",
            nodes=(node, *segment.nodes),
            inputs=tuple(reads),
            outputs=tuple(writes),
            in_step=segment.in_step - {*node.inputs, *node.outputs},
        )
        return Kernel("matmul", segment, tuple(reads.values()), tuple(writes.values()))

    def _judged(self, fused: Kernel, product: Kernel, reader: Kernel | None) -> Kernel:
        """`fused` with its reason. Raises `Refusal` if it cannot be generated, or is slower."""
        assert product.call is not None
        rates, tiling = self.target.rates, self._choice(fused)[1]
        if reader is None or self.setting == "generated":
            why = "as FUSER_DIST_PRODUCTS asks" if product.call.library else "since no library can"
            return replace(fused, reasons=(f"generated in {tiling} tiles, {why}",))
        if product.call.library and not self._is_bound_by_arithmetic(product):
            raise Refusal("the product is too thin to keep a tile's tensor cores busy")
        # A transfer that may still run holds some multiprocessors, and cuBLASLt adapts to that.
        for share in (1 - rates.transfer_share, 1.0)[not self.arriving :]:
            if product.call.library:
                apart = step_seconds(product, rates) / share
            else:
                apart = self._seconds(generated_alone(product), share)
            ours, apart = self._seconds(fused, share), apart + step_seconds(reader, rates)
            times = f"about {ours * 1e6:.0f} µs, against {apart * 1e6:.0f} µs apart"
            if ours >= apart:
                raise Refusal(f"that would take {times}")
        return replace(fused, reasons=(f"generated in {tiling} tiles: {times}",))

    def _is_bound_by_arithmetic(self, product: Kernel) -> bool:
        """Only then does the model of waves hold. cuBLASLt has other kernels for thin products."""
        rates, shapes = self.target.rates, [place.layout.shape for place in product.reads]
        memory = moved_bytes(product.places) / rates.memory_bytes
        return arithmetic_seconds(product.nodes[0], shapes, rates) > _LEAST_INTENSITY * memory

    def _choice(self, fused: Kernel) -> tuple[Form, Tiling]:
        assert isinstance(fused.work, Segment)
        layouts = [place.layout for place in fused.places]
        return matmul_choice(Problem(fused.work, layouts, self.target))

    def _seconds(self, fused: Kernel, share: float) -> float:
        """The model of waves knows nothing of memory, which the cost model adds."""
        rates, count = self.target.rates, self.target.multiprocessors
        form, tiling = self._choice(fused)
        sums = any(node.op.kind is Kind.REDUCTION for node in fused.nodes)
        own = max(seconds(form, tiling, rates, count, share), step_seconds(fused, rates))
        return own + sums * rates.kernel_seconds
