"""Writes many module names in few lines."""

import re
from collections import defaultdict
from collections.abc import Iterable

_NUMBER = re.compile(r"(?:(?<=\.)|(?<=\.shard_))\d+(?=\.|$)")


def ranges(numbers: Iterable[int]) -> str:
    """Spell numbers with their runs as ranges, as in `0..3,7`."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(str(low) if low == high else f"{low}..{high}" for low, high in runs)


def condense(names: Iterable[str]) -> list[str]:
    """Return globs for exactly these names, such as `model.layers.{1,10..11}.mlp.{gate_proj,up_proj}`."""
    patterns: dict[str, list[tuple[int, ...]]] = defaultdict(list)
    for name in names:
        patterns[_NUMBER.sub("\0", name)].append(tuple(map(int, _NUMBER.findall(name))))
    leaves = defaultdict(list)
    for pattern, numbers in patterns.items():
        for texts in _gather(numbers):
            filled = pattern
            for text in texts:
                filled = filled.replace("\0", text if text.isdigit() else f"{{{text}}}", 1)
            parent, dot, leaf = filled.rpartition(".")
            is_alone = not dot or leaf.endswith("}")  # braces cannot hold braces
            leaves[parent + dot, is_alone and leaf].append(leaf)
    return [parent + (ends[0] if len(ends) == 1 else f"{{{','.join(ends)}}}") for (parent, _), ends in leaves.items()]


def _gather(rows: list[tuple[int, ...]]) -> list[tuple[str, ...]]:
    """Cover tuples of numbers with few products of ranges."""
    if not rows[0]:
        return [()]
    rests = defaultdict(list)
    for row in rows:
        rests[row[0]].append(row[1:])
    firsts = defaultdict(list)
    for first, rest in rests.items():
        for texts in _gather(rest):
            firsts[texts].append(first)
    return [(ranges(numbers), *texts) for texts, numbers in firsts.items()]
