"""Times whole runs beside their limit: the products that the plan counts, at this processor's fastest rate.

    python -m benchmarks.limit [--only CASE ...] [--layers N] [--beside CHECKOUT] [--folder DIR]

Each run is a process of its own, on the built-in text. The fitted cases get 8,192 tokens, are timed with `eval=none`,
and are scored afterwards. `--layers` cuts their models short, but not the demo's. `--beside` also runs another
checkout.
The last case, `llm-compressor`, gives that tool's GPTQ the tokens of `smollm2-gptq`.
"""

import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest import mock

from benchmarks.common import MODELS, Process, metrics, parser, print_table, python, timed

FITTED = ("calib.samples=32", "eval=none")
CASES = {
    "demo": ("granite", "recipe=nvfp4_moe"),
    "demo-mse": ("granite", "recipe=nvfp4_moe", "recipe.calibrator=mse"),
    **{
        f"{model}-{calibrator}": (model, f"recipe={recipe}", f"recipe.calibrator={calibrator}", *FITTED)
        for model, recipe in (("granite", "nvfp4_moe"), ("smollm2-1.7b", "nvfp4"))
        for calibrator in ("gptq", "best")
    },
    "smollm2-gptq": ("smollm2", "recipe=nvfp4_w4a16", "recipe.calibrator=gptq", *FITTED),
}
PEER = "llm-compressor"
HERE = Path(__file__).resolve().parents[1]


def rates() -> dict[str, float]:
    """Time one large product by each route, in operations a second."""
    import torch

    x, weight = torch.randn(2048, 1024), torch.randn(1024, 1024)
    routes = {
        "torch's float32": partial(torch.nn.functional.linear, x, weight),
        "oneDNN's float32": partial(torch.ops.mkldnn._linear_pointwise, x, weight, None, "none", [], ""),
        "bfloat16": partial(torch.nn.functional.linear, x[:512].bfloat16(), weight.bfloat16()),
    }
    return {
        name: 2 * route.args[0].numel() * len(weight) / min(timed(route)[0] for _ in range(20))
        for name, route in routes.items()
    }


def counted(*settings: str) -> dict[str, float]:
    from quantize.config.compose import run_settings
    from quantize.engine.cost.operations import PRODUCTS, count_operations
    from quantize.runs.preparing.preparation import prepare

    job = prepare(run_settings(list(settings)))
    stages = count_operations(job.plan, job.as_supplied).values()
    operations = sum(counts.get(kind, 0) for counts in stages for kind in PRODUCTS)
    return {"operations": operations, "planned": sum(job.estimate_seconds().values())}


def source(model: str, layers: str, folder: str) -> str:
    """Download a model, and return its folder or that of a copy of its first layers."""
    from huggingface_hub import snapshot_download
    from safetensors.torch import load_file, save_file

    whole = Path(snapshot_download(MODELS[model], allow_patterns=["*.json", "*.txt", "model*.safetensors"]))
    config, short = json.loads((whole / "config.json").read_text()), Path(folder) / f"{model}-{layers}"
    if not 0 < int(layers) < config["num_hidden_layers"]:
        return MODELS[model]
    if not short.exists():
        short.mkdir()
        for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
            shutil.copyfile(whole / name, short / name)
        (short / "config.json").write_text(json.dumps(config | {"num_hidden_layers": int(layers)}))
        tensors = load_file(whole / "model.safetensors")
        places = {name: re.search(r"\.layers\.(\d+)\.", name) for name in tensors}
        kept = {name: tensors[name] for name, place in places.items() if not place or int(place[1]) < int(layers)}
        save_file(kept, short / "model.safetensors", {"format": "pt"})
    return str(short)


def peer(run: str, out: str) -> float:
    """Return the seconds that llm-compressor takes to load, calibrate and save."""
    import torch
    from safetensors.torch import load_file

    from benchmarks.peers.llmcompressor import write
    from quantize.formats.sources import open_source

    samples = [row for rows in load_file(Path(run) / "calibration_tokens.safetensors").values() for row in rows]
    ids, length = torch.cat(samples).long(), max(map(len, samples))
    folder = open_source(MODELS["smollm2"]).files.folder()
    ids = ids[: len(ids) // length * length].view(-1, length)
    return timed(partial(write, "gptq", False, ids, folder, Path(out)))[0]


CHILDREN = {"rates": rates, "counted": counted, "source": source, "peer": peer}


def child(*arguments: object) -> tuple[Process, dict]:
    """Do it in another process, since a run starts with the peak memory of its parent."""
    process = python("-m", "benchmarks.limit", "--child", *arguments)
    return process, json.loads(process.stdout.splitlines()[-1])


def run(checkout: Path, settings: list[str], out: Path) -> tuple[Process, str]:
    """Return the run's process and its KL."""
    with mock.patch.dict(os.environ, PYTHONPATH=str(checkout)):
        process = python("-P", "-m", "quantize", *settings, f"out={out}", "overwrite=true")
    if "eval=none" in settings:
        python("-m", "quantize", "eval", out, "eval.fixtures=false", "eval.losses=false")
    scores = metrics(out)["eval"]["scores"]
    return process, f"{scores['kl']:.4f} ± {scores['kl_stderr']:.4f}"


def rows(names: list[str], layers: int, beside: Path | None, folder: Path, rate: float) -> Iterator[list[str]]:
    for name in (name for name in CASES if name in names):
        model, *settings = CASES[name]
        cut = layers if model != "smollm2" and not name.startswith("demo") else 0
        settings.append(f"model={child('source', model, cut, folder)[1]}")
        count = child("counted", *settings)[1]
        ours, kl = run(HERE, settings, folder / name)
        limit = count["operations"] / rate
        row = [name, f"{count['operations'] / 1e12:.1f}", f"{limit:.0f}", f"{ours.seconds:.0f}"]
        row += [f"{ours.seconds / limit:.2f}", f"{count['planned']:.0f}", f"{ours.peak_gib:.2f}", kl]
        if beside:
            theirs, kl = run(beside, settings, folder / f"{name}-beside")
            row += [f"{theirs.seconds:.0f}", f"{ours.seconds / theirs.seconds:.2f}", f"{theirs.peak_gib:.2f}", kl]
        yield row
        if name == "smollm2-gptq" and PEER in names:
            theirs, work = child("peer", folder / name, folder / PEER)
            seconds = metrics(folder / name)["seconds"]
            ratios = ours.seconds / theirs.seconds, (seconds["quantize"] + seconds["write"]) / work
            note = f"ours over this: {ratios[0]:.2f}, and {ratios[1]:.2f} for calibrating and writing alone"
            yield [PEER, "", "", f"{theirs.seconds:.0f}", "", "", f"{theirs.peak_gib:.2f}", note]


def main() -> None:
    if sys.argv[1:2] == ["--child"]:
        return print(json.dumps(CHILDREN[sys.argv[2]](*sys.argv[3:])))
    arguments = parser(__doc__)
    arguments.add_argument("--only", nargs="+", choices=[*CASES, PEER], default=[*CASES, PEER])
    arguments.add_argument("--layers", type=int, default=0)
    arguments.add_argument("--beside", type=Path)
    arguments.add_argument("--folder", type=Path, help="keep the runs here")
    options = arguments.parse_args()
    names = [*options.only, *(["smollm2-gptq"] if PEER in options.only else [])]
    measured = child("rates")[1]
    print("GFLOP/s:", ", ".join(f"{name} {rate / 1e9:.0f}" for name, rate in measured.items()), end="\n\n")
    header = ["Case", "TFLOP", "Limit, s", "Seconds", "Over the limit", "Planned, s", "Peak GiB", "KL"]
    header += ["Beside: seconds", "Ours over this", "Peak GiB", "KL"] if options.beside else []
    with tempfile.TemporaryDirectory() as scratch:
        (folder := (options.folder or Path(scratch)).resolve()).mkdir(parents=True, exist_ok=True)
        beside = options.beside and options.beside.resolve()
        return print_table(header, rows(names, options.layers, beside, folder, max(measured.values())))


if __name__ == "__main__":
    main()
