import copy
import io
import math

import pytest
import torch
from support import FLOATS, assert_near, assert_same, bag, bytecodes, convnet, mlp, state_of
from torch import nn

import flatparams as fp
from flatparams.optim import SAM


def closure_of(model, *batches):
    def closure():
        total = 0
        for batch in batches:
            loss = model(batch).float().square().mean() / len(batches)
            loss.backward()
            total += loss.detach()
        return total

    return closure


def plain_step(model, optimizer, closure, rho, adaptive=False, perturbed=None):
    """The papers' algorithm, one parameter at a time."""
    optimizer.zero_grad()
    loss = closure()
    state = state_of(model)
    with torch.no_grad():
        scales = {p: p.abs() if adaptive else 1 for p in perturbed or model.parameters() if p.grad is not None}
        norm = torch.cat([(scale * p.grad).flatten() for p, scale in scales.items()]).norm()
        for p, scale in scales.items():
            p += rho * scale**2 * p.grad / (norm + 1e-12)
    optimizer.zero_grad()
    closure()
    model.load_state_dict(state)
    optimizer.step()
    return loss


def assert_models_near(model, twin, steps):
    for ours, theirs in zip(model.state_dict().values(), twin.state_dict().values()):
        assert_near(ours, theirs, steps=steps)


@pytest.mark.parametrize(("adaptive", "rho"), [(False, 0.1), (True, 1.0)])
def test_is_the_papers_algorithm(on, adaptive, rho):
    model, batch = mlp().to(on), torch.randn(4, 5, device=on)
    model[0].bias.requires_grad = False
    model.unused = nn.Parameter(torch.ones(2, device=on))
    twin = copy.deepcopy(model)
    options = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}
    optimizer = SAM(model, torch.optim.SGD, rho=rho, adaptive=adaptive, **options)
    reference = torch.optim.SGD(twin.parameters(), **options)
    for _ in range(2):
        expected = plain_step(twin, reference, closure_of(twin, batch), rho, adaptive)
        assert_near(optimizer.step(closure_of(model, batch)), expected)
    assert_models_near(model, twin, 2)


WAYS = {
    "module": lambda model: SAM(model, fp.optim.SGD, lr=0.1),
    "parameters": lambda model: SAM(model.parameters(), torch.optim.SGD, lr=0.1),
    "FlatParams": lambda model: SAM(fp.flatten(model), torch.optim.SGD, lr=0.1),
    "groups": lambda model: SAM([{"params": layer.parameters()} for layer in model], fp.optim.SGD, lr=0.1),
    "instance": lambda model: SAM(model.named_parameters(), torch.optim.SGD(model.parameters(), lr=0.1)),
}


@pytest.mark.parametrize("way", WAYS)
def test_batchnorm_learns_from_the_first_pass_alone_with_gradient_accumulation(device, way):
    model, batches = convnet().to(device), torch.randn(2, 4, 3, 5, 5, device=device)
    twin = copy.deepcopy(model)
    optimizer, reference = WAYS[way](model), torch.optim.SGD(twin.parameters(), lr=0.1)
    with torch.backends.cudnn.flags(enabled=False):
        for _ in range(3):
            optimizer.step(closure_of(model, *batches))
            plain_step(twin, reference, closure_of(twin, *batches), 0.05)
    assert model[1].num_batches_tracked == 6
    assert_models_near(model, twin, 3)


@pytest.mark.filterwarnings("ignore:.*global hooks")
def test_finds_modules_that_are_compiled_or_first_called_in_a_later_step():
    first, later, batch = convnet(), convnet(), torch.randn(4, 3, 5, 5)
    optimizer = SAM([*first.parameters(), *later.parameters()], fp.optim.SGD, lr=0.1)
    compiled = torch.compile(first, backend="eager", fullgraph=True)
    for model in (compiled, later, later, compiled):
        optimizer.step(closure_of(model, batch))
    assert first[1].num_batches_tracked == later[1].num_batches_tracked == 2
    assert not nn.modules.module._global_forward_pre_hooks


def test_perturbs_only_the_parameters_given():
    model, batch = mlp(), torch.randn(4, 5)
    twin = copy.deepcopy(model)
    SAM(model[2].parameters(), fp.optim.SGD(model, lr=0.1), rho=0.5).step(closure_of(model, batch))
    reference = torch.optim.SGD(twin.parameters(), lr=0.1)
    plain_step(twin, reference, closure_of(twin, batch), 0.5, perturbed=list(twin[2].parameters()))
    assert_models_near(model, twin, 1)


def test_follows_added_groups_and_unfrozen_parameters():
    model, batch = mlp(), torch.randn(4, 5)
    model[0].bias.requires_grad = False
    optimizer = SAM(model[0].parameters(), torch.optim.SGD, rho=0.5, lr=0.1)
    optimizer.step(closure_of(model, batch))
    optimizer.add_param_group({"params": model[2].parameters()})
    optimizer.step(closure_of(model, batch))
    twin = copy.deepcopy(model.requires_grad_())
    optimizer.step(closure_of(model, batch))
    plain_step(twin, torch.optim.SGD(twin.parameters(), lr=0.1), closure_of(twin, batch), 0.5)
    assert_models_near(model, twin, 1)


@pytest.mark.parametrize("dtype", FLOATS)
def test_restores_exactly(device, dtype):
    model = mlp().to(device, dtype)
    before, optimizer = state_of(model), SAM(model, fp.optim.SGD, rho=1.0, lr=0)
    for _ in range(20):
        optimizer.step(closure_of(model, torch.randn(4, 5).to(device, dtype)))
    assert_same(model, before)


def test_the_second_pass_sees_the_perturbation_inside_one_autocast_block(device):
    model, batch, losses = mlp().to(device), torch.randn(4, 5, device=device), []
    with torch.autocast(device, torch.bfloat16):
        SAM(model, fp.optim.SGD, rho=1.0, lr=0.1).step(lambda: losses.append(closure_of(model, batch)()) or 0.0)
    assert losses[1] > 1.5 * losses[0]


@pytest.mark.parametrize("overflows", [False, True])
def test_with_a_grad_scaler(device, overflows):
    model, batch = mlp().to(device), torch.randn(4, 5, device=device)
    twin, scaler = copy.deepcopy(model), torch.amp.GradScaler(device, init_scale=1024)
    model[0].bias.register_hook(lambda gradient: gradient * (math.inf if overflows else 1))

    def closure():
        loss = model(batch).square().mean()
        scaler.scale(loss).backward()
        return loss

    SAM(model, fp.optim.SGD, lr=0.1).step(closure, scaler=scaler)
    scaler.update()
    if not overflows:
        plain_step(twin, torch.optim.SGD(twin.parameters(), lr=0.1), closure_of(twin, batch), 0.05)
    assert scaler.get_scale() == (512 if overflows else 1024)
    assert_models_near(model, twin, 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("base", [fp.optim.AdamW, torch.optim.Adadelta])
def test_resumes_bit_for_bit(device, dtype, base):
    def train(model, optimizer):
        for _ in range(3):
            optimizer.step(closure_of(model, torch.ones(5, device=device, dtype=dtype)))

    model, resumed, file = mlp().to(device, dtype), mlp().to(device, dtype), io.BytesIO()
    optimizer, fresh = SAM(model, base, rho=0.3, adaptive=True), SAM(resumed, base)
    train(model, optimizer)
    torch.save([model.state_dict(), optimizer.state_dict()], file)
    copied = copy.deepcopy((model, optimizer))
    train(model, optimizer)
    for target, state in zip((resumed, fresh), torch.load(io.BytesIO(file.getvalue()))):
        target.load_state_dict(state)
    for pair in ((resumed, fresh), copied):
        train(*pair)
        assert_same(pair[0], model)


@pytest.mark.parametrize("evaluation", [0, 1])
@pytest.mark.parametrize(("factor", "error"), [("raise", KeyboardInterrupt), (math.nan, ValueError)])
def test_a_failed_evaluation_leaves_the_weights_and_the_state(evaluation, factor, error):
    model = mlp()
    optimizer = SAM(model, fp.optim.Adam, rho=1.0)
    optimizer.step(closure_of(model, torch.ones(5)))
    before, state = state_of(model), copy.deepcopy(optimizer.state_dict()["state"])
    factors = [1.0] * evaluation + [factor, 1.0]

    def closure():
        if factors[0] == "raise":
            raise KeyboardInterrupt
        return closure_of(model, torch.ones(5) * factors.pop(0))()

    with pytest.raises(error):
        optimizer.step(closure)
    assert_same(model, before)
    assert_same(optimizer.state_dict()["state"], state)


@pytest.mark.filterwarnings("error")
def test_schedulers_and_hooks_reach_the_base_also_after_loading():
    model, calls = mlp(), []
    optimizer = SAM(model, torch.optim.SGD, lr=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    optimizer.load_state_dict(optimizer.base_optimizer.state_dict())
    optimizer.step(closure_of(model, torch.ones(5)))
    scheduler.step()
    assert optimizer.base_optimizer.param_groups[0]["lr"] == 0.5 and calls == [1]


def test_bad_arguments_are_refused():
    model = mlp()
    base = torch.optim.SGD(model.parameters())
    for call, message in [
        (lambda: SAM(model, base, rho=-1), "Invalid rho"),
        (lambda: SAM(model, base, lr=1), "give lr= to it"),
        (lambda: SAM(mlp(), base), "holds none"),
        (lambda: SAM(model, base).step(), r"step\(closure\)"),
        (lambda: SAM(model, base).step(lambda: None), "must return the loss"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_no_python_loop_over_parameters(device):
    def count(parameters):
        model = bag(*[(5,)] * parameters, device=device)
        optimizer = SAM(model, fp.optim.SGD)

        def closure():
            torch.cat(tuple(model._parameters.values())).sum().backward()
            return 0.0

        for _ in range(3):
            optimizer.step(closure)
        return bytecodes(lambda: optimizer.step(closure))

    assert count(3) == count(100)
