"""Gives each transfer through peer memory to a kernel, and puts its source in the window.

The global stage has set it beside the product that should make it. A rank whose product cannot, as
when its shard is empty, runs a kernel that only makes the transfer. The others see no difference.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from fuser_dist.codegen.acceptance import Refusal
from fuser_dist.codegen.generate import matmul_choice
from fuser_dist.codegen.peers import ROUTED, WINDOW
from fuser_dist.codegen.problem import Problem
from fuser_dist.codegen.product_op import ProductOp
from fuser_dist.codegen.schedulers.matmul_form import Form
from fuser_dist.codegen.segment import Segment
from fuser_dist.ir.layout import Layout
from fuser_dist.ir.target import Target
from fuser_dist.lowering.local.emit import touch
from fuser_dist.lowering.local.products import Work, generated_alone, product_setting
from fuser_dist.plan.buffers import PEER_SLOT, Buffer, Place, Role
from fuser_dist.plan.steps import Kernel, Meeting, Start

_ORDERS = ("before", "beside", "after", ROUTED)


def hold_meetings(steps: Sequence[Work], target: Target) -> list[Work]:
    """No transfer passes another, so that all ranks make them in the same order."""
    if target.backend == "cpu" or not any(map(_meets, steps)):
        return list(steps)
    return _Meetings(steps, target).hold_all()


def _meets(step: Work) -> bool:
    return isinstance(step, Start) and step.transfer.meeting in _ORDERS


def _clash(one: Work, other: Work) -> bool:
    return touch(one.places, other.writes) or touch(one.writes, other.reads)


class _Meetings:
    def __init__(self, steps: Sequence[Work], target: Target) -> None:
        self.steps, self.target = list(steps), target
        self.uses: dict[Buffer, set[Work]] = defaultdict(set)
        for step in steps:
            for place in step.places:
                self.uses[place.buffer].add(step)
        self.free_from = 0  # the first step after the last meeting

    def hold_all(self) -> list[Work]:
        for start in filter(_meets, list(self.steps)):
            assert isinstance(start, Start)
            i = self.steps.index(start, self.free_from)
            try:
                self._join(start, i)
            except Refusal as refusal:
                self._put(i, i, [], _alone(start, str(refusal)), start, "beside")
        return self.steps

    def _join(self, start: Start, i: int) -> None:
        """The product or the transfer moves across the steps that lie between them."""
        steps, order = self.steps, start.transfer.meeting
        if order == ROUTED:
            raise Refusal("only the routed rows travel")
        source, result = start.places
        for j in (
            range(i - 1, self.free_from - 1, -1) if order == "after" else range(i + 1, len(steps))
        ):
            if isinstance(step := steps[j], Start):
                break
            between = steps[min(i, j) + 1 : max(i, j)]
            is_meant = {
                "before": touch(step.reads, [result]),
                "after": touch(step.writes, [source]),
            }
            if isinstance(step.call, ProductOp) and is_meant.get(order, True):
                if any(_clash(step if order == "after" else start, own) for own in between):
                    raise Refusal("another step must run between the transfer and the product")
                return self._put(min(i, j), max(i, j), between, step, start, order)
        raise Refusal("no product runs next to it")

    def _put(
        self, first: int, last: int, between: list[Work], kernel: Kernel, start: Start, order: str
    ) -> None:
        """Replaces the steps from `first` to `last`. A `Refusal` changes nothing."""
        source, result = start.reads[0], start.writes[0]
        stays = self._can_lie_in_window(source, start, last)
        window = source if stays else Place.new(Layout.dense(source.layout.shape), source.dtype)
        meeting = Meeting(start.transfer, source, result, window, order)
        joined = self._generated(kernel, meeting) if kernel.call else kernel
        joined = replace(joined, meeting=meeting)
        buffer = window.buffer
        buffer.role, buffer.slot, buffer.start = Role.PEER, PEER_SLOT, WINDOW.start
        pair: list[Work] = [joined, start] if order == "after" else [start, joined]
        self.steps[first : last + 1] = [*between, *pair]
        self.free_from = first + len(between) + 2

    def _can_lie_in_window(self, source: Place, start: Start, last: int) -> bool:
        """It must be a whole temporary that lives between the last meeting and this one."""
        buffer = source.buffer
        is_whole = buffer.role is Role.TEMPORARY and buffer.nbytes == source.nbytes
        uses = self.uses[buffer]
        only_here = all(step is start or isinstance(step, Kernel) for step in uses)
        is_private = is_whole and only_here and buffer is not start.writes[0].buffer
        last_step = self.steps[last]
        # An all-reduce sums in the window, so a product beside it must not read the terms.
        is_spoilt = start.transfer.routine == "allreduce" and touch(last_step.reads, [source])
        is_spoilt &= last_step is not start
        return is_private and not is_spoilt and uses <= {*self.steps[self.free_from : last + 1]}

    def _generated(self, product: Kernel, meeting: Meeting) -> Kernel:
        if product_setting() == "library":
            raise Refusal("FUSER_DIST_PRODUCTS asks for the library's products")
        if product.call and product.call.replicated:
            raise Refusal("other ranks compute the same product, and must agree bit for bit")
        kernel = product if isinstance(product.work, Segment) else generated_alone(product)
        assert isinstance(kernel.work, Segment)
        layouts = [place.layout for place in kernel.places]
        form, tiling = matmul_choice(Problem(kernel.work, layouts, self.target))
        _check(kernel, form, meeting, meeting.errand.row_bytes)
        routine = meeting.transfer.routine
        why = f"generated in {tiling} tiles, with the {routine} {meeting.order} it by peer memory"
        others = (own for own in product.reasons if own.startswith("not fused"))
        return replace(kernel, reasons=(why, *others))


def _check(kernel: Kernel, form: Form, meeting: Meeting, row_bytes: int) -> None:
    """Raises `Refusal` unless the product's tiles line up with the transfer's pieces."""
    source, result, window = meeting.places
    length = row_bytes // source.dtype.itemsize
    reads = [place for place in kernel.reads if touch([place], [result])]
    writes = [place for place in kernel.writes if touch([place], [source])]
    is_plain = form.batch == 1 and not form.grouped_axis

    def is_top_of(place: Place, layout: Layout, whole: Place) -> bool:
        """Whether these are the first rows of the transfer's matrix."""
        same_start = layout.offset == whole.layout.offset and place.dtype == whole.dtype
        return is_plain and same_start and layout.is_dense

    if meeting.order == "before":
        operand = kernel.reads[form.a.place]
        fits = is_top_of(operand, form.a.layout, result) and form.terms == length
        if not fits or form.a.place == form.b.place or operand.nbytes > result.nbytes:
            raise Refusal("the product does not read it as the rows of its first operand")
        if any(form.a.place in places for places in _read_by_epilogue(kernel)):
            raise Refusal("the product's epilogue reads it too")
        reads.remove(operand)
    if meeting.order == "after":
        written = writes.pop()
        fits = is_top_of(written, written.layout, source) and form.columns == length
        whole = written.nbytes == form.rows * row_bytes
        if not fits or not whole or form.swapped or source is not window:
            raise Refusal("the product cannot write it straight into the window")
    if reads or writes or touch(kernel.writes, [result]):
        raise Refusal("the product needs the transfer's memory meanwhile")


def _read_by_epilogue(kernel: Kernel) -> list[list[int]]:
    """The places that each node reads, but for the product's two operands."""
    assert isinstance(kernel.work, Segment)
    numbers = {tensor: i for i, tensor in enumerate(kernel.work.inputs)}
    inputs = [kernel.nodes[0].inputs[2:], *(node.inputs for node in kernel.nodes[1:])]
    return [[numbers[tensor] for tensor in own if tensor in numbers] for own in inputs]


def _alone(start: Start, why: str) -> Kernel:
    reasons = (f"alone, since {why}",)
    return Kernel("meeting", start.as_node(), start.reads, start.writes, reasons=reasons)
