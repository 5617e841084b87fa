import json
import math

import pytest
import torch
from files import save, save_all, states
from support import Tied

import flatparams as fp
from flatparams.checkpoints import streaming


def test_diff_agrees_with_float64(tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "BATCH_BYTES", 20_000)
    a, b = (state | {"large": torch.randn(5000).bfloat16()} for state in states(2))
    report = fp.checkpoints.diff(save(a, tmp_path / "a.safetensors"), save(b, tmp_path / "b.pt"))
    distances = [each["distance"] for each in report["tensors"]]
    assert distances == sorted(distances, reverse=True) and len(distances) == len(a) and not report["mismatches"]
    for state in (a, b):
        state[None] = torch.cat([value.flatten() for value in state.values() if value.is_floating_point()])
    for figures in (report, *report["tensors"]):
        x, y = (state[figures.get("name")].double().flatten() for state in (a, b))
        assert figures["distance"] == pytest.approx(float((x - y).norm()), rel=1e-12)
        assert figures["max_abs"] == float((x - y).abs().max())
        if x.any():
            assert figures["relative"] == pytest.approx(float((x - y).norm() / x.norm()), rel=1e-12)
            assert figures["cosine"] == pytest.approx(float(torch.cosine_similarity(x, y, 0)), rel=1e-12)


def test_diff_lists_mismatches_and_survives_odd_values(tmp_path):
    same = {"mask": torch.tensor([-math.inf, math.nan, 1]), "empty": torch.ones(0), "zeros": torch.zeros(2)}
    a = same | {"shape": torch.ones(4, 2), "only": torch.ones(1), "dtype": torch.ones(2), "nan": torch.ones(2)}
    b = same | {
        "shape": torch.ones(6, 2),
        "dtype": torch.ones(2).to(torch.float8_e5m2),
        "nan": torch.tensor([1, math.nan]),
    }
    report = json.loads(json.dumps(fp.checkpoints.diff(*save_all([a, b], tmp_path)), allow_nan=False))
    mismatches = {each["name"]: each["b"] for each in report["mismatches"]}
    assert mismatches == {
        "shape": {"dtype": "float32", "shape": [6, 2]},
        "only": None,
        "dtype": {"dtype": "float8_e5m2", "shape": [2]},
    }
    assert report["tensors"][0]["name"] == "nan"
    assert [each["distance"] for each in report["tensors"]] == [None, 0, 0, 0, 0]


def test_inspect_counts_a_tied_weight_once(tmp_path):
    model = Tied()
    report = fp.checkpoints.inspect(save({"net": model.state_dict()}, tmp_path / "a.pt"))
    numel = sum(parameter.numel() for parameter in model.parameters())
    assert (report["format"], report["key"], report["dtypes"], report["nbytes"]) == (
        "torch",
        "net",
        {"float32": numel},
        4 * numel,
    )
    assert report["tensors"][-1] == {
        "name": "head.weight",
        "dtype": "float32",
        "shape": [7, 4],
        "tied_to": "embed.weight",
    }
