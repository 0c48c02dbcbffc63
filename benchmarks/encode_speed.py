"""NVFP4 with searched scales against ModelOpt's packing, which searches nothing, on real weights.

    python -m benchmarks.encode_speed [--threads N] [--repeats N]

Both get the same bfloat16 matrices and threads, in turns; the best pass of each counts.
Exits 1 if the speed-up is under MIN_SPEED_UP.
"""

import argparse
import sys
import time
from collections.abc import Callable

import torch
from huggingface_hub import hf_hub_download
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from safetensors import safe_open
from torch import Tensor

import calibrators

MIN_SPEED_UP = 5.0


def read(model: str, wanted: Callable[[str], bool]) -> list[Tensor]:
    with safe_open(hf_hub_download(model, "model.safetensors"), "pt") as file:
        return [file.get_tensor(name).clone() for name in filter(wanted, file.keys())]


def granite_experts() -> list[Tensor]:
    """Return the gate, up and down matrices of one layer's 32 experts."""
    model, prefix = "ibm-granite/granite-3.1-1b-a400m-instruct", "model.layers.12.block_sparse_moe."
    (gate_up,) = read(model, lambda name: name == prefix + "input_linear.weight")
    (down,) = read(model, lambda name: name == prefix + "output_linear.weight")
    return [*(half for expert in gate_up for half in expert.chunk(2)), *down]


def smollm2_linears() -> list[Tensor]:
    """Return the matrices of every third decoder layer."""
    return read(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        lambda name: name.endswith("_proj.weight") and int(name.split(".")[2]) % 3 == 0,
    )


def ours(weight: Tensor) -> calibrators.Quantized:
    return calibrators.encode(weight, scheme="nvfp4", calibrator="mse")


def modelopt(weight: Tensor) -> tuple[NVFP4QTensor, Tensor, Tensor]:
    return NVFP4QTensor.quantize(weight, 16)


def seconds(encoder: Callable[[Tensor], object], weights: list[Tensor]) -> float:
    start = time.perf_counter()
    for weight in weights:
        encoder(weight)
    return time.perf_counter() - start


def error_ratio(weights: list[Tensor]) -> float:
    """Return our squared error divided by ModelOpt's."""
    mine = theirs = 0.0
    for weight in weights:
        packed, scales, tensor_scale = modelopt(weight)
        decoded = packed.dequantize(torch.float32, scale=scales, double_scale=tensor_scale, block_sizes={-1: 16})
        theirs += (decoded - weight).square().sum().item()
        mine += (ours(weight).dequantize() - weight).square().sum().item()
    return mine / theirs


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if min(options.threads, options.repeats) < 1:
        parser.error("--threads and --repeats must be at least 1")
    torch.set_num_threads(options.threads)

    print(f"Millions of weights a second; threads: {options.threads}, {torch.backends.cpu.get_cpu_capability()}.\n")
    print("| Weights | Millions | Ours, `mse` | ModelOpt, no search | Speed-up | Squared error against ModelOpt's |")
    print("|---|---:|---:|---:|---:|---:|")
    speed_ups = []
    for title, load in (("Granite experts", granite_experts), ("SmolLM2 linear layers", smollm2_linears)):
        weights = load()
        millions = sum(weight.numel() for weight in weights) / 1e6
        error = error_ratio(weights)  # also warms both up
        passes = [(seconds(ours, weights), seconds(modelopt, weights)) for _ in range(options.repeats)]
        mine, theirs = map(min, zip(*passes, strict=True))
        speed_ups.append(theirs / mine)
        speeds = f"{millions / mine:.0f} | {millions / theirs:.1f} | {theirs / mine:.1f}x"
        print(f"| {title} | {millions:.0f} | {speeds} | {error:.3f} |")
    return int(min(speed_ups) < MIN_SPEED_UP)


if __name__ == "__main__":
    sys.exit(main())
