"""The table of families in docs/models.md. The sweep is held to it, and with UPDATE_FAMILIES=1 rewrites it."""

import os
import re
from collections import defaultdict
from pathlib import Path

DOC = Path(__file__).parents[2] / "docs" / "models.md"


def read(title):
    """By family, the first cell of its row in the table whose first heading is `title`."""
    rows = (line.split("|") for line in _table(title).search(DOC.read_text("utf-8"))[2].splitlines())
    return {family: row[1].strip() for row in rows for family in re.findall(r"`([^`]+)`", row[3])}


def require(title, family, outcome):
    listed = read(title)
    if not os.environ.get("UPDATE_FAMILIES"):
        assert outcome == listed.get(family), f"{DOC.name} is out of date. If this is right, set UPDATE_FAMILIES=1."
        return
    rows = defaultdict(list)
    for name, cell in sorted((listed | {family: outcome}).items()):
        rows[cell].append(f"`{name}`")
    lines = [f"| {cell} | {len(names)} | {', '.join(names)} |\n" for cell, names in sorted(rows.items(), reverse=True)]
    DOC.write_text(_table(title).sub(lambda table: table[1] + "".join(lines), DOC.read_text("utf-8")), "utf-8")


def _table(title):
    return re.compile(rf"(\| {title} \|.*\n\|[-| ]+\n)((?:\|.*\n)*)")
