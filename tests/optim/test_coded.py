"""8-bit state. A step from it must be the float step from its decoded values, and its bytes must be as documented."""

import copy
import io
import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import FORCED
from optimizing import CASES
from support import INTERPRETED, assert_near, bag, give_gradients
from torch import nn

import flatparams as fp
from examples import published_optimizers as published
from flatparams.optim import decoded_state

INT8 = {"state_dtype": torch.int8}
# Blocks of 128 in rows, of 32, across rows with a short last one, and a tensor that is too small.
SHAPES = [(33, 128), (43, 96), (67, 65), (7, 5)]
FIXTURE = Path(__file__).parents[1] / "fixtures" / "optimizer-format-2.pt"


def by_the_manual(tensor, shape):
    """The values of 8-bit state, and the step between the bits of neighbouring ones."""
    blocks = tensor.cpu().numpy().view(np.uint8).reshape(-1, tensor.shape[-1])
    header, codes = blocks[:, :4].copy().view("<u4"), blocks[:, 4:].astype(np.uint32)
    signed, shift, offset = header & 1, header >> 1 & 31, header >> 8 << 8
    steps, sign = np.where(signed, codes % 128, codes), signed * (codes // 128)
    bits = (np.where(steps, offset + (steps << shift), 0) | sign << 31).astype(np.uint32)
    parts = bits.view(np.float32), np.broadcast_to(1 << shift.astype(np.int64), bits.shape).copy()
    return (torch.from_numpy(part).flatten()[: math.prod(shape)].view(shape) for part in parts)


def assert_rounded(tensor, exact):
    """Each value is a neighbour of the exact one, unless that is below its block's range."""
    exact = exact.cpu().float()
    values, step = by_the_manual(tensor, exact.shape)
    allowed = exact.abs() * step * 2.0**-23 + exact.abs().max() * 2.0**-15
    assert ((values - exact).abs() <= allowed).all()


def assert_steps_as_floats(make, model, steps=2, gradients=give_gradients):
    """Returns the optimizer with 8-bit state."""
    twin = copy.deepcopy(model)
    ours, floats = make(model, **INT8), make(twin)
    for step in range(steps):
        for each, optimizer in ((model, ours), (twin, floats)):
            gradients(each, seed=step)
            torch.manual_seed(step)
            optimizer.step()
        for a, b in zip(model.parameters(), twin.parameters()):
            assert_near(a, b, steps=4)
            b.data.copy_(a)
            for key, value in ours.state[a].items():
                if value.dtype is torch.int8:
                    assert_rounded(value, floats.state[b][key])
                floats.state[b][key].copy_(decoded_state(ours, a)[key])
    assert any(value.dtype is torch.int8 for entry in ours.state.values() for value in entry.values())
    return ours


def keeps(p, g, kept):
    kept.copy_(g)


def stored(values, device="cpu"):
    weight = torch.zeros_like(values, device=device, requires_grad=True)
    weight.grad = values.to(device)
    optimizer = fp.optim.RuleOptimizer([weight], keeps, **INT8)
    optimizer.step()
    return optimizer, weight


def saved_and_opened(optimizer):
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    return torch.load(file)


def train(model, optimizer, steps):
    for step in steps:
        give_gradients(model, seed=step)
        optimizer.step()


def awkward_values():
    values = torch.randn(40, 128) * 10 ** torch.linspace(-36, 36, 40)[:, None]
    values[::2].abs_()
    values[::3] *= 10 ** -(torch.rand(14, 128) * 12)
    values[::5] = 1 + torch.rand(8, 128) * 1e-4
    values[7], values[8, ::2], values[10, 5] = 0, 0, 1e-44
    return values.flatten()[:-3]


# The codec


def test_every_engine_writes_the_same_bytes_and_they_are_as_documented(on):
    values = awkward_values()
    optimizer, weight = stored(values, on)
    tensor = optimizer.state[weight]["kept"]
    decoded, step = by_the_manual(tensor, values.shape)
    assert tensor.shape == (40, 132)
    assert torch.equal(decoded_state(optimizer, weight)["kept"].cpu(), decoded)
    blocks = nn.functional.pad(values, (0, 3)).view(40, 128)
    top, signed = (each.repeat_interleave(128)[:-3] for each in (blocks.abs().amax(1), (blocks < 0).any(1)))
    inside = values.abs().double() > (top.double() * torch.where(signed, 2.0**-15, 2.0**-31)).clamp(min=2.0**-126)
    assert ((decoded.view(torch.int32) - values.view(torch.int32)).abs() < step)[inside].all()
    assert (decoded[values == 0] == 0).all()
    assert (decoded[~signed & (values >= 2.0**-126)] > 0).all()
    with fp.engine("eager"):
        other, its_weight = stored(values)
    assert torch.equal(tensor.cpu(), other.state[its_weight]["kept"])


def test_decoded_values_are_stored_as_they_are():
    optimizer, weight = stored(awkward_values())
    weight.grad = once = decoded_state(optimizer, weight)["kept"]
    optimizer.step()
    assert torch.equal(decoded_state(optimizer, weight)["kept"], once)


def test_what_is_not_finite_stays_so_and_keeps_to_its_block(on):
    values = torch.rand(32, 128) + 1
    values[0, 3], values[1, 4] = math.inf, -math.inf
    values.view(torch.int32)[2, 5] = 0x7FFFFFFF
    optimizer, weight = stored(values, on)
    decoded = decoded_state(optimizer, weight)["kept"].cpu()
    assert (decoded[0, 3], decoded[1, 4], decoded[2, 5].isnan()) == (math.inf, -math.inf, True)
    torch.testing.assert_close(decoded[3:], values[3:], rtol=2**-7, atol=0)


def test_rounding_is_unbiased():
    values = torch.randn(32, 128).sign() * 10 ** (torch.rand(32, 128) * 4)
    (optimizer, weight), total = stored(values), torch.zeros(32, 128, dtype=torch.float64)
    for _ in range(300):
        optimizer.step()
        total += decoded_state(optimizer, weight)["kept"]
    assert (total / 300 / values - 1).abs().max() < 2e-3  # one rounding is off by up to an eighth


@pytest.mark.parametrize("kind", ["tiny", "heavy tails", "uneven scales", "outliers", "rare rows"])
def test_adamw_moves_as_with_float_state(kind):
    shape = 64, 64
    drift, uneven = torch.randn(shape) * 0.3, 10 ** (torch.rand(shape) * 4 - 4)
    outliers = torch.where(torch.rand(shape) < 0.01, 300, 1)
    weights = [torch.zeros(shape).flatten().requires_grad_() for _ in range(2)]
    optimizers = fp.optim.AdamW(weights[:1], **INT8), torch.optim.AdamW(weights[1:])
    for _ in range(600):
        noise = torch.distributions.StudentT(2.0).sample(shape) if kind == "heavy tails" else torch.randn(shape)
        scales = {"tiny": 1e-6, "uneven scales": uneven, "outliers": outliers, "rare rows": torch.rand(64, 1) < 0.02}
        for weight, optimizer in zip(weights, optimizers):
            weight.grad = ((drift + noise) * scales.get(kind, 1)).flatten()
            optimizer.step()
    error = (weights[0] - weights[1]).norm() / weights[1].norm()
    assert error < 0.07


@pytest.mark.parametrize("forced", FORCED)
def test_older_instruction_sets_write_the_same_bytes(forced, monkeypatch):
    cases = [awkward_values(), torch.randn(70, 96), torch.randn(70, 64)]
    expected = [optimizer.state[weight]["kept"] for optimizer, weight in map(stored, cases)]
    monkeypatch.setenv("FLATPARAMS_CPU", forced)
    with fp.engine("auto"):
        assert all(map(torch.equal, (each.state[weight]["kept"] for each, weight in map(stored, cases)), expected))


# Steps


def test_adamw_with_every_kind_of_block(on):
    optimizer = assert_steps_as_floats(fp.optim.AdamW, bag(*SHAPES, (3, 8192), device=on))
    shapes = [tuple(entry["exp_avg"].shape) for entry in optimizer.state.values()]
    assert shapes == [(33, 1, 132), (43, 3, 36), (35, 132), (7, 5), (3, 64, 132)]


OPTIONS = dict(CASES) | {name: {} for name in ("AdEMAMix", "AdamWScheduleFree", "CAME", "MuonAdamW", "Prodigy", "SOAP")}


@pytest.mark.parametrize("name", OPTIONS)
def test_every_optimizer_steps_and_resumes(name):
    def make(model, **more):
        optimizer = getattr(fp.optim, name)(model, **OPTIONS[name], **more)
        getattr(optimizer, "train", int)()
        return optimizer

    optimizer = assert_steps_as_floats(make, model := bag((67, 65)), 3)
    resumed = make(twin := copy.deepcopy(model), **INT8)
    resumed.load_state_dict(saved_and_opened(optimizer))
    train(model, optimizer, [3])
    train(twin, resumed, [3])
    assert torch.equal(model[0], twin[0])


def factored(p, g, momentum, rows=fp.state(lambda p: p.new_ones(len(p), 1)), *, lr=0.1):
    rows.lerp_(g.square().mean(1, keepdim=True), 0.1)
    momentum.lerp_(g / rows.sqrt(), 0.1)
    p -= lr * momentum / (momentum.square().mean(0) + 1e-3).sqrt()


def transposed(p, g, momentum, *, lr=0.1):
    momentum.t().mul_(0.9).add_(g.t())
    p -= lr * (momentum @ (momentum.t() @ g)) / fp.total(momentum * momentum)


def noisy(p, g, momentum, start=fp.state(torch.clone, exact=True), level=fp.state(torch.ones_like), *, lr=0.1):
    momentum.mul_(0.9).add_(g + torch.randn_like(p))
    p -= lr * (momentum + p - start) * level


@pytest.mark.parametrize("rule", [factored, transposed, noisy])
def test_rules_with_axes_stages_totals_and_noise(on, rule):
    def make(model, **options):
        return fp.optim.RuleOptimizer(model, rule, max_grad_norm=1.0, seed=1, **options)

    shapes = [(67, 65)] if INTERPRETED else [(67, 65), (301, 131), (300, 128)]
    optimizer = assert_steps_as_floats(make, bag(*shapes, device=on))
    entry = next(iter(optimizer.state.values()))
    assert {key for key, value in entry.items() if value.dtype is torch.int8} == {"momentum"}


def lookahead(p, g, momentum, slow, *, lr=1e-3, period=50, step):
    if (step - 1) % period == 0:
        p.copy_(slow.lerp_(p, 0.5 if step > 1 else 1))
    p -= lr * momentum.mul_(0.9).add_(g + 0.01 * p)


def late_average(p, g, momentum, average, *, lr=1e-3, step):
    p -= lr * momentum.lerp_(g / fp.total(g * g).sqrt(), 0.1)
    if step == 300:
        average += 0.001 * (p - average)


def sums(p, g, momentum, squares, total, rises, clock, *, lr=1e-3):
    for state, term in (squares, g * g), (total, g), (rises, g > 0), (clock, 0.1):
        state += term
    p -= lr * momentum.lerp_(g, 0.1).view(-1, 128).view_as(p) / squares.sqrt()


@fp.rule(fallback=True)
def looped_anchor(p, g, momentum, start=fp.state(torch.clone), *, lr=1e-3):
    p -= lr * momentum.lerp_(g + 0.1 * (p - start), 0.1 if g.sum() > 0 else 0.2)


def sized(
    p, g, momentum, seen=fp.state(lambda p: p > 0), start=fp.state(lambda p: p.clone() if p.numel() > 2000 else None)
):
    p -= momentum.lerp_(g if start is None else g + p - start, 0.1) * seen * 1e-3


def centred(p, g, mean, squares, *, lr=1e-3):
    p -= lr * g / (squares.lerp_(g * g, 0.01) - mean.lerp_(g, 0.01) ** 2).sqrt()


def preconditioned(p, g, momentum, *, lr=1e-3):
    p -= lr * momentum.lerp_(g, 0.1) @ torch.linalg.inv(g.T @ g + 1e-6 * torch.eye(g.shape[1]))


FLOATS = {
    lookahead: {"slow"},
    late_average: {"average"},
    sums: {"total", "rises", "clock"},
    looped_anchor: {"start"},
    sized: {"seen", "start"},
    centred: {"mean", "squares"},
    preconditioned: {"momentum"},
    published.madgrad: {"s", "start"},
    published.schedule_free_adamw: {"z"},
    published.adan: set(),
    published.lars: set(),
}


@pytest.mark.parametrize("rule", FLOATS, ids=lambda rule: rule.__name__)
def test_state_that_8_bits_would_ruin_stays_in_floats_undeclared(rule):
    """It is known before any step, as loading needs."""
    model = bag((32, 128))
    floats, ours = fp.optim.RuleOptimizer(model, rule), fp.optim.RuleOptimizer(model, rule, **INT8)
    floats._create_state()
    generator = torch.get_rng_state()
    ours.load_state_dict(floats.state_dict())
    assert {key for key, value in ours.state[model[0]].items() if value.shape == (32, 128)} == FLOATS[rule]
    assert torch.equal(torch.get_rng_state(), generator)


def test_lookahead_moves_as_with_float_state():
    twins = [copy.deepcopy(start := bag((64, 64)))]
    twins.append(copy.deepcopy(start))
    for model, options in zip(twins, ({}, INT8)):
        train(model, fp.optim.RuleOptimizer(model, lookahead, period=5, **options), range(20))
    assert torch.dist(twins[0][0], twins[1][0]) < 0.07 * torch.dist(twins[0][0], start[0])


def test_weights_kept_in_a_branch_that_opens_later_are_refused():
    def hidden(p, g, momentum, start, *, step):
        p -= momentum.lerp_(g, 0.1)
        if step * step == 400:
            start.copy_(p)

    optimizer = fp.optim.RuleOptimizer(model := bag((64, 64)), hidden, **INT8)
    train(model, optimizer, range(19))
    before = model[0].detach().clone()
    with pytest.raises(fp.RuleError, match="keeps the weights in 'start'"):
        optimizer.step()
    assert torch.equal(model[0], before)


@pytest.mark.parametrize(("name", "steps"), [("SOAP", 30), ("AdEMAMix", 2000)])
def test_errors_are_neither_amplified_nor_gathered(name, steps):
    """With all their state in 8 bits, they are off by 0.33 and 0.15."""
    mixing = torch.logspace(0, -2, 64)[:, None] * torch.linalg.qr(torch.randn(64, 64)).Q
    weights = [torch.zeros(64, 64, requires_grad=True) for _ in range(2)]
    optimizers = [getattr(fp.optim, name)([weight], **options) for weight, options in zip(weights, ({}, INT8))]
    for _ in range(steps):
        gradient = torch.randn(64, 64) @ mixing
        for weight, optimizer in zip(weights, optimizers):
            weight.grad = gradient
            optimizer.step()
    assert torch.dist(*weights) < 0.07 * weights[0].norm()


def test_a_rule_that_runs_as_a_plain_loop():
    @fp.rule(fallback=True)
    def looped(p, g, momentum, squares):
        momentum.lerp_(g, 0.1 if g.sum() > 0 else 0.2)
        squares += g * g
        p -= momentum / squares.sqrt()

    assert_steps_as_floats(lambda model, **options: fp.optim.RuleOptimizer(model, looped, **options), bag(*SHAPES))


@pytest.mark.parametrize("way", ["list", "variable", "helper", "keyword"])
def test_the_trial_does_not_call_a_rule_with_side_effects(way):
    calls, count = [], 0

    def note():
        calls.append(1)

    def listing(p, g, momentum):
        p -= momentum.lerp_(g, 0.1 if g.sum() > 0 else 0.2)
        calls.append(1)

    def counting(p, g, momentum):
        nonlocal count
        count += 1
        p -= momentum.lerp_(g, 0.1) / count

    def helped(p, g, momentum):
        p -= momentum.lerp_(g, 0.1 if g.sum() > 0 else 0.2)
        note()

    def given(p, g, momentum, *, log=note):
        p -= momentum.lerp_(g, 0.1 if g.sum() > 0 else 0.2)
        log()

    rule = {"list": listing, "variable": counting, "helper": helped, "keyword": given}[way]
    optimizer = fp.optim.RuleOptimizer(model := bag((64, 64)), fp.rule(rule, fallback=True), **INT8)
    with pytest.warns(UserWarning, match="stays in floats"):
        train(model, optimizer, range(3))
    assert len(calls) + count == 3


def test_channels_last_has_the_same_bytes(on):
    plain = nn.Conv2d(32, 20, 3, device=on)
    turned = copy.deepcopy(plain).to(memory_format=torch.channels_last)
    optimizers = [fp.optim.AdamW(model, **INT8) for model in (plain, turned)]
    for step in range(3):
        for a, b in zip(plain.parameters(), turned.parameters()):
            a.grad = torch.randn_like(a)
            b.grad = torch.empty_like(b).copy_(a.grad)
        for optimizer in optimizers:
            optimizer.step()
        if step == 1:
            plain.to(memory_format=torch.channels_last)
    assert torch.equal(plain.weight, turned.weight)
    assert torch.equal(optimizers[0].state[plain.weight]["exp_avg"], optimizers[1].state[turned.weight]["exp_avg"])


@pytest.mark.parametrize("capturable", [False, True])
def test_clipping_averaging_and_skipping_in_bfloat16(on, capturable):
    emas = []

    def make(model, **options):
        emas.append(fp.EMA(model, decay=0.5))
        options.update(max_grad_norm=1.0, ema=emas[-1], skip_nonfinite=True, capturable=capturable)
        return fp.optim.AdamW(model, lr=0.1, **options)

    model = bag((67, 65), dtype=torch.bfloat16, device=on)
    optimizer = assert_steps_as_floats(make, model)
    torch.testing.assert_close(*(ema.state_dict() for ema in emas))
    before = copy.deepcopy([model[0].data, decoded_state(optimizer, model[0])])
    model[0].grad[3, 3] = math.nan
    optimizer.step()
    torch.testing.assert_close([model[0].data, decoded_state(optimizer, model[0])], before, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["SparseAdam", "Adagrad"])
def test_sparse_rows(name):
    def gradients(model, seed):
        for table in model:
            table.zero_grad()
            table(torch.tensor([3, 70, 3, 11 + seed])).square().sum().backward()

    tables = nn.ModuleList(nn.Embedding(80, width, sparse=True) for width in (256, 100))
    optimizer = assert_steps_as_floats(getattr(fp.optim, name), tables, 3, gradients)
    assert [next(iter(entry.values())).shape[-1] for entry in optimizer.state.values()] == [132, 8]


def test_each_member_of_a_stack_runs_as_it_would_alone():
    models = [nn.Linear(65, 67) for _ in range(2)]
    alone, ensemble = copy.deepcopy(models), fp.Ensemble(models)
    optimizer, others = fp.optim.AdamW(ensemble.stacked, **INT8), [fp.optim.AdamW(model, **INT8) for model in alone]
    for _ in range(3):
        for stack, *its in zip(*(model.parameters() for model in (ensemble.stacked, *alone))):
            stack.grad = torch.randn_like(stack)
            for parameter, row in zip(its, stack.grad):
                parameter.grad = row.clone()
        for each in (optimizer, *others):
            each.step()
        optimizer.load_state_dict(saved_and_opened(optimizer))
    stack = next(ensemble.stacked.parameters())
    assert optimizer.state[stack]["exp_avg"].shape == (2, 35, 132)
    for member, (model, other) in enumerate(zip(alone, others)):
        assert torch.equal(models[member].weight, model.weight)
        assert torch.equal(
            decoded_state(optimizer, stack)["exp_avg"][member], decoded_state(other, model.weight)["exp_avg"]
        )


def test_a_resized_parameter_starts_anew():
    model = bag((64, 128))
    optimizer = fp.optim.AdamW(model, **INT8)
    train(model, optimizer, range(2))
    model[0].data, model[0].grad = torch.randn(96, 128), None
    train(model, optimizer, [2])
    assert_rounded(optimizer.state[model[0]]["exp_avg"], model[0].grad * 0.1)


def test_state_follows_state_dtype_and_what_is_put_in_by_hand():
    model = bag((64, 128))
    optimizer = fp.optim.SGD(model, momentum=1.0)
    train(model, optimizer, [0])
    entry, first = optimizer.state[model[0]], model[0].grad.clone()
    model[0].grad.zero_()
    optimizer.param_groups[0].update(INT8)
    optimizer.step()
    assert_rounded(entry["momentum_buffer"], first)
    entry["momentum_buffer"] = torch.full_like(first, 2)
    optimizer.step()
    assert entry["momentum_buffer"].dtype is torch.int8
    optimizer.param_groups[0]["state_dtype"] = None
    optimizer.step()
    assert torch.equal(entry["momentum_buffer"], torch.full_like(first, 2))


# Saving


def test_resuming_is_exact():
    model = bag(*SHAPES, dtype=torch.bfloat16)
    optimizer = fp.optim.AdamW(model, lr=0.1, **INT8)
    train(model, optimizer, range(2))
    twin, pickled = copy.deepcopy(model), copy.deepcopy((model, optimizer))
    resumed = fp.optim.AdamW(twin, **INT8)
    resumed.load_state_dict(saved_and_opened(optimizer))
    for pair in ((model, optimizer), (twin, resumed), pickled):
        train(*pair, range(2, 4))
        torch.testing.assert_close(pair[0].state_dict(), model.state_dict(), rtol=0, atol=0)
        torch.testing.assert_close(pair[1].state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)


def test_floats_load_into_8_bits_and_back():
    model = bag(*SHAPES)
    theirs, ours, floats = torch.optim.AdamW(model), fp.optim.AdamW(model, **INT8), fp.optim.AdamW(model)
    train(model, theirs, range(2))
    floats.load_state_dict(theirs.state_dict())
    ours.load_state_dict(floats.state_dict())
    floats.load_state_dict(saved_and_opened(ours))
    for parameter in list(model)[:3]:
        assert_rounded(ours.state[parameter]["exp_avg"], theirs.state[parameter]["exp_avg"])
        expected, _ = by_the_manual(ours.state[parameter]["exp_avg"], parameter.shape)
        assert torch.equal(floats.state[parameter]["exp_avg"], expected)
    groups = [optimizer.state_dict()["param_groups"][0] for optimizer in (ours, floats)]
    assert [(group["format"], group["state_dtype"]) for group in groups] == [(2, torch.int8), (1, None)]


@pytest.mark.parametrize("shapes", [((64, 128), (128, 64)), ((67, 65), (65, 67)), ((64, 2, 64), (64, 64, 2))])
def test_state_for_another_shape_is_refused(shapes):
    model = bag(shapes[0])
    optimizer = fp.optim.AdamW(model, **INT8)
    train(model, optimizer, [0])
    with pytest.raises(ValueError, match=re.escape(f"'exp_avg' of '0' is 8-bit, and not for {shapes[1]}")):
        fp.optim.AdamW(bag(shapes[1]), **INT8).load_state_dict(optimizer.state_dict())
    assigned = fp.optim.AdamW(other := bag(shapes[1]), **INT8)
    assigned.state[other[0]] = optimizer.state_dict()["state"][0]
    with pytest.raises(ValueError, match="is 8-bit, and not for"):
        train(other, assigned, [1])


def test_the_fixture_opens():
    """It is of SGD with momentum, after one step whose gradients were these sines."""
    model = bag(*SHAPES)
    optimizer = fp.optim.SGD(model, momentum=0.9)
    optimizer.load_state_dict(saved := torch.load(FIXTURE))
    assert saved["param_groups"][0]["format"] == 2
    for parameter in model:
        expected = torch.arange(parameter.numel()).sin().view_as(parameter)
        torch.testing.assert_close(optimizer.state[parameter]["momentum_buffer"], expected, rtol=1 / 8, atol=2**-15)


def test_a_gradient_that_is_sparse_within_rows_is_refused():
    model = bag((64, 128))
    optimizer, before = fp.optim.SparseAdam(model, **INT8), model[0].detach().clone()
    model[0].grad = torch.eye(64, 128).to_sparse()
    with pytest.raises(ValueError, match="cuts through the blocks"):
        optimizer.step()
    assert torch.equal(model[0], before)
