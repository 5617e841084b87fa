"""normalize=, Model Stock, linear, and values by glob and by layer."""

import itertools

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import Tied, assert_near, assert_same, bag, bytecodes, state_of
from torch import nn
from typer.testing import CliRunner

import flatparams as fp
from flatparams.checkpoints import streaming
from flatparams.cli import app

NAMES = ["embed.weight", *(f"layers.{at}.{part}.weight" for at in range(3) for part in ("attn", "mlp")), "norm.weight"]


def family(count=3, size=40, device="cpu"):
    base = {name: torch.randn(size, device=device) for name in NAMES}
    common = {name: torch.randn_like(value) for name, value in base.items()}
    return base, [{k: v + 0.1 * (common[k] + torch.randn_like(v)) for k, v in base.items()} for _ in range(count)]


def changes_of(base, sources, name):
    return torch.stack([(each[name] - base[name]).cpu().double() for each in sources])


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("method", ["ties", "dare_ties"])
def test_with_normalize_signs_are_elected_by_weight(on, method, normalize):
    base, sources = family(device=on)
    weights = torch.tensor([0.6, 0.1, 0.3]).double()[:, None]
    merged = fp.merge(sources, method, base=base, weights=weights[:, 0], density=1, normalize=normalize)
    for name in NAMES:
        weighted = weights * changes_of(base, sources, name)
        agrees = weighted.sign() == weighted.sum(0).sign()
        change = (weighted * agrees).sum(0) / ((weights * agrees).sum(0) if normalize else 1)
        assert_near(merged[name], base[name].cpu().double() + change)


@pytest.mark.parametrize("method", ["task_arithmetic", "ties", "dare_linear", "dare_ties"])
def test_normalized_weights_keep_the_size_of_a_common_change(method):
    base, (tune,) = family(1)
    base["running_var"], tune["running_var"] = torch.ones(2), torch.full((2,), 3.0)
    density = {} if method == "task_arithmetic" else {"density": 1}
    merged = fp.merge([tune] * 3, method, base=base, weights=[0.2, 0.2, 0.1], normalize=True, **density)
    torch.testing.assert_close(merged.state_dict(), tune)


def test_linear_is_the_mean_and_dare_linear_is_dare(on):
    base, sources = family(device=on)
    for normalize in (True, False):
        merged = fp.merge(sources, "linear", weights=[1, 2, 0.3], normalize=None if normalize else False)
        assert_same(merged, fp.average(sources, [1, 2, 0.3], normalize=normalize))
    assert_same(*(fp.merge(sources, name, base=base, seed=1) for name in ("dare", "dare_linear")))


@pytest.mark.parametrize("count", [2, 4])
def test_model_stock_is_the_formula(on, count):
    base, sources = family(count, device=on)
    for state, variance in zip((base, *sources), itertools.count(1.0)):
        state |= {"steps": torch.tensor(3), "running_var": torch.full((2,), variance), "frozen": torch.ones(2)}
    merged = fp.merge(sources, "model_stock", base=base)
    for name in NAMES:
        changes = torch.stack([each[name].double() - base[name].double() for each in sources])
        cosine = torch.stack([torch.cosine_similarity(a, b, 0) for a, b in itertools.combinations(changes, 2)]).mean()
        assert_near(merged[name], base[name].double() + count * cosine / (1 + (count - 1) * cosine) * changes.mean(0))
    assert merged["running_var"].tolist() == [(3 + count) / 2] * 2 and merged["frozen"].tolist() == [1, 1]


def test_model_stock_of_opposite_changes_is_the_base():
    base, a, b = ({"w": torch.tensor([value])} for value in (1.0, 2.0, 0.5))
    assert_same(fp.merge([a, b], "model_stock", base=base), base)


def depth(name):
    return int(name.split(".")[1]) / 2 if "layers" in name else 0


BY_TENSOR = [
    ("task_arithmetic", "weights", {"*mlp*": [1, 2], "*": 0.5}, lambda name: [1, 2] if "mlp" in name else [0.5, 0.5]),
    ("linear", "weights", [{"*mlp*": 3, "*": 1}, [1, 2]], lambda name: [3 if "mlp" in name else 1, 1 + depth(name)]),
    ("ties", "density", {"layers.1.*": 0.5, "*": 0.1}, lambda name: 0.5 if ".1." in name else 0.1),
    ("ties", "weights", {"*": [[0, 1, 4], 1]}, lambda name: [(2 * depth(name)) ** 2, 1]),
    ("dare", "density", {"*attn*": [0.5, 0.25], "*": 1}, lambda name: [0.5, 0.25] if "attn" in name else 1),
    ("slerp", "t", {"*attn*": [0, 1], "*": 0.25}, lambda name: depth(name) if "attn" in name else 0.25),
    ("slerp", "t", [1, 0.5], lambda name: 1 - depth(name) / 2),
]


@pytest.mark.parametrize(("method", "option", "given", "plain"), BY_TENSOR)
def test_values_by_glob_and_layer_in_memory_and_in_files(tmp_path, monkeypatch, method, option, given, plain):
    base, sources = family(2, size=2500)
    fixed = {"seed": 3} if method == "dare" else {}
    based = method not in ("linear", "slerp")
    merged = fp.merge(sources, method, base=base if based else None, **{option: given}, **fixed)
    for name in NAMES:
        start, *tunes = ({name: state[name]} for state in (base, *sources))
        alone = fp.merge(tunes, method, base=start if based else None, **{option: plain(name)}, **fixed)
        assert_same(merged[name], alone[name])
    monkeypatch.setattr(streaming, "BATCH_BYTES", 20_000)
    start, *paths = (tmp_path / f"{at}.safetensors" for at in range(3))
    for state, path in zip((base, *sources), (start, *paths)):
        save_file(state, path)
    fp.checkpoints.merge(paths, tmp_path / "out", method, base=start if based else None, **{option: given}, **fixed)
    assert_same(load_file(tmp_path / "out"), merged)


@pytest.mark.parametrize("method", ["ties", "dare"])
def test_each_source_has_its_own_density(method):
    base = {"w": torch.zeros(10_000)}
    for source, density in enumerate(densities := [0.5, 0.125]):
        tunes = [{"w": torch.rand(10_000).add(1) * (at == source)} for at in range(2)]
        merged = fp.merge(tunes, method, base=base, density=densities)["w"]
        kept = merged != 0
        assert abs(kept.float().mean() - density) <= (0.025 if method == "dare" else 0)
        assert_near(merged[kept], tunes[source]["w"][kept] / (density if method == "dare" else 1))


def test_layers_are_those_of_the_whole_model_and_of_each_stack():
    def model(value):
        stacks = {name: nn.Sequential(*(nn.Linear(1, 1) for _ in range(size))) for name, size in (("a", 3), ("b", 5))}
        fp.flatten(made := nn.ModuleDict(stacks)).fill_(value)
        return made

    base = model(0)
    fp.merge([model(1)], base=base, weights=[[0, 8]], out=fp.flatten(base).select("?.1.*"))
    assert {k: v.item() for k, v in base.state_dict().items() if v and "bias" in k} == {"a.1.bias": 4, "b.1.bias": 2}


def test_a_glob_finds_a_tied_weight_by_either_name():
    base, tune = Tied(), Tied()
    first, second = (name for name, value in base.named_parameters(remove_duplicate=False) if "mix" not in name)
    merged = fp.merge([tune], base=base, weights={second: 1, "*": 0})
    assert_near(merged[first], tune.state_dict()[first])


@pytest.mark.parametrize("method", ["task_arithmetic", "ties", "model_stock", "linear"])
def test_masks_are_copied_and_spectral_vectors_recomputed(method):
    def model():
        made = nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6))
        made.register_buffer("mask", torch.rand(30).round())
        return made

    base, *sources = (model() for _ in range(3))
    out = fp.merge(sources, method, base=None if method == "linear" else base, out=model()).eval()
    assert_same(out.mask, sources[-1].mask)
    assert abs(torch.linalg.matrix_norm(out.weight, 2) - 1) < 0.05


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weights": {"*mpl*": 1, "*": 1}}, "'\\*mpl\\*' in weights matches no tensor"),
        ({"weights": {"*mlp*": 1}}, "no value for 'embed.weight'"),
        ({"weights": {"*": [1, 2]}}, "2 weights for 3"),
        ({"weights": {0: 1}}, "globs"),
        ({"weights": [1, [], 1]}, "takes a number"),
        ({"density": [0.5, 0.5]}, "2 densities for 3"),
        ({"density": {"*mlp*": 2, "*": 1}}, "outside"),
        ({"normalize": "no"}, "True, False or None"),
        ({"method": "model_stock", "weights": [1, 1, 1]}, "has no weights"),
        ({"method": "linear"}, "no base"),
        ({"method": "linear", "base": None, "weights": {"*mlp*": [1, 1, -2], "*": 1}}, "sum to zero"),
    ],
)
def test_bad_values_are_refused_before_anything_is_written(arguments, message):
    base, sources = family()
    before = {name: value.clone() for name, value in base.items()}
    with pytest.raises(ValueError, match=message):
        fp.merge(**{"sources": sources, "method": "ties", "base": base, "out": base} | arguments)
    assert_same(base, before)


def test_the_command_takes_values_by_glob_and_by_source(tmp_path):
    base, sources = family(2)
    start, *paths = (str(tmp_path / f"{at}.safetensors") for at in range(3))
    for state, path in zip((base, *sources), (start, *paths)):
        save_file(state, path)
    words = ["merge", *paths, "--base", start, "--method", "ties", "--normalize", "-o", str(tmp_path / "out")]
    done = CliRunner().invoke(app, [*words, "--weights", '{"*mlp*": [1, [0, 2]], "*": 1}', "--density", "0.5,0.25"])
    assert done.exit_code == 0
    options = {"weights": {"*mlp*": [1, [0, 2]], "*": 1}, "density": [0.5, 0.25], "normalize": True}
    assert_same(load_file(tmp_path / "out"), fp.merge(sources, "ties", base=base, **options))
    assert "takes JSON" in CliRunner().invoke(app, [*words, "--density", "{*: 1}"]).stderr


def test_values_by_layer_need_layers():
    with pytest.raises(ValueError, match="by layer"):
        fp.merge([state_of(nn.Linear(2, 2)) for _ in range(2)], "slerp", t=[0, 1])


def test_globs_take_no_python_loop_over_parameters():
    def count(parameters):
        base, out, *sources = (bag(*[(5,)] * parameters) for _ in range(4))

        def call():
            fp.merge(sources, "ties", base=base, density={"*1": 0.5, "*": 0.2}, out=out)

        call(), call()
        return bytecodes(call)

    assert count(3) == count(100)


@pytest.mark.parametrize("method", ["task_arithmetic", "ties", "dare", "dare_ties", "linear", "slerp"])
def test_a_diverged_source_of_weight_zero_has_no_part(method):
    base, good, bad = ({"w": torch.tensor(w)} for w in ([1.0, 1.0], [3.0, -2.0], [torch.nan, torch.inf]))
    options = {"t": 0} if method == "slerp" else {"weights": [1, 0]}
    options |= {} if method in ("linear", "slerp") else {"base": base}
    options |= {"density": 1} if method in ("ties", "dare", "dare_ties") else {}
    assert fp.merge([good, bad], method, **options)["w"].tolist() == [3, -2]
