"""Translates ModelOpt's PTQ recipes into ours.

Their patterns match ModelOpt's quantizers, which exist only on a model. So ModelOpt applies the recipe to the source on
the meta device, and the rules are inferred from what it enabled.
"""

import io
import tempfile
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from quantize.config.files import find_modelopt_recipe
from quantize.config.settings import ScoringSettings
from quantize.config.text import read_text
from quantize.engine.model.architecture import build_on_meta
from quantize.engine.ranks import unseen_ranks
from quantize.errors import QuantizeError
from quantize.formats.sources import open_source
from quantize.inspection.assignment import assign, refuse_unsupported
from quantize.inspection.dump import read_dump
from quantize.inspection.inference import infer_recipe
from quantize.jsonfile import Json
from quantize.progress import log

_CALIBRATORS = {None: "max", "max": "max", "mse": "mse", "local_hessian": "hessian", "gptq": "gptq"}
# These say how ModelOpt goes about its work, or are read here.
_ALGORITHM_KEYS = {"method", "layerwise", "distributed_sync", "debug", "skip_forward_without_activation_calib"}
_OWN_KEYS = {"mse": {"fp8_scale_sweep"}, "local_hessian": {"fp8_scale_sweep"}, "gptq": {"perc_damp", "fused"}}
_ATTRIBUTES = {"enable", "num_bits", "axis", "block_sizes", "use_constant_amax", "effective_bits", "pass_through_bwd"}
_GPTQ_DAMPING = 0.01  # ModelOpt's default


def translate(name: str, settings: ScoringSettings) -> Json:
    """Return the content of a recipe of ours that does the same to `settings.model`."""
    recipe = _load(name)
    algorithm = _algorithm(recipe.quantize.algorithm)
    enabled = [entry for entry in recipe.quantize.quant_cfg if entry.cfg is not None and entry.enable]
    if reasons := list(dict.fromkeys([*_algorithm_faults(algorithm), *_attribute_faults(enabled)])):
        raise QuantizeError(f"{name} has what cannot be made here: {'; '.join(reasons)}. See docs/recipes.md.")
    assert settings.model
    source = open_source(settings.model, settings.revision, settings.base_model)
    listing = _apply(name, recipe.quantize.quant_cfg, build_on_meta(source, settings.trust_remote_code))
    method = _CALIBRATORS[algorithm["method"]]

    def calibrator_of(quantizer: str) -> tuple[str, ...]:
        # ModelOpt's scale searches take static NVFP4 weights only.
        return (method if method == "gptq" or ("(2, 1)" in quantizer and "'static'" in quantizer) else "max",)

    description = read_dump(listing, name, calibrator_of)
    refuse_unsupported(description)
    wanted = assign(description, source, settings.trust_remote_code)
    if not wanted:
        raise QuantizeError(f"{name} quantizes nothing in {source.files.name}. Choose a recipe that suits this model.")
    if description.export != "modelopt":
        log.info("The modelopt export lacks the scheme of %s, so its export is %s.", name, description.export)
    options: Json = {"gptq": {"damping": algorithm.get("perc_damp", _GPTQ_DAMPING)}} if method == "gptq" else {}
    options |= _constant_inputs(name, enabled)
    summary = " ".join(str(recipe.metadata.description).split())
    return {"description": summary} | options | infer_recipe(description, wanted, source)


@contextmanager
def _modelopt(name: str, path: object = None) -> Iterator[None]:
    try:
        with warnings.catch_warnings(), redirect_stdout(io.StringIO()), unseen_ranks():
            warnings.simplefilter("ignore")
            yield
    except Exception as error:  # it passes on the errors of YAML, pydantic and torch as they are
        cause = textwrap.shorten(str(error).replace(str(path or name), name), 500, placeholder=" ...")
        raise QuantizeError(f"ModelOpt rejects {name}: {cause}") from error


def _load(name: str) -> Any:
    text = read_text(find_modelopt_recipe(name))
    with tempfile.TemporaryDirectory() as folder:  # its loader reads plain UTF-8 only
        path = Path(folder) / "recipe.yaml"
        path.write_text(text, "utf-8")
        with _modelopt(name, path):
            from modelopt.recipe import ModelOptPTQRecipe, load_recipe

            recipe = load_recipe(path)
    if not isinstance(recipe, ModelOptPTQRecipe):
        raise QuantizeError(f"{name} is a {type(recipe).__name__}. Only ModelOpt's PTQ recipes can be run.")
    return recipe


def _algorithm(given: Any) -> Json:
    if isinstance(given, list):
        if len(given) > 1:
            return {"method": " then ".join(str(_algorithm(step)["method"]) for step in given)}
        given = given[0] if given else None
    if given is None or isinstance(given, str):
        return {"method": given}
    return {"method": None} | (given if isinstance(given, dict) else given.model_dump(exclude_unset=True))


def _algorithm_faults(algorithm: Json) -> Iterator[str]:
    method = algorithm["method"]
    if not isinstance(method, str | None) or method not in _CALIBRATORS:
        yield f"algorithm {method}"
        return
    known = _ALGORITHM_KEYS | _OWN_KEYS.get(method or "", set())
    yield from (f"algorithm.{key}={value}" for key, value in algorithm.items() if key not in known)
    if method in ("mse", "local_hessian") and not algorithm.get("fp8_scale_sweep", method == "local_hessian"):
        yield f"algorithm {method} without fp8_scale_sweep"


def _attribute_faults(entries: list[Any]) -> Iterator[str]:
    """Name the settings that we lack and that a dump would not show. Number formats are checked in the dump."""
    for entry in entries:
        if isinstance(entry.cfg, list):
            yield f"several formats in turn for {entry.quantizer_name}"
            continue
        given = entry.cfg.model_dump(exclude_defaults=True)
        known = _ATTRIBUTES - ({"use_constant_amax"} if "bmm" not in entry.quantizer_name else set())
        known |= {"constant_amax"} if _is_input(entry) else set()
        yield from (f"{key}={value} for {entry.quantizer_name}" for key, value in given.items() if key not in known)
        if isinstance(given.get("num_bits"), str):
            yield f"num_bits={given['num_bits']}"


def _is_input(entry: Any) -> bool:
    return entry.quantizer_name.endswith("input_quantizer")


def _constant_inputs(name: str, entries: list[Any]) -> Json:
    ranges = {entry.cfg.constant_amax for entry in entries if _is_input(entry)}
    if len(ranges) > 1:
        raise QuantizeError(f"{name} has what cannot be made here: a constant_amax for only some inputs, or several.")
    return {"input_amax": ranges.pop()} if ranges - {None} else {}


def _apply(name: str, entries: list[Any], model: Any) -> str:
    """Return ModelOpt's dump of the model under these settings, before any calibration."""
    with _modelopt(name):
        import modelopt.torch.quantization as mtq
        from modelopt.torch.quantization.nn import TensorQuantizer

        model = mtq.quantize(model, {"quant_cfg": entries, "algorithm": None})
    lines = (f"{path} {module}" for path, module in model.named_modules() if isinstance(module, TensorQuantizer))
    return "\n".join(lines)
