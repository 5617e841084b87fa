"""Keras runs in processes of its own, since TensorFlow can crash beside Triton. The quick tests write with h5py."""

import importlib.util
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from damage import assert_damage_is_named
from files import refused

import flatparams as fp
from bench.files import COMMAND

h5py = pytest.importorskip("h5py")

MODEL = """
import keras, numpy as np
from keras import layers

def model_of(value):
    keras.utils.clear_session()
    body = [layers.Dense(3), layers.BatchNormalization(), layers.Dropout(0.1), layers.BatchNormalization(center=False)]
    model = keras.Sequential([keras.Input((4,)), *body, layers.Dense(2)])
    model.compile(keras.optimizers.Adam(use_ema=True), "mse")
    model.optimizer.build(model.trainable_variables)
    model.optimizer.iterations.assign(int(10 * value))
    for at, variable in enumerate([*model.weights, *model.optimizer.variables[2:]], 1):
        variable.assign(np.full(variable.shape, at * value))
    return model

def narrow(value):
    model = keras.Sequential([keras.Input((2,)), layers.Dense(2, use_bias=False, dtype="bfloat16")])
    model.set_weights([np.full((2, 2), value)])
    return model
"""
SAVE = """
for step, value in enumerate((1.0, 0.25, 0.5)):
    model = model_of(value)
    model.save(f"{step}.keras")
    model.save(f"{step}.h5")
    model.save(f"{step}", zipped=False)
    model.save_weights(f"{step}.weights.h5")
    narrow(value).save_weights(f"{step}.narrow.weights.h5")
"""
LOAD = """
def load(name):
    if not name.endswith(".weights.h5"):
        return keras.saving.load_model(name, compile=not name.endswith(".h5"))
    model = model_of(0)
    model.load_weights(name)
    return model

for suffix in (".keras", ".h5", "", ".weights.h5"):
    mean, merged = load("mean" + suffix), load("merged" + suffix)
    for at, (variable, other) in enumerate(zip(mean.weights, merged.weights, strict=True), 1):
        assert np.all(variable.numpy() == at * 0.375), (suffix, variable)
        assert np.all(other.numpy() == at * (0.375 if "moving" in other.name else -0.25)), (suffix, other)
    assert np.isfinite(merged(np.ones((1, 4)))).all()
for name in ("mean.keras", "mean"):
    optimizer = load(name).optimizer
    assert optimizer.iterations == 2
    for found, wanted in zip(optimizer.variables[2:], model_of(0.375).optimizer.variables[2:], strict=True):
        assert np.array_equal(found, wanted)
assert load("bare.weights.h5").weights[1][0] == 0.75
small = narrow(0)
small.load_weights("mean.narrow.weights.h5")
assert small.get_weights()[0].tolist() == [[0.375] * 2] * 2
"""


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="needs TensorFlow")
def test_keras_loads_the_mean_and_the_merge(tmp_path):
    subprocess.run([sys.executable, "-c", MODEL + SAVE], cwd=tmp_path, check=True)
    subprocess.run([*COMMAND, "average", "1.keras", "2.keras", "-o", "mean.keras"], cwd=tmp_path, check=True)
    _keeps_h5py_running = fp.checkpoints.open(tmp_path / "0.keras")
    for suffix in (".keras", ".h5", "", ".weights.h5", ".narrow.weights.h5"):
        base, *tunes = (tmp_path / f"{step}{suffix}" for step in range(3))
        if suffix != ".keras":
            fp.checkpoints.average(tunes, tmp_path / f"mean{suffix}")
        fp.checkpoints.merge(tunes, tmp_path / f"merged{suffix}", base=base, weights=[1, 1])
    fp.checkpoints.average([tmp_path / "1.keras", tmp_path / "2"], tmp_path / "bare.weights.h5")
    subprocess.run([sys.executable, "-c", MODEL + LOAD], cwd=tmp_path, check=True)


def weights(path, value):
    with h5py.File(path, "w") as file:
        file["layers/dense/vars/0"] = np.full((2, 3), value, "float32")
        file["layers/dense/vars"].attrs["name"] = "first"
        file["layers/dense/vars/1"] = np.zeros((0,), "float32")
        for at in range(4):
            file[f"norm/vars/{at}"] = np.full(3, value, "float32")
        file["optimizer/vars/0"] = np.float32(value)
    return path


def archive(path, value, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as made:
        made.writestr("metadata.json", "{}")
        made.writestr("config.json", f'{{"value": {value}}}')
        made.write(weights(path.with_suffix(".inner"), value), "model.weights.h5")
    return path


@pytest.fixture(scope="module", autouse=True)
def keeps_h5py_running(tmp_path_factory):
    return fp.checkpoints.open(weights(tmp_path_factory.mktemp("keras") / "in.weights.h5", 0))


def test_the_output_is_the_template_with_other_numbers(tmp_path):
    inputs = [archive(tmp_path / "a.keras", 1, zipfile.ZIP_DEFLATED), archive(tmp_path / "b.keras", 2)]
    summary = fp.checkpoints.average(
        [*inputs, weights(tmp_path / "c.weights.h5", 6)], tmp_path / "o.keras", dtype="half"
    )
    assert "optimizer" in summary.notes[0]
    with zipfile.ZipFile(tmp_path / "o.keras") as found, h5py.File(found.open("model.weights.h5")) as file:
        assert found.testzip() is None and found.read("config.json") == b'{"value": 1}'
        np.testing.assert_array_equal(file["layers/dense/vars/0"][()], np.full((2, 3), 3, "float16"), strict=True)
        assert file["layers/dense/vars"].attrs["name"] == "first" and file["optimizer/vars/0"][()] == 1


def test_a_merge_leaves_variances_positive(tmp_path):
    base, *tunes = (weights(tmp_path / f"{value}.weights.h5", value) for value in (1.0, 0.25, 0.5))
    fp.checkpoints.merge(tunes, tmp_path / "out.weights.h5", base=base, weights=[1, 1])
    with h5py.File(tmp_path / "out.weights.h5") as file:
        assert [file[f"norm/vars/{at}"][0] for at in range(4)] == [-0.25, -0.25, 0.375, 0.375]


def test_what_keras_would_not_load_is_refused(tmp_path, monkeypatch):
    path, other = (weights(tmp_path / f"{name}.weights.h5", 1) for name in "ab")
    for name in ("out.keras", "out.h5", "out"):
        with pytest.raises(ValueError, match=r"End it in \.weights\.h5"):
            fp.checkpoints.average([path], tmp_path / name)
    with h5py.File(other, "a") as file:
        del file["layers/dense/vars/0"]
    refused([path, other], tmp_path, "layers/dense/vars/0", missing="drop")
    with h5py.File(other, "a") as file:
        file.create_dataset("packed", data=np.ones(100), compression="gzip")
    refused([other], tmp_path, other, "'packed'", "compressed")
    with h5py.File(other, "a") as file:
        file["link"] = h5py.ExternalLink(path, "norm")
    refused([other], tmp_path, other, "'link'")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    refused([path], tmp_path, "pip install h5py", error=ImportError)


@pytest.mark.parametrize("count", [25, pytest.param(500, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("make", "suffix"), [(weights, ".weights.h5"), (archive, ".keras")])
def test_damage_is_named(tmp_path, make, suffix, count):
    path = make(tmp_path / f"damaged{suffix}", 1)
    assert_damage_is_named(path, path, tmp_path / f"out{suffix}", count)
