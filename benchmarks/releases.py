"""How long `quantize plan` takes on the headers of three large models, stored as their makers release them.

python -m benchmarks.releases
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import transformers

from benchmarks.common import parser, print_table
from tests.families.deepseek import released_name
from tests.headers import meta_shapes, save_headers
from tests.source.releases import integer_config

MAX_SECONDS = 60
Stored = dict[str, tuple[str, tuple[int, ...]]]  # each tensor's dtype and shape

_LARGE = {"num_hidden_layers": 61, "hidden_size": 7168, "n_routed_experts": 384}
_KIMI = _LARGE | {"first_k_dense_replace": 1}


def deepseek(name: str, shape: tuple[int, ...]) -> Stored:
    name = released_name(name)
    scale = name.removesuffix("weight") + "scale"
    if ".experts." in name:
        return {name: ("I8", (shape[0], shape[1] // 2)), scale: ("F8_E8M0", (shape[0], shape[1] // 32))}
    if len(shape) == 2 and (".attn.w" in name or "shared_experts" in name):
        return {name: ("F8_E4M3", shape), scale: ("F8_E8M0", (shape[0] // 128, shape[1] // 128))}
    return {name: ("BF16", shape)}


def kimi(name: str, shape: tuple[int, ...]) -> Stored:
    if ".experts." not in name:
        return {name: ("BF16", shape)}
    codes, scales = ("I32", (shape[0], shape[1] // 8)), ("BF16", (shape[0], shape[1] // 32))
    return {f"{name}_packed": codes, f"{name}_scale": scales, f"{name}_shape": ("I32", (2,))}


def gpt_oss(name: str, shape: tuple[int, ...]) -> Stored:
    if len(shape) != 3:
        return {name: ("BF16", shape)}
    blocks = (shape[0], shape[2], shape[1] // 32)
    return {f"{name}_blocks": ("U8", (*blocks, 16)), f"{name}_scales": ("U8", blocks)}


CASES: dict[str, tuple[Callable[[str, tuple[int, ...]], Stored], dict[str, object]]] = {
    "deepseek_v4": (deepseek, _LARGE | {"moe_intermediate_size": 3072, "quantization_config": {"quant_method": "fp8"}}),
    "kimi_k25": (kimi, {"text_config": _KIMI, "quantization_config": integer_config(4)}),
    "gpt_oss": (gpt_oss, {"quantization_config": {"quant_method": "mxfp4"}}),
}


def row(family: str) -> list[str]:
    encode, settings = CASES[family]
    config = transformers.AutoConfig.for_model(family, **settings)
    stored = {key: entry for name, shape in meta_shapes(config).items() for key, entry in encode(name, shape).items()}
    dtypes, shapes = ({name: entry[side] for name, entry in stored.items()} for side in (0, 1))
    with tempfile.TemporaryDirectory() as scratch:
        source = save_headers(Path(scratch), shapes, config, dtypes)
        command = [sys.executable, "-m", "quantize", "plan", "recipe=nvfp4_moe", f"model={source}", "recipe.serve=[]"]
        start = time.perf_counter()
        plan = json.loads(subprocess.run([*command, "--json"], stdout=subprocess.PIPE, check=True).stdout)
        seconds = time.perf_counter() - start
    sizes = (f"{plan[key] / 1e9:,.0f}" for key in ("source_bytes", "output_bytes"))
    return [f"`{family}`", f"{len(stored):,}", *sizes, f"{seconds:.0f}", "yes" if seconds < MAX_SECONDS else "no"]


def main() -> None:
    parser(__doc__).parse_args()
    print_table(("Family", "Tensors", "Source, GB", "Checkpoint, GB", "Seconds", "Under a minute"), map(row, CASES))


if __name__ == "__main__":
    main()
