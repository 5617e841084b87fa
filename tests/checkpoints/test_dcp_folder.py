import math
import os
import pickle
import shutil

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from damage import assert_damage_is_named
from files import mean, refused, save, states
from hypothesis import given
from hypothesis import strategies as st
from ranks import ranks
from safetensors.torch import load_file
from support import assert_same
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from typer.testing import CliRunner

import flatparams as fp
from bench.files import COMMAND, run
from flatparams.checkpoints import chunks, dcp_folder, streaming
from flatparams.cli import app

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


def saved(state, path):
    dcp.save(state, checkpoint_id=path)
    return path


def loaded(state, path):
    dcp.load(state, checkpoint_id=path)
    return state


def zeros(state):
    return {name: torch.zeros_like(value) for name, value in state.items()}


def sharded():
    """Five rows split unevenly, and the last layer leaves one rank with nothing."""
    model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1))
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    return model, torch.optim.AdamW(model.parameters(), lr=0.1)


def whole(model):
    return {name: value.full_tensor() for name, value in model.state_dict().items()}


def train(folder):
    model, optimizer = sharded()
    for step in (8, 9, 10):
        model(torch.randn(4, 3)).square().sum().backward()
        optimizer.step()
        state = dict(zip(("model", "opt"), get_state_dict(model, optimizer)), step=step)
        saved({"app": state}, folder / f"run/step-{step}")
        weights, moment = whole(model), optimizer.state[model[0].weight]["exp_avg"].full_tensor()
        if dist.get_rank() == 0:
            torch.save((weights, moment), folder / f"{step}.pt")


def resume(folder, expected, moment):
    model, optimizer = sharded()
    state = dict(zip(("model", "opt"), get_state_dict(model, optimizer)), step=0)
    state = loaded({"app": state}, folder / "mean")["app"]
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["opt"])
    assert_same(whole(model), expected)
    assert_same(optimizer.state[model[0].weight]["exp_avg"].full_tensor(), moment)
    assert state["step"] == 10


def test_fsdp2_resumes_from_the_mean_of_its_run(tmp_path):
    ranks(2).run(train, tmp_path)
    assert (
        CliRunner()
        .invoke(app, ["average", str(tmp_path / "run"), "--last", "2", "-o", str(tmp_path / "mean")])
        .exit_code
        == 0
    )
    (older, _), (newest, moment) = (torch.load(tmp_path / f"{step}.pt") for step in (9, 10))
    expected = mean([older, newest])
    ranks(2).run(resume, tmp_path, expected, moment)
    assert_same(loaded({"app": {"model": zeros(expected)}}, tmp_path / "mean")["app"]["model"], expected)
    fp.checkpoints.average(tmp_path / "run", tmp_path / "mean.safetensors", last=2)
    assert_same(load_file(tmp_path / "mean.safetensors"), expected)
    (tmp_path / "run/step-9/__1_0.distcp").unlink()
    refused([tmp_path / "run/step-9"], tmp_path, "step-9", "__1_0.distcp", "all ranks")


def save_by_each_axis(value, path):
    mesh = init_device_mesh("cpu", (2,))
    saved({f"by{axis}": distribute_tensor(value, mesh, [Shard(axis)]) for axis in range(value.ndim)}, path)


def test_shards_along_any_axis_in_any_range(tmp_path, monkeypatch):
    value = torch.randn(3, 5, 4)
    ranks(2).run(save_by_each_axis, value, tmp_path / "in")
    for entry in fp.checkpoints.open(tmp_path / "in").entries.values():
        assert len(entry.chunks) == 2
        for start in range(0, 60, 7):
            for stop in range(start, 61, 5):
                assert_same(entry.read(start, stop), value.flatten()[start:stop])
    expected = dict.fromkeys(("by0", "by1", "by2"), value)
    monkeypatch.setattr(dcp_folder, "_CHUNK_BYTES", 36)
    monkeypatch.setattr(dcp_folder, "_UNCUT_BYTES", 0)
    fp.checkpoints.average([tmp_path / "in"], tmp_path / "out")
    assert_same(loaded(zeros(expected), tmp_path / "out"), expected)


@given(st.lists(st.integers(1, 4), max_size=4).map(tuple), st.integers(1, 30), st.data())
def test_blocks_tile_a_tensor_in_order_and_nothing_else_does(shape, most, data):
    numbers = torch.arange(math.prod(shape)).view(shape)
    found = list(chunks.blocks(shape, most, data.draw(st.lists(st.integers(0, 5)))))
    values = [numbers[tuple(slice(at, at + size) for at, size in zip(*box))].flatten() for box in found]
    assert_same(torch.cat(values), numbers.flatten())
    assert max(map(len, values)) <= most and chunks.tile(found, shape)
    assert not chunks.tile(found[1:], shape)
    assert len(found) == 1 or not chunks.tile([found[1], *found[1:]], shape)


def test_large_strided_and_odd_tensors_change_dtype(tmp_path, monkeypatch):
    contents = states(2)
    for state in contents:
        state |= {"large": torch.randn(70, 90), "turned": torch.randn(3, 4).T, "empty": torch.ones(0, 2)}
        state["straight"] = torch.randn(4, 3)
    inputs = [saved(state, tmp_path / str(number)) for number, state in enumerate(contents)]
    (inputs[0] / "meta.json").write_text("{}")
    monkeypatch.setattr(streaming, "BATCH_BYTES", 12_000)
    monkeypatch.setattr(dcp_folder, "_CHUNK_BYTES", 5_000)
    fp.checkpoints.average([inputs[0], save(contents[1], tmp_path / "1.pt")], tmp_path / "out", dtype="bfloat16")
    expected = mean(contents, dtype=torch.bfloat16)
    assert_same(loaded(zeros(expected), tmp_path / "out"), expected)
    assert_same(dict(fp.checkpoints.open(tmp_path / "out")), expected)
    assert (tmp_path / "out/meta.json").read_text() == "{}"


def test_every_set_is_combined_and_names_come_and_go(tmp_path):
    def state(value, **more):
        return {"model": {"weight": torch.full((2,), value), **more}, "ema": {"weight": torch.full((2,), 10 * value)}}

    inputs = [
        saved(state(1.0, old=torch.ones(3)), tmp_path / "a"),
        saved(state(3.0, new=torch.ones(4)), tmp_path / "b"),
    ]
    fp.checkpoints.average(inputs, tmp_path / "out", missing="keep")
    found = loaded(state(0.0, old=torch.zeros(3), new=torch.zeros(4)), tmp_path / "out")
    assert_same(found["model"], state(2.0, old=torch.ones(3), new=torch.ones(4))["model"])
    assert_same(found["ema"], state(2.0)["ema"])
    (tmp_path / "out/__5_0.distcp").touch()
    fp.checkpoints.average(inputs, tmp_path / "out", missing="drop", force=True)
    assert set(dcp.FileSystemReader(tmp_path / "out").read_metadata().state_dict_metadata) == {
        "model.weight",
        "ema.weight",
    }
    assert sorted(os.listdir(tmp_path / "out")) == [".metadata", "__0_0.distcp"]


def test_weights_at_the_top_beside_a_trainers_state(tmp_path):
    """As torchtitan saves them."""

    def state(value):
        rest = {"state.norm.weight.exp_avg": torch.full((2,), value), "none": torch.ones(0), "param_groups.lr": value}
        loader = {"seen": torch.arange(int(value))}
        return {"norm.weight": torch.full((2,), value), "optimizer": rest, "dataloader": loader}

    inputs = [saved(state(value), tmp_path / f"step-{value:.0f}") for value in (1.0, 3.0)]
    fp.checkpoints.average(inputs, tmp_path / "out.pt")
    assert_same(torch.load(tmp_path / "out.pt"), {"norm.weight": torch.full((2,), 2.0)})
    fp.checkpoints.average(tmp_path, tmp_path / "out", last=2)
    found = loaded(state(0.0) | {"dataloader": {"seen": torch.zeros(3).long()}}, tmp_path / "out")
    assert found["norm.weight"].tolist() == [2, 2] and found["dataloader"]["seen"].tolist() == [0, 1, 2]
    assert found["optimizer"]["param_groups.lr"] == found["optimizer"]["state.norm.weight.exp_avg"][0] == 3


def test_accelerates_folder_has_one_inside(tmp_path):
    contents = states(2)
    for number, state in enumerate(contents):
        saved({"model": state}, tmp_path / f"{number}/pytorch_model_fsdp_0")
        saved({"optimizer": {"state": {"exp_avg": torch.ones(2)}}}, tmp_path / f"{number}/optimizer_0")
    fp.checkpoints.average([tmp_path / "0", tmp_path / "1"], tmp_path / "out")
    assert_same(loaded({"model": zeros(contents[0])}, tmp_path / "out/pytorch_model_fsdp_0")["model"], mean(contents))
    assert (tmp_path / "out/optimizer_0/.metadata").exists()


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def edited(path, change):
    metadata = dcp.FileSystemReader(path).read_metadata()
    change(metadata)
    (path / ".metadata").write_bytes(pickle.dumps(metadata))
    return path


def test_no_pickled_code_runs(tmp_path):
    trap = Trap(tmp_path / "ran")
    path = saved({"weight": torch.ones(2), "config": trap}, tmp_path / "in")
    edited(path, lambda metadata: setattr(metadata, "extra", trap))
    assert "mkdir" in fp.checkpoints.average([path, path], tmp_path / "out").notes[-1]
    (path / ".metadata").write_bytes(pickle.dumps(trap))
    refused([path], tmp_path / "in", path, "damaged")
    assert not trap.path.exists()


def test_what_cannot_be_read_says_why(tmp_path):
    def check(change, *words):
        shutil.rmtree(tmp_path / "in", ignore_errors=True)
        refused([edited(saved({"w": torch.ones(4)}, tmp_path / "in"), change)], tmp_path, tmp_path / "in", *words)

    def place(**fields):
        return lambda metadata: vars(next(iter(metadata.storage_data.values()))).update(fields)

    check(place(relative_path="../other.distcp"), "outside")
    check(place(transform_descriptors=["stream.zstd/1"]), "zstd")
    check(lambda metadata: setattr(metadata.state_dict_metadata["w"], "size", torch.Size([5])), "'w'", "make up")
    (tmp_path / "in/.metadata").rename(tmp_path / "in/__0.metadata")
    refused([tmp_path / "in"], tmp_path, "use_collectives")
    (tmp_path / "in/__0.metadata").unlink()
    refused([tmp_path / "in"], tmp_path, "no .metadata")


@pytest.mark.parametrize("file", [".metadata", "__0_0.distcp"])
def test_damage_is_named(tmp_path, file):
    path = saved({"model": {"weight": torch.ones(2, 3), "bias": torch.ones(2)}, "step": 1}, tmp_path / "damaged")
    assert_damage_is_named(path, path / file, tmp_path / "out", 80)


@pytest.mark.slow
def test_memory_is_bounded(tmp_path):
    path = saved({"weight": torch.ones(1 << 13, 1 << 14), "optimizer": {"m": torch.ones(1 << 27)}}, tmp_path / "in")
    _, bare = run([COMMAND[0], "-c", "import torch"])
    _, peak = run([*COMMAND, "average", path, path, path, "-o", tmp_path / "out"])
    assert peak - bare < 300


def test_only_checkpoints_of_one_layout_share_an_index(tmp_path):
    contents = [{"w": torch.randn(shape)} for shape in ((2, 3), (2, 3), (3, 2))]
    contents += [{"storage_meta": torch.randn(2), "w": torch.randn(shape)} for shape in ((2, 3), (3, 2))]
    opened = [fp.checkpoints.open(saved(state, tmp_path / str(number))) for number, state in enumerate(contents)]
    assert opened[0].index is opened[1].index is not opened[2].index
    for checkpoint, state in zip(opened, contents):
        assert_same(dict(checkpoint), state)
