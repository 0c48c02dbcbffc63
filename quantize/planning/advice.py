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
from quantize.serving.deployment import Deployment
from quantize.source.weights import Weights

MEASURED = Path(__file__).with_name("measured.json")  # written by benchmarks/recipes.py
ANCHOR = "nvfp4_w4a16"  # measured on every model, so that their figures can be put in one order
_NO_SMALLER = 0.97  # a size within this of another's is no gain


@dataclass(frozen=True)
class Option:
    name: str
    plan: Plan
    deployment: Deployment
    overrides: tuple[str, ...] = ()

    @property
    def is_fitted(self) -> bool:
        return self.plan.needs_data

    def is_outdone_by(self, better: "Option") -> bool:
        """Say whether an option of less KL is also no larger, no slower to serve and no harder to make."""
        size, better_size = (
            option.deployment.weight_bytes + option.deployment.cache_bytes for option in (self, better)
        )
        is_as_fast = (
            better.deployment.support == "native" or self.deployment.support != "native"
        ) and better.speed >= self.speed
        return size >= _NO_SMALLER * better_size and is_as_fast and better.is_fitted <= self.is_fitted

    @property
    def speed(self) -> int:
        """Return 1 where the hardware takes rounded activations too, which makes products faster, and else 0."""
        schemes = {choice.scheme for choice in self.plan.choices.values()}
        return int(self.deployment.support == "native" and all(scheme.inputs for scheme in schemes))


@cache
def measured() -> Mapping[str, Json]:
    """Return each recipe's KL, the model that it was measured on and its `rank` among all, least damage first."""
    models = read_json(MEASURED)["models"]
    rows: dict[str, Json] = {}
    for model, recipes in models.items():
        for name, row in recipes.items():
            rows.setdefault(name, row | {"model": model, "rank": row["kl"] / recipes[ANCHOR]["kl"]})
    return dict(sorted(rows.items(), key=lambda item: item[1]["rank"]))


def least_bytes(recipe: Recipe, weights_by_role: Mapping[str | None, int]) -> float:
    """Return a lower bound on the recipe's size, at once. A plan of a large model takes seconds."""
    bits = dict.fromkeys(weights_by_role, 16)
    for rule in (rule for rule in recipe.rules.values() if rule.scheme != "none"):
        for role in bits.keys() & set(rule.roles or bits):
            bits[role] = min(bits[role], rule.bits or SCHEMES[rule.scheme].bits)
    return sum(count * bits[role] / 8 for role, count in weights_by_role.items())


def weights_by_role(source: Weights) -> Counter[str | None]:
    counts = Counter[str | None]()
    for matrix in source.matrices.values():
        if matrix.part == "text" and not matrix.tied:
            counts[matrix.role] += math.prod(matrix.shape)
    return counts


def worth_offering(options: Iterator[Option], most: int) -> list[Option]:
    """Return the first `most` options that no earlier one outdoes. They must come least damage first."""
    kept: list[Option] = []
    for option in options:
        if not any(map(option.is_outdone_by, kept)):
            kept.append(option)
        if len(kept) == most:
            break
    return kept
