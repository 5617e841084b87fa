"""peft writes the adapters and loads the results, and its own arithmetic gives the expected values."""

import copy
import json
from pathlib import Path

import pytest
import torch
from adapted import adapted, assert_close, base_model, best, updates
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import assert_same
from typer.testing import CliRunner

import flatparams as fp
from flatparams.checkpoints import adapters
from flatparams.cli import app

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(adapters, "_BLOCK", 20)


def run(*words):
    done = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done


def saved(*models, **options):
    for at, model in enumerate(models):
        model.save_pretrained(f"lora{at}", **options)
    return [f"lora{at}" for at in range(len(models))]


def loaded(path):
    return peft.PeftModel.from_pretrained(base_model(), path)


def mean_update(models, weights):
    each = list(map(updates, models))
    names = {name for own in each for name in own}
    return {name: sum(w * own.get(name, 0) for w, own in zip(weights, each)) / sum(weights) for name in names}


def gpt2():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, n_embd=8, n_head=2, vocab_size=19, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).double().eval()


@pytest.mark.parametrize("first", [{}, {"use_rslora": True, "target_modules": ["wide"], "alpha_pattern": {"wide": 3}}])
def test_the_mean_of_adapters_has_exactly_the_mean_update(first):
    models = [
        adapted(lora_alpha=4, modules_to_save=["head"], **first),
        adapted(r=3, use_rslora=True, rank_pattern={"conv": 1}, alpha_pattern={"^wi.e": 5}, modules_to_save=["head"]),
        adapted(target_modules=["square", "embed"], modules_to_save=["head"]),
    ]
    run("average", *saved(*models), "--weights", "1,2,5", "-o", "out")
    result = loaded("out")
    assert_close(updates(result), mean_update(models, [1, 2, 5]))
    mean, *heads = (each.base_model.model.head.modules_to_save.default.weight for each in (result, *models))
    assert_close(mean, (heads[0] + 2 * heads[1] + 5 * heads[2]) / 8)


def test_equal_weights_keep_the_bits_of_16_bit_factors():
    paths = saved(*(adapted(lora_alpha=5).bfloat16() for _ in range(3)), safe_serialization=False)
    run("average", *paths, "-o", "out")
    name = "base_model.model.wide.lora_B.weight"
    expected = torch.cat([torch.load(f"{path}/adapter_model.bin")[name] for path in paths], 1)
    assert_same(load_file("out/adapter_model.safetensors")[name], expected)


@pytest.mark.parametrize("rank", [1, 2, 9])
def test_a_rank_gives_the_best_fit(rank):
    models = [adapted(lora_alpha=4), adapted(use_rslora=True)]
    run("average", *saved(*models), "--rank", rank, "-o", "out")
    result = loaded("out")
    assert result.peft_config["default"].r == rank
    assert_close(updates(result), {name: best(each, rank) for name, each in mean_update(models, [1, 1]).items()})


def test_a_frozen_factor_is_not_stacked_and_an_excluded_layer_is_the_templates():
    models = [adapted(target_modules=["wide", "square"], lora_bias=True) for _ in range(2)]
    first, second = (model.base_model.model.wide for model in models)
    second.lora_A.load_state_dict(first.lora_A.state_dict())
    run("average", *saved(*models), "--exclude", "*square*", "-o", "out")
    result = loaded("out")
    assert result.peft_config["default"].r == 2
    assert_close(updates(result), mean_update(models, [1, 1]) | {"square": updates(models[0])["square"]})
    assert_close(
        result.base_model.model.wide.lora_B.default.bias, (first.lora_B.default.bias + second.lora_B.default.bias) / 2
    )


def test_folding_is_merge_and_unload():
    save_file(base_model().state_dict(), "base.safetensors")
    for model in (
        adapted(use_rslora=True, rank_pattern={"conv": 3}, modules_to_save=["head"], bias="lora_only"),
        adapted(target_modules=["wide", "conv"], lora_bias=True),
    ):
        run("merge", *saved(model), "--base", "base.safetensors", "-o", "out.safetensors", "--force")
        assert_close(load_file("out.safetensors"), dict(model.merge_and_unload().state_dict()))


@pytest.mark.parametrize(
    "options",
    [{"weights": {"wide*": [1, -2], "*": 0.5}}, {"method": "ties", "density": 0.5}, {"method": "model_stock"}],
)
def test_a_merge_of_adapters_is_that_of_their_fine_tunes(options):
    base, models = base_model().state_dict(), [adapted(), adapted(r=3, target_modules=["wide"])]
    torch.save(base, "base.pt")
    fp.checkpoints.merge(saved(*models), "out.pt", base="base.pt", **options)
    expected = fp.merge([model.merge_and_unload().state_dict() for model in models], base=base, **options)
    assert_close(dict(torch.load("out.pt")), dict(expected.state_dict()))


@pytest.mark.parametrize("targets", [["attn.c_proj"], ["c_attn", "c_proj", "lm_head"], ["wte", "c_fc"]])
@pytest.mark.parametrize("bare", [False, True])
def test_a_folded_language_model_gives_the_adapted_ones_logits(targets, bare):
    base, tokens = gpt2(), torch.arange(6)[None]
    # The hub's GPT-2 has no "transformer." in its names.
    (base.transformer if bare else base).save_pretrained("base")
    model = adapted(copy.deepcopy(base), target_modules=targets).eval()
    run("merge", *saved(model), "--base", "base", "-o", "out")
    result = type(base).from_pretrained("out")
    assert_close(result(tokens).logits, model(tokens).logits)
    assert result.config.tie_word_embeddings == (len(targets) == 1)


def test_berts_output_layer_keeps_its_weights_when_the_embedding_is_adapted():
    transformers, tokens = pytest.importorskip("transformers"), torch.arange(6)[None]
    sizes = {
        "vocab_size": 19,
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    base = transformers.BertForMaskedLM(transformers.BertConfig(**sizes)).double()
    base.cls.predictions.bias.data.normal_()
    base.save_pretrained("base")
    model = adapted(base, target_modules=["word_embeddings"]).eval()
    run("merge", *saved(model), "--base", "base", "-o", "out")
    assert_close(type(base).from_pretrained("out")(tokens).logits, model(tokens).logits)


def kohya(rank, alpha, dtype=torch.float32):
    shapes = {"lora_unet_up_blocks_0_to_q": (6, 6), "lora_unet_conv_in": (5, 4, 3, 3), "lora_te_text_model_fc1": (3, 7)}
    state = {}
    for layer, (rows, *rest) in shapes.items():
        state[f"{layer}.lora_down.weight"] = torch.randn(rank, *rest, dtype=dtype)
        state[f"{layer}.lora_up.weight"] = torch.randn(rows, rank, *[1] * (len(rest) - 1), dtype=dtype)
        state[f"{layer}.alpha"] = torch.tensor(alpha)
    return state


def kohya_updates(state):
    found = {}
    for layer in (name.removesuffix(".alpha") for name in state if name.endswith(".alpha")):
        up, down = (state[f"{layer}.lora_{side}.weight"].double() for side in ("up", "down"))
        found[layer] = state[f"{layer}.alpha"].item() / len(down) * torch.tensordot(up.flatten(1), down, 1)
    return found


def test_kohyas_files_are_averaged_and_folded():
    states = [kohya(2, 1), kohya(3, 6.0)]
    for at, state in enumerate(states):
        save_file(state, f"{at}.safetensors", {"ss_network_dim": "2"})
    run("average", "0.safetensors", "1.safetensors", "-o", "mean.safetensors")
    a, b = map(kohya_updates, states)
    assert_close(kohya_updates(load_file("mean.safetensors")), {name: (a[name] + b[name]) / 2 for name in a})
    with safe_open("mean.safetensors", "pt") as file:
        assert file.metadata()["ss_network_dim"] == "5"
    names = [
        "model.diffusion_model.up_blocks.0.to_q",
        "model.diffusion_model.conv_in",
        "cond_stage_model.transformer.text_model.fc1",
    ]
    base = {f"{name}.weight": torch.randn(update.shape) for name, update in zip(names, b.values())}
    save_file(base, "base.safetensors")
    run("merge", "1.safetensors", "--base", "base.safetensors", "--weights", "0.5", "-o", "out.safetensors")
    assert_close(load_file("out.safetensors"), {name: base[name] + each / 2 for name, each in zip(base, b.values())})


@pytest.mark.parametrize("inner", [".safetensors", "/pytorch_lora_weights.safetensors"])
def test_diffusers_metadata_has_the_scale_and_gets_the_rank(inner):
    expected, suffix = 0, inner.partition("/")[0]
    for at, alpha in enumerate((4, 1)):
        down, up = torch.randn(2, 5), torch.randn(4, 2)
        Path(str(at)).mkdir()
        metadata = {"lora_adapter_metadata": json.dumps({"unet.r": 2, "unet.lora_alpha": alpha})}
        save_file({"unet.to_q.lora_A.weight": down, "unet.to_q.lora_B.weight": up}, f"{at}{inner}", metadata)
        expected += alpha / 2 * up @ down / 2
    run("average", f"0{suffix}", f"1{suffix}", "-o", f"out{suffix}")
    with safe_open(f"out{inner}", "pt") as file:
        config = json.loads(file.metadata()["lora_adapter_metadata"])
        product = file.get_tensor("unet.to_q.lora_B.weight") @ file.get_tensor("unet.to_q.lora_A.weight")
    assert config["unet.r"] == 4
    assert_close(config["unet.lora_alpha"] / 4 * product, expected)


def test_a_folded_classifier_loads_with_its_classes_and_its_tokenizer_is_named():
    gpt2().save_pretrained("base")
    load = pytest.importorskip("transformers").AutoModelForSequenceClassification.from_pretrained
    model = adapted(load("base", num_labels=3), target_modules=["c_attn"], task_type="SEQ_CLS").eval()
    paths, tokens = saved(model), torch.arange(1, 5)[None]
    Path("lora0/chat_template.jinja").write_text("its own")
    assert "chat_template.jinja" in run("merge", *paths, "--base", "base", "-o", "out").stderr
    assert_close(load("out")(tokens).logits, model(tokens).logits)


def test_an_adapter_is_not_written_on_top_of_a_whole_model():
    paths = saved(adapted(), adapted())
    gpt2().save_pretrained("out")
    with pytest.raises(FileExistsError, match="holds a whole model"):
        fp.checkpoints.average(paths, "out", force=True)
    assert not list(Path("out").glob("*adapter*"))


def test_notes_name_other_bases_and_offer_no_option_that_is_refused():
    models = [adapted(), adapted()]
    for model, base in zip(models, ("owner/small", "owner/small-instruct")):
        model.peft_config["default"].base_model_name_or_path = base
    paths = saved(*models)
    torch.save({}, "lora0/optimizer.pt")
    notes = run("average", *paths, "-o", "out").stderr
    assert (
        "owner/small, owner/small-instruct" in notes
        and "optimizer" in notes
        and "--resumable" not in notes
        and "scale" not in notes
    )
    assert "has its scale" in run("average", paths[0], "-o", "converted.pt").stderr
    assert "has its scale" in run("average", *paths, "--rank", 2, "-o", "cut.safetensors").stderr


def test_state_dicts_of_live_models_keep_their_rank():
    models = [adapted(), adapted()]
    for at, model in enumerate(models):
        torch.save({"epoch": at, "state_dict": model.state_dict()}, f"{at}.ckpt")
    with pytest.raises(ValueError, match="--rank 2"):
        fp.checkpoints.average(["0.ckpt", "1.ckpt"], "out.ckpt")
    fp.checkpoints.average(["0.ckpt", "1.ckpt"], "out.ckpt", rank=2)
    expected = {name: best(each, 2) for name, each in mean_update(models, [1, 1]).items()}
    models[0].load_state_dict(torch.load("out.ckpt")["state_dict"])
    assert_close(updates(models[0]), expected)


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("DoRA", lambda: peft.LoraConfig(target_modules=["wide"], use_dora=True)),
        ("pissa", lambda: peft.LoraConfig(r=2, target_modules=["wide"], init_lora_weights="pissa")),
        ("IA3", lambda: peft.IA3Config(target_modules=["wide"], feedforward_modules=[])),
        ("LOHA", lambda: peft.LoHaConfig(target_modules=["wide"])),
        ("LOKR", lambda: peft.LoKrConfig(target_modules=["wide"])),
    ],
)
def test_other_kinds_are_refused_by_name(tmp_path, kind, config):
    paths = saved(*(peft.get_peft_model(base_model(), config()) for _ in range(2)))
    save_file(base_model().state_dict(), "base.safetensors")
    with pytest.raises(ValueError, match=kind):
        fp.checkpoints.average(paths, "out")
    with pytest.raises(ValueError, match=kind):
        fp.checkpoints.merge(paths, "out", base="base.safetensors")
    assert not (tmp_path / "out").exists()


def test_bad_input_is_refused(tmp_path):
    diverged = adapted()
    diverged.base_model.model.wide.lora_B.default.weight.data[0] = torch.inf
    a, b, headed, bad, edited = saved(adapted(), adapted(), adapted(modules_to_save=["head"]), diverged, adapted())
    (config := tmp_path / edited / "adapter_config.json").write_text(
        json.dumps(json.loads(config.read_text()) | {"r": 4})
    )
    base = base_model().state_dict()
    files = {
        "kohya": kohya(2, 1.0),
        "loha": {"x.hada_w1_a": torch.ones(2, 2)},
        "dora": kohya(2, 1.0) | {"lora_unet_conv_in.dora_scale": torch.ones(5)},
        "base": base,
        "short": {name: value for name, value in base.items() if "conv" not in name},
        "narrow": base | {"wide.weight": torch.ones(3, 6)},
    }
    for name, state in files.items():
        save_file(state, name)
    before = set(tmp_path.rglob("*"))
    for inputs, options, words in (
        ([a, "base"], {}, "base: it is not a LoRA adapter"),
        (["base", "base"], {"rank": 2}, "--rank"),
        ([a, b], {"rank": 0}, "--rank"),
        ([a, b], {"out": "out.safetensors"}, "no place"),
        ([a, "kohya"], {}, "names its factors"),
        ([a, headed], {}, "lacks 'base_model.model.head"),
        ([a, bad], {}, "lora3.*infinity"),
        ([a, edited], {}, "config says 4"),
        (["loha", "loha"], {}, "LoHa"),
        (["kohya", "dora"], {}, "DoRA"),
        ([a], {"base": "short"}, "adapts 'conv.weight'"),
        ([a], {"base": "narrow"}, r"has shape \(11, 6\)"),
        ([a], {"base": b}, "it is an adapter"),
        ([a, b], {"method": "slerp"}, "not for adapters"),
    ):
        combine = fp.checkpoints.merge if options.keys() & {"base", "method"} else fp.checkpoints.average
        with pytest.raises(ValueError, match=words):
            combine(inputs, **{"out": "out"} | options)
    assert set(tmp_path.rglob("*")) == before
