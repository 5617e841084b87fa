"""Bases and fine-tunes whose files spell names differently. What transformers loads from each is the reference."""

import pytest
import torch
from files import mean, save
from safetensors.torch import load_file
from support import assert_near, assert_same

import flatparams as fp

transformers = pytest.importorskip("transformers")
SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


def check_merge(kind, base, folder, **options):
    """Fine-tunes `base` twice as a `kind`, and merges the two with it."""
    tuned, paths = [], [folder / "a", folder / "b"]
    for path in paths:
        model, report = kind.from_pretrained(base, output_loading_info=True, ignore_mismatched_sizes=True, **options)
        start = {name: value.clone() for name, value in model.state_dict().items()}
        with torch.no_grad():
            for parameter in model.parameters():
                parameter += torch.randn_like(parameter) / 100
        model.save_pretrained(path)
        tuned.append(model.state_dict())
    out = fp.checkpoints.merge(paths, folder / "out", base=base).path
    merged, problems = kind.from_pretrained(out, output_loading_info=True)
    assert not any(problems.values()), problems
    assert load_file(out / "model.safetensors").keys() == load_file(paths[0] / "model.safetensors").keys()
    new = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    for name, value in merged.state_dict().items():
        a, b = (each[name].double() for each in tuned)
        assert_near(value, ((a + b) / 2 if name in new else a + b - start[name].double()).to(value.dtype))


@pytest.mark.parametrize("kind", ["BertForSequenceClassification", "BertForMaskedLM", "BertModel"])
def test_a_base_with_old_names_and_other_heads(tmp_path, kind):
    model = transformers.BertForPreTraining(transformers.BertConfig(vocab_size=11, **SIZES))
    model.config.save_pretrained(tmp_path / "base")
    state = model.state_dict() | {"bert.embeddings.position_ids": torch.arange(512)[None]}
    old = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): each
        for name, each in state.items()
    }
    save(old, tmp_path / "base/pytorch_model.bin")
    check_merge(getattr(transformers, kind), tmp_path / "base", tmp_path)


def test_a_bare_base_with_stale_masks(tmp_path):
    config = transformers.GPT2Config(vocab_size=11, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    config.save_pretrained(tmp_path / "base")
    state = transformers.GPT2Model(config).state_dict() | {"h.0.attn.bias": torch.ones(1, 1, 4, 4).tril()}
    save(state, tmp_path / "base/model.safetensors")
    check_merge(transformers.GPT2LMHeadModel, tmp_path / "base", tmp_path)
    out = fp.checkpoints.average([tmp_path / "a", tmp_path / "base"], tmp_path / "mean").path
    models = [transformers.GPT2LMHeadModel.from_pretrained(path) for path in (tmp_path / "a", tmp_path / "base", out)]
    assert_same(models[2], mean([model.state_dict() for model in models[:2]]))


def vit():
    return transformers.ViTForImageClassification(transformers.ViTConfig(image_size=4, patch_size=2, **SIZES))


def mixtral():
    config = transformers.MixtralConfig(vocab_size=11, num_key_value_heads=1, num_local_experts=11, **SIZES)
    return transformers.MixtralForCausalLM(config)


def test_an_output_layer_under_another_name_is_not_taken_for_a_new_one(tmp_path):
    base, tuned = (transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(vocab_size=11, **SIZES)) for _ in "ab")
    base.save_pretrained(tmp_path / "base")
    tuned.save_pretrained(tmp_path / "tuned", save_original_format=False)
    out = fp.checkpoints.merge([tmp_path / "tuned"], tmp_path / "out", base=tmp_path / "base", weights=[0.5]).path
    assert_same(type(base).from_pretrained(out), mean([base.state_dict(), tuned.state_dict()]))


def test_a_classifier_for_other_classes_is_new(tmp_path):
    vit().save_pretrained(tmp_path / "base")
    check_merge(transformers.ViTForImageClassification, tmp_path / "base", tmp_path, num_labels=5)


@pytest.mark.parametrize("make", [vit, mixtral])
def test_a_model_that_renames_on_saving(tmp_path, make, monkeypatch):
    saved, other = make(), make()
    saved.save_pretrained(tmp_path / "saved")
    other.save_pretrained(tmp_path / "as in memory", save_original_format=False)
    with monkeypatch.context() as patch:
        # Building the model would import its code, which takes more memory than all else.
        patch.delattr(transformers.conversion_mapping, "get_model_conversion_mapping")
        out = fp.checkpoints.average([tmp_path / "as in memory", tmp_path / "saved"], tmp_path / "out").path
    assert_same(type(saved).from_pretrained(out), mean([saved.state_dict(), other.state_dict()]))
    opened, stored = fp.checkpoints.open(tmp_path / "saved"), load_file(tmp_path / "saved/model.safetensors")
    fp.flatten(other).copy_(opened)
    assert_same(other, saved)
    assert_same({name: opened[name] for name in stored}, stored)
    assert fp.checkpoints.open(tmp_path / "saved", rename=False).keys() == stored.keys()


@pytest.mark.parametrize(("make", "prefix"), [(vit, ""), (vit, "net."), (mixtral, "net.")])
def test_a_state_dict_pairs_with_its_models_folder(tmp_path, make, prefix):
    base, tuned = make(), make()
    base.save_pretrained(tmp_path / "base")
    states = [{prefix + name: value for name, value in each.state_dict().items()} for each in (tuned, base)]
    path = save({"state_dict": states[0]}, tmp_path / "tuned.ckpt")
    out = fp.checkpoints.merge([path], tmp_path / "out.ckpt", base=tmp_path / "base", weights=[0.5]).path
    assert_same(dict(torch.load(out)["state_dict"]), mean(states))
    if not prefix:
        out = fp.checkpoints.average([tmp_path / "base", path], tmp_path / "out").path
        assert_same(type(base).from_pretrained(out), mean(states))


@pytest.mark.parametrize("missing", ["error", "keep", "drop"])
def test_whole_experts_do_not_pair_with_a_template_that_splits_them(tmp_path, missing):
    model = mixtral()
    model.save_pretrained(tmp_path / "saved")
    inputs = [tmp_path / "saved", save(model.state_dict(), tmp_path / "state.pt")]
    with pytest.raises(ValueError, match="stores in parts"):
        fp.checkpoints.average(inputs, tmp_path / "out", missing=missing)
    assert fp.checkpoints.diff(*inputs)["max_abs"] == fp.checkpoints.diff(*inputs[::-1])["max_abs"] == 0


def test_a_state_dict_with_two_models_is_not_guessed_at(tmp_path):
    model = vit()
    model.save_pretrained(tmp_path / "base")
    state = {f"{role}.{name}": value.clone() for role in "ab" for name, value in model.state_dict().items()}
    with pytest.raises(ValueError, match="nothing to combine"):
        fp.checkpoints.average([save(state, tmp_path / "two.pt"), tmp_path / "base"], tmp_path / "out", missing="drop")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("base", "kind"),
    [
        ("distilbert/distilgpt2", "AutoModelForCausalLM"),
        ("openai-community/gpt2", "AutoModelForCausalLM"),
        ("google-bert/bert-base-uncased", "AutoModelForSequenceClassification"),
        ("google-bert/bert-base-uncased", "AutoModelForMaskedLM"),
        ("distilbert/distilbert-base-uncased", "AutoModelForSequenceClassification"),
        ("google/flan-t5-small", "AutoModelForSeq2SeqLM"),
        ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel"),
        ("sentence-transformers/all-MiniLM-L6-v2", "AutoModelForSequenceClassification"),
    ],
)
def test_a_base_from_the_hub(tmp_path, base, kind):
    check_merge(getattr(transformers, kind), base, tmp_path)
