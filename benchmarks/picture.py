"""Draw docs/gguf.svg, a plot of KL against size, from the results that `benchmarks.gguf --folder` has saved.

python -m benchmarks.picture SMOLLM2_FOLDER GRANITE_FOLDER
"""

import sys
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

from benchmarks.gguf import RESULTS
from quantize.jsonfile import read_json

TITLES = ("SmolLM2-135M", "Granite 3.1 1B-A400M")
SERIES = {"imatrix": ("llama-quantize with an imatrix", "#8793a1"), "gptq": ("quantize, on the same text", "#2563a8")}


def main() -> int:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, title, folder in zip(figure.subplots(1, 2), TITLES, sys.argv[1:], strict=True):
        results = read_json(Path(folder) / RESULTS)
        for name, (label, colour) in SERIES.items():
            points = {
                mix: (rows[name]["bytes"] / 1e6, rows[name]["kl"]) for mix, rows in results.items() if name in rows
            }
            axes.plot(*zip(*points.values(), strict=True), "o", color=colour, label=label)
            for mix, point in points.items() if name == "gptq" else ():
                shift = (-6, -3, "right") if mix == "auto" else (6, -3, "left")
                axes.annotate(mix.upper(), point, xytext=shift[:2], ha=shift[2], textcoords="offset points", fontsize=8)
        axes.set(title=title, xlabel="MB", ylabel="KL, by llama-perplexity", ylim=(0, None))
        axes.margins(x=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "quantize"}):
        figure.savefig(Path(__file__).parents[1] / "docs/gguf.svg", metadata={"Date": None, "Creator": None})
    return 0


if __name__ == "__main__":
    sys.exit(main())
