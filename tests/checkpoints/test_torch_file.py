import argparse
import collections
import enum
import os
import pickle
import random
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from files import mean, refused, save, save_all, states
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from support import assert_same, convnet

import flatparams as fp

SAVING = {"zip": {}, "old": {"_use_new_zipfile_serialization": False}, "protocol 5": {"pickle_protocol": 5}}


class Trap:
    """Makes a folder if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


class Mode(enum.Enum):
    MIN = 1


class Settings(dict):
    pass


def trained(seed):
    torch.manual_seed(seed)
    model = convnet()
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 5])
    model(torch.randn(2, 3, 6, 6)).sum().backward()
    optimizer.step()
    return {
        "epoch": seed,
        "model_state_dict": model.state_dict(),
        "opt": optimizer.state_dict(),
        "schedule": scheduler.state_dict(),
        "loss": torch.tensor(0.5),
        "losses": torch.rand(5),
        "rng": torch.get_rng_state(),
    }


@pytest.mark.parametrize("options", SAVING.values(), ids=SAVING)
def test_a_training_loops_file_keeps_its_nesting(tmp_path, options):
    contents = [trained(1), trained(2)]
    paths = [save(each, tmp_path / f"{n}.PTH", **options) for n, each in enumerate(contents)]
    summary = fp.checkpoints.average(paths, tmp_path / "out")
    for loaded in (torch.load(summary.path), torch.load(summary.path, mmap=True)):
        weights = loaded.pop("model_state_dict")
        assert_same(weights, mean([each["model_state_dict"] for each in contents]))
        assert weights._metadata == contents[0]["model_state_dict"]._metadata
        assert repr(loaded) == repr({key: value for key, value in contents[0].items() if key != "model_state_dict"})
    assert all(tensor.data_ptr() % 64 == 0 for tensor in weights.values())
    assert zipfile.ZipFile(summary.path).testzip() is None
    assert "'losses'" in summary.notes[0]


@pytest.mark.parametrize("options", SAVING.values(), ids=SAVING)
def test_no_pickled_code_runs_then_or_later(tmp_path, options):
    contents = states(2)
    args = argparse.Namespace(arch="tiny", lr=[0.1], hook=Trap(tmp_path / "ran"), data=Path("a/b"))
    rest = {"args": args, "extra_state": {"best": np.float64(2.5), "seen": np.arange(6).reshape(2, 3).T}}
    rest |= {"cfg": Settings(mode=Mode.MIN, dtype=torch.bfloat16, tags={"x"}), Trap(tmp_path / "key"): 1}
    paths = [save({"model": state, **rest}, tmp_path / f"{n}.pt", **options) for n, state in enumerate(contents)]
    summary = fp.checkpoints.average(paths, tmp_path / "out.pt")
    loaded = torch.load(summary.path, weights_only=False)
    assert sorted(tmp_path.iterdir()) == [*paths, summary.path]
    assert_same(loaded["model"], mean(contents))
    assert loaded["args"] == argparse.Namespace(arch="tiny", lr=[0.1], hook=None, data=str(Path("a/b")))
    assert loaded["cfg"] == {"mode": None, "dtype": torch.bfloat16, "tags": {"x"}}
    assert loaded["extra_state"]["best"] == 2.5
    assert np.array_equal(loaded["extra_state"]["seen"], rest["extra_state"]["seen"])
    assert "'args.hook'" in summary.notes[0] and "'cfg.mode'" in summary.notes[0]


def test_a_lightning_checkpoint_loads_again(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self, args):
            super().__init__()
            self.save_hyperparameters()
            self.layer = torch.nn.Linear(args.width, 1)

        def training_step(self, batch, _):
            self.log("loss", loss := self.layer(batch).square().mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.1)

    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, monitor="loss", save_top_k=-1, save_last=True)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, callbacks=[saver], **quiet)
    trainer.fit(Module(argparse.Namespace(width=3)), torch.utils.data.DataLoader(torch.randn(4, 3)))
    summary = fp.checkpoints.average(tmp_path, tmp_path / "mean.ckpt", last=2)
    assert [path.name for path in summary.inputs] == ["epoch=1-step=8.ckpt", "epoch=2-step=12.ckpt"]
    expected = mean([torch.load(path, weights_only=False)["state_dict"] for path in summary.inputs])
    assert_same(Module.load_from_checkpoint(summary.path, weights_only=False), expected)
    assert not summary.notes


def test_timm_saves_two_sets_of_weights(tmp_path):
    timm = pytest.importorskip("timm")
    contents = []
    for epoch in range(2):
        model, ema = convnet(), convnet()
        saver = timm.utils.CheckpointSaver(
            model, torch.optim.SGD(model.parameters()), argparse.Namespace(model="tiny"), ema, checkpoint_dir=tmp_path
        )
        saver.save_checkpoint(epoch, metric=1.0)
        contents.append(ema.state_dict())
    refused(tmp_path, tmp_path, "'state_dict', 'state_dict_ema'", "--key", last=2)
    refused(tmp_path, tmp_path, "'ema'", "'state_dict', 'state_dict_ema'", last=2, key="ema")
    summary = fp.checkpoints.average(tmp_path, tmp_path / "mean.pth.tar", last=2, key="state_dict_ema")
    assert_same(timm.models.load_state_dict(str(summary.path), use_ema=True), mean(contents))
    assert "'state_dict' are copied" in summary.notes[0]


def test_a_key_reaches_any_depth_and_spares_bare_files(tmp_path):
    contents = states()
    nested = save({"nets": [{"G": contents[0], "D": contents[2]}]}, tmp_path / "gan.pt")
    inputs = [nested, save(contents[1], tmp_path / "bare.pt")]
    refused(inputs, tmp_path, "'nets.0.G', 'nets.0.D'")
    fp.checkpoints.average(inputs, tmp_path / "out.pt", key="nets.0.G")
    assert_same(torch.load(tmp_path / "out.pt"), {"nets": [{"G": mean(contents[:2]), "D": contents[2]}]})


def test_the_key_of_the_top_takes_every_model(tmp_path):
    a, b, c, d = states(4)
    paths = save_all([{"G": a, "D": b, "step": 1}, {"G": c, "D": d, "step": 2}], tmp_path, ".pt")
    fp.checkpoints.average(paths, tmp_path / "out.pt", key=".")
    assert_same(torch.load(tmp_path / "out.pt"), {"G": mean([a, c]), "D": mean([b, d]), "step": 1})


def test_one_dict_under_two_keys_changes_under_both(tmp_path):
    contents = states(2)
    paths = save_all([{"model": state, "state_dict": state} for state in contents], tmp_path, ".pt")
    assert not fp.checkpoints.average(paths, tmp_path / "out.pt").notes
    assert_same(torch.load(tmp_path / "out.pt"), {"model": mean(contents), "state_dict": mean(contents)})


@pytest.mark.parametrize("options", SAVING.values(), ids=SAVING)
def test_every_kind_of_tensor_is_read_as_torch_reads_it(tmp_path, options):
    block = torch.randn(6, 5)
    noted = torch.ones(2)
    noted.note = "an attribute"
    state = {"view": block[2:, 1::2], "expanded": block[1].expand(3, 5), "parameter": torch.nn.Parameter(block[0])}
    state |= {"channels_last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last), "noted": noted}
    state |= {"empty": torch.ones(0, 3), "scalar": torch.tensor(1.5).half(), "flags": torch.rand(3) > 0.5}
    state |= {"wide": torch.tensor([65535], dtype=torch.uint16), "é名": torch.ones(1).double()}
    path = save(state | {"layer._extra_state": {"scale": torch.ones(3), "name": "x"}}, tmp_path / "in.bin", **options)
    assert_same(dict(fp.checkpoints.open(path)), state)
    fp.checkpoints.average([path, path], tmp_path / "out.safetensors")
    assert_same(load_file(tmp_path / "out.safetensors"), state)
    fp.checkpoints.average([path, path], tmp_path / "out.pt")
    loaded = torch.load(tmp_path / "out.pt")
    assert loaded.pop("layer._extra_state")["name"] == "x"
    assert_same(loaded, state)


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.data())
def test_any_range_of_a_strided_tensor(tmp_path_factory, shape, data):
    tensor = torch.randn(*shape, 2)[..., 1].permute(data.draw(st.permutations(range(len(shape)))))
    entry = fp.checkpoints.open(save({"w": tensor}, tmp_path_factory.mktemp("case") / "in.pt")).entries["w"]
    for start in range(0, tensor.numel(), 7):
        for stop in range(start, tensor.numel() + 1, 5):
            assert_same(entry.read(start, stop), tensor.flatten()[start:stop])


def test_a_saved_snapshot_is_a_checkpoint(tmp_path):
    model = convnet()
    assert_same(dict(fp.checkpoints.open(save(fp.flatten(model).snapshot(), tmp_path / "best.pt"))), model)


def test_files_without_plain_weights_are_refused(tmp_path):
    def check(contents, *words):
        refused([path := save(contents, tmp_path / "in.pt")], tmp_path, path, *words)

    check(convnet(), "Sequential", "state_dict()")
    check({"model": convnet(), "epoch": 1}, "Sequential", "state_dict()")
    check([torch.ones(2)], "no dict of named tensors")
    check(trained(0)["opt"], "no dict of named tensors")
    check({"dense": torch.ones(2), "table": torch.eye(2).to_sparse()}, "'table'", "sparse")
    check({"dense": torch.ones(2), "later": torch.ones(2, device="meta")}, "'later'", "meta")
    deep = {}
    for _ in range(70):
        deep = {"inner": deep}
    check({"weight": torch.ones(2), "deep": deep}, "nested more than 64")
    (tmp_path / "in.pt").write_bytes(pickle.dumps(Trap(tmp_path / "ran")))
    refused([tmp_path / "in.pt"], tmp_path, "not one that torch.save wrote")


def test_a_short_pickle_cannot_ask_for_much_memory(tmp_path):
    path, size = tmp_path / "in.pt", 1 << 28
    for opcode, width, cause in ((pickle.LONG_BINPUT, 4, "memo index"), (pickle.BYTEARRAY8, 8, "remain")):
        path.write_bytes(b"\x80\x05}" + opcode + size.to_bytes(width, "little") + b"....")
        refused([path], tmp_path, "damaged", cause)


@pytest.mark.parametrize("wrap", [pickle.TUPLE1, b"q\x000(h\x00t"], ids=["directly", "through the memo"])
def test_a_key_of_endlessly_nested_tuples_is_refused(tmp_path, wrap):
    (tmp_path / "in.pt").write_bytes(b"\x80\x02}N" + wrap * 1_000_000 + b"Ns.")
    refused([tmp_path / "in.pt"], tmp_path, "nested more than 64")


@pytest.mark.slow
def test_an_archive_beyond_four_gigabytes(tmp_path):
    state = {"large": torch.arange(7, dtype=torch.int64).expand(80_000_000, 7), "after": torch.randn(3)}
    loaded = torch.load(fp.checkpoints.average([save(state, tmp_path / "in.pt")], tmp_path / "out.pt").path, mmap=True)
    for found in (loaded, fp.checkpoints.open(tmp_path / "out.pt")):
        assert_same(found["large"][-2:], state["large"][-2:])
        assert_same(found["after"], state["after"])
        assert found["large"].data_ptr() % 64 == found["after"].data_ptr() % 64 == 0
    (tmp_path / "out.pt").unlink()


def test_shared_and_circular_containers_take_linear_time(tmp_path):
    shared, circle = [], collections.OrderedDict()
    for _ in range(50):
        shared = [shared, shared]
    circle["self"] = circle
    path = save({"model": {"w": torch.ones(2)}, "shared": shared, "circle": circle}, tmp_path / "in.pt")
    fp.checkpoints.average([path], tmp_path / "out.pt")
    assert (tmp_path / "out.pt").stat().st_size < 2000


@pytest.mark.parametrize("kind", ["zip", "old", "safetensors"])
def test_a_damaged_file_is_read_or_refused_by_name(tmp_path, kind):
    path = tmp_path / ("in.safetensors" if kind == "safetensors" else "in.pt")
    whole = save(states(1)[0], path, **SAVING.get(kind, {})).read_bytes()
    chance = random.Random(0)
    for length in chance.sample(range(len(whole) - 1), 30):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=f"{path.name}: .*(truncated|empty)"):
            fp.checkpoints.open(path)
    for _ in range(150):
        changed = bytearray(whole)
        changed[chance.randrange(1000)] = chance.randrange(256)
        path.write_bytes(changed)
        try:
            dict(fp.checkpoints.open(path))
        except ValueError as error:
            assert str(error).startswith(f"{path}: ")
