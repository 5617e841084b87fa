"""Condenses the files that `python -m bench --json` writes into a table with a row for each job."""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Sequence
from pathlib import Path

from .results import Row, read

HEAD = "| Job | Model | Ours | Fastest peer | Its time | Ratio (quartiles) | Target | Bandwidth |\n" + "|---" * 8 + "|"


def duration(seconds: float) -> str:
    value, unit = (seconds * 1e6, "us") if seconds < 1e-3 else (seconds * 1e3, "ms") if seconds < 1 else (seconds, "s")
    return f"{value:.3g} {unit}" if value < 999.5 else f"{value:.0f} {unit}"


def line(row: Row) -> str:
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
    head = ["Job", "Peer", *models, *(["Target"] if targets else [])]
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


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    for path in parser.parse_args().files:
        for about, rows in read(path).items():
            print(f"{about}\n\n{table(rows)}\n")


if __name__ == "__main__":
    main()
