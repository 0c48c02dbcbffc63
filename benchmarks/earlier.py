"""This checkout beside an earlier one, on real models: the time of calibrating, and the bytes spilled.

    git worktree add ../earlier COMMIT
    python -m benchmarks.earlier ../earlier [--only CASE ...]

Both run at once, with one thread each, so that they meet the same machine. Seconds are each process's processor time.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import MODELS, NO_EXTRAS, download, metrics, parser, print_table, python

HERE = Path(__file__).resolve().parents[1]
GPTQ = ("recipe=nvfp4", "recipe.calibrator=gptq")
CASES = {
    "demo": ("granite", "recipe=nvfp4_moe"),
    "gptq": ("smollm2", *GPTQ),
    "gptq-spilled": ("smollm2", *GPTQ, "memory_limit=0", "calib.samples=5"),
    "gptq-experts": ("granite", "recipe=nvfp4_moe", "recipe.calibrator=gptq", "calib.samples=16"),
}


def start(checkout: Path, case: str, out: Path) -> subprocess.Popen[bytes]:
    model, *settings = CASES[case]
    command = [sys.executable, "-m", "quantize", f"model={MODELS[model]}", *settings, *NO_EXTRAS, "eval=none"]
    environment = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
    return subprocess.Popen([*command, f"out={out}"], cwd=checkout, env=environment, stdout=sys.stderr)


def finish(process: subprocess.Popen[bytes], out: Path) -> tuple[float, int, int]:
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{process.args} ended with status {process.returncode}")
    found = metrics(out)
    return usage.ru_utime + usage.ru_stime, found["spilled_bytes"], found["peak_memory_bytes"]


def kl(run: Path, text: Path) -> str:
    """As this checkout scores it."""
    settings = (f"eval.data={text}", "eval.samples=16", "eval.seq_len=256", "eval.fixtures=false")
    scores = json.loads(python("-m", "quantize", "eval", run, *settings, "--json").stdout)["scores"]
    return f"{scores['kl']:.4f} ± {scores['kl_stderr']:.4f}"


def row(other: Path, case: str, text: Path | None) -> list[str]:
    download(CASES[case][0])
    with tempfile.TemporaryDirectory() as scratch:
        outs = [Path(scratch) / name for name in ("here", "other")]
        processes = [start(checkout, case, out) for checkout, out in zip((HERE, other), outs, strict=True)]
        ours, theirs = map(finish, processes, outs)
        files = [json.loads((out / "checkpoint/manifest.json").read_text())["files"] for out in outs]
        kls = [kl(out, text) for out in outs] if text else []
    cells = [f"{ours[0]:.0f} against {theirs[0]:.0f}", f"{ours[0] / theirs[0]:.2f}"]
    cells += [f"{ours[index] / 1e9:.2f} against {theirs[index] / 1e9:.2f}" for index in (1, 2)]
    return [case, *cells, "the same" if files[0] == files[1] else "differ", " against ".join(kls)]


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("other", type=Path)
    arguments.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    arguments.add_argument("--score", type=Path, help="a text to score both checkpoints on")
    options = arguments.parse_args()
    header = ("Case", "Seconds", "Ratio", "GB spilled", "Peak GB", "Shards", "KL")
    print_table(header, (row(options.other.resolve(), case, options.score) for case in options.only))


if __name__ == "__main__":
    main()
