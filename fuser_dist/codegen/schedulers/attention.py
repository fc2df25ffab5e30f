"""Attention: a running softmax over tiles of scores that are never stored, and its gradients.

This lists the launches and the scratch between them. docs/attention.md has the design.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from fuser_dist.codegen.launch import Code, Launch
from fuser_dist.codegen.schedulers.attention_kernel import (
    Array,
    AttentionKernel,
    Survey,
    Task,
    literal,
)
from fuser_dist.codegen.schedulers.attention_tiles import Job, Tiling
from fuser_dist.codegen.sweep import ceil_div
from fuser_dist.ir.dtypes import FLOAT32, INT32, INT64, DType
from fuser_dist.ir.layout import Layout

_RANKED_WAVES = 8  # with more, the order of the items hardly matters
_MOST_RANKED = 4096  # tiles of rows


def lower(task: Task, tilings: Sequence[Tiling]) -> Code:
    return _Lowering(task).code(tilings)


class _Lowering:
    def __init__(self, task: Task) -> None:
        self.task, self.form = task, task.form
        self.launches: list[Launch] = []
        self.scratch: list[tuple[int, DType]] = []
        places = {t: i for i, t in enumerate(task.segment.inputs + task.segment.outputs)}
        self.operands, self.results = (
            [Array(places[t], t.dtype, task.layouts[places[t]]) for t in tensors]
            for tensors in (task.operands, task.segment.outputs)
        )

    def new(self, dtype: DType, *shape: int) -> Array:
        self.scratch.append((math.prod(shape), dtype))
        return Array(len(self.task.layouts) + len(self.scratch) - 1, dtype, Layout.dense(shape))

    def code(self, tilings: Sequence[Tiling]) -> Code:
        if tilings[0].job is Job.RESULT:
            self._forward(tilings[0])
        else:
            self._backward(tilings)
        products = {tiling.job.value + "_kernel": tiling.job.products for tiling in tilings}
        shares = [products.get(own.name, 0) / sum(products.values()) for own in self.launches]
        launches = (
            replace(own, scheduler=self.task.segment.scheduler, share=share)
            for own, share in zip(self.launches, shares, strict=True)
        )
        return Code(tuple(launches), tuple(self.scratch))

    def _kernel(self, tiling: Tiling) -> AttentionKernel:
        return AttentionKernel(self.task, tiling)

    def _partial(self, whole: Array, tiling: Tiling, size: int = 0) -> Array:
        if tiling.parts == 1:
            return whole
        batch, heads, rows, own = whole.layout.shape
        return self.new(FLOAT32, tiling.parts * batch, heads, rows, size or own)

    def _forward(self, tiling: Tiling) -> None:
        (q, k, v), (result, log_total) = self.operands, self.results
        kernel, survey = self._kernel(tiling), self._survey(tiling)
        parts = self._partial(result, tiling), self._partial(log_total, tiling, 2)
        call = f"attend<Plan>(rule, {', '.join(map(kernel.heads, parts))});"
        self.launches.append(kernel.launch([q, q, q, k, v], "{}", survey, call))
        if tiling.parts > 1:
            name = f"merge<{literal(self.form.has_bias)}>"
            self.launches.append(self._kernel(tiling).join(name, parts, self.results))

    def _backward(self, tilings: Sequence[Tiling]) -> None:
        (q, k, v, result, log_total, cotangent), (dq, dk, dv) = self.operands, self.results
        padded = tilings[0].row_tiles(self.form) * tilings[0].rows
        assert all(padded % tiling.columns == 0 for tiling in tilings[1:])
        softmaxes = self.new(FLOAT32, *q.layout.shape[:2], padded, self.form.softmax_floats)
        for tiling in tilings:
            kernel, survey, job = (
                self._kernel(tiling),
                self._survey(tiling),
                tiling.job,
            )
            wholes = {Job.QUERIES: [dq], Job.KEYS: [dk], Job.VALUES: [dv]}.get(job, [dk, dv])
            parts = [self._partial(whole, tiling) for whole in wholes]
            to, rows = list(map(kernel.heads, parts)), kernel.softmaxes(softmaxes, job.transposed)
            if job.transposed:
                call = f"differentiate_keys<Plan>(rule, {to[0]}, {to[-1]});"
                self.launches.append(kernel.launch([k, v, v, q, cotangent], rows, survey, call))
            else:
                read = ", ".join(kernel.heads(x, True) for x in (result, cotangent, log_total))
                outcome = f"Outcome<Plan::Element>{{{read}}}"
                call = f"differentiate_queries<Plan>(rule, {outcome}, {rows}, {to[0]});"
                self.launches.append(
                    kernel.launch([q, cotangent, result, k, v], "{}", survey, call)
                )
            for part, whole in zip(parts, wholes, strict=True):
                if part is not whole:
                    self.launches.append(self._kernel(tiling).join("add", [part], [whole]))

    def _survey(self, tiling: Tiling) -> Survey | None:
        """With one item for each block, the loaders bound a mask of positions themselves."""
        kernel, form, blocks = (
            self._kernel(tiling),
            self.form,
            self.task.target.multiprocessors,
        )
        waves, tiles = tiling.items(form) / blocks, tiling.row_tiles(form)
        if not kernel.bounds.needs_survey and (waves <= 1 or not form.has_mask):
            return None
        is_ranked = kernel.bounds.needs_survey and 1 < waves < _RANKED_WAVES
        survey = Survey(
            self.new(INT64, kernel.surveyed, tiles, ceil_div(tiling.column_tiles(form), 32)),
            self.new(INT32, 1),
            self.new(INT32, kernel.surveyed, tiles)
            if is_ranked and 2 < tiles <= _MOST_RANKED
            else None,
        )
        self.launches.append(kernel.survey(survey))
        if survey.ranking:
            self.launches.append(self._kernel(tiling).rank(survey.table, survey.ranking))
        return survey
