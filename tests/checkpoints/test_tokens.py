import json

import pytest
import torch
from files import refused, save
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from support import assert_near, assert_same

import flatparams as fp
from flatparams.checkpoints import streaming

TABLES = ("model.embed_tokens.weight", "lm_head.weight", "lm_head.bias")


def model(path, tokens, padding=0, style="tokenizer.json"):
    """Returns each table's row for each token."""
    count, vocabulary = len(tokens) + padding, {token: at for at, token in enumerate(tokens)}
    state = dict(zip(TABLES, (torch.randn(count, 300), torch.randn(count, 300), torch.randn(count))))
    save(state | {"model.norm.weight": torch.ones(3)}, path / "model.safetensors")
    (path / "config.json").write_text(json.dumps({"vocab_size": count, "tie_word_embeddings": False}))
    added = [{"content": tokens[-1], "id": len(tokens) - 1}]
    texts = {
        "tokenizer.json": json.dumps({"model": {"vocab": [[t, 0.0] for t in tokens[:-1]]}, "added_tokens": added}),
        "vocab.json": json.dumps(vocabulary),
        "vocab.txt": "".join(f"{token} \r\n" for token in [*tokens, ""]),
    }
    (path / style).write_text(texts[style], encoding="utf-8", newline="")
    return {name: dict(zip(tokens, values.double())) for name, values in state.items()}


@given(
    vocabularies=st.lists(st.lists(st.sampled_from("abcdeé名"), min_size=2, unique=True), min_size=3, max_size=3),
    paddings=st.lists(st.integers(0, 2), min_size=3, max_size=3),
    style=st.sampled_from(["tokenizer.json", "vocab.json", "vocab.txt"]),
)
def test_rows_pair_by_token(tmp_path_factory, monkeypatch, vocabularies, paddings, style):
    monkeypatch.setattr(streaming, "BATCH_BYTES", 20_000)
    folder, weights = tmp_path_factory.mktemp("case"), [1, 2, 4]
    paths = [folder / name for name in "abc"]
    rows = [model(*each, style) for each in zip(paths, vocabularies, paddings)]
    averaged = load_file(fp.checkpoints.average(paths, folder / "mean", weights).path / "model.safetensors")
    out = fp.checkpoints.merge(paths[:2], folder / "merged", base=paths[2], weights=weights[:2]).path
    merged = load_file(out / "model.safetensors")
    for name in TABLES:
        assert len(averaged[name]) == len(merged[name]) == len(vocabularies[0]) + paddings[0]
        assert averaged[name].isfinite().all() and merged[name].isfinite().all()
        for at, token in enumerate(vocabularies[0]):
            held = [(weight, each[name][token]) for weight, each in zip(weights, rows) if token in each[name]]
            expected = sum(weight * row for weight, row in held) / sum(weight for weight, _ in held)
            assert_near(averaged[name][at], expected.float())
            if (base := rows[2][name].get(token)) is not None:
                expected = base + sum(weight * (row - base) for weight, row in held[:-1])
            assert_near(merged[name][at], expected.float())


def test_a_pipelines_text_encoder_has_its_tokenizer_beside_it(tmp_path):
    rows, paths = torch.randn(2, 2, 3), [tmp_path / "a", tmp_path / "b"]
    for path, values, tokens in zip(paths, rows, ("xy", "yx")):
        save({"embeddings.token_embedding.weight": values.clone()}, path / "text_encoder_2/model.safetensors")
        (path / "tokenizer_2").mkdir()
        (path / "tokenizer_2/vocab.txt").write_text("\n".join(tokens))
    out = fp.checkpoints.average(paths, tmp_path / "out").path
    (found,) = load_file(out / "text_encoder_2/model.safetensors").values()
    assert_same(found, (rows[0] + rows[1].flip(0)) / 2)


def test_other_sizes_without_a_tokenizer_are_refused(tmp_path):
    model(tmp_path / "a", "abc")
    model(tmp_path / "b", "abcd")
    (tmp_path / "b/tokenizer.json").unlink()
    refused([tmp_path / "a", tmp_path / "b"], tmp_path, "has shape (3", "--exclude")


@pytest.mark.parametrize(
    "text",
    [
        "{",
        "[]",
        '{"model": {"vocab": {}}}',
        '{"model": 3}',
        '{"model": {"vocab": {"a": -1}}}',
        '{"model": {"vocab": [1]}}',
    ],
)
def test_a_malformed_tokenizer_is_named(tmp_path, text):
    model(tmp_path / "a", "abc")
    model(tmp_path / "b", "cba")
    (tmp_path / "b/tokenizer.json").write_text(text)
    refused([tmp_path / "a", tmp_path / "b"], tmp_path, tmp_path / "b", "malformed")
