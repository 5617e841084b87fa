"""Memory that a parameter shares with something outside the model stays shared."""

import gc
import io
import sys
import weakref

import numpy as np
import pytest
import torch
from support import assert_same, mlp
from torch import nn

import flatparams as fp


def another_models_weight(model):
    critic = mlp()
    critic[0].weight.data = model[0].weight.data
    return critic[0].weight


def an_array_underneath(model):
    array = np.ones((8, 5), dtype=np.float32)
    model[0].weight.data = torch.from_numpy(array)
    return array


def a_vector_underneath(model):
    nn.utils.vector_to_parameters(vector := torch.ones(75), model.parameters())
    return vector


@pytest.mark.parametrize(
    "share",
    [
        another_models_weight,
        an_array_underneath,
        a_vector_underneath,
        lambda model: model[0].weight.detach().numpy()[2:],
        lambda model: np.from_dlpack(model[0].weight.detach()),
    ],
)
def test_a_parameter_stays_with_what_cannot_move(share):
    model = mlp()
    other = share(model)
    flat = fp.flatten(model).fill_(3)
    with pytest.raises(RuntimeError, match="'0.weight' shares memory with"):
        _ = flat.tensor
    assert (other == 3).all()
    del other
    assert flat.tensor.sum() == 3 * 75


@pytest.mark.parametrize("loaded", [False, True])
def test_views_move_along(loaded):
    model = mlp()
    if loaded:
        torch.save(model.state_dict(), file := io.BytesIO())
        model.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=True)
    state, row, turned = model.state_dict(), model[0].weight.data[1, 2:], model[2].weight.T
    flat = fp.flatten(model)
    named = flat["0.bias"]
    for move in (lambda: None, lambda: model[2].bias.data.set_(torch.ones(3)), flat.release):
        move()
        (flat if move == flat.release else flat.tensor).add_(torch.randn(75))
        assert_same(state["0.weight"], model[0].weight.data)
        assert_same(
            (row, turned.data, named + 0), (model[0].weight.data[1, 2:], model[2].weight.data.T, model[0].bias.data)
        )


def test_sharing_that_began_after_flattening_outlives_release():
    flat = fp.flatten(model := mlp())
    other = another_models_weight(model)
    flat.release()
    flat.fill_(2)
    assert (other == 2).all()


def test_a_model_that_was_given_a_snapshots_tensors_leaves_them_alone():
    snapshot, model = fp.Snapshot(mlp()).fill_(1), mlp()
    model.load_state_dict(state := snapshot.state_dict(), assign=True)
    fp.flatten(model).tensor.zero_()
    assert snapshot.sum() == 75 and state["0.bias"].all()


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the process's mappings from /proc.")
def test_a_mapped_checkpoint_needs_no_search_and_a_mapped_array_does(tmp_path, monkeypatch):
    torch.save(mlp().state_dict(), tmp_path / "model.pt")
    (model := mlp()).load_state_dict(torch.load(tmp_path / "model.pt", mmap=True), assign=True)
    with monkeypatch.context() as patch:
        patch.delattr(gc, "get_objects")
        assert len(fp.flatten(model).tensor) == 75
    np.save(tmp_path / "bias.npy", np.ones(3, dtype=np.float32))
    model[2].bias.data = torch.from_numpy(array := np.load(tmp_path / "bias.npy", mmap_mode="c"))
    fp.flatten(model).fill_(3)
    assert (array == 3).all()


def test_the_search_keeps_no_variable_alive():
    model, unrelated = mlp(), torch.ones(1)
    an_array_underneath(model)
    reference = weakref.ref(unrelated)
    fp.flatten(model)
    del unrelated
    gc.collect()
    assert reference() is None


def test_a_slice_that_refuses_cuda_sharing_does_so_where_torch_asks():
    from flatparams.compat.sharing import refuse_cuda_sharing

    tensor = torch.ones(2)
    refuse_cuda_sharing(tensor.untyped_storage())
    with pytest.raises(RuntimeError, match=r"release\(\)"):
        tensor.detach()._typed_storage()._share_cuda_()


@pytest.mark.cuda
def test_sending_a_flattened_cuda_parameter_names_the_remedy():
    fp.flatten(model := mlp().cuda())
    with pytest.raises(RuntimeError, match=r"release\(\)"):
        torch.multiprocessing.reductions.reduce_tensor(model[2].bias.detach())


def test_the_members_of_an_ensemble_share_one_search(monkeypatch):
    torch.save([nn.Linear(3, 2) for _ in range(6)], file := io.BytesIO())
    models, searches = torch.load(io.BytesIO(file.getvalue()), weights_only=False), []
    expected = torch.stack([nn.utils.parameters_to_vector(model.parameters()).detach() for model in models])
    monkeypatch.setattr(gc, "get_objects", lambda found=gc.get_objects: searches.append(1) or found())
    assert torch.equal(fp.Ensemble(models).tensor, expected)
    assert len(searches) <= 2
