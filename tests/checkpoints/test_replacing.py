import errno
import os
import signal
import threading

import pytest
import torch
from files import mean, refused, save, save_all, states, tree
from safetensors.torch import load_file
from support import assert_same

import flatparams as fp
from flatparams.checkpoints import computing, streaming

OUTPUTS = ["out.safetensors", "out.pt", "out"]


def folders(tmp_path):
    """Inputs that can give each kind of output."""
    paths = [save({"w": torch.randn(50_000)}, tmp_path / name / "model.safetensors").parent for name in "ab"]
    (paths[0] / "config.json").write_text("{}")
    return paths


def test_an_output_is_replaced_only_by_force(tmp_path):
    paths = save_all(states(2), tmp_path)
    (tmp_path / "out").write_text("mine")
    refused(paths, tmp_path, "already exists", "--force", error=FileExistsError)
    with pytest.raises(FileExistsError, match="a file"):
        fp.checkpoints.average(paths, tmp_path, force=True)
    with pytest.raises(IsADirectoryError, match="names a folder"):
        fp.checkpoints.average(paths, f"{tmp_path}/new/")
    with pytest.raises(ValueError, match="cannot be written"):
        fp.checkpoints.average(paths, tmp_path / "out.gguf")
    with pytest.raises(NotADirectoryError):
        fp.checkpoints.average(paths, tmp_path / "out" / "below")
    fp.checkpoints.average(paths, tmp_path / "out", force=True)
    save(states(1)[0], tmp_path / "ordinary.pt")
    assert (tmp_path / "out").stat().st_mode == (tmp_path / "ordinary.pt").stat().st_mode


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_the_output_may_be_an_input(tmp_path, link):
    contents = states(2)
    paths = save_all(contents, tmp_path)
    out = tmp_path / "link" if link else paths[0]
    if link:
        link(paths[0], out)
    fp.checkpoints.average(paths, out, force=True)
    assert_same(load_file(out), mean(contents))
    assert_same(load_file(paths[0]), contents[0] if link else mean(contents))


@pytest.mark.parametrize("out", OUTPUTS)
def test_a_write_that_fails_midway_leaves_the_old_output(tmp_path, out):
    resource = pytest.importorskip("resource")
    paths = folders(tmp_path)
    fp.checkpoints.average(paths[:1], tmp_path / out)
    before, limits = tree(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError) as caught:
            fp.checkpoints.average(paths, tmp_path / out, force=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(tmp_path / out))
    assert tree(tmp_path) == before


@pytest.mark.parametrize("out", OUTPUTS)
def test_ctrl_c_leaves_nothing(tmp_path, out):
    paths = folders(tmp_path)
    before = tree(tmp_path)

    def interrupt(*_):
        signal.default_int_handler(signal.SIGINT, None)

    with pytest.raises(KeyboardInterrupt):
        fp.checkpoints.average(paths, tmp_path / "new" / out, progress=interrupt)
    assert tree(tmp_path) == before


@pytest.mark.parametrize("at", range(8))
def test_ctrl_c_among_the_renames_puts_the_old_files_back(tmp_path, monkeypatch, at):
    paths = folders(tmp_path)
    before, replace, moments = tree(tmp_path), os.replace, iter(range(100))

    def interrupted(*move):
        if next(moments) == at:
            raise KeyboardInterrupt
        replace(*move)
        if next(moments) == at:
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fp.checkpoints.average(paths, paths[0], force=True)
    assert tree(tmp_path) == before


def test_a_path_through_a_missing_folder_does_not_replace(tmp_path):
    paths = save_all(states(2), tmp_path)
    before = tree(tmp_path)
    with pytest.raises(FileExistsError, match="--force"):
        fp.checkpoints.average(paths, tmp_path / "missing" / ".." / paths[0].name)
    assert tree(tmp_path) == before


@pytest.mark.parametrize("out", OUTPUTS)
def test_an_output_that_appears_meanwhile_is_not_replaced(tmp_path, out):
    paths = folders(tmp_path)
    mine = tmp_path / out / "model.safetensors" if out == "out" else tmp_path / out

    def appear(*_):
        mine.parent.mkdir(exist_ok=True)
        mine.write_text("mine")

    with pytest.raises(FileExistsError, match="--force"):
        fp.checkpoints.average(paths, tmp_path / out, progress=appear)
    assert mine.read_text() == "mine" and not list(tmp_path.rglob(".*"))


def test_force_leaves_nothing_stale_and_loses_nothing(tmp_path):
    paths, out = folders(tmp_path), tmp_path / "out"
    for name in ("train.py", "modeling_tiny.py", "vocab.txt", "secret.txt"):
        (paths[0] / name).write_text("the template's")
    (paths[0] / "secret.txt").chmod(0o600)
    out.mkdir()
    gone = {"model.fp16.safetensors", "pytorch_model.bin", "model.safetensors.index.fp16.json"}
    aside = {"adapter_config.json", "adapter_model.safetensors", "tokenizer.json", "tf_model.h5"}
    kept = {"train.py", "notes.txt", "adapter_config.json.replaced"}
    for name in (*gone, *aside, *kept, "modeling_tiny.py", "model.safetensors"):
        (out / name).write_text(name)
    (out / "model.safetensors").chmod(0o600)
    notes = fp.checkpoints.average(paths, out, force=True).notes
    left = {path.name: path.read_bytes() for path in out.iterdir()}
    assert not left.keys() & (gone | aside) and all(left[name] == name.encode() for name in kept)
    assert all(name.encode() in left.values() for name in aside) and left["modeling_tiny.py"] == b"the template's"
    assert [(out / name).stat().st_mode & 0o777 for name in ("model.safetensors", "secret.txt")] == [0o600] * 2
    assert "train.py" in notes[0] and "adapter_config.json" in notes[1]


def test_force_keeps_weights_under_names_that_the_user_chose(tmp_path):
    paths, out = folders(tmp_path), tmp_path / "out"
    for path in paths:
        (path / "model.old.safetensors").write_bytes((path / "model.safetensors").read_bytes())
    out.mkdir()
    names = ("model.old.safetensors", "model.v1.safetensors", "pytorch_model.backup.bin", "model.bin")
    for name in names:
        (out / name).write_text(name)
    fp.checkpoints.average(paths, out, force=True)
    assert all((out / f"{name}.replaced").read_text() == name for name in names)
    assert [name for name in names if (out / name).exists()] == ["model.old.safetensors"]


def test_a_file_that_is_replaced_keeps_its_mode(tmp_path):
    paths = save_all(states(2), tmp_path)
    paths[0].chmod(0o600)
    assert fp.checkpoints.average(paths, paths[0], force=True).path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("name", ["in.pt", "in.safetensors"])
def test_what_an_opened_checkpoint_gave_outlives_its_file(tmp_path, name):
    state = {"w": torch.randn(300_000), "b": torch.randn(3)}
    path = save(state, tmp_path / name)
    opened = fp.checkpoints.open(path)
    held = dict(opened)
    torch.save(held, path)
    assert_same(torch.load(path.rename(tmp_path / "again.pt")), state)
    torch.save({"w": torch.zeros(300_000)}, path)
    assert_same(held, state)
    del held
    with pytest.raises(ValueError, match="changed after it was opened"):
        opened["w"]


@pytest.mark.parametrize("held", [0, 64], ids=["copied", "leased"])
def test_a_run_that_saves_while_a_kernel_reads_is_noticed(tmp_path, monkeypatch, held):
    paths = save_all([{"a": torch.ones(600_000)}] * 2, tmp_path)
    compute, saver = computing.Mean.compute, threading.Thread(target=paths[1].write_bytes, args=[b""])

    def overtaken(*args):
        if saver.ident is None:
            saver.start()
            saver.join(0.1)
        compute(*args)

    monkeypatch.setattr(streaming, "BATCH_BYTES", 4 << 20)
    monkeypatch.setattr(streaming, "_HELD_FILES", held)
    monkeypatch.setattr(computing.Mean, "compute", overtaken)
    with pytest.raises(ValueError, match="in1.safetensors: it changed"):
        fp.checkpoints.average(paths, tmp_path / "out", progress=lambda *_: saver.join(10))
    assert sorted(tmp_path.iterdir()) == paths
