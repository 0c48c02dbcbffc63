"""`recipe.bits` and `recipe.size`: which fused groups are raised to a larger scheme, or stay as they are."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from calibrators.formats import Scheme
from calibrators.registry import BEST, get_chain
from quantize.config.recipe import Recipe, Rule
from quantize.errors import QuantizeError
from quantize.module_names import condense
from quantize.planning.limits import Limits
from quantize.planning.plan import Choice, Draft, Plan
from quantize.source.matrices import Matrix
from quantize.tokens import corrected_files

_CELLS = 100_000  # the spare bytes are counted in this many parts, and each cost is rounded up to whole ones
_FIT_BITS = 1.5  # what a fit, and a type that is made for few bits, are worth beside plain integers
_HARMLESS_BITS = 5
_NONE = "auto_none"
# Upper bounds on what safetensors headers, the modules' entries in configs, and records take in a checkpoint's folder.
_BYTES_A_MODULE, _BYTES_A_TENSOR, _BYTES_BESIDE = 3_500, 1_000, 32_000


class Budget:
    """The recipe's rules are the floor. `bits` is over the matrices that they take, and `size` over every file.

    Lookup tables stand apart: they keep the type that they have, and do not count in `bits`.
    """

    def __init__(self, plan: Plan, limits: Limits) -> None:
        self._plan, self._limits, recipe = plan, limits, plan.recipe
        self.asked = f"recipe.size={recipe.size / 1e9:g}GB" if recipe.size else f"recipe.bits={recipe.bits}"
        self._rungs = {
            f"auto_{scheme}": _rung(scheme, plan, limits, self.asked.partition("=")[0]) for scheme in recipe.ladder
        }
        taken = (plan.source.matrices[name] for name in plan.choices)
        chosen = [matrix for matrix in taken if not matrix.is_lookup_table]
        self.weights = sum(math.prod(matrix.shape) for matrix in chosen)
        floor = sum(limits.nbytes(matrix, plan.choices[matrix.name]) for matrix in chosen)
        whole = sum(map(plan.unquantized_bytes, chosen))
        self.floor_bits = 8 * floor / self.weights
        self.spare = self._within_size(whole - floor) if recipe.size else self._within_bits(floor, whole)
        self.units: dict[str, list[Matrix]] = defaultdict(list)
        for matrix in chosen:
            if matrix.part == "text" and (unit := limits.unit_of(plan.source, matrix)):
                self.units[unit].append(matrix)

    @property
    def is_fitted(self) -> bool:
        """Tell whether errors will be fed forward, which helps some matrices far more than others."""
        return self._plan.feeds_errors_forward

    @property
    def neighbour_bits(self) -> int | None:
        """Return the bits of integers whose plain rounding does about this budget's damage, if that is much."""
        bits = self.floor_bits + 8 * self.spare / self.weights + (_FIT_BITS if self.is_fitted else 0)
        return max(math.floor(bits), 3) if bits < _HARMLESS_BITS else None

    def _within_bits(self, floor: int, whole: int) -> float:
        bits = self._plan.recipe.bits or 0
        if bits < self.floor_bits:
            raise QuantizeError(
                f"{self.asked} is less than the {self.floor_bits:.4f} bits that the rules need for each weight "
                "that they take, scales included. Raise it."
            )
        if bits >= (most := 8 * whole / self.weights):
            raise QuantizeError(f"{self.asked} would leave the source's {most:g} bits as they are. Lower it.")
        return bits * self.weights / 8 - floor

    def _within_size(self, most_spare: int) -> float:
        least = least_size(self._plan, self._limits)
        if (spare := (self._plan.recipe.size or 0) - least) < 0:
            beside = "".join(f" That includes {file}." for file in self._plan.invocation.files)
            raise QuantizeError(
                f"{self.asked} is less than the {math.ceil(least / 1e5) / 1e4:g} GB that the checkpoint needs with "
                f"every matrix in the rules' own schemes.{beside} Raise it."
            )
        if spare >= most_spare:
            raise QuantizeError(f"{self.asked} would hold the whole source as it is. Lower it.")
        return spare

    def schemes(self, matrix: Matrix) -> tuple[Scheme, ...]:
        """Return the schemes whose damage `spend` has to be told: the rule's, and then the ladder's."""
        return tuple(choice.scheme for choice in self._choices(matrix))

    def spend(self, damage: Mapping[str, Sequence[float]]) -> Recipe:
        """Return an ordinary recipe that spends the budget best. `damage` is by matrix, for each of its `schemes`."""
        recipe, costs, harms = self._plan.recipe, [], []
        for matrices, harm in zip(self.units.values(), self._harms(damage), strict=True):
            sizes = np.sum([self._sizes(matrix) for matrix in matrices], axis=0)
            costs.append([math.ceil(max(size - sizes[0], 0) * _CELLS / max(self.spare, 1)) for size in sizes])
            harms.append([*harm, 0.0])
            for option, scheme in list(enumerate(self.schemes(matrices[0])))[1:]:
                is_misread = recipe.keep_kv_b_proj and matrices[0].is_absorbed and scheme.inputs  # by vLLM
                if is_misread or any(matrix.shape[1] % scheme.block for matrix in matrices):
                    harms[-1][option] = math.inf
        picks = dict(zip(self.units, cheapest(costs, harms, _CELLS), strict=True))
        rules, raised = dict(recipe.rules), {name: rule for name, (rule, _) in self._rungs.items()}
        for option, (name, rule) in enumerate((raised | {_NONE: Rule(scheme="none")}).items(), 1):
            units = (unit for unit, pick in picks.items() if pick == option)
            if names := condense(module for unit in units for module in self._names(unit)):
                rules[f"{name}_" if name in rules else name] = rule.model_copy(update={"names": tuple(names)})
        settled = {key: Recipe.model_fields[key].default for key in ("bits", "size", "ladder")}
        description = f"What {self.asked} chose for one model"
        return recipe.model_copy(update=settled | {"description": description, "rules": rules})

    def _harms(self, damage: Mapping[str, Sequence[float]]) -> np.ndarray:
        """Return each unit's damage in each scheme.

        No gradient reaches some matrices, such as an indexer's, or those that only images pass through. That does not
        make them harmless, so they are taken to suffer as much for each weight as the median unit.
        """
        harms = np.zeros((len(self.units), 1 + len(self._rungs)))
        for harm, matrices in zip(harms, self.units.values(), strict=True):
            harm += np.sum([damage[matrix.name] for matrix in matrices if matrix.name in damage], axis=0)
        weights = np.array([[sum(math.prod(matrix.shape) for matrix in unit)] for unit in self.units.values()])
        if (is_measured := harms.any(1)).any():
            harms[~is_measured] = np.median((harms / weights)[is_measured], axis=0) * weights[~is_measured]
        return harms

    def _names(self, unit: str) -> list[str]:
        first = (matrices := self.units[unit])[0]
        if not first.expert:
            return [matrix.name for matrix in matrices]
        is_whole = len(matrices) == len(self._plan.source.expert_blocks[first.expert.block])
        return [first.expert.block if is_whole else f"{first.expert.block}.*.{first.leaf}"]

    def _choices(self, matrix: Matrix) -> list[Choice]:
        plan, floor = self._plan, self._plan.choices[matrix.name]
        fitted = (self._limits.fitted(plan.source, plan.recipe, matrix, choice) for _, choice in self._rungs.values())
        return [floor, *(floor if isinstance(choice, str) else choice for choice in fitted)]

    def _sizes(self, matrix: Matrix) -> list[int]:
        quantized = (self._limits.nbytes(matrix, choice) for choice in self._choices(matrix))
        times = self._limits.times_stored(self._plan.source, matrix) if self._plan.recipe.size else 1
        return [times * size for size in (*quantized, self._plan.unquantized_bytes(matrix))]


def least_size(plan: Plan, limits: Limits) -> int:
    """Return the least `recipe.size` that holds the plan, with its records, configs, tokenizer and other side files."""
    files = plan.source.files
    sizes = {file: files.path(file).stat().st_size for file in files.side_files()}  # a mirror may list no sizes
    sizes |= {file: len(content) for file, content in corrected_files(files).items()}
    sizes |= {file: len(json.dumps(content, indent=2)) for file, content in limits.configs(plan).items()}
    records = _BYTES_A_MODULE * len(plan.choices) + _BYTES_A_TENSOR * len(plan.fates) + _BYTES_BESIDE
    return plan.output_bytes + records + sum(sizes.values())


def _rung(name: str, draft: Draft, limits: Limits, key: str) -> tuple[Rule, Choice]:
    """Return the rule and choice for one scheme of the ladder. Only `best` is worth its time in eight bits."""
    recipe = draft.recipe
    try:
        scheme = limits.scheme(Rule(scheme=name), recipe)
        calibrator = recipe.calibrator if scheme.bits < 8 or recipe.calibrator in (("max",), (BEST,)) else ("mse",)
        chain = get_chain(calibrator, scheme, recipe.calibrator_options())
    except ValueError as error:
        raise QuantizeError(
            f"{key} raises matrices to {name.upper()}, and {error}. Set {key}=null, or change recipe.ladder."
        ) from None
    return Rule(scheme=name, calibrator=calibrator), Choice(f"auto_{name}", scheme, chain)


def cheapest(costs: Sequence[Sequence[int]], harms: Sequence[Sequence[float]], budget: int) -> list[int]:
    """Pick an option for each item, for the least harm at a total cost within `budget`. First options cost 0."""
    least, options = np.zeros(budget + 1), []
    for item_costs, item_harms in zip(costs, harms, strict=True):
        totals = np.full((len(item_costs), budget + 1), np.inf)
        for total, cost, harm in zip(totals, item_costs, item_harms, strict=True):
            total[cost:] = least[: max(budget + 1 - cost, 0)] + harm
        least = totals.min(0)
        options.append(totals.argmin(0).astype(np.int8))
    picks = []
    for item_costs, best in zip(reversed(costs), reversed(options), strict=True):
        picks.append(int(best[budget]))
        budget -= item_costs[picks[-1]]
    return picks[::-1]
