import pytest
import torch
from adapted import adapted, assert_close, best, updates
from support import assert_same, state_of

import flatparams as fp


def linear(sources, weights=None, **options):
    return fp.merge(sources, "linear", weights=weights, **options)


@pytest.fixture(params=[linear, fp.average])
def mean(request):
    return request.param


def test_factors_are_refused_until_told(mean):
    models = [adapted(), adapted()]
    before = state_of(models[0])
    for sources in (models, list(map(state_of, models)), iter(models), list(map(fp.flatten, models))):
        with pytest.raises(ValueError, match='lora_embedding_A.*lora="updates".*lora="factors"'):
            mean(sources, out=models[0] if type(sources) is not list or sources is models else None)
    with pytest.raises(ValueError, match="lora takes"):
        mean(models, lora="update")
    assert_same(models[0], before)
    states = list(map(state_of, models))
    assert_close(mean(models, lora="factors").state_dict(), {k: (v + states[1][k]) / 2 for k, v in before.items()})
    mean(models, out=fp.flatten(models[0], frozen=True).select("*head*"))


@pytest.mark.parametrize("given", [list, iter])
def test_updates_is_the_best_fit_under_each_adapters_scale(mean, given):
    models = [adapted(lora_alpha=4), adapted(lora_alpha=3, use_rslora=True), adapted(alpha_pattern={"wide": 1})]
    each = list(map(updates, models))
    expected = {name: best(sum(w * own[name] for w, own in zip([1, 2, 5], each)) / 8, 2) for name in each[0]}
    like_first = adapted(lora_alpha=4)
    like_first.load_state_dict(mean(given(models), [1, 2, 5], lora="updates").state_dict())
    assert_close(updates(like_first), expected)
    assert_close(updates(mean(given(models), [1, 2, 5], lora="updates", out=models[1])), expected)


def test_state_dicts_and_biases(mean):
    models = [adapted(target_modules=["wide"], lora_bias=True, lora_alpha=alpha) for alpha in (4, 4, 1)]
    layers = [model.base_model.model.wide for model in models]
    expected = best((updates(models[0])["wide"] + updates(models[1])["wide"]) / 2, 2)
    bias = (2 * layers[0].lora_B.default.bias + 0.5 * layers[2].lora_B.default.bias) / 2
    models[1].load_state_dict(mean(list(map(state_of, models[:2])), lora="updates").state_dict())
    assert_close(updates(models[1])["wide"], expected)
    mean(models[::2], lora="updates", out=models[2])
    assert_close(0.5 * layers[2].lora_B.default.bias, bias)


def test_kohyas_alpha_is_the_scale(mean):
    states = [
        {"x.lora_down.weight": torch.randn(2, 5), "x.lora_up.weight": torch.randn(4, 2), "x.alpha": torch.tensor(alpha)}
        for alpha in (1, 6)
    ]

    def update(state):
        return state["x.alpha"] / 2 * state["x.lora_up.weight"] @ state["x.lora_down.weight"]

    assert_close(update(mean(states, lora="updates")), best((update(states[0]) + update(states[1])) / 2, 2))


def test_an_untrained_adapter_can_still_train(mean):
    models = [adapted(target_modules=["wide"], r=8) for _ in range(2)]
    for model in models:
        model.base_model.model.wide.lora_B.default.weight.data.zero_()
    layer = mean(models, lora="updates", out=models[0]).base_model.model.wide
    assert not layer.lora_B.default.weight.any() and torch.linalg.matrix_rank(layer.lora_A.default.weight) == 6


@pytest.mark.parametrize(
    ("method", "options"),
    [("task_arithmetic", {"weights": [1, -0.5]}), ("ties", {"density": 0.5}), ("model_stock", {}), ("slerp", {})],
)
def test_merges_are_those_of_the_updates(method, options):
    base, *models = (adapted(lora_alpha=alpha) for alpha in (2, 4, 1))
    based = method != "slerp"
    whole = fp.merge(list(map(updates, models)), method, base=updates(base) if based else None, **options)
    fp.merge(models, method, base=base if based else None, lora="updates", out=base, **options)
    assert_close(updates(base), {name: best(whole[name], 2) for name in whole.names})


def test_what_cannot_be_fitted_is_refused_before_anything_is_written(mean):
    merged, diverged = adapted(), adapted()
    merged.merge_adapter()
    diverged.base_model.model.wide.lora_B.default.weight.data[0] = torch.nan
    dora = [adapted(target_modules=["wide"], use_dora=True) for _ in range(2)]
    for models, words in (
        (dora, "DoRA"),
        ([adapted(), merged], "unmerge_adapter"),
        ([adapted(), diverged], "NaN"),
        ([adapted(), adapted(r=3)], "shape"),
        ([{"x.hada_w1_a": torch.ones(2, 2)}] * 2, "LoHa"),
        ([{"x.lora_B.weight": torch.ones(2, 2)}] * 2, "other factor"),
    ):
        before = state_of(models[0]) if hasattr(models[0], "state_dict") else dict(models[0])
        with pytest.raises(ValueError, match=words):
            mean(models, lora="updates", out=models[0])
        assert_same(models[0], before)


def test_a_diverged_adapter_of_weight_zero_has_no_part():
    good = {"q.lora_A.weight": torch.randn(2, 8), "q.lora_B.weight": torch.randn(8, 2)}
    mean = fp.average([good, {name: value * torch.nan for name, value in good.items()}], [1, 0], lora="updates")
    torch.testing.assert_close(*(each["q.lora_B.weight"] @ each["q.lora_A.weight"] for each in (mean, good)))
