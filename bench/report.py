"""Rows of measurements as Markdown tables."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from .results import Row

COLUMNS = ("Job", "Model", "Ours", "Fastest peer", "Its time", "Ratio (quartiles)", "Bandwidth")


def line(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cells) + " |"


def table(head: Sequence[str], rows: Iterable[Iterable[str]] = ()) -> str:
    return "\n".join([line(head), "|---" * len(head) + "|", *map(line, rows)])


def duration(seconds: float) -> str:
    value, unit = (seconds * 1e6, "us") if seconds < 1e-3 else (seconds * 1e3, "ms") if seconds < 1 else (seconds, "s")
    return f"{value:.3g} {unit}" if value < 999.5 else f"{value:.0f} {unit}"


def times(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 1.995 else 1 if ratio < 9.95 else 0}f}"


def _ratio(row: Row) -> str:
    return f"**{times(row['ratio'])}**" if row["ratio"] < 1 else times(row["ratio"])


def _bandwidth(row: Row) -> str:
    return f"{row['bandwidth']:.0%}" if row["bandwidth"] else ""


def cells(row: Row) -> list[str]:
    """One for each of COLUMNS."""
    sides = duration(row["ours"]), row["peer"], duration(row["peers"][row["peer"]])
    return [
        row["job"],
        row["model"],
        *sides,
        f"{_ratio(row)} ({'-'.join(map(times, row['quartiles']))})",
        _bandwidth(row),
    ]


def _brief(row: Row) -> str:
    details = ", ".join(filter(None, [duration(row["ours"]) if "ours" in row else "", _bandwidth(row)]))
    return _ratio(row) + (f" ({details})" if details else "")


def by_model(rows: Sequence[Row]) -> str:
    """A line for each job and a column for each model: the ratio, then our time and our share of the bandwidth."""
    models, lines = list(dict.fromkeys(row["model"] for row in rows)), []
    for job in dict.fromkeys(row["job"] for row in rows):
        own = {row["model"]: row for row in rows if row["job"] == job}
        peers = "; ".join(dict.fromkeys(row["peer"] for row in own.values()))
        lines.append([job, peers, *(_brief(own[model]) if model in own else "" for model in models)])
    return table(["Job", "Peer", *models], lines)
