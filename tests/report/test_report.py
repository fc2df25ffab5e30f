import html
import json
import re
import shutil
import subprocess

import numpy as np
import pytest

import fuser_dist as fuser
from fuser_dist import ArraySpec, Strided, ops
from fuser_dist.report.pictures import shards
from tests.support import mesh_of

HOSTILE = "</style><script>document.title='ran'</script><img src=x>&amp;é"


def layer(x, weights):
    y = ops.reshard(ops.softmax(x) @ weights[HOSTILE], ("y", None))
    return ops.sum(ops.exp(y), axis=1), ops.max(y, axis=0)


@pytest.fixture(scope="module")
def plan():
    mesh = mesh_of(2, 2)
    x = ArraySpec((512, 256), np.float32, mesh, ("y", None))
    weight = ArraySpec((256, 384), np.float32, mesh, (None, Strided("x", 3)))
    return fuser.jit(layer).plan(x, {HOSTILE: weight}, rank=2, backend="cuda")


def test_the_text_gives_tensors_collectives_and_kernels(plan):
    text, line = str(plan), layer.__code__.co_firstlineno + 1
    assert re.match(r"plan of rank 2 on cuda: peak memory [\d.]+ .B, estimated time \d+ us", text)
    assert "x: float32[512, 256] ('y', None)" in text and HOSTILE in text
    assert "loop [iDIDy{2}, iS{256}, iS{256}] allocation [iDIDy{2}, iS{256}, iS{256}]" in text
    assert "c0: allgather of 393 kB over x: ranks 2, 3" in text
    assert re.search(rf"reshard needs \('y', None\).*\(at .*test_report.py:{line}\)", text)
    assert "c1: allreduce of 1.54 kB over y: ranks 0, 2" in text
    assert re.search(r"= normalization\(x\)  # .*exp", text)
    assert "exp at test_report.py" in plan.explain(all_tensors=True) and "exp at" not in text


def test_the_text_says_why_kernels_are_apart():
    x = ArraySpec((64, 64), np.float32, mesh_of(1))
    text = str(fuser.jit(lambda x: ops.softmax(ops.softmax(x, 0), 1)).plan(x))
    assert "not fused with" in text


def test_programs_without_work_or_outside_the_mesh_have_reports():
    x = ArraySpec((0, 4), np.float32, fuser.DeviceMesh([1, 2]), ("x", None))
    for f in (lambda x: None, lambda x: x, lambda x: ops.sum(x, axis=0)):
        for rank in (0, 1):
            plan = fuser.jit(f).plan(x, rank=rank)
            assert "return" in str(plan) and "<svg" in plan.to_html()


def test_the_picture_gives_each_block_to_its_owners():
    mesh = fuser.DeviceMesh([[3, 1], [0, 2]])
    x = ArraySpec((5, 8), np.float32, mesh, (None, Strided("y", 2)))
    sharding = fuser.jit(ops.exp).plan(x).program.inputs[0].placed
    boxes = [(g.find("title").text, g.find("rect").attrib) for g in shards(sharding, 0).iter("g")]
    assert [tip for tip, _ in boxes[:4]] == ["ranks 3,1", "ranks 0,2"] * 2
    assert [box["x"] for _, box in boxes[:4]] == ["22", "77", "132", "187"]
    fills = {tip: box["fill"] for tip, box in boxes}
    assert fills["rank 0"] == fills["rank 2"] == fills["ranks 0,2"] != fills["rank 3"]


PROBE = """<script>
document.querySelectorAll("details").forEach((details) => (details.open = true));
const width = (node) => node.getBoundingClientRect().width;
const labelled = [...document.querySelectorAll("svg g")].filter((g) => g.querySelector("text"));
document.body.textContent = JSON.stringify({
  title: document.title,
  foreign: document.querySelectorAll("script, img, link, [src], [href]").length,
  captions: [...document.querySelectorAll("figcaption strong")].map((node) => node.innerText),
  pictures: [...document.querySelectorAll("svg")].map(width),
  labels: labelled.length,
  spilled: labelled.filter((g) => width(g.lastChild) > width(g.querySelector("rect"))).length,
  sideways: document.documentElement.scrollWidth > innerWidth,
});
</script>"""


def in_browser(page, folder, width=1200):
    """The document after Chromium has loaded it and run its scripts."""
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if not browser:
        pytest.skip("needs Chromium")
    (folder / "page.html").write_text(page, "utf-8")
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
    flags += [f"--user-data-dir={folder / 'profile'}", f"--window-size={width},900", "--dump-dom"]
    command = [browser, *flags, (folder / "page.html").as_uri()]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout


@pytest.mark.parametrize("width", [1200, 500])
def test_a_browser_draws_the_page_and_keeps_names_as_text(plan, tmp_path, width):
    document = in_browser(plan.to_html().replace("</body>", PROBE + "</body>"), tmp_path, width)
    seen = json.loads(html.unescape(re.search(r"<body>(.*)</body>", document, re.DOTALL)[1]))
    assert seen["title"] == "Plan of rank 2" and seen["foreign"] == 1  # the probe itself
    assert seen["captions"] == ["x", f"weights[{HOSTILE!r}]", "result 0"]
    assert len(seen["pictures"]) == 4 and min(seen["pictures"]) > 300
    assert seen["labels"] > 20 and not seen["spilled"] and not seen["sideways"]


def test_a_notebook_gets_the_page_in_a_frame_of_its_own(plan):
    frame = plan._repr_html_()
    assert frame == plan.to_html()._repr_html_()
    assert (
        html.unescape(re.fullmatch(r'<iframe srcdoc="([^"]*)" sandbox="".*', frame)[1])
        == plan.to_html()
    )
