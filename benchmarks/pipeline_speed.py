"""`nvfp4_moe eval=none` on Granite with 16,384 tokens, beside a plain forward pass, ModelOpt's `max`, and two ranks.

    python -m benchmarks.pipeline_speed [--only ROW ...] [--folder DIR] [--calibrator NAME] [--samples N]

Every process has one thread, and the same tokens. The work is calibrating and writing; the whole process adds imports,
loading and, for ours, the check of the source, ModelOpt's dump and state, and the verification.
With --folder, rows that are done there are not measured again.
"""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file

from benchmarks.common import MODELS, download, metrics, parser, print_table, python, timed
from quantize.jsonfile import Json
from quantize.runs.workspace.shared_results import Shared

SETTINGS = ("recipe=nvfp4_moe", "eval=none", "calib.seq_len=256")
TORCHRUN = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1")


def ours(name: str, folder: Path, settings: list[str], launcher: tuple[str, ...] = ()) -> Json:
    process = python(*launcher, "-m", "quantize", *SETTINGS, *settings, f"out={folder / name}", threads=1)
    seconds, manifest = metrics(folder / name)["seconds"], (folder / name / "checkpoint/manifest.json").read_text()
    return vars(process) | {"work": seconds["quantize"] + seconds["write"], "files": json.loads(manifest)["files"]}


def theirs(name: str, folder: Path, settings: list[str]) -> Json:
    process = python("-m", "benchmarks.pipeline_speed", "--child", name, "--folder", folder, threads=1)
    return vars(process) | {"work": float(process.stdout.split()[-1])}


def child(name: str, folder: Path) -> None:
    from transformers import AutoModelForCausalLM

    ids = torch.cat(list(load_file(folder / "ours/calibration_tokens.safetensors").values())).long()
    model = AutoModelForCausalLM.from_pretrained(MODELS["granite"], dtype=torch.float32)
    if name == "modelopt":
        from benchmarks.peers.modelopt import max_and_export

        print(timed(partial(max_and_export, model, ids, folder / name))[0])
    else:
        with torch.no_grad():
            print(sum(timed(partial(model, batch, use_cache=False, logits_to_keep=1))[0] for batch in ids.split(8)))


ROWS = {
    "ours": ("Ours", ours),
    "forward": ("One forward pass, without the head", theirs),
    "modelopt": ("ModelOpt, `max`", theirs),
    "ranks": ("Ours, two ranks", partial(ours, launcher=TORCHRUN)),
}


def main() -> int:
    arguments = parser(__doc__)
    arguments.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS))
    arguments.add_argument("--folder", type=Path)
    arguments.add_argument("--calibrator", default="mse")
    arguments.add_argument("--samples", type=int, default=64)
    arguments.add_argument("--child", help="internal: run one peer in this process")
    options = arguments.parse_args()
    if options.child:
        child(options.child, options.folder)
        return 0
    download("granite")
    settings = [f"recipe.calibrator={options.calibrator}", f"calib.samples={options.samples}"]
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.folder or Path(scratch)).resolve()
        results = {
            name: Shared(folder).once("row", [name, settings], partial(ROWS[name][1], name, folder, settings))
            for name in dict.fromkeys(["ours", *options.only])
        }
    first = results["ours"]
    print_table(
        ("", "Seconds of work", "Ours over this", "Whole process", "Ours over this", "Peak GiB"),
        (
            (
                ROWS[name][0],
                *(text for key in ("work", "seconds") for text in (f"{row[key]:.0f}", f"{first[key] / row[key]:.2f}")),
                f"{row['peak_gib']:.2f}",
            )
            for name, row in results.items()
        ),
    )
    if options.calibrator in ("max", "mse") and results.get("ranks", first)["files"] != first["files"]:
        sys.exit("Two ranks wrote other bytes than one.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
