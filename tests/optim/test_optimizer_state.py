"""An optimizer's state: saved, loaded, exchanged with torch.optim, edited and copied."""

import copy
import io
from pathlib import Path

import pytest
import torch
from optimizing import SHAPES, assert_agree, every_case, groups, reference, torch_cases, train, twins
from support import assert_same, bag, mlp, state_of
from torch import nn

import flatparams as fp


@torch_cases
def test_state_dicts_go_both_ways(device, name, options):
    ours, theirs = twins(device=device)
    fp.flatten(ours)
    makers = [getattr(fp.optim, name), reference(name)]
    straight = reference(name)(groups(theirs), **options)
    optimizer = None
    for turn in range(3):
        previous, optimizer = optimizer, makers[turn % 2](groups(ours), **options)
        if previous:
            optimizer.load_state_dict(copy.deepcopy(previous.state_dict()))
        train([(ours, optimizer), (theirs, straight)], range(3 * turn, 3 * turn + 3))
    assert_agree(name, ours, theirs, 9)
    for a, b in zip(ours, theirs):
        assert optimizer.state[a].keys() - {"step"} == straight.state[b].keys() - {"step"}


@every_case
@pytest.mark.parametrize("state_dtype", [None, torch.bfloat16])
def test_resumes_bit_for_bit_in_bfloat16(device, name, options, state_dtype):
    ours, theirs = twins(dtype=torch.bfloat16, device=device)
    first, straight = (getattr(fp.optim, name)(model, **options, state_dtype=state_dtype) for model in (ours, theirs))
    train([(ours, first), (theirs, straight)], range(2), missing=True)
    file = io.BytesIO()
    torch.save(first.state_dict(), file)
    file.seek(0)
    resumed = getattr(fp.optim, name)(fp.flatten(ours), **options)
    resumed.load_state_dict(torch.load(file))
    train([(ours, resumed), (theirs, straight)], range(2, 5), missing=True)
    assert_same(ours, theirs)
    for key, value in resumed.state[ours[0]].items():
        exact = not value.ndim or (options.get("centered") and key in ("square_avg", "grad_avg"))
        assert value.dtype == (state_dtype if state_dtype and not exact else torch.float32), key


def test_groups_and_state_can_be_edited_between_steps():
    ours, theirs = twins()
    pairs = (ours, fp.optim.Adam(list(ours)[:2], lr=0.1)), (theirs, torch.optim.Adam(list(theirs)[:2], lr=0.1))
    edits = [
        lambda model, optimizer: optimizer.add_param_group({"params": [model[2]], "lr": 0.2}),
        lambda model, optimizer: optimizer.state[model[0]].update(exp_avg=torch.ones(11, 3).T),
        lambda model, optimizer: optimizer.state[model[1]].update(step=torch.tensor(7.0)),
        lambda model, optimizer: setattr(optimizer.state[model[1]]["exp_avg_sq"], "data", torch.ones(65, 2)),
        lambda model, optimizer: optimizer.state.pop(model[2]),
        lambda model, optimizer: optimizer.param_groups[1]["params"].append(model[3]),
        lambda model, optimizer: optimizer.param_groups[0].update(amsgrad=False, maximize=True),
        lambda model, optimizer: fp.flatten(model),
        lambda model, optimizer: optimizer.state.clear(),
    ]
    for step, edit in enumerate(edits):
        train(pairs, [step])
        for pair in pairs:
            edit(*pair)
    train(pairs, [20])
    assert_agree("Adam", ours, theirs, 10)


def test_follows_a_model_whose_parameters_are_replaced():
    ours, theirs = twins()
    pairs = (ours, fp.optim.Adam(ours, lr=0.1)), (theirs, torch.optim.Adam(theirs.parameters(), lr=0.1))
    train(pairs, [0])
    ours.load_state_dict(state_of(ours), assign=True)
    train(pairs, [1])
    assert_agree("Adam", ours, theirs, 2)


@pytest.mark.parametrize(
    ("other", "make"), [(mlp(9), torch.optim.Adam), (mlp()[0], torch.optim.Adam), (mlp(), torch.optim.RMSprop)]
)
def test_a_foreign_state_dict_changes_nothing(other, make):
    model = mlp()
    optimizer, foreign = fp.optim.Adam(model), make(other.parameters(), lr=0.5)
    train([(model, optimizer), (other, foreign)], [0])
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match="for another"):
        optimizer.load_state_dict(foreign.state_dict())
    assert_same(optimizer.state_dict()["state"], before["state"])
    assert optimizer.state_dict()["param_groups"] == before["param_groups"]


def test_a_copied_optimizer_drives_the_copied_model():
    model = bag(*SHAPES)
    optimizer = fp.optim.NAdam(model)
    train([(model, optimizer)], [0])
    twin, its_optimizer = copy.deepcopy((model, optimizer))
    train([(model, optimizer), (twin, its_optimizer)], [1, 2])
    assert_same(twin, model)


@pytest.mark.parametrize("name", ["LAMB", "Lion"])
def test_timms_state_dicts_load(name):
    """Its LAMB keeps the count in the groups."""
    ours, theirs = twins()
    first, straight = reference(name)(groups(ours)), reference(name)(groups(theirs))
    train([(ours, first), (theirs, straight)], range(3))
    resumed = getattr(fp.optim, name)(groups(ours))
    resumed.load_state_dict(first.state_dict())
    train([(ours, resumed), (theirs, straight)], range(3, 5))
    assert_agree(name, ours, theirs, 2)


def test_loading_copies_the_state():
    ours, theirs = twins()
    first, second = fp.optim.Adam(ours), fp.optim.Adam(theirs)
    train([(ours, first)], [0])
    second.load_state_dict(first.state_dict())
    before = copy.deepcopy(first.state_dict()["state"])
    train([(theirs, second)], [1])
    assert_same(first.state_dict()["state"], before)


def test_a_state_dict_of_format_1_still_resumes():
    """Each entry holds a state dict with the weights of that time, the next gradients, and the weights after them."""
    for name, saved in torch.load(Path(__file__).parents[1] / "fixtures" / "optimizers-format-1.pt").items():
        model = nn.ParameterList(saved["before"])
        optimizer = getattr(fp.optim, name)(model)
        optimizer.load_state_dict(saved["optimizer"])
        for parameter, gradient in zip(model, saved["gradients"]):
            parameter.grad = gradient
        optimizer.step()
        assert_agree(name, model, nn.ParameterList(saved["after"]), 1)


def test_a_later_format_is_refused():
    optimizer = fp.optim.Adam(mlp())
    saved = optimizer.state_dict()
    saved["param_groups"][0]["format"] = 3
    with pytest.raises(ValueError, match="newer flatparams"):
        optimizer.load_state_dict(saved)


def quantized(entry):
    return {"step": 1, "quantization": {"state1": entry["exp_avg"].byte(), "state2": entry["exp_avg_sq"].byte()}}


@pytest.mark.parametrize(
    ("edit", "options"),
    [
        (quantized, {}),
        (lambda entry: entry | {"exp_avg": entry["exp_avg"].to(torch.int8)}, {}),
        (lambda entry: {"step": 1, "exp_avg": entry["exp_avg"]}, {}),
        (dict, {"corrected_weight_decay": True}),
        (dict, {"correct_bias": False}),
    ],
)
def test_state_or_options_that_would_be_lost_are_refused(edit, options):
    model = mlp()
    train([(model, stock := torch.optim.AdamW(model.parameters()))], [0])
    saved, optimizer = stock.state_dict(), fp.optim.AdamW(model)
    saved["state"] = {number: edit(entry) for number, entry in saved["state"].items()}
    saved["param_groups"][0].update(options)
    with pytest.raises(ValueError, match="for another optimizer"):
        optimizer.load_state_dict(saved)
    assert not optimizer.state


@pytest.mark.parametrize("package", [fp.optim, torch.optim])
def test_lookahead_resumes(package):
    lookahead = pytest.importorskip("timm.optim").Lookahead
    ours, theirs = twins()
    first, straight = lookahead(package.AdamW(ours.parameters()), k=2), lookahead(torch.optim.AdamW(theirs), k=2)
    train([(ours, first), (theirs, straight)], range(3))
    resumed = lookahead(fp.optim.AdamW(ours), k=2)
    resumed.load_state_dict(first.state_dict())
    train([(ours, resumed), (theirs, straight)], range(3, 7))
    assert_agree("AdamW", ours, theirs, 7)


def test_what_a_user_keeps_in_the_state_comes_back():
    model = mlp()
    train([(model, first := fp.optim.Adam(model))], [0])
    first.state[model[0].bias]["anchor"] = torch.arange(8.0)
    (second := fp.optim.Adam(model)).load_state_dict(first.state_dict())
    assert_same(second.state[model[0].bias], first.state[model[0].bias])


def test_float16_state_is_refused_and_what_was_saved_with_it_is_widened():
    model = mlp()
    with pytest.raises(ValueError, match="bfloat16"):
        fp.optim.Adam(model, state_dtype=torch.float16)
    train([(model, first := fp.optim.Adam(model))], [0])
    first.param_groups[0]["state_dtype"] = torch.float16
    first.state[model[0].bias]["exp_avg_sq"] = torch.ones(8).half()
    (second := fp.optim.Adam(model)).load_state_dict(first.state_dict())
    for optimizer in (second, copy.deepcopy(first)):
        assert {value.dtype for entry in optimizer.state.values() for value in entry.values()} == {torch.float32}
