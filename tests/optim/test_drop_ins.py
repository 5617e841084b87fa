"""Adafactor, Prodigy, schedule-free AdamW, AdEMAMix, CAME and SOAP against the packages that they stand in for."""

import copy
import inspect
import io
import math

import pytest
import torch
from optimizing import twins
from support import INTERPRETED, assert_near, assert_same, bag, give_gradients, state_of

import flatparams as fp

PACKAGES = {"Adafactor": "torch.optim", "Prodigy": "prodigyopt", "AdamWScheduleFree": "schedulefree"}
SHAPES = [(), (19,), (9, 7), (2, 5, 4), (4, 3, 2, 2), (4, 3, 2, 2)]
CASES = [
    ("Adafactor", {"lr": 0.1}),
    ("Adafactor", {"lr": 0.5, "beta2_decay": -0.5, "eps": (0.7, 1.0), "d": 1.1, "weight_decay": 0.1, "maximize": True}),
    ("Prodigy", {"d0": 1e-2, "weight_decay": 0.1}),
    ("Prodigy", {"d0": 1e-2, "use_bias_correction": True, "weight_decay": 0.1, "decouple": False, "growth_rate": 1.2}),
    ("Prodigy", {"d0": 1e-2, "betas": (0, 0.9), "beta3": 0.8, "safeguard_warmup": True, "d_coef": 0.7, "slice_p": 3}),
    ("AdamWScheduleFree", {"lr": 0.1}),
    ("AdamWScheduleFree", {"lr": 0.1, "weight_decay": 0.1, "warmup_steps": 4, "r": 0.5, "weight_lr_power": 1.0}),
    ("AdEMAMix", {"lr": 0.1, "weight_decay": 0.1, "betas": (0.8, 0.9, 0.99), "t_alpha_beta3": 7}),
    ("AdEMAMix", {"lr": 0.1, "weight_decay": 0.1, "weight_decouple": True, "fixed_decay": True, "maximize": True}),
    ("CAME", {"lr": 1e-3, "weight_decay": 1.0}),
    (
        "CAME",
        {"lr": 0.01, "betas": (0.5, 0.6, 0.7), "ams_bound": True, "clip_threshold": 0.9, "eps1": 0.1, "eps2": 0.1},
    ),
    ("SOAP", {"lr": 0.1, "precondition_frequency": 3, "max_precondition_dim": 8, "shampoo_beta": 0.8}),
    (
        "SOAP",
        {"lr": 0.1, "precondition_frequency": 4, "max_precondition_dim": 8, "merge_dims": True, "maximize": True}
        | {"data_format": "channels_last", "normalize_gradient": True, "correct_bias": False},
    ),
]
FIRST = dict(reversed(CASES))
every_case = pytest.mark.parametrize(("name", "options"), CASES, ids=[f"{n}{i}" for i, (n, _) in enumerate(CASES)])
every_name = pytest.mark.parametrize("name", [*sorted(FIRST), "MuonAdamW"])


def original(name):
    return getattr(pytest.importorskip(PACKAGES.get(name, "pytorch_optimizer")), name)


def started(optimizer):
    getattr(optimizer, "train", lambda: None)()
    return optimizer


def ours(name, params, **options):
    return started(getattr(fp.optim, name)(params, **FIRST.get(name, {}) | options))


def models(**options):
    pair = twins(*SHAPES, **options)
    for model in pair:
        model[-1].data = model[-1].data.contiguous(memory_format=torch.channels_last)
    return pair


def train(model, optimizer, steps, missing=False):
    """The gradients have a steady part, without which Prodigy's rate would not grow."""
    for step in steps:
        give_gradients(model, seed=step)
        for p in model:
            p.grad = torch.empty_like(p).copy_(p.grad + 1)
        if missing and step % 3 == 0:
            model[2].grad = None
        optimizer.step()


def stored(optimizer):
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    return torch.load(file)


def tensors(entry):
    """Without counts, which the packages keep in several places."""
    lists = {key: value if isinstance(value, list) else [value] for key, value in entry.items() if key != "step"}
    return {(key, at): each for key, items in lists.items() for at, each in enumerate(items) if torch.is_tensor(each)}


def assert_weights_near(model, reference, steps=10):
    for a, b in zip(model, reference):
        assert_near(a, b, steps=steps)


@every_case
def test_ten_steps_with_state_dicts_going_both_ways(device, name, options):
    model, reference = models(device=device)
    straight, optimizer = started(original(name)(reference.parameters(), **options)), None
    for turn, steps in enumerate([range(1), range(1, 4), range(4, 7), range(7, 9), range(9, 10)]):
        previous = optimizer
        optimizer = (original(name) if turn % 2 else getattr(fp.optim, name))(model.parameters(), **options)
        if previous:
            optimizer.load_state_dict(stored(previous))
        train(model, started(optimizer), steps)
        train(reference, straight, steps)
    assert_weights_near(model, reference, 100 if name == "SOAP" else 10)
    for number, entry in straight.state_dict()["state"].items():
        found, expected = tensors(optimizer.state_dict()["state"][number]), tensors(entry)
        assert {key: each.shape for key, each in found.items()} == {key: each.shape for key, each in expected.items()}
        # Rounding decides the signs of SOAP's eigenvectors, which change nothing else.
        for key in found.keys() - {("Q", axis) for axis in range(4)}:
            assert_near(found[key], expected[key], scale=expected[key].abs().max().item(), steps=100)
    kept, its = (
        sum(value.nbytes for entry in each.state.values() for value in tensors(entry).values())
        for each in (optimizer, straight)
    )
    assert kept <= its


@pytest.mark.parametrize("name", sorted(FIRST))
def test_each_engine_takes_the_originals_steps(on, name):
    model, reference = models(device=on)
    steps = range(2 if INTERPRETED else 10)  # the interpreter takes a second for a factored step
    train(model, ours(name, model), steps)
    train(reference, started(original(name)(reference.parameters(), **FIRST[name])), steps)
    assert_weights_near(model, reference, 100 if name == "SOAP" else 10)


@pytest.mark.parametrize("name", PACKAGES)
@pytest.mark.parametrize("capturable", [False, True])
def test_missing_gradients_and_a_schedule_from_zero(name, capturable):
    model, reference = models()
    pairs = (
        (model, ours(name, model, capturable=capturable)),
        (reference, started(original(name)(reference.parameters(), **FIRST[name]))),
    )
    for each, optimizer in pairs:
        for step, factor in enumerate([0, 0, 0.5, 1, 1, 0.5, 0.2, 0.1]):
            optimizer.param_groups[0]["lr"] = factor * optimizer.defaults["lr"]
            train(each, optimizer, [step], missing=True)
    assert_weights_near(model, reference)


@pytest.mark.parametrize("name", sorted(FIRST))
def test_takes_every_argument_of_its_original(name):
    """By name and by position, with the same defaults."""
    mine, its = (inspect.signature(each).parameters for each in (getattr(fp.optim, name), original(name)))
    for position, (key, argument) in enumerate(its.items()):
        if argument.kind is argument.POSITIONAL_OR_KEYWORD:
            assert list(mine)[position] == key and mine[key].default == argument.default
        elif argument.kind is argument.KEYWORD_ONLY:
            assert getattr(fp.optim, name)(bag((2,)), **{key: argument.default}).defaults[key] == argument.default


@every_name
def test_resumes_bit_for_bit_in_bfloat16(device, name):
    model, reference = twins((5,), (9, 7), (9, 7), dtype=torch.bfloat16, device=device)
    first, straight = (ours(name, each, state_dtype=torch.bfloat16) for each in (model, reference))
    train(model, first, range(3), missing=True)
    resumed = ours(name, model)
    resumed.load_state_dict(stored(first))
    model, resumed = copy.deepcopy((model, resumed))
    train(model, resumed, range(3, 6), missing=True)
    train(reference, straight, range(6), missing=True)
    assert_same(model, reference)


@every_name
@pytest.mark.parametrize("capturable", [False, True])
def test_clipping_an_ema_globs_and_skipping_equal_doing_them_by_hand(name, capturable):
    if capturable and name == "SOAP":
        with pytest.raises(ValueError, match="capturable"):
            ours(name, bag((2,)), capturable=True)
        return
    model, reference = twins((5,), (7, 7))
    ema, its_ema = fp.EMA(model, decay=0.5), fp.EMA(reference, decay=0.5)
    options = {"max_grad_norm": 1.0, "skip_nonfinite": True, "ema": ema, "capturable": capturable}
    optimizer = ours(name, model, weight_decay={"0": 0.0, "*": 0.1}, **options)
    groups = [{"params": [p], "weight_decay": decay} for p, decay in zip(reference, (0.0, 0.1))]
    for group in groups if name == "MuonAdamW" else ():
        group["use_muon"] = group["params"][0].ndim == 2
    plain = ours(name, groups)
    for step in range(5):
        give_gradients(model, reference, seed=step)
        if step in (0, 3):
            model[0].grad[0] = math.nan
        else:
            torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
            plain.step()
            its_ema.update()
        optimizer.step()
    assert optimizer.skipped == 2
    assert_weights_near(model, reference, 100)
    assert_near(ema.weights.to_vector(), its_ema.weights.to_vector(), steps=100)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *[("Adafactor", each) for each in ({"eps": 1e-3}, {"eps": (-1, 0)}, {"d": 0.5}, {"beta2_decay": 0.8})],
        *[("Prodigy", each) for each in ({"d0": 0}, {"eps": 0}, {"slice_p": 0}, {"beta3": 2})],
        *[("AdamWScheduleFree", each) for each in ({"betas": (0, 0.9)}, {"warmup_steps": -1})],
        *[("AdEMAMix", each) for each in ({"betas": (0.9, 0.99)}, {"t_alpha_beta3": -1}, {"alpha": -1})],
        *[("CAME", each) for each in ({"eps": 1e-8}, {"eps2": -1}, {"clip_threshold": 0})],
        *[("SOAP", each) for each in ({"precondition_frequency": 0}, {"shampoo_beta": -1}, {"data_format": "NHWC"})],
        *[("MuonAdamW", each) for each in ({"ns_steps": 1.5}, {"row_beta": 1}, {"adamw_lr": -1})],
    ],
    ids=str,
)
def test_invalid_hyperparameters(name, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ours(name, bag((2,), (2, 2)), **options)


@every_name
def test_adams_state_dict_is_refused(name):
    model = bag((3,), (3, 2))
    adam = torch.optim.Adam([{"params": [p]} for p in model] if name == "MuonAdamW" else model.parameters())
    train(model, adam, [0])
    with pytest.raises(ValueError, match="for another|Invalid (betas|eps)"):
        ours(name, model).load_state_dict(adam.state_dict())


def test_schedule_free_moves_between_its_two_points_as_the_package_does():
    model, reference = models()
    pairs = (model, fp.optim.AdamWScheduleFree), (reference, original("AdamWScheduleFree"))
    for each, make in pairs:
        optimizer = make([{"params": each[:3].parameters()}, {"params": each[3:].parameters(), "lr": 0.3}], lr=0.1)
        for steps in range(4), range(4, 8):
            optimizer.train()
            optimizer.train()
            train(each, optimizer, steps)
            optimizer.eval()
            optimizer.eval()
    assert_weights_near(model, reference)


def test_schedule_free_refuses_a_step_in_eval_mode():
    model = bag((3,))
    optimizer, before = fp.optim.AdamWScheduleFree(model), state_of(model)
    with pytest.raises(RuntimeError, match=r"optimizer\.train\(\)"):
        train(model, optimizer, [0])
    assert_same(model, before)
    assert optimizer.param_groups[0]["k"] == 0


def test_prodigy_waits_for_a_gradient_leaves_a_group_at_rate_zero_and_loads_a_start_of_zeros():
    model, reference = twins((4,), (3, 2), (5,))
    for each, make in (model, original("Prodigy")), (reference, original("Prodigy")):
        each[1].data.zero_()
        optimizer = make([{"params": each[:2].parameters()}, {"params": [each[2]], "lr": 0.0}], d0=0.01)
        if each is model:
            train(each, optimizer, [0])
            saved, optimizer = (
                stored(optimizer),
                fp.optim.Prodigy([{"params": g["params"]} for g in optimizer.param_groups]),
            )
            optimizer.load_state_dict(saved)
        train(each, optimizer, range(each is model, 8))
    assert_weights_near(model, reference)
    assert_same(model[2], reference[2])

    optimizer, before = fp.optim.Prodigy(model, weight_decay=1.0, d0=0.1), state_of(model)
    optimizer.zero_grad(set_to_none=False)
    optimizer.step()
    assert_same(model, before)
    assert (optimizer.param_groups[0]["k"], optimizer.param_groups[0]["d"]) == (0, 0.1)


@pytest.mark.parametrize("slice_p", [1, 3])
def test_prodigy_keeps_one_zero_for_a_parameter_that_starts_at_zero(slice_p):
    model, reference = twins((64, 64), (5,))
    for each in model, reference:
        each[0].data.zero_()
    first, straight = (
        make(each.parameters(), d0=0.01, slice_p=slice_p)
        for make, each in ((fp.optim.Prodigy, model), (original("Prodigy"), reference))
    )
    train(model, first, range(3))
    (resumed := fp.optim.Prodigy(model.parameters())).load_state_dict(stored(first))
    train(model, resumed, range(3, 6))
    train(reference, straight, range(6))
    assert_weights_near(model, reference)
    assert [each.state_dict()["state"][0]["p0"].shape for each in (first, resumed, straight)] == [()] * 3


def test_came_takes_its_authors_eps_and_state_dict():
    model, reference = models()
    options = {"lr": 1e-3, "eps": (0.1, 0.2), "weight_decay": 0.5}
    make = pytest.importorskip("came_pytorch").CAME
    first, straight = make(model.parameters(), **options), make(reference.parameters(), **options)
    train(model, first, range(4), missing=True)
    optimizer = fp.optim.CAME(model.parameters())
    optimizer.load_state_dict(stored(first))
    train(model, optimizer, range(4, 7), missing=True)
    first.load_state_dict(stored(optimizer))
    train(model, first, range(7, 10), missing=True)
    train(reference, straight, range(10), missing=True)
    assert_weights_near(model, reference)
    assert fp.optim.CAME(model, **options).defaults["eps2"] == 0.2
    assert fp.optim.CAME([{"params": model.parameters(), "eps": (0.3, 0.4)}]).param_groups[0]["eps2"] == 0.4


@pytest.mark.parametrize("other", [{"d0": 0.1}, {"d_coef": 2}, {"growth_rate": 2}, {"beta3": 0.5}, {"betas": (0, 0.5)}])
def test_prodigy_refuses_groups_that_disagree_about_its_one_estimate(other):
    model = bag((2,), (3,), (4,))
    optimizer = fp.optim.Prodigy([{"params": [model[0]]}, {"params": [model[1]], "betas": (0.5, 0.999)}])
    with pytest.raises(ValueError, match="as in the first param group"):
        optimizer.add_param_group({"params": [model[2]], **other})
    train(model, optimizer, [0])
    assert len(optimizer.state) == 2
    with pytest.raises(ValueError, match="as in the first param group"):
        fp.optim.Prodigy([{"params": [model[0]]}, {"params": [model[1]], **other}])
    with pytest.raises(ValueError, match="as in the first param group"):
        fp.optim.Prodigy(model, **{name: {"0": optimizer.defaults[name], "*": value} for name, value in other.items()})


def test_soap_goes_on_after_the_model_is_made_float64():
    model, reference = twins((4, 4), (3,))
    for each in model, reference:
        optimizer = ours("SOAP", each)
        train(each, optimizer, range(3))
        train(each.double() if each is model else each, optimizer, range(3, 5))
    assert_weights_near(model.float(), reference, 100)


def test_adafactor_adapts_to_small_gradients_of_16_bit_weights():
    """With bfloat16's own epsilon, 0.008, the step would be a hundredth as long."""
    weight = torch.ones(4, 4, dtype=torch.bfloat16, requires_grad=True)
    weight.grad = torch.full_like(weight, 1e-3)
    fp.optim.Adafactor([weight], lr=0.25, rounding="nearest").step()
    assert weight.eq(0.75).all()


def test_soap_finds_in_float64_the_eigenvectors_that_float32_cannot(monkeypatch):
    def eigh(matrix, works=torch.linalg.eigh):
        if matrix.dtype == torch.float32:
            raise torch.linalg.LinAlgError("The algorithm failed to converge")
        return works(matrix)

    monkeypatch.setattr(torch.linalg, "eigh", eigh)
    model = bag((3, 3))
    train(model, optimizer := fp.optim.SOAP(model), [0])
    entry = optimizer.state_dict()["state"][0]
    rotated = entry["Q"][0].T @ entry["GG"][0] @ entry["Q"][0]
    assert_near(rotated, torch.linalg.eigvalsh(entry["GG"][0]).flip(0).diag())


@every_name
def test_a_gradient_with_a_row_and_a_column_of_zeros_or_none_but_zeros_leaves_the_weights_finite(name):
    model = bag((5, 4), (2, 2, 3, 3), (3, 2, 1, 1), (4, 4), (3,))
    optimizer = ours(name, model)
    for step in range(3):
        give_gradients(model, seed=step)
        for p in model[:3]:
            p.grad[..., 0, :] = p.grad[..., 0] = 0
        model[3].grad.zero_()
        model[4].grad.zero_()
        optimizer.step()
    assert all(p.isfinite().all() for p in model)
