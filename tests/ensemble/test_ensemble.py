import copy
import gc
import io
import math
import pickle
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import FLOATS, INTERPRETED, Tied, assert_near, assert_same, bag, bytecodes, convnet, mlp, state_of
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.utils import parameters_to_vector

import flatparams as fp


def stacked(models, name):
    return torch.stack([model.state_dict()[name] for model in models]).double()


def test_members_become_rows_and_stay_live(device):
    models = [convnet().to(device) for _ in range(3)]
    before, parameters = [state_of(model) for model in models], [list(model.parameters()) for model in models]
    ens = fp.Ensemble(models)
    assert len(ens) == 3 and ens.names == tuple(dict(models[0].named_parameters()))
    for k, model in enumerate(models):
        assert_same(model, before[k])
        assert all(a is b for a, b in zip(model.parameters(), parameters[k]))
        assert ens[k] is fp.flatten(model) and ens[k].tensor.data_ptr() == ens.tensor[k].data_ptr()
        assert_same(ens.tensor[k], ens[k].tensor)
    ens.tensor[1] = 2
    ens.tensor *= 2
    ens[2] += 1
    ens[0] = ens[1]
    for model in models[:2]:
        assert (parameters_to_vector(model.parameters()) == 4).all()
    assert_same(models[2][0].bias.data, before[2]["0.bias"] * 2 + 1)


def test_models_that_were_flattened_or_in_another_ensemble_move_too():
    models = [mlp() for _ in range(3)]
    flat = fp.flatten(models[1])
    first = fp.Ensemble(models)
    assert first[1] is flat and first.tensor.is_contiguous()
    held, second = first.tensor, fp.Ensemble(models[1:])
    with pytest.raises(RuntimeError, match="Member 1 has moved"):
        held.zero_()
    second.tensor.fill_(2)
    first.tensor.add_(1)
    assert (flat.to_vector() == 3).all() and (second.tensor == 3).all()


def test_the_members_are_the_truth():
    models = [mlp() for _ in range(2)]
    ens, x = fp.Ensemble(models), torch.randn(4, 5).double()
    ens.double()
    models[1][2] = nn.Linear(8, 3).double()
    assert_near(ens(x), torch.stack([model(x) for model in models]))
    assert_same(ens.tensor[1], parameters_to_vector(models[1].parameters()).detach())
    ens.members.append(mlp().double())
    assert ens.tensor.shape[0] == len(ens(x)) == 3
    models[0].float()
    with pytest.raises(ValueError, match="'0.weight' has dtype torch.float32 in member 0"):
        ens.median()


def test_to_frees_the_old_rows_and_keeps_the_flatparams():
    ens = fp.Ensemble([mlp() for _ in range(2)])
    held, flat = ens.tensor, ens[0]
    assert ens.float().tensor is held
    old = StorageWeakRef(held.untyped_storage())
    del held
    ens.double()
    assert ens[0] is flat and flat.tensor.dtype == torch.float64
    assert old.expired()


def test_members_that_cannot_move_still_work():
    models, x = [mlp() for _ in range(3)], torch.randn(4, 5)
    models[2].share_memory()
    addresses = [p.data_ptr() for model in models for p in model.parameters()]
    ens = fp.Ensemble(models)
    assert addresses == [p.data_ptr() for p in ens.parameters()]
    assert_same(ens(x), torch.stack([model(x) for model in models]))
    assert_near(ens.mixed([0, 0, 1])(x), models[2](x))
    with pytest.raises(RuntimeError, match="'0.weight' of member 2 lies in memory shared"):
        ens.tensor  # noqa: B018


def test_several_dtypes_have_a_tensor_each():
    ens = fp.Ensemble([nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1).bfloat16()) for _ in range(3)])
    assert [(t.shape, t.dtype) for t in ens.tensors] == [((3, 6), torch.float32), ((3, 3), torch.bfloat16)]
    with pytest.raises(RuntimeError, match=r"Use \.tensors"):
        ens.tensor  # noqa: B018


def test_release_gives_ordinary_storage():
    ens, x = fp.Ensemble([mlp() for _ in range(2)]), torch.randn(5)
    expected = ens(x)
    ens.release()
    assert_near(ens(x), expected)
    assert all(p.untyped_storage().resizable() for p in ens.parameters())
    with pytest.raises(RuntimeError, match="released"):
        ens.tensor  # noqa: B018
    assert fp.Ensemble(ens.members).tensor.shape == (2, 75)


def test_an_ensemble_is_freed_without_the_collector():
    def used():
        ens = fp.Ensemble([convnet() for _ in range(2)])
        ens(torch.randn(2, 3, 4, 4))
        ens.mixed([1, 2])(torch.randn(2, 3, 4, 4))
        return weakref.ref(ens), weakref.ref(ens.members[0][0].weight)

    used()
    gc.disable()
    try:
        assert [ref() for ref in used()] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda ens: pickle.loads(pickle.dumps(ens))])
def test_a_copy_drives_its_own_members(duplicate):
    ens = fp.Ensemble([Tied() for _ in range(2)])
    before, twin = ens.tensor.clone(), duplicate(ens)
    assert_same(twin.tensor.clone(), before)
    twin.tensor.zero_()
    assert not twin.members[1].head.weight.any()
    assert_same(ens.tensor.clone(), before)


def test_the_state_dict_opens_with_a_default_load():
    ens, other = (fp.Ensemble([convnet() for _ in range(2)]) for _ in range(2))
    torch.save(ens.state_dict(), file := io.BytesIO())
    file.seek(0)
    other.load_state_dict(torch.load(file))
    assert_same(other.tensor.clone(), ens.tensor.clone())


def untied():
    model = Tied()
    model.head.weight = nn.Parameter(model.head.weight.clone())
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (list, "at least one member"),
        (lambda: [mlp(), mlp(), mlp(9)], r"'0.weight' has shape \(8, 5\) in member 0 and \(9, 5\) in member 2"),
        (lambda: [mlp(), mlp()[:2]], "Member 0 has '2.weight' and member 1 does not"),
        (lambda: [mlp()[:2], mlp()], "Member 1 has '2.weight' and member 0 does not"),
        (lambda: [Tied(), untied()], "'embed.weight' is tied or ordered differently"),
        (lambda: [untied(), Tied()], "'head.weight' is tied or ordered differently"),
        (lambda: [mlp()] * 2, "Members 0 and 1 share the parameter '0.weight'"),
        (lambda: [nn.ReLU()], "no parameters"),
        (lambda: [mlp(), mlp().to("meta")], "meta device"),
    ],
)
def test_members_that_differ_are_refused_before_anything_moves(make, message):
    models = make()
    addresses = [p.data_ptr() for model in models for p in model.parameters()]
    with pytest.raises(ValueError, match=message):
        fp.Ensemble(models)
    assert addresses == [p.data_ptr() for model in models for p in model.parameters()]


@pytest.mark.parametrize("members", [mlp(), mlp().state_dict(), [mlp().state_dict()]])
def test_only_a_list_of_modules_is_taken(members):
    with pytest.raises(TypeError, match="takes a list|not a module"):
        fp.Ensemble(members)


def test_a_write_through_either_tensor_is_seen_by_autograd():
    ens, x = fp.Ensemble([mlp() for _ in range(2)]), torch.randn(2, 5, requires_grad=True)
    loss = ens.members[1](x).sum()
    ens.tensor[0, 0] += 1
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
    loss = (torch.ones(2, requires_grad=True) @ ens.tensor).sum()
    ens[1].mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def middle(values, cut):
    return values.sort(0).values[cut : len(values) - cut].mean(0)


@pytest.mark.parametrize(
    "count", [2, 5, pytest.param(17, marks=pytest.mark.slow)] if INTERPRETED else [1, 2, 5, 16, 17, 40]
)
def test_median_and_trimmed_mean_agree_with_sorting(on, count):
    models = [bag((37,), (0,), (), (3, 5), device=on) for _ in range(count)]
    ens = fp.Ensemble(models)
    median, trimmed = ens.median(), ens.trimmed_mean(0.25)
    for name in ens.names:
        assert_same(median[name], middle(stacked(models, name), (count - 1) // 2).float())
        assert_near(trimmed[name], middle(stacked(models, name), count // 4))


@pytest.mark.parametrize("dtype", FLOATS[1:])
@pytest.mark.parametrize("count", [4, 20])
def test_ranks_in_every_dtype(device, dtype, count):
    models = [bag((100,), dtype=dtype, device=device) for _ in range(count)]
    median = fp.Ensemble(models).median()["0"]
    assert_same(median, stacked(models, "0").quantile(0.5, 0).to(dtype))


def test_a_thousand_members(device):
    ens = fp.Ensemble([bag((19,), device=device) for _ in range(1000)])
    values, p = stacked(ens.members, "0"), torch.rand(1000, dtype=torch.float64, device=device)
    assert_same(ens.median()["0"], middle(values, 499).float())
    assert_near(ens.trimmed_mean(0.1)["0"], middle(values, 100))
    assert_near(ens.average()["0"], values.mean(0))
    assert_near(ens.average(p)["0"], p @ values)


def test_too_many_members_to_rank_are_refused(monkeypatch):
    monkeypatch.setattr("flatparams.ensemble.ensemble.MAX_RANKED", 2)
    with pytest.raises(ValueError, match="limit for ranking them is 2"):
        fp.Ensemble([mlp() for _ in range(3)]).median()


@given(st.sampled_from([3, 4, 18]), st.integers(0, 2**32), st.sampled_from([0.0, 0.34]))
def test_ties_infinities_and_nans_rank_as_in_torch(count, seed, proportion):
    pool = torch.tensor([-math.inf, -1.0, -0.0, 0.0, 1.0, 1.0, 2.0, 3e38, math.inf, math.nan])
    values = pool[torch.randint(len(pool), (count, 200), generator=torch.Generator().manual_seed(seed))]
    ens = fp.Ensemble([nn.ParameterList([row.clone()]) for row in values])
    expected = middle(values.double(), (count - 1) // 2).masked_fill(values.isnan().any(0), math.nan)
    assert_same(ens.median()["0"], expected.float())
    assert_near(ens.trimmed_mean(proportion)["0"], middle(values.double(), int(proportion * count)))


def test_combinations_cover_buffers_and_frozen_weights(on):
    models = [convnet().to(on) for _ in range(3)]
    for k, model in enumerate(models):
        model[0].requires_grad_(False)
        model[1].running_mean.fill_([1, 2, 9][k])
        model[1].num_batches_tracked.fill_([7, 9, 8][k])
    ens = fp.Ensemble(models)
    for result, mean in ((ens.median(), 2), (ens.trimmed_mean(0), 4), (ens.average(), 4), (ens.average([2, 1, 0]), 4)):
        assert type(result) is fp.Snapshot and result.state_dict().keys() == models[0].state_dict().keys()
        assert (result["1.running_mean"] == mean).all() and result["1.num_batches_tracked"] == 8


@pytest.mark.parametrize("combine", ["median", "trimmed_mean", "average"])
def test_out_may_be_a_member_a_subset_or_a_state_dict(combine):
    ens = fp.Ensemble([convnet() for _ in range(3)])
    args = (torch.rand(3, 6),) if combine == "average" else ()
    combined = getattr(ens, combine)
    expected, part = combined(*args), fp.flatten(convnet()).select("3.*")
    assert_same(combined(*args, out=dict(reversed(state_of(convnet()).items()))), expected)
    assert_same(combined(*args, out=part)["3.bias"].clone(), expected["3.bias"])
    with pytest.raises(ValueError, match="'3.weight'"):
        combined(*args, out=convnet()[:2])
    assert combined(*args, out=ens.members[1]) is ens.members[1]
    assert_same(ens.members[1], expected)


@pytest.mark.parametrize("proportion", [-0.1, 0.5, math.nan])
def test_a_bad_proportion_is_refused(proportion):
    with pytest.raises(ValueError, match="below 0.5"):
        fp.Ensemble([mlp()]).trimmed_mean(proportion)


@pytest.mark.parametrize("count", [2, 100])
def test_combining_allocates_no_copy_of_a_member(count):
    ens, out = fp.Ensemble([bag((5000,)) for _ in range(count)]), bag((5000,))
    calls = [ens.median, ens.trimmed_mean, ens.average, lambda out: ens.average([1.0] * count, out=out)]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        for call in calls:
            call(out=out)
    assert sum(max(event.self_cpu_memory_usage, 0) for event in profile.events()) < out[0].nbytes


def test_no_python_loop_runs_over_parameters():
    def count(tensors):
        ens = fp.Ensemble([bag(*[(3,)] * tensors) for _ in range(3)])
        p = torch.rand(3, tensors)

        def call():
            return ens.median(), ens.trimmed_mean(0.4), ens.average(), ens.average(p), ens[1].add_(1), ens.tensor

        call(), call()
        return bytecodes(call)

    assert count(5) == count(50)
