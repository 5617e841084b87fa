import math

import pytest
import torch
from typer.testing import CliRunner

import flatparams as fp
from flatparams.cli import app

DECAYS = {"linear": lambda x: 1 - x, "cosine": lambda x: math.cos(math.pi * x / 2) ** 2, "sqrt": lambda x: 1 - x**0.5}


def trained(rate, steps):
    """The weights after each step of SGD on a shallow, noisy bowl, with the same noise whatever the rate."""
    noise = torch.randn(steps, 200, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    path = [torch.ones(200, dtype=torch.float64)]
    for step in range(steps):
        path.append(path[-1] - 2e-4 * rate(step + 0.5) * (path[-1] + 3 * noise[step]))
    return path


@pytest.mark.parametrize(
    "steps", [range(125, 500, 50), [125, 150, 175, 200, 300, 400, 450, 475]], ids=["even", "uneven"]
)
@pytest.mark.parametrize("schedule", DECAYS)
def test_the_mean_lands_where_a_run_with_that_decay_does(tmp_path, schedule, steps):
    constant = trained(lambda _: 1, 500)
    for step in steps:
        torch.save({"w": constant[step]}, tmp_path / f"step-{step}.pt")
    words = ["average", str(tmp_path), "--last", "8", "--schedule", schedule, "-o", str(tmp_path / "out.pt")]
    assert CliRunner().invoke(app, words, catch_exceptions=False).exit_code == 0
    mean = torch.load(tmp_path / "out.pt")["w"]
    ends = {name: trained(lambda at, f=decay: f(max(0, (at - 100) / 400)), 500)[-1] for name, decay in DECAYS.items()}
    distances = {name: (mean - end).norm() for name, end in ends.items()}
    assert min(distances, key=distances.get) == schedule
    assert distances[schedule] < 0.1 * (constant[steps[-1]] - ends[schedule]).norm()


def test_linear_is_the_plain_mean_and_bad_input_is_refused(tmp_path):
    paths = [tmp_path / f"step-{step}.pt" for step in (8, 9, 10, 11)]
    for path in paths:
        torch.save({"w": torch.ones(1)}, path)
    assert fp.checkpoints.average(paths, tmp_path / "out", schedule="linear").recipe["weights"] == [0.25] * 4
    for inputs, options, words in (
        (paths, {"schedule": "exponential"}, "one of linear"),
        (paths, {"weights": [1] * 4}, "no --weights"),
        (sorted(paths), {}, "oldest to newest"),
        (paths[:1], {}, "two checkpoints"),
    ):
        with pytest.raises(ValueError, match=words):
            fp.checkpoints.average(inputs, tmp_path / "other", **{"schedule": "cosine"} | options)
