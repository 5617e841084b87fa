"""What happens to a model inside `applied()` is undone, and Ctrl-C leaves nothing half done."""

import copy
import itertools
import sys

import pytest
import torch
from support import assert_same, convnet, give_gradients, mlp, state_of
from torch import nn

import flatparams as fp
from flatparams.averaging import aside


def trained():
    model = convnet()
    model[0].requires_grad_(False)
    model.register_buffer("frequencies", torch.rand(5), persistent=False)
    ema = fp.EMA(model, 0.5)
    fp.flatten(model).perturb_(1.0, seed=0)
    model(torch.randn(2, 3, 5, 5)).sum().backward()
    return model, ema


def everything(model):
    gradients = {f"{name}.grad": each.grad for name, each in model.named_parameters() if each.grad is not None}
    return {name: each.clone() for name, each in (model.state_dict() | gradients).items()} | {"": model.frequencies}


CHANGES = {
    "a frozen weight": lambda model: model[0].weight.mul_(2),
    "one frozen element, through data": lambda model: model[0].weight.data[0, 0, 0, 0].zero_(),
    "half": lambda model: model.half(),
    "half and back": lambda model: model.half().float(),
    "channels_last": lambda model: model.to(memory_format=torch.channels_last),
    "assign": lambda model: model.load_state_dict(convnet().state_dict(), assign=True),
    "a resized weight": lambda model: setattr(model[3].bias, "data", torch.ones(9)),
    "flatten": lambda model: fp.flatten(model, frozen=True),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_undone(name):
    model, ema = trained()
    before, parameters, average = everything(model), list(model.parameters()), copy.deepcopy(ema.weights)
    with ema.applied():
        CHANGES[name](model)
        ema.state_dict()
    torch.testing.assert_close(everything(model), before, rtol=0, atol=0, check_stride=True)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert_same(ema.weights, average)


def test_a_cast_in_inference_mode_leaves_trainable_weights_that_share_as_before():
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(2)))
    model[1].weight.data = model[0].weight.data
    with torch.inference_mode(), fp.EMA(model).applied():
        model.half()
    assert model[1].weight.is_set_to(model[0].weight) and not model[0].bias.is_inference()


@pytest.mark.parametrize("index", [..., (0, 0)])
def test_large_frozen_weights_are_not_copied_so_a_write_raises(monkeypatch, index):
    monkeypatch.setattr(aside, "_FROZEN_BYTES", 0)
    model, ema = trained()
    before = everything(model)
    with ema.applied():
        model.half().float()
    assert_same(everything(model), before)
    with pytest.raises(RuntimeError, match="frozen weight '0.weight' was written"), ema.applied():
        model[0].weight.data[index] += 1
    assert_same(model[3].weight.data, before["3.weight"])


def test_a_layer_that_is_taken_out_gets_its_values_back_and_is_named():
    model, ema = trained()
    before, layer = state_of(model), model[3]
    with pytest.raises(RuntimeError, match="'3.bias' was taken out"), ema.applied():
        model[3] = copy.deepcopy(layer)
    model[3] = layer
    assert_same(model, before)
    ema.update()


def test_an_average_of_a_wrapper_or_a_layer_knows_of_it():
    model = mlp()
    with fp.EMA(model).applied():
        fp.EMA(mlp()).update()
        for other in (model[0], nn.Sequential(model)):
            with pytest.raises(RuntimeError, match="inside applied"):
                fp.EMA(other).update()


def interrupts(call):
    """Runs `call` again and again, each time with Ctrl-C at a later line of this library."""
    for line in itertools.count():
        lines = itertools.count()

        def trace(frame, event, _):
            # A test of Python's own `with` machinery would prove nothing.
            if "/flatparams/" not in frame.f_code.co_filename:
                return None
            if event == "line" and next(lines) == line:  # noqa: B023
                raise KeyboardInterrupt
            return trace

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            call()
        except KeyboardInterrupt:
            yield line
        else:
            return
        finally:
            sys.settrace(previous)


def test_ctrl_c_anywhere_in_applied_restores_the_model():
    model, ema = trained()
    before = state_of(model)

    def evaluate():
        with ema.applied():
            pass

    evaluate()
    for _ in interrupts(evaluate):
        assert_same(model, before)
        assert not aside.opened


def test_ctrl_c_anywhere_in_a_soup_restores_the_model():
    models = [nn.Linear(1, 1, bias=False) for _ in range(2)]
    before = models[0].weight.item()

    def call():
        fp.greedy_soup([models[1]], lambda _: 0, model=models[0])

    call()
    for _ in interrupts(call):
        assert models[0].weight.item() == before


@pytest.mark.parametrize("kind", [lambda model: fp.EMA(model, lambda count: 1 - 1 / count), fp.SWA])
@pytest.mark.parametrize("fused", [False, True])
def test_ctrl_c_anywhere_in_an_update_counts_it_if_it_was_made(kind, fused):
    model = nn.BatchNorm1d(1).double()
    average, samples = kind(model), []
    call = fp.optim.SGD(model, lr=1, ema=average).step if fused else average.update
    give_gradients(model)

    def record():
        if average.count > len(samples):
            samples.append([model.bias.item(), model.running_mean.item()])
        held = [average.weights[name].item() for name in ("bias", "running_mean")]
        assert held == pytest.approx(torch.tensor(samples, dtype=torch.float64).mean(0).tolist())
        assert not fused or model.bias.item() == pytest.approx(-model.bias.grad.item() * len(samples))
        model.running_mean += 1

    for _ in range(3):
        call(), record()
    for _ in interrupts(call):
        record()


@pytest.mark.parametrize("merged_before", [False, True])
def test_merging_an_adapter_is_undone(merged_before):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
    model, x = peft.get_peft_model(nn.Sequential(nn.Linear(4, 4)), config), torch.randn(3, 4)
    ema = fp.EMA(model, 0.5)
    fp.flatten(model).perturb_(1.0, seed=0)
    if merged_before:
        model.merge_adapter()
    expected = model(x)
    with ema.applied():
        (model.unmerge_adapter if merged_before else model.merge_adapter)()
    assert model.base_model.model[0].merged == merged_before
    assert_same(model(x), expected)
