"""KL of each calibrator and peer in three domains that it did not see, after the same 16,384 calibration tokens.

    python -m benchmarks.accuracy TABLE [--only ROW ...] [--folder DIR]

Calibration is WikiText-2 validation, GSM8K rows 1-800 and modules of Python's standard library. Scoring is WikiText-2
test, the later GSM8K rows and other modules. With --folder, rows that are done there are not measured again.
"""

import json
import shutil
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from benchmarks.common import MODELS, NO_EXTRAS, parser, print_table, timed
from benchmarks.peers import METHODS
from benchmarks.texts import GSM8K, add_data_option, text_file
from quantize import data
from quantize.config.compose import run_settings
from quantize.evaluation.scores import Tables, measure, summarise
from quantize.formats.registry import open_checkpoint
from quantize.formats.sources import open_source
from quantize.jsonfile import Json
from quantize.runs.running import Run, execute
from quantize.runs.workspace.shared_results import Shared
from quantize.source.weights import Weights

SEEN_MODULES = ("argparse", "calendar", "configparser", "csv", "difflib", "fractions", "gzip", "pathlib", "tarfile")
UNSEEN_MODULES = ("heapq", "ipaddress", "mailbox", "pprint", "shlex", "statistics")
SAMPLES, SEQ_LEN = 64, 256
# These numbers of samples leave at least 4,096 scored tokens in each domain. A template's own tokens are not scored.
SCORED = {"WikiText": 17, "GSM8K": 23, "code": 17}


def write_mixes(texts: Path, folder: Path) -> None:
    """Write two data mixes into `folder`: valid.yaml to calibrate on, and test.yaml to score on."""
    problems = text_file(texts, GSM8K).read_text().splitlines(keepends=True)
    for split, rows, modules in (("valid", problems[:800], SEEN_MODULES), ("test", problems[800:], UNSEEN_MODULES)):
        (folder / split).mkdir(parents=True)
        (folder / f"{split}.jsonl").write_text("".join(rows))
        for module in modules:
            shutil.copy(Path(sysconfig.get_path("stdlib")) / f"{module}.py", folder / split / f"{module}.txt")
        paths = text_file(texts, f"wikitext2.{split}.txt"), folder / f"{split}.jsonl", folder / split
        tasks = {
            name: {"path": str(path), "weight": count if split == "test" else 1}
            for (name, count), path in zip(SCORED.items(), paths, strict=True)
        }
        (folder / f"{split}.yaml").write_text(json.dumps({"tasks": tasks}))


@dataclass
class Bench:
    model: str
    folder: Path
    samples: int = SAMPLES
    scored: int = sum(SCORED.values())

    @cached_property
    def source(self) -> Weights:
        return open_source(self.model)

    @cached_property
    def encoder(self) -> data.Encoder:
        return data.Encoder(self.source.files.folder())

    def arguments(self, *overrides: str) -> list[str]:
        common = [
            f"model={self.model}",
            f"calib.samples={self.samples}",
            f"calib.seq_len={SEQ_LEN}",
            "eval=none",
        ]
        mix = [] if any(key.startswith("data=") for key in overrides) else [f"data={self.folder / 'valid.yaml'}"]
        arguments = [*common, *mix, *overrides, f"out={self.folder}"]
        return [*arguments, *NO_EXTRAS] if run_settings(arguments).export_name == "modelopt" else arguments

    def run(self, *overrides: str) -> Run:
        return execute(run_settings(self.arguments(*overrides)), in_sweep=True)

    def calibration_ids(self) -> torch.Tensor:
        settings = run_settings(self.arguments(*W4A4))
        samples = data.calibration(settings.data, settings.calib, self.encoder, seed=settings.seed)
        return torch.cat([batch.inputs["input_ids"] for batch in samples.batches])

    def score(self, weights: Weights) -> Json:
        return summarise(self.measure(weights))

    def measure(self, weights: Weights) -> Tables:
        text = data.scoring(str(self.folder / "test.yaml"), self.encoder, samples=self.scored, seq_len=SEQ_LEN)
        memo = Shared(self.folder).path("reference", [self.model, text.record["sha256"]])
        return measure(self.source, weights, text, torch.device("cpu"), memo=memo)


def ours(bench: Bench, *overrides: str) -> Json:
    started = time.process_time()
    done = bench.run(*overrides)
    seconds = time.process_time() - started
    weights, modules = open_checkpoint(done.checkpoint).weights, done.manifest["modules"]
    layers = [m for m in bench.source.matrices.values() if m.layer is not None and m.role != "router"]
    sizes = [(m.shape[0] * m.shape[1], weights.packed.get(m.name), m.shape) for m in layers]
    stored = sum(packed.scheme.weights.nbytes(shape) if packed else 2 * count for count, packed, shape in sizes)
    shards = [sha for file, sha in done.manifest["files"].items() if not file.endswith((".json", ".txt", ".md"))]
    schemes = sorted({module["scheme"] for module in modules.values()}), done.manifest["recipe"]["kv_cache"]
    return Shared(bench.folder).once("scores", [shards, schemes], partial(bench.score, weights)) | {
        "seconds": done.metrics["seconds"]["quantize"],
        "processor_seconds": seconds,
        "whole_bits": done.metrics["bits_per_weight"],
        "fallbacks": f"{sum('fallback' in module for module in modules.values())} of {len(modules)}",
        "bits": f"{8 * stored / sum(size[0] for size in sizes):.2f}",
    }


def with_input_scales(bench: Bench, weights_from: tuple[str, ...], factor: float) -> Json:
    """Score one run's weights with 4-bit activations, whose input scales are `factor` times those of `max`."""
    runs = bench.run(*weights_from), bench.run(*W4A4, "recipe.calibrator=max")
    weights, plain = (open_checkpoint(done.checkpoint).weights for done in runs)
    changed = {
        f"{name}.weight": replace(packed, load=weights.packed[name].load, input_scale=packed.input_scale * factor)
        for name, packed in plain.packed.items()
    }
    return bench.score(replace(weights, tensors={**weights.tensors, **changed}))


def peer(bench: Bench, name: str) -> Json:
    ids, folder = bench.calibration_ids(), bench.source.files.folder()
    load = partial(AutoModelForCausalLM.from_pretrained, bench.model, dtype=torch.float32)
    METHODS[name](load(num_hidden_layers=1), ids[:1], folder)  # so that no import is timed
    model = load()
    seconds, _ = timed(partial(METHODS[name], model, ids, folder))
    with tempfile.TemporaryDirectory() as saved:
        model.save_pretrained(saved)
        return bench.score(open_source(saved)) | {"seconds": seconds}


W4A16, W4A4, GPTQ = ("recipe=nvfp4_w4a16",), ("recipe=nvfp4",), "recipe.calibrator=gptq"
BFLOAT16 = "compute_dtype=bfloat16"
EXPERTS = (*W4A16, "recipe.rules.linear.roles=[routed_expert]")
AUTO = ("recipe=auto", "recipe.calibrator=mse")
FLOOR = (*AUTO, "recipe.bits=null", "+recipe.rules.raised.scheme=fp8")
PEERS = ("modelopt-local_hessian", "modelopt-gptq", "llmcompressor-gptq", "llmcompressor-awq")


def row(*overrides: str) -> Callable[[Bench], Json]:
    return lambda bench: ours(bench, *overrides)


def rows(recipe: tuple[str, ...], *calibrators: str) -> dict[str, Callable[[Bench], Json]]:
    return {name: row(*recipe, f"recipe.calibrator={name}") for name in calibrators}


# Each table's model and rows. Ratios are taken against the first row.
TABLES = {
    "weights": (
        "smollm2",
        rows(W4A16, "max", "mse", "awq", "gptq")
        | {f"gptq-{text}": row(*W4A16, GPTQ, f"data={text}") for text in ("builtin", "self")}
        | {"gptq-bfloat16": row(*W4A16, GPTQ, BFLOAT16)}
        | {name: partial(peer, name=name) for name in PEERS},
    ),
    "activations": (
        "smollm2",
        rows(W4A4, "max", "gptq")
        | {
            "max-bfloat16": row(*W4A4, "recipe.calibrator=max", BFLOAT16),
            "gptq-blind": partial(with_input_scales, weights_from=(*W4A16, GPTQ), factor=1),
            "gptq-clipped": partial(with_input_scales, weights_from=(*W4A4, GPTQ), factor=0.5),
            "gptq-headroom": partial(with_input_scales, weights_from=(*W4A4, GPTQ), factor=2),
        },
    ),
    "experts": (
        "granite",
        rows(EXPERTS, "max", "mse", "imatrix", "gptq") | {"gptq-builtin": row(*EXPERTS, GPTQ, "data=builtin")},
    ),
    "budget": (
        "smollm2",
        {
            "ends-fp8": row(*FLOOR, "+recipe.rules.raised.layers=[0,1,2,3,-4,-3,-2,-1]"),
            "down-fp8": row(*FLOOR, "+recipe.rules.raised.names=[down_proj]"),
            "auto": row(*AUTO, "recipe.bits=5.5"),
        },
    ),
}


def main() -> int:
    arguments = parser(__doc__)
    arguments.add_argument("table", choices=TABLES)
    arguments.add_argument("--only", nargs="+", metavar="ROW")
    arguments.add_argument("--folder", type=Path)
    add_data_option(arguments)
    options = arguments.parse_args()
    model, measures = TABLES[options.table]
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(MODELS[model], (options.folder or Path(scratch)).resolve())
        if not (bench.folder / "test.yaml").exists():
            write_mixes(options.data, bench.folder)
        kept = Shared(bench.folder)
        results = {
            name: kept.once("row", [options.table, name], partial(measures[name], bench))
            for name in options.only or measures
        }
    first = next(iter(results.values()))
    print_table(
        ("", *SCORED, "Mean KL", "Ratio", "Bits", "Fallbacks", "Seconds"),
        (
            (
                name,
                *(f"{result['tasks'][task]['kl']:.4f}" for task in SCORED),
                f"{mean_kl(result):.4f} ± {result['kl_stderr']:.4f}",
                f"{mean_kl(result) / mean_kl(first):.2f}",
                *(result.get(key, "") for key in ("bits", "fallbacks")),
                f"{result['seconds']:.0f}" if "seconds" in result else "",
            )
            for name, result in results.items()
        ),
    )
    print("Tokens scored:", ", ".join(f"{task} {first['tasks'][task]['tokens']:,}" for task in SCORED))
    return 0


def mean_kl(result: Json) -> float:
    return sum(result["tasks"][task]["kl"] for task in SCORED) / len(SCORED)


if __name__ == "__main__":
    sys.exit(main())
