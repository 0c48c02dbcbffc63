"""Quantizing and writing a real model at 3 bits, against stock SINQ. `make test-sinq` builds its environment.

    python -m benchmarks.sinq_speed [--model smollm2|granite] [--threads N]

Both sides get the same matrices and threads, with imports done, kernels compiled and the source in the page cache.
Stock: `quantize_model` on a loaded model, then `save_quantized_safetensors`.
Ours: reading, encoding and measuring each matrix, then writing the shards, which includes their SHA-256 and an fsync.
Our whole run adds the plan, a check of the source and the verification.
Exits 1 if the speed-up in quantizing and writing is under MIN_SPEED_UP.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

import calibrators
import quantize
from benchmarks.common import MODELS
from quantize.config.compose import run_settings
from quantize.engine.calibration import quantize_weights
from quantize.formats.registry import open_checkpoint
from quantize.formats.sources import open_source
from quantize.formats.staging import StagingWriter
from quantize.runs.preparing.preparation import prepare
from quantize.source.weights import Weights

MIN_SPEED_UP = 10.0
STOCK_PYTHON = Path(__file__).resolve().parents[1] / ".venv-sinq/bin/python"
# Stock SINQ passes over experts that are stored fused, as Granite's are.
RECIPE, OVERRIDES = "sinq_3bit", ["recipe.calibrator=sinq", "recipe.rules.experts=null", "eval=none", "device=cpu"]

Seconds = dict[str, tuple[float, float]]  # wall and CPU, by step


@contextmanager
def timed(seconds: Seconds, step: str) -> Iterator[None]:
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    seconds[step] = (time.perf_counter() - wall, time.process_time() - cpu)


def ours(source: str, folder: Path) -> Seconds:
    seconds: Seconds = {}
    settings = run_settings([f"recipe={RECIPE}", f"model={source}", *OVERRIDES])
    job = prepare(settings)
    plan, export = job.plan, job.export
    with timed(seconds, "whole"):
        quantize.run(RECIPE, source, out=folder / "run", overrides=OVERRIDES)
    staging = StagingWriter(export, folder / "staging")
    with timed(seconds, "quantize"):
        quantize_weights(plan, staging)
    with timed(seconds, "write"):
        export.write(plan, staging.tensors(plan), folder / "ours", settings.shard_size)
    return seconds


def warm_up() -> None:
    weight = torch.linspace(-1, 1, 512 * 512).view(512, 512)
    calibrators.encode(weight, scheme="int", calibrator="sinq", bits=3, group_size=64).dequantize()


def stock(source: str, folder: Path) -> Seconds:
    command = [STOCK_PYTHON, Path(__file__).with_name("sinq_stock.py"), source, folder, str(torch.get_num_threads())]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"SINQ_AUTO_PATCH": "0"})
    if done.returncode:
        sys.exit(f"Stock SINQ failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def squared_error(source: Weights, quantized: Weights) -> float:
    misses = (module.read() - source.read(source.matrices[name]) for name, module in quantized.packed.items())
    return sum(miss.square().sum().item() for miss in misses)


def compare(name: str, folder: Path) -> float:
    """Print the model's rows, and return the speed-up in quantizing and writing."""
    source = open_source(MODELS[name])
    local = source.files.folder()
    for shard in source.shards:
        source.files.path(shard)  # downloads it
    mine, theirs = ours(str(local), folder), stock(str(local), folder / "stock")
    written = [open_checkpoint(folder / side).weights for side in ("ours", "stock")]
    if written[0].packed.keys() != written[1].packed.keys():
        sys.exit(f"The two sides quantized different matrices of {name}.")
    error = squared_error(source, written[0]) / squared_error(source, written[1])
    for side in (mine, theirs):
        side["both"] = (side["quantize"][0] + side["write"][0], side["quantize"][1] + side["write"][1])
    steps = {"quantize": "quantizing", "write": "writing", "both": "**both**", "whole": "our whole run, stock's both"}
    for step, title in steps.items():
        (wall, cpu), (their_wall, their_cpu) = mine[step], theirs.get(step, theirs["both"])
        times = f"{wall:.1f} ({cpu:.1f}) | {their_wall:.1f} ({their_cpu:.1f})"
        ratios = f"{their_wall / wall:.1f}x ({their_cpu / cpu:.1f}x) | {f'{error:.4f}' if step == 'both' else ''}"
        print(f"| {name}, {len(written[0].packed)} matrices | {title} | {times} | {ratios} |", flush=True)
    return theirs["both"][0] / mine["both"][0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=MODELS, help="default: each in turn")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args()
    if options.threads < 1:
        parser.error("--threads must be at least 1")
    if not STOCK_PYTHON.exists():
        parser.error(f"{STOCK_PYTHON} is missing; `make test-sinq` builds it")
    torch.set_num_threads(options.threads)
    warm_up()

    print(f"Wall seconds (CPU seconds); threads: {options.threads}, {torch.backends.cpu.get_cpu_capability()}.\n")
    print("| Model | Step | Ours | Stock SINQ | Speed-up | Squared error against stock's |")
    print("|---|---|---:|---:|---:|---:|")
    speed_ups = []
    for name in [options.model] if options.model else MODELS:
        with tempfile.TemporaryDirectory() as folder:
            speed_ups.append(compare(name, Path(folder)))
    return int(min(speed_ups) < MIN_SPEED_UP)


if __name__ == "__main__":
    sys.exit(main())
