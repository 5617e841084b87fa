import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_near, assert_same, bag, convnet, mlp
from torch.optim.swa_utils import AveragedModel

import flatparams as fp


def test_it_agrees_with_averaged_model(on):
    model = mlp().to(on)
    ours, theirs = fp.SWA(model), AveragedModel(model)
    for seed in range(3):
        fp.flatten(model).perturb_(1.0, seed=seed)
        ours.update()
        theirs.update_parameters(model)
    assert ours.count == 3
    assert_near(ours.weights.to_vector(), torch.nn.utils.parameters_to_vector(theirs.parameters()), steps=3)


@given(st.lists(st.just(0) | st.floats(1e-3, 1e3), min_size=1, max_size=9).filter(any))
def test_it_is_the_weighted_mean_of_its_samples(weights):
    swa, sources = fp.SWA(bag((17,))), [bag((17,)) for _ in weights]
    for index, (source, weight) in enumerate(zip(sources, weights)):
        swa.update([source, source.state_dict(), fp.flatten(source)][index % 3], weight=weight)
    expected = sum(weight * source[0].double() for source, weight in zip(sources, weights)) / sum(weights)
    assert_near(swa.weights["0"], expected, steps=len(weights))


def test_ten_bfloat16_samples_give_the_rounded_mean_and_large_float16_ones_do_not_overflow(device):
    for dtype, centre in ((torch.bfloat16, 1), (torch.float16, 60000)):
        model = bag((99,), dtype=dtype, device=device)
        samples = (centre * (1 + 0.05 * torch.rand(10, 99, device=device))).to(dtype)
        swa = fp.SWA(model)
        for sample in samples:
            swa.update({"0": sample})
        assert_near(swa.weights["0"], samples.double().mean(0))


def test_there_is_no_average_without_a_sample():
    model = mlp()
    swa = fp.SWA(model)
    for _ in range(2):
        swa.update(weight=0)
        for use in (lambda: swa.weights, swa.applied().__enter__, swa.copy_to):
            with pytest.raises(RuntimeError, match="no sample"):
                use()
        fp.flatten(model).perturb_(1.0)
        swa.update()
        assert_same(swa.weights, model)
        swa.weights.fill_(math.nan)
        swa.reset()
        assert swa.count == 0


def test_every_takes_each_nth_sample():
    flat = fp.flatten(mlp())
    swa = fp.SWA(flat, every=3)
    for call in range(1, 8):
        flat.fill_(call)
        swa.update()
    assert swa.count == 2 and (swa.weights.tensor == 4.5).all()


@pytest.mark.parametrize("saved_after", [0, 2])
def test_a_resumed_run_is_the_unbroken_one(tmp_path, saved_after):
    samples, unbroken, resumed = [convnet() for _ in range(4)], fp.SWA(convnet()), fp.SWA(convnet())
    for index, sample in enumerate(samples):
        if index == saved_after:
            torch.save(unbroken.state_dict(), tmp_path / "swa.pt")
            resumed.load_state_dict(torch.load(tmp_path / "swa.pt"))
        for swa in (unbroken, resumed)[: 1 + (index >= saved_after)]:
            swa.update(sample, weight=index + 0.3)
    assert_same(resumed.weights, unbroken.weights)


@pytest.mark.parametrize("weight", [-1, math.nan, math.inf])
def test_a_bad_weight_is_refused(weight):
    swa = fp.SWA(mlp())
    with pytest.raises(ValueError, match="not a finite number of at least 0"):
        swa.update(weight=weight)
    assert swa.count == 0
