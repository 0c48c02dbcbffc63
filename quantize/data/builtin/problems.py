"""Seeded problems with worked answers. They add digits, names and structured text to the built-in corpus.

They are part of its version: a change here changes the tokens of `data=builtin`.
"""

import json
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import TypeVar

from quantize.data.rows import Row, rank

T = TypeVar("T")

_PEOPLE = [
    *("Amara", "Bogdan", "Chloé", "Dmitri", "Esra", "Farid", "Greta", "Hiro", "Inés"),
    *("Jamal", "Kavya", "Liam", "Mei", "Nuno", "Oksana", "Pedro", "Rosa", "Tariq"),
]
_GOODS = [
    *("notebook", "candle", "melon", "ticket", "towel", "lamp"),
    *("puzzle", "scarf", "teapot", "kettle", "cushion", "umbrella"),
]
_TOWNS = ["Lyon", "Osaka", "Nairobi", "Quito", "Tartu", "Perth", "Pune", "Gdańsk", "Tucson", "Izmir", "Recife", "Busan"]
_FIELDS = ["price", "weight", "score", "height", "latency", "volume", "balance", "rainfall", "mileage", "voltage"]
_RECORDS = ["order", "sensor", "player", "parcel", "invoice", "station", "account", "shipment"]


class _Dice:
    """Makes draws that depend on the seed alone. `random` promises that only for `random()` itself."""

    def __init__(self, name: str, seed: int) -> None:
        self._name, self._seed, self._draws = name, seed, 0

    def between(self, low: int, high: int) -> int:
        self._draws += 1
        return low + rank(f"{self._name}:{self._draws}", self._seed) % (high - low + 1)

    def sample(self, items: Sequence[T], count: int) -> list[T]:
        left = list(items)
        return [left.pop(self.between(0, len(left) - 1)) for _ in range(count)]

    def pick(self, items: Sequence[T]) -> T:
        return self.sample(items, 1)[0]


def generate(task: str, count: int, seed: int) -> list[Row]:
    """Return up to `count` rows for `task`, with no kind of problem more than twice, so that no wording dominates."""
    dice = _Dice(task, seed)
    kinds = dice.sample(_KINDS.get(task, ()), len(_KINDS.get(task, ())))
    rows = []
    for kind in (kinds * 2)[:count]:
        question, answer = kind(dice)
        turns = ({"role": "user", "content": question}, {"role": "assistant", "content": answer})
        rows.append(Row(task, messages=turns) if task == "chat" else Row(task, f"{question}\n{answer}"))
    return rows


def _shopping(dice: _Dice) -> tuple[str, str]:
    who, (first, second) = dice.pick(_PEOPLE), dice.sample(_GOODS, 2)
    m, n, p, q = dice.between(2, 9), dice.between(2, 14), dice.between(3, 48), dice.between(2, 27)
    cost = m * p + n * q
    paid = (cost // 50 + 1) * 50
    return (
        f"{who} buys {m} {first}s at ${p} each and {n} {second}s at ${q} each, and pays ${paid}. "
        "How much is the change?",
        f"The {first}s cost {m} * {p} = ${m * p} and the {second}s cost {n} * {q} = ${n * q}.\n"
        f"Together that is {m * p} + {n * q} = ${cost}, so {who} gets {paid} - {cost} = ${paid - cost} back.",
    )


def _journey(dice: _Dice) -> tuple[str, str]:
    (start, end), hours = dice.sample(_TOWNS, 2), dice.between(3, 13)
    fast, slow = dice.between(610, 890), dice.between(380, 590)
    return (
        f"Two aircraft leave {start} for {end} together, at {fast} km/h and {slow} km/h. "
        f"If both are still flying after {hours} hours, how far apart are they?",
        f"The gap grows by {fast} - {slow} = {fast - slow} km every hour. "
        f"After {hours} hours it is {fast - slow} × {hours} = {(fast - slow) * hours:,} km.",
    )


def _discount(dice: _Dice) -> tuple[str, str]:
    good, price, off = dice.pick(_GOODS), 4 * dice.between(6, 120), 5 * dice.between(1, 11)
    saved = price * off / 100
    return (
        f"A {good} that sold for €{price} is marked down by {off}%. What does it cost now?",
        f"{off}% of {price} is {off / 100} × {price} = {saved:.2f}. The new price is {price} − {saved:.2f} = "
        f"**€{price - saved:.2f}**.",
    )


def _quadratic(dice: _Dice) -> tuple[str, str]:
    x, r, s = dice.pick("xytzu"), dice.between(14, 31), dice.between(2, 12)
    return (
        f"Solve ${x}^2 - {r - s}{x} - {r * s} = 0$.",
        f"The discriminant is $\\Delta = {r - s}^2 + 4 \\cdot {r * s} = {(r + s) ** 2}$, "
        f"and $\\sqrt{{\\Delta}} = {r + s}$. "
        f"Hence\n\\[ {x} = \\frac{{{r - s} \\pm {r + s}}}{{2}}, \\]\nwhich gives ${x} = {r}$ or ${x} = -{s}$.",
    )


def _euclid(dice: _Dice) -> tuple[str, str]:
    factor = dice.between(6, 39)
    a, b = factor * dice.between(60, 140), factor * dice.between(11, 55)
    question, steps = f"Find gcd({a}, {b}) by Euclid's algorithm.", []
    while b:
        steps.append(f"{a} = {a // b}·{b} + {a % b}")
        a, b = b, a % b
    return question, "\n".join(steps) + f"\nThe last divisor, {a}, is the greatest common one."


def _marbles(dice: _Dice) -> tuple[str, str]:
    colour, other = dice.sample(("red", "green", "white", "amber", "violet"), 2)
    m, n = dice.between(3, 15), dice.between(2, 19)
    return (
        f"A jar holds {m} {colour} and {n} {other} beads. Two are drawn without replacement. What is P(both {colour})?",
        f"There are C({m + n}, 2) = {math.comb(m + n, 2)} equally likely pairs, of which C({m}, 2) = {math.comb(m, 2)} "
        f"are all {colour}. The probability is {Fraction(math.comb(m, 2), math.comb(m + n, 2))}.",
    )


def _python_filter(dice: _Dice) -> tuple[str, str]:
    record, field, limit = dice.pick(_RECORDS), dice.pick(_FIELDS), dice.between(200, 700)
    values = [dice.between(1, 999) for _ in range(dice.between(4, 7))]
    return (
        f"def high_{field}({record}s: list[dict], limit: int = {limit}) -> list[int]:\n"
        f'    return sorted({record[0]}["{field}"] for {record[0]} in {record}s if {record[0]}["{field}"] > limit)\n\n',
        f'def test_high_{field}():\n    {record}s = [{{"{field}": value}} for value in {values}]\n'
        f"    assert high_{field}({record}s) == {sorted(value for value in values if value > limit)}",
    )


def _sql_total(dice: _Dice) -> tuple[str, str]:
    record, field, towns = dice.pick(_RECORDS), dice.pick(_FIELDS), dice.sample(_TOWNS, 2)
    rows = [(towns[at % 2], dice.between(10, 9000)) for at in range(4)]
    totals = "\n".join(f"-- {town} | {sum(value for at, value in rows if at == town)}" for town in sorted(towns))
    return (
        f"INSERT INTO {record}s (city, {field}) VALUES {', '.join(map(repr, rows))};",
        f"SELECT city, SUM({field}) AS total\nFROM {record}s\nGROUP BY city\nORDER BY city;\n{totals}",
    )


def _c_mask(dice: _Dice) -> tuple[str, str]:
    field, shift, bits = dice.pick(_FIELDS), dice.between(2, 19), dice.between(3, 11)
    word = dice.between(2**28, 2**32 - 1)
    mask, name = 2**bits - 1, field.upper()
    return (
        f"#define {name}_SHIFT {shift}\n#define {name}_MASK 0x{mask:X}u\n",
        f"static inline uint32_t get_{field}(uint32_t reg) {{\n\treturn (reg >> {name}_SHIFT) & {name}_MASK;\n}}\n"
        f"/* get_{field}(0x{word:08X}) == {word >> shift & mask} */",
    )


def _to_json(dice: _Dice) -> tuple[str, str]:
    who, town, good, count = dice.pick(_PEOPLE), dice.pick(_TOWNS), dice.pick(_GOODS), dice.between(2, 250)
    date = f"20{dice.between(19, 31)}-{dice.between(1, 12):02}-{dice.between(1, 28):02}"
    fields = {"customer": who, "city": town, "item": good, "quantity": count, "due": date}
    return (
        f'Turn this note into JSON: "{who} in {town} wants {count} {good}s by {date}."',
        f"```json\n{json.dumps(fields, indent=2, ensure_ascii=False)}\n```",
    )


def _ranking(dice: _Dice) -> tuple[str, str]:
    scores = list(zip(dice.sample(range(31, 100), 4), dice.sample(_PEOPLE, 4), strict=True))
    table = "\n".join(f"| {at} | {who} | {score} |" for at, (score, who) in enumerate(sorted(scores, reverse=True), 1))
    return (
        f"quiz results: {', '.join(f'{who} {score}' for score, who in scores)}. can you rank them and give the average",
        f"| Place | Name | Score |\n|---|---|---|\n{table}\n\nThe average is {sum(score for score, _ in scores) / 4}.",
    )


def _finish_time(dice: _Dice) -> tuple[str, str]:
    start, length = 5 * dice.between(72, 190), dice.between(70, 400)
    event = dice.pick(("train ride", "exam", "night-school class", "hike", "rehearsal", "backup job"))
    return (
        f"My {event} starts at {start // 60}:{start % 60:02} and takes {length} minutes. When is it over?",
        f"That is {length // 60} h {length % 60} min, "
        f"so it ends at {(start + length) // 60}:{(start + length) % 60:02}.",
    )


_KINDS: dict[str, tuple[Callable[[_Dice], tuple[str, str]], ...]] = {
    "maths": (_shopping, _journey, _discount, _quadratic, _euclid, _marbles),
    "code": (_python_filter, _sql_total, _c_mask),
    "chat": (_to_json, _ranking, _finish_time),
}
