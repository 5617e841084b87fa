"""The README's two charts."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .harness import HEADLINE
from .models import STANDARD
from .report import times
from .results import Row, Runs, hardware

_MODELS = ("MLP: 6 tensors, 6k", "Transformer: 288, 205k", "MobileNetV3-S: 142, 2.5M", "ResNet-50: 161, 26M")
_COLOURS = ("#9ecae1", "#4292c6", "#08519c", "#e6550d")


def _speed(axes: Axes, about: str, rows: list[Row]) -> None:
    for index, (model, label, colour) in enumerate(zip(STANDARD, _MODELS, _COLOURS)):
        own = [row for row in rows if row["model"] == model]
        places = [place + 0.22 * (index - 1.5) for place in range(len(own))]
        bars = axes.barh(places, [row["ratio"] - 1 for row in own], 0.2, left=1, color=colour, label=label)
        axes.bar_label(bars, [f"{times(row['ratio'])}x" for row in own], padding=2, fontsize=7)
    ratios = [row["ratio"] for row in rows]
    axes.set_xscale("log")
    ticks = [tick for tick in (1, 2, 5, 10, 20, 50, 100, 500) if tick < 1.4 * max(ratios)]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_xlim(min(0.95, 0.75 * min(ratios)), max(ratios) ** 1.12)
    axes.set_yticks(range(len(HEADLINE)), HEADLINE)
    axes.set_ylim(len(HEADLINE) - 0.5, -0.5)
    axes.set_xlabel("times faster than the fastest peer", fontsize=9)
    axes.set_title(hardware(about), fontsize=10)
    axes.minorticks_off()


def _memory(axes: Axes, about: str, sizes: Mapping[str, float]) -> None:
    names = sorted(sizes, key=sizes.__getitem__)
    colours = [_COLOURS[2] if name.startswith("fp") else "#bdbdbd" for name in names]
    bars = axes.barh(names, [sizes[name] for name in names], 0.6, color=colours)
    axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
    axes.invert_yaxis()
    axes.margins(x=0.14, y=0.02)
    axes.set_xlabel("peak bytes a parameter", fontsize=9)
    axes.set_title(about, fontsize=10, loc="right")


def draw(runs: Runs, about: str, sizes: Mapping[str, float], path: Path) -> None:
    """A panel of ratios for each run, and one of memory."""
    figure = Figure(figsize=(5.6 * (len(runs) + 1), 4.6), layout="constrained")
    *panels, last = figure.subplots(1, len(runs) + 1)
    for axes, run in zip(panels, runs.items()):
        _speed(axes, *run)
    _memory(last, about, sizes)
    for axes in figure.axes:
        axes.tick_params(labelsize=9)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower left", ncols=4, frameon=False, fontsize=8)
    figure.savefig(path, dpi=120)
