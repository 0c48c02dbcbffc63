"""llm-compressor on a CPU. Block scales come from the largest magnitude, its default, or from its `imatrix` search."""

import copy
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from compressed_tensors.quantization import fake_quantize, preset_name_to_scheme
from datasets import Dataset
from llmcompressor import logger, oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform.awq import AWQMapping, AWQModifier
from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier
from llmcompressor.modifiers.transform.smoothquant.utils import MIXTRAL_SMOOTHQUANT_MAPPINGS
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.peers import BATCH_SIZE, grid

logger.remove()  # it logs to stdout, among the tables, and its own switch for that breaks its GPTQ

SCHEME = {"targets": ["Linear"], "ignore": ["lm_head"], "scheme": "NVFP4A16"}
AWQ = {"duo_scaling": "both"}  # as in its NVFP4 example for Qwen3.8
# It has no AWQ mappings for Granite's MoE. These are its mappings for other MoEs, under Granite's names.
_GRANITE_AWQ = [
    AWQMapping("re:.*input_layernorm$", ["re:.*q_proj$", "re:.*k_proj$", "re:.*v_proj$"]),
    AWQMapping("re:.*post_attention_layernorm$", ["re:.*router$", "re:.*gate_proj$", "re:.*up_proj$"]),
    AWQMapping("re:.*up_proj$", ["re:.*down_proj$"]),
]
RECIPES = {
    "gptq": lambda: [GPTQModifier(**SCHEME)],
    "awq": lambda: [AWQModifier(**AWQ), QuantizationModifier(**SCHEME)],
}


@torch.no_grad()
def calibrate(model: torch.nn.Module, modifiers: list, ids: torch.Tensor, folder: Path) -> None:
    model.config.name_or_path = str(folder)  # it reads config.json again
    # It means to skip the head, but its offloading undoes that here. The logits are never read.
    head, model.lm_head = model.lm_head, torch.nn.Linear(model.lm_head.in_features, 1)
    dataset = Dataset.from_dict({"input_ids": ids.tolist(), "attention_mask": torch.ones_like(ids).tolist()})
    # It pins memory, which fails without a GPU.
    with mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor):
        oneshot(
            model=model,
            processor=AutoTokenizer.from_pretrained(folder),
            dataset=dataset,
            recipe=modifiers,
            num_calibration_samples=len(ids),
            max_seq_length=ids.shape[1],
            batch_size=BATCH_SIZE,
            shuffle_calibration_samples=False,
        )
    model.lm_head = head


def chain(steps: str, preset: str, ignore: list[str], is_moe: bool = False, **weights: object) -> list:
    """Return the modifiers for `steps`, such as "smooth+imatrix+gptq". `weights` change the preset scheme."""
    scheme, asked = preset_name_to_scheme(preset, ["Linear"]), steps.split("+")
    search = "nvfp4_expanded_imatrix" if preset.startswith("NVFP4") else "imatrix_mse"
    observer = {"observer": search} if "imatrix" in asked else {}
    scheme.weights = scheme.weights.model_copy(update=weights | observer)
    rounding = GPTQModifier if "gptq" in asked else QuantizationModifier
    # It has no mapping for Granite's MoE, and its default one rescales the router's input but not the router.
    smooth = partial(SmoothQuantModifier, mappings=MIXTRAL_SMOOTHQUANT_MAPPINGS if is_moe else None)
    awq = partial(AWQModifier, **AWQ, mappings=_GRANITE_AWQ if is_moe else None)
    before = {"smooth": lambda: smooth(smoothing_strength=0.5), "awq": awq}
    before["smooth0.8"] = lambda: smooth(smoothing_strength=0.8)  # as in its W8A8 example
    last = rounding(config_groups={"group_0": scheme}, ignore=["lm_head", "re:.*router.*", *ignore])
    return [*(before[step]() for step in asked if step in before), last]


def write(steps: str, rounds_inputs: bool, ids: torch.Tensor, folder: Path, out: Path) -> None:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    calibrate(model, chain(steps, "NVFP4" if rounds_inputs else "NVFP4A16", []), ids, folder)
    model.save_pretrained(out, save_compressed=True)


@torch.no_grad()
def quantize(recipe: str, model: torch.nn.Module, ids: torch.Tensor, folder: Path) -> None:
    names, peer = list(grid.linears(model)), copy.deepcopy(model)
    calibrate(peer, RECIPES[recipe](), ids, folder)
    values, scales = peer.state_dict(), {}
    for name in names:
        layer = peer.get_submodule(name)
        blocks, divisor, scheme = layer.weight_scale, layer.weight_global_scale, layer.quantization_scheme.weights
        values[f"{name}.weight"].copy_(fake_quantize(layer.weight, blocks, None, scheme, global_scale=divisor))
        scales[name] = blocks, 1 / divisor
    # AWQ cannot rescale the input of o_proj under grouped-query attention.
    grid.adopt(model, values, scales, may_skip=recipe == "awq")
