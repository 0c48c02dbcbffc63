"""A sweep beside the same runs as separate commands, and beside llama.cpp. Whole processes, with their scores.

    python -m benchmarks.sweep MODEL [--only CASE[:STEP,...] ...] [--folder DIR] [--layers N] [--set KEY=VALUE ...]

The cases are `gguf`, six fitted sizes, and `servers`: nvfp4, int4, w4a8 and fp8_dynamic. Their steps are `sweep`, each
recipe's name and, for `gguf`, `llama.cpp`, whose programs lie in the folder LLAMA_CPP. With --folder, steps that have
ended are not done again. Exits 1 if a sweep takes over 0.6 of the runs' processor time, or raises a KL by over 5%.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from huggingface_hub import snapshot_download

from benchmarks.common import MODELS, metrics, parser, print_table, python
from benchmarks.gguf import processor_seconds
from benchmarks.limit import source
from quantize import data
from quantize.config.settings import EvalSettings
from quantize.jsonfile import Json
from quantize.runs.workspace.batches import load_tokens
from quantize.runs.workspace.shared_results import Shared
from tests.engines.llama.programs import call, first_file

MIXES = ("iq3_m", "q3_k_m", "iq4_xs", "q4_k_m", "q5_k_m", "q6_k")
SERVERS = ("nvfp4", "int4", "w4a8", "fp8_dynamic")
# SmolLM2's widths do not suit w4a8, which then leaves most matrices as they are.
SERVERS_KEYS = ("recipe.misfit=copy", "recipe.serve=[]")
SWEEP, PEER = "sweep", "llama.cpp"
MAX_TIME_RATIO, MAX_KL_RATIO = 0.6, 1.05


class Case:
    def __init__(self, model: Path, recipes: Sequence[str], keys: Sequence[str], folder: Path) -> None:
        self.model, self.recipes, self.keys = model, recipes, ("data=builtin", *keys)
        self.folder, self._results = folder, Shared(folder)

    def result(self, step: str) -> Json | None:
        return self._results.get("step", self._basis(step))

    def do(self, step: str, converter: Path | None) -> None:
        measure = partial(self._peer, converter) if step == PEER else partial(self._ours, step)
        self._results.once("step", self._basis(step), measure)

    def _basis(self, step: str) -> object:
        return [str(self.model), self.keys, step, self.recipes if step in (SWEEP, PEER) else ()]

    def _ours(self, step: str) -> Json:
        out, done = self.folder / step, []
        shutil.rmtree(out, ignore_errors=True)  # a run that resumed would look faster than it is
        words = ("-m", f"recipe={','.join(self.recipes)}") if step == SWEEP else (f"recipe={step}",)
        command = ("-m", "benchmarks.counted", self.model, *words, f"model={self.model}", f"out={out}", *self.keys)
        seconds = processor_seconds(lambda: done.append(python(*command)))
        runs = [path.parent for path in out.glob("*/run.json" if step == SWEEP else "run.json")]
        names = [json.loads((run / "checkpoint/manifest.json").read_text())["recipe_name"] for run in runs]
        scores = {name: metrics(run)["eval"]["scores"] for name, run in zip(names, runs, strict=True)}
        for shard in [*out.rglob("checkpoint/*.gguf"), *out.rglob("checkpoint/*.safetensors")]:
            shard.unlink()
        reads = float(done[0].stdout.split()[-1])
        return {"seconds": seconds, "peak_gib": done[0].peak_gib, "reads": reads, "scores": scores}

    def _peer(self, converter: Path | None) -> Json:
        """Time llama.cpp on the tokens that the sweep calibrated on, and on as many as it scored."""
        encoder, scored = data.Encoder(self.model), EvalSettings()
        calibration = next(filter(None, map(load_tokens, (self.folder / SWEEP).glob("*/"))), None)
        if calibration is None:
            sys.exit(f"The step {PEER} needs the tokens of the step {SWEEP}. Do that first.")
        scoring = data.scoring(None, encoder, samples=scored.samples, seq_len=scored.seq_len)
        with tempfile.TemporaryDirectory(dir=self.folder) as name:
            scratch, threads, seconds = Path(name), torch.get_num_threads(), {}
            for file, samples in (("calibration", calibration), ("scoring", scoring)):
                ids = torch.cat([batch.inputs["input_ids"].flatten() for batch in samples.batches])
                (scratch / file).write_text(encoder.tokenizer.decode(ids), "utf-8")

            def timed(step: str, program: str, *arguments: object) -> None:
                seconds[step] = seconds.get(step, 0) + processor_seconds(partial(call, program, *arguments))

            exact, matrix, made = scratch / "f16.gguf", scratch / "imatrix.gguf", scratch / "made.gguf"
            if converter:
                command = [sys.executable, converter, self.model, "--outtype", "f16", "--outfile", exact]
                seconds["converter"] = processor_seconds(partial(subprocess.run, command, check=True))
            else:
                python("-m", "quantize", "recipe=gguf_f16", f"model={self.model}", "eval=none", f"out={scratch}/f16")
                exact = first_file(scratch / "f16/checkpoint")
            length, common = calibration.batches[0].inputs["input_ids"].shape[1], ("--threads", threads, "--no-escape")
            text = ("-f", scratch / "calibration", "-c", length, "--parse-special")
            timed("imatrix", "imatrix", "-m", exact, *text, "-o", matrix, "--no-ppl", *common)
            base = ("-c", scored.seq_len, "--kl-divergence-base", scratch / "logits", "--no-warmup", *common)
            timed("scores", "perplexity", "-m", exact, "-f", scratch / "scoring", *base)
            for recipe in self.recipes:
                timed("quantize", "quantize", "--imatrix", matrix, exact, made, recipe.removeprefix("gguf_"), threads)
                timed("scores", "perplexity", "-m", made, "--kl-divergence", *base)
        return seconds

    def report(self) -> bool:
        """Print what has been measured, and return whether a figure misses its limit."""
        together, alone = self.result(SWEEP), {recipe: self.result(recipe) for recipe in self.recipes}
        rows, has_missed = [], False
        for recipe, own in alone.items():
            scores = [result["scores"][recipe] if result else None for result in (own, together)]
            kls = [f"{one['kl']:.4f} ± {one['kl_stderr']:.4f}" if one else "" for one in scores]
            ratio = scores[1]["kl"] / scores[0]["kl"] if all(scores) else None
            has_missed |= bool(ratio and ratio > MAX_KL_RATIO)
            rows.append((recipe, *_costs(own), *kls, f"{ratio:.3f}" if ratio else ""))
        rows.append(("The sweep", *_costs(together), "", "", ""))
        print_table(("", "Processor seconds", "Peak GiB", "Source reads", "KL alone", "In the sweep", "Ratio"), rows)
        if together and all(alone.values()):
            apart = sum(result["seconds"] for result in alone.values())
            print(f"\nThe sweep takes {together['seconds'] / apart:.2f} of the runs' {apart:.0f} seconds.")
            has_missed |= together["seconds"] > MAX_TIME_RATIO * apart
        if peer := self.result(PEER):
            steps = ", ".join(f"{step} {seconds:.0f}" for step, seconds in peer.items())
            print(f"llama.cpp takes {sum(peer.values()):.0f} seconds: {steps}.")
        return has_missed


def _costs(result: Json | None) -> list[str]:
    return [f"{result['seconds']:.0f}", f"{result['peak_gib']:.1f}", f"{result['reads']:.2f}"] if result else [""] * 3


def local_model(name: str, layers: int, folder: Path) -> Path:
    """Return the folder of a model, or of a copy of its first layers."""
    found = source(name, str(layers), str(folder))
    return Path(snapshot_download(found, allow_patterns=["config.json"]) if found == MODELS[name] else found)


def main() -> int:
    arguments = parser(__doc__)
    arguments.add_argument("model", choices=MODELS)
    arguments.add_argument("--only", nargs="+", default=["gguf", "servers"])
    arguments.add_argument("--folder", type=Path)
    arguments.add_argument("--layers", type=int, default=0, help="keep only so many of the model's layers")
    arguments.add_argument("--mixes", nargs="+", default=MIXES)
    arguments.add_argument("--set", nargs="+", default=[], help="settings for the sweep and for every run")
    arguments.add_argument("--converter", type=Path, help="llama.cpp's script, to time")
    options, has_missed = arguments.parse_args(), False
    cases = {"gguf": ([f"gguf_{mix}" for mix in options.mixes], (), [PEER]), "servers": (SERVERS, SERVERS_KEYS, [])}
    with tempfile.TemporaryDirectory() as scratch:
        (folder := (options.folder or Path(scratch)).absolute()).mkdir(parents=True, exist_ok=True)
        model = local_model(options.model, options.layers, folder)
        for name, _, asked in (word.partition(":") for word in options.only):
            recipes, keys, peers = cases.get(name) or arguments.error(f"the cases are {', '.join(cases)}")
            steps = [SWEEP, *recipes, *peers]
            if not set(chosen := asked.split(",") if asked else steps) <= set(steps):
                arguments.error(f"the steps of {name} are {', '.join(steps)}")
            case = Case(model, recipes, [*keys, *options.set], folder / f"{options.model}-{options.layers}-{name}")
            for step in chosen:
                case.do(step, options.converter)
            has_missed |= case.report()
    return int(has_missed)


if __name__ == "__main__":
    sys.exit(main())
