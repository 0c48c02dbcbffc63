"""KL and size of every shipped recipe on its demo model. `quantize advise` takes its order from this.

    python -m benchmarks.recipes MODEL [--only RECIPE[:CALIBRATOR] ...] [--folder DIR] [--sizes]

The texts are those of `schemes`. The figures of recipes with their own calibrator are also written to
quantize/planning/measured.json. A chain is written as in `int8:smooth+gptq`. With --sizes nothing is run: GGUF mixes
that have no figures yet get their planned size.
"""

import sys
import tempfile
from functools import partial

from benchmarks.accuracy import Bench, mean_kl, ours
from benchmarks.common import MODELS, print_table
from benchmarks.schemes import open_bench, options_of
from quantize.config.compose import run_settings
from quantize.config.files import load_recipe
from quantize.config.locations import RECIPES, shipped
from quantize.jsonfile import Json, read_json, write_json
from quantize.planning.advice import ANCHOR, MEASURED, measured
from quantize.runs.preparing.preparation import prepare
from quantize.runs.workspace.shared_results import Shared


def main() -> int:
    arguments = options_of(__doc__)
    arguments.add_argument("--sizes", action="store_true")
    options = arguments.parse_args()
    model = MODELS[options.model]
    names = options.only or [
        name for name in shipped(RECIPES) if load_recipe(name).demo_model == model or name == ANCHOR
    ]
    if options.sizes:
        for name in (name for name in names if name not in measured()):
            bits = prepare(run_settings([f"recipe={name}", f"model={model}"])).plan.bits_per_weight
            record(model, name, {"kl": None, "stderr": None, "bits": round(bits, 2)})
        return 0
    with tempfile.TemporaryDirectory() as scratch:
        bench = open_bench(options, scratch)
        print_table(("Recipe", "KL", "Bits a weight", "Seconds"), (row(bench, name) for name in names))
    return 0


def record(model: str, name: str, figures: Json) -> None:
    models = read_json(MEASURED)["models"]
    write_json(MEASURED, {"models": models | {model: models.get(model, {}) | {name: figures}}})


def row(bench: Bench, name: str) -> tuple[str, ...]:
    recipe, _, chain = name.partition(":")
    keys = [f"recipe={recipe}", *([f"recipe.calibrator=[{chain.replace('+', ',')}]"] if chain else [])]
    result = Shared(bench.folder).once("recipe", name, partial(ours, bench, *keys))
    kl, stderr, bits = mean_kl(result), result["kl_stderr"], result["whole_bits"]
    if not chain:
        record(bench.model, name, {"kl": round(kl, 4), "stderr": round(stderr, 4), "bits": round(bits, 2)})
    return f"`{name}`", f"{kl:.4f} ± {stderr:.4f}", f"{bits:.2f}", f"{result['seconds']:.0f}"


if __name__ == "__main__":
    sys.exit(main())
