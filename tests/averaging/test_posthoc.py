"""Power-function averages, and the widths that are made from them afterwards."""

import copy
import math

import pytest
import torch
from support import assert_near, assert_same, bag, give_gradients
from torch import nn

import flatparams as fp
from flatparams.averaging import power


def walk(steps=200, seed=0, widths=(0.05, 0.1), fork=math.inf, **options):
    """A random walk from one start: the states of each width at every tenth step, and the weights at each step."""
    model, generator = nn.Linear(16, 4).double(), torch.Generator().manual_seed(seed)
    flat, states, history = fp.flatten(model).zero_(), [], []
    emas = [fp.EMA(model, sigma_rel=width, **options) for width in widths]
    for step in range(1, steps + 1):
        flat += torch.randn(flat.numel(), generator=generator, dtype=torch.float64) + (step > fork)
        history.append(flat.to_vector())
        for ema in emas:
            ema.update()
            states += [ema.state_dict()] if step % 10 == 0 else []
    return states, torch.stack(history)


@pytest.fixture(scope="module")
def run():
    return walk()


def vector(weights):
    return torch.cat([weights["weight"].flatten(), weights["bias"]])


def error(actual, expected, history):
    """As a share of how far the average lies from the last weights."""
    return (actual - expected).norm() / (history[-1] - expected).norm()


def test_the_exponents_are_the_papers():
    assert [round(power.exponent(width), 2) for width in (0.05, 0.1)] == [16.97, 6.94]


def test_each_time_counts_by_its_power_and_the_width_is_as_named(run):
    states, history = run
    times = torch.arange(201, dtype=torch.float64) / 200
    for state in states[-2:]:
        profile = (times ** (power.exponent(state["sigma_rel"]) + 1)).diff()
        assert_near(vector(state["weights"]), profile @ history, scale=10, steps=20)
        spread = (profile @ times[1:] ** 2 - (profile @ times[1:]) ** 2).sqrt()
        assert spread == pytest.approx(state["sigma_rel"], rel=1e-3)


@pytest.mark.parametrize("width", [0.05, 0.07, 0.15, 0.25])
@pytest.mark.parametrize("count", [None, 120])
def test_it_matches_an_average_that_was_really_kept(run, width, count):
    kept, history = walk(count or 200, widths=[width])
    made = fp.posthoc_ema(run[0], sigma_rel=width, count=count).to_vector()
    # A width that was kept is exact. The widest lays weight on the first steps, which the kept ones hardly hold.
    assert error(made, vector(kept[-1]["weights"]), history) < {0.05: 1e-9, 0.25: 0.05}.get(width, 2e-3)


def test_it_agrees_with_ema_pytorch(tmp_path):
    package = pytest.importorskip("ema_pytorch")
    model, states = bag((33,), dtype=torch.float64), []
    options = {"update_every": 1, "checkpoint_every_num_steps": "manual", "checkpoint_dtype": torch.float64}
    theirs = package.PostHocEMA(model, sigma_rels=(0.05, 0.1), checkpoint_folder=tmp_path, **options)
    ours = [fp.EMA(model, sigma_rel=width) for width in (0.05, 0.1)]
    for step in range(1, 101):
        model[0].data += torch.randn(33)
        theirs.update()
        # That package counts its first weights twice, and names a checkpoint for the count without that.
        for ema in ours * (2 if step == 1 else 1):
            ema.update()
        if step % 20 == 0:
            theirs.checkpoint()
            (tmp_path / f"0.{step}.pt").rename(tmp_path / f"0.{step + 1}.pt")
            (tmp_path / f"1.{step}.pt").rename(tmp_path / f"1.{step + 1}.pt")
            states += [ema.state_dict() for ema in ours]
    for ema, other in zip(ours, theirs.ema_models):
        assert_near(ema.weights["0"], other.ema_model[0], scale=10, steps=10)
    made = theirs.synthesize_ema_model(sigma_rel=0.07).ema_model[0]
    # Its weights sum to 1 only nearly, where ours are scaled to, as in the authors' code.
    ratio = fp.posthoc_ema(states, sigma_rel=0.07)["0"] / made
    assert ratio.std() < 1e-5 and abs(ratio.mean() - 1) < 1e-2


def test_files_checkpoints_repeats_and_order_make_no_difference(run, tmp_path):
    states, paths = run[0][-8:], [tmp_path / f"{at}.pt" for at in range(4)]
    for at, path in enumerate(paths):
        torch.save({"step": at, "emas": states[2 * at : 2 * at + 2], "plain": fp.EMA(bag((1,))).state_dict()}, path)
    expected = fp.posthoc_ema(states, 0.08)
    for given in (paths, map(str, reversed(paths)), [*states, *states[:3], paths[0]]):
        assert_near(fp.posthoc_ema(given, 0.08).to_vector(), expected.to_vector(), scale=10)


def test_files_give_a_file(run, tmp_path):
    paths, out = [tmp_path / f"{at}.pt" for at in range(4)], tmp_path / "made.safetensors"
    for state, path in zip(run[0][-4:], paths):
        torch.save(state | {"frozen": ["base"]}, path)
    summary = fp.checkpoints.posthoc(paths, out, 0.08)
    assert summary.inputs == paths and "Frozen weights" in summary.notes[-1]
    assert_same(dict(fp.checkpoints.open(out)), fp.posthoc_ema(paths, 0.08))
    with pytest.raises(FileExistsError):
        fp.checkpoints.posthoc(paths, out, 0.07)


@pytest.mark.parametrize("fused", [False, True])
def test_a_resumed_run_is_the_same_run(fused):
    def train(model, ema, steps):
        for step in steps:
            give_gradients(model, seed=step)
            fp.optim.SGD(model, lr=0.1, ema=ema if fused and step > 4 else None).step()
            if not (fused and step > 4):
                ema.update()
        return ema.state_dict()

    model = bag((5,))
    ema = fp.EMA(model, sigma_rel=0.1)
    early, resumed = train(model, ema, range(5)), copy.deepcopy(model)
    again = fp.EMA(resumed)
    again.load_state_dict(early)
    late = train(resumed, again, range(5, 20))
    assert_same(late["weights"], train(model, ema, range(5, 20))["weights"])
    assert_near(fp.posthoc_ema([early, late, ema.state_dict()], 0.1)["0"], ema.weights["0"])


def test_a_variance_stays_positive_and_a_count_is_the_newest():
    model = nn.BatchNorm1d(1)
    emas = [fp.EMA(model, sigma_rel=width) for width in (0.05, 0.1)]
    for step in range(40):
        model.running_var.fill_(100 if step < 30 else 1e-3), model.num_batches_tracked.add_(1)
        for ema in emas:
            ema.update()
            model.running_mean += 1
    made = fp.posthoc_ema([ema.state_dict() for ema in emas], 0.02)
    assert made["running_var"] > 0 and made["num_batches_tracked"] == 40


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: walk(10, seed=1)[0][0], "different runs: their models had different weights"),
        (lambda: walk(150, fork=120)[0][-1], "different runs: their models had different weights"),
        (lambda: walk(10, every=2)[0][0], "different runs: their every="),
        (lambda: walk(10)[0][0] | {"weights": {"w": torch.ones(1)}}, "different runs: 'bias' is missing"),
        (lambda: walk(10)[0][0] | {"every": 0}, "state 40 is damaged"),
        (lambda: fp.EMA(bag((1,))).state_dict(), "state 40 is of an EMA with a decay"),
        (lambda: bag((1,)).state_dict(), "state 40 holds no state dict"),
        (lambda: __file__, "test_posthoc.py is not a file of tensors"),
    ],
)
def test_what_is_not_of_the_run_is_named(run, other, message):
    with pytest.raises(ValueError, match=message):
        fp.posthoc_ema([*run[0], other()], 0.08)


def test_bad_options_are_refused(run):
    for call, message in (
        (lambda: fp.posthoc_ema(run[0], 0.3), "sigma_rel=0.3 is outside"),
        (lambda: fp.posthoc_ema(run[0], 0.1, count=201), "after the newest state"),
        (lambda: fp.posthoc_ema([], 0.1), "nothing to recombine"),
        (lambda: fp.EMA(bag((1,)), sigma_rel=0), "sigma_rel=0 is outside"),
        (lambda: fp.EMA(bag((1,)), 0.999, sigma_rel=0.1), "Leave out decay"),
        (lambda: fp.EMA(bag((1,)), sigma_rel=0.1).load_state_dict(fp.EMA(bag((1,))).state_dict()), "with a decay"),
        (lambda: fp.SWA(bag((1,)), start=-1), "start=-1"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
