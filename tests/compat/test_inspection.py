"""What only frames, live objects and reference counts show. test_wrappers.py pins ZeRO and distributed checkpoints."""

import gc
import io
import pickle
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from ranks import on_ranks
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointFunction, checkpoint

import flatparams as fp
from flatparams.compat import layers, recomputation
from flatparams.compat.trainer import training_run


@pytest.mark.parametrize("frozen", [False, True])
def test_a_loaded_flatparams_finds_its_model(frozen):
    model, x = nn.Sequential(nn.Linear(2, 2)), torch.ones(2)
    torch.save((model, fp.flatten(model)), file := io.BytesIO())
    loaded, flat = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    try:
        if frozen:
            gc.freeze()
        assert_close(flat.call(flat.to_vector(), x), model(x))
        assert not frozen or gc.get_freeze_count()
    finally:
        gc.unfreeze()
    flat.fill_(3)
    assert loaded(x).tolist() == [9, 9]


def test_the_protocol_decides_whether_the_module_is_stored():
    flat, x = fp.flatten(model := nn.Linear(2, 2)), torch.ones(2)
    assert b"Linear" not in pickle.dumps(flat, 2)
    assert_close(pickle.loads(pickle.dumps(flat, 2)).to_vector(), flat.to_vector())
    assert_close(pickle.loads(pickle.dumps(flat)).call(flat.to_vector(), x), model(x))


@on_ranks(2)
def test_zeros_buckets_stay_in_place_after_gc_freeze():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = nn.Linear(2, 2)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, parameters_as_bucket_view=True)
    address = model.weight.data_ptr()
    gc.freeze()
    try:
        fp.flatten(model)
    finally:
        gc.unfreeze()
    assert model.weight.data_ptr() == address
    del optimizer.parameters_as_bucket_view
    with pytest.raises(RuntimeError, match="needs ZeroRedundancyOptimizer.parameters_as_bucket_view"):
        fp.flatten(nn.Linear(2, 2))
    optimizer.parameters_as_bucket_view = False


@on_ranks(2)
def test_fsdp_that_hides_its_shards_is_refused():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(nn.Linear(2, 2), mesh=init_device_mesh("cpu", (2,)))
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr("torch.distributed._composable_state._module_state_mapping")
        with pytest.raises(RuntimeError, match="needs FSDP2's private state"):
            fp.flatten(model)


def test_each_reentrant_checkpoint_counts(monkeypatch):
    gc.collect()
    before = recomputation.reentrant_checkpoints()
    output = checkpoint(torch.sin, torch.ones(1, requires_grad=True), use_reentrant=True)
    assert output.requires_grad and recomputation.reentrant_checkpoints() == before + 1
    monkeypatch.setattr(CheckpointFunction, "_backward_cls", int)  # its instances do not count
    recomputation._node_class.cache_clear()
    with pytest.raises(RuntimeError, match="notice activation checkpointing"):
        recomputation.reentrant_checkpoints()


def test_a_changed_trainer_is_followed_or_refused():
    class Trainer:
        args = SimpleNamespace(output_dir="out")

        def train(self, resume_from_checkpoint=None, trial=None):
            return training_run(Trainer)

    class Renamed:
        def train(self, resume=None, trial=None):
            return training_run(Renamed)

    assert Trainer().train("last")[1:] == ("last", Path("out"))
    with pytest.raises(RuntimeError, match="_get_output_dir"):
        Trainer().train(trial=1)
    with pytest.raises(RuntimeError, match="resume_from_checkpoint"):
        Renamed().train()


def test_buffers_that_are_not_saved_show_without_the_private_set():
    model = nn.BatchNorm1d(2)
    model.register_buffer("mask", torch.ones(2), persistent=False)
    assert layers._unsaved_buffers(model) == layers.transient_buffers(model) == {"mask"}
