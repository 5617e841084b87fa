"""Writes every published table, figure and chart from docs/speed.json and docs/memory.json: python -m bench.publish."""

from __future__ import annotations

import re
import statistics
from pathlib import Path

from .harness import HEADLINE
from .models import STANDARD
from .report import COLUMNS, by_model, cells, table, times
from .results import Row, Runs, read

ROOT = Path(__file__).parent.parent
_WHOLE = [(job, model) for job in HEADLINE for model in STANDARD]
_REGION = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def _keyed(rows: list[Row]) -> dict[tuple[str, str], Row]:
    return {(row["job"], row["model"]): row for row in rows}


def _has_best_peers(about: str, rows: list[Row]) -> bool:
    return all("torch.compile" in row.get("peers", ()) for row in rows) and ("CPU" in about or "CUDA graphs" in about)


def headlines(runs: Runs) -> Runs:
    """The headline rows of each float32 run that has them all: against the best peers, or else on a GPU."""
    whole = {about: list(map(_keyed(rows).get, _WHOLE)) for about, rows in runs.items() if ", float32," in about}
    whole = {about: rows for about, rows in whole.items() if all(rows)}
    return {about: rows for about, rows in whole.items() if "CPU" not in about or _has_best_peers(about, rows)}


def _tables(rows: list[Row]) -> list[str]:
    usual = [row for row in rows if row["model"] in STANDARD]
    unseen = [row for row in rows if row not in usual and (row["job"] in HEADLINE or "ours" not in row)]
    special = [row for row in rows if row not in usual and row not in unseen]
    return [*map(by_model, filter(None, (usual, unseen))), *[table(COLUMNS, map(cells, special))] * bool(special)]


def _timings(runs: Runs) -> str:
    parts, shown = [], headlines(runs)
    for about, rows in runs.items():
        mean, losses = statistics.geometric_mean(row["ratio"] for row in rows), sum(row["ratio"] < 1 for row in rows)
        parts += [f"## {about}", f"The geometric mean of {len(rows)} ratios is {mean:.1f}. Below 1: {losses}."]
        parts += _tables([row for row in rows if row not in shown.get(about, ())])
    return "\n\n".join(parts)


def _summary(rows: list[Row]) -> str:
    found = _keyed(rows)
    labels = {
        "AdamW step": "AdamW's step alone, against torch's best form",
        "training step": "A whole training step on a small batch, against `fused=True`",
    }
    lines = ([label, *(f"{times(found[job, m]['ratio'])}x" for m in STANDARD)] for job, label in labels.items())
    return table(["Times faster, on a CPU", "MLP", "24 thin layers", "MobileNetV3", "ResNet-50"], lines)


def _memory(about: str, rows: list[Row]) -> str:
    lines = ([row["job"], f"{row['bytes']:.2f}", f"{row['peak'] / 1e9:.2f}"] for row in rows)
    return f"{about}:\n\n{table(['Optimizer', 'Bytes a parameter', 'GB'], lines)}"


def _runs(root: Path) -> Runs:
    return dict(sorted(read(root / "docs/speed.json").items(), key=lambda run: ("CPU" not in run[0], -len(run[1]))))


def pages(root: Path) -> dict[Path, str]:
    """The pages, with what lies between `<!-- name -->` and `<!-- end -->` written anew."""
    runs = _runs(root)
    if not any("CPU" in about for about in headlines(runs)):
        raise SystemExit("No CPU run has every headline row with its compiled peer. Measure with --headline --compile.")
    (about, rows), *others = headlines(runs).items()
    parts = {
        "summary": _summary(runs[about]),
        "cpu": f"{about}:\n\n{table(COLUMNS, map(cells, rows))}",
        "gpu": "\n\n".join(f"{about}:\n\n{by_model(rows)}" for about, rows in others),
        "timings": _timings(runs),
        "memory": "\n\n".join(map(_memory, *zip(*read(root / "docs/memory.json").items()))),
    }
    return {
        path: _REGION.sub(lambda match: f"{match[1]}{parts[match[2]]}\n{match[3]}", path.read_text(encoding="utf-8"))
        for path in (root / "README.md", root / "docs/benchmarks.md", root / "docs/timings.md", root / "docs/memory.md")
    }


def main() -> None:
    from .charts import draw

    for path, text in pages(ROOT).items():
        path.write_text(text, encoding="utf-8")
    fair = {about: rows for about, rows in headlines(_runs(ROOT)).items() if _has_best_peers(about, rows)}
    about, rows = next(iter(read(ROOT / "docs/memory.json").items()))
    sizes = {row["job"]: row["bytes"] for row in rows if "Adam" in row["job"] or "Adafactor" in row["job"]}
    draw(fair, f"Training a 348M Llama in bfloat16, {about.partition(',')[0]}", sizes, ROOT / "docs/speed.png")


if __name__ == "__main__":
    main()
