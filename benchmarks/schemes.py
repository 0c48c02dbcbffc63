"""Each scheme that llm-compressor also writes: its recipes beside ours, on the same tokens.

    python -m benchmarks.schemes MODEL [--only SCHEME[:STEPS] ...] [--folder DIR]

Both tools write compressed-tensors checkpoints, which are scored with activations rounded as vLLM rounds them. The
texts are those of `accuracy`. STEPS may be `ours` or `ours=CALIBRATOR`. With --folder, results are reused.
"""

import argparse
import contextlib
import sys
import tempfile
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from benchmarks.accuracy import Bench, mean_kl, ours, write_mixes
from benchmarks.common import MODELS, parser, print_table, timed
from benchmarks.texts import add_data_option
from quantize.formats.registry import open_checkpoint
from quantize.jsonfile import Json
from quantize.runs.workspace.shared_results import Shared

CALIBRATION = {"smollm2": 32, "smollm2-360m": 32, "granite": 16}  # samples of 256 tokens
SCORED = 28
_NARROW = r"re:.*([qkvo]|gate|up)_proj"  # SmolLM2's other inputs are 576 wide, which 128 does not divide
# Our scales are left free, as theirs are. DeepGEMM would round them to powers of two, which the scores leave out.
_FREE_SCALES = ("recipe=fp8_block", "export=fp8", "recipe.power_of_two_scales=false")
# The drift that FP8 leaves in a dense model is mostly noise, which nothing can make up for.
_ONE_STREAM = ("recipe.gptq.follows_source=false",)


@dataclass(frozen=True)
class Case:
    recipe: tuple[str, ...]
    calibrator: str
    preset: str
    theirs: tuple[str, ...]  # llm-compressor's chains; only the last is run on Granite
    weights: Json = field(default_factory=dict)
    is_wide: bool = False  # it needs inputs in multiples of 128
    if_dense: tuple[str, ...] = ()  # our extra settings for a dense model


CASES = {
    "fp8_dynamic": Case(("recipe=fp8_dynamic_gptq",), "gptq", "FP8_DYNAMIC", ("plain", "gptq"), if_dense=_ONE_STREAM),
    "fp8_block": Case(_FREE_SCALES, "gptq", "FP8_BLOCK", ("plain", "gptq"), is_wide=True, if_dense=_ONE_STREAM),
    "int8": Case(("recipe=int8",), "smooth", "W8A8", ("smooth0.8+gptq", "smooth+gptq")),
    "int4_asym": Case(("recipe=int4_asym",), "gptq", "W4A16_ASYM", ("awq+gptq", "imatrix+gptq"), {"group_size": 32}),
    "w4a8": Case(("recipe=w4a8",), "gptq", "W4AFP8", ("awq+gptq", "imatrix+gptq"), is_wide=True),
    "mxfp4_w4a4": Case(("recipe=mxfp4_w4a4",), "[smooth,gptq]", "MXFP4", ("awq+gptq", "smooth+gptq")),
}


def write_theirs(bench: Bench, case: Case, steps: str, narrow: bool, out: Path) -> Json:
    from benchmarks.peers import llmcompressor

    ids, folder = bench.calibration_ids().long(), bench.source.files.folder()
    model = AutoModelForCausalLM.from_pretrained(bench.model, dtype=torch.float32)
    modifiers = llmcompressor.chain(
        steps, case.preset, [_NARROW] if narrow else [], bench.model == MODELS["granite"], **case.weights
    )
    with contextlib.redirect_stdout(sys.stderr):
        _, seconds = timed(partial(llmcompressor.calibrate, model, modifiers, ids, folder))
        layout = {"quantization_format": "pack-quantized"} if case.preset == "W4AFP8" else {}  # as vLLM wants it
        model.save_pretrained(out, save_compressed=True, **layout)
    return {"seconds": seconds}


def options_of(description: str | None) -> argparse.ArgumentParser:
    arguments = parser(description)
    arguments.add_argument("model", choices=MODELS)
    arguments.add_argument("--only", nargs="+")
    arguments.add_argument("--folder", type=Path)
    arguments.add_argument("--samples", type=int, help="of 256 tokens, for both sides to calibrate on")
    add_data_option(arguments)
    return arguments


def open_bench(options: argparse.Namespace, scratch: str) -> Bench:
    folder = (options.folder or Path(scratch)).resolve() / (f"{options.samples}-samples" if options.samples else "")
    if not (folder / "test.yaml").exists():
        write_mixes(options.data, folder)
    return Bench(MODELS[options.model], folder, options.samples or CALIBRATION[options.model], SCORED)


def main() -> int:
    arguments = options_of(__doc__)
    arguments.add_argument("--write-only", action="store_true", help="write the peer's checkpoints, and score nothing")
    options = arguments.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = open_bench(options, scratch)
        header = ("Scheme", "Tool", "Recipe", "Mean KL", "Of their best", "Seconds")
        print_table(header, (row for case in options.only or CASES for row in rows(bench, case, options.write_only)))
    return 0


def rows(bench: Bench, asked: str, write_only: bool) -> list[tuple[str, ...]]:
    name, _, only = asked.partition(":")
    case, kept, is_small = CASES[name], Shared(bench.folder), bench.model == MODELS["smollm2"]
    narrow, results = case.is_wide and is_small, {}
    usual = (*case.theirs, "ours", "ours=best") if is_small else (case.theirs[-1], "ours")
    for steps in only.split(",") if only else usual:
        if steps.startswith("ours"):
            calibrator = steps.partition("=")[2] or case.calibrator
            fit = ("recipe.misfit=copy", "recipe.serve=[]") if narrow else ()
            dense = () if bench.model == MODELS["granite"] else case.if_dense
            settings = [*case.recipe, *fit, *dense, f"recipe.calibrator={calibrator}"]
            result = kept.once("row", settings, partial(ours, bench, *settings))
            results["quantize", calibrator] = result | {"seconds": result["processor_seconds"]}
            continue
        out = bench.folder / f"llmcompressor-{name}-{steps}"
        settings = [bench.model, case.preset, case.weights, steps]
        written = kept.once("peer", settings, partial(write_theirs, bench, case, steps, narrow, out))
        if not write_only:
            scores = kept.once("row", settings, lambda out=out: bench.score(open_checkpoint(out).weights))
            results["llm-compressor", steps] = scores | written
    best = min((mean_kl(result) for (tool, _), result in results.items() if tool != "quantize"), default=torch.nan)
    return [
        (
            name,
            *key,
            f"{mean_kl(result):.4f} ± {result['kl_stderr']:.4f}",
            f"{mean_kl(result) / best:.2f}",
            f"{result['seconds']:.0f}",
        )
        for key, result in results.items()
    ]


if __name__ == "__main__":
    sys.exit(main())
