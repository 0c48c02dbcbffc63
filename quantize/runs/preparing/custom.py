"""Models that transformers does not know: a torch module, and a forward loop for each task."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from quantize.config.settings import Settings
from quantize.engine.layers.whole_model import Loop
from quantize.errors import QuantizeError
from quantize.jsonfile import Json

CUSTOM_EXPORT = "state_dict"


@dataclass(frozen=True)
class Custom:
    module: nn.Module
    tasks: Mapping[str, Loop]

    def __post_init__(self) -> None:
        tasks = self.tasks
        if not isinstance(tasks, Mapping) or not all(isinstance(k, str) and callable(v) for k, v in tasks.items()):
            raise QuantizeError("tasks must map each task's name to a function that takes the model and runs it.")


def instantiate(target: Json) -> Custom:
    """Call the factory that `custom._target_` names, with the other keys under `custom` as its arguments."""
    from hydra.errors import InstantiationException
    from hydra.utils import instantiate as call

    if "_target_" not in target:
        raise QuantizeError("custom needs a _target_: the dotted path of a function that returns (module, tasks).")
    if "" not in sys.path:  # as under `python -m`
        sys.path.append("")
    try:
        made: Any = call(target, _convert_="all")
    except InstantiationException as error:
        raise QuantizeError(f"custom._target_={target['_target_']} failed: {error.__cause__ or error}") from error
    if not (isinstance(made, tuple | list) and len(made) == 2 and isinstance(made[0], nn.Module)):
        raise QuantizeError(f"{target['_target_']} must return (module, tasks), not {type(made).__name__}.")
    return Custom(*made)


def device_of(custom: Custom, wanted: str) -> torch.device:
    """Return the module's device. It is never moved, since its loops put their data where it is."""
    device = next((parameter.device for parameter in custom.module.parameters()), torch.device("cpu"))
    if wanted not in ("auto", device.type, str(device)):
        raise QuantizeError(f"device={wanted}, but the module is on {device}. Move it there, or leave device out.")
    return device


def check_custom_settings(settings: Settings) -> None:
    if settings.model or settings.revision or settings.base_model or not settings.data.is_default:
        raise QuantizeError(
            "A custom model brings its own weights and data. Leave out model, base_model, revision and data."
        )
    if settings.hardware:
        raise QuantizeError("No serving engine loads a custom model, so hardware cannot apply. Leave it out.")
    if settings.export.name not in (None, CUSTOM_EXPORT):
        raise QuantizeError(
            f"A custom model has no config.json for export={settings.export.name}. Use export={CUSTOM_EXPORT}."
        )
    if settings.compute_dtype != "auto":
        raise QuantizeError("A custom model's loops run it in its own dtype. Leave out compute_dtype.")
    if settings.recipe.has_budget:
        raise QuantizeError(
            "recipe.bits or recipe.size measures a language model's KL, which a custom model has not. Give it rules."
        )
    if settings.eval.max_kl:
        raise QuantizeError("A custom model is not scored, so eval.max_kl cannot apply. Leave it out.")
