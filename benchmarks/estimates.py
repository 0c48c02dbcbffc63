"""The plan's estimates of memory and time beside a run's peak and the sum of its stages, on synthetic models.

    python -m benchmarks.estimates [--only NAME ...]

Models and texts are prepared in child processes, since a new process starts with the peak memory of its parent.
"""

import json
import shutil
import tempfile
from pathlib import Path

from benchmarks.common import MODELS, NO_EXTRAS, metrics, parser, print_table, python
from benchmarks.texts import WIKITEXT_TEST, add_data_option

WIDE = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "num_key_value_heads": 4}
EXPERTS = WIDE | {"intermediate_size": 512, "num_local_experts": 16, "num_experts_per_tok": 2}
MODEL_SHAPES = {
    "dense": ("llama", WIDE),
    "words": ("llama", {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 151936}),
    "eager": ("gpt_oss", EXPERTS),
    "llama4": ("llama4", EXPERTS | {"intermediate_size_mlp": 512}),
}
CALIBRATE = ("recipe=nvfp4", "recipe.calibrator=max", "eval=none", "recipe.serve=[]", "calib.samples=16")
SCORE = ("recipe=nvfp4_w4a16", "recipe.calibrator=mse", "eval.samples=1", "eval.fixtures=false", "eval.losses=false")
CASES = {
    **{name: ("dense", *CALIBRATE, f"recipe.calibrator={name}") for name in ("mse", "awq", "hessian", "gptq", "best")},
    "long": ("dense", *CALIBRATE, "calib.samples=2", "calib.seq_len=4096"),
    "eager": ("eager", *CALIBRATE, "calib.samples=2", "calib.seq_len=2048"),
    "llama4": ("llama4", *CALIBRATE),
    "words-512": ("words", *SCORE, "eval.seq_len=512"),
    "words-4096": ("words", *SCORE, "eval.seq_len=4096"),
}


def write_model(name: str, folder: Path) -> None:
    from quantize.formats.sources import open_source
    from tests import tiny

    family, sizes = MODEL_SHAPES[name]
    model = tiny.build(family, **{"vocab_size": 49152, "max_position_embeddings": 8192} | sizes)
    model.bfloat16().save_pretrained(folder)
    for path in open_source(MODELS["smollm2"]).files.folder().glob("tokenizer*"):
        shutil.copy(path, folder)


def measured(name: str, folder: Path, text: Path) -> tuple[str, ...]:
    model, *settings = CASES[name]
    if not (folder / model).exists():
        python("-m", "benchmarks.estimates", "--child", model, folder / model)
    settings += [*NO_EXTRAS, f"model={folder / model}", f"out={folder / 'runs' / name}"]
    if "eval=none" not in settings:
        settings.append(f"eval.data={text}")
    estimates = json.loads(python("-m", "quantize", "plan", *settings, "--json").stdout)["estimates"]
    planned = max(estimates["memory_bytes"], estimates["scoring_memory_bytes"]) / 2**30
    peak = python("-m", "quantize", *settings).peak_gib
    taken, expected = sum(metrics(folder / "runs" / name)["seconds"].values()), sum(estimates["seconds"].values())
    return name, f"{peak:.2f}", f"{planned:.2f}", f"{planned / peak:.2f}", f"{taken:.0f}", f"{expected:.0f}"


def main() -> None:
    arguments = parser(__doc__)
    add_data_option(arguments)
    arguments.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    arguments.add_argument("--child", nargs=2, help="internal: write one model")
    options = arguments.parse_args()
    if options.child:
        return write_model(options.child[0], Path(options.child[1]))
    python("-m", "benchmarks.texts", "--data", options.data)
    with tempfile.TemporaryDirectory() as scratch:
        rows = (measured(name, Path(scratch), options.data / WIKITEXT_TEST) for name in options.only)
        print_table(("Case", "Peak GiB", "Planned", "Ratio", "Seconds", "Planned"), rows)
    return None


if __name__ == "__main__":
    main()
