import errno
import os
import signal

import pytest
import torch
from files import mean, refused, save, save_all, states, tree
from safetensors.torch import load_file
from support import assert_same

import flatparams as fp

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
