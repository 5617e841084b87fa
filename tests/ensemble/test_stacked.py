"""`ens.stacked`, `fp.each` as an input, and `flat.call` on rows, against the members run one by one."""

import copy
import io

import pytest
import torch
from support import Tied, assert_near, assert_same, bytecodes, convnet, mlp
from test_batched import CASES as MODELS
from test_batched import Wrapped, calls_of
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrize, prune
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import flatparams as fp
from flatparams.model.batching import mapped

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")


def everyday():
    return nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1),
        nn.Sequential(nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        nn.Conv2d(4, 4, 1, groups=2, bias=False),
        nn.GroupNorm(2, 4),
        nn.Flatten(),
        nn.Linear(16, 6),
        nn.LayerNorm(6),
        nn.Linear(6, 2, bias=False),
    )


def tokens():
    return nn.Sequential(nn.Embedding(7, 4, padding_idx=-2), nn.LayerNorm(4, bias=False), nn.Linear(4, 3))


def hidden(make):
    """Behind a forward of its own, so that it runs under vmap."""
    return lambda: Wrapped(lambda self, x: self.net(x), net=make())


def masked(self, x):
    padding = (x[..., 0] > 0) & (torch.arange(3, device=x.device) > 0)
    causal = torch.ones(3, 3, dtype=torch.bool, device=x.device).triu(1)
    both = self.net(x, x.cos(), x.sin(), padding, need_weights=False, attn_mask=causal)[0]
    return both, self.net(x, x, x, need_weights=False, attn_mask=causal, is_causal=True)[0], self.net(x, x, x)


def heads(self, x):
    q = self.net(x)
    masks = None, x[..., :3], x[0, 0, :, :3] > -9, q.detach()[:, :1]
    return [F.scaled_dot_product_attention(q, q.sin(), x, mask, scale=0.3) for mask in masks]


def recomputed(self, x):
    return checkpoint(self.net, x, use_reentrant=False)


CASES = MODELS | {
    "everyday": (everyday, (3, 3, 4, 4), True),
    "everyday under vmap": (hidden(everyday), (3, 3, 4, 4), True),
    "tokens": (tokens, None, True),
    "tokens under vmap": (hidden(tokens), None, True),
    "many rows under vmap": (hidden(mlp), (3, 4, 5), True),
    "one sample": (mlp, (5,), True),
    "more kernel than image": (lambda: nn.Conv2d(8, 24, (3, 2), (2, 1), (1, 0)), (2, 8, 4, 3), True),
    "the same under vmap": (hidden(lambda: nn.Conv2d(24, 24, 1, 2, bias=False)), (2, 24, 3, 3), True),
    "one image": (lambda: nn.Conv2d(3, 2, 2), (3, 3, 3), True),
    "reflection": (lambda: nn.Conv1d(3, 2, 3, padding=1, padding_mode="reflect"), (2, 3, 4), True),
    "masks": (lambda: Wrapped(masked, net=nn.MultiheadAttention(4, 2, batch_first=True)), (2, 3, 4), True),
    "heads": (lambda: Wrapped(heads), (2, 2, 3, 5), True),
    "checkpointed": (lambda: Wrapped(recomputed), (4, 5), False),
}


@pytest.mark.parametrize("own_inputs", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_outputs_gradients_and_buffers_are_those_of_the_members(device, case, own_inputs):
    make, shape, vectorizes = CASES[case]
    if case == "a plain tensor" and device != "cpu":
        pytest.skip("to() leaves a plain tensor where it is")
    models = [make().to(device, torch.float64) for _ in range(3)]
    twins, stacked = copy.deepcopy(models), fp.Ensemble(models).stacked
    for _ in range(2):
        xs = (torch.randn(3, *shape).double() if shape else torch.randint(7, (3, 9))).to(device)
        ours = tree_leaves(stacked(fp.each(xs) if own_inputs else xs[0]))
        theirs = zip(*(tree_leaves(twin(xs[k * own_inputs])) for k, twin in enumerate(twins)))
        theirs = list(map(torch.stack, theirs))
        for a, b in zip(ours, theirs, strict=True):
            assert_near(a, b, steps=4)
        for outputs in (ours, theirs):
            sum(output.sin().sum() for output in outputs).backward()
    assert list(stacked.state_dict()) == list(twins[0].state_dict())
    for name, value in stacked.state_dict().items():
        assert_near(value, torch.stack([twin.state_dict()[name] for twin in twins]))
        assert_same(value[1], models[1].state_dict()[name])
    scale = max(float(p.grad.to_dense().abs().max()) for p in twins[0].parameters() if p.grad is not None)
    for name, parameter in stacked.named_parameters():
        expected = [twin.get_parameter(name).grad for twin in twins]
        assert (parameter.grad is None) == (expected[0] is None)
        if parameter.grad is not None:
            assert_near(parameter.grad.to_dense(), torch.stack([g.to_dense() for g in expected]), scale=scale, steps=4)
    assert all(p.grad is None for model in models for p in model.parameters())
    if vectorizes:
        assert calls_of(models[1], lambda: stacked(fp.each(xs))) == 0


@pytest.mark.parametrize("case", ["mlp", "everyday", "tokens"])
def test_a_sequential_of_everyday_layers_needs_no_vmap(case, monkeypatch):
    make, shape, _ = CASES[case]
    ens, calls = fp.Ensemble([make() for _ in range(2)]), []
    monkeypatch.setattr(mapped.Mapped, "call", calls.append)
    monkeypatch.setattr(nn.Sequential, "forward", calls.append)
    x = torch.randn(shape) if shape else torch.randint(7, (9,))
    assert len(ens(x)) == len(ens.stacked(x)) == 2 and not calls


@pytest.mark.parametrize("make", [tokens, hidden(tokens)])
@pytest.mark.parametrize("token", [-1, 7])
def test_a_token_out_of_range_never_reads_another_members_table(make, token):
    with pytest.raises(IndexError):
        fp.Ensemble([make() for _ in range(2)])(fp.each(torch.tensor([[token], [0]])))


@pytest.mark.parametrize(
    "model",
    [
        nn.Sequential(nn.Dropout(), nn.Linear(8, 8)),
        Wrapped(lambda m, x: m.net(x, x, x, need_weights=False)[0], net=nn.MultiheadAttention(8, 2, 0.5)),
    ],
)
def test_dropout_masks_are_independent(model):
    stacked, x = fp.Ensemble([copy.deepcopy(model) for _ in range(2)]).stacked, torch.randn(4, 2, 8)
    first, second = stacked(x)
    assert first.shape == x.shape and not torch.allclose(first, second)
    assert_near(*stacked.eval()(x))
    assert not stacked.training


def test_each_goes_anywhere_among_the_arguments():
    class Takes(nn.Linear):
        def forward(self, batch, scale):
            return (super().forward(batch["x"]) + batch["shift"]).mean(0) * scale

    ens, xs = fp.Ensemble([Takes(2, 2) for _ in range(2)]), torch.randn(2, 3, 2)
    for inputs, scales in ((xs, torch.tensor([2.0, 3.0])), (list(xs), [2, 3]), ([xs[0], xs[1, :1]], [2, 3])):
        expected = torch.stack([m({"x": x, "shift": 1}, s) for m, x, s in zip(ens.members, inputs, scales)])
        for run in (ens, ens.stacked, fp.Ensemble(copy.deepcopy(ens.members), vectorize=False).stacked):
            assert_near(run({"x": fp.each(inputs), "shift": 1}, scale=fp.each(scales)), expected)


def test_bad_input_changes_nothing():
    ens = fp.Ensemble([convnet() for _ in range(3)])
    before, flat = copy.deepcopy(ens.state_dict()), fp.flatten(convnet())
    for run in (ens, ens.stacked, lambda x: flat.call(ens.tensor, x)):
        with pytest.raises(ValueError, match="2 values, and there are 3 members"):
            run(fp.each(torch.randn(2, 4, 3, 5, 5)))
    torch.testing.assert_close(ens.state_dict(), before, rtol=0, atol=0)
    for wrong in (0.1, torch.tensor(1.0), {"a": 1}, "abc"):
        with pytest.raises(TypeError, match="takes a list"):
            fp.each(wrong)
    ens.members[1][0].weight.requires_grad_(False)
    with pytest.raises(ValueError, match="not in member 1"):
        copy.deepcopy(fp.Ensemble(copy.deepcopy(ens.members))).stacked(None)
    ens.release()
    with pytest.raises(RuntimeError, match="released"):
        ens.stacked(None)
    ens = fp.Ensemble([Wrapped(lambda self, x: checkpoint(self.net, x, use_reentrant=True)) for _ in range(2)])
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        ens.stacked(torch.randn(5, requires_grad=True))


@pytest.mark.parametrize("make", [mlp, hidden(mlp), lambda: nn.LSTM(5, 2)])
@pytest.mark.parametrize(
    "write",
    [
        lambda ens: ens.tensor.mul_(2),
        lambda ens: ens[1].mul_(2),
        lambda ens: next(ens.members[1].parameters()).detach().mul_(2),
        lambda ens: next(ens.stacked.parameters()).detach().mul_(2),
        lambda ens: ens.copy_member(0, 1),
    ],
)
def test_a_write_between_forward_and_backward_raises(make, write):
    ens = fp.Ensemble([make() for _ in range(2)])
    loss = tree_leaves(ens.stacked(torch.randn(2, 5)))[0].sum()
    write(ens)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def assert_linked(ens):
    for name, value in ens.stacked.state_dict().items():
        assert [row.data_ptr() for row in value] == [member.state_dict()[name].data_ptr() for member in ens.members]


def reloaded(thing):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, pytest.param(reloaded, marks=pytest.mark.slow)])
@pytest.mark.parametrize("make", [convnet, Tied])
def test_a_copy_is_over_its_own_members(clone, make):
    ens = fp.Ensemble([make() for _ in range(2)])
    before, stacked = ens.tensor.clone(), ens.stacked
    for twin, parameters in (clone((ens, list(stacked.parameters()))), clone((stacked, list(stacked.parameters())))):
        for parameter in parameters:
            parameter.detach().zero_()
        twin = getattr(twin, "_ensemble", twin)
        assert not twin.tensor.any()
        assert_linked(twin)
    assert_same(ens.tensor.clone(), before)


@pytest.mark.parametrize(
    "move",
    [
        lambda ens: ens.double(),
        lambda ens: ens.stacked.double(),
        lambda ens: [member.double() for member in ens.members],
        lambda ens: ens.double().members[1].load_state_dict(convnet().double().state_dict(), assign=True),
    ],
)
def test_its_parameters_follow_the_members(move):
    ens, x = fp.Ensemble([convnet().eval() for _ in range(2)]), torch.randn(2, 3, 5, 5)
    stacked, parameters = ens.stacked, list(ens.stacked.parameters())
    stacked(x).sum().backward()
    move(ens)
    assert_near(stacked(x.double())[1], ens.members[1](x.double()))
    assert all(a is b and a.grad.dtype == torch.float64 for a, b in zip(parameters, stacked.parameters()))
    assert_linked(ens)
    ens.requires_grad_(False)
    assert not stacked(x.double()).requires_grad


@pytest.mark.parametrize("assign", [False, True])
def test_loading_reaches_the_members(assign):
    ens, other = (fp.Ensemble([convnet() for _ in range(2)]) for _ in range(2))
    other(torch.randn(2, 3, 5, 5))
    ens.stacked.load_state_dict(other.stacked.state_dict(), assign=assign)
    torch.testing.assert_close(ens.state_dict(), other.state_dict(), rtol=0, atol=0)
    assert_linked(ens)
    assert_linked(other)


def test_functional_call_leaves_the_members_alone():
    ens, other = (fp.Ensemble([mlp() for _ in range(2)]) for _ in range(2))
    before, x, weights = ens.tensor.clone(), torch.randn(3, 5), dict(other.stacked.named_parameters())
    assert_near(torch.func.functional_call(ens.stacked, weights, x), other(x))
    gradients = torch.func.grad(lambda weights: torch.func.functional_call(ens.stacked, weights, x).sum())(weights)
    assert_near(gradients["0.weight"], torch.autograd.grad(other.stacked(x).sum(), weights["0.weight"])[0])
    assert_same(ens.tensor.clone(), before)
    assert_linked(ens)


def test_torch_compile_and_torchs_optimizers():
    ens, x = fp.Ensemble([mlp() for _ in range(2)]), torch.randn(2, 4, 5)
    twin, compiled = copy.deepcopy(ens.members[1]), torch.compile(ens.stacked, backend="eager")
    loss = torch.compile(lambda x: compiled(fp.each(x)).square().sum(), backend="eager")
    ours, theirs = (torch.optim.AdamW(model.parameters()) for model in (compiled, twin))
    for _ in range(2):
        (loss(x) + twin(x[1]).square().sum()).backward()
        ours.step(), theirs.step()
    assert_near(ens[1].to_vector(), fp.flatten(twin).to_vector(), steps=2)


def test_python_does_no_more_for_more_members():
    counts = []
    for count in (2, 20):
        stacked, x = fp.Ensemble([mlp() for _ in range(count)]).stacked, torch.randn(count, 4, 5)
        for _ in range(2):
            counts.append(bytecodes(lambda: stacked(fp.each(x)).sum().backward()))  # noqa: B023
    assert counts[1] == counts[3]


@pytest.mark.parametrize("given", [lambda ens: ens, lambda ens: ens.stacked])
def test_targets_and_averages_of_a_whole_ensemble(given):
    ens = fp.Ensemble([convnet() for _ in range(3)])
    target, flattened, ema = copy.deepcopy(ens), copy.deepcopy(ens), fp.EMA(given(ens), decay=0.75)
    ema.update()
    before = copy.deepcopy(ens.state_dict())
    ens(torch.randn(2, 3, 5, 5))
    ens.tensor.add_(1)
    expected = {k: before[k].lerp(v, 0.25) if v.is_floating_point() else v.clone() for k, v in ens.state_dict().items()}
    torch.testing.assert_close(target.lerp_(given(ens), 0.25).state_dict(), expected)
    fp.flatten(given(flattened), buffers=True).lerp_(given(ens), 0.25)
    assert_near(flattened.tensor.clone(), target.tensor.clone())
    ema.update()
    with ema.applied():
        torch.testing.assert_close(ens.state_dict(), expected)
    assert_linked(ens)
    with pytest.raises(ValueError, match="3 members, and the other has 2"):
        target.lerp_(fp.Ensemble([convnet(), convnet()]), 0.5)


@pytest.mark.parametrize("case", ["mlp", "batchnorm", "batchnorm in eval", "tied", "frozen in part", "lstm", "buffers"])
def test_a_call_on_rows_is_a_call_on_each_row(case):
    make, shape, _ = CASES[case]
    ours = make().double()
    theirs = copy.deepcopy(ours)
    flat = fp.flatten(ours)
    rows = (flat.to_vector() + torch.randn(3, flat.numel()) / 10).requires_grad_()
    xs = torch.randn(3, *shape).double() if shape else torch.randint(7, (3, 9))

    def loss(rows):
        return tree_leaves(flat.call(rows, fp.each(xs)))[0].sin().sum()

    expected = sum(tree_leaves(fp.flatten(theirs).call(row, x))[0].sin().sum() for row, x in zip(rows, xs))
    assert_near(found := loss(rows), expected)
    assert_near(gradient := torch.autograd.grad(found, rows)[0], torch.autograd.grad(expected, rows)[0], steps=4)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    if case in ("mlp", "tied"):
        assert_near(torch.func.grad(loss)(rows.detach()), gradient)
        assert calls_of(ours, lambda: loss(rows)) == 1


def small():
    layers = lambda: nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))  # noqa: E731
    return fp.Ensemble([layers() for _ in range(2)]), torch.randn(5, 3)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
def test_torchs_fused_kernels_are_kept_off_the_stack(kind):
    ens, x = small()
    before = ens.tensor.clone()
    ens.stacked(x).sum().backward()
    with pytest.raises(RuntimeError, match="fused=True needs contiguous"):
        kind(ens.stacked.parameters(), fused=True).step()
    assert_same(ens.tensor.clone(), before)


@pytest.mark.parametrize("kind", [torch.optim.SGD, fp.optim.SGD])
def test_a_step_on_the_stack_does_not_drop_the_members_gradients(kind):
    ens, x = small()
    optimizer = kind(ens.stacked.parameters(), lr=0.1)
    ens(x).sum().backward()
    with pytest.raises(RuntimeError, match="would ignore them"):
        optimizer.step()
    ens.stacked(x).sum().backward()
    optimizer.step()  # those were left over
    (ens.stacked(x).sum() + sum(p.square().sum() for p in ens.parameters())).backward()
    with pytest.raises(RuntimeError, match="would ignore them"):
        optimizer.step()
    ens.members.zero_grad()
    optimizer.step()


def test_call_on_the_stack_leaves_the_members_alone():
    ens, x = small()
    before, flat, twin = ens.tensor.clone(), fp.flatten(ens.stacked), copy.deepcopy(ens)
    twin.tensor.mul_(2)
    assert_near(flat.call(2 * flat.to_vector(), x), twin(x))
    assert_same(ens.tensor.clone(), before)


def test_a_layer_of_the_stack_has_the_mode_of_the_members_layers():
    ens, _ = small()
    stacked = copy.deepcopy(ens.stacked)
    for each in (ens.stacked, stacked):
        assert not each.get_submodule("1").eval().training
    assert [[layer.training for layer in model] for model in ens.members] == [[True, False, True]] * 2
    ens.train()
    assert not stacked.get_submodule("1").training


def test_modes_that_are_assigned_back_reach_the_members():
    ens, _ = small()
    ens.stacked.get_submodule("1").eval()
    modes = [(module, module.training) for module in ens.stacked.modules()]
    ens.stacked.eval()
    for module, mode in modes:
        module.training = mode
    assert [[layer.training for layer in model] for model in ens.members] == [[True, False, True]] * 2


def test_one_member_has_its_own_gradients_on_one_thin_image():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm2d(3).eval(), nn.Linear(3, 3))
    twin, x = copy.deepcopy(model), torch.randn(1, 3, 1, 3)
    (fp.Ensemble([model])(x).sin().sum() + twin(x).sin().sum()).backward()
    assert_near(model[0].weight.grad, twin[0].weight.grad)


def test_freezing_reaches_both_sides_and_any_member_is_noticed():
    ens, x = small()
    for freezes, thaws in ((ens, ens.stacked), (ens.stacked, ens)):
        freezes.requires_grad_(False)
        thaws.requires_grad_(True)
        assert ens.stacked(x).requires_grad and ens(x).requires_grad
    ens.members[1].requires_grad_(False)
    with pytest.raises(ValueError, match="not in member 1"):
        ens.stacked(x)


def test_the_whole_call_can_be_checkpointed():
    ens, x = small()
    expected = torch.autograd.grad(ens.stacked(x).sin().sum(), list(ens.stacked.parameters()))
    checkpoint(ens.stacked, x, use_reentrant=False).sin().sum().backward()
    for parameter, gradient in zip(ens.stacked.parameters(), expected):
        assert_same(parameter.grad, gradient)


def test_a_mixture_notices_a_write_to_the_stack():
    ens, x = small()
    weight = ens.stacked.get_parameter("2.weight")
    loss = ens.mixed(torch.ones(2, requires_grad=True))(x).sum()
    weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_diverged_member_with_no_share_adds_nothing():
    ens, x = small()
    ens.tensor[1] = torch.nan
    assert_same(ens.average([1.0, 0.0])["0.weight"], ens.members[0][0].weight.detach())
    assert_near(ens.mixed([1.0, 0.0])(x), ens.members[0](x))


def small_models():
    return [nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)).double() for _ in range(3)]


def hook_first_layer(model):
    return model.get_submodule("0").register_forward_hook(lambda layer, inputs, output: output.relu())


@pytest.mark.parametrize("make", [fp.optim.AdamW, lambda model: torch.optim.AdamW(model.parameters())])
@pytest.mark.parametrize("event", ["prune", "parametrize", "hook"])
def test_a_change_in_mid_run_gives_the_separate_runs(event, make):
    models = small_models()
    twins, stacked = copy.deepcopy(models), fp.Ensemble(models).stacked
    runs = [(model, make(model)) for model in (stacked, *twins)]
    for step, x in enumerate(torch.randn(5, 6, 4).double()):
        for model in [*([stacked] if event == "hook" else models), *twins] if step == 2 else ():
            if event == "hook":
                hook_first_layer(model)
            elif event == "prune":
                prune.l1_unstructured(model[0], "weight", 0.5)
            else:
                parametrize.register_parametrization(model[0], "weight", nn.Tanh())
        for model, optimizer in runs:
            optimizer.zero_grad()
            model(x).sin().sum().backward()
            optimizer.step()
    for model, twin in zip(models, twins):
        torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-10, atol=1e-12)


def test_a_hook_on_a_layer_of_the_stack_can_be_removed():
    stacked, x = fp.Ensemble(small_models()).stacked, torch.randn(6, 4).double()
    before, handle = stacked(x), hook_first_layer(stacked)
    assert not torch.allclose(stacked(x), before)
    handle.remove()
    assert torch.equal(stacked(x), before)


@pytest.mark.parametrize("make", [fp.optim.AdamW, torch.optim.AdamW])
def test_an_optimizer_of_the_members_is_refused_the_stacks_gradients(make):
    ens, x = fp.Ensemble(small_models()), torch.randn(6, 4).double()
    optimizer, before = make(ens.parameters()), ens.tensor.clone()
    ens.stacked(x).sum().backward()
    with pytest.raises(RuntimeError, match="Make the optimizer on ens.stacked"):
        optimizer.step()
    ens(x).sum().backward()
    optimizer.step()
    assert not torch.equal(ens.tensor, before)


class Holding(nn.Module):
    def __init__(self, ens):
        super().__init__()
        self.ens = ens

    def forward(self, x):
        return self.ens.stacked(x)


def normed(count=3):
    return fp.Ensemble([nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)) for _ in range(count)])


@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_grad_of_a_module_that_holds_the_ensemble_clears_the_stack(set_to_none):
    model = nn.Sequential(Holding(ens := normed()))
    model(torch.randn(5, 4)).exp().sum().backward()
    list(model.parameters())
    assert all(p.grad is not None for p in ens.stacked.parameters())
    model.zero_grad(set_to_none)
    assert all(p.grad is None if set_to_none else not p.grad.any() for p in ens.stacked.parameters())


def test_ddp_must_have_the_stacks_parameters(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    x = torch.randn(5, 4)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        nn.parallel.DistributedDataParallel(normed().stacked)(x).sum().backward()
        with pytest.raises(RuntimeError, match="would not average"):
            nn.parallel.DistributedDataParallel(Holding(normed()))(x)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("wrap", [lambda stack: stack, nn.Sequential])
def test_safetensors_saves_and_loads_a_stack(wrap, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    ens, other = normed(), normed()
    ens.stacked(torch.randn(5, 4))
    safetensors.save_model(wrap(ens.stacked), tmp_path / "stack")
    safetensors.load_model(wrap(other.stacked), tmp_path / "stack")
    torch.testing.assert_close(other.state_dict(), ens.state_dict(), rtol=0, atol=0)


def test_an_edit_of_a_layer_of_the_stack_reaches_the_members_or_raises():
    ens, x = normed(), torch.randn(5, 4)
    stacked, expected = ens.stacked, ens(x)
    stacked.get_submodule("1").momentum = 0.5
    assert [member[1].momentum for member in ens.members] == [0.5] * 3
    for edit in (
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        lambda layer: parametrize.register_parametrization(layer, "weight", nn.Tanh()),
        lambda layer: setattr(stacked, "0", nn.Linear(4, 3)),
        lambda layer: setattr(stacked, "scale", nn.Parameter(torch.ones(3))),
    ):
        with pytest.raises(ValueError, match="no part of the members"):
            edit(stacked.get_submodule("0"))
        assert_near(stacked(x), expected)


@pytest.mark.slow
def test_weight_norm_in_mid_run():
    ens, x = normed(2), torch.randn(5, 4)
    twins, stacked = copy.deepcopy(ens.members), ens.stacked
    for model in (*ens.members, *twins):
        nn.utils.parametrizations.weight_norm(model[0])
    for model in (stacked, *twins):
        model(x).exp().sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    torch.testing.assert_close(ens.members.state_dict(), twins.state_dict())
