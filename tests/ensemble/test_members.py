"""An optimizer on `ens.stacked` against a separate run for each member, in float64."""

import copy
import gc
import io
import math
import weakref

import pytest
import torch
from support import assert_same, bytecodes, convnet, mlp
from torch import nn
from torch.optim import lr_scheduler

import flatparams as fp
from flatparams.compat.optimizers import step_hooks
from flatparams.optim.stacks.values import pick

K, RATES = 3, [1e-3, 1e-2, 3e-2]


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(7, 4), nn.Linear(4, 7)
        self.block = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)

    def forward(self, x):
        return self.head(self.block(self.tokens(x)))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(5, 2) for _ in range(3))

    def forward(self, x):
        return self.experts[int(x[0, :3].argmax())](x)


MODELS = {
    "experts": (Experts, lambda: torch.randn(K, 2, 5).double()),
    "mlp": (mlp, lambda: torch.randn(K, 6, 5).double()),
    "convnet": (convnet, lambda: torch.randn(K, 4, 3, 5, 5).double()),
    "channels_last": (
        lambda: convnet().to(memory_format=torch.channels_last),
        lambda: torch.randn(K, 4, 3, 5, 5).double(),
    ),
    "transformer": (Transformer, lambda: torch.randint(7, (K, 2, 5))),
    "sparse": (lambda: nn.Embedding(7, 2, sparse=True), lambda: torch.randint(7, (K, 3))),
}


class Trial:
    """A stack, and twins that are trained one by one. `make(params, **options)` gives an optimizer."""

    def __init__(self, make, model="mlp", device="cpu", **options):
        build, self.batch = MODELS[model]
        self.device, self.twins = device, [build().to(device, torch.float64) for _ in range(K)]
        self.ens = fp.Ensemble(copy.deepcopy(self.twins))
        self.ours = make(self.ens.stacked, **options)
        own = [{key: copy.deepcopy(pick(value, k, K)) for key, value in options.items()} for k in range(K)]
        self.theirs = [make(twin, **each) for twin, each in zip(self.twins, own)]

    def run(self, steps=3, scales=(1, 30, 0.1)):
        for _ in range(steps):
            x, scale = self.batch().to(self.device), torch.tensor(scales, dtype=torch.float64, device=self.device)
            for optimizer in (self.ours, *self.theirs):
                optimizer.zero_grad()
            (self.ens.stacked(fp.each(x)).sin().flatten(1).mean(1) @ scale).backward()
            self.ours.step()
            for k, optimizer in enumerate(self.theirs):
                (self.twins[k](x[k]).sin().mean() * scale[k]).backward()
                optimizer.step()
        return self

    def check(self, members=range(K)):
        # Adam turns the rounding of a gradient that cancels, 1e-16, into steps of lr * 1e-16 / eps.
        for k in members:
            torch.testing.assert_close(self.ens.members[k].state_dict(), self.twins[k].state_dict(), rtol=0, atol=2e-8)


@pytest.mark.parametrize("model", ["mlp", "convnet", "transformer", "channels_last"])
@pytest.mark.parametrize("name", ["SGD", "AdamW", "LAMB", "MuonAdamW"])
def test_a_stack_trains_as_separate_runs(device, name, model):
    options = {"SGD": {"momentum": 0.9}, "MuonAdamW": {"adamw_lr": fp.each(RATES[::-1])}}.get(name, {"eps": 1e-5})
    trial = Trial(getattr(fp.optim, name), model, device, lr=fp.each(RATES), max_grad_norm=1.0, **options).run(4)
    trial.check()
    torch.testing.assert_close(trial.ours.grad_norm, torch.stack([each.grad_norm for each in trial.theirs]))
    assert isinstance(trial.ours, getattr(fp.optim, name)) and len(trial.ours._runs.copies) == 1
    assert "0.001" in str(trial.ours)


def test_it_agrees_with_torchs_own_runs():
    trial = Trial(fp.optim.AdamW, lr=fp.each(RATES), weight_decay=fp.each([0, 0.1, 1]))
    trial.theirs = [
        torch.optim.AdamW(t.parameters(), lr, weight_decay=d) for t, lr, d in zip(trial.twins, RATES, [0, 0.1, 1])
    ]
    trial.run().check()


CLASSES = {name for name in fp.optim.__all__ if isinstance(getattr(fp.optim, name), type)}
OTHERS = sorted(CLASSES - {"SGD", "AdamW", "LAMB", "MuonAdamW", "RuleOptimizer", "SAM", "MeZO"})


@pytest.mark.parametrize("name", OTHERS)
def test_every_other_optimizer(device, name):
    def make(model, **options):
        optimizer = getattr(fp.optim, name)(
            [p for n, p in model.named_parameters() if name != "Muon" or "weight" in n], **options
        )
        getattr(optimizer, "train", list)()
        return optimizer

    trial = Trial(make, "sparse" if name == "SparseAdam" else "mlp", device, lr=fp.each(RATES))
    # SOAP's eigenvectors are arbitrary where a gradient has low rank, so both sides get the very same, of full rank.
    for step in range(4):
        for key, parameter in trial.ens.stacked.named_parameters():
            gradients = torch.randn_like(parameter)
            parameter.grad = gradients.to_sparse(2) if name == "SparseAdam" else gradients
            for twin, gradient in zip(trial.twins, parameter.grad.unbind()):
                twin.get_parameter(key).grad = gradient.clone()
        for optimizer in (trial.ours, *trial.theirs):
            optimizer.step()
        if step == 1:
            saved, trial.ours = trial.ours.state_dict(), make(trial.ens.stacked, lr=1.0)
            trial.ours.load_state_dict(saved)
    trial.check()
    for optimizer in (trial.ours, *trial.theirs):
        getattr(optimizer, "eval", list)()
    trial.check()


def normalized(p, g, *, lr):
    norm = fp.total(g * g).sqrt()
    p -= lr * g / norm
    return norm


def by_shape(p, g, rows=fp.state(lambda p: p.new_ones(len(p), 1) if p.ndim > 1 else None), *, lr):
    if rows is not None:
        g = g / rows.lerp_(g.square().mean(1, keepdim=True), 0.5).sqrt()
    p -= lr * g / p.numel()
    return g.norm(), p - g


def adapting(p, g, scale=fp.shared(1.0), *, lr):
    scale += fp.total(g * g)
    p -= lr * g / scale


@fp.rule(fallback=True)
def branching(p, g, m, *, lr):
    p -= lr * m.add_(g if g.sum() > 0 else -g)


@pytest.mark.parametrize("rule", [normalized, by_shape, adapting, branching])
@pytest.mark.parametrize("lr", [0.01, fp.each(RATES)])
def test_a_rule_sees_one_member(device, rule, lr):
    trial = Trial(lambda model, **options: fp.optim.RuleOptimizer(model, rule, **options), device=device, lr=lr).run()
    trial.check()
    ours, theirs = trial.ours.result, [each.result for each in trial.theirs]
    if rule is normalized:
        torch.testing.assert_close(ours, torch.stack(theirs))
    if rule is by_shape:
        torch.testing.assert_close(ours[0], torch.stack([norms for norms, _ in theirs]))
        torch.testing.assert_close(ours[1][2].to_vector(), theirs[2][1].to_vector())


@pytest.mark.parametrize("capturable", [False, True])
def test_each_engine_clips_and_skips_by_member(on, capturable):
    options = {"max_grad_norm": 1.0, "skip_nonfinite": True, "capturable": capturable}
    Trial(fp.optim.SGD, device=on, lr=fp.each(RATES), momentum=0.9, **options).run(1).run(1, (9, math.nan, 1)).check()


def test_small_steps_add_up_in_16_bits_and_differently_in_each_member():
    ens = fp.Ensemble([nn.Linear(50, 40, bias=False).bfloat16() for _ in range(2)])
    ens.tensor.fill_(1)
    optimizer = fp.optim.SGD(ens.stacked, lr=1e-3)
    ens.stacked.weight.grad = -torch.ones_like(ens.stacked.weight)
    for _ in range(100):
        optimizer.step()
    first, second = ens.tensor.float()
    assert first.mean().item() == pytest.approx(1.1, abs=0.005) and first.min() > 1 and (first != second).any()


def test_8_bit_state_is_each_members_own():
    ens = fp.Ensemble([nn.Linear(130, 70, bias=False) for _ in range(2)])
    twin, start = copy.deepcopy(ens.members[1]), ens[1].to_vector()
    ours, theirs = fp.optim.AdamW(ens.stacked, state_dtype=torch.int8), torch.optim.AdamW(twin.parameters())
    for _ in range(6):
        ens.stacked.weight.grad = torch.randn(2, 70, 130) * torch.tensor([1e4, 1e-4]).view(2, 1, 1)
        twin.weight.grad = ens.stacked.weight.grad[1].clone()
        ours.step(), theirs.step()
        ours.load_state_dict(ours.state_dict())
    moved, expected = ens[1].to_vector() - start, twin.weight.detach().flatten() - start
    assert (moved - expected).norm() < 0.07 * expected.norm()
    (entry,) = ours.state.values()
    assert sum(value.nbytes for value in entry.values()) < 2.2 * ens.tensor.numel()
    ens.copy_member(1, 0, ours)
    assert all(torch.equal(*value) for value in entry.values())


def test_globs_groups_and_values_inside_tuples():
    betas, limits = (fp.each([0.5, 0.8, 0.9]), 0.99), {"0.*": fp.each([0.1, 1, 0.01]), "*": None}
    trial = Trial(fp.optim.Adam, betas=betas)
    trial.ours = fp.optim.Adam(trial.ens.stacked, betas=betas, max_grad_norm=limits)
    trial.theirs = [
        fp.optim.Adam(twin, betas=pick(betas, k, K), max_grad_norm=limits | {"0.*": limits["0.*"][k]})
        for k, twin in enumerate(trial.twins)
    ]
    trial.run().check()


SCHEDULERS = [
    lambda optimizer, _: lr_scheduler.CosineAnnealingLR(optimizer, 4, 1e-4),
    lambda optimizer, _: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    lambda optimizer, _: lr_scheduler.LinearLR(optimizer),
    lambda optimizer, rate: lr_scheduler.OneCycleLR(optimizer, rate, 6),
]


@pytest.mark.parametrize("schedule", SCHEDULERS)
def test_schedulers_scale_each_value(schedule):
    trial = Trial(fp.optim.AdamW, lr=fp.each(torch.tensor(RATES, dtype=torch.float64)))
    schedulers = list(map(schedule, (trial.ours, *trial.theirs), (fp.each(RATES), *RATES)))
    for _ in range(4):
        trial.run(1)
        for scheduler in schedulers:
            scheduler.step()
    trial.check()


def make_adapting(model, **options):
    return fp.optim.RuleOptimizer(model, adapting, **options)


@pytest.mark.parametrize("make", [fp.optim.AdamW, fp.optim.LAMB, make_adapting])
@pytest.mark.parametrize("options", [{}, {"skip_nonfinite": True}, {"skip_nonfinite": True, "capturable": True}])
def test_a_member_that_diverges_touches_no_other(device, make, options):
    trial = Trial(make, device=device, lr=0.01, max_grad_norm=1.0, **options)
    trial.run(1, (1, math.nan, 1)).run(1).run(1, (1, math.inf, 1)).run(1)
    trial.check(range(K) if options else (0, 2))
    assert trial.ours.skipped.tolist() == [0, 2 * bool(options), 0]
    assert all(entry["step"].tolist() == [4, 2 if options else 4, 4] for entry in trial.ours.state.values())


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (fp.optim.AdamW, {"weight_decay": 1.0}),
        (fp.optim.AdamW, {"max_grad_norm": 1.0, "skip_nonfinite": True, "capturable": True}),
        (fp.optim.SGD, {"momentum": 0.9, "dampening": 0.5, "weight_decay": 0.1}),
        (fp.optim.Prodigy, {"weight_decay": 0.1}),
    ],
)
def test_a_member_that_skips_an_expert_does_not_step_it(device, make, options):
    trial = Trial(make, "experts", device, lr=0.1, **options).run(6)
    trial.check()
    for name, parameter in trial.ens.stacked.named_parameters():
        own = (theirs.state.get(twin.get_parameter(name), {}) for twin, theirs in zip(trial.twins, trial.theirs))
        assert trial.ours.state[parameter]["step"].tolist() == [entry.get("step", 0) for entry in own]


@pytest.mark.parametrize("how", ["accumulated", "two calls", "zeroed", "penalty", "weightless", "after grad()"])
def test_which_members_have_a_gradient_follows_autograd(how):
    trial = Trial(fp.optim.AdamW, "experts", lr=0.1, weight_decay=1.0)
    for _ in range(3):
        x, y = trial.batch(), trial.batch()
        sides = zip((trial.ens.stacked, *trial.twins), (fp.each(x), *x), (fp.each(y), *y), (trial.ours, *trial.theirs))
        for model, first, second, optimizer in sides:
            optimizer.zero_grad(set_to_none=how != "zeroed")
            loss, parameters = model(first).sin().sum(), list(model.parameters())
            if how == "accumulated":
                (0 * model(second)).sum().backward()
            if how == "after grad()":
                torch.autograd.grad(model(second).sum(), parameters[0], allow_unused=True)
            if how == "two calls":
                loss = loss + 0 * model(second).sum()
            if how == "penalty":
                loss = loss + parameters[0].square().sum()
            (loss * (how != "weightless")).backward()
            optimizer.step()
    trial.check()


@pytest.mark.parametrize("model", ["mlp", "transformer", "experts"])
def test_a_hook_on_a_members_parameter_sees_that_members_gradient(device, model):
    trial, seen = Trial(fp.optim.SGD, model, device, lr=0.1), ([], [])
    sides = list(zip((trial.ens.members, trial.twins), seen))
    handles = [next(models[2].parameters()).register_hook(torch.neg) for models, _ in sides]
    trial.run(2)
    for models, gradients in sides:
        for parameter in models[1].parameters():
            parameter.register_hook(lambda g: g.clamp(-0.01, 0.01))
        parameter.register_hook(gradients.append)
    trial.run(2)
    for handle in handles:
        handle.remove()
    trial.run(1).check()
    torch.testing.assert_close(*seen)


def test_a_hook_may_come_after_the_forward_but_not_wait_for_a_members_own_grad():
    ens = fp.Ensemble([nn.Linear(2, 1) for _ in range(2)])
    loss = ens.stacked(torch.ones(2)).sum()
    ens.members[1].bias.register_hook(torch.neg)
    loss.backward()
    assert ens.stacked.bias.grad.tolist() == [[1], [-1]]
    with ens.members[0].bias.register_post_accumulate_grad_hook(print), pytest.raises(RuntimeError, match="member 0"):
        ens.stacked(torch.ones(2))
    assert copy.deepcopy(ens).stacked(torch.ones(2)).requires_grad and ens.stacked(torch.ones(2)).requires_grad
    leaf = weakref.ref(ens.stacked.bias)
    del ens, loss
    gc.collect()
    assert leaf() is None


@pytest.mark.parametrize("make", [fp.optim.NAdam, make_adapting])
@pytest.mark.parametrize("how", ["state dict", "deepcopy", "reassigned"])
def test_a_run_resumes(make, how):
    trial = Trial(make, lr=fp.each(RATES), skip_nonfinite=True).run(1).run(1, (math.nan, 1, 1))
    if how == "deepcopy":
        trial.ens, trial.ours = copy.deepcopy((trial.ens, trial.ours))
    elif how == "reassigned":
        trial.ens.members[1].load_state_dict(copy.deepcopy(trial.twins[1].state_dict()), assign=True)
    else:
        torch.save(trial.ours.state_dict(), file := io.BytesIO())
        trial.ours = make(trial.ens.stacked, lr=1)
        trial.ours.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    trial.run(2).check()
    assert trial.ours.skipped.tolist() == [1, 0, 0]


def test_it_takes_over_from_torchs_optimizer_on_the_stack():
    trial = Trial(lambda model: torch.optim.AdamW(model.parameters())).run(2)
    saved, trial.ours = trial.ours.state_dict(), fp.optim.AdamW(trial.ens.stacked.parameters())
    trial.ours.load_state_dict(saved)
    trial.run(2).check()


@pytest.mark.parametrize(
    "make", [fp.optim.AdamW, make_adapting, lambda model, lr: torch.optim.Adam(model.parameters(), lr, eps=1e-5)]
)
def test_a_member_is_copied_with_its_state(make):
    trial = Trial(make, "convnet", lr=0.01).run(2)
    trial.ens.copy_member(2, 0, trial.ours)
    trial.twins[0], trial.theirs[0] = copy.deepcopy((trial.twins[2], trial.theirs[2]))
    trial.run(2).check()


def test_a_member_is_copied_with_the_state_of_its_own_parameters():
    ens, x = fp.Ensemble([mlp() for _ in range(2)]), torch.randn(4, 5)
    optimizer = fp.optim.AdamW(ens)
    for _ in range(2):
        ens.copy_member(1, 0, optimizer) if optimizer.state else None
        optimizer.zero_grad()
        ens(x).square().sum().backward()
        optimizer.step()
    assert_same(ens[0].to_vector(), ens[1].to_vector())


def test_hyperparameters_can_be_assigned_and_layers_frozen():
    trial = Trial(fp.optim.SGD, lr=0.1, momentum=fp.each([0, 0.5, 0.9])).run(2)
    trial.ours.param_groups[0]["lr"] = fp.each(RATES)
    for twin, member, optimizer, rate in zip(trial.twins, trial.ens.members, trial.theirs, RATES):
        optimizer.param_groups[0]["lr"] = rate
        twin[0].requires_grad_(False), member[0].requires_grad_(False)
    trial.run(2).check()


@pytest.mark.parametrize("adaptive", [False, True])
def test_sam_climbs_each_members_own_gradient(adaptive):
    trial = Trial(
        lambda model, lr: fp.optim.SAM(model, fp.optim.SGD, 0.5, adaptive, lr=lr), "convnet", lr=fp.each(RATES)
    )
    x = trial.batch()
    for optimizer, model, inputs in zip(
        (trial.ours, *trial.theirs), (trial.ens.stacked, *trial.twins), (fp.each(x), *x)
    ):

        def closure(model=model, inputs=inputs):
            (loss := model(inputs).sin().sum()).backward()
            return loss

        optimizer.step(closure)
    trial.check()


def test_mezo_follows_each_members_own_loss():
    ens = fp.Ensemble([nn.Linear(3, 1).double() for _ in range(K)])
    optimizer, before = fp.optim.MeZO(ens.stacked, lr=fp.each(RATES), seed=0), ens.tensor.clone()
    seen, slope = [], torch.tensor([1.0, 2.0, 3.0, 1.0], dtype=torch.float64)

    def closure():
        seen.append(ens.tensor.clone())
        return ens.stacked(slope[:3])[:, 0]

    optimizer.step(closure)
    noise = (seen[0] - before) / 1e-3
    expected = before - torch.tensor(RATES, dtype=torch.float64)[:, None] * (noise @ slope)[:, None] * noise
    torch.testing.assert_close(ens.tensor.clone(), expected)
    assert len(seen) == 2 and not torch.allclose(noise[0], noise[1])
    with pytest.raises(TypeError, match="3 members' losses"):
        optimizer.step(lambda: closure().sum())
    torch.testing.assert_close(ens.tensor.clone(), expected)


def test_an_ema_and_a_scaler_and_the_members_own_graphs():
    ens, x = fp.Ensemble([mlp() for _ in range(2)]), torch.randn(4, 5)
    ema, twin = fp.EMA(ens, decay=0.5), fp.EMA(ens, decay=0.5)
    optimizer, scaler = fp.optim.SGD(ens.stacked, lr=0.1, ema=ema), torch.amp.GradScaler("cpu")
    for _ in range(2):
        before, own = ens.tensor.clone(), ens.members[1](x).sum()
        optimizer.backward_step(ens.stacked(x).sum(), scaler=scaler)
        scaler.update()
        twin.update()
        torch.testing.assert_close(ens.tensor[:, -1].clone(), before[:, -1] - 0.4)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        own.backward()
    with ema.applied():
        average = ens.tensor.clone()
    with twin.applied():
        assert_same(ens.tensor.clone(), average)


@pytest.mark.parametrize("options", [{}, {"foreach": True}])
def test_torchs_step_on_the_stack_is_a_write_to_the_members(device, options):
    ens, x = fp.Ensemble([mlp().to(device) for _ in range(2)]), torch.randn(4, 5, device=device)
    optimizer = torch.optim.AdamW(ens.stacked.parameters(), **options)
    ens.stacked(x).sum().backward()
    own = ens.members[1](x).sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        own.backward()
    assert not step_hooks(fp.optim.SGD(mlp(), lr=0.1))


def test_torchs_optimizers_refuse_a_skipped_expert_unless_zeros_move_nothing():
    trial = Trial(lambda model: torch.optim.SGD(model.parameters(), 0.1), "experts").run()
    trial.ours = torch.optim.AdamW(trial.ens.stacked.parameters())
    trial.ens.stacked(fp.each(torch.eye(K, 5).double()[:, None])).sum().backward()
    with pytest.raises(RuntimeError, match="did not use a weight"):
        trial.ours.step()
    trial.check()


def test_bad_input_changes_nothing():
    trial = Trial(fp.optim.AdamW).run(1)
    stacked, other = trial.ens.stacked, nn.Parameter(torch.ones(3, 2))
    cases = [
        ("2 values, and there are 3", lambda: fp.optim.SGD(stacked, lr=fp.each([1, 2]))),
        ("Invalid lr", lambda: fp.optim.SGD(stacked, lr=fp.each([1, 2, -1]))),
        ("not part of one", lambda: fp.optim.SGD([other, *stacked.parameters()], lr=1)),
        ("not part of one", lambda: trial.ours.add_param_group({"params": [other]})),
        ("state_dtype cannot", lambda: fp.optim.AdamW(stacked, state_dtype=fp.each([None] * 3))),
        ("ema.update", lambda: fp.optim.AdamW(stacked, ema=fp.EMA(stacked), skip_nonfinite=True)),
        ("one number is needed", lambda: fp.optim.SGD([other], lr=fp.each([1, 2, 3]))),
        ("stack of 3", lambda: trial.ours.load_state_dict(trial.theirs[0].state_dict())),
        ("no state to copy", lambda: trial.ens.copy_member(0, 1, trial.theirs[0])),
    ]
    for message, case in cases:
        with pytest.raises((ValueError, TypeError), match=message):
            case()
    plain = fp.optim.SGD([other], lr=1)
    plain.add_param_group({"params": stacked.parameters()})
    with pytest.raises(ValueError, match="as one model"):
        plain.step()
    trial.ours.param_groups[0]["lr"] = fp.each([1, 2])
    with pytest.raises(ValueError, match="2 values"):
        trial.ours.step()
    trial.ours.param_groups[0]["lr"] = 1e-3
    trial.run(1).check()


def test_a_step_runs_no_more_python_for_more_members():
    counts = []
    for count in (2, 12):
        stacked = fp.Ensemble([mlp() for _ in range(count)]).stacked
        optimizer = fp.optim.AdamW(stacked, max_grad_norm=1.0)
        stacked(torch.randn(4, 5)).sum().backward()
        counts.append([bytecodes(optimizer.step) for _ in range(5)][-1])
    assert counts[0] == counts[1]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("of_stack", [False, True])
def test_a_diverged_member_is_replaced_in_its_average_too(of_stack, fused):
    models = [torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3)) for _ in range(3)]
    for model in models:
        model[0].bias.requires_grad_(False)
    ens, x = fp.Ensemble(models), torch.randn(3, 4, 3)
    ema = fp.EMA(ens.stacked if of_stack else ens, 0.5)
    optimizer = fp.optim.SGD(ens.stacked, lr=0.1, ema=ema if fused else None)
    x[1] = torch.nan
    ens.stacked(fp.each(x)).sin().sum().backward()
    optimizer.step()
    if not fused:
        ema.update()
    with ema.applied():
        expected = [copy.deepcopy(models[k].state_dict()) for k in (0, 2, 2)]
    with pytest.raises(ValueError, match="nothing to copy"):
        ens.copy_member(2, 1, fp.EMA(models[0]))
    ens.copy_member(2, 1, optimizer if fused else ema)
    with ema.applied():
        torch.testing.assert_close([model.state_dict() for model in models], expected, rtol=0, atol=0)
