"""The pages, as Chromium builds them."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from quantize.cli import main
from quantize.report.run_page import write_report
from tests.report import records
from tests.report.records import MARKUP

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")

PROBE = """<script>addEventListener("load", () => {
  const all = (selector, root = document) => [...root.querySelectorAll(selector)];
  const drawn = all("img").map(img => new DOMParser().parseFromString(
    new TextDecoder().decode(Uint8Array.from(atob(img.src.split(",")[1]), c => c.charCodeAt(0))), "image/svg+xml"));
  document.body.dataset.found = JSON.stringify({
    text: document.querySelector("main").innerText,
    sections: all("section").map(section => section.id),
    tags: [...all("main *"), ...drawn.flatMap(svg => all("*", svg))].map(element => element.localName),
    widths: all("img").map(img => img.naturalWidth),
    labels: drawn.flatMap(svg => all("text", svg).map(text => text.textContent)),
    addresses: all("[src], [href]").map(element => (element.src || element.href).slice(0, 5)),
    overflow: document.documentElement.scrollWidth - innerWidth,
  });
})</script>"""


def opened(page):
    """Without the page's own policy, which would stop the probe, and hide markup that got through."""
    copy = page.with_name("probed.html")
    copy.write_text(re.sub('<meta http-equiv="Content-Security[^>]*>', "", page.read_text("utf-8")) + PROBE, "utf-8")
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
        *("--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"),
        *(f"--user-data-dir={page.parent / 'profile'}", "--window-size=800,900", "--dump-dom"),
        *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
    ]
    dom = subprocess.run([CHROMIUM, *flags, copy.as_uri()], capture_output=True, check=True, timeout=180).stdout
    found = json.loads(html.unescape(re.search('data-found="([^"]*)"', dom.decode())[1]))
    assert all(found["widths"]) and set(found["addresses"]) == {"data:"} and found["overflow"] <= 0
    assert not {"script", "i", "a"} & set(found["tags"])
    return found


def test_a_runs_report_shows_every_part_and_markup_stays_text(tmp_path):
    write_report(tmp_path, *records.typed(*records.marked_up()))
    found = opened(tmp_path / "report.html")
    assert found["sections"] == ["verdict", "error", "coverage", "ranges", "fixtures", "scores", "use"]
    assert len(found["widths"]) == 4 and found["text"].startswith(MARKUP)
    assert f"ours </td>{MARKUP}\ttheirs {MARKUP}\tonly the source passes" in found["text"]
    assert sum(label.startswith(MARKUP[:20]) for label in found["labels"]) == 2


def test_a_comparison_shows_its_chart_and_markup_stays_text(tmp_path):
    records.run_folder(tmp_path / "a", 1000, 0.2, recipe_name=MARKUP)
    records.run_folder(tmp_path / "b", 2000, 0.1)
    assert main(["compare", str(tmp_path)]) == 0
    found = opened(tmp_path / "report.html")
    assert len(found["widths"]) == 1 and f"1\t{MARKUP}\t*\t1.0 kB" in found["text"]
    assert "unbeaten" in found["labels"]
