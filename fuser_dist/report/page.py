"""Plans as one HTML page that needs no other file and runs no script."""

from collections.abc import Iterable, Mapping, Sequence
from importlib.resources import files
from xml.etree.ElementTree import Element, tostring

from fuser_dist.ir.nodes import Tensor
from fuser_dist.mesh.sharding import Sharding
from fuser_dist.mesh.spec import describe
from fuser_dist.plan.plan import RankPlan
from fuser_dist.plan.steps import Kernel, Start
from fuser_dist.report import facts, pictures
from fuser_dist.report.growth import warning
from fuser_dist.report.loops import loop_lines
from fuser_dist.report.markup import element
from fuser_dist.report.peak import peak_lines

_TENSOR_HEADS = ("tensor", "type", "sharding", "logical domain", "loop domain", "allocation domain")
_MOST_NAMES = 6  # under one picture of shards


class Page(str):
    """HTML text, which a notebook shows inline."""

    def _repr_html_(self) -> str:
        style = "width: 100%; height: 640px; border: 0; resize: vertical"
        frame = element("iframe", srcdoc=self, sandbox="", title="plan", style=style)
        return tostring(frame, "unicode", method="html")


def page(title: str, plans: Mapping[str, RankPlan]) -> Page:
    head = element(
        "head",
        element("meta", charset="utf-8"),
        element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        element("title", title),
        element("style", (files(__package__) / "page.css").read_text()),
    )
    body = element("body", element("h1", title), _wide(pictures.timelines(plans)))
    for name, plan in plans.items():
        body.append(element("section", element("h2", name), *_sections(plan)))
    return Page(
        "<!DOCTYPE html>\n"
        + tostring(element("html", head, body, lang="en"), "unicode", method="html")
    )


def _wide(content: Element) -> Element:
    return element("div", content, class_="wide")


def _table(heads: Sequence[str], rows: Iterable[Sequence[Element | str]], kind: str) -> Element:
    header = element("tr", *(element("th", head) for head in heads))
    body = (element("tr", *(element("td", cell) for cell in row)) for row in rows)
    return _wide(element("table", element("thead", header), element("tbody", *body), class_=kind))


def _folded(summary: str, *content: Element) -> Element:
    return element("details", element("summary", summary), *content)


def _line(line: str) -> Element:
    return element("span", facts.short(line), title=line)


def _sections(plan: RankPlan) -> list[Element]:
    parts = [element("p", f"Rank {plan.rank} on {plan.target.backend}: {facts.summary(plan)}.")]
    if text := warning(plan.program):
        parts.append(element("p", element("strong", "Warning: "), f"{text}."))
    if plan.loops:
        parts += [element("h3", "Microbatches"), element("pre", "\n".join(loop_lines(plan)))]
    if plan.collectives:
        heads = ("", "collective", "size", "chunks", "group", "cause", "line")
        rows = [(*row[:-1], _line(row.line)) for row in facts.collective_rows(plan)]
        parts += [element("h3", "Collectives"), _table(heads, rows, "collectives")]
    if figures := _figures(plan):
        parts += [element("h3", "Shards"), element("div", *figures, class_="figures")]

    steps, results = facts.step_rows(plan)
    peak = peak_lines(plan, facts.buffer_names(plan))
    table = _table(("at", "takes", "step", "line"), map(_step, steps), "steps")
    returned = element("p", element("code", f"return {results}"))
    return [
        *parts,
        element("h3", "Details"),
        _folded(f"{len(steps)} steps", table, returned),
        _folded("Alive at the peak", element("pre", "\n".join(peak))),
        _folded(
            "Arguments and results", _table(_TENSOR_HEADS, facts.interface_rows(plan), "tensors")
        ),
        _folded(
            "Intermediate tensors", _table(_TENSOR_HEADS, facts.intermediate_rows(plan), "tensors")
        ),
    ]


def _step(row: facts.StepRow) -> tuple[Element | str, ...]:
    step, start, end = row.span
    kind = "kernel" if isinstance(step, Kernel) else "start" if isinstance(step, Start) else "wait"
    notes = (element("div", note, class_="note") for note in (row.what, *row.notes))
    cell = element("div", element("code", row.code), *notes, class_=kind)
    if isinstance(step, Kernel) and step.source:
        cell.append(_folded("CUDA source", element("pre", step.source)))
    return facts.duration(start), facts.duration(end - start), cell, _line(step.line)


def _figures(plan: RankPlan) -> list[Element]:
    """One for each way in which arguments and results are cut."""
    tensors: list[Tensor] = [*plan.program.inputs, *plan.program.outputs]
    alike: dict[Sharding, list[str]] = {}
    for row, tensor in zip(facts.interface_rows(plan), tensors, strict=True):
        if any(tensor.placed.cuts):
            alike.setdefault(tensor.placed, []).append(row.name)
    figures = []
    for sharding, names in alike.items():
        more = f" and {len(names) - _MOST_NAMES} more" if names[_MOST_NAMES:] else ""
        caption = element(
            "figcaption",
            element("strong", ", ".join(names[:_MOST_NAMES]) + more),
            element("code", f"{list(sharding.shape)} {describe(sharding)}"),
        )
        figures.append(element("figure", caption, pictures.shards(sharding, plan.rank)))
    return figures
