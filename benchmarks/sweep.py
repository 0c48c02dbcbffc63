"""A sweep of four runs on Granite, against the same four as separate commands. Whole processes, default settings.

    python -m benchmarks.sweep

Exits 1 if the sweep takes over 0.6 of their time, if its shards differ, or if `mse` is no better than `max`.
"""

import json
import sys
import tempfile
from itertools import product
from pathlib import Path

from benchmarks.common import MODELS, download, metrics, parser, print_table, python

RECIPES, CALIBRATORS, MAX_TIME_RATIO = ("nvfp4_moe", "nvfp4"), ("max", "mse"), 0.6


def shards(run: Path) -> str:
    return str(json.loads((run / "checkpoint/manifest.json").read_text())["files"])


def main() -> int:
    parser(__doc__).parse_args()
    download("granite")
    command, rows, kl, alone = ("-m", "quantize", f"model={MODELS['granite']}"), [], {}, 0.0
    with tempfile.TemporaryDirectory() as scratch:
        swept = f"recipe={','.join(RECIPES)}", f"recipe.calibrator={','.join(CALIBRATORS)}"
        together = python(*command, *swept, f"out={scratch}/sweep", "-m").seconds
        in_sweep = {shards(path.parent): metrics(path.parent) for path in Path(scratch).glob("sweep/*/metrics.json")}
        for recipe, calibrator in product(RECIPES, CALIBRATORS):
            out = Path(scratch) / f"{recipe}-{calibrator}"
            seconds = python(*command, f"recipe={recipe}", f"recipe.calibrator={calibrator}", f"out={out}").seconds
            if shards(out) not in in_sweep:
                sys.exit(f"{recipe} with {calibrator} came out differently in the sweep.")
            scores, shared = metrics(out)["eval"]["scores"], sum(in_sweep[shards(out)]["seconds"].values())
            kl[recipe, calibrator], alone = scores["kl"], alone + seconds
            rows.append(
                (recipe, calibrator, f"{scores['kl']:.4f} ± {scores['kl_stderr']:.4f}", round(seconds), round(shared))
            )
    rows.append(("Whole processes", "", "", round(alone), f"{together:.0f} ({together / alone:.2f})"))
    print_table(("Recipe", "Calibrator", "KL", "Seconds alone", "In the sweep"), rows)
    return int(together > MAX_TIME_RATIO * alone or any(kl[recipe, "mse"] >= kl[recipe, "max"] for recipe in RECIPES))


if __name__ == "__main__":
    sys.exit(main())
