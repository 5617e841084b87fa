"""Prints our time, the fastest peer's, their ratio and our share of the memory bandwidth."""

from __future__ import annotations

import argparse
import fnmatch
import gc
import statistics
import traceback
from pathlib import Path

import torch

from .harness import HEADLINE, jobs, measure
from .models import MODELS, Setting
from .report import COLUMNS, cells, line, table
from .results import Row, described, record


def _target(row: Row) -> str:
    return "" if row["target"] is None else f"{row['target']:g}" + " missed" * (row["ratio"] < row["target"])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("jobs", nargs="*", default=["*"], help="globs over the jobs' names")
    parser.add_argument("--headline", action="store_true", help="only the jobs of the README's chart")
    parser.add_argument("--list", action="store_true", help="print the jobs' names")
    parser.add_argument("--models", nargs="+", choices=MODELS, help="by default, each job's own")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--unflattened", action="store_true", help="leave our side's parameters where they are")
    parser.add_argument(
        "--compile", action="store_true", help="add torch.compile as a peer; it takes minutes to warm up"
    )
    parser.add_argument(
        "--graphs", action="store_true", help="replay every side of the headline jobs from a CUDA graph"
    )
    parser.add_argument("--seconds", type=float, default=1.0, help="for each row")
    parser.add_argument("--json", type=Path, help="also record the rows in this file, beside those that it has")
    options = parser.parse_args()
    globs = HEADLINE if options.headline else options.jobs
    chosen = [job for glob in globs for name, job in jobs().items() if fnmatch.fnmatchcase(name, glob)]
    if options.list or not chosen:
        parser.exit(not options.list, "\n".join(jobs()) + "\n")
    if options.graphs and not (options.device.startswith("cuda") and all(job.name in HEADLINE for job in chosen)):
        parser.error("--graphs needs --device cuda, and only the headline jobs can be captured")
    torch.set_num_threads(options.threads)
    # TF32 convolutions round so coarsely that two right answers would not agree.
    torch.backends.cudnn.allow_tf32 = False
    about = described(
        options.device, *["CUDA graphs"] * options.graphs, *["unflattened"] * options.unflattened, options.dtype
    )
    print(f"{about}\n\n{table([*COLUMNS, 'Target'])}")
    rows, failed, dtype = [], False, getattr(torch, options.dtype)
    for job in chosen:
        for name in options.models or job.models:
            setting = Setting(name, options.device, dtype, not options.unflattened, options.compile, options.graphs)
            try:
                rows.append(measure(job, setting, options.seconds))
            except Exception:  # a long run should not lose its other rows
                print(f"| {job.name} | {name} | failed |", flush=True)
                traceback.print_exc(-3)
                failed = True
                continue
            print(line([*cells(rows[-1]), _target(rows[-1])]), flush=True)
            if options.json:
                record(options.json, about, rows[-1])
            gc.collect()
    if rows:
        print(f"\nGeometric mean of the ratios: {statistics.geometric_mean(row['ratio'] for row in rows):.2f}")
    parser.exit(failed)


if __name__ == "__main__":
    main()
