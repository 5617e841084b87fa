import numpy as np
import pytest
import torch
from damage import assert_damage_is_named
from files import mean, refused, save_all, states
from support import assert_same
from typer.testing import CliRunner

import flatparams as fp
from flatparams.checkpoints import streaming
from flatparams.cli import app

writers = pytest.mark.parametrize("savez", [np.savez, np.savez_compressed])


@writers
def test_numpy_loads_the_mean(tmp_path, monkeypatch, savez):
    chance = np.random.default_rng(0)
    contents = [
        {
            "dense/kernel": chance.normal(size=(70, 90)).astype("float32"),
            "turned": chance.normal(size=(50, 60)).T,
            "phase": np.array(step * 1j, "complex64"),
            "empty": np.ones((0, 2), "float16"),
            "step": np.array(step),
            "title": np.array(f"run {step}"),
        }
        for step in (1, 2)
    ]
    for step, arrays in enumerate(contents):
        savez(tmp_path / f"step-{step}.npz", **arrays)
    monkeypatch.setattr(streaming, "BATCH_BYTES", 12_000)
    assert (
        CliRunner().invoke(app, ["average", str(tmp_path), "--last", "2", "-o", str(tmp_path / "mean.npz")]).exit_code
        == 0
    )
    with np.load(tmp_path / "mean.npz") as found:
        assert set(found) == set(contents[0]) and found["step"] == 2 and found["title"] == "run 2"
        for name in ("dense/kernel", "turned", "phase", "empty"):
            mean = (contents[0][name] + contents[1][name]) / 2
            np.testing.assert_array_equal(found[name], mean.astype(contents[0][name].dtype), strict=True)
        assert bool(found.zip.infolist()[0].compress_type) == (savez is np.savez_compressed)


def test_other_formats_convert_to_it(tmp_path):
    inputs = save_all(contents := states(2), tmp_path)
    fp.checkpoints.average(inputs, tmp_path / "mean.npz")
    with np.load(tmp_path / "mean.npz") as found:
        assert_same({name: torch.from_numpy(found[name]) for name in contents[0]}, mean(contents))
    refused([tmp_path / "mean.npz"], tmp_path, "bfloat16", "--dtype float32", dtype="bfloat16")


def test_objects_pass_through_and_unknown_numbers_are_refused(tmp_path):
    np.savez(path := tmp_path / "in.npz", weight=np.ones(2), config={"depth": 2})
    assert "'config'" in fp.checkpoints.average([path, path], tmp_path / "mean.npz").notes[0]
    with np.load(tmp_path / "mean.npz", allow_pickle=True) as found:
        assert found["config"].item() == {"depth": 2}
    np.savez(path, params={"weight": np.ones(2)}, step=1)
    refused([path], tmp_path, path, "'params'", "pickled")
    for dtype in ("V2", ">f4"):
        np.savez(path, weight=np.zeros(2, dtype))
        refused([path], tmp_path, path, "'weight'", dtype)


@writers
def test_damage_is_named(tmp_path, savez):
    savez(path := tmp_path / "damaged.npz", weight=np.ones((2, 3)), step=3, title="run")
    assert_damage_is_named(path, path, tmp_path / "out.npz", 100)
