"""Condenses the files that `python -m bench --json` writes: a table with a row for each job, or the README's chart."""

from __future__ import annotations

import argparse
import json
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .harness import HEADLINE
from .models import STANDARD

Row = dict[str, Any]
_MODELS = ("MLP: 6 tensors, 6k", "Transformer: 288, 205k", "MobileNetV3-S: 142, 2.5M", "ResNet-50: 161, 26M")
_COLOURS = ("#9ecae1", "#4292c6", "#08519c", "#e6550d")


def duration(seconds: float) -> str:
    value, unit = (seconds * 1e6, "us") if seconds < 1e-3 else (seconds * 1e3, "ms") if seconds < 1 else (seconds, "s")
    return f"{value:.3g} {unit}" if value < 999.5 else f"{value:.0f} {unit}"


def line(row: dict[str, Any]) -> str:
    target = "" if row["target"] is None else f"{row['target']:g}" + (" missed" if row["ratio"] < row["target"] else "")
    cells = [row["job"], row["model"], duration(row["ours"]), row["peer"], duration(row["peers"][row["peer"]])]
    cells += ["{:.2f} ({:.2f}-{:.2f})".format(row["ratio"], *row["quartiles"]), target]
    return "| " + " | ".join([*cells, f"{row['bandwidth']:.0%}" if row["bandwidth"] else ""]) + " |"


def _cell(row: Row | None) -> str:
    if row is None:
        return ""
    ratio = f"{row['ratio']:.{2 if row['ratio'] < 3 else 1 if row['ratio'] < 30 else 0}f}"
    marked = f"**{ratio}**" if row["ratio"] < (row["target"] or 1) else ratio
    return marked + (f" ({row['bandwidth']:.0%})" if row["bandwidth"] else "")


def table(rows: Sequence[Row]) -> str:
    """Ratios, in bold below the target or below 1, with the share of the memory bandwidth in brackets."""
    models = list(dict.fromkeys(row["model"] for row in rows))
    targets = any(row["target"] for row in rows)
    head = ["Job", "Fastest peer", *models, *(["Target"] if targets else [])]
    lines = [head, ["---"] * len(head)]
    for job in dict.fromkeys(row["job"] for row in rows):
        own = {row["model"]: row for row in rows if row["job"] == job}
        peers = "; ".join(dict.fromkeys(row["peer"] for row in own.values()))
        wanted = [f"{row['target']:g}" for row in own.values() if row["target"]]
        target = " / ".join(wanted if len(set(wanted)) > 1 else wanted[:1])
        lines.append([job, peers, *(_cell(own.get(model)) for model in models), *([target] if targets else [])])
    mean, losses = statistics.geometric_mean(row["ratio"] for row in rows), sum(row["ratio"] < 1 for row in rows)
    summary = f"Geometric mean of {len(rows)} ratios: {mean:.1f}. Below 1: {losses}."
    return "\n".join("| " + " | ".join(line) + " |" for line in lines) + f"\n\n{summary}"


def chart(runs: Sequence[dict[str, Any]], path: Path) -> None:
    """A panel for each run, with a bar for each headline job on each standard model."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.2 * len(runs), 4.4), layout="constrained")
    for axes, run in zip(figure.subplots(1, len(runs), sharey=True, squeeze=False)[0], runs):
        ratios = {(row["job"], row["model"]): row["ratio"] for row in run["rows"]}
        for index, (model, label, colour) in enumerate(zip(STANDARD, _MODELS, _COLOURS)):
            places = [place + 0.21 * (index - 1.5) for place in range(len(HEADLINE))]
            values = [ratios[job, model] for job in HEADLINE]
            bars = axes.barh(places, [value - 1 for value in values], 0.2, left=1, color=colour, label=label)
            axes.bar_label(bars, [f"{value:.{int(value < 10)}f}x" for value in values], padding=2, fontsize=6.5)
        axes.set_xscale("log")
        ticks = [tick for tick in (1, 2, 5, 10, 20, 50, 100) if tick < 1.4 * axes.get_xlim()[1]]
        axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
        axes.set_xlim(
            min(0.95, 0.8 * min(ratios[job, m] for job in HEADLINE for m in STANDARD)), 1.2 * axes.get_xlim()[1]
        )
        axes.set_yticks(range(len(HEADLINE)), HEADLINE)
        axes.set_ylim(len(HEADLINE) - 0.5, -0.5)
        axes.set(title=run["about"].partition(", torch")[0], xlabel="times faster than the fastest peer")
        axes.title.set_fontsize(10)
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--chart", type=Path, help="draw the headline jobs into this image, and print no table")
    options = parser.parse_args()
    runs = [json.loads(path.read_bytes()) for path in options.files]
    if options.chart:
        chart(runs, options.chart)
    else:
        print("\n\n".join(f"{run['about']}\n\n{table(run['rows'])}" for run in runs))


if __name__ == "__main__":
    main()
