"""Three large models, planned from their headers and timed at assumed rates. Nothing here is measured.

python -m benchmarks.large
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import transformers

from benchmarks.common import parser, print_table
from benchmarks.gpu_layer import MODELS, SAMPLES, SEQ_LEN
from quantize.config.compose import run_settings
from quantize.engine.cost.footprint import estimate
from quantize.engine.cost.operations import Kind, count_operations
from quantize.runs.preparing.preparation import prepare
from tests.headers import meta_shapes, save_headers

# What one rank with an H100 is assumed to do in a second, for each kind of operation.
ASSUMED = {"forward": 300e12, "moments": 200e12, "float32": 40e12, "attention": 300e12, "rough": 300e12, "hash": 1e9}
ASSUMED |= {"convert": 10e9, "decode": 10e9, "round_input": 100e9, "max": 5e9, "mse": 5e9, "gptq": 0.5e9}
ASSUMED |= {"elementwise": 400e9, "descent": 0.25e9, "admm": 0.15e9}  # the first is half of what its memory allows
LIMIT = 30 * 10**9

_WORDS = {"vocab_size": 151936}
_397B = {"hidden_size": 4096, "moe_intermediate_size": 1024, "num_attention_heads": 64, "num_experts": 512}
CASES = {
    "70B": replace(MODELS["70B"], config=MODELS["70B"].config | {"vocab_size": 128256}),
    "397B": replace(MODELS["2.4T"], layers=60, config=MODELS["2.4T"].config | _WORDS | _397B),
    "2.4T": replace(MODELS["2.4T"], config=MODELS["2.4T"].config | _WORDS | {"num_experts": 512}),
}
CALIBRATORS = ("best", "gptq", "mse")


def assumed(kind: Kind) -> float:
    return ASSUMED[kind.calibrator.name if kind.calibrator else kind.name]


def row(name: str, calibrator: str) -> list[str]:
    model = CASES[name]
    config = transformers.AutoConfig.for_model(**model.config | {"num_hidden_layers": model.layers})
    config.max_position_embeddings = SEQ_LEN
    given = [f"recipe={model.recipe}", f"recipe.calibrator={calibrator}", "recipe.serve=[]", "eval.fixtures=false"]
    given += [f"calib.samples={SAMPLES}", f"calib.seq_len={SEQ_LEN}", "compute_dtype=bfloat16", "device=cpu"]
    with tempfile.TemporaryDirectory() as scratch:
        job = prepare(run_settings([*given, f"model={save_headers(Path(scratch), meta_shapes(config), config)}"]))
        needs, stages = (
            estimate(job.plan, job.settings, LIMIT, model.gpus),
            count_operations(job.plan, job.settings, LIMIT, model.gpus),
        )
    hours = [sum(n / assumed(kind) for kind, n in work.items()) / model.gpus / 3600 for work in stages.values()]
    sizes = (needs.memory, needs.disk, job.plan.output_bytes)
    return [
        f"{name}, `{model.recipe}`, `{calibrator}`",
        str(model.gpus),
        *(f"{value:.2f}" for value in (*hours, sum(hours))),
        *(f"{size / 1e9:,.0f}" for size in sizes),
    ]


def main() -> None:
    parser(__doc__).parse_args()
    hours = ("Calibrating, h", "Checking and writing", "Scoring", "All")
    rows = (row(name, calibrator) for name in CASES for calibrator in CALIBRATORS)
    print_table(("Case", "GPUs", *hours, "GB a rank", "Disk", "Checkpoint"), rows)


if __name__ == "__main__":
    main()
