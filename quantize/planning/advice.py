"""Which of the shipped recipes to run for given hardware, from headers alone."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from calibrators.formats import SCHEMES
from quantize.config.recipe import Recipe
from quantize.jsonfile import Json, read_json
from quantize.planning.plan import Plan
from quantize.serving.deployment import Fit
from quantize.source.weights import Weights

MEASURED = Path(__file__).with_name("measured.json")  # written by benchmarks/recipes.py
ANCHOR = "nvfp4_w4a16"  # measured on every model, so that their figures can be put in one order
_NO_SMALLER = 0.97  # a size within this of another's is no gain


@dataclass(frozen=True)
class Option:
    name: str
    plan: Plan
    fit: Fit
    overrides: tuple[str, ...] = ()

    @property
    def is_fitted(self) -> bool:
        return self.plan.needs_data

    def is_outdone_by(self, better: "Option") -> bool:
        """Whether one of less KL is also no larger, no slower to serve and no harder to make."""
        is_as_small = self.fit.weight_bytes + self.fit.cache_bytes >= _NO_SMALLER * (
            better.fit.weight_bytes + better.fit.cache_bytes
        )
        is_as_fast = (better.fit.support == "native" or self.fit.support != "native") and better.speed >= self.speed
        return is_as_small and is_as_fast and better.is_fitted <= self.is_fitted

    @property
    def speed(self) -> int:
        """Products are faster where the hardware takes rounded activations too."""
        schemes = {choice.scheme for choice in self.plan.choices.values()}
        return int(self.fit.support == "native" and all(scheme.inputs for scheme in schemes))


@cache
def measured() -> Mapping[str, Json]:
    """By recipe, least damage first: its KL, the model that it was measured on, and its `rank` among all."""
    models = read_json(MEASURED)["models"]
    rows: dict[str, Json] = {}
    for model, found in models.items():
        for name, row in found.items():
            rows.setdefault(name, row | {"model": model, "rank": row["kl"] / found[ANCHOR]["kl"]})
    return dict(sorted(rows.items(), key=lambda item: item[1]["rank"]))


def least_bytes(recipe: Recipe, weights_by_role: Mapping[str | None, int]) -> float:
    """Less than any plan of it comes to. A plan of a large model takes seconds, and this none."""
    bits = dict.fromkeys(weights_by_role, 16)
    for rule in (rule for rule in recipe.rules.values() if rule.scheme != "none"):
        for role in bits.keys() & set(rule.roles or bits):
            bits[role] = min(bits[role], rule.bits or SCHEMES[rule.scheme].bits)
    return sum(count * bits[role] / 8 for role, count in weights_by_role.items())


def weights_by_role(source: Weights) -> Counter[str | None]:
    counts = Counter[str | None]()
    for matrix in (one for one in source.matrices.values() if one.part == "text" and not one.tied):
        counts[matrix.role] += math.prod(matrix.shape)
    return counts


def worth_offering(options: Iterator[Option], most: int) -> list[Option]:
    """`options` come least damage first."""
    kept: list[Option] = []
    for option in options:
        if not any(map(option.is_outdone_by, kept)):
            kept.append(option)
        if len(kept) == most:
            break
    return kept
