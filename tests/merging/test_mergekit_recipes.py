"""Recipes against float64 formulas, and against mergekit itself where that is installed."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import assert_near, assert_same
from typer.testing import CliRunner

import flatparams as fp
from flatparams.checkpoints import streaming
from flatparams.cli import app

yaml = pytest.importorskip("yaml")
LAYERS = [f"model.layers.{at}.{part}.weight" for at in range(3) for part in ("self_attn", "mlp")]
TWO = "models: [{model: a, parameters: {weight: 0.6}}, {model: b, parameters: {weight: 0.2}}]"
BASED = f"base_model: base\n{TWO}"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(streaming, "BATCH_BYTES", 20_000)


@pytest.fixture
def states():
    """A base and two fine-tunes, in float64. The embedding is merged in pieces."""
    base = {name: torch.randn(30) for name in (*LAYERS, "lm_head.weight")} | {"model.embed.weight": torch.randn(3000)}
    made = [base, *({name: value + 0.1 * torch.randn_like(value) for name, value in base.items()} for _ in range(2))]
    for name, state in zip(("base", "a", "b"), made):
        Path(name).mkdir()
        save_file(state, f"{name}/model.safetensors")
        Path(name, "config.json").write_text("{}")
        Path(name, "vocab.json").write_text(json.dumps({"_": 0}))
        Path(name, "LICENSE").write_text(name)
    return [{name: value.double() for name, value in state.items()} for state in made]


def merged(text, **options):
    Path("recipe.yml").write_text(text)
    fp.checkpoints.merge(out="out", recipe="recipe.yml", force=True, **options)
    return load_file("out/model.safetensors")


def trimmed(change, density):
    return change * (change.abs() >= change.abs().topk(max(1, int(density * len(change)))).values[-1])


def elected(changes, weights, normalize):
    weights = torch.tensor(weights).double()[:, None]
    agrees = (weights * changes).sign() == torch.where((weights * changes).sum(0) >= 0, 1, -1)
    return (weights * changes * agrees).sum(0) / ((weights * agrees).sum(0).clamp(min=1e-9) if normalize else 1)


def test_a_union_of_tokenizers_is_the_bases_unless_it_adds_tokens(states):
    text = f"merge_method: task_arithmetic\n{BASED}\ntokenizer_source: union"
    base, a, b = (state["lm_head.weight"] for state in states)
    assert_near(merged(text)["lm_head.weight"], (base + 0.6 * (a - base) + 0.2 * (b - base)).float())
    Path("b/vocab.json").write_text(json.dumps({"_": 0, "<tool>": 1}))
    with pytest.raises(ValueError, match="b has tokens that base lacks: '<tool>'"):
        merged(text)


def test_the_command_runs_ties_with_mergekits_defaults(states):
    base, a, b = states
    Path("r.yml").write_text(f"merge_method: ties\n{BASED}\nparameters: {{int8_mask: true}}\ntokenizer_source: base")
    done = CliRunner().invoke(app, ["merge", "--recipe", "r.yml", "-o", "out"], catch_exceptions=False)
    assert (done.exit_code, done.stderr) == (0, "")
    for name, value in load_file("out/model.safetensors").items():
        assert_near(value, base[name] + elected(torch.stack([a[name], b[name]]) - base[name], [0.6, 0.2], True))
    assert (
        Path("out/LICENSE").read_text() == "base"
        and Path("out/mergekit_config.yml").read_text() == Path("r.yml").read_text()
    )


def test_filters_gradients_and_levels(states):
    base, a, b = states
    result = merged("""
        merge_method: ties
        base_model: base
        slices:
          - sources:
              - {model: a, layer_range: [0, 3], parameters: {weight: [{filter: mlp, value: [1, 2]}], density: 0.5}}
              - {model: base, layer_range: [0, 3]}
              - {model: b, layer_range: [0, 3]}
            parameters: {weight: 3e-1, lambda: 0.5}
        parameters: {weight: 9, density: 0.01, normalize: false, rescale: true}
    """)
    for name, value in result.items():
        changes = [each[name] - base[name] for each in (a, b)]
        kept = [trimmed(change, density) for change, density in zip(changes, (0.5, 0.01))]
        kept = [each * change.abs().sum() / each.abs().sum() for each, change in zip(kept, changes)]
        weights = [1 + int(name.split(".")[2]) / 2 if "mlp" in name else 0.3, 0.3]
        assert_near(value, base[name] + 0.5 * elected(torch.stack(kept), weights, False))


def test_sums_and_slerp(states):
    base, a, b = states
    summed, mean = merged(f"merge_method: task_arithmetic\n{BASED}"), merged(f"merge_method: linear\n{TWO}")
    arc = merged("{merge_method: slerp, base_model: b, models: [{model: a}, {model: b}], parameters: {t: [0.25, 1]}}")
    for name in base:
        assert_near(summed[name], 0.2 * base[name] + 0.6 * a[name] + 0.2 * b[name])
        assert_near(mean[name], 0.75 * a[name] + 0.25 * b[name])
        t = 0.25 + 0.375 * int(name.split(".")[2]) if name in LAYERS else 0.25
        angle = torch.cosine_similarity(a[name], b[name], 0).acos()
        assert_near(arc[name], (((1 - t) * angle).sin() * b[name] + (t * angle).sin() * a[name]) / angle.sin())


@pytest.mark.parametrize("method", ["dare_linear", "dare_ties"])
def test_dare_keeps_the_l1_norm(states, method):
    base, a, _ = states
    text = f"{{merge_method: {method}, base_model: base, models: [{{model: a}}], parameters: {{weight: 1, density: 0.5"
    result, unscaled = merged(text + "}}", seed=1), merged(text + ", rescale: false}}", seed=1)
    for name in base:
        change, kept = a[name] - base[name], unscaled[name] != base[name]
        assert_near(unscaled[name], base[name] + change * kept)
        assert_near(result[name], base[name] + change * kept * change.abs().sum() / (change * kept).abs().sum())
    assert abs((unscaled["model.embed.weight"] != base["model.embed.weight"]).float().mean() - 0.5) < 0.05


def test_a_recipes_random_seed_is_the_default_seed(states):
    text = f"merge_method: dare_linear\n{BASED}\nparameters: {{density: 0.5}}"
    assert_same(merged(text + "\nrandom_seed: 1"), merged(text, seed=1))
    assert_same(merged(text + "\nrandom_seed: 1", seed=2), merged(text, seed=2))


def test_dtype_rounds_the_inputs_and_out_dtype_the_result(states):
    _, a, b = states
    result = merged(f"merge_method: linear\n{TWO}\ndtype: bfloat16\nout_dtype: float32")
    for name, value in result.items():
        assert_near(value, 0.75 * a[name].bfloat16().double() + 0.25 * b[name].bfloat16().double())
    assert_same(
        merged(f"merge_method: linear\n{TWO}\ndtype: bfloat16")["lm_head.weight"], result["lm_head.weight"].bfloat16()
    )


SLICE = "{sources: [{model: a, layer_range: [0, %d]}, {model: b, layer_range: [%d, %d]}], parameters: {weight: 1}}"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"merge_method: della\n{BASED}\nparameters: {{epsilon: 0.1}}", "'della' is not supported"),
        (f"merge_method: ties\n{BASED}\nchat_template: auto", "'chat_template'"),
        (f"merge_method: ties\n{BASED}\ntokenizer_source: a", "'tokenizer_source' is 'a'"),
        (f"merge_method: ties\n{BASED}\nparameters: {{densty: 0.5}}", "'densty'"),
        (f"merge_method: ties\n{BASED}\nparameters: {{density: 50}}", "outside"),
        (f"merge_method: ties\n{BASED}\nparameters: {{density: '0,5'}}", "takes a number"),
        (f"merge_method: ties\n{BASED}\nparameters: {{normalize: [true, false]}}", "true or false"),
        (f"merge_method: ties\n{BASED}\ndtype: int8", "int8"),
        (f"merge_method: ties\n{TWO}", "base_model"),
        (f"merge_method: slerp\n{BASED}\nparameters: {{t: 0.5}}", "two sources"),
        (f"merge_method: model_stock\n{BASED}\nparameters: {{filter_wise: true}}", "filter_wise"),
        ("{merge_method: linear, models: [{model: a}, {model: b}]}", "does not give 'weight'"),
        ("{merge_method: linear, models: [{model: a}], parameters: {weight: [{filter: mlp, value: 1}]}}", "no value"),
        ("{merge_method: linear, models: [{model: a+b}], parameters: {weight: 1}}", "LoRA"),
        ("{merge_method: linear, models: [{model: a}, {model: a}]}", "twice"),
        (f"{{merge_method: linear, slices: [{SLICE % (2, 0, 2)}]}}", "has 3 layers"),
        (f"{{merge_method: linear, slices: [{SLICE % (3, 1, 3)}]}}", "layer_range"),
        (f"{{merge_method: linear, slices: [{SLICE % (3, 0, 3)}, {SLICE % (3, 0, 3)}]}}", "2 'slices'"),
        ("merge_method: !!python/object/apply:os.getcwd []", "malformed"),
        ("merge_method: [linear", "malformed"),
        ("", "keys and values"),
    ],
)
def test_what_we_lack_is_refused_by_name(states, text, words):
    with pytest.raises(ValueError, match=words):
        merged(text)
    assert not Path("out").exists()


def test_a_recipe_takes_no_other_options_of_the_method(states):
    with pytest.raises(ValueError, match="no density"):
        merged(f"merge_method: ties\n{BASED}", density=0.5)


VARIED = """
    base_model: base
    models:
      - {model: a, parameters: {weight: [{filter: mlp, value: [0.1, 0.9, 0.4]}, {value: 0.5}], density: [0.7, 0, 1]}}
      - {model: b, parameters: {weight: 0.3, density: [{filter: attn, value: 0.03}]}}
      - {model: c, parameters: {weight: [-0.2, 0.7]}}
"""
RECIPES = [
    f"merge_method: linear\n{TWO}",
    f"merge_method: linear\n{BASED}\nparameters: {{weight: [0.1, 1], normalize: false}}",
    "{merge_method: slerp, base_model: a, models: [{model: b}], "
    "parameters: {t: [{filter: attn, value: [0, 0.5, 1.2]}, {value: [0.3, 0.8]}]}}",
    "{merge_method: slerp, base_model: base, models: [{model: a}], parameters: {t: 0.3}}",
    "{merge_method: model_stock, base_model: base, models: [{model: a}, {model: b}, {model: c}]}",
    f"merge_method: dare_ties\n{BASED}",
    f"merge_method: dare_linear\n{BASED}\nparameters: {{normalize: true}}",
    *(
        f"    merge_method: {method}{VARIED}    parameters: {parameters}"
        for method in ("task_arithmetic", "ties")
        for parameters in ("{}", "{normalize: true, lambda: [0.5, 2]}", "{normalize: false, rescale: true}")
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["llama", "gpt2", "bert", "t5"])
def test_deterministic_recipes_give_mergekits_outputs(architecture):
    theirs, transformers = pytest.importorskip("mergekit.merge"), pytest.importorskip("transformers")
    sizes = {
        "vocab_size": 50,
        "hidden_size": 16,
        "num_hidden_layers": 5,
        "num_attention_heads": 2,
        "intermediate_size": 24,
    }
    kind = transformers.AutoModelForCausalLM
    if architecture == "t5":
        kind = transformers.AutoModelForSeq2SeqLM
        sizes |= {"feed_forward_proj": "gated-gelu", "num_decoder_layers": 3, "d_ff": 8, "d_kv": 4}
    model = kind.from_config(transformers.AutoConfig.for_model(architecture, **sizes))
    model.save_pretrained("base")
    # Changes with a part in common, and in the norms so small that mergekit's floor under a cosine matters.
    for name in "abc":
        for key, parameter in model.named_parameters():
            parameter.data += torch.randn_like(parameter) * (1e-4 if "ln_f" in key else 0.01)
        model.double().save_pretrained(name)
    for recipe in RECIPES:
        # mergekit remembers a model by its name.
        text = re.sub(r"(?<=model: )", f"{Path.cwd()}/", recipe)
        options = theirs.MergeOptions(copy_tokenizer=False, write_model_card=False, quiet=True)
        theirs.run_merge(theirs.MergeConfiguration.model_validate(yaml.safe_load(text)), "theirs", options)
        merged(text)
        ours, expected = (
            type(model).from_pretrained(name, dtype=torch.float64).state_dict() for name in ("out", "theirs")
        )
        torch.testing.assert_close(ours, expected, rtol=1e-5, atol=1e-7, msg=lambda said, text=text: f"{text}\n{said}")
