"""Which of the shipped recipes to run for given hardware, and in which order, from headers alone."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from itertools import product
from pathlib import Path

from calibrators.formats import Scheme
from calibrators.formats.elements import E2M1, E4M3
from calibrators.registry import get_chain
from quantize.config.hardware import Hardware
from quantize.config.recipe import Recipe, Role
from quantize.config.settings import Goal
from quantize.jsonfile import Json, read_json
from quantize.planning.limits import Limits
from quantize.serving.kernels import ENGINE_EXPORTS, support
from quantize.source.weights import Weights

MEASURED = Path(__file__).with_name("measured.json")  # written by benchmarks/recipes.py
ANCHOR = "nvfp4_w4a16"  # measured on every model, so that their figures can be put in one order
_KL_A_BIT = 4.0  # each bit less doubles the rounding errors
_NO_SMALLER = 0.97  # a size within this of another's is no gain
_LARGER_GROUPS = (64, 128)  # the largest that vLLM's Marlin kernel takes


class Pace(IntEnum):
    """Classes of serving speed, fastest first. They follow from the formats, and are not timed."""

    FP4 = 0  # the hardware multiplies weights and activations in this format
    FP8 = 1
    INT8 = 2  # its products are as fast as FP8's, but it depends on smoothing away each model's outliers
    NARROW_WEIGHTS = 3  # decoded for each product, which saves only the time to read them
    WIDE_WEIGHTS = 4

    @property
    def products(self) -> str | None:
        """Name the format in which the hardware multiplies, if activations are rounded too."""
        return self.name.lower() if self < Pace.NARROW_WEIGHTS else None


@dataclass(frozen=True)
class Sketch:
    """What a recipe makes of a model, known at once. A plan of a large model takes seconds."""

    pace: Pace  # of most of the weights
    least_bytes: float  # a lower bound on the size
    is_fitted: bool  # the recipe's own calibrator needs data
    needs_data: bool


class Census:
    """A model's weights, counted by role."""

    def __init__(self, source: Weights) -> None:
        self._counts = Counter[tuple[Role | None, int | None]]()  # also by the bits of codes that the source has
        self._beside = 0  # those of a vision tower and MTP layers, which only engines load
        for matrix in source.matrices.values():
            if matrix.part != "text":
                self._beside += math.prod(matrix.shape)
            elif not matrix.tied:
                encoded = source.encoded(matrix)
                self._counts[matrix.role, encoded.bits if encoded else None] += math.prod(matrix.shape)

    def sketch(self, recipe: Recipe, limits: Limits, hardware: Hardware) -> Sketch:
        """Go by the rules' roles. A rule that takes only some matrices of a role is taken to get them all."""
        rules = (rule for rule in recipe.rules.values() if rule.scheme != "none" and rule.part == "text")
        schemes = {rule: limits.scheme(rule, recipe) for rule in rules}
        paces, bits = Counter[Pace](), 16.0 * self._beside * (limits.name in ENGINE_EXPORTS)
        for (role, kept_bits), count in self._counts.items():
            taking = (scheme for rule, scheme in schemes.items() if role and role in (rule.roles or (role,)))
            if scheme := min(taking, key=_bits_of, default=None):
                paces[_pace_of(scheme, limits.name, hardware)] += count
            bits += count * (min(_bits_of(scheme), kept_bits or 16) if scheme else 16)
        chains = {rule: get_chain(rule.calibrator or recipe.calibrator, scheme) for rule, scheme in schemes.items()}
        is_fitted = any(chain.needs_data for rule, chain in chains.items() if not rule.calibrator)
        is_static = any(scheme.activations == "static" for scheme in schemes.values())
        measures = recipe.calibrates_kv or is_static or bool(recipe.tune)
        pace = max(paces, key=paces.__getitem__, default=Pace.WIDE_WEIGHTS)
        return Sketch(pace, bits / 8, is_fitted, measures or any(chain.needs_data for chain in chains.values()))


def _bits_of(scheme: Scheme) -> float:
    """Return the bits of each weight of a very large matrix, scales included."""
    side = 2**16
    return 8 * scheme.weights.nbytes((side, side)) / side**2


def _pace_of(scheme: Scheme, export: str, hardware: Hardware) -> Pace:
    if scheme.inputs and export in ENGINE_EXPORTS and support(scheme, export, hardware) == "native":
        element = scheme.inputs.element
        return Pace.FP4 if isinstance(element, E2M1) else Pace.FP8 if isinstance(element, E4M3) else Pace.INT8
    return Pace.NARROW_WEIGHTS if scheme.bits <= 4 else Pace.WIDE_WEIGHTS


@dataclass(frozen=True)
class Standing:
    """All that decides an option's place in the list."""

    pace: Pace
    rank: float  # of its damage: less is better
    nbytes: float  # of the weights and one sequence's cache
    needs_data: bool
    is_budget: bool  # it widens some matrices, so it is the slowest of its pace

    def order(self, goal: Goal) -> tuple[float, ...]:
        return (self.pace, self.is_budget, self.rank) if goal == "speed" else (self.rank, self.pace)

    def is_outdone_by(self, other: "Standing") -> bool:
        """Say whether the other has no more damage, and is no slower, hardly larger and no harder to make."""
        is_as_good = other.rank <= self.rank and other.pace <= self.pace and other.needs_data <= self.needs_data
        return is_as_good and self.nbytes >= _NO_SMALLER * other.nbytes


def budget_rank(pace: Pace, others: Iterable[Standing]) -> float:
    """Rank a budget that has more bits than the others. Rounding activations costs more than those bits gain."""
    ranks = [other.rank for other in others if other.pace <= pace or not pace.products]
    return math.nextafter(min(ranks, default=math.inf), -math.inf)


@cache
def measured() -> Mapping[str, Json]:
    """Return each recipe's KL, the model that it was measured on and its `rank` among all, least damage first.

    A GGUF mix whose KL is None has had only its size measured. It is ranked by that, from the mix nearest in size.
    """
    models = read_json(MEASURED)["models"]
    rows: dict[str, Json] = {}
    for model, recipes in models.items():
        mixes = [row for name, row in recipes.items() if name.startswith(("gguf_q", "gguf_iq")) and row["kl"]]
        for name, row in recipes.items():
            near = row if row["kl"] is not None else min(mixes, key=lambda mix: abs(mix["bits"] - row["bits"]))
            damage = near["kl"] * _KL_A_BIT ** (near["bits"] - row["bits"])
            rows.setdefault(name, row | {"model": model, "rank": damage / recipes[ANCHOR]["kl"]})
    return dict(sorted(rows.items(), key=lambda item: item[1]["rank"]))


def savings(recipe: Recipe) -> Iterator[Json]:
    """Yield the changes that make a recipe take less memory, mildest first, as values by their dotted keys."""
    grouped = {name: rule.group_size for name, rule in recipe.rules.items() if rule.group_size and rule.bits == 4}
    groups = [{f"rules.{name}.group_size": size for name in grouped if grouped[name] < size} for size in _LARGER_GROUPS]
    caches = [{"kv_cache": "fp8"}] if recipe.export in ENGINE_EXPORTS and recipe.kv_cache == "none" else []
    for of_cache, of_groups in product([{}, *caches], [{}, *filter(None, groups)]):
        if of_cache or of_groups:
            yield of_groups | of_cache


def changed(recipe: Recipe, changes: Json) -> Recipe:
    """Return the recipe with these values under their dotted keys."""
    content = recipe.model_dump(exclude_unset=True)
    for key, value in changes.items():
        *parents, leaf = key.split(".")
        section = content
        for parent in parents:
            section = section[parent]
        section[leaf] = value
    return Recipe.model_validate(content)
