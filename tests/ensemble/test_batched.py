"""`ens(x)` against the members run one by one."""

import copy

import pytest
import torch
from support import Tied, assert_near, assert_same, convnet, mlp
from torch import nn
from torch.utils._pytree import tree_leaves

import flatparams as fp

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")


class Wrapped(nn.Module):
    """Runs `body(self, x)`."""

    def __init__(self, body, **parts):
        super().__init__()
        self.body = body
        for name, part in (parts or {"net": mlp()}).items():
            setattr(self, name, part)

    def forward(self, x):
        return self.body(self, x)


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(5, 3)
        self.register_buffer("seen", torch.zeros(3))
        self.register_buffer("shift", torch.randn(3), persistent=False)

    def forward(self, x):
        y = super().forward(x) + self.shift
        self.seen += y.detach().sum(0)
        return y


def reassigns(self, x):
    self.net.seen = self.net.seen + 1
    return self.net(x)


def branches(self, x):
    y = self.net(x)
    return y if y.sum() > 0 else -y


def offloaded(self, x):
    with torch.autograd.graph.save_on_cpu():
        return self.net(x)


def encoder():
    return nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)


def frozen_in_part():
    model = mlp()
    model[0].requires_grad_(False)
    return model


# name: (a model, the shape of an input or None for tokens, whether it vectorizes)
CASES = {
    "mlp": (mlp, (4, 5), True),
    "batchnorm": (convnet, (4, 3, 5, 5), True),
    "batchnorm in eval": (lambda: convnet().eval(), (4, 3, 5, 5), True),
    "batchnorm first": (lambda: nn.Sequential(nn.BatchNorm1d(5), mlp()), (4, 5), True),
    "cumulative batchnorm": (lambda: nn.Sequential(mlp(), nn.BatchNorm1d(3, momentum=None)), (4, 5), False),
    "channels_last": (lambda: convnet().to(memory_format=torch.channels_last), (4, 3, 5, 5), True),
    "tied": (Tied, None, True),
    "padding": (lambda: nn.Embedding(7, 2, padding_idx=1), None, True),
    "sparse": (lambda: nn.Embedding(7, 2, sparse=True), None, False),
    "attention": (encoder, (2, 3, 4), True),
    "attention with wide heads": (lambda: nn.TransformerEncoderLayer(32, 4, 8, dropout=0), (4, 2, 32), True),
    "attention in eval": (lambda: encoder().eval(), (2, 3, 4), True),
    "frozen in part": (frozen_in_part, (4, 5), True),
    "unused": (lambda: Wrapped(lambda self, x: self.a(x), a=mlp(), b=mlp()), (4, 5), True),
    "buffers": (Counting, (4, 5), True),
    "lstm": (lambda: nn.LSTM(5, 3, 2), (3, 2, 5), False),
    "batchnorm, then lstm": (lambda: nn.Sequential(nn.BatchNorm1d(5), nn.LSTM(5, 3)), (4, 5), False),
    "a buffer is replaced": (lambda: Wrapped(reassigns, net=Counting()), (4, 5), False),
    "a branch on a value": (lambda: Wrapped(branches, net=Counting()), (4, 5), False),
    "saved-tensor hooks": (lambda: Wrapped(offloaded), (4, 5), False),
    "a plain tensor": (lambda: Wrapped(lambda m, x: m.net(x) + m.c, net=mlp(), c=torch.randn(3)), (4, 5), False),
    "spectral norm": (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(5, 3)), (4, 5), False),
}


def calls_of(model, run):
    """How often `run` calls the model, counted from outside it."""
    seen = []
    with nn.modules.module.register_module_forward_pre_hook(lambda module, _: seen.append(module)):
        run()
    return seen.count(model)


@pytest.mark.parametrize("case", CASES)
def test_outputs_gradients_and_buffers_are_those_of_the_members_in_turn(device, case):
    make, shape, vectorizes = CASES[case]
    if case == "a plain tensor" and device != "cpu":
        pytest.skip("to() leaves a plain tensor where it is")
    models = [make().to(device, torch.float64) for _ in range(3)]
    twins, ens = copy.deepcopy(models), fp.Ensemble(models)
    for _ in range(2):
        x = (torch.randn(shape).double() if shape else torch.randint(7, (9,))).to(device)
        ours = tree_leaves(ens(x))
        theirs = [torch.stack(leaves) for leaves in zip(*(tree_leaves(twin(x)) for twin in twins))]
        for a, b in zip(ours, theirs, strict=True):
            assert_near(a, b)
        for outputs in (ours, theirs):
            sum(output.sin().sum() for output in outputs).backward()
    for model, twin in zip(models, twins):
        for a, b in zip(model.buffers(), twin.buffers()):
            assert_near(a, b)
        # A gradient that cancels, as a bias's does before BatchNorm, keeps the rounding of the largest.
        scale = max(float(p.grad.to_dense().abs().max()) for p in twin.parameters() if p.grad is not None)
        for a, b in zip(model.parameters(), twin.parameters()):
            assert (a.grad is None) == (b.grad is None)
            if a.grad is not None:
                assert_near(a.grad.to_dense(), b.grad.to_dense(), scale=scale)
    if vectorizes:
        assert calls_of(models[1], lambda: ens(x)) == 0


def test_dropout_masks_are_independent(device):
    model = nn.Sequential(nn.Dropout(), nn.Linear(64, 64), nn.Dropout()).to(device)
    ens = fp.Ensemble([copy.deepcopy(model) for _ in range(3)])
    x = torch.ones(8, 64, device=device)
    dropped = ens(x) == 0
    assert 0.4 < dropped.float().mean() < 0.6 and 0.4 < (dropped[0] != dropped[1]).float().mean() < 0.6
    outputs = ens.eval()(x)
    assert_same(outputs[0], outputs[2])


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.__setitem__(1, nn.Tanh()),
        lambda model: setattr(model[1], "negative_slope", 0.5),
        lambda model: model[2].eval(),
        lambda model: model[0].register_forward_hook(lambda module, args, output: output * 2),
        lambda model: setattr(model[1], "forward", torch.sin),
    ],
)
@pytest.mark.parametrize("member", [0, 2])
def test_a_member_that_comes_to_differ_runs_its_own_code(change, member):
    models = [nn.Sequential(nn.Linear(5, 4), nn.LeakyReLU(), nn.BatchNorm1d(4, momentum=0)) for _ in range(3)]
    ens, x = fp.Ensemble(models), torch.randn(6, 5)
    ens(x)
    change(models[member])
    assert_same(ens(x), torch.stack([model(x) for model in models]))


def test_what_a_forward_stores_on_the_module_is_each_members_own():
    def stores(self, x):
        self.last = self.net(x)
        self.history.append(self.last)
        return self.last

    models = [Wrapped(stores, net=mlp(), history=[]) for _ in range(2)]
    outputs = fp.Ensemble(models)(torch.randn(5))
    for model, output in zip(models, outputs):
        assert len(model.history) == 1 and model.history[0] is model.last
        assert_same(model.last, output)


def test_outputs_keep_their_structure():
    ens = fp.Ensemble([Wrapped(lambda self, x: {"y": (self.net(x), None), "n": 3, "x": x}) for _ in range(2)])
    out = ens(x=torch.randn(5))
    assert (out["y"][0].shape, out["y"][1], out["n"], out["x"].shape) == ((2, 3), None, 3, (2, 5))
    ens = fp.Ensemble([Wrapped(lambda self, x: torch.distributions.Normal(self.net(x), 1, False)) for _ in range(2)])
    x = torch.randn(5)
    assert_same(ens(x)[1].mean, ens.members[1](x).mean)


def test_a_bad_input_raises_the_members_own_error_and_changes_nothing():
    ens = fp.Ensemble([mlp() for _ in range(2)])
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        ens(torch.randn(2, 4))
    assert calls_of(ens.members[1], lambda: ens(torch.randn(2, 5))) == 0


def test_vectorize_false_runs_every_member():
    ens = fp.Ensemble([mlp() for _ in range(2)], vectorize=False)
    assert calls_of(ens.members[1], lambda: ens(torch.randn(5))) == 1


def test_large_convolutions_run_in_turn_on_a_cpu_unless_the_input_is_small():
    ens = fp.Ensemble([nn.Conv2d(256, 256, 2) for _ in range(2)])
    assert calls_of(ens.members[1], lambda: ens(torch.randn(1, 256, 12, 12))) == 1
    assert calls_of(ens.members[1], lambda: ens(fp.each(torch.randn(2, 1, 256, 2, 2)))) == 0


def test_large_layers_on_a_few_samples_have_every_derivative():
    ens = fp.Ensemble([nn.Linear(190, 180).double() for _ in range(2)])
    x = torch.randn(3, 190, dtype=torch.float64, requires_grad=True)
    found = []
    for y in (ens(x), torch.stack([model(x) for model in ens.members])):
        gradients = torch.autograd.grad(y.sin().sum(), (x, *ens.parameters()), create_graph=True)
        found.append((y, gradients, torch.autograd.grad(sum(g.square().sum() for g in gradients), ens.parameters())))
    torch.testing.assert_close(*found)
    with torch.no_grad():
        torch.testing.assert_close(ens(x), y)
    rows = ens.tensor.clone()
    torch.testing.assert_close(torch.func.grad(lambda w: ens[0].call(w, x).sin().sum())(rows)[1, -180:], gradients[-1])


def test_a_helper_module_that_counts_its_calls_is_each_members_own():
    def counted(self, x):
        self.helpers[0].calls += 1
        return self.net(x)

    ens = fp.Ensemble([Wrapped(counted, net=mlp(), helpers=[Wrapped(None, calls=0)]) for _ in range(2)])
    ens(torch.randn(5))
    assert [model.helpers[0].calls for model in ens.members] == [1, 1]


def test_llamas_run_together_unless_they_return_a_cache():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    models = [transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=9, **sizes)) for _ in range(2)]
    twin, ens, x = copy.deepcopy(models[1]), fp.Ensemble(models), torch.randint(9, (2, 2, 5))
    assert len(ens(fp.each(x)).past_key_values) == 2
    assert calls_of(models[1], lambda: ens(fp.each(x), labels=fp.each(x), use_cache=False).loss.sum().backward()) == 0
    twin(x[1], labels=x[1]).loss.backward()
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (models[1], twin)))


def test_the_weights_are_not_copied():
    ens = fp.Ensemble([Wrapped(lambda self, x: self.net[0].weight) for _ in range(2)])
    assert ens(None).data_ptr() == ens.tensor.data_ptr()


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    "write",
    [lambda ens: ens.tensor.mul_(2), lambda ens: ens[1].mul_(2), lambda ens: ens.members[1][2].weight.detach().mul_(2)],
)
def test_a_write_between_forward_and_backward_raises(write, frozen):
    ens = fp.Ensemble([mlp().requires_grad_(not frozen) for _ in range(2)])
    loss = ens(torch.randn(5, requires_grad=True)).sum()
    write(ens)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_call_does_not_disturb_a_members_own_graph():
    ens, x = fp.Ensemble([convnet().eval() for _ in range(2)]), torch.randn(2, 3, 4, 4)
    (ens.members[1](x) + ens(x) + ens(x)).sum().backward()
    assert_near(ens.members[1][3].bias.grad * 2, ens.members[0][3].bias.grad * 4)


def test_second_derivatives_and_torch_func():
    ens, x = fp.Ensemble([mlp(2).double() for _ in range(2)]), torch.randn(5).double().requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x, *_: ens(x), (x, *ens.parameters()), fast_mode=True)
    assert_near(torch.func.jacrev(ens)(x), torch.autograd.functional.jacobian(ens, x))


def test_autocast_and_inference_mode(device):
    models, x = [mlp().to(device) for _ in range(2)], torch.randn(4, 5, device=device)
    with torch.inference_mode():
        ens = fp.Ensemble(models)
        assert_near(ens(x)[1], models[1](x))
    with torch.autocast(device, torch.bfloat16):
        ours, theirs = ens(x), models[1](x)
    assert_near(theirs, ours[1])
    ours.sum().backward()
    assert (models[1][2].bias.grad == 4).all()


def test_an_optimizer_trains_the_ensemble_as_it_does_each_member(device):
    models, x = [mlp().to(device) for _ in range(3)], torch.randn(8, 5, device=device)
    twins, ens = nn.ModuleList(copy.deepcopy(models)), fp.Ensemble(models)
    ours, theirs = fp.optim.SGD(ens, lr=0.1, momentum=0.9), torch.optim.SGD(twins.parameters(), lr=0.1, momentum=0.9)
    for _ in range(3):
        for optimizer, output in ((ours, ens(x)), (theirs, torch.stack([twin(x) for twin in twins]))):
            optimizer.zero_grad()
            output.square().mean().backward()
            optimizer.step()
    assert_near(*(nn.utils.parameters_to_vector(each.parameters()) for each in (ens, twins)), steps=3)
