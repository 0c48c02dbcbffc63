"""The headline command as a user runs it: whole-process time, memory and KL.

    python -m benchmarks.headline [--out DIR]

The model is downloaded beforehand. Exits 1 unless it takes under 5 minutes.
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.common import download, metrics, parser, print_table, python

SECONDS = 300


def main() -> int:
    arguments = parser(__doc__)
    arguments.add_argument("--out", type=Path, help="keep the run in this new folder")
    out = arguments.parse_args().out
    download("granite")
    with tempfile.TemporaryDirectory() as scratch:
        process = python("-m", "quantize", "recipe=nvfp4_moe", f"out={out or scratch}")
        figures = metrics(out or Path(scratch))
    scores = figures["eval"]["scores"]
    stages = ", ".join(f"{stage} {seconds:.0f}" for stage, seconds in figures["seconds"].items())
    quality = f"{scores['kl']:.4f} ± {scores['kl_stderr']:.4f}", f"{scores['top1_agreement']:.1%}"
    row = (*quality, f"{process.seconds:.0f}", stages, f"{process.peak_gib:.1f}")
    print_table(("KL", "Top-1 agreement", "Seconds", "Of which", "Peak GiB"), [row])
    return int(process.seconds > SECONDS)


if __name__ == "__main__":
    sys.exit(main())
