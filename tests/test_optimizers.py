"""One contract for every optimizer, against its namesake in torch.optim or timm."""

import copy
import io
import math

import pytest
import timm.optim
import torch
from support import assert_near, assert_same, bag, bytecodes, give_gradients, mlp, state_of
from torch import nn

import flatparams as fp
from flatparams.kernels import cpu

SHAPES = [(3, 11), (65, 2), (4, 4), (4, 4)]
CASES = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1, "maximize": True}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "foreach": True}),
    ("Adam", {"lr": 0.1, "weight_decay": 0.1}),
    ("Adam", {"lr": 0.1, "amsgrad": True, "maximize": True, "betas": (0.3, 0.5)}),
    ("AdamW", {"lr": 0.1}),
    ("RMSprop", {}),
    ("RMSprop", {"momentum": 0.9, "centered": True, "weight_decay": 0.1, "maximize": True}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5, "weight_decay": 0.1}),
    ("Adadelta", {"weight_decay": 0.1, "maximize": True}),
    ("Adamax", {"lr": 0.1, "weight_decay": 0.1}),
    ("NAdam", {"lr": 0.1, "weight_decay": 0.1}),
    ("NAdam", {"lr": 0.1, "weight_decay": 0.1, "decoupled_weight_decay": True, "momentum_decay": 0.1}),
    ("RAdam", {"lr": 0.1, "weight_decay": 0.1}),
    ("RAdam", {"lr": 0.1, "weight_decay": 0.1, "decoupled_weight_decay": True, "betas": (0.9, 0.6)}),
    ("Muon", {"lr": 0.02}),
    ("Muon", {"lr": 0.02, "nesterov": False, "adjust_lr_fn": "match_rms_adamw"}),
    ("Lion", {"lr": 0.1, "weight_decay": 0.1, "maximize": True}),
    ("Lion", {"lr": 0.1, "caution": True}),
    ("LAMB", {"lr": 0.1, "max_grad_norm": 1.0}),
    ("LAMB", {"lr": 0.1, "max_grad_norm": None, "weight_decay": 0, "bias_correction": False, "grad_averaging": False}),
    ("LAMB", {"lr": 0.1, "max_grad_norm": None, "trust_clip": True, "caution": True, "decoupled_decay": True}),
]
every_case = pytest.mark.parametrize(
    ("name", "options"), CASES, ids=[f"{name}{i}" for i, (name, _) in enumerate(CASES)]
)
torch_cases = pytest.mark.parametrize(("name", "options"), [case for case in CASES if hasattr(torch.optim, case[0])])


def reference(name):
    return {"Lion": timm.optim.Lion, "LAMB": timm.optim.Lamb}.get(name) or getattr(torch.optim, name)


def twins(*shapes, **options):
    model = bag(*(shapes or SHAPES), **options)
    return model, copy.deepcopy(model)


def groups(model):
    return [{"params": list(model)[:2]}, {"params": list(model)[2:], "lr": 0.03}]


def train(pairs, steps, missing=False):
    for step in steps:
        for model, optimizer in pairs:
            give_gradients(model, seed=step)
            if missing and step % 2:
                model[1].grad = None
            optimizer.step()


def assert_agree(name, ours, theirs, steps):
    for a, b in zip(ours.parameters(), theirs.parameters()):
        if name == "Muon":
            # Five Newton-Schulz steps in bfloat16 leave each update, of size lr, right to a few percent.
            torch.testing.assert_close(a, b, rtol=0, atol=0.03 * 0.05 * steps)
        else:
            assert_near(a, b, steps=steps)


@every_case
def test_agrees_with_its_reference(on, name, options):
    ours, theirs = twins(device=on)
    pairs = (
        (ours, getattr(fp.optim, name)(groups(ours), **options)),
        (theirs, reference(name)(groups(theirs), **options)),
    )
    train(pairs, range(8), missing=name != "LAMB")  # timm's LAMB counts steps for a whole group
    assert_agree(name, ours, theirs, 8)


@every_case
def test_counts_on_the_device_give_the_same_steps(on, name, options):
    ours, theirs = twins(device=on)
    make = getattr(fp.optim, name)
    train([(ours, make(ours, **options, capturable=True)), (theirs, make(theirs, **options))], range(7), missing=True)
    assert_agree(name, ours, theirs, 7)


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
        assert value.dtype == (state_dtype if state_dtype and value.ndim else torch.float32), key


def test_float64(on):
    ours, theirs = twins(dtype=torch.float64, device=on)
    train([(ours, fp.optim.AdamW(ours, lr=0.1)), (theirs, torch.optim.AdamW(theirs.parameters(), lr=0.1))], range(4))
    assert_agree("AdamW", ours, theirs, 4)


def test_a_missing_gradient_changes_nothing():
    model = bag((4,), (4,))
    optimizer = fp.optim.AdamW(model, weight_decay=0.5)
    train([(model, optimizer)], [0])
    before, state, version = model[1].clone(), copy.deepcopy(optimizer.state[model[1]]), model[1]._version
    train([(model, optimizer)], [1], missing=True)
    assert_same((model[1], optimizer.state[model[1]]), (before, state))
    assert model[1]._version == version
    assert [int(optimizer.state[p]["step"]) for p in model] == [2, 1]


def test_clipping_spans_groups_and_leaves_gradients_alone(on):
    ours, theirs = twins(device=on)
    fused, plain = (
        fp.optim.SGD(groups(ours), momentum=0.9, max_grad_norm=2.0),
        torch.optim.SGD(groups(theirs), momentum=0.9),
    )
    for step in range(3):
        give_gradients(ours, theirs, seed=step)
        ours[1].grad = theirs[1].grad = None
        gradient = ours[0].grad.clone()
        fused.step()
        nn.utils.clip_grad_norm_(theirs.parameters(), 2.0)
        plain.step()
        assert_same(ours[0].grad, gradient)
    assert_agree("SGD", ours, theirs, 3)


@pytest.mark.parametrize("unscale", [False, True])
def test_grad_scaler_skips_an_infinite_step(device, unscale):
    ours, theirs = twins(device=device)
    for model, optimizer in (ours, fp.optim.Adam(ours)), (theirs, torch.optim.Adam(theirs.parameters())):
        scaler = torch.amp.GradScaler(device)
        for factor in (1.0, math.inf, 1.0):
            optimizer.zero_grad()
            scaler.scale(sum(p.square().sum() for p in model) * factor).backward()
            if unscale:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        assert optimizer.state[model[0]]["step"] == 2
        if model is ours:
            moment = optimizer.state[model[0]]["exp_avg"]
    assert_near(moment, optimizer.state[theirs[0]]["exp_avg"])
    assert_agree("Adam", ours, theirs, 2)


@pytest.mark.parametrize("name", ["AdamW", "SGD", "RAdam"])
def test_a_scheduler_works_and_never_recompiles(name):
    ours, theirs = twins()
    pairs = (ours, getattr(fp.optim, name)(groups(ours))), (theirs, reference(name)(groups(theirs)))
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=20) for _, optimizer in pairs]
    for step in range(12):
        train(pairs, [step])
        for scheduler in schedulers:
            scheduler.step()
        if step == 0:
            compiled = cpu.compile_pass.cache_info()
    assert cpu.compile_pass.cache_info() == compiled
    assert_agree(name, ours, theirs, 12)


def test_tensor_hyperparameters(device):
    ours, theirs = twins(device=device)
    lr = torch.tensor(0.1, device=device)
    pairs = (ours, fp.optim.Adam(ours, lr=lr)), (theirs, torch.optim.Adam(theirs.parameters(), lr=0.1))
    train(pairs, [0])
    pairs[1][1].param_groups[0]["lr"] = lr.fill_(0.25).item()
    train(pairs, [1])
    assert_agree("Adam", ours, theirs, 2)


def test_closures_hooks_and_accumulation():
    ours = mlp()
    theirs, x, calls = copy.deepcopy(ours), torch.randn(4, 5), []
    for model, optimizer in (ours, fp.optim.Adam(fp.flatten(ours))), (theirs, torch.optim.Adam(theirs.parameters())):
        optimizer.register_step_pre_hook(lambda *_: calls.append("pre"))
        optimizer.register_step_post_hook(lambda *_: calls.append("post"))

        def closure(model=model, optimizer=optimizer):
            optimizer.zero_grad(set_to_none=False)
            for half in x.split(2):
                model(half).square().sum().backward()
            return "loss"

        with torch.no_grad():
            assert [optimizer.step(closure) for _ in range(2)] == ["loss"] * 2
    assert calls == ["pre", "post"] * 4
    assert_agree("Adam", ours, theirs, 2)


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


@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
def test_sparse_gradients_as_in_torch(name):
    ours = nn.Embedding(6, 3, sparse=True)
    theirs = copy.deepcopy(ours)
    for model, make in (ours, getattr(fp.optim, name)), (theirs, reference(name)):
        optimizer = make(model.parameters(), lr=0.1)
        for tokens in ([1, 1, 4], [0]):
            optimizer.zero_grad()
            model(torch.tensor(tokens)).square().sum().backward()
            optimizer.step()
    assert_agree(name, ours, theirs, 2)


def test_sparse_gradients_and_complex_parameters_are_refused():
    model = nn.Sequential(nn.Embedding(6, 3, sparse=True), nn.Linear(3, 1))
    before, optimizer = state_of(model), fp.optim.AdamW(model)
    model(torch.tensor([1])).sum().backward()
    with pytest.raises(RuntimeError, match="'0.weight' has a sparse gradient"):
        optimizer.step()
    assert_same(model, before)
    assert not optimizer.state
    with pytest.raises(TypeError, match="'weight' is torch.complex64"):
        fp.optim.Adam(nn.Linear(2, 2, dtype=torch.complex64))


def test_bfloat16_weights_decay(device):
    model = nn.ParameterList([torch.ones(4096, dtype=torch.bfloat16, device=device)])
    model[0].grad = torch.zeros_like(model[0])
    optimizer = fp.optim.AdamW(model, lr=1e-3, weight_decay=0.01)
    for _ in range(1000):
        optimizer.step()
    assert model[0].double().mean().item() == pytest.approx((1 - 1e-5) ** 1000, abs=5e-4)


@pytest.mark.parametrize(
    "options",
    [
        *({"lr": -1}, {"lr": math.nan}, {"lr": torch.ones(2)}, {"eps": -1}, {"betas": (1.0, 0.9)}, {"betas": (0.9,)}),
        *(
            {"weight_decay": -1},
            {"differentiable": True},
            {"rounding": "up"},
            {"state_dtype": torch.int8},
            {"max_grad_norm": 0},
        ),
    ],
)
def test_invalid_hyperparameters(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        fp.optim.AdamW(mlp(), **options)
    optimizer = fp.optim.AdamW(mlp())
    with pytest.raises(ValueError, match=next(iter(options))):
        optimizer.add_param_group({"params": mlp().parameters(), **options})
    assert len(optimizer.param_groups) == 1


def test_a_misspelt_option_and_a_vector_for_muon_are_refused():
    with pytest.raises(TypeError, match="max_norm"):
        fp.optim.AdamW(mlp(), max_norm=1)
    with pytest.raises(ValueError, match="0.bias has shape"):
        fp.optim.Muon(mlp())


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


def heavy_ball(p, g, velocity, unused, *, lr=0.1, decay, step):
    velocity.mul_(0.9).add_(g + decay * p)
    p -= lr / step * velocity


def test_rule_optimizer_with_globs():
    ours = mlp()
    theirs = copy.deepcopy(ours)
    optimizer = fp.optim.RuleOptimizer(ours, heavy_ball, decay={"*.bias": 0.0, "*": 0.5})
    assert [(group["decay"], len(group["params"])) for group in optimizer.param_groups] == [(0.5, 2), (0.0, 2)]
    velocities = [torch.zeros_like(p) for p in theirs.parameters()]
    for step in (1, 2):
        give_gradients(ours, theirs, seed=step)
        optimizer.step()
        for p, velocity in zip(theirs.parameters(), velocities):
            heavy_ball(p.data, p.grad, velocity, None, decay=0.5 * (p.ndim > 1), step=step)
    assert_agree("", ours, theirs, 2)
    assert optimizer.state[ours[0].bias].keys() == {"velocity", "step"}
    with pytest.raises(TypeError, match="needs a value for 'decay'"):
        fp.optim.RuleOptimizer(ours, heavy_ball)
    with pytest.raises(ValueError, match="covers '0.weight'"):
        fp.optim.RuleOptimizer(ours, heavy_ball, decay={"*.bias": 0.0})


def test_state_that_is_rebound_and_not_written_is_an_error():
    def forgetful(p, g, m, *, lr=0.1):
        m = 0.9 * m + g
        p -= lr * m

    model = mlp()
    give_gradients(model)
    with pytest.raises(fp.RuleError, match=r"(?s)assigns to 'm'.*m = 0.9 \* m \+ g"):
        fp.optim.RuleOptimizer(model, forgetful).step()


def test_noise_differs_by_step_and_repeats_by_seed(on):
    def langevin(p, g):
        p.copy_(torch.randn_like(p))

    draws = []
    for _ in range(2):
        model = bag((50,), device=on)
        optimizer = fp.optim.RuleOptimizer(model, langevin, seed=5)
        for step in range(2):
            train([(model, optimizer)], [step])
            draws.append(model[0].tolist())
    assert draws[0] == draws[2] != draws[1] == draws[3]


def test_a_rule_that_does_not_fuse_can_run_as_a_loop():
    @fp.rule(fallback=True)
    def centred(p, g, m, *, lr=0.1, step):
        m += g - g.mean(dim=0)
        p -= lr / step * m

    ours, theirs = twins()
    optimizer, sums = fp.optim.RuleOptimizer(ours, centred, max_grad_norm=1.0), [torch.zeros_like(p) for p in theirs]
    for step in (1, 2):
        give_gradients(ours, theirs, seed=step)
        optimizer.step()
        nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        for p, m in zip(theirs, sums):
            centred.__wrapped__(p.data, p.grad, m, step=step)
    assert_agree("", ours, theirs, 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["AdamW", "LAMB", "Muon"])
def test_fused_emas_equal_step_then_update(on, name, dtype):
    ours, theirs = twins(dtype=dtype, device=on)
    for model in ours, theirs:
        model.register_buffer("level", torch.zeros(2, device=on))
    fused, apart = ([fp.EMA(model, 0.5), fp.EMA(model, 0.9, every=2, warmup=True)] for model in (ours, theirs))
    make = getattr(fp.optim, name)
    pairs = (
        (ours, make(list(ours)[1:], lr=0.1, max_grad_norm=1.0, ema=fused)),
        (theirs, make(list(theirs)[1:], lr=0.1, max_grad_norm=1.0)),
    )
    for step in range(4):
        for model in ours, theirs:
            model.level += 1
            model[0].data += 1
        train(pairs, [step], missing=True)
        for ema in apart:
            ema.update()
    assert_same(ours, theirs)
    for a, b in zip(fused, apart):
        assert_same(a.weights, b.weights)
    with pytest.raises(RuntimeError, match="updated by its optimizer"):
        fused[0].update()


def test_a_step_runs_the_same_python_for_any_number_of_parameters():
    counts = []
    for size in (10, 1000):
        model = bag(*[(3,)] * size)
        optimizer = fp.optim.AdamW(model, max_grad_norm=1.0, ema=fp.EMA(model))
        train([(model, optimizer)], range(3))
        give_gradients(model)
        counts.append((bytecodes(optimizer.step), bytecodes(optimizer.zero_grad)))
    assert counts[0] == counts[1]
    assert min(counts[0]) > 0
