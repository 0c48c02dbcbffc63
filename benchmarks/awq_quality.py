"""KL with and without AWQ: calibrated on the built-in mix, scored on WikiText-2 test.

    python -m benchmarks.awq_quality [--model smollm2|granite] [--recipe NAME ...] [--calibrator CHAIN ...]

Exits 1 unless every chain with AWQ has lower KL than `max`.
"""

import sys
import tempfile

import quantize
from benchmarks.common import MODELS, NO_EXTRAS, add_data_option, parser, print_table


def main() -> int:
    arguments = parser(__doc__)
    arguments.add_argument("--model", choices=MODELS, default="smollm2")
    arguments.add_argument("--recipe", nargs="+", default=["nvfp4_awq", "int4_awq"])
    arguments.add_argument("--calibrator", nargs="+", default=["mse", "[awq,max]", "awq"], help="beside max")
    arguments.add_argument("--samples", type=int, default=16, help="of 256 tokens, to score on")
    add_data_option(arguments)
    options = arguments.parse_args()
    scoring = [
        f"eval.data={options.data / 'wikitext2.test.txt'}",
        f"eval.samples={options.samples}",
        "eval.seq_len=256",
        "eval.fixtures=false",
    ]
    shortfalls = []

    def rows():
        for recipe in options.recipe:
            extras = NO_EXTRAS if recipe.startswith("nvfp4") else ()
            baseline = None
            for chain in ("max", *options.calibrator):
                with tempfile.TemporaryDirectory() as out:
                    overrides = [f"recipe.calibrator={chain}", *scoring, *extras]
                    metrics = quantize.run(recipe, MODELS[options.model], out=out, overrides=overrides).metrics
                scores = metrics["eval"]["scores"]
                baseline = baseline or scores["kl"]
                shortfalls.append("awq" in chain and scores["kl"] >= baseline)
                kl = f"{scores['kl']:.4f} ± {scores['kl_stderr']:.4f}"
                yield (
                    options.model,
                    recipe,
                    chain,
                    kl,
                    f"{scores['kl'] / baseline:.2f}",
                    f"{metrics['seconds']['quantize']:.0f}",
                )

    print_table(("Model", "Recipe", "Calibrator", "KL", "Of max's", "Seconds to calibrate"), rows())
    return int(any(shortfalls))


if __name__ == "__main__":
    sys.exit(main())
