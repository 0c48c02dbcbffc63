"""A run's records at any size, made by changing those of a stored run."""

import json
import random
import shutil
from pathlib import Path

from quantize.records.files import parse
from quantize.records.manifest import Manifest
from quantize.records.metrics import Metrics

STORED = Path(__file__).parents[1] / "stored/v1"
MARKUP = "<img src=x onerror=alert(1)><script>alert(2)<b>[red]*a*|`b` $\\frac$ {{7*7}} ![c](d) &lt; _e_ 漢字"
FILES = ("checkpoint/manifest.json", "metrics.json", "checkpoint/validation.json")


def read(folder):
    return [json.loads((folder / file).read_text()) for file in FILES]


def typed(manifest, metrics, *validation):
    return parse(Manifest, manifest, "manifest"), parse(Metrics, metrics, "metrics"), *validation


def scores(kl, task="prose", text="a"):
    figures = {
        **{"kl": kl, "kl_stderr": kl and kl / 10, "kl_p99": kl and kl * 9, "top1_agreement": 0.875, "tokens": 1270},
        **{"perplexity": 21.5, "source_perplexity": 20.25},
    }
    return {
        "settings": {"data": None},
        "data": {"sha256": text},
        "scores": figures | {"tasks": {task: figures, "code": figures}},
        "fixtures": {},
        "warnings": [],
    }


def moe(layers, experts, tasks):
    """Each expert gets a random count of tokens from each task, and the first of each layer gets none."""
    manifest, metrics, validation = read(STORED / "modelopt")
    draw = random.Random(0)
    like = manifest["modules"]["model.layers.0.mlp.up_proj"] | {"role": "routed_expert"}
    manifest["modules"] = {}
    for layer in range(layers):
        for expert in range(experts):
            tokens = {task: 1 + int(draw.lognormvariate(4, 2)) for task in tasks if expert}
            module = like | {"layer": layer, "tokens": tokens, "error": draw.uniform(0.07, 0.09)}
            for leaf in ("gate_proj", "up_proj", "down_proj"):
                manifest["modules"][f"model.layers.{layer}.mlp.experts.{expert}.{leaf}"] = module
    manifest["calibration"] |= {
        "tasks": dict.fromkeys(tasks, manifest["calibration"]["tasks"]["prose"]),
        "matrices_reached": dict.fromkeys(tasks, 3 * layers * (experts - 1)),
        "matrices": 3 * layers * experts,
    }
    return manifest, metrics, validation


def marked_up():
    """With markup wherever a user or a model has the word."""
    manifest, metrics, validation = moe(2, 4, [MARKUP, "code"])
    manifest["source"]["model"] = f"/models/{MARKUP}\n# \x1b[2J\udcff"
    manifest["recipe_name"] = manifest["recipe"]["description"] = f"{MARKUP}\n```\n<i>"
    metrics |= {"eval": scores(0.05, MARKUP) | {"warnings": [MARKUP], "fixtures": {MARKUP: "regression"}}}
    answer = {"content": f"ours </td>{MARKUP}", "source_content": f"theirs {MARKUP}", "finish_reason": "stop"}
    validation |= {
        "generation": [answer | {"messages": [{"content": "Say something."}], "verdict": "regression"}],
        **{"functional_passed": 0, "functional_total": 1, "functional_regressions": 1},
    }
    return manifest, metrics, validation


def run_folder(folder, size=1000, kl=None, text="a", **changes):
    """`changes` replace keys of the manifest."""
    shutil.copytree(STORED / "modelopt", folder, ignore=shutil.ignore_patterns("*.safetensors"))
    manifest, metrics, _ = read(folder)
    metrics |= {"output_bytes": size, "eval": None if kl is None else scores(kl, text=text)}
    (folder / FILES[0]).write_text(json.dumps(manifest | {"recipe_name": folder.name} | changes))
    (folder / FILES[1]).write_text(json.dumps(metrics))
    return folder
