"""What a budget makes of the damage that it is told."""

import math

from quantize.config.settings import ExportSettings
from quantize.formats.registry import get_export
from quantize.planning.budget import Budget
from tests.formats import gguf_models


def test_a_matrix_that_no_gradient_reaches_is_treated_as_the_median_one(plan, tmp_path):
    made = plan("gguf_auto", gguf_models.save(tmp_path, "llama"))
    budget, unreached = Budget(made, get_export("gguf", ExportSettings())), "model.layers.1.mlp.down_proj"
    matrices = [matrix for unit in budget.units.values() for matrix in unit]
    damage = {m.name: [math.prod(m.shape) / 4**scheme.bits for scheme in budget.schemes(m)] for m in matrices}
    expected = budget.spend(damage)
    assert "down_proj" in str(expected.rules)
    assert budget.spend(damage | {unreached: [0.0] * len(damage[unreached])}) == expected
    assert budget.spend(damage | {unreached: [1e-9] * len(damage[unreached])}) != expected
