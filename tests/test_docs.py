"""The manual names what exists, and all that is public."""

import re

import pytest

import fuser_dist as fuser
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_resolve(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_named_source_files_exist(page):
    for name in re.findall(r"[` ]((?:\w+/)+\w+\.py)\b", page.read_text()):
        assert "NAME" in name or (ROOT / name).exists() or (ROOT / "fuser_dist" / name).exists()


@pytest.mark.parametrize(("module", "page"), [(fuser, "api.md"), (fuser.ops, "ops.md")])
def test_the_reference_has_every_public_name(module, page):
    assert set(module.__all__) <= set(re.findall(r"`(\w+)[`(.]", prose(ROOT / "docs" / page)))
