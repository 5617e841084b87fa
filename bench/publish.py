"""Writes the headline tables, the chart and the README's figures from docs/speed.json: python -m bench.publish."""

from __future__ import annotations

import re
from pathlib import Path

from .harness import HEADLINE
from .models import STANDARD
from .report import HEAD, duration, line, table
from .results import Row, Runs, hardware, read

ROOT = Path(__file__).parent.parent
_MODELS = ("MLP: 6 tensors, 6k", "Transformer: 288, 205k", "MobileNetV3-S: 142, 2.5M", "ResNet-50: 161, 26M")
_COLOURS = ("#9ecae1", "#4292c6", "#08519c", "#e6550d")
_UNCOMPILED = "† torch.compile was not among the peers."


def headline(root: Path) -> Runs:
    """The runs, the CPU's first, each with every headline job on every standard model."""
    runs = {}
    for about, rows in sorted(read(root / "docs/speed.json").items(), key=lambda run: "CPU" not in run[0]):
        found = {(row["job"], row["model"]): row for row in rows}
        wanted = [(job, model) for job in HEADLINE for model in STANDARD]
        if missing := [key for key in wanted if key not in found]:
            raise SystemExit(f"The run on {about} lacks {missing}. Measure them with --json docs/speed.json.")
        runs[about] = [found[key] for key in wanted]
    return runs


def _mark(row: Row) -> str:
    return "" if "torch.compile" in row.get("peers", ()) else "†"


def _times(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 1.2 else 1 if ratio < 9.95 else 0}f}"


def chart(runs: Runs, path: Path) -> None:
    """A panel for each run. One on a GPU without graphs lacks the best peers, so it names those that it had."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.8 * len(runs), 5), layout="constrained")
    for axes, (about, rows) in zip(figure.subplots(1, len(runs), squeeze=False)[0], runs.items()):
        best = "CPU" in about or "CUDA graphs" in about
        for index, (model, label, colour) in enumerate(zip(STANDARD, _MODELS, _COLOURS)):
            own = [row for row in rows if row["model"] == model]
            places = [place + 0.22 * (index - 1.5) for place in range(len(own))]
            bars = axes.barh(places, [row["ratio"] - 1 for row in own], 0.2, left=1, color=colour, label=label)
            labels = [f"{_times(row['ratio'])}x{_mark(row) if best else ''}" for row in own]
            axes.bar_label(bars, labels, padding=2, fontsize=7)
        ratios = [row["ratio"] for row in rows]
        axes.set_xscale("log")
        ticks = [tick for tick in (1, 2, 5, 10, 20, 50, 100, 500) if tick < 1.4 * max(ratios)]
        axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
        axes.set_xlim(min(0.95, 0.75 * min(ratios)), max(ratios) ** 1.12)
        peers = {job: "; ".join(dict.fromkeys(row["peer"] for row in rows if row["job"] == job)) for job in HEADLINE}
        axes.set_yticks(range(len(HEADLINE)), [job if best else f"{job}\nvs {peers[job]}" for job in HEADLINE])
        axes.tick_params(labelsize=9)
        axes.set_ylim(len(HEADLINE) - 0.5, -0.5)
        claim = "the fastest peer" if best else "the named peer, which is not the best form"
        note = f"\n{_UNCOMPILED}" if best and any(map(_mark, rows)) else ""
        axes.set_xlabel(f"times faster than {claim}{note}", fontsize=9)
        axes.set_title(hardware(about), fontsize=10)
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    figure.savefig(path, dpi=120)


def pages(root: Path) -> dict[Path, str]:
    """The README and the benchmarks' page, with what lies between `<!-- name -->` and `<!-- end -->` written anew."""
    (about, rows), *others = headline(root).items()
    found = {(row["job"], row["model"]): row for row in rows}
    adamw, clipped = found["AdamW step", "mlp"], found["clip + AdamW + EMA", "resnet50"]
    lines = [line(row | {"model": row["model"] + _mark(row)}) for row in rows]
    parts = {
        "speed": f"On a CPU, an AdamW step takes {duration(adamw['ours'])} on a small MLP, {_times(adamw['ratio'])} "
        "times faster than torch's best form. Clipping,\n"
        f"AdamW and an EMA together run {_times(clipped['ratio'])} times faster on ResNet-50.",
        "cpu": "\n".join([f"{about}:\n", HEAD, *lines, *([f"\n{_UNCOMPILED}"] if any(map(_mark, rows)) else [])]),
        "gpu": "\n\n".join(f"{about}:\n\n{table(rows)}" for about, rows in others),
    }
    region = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    return {
        path: region.sub(lambda match: f"{match[1]}{parts[match[2]]}\n{match[3]}", path.read_text(encoding="utf-8"))
        for path in (root / "README.md", root / "docs/benchmarks.md")
    }


def main() -> None:
    for path, text in pages(ROOT).items():
        path.write_text(text, encoding="utf-8")
    chart(headline(ROOT), ROOT / "docs/speed.png")


if __name__ == "__main__":
    main()
