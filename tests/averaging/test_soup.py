import copy
import math
import runpy
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_near, assert_same, bag, convnet, mlp, state_of

import flatparams as fp


def closeness(model):
    return -model[0].norm()


@given(st.integers(1, 7), st.integers(0, 2**32))
def test_it_follows_the_papers_recipe(count, seed):
    torch.manual_seed(seed)
    models = [bag((5,)) for _ in range(count)]
    values = torch.stack([model[0].detach() for model in models]).double()
    first, *others = values.norm(dim=1).argsort().tolist()
    kept = [first]
    for index in others:
        if values[[*kept, index]].mean(0).norm() <= values[kept].mean(0).norm():
            kept.append(index)
    soup = fp.greedy_soup(models, closeness)
    assert soup.kept == kept and soup.score == closeness([soup.weights["0"]])
    assert_near(soup.weights["0"], values[kept].mean(0))
    assert_same(models[0][0].data, values[0].float())


def test_sources_of_every_kind_even_views_of_the_model(on):
    models = [convnet().to(on, torch.bfloat16) for _ in range(3)]
    for index, model in enumerate(models):
        model[1].running_mean += index
        model[1].num_batches_tracked += index
    before, expected = state_of(models[1]), fp.average(models)
    sources = [models[0], models[1].state_dict(), fp.flatten(models[2]).snapshot()]
    soup = fp.greedy_soup(sources, lambda model: 1, model=models[1])
    assert soup.kept == [0, 1, 2]
    assert_same(soup.weights, expected)
    assert_same(models[1], before)


def test_a_generator_may_yield_one_model_retrained():
    model = bag((1,))
    sources = (fp.flatten(model).fill_(value) for value in (9, -1, 2))
    soup = fp.greedy_soup(sources, closeness, model=model)
    assert soup.kept == [1, 2] and soup.weights["0"] == 0.5


def test_a_diverged_source_is_left_out():
    models = [bag((2,)) for _ in range(2)]
    models[0][0].data.fill_(math.nan)
    assert fp.greedy_soup(models, closeness).kept == [1]
    with pytest.raises(ValueError, match="Every source scored NaN"):
        fp.greedy_soup(models[:1], closeness)


def test_the_model_is_whole_after_an_exception():
    models = [mlp(), mlp()]
    before, scores = copy.deepcopy(models[0]), iter([1])
    with pytest.raises(StopIteration):
        fp.greedy_soup(models, lambda model: next(scores))
    assert_same(models[0], before)


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ([], "empty"),
        (mlp(), "not one Sequential"),
        ([mlp().state_dict()], "Pass model="),
        ([mlp(), mlp(9)], "'0.weight' has shape"),
        ([mlp()[:1], mlp()], "'2.weight'"),
    ],
)
def test_bad_sources_are_refused_before_any_scoring(sources, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fp.greedy_soup(sources, pytest.fail)


@pytest.mark.slow
def test_the_example_on_a_pretrained_model():
    pytest.importorskip("timm")
    try:
        runpy.run_path(str(Path(__file__).parents[2] / "examples/model_soups.py"), run_name="__main__")
    except OSError as error:
        pytest.skip(f"needs the Hugging Face hub: {error}")
