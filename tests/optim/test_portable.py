"""torch.distributed.checkpoint in one process: between our optimizers, torch's, and those of release 0.1."""

import copy
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from optimizing import assert_agree, train, twins
from support import assert_same, bag, state_of
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import flatparams as fp

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def resume(folder, saved, model, optimizer):
    dcp.save({"optimizer": saved}, checkpoint_id=folder)
    state = {"optimizer": get_optimizer_state_dict(model, optimizer)}
    dcp.load(state, checkpoint_id=folder)
    set_optimizer_state_dict(model, optimizer, state["optimizer"])


def normalized(p, g, late, unused, *, lr=0.1, step):
    if step > 1:
        late += g
    p -= lr * (g + late if step > 1 else g) / g.norm()


MAKERS = {
    "rule": lambda model: fp.optim.RuleOptimizer(model, normalized),
    "AdamW": lambda model: fp.optim.AdamW(model, state_dtype=torch.bfloat16),
    "SAM": lambda model: fp.optim.SAM(model, fp.optim.Adam),
    "SAM of torch": lambda model: fp.optim.SAM(model, torch.optim.SGD, momentum=0.9),
    "MeZO": lambda model: fp.optim.MeZO(model, lr=0.01, seed=1),
}


def run(model, optimizer, steps):
    def closure():
        loss = sum(p.sin().sum() for p in model)
        if loss.requires_grad:
            optimizer.zero_grad()
            loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
    optimizer.zero_grad()


@pytest.mark.parametrize("name", MAKERS)
def test_asking_for_the_state_changes_nothing_and_resuming_is_exact(name, tmp_path):
    ours, theirs = twins()
    first, straight = MAKERS[name](ours), MAKERS[name](theirs)
    get_optimizer_state_dict(ours, first)
    assert_same(ours, theirs)
    first = first if name != "rule" else MAKERS[name](ours)
    run(ours, first, 3)
    resumed = MAKERS[name](ours)
    resume(tmp_path, get_optimizer_state_dict(ours, first), ours, resumed)
    run(ours, resumed, 2)
    run(theirs, straight, 5)
    assert_same(ours, theirs)
    assert getattr(resumed, "steps", 5) == 5


@pytest.mark.parametrize("order", [(torch.optim, fp.optim), (fp.optim, torch.optim)], ids=["to ours", "to torch"])
@pytest.mark.parametrize(
    ("name", "options"), [("AdamW", {}), ("SGD", {}), ("SGD", {"momentum": 0.9, "dampening": 0.5}), ("RMSprop", {})]
)
def test_checkpoints_go_between_torch_and_ours(order, name, options, tmp_path):
    ours, theirs = twins()
    first, second = (getattr(package, name)(ours.parameters(), lr=0.1, **options) for package in order)
    straight = getattr(torch.optim, name)(theirs.parameters(), lr=0.1, **options)
    train([(ours, first), (theirs, straight)], range(2))
    ours.zero_grad()
    resume(tmp_path, get_optimizer_state_dict(ours, first), ours, second)
    train([(ours, second), (theirs, straight)], range(2, 4))
    assert_agree(name, ours, theirs, 4)


def test_a_checkpoint_with_the_keys_of_release_0_1_opens_whole(tmp_path):
    model, _ = twins()
    first, second = fp.optim.AdamW(model, max_grad_norm=2.0, rounding="nearest"), fp.optim.AdamW(model)
    train([(model, first)], [0])
    model.zero_grad()
    names = [name for name, _ in model.named_parameters()]
    saved = {"state": dict(zip(names, first.state.values())), "param_groups": [first.defaults | {"params": names}]}
    resume(tmp_path, saved, model, second)
    assert second.param_groups[0].items() >= first.defaults.items()
    assert_same(list(second.state.values()), list(first.state.values()))


def test_an_optimizer_can_be_given_to_the_checkpoint_as_it_is(tmp_path):
    ours, theirs = twins()
    first, second = fp.optim.Adam(ours, skip_nonfinite=True), fp.optim.Adam(theirs)
    train([(ours, first)], [0])
    dcp.save({"optimizer": first}, checkpoint_id=tmp_path)
    dcp.load({"optimizer": second}, checkpoint_id=tmp_path)
    assert second.skip_nonfinite
    assert_same(list(second.state.values()), list(first.state.values()))


def test_prodigys_start_at_zero_and_8_bit_state_resume_and_keep_to_their_shape(tmp_path):
    ours, theirs = twins((67, 65), (3,))
    for model in ours, theirs:
        model[0].data.zero_()
    turned = bag((65, 67), (3,))
    first, resumed, straight = (
        fp.optim.Prodigy(model, d0=0.01, state_dtype=torch.int8) for model in (ours, ours, theirs)
    )
    run(ours, first, 3)
    resume(tmp_path / "same", get_optimizer_state_dict(ours, first), ours, resumed)
    run(ours, resumed, 2)
    run(theirs, straight, 5)
    assert_same(ours, theirs)
    first, other = (fp.optim.AdamW(model, state_dtype=torch.int8) for model in (ours, turned))
    with pytest.raises(ValueError, match="is 8-bit, and not for"):
        resume(tmp_path / "turned", get_optimizer_state_dict(ours, first), turned, other)


def test_a_checkpoint_of_another_optimizer_is_refused(tmp_path):
    model, _ = twins()
    saved = get_optimizer_state_dict(model, fp.optim.Adamax(model))
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        resume(tmp_path, saved, model, fp.optim.RAdam(model))


@pytest.mark.parametrize("full", [False, True])
def test_narrow_state_goes_through_a_file_that_a_default_load_opens(full):
    ours, theirs = twins()
    first, second = fp.optim.AdamW(ours, state_dtype=torch.bfloat16), fp.optim.AdamW(theirs)
    train([(ours, first)], [0])
    options, file, before = StateDictOptions(full_state_dict=full), io.BytesIO(), state_of(theirs)
    torch.save(get_optimizer_state_dict(ours, first, options=options), file)
    file.seek(0)
    set_optimizer_state_dict(theirs, second, copy.deepcopy(torch.load(file)), options=options)
    assert_same(list(second.state.values()), list(first.state.values()))
    assert_same(theirs, before)
