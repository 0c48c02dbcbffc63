"""The headline command as a user runs it, with `mse` and with `max`: whole-process time, memory and KL.

    python -m benchmarks.headline

The model is downloaded beforehand. Exits 1 unless `mse` takes under 5 minutes and has the lower KL.
"""

import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.common import MODELS, parser, print_table, timed

SECONDS = 300


def main() -> int:
    parser(__doc__).parse_args()
    snapshot_download(MODELS["granite"])
    rows, results = [], {}
    for calibrator in ("mse", "max"):
        with tempfile.TemporaryDirectory() as out:
            command = [
                sys.executable,
                "-m",
                "quantize",
                "recipe=nvfp4_moe",
                f"recipe.calibrator={calibrator}",
                f"out={out}",
            ]
            wall, _ = timed(partial(subprocess.run, command, check=True, stdout=sys.stderr))
            metrics = json.loads((Path(out) / "metrics.json").read_text())
        scores = metrics["eval"]["scores"]
        results[calibrator] = wall, scores["kl"]
        stages = ", ".join(f"{stage} {seconds:.0f}" for stage, seconds in metrics["seconds"].items())
        quality = f"{scores['kl']:.4f} ± {scores['kl_stderr']:.4f}", f"{scores['top1_agreement']:.1%}"
        rows.append((calibrator, *quality, f"{wall:.0f}", stages, f"{metrics['peak_memory_bytes'] / 2**30:.1f}"))
    print_table(("Calibrator", "KL", "Top-1 agreement", "Seconds", "Of which", "Peak GiB"), rows)
    return int(results["mse"][0] > SECONDS or results["mse"][1] >= results["max"][1])


if __name__ == "__main__":
    sys.exit(main())
