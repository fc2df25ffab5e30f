"""SVG pictures: the timeline of the two streams, and a tensor's shards on its mesh."""

import itertools
import math
from collections.abc import Mapping, Sequence
from xml.etree.ElementTree import Element

import numpy as np

from fuser_dist.mesh.cuts import owned_blocks
from fuser_dist.mesh.sharding import Sharding
from fuser_dist.plan.plan import RankPlan
from fuser_dist.plan.steps import Kernel, Start
from fuser_dist.report import facts
from fuser_dist.report.markup import element

_INK, _FAINT = "#1f2933", "#66727f"
_FILLS = {
    "library call": "#8ab8e6",
    "generated kernel": "#7fc9a0",
    "transfer": "#f5b861",
    "compute waits": "#f4c7c7",
}
_BRIEF = {"allgather": "AG", "reduce_scatter": "RS", "allreduce": "AR", "alltoall": "A2A"}
_BRIEF |= {"matmul": "MM", "attention": "att"}
_WIDTH, _LEFT, _RIGHT, _LANE, _BAND = 1000, 104, 24, 26, 122
_MOST_PIECES, _MOST_RANKS = 32, 8  # that are drawn along one axis


def _svg(width: float, height: float, label: str, parts: Sequence[Element]) -> Element:
    return element(
        "svg",
        element("rect", width="100%", height="100%", fill="white"),
        *parts,
        xmlns="http://www.w3.org/2000/svg",
        viewBox=f"0 0 {width} {height}",
        width=width,
        height=height,
        role="img",
        aria_label=label,
        font_family="system-ui, sans-serif",
        font_size=10,
    )


def _text(text: str, x: float, y: float, anchor: str = "start", **style: object) -> Element:
    return element("text", text, x=x, y=y, text_anchor=anchor, **{"fill": _INK} | style)


def _text_width(text: str) -> float:
    """At most, in the widest of the usual fonts."""
    return sum(9.8 if letter in "mw+" else 7.4 if letter.isupper() else 6.4 for letter in text)


def _box(
    x: float, y: float, width: float, height: float, fill: str, tip: str, *labels: str
) -> Element:
    """A rectangle with the first of `labels` that fits."""
    edge = min(1.0, width / 4)
    parts = [
        element(
            "rect",
            x=x,
            y=y,
            width=max(width, 0.3),
            height=height,
            fill=fill,
            stroke="white",
            stroke_width=edge,
        )
    ]
    fitting = [label for label in labels if _text_width(label) + 2 <= width and height >= 11]
    parts += [_text(label, x + width / 2, y + height / 2 + 4, "middle") for label in fitting[:1]]
    return element("g", element("title", tip), *parts)


def timelines(plans: Mapping[str, RankPlan]) -> Element:
    """One band for each plan, all to the same scale."""
    longest = max((s.end for plan in plans.values() for s in plan.timeline), default=0) or 1e-6
    parts = []
    for i, (name, plan) in enumerate(plans.items()):
        parts += _band(name, plan, i * _BAND, longest)
    bottom = len(plans) * _BAND
    for i, (meaning, fill) in enumerate(_FILLS.items()):
        x = _LEFT + 140 * i
        parts.append(element("rect", x=x, y=bottom + 2, width=12, height=12, fill=fill))
        parts.append(_text(meaning, x + 17, bottom + 12))
    parts.append(
        _text(
            "times are the cost model's estimates", _WIDTH - _RIGHT, bottom + 12, "end", fill=_FAINT
        )
    )
    return _svg(_WIDTH, bottom + 24, "timeline of the compute and communication streams", parts)


def _band(name: str, plan: RankPlan, top: int, longest: float) -> list[Element]:
    scale = (_WIDTH - _LEFT - _RIGHT) / longest
    lanes = {"compute": top + 32, "communication": top + 36 + _LANE}
    heading = f"{name}: estimated {facts.duration(plan.estimated_seconds)}"
    heading += ", of which one microbatch is drawn" * bool(plan.loops)
    parts = [_text(heading, _LEFT, top + 22, font_size=13, font_weight=600)]
    parts += [_text(lane, _LEFT - 8, y + 17, "end", fill=_FAINT) for lane, y in lanes.items()]

    power = 10 ** math.floor(math.log10(longest / 8))
    tick = next(n * power for n in (1, 2, 5, 10) if n * power * 8 >= longest)
    for i in range(int(longest / tick) + 1):
        x, y = _LEFT + i * tick * scale, top + 40 + 2 * _LANE
        parts.append(element("line", x1=x, x2=x, y1=top + 30, y2=y, stroke="#dde2e7"))
        parts.append(_text(f"{i * tick * 1e3:g} ms", x, y + 12, "middle", fill=_FAINT))

    for row in facts.step_rows(plan)[0]:
        step, start, end = row.span
        lane, kind, labels = "compute", "compute waits", list[str]()
        if isinstance(step, Start):
            routine = step.transfer.routine
            lane, kind, labels = (
                "communication",
                "transfer",
                [routine, _BRIEF.get(routine, routine)],
            )
        elif isinstance(step, Kernel):
            kind = "library call" if step.is_library else "generated kernel"
            labels = [step.scheduler, _BRIEF.get(step.scheduler, step.scheduler)]
        if end > start:
            tip = f"{row.code}\n{row.what}, {facts.duration(end - start)}\n{facts.short(step.line)}"
            x, width = _LEFT + start * scale, (end - start) * scale
            parts.append(_box(x, lanes[lane], width, _LANE, _FILLS[kind], tip, *labels))
    return parts


def _pieces(sharding: Sharding, axis: int | None) -> list[tuple[float, float, dict[str, int]]]:
    """Stretches of an axis, as shares of it, with their owners' coordinates. Where there are too
    many, the first ones stand for all."""
    if axis is None or not sharding.shape[axis]:
        return [(0.0, 1.0, {})]
    extent, cuts = sharding.shape[axis], sharding.cuts[axis]
    found = []
    for place in itertools.product(*(range(cut.size) for cut in cuts)):
        at = {cut.axis: i for cut, i in zip(cuts, place, strict=True)}
        found += [(a, b, at) for a, b in owned_blocks(extent, cuts, at)[:_MOST_PIECES].tolist()]
    found = sorted(found, key=lambda piece: piece[0])[:_MOST_PIECES]
    return [(a / found[-1][1], b / found[-1][1], at) for a, b, at in found]


def shards(sharding: Sharding, rank: int) -> Element:
    """Two axes of the tensor beside the mesh. A rank has the colour of its shard."""
    mesh, shape = sharding.mesh, sharding.shape
    assert mesh is not None
    drawn = sorted(sorted(range(len(shape)), key=lambda i: (not sharding.cuts[i], -shape[i]))[:2])
    axes = [None, *drawn][-2:]
    cutting = [cut.axis for i in drawn for cut in sharding.cuts[i]]

    def fill(at: Mapping[str, int]) -> str:
        number = np.ravel_multi_index(
            [at.get(a, 0) for a in cutting], [mesh.extent(a) for a in cutting]
        )
        return f"hsl({(210 + number * 137.5) % 360:.0f} 62% 78%)"

    parts, (rows, columns) = [], (_pieces(sharding, axis) for axis in axes)
    for (top, bottom, of_row), (left, right, of_column) in itertools.product(rows, columns):
        at = of_row | of_column
        owners = mesh.ranks[tuple(at.get(a, slice(None)) for a in mesh.axes)].ravel().tolist()
        names = ",".join(map(str, owners))
        box = 22 + 220 * left, 20 + 104 * top, 220 * (right - left), 104 * (bottom - top)
        parts.append(
            _box(
                *box, fill(at), f"ranks {names}", names, f"{owners[0]},.." if owners[1:] else names
            )
        )
    for axis, pieces, x, y, turn in (axes[1], columns, 132, 13, 0), (axes[0], rows, 15, 72, -90):
        if axis is not None:
            partly = " (its start)" * (len(pieces) == _MOST_PIECES)
            label = f"axis {axis}: {shape[axis]}{partly}"
            parts.append(
                _text(label, x, y, "middle", fill=_FAINT, transform=f"rotate({turn} {x} {y})")
            )

    grid = mesh.ranks.reshape(-1, mesh.shape[-1])
    cropped = grid[:_MOST_RANKS, :_MOST_RANKS]
    label = "mesh " + "x".join(map(str, mesh.shape)) + " (a corner)" * (cropped.size < grid.size)
    parts.append(_text(label, 258, 13, fill=_FAINT))
    height = min(22, 104 / len(cropped))
    for (i, j), other in np.ndenumerate(cropped):
        x, y = 258 + 22 * j, 20 + height * i
        parts.append(
            _box(x, y, 22, height, fill(mesh.coordinates(other)), f"rank {other}", str(other))
        )
        if other == rank:
            parts.append(
                element(
                    "rect", x=x + 1, y=y + 1, width=20, height=height - 2, fill="none", stroke=_INK
                )
            )
    return _svg(440, 130, "the shards of a tensor on its mesh", parts)
