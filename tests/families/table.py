"""The tables of families. The sweep is held to them, and with UPDATE_FAMILIES=1 rewrites them."""

import os
import re
from collections import defaultdict
from pathlib import Path

_FILES = {"Result": Path(__file__).parents[2] / "docs/models.md", "Fused groups": Path(__file__).with_name("fused.md")}


def read(title):
    """By family, the first cell of its row in the table whose first heading is `title`."""
    rows = (line.split("|") for line in _table(title).search(_FILES[title].read_text("utf-8"))[2].splitlines())
    return {family: row[1].strip() for row in rows for family in re.findall(r"`([^`]+)`", row[3])}


def require(title, family, outcome):
    listed, file = read(title), _FILES[title]
    if not os.environ.get("UPDATE_FAMILIES"):
        assert outcome == listed.get(family), f"{file.name} is out of date. If this is right, set UPDATE_FAMILIES=1."
        return
    rows = defaultdict(list)
    for name, cell in sorted((listed | {family: outcome}).items()):
        rows[cell].append(f"`{name}`")
    lines = [f"| {cell} | {len(names)} | {', '.join(names)} |\n" for cell, names in sorted(rows.items(), reverse=True)]
    file.write_text(_table(title).sub(lambda table: table[1] + "".join(lines), file.read_text("utf-8")), "utf-8")


def _table(title):
    return re.compile(rf"(\| {title} \|.*\n\|[-| ]+\n)((?:\|.*\n)*)")
