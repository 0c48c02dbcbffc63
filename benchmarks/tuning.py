"""Measure what `recipe.tune` gains, and what it costs. One fit serves any number of trials.

    python -m benchmarks.tuning nvfp4 int4 --text mix --tokens 250000
    python -m benchmarks.tuning outputs/MY_RUN --tokens 65536 --rate 0.5 1 2

Each argument is the folder of a run that was not tuned, or a recipe, which is then fitted to --text under --out.
The fits, and the source's distributions and scores, stay there for the next call. A trial tunes as a run does.
It is scored on the built-in scoring text and on WikiText-2's test split, and neither is ever tuned on.
"""

import logging
import shutil
import time
from functools import partial
from itertools import product
from pathlib import Path

import torch
import yaml

import quantize
from benchmarks.common import MODELS, NO_EXTRAS, parser, print_table
from benchmarks.texts import ROOT, WIKITEXT_TEST, WIKITEXT_VALID, add_data_option, text_file
from calibrators.products import fastest_dtype, products_of
from quantize import data, heap
from quantize.config.data import CalibSettings, DataSettings
from quantize.data.sampling.holding_out import hold_out
from quantize.engine.compute import Compute
from quantize.engine.store.activations import ActivationStore
from quantize.engine.tuning.amounts import held_out_samples
from quantize.engine.tuning.training import Tuning
from quantize.evaluation import scores
from quantize.formats.registry import open_checkpoint
from quantize.formats.sources import open_source
from quantize.jsonfile import digest
from quantize.progress import log
from quantize.records.files import CHECKPOINT, read_records
from quantize.runs.workspace.batches import load_tokens
from quantize.runs.workspace.machine import pick_device

SEQ_LEN = 256
HEADER = ("fit", "tokens", "rate", "held-out KL", "KL, built-in text", "KL, WikiText-2", "CPU s: source + steps")


def text_settings(options) -> dict:
    """Return the built-in text, or for `mix` one part of it to four of WikiText-2's validation split."""
    tasks = DataSettings().model_dump(exclude_defaults=False)["tasks"]
    tasks = {name: {"builtin": task["builtin"], "weight": task["weight"]} for name, task in tasks.items()}
    if options.text == "mix":
        weight = 4 * sum(task["weight"] for task in tasks.values())
        tasks["wikitext"] = {
            "path": str(text_file(options.data, WIKITEXT_VALID)),
            "running_text": True,
            "weight": weight,
        }
    return {"tasks": tasks}


def fitted(name: str, options) -> Path:
    if Path(name, CHECKPOINT).is_dir():
        return Path(name)
    out, text = options.out / f"{options.model}-{Path(name).stem}-{options.text}", options.out / f"{options.text}.yaml"
    if not (out / CHECKPOINT).is_dir():
        text.write_text(yaml.safe_dump(text_settings(options)))
        overrides = [f"data={text}", "eval=none", "recipe.tune=false"]
        extras = NO_EXTRAS if quantize.plan(name, MODELS[options.model]).export == "modelopt" else ()
        quantize.run(name, MODELS[options.model], out=out, overrides=[*overrides, *extras])
    return out


def trials(name: str, options):
    run, device = fitted(name, options), pick_device("auto")
    origin = read_records(run).manifest.source
    source, quantized = open_source(origin.model, origin.revision), open_checkpoint(run / CHECKPOINT).weights
    encoder, kept = data.Encoder(source.files.folder()), options.out / digest([origin.files, device.type])[:8]
    texts = {
        "builtin": data.scoring(None, encoder, samples=options.scored, seq_len=SEQ_LEN),
        "wikitext": data.scoring(
            str(text_file(options.data, WIKITEXT_TEST)), encoder, samples=options.scored, seq_len=SEQ_LEN
        ),
    }
    store = partial(ActivationStore, options.memory_limit, options.out)

    def kls(weights) -> list[float]:
        memos = {key: kept / f"{key}-{options.scored}" for key in texts}
        tables = (scores.measure(source, weights, texts[key], device, memo=memos[key]) for key in texts)
        return [scores.summarise(table)["kl"] for table in tables]

    kept.mkdir(exist_ok=True)
    before = kls(quantized)
    yield name, 0, "", "", *(f"{kl:.4f}" for kl in before), ""
    for tokens, rate in product(options.tokens, options.rate):
        held_out = held_out_samples(tokens, SEQ_LEN)
        size = CalibSettings(samples=-(-tokens // SEQ_LEN) + held_out, seq_len=SEQ_LEN)
        samples = data.calibration(DataSettings(**text_settings(options)), size, encoder, seed=0)
        text, compute = hold_out(samples, held_out, load_tokens(run), 0), Compute(device, fastest_dtype(device))
        tuning = Tuning(source, text, tokens, kept / "distributions", compute, rate, store=store)
        shutil.rmtree(options.out / "trial", ignore_errors=True)
        started = time.process_time()
        tuning.teacher()
        taught = time.process_time()
        weights, record, _ = tuning.run(quantized, options.out / "trial")
        seconds = f"{taught - started:.0f} + {time.process_time() - taught:.0f}"
        after = (f"{kl:.4f} ({kl / start:.2f})" for kl, start in zip(kls(weights), before, strict=True))
        checks = " ".join(f"{check['kl'] or torch.nan:.4f}" for check in record.checks)
        yield name, f"{record.tokens:,}", rate, checks, *after, seconds


@products_of()
def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("fits", nargs="+", help="recipes, or folders of runs")
    arguments.add_argument("--model", choices=MODELS, default="smollm2", help="that recipes are fitted to")
    arguments.add_argument("--text", choices=("builtin", "mix"), default="builtin", help="to tune on")
    arguments.add_argument("--tokens", type=int, nargs="+", default=[2**16])
    arguments.add_argument("--rate", type=float, nargs="+", default=[1.0])
    arguments.add_argument("--scored", type=int, default=16, help=f"samples of {SEQ_LEN} tokens, of each scoring text")
    arguments.add_argument("--memory-limit", type=float, default=2.5e9, help="in bytes")
    arguments.add_argument("--out", type=Path, default=ROOT / "outputs/bench-tuning")
    add_data_option(arguments)
    options = arguments.parse_args()
    log.addHandler(logging.StreamHandler())
    options.out.mkdir(parents=True, exist_ok=True)
    print_table(HEADER, (row for name in options.fits for row in trials(name, options)))


if __name__ == "__main__":
    heap.use_huge_pages()  # these two are what the command line does
    heap.reuse_freed_memory()
    main()
