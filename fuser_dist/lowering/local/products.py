"""Gives a product to the `matmul` scheduler, with the kernel that reads it, where that is faster.

It runs once kernels and layouts are fixed. The product is rounded as if it were stored, so fusing
changes no other decision, and the `cpu` backend needs no such pass.
"""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fuser_dist.codegen.acceptance import Refusal
from fuser_dist.codegen.generate import matmul_choice
from fuser_dist.codegen.patterns import everywhere
from fuser_dist.codegen.problem import Problem
from fuser_dist.codegen.product_op import ProductOp
from fuser_dist.codegen.segment import Frame, Segment
from fuser_dist.errors import BackendError
from fuser_dist.ir.target import Target
from fuser_dist.plan.buffers import Buffer, Place, Role
from fuser_dist.plan.steps import Kernel, Start

Work = Kernel | Start
_SETTINGS = ("auto", "generated", "library")
_FARTHEST = 12  # steps between a product and a kernel that it may take in


def product_setting() -> str:
    setting = os.environ.get("FUSER_DIST_PRODUCTS") or "auto"
    if setting not in _SETTINGS:
        raise BackendError(f"FUSER_DIST_PRODUCTS is {setting!r}; it may be {', '.join(_SETTINGS)}")
    return setting


def generate_products(given: Sequence[Work], target: Target) -> list[Work]:
    steps, setting = list(given), product_setting()
    if target.backend == "cpu" or setting != "generated":
        return steps
    uses = Counter(buffer for step in steps for buffer in _buffers(step.places))
    arriving: set[Buffer] = set()  # what transfers write, and no step has waited for yet
    i = 0
    while i < len(steps):
        step = steps[i]
        arriving -= _buffers(step.reads)
        if isinstance(step, Start):
            arriving |= _buffers(step.writes)
        elif isinstance(step.call, ProductOp) and not isinstance(step.work, Segment):
            window = slice(i, i + _FARTHEST + 2)
            steps[window] = _decided(steps[window], arriving, uses, target)
            continue
        i += 1
    return steps


def _buffers(places: Sequence[Place]) -> set[Buffer]:
    return {place.buffer for place in places}


def _decided(
    steps: list[Work], arriving: set[Buffer], uses: Counter[Buffer], target: Target
) -> list[Work]:
    product = steps[0]
    assert isinstance(product, Kernel)
    for reader, goes_first in _readers(steps, arriving):
        fused = _fused(product, reader, uses)
        try:
            _choice(fused, target)
        except Refusal:
            continue
        gone, kept = (reader, product) if goes_first else (product, reader)
        return [fused if step is kept else step for step in steps if step is not gone]
    fused = _fused(product, None, uses)
    _choice(fused, target)
    return [fused, *steps[1:]]


def _choice(step: Kernel, target: Target) -> object:
    assert isinstance(step.work, Segment)
    return matmul_choice(Problem(step.work, [place.layout for place in step.places], target))


def _readers(steps: Sequence[Work], arriving: set[Buffer]) -> Iterator[tuple[Kernel, bool]]:
    """The kernels that read the first step's results and could run with it: each with whether
    they can do so in the product's turn. If not, the product can wait for theirs."""
    product = steps[0]
    for i, step in enumerate(steps):
        if not isinstance(step, Kernel) or not isinstance(step.work, Segment) or step.call:
            continue
        if _buffers(step.reads).isdisjoint(_buffers(product.writes)):
            continue
        if _buffers(step.reads) & arriving:
            continue
        between = steps[1:i]
        if not any(_depends(step, other) for other in between):
            yield step, True
        elif not any(
            isinstance(other, Start) or _depends(other, product) or _buffers(other.reads) & arriving
            for other in between
        ):
            yield step, False


def _depends(late: Work, early: Work) -> bool:
    return bool(
        _buffers(late.places) & _buffers(early.writes)
        or _buffers(late.writes) & _buffers(early.reads)
    )


def _fused(product: Kernel, reader: Kernel | None, uses: Counter[Buffer]) -> Kernel:
    (node,) = product.nodes
    reads = dict(zip(node.inputs, product.reads, strict=True))
    writes = dict(zip(node.outputs, product.writes, strict=True))
    if reader is None:
        frame = Frame(everywhere(node.outputs[0].size), ())
        segment = Segment("matmul", frame, (), (), (), (), frozenset(), ())
    else:
        assert isinstance(reader.work, Segment)
        segment = reader.work
        own = zip(segment.inputs, reader.reads, strict=True)
        reads |= {tensor: place for tensor, place in own if tensor not in writes}
        writes = {
            tensor: place
            for tensor, place in writes.items()
            if place.buffer.role is not Role.TEMPORARY
            or uses[place.buffer] > 1 + (tensor in segment.inputs)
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
