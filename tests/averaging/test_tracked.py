"""What EMA and SWA have in common. Each test runs on both, against a float64 loop."""

import copy
import gc
import io
import math
import pickle
from pathlib import Path

import pytest
import torch
from support import Tied, assert_near, assert_same, bag, bytecodes, convnet, mlp, state_of
from torch import nn

import flatparams as fp

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(params=["EMA", "SWA"])
def kind(request):
    """Both hold the midpoint after one more update: an EMA of decay 1/2, and an SWA that has one sample."""

    def make(model, **options):
        if request.param == "EMA":
            return fp.EMA(model, 0.5, **options)
        swa = fp.SWA(model, **options)
        swa.update()
        return swa

    return make


def disturb(model):
    with torch.no_grad():
        for tensor in (*model.parameters(), *model.buffers()):
            if tensor.requires_grad or not isinstance(tensor, nn.Parameter):
                tensor += torch.rand_like(tensor) if tensor.is_floating_point() else 3
    return state_of(model)


def midpoint(a, b):
    return {name: (a[name].double() + b[name]) / 2 if b[name].is_floating_point() else b[name] for name in b}


def assert_holds(holder, expected):
    state = holder.state_dict()
    assert state.keys() == expected.keys()
    for name in state:
        assert_near(state[name], expected[name])


def reloaded(state):
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return torch.load(file)


@pytest.mark.parametrize("make", [convnet, Tied])
@pytest.mark.parametrize("wrap", [lambda model: model, fp.flatten])
def test_floating_buffers_are_averaged_and_integers_copied(on, kind, make, wrap):
    model = make().to(on)
    start, average = state_of(model), kind(wrap(model))
    assert type(average.weights) is fp.Snapshot
    assert_same(average.weights, start)
    end = disturb(model)
    average.update()
    assert_holds(average.weights, midpoint(start, end))
    assert_same(model, end)


def test_the_module_is_neither_copied_nor_moved(kind):
    class Uncopyable(nn.Linear):
        def __deepcopy__(self, memo):
            raise AssertionError

    model = Uncopyable(2, 2)
    address = model.weight.data_ptr()
    with kind(model).applied() as held:
        assert held is model and model.weight.data_ptr() == address


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_average_of_a_16_bit_model_is_float32_and_applied_to_nearest(device, kind, dtype):
    model = convnet().to(device, dtype)
    start, average = state_of(model), kind(model)
    end = disturb(model)
    average.update()
    assert average.weights.tensor.dtype == average.weights["1.running_var"].dtype == torch.float32
    with average.applied():
        assert_same(model[0].weight.data, midpoint(start, end)["0.weight"].to(dtype))
    assert_same(model, end)


@pytest.mark.parametrize(("before", "after"), [(-math.inf, -math.inf), (1, -math.inf), (math.inf, 1)])
def test_infinities_stay(on, kind, before, after):
    model = nn.Linear(1, 1, device=on)
    model.register_buffer("mask", torch.tensor(float(before), device=on))
    average = kind(model)
    model.mask.fill_(after)
    average.update()
    assert average.weights["mask"] == before + after


def test_applied_nests_and_survives_exceptions(device, kind):
    model = convnet().to(device)
    start, average = state_of(model), kind(model)
    raw = disturb(model)
    with pytest.raises(KeyboardInterrupt), average.applied():
        assert_same(model, start)
        inner = disturb(model)
        with average.applied():
            assert_same(model, start)
        assert_same(model, inner)
        with average.applied():
            raise KeyboardInterrupt
    assert_same(model, raw)
    average.update()
    assert_holds(average.weights, midpoint(start, raw))


def test_no_average_of_the_model_takes_an_applied_one_for_its_weights(kind):
    model = mlp()
    first, second = kind(model), kind(fp.flatten(model).select("2.*"))
    raw = disturb(model)
    with first.applied():
        for refused in (first.update, second.update, lambda: first.load_state_dict({})):
            with pytest.raises(RuntimeError, match="inside applied"):
                refused()
        with pytest.raises(RuntimeError, match="Save state_dict"):
            copy.deepcopy(first)
        with second.applied():
            assert_same(second.state_dict()["raw"], raw)


def test_a_checkpoint_saved_inside_applied_resumes_with_the_raw_weights(kind):
    model, resumed = convnet(), convnet()
    start, average = state_of(model), kind(model)
    raw = disturb(model)
    with average.applied(), average.applied():
        saved = reloaded({"model": model.state_dict(), "average": average.state_dict()})
    resumed.load_state_dict(saved["model"])
    again = kind(resumed)
    again.load_state_dict(saved["average"])
    assert_same(resumed, raw)
    assert_same(again.weights, start)


def test_applied_is_seen_by_autograd_and_autocast(kind):
    model, x = mlp(), torch.randn(2, 5)
    average = kind(model)
    with torch.autocast("cpu"):
        expected = model(x)
    disturb(model)
    with torch.autocast("cpu"):
        model(x)
        with average.applied():
            assert_same(model(x), expected)
    loss = model(x).sum()
    average.update()
    loss.backward(retain_graph=True)
    with average.applied(), pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def adapted():
    model = mlp()
    model[0].requires_grad_(False)
    return model


def test_frozen_weights_take_no_memory_until_they_are_unfrozen_or_written(kind):
    model = adapted()
    average = kind(model)
    with average.applied():
        average.copy_to(model)
    average.update(nn.ModuleDict({"module": model}))
    assert average.weights.names == ("2.weight", "2.bias")
    model[0].bias.requires_grad_()
    assert average.weights.names == ("0.bias", "2.weight", "2.bias")
    model[0].weight.fill_(1)
    average.update()
    model[0].weight.fill_(3)
    average.update()
    assert average.weights["0.weight"].unique().item() == (2 if type(average) is fp.EMA else 1.5)


def test_another_models_frozen_weights_are_averaged(kind):
    model, other = adapted(), adapted()
    average = kind(model)
    average.update(other)
    assert_holds(average.weights, midpoint(model.state_dict(), other.state_dict()))


def test_a_wholly_frozen_model_is_averaged(kind):
    model = mlp().requires_grad_(False)
    start, average = state_of(model), kind(model)
    model[0].bias.data += 2
    average.update()
    assert_near(average.weights["0.bias"], start["0.bias"] + 1)


@pytest.mark.parametrize("wrap", [lambda model: model, fp.flatten])
def test_copy_to_gives_a_whole_model(device, kind, wrap):
    model = adapted().to(device)
    start, average = state_of(model), kind(wrap(model))
    disturb(model)
    for target in (mlp(), state_of(mlp()), fp.flatten(mlp())):
        average.copy_to(target)
        assert_same(target, start)
    wrong = mlp()
    wrong[2] = nn.Linear(8, 4)
    before = state_of(wrong)
    with pytest.raises(ValueError, match="'2.weight' has shape"):
        average.copy_to(wrong)
    assert_same(wrong, before)
    average.copy_to()
    assert_same(model, start)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.double(),
        lambda model: model.to(memory_format=torch.channels_last),
        lambda model: model.load_state_dict(state_of(model), assign=True),
        lambda model: fp.flatten(model),
    ],
)
def test_the_average_follows_the_model(kind, change):
    model = convnet()
    start, average = state_of(model), kind(model)
    change(model)
    end = disturb(model)
    average.update()
    held = average.weights["0.weight"]
    assert (held.dtype, held.stride()) == (model[0].weight.dtype, model[0].weight.stride())
    for name, value in midpoint(start, end).items():
        assert_near(average.weights[name].float(), value)


def test_a_wrong_source_changes_nothing(kind):
    average = kind(adapted())
    before = copy.deepcopy(average.state_dict())
    with pytest.raises(ValueError, match="'2.weight' has shape"):
        average.update(mlp(9))
    after = average.state_dict()
    assert_same(after.pop("weights"), before.pop("weights"))
    assert after == before


def test_resuming_leaves_frozen_weights_out_and_takes_in_unfrozen_ones(kind):
    model = adapted()
    average = kind(model)
    disturb(model)
    average.update()
    saved = reloaded(average.state_dict())
    for resumed, names in ((adapted(), average.weights.names), (mlp(), tuple(model.state_dict()))):
        again = kind(resumed)
        resumed.load_state_dict(model.state_dict())
        again.load_state_dict(saved)
        assert again.weights.names == names
        with again.applied(), average.applied():
            assert_same(resumed, model)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.pop("calls"), "has no 'calls'"),
        (lambda state: state.update(format=2), "newer flatparams"),
        (lambda state: state.update(calls=-1), "calls=-1"),
        (lambda state: state["weights"].pop("2.bias"), "no average of '2.bias'"),
        (lambda state: state["weights"].update(extra=torch.ones(1)), "'extra'"),
        (lambda state: state["weights"].update({"2.bias": torch.ones(9)}), "'2.bias' has shape"),
        (lambda state: state.update(raw={"2.bias": torch.ones(9)}), "'2.bias' has shape"),
    ],
)
def test_a_damaged_state_dict_changes_nothing(kind, damage, message):
    model, state = mlp(), kind(mlp()).state_dict()
    start, average = state_of(model), kind(model)
    damage(state)
    with pytest.raises(ValueError, match=message):
        average.load_state_dict(state)
    assert_same(average.weights, start)
    assert_same(model, start)


def test_a_state_dict_of_the_other_kind_or_of_a_model_is_refused():
    model = mlp()
    ema, swa = fp.EMA(model), fp.SWA(model)
    for average, state in ((ema, swa), (swa, ema), (ema, model)):
        with pytest.raises(ValueError, match="not the state dict of an"):
            average.load_state_dict(state.state_dict())


@pytest.mark.parametrize("name", ["EMA", "SWA"])
def test_format_1_opens(name):
    """Both files are of this model after two updates, at weights of 1 and then of 3, saved inside `applied()` at 5."""
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.BatchNorm1d(2))
    average = getattr(fp, name)(model)
    average.load_state_dict(torch.load(FIXTURES / f"{name.lower()}-format-1.pt"))
    assert average.count == 2 and average.weights.names == ("1.weight", "1.bias")
    assert (model[1].weight == 5).all() and (average.weights.tensor == {"EMA": 1.75, "SWA": 2}[name]).all()
    average.update()
    assert (average.weights.tensor == {"EMA": 3.375, "SWA": 3}[name]).all()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda average: pickle.loads(pickle.dumps(average))])
@pytest.mark.parametrize("wrap", [lambda model: model, fp.flatten])
def test_a_copy_follows_the_copied_model(kind, duplicate, wrap):
    model = adapted()
    start, average = state_of(model), kind(wrap(model))
    twin_model, twin = duplicate((model, average))
    end = disturb(twin_model)
    twin.update()
    assert twin.weights.names == ("2.weight", "2.bias")
    assert_near(twin.weights["2.bias"], midpoint(start, end)["2.bias"])
    assert_same(average.weights["2.bias"], start["2.bias"])


def test_no_python_loop_runs_over_parameters(kind):
    def count(tensors):
        model, target = bag(*[(3,)] * tensors), bag(*[(3,)] * tensors)
        partly = nn.ModuleList([bag(*[(3,)] * tensors), bag(*[(3,)] * tensors).requires_grad_(False)])
        average, partial = kind(model), kind(partly)

        def call():
            average.update(), average.update(target), average.copy_to(target), partial.update()
            with partial.applied():
                pass

        call(), call()
        gc.collect(0)
        return bytecodes(call)

    assert count(5) == count(50)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_offloaded_average_takes_no_gpu_memory(kind, dtype):
    model = nn.Sequential(convnet(), nn.Linear(1024, 1024)).to("cuda", dtype)
    near, allocated = kind(model), torch.cuda.memory_allocated()
    far = kind(model, device="cpu")
    for _ in range(3):
        disturb(model)
        near.update()
        far.update()
    assert far.weights.tensor.is_cpu
    assert_same(far.weights, near.weights)
    with near.applied():
        expected = {name: value.cpu() for name, value in model.state_dict().items()}
    raw = {name: value.cpu() for name, value in model.state_dict().items()}
    with far.applied():
        assert torch.cuda.memory_allocated() - allocated < 1 << 20
        assert_same(model, expected)
    assert_same(model, raw)
    resumed = kind(model, device="cpu")
    resumed.load_state_dict(reloaded(near.state_dict()))
    assert resumed.weights.tensor.is_cpu
    assert_same(resumed.weights, near.weights)


@pytest.mark.cuda
@pytest.mark.parametrize(("device", "expected"), [(None, "cuda"), ("cpu", "cpu")])
def test_a_model_may_move_to_the_gpu_afterwards(kind, device, expected):
    model = convnet()
    start, average = state_of(model), kind(model, device=device)
    end = disturb(model)
    model.cuda()
    average.update()
    assert average.weights.tensor.device.type == expected
    assert_holds(average.weights, midpoint(start, end))
