"""Which matrices vLLM's own model class fuses, and which it never quantizes, found by loading marked weights."""

import shutil
from dataclasses import dataclass

import torch

from quantize.formats.sources import open_source
from tests import tiny
from tests.engines.vllm.environment import stock_configs

_FIRST_MARK = 0x4200  # the bits of 32 in bfloat16: no other weight comes near
# With everything excluded no weight is packed, but each layer that could be is still handed the config.
_NOTHING_QUANTIZED = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": ["*"]}


@dataclass(frozen=True)
class Layer:
    matrices: frozenset[str]
    is_quantizable: bool


def layers(load, source, folder):
    """Find each of vLLM's modules that holds a linear layer of the decoder. Routed experts are left out."""
    from vllm.model_executor.layers.linear import LinearBase

    matrices = open_source(str(source)).matrices.values()
    linear = [m for m in matrices if m.part == "text" and m.layer is not None and len(m.shape) == 2 and not m.expert]
    marks = dict(enumerate(linear, _FIRST_MARK))
    shutil.copytree(source, folder)
    tiny.edit(folder, lambda tensors: [tensors[m.tensor].view(torch.int16).fill_(mark) for mark, m in marks.items()])
    tiny.edit_json(folder / "config.json", lambda config: config.update(quantization_config=_NOTHING_QUANTIZED))
    with stock_configs():
        model, _ = load(folder, language_model_only=True)
    found = []
    for module in model.modules():
        if (
            isinstance(weight := getattr(module, "weight", None), torch.Tensor)
            and weight.ndim == 2
            and not weight.is_meta
        ):
            held = marks.keys() & weight.bfloat16().view(torch.int16).unique().tolist()
            is_quantizable = isinstance(module, LinearBase) and module.quant_config is not None
            found += [Layer(frozenset(marks[mark].name for mark in held), is_quantizable)] * bool(held)
    return found
