"""The rules of examples/factored_optimizers.py, matrix_optimizers.py and row_constraints.py against packages."""

from unittest import mock

import pytest
import torch
from optimizing import MUON_LR, assert_agree, train, twins
from support import assert_near, give_gradients

import flatparams as fp
from examples import factored_optimizers as factored
from examples import matrix_optimizers as matrix
from examples import row_constraints

packaged = pytest.importorskip("pytorch_optimizer")
ANY = [(), (19,), (9, 7), (2, 5, 4), (4, 3, 2, 2)]
MATRICES = [(9, 6), (9, 6), (5, 8)]


def compare(pair, make, reference, name="", steps=10, gradients=give_gradients):
    """Ten steps, with a save and a load after five."""
    model, twin = pair
    optimizer = make()
    for step in range(10):
        if step == 5:
            saved, optimizer = optimizer.state_dict(), make()
            optimizer.load_state_dict(saved)
        gradients(model, twin, seed=step)
        optimizer.step()
        reference.step()
    assert_agree(name, model, twin, steps)
    return optimizer


def test_adamp(device):
    def gradients(*models, seed):
        """Of a loss that ignores the scale of one parameter's channels, and of the whole of another."""
        give_gradients(*models, seed=seed)
        for model in models:
            for p, axes in (model[4], (1, 2, 3)), (model[2], (0, 1)):
                p.grad -= p.data * (p.data * p.grad).sum(axes, True) / p.data.square().sum(axes, True)

    model, twin = pair = twins(*ANY, device=device)
    options = {"lr": 0.1, "weight_decay": 0.1}
    reference = pytest.importorskip("timm.optim").AdamP(twin.parameters(), **options)
    compare(pair, lambda: fp.optim.RuleOptimizer(model, factored.adamp, **options), reference, gradients=gradients)


def test_sm3(device):
    model, twin = pair = twins(*ANY, device=device)
    optimizer = compare(pair, lambda: fp.optim.RuleOptimizer(model, factored.sm3), packaged.SM3(twin.parameters()))
    assert sum(value.numel() for key, value in optimizer.state[model[4]].items() if key != "step") == 4 + 3 + 2 + 2


def test_adam_mini(device):
    """The package chooses blocks by name: elements of an embedding, heads of a query, and else the whole."""
    pair = [torch.nn.ModuleDict({name: torch.nn.Linear(6, 6) for name in ("wte", "q_proj", "mix")}) for _ in range(2)]
    pair[1].to(device).load_state_dict(pair[0].to(device).state_dict())
    blocks = {"wte.*": "elements", "q_proj.weight": 3, "*": 1}
    options = {"lr": 0.1, "weight_decay": 0.1}
    reference = packaged.AdamMini(pair[1], num_embeds=6, num_heads=3, **options)
    compare(pair, lambda: fp.optim.RuleOptimizer(pair[0], factored.adam_mini, blocks=blocks, **options), reference)


def test_normuon(device):
    model, twin = pair = twins(*MATRICES, device=device)
    groups = [{"params": list(twin), "use_muon": True}]
    reference = packaged.NorMuon(groups, MUON_LR, nesterov=False, update_scale="match_rms")
    compare(pair, lambda: fp.optim.RuleOptimizer(model, matrix.normuon, lr=MUON_LR), reference, "Muon")


def test_shampoo(device):
    model, twin = pair = twins(*MATRICES, device=device)
    reference = packaged.Shampoo(twin.parameters(), lr=0.1, matrix_eps=0.5)
    compare(pair, lambda: fp.optim.RuleOptimizer(model, matrix.shampoo, eps=0.5), reference)


def test_galore(device):
    model, twin = pair = twins(*MATRICES, device=device)
    reference = packaged.GaLore(twin.parameters(), 0.1, rank=3, update_proj_gap=99, scale=0.25, projection_type="std")

    def gradients(*models, seed):
        """The package counts from 1 and so renews its basis a step earlier than the paper, unless it is told when."""
        give_gradients(*models, seed=seed)
        for entry in reference.state.values() if seed % 4 == 0 else ():
            entry["projector"].ortho_matrix = None

    options = {"lr": 0.1, "rank": 3, "every": 4}
    compare(pair, lambda: fp.optim.RuleOptimizer(model, matrix.galore, **options), reference, gradients=gradients)


def test_apollo(device):
    """pytorch_optimizer's APOLLO steps within the projection, where the paper scales the whole gradient.

    So the reference is the paper's formula on the basis that the rule drew, with torch's Adam for the scaling.
    """
    model, twin = twins((5, 8), device=device)
    optimizer = fp.optim.RuleOptimizer(model, matrix.apollo, lr=0.1, rank=3, every=4, eps=0, growth=1e9)
    small = torch.zeros(3, 8, device=device)
    adam, bases = torch.optim.Adam([small], lr=1, eps=0), []
    for step in range(10):
        train([(model, optimizer)], [step])
        bases.append(optimizer.state[model[0]]["basis"].clone())
        small.zero_().grad = bases[-1].T @ model[0].grad
        adam.step()
        twin[0].data -= 0.1 * model[0].grad * small.norm(dim=0) / small.grad.norm(dim=0)
    assert_near(model[0], twin[0], steps=10)
    assert [step for step in range(1, 10) if not torch.equal(bases[step], bases[step - 1])] == [4, 8]


def test_apollo_agrees_with_its_authors_given_the_same_bases():
    make = pytest.importorskip("apollo_torch").APOLLOAdamW
    model, twin = twins(*MATRICES)
    optimizer = fp.optim.RuleOptimizer(model, matrix.apollo, lr=0.1, rank=3, every=4, scale=2.0)
    group = {"rank": 3, "update_proj_gap": 4, "scale": 2.0, "proj": "random", "proj_type": "std"}
    reference = make([group | {"params": list(twin), "scale_type": "channel"}], lr=0.1, no_deprecation_warning=True)
    for step in range(10):
        train([(model, optimizer)], [step])
        bases = [optimizer.state[p]["basis"].clone() for p in model]
        drawn = [basis.T if len(p) >= p.shape[1] else basis for p, basis in zip(model, bases)]
        with mock.patch("apollo_torch.random_projector.GradientProjector.get_orthogonal_matrix", side_effect=drawn):
            train([(twin, reference)], [step])
    assert_agree("", model, twin, 10)


def test_row_constraints_equal_torchs(device):
    model, twin = twins(*ANY, device=device)
    row_constraints.max_norm(fp.flatten(model), limit=3.0)
    expected = [p.data.renorm(2, 0, 3.0) if p.ndim > 1 else p.data for p in twin]
    for p, its in zip(model, expected):
        assert_near(p, its)
    row_constraints.fake_quantize(fp.flatten(model), bits=4)
    for p, its in zip(model[2:], expected[2:]):
        scales = its.flatten(1).abs().amax(1) / 7
        assert_near(p, torch.fake_quantize_per_channel_affine(its, scales, scales.int() * 0, 0, -7, 7))
