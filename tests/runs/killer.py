"""Runs cases, each killed with SIGKILL at seeded points and resumed. A script, so that it can fork safely.

The points are counted in file operations under the run's folder. One lies in each part of an unbroken run: before
the first layer is finished, among the layers, after the last, and among the renames that publish the checkpoint.
"""

import json
import os
import random
import signal
import sys
from itertools import pairwise
from pathlib import Path

import quantize
from tests import saving

EVENTS = {"open", "os.rename", "os.remove", "os.mkdir", "os.rmdir", "shutil.rmtree"}
state = {"out": None, "seen": 0, "fatal": None, "layers": []}


def watch(event, arguments):
    if event in EVENTS and state["out"] and str(arguments[0]).startswith(state["out"]):
        state["seen"] += 1
        if event == "os.rename" and Path(arguments[1]).match("step-*/0.json"):
            state["layers"].append(state["seen"])
        if event == "os.rename" and Path(arguments[1]) == Path(state["out"], "checkpoint"):
            state["published"] = state["seen"]
        if state["seen"] == state["fatal"]:
            os.kill(os.getpid(), signal.SIGKILL)


def run(case, out, fatal=None):
    state.update(out=str(out), seen=0, fatal=fatal, layers=[])
    return quantize.run(case["recipe"], case["model"], out=out, overrides=case["overrides"])


def outcome(done):
    return {key: done.manifest[key] for key in ("files", "modules", "tensors", "kv_amax", "warnings")}


def main(cases, folder):
    sys.addaudithook(watch)
    saving.after_every_layer().start()
    results = []
    for number, case in enumerate(cases):
        whole = outcome(run(case, folder / f"{number}"))
        total, draws = state["seen"], random.Random(number)
        bounds = (0, state["layers"][0], state["layers"][-1], state["published"] - 12, state["published"])
        for point in (draws.randint(start + 1, end) for start, end in pairwise(bounds)):
            out = folder / f"{number}-{point}"
            if not (child := os.fork()):
                run(case, out, point)
                os._exit(0)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            is_published = (out / "checkpoint").exists()
            result = {
                "case": f"{case['recipe']} at {point} of {total}",
                "killed": status == -signal.SIGKILL,
                "sound": not is_published or quantize.verify(out).ok,
                "finished": 0 if is_published else len(list(out.glob(".quantize-work/kept/layers/step-*/0.json"))),
            }
            done = run(case, out)
            result |= {"same": outcome(done) == whole, "resumed": done.manifest["resumed_layers"]}
            results.append(result | {"tidy": not (out / ".quantize-work").exists()})
    print(json.dumps(results))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), Path(sys.argv[2]))
