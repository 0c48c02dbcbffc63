"""NVFP4 by `best`, beside `gptq` and the strongest chains of other tools: paired KL on the texts of `accuracy`.

    python -m benchmarks.rivals MODEL [--only TABLE[:ROW,...] ...] [--folder DIR]

A row is one of our calibrators, or TOOL-STEPS. Every checkpoint is read back from its files. The ratio is that of the
table's first row to this one, with the 95% interval of the paired difference. With --folder, results are reused.
"""

import contextlib
import sys
import tempfile
import time
from functools import partial
from importlib import import_module

from benchmarks.accuracy import SCORED, W4A4, W4A16, Bench, mean_kl
from benchmarks.common import print_table, timed
from benchmarks.schemes import open_bench, options_of
from quantize.evaluation.paired import difference
from quantize.evaluation.scores import kl_by_sample, summarise
from quantize.formats.registry import open_checkpoint
from quantize.formats.sources import open_source
from quantize.jsonfile import Json
from quantize.runs.workspace.shared_results import Shared
from quantize.source.weights import Weights

RECIPES = {"weights": W4A16, "w4a4": W4A4, "moe": ("recipe=nvfp4_moe_gptq",)}
_RIVALS = ("autoround-200", "modelopt-local_hessian+gptq", "llmcompressor-imatrix+gptq")
TABLES = {
    "smollm2": {"weights": _RIVALS, "w4a4": (*_RIVALS, "llmcompressor-smooth+imatrix+gptq")},
    "smollm2-360m": {"weights": (), "w4a4": ()},
    "granite": {"moe": ("imatrix", "mse")},
}


def ours(bench: Bench, table: str, calibrator: str) -> Json:
    started = time.process_time()
    done = bench.run(*RECIPES[table], f"recipe.calibrator={calibrator}")
    seconds = time.process_time() - started
    return scores(bench, open_checkpoint(done.checkpoint).weights) | {"seconds": seconds}


def theirs(bench: Bench, table: str, row: str) -> Json:
    tool, steps = row.split("-")
    out, folder = bench.folder / f"{table}-{row}", bench.source.files.folder()

    def write() -> Json:
        with contextlib.redirect_stdout(sys.stderr):
            peer, ids = import_module(f"benchmarks.peers.{tool}"), bench.calibration_ids().long()
            return {"seconds": timed(partial(peer.write, steps, table == "w4a4", ids, folder, out))[1]}

    written = Shared(bench.folder).once("peer", [table, row], write)
    is_decoded = (tool, table) == ("autoround", "weights")
    return scores(bench, open_source(str(out)) if is_decoded else open_checkpoint(out).weights) | written


def scores(bench: Bench, weights: Weights) -> Json:
    tables = bench.measure(weights)
    sums, sizes = kl_by_sample(tables)
    return summarise(tables) | {"sums": sums, "sizes": sizes}


def ratio(first: Json, other: Json) -> str:
    gap = difference(first["sums"], other["sums"], first["sizes"])
    mean, low, high = (1 + gap[key] / other["kl"] for key in ("mean", "low", "high"))
    return "" if first is other else f"{mean:.2f} ({low:.2f} to {high:.2f})"


def main() -> int:
    options = options_of(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = open_bench(options, scratch)
        bench.scored = sum(SCORED.values())
        for table, _, only in (asked.partition(":") for asked in options.only or TABLES[options.model]):
            results = {
                row: Shared(bench.folder).once(
                    "rival", [table, row], partial(theirs if "-" in row else ours, bench, table, row)
                )
                for row in (only.split(",") if only else ("best", "gptq", *TABLES[options.model][table]))
            }
            first = next(iter(results.values()))
            print_table(
                (table, *SCORED, "Mean KL", "The first's, over this", "Seconds"),
                (
                    (
                        row,
                        *(f"{result['tasks'][task]['kl']:.4f}" for task in SCORED),
                        f"{mean_kl(result):.4f}",
                        ratio(first, result),
                        f"{result['seconds']:.0f}",
                    )
                    for row, result in results.items()
                ),
            )
    return 0


if __name__ == "__main__":
    sys.exit(main())
