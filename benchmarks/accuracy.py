"""KL of each calibrator in three domains that it did not see, with the same mixed calibration tokens.

    python -m benchmarks.accuracy [--model smollm2|granite] [--activations] [--builtin] [--calibrator CHAIN ...]

SmolLM2 has all linear layers in NVFP4, and Granite its experts. Calibration is WikiText-2 validation, GSM8K rows 1-800
and modules of Python's standard library; scoring is WikiText-2 test, the later GSM8K rows and other modules.
"""

import json
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path

import torch

import quantize
from benchmarks.common import MODELS, NO_EXTRAS, add_data_option, parser, print_table
from quantize import data
from quantize.check.scores import score
from quantize.export.registry import open_checkpoint
from quantize.source.weights import open_source

SEEN_MODULES = ("argparse", "calendar", "configparser", "csv", "difflib", "fractions", "gzip", "pathlib", "tarfile")
UNSEEN_MODULES = ("heapq", "ipaddress", "mailbox", "pprint", "shlex", "statistics")
SEQ_LEN = 256


def write_mixes(texts: Path, folder: Path) -> tuple[Path, Path]:
    """The data configs for calibration and for scoring."""
    problems = (texts / "gsm8k.train1000.jsonl").read_text().splitlines(keepends=True)
    mixes = []
    for split, rows, modules in (("valid", problems[:800], SEEN_MODULES), ("test", problems[800:], UNSEEN_MODULES)):
        (folder / split).mkdir()
        (folder / f"{split}.jsonl").write_text("".join(rows))
        for module in modules:
            shutil.copy(Path(sysconfig.get_path("stdlib")) / f"{module}.py", folder / split / f"{module}.txt")
        paths = {
            "WikiText": texts / f"wikitext2.{split}.txt",
            "GSM8K": folder / f"{split}.jsonl",
            "code": folder / split,
        }
        mixes.append(folder / f"{split}.yaml")
        mixes[-1].write_text(json.dumps({"tasks": {name: {"path": str(path)} for name, path in paths.items()}}))
    return mixes[0], mixes[1]


def main() -> int:
    arguments = parser(__doc__)
    arguments.add_argument("--model", choices=MODELS, default="smollm2")
    arguments.add_argument("--activations", action="store_true", help="W4A4, in place of weights only")
    arguments.add_argument("--builtin", action="store_true", help="calibrate on the built-in mix")
    arguments.add_argument("--calibrator", nargs="+", default=["max", "mse", "hessian", "gptq"])
    arguments.add_argument("--samples", type=int, default=16, help="of 256 tokens, to score on in each domain")
    add_data_option(arguments)
    options = arguments.parse_args()
    source = open_source(MODELS[options.model])
    settings = ["eval=none", "calib.samples=64", f"calib.seq_len={SEQ_LEN}", "overwrite=true", *NO_EXTRAS]
    settings += ["recipe.rules.linear.roles=[routed_expert]"] * (options.model == "granite")
    recipe = "nvfp4" if options.activations else "nvfp4_w4a16"
    with tempfile.TemporaryDirectory() as scratch:
        seen, unseen = write_mixes(options.data, Path(scratch))
        encoder = data.Encoder(source.files.folder())
        text = data.scoring(str(unseen), encoder, samples=3 * options.samples, seq_len=SEQ_LEN)

        def rows():
            for chain in options.calibrator:
                mix, out, overrides = (
                    None if options.builtin else seen,
                    Path(scratch) / "out",
                    [*settings, f"recipe.calibrator={chain}"],
                )
                done = quantize.run(recipe, MODELS[options.model], data=mix, out=out, overrides=overrides)
                scores = score(source, open_checkpoint(out).weights, text, torch.device("cpu"))
                fallbacks = sum("fallback" in module for module in done.manifest["modules"].values())
                domains = (f"{task['kl']:.4f}" for task in scores["tasks"].values())
                yield (
                    chain,
                    *domains,
                    f"{scores['kl']:.4f} ± {scores['kl_stderr']:.4f}",
                    fallbacks,
                    f"{done.metrics['seconds']['quantize']:.0f}",
                )

        print_table(("Calibrator", *text.record["tasks"], "Mean KL", "Fallbacks", "Seconds"), rows())
    return 0


if __name__ == "__main__":
    sys.exit(main())
