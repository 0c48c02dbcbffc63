"""KL and size of every shipped recipe on its demo model. `quantize advise` takes its order from this.

    python -m benchmarks.recipes MODEL [--only RECIPE ...] [--folder DIR]

The texts are those of `schemes`. The figures are also written to quantize/planning/measured.json.
"""

import sys
import tempfile
from functools import partial

from benchmarks.accuracy import mean_kl, ours
from benchmarks.common import MODELS, print_table
from benchmarks.schemes import open_bench, options_of
from quantize.config.files import load_recipe
from quantize.config.locations import RECIPES, shipped
from quantize.jsonfile import read_json, write_json
from quantize.planning.advice import ANCHOR, MEASURED
from quantize.runs.workspace.shared_results import Shared


def main() -> int:
    options = options_of(__doc__).parse_args()
    model = MODELS[options.model]
    names = options.only or [
        name for name in shipped(RECIPES) if load_recipe(name).demo_model == model or name == ANCHOR
    ]
    with tempfile.TemporaryDirectory() as scratch:
        bench = open_bench(options, scratch)
        once = partial(Shared(bench.folder).once, "recipe")
        results = {name: once(name, partial(ours, bench, f"recipe={name}")) for name in names}
    rows = {
        name: {
            "kl": round(mean_kl(result), 4),
            "stderr": round(result["kl_stderr"], 4),
            "bits": round(result["whole_bits"], 2),
        }
        for name, result in results.items()
    }
    models = read_json(MEASURED)["models"] if MEASURED.exists() else {}
    write_json(MEASURED, {"models": models | {model: models.get(model, {}) | rows}})
    print_table(
        ("Recipe", "KL", "Bits a weight"),
        ((f"`{name}`", f"{row['kl']:.4f} ± {row['stderr']:.4f}", f"{row['bits']:.2f}") for name, row in rows.items()),
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
