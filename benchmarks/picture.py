"""Draw docs/gguf.svg, a plot of KL against size, from the results that `benchmarks.gguf granite --folder` has saved.

python -m benchmarks.picture FOLDER
"""

import sys
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

from benchmarks.gguf import RESULTS
from quantize.jsonfile import read_json

PEER, OURS = "#8793a1", "#2563a8"


def main() -> int:
    results = read_json(Path(sys.argv[1]) / RESULTS)

    def points(*names: str, is_budget: bool = False) -> list[tuple[float, float, str]]:
        """Return each mix's size and KL, from the first of these rows that it has."""
        found = {mix: rows[name] for name in reversed(names) for mix, rows in results.items() if name in rows}
        return sorted((row["bytes"] / 1e6, row["kl"], mix) for mix, row in found.items() if ("@" in mix) == is_budget)

    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    for drawn, style, colour, label in (
        (points("imatrix"), "o-", PEER, "llama-quantize with an imatrix"),
        (points("best", "mse"), "o-", OURS, "quantize, on the same text"),
        (points("best", is_budget=True), "*", OURS, "quantize, gguf_auto"),
    ):
        sizes, kls, _ = zip(*drawn, strict=True)
        axes.plot(sizes, kls, style, color=colour, label=label, markersize=9 if style == "*" else 5)
    for size, kl, mix in points("imatrix"):
        axes.annotate(mix.upper(), (size, kl), xytext=(6, 3), textcoords="offset points", fontsize=8)
    axes.set(title="Granite 3.1 1B-A400M", xlabel="MB", ylabel="KL, by llama-perplexity", yscale="log")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.margins(x=0.07)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "quantize"}):
        figure.savefig(Path(__file__).parents[1] / "docs/gguf.svg", metadata={"Date": None, "Creator": None})
    return 0


if __name__ == "__main__":
    sys.exit(main())
