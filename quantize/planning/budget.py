"""`recipe.bits`: which fused groups get FP8, or stay as they are, within a budget of bits a weight."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from calibrators.registry import get_chain
from quantize.config.recipe import Recipe, Rule
from quantize.errors import QuantizeError
from quantize.planning.limits import Limits
from quantize.planning.names import condense
from quantize.planning.plan import Choice, Draft
from quantize.source.matrices import Matrix

_CELLS = 100_000  # the spare bytes are counted in this many parts, and each cost is rounded up to whole ones
_FP8, _NONE = "auto_fp8", "auto_none"


class Budget:
    """The recipe's rules are the floor. The budget is over all the matrices that they take."""

    def __init__(self, draft: Draft, limits: Limits) -> None:
        self._draft, self._limits, recipe = draft, limits, draft.recipe
        assert recipe.bits is not None
        self._fp8_rule = Rule(scheme="fp8", calibrator=("max",) if recipe.calibrator == ("max",) else ("mse",))
        try:
            scheme = limits.scheme(self._fp8_rule, recipe)
        except ValueError as error:
            raise QuantizeError(f"recipe.bits raises matrices to FP8, and {error}. Set recipe.bits=null.") from None
        self.fp8 = Choice(_FP8, scheme, get_chain(self._fp8_rule.calibrator, scheme))
        chosen = [draft.source.matrices[name] for name in draft.choices]
        self.weights = sum(math.prod(matrix.shape) for matrix in chosen)
        self._floor = sum(self._sizes(matrix)[0] for matrix in chosen)
        self.floor_bits = 8 * self._floor / self.weights
        if recipe.bits < self.floor_bits:
            raise QuantizeError(
                f"recipe.bits={recipe.bits} is less than the {self.floor_bits:.4f} bits a weight that the rules need, "
                "scales included. Raise it."
            )
        if recipe.bits >= (whole := 8 * sum(self._sizes(matrix)[2] for matrix in chosen) / self.weights):
            raise QuantizeError(
                f"recipe.bits={recipe.bits} would leave the source's {whole:g} bits as they are. Lower it."
            )
        self._spare = recipe.bits * self.weights / 8 - self._floor
        # Engines run a block's experts as one layer, in one scheme.
        self.units: dict[str, list[Matrix]] = defaultdict(list)
        for matrix in (matrix for matrix in chosen if matrix.part == "text" and matrix.layer is not None):
            self.units[matrix.expert.block if matrix.expert else matrix.group].append(matrix)

    def spend(self, damage: Mapping[str, Sequence[float]]) -> Recipe:
        """An ordinary recipe. `damage` is by matrix: under its rule's scheme, and under FP8."""
        costs, harms = [], []
        for matrices in self.units.values():
            sizes = np.sum([self._sizes(matrix) for matrix in matrices], axis=0)
            costs.append([math.ceil(max(size - sizes[0], 0) * _CELLS / max(self._spare, 1)) for size in sizes])
            harms.append([*np.sum([damage.get(matrix.name, (0, 0)) for matrix in matrices], axis=0), 0.0])
            if self._draft.recipe.keep_kv_b_proj and matrices[0].is_absorbed:
                harms[-1][1] = math.inf  # vLLM would misread it in FP8
        picks = dict(zip(self.units, cheapest(costs, harms, _CELLS), strict=True))
        rules = dict(self._draft.recipe.rules)
        for option, name, rule in ((1, _FP8, self._fp8_rule), (2, _NONE, Rule(scheme="none"))):
            taken = (matrix for unit, pick in picks.items() if pick == option for matrix in self.units[unit])
            if names := condense(dict.fromkeys(m.expert.block if m.expert else m.name for m in taken)):
                rules[name + "_" * (name in rules)] = rule.model_copy(update={"names": tuple(names)})
        description = f"What recipe.bits={self._draft.recipe.bits} chose for one model"
        return self._draft.recipe.model_copy(update={"description": description, "bits": None, "rules": rules})

    def _sizes(self, matrix: Matrix) -> list[int]:
        quantized = (self._limits.nbytes(matrix, one) for one in (self._draft.choices[matrix.name], self.fp8))
        return [*quantized, math.prod(matrix.shape) * self._draft.source.tensors[matrix.tensor].dtype.itemsize]


def cheapest(costs: Sequence[Sequence[int]], harms: Sequence[Sequence[float]], budget: int) -> list[int]:
    """One option for each item, with the least total harm at a total cost within `budget`. First options cost 0."""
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
