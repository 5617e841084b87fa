import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import FLOATS, INTERPRETED, Tied, assert_near, assert_same, bag, bytecodes, convnet, mlp, state_of

import flatparams as fp
from flatparams.memory.layout import Layout, Shard
from flatparams.memory.operand import Borrowed
from flatparams.memory.owned import Owned
from flatparams.merging import methods
from flatparams.merging.measuring import Pieces
from flatparams.merging.recipe import Recipe, model_of

SHAPES = [(3, 5), (0,), (), (70,)] if INTERPRETED else [(3, 5), (0,), (), (70,), (129, 33), (40_000,)]
WEIGHTS = [0.5, 1.25, 0.75]
METHODS = [name for name in methods.METHODS if name != "dare_linear"]


def family(shapes=SHAPES, count=3, dtype=torch.float32, device="cpu"):
    base = {str(index): torch.randn(shape) for index, shape in enumerate(shapes)}
    tunes = [{name: value + 0.1 * torch.randn_like(value) for name, value in base.items()} for _ in range(count)]
    return [{name: value.to(device, dtype) for name, value in state.items()} for state in (base, *tunes)]


def options(method, base, sources):
    if method == "slerp":
        return {"sources": [base, sources[-1]], "method": method, "t": 0.3}
    if method == "linear":
        return {"sources": [base, *sources], "method": method}
    return {"sources": sources, "method": method, "base": base} | ({"seed": 5} if "dare" in method else {})


def elected_mean(changes, weights):
    agrees = changes.sign() == torch.where(changes.sum(0) >= 0, 1, -1)
    return (changes * torch.tensor(weights).double()[:, None] * agrees).sum(0) / agrees.sum(0).clamp(min=1)


def ties_by_sorting(base, sources, weights, density):
    wide = torch.promote_types(base.dtype, torch.float32)
    changes = torch.stack([(source.to(wide) - base.to(wide)).flatten() for source in sources]).cpu().double()
    dropped = changes.abs().argsort(dim=1, stable=True)[:, : base.numel() - int(density * base.numel())]
    return base.cpu().double() + elected_mean(changes.scatter(1, dropped, 0), weights).view(base.shape)


@pytest.mark.parametrize("dtype", FLOATS)
def test_task_arithmetic_is_the_formula_rounded_once(on, dtype):
    base, *sources = family(dtype=dtype, device=on)
    merged = fp.merge(sources, base=base, weights=[0.5, -1, 0.25])
    for name, value in base.items():
        changes = [weight * (each[name].double() - value.double()) for weight, each in zip([0.5, -1, 0.25], sources)]
        assert merged[name].dtype == dtype
        assert_near(merged[name], value.double() + sum(changes))


@pytest.mark.parametrize("dtype", FLOATS[2:3] if INTERPRETED else FLOATS)
def test_ties_keeps_an_exact_count_of_each_tensor(on, dtype):
    base, *sources = family(dtype=dtype, device=on)
    merged = fp.merge(sources, "ties", base=base, weights=WEIGHTS, density=0.3)
    for name, value in base.items():
        assert_near(merged[name], ties_by_sorting(value, [each[name] for each in sources], WEIGHTS, 0.3))


@given(st.lists(st.integers(0, 6000), min_size=1, max_size=3), st.integers(1, 4), st.floats(0.001, 1))
def test_ties_on_changes_of_few_sizes(sizes, count, density):
    base = {str(index): torch.randn(size).round() for index, size in enumerate(sizes)}
    sources = [{name: value + torch.randn_like(value).round() for name, value in base.items()} for _ in range(count)]
    merged = fp.merge(sources, "ties", base=base, density=density)
    for name, value in base.items():
        assert_near(merged[name], ties_by_sorting(value, [each[name] for each in sources], [1] * count, density))


@pytest.mark.parametrize(
    ("method", "theirs", "density"), [("task_arithmetic", "task_arithmetic", ()), ("ties", "ties", (0.2,))]
)
def test_agrees_with_peft(device, method, theirs, density):
    merge_utils = pytest.importorskip("peft.utils.merge_utils")
    base, *sources = family(SHAPES[3:], dtype=torch.float64, device=device)
    merged = fp.merge(sources, method, base=base, weights=WEIGHTS)
    for name, value in base.items():
        changes = [each[name] - value for each in sources]
        assert_near(merged[name], value + getattr(merge_utils, theirs)(changes, value.new_tensor(WEIGHTS), *density))


def dare_masks(base, count, density, seed):
    """Each source's mask, read off a merge in which the others have no weight."""
    zeros, ones = ({name: fill(value) for name, value in base.items()} for fill in (torch.zeros_like, torch.ones_like))
    return [
        fp.merge([ones] * count, "dare", base=zeros, weights=row, density=density, seed=seed) != 0
        for row in torch.eye(count)
    ]


@pytest.mark.parametrize("method", ["dare", "dare_ties"])
def test_dare_is_the_formula_under_its_masks(on, method):
    base, *sources = family(device=on)
    masks = dare_masks(base, 3, 0.25, seed=7)
    merged = fp.merge(sources, method, base=base, weights=WEIGHTS, density=0.25, seed=7)
    for name, value in base.items():
        kept = [((each[name] - value) * mask[name]).flatten().cpu() for each, mask in zip(sources, masks)]
        changes = torch.stack(kept).double() / 0.25
        change = elected_mean(changes, WEIGHTS) if method == "dare_ties" else torch.tensor(WEIGHTS).double() @ changes
        assert_near(merged[name], value.cpu().double() + change.view(value.shape))


def test_dare_masks_are_independent_and_of_the_right_density(device):
    size = 100_000
    base = {name: torch.zeros(size, device=device) for name in "ab"}
    masks = [mask[name].float() for seed in (0, 1) for mask in dare_masks(base, 2, 0.3, seed) for name in base]
    assert (torch.stack(masks).mean(1) - 0.3).abs().max() < 5 * math.sqrt(0.3 * 0.7 / size)
    assert (torch.stack(masks).corrcoef().cpu() - torch.eye(8)).abs().max() < 5 / math.sqrt(size)


def test_dare_without_a_seed_follows_torchs():
    base, *sources = family()
    merged = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        merged.append(fp.merge(sources, "dare", base=base).to_vector())
    assert torch.equal(merged[0], merged[1]) and not torch.equal(merged[0], merged[2])


@pytest.mark.parametrize("dtype", FLOATS[:3])
def test_slerp_is_the_formula(on, dtype):
    a = {name: torch.randn(50).to(on, dtype) for name in ("near", "far", "opposed", "parallel", "zero")}
    mixes = {"near": (1, 0.1), "far": (0, 3), "opposed": (-1, 0.1), "parallel": (2, 0.001), "zero": (0, 0)}
    b = {name: own * a[name] + other * torch.randn_like(a[name]) for name, (own, other) in mixes.items()}
    merged = fp.merge([a, b], "slerp", t=0.3)
    for name in a:
        x, y = a[name].double(), b[name].double()
        angle = torch.cosine_similarity(x, y, 0).acos()
        arc = ((0.7 * angle).sin() * x + (0.3 * angle).sin() * y) / angle.sin()
        # Near opposition, the result moves by 1 / sin(angle) ** 2 times the error in the cosine.
        assert_near(
            merged[name], x.lerp(y, 0.3) if name in ("parallel", "zero") else arc, steps=1 + 99 * (name == "opposed")
        )
    assert_same(fp.merge([a, b], "slerp", t=0), a)
    assert_same(fp.merge([a, b], "slerp", t=1), b)


@pytest.mark.parametrize("method", METHODS)
def test_results_do_not_depend_on_the_batch(device, method):
    states = family(dtype=torch.bfloat16, device=device)
    for state, double in zip(states, family([(500,)], dtype=torch.float64, device=device)):
        state["double"] = double["0"]
    together = fp.merge(**options(method, states[0], states[1:]))
    for name in together.names:
        base, *sources = ({name: state[name]} for state in states)
        assert_same(fp.merge(**options(method, base, sources))[name], together[name])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("size", [1000, 100_000])
def test_pieces_give_the_result_of_the_whole(method, size):
    base, *sources = family([(size,)], dtype=torch.bfloat16)
    chosen = options(method, base, sources)
    expected, sources = fp.merge(**chosen)["0"], chosen["sources"]
    recipe = Recipe.of(method, len(sources), "base" in chosen, t=chosen.get("t"), seed=chosen.get("seed"))
    pieces = [slice(start, min(size, start + size // 3)) for start in range(0, size, size // 3)]

    def read(source, piece):
        return (base if source is None else sources[source])["0"][piece].clone()

    def operand(tensor, piece):
        (segment,) = Borrowed({"0": tensor}).layout.segments
        return Owned(Layout.of([segment._replace(shard=Shard((size,), piece.start, None, ()))]), [tensor])

    model = model_of(Borrowed(base).layout)
    measured = recipe.measure(model, "0", Pieces(read, pieces, operand))
    for piece in pieces:
        out = read(None, piece)
        inputs = [operand(read(source, piece), piece) for source in range(len(sources))]
        recipe.apply(
            model,
            operand(out, piece),
            operand(read(None, piece), piece) if "base" in chosen else None,
            inputs,
            measured,
        )
        assert_same(out, expected[piece])


@pytest.mark.parametrize("method", METHODS)
def test_modules_vectors_and_state_dicts_agree_and_out_may_be_an_input(device, method):
    models = [convnet().to(device) for _ in range(3)]
    for steps, model in enumerate(models):
        for _ in range(steps):
            model(torch.randn(4, 3, 5, 5, device=device))
    models[1].to(memory_format=torch.channels_last)
    expected = fp.merge(**options(method, state_of(models[0]), [state_of(model) for model in models[1:]]))
    assert expected["1.num_batches_tracked"] == 2
    assert_same(fp.merge(**options(method, fp.flatten(models[0]), [models[1], fp.Snapshot(models[2])])), expected)
    for position in range(3):
        copies = copy.deepcopy(models)
        assert fp.merge(**options(method, copies[0], copies[1:]), out=copies[position]) is copies[position]
        for name, value in copies[position].state_dict().items():
            assert_near(value, expected[name])


def test_ties_count_is_exact_in_any_memory_format(on):
    base = {"w": torch.zeros(4, 3, 2, 2, device=on)}
    source = {"w": torch.randint(1, 3, (4, 3, 2, 2), device=on).float()}
    out = {"w": torch.empty(4, 3, 2, 2, device=on, memory_format=torch.channels_last)}
    fp.merge([source], "ties", base=base, density=0.75, out=out)
    assert out["w"].count_nonzero() == 36 and (out["w"] == 2).sum() == (source["w"] == 2).sum()


@pytest.mark.parametrize("method", ["task_arithmetic", "ties", "dare", "dare_ties"])
@pytest.mark.parametrize(("weights", "variance"), [([1, 1], 0.15), ([0.5, 0], 0.55), ([-3, 1], 0.2)])
def test_running_statistics_stay_within_the_inputs(method, weights, variance):
    base, *sources = (torch.nn.BatchNorm1d(3) for _ in range(3))
    sources[0].running_var.fill_(0.1)
    sources[1].running_var.fill_(0.2)
    for start in (base, base.state_dict()):
        assert_near(fp.merge(sources, method, base=start, weights=weights)["running_var"], torch.full((3,), variance))


@pytest.mark.parametrize("method", METHODS)
def test_what_no_source_changed_is_unchanged(method):
    state = {"mask": torch.tensor([0, -math.inf, math.inf, 1e-30]), "weight": torch.randn(9)}
    assert_same(fp.merge(**options(method, state, [state, state])), state)


@pytest.mark.parametrize("method", METHODS)
def test_nan_in_a_source_is_not_hidden(method):
    base, *sources = family([(50,)])
    sources[-1]["0"][7] = math.nan
    assert fp.merge(**options(method, base, sources))["0"].isnan().nonzero().tolist() == [[7]]


def test_tied_weights_subsets_and_an_iterator_of_one_model():
    base, model = Tied(), Tied()
    states = [state_of(Tied()) for _ in range(2)]

    def retrained():
        for state in states:
            model.load_state_dict(state)
            yield model

    expected = fp.merge(states, "ties", base=base)
    assert_same(fp.merge(retrained(), "ties", base=base), expected)
    before = state_of(base)
    fp.merge(states, "ties", base=base, out=fp.flatten(base).select("mix.*").clone())
    assert_same(base, before)
    fp.merge(states, "ties", base=base, out=fp.flatten(base).select("mix.*"))
    assert_same(base, {name: expected[name] if "mix" in name else value for name, value in before.items()})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "tise"}, "no merge method 'tise'"),
        ({"base": None}, "needs a base"),
        ({"sources": []}, "empty"),
        ({"weights": [1]}, "1 weights for 2"),
        ({"weights": [1, math.nan]}, "finite"),
        ({"density": 0}, "outside"),
        ({"density": 20}, "outside"),
        ({"density": math.nan}, "finite"),
        ({"t": 0.5}, "has no t"),
        ({"method": "task_arithmetic", "density": 0.5}, "has no density"),
        ({"method": "slerp"}, "no base"),
        ({"method": "slerp", "base": None, "t": 2}, "outside"),
        ({"method": "slerp", "base": None, "sources": [mlp()]}, "two sources"),
        ({"sources": [mlp(), mlp(9)]}, "'0.weight' has shape"),
        ({"sources": [mlp(), mlp()[:1]]}, "no '2.weight'"),
        ({"sources": [mlp(), mlp().append(torch.nn.Linear(3, 3))]}, "'3.weight'"),
        ({"sources": mlp()}, "list of sources"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(arguments, message):
    out = mlp()
    before = state_of(out)
    with pytest.raises((ValueError, TypeError), match=message):
        fp.merge(**{"sources": [mlp(), mlp()], "method": "ties", "base": mlp(), "out": out} | arguments)
    assert_same(out, before)


@pytest.mark.parametrize("method", METHODS)
def test_no_python_loop_over_parameters(device, method):
    def count(parameters):
        base, out, *sources = (bag(*[(5,)] * parameters, device=device) for _ in range(4))
        for _ in range(2):
            fp.merge(**options(method, base, sources), out=out)
        return bytecodes(lambda: fp.merge(**options(method, base, sources), out=out))

    assert count(3) == count(100)
