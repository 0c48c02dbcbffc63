"""The KL that vLLM serves beside the KL that the run reported, for each shipped recipe on its demo model.

    .venv-vllm/bin/python -m benchmarks.served [--only RECIPE ...] [--folder DIR]

Both are over the same 8,192 tokens of WikiText-2 test. With --folder, runs that are done there are not made again.
Exits 1 if the two differ by more than twice the reported standard error.
"""

import json
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from itertools import tee
from pathlib import Path

import quantize
from benchmarks.common import NO_EXTRAS, metrics, parser, print_table, python
from benchmarks.texts import WIKITEXT_TEST, add_data_option, text_file
from tests.engines.vllm import engine, real
from tests.engines.vllm.cases import shipped_recipes


def sweeps(recipes: list[str]) -> dict[str, dict[str, list[str]]]:
    """Return the recipes that vLLM serves, by demo model and export."""
    served: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for recipe in recipes:
        plan = quantize.plan(recipe)
        if plan.verdicts["vllm"].status == "yes":
            served[plan.source.files.name][plan.export].append(recipe)
    return served


def measure(recipes: list[str], text: Path, folder: Path) -> Iterator[tuple[str, str, real.Estimate, real.Estimate]]:
    for model, exports in sweeps(recipes).items():
        name = model.partition("/")[2]
        for export, names in exports.items():
            extras = NO_EXTRAS if export == "modelopt" else ()
            swept = f"recipe={','.join(names)}", f"out={folder / name / export}"
            python("-m", "quantize", "-m", *swept, *real.CALIBRATION, *real.SCORING, f"eval.data={text}", *extras)
        manifests = (folder / name).glob("*/*/checkpoint/manifest.json")
        runs = {json.loads(path.read_text())["recipe_name"]: path.parents[1] for path in manifests}
        source = real.Source(model, text)
        for recipe in sorted(runs.keys() & recipes):
            with engine.serve(runs[recipe] / "checkpoint", **real.ENGINE) as opened:
                served = real.Estimate.of(source.served_kl(opened))
            yield f"`{recipe}`", name, source.reported_kl(metrics(runs[recipe])), served


def main() -> int:
    arguments = parser(__doc__)
    arguments.add_argument("--only", nargs="+", choices=shipped_recipes(), default=shipped_recipes(), metavar="RECIPE")
    arguments.add_argument("--folder", type=Path, help="keep the runs here")
    add_data_option(arguments)
    options = arguments.parse_args()
    text = text_file(options.data, WIKITEXT_TEST)
    with tempfile.TemporaryDirectory() as scratch, engine.on_cpu(scratch):
        shown, rows = tee(measure(options.only, text, options.folder or Path(scratch)))
        print_table(("Recipe", "Model", "Reported KL", "Served KL"), shown)
    return int(any(not abs(served.mean - reported.mean) <= 2 * reported.error for *_, reported, served in rows))


if __name__ == "__main__":
    sys.exit(main())
