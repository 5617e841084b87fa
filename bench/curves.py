"""Trains two models with float32 state, with 8-bit state and with bitsandbytes, and draws their held-out losses.

    python -m bench.curves train && python -m bench.curves draw

Training needs bitsandbytes. The digits need scikit-learn, and distilgpt2 is downloaded.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import flatparams as fp

DOCS = Path(__file__).parents[1] / "docs"
DATA, CHART = Path(__file__).with_suffix(".json"), DOCS / "8-bit-curves.svg"
RUNS = [("float32", 0), ("int8", 0), ("float32", 1), ("bitsandbytes", 0), ("float32", 2)]


class Task(NamedTuple):
    model: nn.Module
    loss: Callable[[Tensor], Tensor]  # of the examples with these numbers
    examples: int
    held_out: int
    batch: int
    lr: float
    steps: int
    every: int


def digits() -> Task:
    from sklearn.datasets import load_digits

    images, labels = map(torch.as_tensor, load_digits(return_X_y=True))
    images = images.float().view(-1, 1, 8, 8) / 16
    layers = [nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(1024, 64), nn.ReLU(), nn.Linear(64, 10))
    return Task(
        model, lambda at: nn.functional.cross_entropy(model(images[at]), labels[at]), 1797, 400, 32, 2e-3, 600, 30
    )


def distilgpt2() -> Task:
    """The text is the language reference that comes with Python.

    Only the last two of six blocks train, 14M weights, since bitsandbytes takes seconds a step for all on a CPU.
    """
    from pydoc_data.topics import topics

    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=torch.float32)
    model.requires_grad_(False).transformer.h[-2:].requires_grad_()
    # Topics repeat each other's paragraphs, which would put held-out text among the rest.
    paragraphs = dict.fromkeys(" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    text = AutoTokenizer.from_pretrained("distilbert/distilgpt2")("\n".join(paragraphs), verbose=False).input_ids
    pieces = torch.tensor(text[: len(text) // 48 * 48]).view(-1, 48)
    return Task(model, lambda at: model(pieces[at], labels=pieces[at]).loss, len(pieces), 24, 1, 2e-4, 300, 50)


TASKS = {make.__name__: make for make in (digits, distilgpt2)}


def _optimizer(state: str, task: Task) -> Any:
    trained = [p for p in task.model.parameters() if p.requires_grad]
    if state == "bitsandbytes":
        from bitsandbytes.optim import AdamW8bit

        return AdamW8bit(trained, task.lr)
    return fp.optim.AdamW(trained, task.lr, state_dtype=getattr(torch, state))


def curve(make: Callable[[], Task], state: str, seed: int) -> dict[str, Any]:
    """The seed gives the first weights, if they are not pretrained, and the batches. There is no dropout."""
    torch.manual_seed(seed)
    task = make()
    order = torch.randperm(task.examples, generator=torch.Generator().manual_seed(0))
    held_out, training = order[: task.held_out], order[task.held_out :]
    batches = training[torch.randint(len(training), (task.steps, task.batch))]
    optimizer, losses = _optimizer(state, task), []
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, task.steps)
    task.model.eval()
    for step, batch in enumerate(batches, 1):
        optimizer.zero_grad()
        task.loss(batch).backward()
        optimizer.step()
        schedule.step()
        if step % task.every == 0:
            with torch.no_grad():
                losses.append(round(task.loss(held_out).item(), 4))
    return {"state": state, "seed": seed, "every": task.every, "losses": losses}


def train(names: list[str]) -> None:
    torch.set_num_threads(1)
    curves = json.loads(DATA.read_text())
    for name in names:
        curves[name] = []
        for state, seed in RUNS:
            curves[name].append(curve(TASKS[name], state, seed))
            DATA.write_text(json.dumps(curves).replace('{"state', '\n{"state') + "\n")


def draw() -> None:
    import matplotlib.pyplot as plt

    styles = {
        "float32": {"color": "0.65"},
        "int8": {"color": "C0", "zorder": 3},
        "bitsandbytes": {"color": "C1", "ls": "--"},
    }
    curves = json.loads(DATA.read_text())
    with plt.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure, (panels,) = plt.subplots(
            1, len(curves), figsize=(4 * len(curves), 3), layout="constrained", squeeze=False
        )
        for panel, (name, runs) in zip(panels, curves.items()):
            for run in runs:
                steps = [run["every"] * (index + 1) for index in range(len(run["losses"]))]
                panel.plot(steps, run["losses"], label=None if run["seed"] else run["state"], **styles[run["state"]])
            panel.set(title=name, xlabel="step", ylabel="held-out loss")
        panels[0].legend(title="AdamW's state")
        figure.savefig(CHART, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.curves", description=__doc__)
    parser.add_argument("action", choices=["train", "draw"])
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    arguments = parser.parse_args()
    train(arguments.tasks) if arguments.action == "train" else draw()
