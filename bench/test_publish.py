"""The published figures are the measured ones."""

import pytest

from bench.publish import ROOT, pages
from bench.results import read, record


def test_the_pages_hold_the_recorded_figures():
    for path, text in pages(ROOT).items():
        assert "<!-- end -->" in text
        assert path.read_text(encoding="utf-8") == text, "Run python -m bench.publish."


def test_a_headline_row_without_its_compiled_peer_is_not_published(tmp_path):
    (path := tmp_path / "docs/speed.json").parent.mkdir()
    path.write_bytes((ROOT / "docs/speed.json").read_bytes().replace(b"torch.compile", b"a loop"))
    with pytest.raises(SystemExit, match="--headline --compile"):
        pages(tmp_path)


def test_a_row_replaces_its_earlier_measurement_and_other_versions_replace_the_run(tmp_path):
    path = tmp_path / "rows.json"
    for about, job, ratio in ("CPU, torch 1", "a", 1), ("GPU, torch 1", "a", 2), ("CPU, torch 1", "b", 3):
        record(path, about, {"job": job, "model": "mlp", "ratio": ratio})
    record(path, "CPU, torch 1", {"job": "a", "model": "mlp", "ratio": 1.23456})
    record(path, "GPU, torch 2", {"job": "b", "model": "mlp", "ratio": 5})
    ratios = {about: {row["job"]: row["ratio"] for row in rows} for about, rows in read(path).items()}
    assert ratios == {"CPU, torch 1": {"a": 1.235, "b": 3}, "GPU, torch 2": {"b": 5}}
