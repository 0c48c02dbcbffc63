"""Kills a scored run with SIGKILL at points after its checkpoint is in place, and gives the same command again."""

import json
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import quantize
from tests.runs.killer import run, state, watch


def files(out):
    return sorted(path.relative_to(out).as_posix() for path in out.rglob("*") if path.name != ".lock")


def main(case, folder):
    sys.addaudithook(watch)
    whole, results = run(case, folder / "whole"), []
    for point in range(state["published"] + 1, state["seen"], 7):
        out = folder / str(point)
        if not (child := os.fork()):
            run(case, out, point)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        metrics = json.loads((out / "metrics.json").read_text())
        checks = {
            "killed": status == -signal.SIGKILL,
            "sound": quantize.verify(out).ok and (out / "checkpoint/README.md").is_file(),
        }
        with mock.patch("quantize.runs.running.quantize", side_effect=AssertionError("quantized again")):
            done = run(case, out)
        card, report = ((out / file).read_text() for file in ("checkpoint/README.md", "report.html"))
        checks |= {
            "same": done.metrics["eval"] == whole.metrics["eval"] and files(out) == files(folder / "whole"),
            "shown": all(f"{whole.metrics['eval']['scores']['kl']:.4f}" in page for page in (card, report)),
        }
        results.append({"point": point, "was_scored": bool(metrics["eval"]), "checks": checks})
    print(json.dumps(results))


if __name__ == "__main__":
    with mock.patch("quantize.report.charts.error_map"), mock.patch("quantize.report.charts.run_scores"):
        main(json.loads(sys.argv[1]), Path(sys.argv[2]))
