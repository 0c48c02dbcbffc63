"""Peak memory and time of whole processes on synthetic models: few and many layers, and one layer at the largest width.

    python -m benchmarks.memory [--only NAME ...]

The MoEs run `nvfp4_moe eval=none`, and the dense models `nvfp4 eval=none calib.samples=2`, with random weights and
SmolLM2's tokenizer. The largest needs 20 GB of disk.
"""

import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, Qwen3Config, Qwen3MoeConfig

from benchmarks.common import MODELS, metrics, parser, print_table, python
from quantize.formats.containers import Safetensors
from quantize.formats.sources import open_source
from quantize.source.tensors import Computed

NARROW = {"hidden_size": 512, "moe_intermediate_size": 512, "num_experts": 16, "num_attention_heads": 4}
WIDE = {"hidden_size": 8192, "moe_intermediate_size": 2048, "num_experts": 64, "num_attention_heads": 64}
SHAPES = {"4-layers": (NARROW, 4), "40-layers": (NARROW, 40), "wide": (WIDE, 1)}
SHAPES |= {
    f"dense-{width}-{layers}": (
        {"hidden_size": width, "intermediate_size": 2 * width, "num_attention_heads": width // 128},
        layers,
    )
    for width in (1024, 4096)
    for layers in (4, 40)
}


def values(shape: tuple[int, ...]) -> torch.Tensor:
    return torch.ones(shape).bfloat16() if len(shape) == 1 else torch.randn(shape).mul_(0.02).bfloat16()


def write_model(sizes: dict[str, int], layers: int, folder: Path) -> None:
    """Write a random model one tensor at a time, since it need not fit in memory."""
    common = {"vocab_size": 49152, "head_dim": 128, "num_key_value_heads": 4, "num_hidden_layers": layers}
    if experts := sizes.get("num_experts", 0):
        config = Qwen3MoeConfig(**sizes, **common, num_experts_per_tok=4, architectures=["Qwen3MoeForCausalLM"])
    else:
        config = Qwen3Config(**sizes, **common, architectures=["Qwen3ForCausalLM"])
    with torch.device("meta"):
        slots = AutoModelForCausalLM.from_config(config).state_dict()
    shapes = {name: tuple(slot.shape) for name, slot in slots.items() if ".experts." not in name}
    up = sizes.get("moe_intermediate_size"), config.hidden_size
    for layer in range(layers):
        for expert in range(experts):
            for side, shape in (("gate", up), ("up", up), ("down", up[::-1])):
                shapes[f"model.layers.{layer}.mlp.experts.{expert}.{side}_proj.weight"] = shape
    torch.manual_seed(0)
    Safetensors().write_all(
        {n: Computed(torch.bfloat16, shape, partial(values, shape)) for n, shape in shapes.items()}, folder, 5 * 10**9
    )
    config.save_pretrained(folder)
    for path in open_source(MODELS["smollm2"]).files.folder().glob("tokenizer*"):
        shutil.copy(path, folder)


def main() -> int:
    arguments = parser(__doc__)
    arguments.add_argument("--only", nargs="+", choices=SHAPES, default=list(SHAPES))
    arguments.add_argument("--child", type=Path, help="internal: write one model there")
    options = arguments.parse_args()
    if options.child:  # a new process starts with the peak of its parent, so the parent stays small
        write_model(*SHAPES[options.only[0]], options.child)
        return 0

    def measured(name: str) -> tuple[object, ...]:
        with tempfile.TemporaryDirectory() as scratch:
            source, out = Path(scratch) / "source", Path(scratch) / "out"
            python("-m", "benchmarks.memory", "--only", name, "--child", source)
            recipe = ("recipe=nvfp4", "calib.samples=2") if name.startswith("dense") else ("recipe=nvfp4_moe",)
            recipe += ("recipe.calibrator=max" if name.startswith("dense") else "recipe.calibrator=mse",)
            settings = (*recipe, "eval=none", f"model={source}", f"out={out}")
            plan = json.loads(python("-m", "quantize", "plan", *settings, "--json").stdout)
            process = python("-m", "quantize", *settings)
            stages = ", ".join(f"{stage} {seconds:.0f}" for stage, seconds in metrics(out)["seconds"].items())
        memory = f"{process.peak_gib:.2f}", f"{plan['estimates']['memory_bytes'] / 2**30:.2f}"
        return name, f"{plan['source_bytes'] / 1e9:.2f}", *memory, f"{process.seconds:.0f}", stages

    print_table(("Model", "GB", "Peak GiB", "The plan's estimate", "Seconds", "Of which"), map(measured, options.only))
    return 0


if __name__ == "__main__":
    sys.exit(main())
