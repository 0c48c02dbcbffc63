"""Seeded problems with worked answers, which add numbers and names that the written corpus lacks."""

from quantize.data.rows import Row


def generate(task: str, count: int, seed: int) -> list[Row]:
    return []
