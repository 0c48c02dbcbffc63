"""Our GGUF files beside llama-quantize's, by the KL that llama-perplexity measures from the 16-bit model.

    python -m benchmarks.gguf MODEL [--only MIX[:ROW,...] ...] [--folder DIR] [--converter convert_hf_to_gguf.py]
                                    [--readmes]

Both sides calibrate on the same text, and are scored on unseen text of the three domains of `accuracy`. LLAMA_CPP names
the folder of llama.cpp's programs. With --folder, results that are there already are reused, and `picture` plots them.
A ROW is `plain` or `imatrix` for llama-quantize, or else our calibrator, which `+tune` may follow. With --readmes both
sides calibrate on the built-in text, and are scored on the READMEs of installed packages.
"""

import json
import math
import re
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import metadata
from itertools import pairwise
from pathlib import Path

import torch

from benchmarks.accuracy import SCORED, SEQ_LEN, Bench
from benchmarks.common import print_table, python
from benchmarks.schemes import open_bench, options_of
from quantize import data
from quantize.config.compose import run_settings
from quantize.config.locations import CONF
from quantize.jsonfile import Json, read_json, write_json
from quantize.runs.preparing.preparation import prepare
from quantize.runs.workspace.shared_results import Shared
from tests.engines.llama.programs import call, first_file

LENGTH, CHUNKS = 256, 30  # over all tasks. The second half of each chunk is scored
READMES = ("accelerate", "datasets", "filelock", "gguf", "huggingface_hub", "peft", "rich", "safetensors", "tqdm")
RESULTS = "gguf.json"
ROWS = ("plain", "imatrix", "mse", "gptq")  # llama-quantize without and with data, then our two calibrators
CASES = {"smollm2": ("iq4_nl", "q4_0"), "granite": ("q4_k_m", "q3_k_m:imatrix,gptq", "auto@q4_k_m:gptq")}


def processor_seconds(work: Callable[[], object]) -> float:
    def spent() -> float:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.process_time() + children.ru_utime + children.ru_stime

    before = spent()
    work()
    return spent() - before


def bits_of(bench: Bench, mix: str) -> float:
    """Return the bits of each weight that a mix quantizes, rounded down."""
    rules = prepare(run_settings(bench.arguments(f"recipe=gguf_{mix}"))).plan.rules
    return math.floor(8e4 * sum(rule.nbytes for rule in rules) / sum(rule.weights for rule in rules)) / 1e4


def with_readmes(bench: Bench) -> Bench:
    """Return a bench in a folder of its own, whose mixes are the built-in text and the READMEs."""
    (texts := (folder := bench.folder / "readmes") / "test").mkdir(parents=True, exist_ok=True)
    for package in READMES:
        (texts / f"{package}.txt").write_text(metadata(package).json["description"])
    (folder / "test.yaml").write_text(json.dumps({"tasks": {"READMEs": {"path": str(texts)}}}))
    shutil.copy(CONF / "data/builtin.yaml", folder / "valid.yaml")
    return replace(bench, folder=folder)


def _by_text(output: str) -> list[float]:
    """Return each text's KL, from the running means that llama-perplexity prints."""
    rows = [line.split() for line in output.splitlines() if re.match(r" *\d+ +[\d.]+ ± ", line)]
    totals = [0.0, *(int(row[0]) * float(row[7]) for row in rows)]
    return [after - before for before, after in pairwise(totals)]


class Engine:
    def __init__(self, bench: Bench, tasks: Sequence[str] = tuple(SCORED)) -> None:
        self.tasks, self.chunks = tasks, CHUNKS // len(tasks)
        self.bench, self.folder, self.once = bench, bench.folder, Shared(bench.folder).once
        self.threads = ("--threads", torch.get_num_threads())
        self.exact = first_file(bench.run("recipe=gguf_f16").checkpoint)

    def _text(self, name: str, ids: torch.Tensor) -> Path:
        (file := self.folder / f"{name}.txt").write_text(self.bench.encoder.tokenizer.decode(ids.flatten()))
        return file

    def _reference(self, task: str) -> Path:
        def measure() -> Json:
            text = data.scoring(str(self.folder / "test.yaml"), self.bench.encoder, samples=57, seq_len=SEQ_LEN)
            ids = torch.cat([batch.inputs["input_ids"].flatten() for batch in text.batches if batch.task == task])
            words = self.bench.encoder.tokenizer.decode(ids, skip_special_tokens=True)
            (file := self.folder / f"{task}.txt").write_text(words)
            self._perplexity(self.exact, base, "-f", file, "--chunks", self.chunks, "--no-escape")
            return {}

        base = self.folder / f"{task}.logits"
        self.once("reference", task, measure)
        return base

    def _perplexity(self, model: Path, base: Path, *options: object) -> str:
        fixed = ("-c", LENGTH, "--kl-divergence-base", base, "--no-warmup")
        return call("perplexity", "-m", model, *fixed, *self.threads, *options)

    def score(self, model: Path) -> Json:
        outputs = {task: self._perplexity(model, self._reference(task), "--kl-divergence") for task in self.tasks}
        means = {task: re.search(r"Mean\s+KLD:\s+(\S+)\s+±\s+(\S+)", text).groups() for task, text in outputs.items()}
        kl, stderr = ({task: float(pair[side]) for task, pair in means.items()} for side in (0, 1))
        mean = {"kl": sum(kl.values()) / len(kl), "stderr": sum(error**2 for error in stderr.values()) ** 0.5 / len(kl)}
        texts = {task: _by_text(output) for task, output in outputs.items()}
        return mean | {"tasks": kl, "texts": texts, "bytes": model.stat().st_size}

    def theirs(self, mix: str, has_data: bool) -> Json:
        matrix, out = self.folder / "imatrix.gguf", self.folder / "theirs.gguf"

        def observe() -> Json:
            text = self._text("calibration", self.bench.calibration_ids())
            options = ("-f", text, "-o", matrix, "-c", SEQ_LEN, "--no-ppl", "--parse-special", "--no-escape")
            return {"seconds": processor_seconds(partial(call, "imatrix", "-m", self.exact, *options, *self.threads))}

        seconds = self.once("imatrix", [], observe)["seconds"] if has_data else 0
        given = ("--imatrix", matrix) if has_data else ()
        seconds += processor_seconds(partial(call, "quantize", *given, self.exact, out, mix, self.threads[1]))
        return self.score(out) | {"seconds": seconds}

    def ours(self, mix: str, calibrator: str) -> Json:
        """Make and score our file. `auto@MIX` is `gguf_auto`, at the size of that mix."""
        name, _, rival = mix.partition("@")
        keys = [f"recipe=gguf_{name}", f"recipe.calibrator={calibrator.removesuffix('+tune')}"]
        keys += [f"recipe.tune={calibrator.endswith('+tune')}"]
        if rival:
            keys += [f"recipe.bits={bits_of(self.bench, rival)}"]
        seconds = processor_seconds(partial(python, "-m", "quantize", "--multirun", *self.bench.arguments(*keys)))
        return self.score(first_file(self.bench.run(*keys).checkpoint)) | {"seconds": seconds}  # that run, finished

    def row(self, mix: str, name: str) -> Json:
        if name in ROWS[:2]:
            measure = partial(self.theirs, mix, name == "imatrix")
        else:
            measure = partial(self.ours, mix, name.removeprefix("our_"))
        return self.once("gguf", [mix, name], measure)


def main() -> int:
    arguments = options_of(__doc__)
    arguments.add_argument("--converter", type=Path, help="llama.cpp's script, to time")
    arguments.add_argument("--readmes", action="store_true")
    options = arguments.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = open_bench(options, scratch)
        engine = Engine(with_readmes(bench), ["READMEs"]) if options.readmes else Engine(bench)
        results = read_json(saved) if (saved := engine.folder / RESULTS).exists() else {}
        for mix, _, names in (case.partition(":") for case in options.only or CASES[options.model]):
            rows = {name: engine.row(mix, name) for name in (names.split(",") if names else ROWS)}
            write_json(saved, results := results | {mix: results.get(mix, {}) | rows})
        if options.converter:
            command = [sys.executable, options.converter, engine.bench.source.files.folder(), "--outtype", "f16"]
            convert = partial(
                subprocess.run, [*command, "--outfile", f"{scratch}/f16.gguf"], check=True, capture_output=True
            )
            print(f"llama.cpp's converter takes {processor_seconds(convert):.0f} s more.")
    header = ("Mix", "Made by", "MB", *engine.tasks, "Mean KL", "Of imatrix's", "Worst text", "Seconds")
    print_table(header, table_rows(results))
    return 0


def table_rows(results: Json) -> Iterator[list[str]]:
    for mix, rows in results.items():
        peer = results.get(mix.rpartition("@")[2], {}).get("imatrix")
        for name, row in rows.items():
            domains = [f"{kl:.4f}" for kl in row["tasks"].values()]
            mean = f"{row['kl']:.4f} ± {row['stderr']:.4f}"
            ratio = f"{row['kl'] / peer['kl']:.2f}" if peer else ""
            worst = f"{max(map(max, row['texts'].values())):.2f}"
            yield [mix, name, f"{row['bytes'] / 1e6:.1f}", *domains, mean, ratio, worst, f"{row['seconds']:.0f}"]


if __name__ == "__main__":
    sys.exit(main())
