"""MuonAdamW: which parameters go where, and that each then steps as under torch's Muon or AdamW."""

import copy

import pytest
import torch
from optimizing import MUON_LR, assert_agree, train
from support import Tied, assert_near, assert_same, give_gradients, mlp
from torch import nn

import flatparams as fp


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(1.0))
        self.experts = nn.Parameter(torch.randn(3, 9, 4))
        self.experts_bias = nn.Parameter(torch.randn(3, 9))
        self.tokens = nn.Parameter(torch.randn(1, 5, 4))
        self.table = nn.Embedding(7, 4)
        self.wave = nn.Conv1d(3, 4, 2)
        self.image = nn.Conv2d(3, 5, 2, bias=False).to(memory_format=torch.channels_last)
        self.hidden = nn.Linear(4, 6, bias=False)
        self.head = nn.Linear(6, 7, bias=False)

    def get_output_embeddings(self):
        return self.head


def sent_to_muon(model, optimizer):
    chosen = {p for group in optimizer.param_groups if group["use_muon"] for p in group["params"]}
    return [name for name, p in model.named_parameters() if p in chosen]


def matrices(model, of=lambda p: p):
    return [*of(model.experts), *(of(layer.weight).flatten(1) for layer in (model.wave, model.image, model.hidden))]


def test_equals_torchs_muon_and_adamw_with_a_save_in_between(on):
    model = Mixed().to(on)
    twin = copy.deepcopy(model)
    hidden = nn.ParameterList(each.detach().clone() for each in matrices(twin))
    others = ["scale", "experts_bias", "tokens", "table.weight", "wave.bias", "head.weight"]
    muon = torch.optim.Muon(hidden.parameters(), MUON_LR, weight_decay=0.1)
    adamw = torch.optim.AdamW(map(twin.get_parameter, others), 0.05, weight_decay=0.1)
    optimizer = fp.optim.MuonAdamW(model, MUON_LR, 0.05, 0.1)
    for step in range(10):
        if step == 5:
            saved, optimizer = optimizer.state_dict(), fp.optim.MuonAdamW(model)
            optimizer.load_state_dict(saved)
        give_gradients(model, twin, seed=step)
        for p, gradient in zip(hidden, matrices(twin, lambda p: p.grad)):
            p.grad = gradient
        for each in optimizer, muon, adamw:
            each.step()
    assert_agree("Muon", nn.ParameterList(each.detach() for each in matrices(model)), hidden, 10)
    for name in others:
        assert_near(model.get_parameter(name), twin.get_parameter(name), steps=10)
    kept, *theirs = (
        sum(value.nbytes for entry in each.state.values() for key, value in entry.items() if key != "step")
        for each in (optimizer, muon, adamw)
    )
    assert kept == sum(theirs)


def test_normalized_rows_are_normuon_for_each_matrix_of_a_stack_too():
    model = Mixed()
    hidden = nn.ParameterList(each.detach().clone() for each in matrices(model))
    groups = [{"params": list(hidden), "use_muon": True}]
    reference = pytest.importorskip("pytorch_optimizer").NorMuon(groups, MUON_LR, beta2=0.9)
    optimizer = fp.optim.MuonAdamW(model, MUON_LR, weight_decay=0, normalize_rows=True, row_beta=0.9)
    for step in range(10):
        give_gradients(model, seed=step)
        for p, gradient in zip(hidden, matrices(model, lambda p: p.grad)):
            p.grad = gradient.clone()
        optimizer.step()
        reference.step()
    assert_agree("Muon", nn.ParameterList(each.detach() for each in matrices(model)), hidden, 10)
    rows = torch.stack([reference.state[p]["second_momentum_buffer"] for p in list(hidden)[:3]])
    torch.testing.assert_close(optimizer.state[model.experts]["second_momentum_buffer"], rows, rtol=0.05, atol=0)


def test_what_goes_where():
    model = Mixed()
    nn.utils.parametrizations.weight_norm(model.wave)
    wrapped = nn.Sequential(model, tied := Tied(), nn.LayerNorm((2, 3)))
    optimizer = fp.optim.MuonAdamW(wrapped, adamw="*.hidden.*")
    kernel = "0.wave.parametrizations.weight.original1"
    assert sent_to_muon(wrapped, optimizer) == ["0.experts", kernel, "0.image.weight", "1.mix.weight"]
    assert "Muon, each matrix of a stack by itself, lr 0.02: 108 weights\n  0.experts (3, 9, 4)\nAdamW" in str(
        optimizer
    )
    assert sent_to_muon(tied, fp.optim.MuonAdamW(fp.flatten(tied))) == ["mix.weight"]
    with pytest.raises(ValueError, match="haed"):
        fp.optim.MuonAdamW(model, adamw=["haed.*"])


def test_a_vision_transformers_tokens_and_classifier_go_to_adamw():
    model = pytest.importorskip("timm").create_model("vit_tiny_patch16_224", depth=1, embed_dim=6, num_classes=3)
    hidden = [f"blocks.0.{name}.weight" for name in ("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2")]
    assert sent_to_muon(model, fp.optim.MuonAdamW(model)) == ["patch_embed.proj.weight", *hidden]


@pytest.mark.parametrize("task", ["SequenceClassification", "MultipleChoice", "QuestionAnswering"])
def test_the_head_of_a_transformers_classifier_goes_to_adamw(task):
    transformers = pytest.importorskip("transformers")
    config = transformers.DistilBertConfig(vocab_size=9, dim=4, n_layers=1, n_heads=1, hidden_dim=2)
    model = getattr(transformers, f"DistilBertFor{task}")(config)
    linear = [f"{name}.weight" for name, layer in model.named_modules() if isinstance(layer, nn.Linear)]
    assert sent_to_muon(model, fp.optim.MuonAdamW(model)) == linear[:-1]


def test_a_matrix_with_no_columns_is_stepped_like_any_other():
    weights = [torch.ones(3, 0, requires_grad=True), torch.ones(1, 1, requires_grad=True)]
    sum(each.sum() for each in weights).backward()
    fp.optim.Muon(weights).step()
    assert weights[1] < 1


def test_without_a_model_each_group_must_say_what_it_is():
    model = mlp()
    with pytest.raises(TypeError, match="use_muon"):
        fp.optim.MuonAdamW(model.parameters())
    with pytest.raises(ValueError, match="use_muon"):
        fp.optim.MuonAdamW([{"params": model.parameters(), "use_muon": True}])
    groups = [{"params": [model[0].weight], "use_muon": True}, {"params": [model[0].bias], "use_muon": False}]
    optimizer = fp.optim.MuonAdamW(groups)
    optimizer.add_param_group({"params": [model[2].bias], "use_muon": False, "lr": 0.5})
    assert [group["lr"] for group in optimizer.param_groups] == [0.02, 3e-4, 0.5]


def test_a_scheduler_scales_both_rates_and_a_new_layer_finds_its_groups():
    model = mlp()
    optimizer = fp.optim.MuonAdamW(model, weight_decay={"*.bias": 0.0, "*": 0.1})
    torch.optim.lr_scheduler.ConstantLR(optimizer, 0.5)
    model, optimizer = copy.deepcopy((model, optimizer))
    model.extend([nn.Linear(3, 3), nn.Embedding(4, 3)])
    train([(model, optimizer)], [0])
    found = {p: (g["use_muon"], g["lr"], g["weight_decay"]) for g in optimizer.param_groups for p in g["params"]}
    assert found[model[3].weight] == found[model[0].weight] == (True, 0.01, 0.1)
    assert found[model[3].bias] == found[model[0].bias] == (False, 1.5e-4, 0.0)
    assert found[model[4].weight] == (False, 3e-4, 0.1)


def test_frozen_parameters_stay_and_keep_no_state():
    model = mlp()
    before = model[0].requires_grad_(False).weight.clone()
    optimizer = fp.optim.MuonAdamW(model)
    model(torch.ones(5)).sum().backward()
    optimizer.step()
    assert_same(model[0].weight.data, before)
    assert set(optimizer.state) == set(model[2].parameters())
