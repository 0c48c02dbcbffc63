"""Writes ModelOpt's summary and state, by giving our values to its own quantizers on a model without weights."""

import io
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from calibrators.formats.elements import E4M3_MAX
from quantize import heap
from quantize.config.settings import ExportSettings
from quantize.engine.model.architecture import UnknownArchitectureError, build_on_meta
from quantize.engine.model.meta_model import MetaModel
from quantize.engine.ranks import unseen_ranks
from quantize.engine.record import KEPT, Record
from quantize.errors import some
from quantize.formats.containers import Safetensors
from quantize.module_names import condense
from quantize.planning.plan import Choice, Plan
from quantize.progress import log
from quantize.source.matrices import Matrix
from quantize.source.tensors import Computed, Lazy, peak
from quantize.source.weights import Weights
from quantize.workers import Advance, Workers

SUMMARY = "quant_summary.txt"
FOLDER = "quantizer_state"
_SHARD_BYTES = 10**9  # small, so that many ranks can share them evenly

_FP8 = {"num_bits": (4, 3), "axis": None}
_NVFP4 = {"num_bits": (2, 1), "block_sizes": {-1: 16, "type": "dynamic", "scale_bits": (4, 3)}}
_NVFP4_STATIC = {"num_bits": (2, 1), "block_sizes": {-1: 16, "type": "static", "scale_bits": (4, 3)}}
_MXFP8 = {"num_bits": (4, 3), "block_sizes": {-1: 32, "type": "dynamic", "scale_bits": (8, 0)}}
_FP8_TILES = {"num_bits": (4, 3), "block_sizes": {-1: 128, -2: 128}}
# By scheme: the attributes of the weight's quantizer and of the input's.
_ATTRIBUTES: dict[str, tuple[dict[str, Any], dict[str, Any] | None]] = {
    "nvfp4": (_NVFP4, _NVFP4),
    "nvfp4_w4a16": (_NVFP4, None),
    "fp8": (_FP8, _FP8),
    "fp8_block": (_FP8_TILES, None),
    "mxfp8": (_MXFP8, _MXFP8),
}


@dataclass(frozen=True)
class _Setting:
    """How one of ModelOpt's quantizers is enabled."""

    covers: tuple[str, ...]  # the matrices or attention blocks that it stands for
    attributes: dict[str, Any]
    amax: Callable[[], Tensor] | None = None
    global_amax: float | None = None  # makes it a static block-scale quantizer


def write(
    plan: Plan, record: Record, written: Weights, options: ExportSettings, trust_remote_code: bool, workers: Workers
) -> list[str]:
    """Write the summary into the checkpoint and the state beside it, as `options` ask, and return warnings.

    Each rank reads the scales of its share of the quantizers, and writes its share of the state's shards.
    """
    if not options.summary and not options.state:
        return []
    log.info("Preparing the extra files for ModelOpt")
    try:
        with unseen_ranks():
            meta_model = MetaModel(plan.source, trust_remote_code=trust_remote_code)
            model, quantizers = _with_quantizers(build_on_meta(plan.source, trust_remote_code))
    except (UnknownArchitectureError, NotImplementedError) as error:
        return [f"No {SUMMARY} and no {FOLDER}/, because ModelOpt needs the model: {error}"]
    settings = dict(_settings(plan, record, written, meta_model))
    enabled = {name: settings.pop(name) for name in quantizers if name in settings}

    def size(name: str) -> int:
        matrices = plan.source.matrices
        return 1 + sum(math.prod(matrices[part].shape) for part in enabled[name].covers if part in matrices)

    def describe(name: str, advance: Advance) -> tuple[str, tuple[int, ...]]:
        """Return what the quantizer prints with its values, and their shape."""
        quantizer, setting = quantizers[name], enabled[name]
        amax = setting.amax() if setting.amax else None
        _configure(quantizer, setting, amax)
        text, shape = str(quantizer), () if amax is None else tuple(amax.shape)
        _keep_only_shape(quantizer, shape)
        configured.add(name)
        advance(size(name))
        return text, shape

    configured: set[str] = set()
    described = workers.map("Reading the scales", describe, list(enabled), size)
    texts, values = {}, dict[str, Lazy]()
    for (name, setting), (texts[name], shape) in zip(enabled.items(), described, strict=True):
        if workers.is_main and name not in configured:
            _configure(quantizers[name], setting, torch.ones(()) if setting.amax else None)
            _keep_only_shape(quantizers[name], shape)
        if setting.amax:
            values[f"{name}._amax"] = Computed(torch.float32, shape, setting.amax)
        if global_amax := _constant(setting.global_amax):
            values[f"{name}._global_amax"] = Computed(torch.float32, (), global_amax)
    folder = Path(written.files.name)
    if options.summary and workers.is_main:
        lines = [f"{name:80} {texts.get(name) or quantizer}\n" for name, quantizer in quantizers.items()]
        (folder / SUMMARY).write_text(f"{''.join(lines)}{len(lines)} TensorQuantizers found in model\n", "utf-8")
    if options.state:
        Safetensors("amax").write_all(values, folder.parent / FOLDER, _SHARD_BYTES, workers)
        workers.from_main(lambda: _save_structure(model, folder.parent / FOLDER / "modelopt_state.pth"))
    built = meta_model.reachable()
    left = {name for setting in settings.values() for name in setting.covers} | (plan.choices.keys() - built)
    if not left:
        return []
    return [f"{SUMMARY} and {FOLDER}/ omit what ModelOpt has no fitting quantizer for: {some(condense(sorted(left)))}"]


@heap.uncollected()
def _with_quantizers(model: Any) -> tuple[Any, dict[str, Any]]:
    """Return the model with ModelOpt's quantizers, all disabled, and those by name."""
    with warnings.catch_warnings(), redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        import modelopt.torch.quantization as mtq
        from modelopt.torch.quantization.nn import TensorQuantizer

        model = mtq.quantize(model, {"quant_cfg": [{"quantizer_name": "*", "enable": False}], "algorithm": None})
    return model, {name: module for name, module in model.named_modules() if isinstance(module, TensorQuantizer)}


def _configure(quantizer: Any, setting: _Setting, amax: Tensor | None) -> None:
    from modelopt.torch.quantization.calib import NVFP4MSECalibrator
    from modelopt.torch.quantization.config import QuantizerAttributeConfig
    from modelopt.torch.quantization.nn import NVFP4StaticQuantizer

    quantizer.set_from_attribute_config(QuantizerAttributeConfig(**setting.attributes, enable=True))
    if amax is not None:
        quantizer.amax = amax
    if global_amax := _constant(setting.global_amax):
        NVFP4StaticQuantizer.from_tensor_quantizer(quantizer, global_amax())
        quantizer._calibrator = NVFP4MSECalibrator(global_amax(), global_amax())  # never run: the dump prints its class


def _keep_only_shape(quantizer: Any, shape: tuple[int, ...]) -> None:
    """Free a quantizer's values, of which ModelOpt's own file holds only the shape."""
    if hasattr(quantizer, "_amax"):
        quantizer._amax = torch.zeros(()).expand(shape)


def _save_structure(model: Any, path: Path) -> None:
    import modelopt.torch.opt as mto

    with unseen_ranks():
        torch.save(mto.modelopt_state(model), path)


def _settings(plan: Plan, record: Record, written: Weights, meta_model: MetaModel) -> Iterator[tuple[str, _Setting]]:
    def pair(weight: str, inputs: str, matrices: list[Matrix]) -> Iterator[tuple[str, _Setting]]:
        names = tuple(matrix.name for matrix in matrices)
        choices = {plan.choices.get(name) for name in names}
        if len({choice and choice.scheme for choice in choices}) > 1:
            yield f"{weight} (unlike parts)", _Setting(tuple(name for name in names if name in plan.choices), {})
        elif choice := choices.pop():
            yield weight, _weight_setting(names, choice, record, written)
            if attributes := _ATTRIBUTES[choice.scheme.name][1]:
                yield inputs, _Setting(names, attributes, _constant(record.modules[names[0]].input_amax))

    for name, modules in meta_model.modules.items():
        for prefix in (meta_model.names[module] for module in modules):
            yield from pair(f"{prefix}.weight_quantizer", f"{prefix}.input_quantizer", [plan.source.matrices[name]])
            if name in plan.convolutions and plan.convolutions[name].scheme.name == "fp8":
                largest = peak(plan.source.read(plan.source.matrices[name]))
                yield f"{prefix}.weight_quantizer", _Setting((), _FP8, _constant(largest))
                yield f"{prefix}.input_quantizer", _Setting((), _FP8)
    for module, block in meta_model.blocks.items():
        for index, expert in enumerate(block.experts):
            first = [expert[projection] for projection in ("gate", "up") if projection in expert]
            stacks = {"gate_up_proj" if len(first) == 2 else "up_proj": first, "down_proj": [expert["down"]]}
            for stack, matrices in stacks.items():
                prefix = f"{meta_model.names[module]}.{stack}"
                yield from pair(f"{prefix}_weight_quantizers.{index}", f"{prefix}_input_quantizer", matrices)
    for name, attention in meta_model.attention_modules().items() if plan.recipe.kv_cache != "none" else ():
        ranges = [E4M3_MAX * scale for scale in written.kv_scales[name]] if name in record.kv_amax else [None, None]
        for side, amax in zip("kv", ranges, strict=True):
            attributes = (_FP8 if plan.recipe.kv_format == "fp8" else _NVFP4) | {"use_constant_amax": amax is None}
            yield f"{meta_model.names[attention]}.{side}_bmm_quantizer", _Setting((name,), attributes, _constant(amax))


def _weight_setting(names: tuple[str, ...], choice: Choice, record: Record, written: Weights) -> _Setting:
    """Return the setting for what ModelOpt sees as one weight, whose parts are `names`."""
    attributes = _ATTRIBUTES[choice.scheme.name][0]
    first, largest = record.modules[names[0]], max(record.modules[name].weight_amax for name in names)

    def amax(top_code: float, shape: Callable[[Tensor], Tensor]) -> Tensor:
        parts = (written.packed[name].load() for name in names)
        steps = [torch.atleast_1d(part.scheme.weights.steps(part.scales, part.tensor_scale)) for part in parts]
        return shape(torch.cat(steps)) * top_code

    match choice.scheme.name:
        case "mxfp8":
            return _Setting(names, attributes)
        case "fp8_block":
            return _Setting(names, attributes, partial(amax, 448, lambda steps: steps[:, None, :, None]))
        case _ if choice.chain.last.name == "max" and first.calibrator != KEPT and not first.tuned:
            return _Setting(names, attributes, _constant(largest))
        case "fp8":
            return _Setting(names, attributes, partial(amax, 448, torch.max))
        case _:
            return _Setting(names, _NVFP4_STATIC, partial(amax, 6, lambda steps: steps.reshape(-1, 1)), largest)


def _constant(value: float | None) -> Callable[[], Tensor] | None:
    return None if value is None else partial(torch.tensor, value)
