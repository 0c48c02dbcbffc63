"""Recipe mlx_nvfp4 against `mlx_lm.convert` with the same assignment: KL from the source, and time.

    python -m benchmarks.mlx_convert [--model smollm2|granite|ID] [--data FOLDER] [--samples N] [--also CHAIN]

Each side is timed once from the source's folder to written files, with imports done and kernels compiled. Our checks
of the source and of the result are not timed. Both are scored in torch, through our reader.
Exits 1 if the ratio of the KLs is over MAX_KL_RATIO, or the speed-up under MIN_SPEED_UP.
"""

import argparse
import contextlib
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import mlx_lm
import torch

import calibrators
import quantize
from benchmarks.common import MODELS, timed
from benchmarks.texts import WIKITEXT_TEST, add_data_option, text_file
from quantize import data
from quantize.config.settings import ExportSettings
from quantize.engine.calibration import quantize_weights
from quantize.evaluation.scores import measure, summarise
from quantize.formats.mlx import MlxExport
from quantize.formats.registry import open_checkpoint
from quantize.formats.sources import open_source
from quantize.formats.staging import StagingWriter
from quantize.source.weights import Weights

MAX_KL_RATIO, MIN_SPEED_UP = 0.85, 3.0
SEQ_LEN = 256
CPU = torch.device("cpu")


def write_ours(source: Path, folder: Path) -> None:
    plan, export = quantize.plan("mlx_nvfp4", source), MlxExport(ExportSettings())
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        staging = StagingWriter(export, Path(scratch))
        quantize_weights(plan, staging)
        export.write(plan, staging.tensors(plan), folder, 5 * 10**9)


def write_theirs(source: Path, folder: Path, like: Weights) -> None:
    section = like.config["quantization"]
    with contextlib.redirect_stdout(sys.stderr):
        mlx_lm.convert(
            str(source),
            str(folder),
            quantize=True,
            q_mode="nvfp4",
            quant_predicate=lambda path, module: section.get(path, f"{path}.scales" in like.stored),
        )


def warm_up(source: Path) -> None:
    quantize.plan("mlx_nvfp4", source)
    for scheme in ("nvfp4", "int"):
        calibrators.encode(torch.ones(1024, 1024), scheme=scheme, calibrator="mse", variant="mlx").dequantize()


def compare(
    model: str, text: Path, samples: int, folder: Path, also: list[str]
) -> Iterator[tuple[str, float, float, float, float]]:
    """Yield a label, the KL, its standard error, and wall and CPU seconds: for mlx-lm, us, and each of `also`."""
    source = open_source(model)
    for shard in source.shards:
        source.files.path(shard).read_bytes()  # both sides find it in the page cache
    local = source.files.folder()
    warm_up(local)
    our_times = timed(lambda: write_ours(local, folder / "ours"))
    ours = open_checkpoint(folder / "ours").weights
    their_times = timed(lambda: write_theirs(local, folder / "theirs", ours))
    theirs = open_checkpoint(folder / "theirs").weights
    if {n: m.scheme for n, m in ours.packed.items()} != {n: m.scheme for n, m in theirs.packed.items()}:
        sys.exit("The two checkpoints have different assignments.")
    scoring = data.scoring(str(text), data.Encoder(local), samples=samples, seq_len=SEQ_LEN)
    results = [("mlx_lm.convert", theirs, their_times), ("mlx_nvfp4", ours, our_times)]
    for chain in also:
        overrides = ["eval=none", f"recipe.calibrator={chain}"]
        times = timed(partial(quantize.run, "mlx_nvfp4", local, out=folder / chain, overrides=overrides))
        results.append((f"mlx_nvfp4 with {chain}", open_checkpoint(folder / chain).weights, times))
    for label, weights, times in results:
        scores = summarise(measure(source, weights, scoring, CPU, memo=folder / "reference"))
        yield label, scores["kl"], scores["kl_stderr"], *times


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", action="append", help="may be repeated; by default each model of common.py")
    add_data_option(parser)
    parser.add_argument("--samples", type=int, default=8, help=f"of {SEQ_LEN} tokens each")
    parser.add_argument("--also", nargs="*", default=[], help="other calibrators, run whole on the built-in mix")
    parser.add_argument("--keep", type=Path, help="leave the checkpoints in this new folder")
    options = parser.parse_args()
    if options.samples < 2:
        parser.error("--samples must be at least 2")
    if options.keep and options.keep.exists():
        parser.error(f"{options.keep} exists already")

    print("| Model | Tool | KL | Wall s | CPU s |\n|---|---|---|---|---|")
    text, failed = text_file(options.data, WIKITEXT_TEST), False
    for name in options.model or MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            folder = (options.keep or Path(scratch)) / Path(name).name
            folder.mkdir(parents=True)
            theirs, ours, *others = compare(MODELS.get(name, name), text, options.samples, folder, options.also)
        for label, kl, stderr, wall, cpu in (theirs, ours, *others):
            print(f"| {name} | {label} | {kl:.4f} ± {stderr:.4f} | {wall:.1f} | {cpu:.1f} |")
        share, speed = ours[1] / theirs[1], theirs[3] / ours[3]
        print(f"| {name} | ratio | {share:.2f} | {speed:.1f}× | {theirs[4] / ours[4]:.1f}× |", flush=True)
        failed |= share > MAX_KL_RATIO or speed < MIN_SPEED_UP
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
