"""Writes the static scales of inputs and of the KV cache, from the ranges that the source's passes have shown."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from quantize.data import Batch
from quantize.engine.layers.context import Target
from quantize.engine.layers.layer import Layer
from quantize.engine.methods.method import Method
from quantize.engine.model.meta_model import MetaModel
from quantize.engine.store.observers import Observers
from quantize.errors import QuantizeError, some
from quantize.module_names import condense
from quantize.planning.plan import Plan
from quantize.source.matrices import is_latent

_CAST_AMAX = 448.0  # gives a KV scale of 1, which is what engines assume when there is none


def check_reach(plan: Plan, meta_model: MetaModel) -> None:
    """Refuse at the start what no data can reach."""
    reachable = meta_model.reachable()
    if unbuilt := [name for name in _static(plan) if name not in reachable]:
        raise no_data(unbuilt, "the model that transformers builds does not use them one by one")


def check_images(plan: Plan, batches: Sequence[Batch]) -> None:
    has_images = any("pixel_values" in batch.inputs for batch in batches)
    if blind := [name for name in _static(plan) if plan.source.matrices[name].part == "vision" and not has_images]:
        raise no_data(blind, "the data has no images")


def _static(plan: Plan) -> list[str]:
    return [name for name, choice in plan.choices.items() if choice.calibrates_input]


class RequireInputs(Method):
    """Ends a run at the first layer with a matrix that needs an input scale, and that no data has reached."""

    def refine(self, layer: Layer) -> None:
        if layer.index is None or not layer.has_activations:
            return
        choices, observers = self.plan.choices, self.observers
        observers.pool()
        dense = (matrix.name for group in layer.groups.values() for matrix in group if not matrix.expert)
        static = (name for name in dense if choices[name].calibrates_input)
        if idle := [name for name in static if name not in observers.input_amax]:
            why = "no calibration sample reached them, or the model uses their weights without calling them"
            raise no_data(idle, why)


def write_input_scales(target: Target, observers: Observers) -> None:
    """Write an input scale for each fused group. A block's experts share two: before gate and up, and before down."""
    plan, record, sharing = target.plan, target.record, defaultdict(list)
    for matrix in map(plan.source.matrices.__getitem__, plan.choices):
        record.modules[matrix.name].tokens = dict(observers.tokens[matrix.name])
        if plan.choices[matrix.name].calibrates_input:
            expert = matrix.expert
            sharing[(expert.block, expert.projection == "down") if expert else matrix.group].append(matrix)
    for matrices in sharing.values():
        seen = [observers.input_amax[matrix.name] for matrix in matrices if matrix.name in observers.input_amax]
        if not seen:
            raise no_data([matrix.name for matrix in matrices], "no calibration sample reached them")
        amax = _finite(seen, f"The input of {matrices[0].name}")
        for matrix in matrices:
            module = record.modules[matrix.name]
            module.input_amax = amax
            if matrix.name not in observers.input_amax:
                borrowed = "it saw no tokens, so its input scale is that of the other experts of its layer"
                module.fallback = "; ".join(filter(None, (module.fallback, borrowed)))
            target.writer.input_amax(matrix, plan.choices[matrix.name], amax)


def write_given_input_scales(target: Target) -> None:
    for name, choice in target.plan.choices.items():
        if choice.input_amax is not None:
            target.record.modules[name].input_amax = choice.input_amax
            target.writer.input_amax(target.plan.source.matrices[name], choice, choice.input_amax)


def write_kv_scales(target: Target, observers: Observers) -> None:
    plan, record = target.plan, target.record
    if not plan.recipe.calibrates_kv:
        return
    owners = plan.source.kv_owners  # engines read a shared cache with the reader's own scales
    for block, matrices in plan.source.attention_blocks.items():
        seen = observers.kv_amax.get(owners[block], (_CAST_AMAX, _CAST_AMAX))
        largest = _finite(seen, f"The KV cache of {block}")
        # Latent attention caches one vector, of which transformers calls one end keys and the other values.
        record.kv_amax[block] = (largest, largest) if is_latent(matrices) else seen
        is_seen = owners[block] in observers.kv_amax
        target.writer.kv_amax(block, *(map(plan.recipe.kv_range, record.kv_amax[block]) if is_seen else seen))
    if unseen := [block for block, owner in owners.items() if owner not in observers.kv_amax]:
        record.warnings.append(f"KV scales of 1, because they cached nothing: {', '.join(condense(unseen))}")


def _finite(values: Iterable[float], what: str) -> float:
    values = list(values)
    if not all(map(math.isfinite, values)):
        raise QuantizeError(f"{what} is not finite on the calibration data. Check that the source model runs.")
    return max(values)


def no_data(names: list[str], why: str) -> QuantizeError:
    return QuantizeError(
        f"{some(condense(names))} need calibrated input scales, but {why}. "
        "Add data that reaches them, or a rule that gives them scheme none, or one that needs no data, such as mxfp8."
    )
