import copy
import io
import math

import pytest
import torch
from support import FLOATS, Tied, assert_near, assert_same, bag, bytecodes, convnet, mlp, state_of
from torch import nn

import flatparams as fp
from flatparams.optim import MeZO


def loss_of(model):
    return sum(parameter.double().sin().sum() for parameter in model.parameters())


def weights_of(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def test_a_step_is_the_published_estimate(on):
    model, seen = mlp().to(on, torch.float64), []
    start = weights_of(model)

    def closure():
        assert not torch.is_grad_enabled()
        seen.append((weights_of(model), loss_of(model)))
        return seen[-1][1]

    loss = MeZO(model, lr=0.01, eps=0.5, weight_decay=0.1, seed=3).step(closure)
    (ahead, high), (behind, low) = seen
    z = fp.Vector(model).zero_().perturb_(1.0, seed=3).to_vector()
    assert_near(ahead, start + 0.5 * z)
    assert_near(behind, start - 0.5 * z)
    assert_near(weights_of(model), start - 0.01 * ((high - low) * z + 0.1 * start))
    assert_near(loss, (high + low) / 2)


def test_the_mean_step_follows_the_gradient_in_each_group():
    a, b = (torch.zeros(2, dtype=torch.float64, requires_grad=True) for _ in range(2))
    optimizer = MeZO([{"params": [a]}, {"params": [b], "lr": 2 / 2000, "eps": 1.5e-3}], lr=1 / 2000)
    for _ in range(2000):
        optimizer.step(lambda: a[0] - b[1])
    # Each estimate has a deviation of at most 2.1 times the learning rate, so their mean is within 0.1 of its own.
    torch.testing.assert_close(torch.cat([a, b / 2]), a.new_tensor([-1, 0, 0, 1]), rtol=0, atol=0.2)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kept_on", [None, "cpu"])
def test_200_steps_at_no_learning_rate_change_nothing(device, dtype, kept_on):
    model = mlp().to(device, dtype)
    before, optimizer = state_of(model), MeZO(model, lr=0, eps=1e-2, device=kept_on)
    for _ in range(200):
        optimizer.step(lambda: model(torch.ones(5, device=device, dtype=dtype)).sum())
    assert_same(model, before)


def test_small_perturbations_of_bfloat16_weights_are_not_lost(device):
    weight, seen = torch.ones(100_000, dtype=torch.bfloat16, device=device, requires_grad=True), []
    MeZO([weight], lr=0, eps=1e-4, seed=1).step(lambda: seen.append(weight.float()) or 0.0)
    z = fp.Vector({"0": weight.float()}).zero_().perturb_(1.0, seed=1).to_vector()
    assert ((seen[0] - seen[1]) * z).mean().item() / 2e-4 == pytest.approx(1, abs=0.1)


def test_both_evaluations_see_the_same_dropout_and_each_step_sees_new(device):
    model, masks = mlp().to(device), []
    optimizer = MeZO(model.parameters())
    for _ in range(2):
        optimizer.step(lambda: masks.append(nn.functional.dropout(torch.ones(64, device=device))) or 0.0)
    assert masks[0].equal(masks[1]) and masks[2].equal(masks[3]) and not masks[0].equal(masks[2])


def test_both_evaluations_see_the_same_dropout_inside_an_lstm(device):
    model, outputs = nn.LSTM(4, 8, 2, dropout=0.5).to(device), []
    weight = torch.zeros(1, device=device, requires_grad=True)
    optimizer = MeZO([weight])
    for _ in range(2):
        optimizer.step(lambda: outputs.append(model(torch.ones(3, 4, device=device))[0]) or 0.0)
    assert outputs[0].equal(outputs[1]) and outputs[2].equal(outputs[3]) and not outputs[0].equal(outputs[2])


@pytest.mark.parametrize("given", [lambda model: model, nn.Module.parameters, fp.flatten])
def test_batchnorm_counts_one_batch_a_step(given):
    model = convnet()
    optimizer = MeZO(given(model))
    for _ in range(3):
        optimizer.step(lambda: model(torch.randn(2, 3, 5, 5)).sum())
    assert model[1].num_batches_tracked == 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_resumes_bit_for_bit(device, dtype):
    def train(model, optimizer, steps):
        for _ in range(steps):
            optimizer.step(lambda: loss_of(model))

    model = Tied().to(device, dtype)
    optimizer, file = MeZO(model, lr=1e-3, eps=1e-2), io.BytesIO()
    train(model, optimizer, 3)
    torch.save([model.state_dict(), optimizer.state_dict()], file)
    copied = copy.deepcopy((model, optimizer))
    train(model, optimizer, 3)
    resumed = Tied().to(device, dtype)
    fresh = MeZO(resumed)
    for target, state in zip((resumed, fresh), torch.load(io.BytesIO(file.getvalue()))):
        target.load_state_dict(state)
    for pair in ((resumed, fresh), copied):
        train(*pair, 3)
        assert_same(pair[0], model)


@pytest.mark.parametrize("evaluation", [0, 1])
@pytest.mark.parametrize(
    ("outcome", "error"),
    [(KeyboardInterrupt, KeyboardInterrupt), (math.nan, ValueError), (math.inf, ValueError), (None, TypeError)]
    + [(torch.ones(2), TypeError)],
)
def test_a_failed_evaluation_leaves_the_weights_and_the_count(evaluation, outcome, error):
    model = mlp().bfloat16()
    optimizer = MeZO(model, lr=0.1, eps=0.1)
    optimizer.step(lambda: loss_of(model))
    before, outcomes = state_of(model), [1.0] * evaluation + [outcome, 1.0]

    def closure():
        if outcomes[0] is KeyboardInterrupt:
            raise KeyboardInterrupt
        return outcomes.pop(0)

    with pytest.raises(error):
        optimizer.step(closure)
    assert_same(model, before)
    assert optimizer.param_groups[0]["steps"] == 1


def test_a_step_that_fails_before_it_saves_does_not_restore_the_last_steps_weights():
    model = mlp()
    optimizer = MeZO(model, lr=0.1)
    optimizer.step(lambda: loss_of(model))
    before, optimizer.param_groups[0]["eps"] = state_of(model), [object()]
    with pytest.raises(TypeError):
        optimizer.step(lambda: loss_of(model))
    assert_same(model, before)


def test_follows_freezing_conversion_and_replaced_layers():
    model = mlp()
    optimizer = MeZO(model, lr=0.1)
    for change in (lambda: model[0].requires_grad_(False), model.double, lambda: model.__setitem__(2, nn.Linear(8, 3))):
        change()
        before = state_of(model)
        optimizer.step(lambda: loss_of(model))
        assert [name for name, value in model.state_dict().items() if not value.equal(before[name])] == [
            "2.weight",
            "2.bias",
        ]
    model.requires_grad_(False)
    with pytest.raises(ValueError, match="requires grad"):
        optimizer.step(lambda: 0.0)
    MeZO(fp.flatten(model, frozen=True), lr=0.1).step(lambda: loss_of(model))
    assert not model[0].bias.equal(before["0.bias"])


def test_schedulers_hooks_clipping_and_ema():
    model, calls = mlp().double(), []
    start, ema = weights_of(model), fp.EMA(model, decay=0.5)
    optimizer = MeZO(model, lr=1.0, max_grad_norm=0.01, ema=ema)
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    torch.optim.lr_scheduler.ConstantLR(optimizer, factor=0.5)
    optimizer.step(lambda: loss_of(model))
    assert (weights_of(model) - start).norm() == pytest.approx(0.005, rel=1e-5) and calls == [1]
    assert_near(ema.weights.to_vector(), (start + weights_of(model)) / 2)


@pytest.mark.parametrize("options", [{"eps": 0}, {"eps": math.inf}, {"lr": -1}, {"weight_decay": math.nan}])
def test_invalid_hyperparameters_are_refused(options):
    with pytest.raises(ValueError, match=f"Invalid {min(options)}"):
        MeZO(mlp(), **options)


def test_a_step_needs_a_closure():
    with pytest.raises(TypeError, match=r"step\(closure\)"):
        MeZO(mlp()).step()


def test_no_python_loop_over_parameters(device):
    def count(parameters):
        optimizer = MeZO(bag(*[(5,)] * parameters, device=device))
        for _ in range(2):
            optimizer.step(lambda: 0.0)
        return bytecodes(lambda: optimizer.step(lambda: 0.0))

    assert count(3) == count(100)
