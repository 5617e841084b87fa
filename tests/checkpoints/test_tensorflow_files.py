"""TensorFlow runs in processes of its own here too, since it can crash beside Triton."""

import importlib.util
import shutil
import subprocess
import sys

import pytest
import torch
from damage import assert_damage_is_named
from files import refused, save
from safetensors.torch import load_file
from support import assert_same

import flatparams as fp
from bench.files import COMMAND

needs_tensorflow = pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="needs TensorFlow")

MODELS = """
import tensorflow as tf
v1 = tf.compat.v1

def objects(value):
    model = tf.Module()
    model.kernel = tf.Variable(tf.reshape(tf.range(6.0), (2, 3)) * value)
    model.narrow = tf.Variable(tf.constant([value], tf.bfloat16))
    model.empty = tf.Variable(tf.zeros((0, 2)))
    return tf.train.Checkpoint(model=model, seen=tf.Variable(2**24 + value), title=tf.Variable("é"))

def named(value):
    ones = v1.constant_initializer(value)
    table = v1.get_variable("table", (4, 2), initializer=ones, partitioner=v1.fixed_size_partitioner(2))
    seen = v1.get_variable("examples_seen", initializer=tf.constant(2**24 + value, tf.int32))
    return tf.convert_to_tensor(table), seen
"""
SAVE = """
manager = None
for step, value in ((500, 9), (1000, 1), (3000, 5)):
    tf.train.CheckpointManager(objects(value), "objects", None).save(step)
    with tf.Graph().as_default(), v1.Session() as session:
        named(value)
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, "named/model.ckpt", global_step=step)
"""
RESTORE = """
restored = objects(0)
restored.title.assign("")
assert tf.train.latest_checkpoint("objects").endswith("ckpt-3000")
restored.restore(tf.train.latest_checkpoint(".")).assert_consumed()
assert restored.model.kernel.numpy().tolist() == [[0, 3, 6], [9, 12, 15]] and restored.model.narrow[0] == 3
assert restored.seen == 2**24 + 5 and restored.title == "é"
with tf.Graph().as_default(), v1.Session() as session:
    wanted = named(0)
    v1.train.Saver().restore(session, tf.train.latest_checkpoint("new"))
    table, seen = session.run(wanted)
assert table.tolist() == [[4, 4]] * 4 and seen == 2**24 + 5 and seen.dtype == "int32"
with tf.Graph().as_default(), v1.Session() as session:
    v1.train.import_meta_graph("new/mean.ckpt.meta").restore(session, "new/mean.ckpt")
    assert session.run(v1.global_variables()[-1]) == 2**24 + 5
"""
LAYERS = """
import keras, numpy as np, tensorflow as tf

def model_of(value):
    keras.utils.clear_session()
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2), keras.layers.BatchNormalization()])
    model.compile(keras.optimizers.Adam(), "mse")
    model.optimizer.build(model.trainable_variables)
    for variable in (*model.weights, *model.optimizer.variables[2:]):
        variable.assign(np.full(variable.shape, value))
    return model
"""
EXPORT = """
for step, value in enumerate((1.0, 0.25, 0.5)):
    model = model_of(value)
    model.export(f"run/export-{step}", verbose=False)
    tf.train.CheckpointManager(tf.train.Checkpoint(model=model), "run", None).save(step)
"""
IMPORT = """
x = np.array([[1, 2]], "float32")
mean, merged = tf.saved_model.load("mean"), tf.saved_model.load("merged-export")
assert np.allclose(mean.serve(x), model_of(0.375)(x))
model = model_of(0)
tf.train.Checkpoint(model=model).restore(tf.train.latest_checkpoint("merged")).assert_consumed()
assert [float(each.numpy().flat[0]) for each in model.weights] == [-0.25] * 4 + [0.375] * 2
assert all((each.numpy() == 0.375).all() for each in model.optimizer.variables[2:])
assert np.allclose(merged.serve(x), model(x)) and np.isfinite(model(x)).all()
assert [path[-5:] for path in tf.train.get_checkpoint_state("merged").all_model_checkpoint_paths] == ["first", "later"]
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs é")
    subprocess.run([sys.executable, "-c", MODELS + SAVE], cwd=folder, check=True)
    return folder


@pytest.mark.slow
@needs_tensorflow
def test_tensorflow_restores_the_mean(runs):
    command = [*COMMAND, "average", "objects", "--last", "2", "-o", 'mean "é"']
    assert subprocess.run(command, cwd=runs, capture_output=True, check=True).stderr == b""
    inputs = [runs / "named/model.ckpt-1000.index", runs / "named/model.ckpt-3000"]
    keeps_tensorflow_running = fp.checkpoints.open(inputs[0])
    fp.checkpoints.average(inputs, runs / "new/mean.ckpt")
    assert "latest_checkpoint" in fp.checkpoints.average(runs / "objects", runs / "objects/mean", last=2).notes[0]
    with pytest.raises(FileExistsError):
        fp.checkpoints.average(inputs, runs / "new/mean.ckpt")
    fp.checkpoints.average(inputs, runs / "new/mean.ckpt", [1, 3], force=True)
    assert sorted(path.suffix for path in (runs / "new").iterdir()) == ["", ".data-00000-of-00001", ".index", ".meta"]
    subprocess.run([sys.executable, "-c", MODELS + RESTORE], cwd=runs, check=True)
    assert_same(keeps_tensorflow_running["table"], torch.ones(4, 2))


@pytest.mark.slow
@needs_tensorflow
def test_formats_mix_and_damage_is_named(runs, tmp_path):
    prefix = runs / "named/model.ckpt-1000"
    opened = fp.checkpoints.open(prefix)
    other = save({"table": torch.full((4, 2), 3.0), "examples_seen": torch.tensor(7).int()}, tmp_path / "other.pt")
    expected = {"table": torch.full((4, 2), 2.0).half(), "examples_seen": opened["examples_seen"]}
    fp.checkpoints.average([other, prefix], tmp_path / "mixed.index", dtype="float16")
    fp.checkpoints.average([tmp_path / "mixed"], tmp_path / "back.safetensors")
    assert_same(load_file(tmp_path / "back.safetensors"), expected)
    data = tmp_path / "mixed.data-00000-of-00001"
    data.write_bytes(data.read_bytes()[:-1])
    refused([tmp_path / "mixed"], tmp_path, tmp_path / "mixed", "could not read")
    data.unlink()
    refused([tmp_path / "mixed"], tmp_path, data.name)


@pytest.mark.slow
@needs_tensorflow
def test_saved_models_and_variances_under_brackets(tmp_path):
    subprocess.run([sys.executable, "-c", LAYERS + EXPORT], cwd=tmp_path, check=True)
    run = (tmp_path / "run").rename(tmp_path / "run[1]")
    subprocess.run([*COMMAND, "average", "run[1]/export-1", "run[1]/export-2", "-o", "mean"], cwd=tmp_path, check=True)
    _keeps_tensorflow_running = fp.checkpoints.open(run / "ckpt-0")
    fp.checkpoints.average([run / "ckpt-0"], run / "merged/first")
    for name, out in (("ckpt", "merged/later"), ("export", "merged-export")):
        base, *tunes = (run / f"{name}-{step}" for step in range(3))
        fp.checkpoints.merge(tunes, run / out, base=base, weights=[1, 1])
        shutil.move(run / out.partition("/")[0], tmp_path)
    subprocess.run([sys.executable, "-c", LAYERS + IMPORT], cwd=tmp_path, check=True)
    refused(tunes, tmp_path, "graph", "--dtype", dtype="float16")
    for file in (run / "export-0/variables").iterdir():
        assert_damage_is_named(run / "export-0", file, tmp_path / "out", 40)
    shutil.rmtree(run / "export-0/variables")
    refused([run / "export-0"], tmp_path, "export-0", "frozen")


def test_without_tensorflow_the_error_names_it(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    (tmp_path / "model.index").write_bytes(bytes(40) + (0xDB4775248B80FB57).to_bytes(8, "little"))
    refused([tmp_path / "model"], tmp_path, "pip install tensorflow", error=ImportError)
    (tmp_path / "model.index").write_bytes(bytes(40))
    refused([tmp_path / "model"], tmp_path, "model.index", "truncated")
