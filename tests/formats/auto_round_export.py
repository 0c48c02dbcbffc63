"""Run by a Python that has AutoRound: SOURCE OUT. It saves each format, and the weights that each should hold."""

import sys
from pathlib import Path

from auto_round import AutoRound
from safetensors.torch import save_file

CASES = {
    "gptq2": ("auto_gptq", {"bits": 2, "sym": True}),
    "gptq3": ("auto_gptq", {"bits": 3, "sym": True}),
    "gptq4": ("auto_gptq", {"bits": 4, "sym": False}),
    "gptq8": ("auto_gptq", {"bits": 8, "sym": True}),
    "awq": ("auto_awq", {"bits": 4, "sym": False}),
}

if __name__ == "__main__":
    for name, (layout, options) in CASES.items():
        out = Path(sys.argv[2], name)
        rounder = AutoRound(sys.argv[1], iters=0, disable_opt_rtn=True, group_size=32, device_map="cpu", **options)
        model, _ = rounder.quantize()
        weights = {
            key: value.float().clone() for key, value in model.state_dict().items() if key.endswith("proj.weight")
        }
        rounder.save_quantized(str(out), format=layout)
        save_file(weights, out.with_suffix(".safetensors"))
