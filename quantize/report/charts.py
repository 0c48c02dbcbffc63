"""The report's pictures, most as the address of an SVG image. Importing this module imports matplotlib."""

import base64
import io
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
from typing import Any, ParamSpec

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import BoundaryNorm, ListedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, PercentFormatter
from matplotlib.transforms import Bbox

from quantize.report.grids import Grid, Routing
from quantize.report.terminal import one_line, unit_for

P = ParamSpec("P")
MOST_TASKS = 8

_WIDTH = 10.4  # inches
_INK, _FAINT, _GREY, _BLUE, _RED = "#1d2733", "#e4e8ed", "#8793a1", "#2563a8", "#d1342f"
_WARM = ListedColormap(matplotlib.colormaps["YlOrBr"](np.linspace(0.12, 0.85, 64)))  # none is as pale as a blank
_STYLE = {
    "svg.fonttype": "none",  # the browser draws the text, so any script shows
    "svg.hashsalt": "quantize",
    "text.parse_math": False,  # a $ in a name is a $
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "font.size": 9,
    "text.color": _INK,
    "axes.edgecolor": _GREY,
    "axes.titlesize": 9,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": _FAINT,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "image.interpolation": "none",  # one pixel a cell
    "image.aspect": "auto",
}


def _saved(draw: Callable[[], Figure], **options: Any) -> bytes:
    image = io.BytesIO()
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        draw().savefig(image, **options)
    return image.getvalue()


def _picture(draw: Callable[P, Figure]) -> Callable[P, str]:
    @wraps(draw)
    def address(*args: P.args, **kwargs: P.kwargs) -> str:
        svg = _saved(partial(draw, *args, **kwargs), format="svg", metadata={"Date": None, "Creator": None})
        return "data:image/svg+xml;base64," + base64.b64encode(svg).decode()

    return address


@_picture
def error_map(schemes: Mapping[str, Grid]) -> Figure:
    """Draw each scheme on its own scale. On a common one, the gap between schemes would hide all else."""
    return _heat_maps(schemes, lambda grid: (np.nanmin(grid.values), np.nanmax(grid.values)))


@_picture
def loss_map(sides: Mapping[str, Grid]) -> Figure:
    most = max(np.nanmax(grid.values) for grid in sides.values())
    return _heat_maps(sides, lambda grid: (0, most))


def _heat_maps(schemes: Mapping[str, Grid], limits: Callable[[Grid], tuple[float, float]]) -> Figure:
    heights = [max(len(grid.rows), 2) for grid in schemes.values()]
    figure = Figure(figsize=(_WIDTH, 0.45 + 0.3 * len(heights) + 0.22 * sum(heights)))
    panels = figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (scheme, grid) in zip(panels, schemes.items(), strict=True):
        low, high = limits(grid)
        # Errors that are all alike should look alike, so the scale has a least width.
        image = axes.imshow(grid.values, cmap=_WARM, vmin=low, vmax=max(high, 1.02 * low, 1e-4))
        axes.set(title=_short(scheme), xticks=[])
        axes.set_yticks(range(len(grid.rows)), [_short(row, 44) for row in grid.rows])
        axes.hlines(np.arange(len(grid.rows) - 1) + 0.5, -0.5, len(grid.layers) - 0.5, color="white", linewidth=1.5)
        _unframe(axes)
        scale = axes.inset_axes((1.015, 0, 0.015, 1))
        figure.colorbar(image, scale, format=PercentFormatter(1, decimals=2), ticks=image.get_clim())
    _layer_ticks(panels[-1].xaxis, grid.layers, 24)
    return figure


@_picture
def routing_maps(routing: Routing) -> Figure:
    panels = list(zip(routing.tasks, routing.tokens, strict=True))[:MOST_TASKS]
    if len(routing.tasks) > 1:
        panels.insert(0, ("all tasks", routing.tokens.sum(0)))
    columns = min(len(panels), 2 if len(panels) == 4 else 3)
    rows = math.ceil(len(panels) / columns)
    # A few steps of colour, not a scale: they read more easily, and tens of thousands of cells pack well.
    most = np.nanmax(panels[0][1])
    base = max(2, 2 ** math.ceil(math.log2(most + 1) / 7))
    steps = [base**power for power in range(8) if base ** (power - 1) <= most]
    colours = ListedColormap([_RED, *matplotlib.colormaps["Blues"](np.linspace(0.1, 1, len(steps) - 1))])
    figure = Figure(figsize=(_WIDTH, 0.4 + 2.0 * rows))
    for position, (task, tokens) in enumerate(panels):
        axes = figure.add_subplot(rows, columns, position + 1, title=_short(task))
        image = axes.imshow(tokens, cmap=colours, norm=BoundaryNorm([0, *steps], colours.N))
        if position % columns:
            axes.set_yticks([])
        else:
            _layer_ticks(axes.yaxis, routing.layers, 6)
        if position < len(panels) - columns:
            axes.set_xticks([])
        else:
            axes.set_xlabel("expert")
            axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        _unframe(axes)
    bar = figure.colorbar(image, ax=figure.axes, label="tokens", pad=0.015, aspect=14 * rows)
    bar.set_ticks([0.5, *steps], labels=["none", *(f"{step:,}" for step in steps)])
    bar.minorticks_off()
    return figure


@_picture
def range_lines(grid: Grid) -> Figure:
    widest = np.sort(np.argsort(-np.nanmax(grid.values, axis=1))[:10])  # as many as there are colours
    figure = Figure(figsize=(_WIDTH, 2.9))
    axes = figure.add_subplot(yscale="log", ylabel="largest magnitude")
    for row in widest:
        axes.plot(grid.values[row], marker="o", markersize=3, linewidth=1.3, label=_short(grid.rows[row], 44))
    _log_ticks(axes)
    axes.grid(axis="y")
    _layer_ticks(axes.xaxis, grid.layers, 24)
    figure.legend(loc="outside right upper")
    return figure


@_picture
def run_scores(source_bytes: int, output_bytes: int, kl: float, tasks: Sequence[tuple[str, float, float]]) -> Figure:
    """Draw size against KL, and the `tasks`: each has a name, its KL and the standard error of that."""
    figure = Figure(figsize=(_WIDTH, max(2.4, 0.6 + 0.22 * len(tasks))))
    left, right = figure.subplots(1, 2)
    factor = _size_axes(left, source_bytes)
    points = (("this checkpoint", output_bytes, kl, _BLUE), ("source", source_bytes, 0, _GREY))
    for name, count, value, colour in points:
        left.plot(count / factor, value, "o", color=colour, markersize=8, clip_on=False)
        left.annotate(name, (count / factor, value), (0, 9), textcoords="offset points", ha="center")
    left.set(xlim=(0, 1.15 * max(source_bytes, output_bytes) / factor), ylim=(0, 1.3 * kl if kl > 0 else 1))
    names, values, errors = zip(*tasks, strict=True)
    right.barh(range(len(tasks)), values, xerr=errors, height=0.6, color=_BLUE, ecolor=_INK)
    right.set_yticks(range(len(tasks)), [_short(name, 24) for name in names])
    right.set(xlabel="KL by task in nats, with its standard error", ylim=(max(len(tasks), 3) - 0.4, -0.6))
    right.grid(axis="x")
    return figure


@_picture
def front(points: Sequence[tuple[str, int, float, float, bool]]) -> Figure:
    """Draw runs by size and KL. A point is a label, bytes, KL, standard error, and whether it is on the front."""
    figure = Figure(figsize=(_WIDTH, 4))
    axes = figure.subplots()
    factor = _size_axes(axes, max(point[1] for point in points))
    for wanted, name, colour in ((True, "unbeaten", _BLUE), (False, "beaten by another run", _GREY)):
        if chosen := sorted((count / factor, kl, error) for _, count, kl, error, best in points if best == wanted):
            sizes, kls, errors = zip(*chosen, strict=True)
            axes.errorbar(sizes, kls, errors, fmt="o", color=colour, elinewidth=1, label=name, zorder=3 + wanted)
            if wanted:
                axes.step(sizes, kls, where="post", color=colour, linewidth=1, alpha=0.5)
    axes.margins(0.1)
    axes.set_ylim(bottom=0)
    # Runs of one size and nearly one KL are common in a sweep. Those that would overprint share a label.
    spans = np.array([np.ptp(axes.get_xlim()) / 40, np.ptp(axes.get_ylim()) / 24])
    labels: list[tuple[np.ndarray, list[str]]] = []
    for label, count, kl, _, _ in points:
        at = np.array([count / factor, kl])
        if near := next((names for spot, names in labels if (abs(spot - at) < spans).all()), None):
            near.append(label)
        else:
            labels.append((at, [label]))
    for (x, y), names in labels:
        axes.annotate(_short(", ".join(names)), (x, y), (7, 3), textcoords="offset points", weight="bold")
    figure.legend(loc="outside upper right", ncols=2)
    return figure


def sizes(points: Sequence[tuple[str, int, float, float, bool]]) -> bytes:
    """Draw a release's sizes as a PNG file. A point is a label, bytes, KL, standard error, and whether it is GGUF."""
    return _saved(partial(_sizes, points), format="png", dpi=150, metadata={"Software": None})


def _sizes(points: Sequence[tuple[str, int, float, float, bool]]) -> Figure:
    figure = Figure(figsize=(8, 4.2))
    axes = figure.subplots()
    factor = _size_axes(axes, max(point[1] for point in points))
    for wanted, form, colour in ((True, "o-", _BLUE), (False, "s", _GREY)):
        if chosen := sorted((count / factor, kl, error) for _, count, kl, error, gguf in points if gguf == wanted):
            counts, kls, errors = zip(*chosen, strict=True)
            axes.errorbar(counts, kls, errors, fmt=form, color=colour, linewidth=1, markersize=5)
    if min(point[2] for point in points) > 0:  # from 2 bits to 8, the KL falls a thousandfold
        axes.set_yscale("log")
        _log_ticks(axes)
    axes.margins(0.1)
    figure.draw_without_rendering()  # the labels need the final layout
    _label_points(axes, [(label, count / factor, kl) for label, count, kl, _, _ in points])
    return figure


def _label_points(axes: Axes, points: Sequence[tuple[str, float, float]]) -> None:
    """Put each label on the first side of its point where it covers no other label or point."""
    taken = [Bbox([at - 4, at + 4]) for at in axes.transData.transform([point[1:] for point in points])]
    sides = [(x, y) for rise in (4, 14, 24) for x, y in ((5, rise), (-5, -rise), (5, -rise), (-5, rise))]
    for label, size, kl in points:
        text = axes.annotate(label, (size, kl), sides[0], textcoords="offset points", fontsize=8)
        for x, y in (*sides, sides[0]):
            text.set(position=(x, y), ha="left" if x > 0 else "right", va="bottom" if y > 0 else "top")
            if not text.get_window_extent().count_overlaps(taken):
                break
        taken.append(text.get_window_extent())


def _log_ticks(axes: Axes) -> None:
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if np.ptp(np.log10(axes.get_ylim())) < 3 else (1,)))
    axes.yaxis.set_major_formatter("{x:,g}")
    axes.yaxis.set_minor_formatter(NullFormatter())


def _size_axes(axes: Axes, largest: int) -> float:
    unit, factor = unit_for(largest)
    axes.set(xlabel=f"size, {unit}", ylabel="KL from the source, nats")
    axes.grid()
    return factor


def _layer_ticks(axis: Axis, layers: Sequence[str], most: int) -> None:
    most_ticks = most if all(map(str.isdigit, layers)) else min(most, 10)
    step = math.ceil(len(layers) / most_ticks)
    axis.set_ticks(range(0, len(layers), step), layers[::step])
    axis.set_label_text("layer")


def _unframe(axes: Axes) -> None:
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)


def _short(text: str, limit: int = 32) -> str:
    text = one_line(text)
    return text if len(text) <= limit else f"{text[: limit - 1]}…"
