import json

import pytest
from files import mean, refused, save, states
from safetensors.torch import load_file
from support import assert_same

import flatparams as fp


def folders(tmp_path, *configs):
    contents = states(len(configs))
    paths = [save(state, tmp_path / str(at) / "model.safetensors").parent for at, state in enumerate(contents)]
    for path, config in zip(paths, configs):
        (path / "config.json").write_text(json.dumps(config))
    return paths, contents


@pytest.mark.parametrize(
    ("key", "a", "b"),
    [
        ("rope_theta", {"rope_theta": 1e4}, {"rope_theta": 5e5}),
        ("rope_theta", {"rope_theta": 1e4}, {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}),
        ("rope_scaling", {"rope_scaling": None}, {"rope_scaling": {"type": "linear", "factor": 2}}),
        ("text_config.hidden_act", {"text_config": {"hidden_act": "gelu"}}, {"text_config": {"hidden_act": "silu"}}),
        ("scale_decoder_outputs", {"model_type": "t5"}, {"model_type": "t5", "scale_decoder_outputs": False}),
        ("id2label", {"id2label": {"0": "good", "1": "bad"}}, {"id2label": {"0": "bad", "1": "good"}}),
    ],
)
def test_configs_that_differ_are_refused_unless_told(tmp_path, key, a, b):
    paths, contents = folders(tmp_path, a, b)
    refused(paths, tmp_path, f"--ignore-config {key} ", paths[0], paths[1])
    out = fp.checkpoints.average(paths, tmp_path / "out", ignore_config=key).path
    assert_same(load_file(out / "model.safetensors"), mean(contents))
    assert json.loads((out / "config.json").read_text()) == a


@pytest.mark.parametrize(
    ("file", "key", "values"),
    [
        ("scheduler/scheduler_config.json", "prediction_type", ("epsilon", "v_prediction")),
        ("1_Pooling/config.json", "pooling_mode_cls_token", (True, False)),
    ],
)
def test_models_trained_for_other_outputs_are_refused(tmp_path, file, key, values):
    paths, _ = folders(tmp_path, {}, {})
    for path, value in zip(paths, values):
        (path / file).parent.mkdir()
        (path / file).write_text(json.dumps({key: value} | ({"steps_offset": value} if "scheduler" in file else {})))
    refused(paths, tmp_path, f"--ignore-config {key} ", paths[1] / file)
    fp.checkpoints.average(paths, tmp_path / "out", ignore_config=key)
    fp.checkpoints.merge(paths[:1], tmp_path / "tuned", base=paths[1])


def test_a_key_that_one_config_lacks_has_its_default(tmp_path):
    pytest.importorskip("transformers")
    paths, _ = folders(
        tmp_path, *({"model_type": "llama"} | each for each in ({}, {"rope_theta": 1e4}, {"rope_theta": 5}))
    )
    refused(paths, tmp_path, "rope_theta", paths[2])
    fp.checkpoints.average(paths[:2], tmp_path / "out")


def test_what_does_not_bear_on_the_weights_may_differ(tmp_path):
    old = {
        "rope_theta": 1e4,
        "rope_scaling": None,
        "transformers_version": "4.40",
        "use_cache": True,
        "eos_token_id": 1,
    }
    new = {"rope_parameters": {"rope_type": "default", "rope_theta": 10000}, "transformers_version": "5.0"}
    paths, contents = folders(tmp_path, old | {"attn_pdrop": 0.1}, new | {"use_cache": False, "attn_pdrop": 0})
    assert_same(dict(fp.checkpoints.open(fp.checkpoints.average(paths, tmp_path / "out").path)), mean(contents))
