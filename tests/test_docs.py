"""Every relative link, anchor and source path in the docs leads to something that exists."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
CODE_BLOCK = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)
LINK = re.compile(r"\]\((?!https?:)([^)#\s]*)(?:#([^)\s]+))?\)")
SOURCE_PATH = re.compile(r"(?<![\w/.-])(?:quantize|calibrators|benchmarks|tests|examples|conf|recipes)/[\w./*-]*")
PLACEHOLDER = re.compile(r"[A-Z]{3,}(?<!README)\b")  # as in quantize/formats/NAME

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return CODE_BLOCK.sub("", page.read_text("utf-8"))


def anchors(page):
    """Return the anchors that GitHub makes of the page's headings."""
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_and_anchors_exist(page):
    dead = []
    for file, anchor in LINK.findall(prose(page)):
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            dead.append(f"{file}#{anchor}")
    assert dead == []


@each_page
def test_source_paths_exist(page):
    """Code blocks are left out, since an example may name a file that the reader is to write."""
    paths = {path.rstrip("./") for path in SOURCE_PATH.findall(prose(page)) if not PLACEHOLDER.search(path)}
    assert sorted(path for path in paths if not any(ROOT.glob(path))) == []
